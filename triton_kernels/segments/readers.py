"""The readers, which load one row for each worker of the segment walk and return it as a `State`.

A reader is `(inputs, place, empty, START, S) -> State`. `empty` is the state of no rows, and
`START` makes the state of one. A worker is a row of the tile, which walks consecutive input rows.

A row with a dropped id may hold anything, since it reaches no output. `S` is a
`walk_plans.WalkPlan`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import store, times, widen
from . import dots, tiles
from .reductions import State
from .spreads import product


class Inputs(NamedTuple):
    """What `segment_reduce` gives its reader. Another kernel may have more fields."""

    data: tl.tensor  # the job's values; Triton's tuples have an attribute `values` of their own
    gather_indices: tl.tensor  # for each position, its row of `data`; or None
    weights: tl.tensor  # or None
    per_segment: tl.tensor  # an array with a row for each segment, or None
    per_value: tl.tensor  # an array with a row for each of `data`, or None
    shifts: tl.tensor  # another such array
    entries: tl.tensor  # for each position, its row of the arrays that are not sorted; or None
    factor: tl.tensor  # one number, or None
    notes: tl.tensor  # an output with a row for each entry, or None
    per_entry: tl.tensor = None  # an array with a row for each entry, which is not sorted
    per_column: tl.tensor = None  # one row that all the entries share


class Place(NamedTuple):
    """Says where each worker is: its position, its segment and the tile's columns."""

    position: tl.tensor  # [workers, 1], or a scalar for one worker; in the sorted order
    segment: tl.tensor  # [workers, 1]
    column: tl.tensor  # [1, columns]


class Gathered(NamedTuple):
    """Says which row of `data` each worker reads, with the masks and offsets for that load."""

    row: tl.tensor  # of `data`
    is_there: tl.tensor  # [workers, 1]
    mask: tl.tensor  # [workers, columns]
    offsets: tl.tensor  # in an array of `S.width` columns


@triton.jit
def is_segment(segment: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns whether an id names a segment, and so is neither dropped nor invalid."""
    return (segment >= 0) & (segment < S.segments)


@triton.jit
def gather_row(gather_indices: tl.tensor, place: Place, S: tl.constexpr) -> Gathered:
    """Finds each worker's row of `data`: `gather_indices[position]`, or else the position."""
    row, is_there = place.position, place.position < S.rows
    if gather_indices is not None:
        row = tl.load(gather_indices + place.position, mask=is_there, other=-1).to(
            place.position.dtype
        )
        is_there = row >= 0
    mask = tiles.holding(is_there, place.column, S)
    return Gathered(row, is_there, mask, row * S.width + place.column)


@triton.jit
def entry_at(inputs: Inputs, position: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A position's row in the arrays that have not been sorted."""
    entry = position
    if inputs.entries is not None:
        entry = tl.load(inputs.entries + position, mask=position < S.rows, other=0).to(entry.dtype)
    return entry


@triton.jit
def _load(
    inputs: Inputs, gathered: Gathered, place: Place, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    return tl.load(inputs.data + gathered.offsets, mask=mask, other=S.identity)


@triton.jit
def weight_of(inputs: Inputs, gathered: Gathered, place: Place, S: tl.constexpr) -> tl.tensor:
    """Loads weights as [workers, 1], or as [workers, columns] if a block has several heads."""
    if S.heads == 1:
        return tl.load(inputs.weights + place.position, mask=place.position < S.rows, other=0)
    elif S.heads == S.groups:
        own = inputs.weights + entry_at(inputs, place.position, S) * S.heads + tiles.group(S)
        return tl.load(own, mask=tiles.in_groups(place.position < S.rows, S), other=0)
    else:
        entry = entry_at(inputs, place.position, S)
        # One load serves a run of columns that a thread holds.
        column = tiles.corner(S) + tl.arange(0, S.columns // S.run)[None, :] * S.run
        mask = tiles.holding(place.position < S.rows, column, S)
        head = column // (S.width // S.heads)
        weight = tl.load(inputs.weights + entry * S.heads + head, mask=mask, other=0)
        runs = tl.broadcast_to(weight[:, :, None], (S.workers, S.columns // S.run, S.run))
        return tl.reshape(runs, (S.workers, S.columns))


@triton.jit
def weighted(
    LOAD: tl.constexpr,
    inputs: Inputs,
    gathered: Gathered,
    place: Place,
    empty: State,
    S: tl.constexpr,
) -> tl.tensor:
    """`LOAD(inputs, gathered, place, mask, S)`, times the row's weight."""
    mask = gathered.mask
    if inputs.weights is not None:
        weight = weight_of(inputs, gathered, place, S).to(empty.value.dtype)
        if S.skips_zero_weights:  # the load waits for its index anyway, so this costs nothing
            mask &= weight != 0
    value = LOAD(inputs, gathered, place, mask, S).to(empty.value.dtype)
    if inputs.weights is not None:
        weight = tl.where(gathered.is_there, weight, 0)
        if not S.skips_zero_weights:
            value = tl.where(weight == 0, 0, value)
        value *= tl.where(value == 0, 0, weight) if S.of_cotangents else weight
    return value


@triton.jit
def started(
    value: tl.tensor, gathered: Gathered, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Returns one row's state. With `S.skips`, gather index -1 is skipped and -2 gives NaN."""
    state = START(value, gathered.row, empty)
    if S.skips:
        state = State(
            tl.where(gathered.row < -1, float("nan"), state.value),
            tl.where(gathered.is_there, state.aux, empty.aux),
            tl.where(gathered.row == -1, 0, state.count),
        )
    return state


@triton.jit
def rows(inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr) -> State:
    """Reads `data[gather_indices] * weights`."""
    gathered = gather_row(inputs.gather_indices, place, S)
    return started(weighted(_load, inputs, gathered, place, empty, S), gathered, empty, START, S)


@triton.jit
def _of_segment(inputs: Inputs, gathered: Gathered, place: Place, S: tl.constexpr) -> tl.tuple:
    """Loads the segment's row of `per_segment`, and returns it with the mask of that load."""
    mask = gathered.mask & is_segment(place.segment, S)
    own_row = inputs.per_segment + place.segment.to(gathered.row.dtype) * S.width
    return tl.load(own_row + place.column, mask=mask, other=0), mask


@triton.jit
def _by_slope(
    SLOPE: tl.constexpr,
    inputs: Inputs,
    place: Place,
    empty: State,
    START: tl.constexpr,
    S: tl.constexpr,
) -> State:
    """Reads a term of a backward pass: `data` holds cotangents, and `per_segment` what was sent."""
    gathered = gather_row(inputs.gather_indices, place, S)
    value = weighted(_load, inputs, gathered, place, empty, S)
    message, mask = _of_segment(inputs, gathered, place, S)
    if inputs.weights is not None:
        message = times(weight_of(inputs, gathered, place, S).to(value.dtype), widen(message))
    maxima = tl.load(inputs.per_value + gathered.offsets, mask=mask, other=0)
    shifts = dots.load_or_zero(inputs.shifts, gathered.offsets, mask)
    return started(SLOPE(value, message, maxima, shifts), gathered, empty, START, S)


@triton.jit
def matching_rows(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads the weighted cotangent where the message equals the extreme, and 0 elsewhere."""
    return _by_slope(dots.at_the_maxima, inputs, place, empty, START, S)


@triton.jit
def deviating_rows(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads the weighted cotangent times the message's deviation from its mean."""
    return _by_slope(dots.by_deviation, inputs, place, empty, START, S)


@triton.jit
def rows_and_dots(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads weighted cotangents. The aux holds the terms of the weights' gradient, as in `dots`."""
    gathered = gather_row(inputs.gather_indices, place, S)
    own, mask = _of_segment(inputs, gathered, place, S)
    source = _load(inputs, gathered, place, mask, S).to(empty.value.dtype)
    weight = weight_of(inputs, gathered, place, S).to(empty.value.dtype)
    terms = dots.by_the_weight(source, weight, widen(own))
    return State(product(source, weight), terms, empty.count)


@triton.jit
def note_dots(inputs: Inputs, state: State, position: tl.tensor, S: tl.constexpr) -> None:
    """Stores the sum of a row's aux over this block of columns: its part of a dot product."""
    of_group = tiles.tall(entry_at(inputs, position, S), S) * S.groups + tiles.group(S)
    sums, mask = tl.sum(state.aux, 1, keep_dims=True), tiles.in_groups(position < S.rows, S)
    store(inputs.notes + of_group * S.parts + tiles.part(S), sums, mask)


@triton.jit
def deviations(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads `(row - per_segment)**2`, with that difference as the aux."""
    state = rows(inputs, place, empty, START, S)
    centre, _ = _of_segment(inputs, gather_row(None, place, S), place, S)
    deviation = state.value - centre
    return State(deviation * deviation, deviation, state.count)


@triton.jit
def moments(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads `data * per_value`, with `data` as the aux."""
    gathered = gather_row(inputs.gather_indices, place, S)
    mass = _load(inputs, gathered, place, gathered.mask, S).to(empty.value.dtype)
    factor = widen(tl.load(inputs.per_value + gathered.offsets, mask=gathered.mask, other=0))
    return State(product(mass, factor), mass, tl.full(place.position.shape, 1, tl.int32))


@triton.jit
def pieces(earlier: State, place: Place, empty: State, S: tl.constexpr) -> State:
    """Reads the states that an earlier level of the walk left."""
    gathered = gather_row(None, place, S)
    value = tl.load(earlier.value + gathered.offsets, mask=gathered.mask, other=S.identity)
    aux, count = empty.aux, empty.count
    of_group = tiles.tall(place.position, S) * S.groups + tiles.group(S)
    is_there = tiles.in_groups(gathered.is_there, S)
    if earlier.aux is not None:
        if S.weighs:
            aux = tl.load(earlier.aux + of_group, mask=is_there, other=0)
        else:
            aux = tl.load(earlier.aux + gathered.offsets, mask=gathered.mask, other=0)
    if earlier.count is not None:
        count = tl.load(earlier.count + of_group, mask=is_there, other=0)
    return State(value.to(empty.value.dtype), aux, count)
