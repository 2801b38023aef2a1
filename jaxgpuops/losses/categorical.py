"""Cross-entropy of logits, against integer labels or dense targets."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops import _rows
from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._core.numerics import times
from jaxgpuops._core.op import Saved, define_over
from jaxgpuops._rows import CLASSES, reference
from jaxgpuops._rows.reference import Job, LossOptions, Stats, Sweep
from jaxgpuops.losses import examples
from jaxgpuops.losses.pointwise import Reduction, takes_one_pass

# Arguments: logits, targets, labels, shares, factors, class_weights.
# Outputs: the loss, the logits' gradient, each example's unweighted loss, and four statistics.
_LOGITS, _FACTORS = 0, 4


def _job(
    kind: str, args: Sequence[Any], axis: int, options: LossOptions, mesh_axes: MeshAxes
) -> Job:
    logits, targets, labels, shares, factors, class_weights = args
    over = mesh_axes.get(CLASSES, ())
    labels = examples.local_labels(labels, logits.shape[axis], over)
    return Job(
        kind, logits, axis, over, targets, None, class_weights, labels, shares, factors, options
    )


def _forward(
    sweep: Sweep,
    *args: Any,
    axis: int,
    options: LossOptions,
    reduces: bool,
    wanted: Sequence[bool],
    mesh_axes: MeshAxes,
    **_: Any,
) -> tuple[Any, ...]:
    job = _job("cross_entropy", args, axis, options, mesh_axes)
    stats, gradient = sweep(job, emits=wanted[1])
    unweighted = examples.unweighted(job, stats)
    loss = args[_FACTORS] * unweighted
    return loss.sum() if reduces else loss, gradient, unweighted, *stats


def _backward(
    sweep: Sweep,
    cotangent: jax.Array,
    outputs: Sequence[Any],
    *args: Any,
    axis: int,
    options: LossOptions,
    wanted: Sequence[bool],
    mesh_axes: MeshAxes,
    **_static: Any,
) -> tuple[Any, ...]:
    stats = Stats(*outputs[3:])
    scaled = [*args[:_FACTORS], times(args[_FACTORS], cotangent), args[-1]]
    job = _job("cross_entropy", scaled, axis, options, mesh_axes)
    _, dlogits = sweep(job, stats, emits=wanted[0])
    _, dtargets = sweep(_job("target_gradient", scaled, axis, options, mesh_axes), stats, wanted[1])
    dshares, dclass_weights = examples.weight_gradients(job, stats)
    return dlogits, dtargets, None, dshares, cotangent * outputs[2], dclass_weights


def _saves(*_: Any, one_pass: bool, **__: Any) -> Saved:
    return Saved(range(6), range(2, 7), {_LOGITS: 1, _FACTORS: 2} if one_pass else None)


def _signature(*_: Any, axis: int, reduces: bool, **__: Any) -> str:
    full, row = _rows.terms(axis)
    outputs = ", ".join(["" if reduces else row, full, *[row] * 5])
    return f"{full}, {full}, {row}, {row}, {row}, {CLASSES} -> {outputs}"


_cross_entropy = define_over(
    "cross_entropy",
    _forward,
    _backward,
    reference.sweep,
    _rows.kernel_sweep,
    axes=_signature,
    saves=_saves,
)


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
        examples that count (with integer labels, times their class weights), and is 0 if none do.
      axis: The axis of the classes.
      ignore_index: A label that gives loss 0 and gradient 0. Any other label outside the
        classes gives NaN.
      weights: One factor for each example, such as a mask.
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
    options = examples.options(name, logits.shape[axis], label_smoothing, z_loss, softcap)
    dtype = arguments.wide(logits.dtype)
    return _cross_entropy(
        logits,
        targets,
        *examples.weigh(
            name, shape, dtype, ids, options, reduction, ignore_index, weights, class_weights
        ),
        axis=axis - logits.ndim,
        options=options,
        reduces=reduction != "none",
        one_pass=takes_one_pass(reduction, logits),
        implementation=implementation,
    )
