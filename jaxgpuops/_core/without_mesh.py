"""Runs a jaxpr that was traced on a mesh as if it had been traced on one device.

A user's function may close over an array whose type names a mesh. That mesh then spreads to all
that is computed from it, but a pass runs on one device's part of the arrays, outside that mesh.
"""

import functools
from typing import Any

import jax


def evaluate(jaxpr: Any, constants: Any, *arrays: jax.Array) -> list[jax.Array]:
    """Evaluates a jaxpr as `jax.core.eval_jaxpr` does, but with every sharding left out."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arrays)))

    def read(variable: Any) -> Any:
        return variable.val if hasattr(variable, "val") else values[variable]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, *map(read, equation.invars))))
    return list(map(read, jaxpr.outvars))


def _closed(jaxpr: Any, *arrays: jax.Array) -> list[jax.Array]:
    return evaluate(jaxpr, jaxpr.consts, *arrays)


def _apply(equation: Any, *arrays: jax.Array) -> list[jax.Array]:
    name, parameters = equation.primitive.name, equation.params
    if name == "reshard":
        return list(arrays)
    if name == "jit":
        return _closed(parameters["jaxpr"], *arrays)
    if name == "custom_jvp_call":
        function = jax.custom_jvp(functools.partial(_closed, parameters["call_jaxpr"]))
        function.defjvp(functools.partial(_custom_rule, equation))
        return function(*arrays)
    return _bind(equation.primitive, {k: _bare(v) for k, v in parameters.items()}, *arrays)


def _bind(primitive: Any, parameters: dict[str, Any], *arrays: jax.Array) -> list[jax.Array]:
    results = primitive.bind(*arrays, **primitive.get_bind_params(parameters))
    return results if primitive.multiple_results else [results]


def _custom_rule(equation: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Traces a custom derivative with the types that it was given, and runs it without them."""
    types = [variable.aval for variable in equation.invars]
    original = functools.partial(_bind, equation.primitive, equation.params)
    trace = jax.make_jaxpr(functools.partial(jax.jvp, original))
    found = _closed(trace(types, [t.to_tangent_aval() for t in types]), *primals, *tangents)
    return found[: len(equation.outvars)], found[len(equation.outvars) :]


def _bare(parameter: Any) -> Any:
    """Returns an equation's parameter without shardings. A jaxpr in it is traced again."""
    if isinstance(parameter, jax.NamedSharding):
        return None
    if hasattr(parameter, "eqns"):
        types = [type_of(variable.aval) for variable in parameter.invars]
        return jax.make_jaxpr(functools.partial(_closed, parameter))(*types)
    return tuple(map(_bare, parameter)) if type(parameter) is tuple else parameter


def type_of(array: Any) -> jax.ShapeDtypeStruct:
    """An array's type, without its sharding."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)
