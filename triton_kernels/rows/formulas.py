"""What a formula of the row kernel is, and the parts that formulas are made of.

A formula reduces a `Piece` of some rows to `Stats` ("gathers" them), and computes the piece's new
values from the whole rows' statistics ("emits" them).

Values for each row are [rows, 1], and `R` is a `jaxgpuops._engines.rows.plans.RowPlan`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import exp, shift

# One term dominates a sum of exponentials below this, and taking 1 off loses over three bits.
_DOMINATED = tl.constexpr(1.125)


class DeviceFormula(NamedTuple):
    """The device functions of a `jaxgpuops._engines.rows.jobs.DeviceFormula`."""

    gather: Any  # (piece, R) -> Stats
    emit: Any  # (piece, stats, per_row, R) -> the new piece
    rebase: Any = None  # (stats, row_max) -> `weighted_sum` under that maximum, if it matters
    add_label: Any = None  # (stats, x at the label, its weight, R) -> Stats
    locate: Any = None  # (piece, stats, R) -> whether each cell holds the maximum
    summarise: Any = None  # (stats) -> the row's result


class Stats(NamedTuple):
    """The statistics of a row or a part of one. A field that the formula does not gather is 0."""

    row_max: tl.tensor  # the maximum
    # sum(exp(x - shift(row_max))) - 1, with the digits that adding the 1 would round away.
    sumexp_minus_one: tl.tensor
    weighted_sum: tl.tensor  # sum(weights * values), both of the formula's choosing
    total_weight: tl.tensor  # sum(weights)


class Piece(NamedTuple):
    """Some columns of some rows, in float32 or wider."""

    x: tl.tensor
    paired: tl.tensor  # or None
    column_weight: tl.tensor
    column: tl.tensor
    counts: tl.tensor  # whether a cell is in the row, and `where` keeps it
    numbers: tl.tuple  # the job's `row_numbers`, or None


class PerRow(NamedTuple):
    """The job's values for each row of a tile. A field that the job lacks is 0."""

    label: tl.tensor
    label_weight: tl.tensor
    factor: tl.tensor
    holds_label: tl.tensor  # whether the label is in this program's chunk


class _Summands(NamedTuple):
    """A part's statistics under the row's maximum. Its sum of exponentials is `ones + rest`."""

    ones: tl.tensor
    rest: tl.tensor
    weighted_sum: tl.tensor
    total_weight: tl.tensor


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    """Sums [rows, columns] to [rows, 1]."""
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def worth_doing(is_needed: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Whether to do work that few chunks need. `is_needed` has one flag for each row."""
    if R.skips_rare_work:
        return tl.max(tl.max(is_needed.to(tl.int32), 1), 0) != 0
    else:
        return True


@triton.jit
def exponential_stats(logits: tl.tensor, R: tl.constexpr) -> Stats:
    """Returns the `row_max` and `sumexp_minus_one` of the rows of `logits`."""
    row_max = tl.max(logits, 1, keep_dims=True)
    terms = exp(logits - shift(row_max))
    total = row_sum(terms)
    sumexp_minus_one = total - 1
    if R.needs_exact_sumexp:
        is_dominated = (total > 0.5) & (total < _DOMINATED)
        if worth_doing(is_dominated, R):
            sumexp_minus_one = tl.where(
                is_dominated, row_sum(tl.where(terms > 0.5, 0, terms)), sumexp_minus_one
            )
    return Stats(row_max, sumexp_minus_one, tl.zeros_like(row_max), tl.zeros_like(row_max))


@triton.jit
def logsumexp(stats: Stats) -> tl.tensor:
    """Returns `log(sum(exp(x)))` for each row."""
    return shift(stats.row_max) + libdevice.log1p(stats.sumexp_minus_one)


@triton.jit
def defined_sumexp_minus_one(stats: Stats) -> tl.tensor:
    """Returns `sumexp_minus_one`, or NaN for a row that holds +inf, which has no probabilities."""
    return tl.where(stats.row_max == float("inf"), float("nan"), stats.sumexp_minus_one)


@triton.jit
def residual(
    term: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    sumexp_minus_one: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """`scale * (term * weight - target * sumexp)`, accurate where the two nearly cancel."""
    return (term * weight - target) * scale - target * (sumexp_minus_one * scale)


@triton.jit
def _summands(
    formula: DeviceFormula, part: Stats, row_max: tl.tensor, R: tl.constexpr
) -> _Summands:
    ones, rest, weighted_sum = (
        tl.zeros_like(part.sumexp_minus_one),
        part.sumexp_minus_one,
        part.weighted_sum,
    )
    if R.has_max:
        rest = (1 + part.sumexp_minus_one) * exp(part.row_max - shift(row_max))
        if R.needs_exact_sumexp:
            ones = (part.row_max == row_max).to(rest.dtype)
            rest = tl.where(part.row_max == row_max, part.sumexp_minus_one, rest)
    if formula.rebase is not None:
        weighted_sum = formula.rebase(part, row_max)
    return _Summands(ones, rest, weighted_sum, part.total_weight)


@triton.jit
def merge(formula: DeviceFormula, first: Stats, second: Stats, R: tl.constexpr) -> Stats:
    """Merges the statistics of two parts of the same rows."""
    row_max = tl.maximum(first.row_max, second.row_max)
    a, b = _summands(formula, first, row_max, R), _summands(formula, second, row_max, R)
    sumexp_minus_one = (a.ones + b.ones - 1) + (a.rest + b.rest)
    return Stats(
        row_max, sumexp_minus_one, a.weighted_sum + b.weighted_sum, a.total_weight + b.total_weight
    )


@triton.jit
def merge_columns(formula: DeviceFormula, parts: Stats, R: tl.constexpr) -> Stats:
    """Merges the statistics of a row's chunks, which lie along its columns."""
    row_max = tl.max(parts.row_max, 1, keep_dims=True)
    summands = _summands(formula, parts, row_max, R)
    sumexp_minus_one = (row_sum(summands.ones) - 1 if R.needs_exact_sumexp else -1) + row_sum(
        summands.rest
    )
    return Stats(
        row_max, sumexp_minus_one, row_sum(summands.weighted_sum), row_sum(summands.total_weight)
    )
