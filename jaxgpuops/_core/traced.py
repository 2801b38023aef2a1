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

from jaxgpuops._core import custom_rules, jax_private, meshes, without_mesh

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
      those arrays (its custom rules' too), with PRNG keys as their raw data; and the type of
      the result.
    """
    # `make_jaxpr` would return an earlier trace of a function object that it has seen.
    with _on_one_device():
        given, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*types)
    jaxpr, constants = _with_constants_first(given)
    rules: list[str] = []
    identity = _structure(jaxpr, rules)
    if not rules:
        return Traced(jaxpr, identity), constants, result

    # The gradient tells custom rules apart, and has JAX trace them before their variables change.
    with _on_one_device():
        as_given = functools.partial(_with_constants, jax.core.eval_jaxpr, given)
        operands = [*map(jax.typeof, constants), *given.in_avals]
        has_vjp = "custom_vjp_call" in rules
        gradient = custom_rules.Gradient.of(as_given, operands, given.out_avals, has_vjp)
    if gradient is None:
        return Traced(jaxpr, (identity, object())), constants, result
    # JAX keeps its trace of a `custom_jvp`'s rule, which will do if that holds only plain values.
    held = gradient.jaxpr.consts
    has_tracers = any(isinstance(array, jax.core.Tracer) for array in held)
    if not (has_vjp or has_tracers or _has_mesh(list(map(jax.typeof, held)))):
        return Traced(jaxpr, (identity, _structure(gradient.jaxpr, []))), constants, result
    backward, of_rules = _with_constants_first(gradient.jaxpr)
    both, constants = (Traced(jaxpr, None), Traced(backward, None)), [*of_rules, *constants]
    jaxpr = _retraced(custom_rules.with_gradient(*both, gradient.moving), constants, given)
    identity = identity, _structure(backward, []), tuple(gradient.moving)
    return Traced(jaxpr, identity), constants, result


def _with_constants_first(jaxpr: Any) -> tuple[Any, list[jax.Array]]:
    """Returns a jaxpr without a mesh that takes this one's constants first, and those constants."""
    constants = [jax.random.key_data(c) if is_key(c) else jnp.asarray(c) for c in jaxpr.consts]
    if not constants and not _has_mesh(jaxpr.in_avals):
        return jaxpr, []
    has_mesh = _has_mesh([*map(jax.typeof, jaxpr.consts), *jaxpr.in_avals])
    evaluate = without_mesh.evaluate if has_mesh else jax.core.eval_jaxpr
    return _retraced(
        functools.partial(_with_constants, evaluate, jaxpr), constants, jaxpr
    ), constants


def _has_mesh(types: Sequence[Any]) -> bool:
    return not all(type_.sharding.mesh.empty for type_ in types)


def _retraced(function: Callable[..., Any], constants: Sequence[jax.Array], jaxpr: Any) -> Any:
    """Traces a function of `constants` and then of a jaxpr's arguments, for one device."""
    with _on_one_device():
        return jax.make_jaxpr(function)(*map(without_mesh.type_of, (*constants, *jaxpr.in_avals)))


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


def _with_constants(
    evaluate: Callable[..., Any], jaxpr: Any, *arrays: jax.Array
) -> list[jax.Array]:
    """Runs a jaxpr with its first arguments in the place of its constants."""
    constants = [
        jax.random.wrap_key_data(new, impl=jax.random.key_impl(old)) if is_key(old) else new
        for new, old in zip(arrays, jaxpr.consts)
    ]
    return evaluate(jaxpr.jaxpr, constants, *arrays[len(constants) :])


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
