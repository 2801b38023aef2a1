"""The heads of fine-tuning, reinforcement learning and distillation."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxgpuops as jgo
from benchmarks.workloads import heads, losses
from benchmarks.workloads.baselines import widen, with_backward
from benchmarks.workloads.inputs import Floats, Ids, class_labels, matrix
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Variants, Workload

GROUP = "heads"
CLIP, ENTROPY_WEIGHT, ACCURACY_WEIGHT = 0.2, 0.01, 1e-3
TOP_K = 64  # of a teacher's classes that are stored for each token
_HEADS = {
    "whole": heads.on_all_logits,
    "map of checkpoints": heads.mapped,
    "scan custom_vjp": heads.scanned,
}


def _stats(logits: jax.Array, labels: jax.Array) -> jgo.TokenStats:
    """Returns each token's statistics. XLA drops those that are not used."""
    logits = widen(logits)
    total = jax.nn.logsumexp(logits, -1)
    picked = jnp.where(losses.is_label(logits, labels), logits, 0).sum(-1)
    entropy = total - (jnp.exp(logits - total[:, None]) * logits).sum(-1)
    return jgo.TokenStats(picked - total, total, entropy, logits.argmax(-1))


def _variants(of_inputs: Function) -> Variants:
    """Returns `of_inputs(head, *inputs)` for each of `_HEADS`, the ways to run a mean loss."""
    return {name: partial(of_inputs, head) for name, head in _HEADS.items()}


def _with_tokamax(of_log_probs: Function) -> Variants:
    def function(implementation: str, x: jax.Array, kernel: jax.Array, labels: jax.Array) -> Any:
        each = heads.tokamax(implementation, x, kernel, labels.clip(0), "none")
        return of_log_probs(-each, labels)

    return {name: partial(function, chosen) for name, chosen in heads.TOKAMAX.items()}


def _answers_only(head: Function, x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return -jnp.where(labels >= 0, _stats(logits, labels).log_prob, 0).mean()

    return head(loss, x, kernel, labels) * len(labels) / (labels >= 0).sum()


def _optax_ignoring(logits: jax.Array, labels: jax.Array) -> jax.Array:
    each = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
    return widen(each).mean(where=labels >= 0)


_BY_HAND = losses.by_hand(-1, losses.is_label, partial(losses.gathered, mode="clip"), ignores=True)
# The fastest variants of the plain head, with a mask for the labels that are ignored.
IGNORING: Variants = {
    "optax": partial(heads.on_all_logits, _optax_ignoring),
    "online custom_vjp": partial(heads.on_all_logits, _BY_HAND["online custom_vjp"]),
}


def on_live_rows(head: Function, labels: Ids) -> Function:
    """Returns a head that gathers the rows whose labels count, and runs `head` on those alone.

    JAX needs a static bound on their number. This takes the tightest one for `labels`, rounded up
    to the multiple of 8 that matrix products want. Our heads need no bound.
    """

    def gathered(x: jax.Array, kernel: jax.Array, given: jax.Array, **bias: Any) -> jax.Array:
        bound = -(-int((labels.make() >= 0).sum()) // 8) * 8
        [live] = jnp.nonzero(given >= 0, size=bound, fill_value=len(x))
        options: Any = dict(mode="fill", indices_are_sorted=True, unique_indices=True)
        rows = x.at[live].get(fill_value=0, **options)
        return head(rows, kernel, given.at[live].get(fill_value=-1, **options), **bias)

    return gathered


def _metrics(stats: jgo.TokenStats, labels: jax.Array) -> jax.Array:
    """Returns the entropy and the accuracy, which join the loss only so that they are computed."""
    shown = ENTROPY_WEIGHT * stats.entropy + ACCURACY_WEIGHT * (stats.prediction == labels)
    return jax.lax.stop_gradient(shown.mean())


def _with_metrics(logits: jax.Array, labels: jax.Array) -> jax.Array:
    stats = _stats(logits, labels)
    return _metrics(stats, labels) - stats.log_prob.mean()


def _ours_with_metrics(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    loss, stats = jgo.linear_cross_entropy(x, kernel, labels, reduction="mean", return_stats=True)
    return loss + _metrics(stats, labels)


def _grpo(stats: jgo.TokenStats, advantage: jax.Array) -> jax.Array:
    ratio = jnp.exp(stats.log_prob - jax.lax.stop_gradient(stats.log_prob))  # on policy
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return -gain - ENTROPY_WEIGHT * stats.entropy


def _policy(head: Function, x: jax.Array, kernel: jax.Array, *per_row: jax.Array) -> jax.Array:
    return head(lambda z, row: _grpo(_stats(z, row[0]), row[1]).mean(), x, kernel, per_row)


def _distilled(
    head: Function, x: jax.Array, kernel: jax.Array, teacher_x: jax.Array, teacher_kernel: jax.Array
) -> jax.Array:
    def loss(logits: jax.Array, rows: jax.Array) -> jax.Array:
        student, teacher = (jax.nn.log_softmax(widen(z)) for z in (logits, rows @ teacher_kernel))
        return (jnp.exp(teacher) * (teacher - student)).sum(-1).mean()

    return head(loss, x, kernel, teacher_x)


def _against_top_k(log_probs: jax.Array, teacher_logits: jax.Array) -> jax.Array:
    return -(jax.nn.softmax(teacher_logits) * log_probs).sum(-1)


def _from_top_k(head: Function, x: jax.Array, kernel: jax.Array, *stored: jax.Array) -> jax.Array:
    def loss(logits: jax.Array, rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        total = jax.nn.logsumexp(widen(logits), -1, keepdims=True)
        picked = jnp.take_along_axis(logits, rows[0], -1, mode="clip")
        return _against_top_k(picked - total, rows[1]).mean()

    return head(loss, x, kernel, stored)


def _ours_from_top_k(*inputs: jax.Array) -> jax.Array:
    def loss(stats: jgo.TokenStats, teacher_logits: jax.Array) -> jax.Array:
        return _against_top_k(stats.log_prob, teacher_logits)

    return jgo.linear_token_loss(loss, *inputs, reduction="mean")[0]


def _our_log_probs(*inputs: jax.Array) -> jax.Array:
    return jgo.linear_log_probs(*inputs).log_prob


def _log_probs(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    return _stats(x @ kernel, labels).log_prob


def _map_rows(wrap: Function, x: jax.Array, kernel: jax.Array, labels: jax.Array) -> Any:
    """Applies `wrap` to the log-probability of one row, and maps that over chunks of rows."""
    of_row = wrap(lambda x, label: _log_probs(x[None], kernel, label[None])[0])
    size = min(heads.CHUNK_ROWS, len(x) // 2)
    return jax.lax.map(lambda row: of_row(*row), (x, labels), batch_size=size)


def _frozen_log_probs(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    """Takes each row's gradient while it has the logits, which a frozen kernel allows."""

    def backward(slopes: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None, None]:
        return (cotangent[:, None] * slopes).astype(slopes.dtype), None, None

    return with_backward(partial(_map_rows, jax.value_and_grad), backward)(x, kernel, labels)


def of_size(rows: int, hidden: int, classes: int, dtype: str) -> list[Workload]:
    x, kernel = Floats((rows, hidden), dtype), matrix(dtype, hidden, classes)
    teacher = [dataclasses.replace(part, has_gradient=False) for part in (x, kernel)]
    labels, half_ignored = (class_labels((rows,), classes, ignores) for ignores in (False, True))
    log_probs = {"whole": _log_probs, "map of checkpoints": partial(_map_rows, jax.checkpoint)}
    trained = log_probs | _with_tokamax(lambda log_probs, _: log_probs)
    frozen = log_probs | {"map custom_vjp": _frozen_log_probs}

    def workload(
        name: str,
        peer: str | None,
        ours: Function,
        plain: Variants,
        *rest: Any,
        kernel: Any = kernel,
    ) -> Workload:
        of_peer = dict(op="head", kind=peer, shape=[rows, hidden, classes], dtype=dtype)
        return Workload(
            f"{name}, {dtype} {rows} x {hidden} x {classes}",
            GROUP,
            ours,
            plain,
            (x, kernel, *rest),
            reference=plain["map of checkpoints"],
            peer=of_peer if peer else None,
        )

    return [
        workload(
            "linear_cross_entropy, half ignored",
            "half ignored",
            partial(jgo.linear_cross_entropy, reduction="mean"),
            _variants(_answers_only)
            | IGNORING
            | {f"{name}, live rows": on_live_rows(f, half_ignored) for name, f in IGNORING.items()}
            | _with_tokamax(lambda p, y: -p.mean(where=y >= 0)),
            half_ignored,
        ),
        workload(
            "linear_cross_entropy, with metrics",
            "metrics",
            _ours_with_metrics,
            _variants(lambda head, *inputs: head(_with_metrics, *inputs)),
            labels,
        ),
        workload("linear_log_probs", "log_probs", _our_log_probs, trained, labels),
        workload(
            "linear_token_loss, GRPO with an entropy bonus",
            "grpo",
            lambda *inputs: jgo.linear_token_loss(_grpo, *inputs, reduction="mean")[0],
            _variants(_policy),
            labels,
            Floats((rows,), "f32", has_gradient=False),
        ),
        workload(
            "linear_kl_divergence",
            "distillation",
            partial(jgo.linear_kl_divergence, reduction="mean"),
            _variants(_distilled),
            *teacher,
        ),
        workload(
            "linear_log_probs, frozen kernel",
            None,
            _our_log_probs,
            frozen,
            labels,
            kernel=teacher[1],
        ),
        workload(
            f"linear_token_loss, a teacher's top {TOP_K}",
            None,
            _ours_from_top_k,
            _variants(_from_top_k),
            class_labels((rows, TOP_K), classes),
            Floats((rows, TOP_K), "f32", has_gradient=False),
        ),
    ]


def workloads(scale: Scale) -> list[Workload]:
    return of_size(*heads.size_at(scale), scale.half)
