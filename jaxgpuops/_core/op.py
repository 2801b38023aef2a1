"""An op: two passes from the table, joined by `jax.custom_vjp`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jaxgpuops._core import axes as axes_lib
from jaxgpuops._core import launch, primitive, sharding, table
from jaxgpuops._core.call import Call, keep, restore

# The positions of the arguments, and of the outputs, that the backward pass reads. Or, from an
# argument's position to that of the output that already is its gradient.
type Saved = tuple[Collection[int], Collection[int]] | dict[int, int]


@dataclasses.dataclass(frozen=True)
class Op:
    """What `define_op` returns. Call it with arrays by position and static options by name."""

    name: str
    axes: str | Callable[..., str]
    saves: Saved | Callable[..., Saved] | None

    def __call__(
        self, *args: Any, implementation: str | None = None, outputs: int = 1, **static: Any
    ) -> Any:
        """The op's result; or with `outputs=n`, a list of its first n outputs."""
        results = _apply(self, implementation, outputs, tuple(sorted(static.items())), *args)
        return results[0] if outputs == 1 else results


def define_op(
    name: str,
    reference: Callable[..., Any],
    *,
    axes: str | Callable[..., str],
    forward: table.Source | None = None,
    backward: table.Source | None = None,
    reference_backward: Callable[..., Any] | None = None,
    saves: Saved | Callable[..., Saved] | None = None,
) -> Op:
    """Makes an op that works under jit, grad, vmap and sharding, and enters it in the table.

    Any of the four functions may also declare `wanted`, one flag per value that it returns (it
    may return None where the flag is false), and `mesh_axes`, which maps each capitalised label
    that is split to the mesh axis names for its collectives.

    Args:
      name: The op's name in the table.
      reference: `reference(*arrays, **static)` in jnp. It returns the result, or a tuple of the
        result and values to save for the backward pass. An argument may be None.
      axes: Which axes can be split, such as `"... _, _ -> ... _"`: `...` stands for batch
        axes, a name for an axis that can be split (an output without it is the sum over the
        parts), and `_` for an axis that the op needs whole. Or a function of the op's arguments
        that returns such a string.
      forward: Like `reference`, but calls `launch`. `"module:function"` defers the import.
      backward: `backward(cotangent, outputs, *arrays, **static)` returns one gradient per
        array, and calls `launch`. If omitted, the reference's gradient is used.
      reference_backward: Like `backward`, in jnp. If omitted, JAX derives it from `reference`.
      saves: The positions of the arguments and of the outputs that the backward pass reads, as
        two collections; or a function `saves(wanted, **static)` that returns them. By default,
        all. An argument that is not saved arrives as zeros, and an output as None. If the result
        is a scalar and `forward` also returns the gradients, give a dict from each wanted
        argument's position to its gradient's: the backward rule then only scales them.
    """
    table.register(table.REFERENCE, name, reference, reference_backward)
    if forward is not None:
        table.register(table.TRITON, name, forward, backward)
    return Op(name, axes, saves)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _apply(
    op: Op, implementation: str | None, count: int, static: tuple[tuple[str, Any], ...], *args: Any
) -> list[jax.Array]:
    text = op.axes if isinstance(op.axes, str) else op.axes(*args, **dict(static))
    signature = axes_lib.Axes.parse(text)
    if not args and signature.inputs == ((),):
        signature = dataclasses.replace(signature, inputs=())
    if len(args) != len(signature.inputs) or not all(
        a is None or axes_lib.fits(term, jnp.ndim(a)) for a, term in zip(args, signature.inputs)
    ):
        shapes = [None if a is None else jnp.shape(a) for a in args]
        raise ValueError(f"{op.name}: arguments of shapes {shapes} do not match axes={text!r}.")
    present = tuple(a is not None for a in args)
    call = Call(
        op.name,
        "forward",
        table.select(implementation, op.name),
        static,
        signature,
        present,
        tuple(i < count for i in range(len(signature.outputs))),
        launch.current_tuning(),
    )
    arrays = [jnp.asarray(a) for a in keep(args, present)]
    if call.implementation == table.REFERENCE:
        return sharding.left_to_xla(call, *arrays)
    return _differentiable(op, call, *sharding.vary_together(arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(op: Op, call: Call, *arrays: jax.Array) -> list[jax.Array]:
    return primitive.bind(call, *arrays)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Needs:
    """What the forward rule learned about the arguments."""

    wanted: tuple[bool, ...]
    types: tuple[Any, ...]
    ready: tuple[int | None, ...] | None  # for each argument, the output that is its gradient


def _forward_rule(op: Op, call: Call, *primals: Any) -> tuple[list[jax.Array], Any]:
    arrays = [p.value for p in primals]
    moving = [p.perturbed and jnp.issubdtype(p.value.dtype, jnp.inexact) for p in primals]
    wanted = tuple(map(bool, restore(moving, call.present)))
    saves = op.saves(wanted, **dict(call.static)) if callable(op.saves) else op.saves
    ready = None
    if isinstance(saves, dict):
        ready = tuple(saves[i] if is_wanted else None for i, is_wanted in enumerate(wanted))
        saves = (), [i for i in ready if i is not None]
    saved_args, saved_outputs = saves or (range(len(wanted)), range(len(call.wanted)))
    computed = tuple(shown or i in saved_outputs for i, shown in enumerate(call.wanted))
    outputs = restore(primitive.bind(dataclasses.replace(call, wanted=computed), *arrays), computed)
    args = restore(arrays, call.present)
    return keep(outputs, call.wanted), (
        _Needs(wanted, tuple(None if a is None else jax.typeof(a) for a in args), ready),
        [output if i in saved_outputs else None for i, output in enumerate(outputs)],
        [arg if i in saved_args else None for i, arg in enumerate(args)],
    )


def _backward_pass(
    call: Call, needs: _Needs, cotangent: jax.Array, outputs: Sequence[Any], args: Sequence[Any]
) -> list[Any]:
    # Zeros stand in for what was not saved. They carry its shape through vmap and sharding, and
    # XLA drops them because nothing reads them.
    args = [
        ad.zeros_like_aval(type_) if arg is None and type_ is not None else arg
        for arg, type_ in zip(args, needs.types)
    ]
    inputs = [cotangent, *outputs, *args]
    present = tuple(a is not None for a in inputs)
    backward = dataclasses.replace(
        call,
        direction="backward",
        signature=call.signature.transposed(),
        present=present,
        wanted=needs.wanted,
    )
    return restore(primitive.bind(backward, *keep(inputs, present)), needs.wanted)


def _backward_rule(_op: Op, call: Call, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    needs, outputs, args = saved
    if isinstance(cotangents[0], SymbolicZero) or not any(needs.wanted):
        return (None,) * sum(call.present)
    if needs.ready is None:
        gradients = _backward_pass(call, needs, cotangents[0], outputs, args)
    else:
        gradients = [
            None if i is None else (cotangents[0] * outputs[i]).astype(type_.dtype)
            for i, type_ in zip(needs.ready, needs.types)
        ]
    gradients = [
        jax.reshard(g, type_.sharding) if g is not None and type_.sharding.mesh.explicit_axes else g
        for g, type_ in zip(gradients, needs.types)
    ]
    return tuple(keep(gradients, call.present))


_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)
