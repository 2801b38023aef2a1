"""The two loops that run a head's step over its rows, a chunk at a time.

A row counts where `per_row["counts"]` is true; a row with an ignored label, say, does not.
A step gets each per-row array cut to a chunk, with zeros where a row does not count or only fills
the chunk. It returns values for the chunk's rows, and its terms of running sums such as a weight's
gradient. Both loops start from `zeros`, a pair of all the rows' values and the sums, and return it
filled in. A caller whose terms are not simply added, such as rows to scatter, passes its own
`add(sums, terms)`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._engines.chunks.plans import Plan

type Arrays = dict[str, Any]
type Found = tuple[Arrays, Arrays]
type Step = Callable[[Arrays], Found]
type Add = Callable[[Arrays, Arrays], Arrays]


def resized(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Returns `array` with `size` entries along `axis`: cut short, or padded with zeros."""
    edges = [(0, (size - n) * (i == axis), 0) for i, n in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros((), array.dtype), edges)


def _add(sums: Arrays, terms: Arrays) -> Arrays:
    return jax.tree.map(jnp.add, sums, terms)


def over_every_row(step: Step, plan: Plan, per_row: Arrays, zeros: Found, add: Add = _add) -> Found:
    """Runs `step` on every row, whether it counts or not. This loop can be differentiated."""
    counts = per_row["counts"]

    def masked(array: jax.Array) -> jax.Array:
        flags = jnp.expand_dims(counts, range(1, array.ndim))
        return jnp.where(flags, array, jnp.zeros_like(array))

    # A chunk takes every nth row, so that XLA can split it as the rows are split.
    def chunked(array: jax.Array) -> jax.Array:
        padded = resized(array, 0, plan.size * plan.chunks)
        return padded.reshape(plan.size, plan.chunks, *array.shape[1:]).swapaxes(0, 1)

    def joined(chunks: jax.Array) -> jax.Array:
        padded = chunks.swapaxes(0, 1).reshape(plan.size * plan.chunks, *chunks.shape[2:])
        return resized(padded, 0, counts.shape[0])

    def one(sums: Arrays, chunk: Arrays) -> Found:
        of_rows, terms = jax.checkpoint(step, prevent_cse=False)(chunk)
        return add(sums, terms), of_rows

    per_row = jax.tree.map(masked, per_row)
    if plan.is_one_chunk:
        of_rows, terms = step(per_row)
        sums = terms if add is _add else add(zeros[1], terms)
    else:
        sums, of_chunks = lax.scan(one, zeros[1], jax.tree.map(chunked, per_row))
        of_rows = jax.tree.map(joined, of_chunks)
    return jax.tree.map(masked, of_rows), sums


def _order(counts: jax.Array, spare: int) -> jax.Array:
    """Returns the indices of the rows that count, and then rising indices that are out of range."""
    counts = lax.optimization_barrier(counts)  # XLA takes seconds to fold this for constants
    rows = counts.shape[0]
    row, length = lax.iota(jnp.int32, rows), rows + spare
    places = jnp.where(counts, jnp.cumsum(counts, dtype=jnp.int32) - 1, length + row)
    return (
        (rows + lax.iota(jnp.int32, length)).at[places].set(row, mode="drop", unique_indices=True)
    )


def over_rows_that_count(
    step: Step, plan: Plan, per_row: Arrays, zeros: Found, add: Add = _add
) -> Found:
    """Runs `step` only on the rows that count, so that the others take no time.

    Devices that share the classes have the same rows, so they agree on the number of steps.
    """
    order, total = _order(per_row["counts"], plan.size), per_row["counts"].sum(dtype=jnp.int32)
    promises: Arrays = dict(unique_indices=True, indices_are_sorted=True)

    def run(
        start: jax.Array, chunks: jax.Array, size: int, found: Found, is_first: bool = False
    ) -> Found:
        """Runs `chunks` chunks of `size` rows, from place `start` of `order`.

        A lone first chunk sets the sums, which spares a pass over the kernel's gradient.
        """

        def one(number: jax.Array, found: Found) -> Found:
            indices = lax.dynamic_slice_in_dim(order, start + number * size, size)

            def taken(array: jax.Array) -> jax.Array:
                return array.at[indices].get(mode="fill", fill_value=0, **promises)

            def put(array: jax.Array, part: jax.Array) -> jax.Array:
                return array.at[indices].set(part, mode="drop", **promises)

            of_rows, terms = step(jax.tree.map(taken, per_row))
            sums = terms if is_first and add is _add else add(found[1], terms)
            return jax.tree.map(put, found[0], of_rows), sums

        return lax.fori_loop(jnp.zeros_like(chunks), chunks, one, found)

    # A remainder that nearly fills a chunk is done sooner as a whole chunk than as tails.
    spare = min(plan.size // 4, plan.size - plan.tail) if plan.tail else plan.size - 1
    whole = (total + spare) // plan.size
    found, done = zeros, jnp.zeros_like(whole)
    if plan.half:
        halves = (total - whole * plan.size > plan.half - plan.tail).astype(whole.dtype)
        found, done = run(done, halves, plan.half, found, is_first=True), halves * plan.half
    # If the plan has one chunk, either the half chunk runs or the whole one, so each is the first.
    found = run(done, whole, plan.size, found, is_first=plan.is_one_chunk)
    if not plan.tail:
        return found
    done += whole * plan.size
    return run(done, (total - done + plan.tail - 1) // plan.tail, plan.tail, found)
