"""Trains a small language model on Python's reference manual, fused and with optax side by side."""

import re
from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo

CONTEXT, WIDTH, BATCH = 4, 64, 512
optimiser = optax.adam(3e-3)


def load():
    """Windows of CONTEXT + 1 word ids, and the size of the vocabulary."""
    words, ids = np.unique(
        re.findall(r"\w+|[^\w\s]", " ".join(topics.values()).lower()), return_inverse=True
    )
    return np.lib.stride_tricks.sliding_window_view(ids.astype(np.int32), CONTEXT + 1), len(words)


def initial_params(vocabulary):
    shapes = {
        "table": (vocabulary, WIDTH),
        "gate": (CONTEXT * WIDTH, WIDTH),
        "up": (CONTEXT * WIDTH, WIDTH),
    }
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return {
        name: 0.1 * jax.random.normal(key, shape)
        for key, (name, shape) in zip(keys, shapes.items())
    }


def fused_loss(params, windows):
    x = jgo.embedding_lookup(params["table"], windows[:, :-1]).reshape(len(windows), -1)
    hidden = jgo.gated(x @ params["gate"], x @ params["up"])
    return jgo.linear_cross_entropy(hidden, params["table"].T, windows[:, -1], reduction="mean")


def optax_loss(params, windows):
    x = params["table"][windows[:, :-1]].reshape(len(windows), -1)
    logits = (jax.nn.silu(x @ params["gate"]) * (x @ params["up"])) @ params["table"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()


@partial(jax.jit, static_argnums=0)
def step(loss, params, state, windows):
    value, gradients = jax.value_and_grad(loss)(params, windows)
    updates, state = optimiser.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


def train(loss, steps):
    windows, vocabulary = load()
    params, rng, curve = initial_params(vocabulary), np.random.default_rng(0), []
    state = optimiser.init(params)
    for _ in range(steps):
        params, state, value = step(
            loss, params, state, windows[rng.integers(0, len(windows), BATCH)]
        )
        curve.append(value)
    return np.array(curve)


def temporary_bytes(loss, rows=32768, vocabulary=128_256):
    """What a step would allocate at a real model's size. It is compiled, not run."""
    params = jax.eval_shape(partial(initial_params, vocabulary))
    windows = jax.ShapeDtypeStruct((rows, CONTEXT + 1), jnp.int32)
    return (
        jax.jit(jax.grad(loss))
        .lower(params, windows)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
    )


def main(steps=200):
    curves = train(fused_loss, steps), train(optax_loss, steps)
    for i in range(0, steps, 20):
        print(f"step {i:3}: jaxgpuops {curves[0][i]:.4f}, optax {curves[1][i]:.4f}")
    for name, loss in (("jaxgpuops", fused_loss), ("optax", optax_loss)):
        print(f"{name}: {temporary_bytes(loss) / 1e9:.1f} GB at 32,768 tokens, 128,256 words")
    return curves


if __name__ == "__main__":
    main()
