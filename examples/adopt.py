"""Converts and tunes an unchanged Flax model in two lines, and trains it.

The model predicts the next byte of Python's reference manual. It needs Flax and optax.
"""

from pydoc_data.topics import topics

import numpy as np
import optax
from flax import nnx

import jaxgpuops as jgo

CONTEXT, WIDTH, BATCH = 8, 128, 256


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 2 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(2 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(self.norm(x))))


class Model(nnx.Module):
    """From the bytes of a context to the next one's logits. It knows nothing of jaxgpuops."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(256, WIDTH // CONTEXT, rngs=rngs)
        self.blocks = nnx.Sequential(Block(rngs), Block(rngs))
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 256, rngs=rngs)

    def __call__(self, context):
        x = self.embed(context).reshape(len(context), WIDTH)
        return self.head(self.norm(self.blocks(x)))


@nnx.jit
def train_step(model, optimizer, windows):
    def loss(model):
        logits = model(windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, -1]).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


def set_up(steps):
    """Returns the model, its optimiser, and a batch of windows of the text for each step."""
    text = np.frombuffer(" ".join(topics.values()).encode(), np.uint8).astype(np.int32)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    batches = windows[np.random.default_rng(0).integers(len(windows), size=(steps, BATCH))]
    model = Model(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param), batches


def main(steps=100):
    model, optimizer, batches = set_up(steps)

    jgo.nnx.convert(model)  # the first line
    with jgo.tune(train_step, model, optimizer, batches[0]) as tuning:  # and the second
        losses = [float(train_step(model, optimizer, batch)) for batch in batches]

    print(tuning)
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    return losses, tuning


if __name__ == "__main__":
    main()
