"""The passes of `max_unpool` in jnp: each value goes to its index in an array of zeros.

Forward also returns each value's destination for the backward pass: 0 if the value was dropped or
overwritten, 1 if it is in the result, and 255 if its plane (one image's channel) has a bad index.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import invalid_value, is_float
from jaxgpuops._core.numerics import chain
from jaxgpuops._ops.pooling.geometry import planes, with_spatial

_INVALID = 255  # the destination of a value whose plane holds a bad index


def _taken(array: jax.Array, index: jax.Array) -> jax.Array:
    """Gathers along axis 1 of [batch, positions, channels]. An index outside it is clipped."""
    return jnp.take_along_axis(array, index, 1, mode="clip", wrap_negative_indices=False)


def _invalidate(x: jax.Array, invalid: jax.Array) -> jax.Array:
    """Returns `x`, with NaN where `invalid` holds, or for integers their `invalid_value`."""
    if not is_float(x.dtype):
        return jnp.where(invalid, np.array(invalid_value(x.dtype), x.dtype), x)
    return _times_nan(x + jnp.where(invalid & (x == 0), 1, 0).astype(x.dtype), invalid)


def _times_nan(x: jax.Array, invalid: jax.Array) -> jax.Array:
    """Returns NaN where `invalid` holds and `x` is not 0, in derivatives too, and else `x`."""
    # NaN is made only where it is needed, because `jax.debug_nans` would find a constant one.
    is_sound = (~invalid).astype(x.dtype)
    return chain(x, is_sound / is_sound)


def _inside(index: jax.Array, positions: int) -> jax.Array:
    """Replaces a bad index by the last position, so that its value has a cotangent to make NaN."""
    return jnp.where((index < -1) | (index >= positions), positions - 1, index)


def max_unpool(
    y: jax.Array, indices: jax.Array, *, dims: range, sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Returns the result, and each value's destination. Of values with one index, the last wins."""
    shape = with_spatial(y.shape, dims, sizes)
    if 0 in [y.shape[dim] for dim in dims]:
        return jnp.zeros(shape, y.dtype), jnp.zeros_like(y, jnp.uint8)
    small, large = planes(y.shape, dims), planes(shape, dims)
    index = indices.reshape(small)
    invalid = jnp.any((index < -1) | (index >= large.positions), axis=1, keepdims=True)
    index = _inside(index, large.positions)
    # Positions count from 1, in the narrowest type, since there is an owner for each output.
    position = lax.broadcasted_iota(np.min_scalar_type(small.positions), small, 1) + 1
    in_each_plane = lax.ScatterDimensionNumbers((), (1,), (1,), (0, 2), (0, 2))
    nobody = jnp.zeros(large, position.dtype)
    owners = lax.scatter_max(nobody, index[..., None], position, in_each_plane, mode="drop")
    out = jnp.where(owners > 0, _taken(y.reshape(small), owners.astype(jnp.int32) - 1), 0)
    destinations = jnp.where(invalid, _INVALID, _taken(owners, index) == position) * (index >= 0)
    return _invalidate(out, invalid).reshape(shape), destinations.astype(jnp.uint8).reshape(y.shape)


def max_unpool_backward(
    cotangent: jax.Array, indices: jax.Array, destinations: jax.Array, *, dims: range
) -> jax.Array:
    """Returns the gradient of `y`: the cotangent at each value's index, or 0 if it was dropped."""
    flat = cotangent.reshape(planes(cotangent.shape, dims))
    found = _taken(flat, _inside(indices, flat.shape[1]).reshape(planes(indices.shape, dims)))
    return _times_nan(
        jnp.where(destinations != 0, found.reshape(indices.shape), 0), destinations == _INVALID
    )
