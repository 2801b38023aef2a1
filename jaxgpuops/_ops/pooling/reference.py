"""Pooling in jnp, one spatial axis at a time."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import is_float, lowest, spoiled_value, wide, widen
from jaxgpuops._ops.pooling.geometry import MOST_SERIAL_TERMS, Axis, Geometry, planes, with_spatial
from jaxgpuops._triton.tiling import cdiv

_MOST_UNROLLED = 8
_BLOCK = 32  # the cells that a long window is summed by


def _along(table: Any, dim: int, rank: int) -> Any:
    """Shapes a table to `rank` axes, with its own last one at `dim`, which counts from the end."""
    shape = table.shape + (1,) * (-dim - 1)
    return table.reshape((1,) * (rank - len(shape)) + shape)


def _is_unrolled(axis: Axis) -> bool:
    return axis.window <= _MOST_UNROLLED and not axis.adaptive


def _slices(x: jax.Array, axis: Axis, dim: int, fill: Any) -> list[jax.Array]:
    """For each cell of the window, that cell of every window."""
    padding = [(0, 0, 0)] * x.ndim
    padding[dim] = (axis.before, axis.after, 0)
    x = lax.pad(x, np.array(fill, x.dtype), padding)
    reach = (axis.out - 1) * axis.stride + 1
    firsts = range(0, axis.span, axis.dilation)
    return [lax.slice_in_dim(x, i, i + reach, axis.stride, x.ndim + dim) for i in firsts]


def _copy_of_each_window(axes: Sequence[Axis]) -> np.ndarray:
    """Deals windows out to copies of the input, so that few in one copy hold the same position.

    A scatter adds one term after another, but the copies' gradients can be added pairwise.
    """
    rank = np.zeros((), int)  # among the windows that can hold one position
    for axis in axes:
        rank = rank[..., None] * axis.overlap + np.arange(axis.out) % axis.overlap
    return rank.ravel() // MOST_SERIAL_TERMS


def _take_windows(x: jax.Array, positions: jax.Array, axis: Axis, dim: int) -> jax.Array:
    copies = cdiv(axis.overlap, MOST_SERIAL_TERMS)
    if copies > 1:
        positions += _copy_of_each_window([axis])[:, None] * axis.size
        x = jnp.tile(x, (copies,) + (1,) * (-dim - 1))
    return jnp.take(x, positions, axis=dim, mode="clip")


def _windows(x: jax.Array, axis: Axis, dim: int, fill: Any) -> jax.Array:
    """Replaces axis `dim` by two: the window, and the cell in it."""
    if axis.stride == axis.window == axis.span and axis.before == axis.after == 0:
        return x.reshape(*x.shape[:dim], axis.out, axis.window, *x.shape[x.ndim + dim + 1 :])
    starts, lengths = (jnp.asarray(a, int)[:, None] for a in (axis.starts(), axis.lengths()))
    cell = jnp.arange(axis.window)[None, :]
    positions = starts + cell * axis.dilation
    has_data = (positions >= 0) & (positions < axis.size) & (cell < lengths)
    values = _take_windows(x, jnp.clip(positions, 0, axis.size - 1), axis, dim)
    return jnp.where(_along(has_data, dim, values.ndim), values, np.array(fill, x.dtype))


def _max_along(
    x: jax.Array, place: jax.Array, axis: Axis, dim: int, inner_cells: int
) -> tuple[jax.Array, jax.Array]:
    """Pools one axis, carrying along each winner's place within the axes already pooled."""
    first = _along(np.minimum(axis.cells_before(0), axis.window - 1), dim, x.ndim)
    if _is_unrolled(axis):
        values, places = _slices(x, axis, dim, lowest(x.dtype)), _slices(place, axis, dim, 0)
        x, place = values[0], places[0]
        for k in range(1, axis.window):
            wins = ~(values[k] <= x) & (x == x)
            if k <= first.max():
                wins |= first == k
            x = jnp.where(wins, values[k], x)
            place = jnp.where(wins, places[k] + k * inner_cells, place)
        return x, place
    windows = _windows(x, axis, dim, lowest(x.dtype))
    cell = jnp.maximum(jnp.argmax(windows, dim), first)

    def winning(array: jax.Array) -> jax.Array:
        return jnp.take_along_axis(array, jnp.expand_dims(cell, dim), dim).squeeze(dim)

    inner = winning(_windows(place, axis, dim, 0)) if inner_cells > 1 else 0
    return winning(windows), (cell * inner_cells).astype(place.dtype) + inner


def _blended(pooled: jax.Array, blend: jax.Array | None, alpha: float, beta: float) -> jax.Array:
    pooled = pooled if alpha == 1 else alpha * widen(pooled)
    return pooled if blend is None else pooled + beta * widen(blend)


def max_pool(
    x: jax.Array,
    blend: jax.Array | None,
    *,
    geometry: Geometry,
    alpha: float,
    beta: float,
    with_place: bool = True,
) -> tuple[jax.Array, jax.Array | None]:
    """The result, and if asked, each winner's place in its window."""
    shape = geometry.pooled_shape(x.shape)
    if x.size == 0:
        return jnp.zeros(shape, x.dtype), jnp.zeros(shape, geometry.place_dtype)
    pooled, place, inner_cells = x, jnp.zeros(x.shape, geometry.place_dtype), 1
    # The last axis goes first, so that of equal maxima the first in row-major order wins.
    for axis, dim in reversed(list(zip(geometry.axes, geometry.dims))):
        pooled, place = _max_along(pooled, place, axis, dim, inner_cells)
        inner_cells *= axis.window
    return _blended(pooled, blend, alpha, beta).astype(x.dtype), place if with_place else None


def flat_indices(place: jax.Array, geometry: Geometry) -> jax.Array:
    """Places in windows as positions in the flattened spatial axes; -1 for padding."""
    index, has_data, inner_cells = jnp.int32(0), jnp.bool_(True), geometry.cells
    for axis, dim in zip(geometry.axes, geometry.dims):
        inner_cells //= axis.window
        cell = place.astype(jnp.int32) // inner_cells % axis.window
        position = _along(axis.starts().astype(np.int32), dim, place.ndim) + cell * axis.dilation
        index = index * axis.size + position
        has_data &= (position >= 0) & (position < axis.size)
    return jnp.where(has_data, index, -1)


def blend_gradient(dy: jax.Array, blend: jax.Array | None, beta: float) -> jax.Array | None:
    return None if blend is None else (beta * widen(dy)).astype(blend.dtype)


def _batch_and_channel(shape: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """Open indices for the outer axes of [batch, positions, channels]."""
    batch, _, channels = shape
    return jnp.arange(batch)[:, None, None], jnp.arange(channels)[None, None, :]


def _at(array: jax.Array, index: jax.Array) -> Any:
    """Indexes the middle axis of [batch, positions, channels]."""
    batch, channel = _batch_and_channel(index.shape)
    return array.at[batch, index, channel]


def _scatter_windows(
    values: jax.Array, index: jax.Array, shape: tuple[int, ...], geometry: Geometry
) -> jax.Array:
    """Adds each window's value into zeros of `shape`, at the window's index unless that is -1."""
    small, large = planes(values.shape, geometry.dims), planes(shape, geometry.dims)
    copies = max(cdiv(geometry.overlap, MOST_SERIAL_TERMS), 1)
    copy = _copy_of_each_window(geometry.axes)[None, :, None] if copies > 1 else 0
    batch, channel = _batch_and_channel(small)
    zeros = jnp.zeros((copies, *large), values.dtype)
    cells = zeros.at[copy, batch, index.reshape(small), channel]
    sums = cells.add(values.reshape(small), mode="drop", wrap_negative_indices=False)
    return sums.sum(0).reshape(shape)


def max_pool_backward(
    dy: jax.Array, place: jax.Array, x: jax.Array, *, geometry: Geometry, alpha: float
) -> jax.Array:
    """`x`'s gradient. Only its shape and dtype are read."""
    index = flat_indices(place, geometry)
    dx = _scatter_windows(alpha * widen(dy), index, x.shape, geometry)
    return dx.astype(x.dtype)


def _sliding_sums(x: jax.Array, axes: Mapping[int, Axis]) -> jax.Array:
    """Sums regular windows along the given dims at once, one cell after another."""
    along = [axes.get(dim, Axis()) for dim in range(-x.ndim, 0)]
    sums = lax.reduce_window(
        x,
        0.0,
        lax.add,
        window_dimensions=[axis.window for axis in along],
        window_strides=[axis.stride for axis in along],
        padding=[(axis.before, max(axis.after, 0)) for axis in along],
        window_dilation=[axis.dilation for axis in along],
    )
    for dim, axis in axes.items():
        sums = lax.slice_in_dim(sums, 0, axis.out, axis=x.ndim + dim)
    return sums


def _long_sums(x: jax.Array, axis: Axis, dim: int) -> jax.Array:
    """Sums regular windows of any length along one dim, in short sums of short sums."""
    if axis.window <= MOST_SERIAL_TERMS:
        return _sliding_sums(x, {dim: axis})
    if axis.overlap <= _BLOCK:
        return _windows(x, axis, dim, 0).sum(dim)
    blocks, rest = divmod(axis.window, _BLOCK)
    block_span = _BLOCK * axis.dilation
    reach = (axis.out - 1) * axis.stride + axis.span  # from the first window's start
    every_block = dataclasses.replace(axis, window=_BLOCK, stride=1, out=reach)
    block_sums = _sliding_sums(x, {dim: every_block})
    over_blocks = dataclasses.replace(
        axis, size=reach, window=blocks, dilation=block_span, before=0
    )
    sums = _long_sums(block_sums, over_blocks, dim)
    if rest:
        tail = dataclasses.replace(axis, window=rest, before=axis.before - blocks * block_span)
        sums += _sliding_sums(x, {dim: tail})
    return sums


def _window_sums(x: jax.Array, geometry: Geometry) -> jax.Array:
    sliding = {}
    for axis, dim in zip(geometry.axes, geometry.dims):
        if axis.adaptive or axis.is_global:
            x = _windows(x, axis, dim, 0).sum(dim)
        elif geometry.cells > MOST_SERIAL_TERMS:
            x = _long_sums(x, axis, dim)
        else:
            sliding[dim] = axis
    return _sliding_sums(x, sliding) if sliding else x


def avg_pool(
    x: jax.Array, blend: jax.Array | None, *, geometry: Geometry, alpha: float, beta: float
) -> jax.Array:
    if x.size == 0:
        return jnp.zeros(geometry.pooled_shape(x.shape), x.dtype)
    count = jnp.ones((1,) * x.ndim, wide(x.dtype))
    for axis, dim in zip(geometry.axes, geometry.dims):
        counts = np.array([axis.window]) if axis.counts_all else axis.counts()
        count *= jnp.asarray(_along(counts, dim, x.ndim), count.dtype)
    mean = _window_sums(widen(x), geometry) / count
    return _blended(mean, blend, alpha, beta).astype(x.dtype)


def _surviving(index: jax.Array, owners: jax.Array, spoiled: jax.Array) -> jax.Array:
    """The indices whose values reached the output, and -1 for the others."""
    position = lax.broadcasted_iota(jnp.int32, index.shape, 1)
    owner = _at(owners, index).get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where((owner == position) & ~spoiled, index, -1)


def _spoil(x: jax.Array, spoiled: jax.Array) -> jax.Array:
    if not is_float(x.dtype):
        return jnp.where(spoiled, np.array(spoiled_value(x.dtype), x.dtype), x)
    # NaN is made only where it is needed, because `jax.debug_nans` would find a constant one.
    return jnp.where(spoiled, 0 / (~spoiled).astype(x.dtype), x)


def max_unpool(
    y: jax.Array, indices: jax.Array, *, dims: range, sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """The result, and the indices whose values are in it."""
    shape = with_spatial(y.shape, dims, sizes)
    small, large = planes(y.shape, dims), planes(shape, dims)
    index = indices.reshape(small)
    spoiled = jnp.any((index < -1) | (index >= large.positions), axis=1, keepdims=True)
    owners = _at(jnp.full(large, -1, jnp.int32), index).max(
        lax.broadcasted_iota(jnp.int32, small, 1), mode="drop", wrap_negative_indices=False
    )
    kept = _surviving(index, owners, spoiled)
    out = _at(jnp.zeros(large, y.dtype), kept).add(
        y.reshape(small), mode="drop", wrap_negative_indices=False
    )
    return _spoil(out, spoiled).reshape(shape), (kept >= 0).astype(jnp.uint8).reshape(y.shape)


def max_unpool_backward(
    cotangent: jax.Array, indices: jax.Array, fates: jax.Array, *, dims: range
) -> jax.Array:
    kept = jnp.where(fates != 0, indices, -1)
    flat = cotangent.reshape(planes(cotangent.shape, dims))
    found = _at(flat, kept.reshape(planes(kept.shape, dims)))
    return found.get(mode="fill", fill_value=0, wrap_negative_indices=False).reshape(kept.shape)
