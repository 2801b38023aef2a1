"""Makes an op out of a formula: its jnp spelling, and the name of its Triton one."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core import axes, table
from jaxgpuops._core.arguments import is_float, wide
from jaxgpuops._core.call import differentiate
from jaxgpuops._core.op import Op, Saved, define_op
from jaxgpuops._core.tiling import like

_apply = table.deferred("jaxgpuops._pointwise.plans:apply")


@dataclasses.dataclass(frozen=True)
class Formula:
    """A function of up to three broadcast operands.

    Attributes:
      function: The jnp spelling.
      kernel: "module:name" in the kernels' package, where `name_gradient` stands too.
      reads: For each operand, those that its gradient depends on. By default, all.
      unread: Operands that give only their shape.
      from_output: Whether the gradient comes out right with the result in place of the input.
    """

    function: Callable[..., jax.Array]
    kernel: str
    reads: Sequence[Collection[int]] | None = None
    unread: Collection[int] = ()
    from_output: bool = False

    def needs(self, wanted: Sequence[bool]) -> set[int]:
        if self.reads is None:
            return set(range(len(wanted)))
        return {j for i, is_wanted in enumerate(wanted) if is_wanted for j in self.reads[i]}


# The ways to use a formula, under the names of their Triton twins.
_FORMS: Mapping[str, Callable[..., jax.Array]] = {
    "plain": lambda f, *operands: f(*operands),
    "biased": lambda f, x, bias, *rest: f(x + bias, *rest),
    "gated": lambda f, gate, up, *rest: f(gate, *rest) * up,
}


def _shape(operands: Sequence[jax.Array]) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*[operand.shape for operand in operands])


def _signature(*operands: jax.Array, summed: tuple[int, ...], **_: Any) -> str:
    """Names the axes that some operand is broadcast along or that are summed; the rest is batch."""
    shape = _shape(operands)
    partial = [operand.ndim for operand in operands if operand.shape != shape]
    names = axes.spell("d", max([0, *partial, *[-axis for axis in summed]])).split()
    terms = [
        [axes.BATCH, *names] if a.shape == shape else names[len(names) - a.ndim :] for a in operands
    ]
    kept = [name for i, name in enumerate(names, -len(names)) if i not in summed]
    return f"{', '.join(map(' '.join, terms))} -> {' '.join([axes.BATCH, *kept])}"


type Choice = Callable[[Any], Formula]


def _reference(
    choose: Choice, *operands: jax.Array, form: str, dtype: Any, summed: Any, variant: Any
) -> jax.Array:
    value = _FORMS[form](choose(variant).function, *[a.astype(wide(dtype)) for a in operands])
    value = jnp.broadcast_to(value, _shape(operands))
    return (jnp.sum(value, summed, value.dtype) if summed else value).astype(dtype)


def _saves(choose: Choice, *operands: jax.Array, form: str, variant: Any, **_: Any) -> Saved:
    formula = choose(variant)
    if formula.from_output and form != "gated":
        return Saved(outputs=[0])
    return Saved(formula.needs([is_float(operand.dtype) for operand in operands]))


def _reference_backward(
    choose: Choice,
    cotangent: jax.Array,
    outputs: Sequence[Any],
    *operands: jax.Array,
    wanted: Sequence[bool],
    **static: Any,
) -> list[jax.Array | None]:
    if outputs[0] is not None:
        operands = (outputs[0], *operands[1:])
    function = functools.partial(_reference, choose, **static)
    return differentiate(function, operands, wanted, cotangent)


def _forward(
    choose: Choice, *operands: jax.Array, form: str, dtype: Any, summed: Any, variant: Any
) -> jax.Array:
    formula, shape = choose(variant), _shape(operands)
    read = [None if i in formula.unread else a for i, a in enumerate(operands)]
    kept = tuple(1 if i in summed else n for i, n in enumerate(shape, -len(shape)))
    [result] = _apply(formula.kernel, form, shape, dtype, read, [jax.ShapeDtypeStruct(kept, dtype)])
    return result.squeeze(summed)


def _backward(
    choose: Choice,
    cotangent: jax.Array,
    outputs: Sequence[Any],
    *operands: jax.Array,
    form: str,
    dtype: Any,
    summed: Any,
    variant: Any,
    wanted: Sequence[bool],
) -> list[jax.Array | None]:
    formula = choose(variant)
    read = [a if i in formula.needs(wanted) else None for i, a in enumerate(operands)]
    if outputs[0] is not None:
        read = [outputs[0]] + [None] * (len(operands) - 1)
    results = [like(a) if is_wanted else None for a, is_wanted in zip(operands, wanted)]
    cotangent = jnp.expand_dims(cotangent, summed)
    return _apply(
        formula.kernel, f"{form}_backward", _shape(operands), dtype, [cotangent, *read], results
    )


@dataclasses.dataclass(frozen=True)
class Pointwise:
    op: Op

    def __call__(
        self,
        *operands: jax.Array,
        dtype: Any,
        implementation: str | None,
        form: str = "plain",
        summed: Sequence[int] = (),
        variant: Any = None,
    ) -> jax.Array:
        """Computes in the wide form of `dtype`, and sums the result over the axes `summed`."""
        try:
            rank = len(_shape(operands))
        except ValueError:
            raise ValueError(
                f"{self.op.name}: shapes {[a.shape for a in operands]} do not broadcast. "
                "Make each axis the same size, or 1."
            ) from None
        return self.op(
            *operands,
            implementation=implementation,
            form=form,
            dtype=jnp.dtype(dtype),
            summed=tuple(axis % rank - rank for axis in summed),  # from the end, as vmap adds axes
            variant=variant,
        )


def define(name: str, formula: Formula | Mapping[Any, Formula]) -> Pointwise:
    """Enters a pointwise op in the table. With several formulas, a call picks one by `variant`."""
    choose = (formula if isinstance(formula, Mapping) else {None: formula}).__getitem__
    return Pointwise(
        define_op(
            name,
            functools.partial(_reference, choose),
            axes=_signature,
            forward=functools.partial(_forward, choose),
            backward=functools.partial(_backward, choose),
            reference_backward=functools.partial(_reference_backward, choose),
            saves=functools.partial(_saves, choose),
        )
    )
