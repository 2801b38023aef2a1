"""Runs a reduction on one device's rows, and merges it with the other devices'.

`over` names the mesh axes that the rows are split over, and is empty if they are not split.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.segments import reference
from jaxgpuops._engines.segments.jobs import DROPPED, Backend, Over, Reduce, State


def local_rows(ids: jax.Array, held: int, over: Over) -> jax.Array:
    """Renumbers a table's ids within the `held` rows of this device, and drops the others."""
    if not over:
        return ids
    own = ids - lax.axis_index(over) * held
    return jnp.where(ids < 0, ids, jnp.where((own >= 0) & (own < held), own, DROPPED))


def summed(array: jax.Array, over: Over) -> jax.Array:
    """Returns the sum of `array` over the mesh axes `over`, if there are any."""
    return lax.psum(array, over) if over else array


def reduce(backend: Backend, job: Reduce, over: Over) -> State:
    """Returns each segment's finished `State`, over the rows of all the devices."""
    if not over:
        return backend.reduce(job)
    unfinished = dataclasses.replace(
        job,
        reduction=job.reduction._replace(finish=None),
        dtype=wide(job.row.dtype),
        wants_count=job.keeps_count,
    )
    own = backend.reduce(unfinished)
    state = State(*job.reduction.merge(job, own, over))
    if job.keeps_count and not job.reduction.weighs:
        state = state._replace(count=lax.psum(own.count, over))
    return reference.finished(job, state)
