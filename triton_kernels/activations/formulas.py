"""The activations in Triton, as formulas for the pointwise kernel.

`name(x, ...)` returns an activation's value. `name_gradient(g, x, ...)` takes the cotangent `g`,
and returns a tuple with the gradient of each operand.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import exp, maximum, reciprocal
from ..primitives.arithmetic import clamped

_GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
_SQRT_HALF = tl.constexpr(0.7071067811865476)
_DENSITY_AT_ZERO = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 * pi)
# silu and gelu are x times a gate. Beyond this |x| every gate is exactly 0 or 1, in any precision.
# Stopping x there keeps inf * 0 out of the products with a gate or its slope.
_FAR = tl.constexpr(1000.0)


# libdevice's division, log1p and erfc take so many float32 instructions that half-precision
# activations would not keep up with memory. These are minimax fits, highest power first, with
# relative errors below 1e-7: log1p(x) / x on [0, 1], and the normal distribution's tail divided
# by t * exp(-x**2 / 2), in t = 1 / (1 + x / 4) for x in [0, 15].
_LOG1P = tl.constexpr(
    (
        0.00523262424,
        -0.0295049567,
        0.0782254934,
        -0.13663207,
        0.191059887,
        -0.248429775,
        0.333190948,
        -0.499994934,
        0.99999994,
    )
)
_TAIL = tl.constexpr(
    (
        0.0246493313,
        -0.147538185,
        0.28511104,
        -0.193024501,
        0.192809075,
        0.0368099473,
        0.102731794,
        0.0986627862,
        0.0997886509,
    )
)


@triton.jit
def _polynomial(x: tl.tensor, COEFFICIENTS: tl.constexpr) -> tl.tensor:
    value = x * COEFFICIENTS[0] + COEFFICIENTS[1]
    for i in tl.static_range(2, 9):
        value = value * x + COEFFICIENTS[i]
    return value


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Returns log(1 + x), for x in [0, 1] only."""
    return libdevice.log1p(x) if x.dtype == tl.float64 else x * _polynomial(x, _LOG1P)


@triton.jit
def _normal(x: tl.tensor) -> tl.tuple:
    """Returns the standard normal distribution function at x, and its density."""
    bell = exp(-0.5 * x * x)
    if x.dtype == tl.float64:
        below = 0.5 * libdevice.erfc(-_SQRT_HALF * x)
    else:
        t = reciprocal(1 + 0.25 * tl.abs(x))
        tail = bell * t * _polynomial(t, _TAIL)
        below = tl.where(x < 0, tail, 1 - tail)
    return below, _DENSITY_AT_ZERO * bell


@triton.jit
def sigmoids(x: tl.tensor) -> tl.tuple:
    """Returns sigmoid(x) and 1 - sigmoid(x), each accurate in its tail."""
    decay = libdevice.exp(-tl.abs(x))
    large = reciprocal(1 + decay)
    return tl.where(x >= 0, large, decay * large), tl.where(x >= 0, decay * large, large)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def tanh_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    high, low = sigmoids(2 * x)
    return (g * (4 * high * low),)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1 + libdevice.exp(-x))


@triton.jit
def sigmoid_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    high, low = sigmoids(x)
    return (g * (high * low),)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return maximum(x, 0)


@triton.jit
def relu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (tl.where(x > 0, g, 0),)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return maximum(x, -_FAR) * sigmoid(x)


@triton.jit
def silu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    high, low = sigmoids(x)
    return (g * (high * (1 + clamped(x, _FAR) * low)),)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Returns log(1 + exp(x)), without overflow."""
    return maximum(x, 0) + log1p(libdevice.exp(-tl.abs(x)))


@triton.jit
def softplus_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g * sigmoid(x),)


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, alpha * libdevice.expm1(x))


@triton.jit
def elu_gradient(g: tl.tensor, x: tl.tensor, alpha: tl.tensor) -> tl.tuple:
    by_x = tl.where(x > 0, g, g * alpha * libdevice.exp(x))
    by_alpha = tl.where(x > 0, 0, g * libdevice.expm1(x))
    return by_x, by_alpha


@triton.jit
def unless_cancelled(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Returns `value`, or 0 where it is infinite and its weight is 0. NaN stays NaN."""
    return tl.where((weight == 0) & (tl.abs(value) == float("inf")), 0, value)


@triton.jit
def leaky_relu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x >= 0, x, slope * unless_cancelled(slope, x))


@triton.jit
def leaky_relu_gradient(g: tl.tensor, x: tl.tensor, slope: tl.tensor) -> tl.tuple:
    return tl.where(x >= 0, g, g * slope), tl.where(x >= 0, 0, g * unless_cancelled(slope, x))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Returns the tanh approximation of gelu, written as x * sigmoid(a * x + b * x**3)."""
    return maximum(x, -_FAR) * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


@triton.jit
def gelu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    x = clamped(x, _FAR)
    high, low = sigmoids(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    return (g * (high * (1 + x * low * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x))),)


@triton.jit
def exact_gelu(x: tl.tensor) -> tl.tensor:
    return maximum(x, -_FAR) * _normal(x)[0]


@triton.jit
def exact_gelu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    x = clamped(x, _FAR)
    below, density = _normal(x)
    return (g * (below + x * density),)
