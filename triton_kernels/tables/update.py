"""The kernel that sums each used table row's gradient and applies the optimiser to that row.

It is a segment walk over the batch's uses (its ids), sorted by row. Where a row's uses end, the
walk's store updates the row in place, so no row's gradient is ever written.

`S` is a `jaxgpuops._engines.segments.walk_plans.WalkPlan`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import store, widen
from ..segments import rounding, tiles
from ..segments.readers import Inputs
from ..segments.reductions import State
from ..segments.walk import walk
from . import formulas
from .formulas import Rates

RULES = {rule: triton.jit(rule) for rule in (formulas.sgd, formulas.adagrad, formulas.adam)}
_descended = triton.jit(formulas.descended)


class Buffer(NamedTuple):
    """Holds pointers to the rows and moments (None if not kept), and the step's rates and seed."""

    rows: tl.tensor
    means: tl.tensor
    squares: tl.tensor
    row_squares: tl.tensor
    rates: Rates
    seed: tl.tuple


@triton.jit
def _root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def fetch(
    buffer: Buffer, row: tl.tensor, column: tl.tensor, mask: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Loads a row and its two moments as they are before the step."""
    offsets, cells = row * S.width + column, mask & (column < S.width)
    means, squares = 0.0, 0.0
    if buffer.means is not None:
        means = tl.load(buffer.means + offsets, mask=cells, other=0)
    if buffer.squares is not None:
        squares = tl.load(buffer.squares + offsets, mask=cells, other=0)
    if buffer.row_squares is not None:
        squares = tl.load(buffer.row_squares + row, mask=mask, other=0)
    return tl.load(buffer.rows + offsets, mask=cells, other=0), means, squares


@triton.jit
def descend(
    fetched: tl.tuple,
    state: State,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Steps a row by its summed gradient, `state.value`, and stores the row and its moments."""
    buffer, before = fetched
    offsets, cells = row * S.width + column, mask & (column < S.width)
    square = state.value * state.value
    if buffer.row_squares is not None:
        square = tl.sum(tl.where(column < S.width, square, 0), 1, keep_dims=True) / S.width
    direction, factor, means, squares = S.store_options(
        state.value, square, before[1], before[2], buffer.rates, _root
    )
    after = _descended(widen(before[0]), direction, factor, buffer.rates)
    if buffer.rows.dtype.element_ty.primitive_bitwidth == 16:
        after = rounding.rounded(after, buffer.seed, row, column, buffer.rows.dtype.element_ty)
    store(buffer.rows + offsets, after, cells)
    if buffer.means is not None:
        store(buffer.means + offsets, means, cells)
    if buffer.squares is not None:
        store(buffer.squares + offsets, squares, cells)
    if buffer.row_squares is not None:
        store(buffer.row_squares + row, squares, mask)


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
def update_rows(
    ids: tl.tensor,
    earlier_value: tl.tensor,
    values: tl.tensor,
    gather_indices: tl.tensor,
    weights: tl.tensor,
    rates: tl.tensor,
    seed: tl.tensor,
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
    lane = tiles.band(S) * S.lanes
    has_work = True
    if earlier_value is None:
        # Every device walks all the uses, so that its sums do not depend on the mesh. Those of
        # the others' rows, like the ignored ones, fill whole programs, which stop here.
        greatest = tl.load(ids + tl.minimum((lane + S.lanes) * S.walk, S.rows) - 1)
        has_work = (greatest >= 0) & (tl.load(ids + lane * S.walk) < S.segments)
    if has_work:
        walk(
            ids,
            State(earlier_value, None, None),
            Inputs(values, gather_indices, weights, None, None, None, None, None, None),
            Buffer(rows, means, squares, row_squares, _load_rates(rates), rounding.load_seed(seed)),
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
