"""Runs the segment engine's jobs in jnp. These functions make up most of the backend `JNP`."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import chain, slope_by
from jaxgpuops._engines.segments import cancelling, chunks
from jaxgpuops._engines.segments.indexing import take, total, updated
from jaxgpuops._engines.segments.jobs import (
    INVALID,
    Dots,
    Reduce,
    Spread,
    State,
    by_heads,
    flat,
)
from jaxgpuops._engines.segments.rounding import rounded
from jaxgpuops._engines.segments.row_masks import invalid


def finished(job: Reduce, state: State) -> State:
    """Applies the reduction's `finish`, makes bad segments NaN, and casts to the job's dtype."""
    if job.reduction.finish is not None:
        state = job.reduction.finish.reference(state)
    value, aux, count = state
    if job.bad is not None:
        value = invalid(job.bad, value, value.dtype)
        if job.reduction.has_positions:
            aux = invalid(job.bad, aux, aux.dtype)
    return State(value.astype(job.dtype), aux, count)


def _whole(job: Reduce) -> State:
    rows = job.reader.reference(job)
    state = State(*job.reduction.reference(rows, job.count))
    return state if job.keeps_aux else state._replace(aux=None)


def reduce(job: Reduce) -> State:
    """Returns the `State` of each of the job's segments."""
    if chunks.pay_for_sums(job):
        state = lax.platform_dependent(cpu=lambda: chunks.sums(job), default=lambda: _whole(job))
    else:
        state = _whole(job)
    if not job.reduction.weighs:
        ids = job.reader.reference(job).ids
        state = state._replace(count=total(jnp.ones((*ids.shape, 1), jnp.int32), ids, job.count))
    return finished(job, state)


def spread(job: Spread) -> jax.Array:
    """Returns the job's formula for each row, as `[rows, width]`."""
    value = job.formula.reference(job)
    if job.marks_invalid:
        value = invalid(job.ids == INVALID, value, job.dtype)
    return value.astype(job.dtype)


def dots(job: Dots) -> jax.Array:
    """Returns the job's dot products, as `[entries, heads]`."""
    if not chunks.pay_for_dots(job):
        return _dots(job)
    return lax.platform_dependent(cpu=lambda: chunks.mapped(_dots, job), default=lambda: _dots(job))


def _dots(job: Dots) -> jax.Array:
    is_live = (
        job.ids >= 0 if job.gather_indices is None else (job.ids >= 0) & (job.gather_indices >= 0)
    )
    x = widen(job.x) if job.gather_indices is None else take(widen(job.x), job.gather_indices)
    x = jnp.where(is_live[:, None], x, 0)
    source, maxima, shifts = (
        None if array is None else take(widen(array), job.ids)
        for array in (job.source, job.maxima, job.shifts)
    )
    if job.weights is None:
        terms = cancelling.multiply(x, jnp.asarray(source))
    else:
        weights = job.weights.astype(x.dtype)
        weights = weights if weights.ndim else jnp.broadcast_to(weights, job.ids.shape)
        share = job.slope.reference(source, by_heads(chain, weights, x), maxima, shifts)
        terms = chain(share.astype(x.dtype), by_heads(slope_by, weights, x))
    group = x.shape[1] // job.heads if job.heads != 0 else 0
    sums = jnp.where(is_live[:, None], terms.reshape(x.shape[0], job.heads, group).sum(2), 0)
    if job.marks_invalid and job.gather_indices is not None:
        sums = invalid(job.gather_indices == INVALID, sums, job.dtype)
    return sums.astype(job.dtype)


def reduce_and_dots(of_rows: Reduce, of_weights: Dots) -> tuple[jax.Array, jax.Array]:
    """Returns the sums of the first job and the dot products of the second."""
    return reduce(of_rows).value, dots(of_weights)


def add_rows(
    table: jax.Array, ids: jax.Array, values: jax.Array, scales: jax.Array, seed: jax.Array | None
) -> jax.Array:
    """`table[ids] += scales * values`, for ids that are all different."""
    steps = widen(values) * jnp.expand_dims(scales, range(1, values.ndim))
    rows = rounded(flat(widen(take(table, ids)) + steps), table.dtype, seed, ids)
    rows = rows.reshape(values.shape)
    return updated("set", table, ids, rows)
