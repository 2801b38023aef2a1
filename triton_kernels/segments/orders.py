"""Checks a caller's promise that ids are sorted. `S` is a `plans.OrderPlan`.

Each place where kept ids begin counts 1, and each where they descend counts 2. A total above 1
breaks the promise: every id then becomes -2, invalid, and every segment is marked bad.
"""

import triton
import triton.language as tl

from ..common import program


@triton.jit
def _kept(ids: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.where((ids >= 0) & (ids < S.segments), ids, -1)


@triton.jit
def _own(step: tl.tensor, STEPS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    return (program(False) * STEPS + step) * S.tile + tl.arange(0, S.tile)


@triton.jit
def _judge(ids: tl.tensor, bad: tl.tensor, faults: tl.tensor, S: tl.constexpr) -> None:
    is_broken = faults > 1
    for step in range(S.segment_steps):
        segment = _own(step, S.segment_steps, S)
        tl.store(bad + segment, is_broken, mask=segment < S.segments)
    if is_broken:
        for step in range(S.steps):
            row = _own(step, S.steps, S)
            tl.store(ids + row, -2, mask=row < S.rows)


@triton.jit
def count_faults(
    given: tl.tensor,
    before: tl.tensor,
    ids: tl.tensor,
    faults: tl.tensor,
    bad: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Copies the ids, drops those out of range, and writes this program's count to `faults`.

    `before` is the id that precedes the first, or None. A lone program gets `bad` instead of
    `faults`, and judges the count itself.
    """
    first = -1 if before is None else tl.load(before)
    found = tl.full((S.tile,), 0, tl.int32)
    for step in range(S.steps):
        row = _own(step, S.steps, S)
        own = _kept(tl.load(given + row, mask=row < S.rows, other=-1), S)
        last = _kept(tl.load(given + row - 1, mask=(row > 0) & (row < S.rows), other=first), S)
        found += tl.where(own >= 0, tl.where(last > own, 2, (last < 0).to(tl.int32)), 0)
        tl.store(ids + row, own, mask=row < S.rows)
    total = tl.sum(found)
    if bad is None:
        tl.store(faults + program(False), tl.minimum(total, 2))
    else:
        tl.debug_barrier()
        _judge(ids, bad, total, S)


@triton.jit
def judge_order(faults: tl.tensor, ids: tl.tensor, bad: tl.tensor, S: tl.constexpr) -> None:
    """Adds up the programs' counts, writes `bad`, and makes unsorted ids invalid."""
    index = tl.arange(0, tl.constexpr(triton.next_power_of_2(S.programs)))
    _judge(ids, bad, tl.sum(tl.load(faults + index, mask=index < S.programs, other=0)), S)
