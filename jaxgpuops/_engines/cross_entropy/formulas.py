"""The row formulas of cross-entropy, and the loss and gradients that follow from its statistics.

In the job, `x` holds the logits, `paired` the dense targets if there are any, and `column_weights`
the class weights. `row_numbers`, if given, has one number for each row, which multiplies `z_loss`.

A row's `weighted_sum` is `sum(target * (shift(row_max) - logits))`, and its `total_weight` is
`sum(target)`. So its loss is `weighted_sum + total_weight * log1p(sumexp_minus_one)`, plus the
z-loss. A slope is a derivative of that loss. A void example has no weight and no finite loss.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import numerics
from jaxgpuops._core.arguments import wide, widen
from jaxgpuops._core.numerics import chain, shift, times
from jaxgpuops._engines.fast_value import with_fast_value
from jaxgpuops._engines.rows import Backend, reference
from jaxgpuops._engines.rows.jobs import Job, RowFormula, Stats
from jaxgpuops.extend import LazyModule

_device = LazyModule("jaxgpuops._kernels.cross_entropy.formulas")


@dataclasses.dataclass(frozen=True)
class LossOptions:
    """The static options of a cross-entropy, as `example_weights.options` has checked them."""

    classes: int  # on all devices together
    smoothing: float
    z_loss: float
    softcap: float | None

    @property
    def uniform(self) -> float:
        """The share of the target that smoothing gives each class."""
        return self.smoothing / self.classes


def capped(job: Job, x: jax.Array) -> jax.Array:
    """Returns `x` in float32 or wider, as `softcap * tanh(x / softcap)` if the job has a cap."""
    softcap = job.options.softcap
    return widen(x) if softcap is None else softcap * jnp.tanh(widen(x) / softcap)


def _logits(job: Job) -> jax.Array:
    return job.masked(capped(job, job.x), -jnp.inf)


def _shifted(job: Job, row_max: jax.Array) -> jax.Array:
    if job.options.softcap is None:  # the sweep has seen to the rounding of x itself
        return _logits(job) - job.along(shift(row_max))
    return numerics.shifted(_logits(job), job.along(row_max))


def _class_weights(job: Job) -> jax.Array:
    if job.column_weights is None:
        return jnp.ones((), wide(job.x.dtype))
    is_shielded = job.column_weights.ndim > 1
    return job.column_weights if is_shielded else job.across(job.column_weights)


def _z_loss(job: Job) -> Any:
    """Returns the coefficient of the z-loss: a constant, or one value for each row."""
    return job.options.z_loss * (1 if job.row_numbers is None else job.row_numbers[..., 0])


def _has_soft_target(job: Job) -> bool:
    return job.paired is not None or job.options.smoothing > 0


def _smoothed(job: Job) -> jax.Array:
    """The target distribution before class weights, less an integer label's own share."""
    dtype = wide(job.x.dtype)
    dense = jnp.zeros_like(job.x, dtype) if job.paired is None else job.paired.astype(dtype)
    return dense * (1 - job.options.smoothing) + job.options.uniform


def is_label(job: Job) -> jax.Array:
    """Returns a mask of `x`'s shape that is true in the column of each row's label."""
    column = lax.broadcasted_iota(jnp.int32, job.x.shape, job.x.ndim + job.axis)
    return column == job.along(job.labels)


def _surprise(job: Job, stats: Stats) -> jax.Array:
    """Minus the log-probability of every class."""
    shifted = numerics.shifted(_logits(job), job.along(stats.row_max))
    return job.along(jnp.log1p(stats.defined_sumexp_minus_one)) - shifted


def _has_labels(job: Job) -> bool:
    return job.labels is not None and job.x.size != 0


def _label_gap(job: Job, row_max: jax.Array) -> jax.Array:
    """How far the label's logit is below the row's maximum."""
    picked = jnp.take_along_axis(job.x, job.along(job.labels), job.axis, mode="clip")
    return -numerics.shifted(capped(job, picked).squeeze(job.axis), row_max)


def _terms_apart(job: Job, row_max: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The exponential of each row's label, and the others with 0 in its place."""
    own = jnp.where(job.has_column(job.labels), jnp.exp(-_label_gap(job, row_max)), 0)
    return own, jnp.where(is_label(job), 0, jnp.exp(_shifted(job, row_max)))


def _exponential_stats(job: Job) -> Stats:
    """Returns the `row_max` and `sumexp_minus_one` of the logits.

    A hard label's loss is near 0 only if its logit is the maximum. So one sum, which leaves the
    label's term out, is exact enough.
    """
    if _has_soft_target(job) or not _has_labels(job) or not job.has_room:
        return reference.exponential_stats(job, _logits(job), _shifted)
    row_max = reference.max_of(job, _logits(job))
    own, others = _terms_apart(job, row_max)
    return Stats.of(row_max=row_max, sumexp_minus_one=others.sum(job.axis) + (own - 1))


def _gather(job: Job) -> Stats:
    stats = _exponential_stats(job)
    row_max, shifted = stats.row_max, _shifted(job, stats.row_max)
    weighted_sum = total_weight = jnp.zeros_like(row_max)
    is_even = job.paired is None and job.column_weights is None and job.where is None
    if _has_soft_target(job) and is_even and job.options.softcap is None:
        # A CPU would store a difference that this sum shared with the exponentials.
        distances = job.x + job.along(-shift(row_max))
        weighted_sum = -job.options.uniform * distances.sum(job.axis)
        total_weight += job.options.uniform * jnp.asarray(job.x.shape[job.axis], row_max.dtype)
    elif _has_soft_target(job):
        target = job.masked(_smoothed(job) * _class_weights(job))
        weighted_sum, total_weight = times(target, -shifted).sum(job.axis), target.sum(job.axis)
    if _has_labels(job) and job.label_weights is not None:
        share, gap = (
            jnp.where(job.has_column(job.labels), job.label_weights, 0),
            _label_gap(job, row_max),
        )
        weighted_sum, total_weight = weighted_sum + times(share, gap), total_weight + share
    return stats._replace(weighted_sum=weighted_sum, total_weight=total_weight)


def _rebase(part: Stats, row_max: jax.Array) -> jax.Array:
    return part.weighted_sum + part.total_weight * (shift(row_max) - shift(part.row_max))


def _logit_slopes(job: Job, stats: Stats) -> jax.Array:
    """Returns `total_weight * softmax - target`, with the terms of the z-loss and the cap.

    In this form the two do not cancel where one class dominates.
    """
    options = job.options
    sumexp_minus_one = job.along(stats.defined_sumexp_minus_one)
    weight = job.along(stats.total_weight)
    scale = 1 / (1 + sumexp_minus_one)

    def of_terms(terms: jax.Array, target: Any) -> jax.Array:
        slopes = terms * (weight * scale)
        if target is not None:
            slopes = (terms * weight - target) * scale - target * (sumexp_minus_one * scale)
        if options.z_loss:
            slopes += terms * (job.along(2 * _z_loss(job) * stats.logsumexp) * scale)
        return slopes

    if _has_labels(job) and not _has_soft_target(job):
        own, others = _terms_apart(job, stats.row_max)
        of_label = of_terms(job.along(own), job.along(job.label_weights))
        slopes = jnp.where(is_label(job), of_label, of_terms(others, None))
    else:
        target = _smoothed(job) * _class_weights(job)
        if job.labels is not None:
            target += jnp.where(is_label(job), job.along(job.label_weights), 0)
        slopes = of_terms(jnp.exp(_shifted(job, stats.row_max)), target)
    if options.softcap is not None:
        slopes *= 1 - jnp.square(capped(job, job.x) / options.softcap)
    return job.masked(slopes)


def _target_slopes(job: Job, stats: Stats) -> jax.Array:
    return times(_class_weights(job) * (1 - job.options.smoothing), _surprise(job, stats))


CROSS_ENTROPY = RowFormula(
    _device.CROSS_ENTROPY,
    _gather,
    lambda job, stats: times(job.along(job.row_factors), _logit_slopes(job, stats)),
    _rebase,
    has_weights=True,
    returns_stats=True,
    is_lean=False,
)
TARGET_GRADIENT = dataclasses.replace(
    CROSS_ENTROPY,
    device_code=_device.TARGET_GRADIENT,
    emit=lambda job, stats: times(job.along(job.row_factors), _target_slopes(job, stats)),
)


def _loss(job: Job, stats: Stats) -> jax.Array:
    loss = stats.weighted_sum + stats.total_weight * jnp.log1p(stats.defined_sumexp_minus_one)
    return loss + _z_loss(job) * jnp.square(stats.logsumexp) if job.options.z_loss else loss


def _loss_tangent(_loss: jax.Array, job: Job, stats: Stats, tangents: Job) -> jax.Array:
    job = job.but(x=lax.optimization_barrier(job.x))  # as in the sweep
    parts = chain(tangents.x, _logit_slopes(job, stats))
    if tangents.paired is not None:
        parts += chain(tangents.paired, _target_slopes(job, stats))
    if job.column_weights is not None and _has_soft_target(job):
        parts += chain(_class_weights(tangents), times(_smoothed(job), _surprise(job, stats)))
    tangent = parts.sum(job.axis)
    if tangents.label_weights is not None:
        tangent += chain(tangents.label_weights, _of_label(job, _surprise(job, stats)))
    if tangents.row_numbers is not None:
        tangent += chain(_z_loss(tangents), jnp.square(stats.logsumexp))
    return tangent


def _of_label(job: Job, values: jax.Array) -> jax.Array:
    """Returns each row's entry of `values` at its label, from whichever device holds it."""
    picked = jnp.where(is_label(job), values, 0).sum(job.axis)
    return lax.psum(picked, job.split_over) if job.split_over else picked


def _is_void(job: Job, loss: jax.Array) -> jax.Array:
    """Which examples have no weight and no finite loss. All their derivatives are 0."""
    return (job.row_factors == 0) & ~jnp.isfinite(loss)


def unweighted_loss(job: Job, stats: Stats) -> jax.Array:
    """Each example's loss before its factor; finite wherever that factor is 0."""
    loss = reference.with_tangent(_loss_tangent, _loss(job, stats), job.widened(), stats)
    return jnp.where(_is_void(job, loss), 0, loss)


def shielded(backend: Backend, job: Job) -> Job:
    """Returns `job` with the void examples cut out of a pass's derivatives, so they make no NaN.

    No value changes, so XLA drops all this from the pass itself.
    """
    if not backend.is_differentiated or job.split_over:  # JAX differentiates only whole rows
        return job
    fixed = lax.stop_gradient(job)
    is_void = _is_void(fixed, _loss(fixed, reference.sweep(fixed, emits=False)[0]))

    def cut(array: Any, flags: jax.Array) -> Any:
        if array is None:
            return None
        held = jnp.where(flags, lax.stop_gradient(array), array)
        return with_fast_value(held, jnp.broadcast_to(array, held.shape))

    # The examples share the class weights, so each gets a copy that can be cut off.
    class_weights = None if job.column_weights is None else _class_weights(job)
    return job.but(
        x=cut(job.x, job.along(is_void)),
        column_weights=cut(class_weights, job.along(is_void)),
        paired=cut(job.paired, job.along(is_void)),
        label_weights=cut(job.label_weights, is_void),
        row_factors=cut(job.row_factors, is_void),
        row_numbers=cut(job.row_numbers, is_void[..., None]),
    )


def weight_gradients(job: Job, stats: Stats) -> dict[str, jax.Array]:
    """The gradients of `shares` and `class_weights`. Few models learn them, so jnp serves."""
    slopes = times(job.along(job.row_factors), _surprise(job, stats))
    gradients = {}
    if job.labels is not None:
        gradients["shares"] = _of_label(job, slopes)
    if job.column_weights is not None:
        per_class = jnp.moveaxis(times(_smoothed(job), job.masked(slopes)), job.axis, -1)
        gradients["class_weights"] = per_class.sum(tuple(range(per_class.ndim - 1)))
    return gradients
