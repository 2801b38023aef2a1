"""Losses that apply a formula to each element, with their reduction in the same kernel."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.loss_reduction import REDUCTIONS, Reduction, takes_one_pass
from jaxgpuops._engines.pointwise.formula import AVERAGED, PLAIN, WEIGHTED, Averaged
from jaxgpuops._engines.pointwise.op import Pointwise
from jaxgpuops._ops.pointwise_losses import passes


def _repeats(weights: jax.Array, shape: tuple[int, ...]) -> int:
    """Returns how many of the examples, which have this shape, each weight is broadcast to."""
    own = (1,) * (len(shape) - weights.ndim) + weights.shape
    return math.prod(size for size, given in zip(shape, own) if given == 1)


def _inverse_total_weight(weights: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Returns 1 over the total weight of the examples, which have this shape.

    The result is 0 if no example has a weight other than 0, and NaN if the weights cancel.
    """
    weight = jnp.sum(weights, dtype=dtype) * jnp.asarray(_repeats(weights, shape)).astype(dtype)
    is_empty = jnp.logical_or(~jnp.any(weights.astype(bool)), 0 in shape)
    share = 1 / jnp.where(weight == 0, jnp.where(is_empty, 1, jnp.nan), weight)
    return jnp.where(is_empty, 0, share)


def _loss(
    op: Pointwise,
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    weights: ArrayLike | None,
    reduction: str,
    implementation: str | None,
    class_axes: int = 0,
    **parameters: ArrayLike,
) -> jax.Array:
    """Checks a loss's arguments and calls it. An example's loss is summed over `class_axes`."""
    arguments.one_of(op.name, "reduction", reduction, REDUCTIONS)
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    dtype = arguments.wide(arguments.promoted(op.name, predictions, targets))
    arguments.same_shape(op.name, "targets", targets, predictions.shape, "they are not broadcast")
    if predictions.ndim < class_axes:
        raise ValueError(f"{op.name}: probabilities has shape (). Give it a last axis of classes.")
    example_axes = predictions.ndim - class_axes
    examples = predictions.shape[:example_axes]
    compared = {"predictions": arguments.as_real(op.name, predictions), "targets": targets}
    operands, form, averaged = dict(compared), PLAIN, None
    if weights is not None:
        weights = jnp.asarray(weights)
        arguments.promoted(op.name, weights)
        arguments.broadcastable(op.name, "weights", weights, examples)
        operands["weights"] = jnp.expand_dims(weights, range(-class_axes, 0))
        form = AVERAGED if reduction == "mean" else WEIGHTED
        if form is AVERAGED:
            operands["share"] = _inverse_total_weight(weights, examples, dtype)
            averaged = Averaged(operands["weights"].shape, _repeats(weights, examples))
    is_plain_mean = reduction == "mean" and weights is None
    loss = op(
        operands | {name: jnp.asarray(value, dtype) for name, value in parameters.items()},
        form=form,
        averaged=averaged,
        dtype=dtype,
        summed=range(example_axes if reduction == "none" else 0, predictions.ndim),
        divisor=jax.core.max_dim(math.prod(examples), 1) if is_plain_mean else 1,
        one_pass=tuple(compared) if takes_one_pass(reduction, predictions, targets) else (),
        implementation=implementation,
    )
    return arguments.weak_like(loss, predictions, targets, weights)


def _floor(probabilities: ArrayLike) -> float:
    """Returns the number that a gradient divides by in place of a probability of 0."""
    return 2.0**-14 if jnp.result_type(probabilities) == jnp.float16 else 1e-12


@public("reduction")
def squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    reduction: Reduction = "none",
    weights: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`(predictions - targets)**2`.

    Like every loss it is at least float32, and `reduction` is `"none"`, `"sum"` or `"mean"`.
    `weights` has a factor for each example, or broadcasts to them. A weight of 0 cancels even NaN,
    and the mean divides by the total weight, as in `cross_entropy`.

    Example:
      >>> errors, mask = jnp.array([2.0, jnp.nan]), jnp.array([True, False])
      >>> print(jgo.squared_error(errors, jnp.zeros(2), weights=mask, reduction="mean"))
      4.0
      >>> print(jgo.squared_error(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0]), reduction="mean"))
      5.0
    """
    return _loss(
        passes.squared_error,
        predictions,
        targets,
        weights=weights,
        reduction=reduction,
        implementation=implementation,
    )


@public("reduction")
def l2_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    reduction: Reduction = "none",
    weights: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Half of `squared_error`."""
    return _loss(
        passes.l2_loss,
        predictions,
        targets,
        weights=weights,
        reduction=reduction,
        implementation=implementation,
    )


@public("reduction")
def binary_cross_entropy(
    probabilities: ArrayLike,
    targets: ArrayLike,
    *,
    reduction: Reduction = "none",
    weights: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`-t * log(p) - (1 - t) * log(1 - p)`.

    The loss and its gradient are finite at 0 and 1: each logarithm is at least -100, and where
    `p` or `1 - p` is exactly 0 the gradient divides by 1e-12 (2**-14 in float16). A gradient too
    large for its dtype stops at the largest finite value.
    """
    return _loss(
        passes.binary_cross_entropy,
        probabilities,
        targets,
        weights=weights,
        reduction=reduction,
        implementation=implementation,
        floor=_floor(probabilities),
    )


@public("reduction")
def multiclass_cross_entropy(
    probabilities: ArrayLike,
    targets: ArrayLike,
    *,
    reduction: Reduction = "none",
    weights: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`-sum(t * log(p))` over the last axis, kept finite as in `binary_cross_entropy`.

    The examples, which `weights` broadcasts to, are the other axes.
    """
    return _loss(
        passes.multiclass_cross_entropy,
        probabilities,
        targets,
        weights=weights,
        reduction=reduction,
        implementation=implementation,
        floor=_floor(probabilities),
        class_axes=1,
    )


@public("reduction")
def sigmoid_binary_cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    reduction: Reduction = "none",
    weights: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`-pos_weight * t * log(sigmoid(x)) - (1 - t) * log(1 - sigmoid(x))`.

    `pos_weight` broadcasts to the logits: one value, or one per class, for instance. An infinite
    logarithm whose factor is 0 counts as 0, in the loss and in every gradient. NaN stays NaN.

    Example:
      >>> print(jgo.sigmoid_binary_cross_entropy(jnp.array([-200.0]), jnp.ones(1), pos_weight=2))
      [400.]
    """
    op = passes.sigmoid_binary_cross_entropy
    weight = jnp.asarray(1.0 if pos_weight is None else pos_weight)
    arguments.broadcastable(op.name, "pos_weight", weight, jnp.asarray(logits).shape)
    return _loss(
        op,
        logits,
        targets,
        weights=weights,
        reduction=reduction,
        implementation=implementation,
        pos_weight=weight,
    )
