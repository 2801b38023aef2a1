"""Sums each window of a pool in jnp (`sums`), and computes the transpose of that (`spread`).

They are an average pool's two passes, without the division. Small windows are unrolled. Others go
one axis at a time, and long ones are summed in blocks, which keeps float32 accurate.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._ops.pooling import reference, stages
from jaxgpuops._ops.pooling.cpu import gathering, views
from jaxgpuops._ops.pooling.cpu.views import Axes
from jaxgpuops._ops.pooling.geometry import MOST_SERIAL_TERMS, Axis, with_spatial

_MOST_UNROLLED = 16  # terms
_MOST_PADDED = 9  # terms that are padded one by one
_MOST_WINDOWS = 16  # that are sliced out one by one


def _total(terms: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, terms)


def _is_unrolled(axes: Axes) -> bool:
    most = _MOST_PADDED if any(axis.is_padded for axis in axes.values()) else _MOST_UNROLLED
    is_regular = not any(axis.adaptive for axis in axes.values())
    return is_regular and math.prod(axis.window for axis in axes.values()) <= most


def _sliding(x: jax.Array, axis: Axis, dim: int) -> jax.Array:
    """Sums regular windows, in blocks as soon as that visits fewer cells."""
    is_cheap = axis.out * axis.window <= _MOST_UNROLLED * max(axis.size, axis.out)
    return reference.sliding_sums(x, axis, dim, MOST_SERIAL_TERMS if is_cheap else _MOST_UNROLLED)


def _whole(x: jax.Array, dim: int) -> jax.Array:
    """Sums the whole of axis `dim`, and keeps it with size 1."""
    if x.shape[dim] > _MOST_UNROLLED:
        return x.sum(dim, keepdims=True)
    return _total([views.sliced(x, dim, k, 1) for k in range(x.shape[dim])])


def _is_few(axis: Axis) -> bool:
    """Whether the windows are few enough to take one by one, and each is a slice."""
    is_slice = not axis.is_padded and axis.dilation == 1
    return is_slice and axis.out <= _MOST_WINDOWS and axis.overlap <= 3 and not axis.tiles


def _segments(axis: Axis) -> list[tuple[range, list[int]]]:
    """Cuts the axis wherever a window starts or ends. Returns each piece, with its windows."""
    windows = views.ranges(axis)
    cuts = sorted({0, axis.size, *[w.start for w in windows], *[w.stop for w in windows]})
    return [
        (range(start, stop), [o for o, window in enumerate(windows) if start in window])
        for start, stop in itertools.pairwise(cuts)
    ]


def _by_segments(x: jax.Array, axis: Axis, dim: int) -> jax.Array:
    """Sums each piece of `_segments` once, and then each window from its pieces."""
    terms: list[list[jax.Array]] = [[] for _ in range(axis.out)]
    for piece, windows in _segments(axis):
        total = _whole(widen(views.sliced(x, dim, piece.start, len(piece))), dim)
        for o in windows:
            terms[o].append(total)
    return jnp.concatenate(list(map(_total, terms)), dim)


def _along(x: jax.Array, axis: Axis, dim: int) -> jax.Array:
    """Sums the windows along one axis, by the method that suits their length and number."""
    if _is_few(axis):
        return _by_segments(x, axis, dim)
    x = widen(x)
    if _is_unrolled({dim: axis}) and not axis.is_padded:
        return _total(views.cells(x, {dim: axis}, 0))
    if axis.window > _MOST_UNROLLED and (pair := stages.tiled(axis)):
        return _along(_along(x, pair[0], dim), pair[1], dim)
    if axis.adaptive or (axis.tiles and axis.window > _MOST_UNROLLED):
        return reference.windows(x, axis, dim, 0).sum(dim)
    return _sliding(x, axis, dim)


def sums(x: jax.Array, axes: Axes) -> jax.Array:
    """Returns the sum of each window, in float32 or wider."""
    whole = [dim for dim, axis in axes.items() if axis.is_global]
    x = widen(x).sum(whole, keepdims=True) if whole else x
    axes = {dim: axis for dim, axis in axes.items() if dim not in whole}
    if _is_unrolled(axes):
        is_dense = math.prod(axis.overlap for axis in axes.values()) > 4
        return _total(views.cells(widen(x), axes, 0, may_copy=is_dense))
    for dim, axis in axes.items():
        x = _along(x, axis, dim)
    return x


def _spread_along(values: jax.Array, axis: Axis, dim: int) -> jax.Array:
    """Computes `spread` along one axis."""
    if axis.adaptive and axis.window > _MOST_UNROLLED and _is_few(axis):
        pieces = [
            jnp.repeat(_total([views.sliced(values, dim, o, 1) for o in windows]), len(piece), dim)
            for piece, windows in _segments(axis)
        ]
        return jnp.concatenate(pieces, dim)
    if (axis.adaptive or axis.stride > 1) and gathering.fits({dim: axis}):
        return gathering.gathered(values, None, {dim: axis})
    if pair := stages.tiled(axis):
        return _spread_along(_spread_along(values, pair[1], dim), pair[0], dim)
    if axis.adaptive:
        zeros = jnp.zeros(
            with_spatial(values.shape, range(dim, dim + 1), [axis.size]), values.dtype
        )
        return jax.vjp(functools.partial(_along, axis=axis, dim=dim), zeros)[1](values)[0]
    apart = [(0, 0, (axis.stride - 1) * (d == dim)) for d in range(-values.ndim, 0)]
    return _sliding(lax.pad(values, np.zeros((), values.dtype), apart), axis.mirrored(), dim)


def spread(values: jax.Array, axes: Axes) -> jax.Array:
    """Returns for each input the sum of the values of the windows that hold it."""
    if gathering.fits(axes) and not any(axis.adaptive for axis in axes.values()):
        return gathering.gathered(values, None, axes)
    for dim in reversed(list(axes)):
        # Fused, the last axis's gather would be repeated for every row.
        values = _spread_along(lax.optimization_barrier(values), axes[dim], dim)
    return values
