"""Makes an op, with its sharding signature, saved arrays and vmap rule, out of a formula.

The op takes operands that broadcast together. Its outputs are the result, and a gradient for each
operand that `Use.one_pass` names, so that a summed loss and its gradients take one pass.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgpuops._core import axes
from jaxgpuops._engines.pointwise import cpu, reference, saturation
from jaxgpuops._engines.pointwise.formula import Arrays, Formula, Use, full_shape
from jaxgpuops._triton.layouts import Channels, follows_convolutions
from jaxgpuops.extend import LazyModule, Saved, define_op_over

_passes = LazyModule("jaxgpuops._engines.pointwise.passes")


def _gradient_of(name: str) -> str:
    """Names the output that holds an operand's gradient for a cotangent of 1."""
    return f"{name}_gradient"


def _signature(*, use: Use, **operands: jax.Array) -> str:
    """Names the axes that some operand is broadcast along or that are summed; the rest is batch."""
    shape = full_shape(operands)
    broadcast_ranks = [array.ndim for array in operands.values() if array.shape != shape]
    named_rank = max([0, *broadcast_ranks, *[-axis for axis in use.summed]])
    labels = axes.numbered("d", named_rank).split()

    def term(array: jax.Array) -> str:
        is_full = array.shape == shape
        return " ".join([axes.BATCH, *labels] if is_full else labels[named_rank - array.ndim :])

    terms = {name: term(operands[name]) for name in use.names}
    kept = [label for axis, label in enumerate(labels, -named_rank) if axis not in use.summed]
    gradients = {_gradient_of(name): terms[name] for name in use.one_pass}
    return axes.signature(terms, {"result": " ".join([axes.BATCH, *kept]), **gradients})


def _saves(*, use: Use, wanted: Collection[str], **_operands: jax.Array) -> Saved:
    """Says what backward needs: the result, gradients that forward wrote, or some operands."""
    if use.from_result:
        return Saved(outputs=["result"])
    early = use.one_pass[:1] if use.formula.saturates else use.one_pass
    ready = {name: _gradient_of(name) for name in early if name in wanted}
    needed = use.needs([name for name in wanted if name not in ready])
    if use.formula.saturates:  # the core's scaling of a gradient could overflow
        return Saved(args=needed, outputs=list(ready.values()))
    return Saved(args=needed, gradients=ready)


def _channels(*, use: Use, wanted: Collection[str], **operands: jax.Array) -> Channels | None:
    """Says that axis 1 may hold channels, if the op treats all of three or more axes alike.

    Any order of the axes then gives the same values, so the op can follow a convolution's layout.
    """
    shape = full_shape(operands)
    whole = [array for array in operands.values() if array.ndim > 0]
    if len(shape) < 3 or len(use.summed) not in (0, len(shape)):
        return None
    is_uniform = all(array.shape == shape for array in whole)
    return Channels(whole[0], (1 - len(shape),), {}, evidence="shape") if is_uniform else None


@follows_convolutions(_channels)
def _forward(backend: Any, *, use: Use, wanted: Collection[str], **operands: jax.Array) -> Arrays:
    names = [name for name in use.one_pass if _gradient_of(name) in wanted]
    result, gradients = backend.forward(use, operands, names)
    return {"result": result, **{_gradient_of(name): gradients[name] for name in names}}


@follows_convolutions(_channels)
def _backward(
    backend: Any,
    cotangent: jax.Array,
    outputs: Mapping[str, Any],
    *,
    use: Use,
    wanted: Collection[str],
    **operands: jax.Array,
) -> Arrays:
    names = [name for name in use.names if name in wanted]
    gradients = {
        name: saturation.scaled(ready, jnp.expand_dims(cotangent, use.summed))
        for name in names
        if (ready := outputs.get(_gradient_of(name))) is not None
    }
    if others := [name for name in names if name not in gradients]:
        gradients |= backend.backward(use, operands, others, cotangent, outputs["result"])
    return gradients


def examples_in_front(mapped: Collection[str], operands: Arrays) -> dict[str, Any]:
    """Inserts axes of size 1 after each mapped operand's first axis, which holds vmap's examples.

    The operands then broadcast together, with the examples in front.
    """
    rank = max(array.ndim + (name not in mapped) for name, array in operands.items())
    return {
        name: jnp.expand_dims(array, range(1, 1 + rank - array.ndim)) if name in mapped else array
        for name, array in operands.items()
    }


class Pointwise:
    """A pointwise op, entered in the table. Without a formula, each call brings its own."""

    def __init__(self, name: str, formula: Formula | None = None) -> None:
        self.name, self.formula = name, formula
        self._op = define_op_over(
            name,
            _forward,
            _backward,
            reference,
            _passes,
            cpu if formula and formula.cpu else None,
            axes=_signature,
            saves=_saves,
            linear_in=formula.linear_in if formula else (),
            vmap=self._all_examples,
        )

    def _all_examples(
        self,
        mapped: Collection[str],
        *,
        use: Use,
        implementation: str | None,
        **operands: jax.Array,
    ) -> jax.Array:
        """Under vmap, a shared operand is one that is broadcast along the examples."""
        # A shared operand's gradient needs each example's cotangent, which forward does not know.
        one_pass = tuple(itertools.takewhile(mapped.__contains__, use.one_pass))
        return self._op(
            **examples_in_front(mapped, operands),
            use=dataclasses.replace(use, one_pass=one_pass),
            implementation=implementation,
        )

    def __call__(
        self,
        operands: Mapping[str, Any],
        *,
        dtype: DTypeLike,
        implementation: str | None,
        formula: Formula | None = None,
        summed: Sequence[int] = (),
        **options: Any,
    ) -> jax.Array:
        """Applies the op to operands in the order that the form takes. `Use` has the options."""
        try:
            rank = len(full_shape(operands))
        except ValueError:
            shapes = [operand.shape for operand in operands.values()]
            raise ValueError(
                f"{self.name}: shapes {shapes} do not broadcast. "
                "Make each axis the same size, or 1."
            ) from None
        formula = formula or self.formula
        assert formula is not None
        from_the_end = tuple(axis % rank - rank for axis in summed)  # vmap adds axes at the front
        use = Use(formula, tuple(operands), jnp.dtype(dtype), from_the_end, **options)
        return self._op(**operands, use=use, implementation=implementation)
