"""Arithmetic in Triton, as formulas for the pointwise kernel.

`name(...)` returns the value. `name_gradient(g, ...)` takes the cotangent `g` and the operands, and
returns a tuple of the operands' gradients.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import maximum


@triton.jit
def clamped(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Returns x, clipped to [-LIMIT, LIMIT]. NaN stays NaN."""
    limit = tl.full((), LIMIT, x.dtype)
    if x.dtype == tl.float64:  # for which `tl.clamp` asks for an instruction that does not exist
        return tl.minimum(maximum(x, -limit), limit, propagate_nan=tl.PropagateNan.ALL)
    else:
        return tl.clamp(x, -limit, limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def identity(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def identity_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g,)


@triton.jit
def first(x: tl.tensor, _template: tl.tensor) -> tl.tensor:
    """Returns x. The kernel broadcasts it to the shape of the template, which is not read."""
    return x


@triton.jit
def first_gradient(g: tl.tensor, x: tl.tensor, _template: tl.tensor) -> tl.tuple:
    return (g,)


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def abs_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (tl.where(x >= 0, g, -g),)


@triton.jit
def negative(x: tl.tensor) -> tl.tensor:
    return -x


@triton.jit
def negative_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (-g,)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1, tl.where(x < 0, -tl.full(x.shape, 1, x.dtype), x))


@triton.jit
def sign_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (tl.zeros_like(g),)


@triton.jit
def square(x: tl.tensor) -> tl.tensor:
    return x * x


@triton.jit
def square_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g * (2 * x),)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return libdevice.sqrt(x)


@triton.jit
def sqrt_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g * (0.5 * libdevice.rsqrt(x)),)


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return libdevice.rsqrt(x)


@triton.jit
def rsqrt_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g * (-0.5 * (libdevice.rsqrt(x) / x)),)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return libdevice.exp(x)


@triton.jit
def exp_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g * libdevice.exp(x),)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return libdevice.sin(x)


@triton.jit
def sin_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (g * libdevice.cos(x),)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return libdevice.cos(x)


@triton.jit
def cos_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    return (-g * libdevice.sin(x),)


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def add_gradient(g: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return g, g


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@triton.jit
def subtract_gradient(g: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return g, -g


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def multiply_gradient(g: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return g * b, g * a


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a / b


@triton.jit
def divide_gradient(g: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    return g / b, -(g / b) * (a / b)
