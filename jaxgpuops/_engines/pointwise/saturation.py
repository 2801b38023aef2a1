"""Saturates gradients: one that would overflow its dtype stops at the largest finite value."""

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgpuops._core import meshes
from jaxgpuops._core.arguments import is_float


def scaled(gradient: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Multiplies a gradient that was computed for a cotangent of 1 by `cotangent`, saturating."""
    product = (cotangent * gradient.astype(cotangent.dtype)).astype(gradient.dtype)
    # For the usual constant cotangent of 1, XLA reduces all of this to nothing.
    return jnp.where(jnp.abs(cotangent) > 1, _saturate.bind(product, is_on=True), product)


def of_gradient(x: jax.Array) -> jax.Array:
    """Returns `x` unchanged, and saturates the gradient that flows back to it."""
    return _saturate.bind(x, is_on=False) if is_float(x.dtype) else x


def _saturated(x: jax.Array, *, is_on: bool) -> jax.Array:
    """Replaces infinities by the largest finite values, if `is_on`. NaN stays NaN."""
    largest = jnp.finfo(x.dtype).max
    return jnp.clip(x, -largest, largest) if is_on else x


def _transposed(cotangent: jax.Array | ad.Zero, _x: object, *, is_on: bool) -> list[object]:
    is_zero = isinstance(cotangent, ad.Zero)
    return [cotangent if is_zero else _saturate.bind(cotangent, is_on=not is_on)]


# This primitive clips if `is_on`, and is otherwise the identity. JAX treats it as linear, and each
# setting is the other's transpose. With the slope of `clip`, forward mode and second derivatives
# would be 0 wherever a gradient saturates. A `custom_vjp` would rule out forward mode, and a
# `custom_jvp` cannot see the cotangent.
_saturate = Primitive("jaxgpuops_saturate")
_saturate.def_impl(_saturated)
_saturate.def_abstract_eval(lambda x, *, is_on: x)
ad.deflinear2(_saturate, _transposed)
batching.defvectorized(_saturate)
mlir.register_lowering(_saturate, meshes.lowering_of(_saturated))
