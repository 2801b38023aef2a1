"""Traces a function that a user passes to an op, once, at the time when it is passed.

An op runs such a function when the program is lowered. By then the variables that it closes over
may have changed, and `jax.jit` would take two calls with one function object for the same. So the
op gets the function's jaxpr instead, which compares by what it computes.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import jax_private, meshes, without_mesh
from jaxgpuops._core.arguments import is_float
from jaxgpuops._core.masks import keep, of_masked

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(frozen=True)
class Traced:
    """A user's function as a jaxpr of flat arrays. It holds no tracer, so it can be static.

    Two compare equal by `identity`, which describes what the jaxpr computes.
    """

    jaxpr: Any = dataclasses.field(compare=False)
    identity: Hashable = dataclasses.field(repr=False)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return jax.core.eval_jaxpr(self.jaxpr.jaxpr, self.jaxpr.consts, *arrays)


def trace(function: Callable[..., Any], *types: Any) -> tuple[Traced, list[jax.Array], Any]:
    """Traces `function` for arguments of `types`.

    Returns:
      A function of the arrays that `function` closes over and then of its arguments' leaves;
      those arrays, with PRNG keys as their raw data; and the type of the result.
    """
    # `make_jaxpr` would return an earlier trace of a function object that it has seen.
    with _on_one_device():
        jaxpr, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*types)
    constants = [jax.random.key_data(c) if is_key(c) else jnp.asarray(c) for c in jaxpr.consts]
    leaves = [*map(without_mesh.type_of, constants), *jax.tree.leaves(types)]
    with _on_one_device():
        if constants:
            jaxpr = jax.make_jaxpr(functools.partial(_with_constants, jaxpr))(*leaves)
        rules: list[str] = []
        identity = _structure(jaxpr, rules)
        if rules:
            identity = (identity, _structure_of_gradient(Traced(jaxpr, None), leaves))
    return Traced(jaxpr, identity), constants, result


@contextlib.contextmanager
def _on_one_device() -> Iterator[None]:
    """Keeps the caller's mesh out of a jaxpr, which will run on one device's part of the arrays."""
    with meshes.outside_any_mesh(), jax_private.ignoring_what_varies():
        yield


def is_key(array: Any) -> bool:
    """Whether `array` holds typed PRNG keys."""
    return jax.dtypes.issubdtype(jax.typeof(array).dtype, jax.dtypes.prng_key)


def array_bytes(array: Any) -> bytes:
    """The content of a concrete array, which may hold PRNG keys."""
    return np.asarray(jax.random.key_data(array) if is_key(array) else array).tobytes()


def _with_constants(jaxpr: Any, *arrays: jax.Array) -> list[jax.Array]:
    """Runs a jaxpr with its first arguments in the place of its constants."""
    constants = [
        jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new
        for new, old in zip(arrays, jaxpr.consts)
    ]
    has_mesh = not meshes.mesh_of(list(map(jax.typeof, jaxpr.consts))).empty
    evaluate = without_mesh.evaluate if has_mesh else jax.core.eval_jaxpr
    return evaluate(jaxpr.jaxpr, constants, *arrays[len(constants) :])


def _structure_of_gradient(function: Traced, types: Sequence[Any]) -> Hashable:
    """Returns the `_structure` of a function's gradient, which tells custom derivatives apart.

    It also makes JAX trace those rules now, before what they close over can change.
    """
    moving = [is_float(type_.dtype) for type_ in types]

    def gradient(*arrays: jax.Array) -> Any:
        results, pullback = jax.vjp(of_masked(function, arrays, moving), *keep(arrays, moving))
        return pullback(results)

    try:
        return _structure(jax.make_jaxpr(gradient)(*types), [])
    except (NotImplementedError, TypeError, ValueError):  # it may never be differentiated
        return object()


def _structure(jaxpr: Any, rules: list[str]) -> Hashable:
    """A value that is equal for two jaxprs only if they compute the same.

    Custom derivative rules are Python functions, so they are left out, and listed in `rules`.
    """
    numbers: dict[Any, int] = {}

    def of_variable(variable: Any) -> Hashable:
        if hasattr(variable, "val"):  # a literal
            return variable.aval, array_bytes(variable.val)
        return variable.aval, numbers.setdefault(variable, len(numbers))

    def of_parameter(value: Any) -> Hashable:
        if hasattr(value, "eqns"):
            return _structure(value, rules)
        return tuple(map(of_parameter, value)) if isinstance(value, tuple) else value

    def of_equation(equation: Any) -> Hashable:
        parameters = equation.params
        if equation.primitive.name in _CUSTOM_RULES:
            rules.append(equation.primitive.name)
            parameters = {"call_jaxpr": parameters["call_jaxpr"]}
        variables = map(of_variable, (*equation.invars, *equation.outvars))
        return equation.primitive, *variables, of_parameter(tuple(sorted(parameters.items())))

    inputs = tuple(map(of_variable, (*jaxpr.constvars, *jaxpr.invars)))
    equations = tuple(map(of_equation, jaxpr.eqns))
    constants = tuple(map(array_bytes, jaxpr.consts))
    return inputs, constants, equations, tuple(map(of_variable, jaxpr.outvars))
