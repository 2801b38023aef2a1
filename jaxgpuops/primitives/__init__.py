"""Tensor primitives, with jnp's arguments, broadcasting and promotion.

XLA runs these at the hardware's limit too, and fuses them with their neighbours, which it cannot
do with a Triton kernel. Inside a model, jnp is as fast or faster.
"""

from jaxgpuops.primitives.arithmetic import (
    abs,
    add,
    cos,
    divide,
    exp,
    multiply,
    negative,
    rsqrt,
    sign,
    sin,
    sqrt,
    square,
    subtract,
)
from jaxgpuops.primitives.creation import arange, normal
from jaxgpuops.primitives.product import matmul
from jaxgpuops.primitives.shapes import broadcast_to, full, reshape, sum, transpose

__all__ = [
    "abs",
    "add",
    "arange",
    "broadcast_to",
    "cos",
    "divide",
    "exp",
    "full",
    "matmul",
    "multiply",
    "negative",
    "normal",
    "reshape",
    "rsqrt",
    "sign",
    "sin",
    "sqrt",
    "square",
    "subtract",
    "sum",
    "transpose",
]
