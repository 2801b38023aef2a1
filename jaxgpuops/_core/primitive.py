"""The JAX primitive that carries a pass, with its rules for types, dead code and lowering.

`batching.py` and `derivatives.py` have its other rules.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir, partial_eval

from jaxgpuops._core import jax_private, meshes, opaque, sharding, targets
from jaxgpuops._core.call import Call
from jaxgpuops._core.masks import keep

op_pass = jax_private.primitive("jaxgpuops")


def bind(call: Call, *arrays: jax.Array) -> dict[str, jax.Array]:
    """Applies the primitive for `call` to its operands, and returns the wanted values by key."""
    if not call.wanted:
        return {}
    return dict(zip(call.wanted, op_pass.bind(*meshes.vary_together(arrays), call=call)))


@op_pass.def_abstract_eval
def output_types(*types: Any, call: Call) -> list[Any]:
    """Returns the shape, dtype and sharding of each wanted value, given the operands' types."""
    split = sharding.Split.of(call, meshes.mesh_of(types), types)
    varying = types[0].manual_axis_type if types else jax.sharding.ManualAxisType()
    return [
        jax.core.ShapedArray(out.shape, out.dtype, sharding=placed, manual_axis_type=varying)
        for out, placed in zip(call.output_types(types), split.shardings(split.output_specs))
    ]


def as_reference(call: Call, arrays: Sequence[jax.Array]) -> opaque.Code:
    """Returns a pass's reference as opaque code, to take derivatives of."""
    types = output_types(*map(jax.typeof, arrays), call=call)
    return opaque.Code(repr(call), call.reference, tuple(types), call.implementation)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Tells the pass which outputs are still wanted, so that its kernel can skip the others."""
    equation = rest[-1]  # jax 0.12 passes one more argument before it
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    params = {"call": call.but(wanted=tuple(keep(call.wanted, used)))}
    outputs = keep(equation.outvars, used)
    return [True] * len(equation.invars), equation.replace(outvars=outputs, params=params)


def _lower(context: Any, *values: Any, call: Call, platform: str | None) -> Any:
    target = targets.choose(call.op.backends, call.implementation, context, platform)
    with call.config.restored(), jax.named_scope(repr(call)):
        return meshes.lower_untyped(sharding.split_pass(call, target, context), context, values)


partial_eval.dce_rules[op_pass] = _drop_unused
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(op_pass, functools.partial(_lower, platform=_platform), _platform)
