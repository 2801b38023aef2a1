"""The row formulas of softmax, log-softmax and logsumexp, and of their gradients."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import chain, shift, times
from jaxgpuops._engines.rows import reference
from jaxgpuops._engines.rows.jobs import Formula, Job, Stats
from jaxgpuops.extend import LazyModule

_device = LazyModule("jaxgpuops._kernels.softmax.formulas")

_NEAR_ZERO = 1.0
_SERIES_RANGE = 1 / 16  # within which four terms give a float32 expm1


@dataclasses.dataclass(frozen=True)
class SavedSoftmax:
    """The options of softmax's gradient, whose `x` is softmax's result."""

    was_masked: bool  # so its zeros must cancel any cotangent
    is_rounded: bool  # too coarse to be taken to sum to 1


def _shifted(job: Job, row_max: jax.Array) -> jax.Array:
    return job.masked(job.x, -jnp.inf) - job.along(shift(row_max))


def _gather_exponentials(job: Job) -> Stats:
    return reference.exponential_stats(job, job.masked(job.x, -jnp.inf), _shifted)


def _is_plain(job: Job) -> bool:
    """Whether rows are whole and unmasked. An infinite peak then makes its softmax NaN anyway."""
    return job.where is None and not job.split_over


def _below(job: Job, row_max: jax.Array) -> jax.Array:
    """With no `where`, a CPU takes the peak and the exponentials in one pass."""
    return job.x - job.along(row_max)


def _gather_softmax(job: Job) -> Stats:
    if _is_plain(job):
        return reference.exponential_stats(job, job.x, _below)
    return _gather_exponentials(job)


def _gather_logsumexp(job: Job) -> Stats:
    """The excess shows in the result only if the peak is near 0, on this device or on another."""
    matters = None if job.split_over else lambda row_max: jnp.abs(row_max) < _NEAR_ZERO
    return reference.exponential_stats(job, job.masked(job.x, -jnp.inf), _shifted, matters)


def _sumexp_minus_one(job: Job, stats: Stats) -> jax.Array:
    """The excess to divide by. A row that is all masked gets 0, so that it makes no NaN."""
    sumexp_minus_one = job.along(stats.defined_sumexp_minus_one)
    if job.where is None:
        return sumexp_minus_one
    return jnp.where(job.where.any(job.axis, keepdims=True), sumexp_minus_one, 0)


def _cotangent(job: Job) -> jax.Array:
    assert job.paired is not None
    return job.masked(job.paired)


def _softmax(job: Job, stats: Stats) -> jax.Array:
    if _is_plain(job):
        y = jnp.exp(_below(job, stats.row_max)) / job.along(stats.total)
    else:
        y = jnp.exp(_shifted(job, stats.row_max)) / (1 + _sumexp_minus_one(job, stats))
    return reference.with_tangent(_softmax_tangent, job.masked(y), job, stats)


def _softmax_tangent(y: jax.Array, job: Job, _stats: Stats, tangents: Job) -> jax.Array:
    dx = job.masked(tangents.x)
    return job.masked(chain(dx - job.along(chain(dx, y).sum(job.axis)), y))


def _times_softmax(job: Job, value: jax.Array) -> jax.Array:
    return times(job.x, value) if job.options.was_masked else job.x * value


def _gather_softmax_gradient(job: Job) -> Stats:
    """The weights are softmax's result, and the values are the cotangent."""
    y, dy = job.masked(job.x), _cotangent(job)
    weighted_sum = _times_softmax(job.but(x=y), dy).sum(job.axis)
    is_nan, fixed, like = lax.stop_gradient((jnp.isnan(weighted_sum), dy, weighted_sum))
    is_idle = reference.if_any(is_nan, lambda: jnp.abs(fixed).sum(job.axis), like) == 0
    weighted_sum = jnp.where(is_idle & is_nan, 0, weighted_sum)
    if job.options.is_rounded:
        total_weight = y.sum(job.axis)
    else:
        total_weight = jnp.ones_like(weighted_sum) / lax.axis_size(job.split_over)
    unused = jnp.zeros_like(weighted_sum)
    return Stats(unused, unused, weighted_sum, total_weight)


def _softmax_gradient(job: Job, stats: Stats) -> jax.Array:
    mean = stats.weighted_sum / jnp.where(stats.total_weight > 0, stats.total_weight, 1)
    is_void = job.along(mean == 0) & jnp.isnan(job.x)  # a row of NaN, and no cotangent
    return _times_softmax(
        job.but(x=jnp.where(is_void, 0, job.x)), _cotangent(job) - job.along(mean)
    )


def _gather_recomputed_gradient(job: Job) -> Stats:
    """The weights are the exponentials. `total_weight` tells only if there is any cotangent."""
    stats, dy = _gather_exponentials(job), _cotangent(job)
    weighted_sum = times(dy, jnp.exp(_shifted(job, stats.row_max))).sum(job.axis)
    return stats._replace(weighted_sum=weighted_sum, total_weight=jnp.abs(dy).sum(job.axis))


def _rebase_exponentials(part: Stats, row_max: jax.Array) -> jax.Array:
    return times(part.weighted_sum, jnp.exp(part.row_max - shift(row_max)))


def _recomputed_gradient(job: Job, stats: Stats) -> jax.Array:
    terms, sumexp_minus_one = _terms_and_sumexp(job, stats)
    terms = jnp.where(job.along(stats.total_weight == 0) & jnp.isnan(terms), 0, terms)
    mean = job.along(stats.weighted_sum) / (1 + sumexp_minus_one)
    return job.masked(terms / (1 + sumexp_minus_one) * (_cotangent(job) - mean))


def _log_softmax(job: Job, stats: Stats) -> jax.Array:
    y = _shifted(job, stats.row_max) - jnp.log1p(_sumexp_minus_one(job, stats))
    return reference.with_tangent(_log_softmax_tangent, job.masked(y, -jnp.inf), job, stats)


def _terms_and_sumexp(job: Job, stats: Stats) -> tuple[jax.Array, jax.Array]:
    """The exponentials and their excess. Where a row is bad, only the former show it, as NaN."""
    sumexp_minus_one = _sumexp_minus_one(job, stats)
    is_good = sumexp_minus_one > -1
    terms = jnp.exp(_shifted(job, stats.row_max)) * jnp.where(is_good, 1, jnp.nan)
    return job.masked(terms), jnp.where(is_good, sumexp_minus_one, 0)


def _log_softmax_tangent(_y: jax.Array, job: Job, stats: Stats, tangents: Job) -> jax.Array:
    dx, (terms, sumexp_minus_one) = job.masked(tangents.x), _terms_and_sumexp(job, stats)
    scaled = dx * (1 / (1 + sumexp_minus_one))
    centred = scaled - job.along(chain(scaled, terms).sum(job.axis))
    return job.masked(centred + dx * (sumexp_minus_one / (1 + sumexp_minus_one)))


def _gather_log_softmax_gradient(job: Job) -> Stats:
    """The weights are the cotangent."""
    return _gather_exponentials(job)._replace(total_weight=_cotangent(job).sum(job.axis))


def _log_softmax_gradient(job: Job, stats: Stats) -> jax.Array:
    dy, (terms, sumexp_minus_one) = _cotangent(job), _terms_and_sumexp(job, stats)
    centred = dy - times(job.along(stats.total_weight), terms)
    return job.masked(
        centred * (1 / (1 + sumexp_minus_one)) + dy * (sumexp_minus_one / (1 + sumexp_minus_one))
    )


def _gather_cotangent(job: Job) -> Stats:
    total_weight = _cotangent(job).sum(job.axis)
    unused = jnp.zeros_like(total_weight)
    return Stats(unused, unused, unused, total_weight)


def _gradient_from_logs(job: Job, stats: Stats) -> jax.Array:
    """`dy - total * exp(y)`. Near a lone peak the 1 in `exp(y)` is taken off `dy` first."""
    y, dy, total = job.x, _cotangent(job), job.along(stats.total_weight)
    is_near = y > -_SERIES_RANGE
    rest = jnp.where(is_near, _small_expm1(jnp.where(is_near, y, 0)), jnp.exp(y))
    return job.masked(jnp.where(is_near, dy - total, dy) - times(total, rest))


def _small_expm1(y: jax.Array) -> jax.Array:
    if y.dtype == jnp.float64:
        return jnp.expm1(y)
    return y * (1 + y * (1 / 2 + y * (1 / 6 + y * (1 / 24))))


def _probabilities(job: Job, stats: Stats) -> jax.Array:
    return jnp.exp(_shifted(job, stats.row_max)) * job.along(1 / stats.total)


def _logsumexp_gradient(job: Job, stats: Stats) -> jax.Array:
    return times(widen(job.along(job.row_factors)), _probabilities(job, stats))


def _logsumexp_tangent(_value: jax.Array, job: Job, stats: Stats, tangents: Job) -> jax.Array:
    slopes = _probabilities(job.but(x=lax.optimization_barrier(job.x)), stats)
    return chain(tangents.x, slopes).sum(job.axis)


def logsumexp(job: Job, stats: Stats) -> jax.Array:
    return reference.with_tangent(_logsumexp_tangent, stats.logsumexp, job.widened(), stats)


SOFTMAX = Formula(_device.SOFTMAX, _gather_softmax, _softmax, needs_exact_sumexp=False)
SOFTMAX_GRADIENT = Formula(
    _device.SOFTMAX_GRADIENT,
    _gather_softmax_gradient,
    _softmax_gradient,
    has_max=False,
    has_weights=True,
    needs_exact_sumexp=False,
)
# Softmax's gradient again, from its input.
RECOMPUTED_GRADIENT = Formula(
    _device.RECOMPUTED_GRADIENT,
    _gather_recomputed_gradient,
    _recomputed_gradient,
    _rebase_exponentials,
    has_weights=True,
    needs_exact_sumexp=False,
)
LOG_SOFTMAX = Formula(_device.LOG_SOFTMAX, _gather_exponentials, _log_softmax)
LOG_SOFTMAX_GRADIENT = Formula(
    _device.LOG_SOFTMAX_GRADIENT,
    _gather_log_softmax_gradient,
    _log_softmax_gradient,
    has_weights=True,
)
# The same from log-softmax's result, which is then `x`.
GRADIENT_FROM_LOGS = Formula(
    _device.GRADIENT_FROM_LOGS,
    _gather_cotangent,
    _gradient_from_logs,
    has_max=False,
    has_weights=True,
    needs_exact_sumexp=False,
)
# Its statistics are the result, and what it emits is the gradient.
LOGSUMEXP = Formula(_device.LOGSUMEXP, _gather_logsumexp, _logsumexp_gradient)
