"""The pieces of plain JAX that every family builds its baselines from."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.spec import Function, Variants

IN_BOUNDS = "promise_in_bounds"


def also_checkpointed(variants: Variants) -> Variants:
    """Each variant, and the same under `jax.checkpoint`, which saves nothing but the inputs."""
    return variants | {f"{name}, checkpoint": jax.checkpoint(f) for name, f in variants.items()}


def with_backward(forward: Function, backward: Function) -> Function:
    """A `custom_vjp` from its two passes."""
    function: Any = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    function.defvjp(forward, backward)
    return function


def count_distinct(ids: np.ndarray) -> int:
    """Returns the tightest bound that a baseline can give `jnp.unique` for these ids."""
    return int(np.count_nonzero(np.bincount(ids.ravel())))


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def mean_square(x: jax.Array) -> jax.Array:
    """The loss of a model that has no labels."""
    return jnp.square(widen(x)).mean()


def attention(queries: jax.Array, keys: jax.Array, values: jax.Array, **options: Any) -> jax.Array:
    """Returns `[batch, length, heads * width]`. We have no such op, so all contenders use it."""
    on_cudnn = queries.dtype == jnp.bfloat16 and jax.default_backend() == "gpu"
    options["implementation"] = "cudnn" if on_cudnn else "xla"
    attended = jax.nn.dot_product_attention(queries, keys, values, **options)
    return attended.reshape(*queries.shape[:2], -1)
