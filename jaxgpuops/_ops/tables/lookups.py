"""Looks up all the features of a batch, with one `embedding_bag` for each buffer."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public, wide
from jaxgpuops._engines.embeddings import codings
from jaxgpuops._engines.embeddings.passes import BAGS, are_short
from jaxgpuops._engines.embeddings.quantized import QuantizedRows
from jaxgpuops._engines.segments import shards
from jaxgpuops._engines.segments.indexing import take
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._ops.tables import batches, placement, routing, uses
from jaxgpuops._ops.tables.batches import Group, Packed, Results
from jaxgpuops._ops.tables.layout import Buffer
from jaxgpuops._ops.tables.placement import Placement
from jaxgpuops._ops.tables.schema import Schema, State, arrays_of
from jaxgpuops._ops.tables.specs import Bags
from jaxgpuops._ops.tables.uses import Uses

_OP = "Collection.lookup"


def checked_dtype(dtype: Any) -> np.dtype | None:
    """Checks the dtype that a caller asks the results to have."""
    if dtype is None:
        return None
    if (dtype := jnp.dtype(dtype)) not in arguments.FLOATS:
        raise TypeError(f"{_OP}: dtype={dtype}. Pass float32, bfloat16, float16 or float64.")
    return jax.dtypes.canonicalize_dtype(dtype)


def _default_dtype(buffer: Buffer, rows: Any) -> np.dtype:
    """A result's gradient has its dtype, and that of a large batch's mean underflows float16."""
    if isinstance(rows, QuantizedRows) or buffer.dtype == jnp.float16:
        return np.dtype(np.float32)
    return buffer.dtype


def _sums(
    groups: Sequence[Group],
    place: Placement,
    rows: Any,
    listed: Uses,
    count: int,
    dtype: np.dtype | None,
    implementation: str | None,
) -> jax.Array:
    """Adds up this device's rows in each of `count` bags. A `dtype` of None leaves them wide."""
    table, coding, decoded = codings.stored(_OP, rows)
    members = [member for group in groups for member in group.members]
    lengths = {member.longest_bag for member in members}
    is_dense = not any(group.ragged for group in groups)
    is_short = all(are_short(length) for length in lengths)
    own = decoded or table.dtype
    sums = BAGS["sum"](
        table=table,
        indices=shards.local_rows(listed.rows, len(table), place.axes),
        segments=listed.segments(count),
        weights=listed.weights,
        combiner="sum",
        coding=coding,
        is_covered=is_dense and all(member.columns != 0 for member in members),
        is_short=is_short,
        length=min(lengths) if is_short and len(lengths) == 1 and is_dense else None,
        dtype=own if dtype is not None and dtype == own else wide(own),
        implementation=implementation,
    )
    return sums if dtype is None else sums.astype(dtype)


def _routed(
    group: Group, place: Placement, rows: Any, listed: Uses, dtype: Any, implementation: Any
) -> Results:
    """Returns this device's examples of a group of sequences, whose rows their owners send."""

    def rows_of(asked: jax.Array) -> jax.Array:
        own = Uses(
            jnp.where(asked >= 0, take(listed.rows, asked), DROPPED),
            lax.iota(jnp.int32, len(asked)),
            None if listed.weights is None else take(listed.weights, asked),
        )
        return _sums([group], place, rows, own, len(asked), dtype, implementation)

    found = routing.Route.of(place, listed.rows, rows.shape[0]).fetched(rows_of)
    width = group.buffer.width
    return Results(found.reshape(-1, group.slots, width), jnp.zeros((0, width), dtype))


def _on_a_device(
    groups: Sequence[Group],
    place: Placement,
    dtype: np.dtype,
    implementation: str | None,
    rows: Any,
    packed: Sequence[Packed],
) -> list[Results]:
    """Pools the rows that this device holds, and exchanges the sums."""
    listed = {g: uses.uses_of(g, own, implementation) for g, own in zip(groups, packed)}
    found = {
        group: _routed(group, place, rows, listed[group], dtype, implementation)
        for group in groups
        if routing.is_routed(group, place)
    }
    if pooled := [group for group in groups if group not in found]:
        joined = uses.joined(pooled, [listed[group] for group in pooled])
        edges = list(itertools.accumulate((group.bags for group in pooled), initial=0))
        rounded_to = dtype if place.devices == 1 else None  # else only once the parts are added
        sums = _sums(pooled, place, rows, joined, edges[-1], rounded_to, implementation)
        for group, start, end in zip(pooled, edges, edges[1:]):
            parts = group.results_from(lax.slice_in_dim(sums, start, end))
            found[group] = Results(*[place.summed(part).astype(dtype) for part in parts])
    return [found[group] for group in groups]


@public("schema", "dtype")
def lookup(
    schema: Schema,
    state: State,
    batch: dict[str, Bags],
    dtype: np.dtype | None,
    *,
    implementation: str | None,
) -> dict[str, jax.Array]:
    """Returns each feature's result, for a checked batch."""
    pooled, given = dict[str, jax.Array](), jax.tree.leaves(batch)
    for buffer in schema.buffers:
        if not (groups := batches.groups_of(_OP, buffer, schema.features, batch)):
            continue
        rows = arrays_of(_OP, state, buffer)["rows"]
        place = Placement.of(_OP, schema.stripes, *jax.tree.leaves(rows))
        own_dtype = _default_dtype(buffer, rows) if dtype is None else dtype
        sizes = [(group.batch, group.bags - group.batch * group.slots) for group in groups]
        found = place.on_each_device(
            functools.partial(_on_a_device, groups, place, own_dtype, implementation),
            rows,
            [group.pack(batch) for group in groups],
            out=[Results(*map(place.spec_for, own)) for own in sizes],
        )
        for group, results in zip(groups, found):
            pooled |= group.by_feature(Results(*[placement.split_as(a, given) for a in results]))
    return pooled
