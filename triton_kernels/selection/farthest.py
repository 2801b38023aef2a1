"""Kernels for farthest-point sampling.

`points` is `[clouds, width, length]`. A point's gap is its squared distance to the nearest point
that is already chosen, or -1 if it is chosen itself or is not valid. The next point is the first
with the greatest gap, and -1 if no gap is 0 or more.
"""

import triton
import triton.language as tl

from ..common import program
from .ordering import first_maximum


@triton.jit
def _farthest(gaps: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the greatest gap and its point. Gaps sort as their bits, which reduce faster."""
    bits = gaps.to(tl.int64 if gaps.dtype == tl.float64 else tl.int32, bitcast=True)
    best, point = first_maximum(bits, position)
    return best.to(gaps.dtype, bitcast=True), tl.where(best < 0, -1, point)


@triton.jit
def _shrunk(
    gaps: tl.tensor, distances: tl.tensor, position: tl.tensor, chosen: tl.tensor
) -> tl.tensor:
    return tl.where(position == chosen, -1, tl.minimum(gaps, distances))


@triton.jit
def farthest_in_registers(
    points: tl.tensor,
    first_gaps: tl.tensor,
    first: tl.tensor,
    indices: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Chooses `COUNT` points of a cloud that fits in one program's registers."""
    cloud, position = program(True), tl.arange(0, TILE)[None, :]
    points += cloud * WIDTH * LENGTH
    columns = ()
    for i in tl.static_range(WIDTH):
        columns = columns + (tl.load(points + i * LENGTH + position, position < LENGTH, 0),)
    gaps = tl.load(first_gaps + cloud * LENGTH + position, position < LENGTH, -1)
    chosen = tl.load(first + cloud)
    for turn in range(COUNT):
        tl.store(indices + cloud * COUNT + turn, chosen)
        distances = tl.zeros_like(gaps)
        for i in tl.static_range(WIDTH):
            difference = columns[i] - tl.load(points + i * LENGTH + tl.maximum(chosen, 0))
            distances += difference * difference
        gaps = _shrunk(gaps, distances, position, chosen)
        chosen = tl.max(_farthest(gaps, position)[1])


@triton.jit
def farthest_step(
    points: tl.tensor,
    leading_gaps: tl.tensor,
    leaders: tl.tensor,
    gaps: tl.tensor,
    next_gaps: tl.tensor,
    next_leaders: tl.tensor,
    chosen_points: tl.tensor,
    LENGTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
    PARTS_TILE: tl.constexpr,
) -> None:
    """Chooses one point of a cloud that `PARTS` programs share, and updates `gaps` in place.

    Each program leaves its own farthest point, its leader, for the next launch to choose among.
    """
    cloud, part = program(True) // PARTS, tl.program_id(0) % PARTS
    other = tl.arange(0, PARTS_TILE)[None, :]
    _, best = _farthest(
        tl.load(leading_gaps + cloud * PARTS + other, other < PARTS, -1),
        tl.load(leaders + cloud * PARTS + other, other < PARTS, -1),
    )
    chosen = tl.max(best)
    tl.store(chosen_points + cloud, chosen, part == 0)
    position = part * TILE + tl.arange(0, TILE)[None, :]
    own = tl.load(gaps + cloud * LENGTH + position, position < LENGTH, -1)
    distances = tl.zeros_like(own)
    for i in tl.range(WIDTH, loop_unroll_factor=4):
        column = points + (cloud * WIDTH + i) * LENGTH
        difference = tl.load(column + position, position < LENGTH, 0)
        difference -= tl.load(column + tl.maximum(chosen, 0))
        distances += difference * difference
    own = _shrunk(own, distances, position, chosen)
    gap, leader = _farthest(own, position)
    tl.store(gaps + cloud * LENGTH + position, own, position < LENGTH)
    tl.store(next_gaps + program(True), tl.max(gap))
    tl.store(next_leaders + program(True), tl.max(leader))
