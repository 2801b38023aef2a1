"""What a formula of the row kernel is, and the parts that formulas are made of.

Values for each row are [rows, 1], and `R` is a `jaxgpuops._engines.rows.plans.RowPlan`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import exp, shift

# A sum of exponentials below this has a single peak, and loses over three bits when 1 is taken off.
_DOMINATED = tl.constexpr(1.125)


class Formula(NamedTuple):
    """The device functions of a `jaxgpuops._engines.rows.jobs.Formula`."""

    gather: Any  # (piece, R) -> Stats
    emit: Any  # (piece, stats, per_row, R) -> the new piece
    rebase: Any = None  # (stats, peak) -> `weighted_sum` under that peak, if it depends on one
    add_label: Any = None  # (stats, x at the label, its weight, R) -> Stats
    locate: Any = None  # (piece, stats, R) -> whether each cell holds the peak
    summarise: Any = None  # (stats) -> the row's result


class Stats(NamedTuple):
    """Of a row or a part of one. Those that a formula does not gather are 0."""

    peak: tl.tensor  # the maximum
    excess: tl.tensor  # sum(exp(x - shift(peak))) - 1, with the digits that the 1 would drown
    weighted_sum: tl.tensor  # sum(weights * values), both of the formula's choosing
    total_weight: tl.tensor  # sum(weights)


class Piece(NamedTuple):
    """Some columns of some rows, in float32 or wider."""

    x: tl.tensor
    paired: tl.tensor  # or None
    column_weight: tl.tensor
    column: tl.tensor
    counts: tl.tensor  # whether a cell is in the row, and `where` keeps it
    numbers: tl.tuple  # the formula's own for each row, or None


class PerRow(NamedTuple):
    """What emitting gets for each row. Those that the job lacks are 0."""

    label: tl.tensor
    label_weight: tl.tensor
    factor: tl.tensor
    holds_label: tl.tensor  # whether the label is in this program's chunk


class _Summands(NamedTuple):
    """Statistics under a common peak. The total is `ones + rest`."""

    ones: tl.tensor
    rest: tl.tensor
    weighted_sum: tl.tensor
    total_weight: tl.tensor


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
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
    peak = tl.max(logits, 1, keep_dims=True)
    terms = exp(logits - shift(peak))
    total = row_sum(terms)
    excess = total - 1
    if R.needs_exact_excess:
        is_dominated = (total > 0.5) & (total < _DOMINATED)
        if worth_doing(is_dominated, R):
            excess = tl.where(is_dominated, row_sum(tl.where(terms > 0.5, 0, terms)), excess)
    return Stats(peak, excess, tl.zeros_like(peak), tl.zeros_like(peak))


@triton.jit
def logsumexp(stats: Stats) -> tl.tensor:
    return shift(stats.peak) + libdevice.log1p(stats.excess)


@triton.jit
def defined_excess(stats: Stats) -> tl.tensor:
    """The excess to divide by: NaN for a row that holds +inf, which has no probabilities."""
    return tl.where(stats.peak == float("inf"), float("nan"), stats.excess)


@triton.jit
def residual(
    term: tl.tensor, target: tl.tensor, weight: tl.tensor, excess: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """`scale * (term * weight - target * (1 + excess))`, accurate where the two nearly cancel."""
    return (term * weight - target) * scale - target * (excess * scale)


@triton.jit
def _summands(formula: Formula, part: Stats, peak: tl.tensor, R: tl.constexpr) -> _Summands:
    ones, rest, weighted_sum = tl.zeros_like(part.excess), part.excess, part.weighted_sum
    if R.has_peak:
        rest = (1 + part.excess) * exp(part.peak - shift(peak))
        if R.needs_exact_excess:
            ones = (part.peak == peak).to(rest.dtype)
            rest = tl.where(part.peak == peak, part.excess, rest)
    if formula.rebase is not None:
        weighted_sum = formula.rebase(part, peak)
    return _Summands(ones, rest, weighted_sum, part.total_weight)


@triton.jit
def merge(formula: Formula, first: Stats, second: Stats, R: tl.constexpr) -> Stats:
    peak = tl.maximum(first.peak, second.peak)
    a, b = _summands(formula, first, peak, R), _summands(formula, second, peak, R)
    excess = (a.ones + b.ones - 1) + (a.rest + b.rest)
    return Stats(peak, excess, a.weighted_sum + b.weighted_sum, a.total_weight + b.total_weight)


@triton.jit
def merge_columns(formula: Formula, parts: Stats, R: tl.constexpr) -> Stats:
    """Merges the statistics of a row's chunks, which lie along its columns."""
    peak = tl.max(parts.peak, 1, keep_dims=True)
    summands = _summands(formula, parts, peak, R)
    excess = (row_sum(summands.ones) - 1 if R.needs_exact_excess else -1) + row_sum(summands.rest)
    return Stats(peak, excess, row_sum(summands.weighted_sum), row_sum(summands.total_weight))
