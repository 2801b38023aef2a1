"""The segment engine's operations as plain jnp equations. They make up the backend `JNP`.

- `reduce` combines each segment's rows. A reader (`readers.py`) makes the rows, as by gathering and
  weighting them, and a reduction (`reductions.py`) combines them, as by a sum or a maximum.
- `spread` makes one row for each id, from its segment's row and a formula of `spreads.py`.
- `dots` is `sum(source[ids] * x[gather_indices], -1)`, where `source` has a row for each segment.

JAX differentiates this code under "xla", and for higher derivatives. `chain`, `slope_by` and
`cancelling.multiply` are products in which a factor of 0 cancels NaN.
"""

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import chain, slope_by
from jaxgpuops._engines.segments import cancelling
from jaxgpuops._engines.segments.indexing import cleared, invalid, take, total, updated
from jaxgpuops._engines.segments.jobs import INVALID, Dots, Reduce, Spread, State, by_heads, flat
from jaxgpuops._engines.segments.readers import gathered
from jaxgpuops._engines.segments.rounding import rounded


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


def counted(job: Reduce, state: State) -> State:
    """Returns `state` with each segment's number of rows."""
    ids = job.reader.reference(job).ids
    return state._replace(count=total(jnp.ones((*ids.shape, 1), jnp.int32), ids, job.count))


def reduce(job: Reduce) -> State:
    """Returns the `State` of each of the job's segments."""
    rows = job.reader.reference(job)
    if job.reduction.weighs:  # attention, whose softmax weights go into a sum of its own
        return finished(job, State(*job.reduction.reference(rows, job.count, reduce)))
    value, aux = job.reduction.reference(rows, job.count)
    return finished(job, counted(job, State(value, aux if job.keeps_aux else None)))


def spread(job: Spread) -> jax.Array:
    """Returns the job's formula for each row, as `[rows, width]`."""
    value = job.formula.reference(job)
    if job.marks_invalid:
        value = invalid(job.ids == INVALID, value, job.dtype)
    return value.astype(job.dtype)


def dots(job: Dots) -> jax.Array:
    """Returns the job's dot products, as `[entries, heads]`."""
    is_live = job.ids >= 0
    if job.gather_indices is not None:
        is_live &= job.gather_indices >= 0
    x = cleared(~is_live, gathered(job.x, job.gather_indices))
    source, maxima, shifts = (
        None if array is None else gathered(array, job.ids)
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
    sums = cleared(~is_live, terms.reshape(x.shape[0], job.heads, group).sum(2))
    if job.marks_invalid and job.gather_indices is not None:
        sums = invalid(job.gather_indices == INVALID, sums, job.dtype)
    return sums.astype(job.dtype)


def add_rows(
    table: jax.Array, ids: jax.Array, values: jax.Array, scales: jax.Array, seed: jax.Array | None
) -> jax.Array:
    """Returns the table after `table[ids] += scales * values`, for ids that are all different."""
    steps = widen(values) * jnp.expand_dims(scales, range(1, values.ndim))
    rows = rounded(flat(widen(take(table, ids)) + steps), table.dtype, seed, ids)
    return updated("set", table, ids, rows.reshape(values.shape))
