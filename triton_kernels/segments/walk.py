"""Segment reductions over rows whose ids are sorted, without atomics.

A worker is one row of a program's tile; it is no CUDA worker. Every worker walks `S.walk`
consecutive rows, whatever segments they belong to, so skew does not unbalance the work. A segment
that lies within one worker is stored directly. The workers of a program then join their parts of
the others. A segment that crosses a program's edge leaves a piece, at most one at each end. The
pieces are again rows with sorted ids, far fewer of them, and the same kernel reduces those until
one program is left.

`S` is a `jaxgpuops._engines.segments.walk_plans.WalkPlan`.
"""

import triton
import triton.language as tl

from . import readers, states, tiles
from .readers import Inputs, Place, is_segment
from .reductions import State
from .states import store_state


@triton.jit
def _id_at(ids: tl.tensor, position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(ids + position, mask=(position >= 0) & (position < S.rows), other=-1)


@triton.jit
def _continued(ids: tl.tensor, position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The segment at a position if the position before has it too, and else -1."""
    segment = _id_at(ids, position, S)
    return tl.where((_id_at(ids, position - 1, S) == segment) & is_segment(segment, S), segment, -1)


@triton.jit
def _any(flags: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.workers == 1:
        return flags
    else:
        return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def walk(
    ids: tl.tensor,
    earlier: State,
    inputs: tl.tuple,
    outputs: tl.tuple,
    piece_ids: tl.tensor,
    pieces: State,
    S: tl.constexpr,
    READ: tl.constexpr,
    START: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    STORE: tl.constexpr,
    FETCH: tl.constexpr = None,
    NOTE: tl.constexpr = None,
) -> None:
    """Runs one level. The first reads `inputs` with `READ`, and the others the `earlier` pieces.

    Over all the levels, `STORE` gets each segment that has rows once. It takes what `store_state`
    takes, with `outputs` first. A store that must load what it changes leaves that to
    `FETCH(outputs, row, column, mask, S)`, and then gets `(outputs, what was fetched)` first.
    `NOTE(inputs, state, position, S)` gets each row as it was read, and may store something of it.
    """
    band, worker = tiles.band(S), tiles.workers(S)
    column, first = tiles.columns(S), (band * S.workers + worker) * S.walk
    empty = states.of_no_rows(S)
    head, piece = _continued(ids, first, S), tiles.tall(2 * band, S)
    state, of_head = empty, empty
    segment = _id_at(ids, first, S)

    for step in range(S.walk // S.unroll):
        # Loads cannot pass stores, so a batch of them goes first.
        segments, items, fetched = (segment,), (), ()
        for i in tl.static_range(tl.constexpr(S.unroll)):
            position = first + step * S.unroll + i
            segments = segments + (_id_at(ids, position + 1, S),)
            place = Place(position, segments[i], column)
            if earlier.value is None:
                item = READ(inputs, place, empty, START, S)
                if S.is_masked:
                    is_masked = readers.gather_row(inputs.gather_indices, place, S).row == -1
                    item = states.where(is_masked, empty, item)
                items = items + (item,)
            else:
                items = items + (readers.pieces(earlier, place, empty, S),)
            if FETCH is not None:
                own, row = segments[i], tiles.tall(segments[i].to(first.dtype), S)
                is_finished = (own != segments[i + 1]) & is_segment(own, S) & (own != head)
                fetched = fetched + (FETCH(outputs, row, column, is_finished, S),)
        for i in tl.static_range(tl.constexpr(S.unroll)):
            last, segment = segments[i], segments[i + 1]
            if NOTE is not None and earlier.value is None:
                NOTE(inputs, items[i], first + step * S.unroll + i, S)
            state = COMBINE(state, items[i])
            changes = last != segment
            if not S.branches or _any(changes, S):
                ends, row = changes & is_segment(last, S), tiles.tall(last.to(first.dtype), S)
                targets = outputs if FETCH is None else (outputs, fetched[i])
                STORE(targets, FINISH(state), row, column, ends & (last != head), S)
                if S.workers == 1:  # a store costs less than the registers
                    store_state(pieces, state, piece, column, ends & (last == head), S)
                else:
                    of_head = states.where(changes & (last == head), state, of_head)
                state = states.where(changes, empty, state)

    tail = _continued(ids, first + S.walk, S)
    first_head = _continued(ids, band * S.workers * S.walk, S)
    if S.workers > 1:
        state = states.accumulated(state, tail, COMBINE, S.workers)
        before = states.of_workers(state, tl.maximum(worker - 1, 0))
        whole = states.where(worker > 0, COMBINE(before, of_head), of_head)
        has_ended, row = (head >= 0) & (head != tail), head.to(first.dtype)
        is_whole = has_ended & (head != first_head)
        into = outputs if FETCH is None else (outputs, FETCH(outputs, row, column, is_whole, S))
        STORE(into, FINISH(whole), row, column, is_whole, S)
        store_state(pieces, whole, piece, column, has_ended & (head == first_head), S)
    if piece_ids is not None:
        goes_on = (worker == S.workers - 1) & (tail >= 0)
        store_state(pieces, state, piece + 1, column, goes_on, S)
        # A program inside one segment puts all in its tail. An empty head keeps the run whole.
        store_state(pieces, empty, piece, column, goes_on & (tail == first_head), S)
        edge = band + tl.arange(0, 2)
        continued = _continued(ids, edge * S.workers * S.walk, S)
        tl.store(piece_ids + band + edge, continued, mask=tiles.block(S) == 0)


@triton.jit
def segment_reduce(
    ids: tl.tensor,
    earlier_value: tl.tensor,
    earlier_aux: tl.tensor,
    earlier_count: tl.tensor,
    values: tl.tensor,
    gather_indices: tl.tensor,
    weights: tl.tensor,
    per_segment: tl.tensor,
    per_value: tl.tensor,
    shifts: tl.tensor,
    entries: tl.tensor,
    factor: tl.tensor,
    per_entry: tl.tensor,
    per_column: tl.tensor,
    out_value: tl.tensor,
    out_aux: tl.tensor,
    out_count: tl.tensor,
    notes: tl.tensor,
    piece_ids: tl.tensor,
    piece_value: tl.tensor,
    piece_aux: tl.tensor,
    piece_count: tl.tensor,
    S: tl.constexpr,
    READ: tl.constexpr,
    START: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    STORE: tl.constexpr,
    NOTE: tl.constexpr,
) -> None:
    """Runs one level of `walk` on the arrays of a `Reduce`.

    A reader or a store that needs other arrays gets a kernel like this one of its own.
    """
    walk(
        ids,
        State(earlier_value, earlier_aux, earlier_count),
        Inputs(
            values,
            gather_indices,
            weights,
            per_segment,
            per_value,
            shifts,
            entries,
            factor,
            notes,
            per_entry,
            per_column,
        ),
        State(out_value, out_aux, out_count),
        piece_ids,
        State(piece_value, piece_aux, piece_count),
        S,
        READ,
        START,
        COMBINE,
        FINISH,
        STORE,
        NOTE=NOTE,
    )
