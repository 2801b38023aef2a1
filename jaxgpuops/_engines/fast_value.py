"""Gives a value two forms: one that JAX differentiates, and a faster one that XLA computes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgpuops._core import meshes


def with_fast_value(value: jax.Array, quick: jax.Array) -> jax.Array:
    """Returns `quick` with the derivatives of `value`. The two must be equal but for rounding."""
    return _fast_value.bind(*meshes.vary_together([value, lax.stop_gradient(quick)]))


def _vmap(arrays: Sequence[Any], dims: Sequence[Any]) -> tuple[jax.Array, int]:
    moved = [a[None] if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in zip(arrays, dims)]
    return with_fast_value(*jnp.broadcast_arrays(*moved)), 0


# Inside `scan`, JAX may drop a `custom_jvp` and differentiate the quick form.
_fast_value = Primitive("jaxgpuops_fast_value")
_fast_value.def_impl(lambda _value, quick: quick)
_fast_value.def_abstract_eval(lambda value, _quick: value)
ad.defjvp(_fast_value, lambda tangent, _value, _quick: tangent, None)
batching.primitive_batchers[_fast_value] = _vmap
mlir.register_lowering(_fast_value, lambda _context, _value, quick: [quick])
