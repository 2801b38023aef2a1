"""Trains a small CNN on scikit-learn's handwritten digits, through max_pool and avg_pool."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxgpuops as jgo

EPOCHS, BATCH = 15, 64
optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, EPOCHS * 22))


def load():
    digits = load_digits()
    images, labels = (
        (digits.images[..., None] / 16).astype(np.float32),
        digits.target.astype(np.int32),
    )
    return train_test_split(images, labels, test_size=0.2, random_state=0, stratify=labels)


def initial_params():
    shapes = [(3, 3, 1, 16), (3, 3, 16, 32), (128, 10)]
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [
        (jax.nn.initializers.he_normal()(key, shape), jnp.zeros(shape[-1]))
        for key, shape in zip(keys, shapes)
    ]


def convolve(x, kernel, bias):
    y = jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return jgo.relu(y, bias=bias)


def predict(params, images):
    first, second, (kernel, bias) = params
    x = jgo.max_pool(convolve(images, *first), (3, 3), strides=2, padding="SAME")
    x = jgo.avg_pool(convolve(x, *second), (2, 2), strides=2)
    return x.reshape(len(x), -1) @ kernel + bias


@jax.jit
def step(params, state, images, labels):
    loss, gradients = jax.value_and_grad(
        lambda p: jgo.cross_entropy(predict(p, images), labels, reduction="mean")
    )(params)
    updates, state = optimiser.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def main():
    print(f"Training on {jax.devices()[0].device_kind}.")
    images, held_out, labels, held_out_labels = load()
    params = initial_params()
    state, rng = optimiser.init(params), np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        for batch in rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(
            -1, BATCH
        ):
            params, state, loss = step(params, state, images[batch], labels[batch])
        accuracy = np.mean(predict(params, held_out).argmax(1) == held_out_labels)
        print(f"epoch {epoch:2}: loss {loss:.3f}, held-out accuracy {accuracy:.1%}", flush=True)
    return accuracy


if __name__ == "__main__":
    main()
