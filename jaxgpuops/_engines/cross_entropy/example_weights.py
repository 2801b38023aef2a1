"""Checks a cross-entropy's options, and works out each example's weight in the loss.

`weigh` folds `ignore_index`, the caller's weights and the divisor of a mean into one factor for
each example, so that the loss is `factors * unweighted_loss`, summed if it is reduced. Both
`cross_entropy` and the language-model heads use it.
"""

import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes, table
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines.cross_entropy.formulas import LossOptions
from jaxgpuops._engines.embeddings.passes import LOOKUP
from jaxgpuops._engines.loss_reduction import REDUCTIONS

_STATIC = {"static": True}


class ExampleWeights(NamedTuple):
    """The labels and weights that a loss's op takes, as `weigh` returns them."""

    labels: jax.Array | None  # int32; -1 for a label that is ignored or out of range
    shares: jax.Array | None  # the target's weight on the label: class weight * (1 - smoothing)
    factors: jax.Array  # each example's weight in the result: 0 if ignored, NaN for a bad label
    class_weights: jax.Array | None
    divisor: jax.Array | None  # of a mean. It is in `factors` already, and has no gradient.

    @property
    def arrays(self) -> dict[str, Any]:
        """The fields by name, without `divisor`, which is in `factors` already."""
        return {name: array for name, array in self._asdict().items() if name != "divisor"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Given:
    """The caller's labels and weights, for a kernel that does the work of `weigh` itself.

    They have no gradient.
    """

    labels: jax.Array | None
    weights: jax.Array | None  # with as many axes as `examples`
    examples: tuple[int, ...] = field(metadata=_STATIC)  # their shape, on all devices together
    ignore_index: int | None = field(metadata=_STATIC)
    reduction: str = field(metadata=_STATIC)


def _checked(op: str, name: str, value: Any, is_valid: Callable[[Any], bool], remedy: str) -> float:
    if not isinstance(value, numbers.Real) or not is_valid(value):
        raise ValueError(f"{op}: {name}={value!r} is not valid. Pass {remedy}.")
    return float(value)


def checked_softcap(op: str, name: str, softcap: Any) -> float | None:
    """Checks a soft cap of the logits, and returns it as a float, or None if there is none."""
    if softcap is None:
        return None
    return _checked(op, name, softcap, lambda v: 0 < v < math.inf, "None or > 0")


def options(op: str, classes: int, smoothing: Any, z_loss: Any, softcap: Any) -> LossOptions:
    """Checks the loss's static options, and returns them as one record. `op` names it in errors."""
    smoothing = _checked(
        op, "label_smoothing", smoothing, lambda v: 0 <= v <= 1, "a number from 0 to 1"
    )
    z_loss = _checked(
        op, "z_loss", z_loss, lambda v: 0 <= v < math.inf, "a number that is at least 0"
    )
    softcap = checked_softcap(op, "softcap", softcap)
    if not 0 < classes < 2**31:
        raise ValueError(f"{op}: there are {classes} classes. Pass from 1 to 2**31 - 1.")
    return LossOptions(classes, smoothing, z_loss, softcap)


def _of_labels(class_weights: jax.Array, labels: jax.Array, implementation: str | None) -> Any:
    """`class_weights[labels]`, without an atomic scatter for its gradient."""
    if implementation not in (table.REFERENCE, table.CPU, table.TRITON, table.INTERPRET):
        implementation = None  # a backend that was registered for the loss alone
    whole, indices = meshes.replicated(class_weights), jnp.maximum(labels, 0)
    return LOOKUP(table=whole, indices=indices, implementation=implementation)


def _normalised(factors: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the factors of a mean, `factors / sum(counted)`, and their divisor.

    If nothing counts, the factors are 0 and the divisor is inf. If the weights that count cancel,
    the nonzero factors become NaN and the divisor is 0.
    """
    total, is_empty = counted.sum(), jnp.all(counted == 0)
    divided = factors / jnp.where(total == 0, jnp.where(is_empty, 1, jnp.nan), total)
    divided = jnp.where(is_empty | ((total == 0) & (factors == 0)), 0, divided)
    return divided, jax.lax.stop_gradient(jnp.where(is_empty, jnp.inf, total))


def weigh(
    op: str,
    shape: tuple[int, ...],
    dtype: Any,
    loss: LossOptions,
    reduction: str,
    weights: ArrayLike | None,
    *,
    labels: jax.Array | None = None,
    ignore_index: int | None = None,
    class_weights: ArrayLike | None = None,
    implementation: str | None = None,
    traced_smoothing: jax.Array | None = None,
) -> ExampleWeights:
    """Checks the weights, and returns the `ExampleWeights` of examples of `shape`, in `dtype`.

    `implementation` is for looking up the class weights. With `traced_smoothing`, `loss.smoothing`
    must be 1: the class weights that are returned carry the traced value.
    """
    arguments.one_of(op, "reduction", reduction, REDUCTIONS)
    factors = jnp.ones(shape, dtype)
    if weights is not None:
        factors = jnp.asarray(weights).astype(dtype)
        arguments.broadcastable(op, "weights", factors, shape)
        factors = jnp.broadcast_to(factors, shape)
    if class_weights is not None:
        class_weights = jnp.asarray(class_weights).astype(dtype)
        why = "one factor for each class"
        arguments.same_shape(op, "class_weights", class_weights, (loss.classes,), why)
    shares, counted, is_bad = None, factors, jnp.array(False)
    if labels is not None:
        is_ignored = arguments.equals(labels, ignore_index)
        is_class = arguments.within(labels, loss.classes) & ~is_ignored
        is_bad = ~is_class & ~is_ignored
        labels = jnp.where(is_class, labels.astype(jnp.int32), -1)
        shares = (
            jnp.ones_like(labels, dtype)
            if class_weights is None
            else _of_labels(class_weights, labels, implementation)
        )
        factors = jnp.where(is_ignored, 0, meshes.placed_like(factors, jax.typeof(labels)))
        smoothing = loss.smoothing if traced_smoothing is None else traced_smoothing
        counted, shares = factors * shares, shares * (1 - smoothing)
    if traced_smoothing is not None:
        given = jnp.ones(loss.classes, dtype) if class_weights is None else class_weights
        class_weights = given * traced_smoothing
    factors, divisor = _normalised(factors, counted) if reduction == "mean" else (factors, None)
    return ExampleWeights(
        labels, shares, jnp.where(is_bad, jnp.nan, factors), class_weights, divisor
    )


@jax.custom_jvp
def weighted(factors: jax.Array, losses: jax.Array) -> jax.Array:
    """Returns `factors * losses`, with the backward passes' derivatives where one is not finite."""
    return factors * losses


weighted.defjvps(
    lambda tangent, _, _factors, losses: chain(tangent, losses),
    lambda tangent, _, factors, _losses: chain(factors, tangent),
)
