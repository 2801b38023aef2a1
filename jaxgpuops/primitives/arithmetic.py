"""Arithmetic, element by element, with jnp's broadcasting and promotion."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops import _pointwise
from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._pointwise import Formula

_READS = {
    "add": ((), ()),
    "subtract": ((), ()),
    "negative": ((),),
    "sign": ((),),
    "multiply": ((1,), (0,)),
    "divide": ((1,), (0, 1)),
}
_KEEPS_INTEGERS = ("abs", "add", "multiply", "negative", "sign", "square", "subtract")
_FUNCTIONS = {
    name: getattr(jnp, name) for name in (*_KEEPS_INTEGERS, "cos", "divide", "exp", "sin", "sqrt")
}
_OPS = {
    name: _pointwise.define(name, Formula(function, f"arithmetic:{name}", _READS.get(name)))
    for name, function in (_FUNCTIONS | {"rsqrt": lax.rsqrt}).items()
}


def _apply(name: str, implementation: str | None, *values: ArrayLike) -> jax.Array:
    dtype = arguments.promoted(name, *values, integers=name in _KEEPS_INTEGERS)
    operands = [jnp.asarray(value) for value in values]
    if dtype == jnp.bool_:  # jnp's own rules say which ops take booleans, and what they return
        result = jax.eval_shape(_FUNCTIONS[name], *operands).dtype
        return _OPS[name](*operands, dtype=jnp.uint8, implementation=implementation).astype(result)
    # As in jnp, a Python scalar or an integer is rounded to the result's dtype first.
    operands = [
        a if arguments.is_float(a.dtype) and not a.weak_type else a.astype(dtype) for a in operands
    ]
    return _OPS[name](*operands, dtype=dtype, implementation=implementation)


@public()
def abs(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`|x|`. The slope at 0 is 1, as in jnp."""
    return _apply("abs", implementation, x)


@public()
def add(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x + y`. A broadcast operand is read in place, and its gradient is summed.

    Example:
      >>> print(jax.grad(lambda y: jgo.primitives.add(jnp.ones((3, 2)), y).sum())(jnp.ones(2)))
      [3. 3.]
    """
    return _apply("add", implementation, x, y)


@public()
def cos(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`cos(x)`."""
    return _apply("cos", implementation, x)


@public()
def divide(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x / y`, which is a float for integers too."""
    return _apply("divide", implementation, x, y)


@public()
def exp(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`exp(x)`."""
    return _apply("exp", implementation, x)


@public()
def multiply(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x * y`."""
    return _apply("multiply", implementation, x, y)


@public()
def negative(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`-x`."""
    return _apply("negative", implementation, x)


@public()
def rsqrt(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`1 / sqrt(x)`."""
    return _apply("rsqrt", implementation, x)


@public()
def sign(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """-1, 0 or 1 by the sign of `x`; NaN for NaN."""
    return _apply("sign", implementation, x)


@public()
def sin(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`sin(x)`."""
    return _apply("sin", implementation, x)


@public()
def sqrt(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`sqrt(x)`."""
    return _apply("sqrt", implementation, x)


@public()
def square(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x * x`."""
    return _apply("square", implementation, x)


@public()
def subtract(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x - y`."""
    return _apply("subtract", implementation, x, y)
