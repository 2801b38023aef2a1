"""Runs sums and dot products in chunks, so that XLA never stores [entries, width] on a CPU.

On a CPU, XLA writes out all the rows that it gathers or computes for a scatter. One chunk of those
rows stays in the cache.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import settings
from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.segments.indexing import Slots, estimated_sizes
from jaxgpuops._engines.segments.jobs import DROPPED, Dots, Reduce, State

# The elements of a chunk. XLA shares a large one between its threads, which a large job can afford.
_LEAST_CHUNK, _MOST_CHUNK, _PREFERRED_CHUNKS = 2**15, 2**20, 16
_CACHED = 2**20  # Up to so many elements stay in the cache anyway.


def _pay(size: Any) -> bool:
    """Returns whether a loop over `size` elements is allowed, and large enough to be faster.

    It is allowed only in code that runs as it is: JAX would keep every chunk to differentiate a
    loop, and XLA cannot split a loop over devices.
    """
    return settings.is_final.value and not jax.export.is_symbolic_dim(size) and size > _CACHED


def pay_for_sums(job: Reduce) -> bool:
    """Returns whether the job is a sum that runs faster in chunks."""
    makes_rows = job.gather_indices is not None or job.weights is not None or bool(job.operands)
    size = job.ids.size * job.shape[1] * (2 if job.keeps_aux else 1)
    return job.reduction.is_a_sum and makes_rows and _pay(size)


def pay_for_dots(job: Dots) -> bool:
    """Returns whether the job's dot products run faster in chunks."""
    width = job.x.shape[1]
    return job.gather_indices is not None and job.heads != width and _pay(job.ids.size * width)


def _entries(job: Reduce | Dots) -> dict[str, jax.Array]:
    """The job's arrays that have a row for each entry."""
    arrays = dict(ids=job.ids, gather_indices=job.gather_indices, weights=job.weights)
    return {name: a for name, a in arrays.items() if a is not None and a.ndim > 0}


def _folded(step: Callable[..., Any], start: Any, arrays: dict[str, jax.Array], width: int) -> Any:
    """Applies `step(carry, chunk of the arrays, its first row)`. The last chunk may be shorter."""
    rows = len(arrays["ids"])
    elements = min(max(rows * width // _PREFERRED_CHUNKS, _LEAST_CHUNK), _MOST_CHUNK)
    size = min(max(elements // width, 1), rows)

    def whole_chunk(index: jax.Array, carry: Any) -> Any:
        chunk = {k: lax.dynamic_slice_in_dim(a, index * size, size) for k, a in arrays.items()}
        return step(carry, chunk, index * size)

    carry, done = lax.fori_loop(0, rows // size, whole_chunk, start), rows - rows % size
    return carry if done == rows else step(carry, {k: a[done:] for k, a in arrays.items()}, done)


def sums(job: Reduce) -> State:
    """Returns the job's segment sums, added chunk by chunk and as accurate as `indexing.total`."""
    width, dtype = job.shape[1], wide(job.row.dtype)
    if job.gather_indices is None:
        job = dataclasses.replace(job, gather_indices=lax.iota(jnp.int32, len(job.ids)))
    slots = None
    if dtype == jnp.float32 and not job.is_short:
        slots = Slots.of(job.ids, estimated_sizes(job.ids, job.count))

    def add(tables: list[jax.Array], targets: jax.Array, rows: Any) -> list[jax.Array]:
        return [
            table.at[targets - first].add(rows, mode="drop", wrap_negative_indices=False)
            for table, first in zip(tables, (0, job.count))
        ]

    def add_chunk(fields: list[Any], chunk: dict[str, Any], _first: Any) -> list[Any]:
        targets = chunk.pop("targets")
        rows = job.reader.reference(dataclasses.replace(job, **chunk))
        targets = jnp.where(rows.ids >= 0, targets, DROPPED)
        return [add(own, targets, a) for own, a in zip(fields, (rows.values, rows.aux))]

    heights = [job.count, slots.capacity] if slots else [job.count]
    arrays = _entries(job) | {"targets": slots.targets if slots else job.ids}
    zeros = [jnp.zeros((height, width), dtype) for height in heights]
    fields = _folded(add_chunk, [zeros] * (2 if job.keeps_aux else 1), arrays, width)
    value, *aux = (slots.folded(*tables) if slots else tables[0] for tables in fields)
    return State(value, aux[0] if aux else None)


def mapped(dots: Callable[[Dots], jax.Array], job: Dots) -> jax.Array:
    """Returns `dots(job)`, computed for one chunk of entries at a time."""

    def fill(out: jax.Array, chunk: dict[str, Any], first: Any) -> jax.Array:
        found = dots(dataclasses.replace(job, **chunk))
        return lax.dynamic_update_slice_in_dim(out, found, first, 0)

    out = jnp.zeros((len(job.ids), job.heads), job.dtype)
    return _folded(fill, out, _entries(job), job.x.shape[1])
