"""What a pointwise op computes: a formula, the form that it is used in, and a call's options.

A formula is a scalar function, such as gelu or a squared error. A form says how an op applies it:
plainly, after a bias, as a gate, or times example weights. The `share` of a weighted mean is 1 over
the total weight; it is not a device's share of an array.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.lazy import Lazy
from jaxgpuops._core.numerics import times
from jaxgpuops.extend import LazyModule

type Arrays = Mapping[str, jax.Array]

_kernels = LazyModule("jaxgpuops._kernels.pointwise.kernel")


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise function of up to three broadcast operands, in jnp and in Triton.

    Attributes:
      function: The function in jnp.
      value: The function in Triton, with its `gradient` beside it.
      cpu: The value of `function` in a form that a CPU computes faster. It needs no derivatives.
      reads: For each operand, those that its gradient depends on. By default, all.
      unread: Operands that give only their shape.
      from_result: Whether the gradient comes out right with the result in place of the input.
      saturates: Whether gradients stop at the largest finite value of their dtype.
      linear_in: As in `define_op`.
    """

    function: Callable[..., jax.Array]
    value: Lazy
    cpu: Callable[..., jax.Array] | None = None
    reads: Mapping[str, Collection[str]] | None = None
    unread: Collection[str] = ()
    from_result: bool = False
    saturates: bool = False
    linear_in: tuple[str, ...] = ()

    @property
    def gradient(self) -> Lazy:
        """The Triton function `<value>_gradient`: (cotangent, operands) to their gradients."""
        return Lazy(self.value.module, f"{self.value.name}_gradient")


@dataclasses.dataclass(frozen=True)
class Form:
    """A way to apply a formula `f`, such as `f(x + bias)` or `f(gate) * up`.

    Attributes:
      function: The jnp function from `f` and the operands to the result.
      forward: The Triton function that gives the result.
      backward: The Triton function that gives the operands' gradients.
      both: The Triton function that gives the result and the gradients in one pass, if any.
      keeps_value: Whether the result is the formula's own value.
    """

    function: Callable[..., jax.Array]
    forward: Lazy
    backward: Lazy
    both: Lazy | None = None
    keeps_value: bool = True


PLAIN = Form(
    function=lambda f, *operands: f(*operands),
    forward=_kernels.plain,
    backward=_kernels.plain_backward,
    both=_kernels.plain_both,
)
BIASED = Form(
    function=lambda f, x, bias, *parameters: f(x + bias, *parameters),
    forward=_kernels.biased,
    backward=_kernels.biased_backward,
)
GATED = Form(
    function=lambda f, gate, up, *parameters: f(gate, *parameters) * up,
    forward=_kernels.gated,
    backward=_kernels.gated_backward,
    keeps_value=False,
)


def _weighted(
    function: Callable[..., jax.Array],
    first: jax.Array,
    second: jax.Array,
    weights: jax.Array,
    *parameters: jax.Array,
) -> jax.Array:
    """Returns `weights * function(first, second, *parameters)`.

    A weight of 0 cancels a value that is not finite, and its slopes.
    """
    operands = (first, second, *parameters)
    is_cancelled = (weights == 0) & ~jnp.isfinite(function(*jax.lax.stop_gradient(operands)))
    held = [jnp.where(is_cancelled, jax.lax.stop_gradient(array), array) for array in operands]
    return times(weights, function(*held))


WEIGHTED = Form(
    function=_weighted,
    forward=_kernels.weighted,
    backward=_kernels.weighted_backward,
    both=_kernels.weighted_both,
    keeps_value=False,
)
# As `WEIGHTED`, with each weight times a share, which is the reciprocal of their total.
AVERAGED = Form(
    function=lambda f, first, second, weights, share, *parameters: _weighted(
        f, first, second, times(weights, share), *parameters
    ),
    forward=_kernels.averaged,
    backward=_kernels.averaged_backward,
    both=_kernels.averaged_both,
    keeps_value=False,
)


class Averaged(NamedTuple):
    """Describes the weights of a weighted mean, whose total the form `AVERAGED` divides by."""

    shape: tuple[int, ...]  # on all devices together
    repeats: int  # how many examples each weight is broadcast to


@dataclasses.dataclass(frozen=True)
class Use:
    """The static options of one call: its formula, its form, and how the result is summed.

    Attributes:
      names: The operands' names, in the order in which the form takes them.
      dtype: The result's dtype. Arithmetic is done in `wide(dtype)`.
      summed: The axes that the result is summed over, counted from the end.
      divisor: What the sum is divided by. Under `jax.export` it may be symbolic.
      one_pass: For a scalar result: the leading operands, at most two, whose gradients the forward
        pass can write too.
      averaged: The weights' shape and repeats, if the form is `AVERAGED`.
    """

    formula: Formula
    names: tuple[str, ...]
    dtype: np.dtype
    summed: tuple[int, ...]
    form: Form = PLAIN
    divisor: Any = 1
    one_pass: tuple[str, ...] = ()
    averaged: Averaged | None = None

    @property
    def from_result(self) -> bool:
        """Whether the gradients need the result, and no operand."""
        return self.formula.from_result and self.form.keeps_value

    def needs(self, wanted: Collection[str]) -> set[str]:
        """The operands that the wanted gradients depend on."""
        if self.from_result or not wanted:
            return set()
        if self.formula.reads is None:
            return set(self.names)
        return {read for name in wanted for read in self.formula.reads[name]}

    def divided(self, value: jax.Array) -> jax.Array:
        """Returns `value / divisor`."""
        if jax.export.is_symbolic_dim(self.divisor):
            return value / jnp.asarray(self.divisor).astype(value.dtype)
        return value if self.divisor == 1 else value * (1 / self.divisor)


def full_shape(operands: Arrays) -> tuple[int, ...]:
    """Returns the shape that the operands broadcast to."""
    return jnp.broadcast_shapes(*[operand.shape for operand in operands.values()])
