"""Collections of tables, and quantised rows."""

import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops.tables import Bags, Collection, Feature, Table
from tests.cases.table import case, ids, normal, uniform

PACKED = np.random.default_rng(0).integers(0, 256, (12, 24), np.uint8)
PACKED[:, 16:] = np.float32([[i / 64, -1] for i in range(12)]).view(np.uint8)
DECODED = PACKED[:, :16] * np.arange(12)[:, None] / 64 - 1


def collection_of(table):
    tables = {"t": Table(*table.shape, table.dtype)}
    collection = Collection(tables, {"f": Feature("t", "mean")}, jgo.tables.rowwise_adagrad(0.5), 4)
    return collection, collection.from_arrays({"t": table})


def lookup(table, indices, weights):
    collection, state = collection_of(table)
    return collection.lookup(state, {"f": Bags(indices, weights=weights)}, dtype=table.dtype)["f"]


def update(table, indices, gradient):
    collection, state = collection_of(table)
    return collection.to_arrays(collection.update(state, {"f": indices}, {"f": gradient}))["t"]


def dense_update(table, indices, gradient):
    sums = jnp.zeros_like(table).at[indices].add(gradient[:, None] / indices.shape[1])
    is_used = np.isin(np.arange(len(table)), indices)[:, None]
    squares = jnp.where(is_used, jnp.square(sums).mean(1, keepdims=True), 1)
    return table - 0.5 * sums / (jnp.sqrt(squares) + 1e-8)


case(
    "tables lookup",
    lookup,
    lambda t, i, w: (t[i] * w[..., None]).sum(1) / w.sum(1, keepdims=True),
    normal(12, 16),
    ids(8, 5, high=12),
    uniform(8, 5),
    batched=(1, 2),
)
case("tables update", update, dense_update, normal(30, 16), ids(8, 5, high=30), normal(8, 16))
case(
    "embedding_bag 8-bit",
    lambda i, w: jgo.embedding_bag(jgo.QuantizedRows.from_bytes(PACKED, 8), i, weights=w),
    lambda i, w: (DECODED[i] * w[..., None]).sum(1),
    ids(8, 5, high=12),
    normal(8, 5),
    batched=(0, 1),
)
