"""Ways for jnp code to get at a pool's cells, and at the windows that hold an input.

A `dim` counts from the end of an array's axes. XLA fuses slices and pads into their consumers, and
vectorises those on a CPU; what it gathers or reduces it may first write out whole.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._ops.pooling.geometry import MOST_SERIAL_TERMS, Axis
from jaxgpuops._triton.tiling import cdiv

type Axes = Mapping[int, Axis]  # by dim

MOST_IN_A_TABLE = 4096  # a longer constant would slow the compiler


def along(table: Any, dim: int, rank: int) -> Any:
    """Shapes a table to `rank` axes, with its own last one at `dim`."""
    shape = table.shape + (1,) * (-dim - 1)
    return table.reshape((1,) * (rank - len(shape)) + shape)


def numbers(axis: Axis) -> Any:
    """The windows' numbers, as a constant unless that would be long."""
    is_constant = axis.out <= MOST_IN_A_TABLE or axis.overflows and axis.adaptive
    return np.arange(axis.out) if is_constant else jnp.arange(axis.out)


def padded(x: jax.Array, edges: Mapping[int, tuple[int, int]], fill: Any) -> jax.Array:
    """Pads, or where an edge is negative crops, the given dims."""
    config = [(*edges.get(dim, (0, 0)), 0) for dim in range(-x.ndim, 0)]
    return lax.pad(x, np.array(fill, x.dtype), config) if any(map(any, config)) else x


def sliced(x: jax.Array, dim: int, start: int, count: int, stride: int = 1) -> jax.Array:
    return lax.slice_in_dim(x, start, start + (count - 1) * stride + 1, stride, x.ndim + dim)


def _cell_numbers(axes: Axes) -> Iterator[tuple[int, ...]]:
    return itertools.product(*[range(axis.window) for axis in axes.values()])


def cell(x: jax.Array, axes: Axes, numbers: Sequence[int], fill: Any) -> jax.Array:
    """One cell of every window. It pads after it slices, which needs no copy of `x`."""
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
    """For each cell of the window in row-major order, that cell of every window.

    XLA writes out a padded slice that has several consumers, so those had better share one copy.
    """
    if may_copy:
        x = padded(x, {dim: (a.before, max(a.after, 0)) for dim, a in axes.items()}, fill)
        axes = {dim: dataclasses.replace(a, size=x.shape[dim], before=0) for dim, a in axes.items()}
    return [cell(x, axes, numbers, fill) for numbers in _cell_numbers(axes)]


def each_window(x: jax.Array, axis: Axis, dim: int) -> list[jax.Array]:
    """For windows without padding."""
    numbers = np.arange(axis.out)
    bounds = zip(
        axis.starts(numbers).tolist(), np.broadcast_to(axis.lengths(numbers), axis.out).tolist()
    )
    return [sliced(x, dim, start, length, axis.dilation) for start, length in bounds]


def copy_of_each_window(axes: Sequence[Axis]) -> jax.Array:
    """Deals windows out to copies of the input, so that few in one copy hold the same position.

    A scatter adds one term after another, but the copies' gradients can be added pairwise.
    """
    rank = jnp.zeros((), int)  # among the windows that can hold one position
    for axis in axes:
        turn = jnp.arange(axis.out) % axis.overlap
        rank = rank[..., None] * axis.overlap + along(turn, -1, rank.ndim + 1)
    return rank.ravel() // MOST_SERIAL_TERMS


def windows(x: jax.Array, axis: Axis, dim: int, fill: Any) -> jax.Array:
    """Replaces axis `dim` by two: the window, and the cell in it."""
    if axis.tiles:
        x = padded(x, {dim: (axis.before, axis.after)}, fill)
        return x.reshape(*x.shape[:dim], axis.out, axis.window, *x.shape[x.ndim + dim + 1 :])
    o, k = numbers(axis)[:, None], jnp.arange(axis.window)[None, :]
    positions = jnp.asarray(axis.starts(o), int) + k * axis.dilation
    has_data = (positions >= 0) & (positions < axis.size) & (k < jnp.asarray(axis.lengths(o), int))
    positions = jnp.clip(positions, 0, axis.size - 1)
    copies = cdiv(axis.overlap, MOST_SERIAL_TERMS)
    if copies > 1:
        positions += copy_of_each_window([axis])[:, None] * axis.size
        x = jnp.tile(x, (copies,) + (1,) * (-dim - 1))
    values = jnp.take(x, positions, axis=dim, mode="clip")
    return jnp.where(along(has_data, dim, values.ndim), values, np.array(fill, x.dtype))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """An input axis as blocks of one stride, all of whose cells meet the same windows.

    Block b meets window b + shift for each of the shifts, so the windows' values only have to be
    moved and broadcast.
    """

    axis: Axis

    @property
    def side(self) -> int:
        return self.axis.size if self.axis.out == 1 else self.axis.stride

    @property
    def count(self) -> int:
        return cdiv(self.axis.size, self.side)

    @functools.cached_property
    def shifts(self) -> Sequence[int]:
        axis = self.axis
        first = max(cdiv(axis.before - axis.span + 1, self.side), 1 - self.count)
        last = min(cdiv(axis.before, self.side), axis.out - 1)
        if axis.dilation <= self.side:
            return range(first, last + 1)
        met = cdiv(axis.before - np.arange(axis.window) * axis.dilation, self.side)  # type: ignore
        return [shift for shift in met.tolist() if first <= shift <= last]


def meetings(axes: Axes) -> float:
    """How many windows `gathered` looks at for each input."""
    return math.prod(math.inf if a.adaptive else len(Blocks(a).shifts) for a in axes.values())


def gathered(values: jax.Array, places: jax.Array | None, axes: Axes) -> jax.Array:
    """For each input, the sum of the values of the windows that hold it, or that it won."""
    blocks = {dim: Blocks(axis) for dim, axis in axes.items()}
    shape = [axes[dim].size if dim in axes else values.shape[dim] for dim in range(-values.ndim, 0)]
    if not meetings(axes):
        return jnp.zeros(shape, values.dtype)
    within = [values.ndim + dim + i + 1 for i, dim in enumerate(axes)]
    # Along the last axis, a test of bounds for each element would cost more than a padded copy.
    copies = -1 in axes or meetings(axes) > 4 and places is not None
    is_huge = math.prod(axis.span + axis.size for axis in axes.values()) >= 2**31
    integer = (
        places.dtype if is_huge and places is not None and places.dtype.itemsize > 2 else np.int32
    )

    def moved(array: jax.Array, shifts: Sequence[int]) -> jax.Array:
        if copies:
            edges = {
                d: (-min(b.shifts), b.count + max(b.shifts) - b.axis.out) for d, b in blocks.items()
            }
            array = padded(array, edges, 0)
            for (dim, b), shift in zip(blocks.items(), shifts):
                array = sliced(array, dim, shift - min(b.shifts), b.count)
        else:
            edges = {d: (-s, b.count + s - b.axis.out) for (d, b), s in zip(blocks.items(), shifts)}
            array = padded(array, edges, 0)
        return jnp.expand_dims(array, within)

    terms = []
    for shifts in itertools.product(*[b.shifts for b in blocks.values()]):
        holds, place = jnp.bool_(True), jnp.zeros((), integer)
        for b, position, shift in zip(blocks.values(), within, shifts):
            axis, first = b.axis, b.axis.before - shift * b.side
            sides = [b.side if i == position else 1 for i in range(values.ndim + len(axes))]
            distance = lax.broadcasted_iota(integer, sides, position) + np.array(first).astype(
                integer
            )
            if first < 0 or first + b.side > axis.span or axis.dilation > 1:
                holds &= (distance >= 0) & (distance < axis.span) & (distance % axis.dilation == 0)
            else:
                holds &= jnp.ones(sides, bool)
            place = place * np.array(axis.window).astype(integer) + distance // axis.dilation
        if places is not None:
            holds &= moved(places, shifts).astype(integer) == place
        terms.append(jnp.where(holds, moved(values, shifts), 0))
    whole = [
        blocks[d].count * blocks[d].side if d in axes else shape[d] for d in range(-values.ndim, 0)
    ]
    total = functools.reduce(jnp.add, terms).reshape(whole)
    return functools.reduce(lambda x, dim: sliced(x, dim, 0, shape[dim]), axes, total)
