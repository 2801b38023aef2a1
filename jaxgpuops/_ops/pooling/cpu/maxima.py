"""Finds each window's maximum and its place, which is its cell's number in the window, in jnp.

Small windows are unrolled. Larger or adaptive ones are pooled one axis at a time, by the method
that `_along` chooses. The first maximum in row-major order wins, and NaN wins over any number.
`step` is always the amount by which one cell advances the place.

XLA's own maximum over an axis drops NaN on a CPU once the array is large, so none is used here.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import lowest
from jaxgpuops._ops.pooling import reference, stages
from jaxgpuops._ops.pooling.cpu import views
from jaxgpuops._ops.pooling.cpu.views import Axes
from jaxgpuops._ops.pooling.geometry import Axis, Geometry, along
from jaxgpuops._triton.tiling import cdiv

_MOST_AT_ONCE = 27  # cells of a window
_MOST_UNROLLED = 16  # cells along one axis
_MOST_WINDOWS = 16  # that are sliced out one by one
_MOST_COPIES = 2  # of the input, in gathered windows
_BLOCK = 8  # the cells of which a long window takes a first maximum
_MOST_INDEXED = 2**30  # cells, with int32
_GROWTH = 4  # of the pieces that overlapping windows are put together from


class Winners(NamedTuple):
    """The maxima over the axes pooled so far, and their places, which are None at the start."""

    values: jax.Array
    places: jax.Array | None


def _best(
    candidates: Sequence[Winners], offsets: Sequence[int], counts: Sequence[Any], dtype: np.dtype
) -> Winners:
    """Returns the first maximum of the candidates that count. Its offset is added to its place."""
    *earlier, last = (
        (
            values,
            (0 if inner is None else inner.astype(dtype)) + np.array(offset, dtype),
            does_count,
        )
        for (values, inner), offset, does_count in zip(candidates, offsets, counts)
    )
    best = functools.reduce(jnp.maximum, [values for values, _ in candidates])
    winner = jnp.broadcast_to(last[1], best.shape)
    for values, place, does_count in reversed(earlier):
        winner = jnp.where(((values == best) | (values != values)) & does_count, place, winner)
    return Winners(best, winner.astype(dtype))


def _unrolled(found: Winners, axes: Axes, step: int, dtype: np.dtype) -> Winners:
    """Pools several axes at once, with one slice for each cell of the window."""
    values = views.cells(found.values, axes, lowest(found.values.dtype))
    places = [None] * len(values) if found.places is None else views.cells(found.places, axes, 0)

    def counts(cell: Sequence[int]) -> Any:
        """Whether this cell may win: padding before the data must not win a tie with the data."""
        has_begun: Any = True
        for (dim, axis), k in zip(axes.items(), cell):
            if k * axis.dilation < axis.before:
                first = reference.first_with_data(axis, dim, found.values.ndim)
                has_begun = has_begun & (first <= k)
        return has_begun

    offsets, cells = range(0, step * len(values), step), views.cell_numbers(axes)
    return _best(list(map(Winners, values, places)), offsets, list(map(counts, cells)), dtype)


def _argmax(x: jax.Array, dim: int) -> jax.Array:
    """Returns the argmax along `dim`, and keeps that axis.

    XLA's own argmax is slow, so this finds the best block of cells first, and then the cell in it.
    """
    size = x.shape[dim]
    if size <= _MOST_UNROLLED:
        return jnp.argmax(x, dim, keepdims=True)
    blocks = {dim: Axis(size=size, out=cdiv(size, _BLOCK), window=_BLOCK, stride=_BLOCK)}
    maxima = functools.reduce(jnp.maximum, views.cells(x, blocks, lowest(x.dtype), may_copy=False))
    start = _argmax(maxima, dim) * _BLOCK
    block = jnp.take_along_axis(x, start + along(jnp.arange(_BLOCK), dim, x.ndim), dim, mode="clip")
    return start + jnp.argmax(block, dim, keepdims=True)


def _searched(windows: Winners, dim: int, first: Any, step: int, dtype: np.dtype) -> Winners:
    """Pools the whole of axis `dim` to size 1 with an argmax. No cell before `first` wins."""
    cell = jnp.maximum(_argmax(windows.values, dim), first)
    values, inner = jax.tree.map(lambda a: jnp.take_along_axis(a, cell, dim, mode="clip"), windows)
    places = cell.astype(dtype) * np.array(step, dtype)
    return Winners(values, places if inner is None else places + inner.astype(dtype))


def _in_pieces(found: Winners, axis: Axis, dim: int, step: int, dtype: np.dtype) -> Winners:
    """Pools long, overlapping windows from the maxima of ever longer pieces at every position.

    The last two pieces of a window may overlap, which does not change a maximum.
    """
    length, size, before = 1, axis.size, axis.before
    while True:
        count = min(axis.window // length, _GROWTH)
        count, apart = (count, length) if count > 1 else (2, axis.window - length)
        level = dataclasses.replace(
            axis, size=size, window=count, dilation=axis.dilation * apart, before=before
        )
        length += (count - 1) * apart
        if length == axis.window:
            return _unrolled(found, {dim: level}, step * apart, dtype)
        # Pieces that hold only padding are left out, to be the padding of the next level.
        reach = min(before, level.span - 1)
        size, before = size + reach, before - reach
        level = dataclasses.replace(level, out=size, stride=1, before=reach)
        found = _unrolled(found, {dim: level}, step * apart, dtype)


def _along(found: Winners, axis: Axis, dim: int, step: int) -> Winners:
    """Pools one axis, by the method that suits the length and the number of its windows."""
    dtype = np.min_scalar_type(step * axis.window - 1)
    rank, fill = found.values.ndim, lowest(found.values.dtype)
    if axis.window > _MOST_INDEXED:
        so_far = jnp.zeros(found.values.shape, dtype) if found.places is None else found.places
        return Winners(*reference.max_along(found.values, so_far.astype(dtype), axis, dim, step))
    if axis.window <= _MOST_UNROLLED and not axis.adaptive:
        return _unrolled(found, {dim: axis}, step, dtype)
    if axis.out <= _MOST_WINDOWS and not axis.is_padded and axis.overlap <= _MOST_UNROLLED:
        values = views.each_window(found.values, axis, dim)
        places = (
            [None] * axis.out
            if found.places is None
            else views.each_window(found.places, axis, dim)
        )
        pooled = [_searched(window, dim, 0, step, dtype) for window in map(Winners, values, places)]
        return jax.tree.map(lambda *each: jnp.concatenate(each, dim), *pooled)
    if pair := stages.tiled(axis):
        return _along(_along(found, pair[0], dim, step), pair[1], dim, step * pair[0].window)
    if not axis.adaptive and axis.out * axis.window > _MOST_COPIES * axis.size:
        return _in_pieces(found, axis, dim, step, dtype)
    inner = None if found.places is None else reference.windows(found.places, axis, dim, 0)
    windows = Winners(reference.windows(found.values, axis, dim, fill), inner)
    first = reference.first_with_data(axis, dim - 1, rank + 1) if axis.before else 0
    return jax.tree.map(lambda a: a.squeeze(dim), _searched(windows, dim, first, step, dtype))


def winners(x: jax.Array, geometry: Geometry) -> tuple[jax.Array, jax.Array]:
    """Returns each window's maximum and its place, both in the pooled shape."""
    found, axes = Winners(x, None), geometry.by_dim
    if geometry.cells <= _MOST_AT_ONCE and not any(axis.adaptive for axis in axes.values()):
        found = _unrolled(found, axes, 1, geometry.place_dtype)
    else:
        # The last axis goes first, so that of equal maxima the first in row-major order wins.
        for dim in reversed(axes):
            step = math.prod(axis.window for later, axis in axes.items() if later > dim)
            found = _along(found, axes[dim], dim, step)
    assert found.places is not None
    return found.values, found.places
