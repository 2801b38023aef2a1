"""Traces the custom derivative rules inside a user's function at the time when it is passed.

JAX keeps such a rule as a Python function, and calls it only when it differentiates. An op does
that when the program is lowered. By then a tracer that the rule closes over has expired, a variable
may have changed, and the mesh in the rule's types is no longer the current one. So the whole
function's gradient is traced at once, and can stand in for its rules.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxgpuops._core.arguments import is_float
from jaxgpuops._core.masks import keep, of_masked, restore

type Function = Callable[..., list[jax.Array]]


class Gradient(NamedTuple):
    """A function's reverse mode, as a jaxpr whose constants are what its rules close over.

    The jaxpr takes the function's arguments, and a cotangent for each of its float results. It
    returns all the results, and a gradient for each argument that is `moving`.
    """

    jaxpr: Any
    moving: Sequence[bool]

    @classmethod
    def of(
        cls, function: Function, types: Sequence[Any], results: Sequence[Any], has_vjp: bool
    ) -> "Gradient | None":
        """Traces the gradient, or returns None if the function has no reverse mode.

        `types` and `results` are the types of its arguments and results, and `has_vjp` says
        whether it calls a `custom_vjp`.
        """
        are_float = [is_float(type_.dtype) for type_ in results]

        def traced(moving: Sequence[bool]) -> "Gradient | None":
            def both_passes(arrays: list[jax.Array], cotangents: list[jax.Array]) -> Any:
                def floats(*moved: jax.Array) -> Any:
                    found = of_masked(function, arrays, moving)(*moved)
                    return keep(found, are_float), found

                _, pullback, found = jax.vjp(floats, *keep(arrays, moving), has_aux=True)
                return found, pullback(cotangents)

            try:
                return cls(jax.make_jaxpr(both_passes)(types, keep(results, are_float)), moving)
            except Exception:  # JAX raises it again if the function is ever differentiated
                return None

        moving = [is_float(type_.dtype) for type_ in types]
        if (gradient := traced(moving)) or not has_vjp:
            return gradient
        # JAX cannot differentiate a `custom_vjp` by an array that it closes over, but by the rest.
        alone = [[i == j for j in range(len(types))] for i in range(len(types))]
        moving = [may and traced(only) is not None for may, only in zip(moving, alone)]
        return traced(moving) if any(moving) else None


def with_gradient(function: Function, gradient: Function, moving: Sequence[bool]) -> Function:
    """Returns `function` with a reverse mode that runs `gradient`, and so none of its own rules.

    `gradient` is a `Gradient`'s jaxpr, with that jaxpr's constants as its first arguments. The
    returned function takes those first too.
    """
    count = len(moving)

    def primal(*arrays: jax.Array) -> list[jax.Array]:
        return function(*arrays[-count:])

    def forward(*primals: Any) -> tuple[list[jax.Array], list[jax.Array]]:
        if any(given.perturbed and not may for given, may in zip(primals[-count:], moving)):
            raise TypeError(
                "A function that was passed to an op has no gradient by one of the arrays that it "
                "reads. If a custom_vjp in it closes over that array, pass it as an argument of "
                "the custom_vjp instead."
            )
        arrays = [given.value for given in primals]
        types = jax.eval_shape(primal, *arrays)
        zeros = [jnp.zeros(type_.shape, type_.dtype) for type_ in types if is_float(type_.dtype)]
        return gradient(*arrays, *zeros)[: len(types)], arrays

    def backward(arrays: list[jax.Array], cotangents: list[Any]) -> tuple[Any, ...]:
        given = [
            jnp.zeros(c.shape, c.dtype) if isinstance(c, SymbolicZero) else c
            for c in cotangents
            if is_float(c.dtype)
        ]
        found = gradient(*arrays, *given)[len(cotangents) :]
        return *[None] * (len(arrays) - count), *restore(found, moving)

    wrapped = jax.custom_vjp(primal)
    wrapped.defvjp(forward, backward, symbolic_zeros=True)
    return wrapped
