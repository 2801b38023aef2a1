"""Computes a pool's gradient in jnp with no scatter: each input sums over its few windows.

One value per window goes in, and one sum per input comes out. Each input axis is cut into blocks of
one stride, so that block b overlaps window b + shift for the same few shifts, whatever b is. A
meeting is a choice of one shift along each axis. It adds one term: the windows' values, shifted,
broadcast over the block and masked. A place is a cell's number in its window.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._ops.pooling.cpu import views
from jaxgpuops._ops.pooling.cpu.views import Axes
from jaxgpuops._ops.pooling.geometry import MOST_IN_A_TABLE, Axis, along
from jaxgpuops._triton.tiling import cdiv

MOST_MEETINGS = 9  # the most terms that are worth unrolling
_MOST_PADDED_APART = 4  # with more meetings than this, all share one padded copy


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """An input axis as blocks of one stride. Block b meets window b + shift, for each shift.

    So the windows' values only have to be moved and broadcast.
    """

    axis: Axis
    dim: int

    @property
    def side(self) -> int:
        """The number of inputs in a block."""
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
        met = (cdiv(axis.before - k, self.side) for k in range(0, axis.span, axis.dilation))
        return [shift for shift in met if first <= shift <= last]

    @property
    def edges(self) -> tuple[int, int]:
        """The padding of the windows that leaves every shift inside them."""
        return max(-min(self.shifts), 0), max(self.count + max(self.shifts) - self.axis.out, 0)

    def met(self, array: jax.Array, shift: int, padding: int) -> tuple[jax.Array, tuple[int, int]]:
        """Returns `array`, and the padding or cropping that moves window b + shift to index b.

        `array` already has `padding` entries before its first window.
        """
        first = shift + padding
        return array, (-first, first + self.count - array.shape[self.dim])

    def cells(self, shift: int) -> tuple[jax.Array, jax.Array]:
        """Returns which cell of window b + shift each input of block b is, and if it is one.

        Both have shape [1, side], since they are the same for every block.
        """
        axis, first = self.axis, self.axis.before - shift * self.side
        integer = np.min_scalar_type(-(axis.span + abs(first) + self.side))
        if integer.itemsize > 4 and not jax.enable_x64.value:
            integer = np.dtype(np.uint32)  # what is negative wraps to beyond the span
        start, span, dilation = np.array([first, axis.span - 1, axis.dilation]).astype(integer)
        distance = jax.lax.broadcasted_iota(integer, (1, self.side), 1) + start
        if first >= 0 and first + self.side <= axis.span == axis.window:
            return distance, jnp.ones(distance.shape, bool)
        return distance // dilation, (distance >= 0) & (distance <= span) & (
            distance % dilation == 0
        )


class _AdaptiveBlocks(_Blocks):
    """Each input is a block, and a shift counts back from the last window that holds it."""

    side = 1
    edges = (0, 0)

    @functools.cached_property
    def shifts(self) -> Sequence[int]:
        return range(self.axis.overlap)

    def _windows(self, shift: int) -> np.ndarray:
        return (np.arange(1, self.axis.size + 1) * self.axis.out - 1) // self.axis.size - shift

    def met(self, array: jax.Array, shift: int, padding: int) -> tuple[jax.Array, tuple[int, int]]:
        return jnp.take(array, self._windows(shift).clip(0), self.dim, mode="clip"), (0, 0)

    def cells(self, shift: int) -> tuple[jax.Array, jax.Array]:
        """Returns the same as `_Blocks.cells`, but with shape [size, 1]."""
        o = self._windows(shift)[:, None]
        cell = np.arange(self.axis.size)[:, None] - self.axis.starts(o)
        return jnp.asarray(cell, np.int32), jnp.asarray((o >= 0) & (cell < self.axis.lengths(o)))


def _blocks(axes: Axes) -> list[_Blocks]:
    return [
        (_AdaptiveBlocks if axis.adaptive else _Blocks)(axis, dim) for dim, axis in axes.items()
    ]


def _meetings(axes: Axes) -> int:
    return math.prod(len(blocks.shifts) for blocks in _blocks(axes))


def fits(axes: Axes) -> bool:
    """Whether `gathered` suits these windows: it needs few terms, and short tables if adaptive."""
    has_tables = all(a.size <= MOST_IN_A_TABLE for a in axes.values() if a.adaptive)
    return has_tables and _meetings(axes) <= MOST_MEETINGS


def gathered(values: jax.Array, places: jax.Array | None, axes: Axes) -> jax.Array:
    """Returns for each input the sum of the values of the windows that hold it.

    With `places`, as in a max pool, an input gets only the values of the windows that it won.
    """
    for dim, axis in axes.items():
        padded = dataclasses.replace(axis, size=axis.before + axis.size, before=0)
        if _meetings({dim: padded}) < _meetings({dim: axis}):  # its blocks start where windows do
            whole = gathered(values, places, {**axes, dim: padded})
            return views.sliced(whole, dim, axis.before, axis.size)
    every, rank = _blocks(axes), values.ndim
    shape = [axes[dim].size if dim in axes else values.shape[dim] for dim in range(-rank, 0)]
    if not _meetings(axes):
        return jnp.zeros(shape, values.dtype)
    # Each pooled axis becomes two: the block, and the input in it. `within` lists the second ones.
    within = [blocks.dim - (len(every) - 1 - i) for i, blocks in enumerate(every)]
    # Along the last axis, a test of bounds for each element would cost more than a padded copy.
    is_copied = -1 in axes or _meetings(axes) > _MOST_PADDED_APART
    edges = {blocks.dim: blocks.edges if is_copied else (0, 0) for blocks in every}

    def met(array: jax.Array, shifts: Sequence[int]) -> jax.Array:
        array, moves = views.padded(array, edges, 0), {}
        for blocks, shift in zip(every, shifts):
            array, moves[blocks.dim] = blocks.met(array, shift, edges[blocks.dim][0])
        return jnp.expand_dims(views.padded(array, moves, 0), within)

    terms = []
    for shifts in itertools.product(*[blocks.shifts for blocks in every]):
        found = [
            [along(table, dim, rank + len(every)) for table in blocks.cells(shift)]
            for blocks, shift, dim in zip(every, shifts, within)
        ]
        holds = functools.reduce(jnp.logical_and, [is_cell for _, is_cell in found])
        if places is not None:
            place = jnp.zeros((), places.dtype)
            for axis, (cell, _) in zip(axes.values(), found):
                place = place * np.array(axis.window).astype(place.dtype) + cell.astype(place.dtype)
            holds &= met(places, shifts) == place
        terms.append(jnp.where(holds, met(values, shifts), 0))
    covered = list(shape)
    for blocks in every:
        covered[blocks.dim] = blocks.count * blocks.side
    total = functools.reduce(jnp.add, terms).reshape(covered)
    return functools.reduce(lambda x, dim: views.sliced(x, dim, 0, shape[dim]), axes, total)
