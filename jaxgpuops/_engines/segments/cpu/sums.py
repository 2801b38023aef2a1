"""Segment sums on a CPU, as accurate as the reference's but without a float64 copy of the rows.

Narrow rows are cast to float64 a chunk at a time. Wide rows stay in float32, and each long segment
is split into partial sums that are short enough to be accurate. Short bags that all have one length
need no scatter at all.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.segments import readers
from jaxgpuops._engines.segments.cpu import chunks
from jaxgpuops._engines.segments.indexing import scatter, total, updated
from jaxgpuops._engines.segments.jobs import DROPPED, MOST_ROWS, SHORT, Reduce, State

# Up to this width, or this many elements, finding the long segments costs more than float64 does.
_NARROW, _SMALL = 8, 2**15
_CAST_AT_ONCE = 2**12  # elements
_GATHERS = 8  # XLA fuses this many gathers into their sum.


def _add_rows(job: Reduce, targets: jax.Array, heights: list[int], dtype: Any) -> list[Any]:
    """Adds each of the job's rows to the row `targets[entry]` of some tables of zeros.

    The tables have these `heights`, and the second one's row numbers follow the first one's. It
    returns a list of tables for the reader's values, and another for its aux if the job keeps that.
    """
    (entries,), width = job.ids.shape, job.shape[1]
    if job.gather_indices is None and job.operands.keys() - {"per_segment"}:  # for a chunk to index
        job = dataclasses.replace(job, gather_indices=lax.iota(jnp.int32, entries))
    arrays = chunks.per_entry(job) | {"targets": targets}
    is_cast = dtype != wide(job.row.dtype)
    size = chunks.size(entries, width, _CAST_AT_ONCE) if is_cast else chunks.size(entries, width)
    if job.gather_indices is None:
        arrays["values"] = job.values
        if job.reader is readers.ROWS and job.weights is None and job.values.dtype == dtype:
            size = entries  # the rows are in memory as they are

    def add_chunk(sums: list[Any], chunk: chunks.Arrays, _first: Any) -> list[Any]:
        fields: dict[str, Any] = {name: a for name, a in chunk.items() if name != "targets"}
        rows = job.reader.reference(dataclasses.replace(job, **fields))
        targets = jnp.where(rows.ids >= 0, chunk["targets"], DROPPED)
        summed: tuple[Any, ...] = rows.values, rows.aux
        return [
            [
                updated("add", table, targets - sum(heights[:i]), terms.astype(dtype))
                for i, table in enumerate(tables)
            ]
            for tables, terms in zip(sums, summed)
        ]

    zeros = [jnp.zeros((height, width), dtype) for height in heights]
    return chunks.loop(add_chunk, [zeros] * (1 + job.keeps_aux), arrays, size)


class _Slots(NamedTuple):
    """Splits each long segment's sum into partial sums of about `SHORT` rows, called slots."""

    targets: jax.Array  # for each row its segment, or the number of segments plus its slot
    firsts: jax.Array  # for each segment its first slot, or -1
    capacity: int  # the most slots that any ids can need

    @classmethod
    def of(cls, ids: jax.Array, count: int) -> "_Slots":
        """Gives each long segment a power of two of slots, and deals its rows out to them."""
        sizes = total(jnp.ones_like(ids), ids, count)
        is_long = sizes > SHORT
        slots = jnp.where(is_long, 1 << (32 - lax.clz((sizes - 1) // SHORT)), 0)
        firsts = jnp.where(is_long, jnp.cumsum(slots, dtype=jnp.int32) - slots, -1)
        bases = jnp.where(is_long, count + firsts, lax.iota(jnp.int32, count))
        base, mask = (
            a.at[ids].get(mode="clip", wrap_negative_indices=False)
            for a in (bases, jnp.maximum(slots - 1, 0))
        )
        # A hash of the position picks the slot, so that no period in the ids fills only one.
        bits = lax.iota(jnp.uint32, len(ids))
        for _ in range(2):
            bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
        targets = base + ((bits ^ (bits >> 16)).astype(jnp.int32) & mask)
        targets = jnp.where((ids >= 0) & (ids < count), targets, DROPPED)
        return cls(targets, firsts, 2 * len(ids) // SHORT)

    def joined(self, sums: jax.Array, parts: jax.Array) -> jax.Array:
        """Returns the short segments' `sums`, with the long ones' added from the slots' `parts`."""
        segments, slots = lax.iota(jnp.int32, len(sums)), lax.iota(jnp.int32, self.capacity)
        owners = scatter("max", -1, segments, self.firsts, self.capacity)  # -1 but in a first slot
        first_slots = lax.cummax(jnp.where(owners >= 0, slots, 0))
        return updated("add", sums, owners, total(parts, first_slots, self.capacity))


def _equal_bag_sums(job: Reduce, length: int) -> State:
    """Sums bags of one `length` without a scatter: each step adds the next few rows of them all."""
    steps = -(-length // _GATHERS)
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

    assert job.gather_indices is not None
    given = {"gather_indices": by_step(job.gather_indices, DROPPED)}
    if job.weights is not None:
        given["weights"] = by_step(job.weights, 0)
    return State(lax.scan(add, jnp.zeros(job.shape, wide(job.row.dtype)), given)[0], None)


def reduce(job: Reduce) -> State:
    """Returns the sums of the reader's values and, if the job keeps it, of its aux."""
    entries, width, dtype = len(job.ids), job.shape[1], wide(job.row.dtype)
    if job.length and entries * width > _SMALL:
        return _equal_bag_sums(job, job.length)
    is_small = job.count <= entries and (width <= _NARROW or entries * width <= _SMALL)
    if dtype != jnp.float32 or job.is_short or entries <= SHORT:
        sums = [table for [table] in _add_rows(job, job.ids, [job.count], dtype)]
    elif is_small or job.count + entries > MOST_ROWS:  # the slots' numbers must fit int32
        with jax.enable_x64():
            found = _add_rows(job, job.ids, [job.count], jnp.float64)
            sums = [table.astype(dtype) for [table] in found]
    else:
        slots = _Slots.of(job.ids, job.count)
        if 2 * job.count < entries:  # copying the sums costs less than a second scatter
            found = _add_rows(job, slots.targets, [job.count + slots.capacity], dtype)
            found = [jnp.split(table, [job.count]) for [table] in found]
        else:
            found = _add_rows(job, slots.targets, [job.count, slots.capacity], dtype)
        sums = [slots.joined(*tables) for tables in found]
    return State(sums[0], sums[1] if job.keeps_aux else None)
