"""Activation formulas for the pointwise kernel: a value, and its operands' gradients."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .common import maximum

_GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi)
_GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 * pi)


@triton.jit
def sigmoids(x: tl.tensor) -> tl.tuple:
    """sigmoid(x) and 1 - sigmoid(x), each accurate in its tail."""
    decay = libdevice.exp(-tl.abs(x))
    large = 1 / (1 + decay)
    return tl.where(x >= 0, large, decay * large), tl.where(x >= 0, decay * large, large)


@triton.jit
def _bounded(x: tl.tensor) -> tl.tensor:
    """Beyond 40 a GELU's gate is 0 or 1 in any precision, and x**3 could overflow."""
    return tl.where(tl.abs(x) > 40, tl.where(x > 0, 40.0, -40.0), x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def tanh_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    high, low = sigmoids(2 * x)
    return (g * (4 * high * low),)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + libdevice.exp(-x))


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
    return x * sigmoid(x)


@triton.jit
def silu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    high, low = sigmoids(x)
    return (g * (high * (1 + x * low)),)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return maximum(x, 0) + libdevice.log1p(libdevice.exp(-tl.abs(x)))


@triton.jit
def softplus_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g * sigmoid(x),)


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, x, alpha * libdevice.expm1(x))


@triton.jit
def elu_gradient(g: tl.tensor, x: tl.tensor, alpha: tl.tensor) -> tl.tuple:
    return tl.where(x > 0, g, g * alpha * libdevice.exp(x)), tl.where(
        x > 0, 0, g * libdevice.expm1(x)
    )


@triton.jit
def leaky_relu(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x >= 0, x, slope * x)


@triton.jit
def leaky_relu_gradient(g: tl.tensor, x: tl.tensor, slope: tl.tensor) -> tl.tuple:
    return tl.where(x >= 0, g, g * slope), tl.where(x >= 0, 0, g * x)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))


@triton.jit
def gelu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    x = _bounded(x)
    high, low = sigmoids(x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
    return (g * (high * (1 + x * low * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x))),)


@triton.jit
def exact_gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * libdevice.erfc(-_SQRT_HALF * x)


@triton.jit
def exact_gelu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    x = _bounded(x)
    density = _NORMAL_PEAK * tl.exp(-0.5 * x * x)
    return (g * (0.5 * libdevice.erfc(-_SQRT_HALF * x) + x * density),)
