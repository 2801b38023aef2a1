"""Trains a small Mamba language model on packed documents, and generates from it step by step.

The text is Python's reference manual, which comes with Python (copyright Python Software
Foundation, under the PSF License). Each paragraph is a document, and each byte a token. The same
model is also trained with its scan written as a plain loop, and the two losses stay together.
"""

from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo

LAYERS, WIDTH, CHANNELS, STATE, RANK, TAPS = 2, 32, 64, 8, 4, 4
BATCH, LENGTH, VOCABULARY = 8, 96, 128
START = 0  # the token that begins each document
optimiser = optax.adam(1e-2)


def encode(text):
    return np.frombuffer(b"\0" + " ".join(text.split()).encode("ascii", "ignore"), np.uint8)


def load():
    """Returns the paragraphs end to end, cut into rows of LENGTH + 1 tokens."""
    paragraphs = [part for page in topics.values() for part in page.split("\n\n")]
    tokens = np.concatenate([encode(paragraph) for paragraph in paragraphs]).astype(np.int32)
    return tokens[: len(tokens) - len(tokens) % (LENGTH + 1)].reshape(-1, LENGTH + 1)


def initial_params():
    rng = np.random.default_rng(0)

    def matrices(rows, columns):
        return rng.normal(0, rows**-0.5, (LAYERS, rows, columns))

    step_sizes = np.exp(rng.uniform(np.log(0.01), np.log(0.3), (LAYERS, CHANNELS)))
    layers = {
        "scale": np.ones((LAYERS, WIDTH)),
        "to_input_and_gate": matrices(WIDTH, 2 * CHANNELS),
        "taps": matrices(TAPS, CHANNELS),
        "to_selection": matrices(CHANNELS, 2 * STATE + RANK),
        "to_dt": matrices(RANK, CHANNELS),
        "dt_bias": np.log(np.expm1(step_sizes)),
        "A_log": np.tile(np.log(np.arange(1, STATE + 1)), (LAYERS, CHANNELS, 1)),
        "D": np.ones((LAYERS, CHANNELS)),
        "out": matrices(CHANNELS, WIDTH),
    }
    table = rng.normal(0, WIDTH**-0.5, (VOCABULARY, WIDTH))
    return jax.tree.map(np.float32, {"table": table, "layers": layers, "scale": np.ones(WIDTH)})


def empty_cache(batch):
    """What each layer keeps of earlier tokens: its convolution's last inputs, and its state."""
    recent = jnp.zeros((LAYERS, batch, TAPS - 1, CHANNELS))
    return recent, jnp.zeros((LAYERS, batch, CHANNELS, STATE))


def plain_scan(u, dt, A, B, C, *, D, initial, resets):
    """`jgo.selective_scan` as a loop over the steps."""

    def step(h, now):
        u, dt, B, C, reset = now
        h = jnp.where(reset[:, None, None], 0, jnp.exp(dt[..., None] * A) * h)
        h += (dt * u)[..., None] * B[:, None]
        return h, (h * C[:, None]).sum(-1) + D * u

    final, y = jax.lax.scan(step, initial, [x.swapaxes(0, 1) for x in (u, dt, B, C, resets)])
    return y.swapaxes(0, 1), final


def convolve(recent, x, taps, resets):
    """A causal convolution that stays within each document. Returns it, and the next `recent`."""
    length = x.shape[1]
    x = jnp.concatenate([recent, x], 1)
    document = jnp.pad(resets.cumsum(1), [(0, 0), (TAPS - 1, 0)])[..., None]

    def window(start, size, of_document):
        steps = slice(start, start + size)
        return jnp.where(document[:, steps] == of_document, x[:, steps], 0)

    y = sum(window(i, length, document[:, TAPS - 1 :]) * taps[i] for i in range(TAPS))
    return y, window(length, TAPS - 1, document[:, -1:])


def forward(scan, params, tokens, cache):
    """Returns each token's features, and the cache for the tokens that follow."""
    resets = tokens == START

    def block(stream, own):
        layer, (recent, state) = own
        x = jgo.rms_norm(stream, layer["scale"])
        x, gate = jnp.split(x @ layer["to_input_and_gate"], 2, -1)
        x, recent = convolve(recent, x, layer["taps"], resets)
        u = jax.nn.silu(x)
        B, C, low_rank = jnp.split(u @ layer["to_selection"], [STATE, 2 * STATE], -1)
        dt, A = (
            jax.nn.softplus(low_rank @ layer["to_dt"] + layer["dt_bias"]),
            -jnp.exp(layer["A_log"]),
        )
        y, state = scan(u, dt, A, B, C, D=layer["D"], initial=state, resets=resets)
        return stream + jgo.gated(gate, y) @ layer["out"], (recent, state)

    stream = jgo.embedding_lookup(params["table"], tokens)
    stream, cache = jax.lax.scan(block, stream, (params["layers"], cache))
    return jgo.rms_norm(stream, params["scale"]), cache


@partial(jax.jit, static_argnums=0)
def step(scan, params, state, rows):
    def loss(params):
        x, _ = forward(scan, params, rows[:, :-1], empty_cache(len(rows)))
        return jgo.linear_cross_entropy(x, params["table"].T, rows[:, 1:], reduction="mean")

    value, gradients = jax.value_and_grad(loss)(params)
    updates, state = optimiser.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


def train(scan, steps):
    """Returns the trained parameters, and each step's loss."""
    rows, params, rng, losses = load(), initial_params(), np.random.default_rng(0), []
    state = optimiser.init(params)
    for _ in range(steps):
        params, state, loss = step(scan, params, state, rows[rng.integers(0, len(rows), BATCH)])
        losses.append(loss)
    return params, np.array(losses)


@jax.jit
def next_logits(params, tokens, cache):
    """Reads `[batch, length]` more tokens. Returns the next one's logits, and the cache."""
    x, cache = forward(jgo.selective_scan, params, tokens, cache)
    return x[:, -1] @ params["table"].T, cache


def generate(params, prompt, count, temperature=0.7):
    """Reads the prompt in one call, and then takes one step for each new token."""
    tokens, cache, text = encode(prompt).astype(np.int32)[None], empty_cache(1), prompt
    for key in jax.random.split(jax.random.key(0), count):
        logits, cache = next_logits(params, tokens, cache)
        tokens = jax.random.categorical(key, logits / temperature)[:, None]
        text += "\n" if tokens.item() == START else chr(tokens.item())
    return text


def main(steps=500, compared=50):
    params, ours = train(jgo.selective_scan, steps)
    _, plain = train(plain_scan, compared)
    for i in range(0, compared, 10):
        print(f"step {i:3}: jaxgpuops {ours[i]:.4f}, plain loop {plain[i]:.4f}")
    print(f"step {steps - 1:3}: jaxgpuops {ours[-1]:.4f}")
    print(generate(params, "The class", 200))
    return params, ours, plain


if __name__ == "__main__":
    main()
