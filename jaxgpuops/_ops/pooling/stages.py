"""Splits a pool with large, overlapping windows into a sequence of cheaper pools, its stages.

A `Geometry` goes in, and a list of them comes out, each of which pools the result of the one
before. A 31x31 window, for instance, becomes 1x31 and then 31x1.

Each stage pools one axis. The last axis goes first, and along an axis neighbouring cells are pooled
first, so that of equal maxima the first in row-major order still wins.
"""

import dataclasses
import math

from jaxgpuops._ops.pooling.geometry import Axis, Geometry, identity_axis
from jaxgpuops._triton.tiling import cdiv

_MOST_CELLS = 16  # that a factor of a long window should have
_COST_OF_A_STAGE = 7  # the cost of moving a stage's arrays, per input, in visits to a cell


def tiled(axis: Axis) -> tuple[Axis, Axis] | None:
    """Splits an axis into a pool of disjoint tiles and one over their results, or returns None.

    That works where every window is made of several whole tiles of more than one cell.
    """
    side = math.gcd(axis.window, axis.stride, axis.before)
    if axis.adaptive or axis.dilation > 1 or side in (1, axis.window):
        return None
    count = cdiv(axis.size, side)
    tiles = Axis(size=axis.size, out=count, window=side, stride=side, divides_as=Axis())
    return tiles, dataclasses.replace(
        axis,
        size=count,
        window=axis.window // side,
        stride=axis.stride // side,
        before=axis.before // side,
        divides_as=axis.dividing,
    )


def _factors(axis: Axis) -> list[Axis]:
    """Splits one axis into stages, where that costs less.

    A window of `a * b` cells becomes b pieces of a cells, and a piece is pooled at every position.
    """
    if axis.window > _MOST_CELLS and (pair := tiled(axis)):
        return min([axis], [pair[0], *_factors(pair[1])], key=_cost_along)
    if axis.adaptive or axis.window <= max(_MOST_CELLS, 2 * _COST_OF_A_STAGE * axis.stride):
        return [axis]
    divisors = [a for a in range(2, math.isqrt(axis.window) + 1) if axis.window % a == 0]
    if not divisors:
        return [axis]
    cells = max((a for a in divisors if a <= _MOST_CELLS), default=divisors[0])
    # Pieces that hold only padding are left out, to be the padding of the next stage.
    before = min(axis.before, (cells - 1) * axis.dilation)
    count = axis.size + before
    pieces = dataclasses.replace(
        axis, out=count, window=cells, stride=1, before=before, divides_as=Axis()
    )
    over_pieces = dataclasses.replace(
        axis,
        size=count,
        window=axis.window // cells,
        dilation=axis.dilation * cells,
        before=axis.before - before,
        divides_as=axis.dividing,
    )
    return min([axis], [pieces, *_factors(over_pieces)], key=_cost_along)


def _cost_along(axes: list[Axis]) -> int:
    return sum(axis.out * axis.window + axis.size * _COST_OF_A_STAGE for axis in axes)


def cost(stages: list[Geometry]) -> int:
    """Estimates the work of these stages for one image and channel, in visits to a cell."""
    windows = sum(s.cells * math.prod(axis.out for axis in s.axes) for s in stages)
    return windows + _COST_OF_A_STAGE * sum(math.prod(a.size for a in s.axes) for s in stages)


def separated(geometry: Geometry) -> list[Geometry]:
    """Returns the stages of a pool, in the order in which the forward pass runs them."""
    stages = []
    for i, axis in reversed(list(enumerate(geometry.axes))):
        waiting = [identity_axis(other.size) for other in geometry.axes[:i]]
        pooled = [identity_axis(other.out) for other in geometry.axes[i + 1 :]]
        for factor in [] if axis.is_identity else _factors(axis):
            stages.append(dataclasses.replace(geometry, axes=(*waiting, factor, *pooled)))
    return stages or [geometry]
