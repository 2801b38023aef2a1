"""What the row kernel gathers from a piece of a row, and what it emits.

A piece's statistics are (peak, total, moment, mass), each [rows, 1]:
  peak    the maximum
  total   sum(exp(x - shift(peak)))
  moment  cross-entropy: sum(t * (shift(peak) - x)); softmax's gradient: sum(y * dy)
  mass    cross-entropy: sum(t); softmax's gradient: sum(y); log_softmax's: sum(dy)
`R` is a `jaxgpuops._rows.plans.Rows`.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .common import exp, shift, times


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def capped(x: tl.tensor, R: tl.constexpr) -> tl.tensor:
    if R.softcap is not None:
        x = R.softcap * libdevice.tanh(x * (1 / R.softcap))
    return x


@triton.jit
def _rebased(stats: tl.tuple, peak: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """The additive statistics, as if `peak` had been the maximum."""
    own, total, moment, mass = stats
    if R.has_peak:
        total *= exp(own - shift(peak))
    if R.is_loss:
        moment += mass * (shift(peak) - shift(own))
    return total, moment, mass


@triton.jit
def merge(a: tl.tuple, b: tl.tuple, R: tl.constexpr) -> tl.tuple:
    peak = tl.maximum(a[0], b[0])
    left, right = _rebased(a, peak, R), _rebased(b, peak, R)
    return peak, left[0] + right[0], left[1] + right[1], left[2] + right[2]


@triton.jit
def merge_columns(parts: tl.tuple, R: tl.constexpr) -> tl.tuple:
    peak = tl.max(parts[0], 1, keep_dims=True)
    total, moment, mass = _rebased(parts, peak, R)
    return peak, _sum(total), _sum(moment), _sum(mass)


@triton.jit
def _soft_target(other: tl.tensor, class_weight: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """The target distribution, less an integer label's own share."""
    if other is None:
        return class_weight * R.uniform
    else:
        return class_weight * (other * (1 - R.smoothing) + R.uniform)


@triton.jit
def gather(piece: tl.tuple, R: tl.constexpr) -> tl.tuple:
    x, other, class_weight, counts = piece
    peak = tl.zeros((x.shape[0], 1), x.dtype)
    total, moment, mass = peak, peak, peak
    if R.has_peak:
        x = capped(x, R)
        if R.masks_after_load:
            x = tl.where(counts, x, -float("inf"))
        peak = tl.max(x, 1, keep_dims=True)
        total = _sum(exp(x - shift(peak)))
    if R.kind == "softmax_gradient":
        moment, mass = _sum(times(x, other) if R.was_masked else x * other), _sum(x)
    elif R.kind == "log_softmax_gradient":
        mass = _sum(tl.where(counts, other, 0))
    elif R.has_soft_target:
        target = tl.where(counts, _soft_target(other, class_weight, R), 0)
        moment, mass = _sum(times(target, shift(peak) - x)), _sum(target)
    return peak, total, moment, mass


@triton.jit
def gather_label(logit: tl.tensor, share: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """An integer label is a piece of its own, whose logit another piece adds to the total."""
    logit = tl.where(share != 0, capped(logit, R), -float("inf"))
    return logit, tl.zeros_like(logit), times(share, shift(logit) - logit), share


@triton.jit
def emit(
    piece: tl.tuple,
    stats: tl.tuple,
    factor: tl.tensor,
    is_label: tl.tensor,
    share: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    x, other, class_weight, counts = piece
    peak, total, moment, mass = stats
    if R.kind == "softmax_gradient":
        centred = other - moment / mass
        return times(x, centred) if R.was_masked else x * centred
    else:
        x = capped(x, R)
        shifted = (tl.where(counts, x, -float("inf")) if R.masks_after_load else x) - shift(peak)
        if R.kind == "logsumexp_gradient":
            return exp(shifted) * (factor / total)
        else:
            total = tl.where(peak == float("inf"), float("nan"), total)
            if R.kind == "softmax":
                value = exp(shifted) * (1 / total)
            elif R.kind == "log_softmax":
                value = shifted - tl.log(total)
            elif R.kind == "log_softmax_gradient":
                value = other - exp(shifted) * (mass / total)
            elif R.kind == "target_gradient":
                value = times(factor, class_weight * (1 - R.smoothing) * (tl.log(total) - shifted))
            else:
                if R.z_loss != 0:
                    mass += 2 * R.z_loss * (shift(peak) + tl.log(total))
                value = exp(shifted) * (factor * mass / total)
                value = tl.where(is_label, value - factor * share, value)
                if R.has_soft_target:
                    value -= factor * _soft_target(other, class_weight, R)
                if R.softcap is not None:
                    value *= (1 - x * (1 / R.softcap)) * (1 + x * (1 / R.softcap))
                value = tl.where(factor == 0, 0, value)
            if R.has_where:
                value = tl.where(counts, value, -float("inf") if R.kind == "log_softmax" else 0.0)
            return value
