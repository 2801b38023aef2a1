"""The spread, which computes each row from its segment's values, and the kernel `add_rows`.

An id is a segment's number, -1 for a dropped row, or -2 for a row of a bad segment. A formula is
`(operands, cells, S) -> values`; `jaxgpuops._engines.segments.spreads` has each one in jnp.

`S` is a `plans.SpreadPlan`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import exp, program, reciprocal, shift, store, times, widen
from .rounding import load_seed, rounded


class Operands(NamedTuple):
    """Pointers, or None. `x` and `weights` have a row for each id; the others, for each segment."""

    source: tl.tensor
    divisors: tl.tensor
    maxima: tl.tensor
    shifts: tl.tensor
    x: tl.tensor
    weights: tl.tensor


class Cells(NamedTuple):
    """The rows, segments, columns and offsets of one tile's cells."""

    row: tl.tensor
    segment: tl.tensor
    own: tl.tensor  # the offsets in an array of rows
    shared: tl.tensor  # the offsets in an array of segments
    mask: tl.tensor
    column: tl.tensor


@triton.jit
def product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A product in which a zero on either side cancels anything, even inf and NaN."""
    return tl.where((left == 0) | (right == 0), 0, left * right)


@triton.jit
def _tile(ids: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """The cells, and which exist. A tile is a run of blocks of `S.columns`, which divide a row."""
    block = program(S.huge) * S.workers + tl.arange(0, S.workers)[:, None]
    row, within = block // (S.width // S.columns), tl.arange(0, S.columns)[None, :]
    column = block % (S.width // S.columns) * S.columns + within
    own = block * S.columns + within
    segment = tl.load(ids + row, mask=row < S.rows, other=-1).to(row.dtype)
    exists = own < S.rows * S.width
    return Cells(
        row, segment, own, segment * S.width + column, exists & (segment >= 0), column
    ), exists


@triton.jit
def _get(array: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return widen(tl.load(array + offsets, mask=mask, other=0))


@triton.jit
def _of_row(array: tl.tensor, cells: Cells) -> tl.tensor:
    return _get(array, cells.own, cells.mask)


@triton.jit
def _of_segment(array: tl.tensor, cells: Cells) -> tl.tensor:
    return _get(array, cells.shared, cells.mask)


@triton.jit
def _divided(operands: Operands, cells: Cells, S: tl.constexpr) -> tl.tensor:
    value = _of_segment(operands.source, cells)
    if operands.divisors is not None:
        if S.divisor_per_segment:
            count = tl.load(operands.divisors + cells.segment, mask=cells.segment >= 0, other=1)
            value *= 1 / count.to(value.dtype)
        else:
            value /= _of_segment(operands.divisors, cells)
    return value


@triton.jit
def _exponential(operands: Operands, cells: Cells) -> tl.tensor:
    return exp(_of_row(operands.x, cells) - shift(_of_segment(operands.maxima, cells)))


@triton.jit
def copy(operands: Operands, cells: Cells, S: tl.constexpr) -> tl.tensor:
    """Returns `source / divisors * weights`, without the operands that are None."""
    value = _divided(operands, cells, S)
    if operands.weights is not None:
        if S.heads == 1:
            weight = _get(operands.weights, cells.row, cells.segment >= 0)
        else:
            head = cells.column // (S.width // S.heads)
            weight = _get(operands.weights, cells.row * S.heads + head, cells.mask)
        value = product(value, weight)
    return value


@triton.jit
def to_the_maxima(operands: Operands, cells: Cells, S: tl.constexpr) -> tl.tensor:
    """Returns `source / divisors` where `x` equals `maxima`, and 0 elsewhere."""
    value = _divided(operands, cells, S)
    return tl.where(_of_row(operands.x, cells) == _of_segment(operands.maxima, cells), value, 0)


@triton.jit
def shares(operands: Operands, cells: Cells, S: tl.constexpr) -> tl.tensor:
    """Returns the softmax, `exp(x - shift(maxima)) / divisors`. An infinite divisor gives NaN."""
    total = _of_segment(operands.divisors, cells)  # at least 1, unless the exponentials are all 0
    return reciprocal(total + 0 * total) * _exponential(operands, cells)


@triton.jit
def by_shares(operands: Operands, cells: Cells, S: tl.constexpr) -> tl.tensor:
    """Returns `source` times the softmax of `x`, which is the gradient of a logsumexp."""
    value = _of_segment(operands.source, cells)
    return times(value, _exponential(operands, cells) / _of_segment(operands.divisors, cells))


@triton.jit
def centred(operands: Operands, cells: Cells, S: tl.constexpr) -> tl.tensor:
    """Returns `x * (weights - source)`, which is the gradient of a softmax."""
    mean = _of_segment(operands.source, cells)
    return product(_of_row(operands.x, cells), _of_row(operands.weights, cells) - mean)


@triton.jit
def by_deviation(operands: Operands, cells: Cells, S: tl.constexpr) -> tl.tensor:
    """Returns `source * (x - maxima - shifts)`, which is the gradient of a variance."""
    deviation = _of_row(operands.x, cells) - _of_segment(operands.maxima, cells)
    deviation -= _of_segment(operands.shifts, cells)
    return product(_of_segment(operands.source, cells), deviation)


@triton.jit
def segment_spread(
    ids: tl.tensor,
    source: tl.tensor,
    divisors: tl.tensor,
    maxima: tl.tensor,
    shifts: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    """Writes `FORMULA` of each row and its segment to `out`. A dropped row gets 0."""
    cells, exists = _tile(ids, S)
    operands = Operands(source, divisors, maxima, shifts, x, weights)
    value = tl.where(cells.mask, FORMULA(operands, cells, S), 0)
    if S.invalid is not None:
        value = tl.where(cells.segment < -1, tl.full((1, 1), S.invalid, value.dtype), value)
    store(out + cells.own, value, exists)


@triton.jit
def add_rows(
    table: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    seed: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`table[ids] += scales * values`, for ids within the table. Rows with one id race."""
    cells, _ = _tile(ids, S)
    step = _of_row(values, cells) * _get(scales, cells.row, cells.segment >= 0)
    after = _of_segment(table, cells) + step
    if seed is not None:
        after = rounded(after, load_seed(seed), cells.segment, cells.column, table.dtype.element_ty)
    store(table + cells.shared, after, cells.mask)
