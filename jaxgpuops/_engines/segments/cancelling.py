"""`exp`, `share` and `multiply`, with derivatives in which a zero cancels even inf and NaN.

Their values are the ordinary ones. At every order, a tangent or cotangent of 0 gives 0, so that a
masked row cannot put NaN into a gradient.
"""

import jax
import jax.numpy as jnp

from jaxgpuops._core.numerics import chain


@jax.custom_jvp
def exp(x: jax.Array) -> jax.Array:
    """Returns `exp(x)`."""
    return jnp.exp(x)


@jax.custom_jvp
def _reciprocal(x: jax.Array) -> jax.Array:
    return 1 / x


@jax.custom_jvp
def share(x: jax.Array, total: jax.Array) -> jax.Array:
    """Returns `exp(x) / total`, a softmax weight."""
    return jnp.exp(x) / total


@jax.custom_jvp
def multiply(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left * right`."""
    return left * right


multiply.defjvps(
    lambda tangent, _, _left, right: chain(tangent, right),
    lambda tangent, _, left, _right: chain(tangent, left),
)
exp.defjvps(lambda tangent, y, _: chain(tangent, y))
_reciprocal.defjvps(lambda tangent, y, _: -chain(chain(tangent, y), y))
share.defjvps(
    lambda tangent, y, *_: chain(tangent, y),
    lambda tangent, y, _, total: -chain(chain(tangent, _reciprocal(total)), y),
)
