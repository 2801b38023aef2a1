"""Cross-entropy of logits, and the pointwise losses."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import softmaxes
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import (
    DTYPES,
    Floats,
    Function,
    Ids,
    Shape,
    Variants,
    Workload,
    also_checkpointed,
    simple,
    widen,
    with_backward,
)

GROUP = "losses"


def labels(rows: int, classes: int) -> Ids:
    return Ids((rows,), partial(data.table_ids, rows, classes, "uniform"))


def _is_label(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.arange(logits.shape[-1]) == labels[:, None]


def _upcast(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(widen(logits), labels).mean()


def _as_given(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return widen(optax.softmax_cross_entropy_with_integer_labels(logits, labels)).mean()


def _masked(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Picks the label by a mask, so that XLA fuses the gradient without a scatter."""
    picked = jnp.where(_is_label(logits, labels), widen(logits), 0).sum(-1)
    return (jax.nn.logsumexp(widen(logits), -1) - picked).mean()


def _by_hand(normaliser: softmaxes.Normaliser) -> Function:
    type Saved = tuple[jax.Array, jax.Array, jax.Array]

    def forward(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, Saved]:
        total = normaliser(logits, -1)
        picked = jnp.take_along_axis(logits, labels[:, None], -1, mode="promise_in_bounds")
        return (total - picked).mean(), (logits, labels, total)

    def backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
        logits, labels, total = saved
        slopes = jnp.exp(logits - total) - _is_label(logits, labels)
        return (slopes * (cotangent / len(logits))).astype(logits.dtype), None

    return with_backward(forward, backward)


_DIFFERENTIATED: Variants = {"optax upcast": _upcast, "optax": _as_given, "masked": _masked}
MEAN_CROSS_ENTROPIES = _DIFFERENTIATED | {
    "custom_vjp": _by_hand(softmaxes.in_two_passes),
    "online custom_vjp": _by_hand(softmaxes.in_one_pass),
}
CROSS_ENTROPY_VARIANTS = MEAN_CROSS_ENTROPIES | also_checkpointed(_DIFFERENTIATED)


def cross_entropy(group: str, rows: int, classes: int, dtype: str) -> Workload:
    return Workload(
        f"cross_entropy {dtype}[{rows}, {classes}]",
        group,
        partial(jgo.cross_entropy, reduction="mean"),
        CROSS_ENTROPY_VARIANTS,
        (Floats((rows, classes), DTYPES[dtype]), labels(rows, classes)),
        rereads=(0, 0),
        peer=dict(op="cross_entropy", rows=rows, classes=classes, dtype=dtype),
    )


def per_pixel(group: str, shape: Shape, dtype: str) -> Workload:
    """A segmentation loss with label smoothing. The classes are along axis 1."""
    (batch, classes, *plane), smoothing = shape, 0.1
    pixels = batch * math.prod(plane)

    def targets(logits: jax.Array, labels: jax.Array) -> jax.Array:
        is_label = jax.nn.one_hot(labels, classes, dtype=widen(logits).dtype, axis=1)
        return is_label * (1 - smoothing) + smoothing / classes

    def smoothed(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy(widen(logits), targets(logits, labels), axis=1).mean()

    def by_hand(normaliser: softmaxes.Normaliser) -> Function:
        def forward(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
            total, picked = normaliser(logits, 1), targets(logits, labels) * logits
            return (total - picked.sum(1, keepdims=True)).mean(), (logits, labels, total)

        def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, None]:
            logits, labels, total = saved
            slopes = jnp.exp(logits - total) - targets(logits, labels)
            return (slopes * (cotangent / pixels)).astype(logits.dtype), None

        return with_backward(forward, backward)

    return simple(
        group,
        "smoothed cross_entropy axis 1",
        partial(jgo.cross_entropy, axis=1, reduction="mean", label_smoothing=smoothing),
        also_checkpointed({"optax": smoothed})
        | {
            "custom_vjp": by_hand(softmaxes.in_two_passes),
            "online custom_vjp": by_hand(softmaxes.in_one_pass),
        },
        dtype,
        shape,
        Ids((batch, *plane), lambda: labels(pixels, classes).make().reshape(batch, *plane)),
        rereads=(0, 0),
    )


def weighted_mean(group: str, shape: Shape, dtype: str) -> Workload:
    """A squared error with a weight for each row."""

    def ours(predictions: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        return jgo.squared_error(predictions, targets, weights=weights, reduction="mean")

    def plain(predictions: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        errors = optax.squared_error(widen(predictions), widen(targets))
        return (errors * weights).sum() / (weights.sum() * shape[-1])

    return simple(
        group,
        "weighted squared_error",
        ours,
        also_checkpointed({"jax": plain}),
        dtype,
        shape,
        Floats(shape, DTYPES[dtype], has_gradient=False),
        Floats((*shape[:-1], 1), jnp.float32, None, has_gradient=False),
        rereads=(0, 0),
    )


def _with_one_exponential(logits: jax.Array, targets: jax.Array) -> jax.Array:
    """The sigmoid cross-entropy, whose loss and slope share `exp(-|logits|)`."""

    def forward(x: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        power = jnp.exp(-jnp.abs(x))
        slope = jnp.where(x > 0, 1, power) / (1 + power) - t
        return jnp.maximum(x, 0) - x * t + jnp.log1p(power), slope

    return with_backward(forward, lambda slope, cotangent: (slope * cotangent, None))(
        logits, targets
    )


_SIGMOID: Variants = {
    "jax": optax.sigmoid_binary_cross_entropy,
    "custom_vjp": _with_one_exponential,
}
POINTWISE: dict[str, Variants] = {
    "squared_error": {"jax": optax.squared_error},
    "l2_loss": {"jax": optax.l2_loss},
    "sigmoid_binary_cross_entropy": _SIGMOID,
    "binary_cross_entropy": {"jax": lambda p, t: -t * jnp.log(p) - (1 - t) * jnp.log1p(-p)},
    "multiclass_cross_entropy": {"jax": lambda p, t: -(t * jnp.log(p)).sum(-1)},
}


def _pointwise(name: str, scale: Scale) -> Workload:
    def mean(loss: Function) -> Function:
        return lambda predictions, targets: loss(widen(predictions), widen(targets)).mean()

    return simple(
        GROUP,
        name,
        partial(getattr(jgo, name), reduction="mean"),
        also_checkpointed({label: mean(loss) for label, loss in POINTWISE[name].items()}),
        scale.half,
        scale.square,
        Floats(scale.square, DTYPES[scale.half], None, has_gradient=False),
        scale=None,
        rereads=(0, 0),
    )


def workloads(scale: Scale) -> list[Workload]:
    return [
        *[
            cross_entropy(GROUP, *scale.matrix(8192, classes), scale.half)
            for classes in (128_256, 50_257, 32_000)
        ],
        *[_pointwise(name, scale) for name in POINTWISE],
    ]
