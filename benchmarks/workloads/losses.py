"""Cross-entropy of logits, and the pointwise losses."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxgpuops as jgo
from benchmarks.workloads import softmaxes
from benchmarks.workloads.baselines import IN_BOUNDS, also_checkpointed, widen, with_backward
from benchmarks.workloads.inputs import Floats, Shape, class_labels
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Variants, Workload, of_op

GROUP = "losses"


def is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.arange(logits.shape[-1]) == labels[:, None]


def _upcast(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(widen(logits), labels).mean()


def _as_given(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return widen(optax.softmax_cross_entropy_with_integer_labels(logits, labels)).mean()


def _masked(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Picks the label by a mask, so that XLA fuses the gradient without a scatter."""
    picked = jnp.where(is_label(logits, labels), widen(logits), 0).sum(-1)
    return (jax.nn.logsumexp(widen(logits), -1) - picked).mean()


def gathered(logits: jax.Array, labels: jax.Array, mode: str = IN_BOUNDS) -> jax.Array:
    return jnp.take_along_axis(logits, labels[:, None], -1, mode=mode)


def by_hand(axis: int, targets: Function, picked: Function, ignores: bool = False) -> Variants:
    """Returns mean cross-entropies whose backward pass is one elementwise expression.

    `targets` and `picked` take the logits and the labels. The first gives the target distribution,
    and the second the logits' mean under it, with the axis kept. With `ignores`, rows whose label
    is negative do not count.
    """

    def forward(normaliser: Function, logits: jax.Array, labels: jax.Array) -> Any:
        total = normaliser(logits, axis)
        counts = labels[:, None] >= 0 if ignores else None
        return (total - picked(logits, labels)).mean(where=counts), (logits, labels, total)

    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, None]:
        logits, labels, total = saved
        slopes = jnp.exp(logits - total) - targets(logits, labels)
        if ignores:
            shares = jnp.where(labels[:, None] >= 0, cotangent / (labels >= 0).sum(), 0)
        else:
            shares = cotangent / total.size
        return (slopes * shares).astype(logits.dtype), None

    normalisers = softmaxes.NORMALISERS.items()
    return {name: with_backward(partial(forward, f), backward) for name, f in normalisers}


_DIFFERENTIATED: Variants = {"optax upcast": _upcast, "optax": _as_given, "masked": _masked}
MEAN_CROSS_ENTROPIES = _DIFFERENTIATED | by_hand(-1, is_label, gathered)
CROSS_ENTROPY_VARIANTS = MEAN_CROSS_ENTROPIES | also_checkpointed(_DIFFERENTIATED)


def cross_entropy(group: str, rows: int, classes: int, dtype: str) -> Workload:
    return Workload(
        f"cross_entropy {dtype}[{rows}, {classes}]",
        group,
        partial(jgo.cross_entropy, reduction="mean"),
        CROSS_ENTROPY_VARIANTS,
        (Floats((rows, classes), dtype), class_labels((rows,), classes)),
        rereads=(0, 0),
        peer=dict(op="cross_entropy", rows=rows, classes=classes, dtype=dtype),
    )


def per_pixel(group: str, shape: Shape, dtype: str) -> Workload:
    """A segmentation loss with label smoothing. The classes are along axis 1."""
    (batch, classes, *plane), smoothing = shape, 0.1

    def targets(logits: jax.Array, labels: jax.Array) -> jax.Array:
        one_hot = jax.nn.one_hot(labels, classes, dtype=widen(logits).dtype, axis=1)
        return one_hot * (1 - smoothing) + smoothing / classes

    def smoothed(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(widen(logits), targets(logits, labels), axis=1).mean()

    def picked(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return (targets(logits, labels) * logits).sum(1, keepdims=True)

    return of_op(
        group,
        "smoothed cross_entropy axis 1",
        partial(jgo.cross_entropy, axis=1, reduction="mean", label_smoothing=smoothing),
        also_checkpointed({"optax": smoothed}) | by_hand(1, targets, picked),
        dtype,
        shape,
        class_labels((batch, *plane), classes),
        rereads=(0, 0),
    )


def _with_one_exponential(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """The sigmoid cross-entropy, whose loss and slope share `exp(-|logits|)`."""

    def forward(x: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        power = jnp.exp(-jnp.abs(x))
        slope = jnp.where(x > 0, 1, power) / (1 + power) - t
        return jnp.maximum(x, 0) - x * t + jnp.log1p(power), slope

    loss = with_backward(forward, lambda slope, cotangent: (slope * cotangent, None))
    return loss(logits, targets)


_SIGMOID = {"jax": optax.sigmoid_binary_cross_entropy, "custom_vjp": _with_one_exponential}
POINTWISE: dict[str, Variants] = {
    "squared_error": {"jax": optax.squared_error},
    "l2_loss": {"jax": optax.l2_loss},
    "sigmoid_binary_cross_entropy": _SIGMOID,
    "binary_cross_entropy": {"jax": lambda p, t: -t * jnp.log(p) - (1 - t) * jnp.log1p(-p)},
    "multiclass_cross_entropy": {"jax": lambda p, t: -(t * jnp.log(p)).sum(-1)},
}


def pointwise(
    group: str,
    name: str,
    shape: tuple[int, int],
    dtype: str,
    reduction: str = "mean",
    weighted: bool = False,
    scale: float | None = None,
) -> Workload:
    """`name` is one of `POINTWISE`. There is one weight for each row, if `weighted`."""
    reduce = {"none": lambda each: each, "sum": jnp.sum, "mean": jnp.mean}[reduction]

    def ours(predictions: jax.Array, targets: jax.Array, weights: Any = None) -> jax.Array:
        return getattr(jgo, name)(predictions, targets, reduction=reduction, weights=weights)

    def plain(loss: Function, predictions: Any, targets: Any, weights: Any = None) -> jax.Array:
        each = loss(widen(predictions), widen(targets))
        if weights is not None and reduction == "mean":
            return (each * weights).sum() / (weights.sum() * (each.size // weights.size))
        return reduce(each if weights is None else each * weights)

    variants = also_checkpointed({key: partial(plain, f) for key, f in POINTWISE[name].items()})
    inputs = [Floats(shape, dtype, scale), Floats(shape, dtype, scale, has_gradient=False)]
    if weighted:
        per_row = shape[:1] if name == "multiclass_cross_entropy" else (shape[0], 1)
        inputs.append(Floats(per_row, "f32", None, has_gradient=False))
    label = "weighted " * weighted + name
    return of_op(group, label, ours, variants, dtype, *inputs, rereads=(reduction == "none", 0))


def workloads(scale: Scale) -> list[Workload]:
    return [
        *[
            cross_entropy(GROUP, *scale.matrix(8192, classes), scale.half)
            for classes in (128_256, 50_257, 32_000)
        ],
        *[pointwise(GROUP, name, scale.square, scale.half) for name in POINTWISE],
    ]
