"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxgpuops as jgo
from jaxgpuops import primitives


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """From each op's name in the table to a function that calls it, and its arguments."""
    rng = np.random.default_rng(0)
    x, y = rng.uniform(0.1, 0.9, (2, 24, 40)).astype(np.float32)
    image, ids = x.reshape(2, 6, 10, 8), rng.integers(0, 24, 24, np.int32)
    window: dict[str, Any] = dict(window_shape=(3, 3), strides=2, padding="SAME")

    def sparse_step(table: jax.Array, ids: jax.Array) -> jax.Array:
        rows = jgo.sparse.select(table, ids)
        return jgo.sparse.sgd(table, rows, rows.values, 0.5)

    found: dict[str, tuple[Callable[..., Any], list[Any]]] = {
        "max_pool": (partial(jgo.max_pool, **window), [image]),
        "avg_pool": (partial(jgo.avg_pool, **window), [image]),
        "max_unpool": (partial(jgo.max_unpool, output_shape=(24,)), [x[:, :1], ids[:, None]]),
        "exact_gelu": (partial(jgo.gelu, approximate=False), [x - y]),
        "cross_entropy": (partial(jgo.cross_entropy, reduction="mean"), [x, ids]),
        "linear_cross_entropy": (
            partial(jgo.linear_cross_entropy, reduction="mean"),
            [x, y.T, ids],
        ),
        "segment_ids": (lambda x, lengths: jgo.segment_sum(x, lengths=lengths), [x, ids[:6] % 5]),
        "embedding_bag": (jgo.embedding_bag, [x, ids.reshape(6, 4)]),
        "embedding_lookup": (jgo.embedding_lookup, [x, ids]),
        "add_rows": (sparse_step, [x, ids]),
        "arange": (partial(primitives.arange, 2, 50, 3), []),
        "broadcast_to": (partial(primitives.broadcast_to, shape=(3, 24, 40)), [x]),
        "full": (partial(primitives.full, (24, 40)), [x[0, 0]]),
        "matmul": (primitives.matmul, [x, y.T]),
        "normal": (partial(primitives.normal, shape=(50,)), [jax.random.PRNGKey(0)]),
        "reshape": (partial(primitives.reshape, shape=-1), [x]),
    }
    binary = ("gated", "add", "subtract", "multiply", "divide")
    for name in {op for _, op in jgo.extend.table()} - found.keys():
        function = getattr(jgo, name, None) or getattr(primitives, name, None)
        if function is None:  # a user's op
            continue
        if name.startswith("segment_"):
            found[name] = partial(function, num_segments=24), [x, ids]
        elif name in binary or name.endswith(("_entropy", "_error", "_loss")):
            found[name] = function, [x, y]
        else:
            found[name] = function, [x if name.endswith("sqrt") else x - y]
    return dict(sorted(found.items()))
