"""Sums short bags that all have one length on a CPU, without storing their gathered rows.

On a CPU, XLA writes out all the rows that a scatter or a reduction gathers. It does fuse a few
gathers into their sum, and shares that between its threads. So each step of a loop adds the rows at
the next few places of every bag.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.segments import JNP, reference
from jaxgpuops._engines.segments.jobs import DROPPED, Backend, Reduce, State

_PLACES = 8  # the rows of each bag that one step adds
_LEAST_ELEMENTS = 2**16  # of all the gathered rows. Fewer stay in the cache anyway.


def _by_places(length: int, job: Reduce) -> State:
    assert job.gather_indices is not None
    steps = -(-length // _PLACES)
    places, bags = -(-length // steps), lax.iota(jnp.int32, job.count)

    def by_step(array: jax.Array, padding: int) -> jax.Array:
        by_place = array.reshape(job.count, length, *array.shape[1:]).swapaxes(0, 1)
        edges = [(0, steps * places - length), *[(0, 0)] * array.ndim]
        padded = jnp.pad(by_place, edges, constant_values=padding)
        return padded.reshape(steps, places, *padded.shape[1:])

    def add(sums: jax.Array, given: Any) -> tuple[jax.Array, None]:
        for place in range(places):
            own = {name: array[place] for name, array in given.items()}
            sums += job.reader.reference(dataclasses.replace(job, ids=bags, **own)).values
        return sums, None

    given = {"gather_indices": by_step(job.gather_indices, DROPPED)}
    if job.weights is not None:
        given["weights"] = by_step(job.weights, 0)
    sums, _ = lax.scan(add, jnp.zeros(job.shape, wide(job.row.dtype)), given)
    sizes = (
        (job.gather_indices != DROPPED).reshape(job.count, length).sum(1, jnp.int32, keepdims=True)
    )
    return reference.finished(job, State(sums, None, sizes))


def _reduce(length: int, job: Reduce) -> State:
    size = job.ids.size * job.shape[1]
    if jax.export.is_symbolic_dim(size) or size < _LEAST_ELEMENTS:
        return reference.reduce(job)
    return lax.platform_dependent(
        cpu=functools.partial(_by_places, length, job),
        default=functools.partial(reference.reduce, job),
    )


def for_length(backend: Backend, length: int | None) -> Backend:
    """Returns `backend`, with this loop as its `reduce` if it is jnp and `length` is given.

    It serves sums and means. `length` is that of every bag, if they are short and all on this
    device.
    """
    if backend is not JNP or not length:
        return backend
    return backend._replace(reduce=functools.partial(_reduce, length))
