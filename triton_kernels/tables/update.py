"""The kernel that sums each used table row's gradient and applies the optimiser to that row.

It is a segment walk over the batch's uses (its ids), sorted by row. Where a row's uses end, the
walk's store updates the row in place, so no row's gradient is ever written.

`S` is a `jaxgpuops._engines.segments.walk_plans.WalkPlan`. Its `store_options`, called `T` here,
describe the buffer's tables: see `jaxgpuops._ops.tables.plans`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import is_finite, store, widen
from ..segments import rounding, tiles
from ..segments.readers import Inputs
from ..segments.reductions import State
from ..segments.walk import walk
from . import formulas
from .formulas import Rates

RULES = {rule: triton.jit(rule) for rule in (formulas.sgd, formulas.adagrad, formulas.adam)}
_descended = triton.jit(formulas.descended)
_RATES = tl.constexpr(len(Rates._fields))


class Buffer(NamedTuple):
    """Holds pointers to the rows and moments (None if not kept), and the step's numbers."""

    rows: tl.tensor
    means: tl.tensor
    squares: tl.tensor
    row_squares: tl.tensor
    all_rates: tl.tensor  # points to a row of `Rates` for each different optimiser
    rates: Rates  # the first of those
    seed: tl.tuple  # the random word, and the number of this device's first row
    max_norm: tl.tensor  # or None


class Before(NamedTuple):
    """Holds a row and its moments as they are before the step, with 0 for one that it lacks."""

    rows: tl.tensor
    means: tl.tensor
    squares: tl.tensor
    row_squares: tl.tensor


@triton.jit
def _root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def _load_rates(rates: tl.tensor) -> Rates:
    return Rates(
        learning_rate=tl.load(rates),
        weight_decay=tl.load(rates + 1),
        eps=tl.load(rates + 2),
        means_gain=tl.load(rates + 3),
        squares_gain=tl.load(rates + 4),
        means_correction=tl.load(rates + 5),
        squares_correction=tl.load(rates + 6),
    )


@triton.jit
def _by_table(buffer: Buffer, row: tl.tensor, VALUES: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Gives each row the value of its table, as `Layout.by_table` does.

    If the tables all have one value, it compiles to that constant.
    """
    T: tl.constexpr = S.store_options
    stored = row.to(tl.int32) + buffer.seed[1].to(tl.int32)
    unstored = stored % T.depth * T.stripes + stored // T.depth * T.inverse_stride % T.stripes
    found = tl.full(row.shape, VALUES[0], tl.int32)
    for i in tl.static_range(1, len(VALUES)):
        if VALUES[i] != VALUES[i - 1]:
            found = tl.where(unstored >= T.first_rows[i], VALUES[i], found)
    return found


@triton.jit
def _moment_row(buffer: Buffer, row: tl.tensor, MOMENT: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Returns where a row's moment lies, in an array that may hold only some of the tables."""
    if MOMENT.extra_depth != 0:
        stripe = row.to(tl.int32) // S.store_options.depth
        row += stripe * MOMENT.extra_depth + _by_table(buffer, row, MOMENT.shifts, S)
    return row


@triton.jit
def _load_moment(
    buffer: Buffer,
    moment: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    MOMENT: tl.constexpr,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    mask &= _by_table(buffer, row, MOMENT.is_kept, S) != 0
    return tl.load(moment + _moment_row(buffer, row, MOMENT, S) * WIDTH, mask=mask, other=0)


@triton.jit
def fetch(
    buffer: Buffer, row: tl.tensor, column: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> Before:
    """Loads a row and its moments as they are before the step."""
    T: tl.constexpr = S.store_options
    cells = mask & (column < S.width)
    means, squares, row_squares = 0.0, 0.0, 0.0
    if buffer.means is not None:
        means = _load_moment(buffer, buffer.means + column, row, cells, T.means, S.width, S)
    if buffer.squares is not None:
        squares = _load_moment(buffer, buffer.squares + column, row, cells, T.squares, S.width, S)
    if buffer.row_squares is not None:
        row_squares = _load_moment(buffer, buffer.row_squares, row, mask, T.row_squares, 1, S)
    rows = tl.load(buffer.rows + (row * S.width + column), mask=cells, other=0)
    return Before(rows, means, squares, row_squares)


@triton.jit
def _stepped(
    fetched: tl.tuple,
    gradient: tl.tensor,
    squared_norm: tl.tensor,
    rates: Rates,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    RULE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Applies one kind of optimiser: stores the moments where `mask` holds, and returns the row."""
    T: tl.constexpr = S.store_options
    buffer, before = fetched
    if RULE.has_row_squares:
        square, squares = squared_norm / S.width, before.row_squares
    else:
        square, squares = gradient * gradient, before.squares
    direction, factor, means, squares = RULE.formula(
        gradient, square, before.means, squares, rates, _root
    )
    cells = mask & (column < S.width)
    if RULE.has_means:
        store(
            buffer.means + (_moment_row(buffer, row, T.means, S) * S.width + column), means, cells
        )
    if RULE.has_squares:
        offsets = _moment_row(buffer, row, T.squares, S) * S.width + column
        store(buffer.squares + offsets, squares, cells)
    if RULE.has_row_squares:
        store(buffer.row_squares + _moment_row(buffer, row, T.row_squares, S), squares, mask)
    return _descended(widen(before.rows), direction, factor, rates)


@triton.jit
def descend(
    fetched: tl.tuple,
    state: State,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Steps a row by its summed gradient, `state.value`, and stores the row and its moments.

    It stores nothing if the square of the gradient's norm is not finite.
    """
    T: tl.constexpr = S.store_options
    buffer, gradient = fetched[0], state.value
    squared_norm = tl.sum(tl.where(column < S.width, gradient * gradient, 0), 1, keep_dims=True)
    mask &= is_finite(squared_norm)
    if buffer.max_norm is not None:
        limit = tl.load(buffer.max_norm)
        is_long = squared_norm > limit * limit
        gradient *= tl.where(is_long, limit / tl.sqrt(squared_norm), 1)
        squared_norm = tl.where(is_long, limit * limit, squared_norm)
    rates = buffer.rates
    if T.has_own_rates:
        rates = _load_rates(buffer.all_rates + _RATES * _by_table(buffer, row, T.rate_rows, S))
    rule, after = _by_table(buffer, row, T.rule_numbers, S), gradient
    for i in tl.static_range(len(T.rules)):
        own = mask & (rule == i)
        stepped = _stepped(fetched, gradient, squared_norm, rates, row, column, own, T.rules[i], S)
        after = tl.where(rule == i, stepped, after)
    if buffer.rows.dtype.element_ty.primitive_bitwidth == 16:
        after = rounding.rounded(after, buffer.seed, row, column, buffer.rows.dtype.element_ty)
    store(buffer.rows + (row * S.width + column), after, mask & (column < S.width))


@triton.jit
def update_rows(
    ids: tl.tensor,
    earlier_value: tl.tensor,
    values: tl.tensor,
    gather_indices: tl.tensor,
    weights: tl.tensor,
    rates: tl.tensor,
    seed: tl.tensor,
    max_norm: tl.tensor,
    rows: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    row_squares: tl.tensor,
    piece_ids: tl.tensor,
    piece_value: tl.tensor,
    S: tl.constexpr,
    READ: tl.constexpr,
    START: tl.constexpr,
    COMBINE: tl.constexpr,
    FINISH: tl.constexpr,
    STORE: tl.constexpr,
) -> None:
    """Runs one level of the walk, and updates in place the rows whose sums it completes.

    `ids` are the used rows, `values` the bags' gradients, `gather_indices` each use's bag.
    """
    worker = tiles.band(S) * S.workers
    has_work = True
    if earlier_value is None:
        # Every device walks all the uses, so that its sums do not depend on the mesh. Those of
        # the others' rows, like the ignored ones, fill whole programs, which stop here.
        greatest = tl.load(ids + tl.minimum((worker + S.workers) * S.walk, S.rows) - 1)
        has_work = (greatest >= 0) & (tl.load(ids + worker * S.walk) < S.segments)
    if has_work:
        walk(
            ids,
            State(earlier_value, None, None),
            Inputs(values, gather_indices, weights, None, None, None, None, None, None),
            Buffer(
                rows,
                means,
                squares,
                row_squares,
                rates,
                _load_rates(rates),
                rounding.load_seed(seed),
                max_norm,
            ),
            piece_ids,
            State(piece_value, None, None),
            S,
            READ,
            START,
            COMBINE,
            FINISH,
            STORE,
            fetch,
        )
    elif piece_ids is not None:
        tl.store(piece_ids + 2 * tiles.band(S) + tl.arange(0, 2), -1)
