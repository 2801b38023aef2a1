"""Random cases of losses and heads."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.random_cases.dice import Dice, labelled
from benchmarks.workloads import fine_tuning, losses
from benchmarks.workloads.baselines import also_checkpointed, widen
from benchmarks.workloads.inputs import Floats, class_labels
from benchmarks.workloads.spec import Function, Workload, of_op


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


def _cross_entropy(dice: Dice, op: str) -> Workload:
    options, shape = _options(dice), dice.shape((2, 300_000))
    if dice.chance(0.3):  # as in segmentation
        options, shape = options | {"axis": 1}, dice.shape((2, 256), (64, 2**18))
    if options == {"reduction": "mean"}:
        return losses.cross_entropy("", *shape, dice.dtype)
    return of_op(
        "",
        labelled(op, options),
        partial(jgo.cross_entropy, **options),
        also_checkpointed({"masked": partial(_plain_cross_entropy, **options)}),
        dice.dtype,
        shape,
        class_labels((shape[0], *shape[2:]), shape[1]),
        rereads=(options["reduction"] == "none", 0),
    )


def _head_size(dice: Dice) -> tuple[int, int, int]:
    """Rows, the width of one, and classes."""
    hidden = dice.size(16, min(dice.elements**0.5 / 2, 4096))
    classes = dice.size(100, min(dice.elements / hidden, 260_000))
    return max(round(min(2 * dice.elements / classes, dice.elements / hidden)), 2), hidden, classes


def _linear_cross_entropy(dice: Dice, op: str) -> Workload:
    rows, hidden, classes = _head_size(dice)
    options, dtype = _options(dice), dice.dtype
    how = dice.options(0.4, half_ignored=True, tied=True, bias=True, frozen=True)

    def of_inputs(head: Function, x: Any, kernel: Any, labels: Any, bias: Any = None) -> Any:
        return head(x, kernel.T if "tied" in how else kernel, labels, bias=bias)

    def whole(x: jax.Array, kernel: jax.Array, labels: jax.Array, bias: Any) -> jax.Array:
        logits = x @ kernel if bias is None else x @ kernel + bias
        return _plain_cross_entropy(logits, labels, **options)

    labels, plain = class_labels((rows,), classes, "half_ignored" in how), {"whole": whole}
    if "half_ignored" in how and options["reduction"] != "none":
        plain["whole, live rows"] = fine_tuning.on_live_rows(whole, labels)
    stored = (classes, hidden) if "tied" in how else (hidden, classes)
    return Workload(
        f"{labelled(op, options | how)} {dice.dtype} {rows} x {hidden} x {classes}",
        "",
        partial(jgo.linear_cross_entropy, **options),
        plain,
        (
            Floats((rows, hidden), dtype),
            Floats(stored, dtype, hidden**-0.5, has_gradient="frozen" not in how),
            labels,
            *[Floats((classes,), dtype)] * ("bias" in how),
        ),
    ).inside(of_inputs)


def _other_head(dice: Dice, op: str) -> Workload:
    """All the logits fit at these sizes, and then no loop over chunks is faster."""
    dtype = dice.wide_range_dtype  # these take means
    head = next(w for w in fine_tuning.of_size(*_head_size(dice), dtype) if w.name.startswith(op))
    return dataclasses.replace(head, plain={"whole": head.plain["whole"]}, reference=None)


def _pointwise(dice: Dice, op: str) -> Workload:
    shape, reduction = dice.shape((1, 2**16)), _options(dice)["reduction"]
    weighted = dice.options(0.3, weights=True)
    label = labelled(op, {"reduction": reduction} | weighted)
    made = losses.pointwise("", op, shape, dice.dtype, reduction, bool(weighted))
    return dataclasses.replace(made, name=f"{label} {dice.dtype}{list(shape)}")


GENERATORS = {
    _cross_entropy: ("cross_entropy",) * 4,
    _linear_cross_entropy: ("linear_cross_entropy",) * 2,
    _other_head: ("linear_log_probs", "linear_token_loss", "linear_kl_divergence"),
    _pointwise: tuple(losses.POINTWISE),
}
