"""Activations and logarithms in jnp, with slopes that are accurate in both tails and at ±inf.

JAX's own slopes subtract the value from its limit, as in `y * (1 - y)`, which leaves nothing of a
small slope. Each rule here is made of functions from this file, so that holds at every order.

Inside `scan`, JAX may drop a rule and differentiate a function's own code, so that has to be right
too: it splits at 0 as `abs` does, and no exponential in it overflows.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

type Scalar = Callable[[jax.Array], jax.Array]

_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = _GELU_LINEAR * 0.044715
# silu and gelu are x times a gate. Beyond this |x| every gate is exactly 0 or 1, in any precision.
# Stopping x there keeps inf * 0 out of the products with a gate or its slope.
_FAR = 1000.0
_LEAST_LOG = -100.0
_LIFT = 2.0**24  # makes every subnormal float32 normal


def _with_slope(slope: Scalar) -> Callable[[Scalar], Scalar]:
    """Gives a function of one array its derivative."""

    def decorate(function: Scalar) -> Scalar:
        custom = jax.custom_jvp(function)
        custom.defjvps(lambda tangent, _value, x: tangent * slope(x))
        return custom

    return decorate


def _bounded(x: jax.Array) -> jax.Array:
    return jnp.clip(x, -_FAR, _FAR)


def _unless_cancelled(weight: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value`, or 0 where it is infinite and its weight is 0. NaN stays NaN."""
    return jnp.where((weight == 0) & (jnp.abs(value) == jnp.inf), 0, value)


@_with_slope(lambda x: -_sigmoid_slope(x) * tanh(0.5 * x))
def _sigmoid_slope(x: jax.Array) -> jax.Array:
    decay = jnp.exp(-jnp.abs(x))
    return decay / jnp.square(1 + decay)


@_with_slope(_sigmoid_slope)
def sigmoid(x: jax.Array) -> jax.Array:
    """Returns `1 / (1 + exp(-x))`."""
    return lax.logistic(x)


@_with_slope(lambda x: 4 * _sigmoid_slope(2 * x))
def tanh(x: jax.Array) -> jax.Array:
    """Returns `tanh(x)`, whose slope is computed as `4 * sigmoid'(2 * x)`."""
    return lax.tanh(x)


@_with_slope(sigmoid)
def softplus(x: jax.Array) -> jax.Array:
    """Returns `log(1 + exp(x))`, without overflow."""
    return jnp.where(x < 0, 0, x) + jnp.log1p(jnp.exp(-jnp.abs(x)))


@jax.custom_jvp
def _sigmoid_product_slope(z: jax.Array, rate: jax.Array) -> jax.Array:
    """`sigmoid(z) + rate * sigmoid'(z)`, from one exponential and one division."""
    decay = jnp.exp(-jnp.abs(z))
    total = 1 + decay
    return (jnp.where(z < 0, decay, 1) * total + rate * decay) / jnp.square(total)


_sigmoid_product_slope.defjvps(
    lambda dz, _value, z, rate: dz * (_sigmoid_slope(z) * (1 - rate * tanh(0.5 * z))),
    lambda d_rate, _value, z, _rate: d_rate * _sigmoid_slope(z),
)


@_with_slope(lambda x: _sigmoid_product_slope(x, _bounded(x)))
def silu(x: jax.Array) -> jax.Array:
    """Returns `x * sigmoid(x)`, which is 0 at -inf."""
    return jnp.maximum(x, -_FAR) * sigmoid(x)


def _gelu_logit(x: jax.Array) -> jax.Array:
    return x * (_GELU_LINEAR + _GELU_CUBIC * x * x)


def _gelu_slope(x: jax.Array) -> jax.Array:
    x = _bounded(x)
    return _sigmoid_product_slope(_gelu_logit(x), x * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x))


@_with_slope(_gelu_slope)
def gelu(x: jax.Array) -> jax.Array:
    """Returns the tanh approximation of gelu, written as `x * sigmoid(a * x + b * x**3)`."""
    return jnp.maximum(x, -_FAR) * sigmoid(_gelu_logit(_bounded(x)))


def _normal_below(x: jax.Array) -> jax.Array:
    return 0.5 * lax.erfc(-math.sqrt(0.5) * x)


def _exact_gelu_slope(x: jax.Array) -> jax.Array:
    near = _bounded(x)
    density = jnp.exp(-0.5 * near * near) / math.sqrt(2 * math.pi)
    return _normal_below(x) + near * density


@_with_slope(_exact_gelu_slope)
def exact_gelu(x: jax.Array) -> jax.Array:
    """Returns `x` times the standard normal distribution function of `x`."""
    return jnp.maximum(x, -_FAR) * _normal_below(x)


@_with_slope(jnp.exp)
def _expm1(x: jax.Array) -> jax.Array:
    return jnp.expm1(x)


def elu(x: jax.Array, alpha: jax.Array) -> jax.Array:
    """Returns `x` where `x > 0`, and otherwise `alpha * (exp(x) - 1)`."""
    return jnp.where(x > 0, x, alpha * _expm1(jnp.where(x > 0, 0, x)))


def leaky_relu(x: jax.Array, slope: jax.Array) -> jax.Array:
    """Returns `x` where `x >= 0`, and otherwise `slope * x`. A slope of 0 cancels -inf."""
    below = jnp.where(x >= 0, 0, x)
    return jnp.where(x >= 0, x, slope * _unless_cancelled(slope, below))


@jax.custom_jvp
def _reciprocal(x: jax.Array) -> jax.Array:
    return 1 / x


# The square of the reciprocal could overflow, and then a cotangent of 0 would give NaN.
_reciprocal.defjvps(lambda tangent, value, _x: -(tangent * value) * value)


def _over(tangent: jax.Array, p: jax.Array, floor: jax.Array) -> jax.Array:
    """Returns `tangent / p`, and divides by `floor` where `p` is 0."""
    return tangent * _reciprocal(jnp.where(p == 0, floor, p) * _LIFT) * _LIFT


@jax.custom_jvp
def log(p: jax.Array, floor: jax.Array) -> jax.Array:
    """Returns `max(log(p), -100)`. Where `p` is 0, the slope divides by `floor` instead."""
    return jnp.maximum(jnp.log(p), _LEAST_LOG)


@jax.custom_jvp
def log_complement(p: jax.Array, floor: jax.Array) -> jax.Array:
    """Returns `max(log(1 - p), -100)`. Where `1 - p` is 0, the slope divides by `floor` instead."""
    return jnp.maximum(jnp.log1p(-p), _LEAST_LOG)


log.defjvps(lambda dp, _value, p, floor: _over(dp, p, floor), None)
log_complement.defjvps(lambda dp, _value, p, floor: -_over(dp, 1 - p, floor), None)
