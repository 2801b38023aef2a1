"""Cross-entropy of logits, against integer labels or dense targets."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.cross_entropy import example_weights
from jaxgpuops._engines.loss_reduction import Reduction, takes_one_pass
from jaxgpuops._ops.cross_entropy import passes


@public("reduction", "axis", "ignore_index", "label_smoothing", "z_loss", "softcap")
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction = "none",
    axis: int = -1,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`-sum(targets * log_softmax(logits))` for each example, in at least float32.

    With `"sum"` or `"mean"`, the loss and its gradient take one pass over the logits.

    Args:
      logits: Scores, with the classes along `axis`.
      labels: Integers, of the logits' shape less `axis`. Or dense targets of the logits' shape,
        which need not sum to 1 and have a gradient.
      reduction: `"none"`, `"sum"` or `"mean"`. The mean divides by the total weight of the
        examples that count (with integer labels, times their class weights). It is 0 if none do,
        and NaN if their weights cancel.
      axis: The axis of the classes.
      ignore_index: A label that gives loss 0 and gradient 0. Any other label outside the
        classes gives NaN.
      weights: One factor for each example, such as a mask, or an array that broadcasts to them.
      class_weights: One factor for each class, as in PyTorch.
      label_smoothing: The share of the target that is spread evenly over the classes.
      z_loss: Adds `z_loss * logsumexp(logits)**2`.
      softcap: Replaces the logits by `softcap * tanh(logits / softcap)`.

    Example:
      >>> logits = jnp.log(jnp.array([[1.0, 3.0], [1.0, 1.0]]))
      >>> print(f"{jgo.cross_entropy(logits, jnp.array([1, -100]), reduction='mean'):.4f}")
      0.2877
    """
    name = "cross_entropy"
    logits, labels = arguments.as_real(name, logits), jnp.asarray(labels)
    axis = arguments.as_axis(name, axis, logits.ndim)
    shape = logits.shape[:axis] + logits.shape[axis + 1 :]
    targets, ids = None, None
    if labels.shape == logits.shape:
        targets = labels
        if arguments.promoted(name, logits, targets) == jnp.float64:
            logits = logits.astype(jnp.float64)
    elif labels.shape == shape and (labels.size == 0 or jnp.issubdtype(labels.dtype, jnp.integer)):
        ids = arguments.as_ids(name, "labels", labels)
    else:
        raise ValueError(
            f"{name}: labels is {labels.dtype}{list(labels.shape)}. Pass integer labels of shape "
            f"{shape}, or dense targets of the logits' shape {logits.shape}."
        )
    options = example_weights.options(name, logits.shape[axis], label_smoothing, z_loss, softcap)
    weighed = example_weights.weigh(
        name,
        shape,
        arguments.wide(logits.dtype),
        options,
        reduction,
        weights,
        labels=ids,
        ignore_index=ignore_index,
        class_weights=class_weights,
        implementation=implementation,
    )
    if weights is not None:
        weights = jax.lax.stop_gradient(jax.lax.broadcast_to_rank(jnp.asarray(weights), len(shape)))
    return passes.cross_entropy(
        logits=logits,
        targets=targets,
        **weighed._asdict(),
        given=example_weights.Given(ids, weights, shape, ignore_index, reduction),
        axis=axis - logits.ndim,
        options=options,
        reduces=reduction != "none",
        one_pass=takes_one_pass(reduction, logits),
        implementation=implementation,
    )
