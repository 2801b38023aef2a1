"""The heads' row formulas in jnp: a token's statistics, and the divergence of two rows of logits.

In both, the first of a job's `row_numbers` is the scale: 1 / temperature. A slope is a derivative.

`TOKENS` has the cotangents of `log_prob`, `logsumexp` and `entropy` as three more numbers when it
emits. Its `weighted_sum` is the sum of the exponentials times `shift(row_max) - logits`, and its
`total_weight` is the label's logit, for which `label_weights` must be the scale too.

`DIVERGENCE` has the student in `x` and the teacher in `paired`, and for each two more numbers:
`shift(row_max)`, and the log of the sum of exponentials. Its `weighted_sum` is the divergence. A
class's pull is its probability times the divergence's slope by that probability, and `total_weight`
sums the student's pulls.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import numerics
from jaxgpuops._core.numerics import chain, shift, times
from jaxgpuops._engines.cross_entropy.formulas import capped, is_label
from jaxgpuops._engines.rows import reference
from jaxgpuops._engines.rows.jobs import Job, RowFormula, Stats
from jaxgpuops.extend import LazyModule

_device = LazyModule("jaxgpuops._kernels.heads.formulas")

DIFFERENTIABLE_STATS = ("log_prob", "logsumexp", "entropy")
_LEAST_MIXTURE = 1e-37  # where the mixture is smaller, neither model's term adds anything


@dataclasses.dataclass(frozen=True)
class HeadOptions:
    """The static options of these formulas: the logits' caps, and the divergence's `beta`."""

    softcap: float | None = None
    beta: float = 0.0
    teacher_softcap: float | None = None


def for_teacher(job: Job) -> Job:
    """Returns the job with the teacher's cap in the place of the student's."""
    return job.but(options=dataclasses.replace(job.options, softcap=job.options.teacher_softcap))


def summed(job: Job, terms: jax.Array) -> jax.Array:
    """Sums the terms of each row's real classes, on all the devices that share the row."""
    total = job.masked(terms).sum(job.axis)
    return lax.psum(total, job.split_over) if job.split_over else total


def _scaled(job: Job, x: jax.Array) -> jax.Array:
    return job.masked(capped(job, x) * job.number(0), -jnp.inf)


# A token's statistics.


def shifted_logits(job: Job, row_max: jax.Array) -> jax.Array:
    """Returns the capped and scaled logits, less their row's maximum."""
    return numerics.shifted(_scaled(job, job.x), job.along(row_max))


def _gather_tokens(job: Job) -> Stats:
    logits = _scaled(job, job.x)
    # A chunk has room for its exponentials, which three sums read.
    stats = reference.exponential_stats(job.but(has_room=True), logits, shifted_logits)
    shifted = shifted_logits(job, stats.row_max)
    stats = stats._replace(weighted_sum=-times(jnp.exp(shifted), shifted).sum(job.axis))
    if job.labels is not None and job.x.size:
        picked = jnp.take_along_axis(job.x, job.along(job.labels), job.axis, mode="clip")
        logit = (capped(job, picked) * job.number(0)).squeeze(job.axis)
        stats = stats._replace(total_weight=jnp.where(job.has_column(job.labels), logit, 0))
    if job.formula.finds_argmax:
        column = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim + job.axis)
        is_max = logits == job.along(stats.row_max)
        first = jnp.where(is_max, column, logits.shape[job.axis]).min(job.axis)
        stats = stats._replace(argmax=first)
    return stats


def _rebase_tokens(part: Stats, row_max: jax.Array) -> jax.Array:
    gaps = part.weighted_sum + part.total * (shift(row_max) - shift(part.row_max))
    return times(jnp.exp(part.row_max - shift(row_max)), gaps)


def _slopes(job: Job, stats: Stats) -> dict[str, jax.Array]:
    """Returns the derivative of each token statistic by the scaled logits."""
    shifted = shifted_logits(job, stats.row_max)
    sumexp_minus_one = job.along(stats.defined_sumexp_minus_one)
    terms, inverse = jnp.exp(shifted), 1 / (1 + sumexp_minus_one)
    target = is_label(job).astype(terms.dtype)
    return {
        "log_prob": (target - terms) * inverse + target * (sumexp_minus_one * inverse),
        "logsumexp": terms * inverse,
        "entropy": times(terms, -shifted - job.along(stats.weighted_sum) * inverse) * inverse,
    }


def by_x(job: Job, slopes: jax.Array) -> jax.Array:
    """Turns derivatives by the scaled logits into derivatives by `x`."""
    if (softcap := job.options.softcap) is not None:
        slopes *= 1 - jnp.square(capped(job, job.x) / softcap)
    return job.masked(slopes * job.number(0))


def _by_scale(job: Job, slopes: jax.Array) -> jax.Array:
    """Turns derivatives by the scaled logits into each row's derivative by the scale."""
    return summed(job, times(slopes, capped(job, job.x)))


def scaled_cotangent(job: Job, stats: Stats) -> jax.Array:
    """Returns the cotangent of the scaled logits, from those of the three statistics."""
    slopes = _slopes(job, stats)
    parts = [times(job.number(i), slopes[name]) for i, name in enumerate(DIFFERENTIABLE_STATS, 1)]
    return sum(parts[1:], parts[0])


def gradient_of_x(job: Job, cotangent: jax.Array) -> jax.Array:
    """Returns `x`'s gradient from that of the scaled logits. It is 0 wherever that is."""
    gradient = by_x(job, cotangent)
    return jnp.where((cotangent == 0) & jnp.isnan(gradient), 0, gradient)  # the cap of a NaN


def token_scale_gradient(job: Job, stats: Stats) -> jax.Array:
    """Returns each row's gradient of the scale. Few models learn a temperature, so jnp serves."""
    return _by_scale(job.widened(), scaled_cotangent(job.widened(), stats))


def token_tangent(name: str, _value: jax.Array, job: Job, stats: Stats, tangents: Job) -> Any:
    """Returns the tangent of the statistic `name`, as a rule for `with_tangent`."""
    job = job.but(x=lax.optimization_barrier(job.x))  # as in the sweep
    slopes = _slopes(job, stats)[name]
    by_scale = chain(tangents.number(0).squeeze(job.axis), _by_scale(job, slopes))
    return chain(tangents.x, by_x(job, slopes)).sum(job.axis) + by_scale


def token_stats(job: Job, stats: Stats) -> dict[str, jax.Array]:
    """Returns the fields of `TokenStats` by name; `prediction` only if `stats` has an argmax."""
    log_total = jnp.log1p(stats.defined_sumexp_minus_one)
    values = {
        "log_prob": numerics.shifted(stats.total_weight, stats.row_max) - log_total,
        "logsumexp": stats.logsumexp,
        "entropy": log_total + stats.weighted_sum / stats.total,
    }
    found = {
        name: reference.with_tangent(partial(token_tangent, name), value, job.widened(), stats)
        for name, value in values.items()
    }
    if stats.argmax is None:
        return found
    return found | {"prediction": jnp.where(jnp.isnan(stats.logsumexp), -1, stats.argmax)}


TOKENS = RowFormula(
    _device.TOKENS,
    _gather_tokens,
    lambda job, stats: gradient_of_x(job, scaled_cotangent(job, stats)),
    _rebase_tokens,
    has_weights=True,
    returns_stats=True,
    is_lean=False,
)
PREDICTED_TOKENS = dataclasses.replace(TOKENS, finds_argmax=True)


# The divergence.


class _Side(NamedTuple):
    """The student's or the teacher's values for each class."""

    log_probs: jax.Array
    probs: jax.Array
    pulls: jax.Array

    def slopes(self, job: Job, total_pull: jax.Array) -> jax.Array:
        """Returns the divergence's derivative by this side's scaled logits."""
        return job.masked(self.pulls - self.probs * job.along(total_pull))


def normalisers(stats: Stats) -> list[jax.Array]:
    """Returns the two numbers that `DIVERGENCE` needs of one side, from its `TOKENS` statistics."""
    return [shift(stats.row_max), jnp.log1p(stats.defined_sumexp_minus_one)]


def _sides(job: Job) -> tuple[_Side, _Side, jax.Array]:
    """The student, the teacher, and the terms of their divergence."""
    assert job.paired is not None
    log_student = numerics.shifted(_scaled(job, job.x), job.number(1)) - job.number(2)
    teacher_logits = _scaled(for_teacher(job), job.paired)
    log_teacher = numerics.shifted(teacher_logits, job.number(3)) - job.number(4)
    student, teacher, beta = jnp.exp(log_student), jnp.exp(log_teacher), job.options.beta
    if beta == 0:
        terms = times(teacher, log_teacher - log_student)
        on_student, on_teacher = -teacher, terms
    elif beta == 1:
        terms = times(student, log_student - log_teacher)
        on_student, on_teacher = terms, -student
    else:
        log_mixture = jnp.log(jnp.maximum(beta * teacher + (1 - beta) * student, _LEAST_MIXTURE))
        on_student = (1 - beta) * times(student, log_student - log_mixture)
        on_teacher = beta * times(teacher, log_teacher - log_mixture)
        terms = on_student + on_teacher
    return _Side(log_student, student, on_student), _Side(log_teacher, teacher, on_teacher), terms


def _gather_divergence(job: Job) -> Stats:
    student, _, terms = _sides(job)
    return Stats.of(weighted_sum=terms.sum(job.axis), total_weight=student.pulls.sum(job.axis))


def _divergence_slopes(job: Job, stats: Stats) -> jax.Array:
    return by_x(job, _sides(job)[0].slopes(job, stats.total_weight))


def divergence_by_scale(job: Job) -> jax.Array:
    """Returns the derivative of each row's divergence by the scale.

    Each side's slopes sum to 0, so log-probabilities may stand for its logits.
    """
    student, teacher, _ = _sides(job.widened())
    parts = [
        times(side.slopes(job, summed(job, side.pulls)), side.log_probs)
        for side in (student, teacher)
    ]
    return summed(job, (parts[0] + parts[1]) / job.number(0))


def _divergence_tangent(_value: jax.Array, job: Job, stats: Stats, tangents: Job) -> jax.Array:
    job = job.but(x=lax.optimization_barrier(job.x))  # as in the sweep
    by_scale = chain(tangents.number(0).squeeze(job.axis), divergence_by_scale(job))
    return chain(tangents.x, _divergence_slopes(job, stats)).sum(job.axis) + by_scale


def divergence(job: Job, stats: Stats) -> jax.Array:
    """Returns each row's divergence before its factor; finite wherever that factor is 0."""
    value = reference.with_tangent(_divergence_tangent, stats.weighted_sum, job.widened(), stats)
    return jnp.where((job.row_factors == 0) & ~jnp.isfinite(value), 0, value)


DIVERGENCE = RowFormula(
    _device.DIVERGENCE,
    _gather_divergence,
    lambda job, stats: times(job.along(job.row_factors), _divergence_slopes(job, stats)),
    has_max=False,
    has_weights=True,
    needs_exact_sumexp=False,
    returns_stats=True,
    is_lean=False,
)
