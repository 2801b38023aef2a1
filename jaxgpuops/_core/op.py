"""An op: two passes from the table, joined by `jax.custom_vjp`."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxgpuops._core import axes as axes_lib
from jaxgpuops._core import launch, primitive, sharding, table
from jaxgpuops._core.arguments import is_float
from jaxgpuops._core.call import Call, keep, restore


class Saved(NamedTuple):
    """What an op's backward rule needs, by position.

    Attributes:
      args: The arguments that the backward pass reads. The others arrive as zeros.
      outputs: The outputs that it reads. The others arrive as None.
      gradients: For a scalar result: from an argument to the output that already is its
        gradient, which the backward rule then only scales.
    """

    args: Collection[int] = ()
    outputs: Collection[int] = ()
    gradients: Mapping[int, int] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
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
      saves: A `Saved`, or a function of the op's arguments that returns one. By default the
        backward pass gets every argument and output.
    """
    table.register(table.REFERENCE, name, reference, reference_backward)
    if forward is not None:
        table.register(table.TRITON, name, forward, backward)
    return Op(name, axes, saves)


def define_over(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    reference: Any,
    kernels: Any,
    **options: Any,
) -> Op:
    """`define_op` for passes that are written once, and take their backend as first argument."""
    return define_op(
        name,
        functools.partial(forward, reference),
        forward=functools.partial(forward, kernels),
        backward=functools.partial(backward, kernels),
        reference_backward=functools.partial(backward, reference),
        **options,
    )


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
    saved = op.saves(*args, **dict(static)) if callable(op.saves) else op.saves
    saved = saved or Saved(range(len(args)), range(len(signature.outputs)))
    arrays = sharding.vary_together(arrays)
    return _differentiable(call, saved, restore(map(jax.typeof, arrays), present), *arrays)


# The rules ask for every gradient, and the primitive's dead-code rule drops the unused ones.
# `symbolic_zeros=True` would say which are needed, but when one trace is differentiated for
# different arguments in turn, JAX 0.11 pairs one's residuals with the other's backward rule.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _differentiable(call: Call, _saved: Saved, _types: Sequence[Any], *arrays: Any) -> list[Any]:
    return primitive.bind(call, *arrays)


def _only(values: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [value if i in positions else None for i, value in enumerate(values)]


def _forward_rule(call: Call, saved: Saved, types: Sequence[Any], *arrays: Any) -> tuple[Any, Any]:
    ready = {i: output for i, output in (saved.gradients or {}).items() if types[i] is not None}
    needed = {*saved.outputs, *ready.values()}
    computed = tuple(shown or i in needed for i, shown in enumerate(call.wanted))
    outputs = restore(primitive.bind(dataclasses.replace(call, wanted=computed), *arrays), computed)
    return keep(outputs, call.wanted), (
        _only(restore(arrays, call.present), saved.args),
        _only(outputs, saved.outputs),
        {i: outputs[output] for i, output in ready.items()},
    )


def _backward_rule(
    call: Call, _saved: Saved, types: Sequence[Any], residuals: Any, cotangents: Sequence[Any]
) -> tuple[Any, ...]:
    (args, outputs, ready), cotangent = residuals, cotangents[0]
    if not is_float(cotangent.dtype):
        return (None,) * sum(call.present)
    # Zeros stand in for what was not saved. They carry its shape through vmap and sharding, and
    # XLA drops them because nothing reads them.
    args = [
        ad.zeros_like_aval(t) if a is None and t is not None else a for a, t in zip(args, types)
    ]
    inputs = [cotangent, *outputs, *args]
    backward = dataclasses.replace(
        call,
        direction="backward",
        signature=call.signature.transposed(),
        present=tuple(a is not None for a in inputs),
        wanted=tuple(
            t is not None and is_float(t.dtype) and i not in ready for i, t in enumerate(types)
        ),
    )
    found = (
        primitive.bind(backward, *keep(inputs, backward.present)) if any(backward.wanted) else []
    )
    gradients = restore(found, backward.wanted)
    for i, gradient in ready.items():
        gradients[i] = (cotangent * gradient).astype(types[i].dtype)
    gradients = [
        jax.reshard(g, t.sharding) if g is not None and t.sharding.mesh.explicit_axes else g
        for g, t in zip(gradients, types)
    ]
    return tuple(keep(gradients, call.present))


_differentiable.defvjp(_forward_rule, _backward_rule)
