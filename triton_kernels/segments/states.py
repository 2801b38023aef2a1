"""Makes, chooses, joins and stores the states of a tile's workers. `S` is a `walk_plans.WalkPlan`.

A state is the partial result of some rows of a segment. A worker is one row of the walk's tile,
which takes a run of consecutive input rows.
"""

import triton
import triton.language as tl

from ..common import store
from . import tiles
from .reductions import State


@triton.jit
def of_no_rows(S: tl.constexpr) -> State:
    """Returns the reduction's identity for every row of the tile."""
    return State(
        tl.full((S.height, S.columns), S.identity, S.dtype),
        tl.full((S.height, 1 if S.weighs else S.columns), S.empty_aux, S.aux_dtype),
        tl.full((S.height, 1), 0, S.count_dtype),
    )


@triton.jit
def where(condition: tl.tensor, left: State, right: State) -> State:
    """Selects between two states, field by field."""
    return State(
        tl.where(condition, left.value, right.value),
        tl.where(condition, left.aux, right.aux),
        tl.where(condition, left.count, right.count),
    )


@triton.jit
def _from_workers(x: tl.tensor, source: tl.tensor) -> tl.tensor:
    return tl.gather(x, tl.broadcast_to(source, x.shape), 0)


@triton.jit
def of_workers(state: State, source: tl.tensor) -> State:
    """For each worker, the state of worker `source` of the tile."""
    return State(
        _from_workers(state.value, source),
        _from_workers(state.aux, source),
        _from_workers(state.count, source),
    )


@triton.jit
def accumulated(
    state: State, segment: tl.tensor, COMBINE: tl.constexpr, LONGEST: tl.constexpr
) -> State:
    """Combines each worker's state with those of the earlier workers that have the same segment.

    Such workers stand together, and are at most `LONGEST`.
    """
    worker = tl.arange(0, segment.shape[0])[:, None]
    for step in tl.static_range(tl.constexpr((LONGEST - 1).bit_length())):
        source = tl.maximum(worker - (1 << step), 0)
        joins = (worker >= (1 << step)) & (_from_workers(segment, source) == segment)
        state = where(joins, COMBINE(of_workers(state, source), state), state)
    return state


@triton.jit
def _store_rows(
    rows: tl.tensor, value: tl.tensor, column: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> None:
    """Stores `[workers, columns]` values, given each worker's row pointer and mask."""
    if S.holds_eight and rows.dtype.element_ty.primitive_bitwidth == 32:
        # Eight such values fill two vectors. Stored whole, they would first be swapped between
        # threads through shared memory.
        quads = tl.reshape(value, (S.height, S.columns // 8, 2, 4))
        halves = tl.split(tl.permute(quads, (0, 1, 3, 2)))
        corner = tiles.tall(tiles.corner(S), S)
        room = tl.where(mask, tiles.end(S) - corner, 0)[:, :, None]
        starts = tl.arange(0, S.columns // 8)[None, :, None] * 8
        for half in tl.static_range(2):
            quad = starts + 4 * half + tl.arange(0, 4)[None, None, :]
            is_held = quad < room if S.is_ragged else room > 0
            store((rows + corner)[:, :, None] + quad, halves[half], is_held)
    else:
        store(rows + column, value, tiles.holding(mask, column, S))


@triton.jit
def store_state(
    arrays: State, state: State, row: tl.tensor, column: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> None:
    """Stores each masked worker's state at `row` of those `arrays` that are not None."""
    of_group = row * S.groups + tiles.group(S)
    leads = tiles.in_groups(mask & (tiles.part(S) == 0), S)  # its parts have these in common
    if arrays.value is not None:
        _store_rows(arrays.value + row * S.width, state.value, column, mask, S)
    if arrays.aux is not None:
        if S.weighs:
            tl.store(arrays.aux + of_group, state.aux, mask=leads)
        else:
            _store_rows(arrays.aux + row * S.width, state.aux, column, mask, S)
    if arrays.count is not None:
        tl.store(arrays.count + of_group, state.count, mask=leads)
