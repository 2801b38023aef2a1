"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgpuops._ops.tables import optimizers
from jaxgpuops._ops.tables.functions import Collection
from jaxgpuops._ops.tables.specs import Bags, Feature, Table


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((24, 40), np.float32), rng.integers(0, 24, (6, 4), np.int32)
    optimizer = optimizers.rowwise_adagrad(0.5)
    collection = Collection({"x": Table(*x.shape)}, {"ids": Feature("x")}, optimizer, stripes=8)

    def step(table: jax.Array, ids: jax.Array) -> jax.Array:
        state, batch = collection.from_arrays({"x": table}), {"ids": ids}
        state = collection.update(state, batch, collection.lookup(state, batch))
        return collection.to_arrays(state)["x"]

    def ragged(table: jax.Array, ids: jax.Array) -> jax.Array:
        bags = Bags(ids.ravel(), lengths=ids[:, 0] % 4)
        return collection.lookup(collection.from_arrays({"x": table}), {"ids": bags})["ids"]

    return {"update_rows": (step, [x, ids]), "segment_ids": (ragged, [x, ids])}
