"""The segment engine's backend for a CPU, which gives the reference's results in less time.

On a CPU, XLA writes out all the rows that it gathers or computes for a scatter. So these functions
apply the reference's formulas to one chunk of entries at a time, which stays in the cache. JAX
never differentiates this code, and its sizes are concrete.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import below, shift
from jaxgpuops._engines.segments import reductions, reference, spreads
from jaxgpuops._engines.segments.cpu import chunks, factors, sums
from jaxgpuops._engines.segments.indexing import cleared, invalid, take
from jaxgpuops._engines.segments.jobs import INVALID, MOST_ROWS, Dots, Reduce, Rows, Spread, State

_SHORT_ROW = 16  # XLA does not vectorise the exponentials of narrower rows


def _logsumexp(job: Reduce) -> State:
    """Returns each segment's maximum, and its sum of exponentials as the aux."""
    maxima = reductions.segment_maxima(job.reader.reference(job), job.count)

    def read(chunk: Reduce) -> Rows:
        rows = job.reader.reference(chunk)
        return Rows(reductions.exponentials(rows, maxima), rows.ids)

    terms = dataclasses.replace(
        job, reduction=reductions.SUM, reader=job.reader._replace(reference=read), wants_aux=False
    )
    return State(maxima, sums.reduce(terms).value)


def reduce(job: Reduce) -> State:
    """Returns the `State` of each of the job's segments."""
    if job.reduction.weighs:
        found = job.reduction.reference(job.reader.reference(job), job.count, reduce)
        return reference.finished(job, State(*found))
    if job.reduction.is_a_sum:
        state = sums.reduce(job)
    elif job.reduction == reductions.LOGSUMEXP:
        state = _logsumexp(job)
    elif job.reduction == reductions.PRODUCT:
        state = factors.reduce(job)
    else:
        return reference.reduce(job)
    return reference.finished(job, reference.counted(job, state))


def spread(job: Spread) -> jax.Array:
    """Returns the job's formula for each row, as `[rows, width]`.

    For the exponentials of short rows, each element becomes a row.
    """
    has_exp, width = job.formula in (spreads.SHARES, spreads.BY_SHARES), job.width
    if not has_exp or not 1 < width < _SHORT_ROW or job.maxima.size > MOST_ROWS:
        return reference.spread(job)
    ids = job.ids[:, None]
    ids = jnp.where(ids < 0, ids, ids * width + lax.iota(jnp.int32, width))
    arrays = {name: getattr(job, name) for name in ("source", "divisors", "maxima", "x")}
    columns = {name: a.reshape(-1, 1) for name, a in arrays.items() if a is not None}
    job = dataclasses.replace(job, ids=lax.optimization_barrier(ids.ravel()), width=1, **columns)
    return reference.spread(job).reshape(-1, width)


def softmax(job: Reduce, divisors: Callable[[jax.Array], jax.Array] | None = None) -> jax.Array:
    """Returns the softmax of each segment's `values`, with each exponential computed only once.

    `divisors`, if given, maps each segment's sum of exponentials to what its rows are divided by.
    """
    x, ids = widen(job.values), job.ids
    maxima = reductions.segment_maxima(Rows(x, ids), job.count)
    exponents = below(x, take(shift(maxima), ids))
    if x.shape[1] < _SHORT_ROW:  # one long row, kept apart from the gathers, is vectorised
        exponents = lax.optimization_barrier(exponents.ravel())
    powers = lax.optimization_barrier(jnp.exp(exponents)).reshape(x.shape)
    totals = sums.reduce(dataclasses.replace(job, reduction=reductions.SUM, values=powers)).value
    totals = jnp.where(totals == jnp.inf, jnp.nan, divisors(totals) if divisors else totals)
    shares = cleared(ids < 0, powers / take(totals, ids))
    return invalid(ids == INVALID, shares, x.dtype).astype(job.values.dtype)


def dots(job: Dots) -> jax.Array:
    """Returns the job's dot products as `[entries, heads]`, for one chunk of entries at a time."""
    entries, width = len(job.ids), job.x.shape[1]
    if job.gather_indices is None or job.heads == width:  # no rows would be stored
        return reference.dots(job)

    def fill(out: jax.Array, chunk: dict[str, Any], first: Any) -> jax.Array:
        found = reference.dots(dataclasses.replace(job, **chunk))
        return lax.dynamic_update_slice_in_dim(out, found, first, 0)

    out = jnp.zeros((entries, job.heads), job.dtype)
    return chunks.loop(fill, out, chunks.per_entry(job), chunks.size(entries, width))
