"""Defines the primitives' ops, with their jnp references.

Arithmetic, `sum`, `broadcast_to` and `full` are formulas for the pointwise engine. `transpose`,
`arange`, `normal` and `matmul` have launch plans of their own.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.pointwise.formula import Formula
from jaxgpuops._engines.pointwise.op import Pointwise, examples_in_front
from jaxgpuops.extend import LazyModule, Saved, declare_settings, define_op

_kernels = LazyModule("jaxgpuops._kernels.primitives.arithmetic")
_plans = LazyModule("jaxgpuops._ops.primitives.plans")

declare_settings("creation", "tile")
for _kernel in ("matmul", "deep_matmul"):
    declare_settings(_kernel, "m", "n", "k", "stages", "band", "warps", "programs")
declare_settings("matmul", "round_a_first_from", "round_b_first_from", "pad_from")

# Arithmetic

# As `Formula.reads`, this says that the gradients depend on no operand.
_NOTHING = {"x": (), "y": ()}

abs = Pointwise("abs", Formula(jnp.abs, _kernels.abs))
add = Pointwise("add", Formula(jnp.add, _kernels.add, reads=_NOTHING, linear_in=("x, y",)))
cos = Pointwise("cos", Formula(jnp.cos, _kernels.cos))
divide = Pointwise(
    "divide",
    Formula(jnp.divide, _kernels.divide, reads={"x": ["y"], "y": ["x", "y"]}, linear_in=("x",)),
)
exp = Pointwise("exp", Formula(jnp.exp, _kernels.exp))
multiply = Pointwise(
    "multiply",
    Formula(jnp.multiply, _kernels.multiply, reads={"x": ["y"], "y": ["x"]}, linear_in=("x", "y")),
)
negative = Pointwise(
    "negative", Formula(jnp.negative, _kernels.negative, reads=_NOTHING, linear_in=("x",))
)
rsqrt = Pointwise("rsqrt", Formula(lax.rsqrt, _kernels.rsqrt))
sign = Pointwise("sign", Formula(jnp.sign, _kernels.sign, reads=_NOTHING))
sin = Pointwise("sin", Formula(jnp.sin, _kernels.sin))
sqrt = Pointwise("sqrt", Formula(jnp.sqrt, _kernels.sqrt))
square = Pointwise("square", Formula(jnp.square, _kernels.square))
subtract = Pointwise(
    "subtract", Formula(jnp.subtract, _kernels.subtract, reads=_NOTHING, linear_in=("x, y",))
)

# Shapes

# `template` is an unread operand of the result's shape, so vmap and sharding need no special rule.
_REPEAT = Formula(
    lambda x, _template: x, _kernels.first, reads=_NOTHING, unread=["template"], linear_in=("x",)
)
_IDENTITY = Formula(lambda x: x, _kernels.identity, reads=_NOTHING, linear_in=("x",))
broadcast_to = Pointwise("broadcast_to", _REPEAT)
full = Pointwise("full", _REPEAT)
sum = Pointwise("sum", _IDENTITY)


def _transposed(x: jax.Array, *, order: tuple[int, ...]) -> jax.Array:
    """Permutes the last axes. `order` counts from the end, so that batch axes stay in place."""
    return jnp.moveaxis(x, order, range(-len(order), 0))


def _transpose_signature(*, order: tuple[int, ...], **_arrays: Any) -> str:
    before, after = (" ".join(f"d{-axis}" for axis in side) for side in (sorted(order), order))
    return f"x: ... {before} -> y: ... {after}"


transpose = define_op(
    "transpose",
    _transposed,
    axes=_transpose_signature,
    forward=_plans.transpose,
    backward=_plans.transpose_backward,
    saves=Saved(),
    linear_in=["x"],
)
# A reshape moves no data, so it has no kernel. Its table entries are jnp's own, which XLA splits.
reshape = define_op("reshape", jnp.reshape, axes="a: ... -> y: ...", forward=jnp.reshape)

# Creation


def _arange_reference(start: jax.Array, step: jax.Array, *, size: int, dtype: Any) -> jax.Array:
    return (start + lax.iota(start.dtype, size) * step).astype(dtype)


def _normal_reference(
    key: jax.Array, *, shape: tuple[int, ...], dtype: Any, generator: Any, partitionable: bool
) -> jax.Array:
    with jax.threefry_partitionable(partitionable):
        return jax.random.normal(jax.random.wrap_key_data(key, impl=generator), shape, dtype)


arange = define_op("arange", _arange_reference, axes="start:, step: -> y: _", forward=_plans.arange)
normal = define_op(
    "normal",
    _normal_reference,
    axes=lambda shape, **_: f"key: _ -> y: {axes.whole(len(shape))}",
    forward=_plans.normal,
)

# The matrix product


def _matmul_reference(a: jax.Array, b: jax.Array, *, precision: Any) -> jax.Array:
    product = jnp.matmul(a, b, precision=precision, preferred_element_type=wide(a.dtype))
    return product.astype(a.dtype)


def _matmul_signature(*, b: jax.Array, **_others: Any) -> str:
    return f"a: ... m k, b: {'...' if b.ndim > 2 else ''} k n -> product: ... m n"


def _matmul_saves(*, wanted: Collection[str], **_others: Any) -> Saved:
    return Saved(args=[other for name, other in [("a", "b"), ("b", "a")] if name in wanted])


def _matmul_of_all_examples(
    mapped: Collection[str], *, a: jax.Array, b: jax.Array, precision: Any, implementation: Any
) -> jax.Array:
    """The vmap rule: the mapped axis becomes one more batch axis of the product."""
    operands = examples_in_front(mapped, {"a": a, "b": b})
    return matmul(**operands, precision=precision, implementation=implementation)


matmul = define_op(
    "matmul",
    _matmul_reference,
    axes=_matmul_signature,
    forward="jaxgpuops._ops.primitives.product_plans:forward",
    backward="jaxgpuops._ops.primitives.product_plans:backward",
    saves=_matmul_saves,
    linear_in=["a", "b"],
    vmap=_matmul_of_all_examples,
)
