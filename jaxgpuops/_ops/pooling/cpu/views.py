"""Slices and pads that give jnp code the cells (the elements) of a pool's windows.

A `dim` counts from the end of an array's axes. XLA fuses slices and pads into their consumers, and
vectorises those on a CPU; what it gathers or reduces it may first write out whole.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgpuops._ops.pooling.geometry import Axis
from jaxgpuops._triton.tiling import cdiv

type Axes = Mapping[int, Axis]  # by dim


def padded(x: jax.Array, edges: Mapping[int, tuple[int, int]], fill: Any) -> jax.Array:
    """Pads, or where an edge is negative crops, the given dims."""
    config = [(*edges.get(dim, (0, 0)), 0) for dim in range(-x.ndim, 0)]
    return lax.pad(x, np.array(fill, x.dtype), config) if any(map(any, config)) else x


def sliced(x: jax.Array, dim: int, start: int, count: int, stride: int = 1) -> jax.Array:
    """Returns `count` entries along `dim`, from `start` on and `stride` apart."""
    return lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, x.ndim + dim)


def cell_numbers(axes: Axes) -> Iterator[tuple[int, ...]]:
    """Yields the coordinates of each cell of a window, in row-major order."""
    return itertools.product(*[range(axis.window) for axis in axes.values()])


def _cell(x: jax.Array, axes: Axes, numbers: Sequence[int], fill: Any) -> jax.Array:
    """Returns one cell of every window. It pads after it slices, which needs no copy of `x`."""
    edges = {}
    for (dim, axis), k in zip(axes.items(), numbers):
        shift = k * axis.dilation - axis.before
        first = min(max(cdiv(-shift, axis.stride), 0), axis.out)
        count = max(min(cdiv(axis.size - shift, axis.stride), axis.out) - first, 0)
        x = (
            sliced(x, dim, first * axis.stride + shift, count, axis.stride)
            if count
            else sliced(x, dim, 0, 0)
        )
        edges[dim] = first, axis.out - first - count
    return padded(x, edges, fill)


def cells(x: jax.Array, axes: Axes, fill: Any, *, may_copy: bool = True) -> list[jax.Array]:
    """Returns an array for each cell in row-major order, which holds that cell of every window.

    XLA writes out a padded slice that has several consumers, so those had better share one copy.
    """
    if may_copy:
        x = padded(x, {dim: (a.before, max(a.after, 0)) for dim, a in axes.items()}, fill)
        axes = {dim: dataclasses.replace(a, size=x.shape[dim], before=0) for dim, a in axes.items()}
    return [_cell(x, axes, numbers, fill) for numbers in cell_numbers(axes)]


def ranges(axis: Axis) -> list[range]:
    """Returns the input positions of each window's cells."""
    starts = [axis.starts(o) for o in range(axis.out)]
    return [
        range(i, i + axis.lengths(o) * axis.dilation, axis.dilation) for o, i in enumerate(starts)
    ]


def each_window(x: jax.Array, axis: Axis, dim: int) -> list[jax.Array]:
    """Returns one slice of `x` for each window along `dim`. The windows must have no padding."""
    return [sliced(x, dim, window.start, len(window), window.step) for window in ranges(axis)]
