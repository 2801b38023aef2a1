"""Writes the results of segments that have no rows, since the walk writes only the others.

They get the reduction's result for no rows, or NaN if they are bad. `S` is a `walk_plans.WalkPlan`.
"""

import triton
import triton.language as tl

from . import states, tiles
from .reductions import State


@triton.jit
def invalid(state: State, bad: tl.tensor, segment: tl.tensor, S: tl.constexpr) -> State:
    """Returns each segment's state, with the value for bad input (NaN) where `bad` marks it."""
    if bad is not None:
        is_bad = tl.load(bad + segment, mask=segment < S.segments, other=0)
        value = tl.full((1, 1), S.invalid, S.dtype)
        aux = tl.full((1, 1), S.invalid_aux, S.aux_dtype)
        state = states.where(is_bad, State(value, aux, state.count), state)
    return state


@triton.jit
def _is_among(ids: tl.tensor, segment: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns whether each segment is among the sorted `ids`, by bisection.

    Dropped ids at the end may hide a segment, but none is found wrongly.
    """
    passed = tl.zeros(segment.shape, tl.int32)
    for bit in tl.static_range(tl.constexpr(S.rows.bit_length() - 1), -1, -1):
        trial = passed + tl.minimum(S.rows - passed, 1 << bit)
        passed = tl.where(tl.load(ids + trial - 1) < segment, trial, passed)
    return tl.load(ids + passed, mask=passed < S.rows, other=-1) == segment


@triton.jit
def segment_fill_empty(
    ids: tl.tensor,
    bad: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    out_value: tl.tensor,
    out_aux: tl.tensor,
    out_count: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Fills every segment; or with the sorted `ids`, those that the walk will not write.

    `values` and `weights` are not read. Without them XLA would fill long before the walk, or merge
    the fills of all the layers of a model and then copy the result for each.
    """
    segment = tiles.band(S) * S.workers + tl.arange(0, S.workers)[:, None]
    is_blank = segment < S.segments
    if ids is not None:
        is_blank &= ~_is_among(ids, segment, S)
    empty = states.of_no_rows(S)
    blank = State(tl.full(empty.value.shape, S.blank, S.dtype), empty.aux, empty.count)
    arrays, state = State(out_value, out_aux, out_count), invalid(blank, bad, segment, S)
    states.store_state(arrays, state, segment, tiles.columns(S), is_blank, S)
