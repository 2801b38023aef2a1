"""Finds each row's segment from lengths or offsets. The engine's `bounds.py` has the rules."""

import triton
import triton.language as tl

from ..common import program


@triton.jit
def segment_ids(
    starts: tl.tensor,
    ends: tl.tensor,
    outside: tl.tensor,
    ids: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Finds each row's segment by bisection: the first that ends after it, if that has begun."""
    row = program(False) * TILE + tl.arange(0, TILE)
    passed = tl.zeros((TILE,), tl.int32)
    for bit in tl.static_range(BITS - 1, -1, -1):
        trial = tl.minimum(passed + (1 << bit), SEGMENTS)
        passed = tl.where(tl.load(ends + trial - 1) <= row, trial, passed)
    start = tl.load(starts + passed, mask=passed < SEGMENTS, other=ROWS)
    tl.store(ids + row, tl.where(start <= row, passed, tl.load(outside)), mask=row < ROWS)


@triton.jit
def _bound(bounds: tl.tensor, index: tl.tensor, mask: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(bounds + index, mask=mask, other=0), -1), ROWS + 1)


@triton.jit
def from_lengths(
    bounds: tl.tensor, segment: tl.tensor, exists: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Returns the segments' starts, their ends and which are bad, from their lengths."""
    lengths = _bound(bounds, segment, exists, ROWS)
    totals = tl.cumsum(tl.maximum(lengths, 0), 0)
    return totals - lengths, tl.minimum(totals, ROWS), (totals > ROWS) | (lengths < 0)


@triton.jit
def _greater(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit
def _span(bounds: tl.tensor, segment: tl.tensor, exists: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Returns a segment's start, its end (0 if it claims no rows), and whether it is bad itself."""
    start, end = _bound(bounds, segment, exists, ROWS), _bound(bounds, segment + 1, exists, ROWS)
    bad = (start < 0) | (end < start) | (end > ROWS)
    return start, tl.where(bad | (start == end), 0, end), bad


@triton.jit
def from_offsets(
    bounds: tl.tensor, segment: tl.tensor, exists: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Returns the segments' starts, their ends and which are bad, from their offsets."""
    starts, ends, bad = _span(bounds, segment, exists, ROWS)
    _, earlier_ends, _ = _span(bounds, segment - 1, exists & (segment > 0), ROWS)
    reach = tl.associative_scan(earlier_ends, 0, _greater)
    return starts, ends, bad | ((starts < reach) & (starts < ends))


@triton.jit
def few_segment_ids(
    bounds: tl.tensor,
    ids: tl.tensor,
    bad: tl.tensor,
    ROWS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TILE: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """Checks the bounds and finds each row's segment in one launch.

    Every program holds all the segments, and repeats the checks.
    """
    segment = tl.arange(0, tl.constexpr(triton.next_power_of_2(SEGMENTS)))
    exists = segment < SEGMENTS
    starts, ends, is_bad = SPANS(bounds, segment, exists, ROWS)
    is_bad &= exists
    tl.store(bad + segment, is_bad, mask=exists & (program(False) == 0))
    row = program(False) * TILE + tl.arange(0, TILE)
    is_sound = exists & ~is_bad
    holds = is_sound[None, :] & (starts[None, :] <= row[:, None]) & (row[:, None] < ends[None, :])
    outside = -1 - tl.max(is_bad.to(tl.int32))
    tl.store(ids + row, tl.max(tl.where(holds, segment[None, :], outside), 1), mask=row < ROWS)
