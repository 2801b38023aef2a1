"""The small reduce: a whole segment reduction of few rows in one launch.

Each segment looks at every id, so the job needs no sort, no pieces and no fill of empty segments.
`S` is a `walk_plans.WalkPlan`.
"""

import triton
import triton.language as tl

from . import fill_empty, states, tiles
from .readers import Inputs, Place
from .reductions import State


@triton.jit
def segment_small_reduce(
    ids: tl.tensor,
    bad: tl.tensor,
    values: tl.tensor,
    gather_indices: tl.tensor,
    weights: tl.tensor,
    per_segment: tl.tensor,
    per_value: tl.tensor,
    shifts: tl.tensor,
    factor: tl.tensor,
    per_entry: tl.tensor,
    per_column: tl.tensor,
    out_value: tl.tensor,
    out_aux: tl.tensor,
    out_count: tl.tensor,
    S: tl.constexpr,
    WAYS: tl.constexpr,
    READ: tl.constexpr,
    START: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
) -> None:
    """Writes the finished state of every segment.

    `WAYS` workers (rows of the tile) share a segment, and each looks at `S.walk` consecutive ids.
    """
    inputs = Inputs(
        values,
        gather_indices,
        weights,
        per_segment,
        per_value,
        shifts,
        None,
        factor,
        None,
        per_entry,
        per_column,
    )
    worker = tiles.band(S) * S.workers + tl.arange(0, S.workers)[:, None]
    segment, first, column = worker // WAYS, worker % WAYS * S.walk, tiles.columns(S)
    empty = states.of_no_rows(S)
    state = empty
    for step in range(S.walk // S.unroll):
        for i in tl.static_range(tl.constexpr(S.unroll)):
            position = first + step * S.unroll + i
            is_own = tl.load(ids + position, mask=position < S.rows, other=-1) == segment
            place = Place(tl.where(is_own, position, S.rows), segment, column)
            item = READ(inputs, place, empty, START, S)
            state = states.where(is_own, COMBINE(state, item), state)
    state = FINISH(states.accumulated(state, segment, COMBINE, WAYS))
    is_last = (worker % WAYS == WAYS - 1) & (segment < S.segments)
    arrays = State(out_value, out_aux, out_count)
    states.store_state(
        arrays, fill_empty.invalid(state, bad, segment, S), segment, column, is_last, S
    )
