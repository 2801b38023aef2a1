"""The forward and backward passes of `max_pool` and `avg_pool`, in plain jnp.

Both pools work one spatial axis at a time, whose `dim` counts from the end of the array's axes. A
cell is one element of a window, and a place is a cell's row-major number in its window. A max pool
saves each maximum's place, and its gradient goes there.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import lowest, wide, widen
from jaxgpuops._ops.pooling.geometry import MOST_SERIAL_TERMS, Axis, Geometry, along, planes
from jaxgpuops._triton.tiling import cdiv


def max_pool(
    x: jax.Array,
    blend: jax.Array | None,
    *,
    geometry: Geometry,
    alpha: float,
    beta: float,
    with_place: bool,
) -> tuple[jax.Array, jax.Array | None]:
    """Returns `alpha * max + beta * blend`, and if asked, each maximum's place in its window."""
    shape = geometry.pooled_shape(x.shape)
    if x.size == 0:
        return jnp.zeros(shape, x.dtype), jnp.zeros(shape, geometry.place_dtype)
    # JAX's gradient adds up an input's windows in the dtype that they are cut from.
    pooled, place, inner_cells = widen(x), jnp.zeros(x.shape, geometry.place_dtype), 1
    # The last axis goes first, so that of equal maxima the first in row-major order wins.
    for dim, axis in reversed(geometry.by_dim.items()):
        pooled, place = max_along(pooled, place, axis, dim, inner_cells)
        inner_cells *= axis.window
    return blended(pooled, blend, alpha, beta).astype(x.dtype), place if with_place else None


def max_along(
    x: jax.Array, place: jax.Array, axis: Axis, dim: int, inner_cells: int
) -> tuple[jax.Array, jax.Array]:
    """Returns each window's maximum along one axis, and its place. The first NaN wins.

    `place` has the places in the axes that are already pooled, which hold `inner_cells` cells.
    """
    cells = windows(x, axis, dim, lowest(x.dtype))
    cell = lax.broadcasted_iota(place.dtype, cells.shape, cells.ndim + dim)
    winner = lax.argmax(cells, cells.ndim + dim, place.dtype)
    winner = jnp.maximum(winner, first_with_data(axis, dim, x.ndim).astype(place.dtype))
    is_winner = cell == jnp.expand_dims(winner, dim)
    inner = jnp.where(is_winner, windows(place, axis, dim, 0), 0).sum(dim, place.dtype)
    maximum = jnp.where(is_winner, cells, 0).sum(dim, x.dtype)
    return maximum, winner * np.array(inner_cells).astype(place.dtype) + inner


def max_pool_backward(
    dy: jax.Array, x: jax.Array, *, place: jax.Array, geometry: Geometry, alpha: float
) -> jax.Array:
    """Returns the gradient of `x`: each window's `alpha * dy`, added at its maximum's place."""
    if x.size == 0:
        return jnp.zeros_like(x)
    small, large = planes(dy.shape, geometry.dims), planes(x.shape, geometry.dims)
    copies = max(cdiv(geometry.overlap, MOST_SERIAL_TERMS), 1)
    copy = _copy_of_each_window(geometry.axes)[None, :, None] if copies > 1 else 0
    batch, channel = jnp.arange(small.batch)[:, None, None], jnp.arange(small.channels)[None, None]
    index, values = flat_indices(place, geometry).reshape(small), alpha * widen(dy).reshape(small)
    sources = jnp.zeros((copies, *large), values.dtype).at[copy, batch, index, channel]
    dx = sources.add(values, mode="drop", wrap_negative_indices=False).sum(0)
    return dx.reshape(x.shape).astype(x.dtype)


def avg_pool(
    x: jax.Array, blend: jax.Array | None, *, geometry: Geometry, alpha: float, beta: float
) -> jax.Array:
    """Returns `alpha * mean + beta * blend` for each window."""
    if x.size == 0:
        return jnp.zeros(geometry.pooled_shape(x.shape), x.dtype)
    mean = _sums(widen(x), geometry) / counts(x, geometry)
    return blended(mean, blend, alpha, beta).astype(x.dtype)


def avg_pool_backward(
    dy: jax.Array, x: jax.Array, *, geometry: Geometry, alpha: float
) -> jax.Array:
    """Returns the gradient of `x`: each window's `alpha * dy`, shared evenly among its cells."""
    if x.size == 0:
        return jnp.zeros_like(x)
    shares = widen(dy) * (alpha / jnp.maximum(counts(x, geometry), 1))
    _, spread = jax.vjp(functools.partial(_sums, geometry=geometry), widen(jnp.zeros_like(x)))
    return spread(shares)[0].astype(x.dtype)


def _sums(x: jax.Array, geometry: Geometry) -> jax.Array:
    for dim, axis in geometry.by_dim.items():
        is_cut = axis.adaptive or axis.tiles
        x = windows(x, axis, dim, 0).sum(dim) if is_cut else sliding_sums(x, axis, dim)
    return x


def sliding_sums(x: jax.Array, axis: Axis, dim: int, most_terms: int = 64) -> jax.Array:
    """Sums regular windows along one axis.

    `reduce_window` adds one term after another, which is accurate only in a short sum. So a window
    of more than `most_terms` cells is the sum of its blocks' sums, and of the cells left over.
    """
    if axis.window <= most_terms:
        every = [axis if other == dim else Axis() for other in range(-x.ndim, 0)]
        sums = lax.reduce_window(
            x,
            0.0,
            lax.add,
            window_dimensions=[a.window for a in every],
            window_strides=[a.stride for a in every],
            padding=[(a.before, max(a.after, 0)) for a in every],
            window_dilation=[a.dilation for a in every],
        )
        return lax.slice_in_dim(sums, 0, axis.out, axis=x.ndim + dim)
    block = 8
    (blocks, rest), span = divmod(axis.window, block), block * axis.dilation
    starts = (axis.out - 1) * axis.stride + (blocks - 1) * span + 1  # where a block can start
    of_blocks = sliding_sums(x, dataclasses.replace(axis, window=block, stride=1, out=starts), dim)
    over_blocks = dataclasses.replace(axis, size=starts, window=blocks, dilation=span, before=0)
    sums = sliding_sums(of_blocks, over_blocks, dim, most_terms)
    tail = dataclasses.replace(axis, window=rest, before=axis.before - blocks * span)
    return sums + sliding_sums(x, tail, dim) if rest else sums


def counts(x: jax.Array, geometry: Geometry) -> jax.Array:
    """Returns the number of cells that each window's sum is divided by."""
    count = jnp.ones((1,) * x.ndim, wide(x.dtype))
    for dim, axis in geometry.by_dim.items():
        cells = np.array([axis.window]) if axis.counts_all else axis.counts(axis.numbers())
        count *= along(cells.astype(count.dtype), dim, x.ndim)
    return count


def blended(pooled: jax.Array, blend: jax.Array | None, alpha: float, beta: float) -> jax.Array:
    """Returns `alpha * pooled + beta * blend`. Integers stay integers if nothing scales them."""
    pooled = pooled if alpha == 1 else alpha * widen(pooled)
    return pooled if blend is None else pooled + beta * widen(blend)


def windows(x: jax.Array, axis: Axis, dim: int, fill: Any) -> jax.Array:
    """Replaces axis `dim` of `x` by two: the window, and the cell in it. Padding holds `fill`."""
    fill = np.array(fill, x.dtype)
    if axis.tiles:
        edges = [(axis.before, axis.after, 0) if d == dim else (0, 0, 0) for d in range(-x.ndim, 0)]
        shape = (*x.shape[:dim], axis.out, axis.window, *x.shape[x.ndim + dim + 1 :])
        return lax.pad(x, fill, edges).reshape(shape)
    o, k = axis.numbers()[:, None], jnp.arange(axis.window)[None, :]
    positions = jnp.asarray(axis.starts(o), int) + k * axis.dilation
    has_data = (positions >= 0) & (positions < axis.size) & (k < jnp.asarray(axis.lengths(o), int))
    positions = positions.clip(0, axis.size - 1) + _copy_of_each_window([axis])[:, None] * axis.size
    copies = jnp.tile(x, (cdiv(axis.overlap, MOST_SERIAL_TERMS),) + (1,) * (-dim - 1))
    index_dtype = np.promote_types(np.min_scalar_type(-copies.shape[dim]), np.int32)
    cells = jnp.take(copies, positions.astype(index_dtype), axis=dim, mode="clip")
    return jnp.where(along(has_data, dim, cells.ndim), cells, fill)


def _copy_of_each_window(axes: Sequence[Axis]) -> jax.Array:
    """Assigns each window to a copy of the input, so that few windows of a copy share a position.

    The gradient's scatter adds one term after another, which is accurate only in a short sum.
    """
    rank = jnp.zeros((), int)  # among the windows that can hold one position
    for axis in axes:
        turn = jnp.arange(axis.out) % axis.overlap
        rank = rank[..., None] * axis.overlap + along(turn, -1, rank.ndim + 1)
    return rank.ravel() // MOST_SERIAL_TERMS


def first_with_data(axis: Axis, dim: int, rank: int) -> Any:
    """Returns each window's first cell that is not padding. It wins if all tie with the padding."""
    return along(axis.cells_before(axis.numbers(), 0).clip(max=axis.window - 1), dim, rank)


def flat_indices(place: jax.Array, geometry: Geometry) -> jax.Array:
    """Turns places in windows into positions in the flattened spatial axes, or -1 for padding."""
    index, has_data, inner_cells = jnp.int32(0), jnp.bool_(True), geometry.cells
    for dim, axis in geometry.by_dim.items():
        inner_cells //= axis.window
        cell = place.astype(jnp.int32) // inner_cells % axis.window
        starts = axis.starts(axis.numbers()).astype(np.int32)
        position = along(starts, dim, place.ndim) + cell * axis.dilation
        index = index * axis.size + position
        has_data &= (position >= 0) & (position < axis.size)
    return jnp.where(has_data, index, -1)
