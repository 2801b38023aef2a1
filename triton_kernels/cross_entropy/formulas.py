"""The row formulas of cross-entropy and its gradients, in Triton. `R.options` is a `LossOptions`.

In a piece, `x` holds the logits, `paired` the dense targets if there are any, and `column_weight`
the class weights. `numbers`, if given, has one number for each row, which multiplies `z_loss`.

A row's `weighted_sum` is `sum(target * (shift(row_max) - logits))`, and its `total_weight` is
`sum(target)`. `unweighted_loss` makes the loss from those.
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
    worth_doing,
)


@triton.jit
def cap_at(x: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Returns `SOFTCAP * tanh(x / SOFTCAP)`, or `x` if that is None."""
    if SOFTCAP is not None:
        x = SOFTCAP * libdevice.tanh(x * (1 / SOFTCAP))
    return x


@triton.jit
def cap(x: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Returns `x` under the job's soft cap, if it has one."""
    return cap_at(x, R.options.softcap)


@triton.jit
def through_cap(gradient: tl.tensor, capped: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Turns the gradient of `capped = cap(x, R)` into that of `x`."""
    if R.options.softcap is not None:
        tanh = capped * (1 / R.options.softcap)
        gradient *= (1 - tanh) * (1 + tanh)
    return gradient


@triton.jit
def _masked(capped: tl.tensor, piece: Piece, R: tl.constexpr) -> tl.tensor:
    """Cells past the row's end are loaded as -inf, but a cap makes them finite."""
    if R.has_where or R.options.softcap is not None:
        capped = tl.where(piece.counts, capped, -float("inf"))
    return capped


@triton.jit
def _soft_target(piece: Piece, R: tl.constexpr) -> tl.tensor:
    """The target distribution, less an integer label's own share."""
    if piece.paired is None:
        return piece.column_weight * R.options.uniform
    else:
        return piece.column_weight * (piece.paired * (1 - R.options.smoothing) + R.options.uniform)


@triton.jit
def _gather(piece: Piece, R: tl.constexpr) -> Stats:
    logits = _masked(cap(piece.x, R), piece, R)
    stats = exponential_stats(logits, R)
    if piece.paired is not None or R.options.smoothing > 0:
        target = tl.where(piece.counts, _soft_target(piece, R), 0)
        weighted_sum = row_sum(times(target, shift(stats.row_max) - logits))
        stats = Stats(stats.row_max, stats.sumexp_minus_one, weighted_sum, row_sum(target))
    return stats


@triton.jit
def _rebase(part: Stats, row_max: tl.tensor) -> tl.tensor:
    return part.weighted_sum + part.total_weight * (shift(row_max) - shift(part.row_max))


@triton.jit
def _add_label(stats: Stats, x: tl.tensor, share: tl.tensor, R: tl.constexpr) -> Stats:
    logit, top = cap(x, R), shift(stats.row_max)
    gap = tl.where(logit == top, 0, top - logit)  # as `numerics.shifted`
    weighted_sum = stats.weighted_sum + times(share, gap)
    return Stats(stats.row_max, stats.sumexp_minus_one, weighted_sum, stats.total_weight + share)


@triton.jit
def unweighted_loss(stats: Stats, R: tl.constexpr) -> tl.tensor:
    """Returns each row's loss, with its z-loss, before the example's weight is applied."""
    loss = stats.weighted_sum + stats.total_weight * libdevice.log1p(
        defined_sumexp_minus_one(stats)
    )
    if R.options.z_loss != 0:
        normaliser = logsumexp(stats)
        loss += R.options.z_loss * (normaliser * normaliser)
    return loss


@triton.jit
def _logit_gradient(piece: Piece, stats: Stats, per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    """Returns `factor * (total_weight * softmax - target)`, accurate if one class dominates."""
    weight, share = stats.total_weight, per_row.label_weight
    is_label = piece.column == per_row.label
    capped = cap(piece.x, R)
    shifted = _masked(capped, piece, R) - shift(stats.row_max)
    sumexp_minus_one = defined_sumexp_minus_one(stats)
    total = 1 + sumexp_minus_one
    term, scale = exp(shifted), per_row.factor / total
    z_slope = 0.0
    if R.options.z_loss != 0:
        z_slope = 2 * R.options.z_loss * (shift(stats.row_max) + libdevice.log1p(sumexp_minus_one))
        if piece.numbers is not None:
            z_slope *= piece.numbers[0]
    if piece.paired is None:
        slope = (weight + z_slope) * scale
        gradient = term * slope
        if worth_doing(per_row.holds_label, R):
            at_max = (weight - share + z_slope) * scale - share * (sumexp_minus_one * scale)
            gradient = tl.where(is_label, (gradient - slope) + at_max, gradient)
        if R.options.smoothing > 0:
            gradient -= per_row.factor * _soft_target(piece, R)
    else:
        gradient = residual(term, _soft_target(piece, R), weight, sumexp_minus_one, scale)
        if R.options.z_loss != 0:
            gradient += term * (z_slope * scale)
    gradient = through_cap(gradient, capped, R)
    gradient = tl.where(per_row.factor == 0, 0, gradient)
    return tl.where(piece.counts, gradient, 0.0) if R.has_where else gradient


@triton.jit
def _target_gradient(piece: Piece, stats: Stats, per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    shifted = _masked(cap(piece.x, R), piece, R) - shift(stats.row_max)
    surprise = libdevice.log1p(defined_sumexp_minus_one(stats)) - shifted
    return times(per_row.factor, times(piece.column_weight * (1 - R.options.smoothing), surprise))


CROSS_ENTROPY = DeviceFormula(_gather, _logit_gradient, _rebase, _add_label)
TARGET_GRADIENT = CROSS_ENTROPY._replace(emit=_target_gradient)
