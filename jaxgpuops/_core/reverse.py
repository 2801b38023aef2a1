"""An op's reverse mode: a `jax.custom_vjp` that joins its two passes.

Its forward rule runs the forward pass, and keeps what the op's `saves` lists. Its backward rule
runs the backward pass, or only scales a gradient that the forward pass already computed.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxgpuops._core import meshes, primitive
from jaxgpuops._core.axes import argument_of
from jaxgpuops._core.call import Call, Slot
from jaxgpuops._core.definition import Saved
from jaxgpuops._core.numerics import chain
from jaxgpuops._core.table import REFERENCE

type Arrays = dict[str, jax.Array]


def _one_example(call: Call, key: str, leaf: jax.Array) -> jax.ShapeDtypeStruct:
    vmaps = sum(Slot("argument", key) in level for level in call.mapped)
    return jax.ShapeDtypeStruct(leaf.shape[vmaps:], leaf.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Reverse:
    """The static argument of the `custom_vjp`: what is differentiated, and what is saved."""

    forward: Call
    types: Mapping[str, Any]  # of the arguments' leaves
    moving: tuple[str, ...]  # the leaves that get a gradient
    results: tuple[str, ...]  # the outputs that get a cotangent
    saved_arguments: tuple[str, ...]
    saved_outputs: tuple[str, ...]
    ready: Mapping[str, str]  # from a moving leaf to the output that is its gradient

    @classmethod
    def of(
        cls, call: Call, leaves: Arrays, moving: tuple[str, ...], results: tuple[str, ...]
    ) -> "Reverse":
        """Works out what the forward pass `call` must save for the gradients of `moving`."""
        arguments, outputs = call.signature.arguments, call.signature.outputs
        saved = call.op.saves or Saved(arguments.names, outputs.names)
        if callable(saved):
            example = {key: _one_example(call, key, leaf) for key, leaf in leaves.items()}
            saved = call.apply(saved, example, wanted=frozenset(map(argument_of, moving)))
        names = set(saved.args)
        # Where JAX derives the reference's gradient, that needs the arguments unless it is linear.
        if call.op.backends.lookup(REFERENCE).backward is None and not call.op.is_linear_in(moving):
            names = set(arguments.names)
        ready = saved.gradients or {}
        return cls(
            forward=call,
            types={key: jax.typeof(leaf) for key, leaf in leaves.items()},
            moving=moving,
            results=results,
            saved_arguments=tuple(key for key in leaves if argument_of(key) in names),
            saved_outputs=tuple(saved.outputs),
            ready={k: v for k, v in ready.items() if k in moving and call.results[0] in results},
        )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(reverse: Reverse, moving: Arrays, fixed: Arrays) -> Arrays:
    """Runs the forward pass. Only the outputs in `reverse.results` have a gradient."""
    leaves = moving | fixed
    return primitive.bind(reverse.forward, *[leaves[key] for key in reverse.types])


def _forward_rule(reverse: Reverse, moving: Arrays, fixed: Arrays) -> tuple[Arrays, Any]:
    call, leaves = reverse.forward, moving | fixed
    needed = {*call.wanted, *reverse.saved_outputs, *reverse.ready.values()}
    wanted = tuple(name for name in call.signature.outputs.names if name in needed)
    outputs = primitive.bind(call.but(wanted=wanted), *[leaves[key] for key in reverse.types])
    saved = {Slot("argument", key): leaves[key] for key in reverse.saved_arguments}
    saved |= {Slot("output", name): outputs[name] for name in reverse.saved_outputs}
    ready = {key: outputs[name] for key, name in reverse.ready.items()}
    return {name: outputs[name] for name in call.wanted}, (saved, ready)


def _backward_pass(
    reverse: Reverse, saved: Mapping[Slot, Any], cotangents: Arrays, wanted: Sequence[str]
) -> Arrays:
    forward = reverse.forward
    operands = {
        slot: saved[slot] if slot in saved else ad.zeros_like_aval(reverse.types[slot.key])
        for slot in forward.operands
    }
    operands |= saved
    operands |= {Slot("cotangent", name): cotangent for name, cotangent in cotangents.items()}
    per_example = frozenset(slot for slot in operands if slot.role != "argument")
    call = forward.but(
        direction="backward",
        operands=tuple(operands),
        wanted=tuple(wanted) if cotangents else (),
        stand_ins=frozenset(reverse.types).difference(reverse.saved_arguments),
        mapped=tuple(level | per_example for level in forward.mapped),
    )
    return primitive.bind(call, *operands.values())


# Without the checkpoint, `scan` would widen a half-precision gradient first, and then save it.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _scaled(gradient: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Returns `cotangent * gradient`. The cotangent has the gradient's leading axes, if any."""
    placed = jax.typeof(gradient).sharding
    if cotangent.ndim and placed.mesh.explicit_axes:  # a gradient's rows may be split further
        cotangent = jax.reshard(cotangent, placed.update(spec=placed.spec[: cotangent.ndim]))
    factor = jnp.expand_dims(cotangent, range(cotangent.ndim, gradient.ndim))
    dtype = max(cotangent.dtype, gradient.dtype, key=lambda dtype: dtype.itemsize)
    return chain(factor.astype(dtype), gradient.astype(dtype))


def _backward_rule(reverse: Reverse, residuals: Any, given: Arrays) -> tuple[Arrays, None]:
    saved, ready = residuals
    cotangents = {name: given[name] for name in reverse.results}
    late = [key for key in reverse.moving if key not in ready]
    gradients = _backward_pass(reverse, saved, cotangents, late)
    if ready:
        first = cotangents.pop(reverse.results[0])
        of_the_others = _backward_pass(reverse, saved, cotangents, list(ready))
        for key, gradient in ready.items():
            gradients[key] = _scaled(gradient, first).astype(reverse.types[key].dtype)
            if key in of_the_others:
                gradients[key] += of_the_others[key]

    def of_the_argument(key: str) -> jax.Array:
        """Returns a leaf's gradient, summed over the examples of any vmap that shares the leaf."""
        levels = enumerate(reversed(reverse.forward.mapped))
        shared = [axis for axis, level in levels if Slot("argument", key) not in level]
        gradient = gradients[key].sum(shared) if shared else gradients[key]
        return meshes.placed_like(gradient, reverse.types[key])

    return {key: of_the_argument(key) for key in reverse.moving}, None


differentiable.defvjp(_forward_rule, _backward_rule)
