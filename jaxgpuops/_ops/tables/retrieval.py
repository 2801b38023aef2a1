"""Finds the rows of one table that are nearest to some queries, where the rows lie.

Each device searches the rows that it holds, in the table's own order so that ties go to the lower
id. The devices then exchange only their k candidates for each query.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.embeddings.quantized import QuantizedRows
from jaxgpuops._engines.selection import checks
from jaxgpuops._engines.selection.cuts import NOWHERE
from jaxgpuops._engines.selection.nearest import NEAREST
from jaxgpuops._engines.selection.points import along
from jaxgpuops._engines.selection.top_k import TOP_K, Best
from jaxgpuops._ops.tables import placement
from jaxgpuops._ops.tables.layout import Buffer
from jaxgpuops._ops.tables.placement import Placement
from jaxgpuops._ops.tables.schema import Schema, State, arrays_of


def _held_ids(buffer: Buffer, table: str, place: Placement) -> jax.Array:
    """Returns the ascending ids of this device's rows of a table. The ends may lie outside it."""
    start, count = buffer.starts[table], dict(buffer.tables)[table]
    if place.devices == 1:
        return lax.iota(jnp.int32, count)
    tops = buffer.unstored_row(np.arange(buffer.stripes) * buffer.depth)  # each stripe's first row
    own = jnp.asarray(np.sort(np.int32(tops).reshape(place.devices, -1)))[place.first_row(1)]
    layers = np.arange(start - start % buffer.stripes, start + count, buffer.stripes)
    return (own[None] + (layers - start).astype(np.int32)[:, None]).ravel()


def _merged(place: Placement, own: Best, is_l2: bool, implementation: str | None) -> Best:
    """Returns the best of all devices' candidates, for this device's share of the queries."""
    k = own[0].shape[1]
    is_own = (lax.iota(jnp.int32, place.devices * k) // k == place.first_row(1))[None]
    scores, ids = (place.summed(jnp.where(is_own, jnp.tile(a, place.devices), 0)) for a in own)
    best: dict[str, Any] = {"outputs": ("indices",), "implementation": implementation}
    [by_id] = TOP_K(x=-jnp.where(ids < 0, NOWHERE, ids), k=ids.shape[1], **best)
    scores, ids = along(scores, by_id, are_distinct=True), along(ids, by_id)
    [at] = TOP_K(x=lax.stop_gradient(-scores if is_l2 else scores), k=k, **best)
    return along(scores, at, are_distinct=True), along(ids, at)


def _on_a_device(
    buffer: Buffer, table: str, place: Placement, rows: Any, queries: jax.Array, **options: Any
) -> Best:
    """Searches this device's `rows` of a buffer. `options` are k, the metric and the backend."""
    stored, bits = (rows.data, rows.bits) if isinstance(rows, QuantizedRows) else (rows, None)
    ids, count = _held_ids(buffer, table, place), dict(buffer.tables)[table]
    is_row = (ids >= 0) & (ids < count)
    held = buffer.stored_row(ids + buffer.starts[table]) - place.first_row(len(stored))
    scores, at = NEAREST(
        queries=queries,
        points=stored,
        rows=jnp.where(is_row, held, 0),
        mask=None if place.devices == 1 else is_row,
        bits=bits,
        outputs=2,
        **options,
    )
    if not place.axes:
        return scores, at
    own = scores, jnp.where(at < 0, -1, ids[jnp.maximum(at, 0)])
    return _merged(place, own, options["metric"] == "l2", options["implementation"])


@public("schema", "table", "k", "metric")
def nearest(
    schema: Schema,
    state: State,
    table: str,
    queries: ArrayLike,
    k: int,
    metric: str,
    *,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the scores and ids of a table's k best rows for each query."""
    op = "Collection.nearest"
    arguments.one_of(op, "table", table, list(schema.tables))
    buffer = schema.buffer_of(table)
    k, queries = checks.as_k(op, "k", k), arguments.as_real(op, queries)
    checks.check_queries(op, queries, buffer.width, metric)
    rows, flat = arrays_of(op, state, buffer)["rows"], jax.lax.collapse(queries, 0, -1)
    place = Placement.of(op, schema.stripes, *jax.tree.leaves(rows))
    options: dict[str, Any] = dict(k=k, metric=metric, implementation=implementation)
    search = functools.partial(_on_a_device, buffer, table, place, **options)
    found = place.on_each_device(search, rows, flat, out=place.spec_for(flat.shape[0]))
    scores, ids = (placement.split_as(a, [flat]).reshape(*queries.shape[:-1], k) for a in found)
    return scores, ids
