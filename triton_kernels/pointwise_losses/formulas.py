"""The pointwise losses in Triton, as formulas for the pointwise kernel.

`name(p, t, ...)` returns the loss of a prediction `p`, or a logit `x`, for a target `t`.
`name_gradient(g, p, t, ...)` takes the cotangent `g`, and returns the gradient of each operand.
Where a probability is 0, a gradient divides by `floor`.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..activations.formulas import log1p, sigmoids, softplus, unless_cancelled
from ..common import maximum, reciprocal

_LEAST_LOG = tl.constexpr(-100.0)
_LIFT = tl.constexpr(2.0**24)  # makes every subnormal float32 normal


@triton.jit
def _logs(p: tl.tensor) -> tl.tuple:
    """Returns log(p) and log(1 - p), each at least -100."""
    if p.dtype == tl.float64:
        log_yes, log_no = libdevice.log(p), libdevice.log1p(-p)
    else:  # the hardware's logarithm is accurate only away from 1
        small = tl.where(p < 0.5, p, 1 - p)
        far, near = libdevice.fast_logf(small), -log1p(small * reciprocal(1 - small))
        log_yes, log_no = tl.where(p < 0.5, far, near), tl.where(p < 0.5, near, far)
    return maximum(log_yes, _LEAST_LOG), maximum(log_no, _LEAST_LOG)


@triton.jit
def _log_gradient(g: tl.tensor, weight: tl.tensor, p: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Returns `g * weight / p`, the gradient of `weight * log(p)`, with `floor` for a `p` of 0.

    The reciprocal takes half the instructions of a division.
    """
    return g * _LIFT * weight * reciprocal(tl.where(p == 0, floor * _LIFT, p * _LIFT))


@triton.jit
def squared_error(p: tl.tensor, t: tl.tensor) -> tl.tensor:
    return (p - t) * (p - t)


@triton.jit
def squared_error_gradient(g: tl.tensor, p: tl.tensor, t: tl.tensor) -> tl.tuple:
    return 2 * g * (p - t), 2 * g * (t - p)


@triton.jit
def l2_loss(p: tl.tensor, t: tl.tensor) -> tl.tensor:
    return 0.5 * (p - t) * (p - t)


@triton.jit
def l2_loss_gradient(g: tl.tensor, p: tl.tensor, t: tl.tensor) -> tl.tuple:
    return g * (p - t), g * (t - p)


@triton.jit
def multiclass_cross_entropy(p: tl.tensor, t: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return -t * maximum(libdevice.log(p), _LEAST_LOG)


@triton.jit
def multiclass_cross_entropy_gradient(
    g: tl.tensor, p: tl.tensor, t: tl.tensor, floor: tl.tensor
) -> tl.tuple:
    return (
        _log_gradient(-g, t, p, floor),
        -g * maximum(libdevice.log(p), _LEAST_LOG),
        tl.zeros_like(floor),
    )


@triton.jit
def binary_cross_entropy(p: tl.tensor, t: tl.tensor, floor: tl.tensor) -> tl.tensor:
    log_yes, log_no = _logs(p)
    return -t * log_yes - (1 - t) * log_no


@triton.jit
def binary_cross_entropy_gradient(
    g: tl.tensor, p: tl.tensor, t: tl.tensor, floor: tl.tensor
) -> tl.tuple:
    log_yes, log_no = _logs(p)
    return (
        _log_gradient(g, 1 - t, 1 - p, floor) - _log_gradient(g, t, p, floor),
        g * (log_no - log_yes),
        tl.zeros_like(floor),
    )


@triton.jit
def _surprises(x: tl.tensor, yes: tl.tensor, no: tl.tensor) -> tl.tuple:
    """Returns -log(sigmoid(x)) and -log(1 - sigmoid(x)).

    `yes` and `no` are their weights in the loss. An infinite value whose weight is 0 becomes 0.
    """
    return unless_cancelled(yes, softplus(-x)), unless_cancelled(no, softplus(x))


@triton.jit
def sigmoid_binary_cross_entropy(x: tl.tensor, t: tl.tensor, weight: tl.tensor) -> tl.tensor:
    if_yes, if_no = _surprises(x, weight * t, 1 - t)
    return weight * t * if_yes + (1 - t) * if_no


@triton.jit
def sigmoid_binary_cross_entropy_gradient(
    g: tl.tensor, x: tl.tensor, t: tl.tensor, weight: tl.tensor
) -> tl.tuple:
    if_yes, if_no = _surprises(x, weight * t, 1 - t)
    high, low = sigmoids(x)
    return g * ((1 - t) * high - weight * t * low), g * (weight * if_yes - if_no), g * t * if_yes
