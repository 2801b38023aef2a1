"""The row formulas of softmax, log-softmax and logsumexp, and of their gradients, in Triton.

Each pairs a function that reduces a piece of a row to statistics ("gather") with one that computes
the new values from them ("emit"). In the gradients of softmax and log-softmax, `paired` is the
cotangent `dy`. `jaxgpuops._ops.softmax.formulas` has the same formulas in jnp.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import exp, shift, times
from ..rows.formulas import (
    DeviceFormula,
    PerRow,
    Piece,
    Stats,
    defined_sumexp_minus_one,
    exponential_stats,
    logsumexp,
    residual,
    row_sum,
)


@triton.jit
def _masked(value: tl.tensor, piece: Piece, FILL: tl.constexpr, R: tl.constexpr) -> tl.tensor:
    if R.has_where:
        value = tl.where(piece.counts, value, FILL)
    return value


@triton.jit
def _shifted(piece: Piece, stats: Stats, R: tl.constexpr) -> tl.tensor:
    return _masked(piece.x, piece, -float("inf"), R) - shift(stats.row_max)


@triton.jit
def _gather_exponentials(piece: Piece, R: tl.constexpr) -> Stats:
    return exponential_stats(_masked(piece.x, piece, -float("inf"), R), R)


@triton.jit
def _softmax(piece: Piece, stats: Stats, _per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    shifted, total = _shifted(piece, stats, R), 1 + defined_sumexp_minus_one(stats)
    return _masked(exp(shifted) * (1 / total), piece, 0.0, R)


@triton.jit
def _gather_softmax_gradient(piece: Piece, R: tl.constexpr) -> Stats:
    """Gathers `sum(y * dy)` and `sum(y)`, where `piece.x` is softmax's result `y`."""
    y, dy = _masked(piece.x, piece, 0.0, R), _masked(piece.paired, piece, 0.0, R)
    product = times(dy, y)
    if R.options.was_masked:
        product = tl.where(y == 0, 0, product)
    unused = tl.zeros((y.shape[0], 1), y.dtype)
    return Stats(unused, unused, row_sum(product), row_sum(y))


@triton.jit
def _softmax_gradient(piece: Piece, stats: Stats, _per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    y, dy = piece.x, piece.paired
    centred = dy - stats.weighted_sum / stats.total_weight
    dx = times(y, centred) if R.options.was_masked else y * centred
    # A row of NaN, and no cotangent.
    is_void = (stats.weighted_sum == 0) & (stats.total_weight != stats.total_weight)
    return tl.where(is_void, 0, dx)


@triton.jit
def _gather_recomputed_gradient(piece: Piece, R: tl.constexpr) -> Stats:
    """Also gathers `sum(exponentials * dy)`. `total_weight` only tells if any `dy` is nonzero."""
    stats, dy = _gather_exponentials(piece, R), _masked(piece.paired, piece, 0.0, R)
    weighted_sum = row_sum(times(dy, exp(_shifted(piece, stats, R))))
    return Stats(stats.row_max, stats.sumexp_minus_one, weighted_sum, row_sum(tl.abs(dy)))


@triton.jit
def _rebase_exponentials(part: Stats, row_max: tl.tensor) -> tl.tensor:
    return times(part.weighted_sum, exp(part.row_max - shift(row_max)))


@triton.jit
def _recomputed_gradient(piece: Piece, stats: Stats, per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    centred = piece.paired - stats.weighted_sum / (1 + stats.sumexp_minus_one)
    dx = _masked(_softmax(piece, stats, per_row, R) * centred, piece, 0.0, R)
    return tl.where(stats.total_weight == 0, 0, dx)


@triton.jit
def _log_softmax(piece: Piece, stats: Stats, _per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    y = _shifted(piece, stats, R) - libdevice.log1p(defined_sumexp_minus_one(stats))
    return _masked(y, piece, -float("inf"), R)


@triton.jit
def _gather_log_softmax_gradient(piece: Piece, R: tl.constexpr) -> Stats:
    """Gathers the exponentials' statistics, and `sum(dy)` as `total_weight`."""
    stats = _gather_exponentials(piece, R)
    total_weight = row_sum(tl.where(piece.counts, piece.paired, 0))
    return Stats(stats.row_max, stats.sumexp_minus_one, stats.weighted_sum, total_weight)


@triton.jit
def _log_softmax_gradient(
    piece: Piece, stats: Stats, _per_row: PerRow, R: tl.constexpr
) -> tl.tensor:
    shifted, sumexp_minus_one, dy = (
        _shifted(piece, stats, R),
        defined_sumexp_minus_one(stats),
        piece.paired,
    )
    total = 1 + sumexp_minus_one
    dx = residual(exp(shifted), dy, stats.total_weight, sumexp_minus_one, -1 / total)
    return _masked(tl.where(stats.total_weight == 0, dy, dx), piece, 0.0, R)


@triton.jit
def _gather_cotangent(piece: Piece, R: tl.constexpr) -> Stats:
    total_weight = row_sum(_masked(piece.paired, piece, 0.0, R))
    unused = tl.zeros_like(total_weight)
    return Stats(unused, unused, unused, total_weight)


@triton.jit
def _gradient_from_logs(piece: Piece, stats: Stats, _per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    """Returns `dy - sum(dy) * exp(y)`. Near `y = 0`, the 1 in `exp(y)` is taken off `dy` first."""
    y, dy, total = piece.x, piece.paired, stats.total_weight
    dx = tl.where(y > -0.125, (dy - total) - total * libdevice.expm1(y), dy - total * exp(y))
    return _masked(tl.where(total == 0, dy, dx), piece, 0.0, R)


@triton.jit
def _logsumexp_gradient(piece: Piece, stats: Stats, per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    shifted, cotangent = _shifted(piece, stats, R), per_row.factor
    return tl.where(cotangent == 0, 0, exp(shifted) * (cotangent / (1 + stats.sumexp_minus_one)))


SOFTMAX = DeviceFormula(_gather_exponentials, _softmax)
SOFTMAX_GRADIENT = DeviceFormula(_gather_softmax_gradient, _softmax_gradient)
RECOMPUTED_GRADIENT = DeviceFormula(
    _gather_recomputed_gradient, _recomputed_gradient, _rebase_exponentials
)
LOG_SOFTMAX = DeviceFormula(_gather_exponentials, _log_softmax)
LOG_SOFTMAX_GRADIENT = DeviceFormula(_gather_log_softmax_gradient, _log_softmax_gradient)
GRADIENT_FROM_LOGS = DeviceFormula(_gather_cotangent, _gradient_from_logs)
LOGSUMEXP = DeviceFormula(_gather_exponentials, _logsumexp_gradient, summarise=logsumexp)
