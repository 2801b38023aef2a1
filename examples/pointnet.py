"""Trains a small PointNet++ on the ink of scikit-learn's handwritten digits.

A digit is a cloud with a point (x, y, darkness) for each pixel that has ink. Clouds differ in size,
so they are padded and masked. Each level of the network keeps a few points that cover the cloud,
with `farthest_points`, and describes each by its neighbours, with `nearest`.

python -m examples.pointnet
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from examples import digits

POINTS, BATCH = 42, 64  # no digit has more pixels with ink
# Each level's number of points, their number of neighbours, and the widths of its MLP.
LEVELS = [(16, 6, (32, 32)), (4, 8, (64, 128))]


def as_clouds(images):
    """The points `[digits, POINTS, 3]`, darkest first, and which of them have ink."""
    darkness, pixel = jgo.top_k(images.reshape(len(images), -1), POINTS)
    points = jnp.stack([pixel % 8 / 3.5 - 1, pixel // 8 / 3.5 - 1, darkness / 2], -1)
    return np.asarray(points), np.asarray(darkness > 0)


def initial_params(rng):
    def layers(*widths):
        shapes = itertools.pairwise(widths)
        return [
            (np.float32(rng.normal(0, (2 / s[0]) ** 0.5, s)), np.zeros(s[1], "f")) for s in shapes
        ]

    inputs = [3, *[widths[-1] for _, _, widths in LEVELS]]
    levels = [layers(3 + width, *widths) for width, (_, _, widths) in zip(inputs, LEVELS)]
    return levels, layers(inputs[-1], 10)[0]


gather = jax.vmap(lambda rows, indices: jgo.embedding_lookup(rows, indices, ignore_index=-1))


def set_abstraction(layers, count, neighbours, points, features, mask):
    """Keeps `count` points, each with the maximum of an MLP over its neighbours."""
    chosen = jgo.farthest_points(points, count, mask=mask)
    centres = gather(points, chosen)
    _, near = jgo.nearest(centres, points, neighbours, mask=mask)
    x = jnp.concatenate([gather(points, near) - centres[:, :, None], gather(features, near)], -1)
    for kernel, bias in layers:
        x = jax.nn.relu(x @ kernel + bias)
    return centres, x.max(2, where=near[..., None] >= 0, initial=0), chosen >= 0


@jax.jit
def predict(params, points, mask):
    (levels, (kernel, bias)), features = params, points
    for layers, (count, neighbours, _) in zip(levels, LEVELS):
        points, features, mask = set_abstraction(layers, count, neighbours, points, features, mask)
    return features.max(1, where=mask[..., None], initial=0) @ kernel + bias


def main(epochs=30):
    images, held_out, labels, held_out_labels = digits.load()
    (points, mask), rng, batches = as_clouds(images), np.random.default_rng(0), len(images) // BATCH
    optimiser = optax.adam(optax.warmup_cosine_decay_schedule(0, 1e-2, batches, epochs * batches))

    @jax.jit
    def step(params, state, points, mask, labels):
        loss, gradients = jax.value_and_grad(
            lambda p: jgo.cross_entropy(predict(p, points, mask), labels, reduction="mean")
        )(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    params, held_out = initial_params(rng), as_clouds(held_out)
    state = optimiser.init(params)
    for epoch in range(1, epochs + 1):
        for batch in rng.permutation(len(points))[: batches * BATCH].reshape(-1, BATCH):
            params, state, loss = step(params, state, points[batch], mask[batch], labels[batch])
        accuracy = np.mean(np.argmax(predict(params, *held_out), 1) == held_out_labels)
        print(f"epoch {epoch:2}: loss {loss:.3f}, held-out accuracy {accuracy:.1%}", flush=True)
    return accuracy


if __name__ == "__main__":
    main()
