"""The forward and backward passes of `max_pool` and `avg_pool`, in jnp.

`maxima.py` and `sums.py` reduce the windows, and this file divides, scales and blends the results.
A max pool's gradient goes to each maximum's place, which is its cell's number in the window.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import wide, widen
from jaxgpuops._ops.pooling import gathering, maxima, sums, views
from jaxgpuops._ops.pooling.geometry import MOST_SERIAL_TERMS, Geometry, planes
from jaxgpuops._triton.tiling import cdiv

_LEAST_CHANNELS = 16  # that make a gather of whole rows faster than a scatter


def _scaled(x: jax.Array, alpha: float) -> jax.Array:
    return x if alpha == 1 else alpha * widen(x)


def _blended(pooled: jax.Array, blend: jax.Array | None, alpha: float, beta: float) -> jax.Array:
    pooled = _scaled(pooled, alpha)
    return pooled if blend is None else pooled + beta * widen(blend)


def blend_gradient(dy: jax.Array, blend: jax.Array | None, beta: float) -> jax.Array | None:
    """Returns `beta * dy`, the gradient of `blend`, or None if there is no `blend`."""
    return None if blend is None else (beta * widen(dy)).astype(blend.dtype)


def max_pool(
    x: jax.Array,
    blend: jax.Array | None,
    *,
    geometry: Geometry,
    alpha: float,
    beta: float,
    with_place: bool = True,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns `alpha * max + beta * blend`, and if asked, each maximum's place in its window."""
    shape = geometry.pooled_shape(x.shape)
    if x.size == 0:
        return jnp.zeros(shape, x.dtype), jnp.zeros(shape, geometry.place_dtype)
    pooled, place = maxima.winners(x, geometry)
    return _blended(pooled, blend, alpha, beta).astype(x.dtype), place if with_place else None


def flat_indices(place: jax.Array, geometry: Geometry) -> jax.Array:
    """Turns places in windows into positions in the flattened spatial axes, or -1 for padding."""
    index, has_data, inner_cells = jnp.int32(0), jnp.bool_(True), geometry.cells
    for dim, axis in geometry.by_dim.items():
        inner_cells //= axis.window
        cell = place.astype(jnp.int32) // inner_cells % axis.window
        starts = axis.starts(views.numbers(axis)).astype(np.int32)
        position = views.along(starts, dim, place.ndim) + cell * axis.dilation
        index = index * axis.size + position
        has_data &= (position >= 0) & (position < axis.size)
    return jnp.where(has_data, index, -1)


def _scatter_windows(
    values: jax.Array, index: jax.Array, shape: tuple[int, ...], geometry: Geometry
) -> jax.Array:
    """Adds each window's value into zeros of `shape`, at the window's index unless that is -1."""
    small, large = planes(values.shape, geometry.dims), planes(shape, geometry.dims)
    copies = max(cdiv(geometry.overlap, MOST_SERIAL_TERMS), 1)
    copy = views.copy_of_each_window(geometry.axes)[None, :, None] if copies > 1 else 0
    batch, channel = jnp.arange(small.batch)[:, None, None], jnp.arange(small.channels)[None, None]
    cells = jnp.zeros((copies, *large), values.dtype).at[copy, batch, index.reshape(small), channel]
    added = cells.add(values.reshape(small), mode="drop", wrap_negative_indices=False)
    return added.sum(0).reshape(shape)


def _stored(of_windows: jax.Array) -> jax.Array:
    """Makes XLA store an array that has one value per window.

    A CPU would otherwise compute it anew, forward pass and all, for each input that a window holds.
    """
    return jax.lax.optimization_barrier(of_windows)


def max_pool_backward(
    dy: jax.Array, place: jax.Array, x: jax.Array, *, geometry: Geometry, alpha: float
) -> jax.Array:
    """Returns the gradient of `x`, of which only the shape and dtype are read."""
    if x.size == 0:
        return jnp.zeros_like(x)
    dy, place = _stored(dy), _stored(place)
    values = widen(_scaled(dy, alpha))
    is_regular = not any(axis.adaptive for axis in geometry.axes)
    has_rows = (
        planes(x.shape, geometry.dims).channels >= _LEAST_CHANNELS if not is_regular else True
    )
    if has_rows and gathering.fits(geometry.by_dim):
        return gathering.gathered(values, place, geometry.by_dim).astype(x.dtype)
    index = flat_indices(place, geometry)
    return _scatter_windows(values, index, x.shape, geometry).astype(x.dtype)


def _counts(x: jax.Array, geometry: Geometry) -> jax.Array:
    """What each window's sum is divided by."""
    count = jnp.ones((1,) * x.ndim, wide(x.dtype))
    for dim, axis in geometry.by_dim.items():
        counts = np.array([axis.window]) if axis.counts_all else axis.counts(views.numbers(axis))
        count *= views.along(counts.astype(count.dtype), dim, x.ndim)
    return count


def avg_pool(
    x: jax.Array, blend: jax.Array | None, *, geometry: Geometry, alpha: float, beta: float
) -> jax.Array:
    """Returns `alpha * mean + beta * blend` for each window."""
    if x.size == 0:
        return jnp.zeros(geometry.pooled_shape(x.shape), x.dtype)
    mean = sums.sums(x, geometry.by_dim) / _counts(x, geometry)
    return _blended(mean, blend, alpha, beta).astype(x.dtype)


def avg_pool_backward(
    dy: jax.Array, x: jax.Array, *, geometry: Geometry, alpha: float
) -> jax.Array:
    """Returns the gradient of `x`, of which only the shape and dtype are read."""
    if x.size == 0:
        return jnp.zeros_like(x)
    shares = widen(_stored(dy)) * (alpha / jnp.maximum(_counts(x, geometry), 1))
    if all(axis.is_global for axis in geometry.axes):  # rounds once for each window
        shares = _stored(shares.astype(x.dtype))
    return sums.spread(shares, geometry.by_dim).astype(x.dtype)
