"""Learns to read strings of scikit-learn's handwritten digits, with CTC and with a transducer.

A line is up to five digits side by side, with gaps of random width. Training sees which digits a
line has, but not where they are. The held-out lines are made of images that training never saw.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgpuops as jgo

BLANK, CLASSES = 10, 11  # a digit is its own class, and the blank is the last
MOST_DIGITS, WIDTH, STRIDE, HIDDEN = 5, 52, 4, 96
STEPS, BATCH = 1500, 32


class Lines(NamedTuple):
    pixels: np.ndarray  # [lines, WIDTH, 8], column by column
    labels: np.ndarray  # [lines, MOST_DIGITS]
    logit_lengths: np.ndarray  # in frames of STRIDE columns
    label_lengths: np.ndarray


def compose(images, digits, count, rng):
    chosen = rng.integers(0, len(images), (count, MOST_DIGITS))
    lengths = rng.integers(1, MOST_DIGITS + 1, count)
    ends = (8 + rng.integers(0, 3, chosen.shape)).cumsum(1)
    line, place = np.nonzero(np.arange(MOST_DIGITS) < lengths[:, None])
    pixels = np.zeros((count, WIDTH, 8), np.float32)
    columns = ends[line, place, None] + np.arange(-8, 0)
    pixels[line[:, None], columns] = images[chosen[line, place]].swapaxes(1, 2) / 16
    frames = -(-ends[np.arange(count), lengths - 1] // STRIDE)
    return Lines(pixels, *map(np.int32, (digits[chosen], frames, lengths)))


def load(count):
    """Returns `count` lines to train on, and 500 held-out ones."""
    data, rng = load_digits(), np.random.default_rng(0)
    split = train_test_split(data.images, data.target, test_size=0.2, random_state=0)
    return compose(*split[::2], count, rng), compose(*split[1::2], 500, rng)


def initial_params():
    rng = np.random.default_rng(0)
    shapes = dict(
        columns=(3 * STRIDE * 8, HIDDEN),
        frames=(3 * HIDDEN, HIDDEN),
        kernel=(HIDDEN, CLASSES),
        place=(WIDTH // STRIDE, HIDDEN),
        previous=(CLASSES, HIDDEN),
        count=(MOST_DIGITS + 1, HIDDEN),
    )
    params = {k: rng.standard_normal(s, np.float32) * s[0] ** -0.5 for k, s in shapes.items()}
    return params | {"bias": np.zeros(CLASSES, np.float32)}


def encode(params, pixels):
    """Two convolutions, each over a frame and its two neighbours, and the frame's place."""

    def convolve(x, kernel):
        padded = jnp.pad(x, ((0, 0), (1, 1), (0, 0)))
        return jnp.concatenate([padded[:, :-2], x, padded[:, 2:]], -1) @ kernel

    frames = pixels.reshape(len(pixels), -1, STRIDE * 8)
    hidden = jax.nn.relu(convolve(frames, params["columns"]))
    return convolve(hidden, params["frames"]) + params["place"]


def output(params, hidden):
    return jax.nn.relu(hidden) @ params["kernel"] + params["bias"]


def options(lines):
    return dict(logit_lengths=lines.logit_lengths, label_lengths=lines.label_lengths, blank=BLANK)


def ctc_loss(params, lines):
    logits = output(params, encode(params, lines.pixels))
    return jgo.ctc_loss(logits, lines.labels, reduction="mean", **options(lines))


@jax.jit
def ctc_read(params, pixels):
    """Returns the digit that starts at each frame, or the blank."""
    best = output(params, encode(params, pixels)).argmax(-1)
    return jnp.where(jnp.diff(best, prepend=BLANK) == 0, BLANK, best)


def predict(params, previous, count):
    """The prediction network. Without the count it could not tell "77" from "7"."""
    return params["previous"][previous] + params["count"][count]


def transducer_loss(params, lines):
    previous = jnp.pad(lines.labels, ((0, 0), (1, 0)), constant_values=BLANK)
    return jgo.linear_transducer_loss(
        encode(params, lines.pixels),
        predict(params, previous, jnp.arange(MOST_DIGITS + 1)),
        params["kernel"],
        lines.labels,
        bias=params["bias"],
        activation="relu",
        reduction="mean",
        **options(lines),
    )


@jax.jit
def transducer_read(params, pixels):
    """Greedy search, with at most one digit at each frame."""

    def step(carry, frame):
        previous, count = carry
        best = output(params, frame + predict(params, previous, count)).argmax(-1)
        count = jnp.minimum(count + (best != BLANK), MOST_DIGITS)
        return (jnp.where(best == BLANK, previous, best), count), best

    start = jnp.full(len(pixels), BLANK), jnp.zeros(len(pixels), int)
    return jax.lax.scan(step, start, encode(params, pixels).swapaxes(0, 1))[1].T


def train(loss, lines):
    steps = len(lines.pixels) // BATCH
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit
    def step(params, state, batch):
        updates, state = optimiser.update(jax.grad(loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    params = initial_params()
    state = optimiser.init(params)
    for start in range(0, steps * BATCH, BATCH):
        params, state = step(params, state, Lines(*[a[start : start + BATCH] for a in lines]))
    return params


def edit_distance(found, wanted):
    costs = list(range(len(wanted) + 1))
    for digit in found:
        above, costs = costs, [costs[0] + 1]
        for right, (diagonal, up) in zip(wanted, itertools.pairwise(above)):
            costs.append(min(diagonal + (digit != right), up + 1, costs[-1] + 1))
    return costs[-1]


def error_rate(tokens, lines):
    """Returns the substitutions, insertions and deletions for each true digit."""
    errors = sum(
        edit_distance([t for t in own[:frames] if t != BLANK], labels[:count])
        for own, labels, frames, count in zip(np.asarray(tokens), *lines[1:])
    )
    return errors / lines.label_lengths.sum()


def main(steps=STEPS):
    print(f"Training on {jax.devices()[0].device_kind}.")
    lines, held_out = load(steps * BATCH)
    rates = {}
    for name, loss, read in [
        ("CTC", ctc_loss, ctc_read),
        ("transducer", transducer_loss, transducer_read),
    ]:
        rates[name] = error_rate(read(train(loss, lines), held_out.pixels), held_out)
        print(f"{name}: {rates[name]:.1%} of the held-out digits are wrong", flush=True)
    return rates


if __name__ == "__main__":
    main()
