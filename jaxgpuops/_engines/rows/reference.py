"""The row engine in jnp, and the parts that its formulas are made of.

`sweep` takes a `Job`, reduces each row to `Stats` ("gathers" them), and computes a new row from
them ("emits" it). The merges, which join the statistics of a row's parts, serve the kernel too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.numerics import shift, zero_with_derivative
from jaxgpuops._engines.rows.jobs import Job, Stats

# One term dominates a sum of exponentials below this, and taking 1 off loses over three bits.
_DOMINATED = 1.125

# Returns a value's tangent from the value, its job and statistics, and the job's tangents.
type TangentRule = Callable[[jax.Array, Job, Stats, Job], jax.Array]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_tangent(rule: TangentRule, value: jax.Array, job: Job, stats: Stats) -> jax.Array:
    """`value`, whose derivative is `rule`'s, so that JAX derives what the backward pass computes.

    The derivative of the plain code would cancel near 0, and turn a zero cotangent into NaN on a
    row that is not finite.
    """
    return value


@with_tangent.defjvp
def _apply_rule(rule: TangentRule, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, job, stats = primals
    value = with_tangent(rule, *primals)
    return value, rule(value, job, stats, tangents[1])


def if_any(
    job: Job, is_needed: jax.Array, compute: Callable[[], jax.Array], like: jax.Array
) -> jax.Array:
    """Returns `compute()` for each row; or 0 if the job `may_branch` and no row needs it."""
    if not job.may_branch:
        return compute()
    return lax.cond(is_needed.any(), compute, lambda: jnp.zeros_like(like))


def max_of(job: Job, logits: jax.Array) -> jax.Array:
    """Returns each row's maximum, without a derivative; -inf for an empty row."""
    return lax.stop_gradient(logits).max(job.axis, initial=-jnp.inf)


def exponential_stats(
    job: Job,
    logits: jax.Array,
    shifted: Callable[[Job, jax.Array], jax.Array],
    matters: Callable[[jax.Array], jax.Array] | None = None,
) -> Stats:
    """Returns the `row_max` and `sumexp_minus_one` of the rows of `logits`.

    `shifted(job, row_max)` is `logits - shift(row_max)`. `matters(row_max)` tells which rows need
    an exact `sumexp_minus_one`, if few do.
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
        shares = job.has_room and not job.recomputes

        def others() -> jax.Array:
            """Sums the exponentials again, with 0 for the term of the dominant maximum.

            In this form a CPU stores nothing more: it has no `where` and no constant, and shares
            terms with the first sum only if it has room.
            """
            again = (
                stored if shares else jnp.exp(shifted(fixed, jnp.where(is_dominated, row_max, 0)))
            )
            return jnp.minimum(again, one - again).sum(job.axis)

        exact = if_any(job, is_dominated, others, row_max)
        sumexp_minus_one = jnp.where(
            is_dominated, exact + zero_with_derivative(sumexp_minus_one), sumexp_minus_one
        )
    return Stats.of(row_max=row_max, sumexp_minus_one=sumexp_minus_one)


def _merged(
    job: Job, parts: Stats, row_max: jax.Array, add: Callable[[Any], Any]
) -> tuple[Any, ...]:
    """Returns `sumexp_minus_one`, `weighted_sum` and `total_weight` from those of a row's parts.

    `row_max` is the whole row's, and `add` sums over the parts. The 1 of each part that holds the
    maximum is counted apart, so that it rounds nothing away.
    """
    is_top = parts.row_max == row_max
    rest = jnp.where(
        is_top, parts.sumexp_minus_one, parts.total * jnp.exp(parts.row_max - shift(row_max))
    )
    ones, rest, weighted_sum, total_weight = add(
        [is_top.astype(rest.dtype), rest, job.formula.rebase(parts, row_max), parts.total_weight]
    )
    return ones - 1 + rest, weighted_sum, total_weight


def _if_top(parts: Stats, row_max: jax.Array) -> jax.Array:
    """Returns each part's `argmax`, or the largest int32 if the part lacks the row's maximum."""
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
    """Merges the statistics of the devices that share each row, if the rows are split."""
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
    """Returns each row's statistics, gathered unless given, and the new rows if `emits`."""
    dtype = job.result_dtype or job.x.dtype
    # If x is a product, the barrier has it rounded before its maximum is subtracted. The `where`
    # of `numerics.shifted` does that too, but on a CPU it costs a copy of x.
    # Widened once, so that the derivative does not round to half precision between two uses.
    job = job.but(x=lax.optimization_barrier(job.x), has_room=emits or job.has_room).widened()
    if stats is None:
        stats = merge_devices(job, job.formula.gather(job))
    return stats, job.formula.emit(job, stats).astype(dtype) if emits else None
