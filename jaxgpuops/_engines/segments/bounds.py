"""Computes each row's segment id from lengths or offsets, which may hold any integers.

A segment is bad if its length is negative, it reaches outside the data, or it overlaps an earlier
one. A bad segment gets no rows. A row in no segment is DROPPED, or INVALID if any segment is bad.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import arguments
from jaxgpuops._engines.segments import PLANS
from jaxgpuops._engines.segments.indexing import total
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID, MOST_ROWS
from jaxgpuops.extend import define_op


def clipped(values: jax.Array, rows: int) -> jax.Array:
    """Casts to int32, with -1 for the values below 0 and `rows + 1` for those above `rows`."""
    outside = jnp.where(values < 0, jnp.int32(-1), jnp.asarray(rows + 1, jnp.int32))
    return jnp.where(arguments.within(values, rows + 1), values.astype(jnp.int32), outside)


def _from_lengths(lengths: jax.Array, rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    lengths = clipped(lengths, rows)
    steps = jnp.maximum(lengths, 0)
    totals = jnp.cumsum(steps.astype(jnp.uint32), dtype=jnp.uint32)
    # The total passes `rows` before it can wrap around, and all that follows is past the data.
    position, count = lax.iota(jnp.int32, lengths.size), jnp.asarray(lengths.size, jnp.int32)
    is_over = totals > jnp.asarray(rows, jnp.uint32)
    is_past = position >= jnp.min(jnp.where(is_over, position, count), initial=MOST_ROWS)
    ends = jnp.where(is_past, rows, totals.astype(jnp.int32))
    return ends - steps, ends, is_past | (lengths < 0)


def _from_offsets(offsets: jax.Array, rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    offsets = clipped(offsets, rows)
    starts, ends = offsets[:-1], offsets[1:]
    bad = (starts < 0) | (ends < starts) | (ends > rows)
    reach = lax.cummax(jnp.append(jnp.int32(0), jnp.where(bad | (starts == ends), 0, ends)))
    # A row has one segment, so one that reaches back into an earlier segment is bad too.
    return starts, reach[1:], bad | ((starts < reach[:-1]) & (starts < ends))


# Each maps (bounds, rows) to the segments' starts, their ends, and which of them are bad.
BOUNDS = {"lengths": _from_lengths, "offsets": _from_offsets}


class Spans(NamedTuple):
    """Holds each segment's first row, its end, and whether it is bad.

    A row is in the first segment that ends after it, if that segment has begun.
    """

    starts: jax.Array
    ends: jax.Array
    bad: jax.Array
    outside: jax.Array  # the id of a row that is in no segment

    @classmethod
    def of(cls, bounds: jax.Array, given: str, rows: int) -> "Spans":
        """Makes the spans from `bounds`, which are "lengths" or "offsets", as `given` says."""
        starts, ends, bad = BOUNDS[given](bounds, rows)
        outside = jnp.where(bad.any(), jnp.int32(INVALID), jnp.int32(DROPPED))
        return cls(jnp.where(bad, rows, starts), ends, bad, outside)


def _of_spans(*, starts: jax.Array, ends: jax.Array, outside: jax.Array, rows: int) -> jax.Array:
    passed = jnp.cumsum(total(jnp.ones_like(ends), ends, rows), dtype=jnp.int32)
    start = jnp.append(starts, jnp.asarray(rows, jnp.int32))[passed]
    return jnp.where(start <= lax.iota(jnp.int32, rows), passed, outside)


def _of_bounds(*, bounds: jax.Array, given: str, rows: int) -> dict[str, jax.Array]:
    starts, ends, bad, outside = Spans.of(bounds, given, rows)
    return {"ids": _of_spans(starts=starts, ends=ends, outside=outside, rows=rows), "bad": bad}


SEGMENT_IDS = define_op(
    "segment_ids",
    _of_spans,
    axes="starts: _, ends: _, outside: -> ids: _",
    forward=PLANS.segment_ids,
)
CHECK_BOUNDS = define_op(
    "check_bounds",
    _of_bounds,
    axes="bounds: _ -> ids: _, bad: _",
    forward=PLANS.check_bounds,
    results=["ids", "bad"],
)
