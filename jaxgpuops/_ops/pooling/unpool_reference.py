"""Unpooling in jnp."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import is_float, spoiled_value
from jaxgpuops._ops.pooling.geometry import planes, with_spatial


def _taken(array: jax.Array, index: jax.Array) -> jax.Array:
    """From the middle axis of [batch, positions, channels]; any value for an index outside it."""
    return jnp.take_along_axis(array, index, 1, mode="clip", wrap_negative_indices=False)


def _spoil(x: jax.Array, spoiled: jax.Array) -> jax.Array:
    if not is_float(x.dtype):
        return jnp.where(spoiled, np.array(spoiled_value(x.dtype), x.dtype), x)
    # NaN is made only where it is needed, because `jax.debug_nans` would find a constant one.
    return jnp.where(spoiled, 0 / (~spoiled).astype(x.dtype), x)


def max_unpool(
    y: jax.Array, indices: jax.Array, *, dims: range, sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The result, and each value's fate, which is 0 if it is not in the result."""
    shape = with_spatial(y.shape, dims, sizes)
    small, large = planes(y.shape, dims), planes(shape, dims)
    if not small.positions:
        return jnp.zeros(shape, y.dtype), jnp.zeros(y.shape, jnp.uint8)
    index = indices.reshape(small)
    spoiled = jnp.any((index < -1) | (index >= large.positions), axis=1, keepdims=True)
    # Positions count from 1, in the narrowest type, since there is an owner for each output.
    position = lax.broadcasted_iota(np.min_scalar_type(small.positions), small, 1) + 1
    in_each_plane = lax.ScatterDimensionNumbers((), (1,), (1,), (0, 2), (0, 2))
    nobody = jnp.zeros(large, position.dtype)
    owners = lax.scatter_max(nobody, index[..., None], position, in_each_plane, mode="drop")
    out = jnp.where(owners > 0, _taken(y.reshape(small), owners.astype(jnp.int32) - 1), 0)
    survived = (_taken(owners, index) == position) & (index >= 0) & ~spoiled
    return _spoil(out, spoiled).reshape(shape), survived.astype(jnp.uint8).reshape(y.shape)


def max_unpool_backward(
    cotangent: jax.Array, indices: jax.Array, fates: jax.Array, *, dims: range
) -> jax.Array:
    flat = cotangent.reshape(planes(cotangent.shape, dims))
    found = _taken(flat, indices.reshape(planes(indices.shape, dims)))
    return jnp.where(fates != 0, found.reshape(indices.shape), 0)
