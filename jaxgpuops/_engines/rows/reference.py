"""The sweep in jnp, and the parts that its formulas are made of."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import nominal_size
from jaxgpuops._core.numerics import shift, zero_with_derivative
from jaxgpuops._engines.rows.jobs import Job, Stats

# A sum of exponentials below this has a single peak, and loses over three bits when 1 is taken off.
_DOMINATED = 1.125
# A CPU stores the exponentials of rows up to this long more slowly than it takes them twice.
_SHORT_ROW = 32

# From a value, its job and statistics, and the tangents of the job's arrays: the value's tangent.
type TangentRule = Callable[[jax.Array, Job, Stats, Job], jax.Array]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_tangent(rule: TangentRule, value: jax.Array, job: Job, stats: Stats) -> jax.Array:
    """`value`, whose derivative is `rule`'s, so that JAX derives what the backward pass computes.

    That of the plain code would cancel near 0, and turn a zero cotangent into NaN on a bad row.
    """
    return value


@with_tangent.defjvp
def _apply_rule(rule: TangentRule, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, job, stats = primals
    value = with_tangent(rule, *primals)
    return value, rule(value, job, stats, tangents[1])


def if_any(is_needed: jax.Array, compute: Callable[[], jax.Array], like: jax.Array) -> jax.Array:
    """A value for each row that few arrays need. A CPU gives 0 without the work, if none does.

    It has no derivative, so `compute` must read constants. A GPU would stall on the branch.
    """

    def skipping() -> jax.Array:
        return lax.cond(is_needed.any(), compute, lambda: jnp.zeros_like(like))

    return lax.platform_dependent(cpu=skipping, default=compute)


def max_of(job: Job, logits: jax.Array) -> jax.Array:
    return lax.stop_gradient(logits).max(job.axis, initial=-jnp.inf)


def exponential_stats(
    job: Job,
    logits: jax.Array,
    shifted: Callable[[Job, jax.Array], jax.Array],
    matters: Callable[[jax.Array], jax.Array] | None = None,
) -> Stats:
    """The peak and excess of rows. `shifted(job, row_max)` is `logits - shift(row_max)`.

    `matters(row_max)` tells which rows need an exact excess, if few do.
    """
    row_max = max_of(job, logits)
    terms = jnp.exp(shifted(job, row_max))
    total = terms.sum(job.axis)
    sumexp_minus_one = total - 1
    if job.formula.needs_exact_sumexp:
        is_dominated = (total > 0.5) & (total < _DOMINATED)
        if matters is not None:
            is_dominated &= matters(row_max)
        fixed, stored, one = lax.stop_gradient((job, terms, job.along(jnp.minimum(total, 1))))
        shares = job.has_room and nominal_size([terms.shape[job.axis]]) > _SHORT_ROW

        def others() -> jax.Array:
            """A second sum, in which a lone peak's term is 0.

            It is spelt so that a CPU stores nothing more: no `where`, no constant, and terms that
            it shares with the first sum only if it has room.
            """
            again = (
                stored if shares else jnp.exp(shifted(fixed, jnp.where(is_dominated, row_max, 0)))
            )
            return jnp.minimum(again, one - again).sum(job.axis)

        exact = if_any(is_dominated, others, row_max)
        sumexp_minus_one = jnp.where(
            is_dominated, exact + zero_with_derivative(sumexp_minus_one), sumexp_minus_one
        )
    return Stats(row_max, sumexp_minus_one, jnp.zeros_like(row_max), jnp.zeros_like(row_max))


def _merged(
    job: Job, parts: Stats, row_max: jax.Array, add: Callable[[Any], Any]
) -> tuple[Any, ...]:
    """The sums of a row's parts under a common peak. The 1 of each top part is counted apart."""
    is_top = parts.row_max == row_max
    rest = jnp.where(
        is_top, parts.sumexp_minus_one, parts.total * jnp.exp(parts.row_max - shift(row_max))
    )
    ones, rest, weighted_sum, total_weight = add(
        [is_top.astype(rest.dtype), rest, job.formula.rebase(parts, row_max), parts.total_weight]
    )
    return ones - 1 + rest, weighted_sum, total_weight


def _if_top(parts: Stats, row_max: jax.Array) -> jax.Array:
    """Each part's `argmax`; or if it lacks the row's peak, a column after all others."""
    assert parts.argmax is not None
    return jnp.where(parts.row_max == row_max, parts.argmax, jnp.iinfo(jnp.int32).max)


def merge_chunks(job: Job, parts: Stats) -> Stats:
    """Merges the statistics of a row's chunks, which lie along the last axis."""
    row_max = parts.row_max.max(-1)
    stats = Stats(
        row_max, *_merged(job, parts, row_max[..., None], lambda a: [x.sum(-1) for x in a])
    )
    if parts.argmax is None:
        return stats
    return stats._replace(argmax=_if_top(parts, row_max[..., None]).min(-1))


def merge_devices(job: Job, stats: Stats) -> Stats:
    if not job.split_over:
        return stats
    row_max = lax.pmax(jnp.where(jnp.isnan(stats.row_max), -jnp.inf, stats.row_max), job.split_over)
    merged = Stats(
        row_max, *_merged(job, stats, row_max, partial(lax.psum, axis_name=job.split_over))
    )
    if stats.argmax is None:
        return merged
    in_the_row = stats._replace(argmax=job.first_column + stats.argmax)
    return merged._replace(argmax=lax.pmin(_if_top(in_the_row, row_max), job.split_over))


def sweep(
    job: Job, stats: Stats | None = None, emits: bool = True
) -> tuple[Stats, jax.Array | None]:
    dtype = job.result_dtype or job.x.dtype
    # If x is a product, the barrier has it rounded before its peak is subtracted. The `where` of
    # `numerics.shifted` does that too, but on a CPU it costs a copy of x.
    # Widened once, so that the derivative does not round to half precision between two uses.
    job = job.but(x=lax.optimization_barrier(job.x), has_room=emits or job.has_room).widened()
    if stats is None:
        stats = merge_devices(job, job.formula.gather(job))
    return stats, job.formula.emit(job, stats).astype(dtype) if emits else None
