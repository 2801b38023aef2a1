"""The log-softmax of the sequence losses' logits and its gradient, as a formula of the row engine.

Two arcs leave a transducer's node: the blank, and the next label. Their scores are log-softmaxes,
and `gradient` is that of minus their weighted sum. In its job, `row_factors` is the blank's weight,
`label_weights` the label's, and `column_weights` a bias that is added to `x`.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import shift
from jaxgpuops._engines.rows import reference
from jaxgpuops._engines.rows.jobs import Job, RowFormula, Stats, Sweep
from jaxgpuops.extend import LazyModule

_device = LazyModule("jaxgpuops._kernels.lattices.formulas")


@dataclasses.dataclass(frozen=True)
class ArcOptions:
    """The formula's static options."""

    blank: int
    has_bias: bool


def _logits(job: Job) -> jax.Array:
    return job.x if job.column_weights is None else job.x + job.column_weights


def _shifted(job: Job, row_max: jax.Array) -> jax.Array:
    return _logits(job) - job.along(shift(row_max))


def _gather(job: Job) -> Stats:
    return reference.exponential_stats(job, _logits(job), _shifted)


def _gradient(job: Job, stats: Stats) -> jax.Array:
    column, of_blank = jnp.arange(job.x.shape[-1]), job.along(job.row_factors)
    target, weight = jnp.where(column == job.options.blank, of_blank, 0), of_blank
    is_idle = of_blank == 0
    if job.labels is not None:
        of_label = job.along(job.label_weights)
        target += jnp.where(column == job.along(job.labels), of_label, 0)
        weight, is_idle = weight + of_label, is_idle & (of_label == 0)
    terms = jnp.exp(_shifted(job, stats.row_max))
    rest = job.along(stats.defined_sumexp_minus_one)
    gradient = ((terms * weight - target) - target * rest) * (1 / (1 + rest))
    return jnp.where(is_idle & jnp.isnan(gradient), 0, gradient)


ARCS = RowFormula(_device.ARCS, _gather, _gradient, returns_stats=True, is_lean=False)


def job_of(logits: jax.Array, blank: int, bias: jax.Array | None = None, **fields: Any) -> Job:
    """Returns the job for rows of `logits + bias`."""
    options = ArcOptions(blank, has_bias=bias is not None)
    return Job(logits, ARCS, -1, column_weights=bias, options=options, **fields)


def log_totals(stats: Stats) -> jax.Array:
    """Returns each row's logsumexp less its maximum."""
    return jnp.log1p(stats.defined_sumexp_minus_one)


def arc_scores(job: Job, stats: Stats, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the log-probability of each row's blank, and that of its label."""
    of_blank = widen(job.x[..., job.options.blank])
    of_label = widen(jnp.take_along_axis(job.x, labels[..., None], -1, mode="clip")[..., 0])
    if (bias := job.column_weights) is not None:
        of_blank += bias[job.options.blank]
        of_label += jnp.take(bias, labels, mode="clip")
    row_max, log_total = stats.row_max, log_totals(stats)
    return (of_blank - row_max) - log_total, (of_label - row_max) - log_total


def gradient(
    sweep: Sweep,
    job: Job,
    labels: jax.Array,
    weights: tuple[jax.Array, jax.Array],
    stats: Stats | None = None,
) -> jax.Array:
    """Returns the logits' gradient, from the `weights` of each row's blank and label.

    A row whose weights are both 0 gets 0, whatever it holds.
    """
    job = job.but(labels=labels, row_factors=weights[0], label_weights=weights[1])
    _, emitted = sweep(job, stats)
    assert emitted is not None
    return emitted
