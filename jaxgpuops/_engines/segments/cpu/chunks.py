"""Loops over a job's entries in chunks, so that XLA never stores [entries, width] on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxgpuops._engines.segments.jobs import Dots, Reduce

type Arrays = dict[str, jax.Array]


def per_entry(job: Reduce | Dots) -> Arrays:
    """Returns the job's arrays that have a row for each entry, by the name of their field."""
    arrays = dict(ids=job.ids, gather_indices=job.gather_indices, weights=job.weights)
    return {name: a for name, a in arrays.items() if a is not None and a.ndim > 0}


def size(entries: int, width: int, most: int = 2**20) -> int:
    """Returns a chunk's number of entries: a sixteenth of all, with up to `most` elements.

    XLA shares a large chunk between its threads, which a large job can afford.
    """
    return max(min(max(entries * width // 16, 2**14), most) // max(width, 1), 1)


def loop(step: Callable[..., Any], carry: Any, arrays: Arrays, size: int) -> Any:
    """Runs `carry = step(carry, chunk, first_row)` on the arrays' chunks of about `size` rows."""
    rows = len(arrays["ids"])
    if rows < 2 * size:
        return step(carry, arrays, 0)

    def whole_chunk(index: jax.Array, carry: Any) -> Any:
        chunk = {k: lax.dynamic_slice_in_dim(a, index * size, size) for k, a in arrays.items()}
        return step(carry, chunk, index * size)

    carry, done = lax.fori_loop(0, rows // size, whole_chunk, carry), rows - rows % size
    return carry if done == rows else step(carry, {k: a[done:] for k, a in arrays.items()}, done)
