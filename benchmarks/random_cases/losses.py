"""Random cases of losses and heads."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.random_cases.dice import Dice, labelled
from benchmarks.workloads import fine_tuning, losses
from benchmarks.workloads.spec import (
    DTYPES,
    Floats,
    Function,
    Ids,
    Shape,
    Workload,
    also_checkpointed,
    simple,
    widen,
)

POINTWISE = (
    "squared_error",
    "l2_loss",
    "sigmoid_binary_cross_entropy",
    "binary_cross_entropy",
    "multiclass_cross_entropy",
)


def _plain_cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    reduction: str,
    axis: int = -1,
    label_smoothing: float = 0,
    z_loss: float = 0,
    softcap: float | None = None,
) -> jax.Array:
    logits, counts = widen(logits), labels >= 0
    if softcap:
        logits = softcap * jnp.tanh(logits / softcap)
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, axis % logits.ndim)
    picked = jnp.where(classes == jnp.expand_dims(labels, axis), logits, 0).sum(axis)
    if label_smoothing:
        picked += label_smoothing * (logits.mean(axis) - picked)
    total = jax.nn.logsumexp(logits, axis)
    each = jnp.where(counts, total - picked + z_loss * total**2, 0)
    if reduction == "none":
        return each
    return each.sum() / (jnp.maximum(counts.sum(), 1) if reduction == "mean" else 1)


def _options(dice: Dice) -> dict[str, Any]:
    """A mean over millions of examples would leave a float16 gradient nothing but zeros."""
    reduction = dice.choice(["none", *["sum" if dice.dtype == "f16" else "mean"] * 2])
    return {"reduction": reduction} | dice.options(
        0.3, label_smoothing=0.1, z_loss=1e-4, softcap=30
    )


def _labels(shape: Shape, classes: int, is_half_ignored: bool) -> Ids:
    make = data.half_ignored if is_half_ignored else partial(data.table_ids, skew="uniform")
    return Ids(shape, lambda: make(math.prod(shape), classes).reshape(shape))


def _cross_entropy(dice: Dice, op: str) -> Workload:
    options, shape = _options(dice), dice.shape((2, 300_000))
    if dice.chance(0.3):  # as in segmentation
        options, shape = options | {"axis": 1}, dice.shape((2, 256), (64, 2**18))
    if options == {"reduction": "mean"}:
        return losses.cross_entropy("", *shape, dice.dtype)
    return simple(
        "",
        labelled(op, options),
        partial(jgo.cross_entropy, **options),
        also_checkpointed({"masked": partial(_plain_cross_entropy, **options)}),
        dice.dtype,
        shape,
        _labels((shape[0], *shape[2:]), shape[1], is_half_ignored=False),
        rereads=(options["reduction"] == "none", 0),
    )


def _head_size(dice: Dice) -> tuple[int, int, int]:
    """Rows, the width of one, and classes."""
    hidden = dice.size(16, min(dice.elements**0.5 / 2, 4096))
    classes = dice.size(100, min(dice.elements / hidden, 260_000))
    return max(round(min(2 * dice.elements / classes, dice.elements / hidden)), 2), hidden, classes


def _linear_cross_entropy(dice: Dice, op: str) -> Workload:
    rows, hidden, classes = _head_size(dice)
    options, dtype = _options(dice), DTYPES[dice.dtype]
    how = dice.options(0.4, half_ignored=True, tied=True, bias=True, frozen=True)

    def of_inputs(head: Function) -> Function:
        return lambda x, kernel, labels, bias=None: head(
            x, kernel.T if "tied" in how else kernel, labels, bias=bias
        )

    def whole(x: jax.Array, kernel: jax.Array, labels: jax.Array, bias: Any) -> jax.Array:
        logits = x @ kernel if bias is None else x @ kernel + bias
        return _plain_cross_entropy(logits, labels, **options)

    labels, plain = _labels((rows,), classes, "half_ignored" in how), {"whole": of_inputs(whole)}
    if "half_ignored" in how and options["reduction"] != "none":

        def on_live_rows(x: jax.Array, kernel: jax.Array, given: jax.Array, bias: Any) -> jax.Array:
            return fine_tuning.on_live_rows(partial(whole, bias=bias), labels)(x, kernel, given)

        plain["whole, live rows"] = of_inputs(on_live_rows)
    stored = (classes, hidden) if "tied" in how else (hidden, classes)
    return Workload(
        f"{labelled(op, options | how)} {dice.dtype} {rows} x {hidden} x {classes}",
        "",
        of_inputs(partial(jgo.linear_cross_entropy, **options)),
        plain,
        (
            Floats((rows, hidden), dtype),
            Floats(stored, dtype, hidden**-0.5, has_gradient="frozen" not in how),
            labels,
            *[Floats((classes,), dtype)] * ("bias" in how),
        ),
        rereads=None,
    )


def _other_head(dice: Dice, op: str) -> Workload:
    """All the logits fit at these sizes, and then no loop over chunks is faster."""
    dtype = "bf16" if dice.dtype == "f16" else dice.dtype  # these take means
    head = next(w for w in fine_tuning.of_size(*_head_size(dice), dtype) if w.name.startswith(op))
    return dataclasses.replace(head, plain={"whole": head.plain["whole"]}, reference=None)


def _pointwise(dice: Dice, op: str) -> Workload:
    shape, reduction = dice.shape((1, 2**16)), _options(dice)["reduction"]
    reduce = {"none": lambda each: each, "sum": jnp.sum, "mean": jnp.mean}[reduction]
    has_weights = dice.chance(0.3)

    def ours(predictions: jax.Array, targets: jax.Array, weights: Any = None) -> jax.Array:
        return getattr(jgo, op)(predictions, targets, reduction=reduction, weights=weights)

    def plain(loss: Function, predictions: jax.Array, targets: jax.Array, *weights: Any) -> Any:
        each = loss(widen(predictions), widen(targets))
        if not weights:
            return reduce(each)
        return reduce(each * weights[0]) / (weights[0].mean() if reduction == "mean" else 1)

    per_example = shape[:1] if op == "multiclass_cross_entropy" else (shape[0], 1)
    return simple(
        "",
        labelled(op, {"reduction": reduction} | ({"weights": True} if has_weights else {})),
        ours,
        also_checkpointed({name: partial(plain, f) for name, f in losses.POINTWISE[op].items()}),
        dice.dtype,
        shape,
        Floats(shape, DTYPES[dice.dtype], None, has_gradient=False),
        *[Floats(per_example, np.float32, None, has_gradient=False)] * has_weights,
        scale=None,
        rereads=(reduction == "none", 0),
    )


GENERATORS = {
    _cross_entropy: ("cross_entropy",) * 4,
    _linear_cross_entropy: ("linear_cross_entropy",) * 2,
    _other_head: ("linear_log_probs", "linear_token_loss", "linear_kl_divergence"),
    _pointwise: POINTWISE,
}
