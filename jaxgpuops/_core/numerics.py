"""jnp formulas that several families' references share, to keep inf and NaN from spreading.

Some subtract a maximum before `exp`. The others are products in which a zero "cancels" the other
factor: 0 * inf and 0 * NaN are 0, in the value and in its derivatives.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgpuops._core import meshes


def shift(max_value: jax.Array) -> jax.Array:
    """What to subtract before `exp`: the maximum, unless that would give inf - inf."""
    return jnp.where(jnp.isfinite(max_value), max_value, 0)


def zero_with_derivative(x: jax.Array) -> jax.Array:
    """0 for a finite `x`, with `x`'s derivative. `scan` may drop a `custom_jvp`, but not this."""
    return x - jax.lax.stop_gradient(x)


def below(x: jax.Array, top: jax.Array) -> jax.Array:
    """`x - top` for a finite `top`, and exactly 0 where they are equal.

    If `x` is a product, XLA may fuse it with the subtraction and skip its rounding. `top` was
    rounded, so a plain difference would leave the rounding error, which can overflow `exp`.
    """
    difference = x - top
    return jnp.where(x == top, zero_with_derivative(difference), difference)


def shifted(x: jax.Array, max_value: jax.Array) -> jax.Array:
    """Returns `x - max_value`, ready for `exp`. A maximum that is not finite counts as 0."""
    return below(x, shift(max_value))


def times(weight: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `weight * value`, but 0 where `weight` is 0. A zero weight keeps its derivative."""
    return weight * slope_by(weight, value)


def chain(tangent: jax.Array, slope: jax.Array) -> jax.Array:
    """Returns `tangent * slope` for a jvp rule. A zero tangent or cotangent gives 0 at any slope.

    No `where` can do that for the cotangent, since it would have to see the cotangent. So this is a
    primitive whose transpose is itself.
    """
    return _bind(tangent, slope, either=False)


def product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left * right` as `chain` does, but a zero on either side gives 0."""
    return _bind(left, right, either=True)


def slope_by(factor: jax.Array, other: jax.Array) -> jax.Array:
    """Returns d(factor * other) / d(factor): `other`, but 0 where `factor` cancels inf or NaN."""
    return jnp.where((factor == 0) & ~jnp.isfinite(other), 0, other)


def _bind(left: jax.Array, right: jax.Array, *, either: bool) -> jax.Array:
    return _product.bind(*meshes.vary_together(jnp.broadcast_arrays(left, right)), either=either)


def _evaluate(left: jax.Array, right: jax.Array, *, either: bool) -> jax.Array:
    cancels = (left == 0) | (right == 0) if either else left == 0
    return jnp.where(cancels, 0, left * right)


def _by_left(tangent: jax.Array, left: jax.Array, right: jax.Array, *, either: bool) -> jax.Array:
    return _bind(tangent, slope_by(left, right), either=either)


def _by_right(tangent: jax.Array, left: jax.Array, right: jax.Array, *, either: bool) -> jax.Array:
    return product(slope_by(right, left) if either else left, tangent)


def _transpose(cotangent: Any, left: Any, right: Any, *, either: bool) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(left):
        return [_bind(cotangent, right, either=either), None]
    return [None, product(left, cotangent)]


def _vmap(factors: Sequence[Any], dims: Sequence[Any], *, either: bool) -> tuple[jax.Array, int]:
    left, right = (f[None] if d is None else jnp.moveaxis(f, d, 0) for f, d in zip(factors, dims))
    return _bind(left, right, either=either), 0


def _type(left: Any, right: Any, *, either: bool) -> Any:
    return left.update(weak_type=left.weak_type and right.weak_type)


_product = Primitive("jaxgpuops_product")
_product.def_impl(jax.jit(_evaluate, static_argnames="either"))
_product.def_abstract_eval(_type)
ad.defjvp(_product, _by_left, _by_right)
ad.primitive_transposes[_product] = _transpose
batching.primitive_batchers[_product] = _vmap
mlir.register_lowering(_product, meshes.lowering_of(_evaluate))
