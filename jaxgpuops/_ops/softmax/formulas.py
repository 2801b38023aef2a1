"""The row formulas of softmax, log-softmax and logsumexp, and of their gradients, in jnp.

Each `RowFormula`, at the end of the file, pairs a function that reduces a row to statistics
("gather") with one that computes the new row from them ("emit"). In the gradients of softmax and
log-softmax, `job.paired` is the cotangent `dy`, and `job.x` is the input or the saved result `y`.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import chain, shift, times
from jaxgpuops._engines.rows import reference
from jaxgpuops._engines.rows.jobs import Job, RowFormula, Stats
from jaxgpuops.extend import LazyModule

_device = LazyModule("jaxgpuops._kernels.softmax.formulas")

_NEAR_ZERO = 1.0
_SERIES_RANGE = 1 / 16  # within which four terms give a float32 expm1


@dataclasses.dataclass(frozen=True)
class SavedSoftmax:
    """The options of softmax's gradient, whose `x` is softmax's result."""

    was_masked: bool  # whether `where` was given, so that zeros must cancel any cotangent
    is_rounded: bool  # whether the result is too coarse to be taken to sum to 1


def _shifted(job: Job, row_max: jax.Array) -> jax.Array:
    return job.masked(job.x, -jnp.inf) - job.along(shift(row_max))


def _gather_exponentials(job: Job) -> Stats:
    return reference.exponential_stats(job, job.masked(job.x, -jnp.inf), _shifted)


def _is_plain(job: Job) -> bool:
    """Whether rows are whole and unmasked. An infinite maximum then makes softmax NaN anyway."""
    return job.where is None and not job.split_over


def _below(job: Job, row_max: jax.Array) -> jax.Array:
    """Returns `x - row_max`. With no `where`, a CPU takes maximum and exponentials in one pass."""
    return job.x - job.along(row_max)


def _gather_softmax(job: Job) -> Stats:
    if _is_plain(job):
        return reference.exponential_stats(job, job.x, _below)
    return _gather_exponentials(job)


def _gather_logsumexp(job: Job) -> Stats:
    """Gathers an exact `sumexp_minus_one` only where it shows: if the row's maximum is near 0.

    A split row always gets one, since its maximum may be on another device.
    """
    matters = None if job.split_over else lambda row_max: jnp.abs(row_max) < _NEAR_ZERO
    return reference.exponential_stats(job, job.masked(job.x, -jnp.inf), _shifted, matters)


def _sumexp_minus_one(job: Job, stats: Stats) -> jax.Array:
    """Returns `sumexp_minus_one` to broadcast. A fully masked row gets 0, so it makes no NaN."""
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
    """Gathers `sum(y * dy)` and `sum(y)`, which is taken as 1 unless `y` is coarsely rounded."""
    y, dy = job.masked(job.x), _cotangent(job)
    weighted_sum = _times_softmax(job.but(x=y), dy).sum(job.axis)
    is_nan, fixed, like = lax.stop_gradient((jnp.isnan(weighted_sum), dy, weighted_sum))
    is_idle = reference.if_any(job, is_nan, lambda: jnp.abs(fixed).sum(job.axis), like) == 0
    weighted_sum = jnp.where(is_idle & is_nan, 0, weighted_sum)
    if job.options.is_rounded:
        total_weight = y.sum(job.axis)
    else:
        total_weight = jnp.ones_like(weighted_sum) / lax.axis_size(job.split_over)
    return Stats.of(weighted_sum=weighted_sum, total_weight=total_weight)


def _softmax_gradient(job: Job, stats: Stats) -> jax.Array:
    mean = stats.weighted_sum / jnp.where(stats.total_weight > 0, stats.total_weight, 1)
    is_void = job.along(mean == 0) & jnp.isnan(job.x)  # a row of NaN, and no cotangent
    return _times_softmax(
        job.but(x=jnp.where(is_void, 0, job.x)), _cotangent(job) - job.along(mean)
    )


def _gather_recomputed_gradient(job: Job) -> Stats:
    """Also gathers `sum(exponentials * dy)`. `total_weight` only tells if any `dy` is nonzero."""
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
    """Returns the exponentials, and their sum minus one.

    In a row with NaN, +inf or only -inf, the exponentials are NaN and the other result is 0.
    """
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
    """Gathers the exponentials' statistics, and `sum(dy)` as `total_weight`."""
    return _gather_exponentials(job)._replace(total_weight=_cotangent(job).sum(job.axis))


def _log_softmax_gradient(job: Job, stats: Stats) -> jax.Array:
    dy, (terms, sumexp_minus_one) = _cotangent(job), _terms_and_sumexp(job, stats)
    centred = dy - times(job.along(stats.total_weight), terms)
    return job.masked(
        centred * (1 / (1 + sumexp_minus_one)) + dy * (sumexp_minus_one / (1 + sumexp_minus_one))
    )


def _gather_cotangent(job: Job) -> Stats:
    return Stats.of(total_weight=_cotangent(job).sum(job.axis))


def _gradient_from_logs(job: Job, stats: Stats) -> jax.Array:
    """Returns `dy - sum(dy) * exp(y)`. Near `y = 0`, the 1 in `exp(y)` is taken off `dy` first."""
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
    """Returns each row's logsumexp from its statistics, with the softmax as its derivative."""
    return reference.with_tangent(_logsumexp_tangent, stats.logsumexp, job.widened(), stats)


SOFTMAX = RowFormula(_device.SOFTMAX, _gather_softmax, _softmax, needs_exact_sumexp=False)
SOFTMAX_GRADIENT = RowFormula(
    _device.SOFTMAX_GRADIENT,
    _gather_softmax_gradient,
    _softmax_gradient,
    has_max=False,
    has_weights=True,
    needs_exact_sumexp=False,
)
# Softmax's gradient from its input, where the result was not saved.
RECOMPUTED_GRADIENT = RowFormula(
    _device.RECOMPUTED_GRADIENT,
    _gather_recomputed_gradient,
    _recomputed_gradient,
    _rebase_exponentials,
    has_weights=True,
    needs_exact_sumexp=False,
)
LOG_SOFTMAX = RowFormula(_device.LOG_SOFTMAX, _gather_exponentials, _log_softmax)
LOG_SOFTMAX_GRADIENT = RowFormula(
    _device.LOG_SOFTMAX_GRADIENT,
    _gather_log_softmax_gradient,
    _log_softmax_gradient,
    has_weights=True,
)
# Log-softmax's gradient from its result, which is then `x`.
GRADIENT_FROM_LOGS = RowFormula(
    _device.GRADIENT_FROM_LOGS,
    _gather_cotangent,
    _gradient_from_logs,
    has_max=False,
    has_weights=True,
    needs_exact_sumexp=False,
)
# Logsumexp's result follows from the statistics, and the emitted row is its gradient.
LOGSUMEXP = RowFormula(_device.LOGSUMEXP, _gather_logsumexp, _logsumexp_gradient)
