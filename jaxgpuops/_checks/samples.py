"""One small call of each op, for `python -m jaxgpuops`. A new op needs a line here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from jaxgpuops import graph, primitives, sparse, tables
from jaxgpuops._ops.segments import samples as segments
from jaxgpuops._ops.sparse.passes import TAKE_ROWS

type Samples = dict[str, tuple[Callable[..., Any], list[Any]]]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).uniform(0.1, 0.9, shape).astype(np.float32)


def _ids(*shape: int, below: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, below, shape, np.int32)


def _each(module: Any, names: str, *args: Any) -> Samples:
    """Returns calls of a module's functions, which have their ops' names, on the same arguments."""
    return {name: (getattr(module, name), list(args)) for name in names.split()}


def _pointwise() -> Samples:
    (x, up), (p, q) = _normal(2, 24, 40), _uniform(2, 24, 40)
    return {
        **_each(jgo, "elu gelu leaky_relu relu sigmoid silu softplus tanh", x),
        "exact_gelu": (partial(jgo.gelu, approximate=False), [x]),
        "gated": (jgo.gated, [x, up]),
        "gated_halves": (jgo.gated, [x]),
        **_each(jgo, "squared_error l2_loss multiclass_cross_entropy", p, q),
        **_each(jgo, "binary_cross_entropy sigmoid_binary_cross_entropy", p, q),
        **_each(primitives, "abs cos exp negative sign sin square sum transpose", p - q),
        **_each(primitives, "add divide multiply subtract", p, q),
        **_each(primitives, "rsqrt sqrt", p),
        "arange": (partial(primitives.arange, 2, 50, 3), []),
        "broadcast_to": (partial(primitives.broadcast_to, shape=(3, 24, 40)), [p]),
        "full": (partial(primitives.full, (24, 40)), [p[0, 0]]),
        "matmul": (primitives.matmul, [p, q.T]),
        "normal": (partial(primitives.normal, shape=(50,)), [jax.random.PRNGKey(0)]),
        "reshape": (partial(primitives.reshape, shape=-1), [p]),
    }


def _losses() -> Samples:
    def focal(stats: jgo.TokenStats) -> jax.Array:
        return -jnp.square(jnp.expm1(stats.log_prob)) * stats.log_prob

    def distilled(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jgo.linear_kl_divergence(x, kernel, x[::-1], kernel, reduction="mean")

    logits, labels, text = _normal(24, 40), _ids(24, below=40), 1 + _ids(2, 3, below=4)
    head = [_normal(24, 16) / 2, _normal(16, 40) / 2, labels]
    joint = [*_normal(2, 2, 4, 16) / 2, _normal(16, 5) / 2, text]
    return {
        **_each(jgo, "softmax log_softmax logsumexp", logits),
        "cross_entropy": (partial(jgo.cross_entropy, reduction="mean"), [logits, labels]),
        "linear_cross_entropy": (partial(jgo.linear_cross_entropy, reduction="mean"), head),
        "linear_log_probs": (jgo.linear_log_probs, head),
        "linear_token_loss": (partial(jgo.linear_token_loss, focal, reduction="mean"), head),
        "linear_kl_divergence": (distilled, head[:2]),
        **_each(jgo, "ctc_loss ctc_align", _normal(2, 7, 5) / 2, text),
        "transducer_loss": (jgo.transducer_loss, [_normal(2, 4, 4, 5) / 2, text]),
        "linear_transducer_loss": (jgo.linear_transducer_loss, joint),
    }


def _norms_and_pools() -> Samples:
    (x, residual), (scale, bias), image = _normal(2, 4, 6, 40), _normal(2, 40), _normal(2, 6, 10, 8)
    window: dict[str, Any] = dict(window_shape=(3, 3), strides=2, padding="SAME")
    pooled = [_normal(24, 1), _ids(24, 1, below=24)]
    return {
        "rms_norm": (lambda x, r, s: jgo.rms_norm(x, s, residual=r), [x, residual, scale]),
        "layer_norm": (jgo.layer_norm, [x, scale, bias]),
        "group_norm": (lambda x, *p: jgo.group_norm(x, 4, *p, activation="silu"), [x, scale, bias]),
        "max_pool": (partial(jgo.max_pool, **window), [image]),
        "avg_pool": (partial(jgo.avg_pool, **window), [image]),
        "max_unpool": (partial(jgo.max_unpool, output_shape=(24,)), pooled),
    }


def _scans_and_selection() -> Samples:
    (u, gates), (B, C), A = _uniform(2, 2, 4, 12), _normal(2, 2, 4, 8), -2 * _uniform(12, 8)
    x, points = _normal(8, 40), _normal(2, 40, 3)
    return {
        "linear_recurrence": (partial(jgo.linear_recurrence, axis=1), [gates, u]),
        "segment_cumsum": (partial(jgo.segment_cumsum, num_segments=3), [A, _ids(12, below=3)]),
        "selective_scan": (jgo.selective_scan, [u, gates, A, B, C]),
        "top_k": (partial(jgo.top_k, k=3), [x]),
        "segment_top_k": (lambda x, i: jgo.segment_top_k(x, 3, i, 5), [x[0], _ids(40, below=5)]),
        "nearest": (partial(jgo.nearest, k=3), [points[:, :8] + 0.1, points]),
        "farthest_points": (partial(jgo.farthest_points, count=4), [points]),
        "sample": (lambda x: jgo.sample(jax.random.key(0), x, top_p=0.9), [x]),
    }


def _embeddings() -> Samples:
    x, bags = _normal(24, 40), _ids(6, 4, below=24)
    specs = {"x": tables.Table(*x.shape)}, {"ids": tables.Feature("x")}
    collection = tables.Collection(*specs, tables.rowwise_adagrad(0.5), stripes=8)

    def sparse_step(table: jax.Array, ids: jax.Array) -> jax.Array:
        rows = sparse.select(table, ids)
        return sparse.sgd(table, rows, rows.values, 0.5)

    def take(blocks: jax.Array) -> jax.Array:  # as `select` does on a mesh
        return TAKE_ROWS(table=blocks, ids=np.int32([[3, 20], [5, -1]]))

    def step(table: jax.Array, ids: jax.Array) -> jax.Array:
        state, batch = collection.from_arrays({"x": table}), {"ids": ids}
        state = collection.update(state, batch, collection.lookup(state, batch))
        return collection.to_arrays(state)["x"]

    def ragged(table: jax.Array, ids: jax.Array) -> jax.Array:
        batch = {"ids": tables.Bags(ids.ravel(), lengths=ids[:, 0] % 4)}
        return collection.lookup(collection.from_arrays({"x": table}), batch)["ids"]

    return {
        "embedding_lookup": (jgo.embedding_lookup, [x, bags.ravel()]),
        "embedding_bag": (jgo.embedding_bag, [x, bags]),
        "embedding_max_bag": (partial(jgo.embedding_bag, combiner="max"), [x, bags]),
        "add_rows": (sparse_step, [x, bags.ravel()]),
        "take_rows": (take, [x.reshape(2, 12, 40)]),
        "update_rows": (step, [x, bags]),
        "segment_ids": (ragged, [x, bags]),
    }


def _graphs() -> Samples:
    def on_edges(function: Callable[..., Any], x: Any, senders: Any, receivers: Any) -> Any:
        return function(graph.Graph.from_edges(senders, receivers, len(x)), x)

    found: dict[str, Callable[..., Any]] = {
        "graph_gather": graph.gather,
        "edge_dot": lambda g, x: graph.edge_dot(g, x, x),
        "edge_softmax": lambda g, x: graph.edge_softmax(g, graph.gather(g, x)),
        "sort_edges": partial(graph.gather, end="receivers"),
        "attention": lambda g, x: graph.attention(g, x, x, x),
        "additive_attention": lambda g, x: graph.additive_attention(g, x[..., 0], x[..., 1], x),
        "gatv2_attention": lambda g, x: graph.gatv2_attention(g, x, x, x[0]),
        "aggregate_var": partial(graph.aggregate, reduce="std"),
    }
    for name in ("sum", "mean", "max", "min"):
        found[f"aggregate_{name}"] = partial(graph.aggregate, reduce=name)
    args = [_normal(12, 2, 8), *_ids(2, 40, below=12)]
    return {name: (partial(on_edges, function), args) for name, function in found.items()}


def samples() -> Samples:
    """Returns a dict from each op's name to a function that calls the op, and its arguments."""
    found = _pointwise() | _losses() | _norms_and_pools() | _scans_and_selection()
    return dict(sorted((found | _embeddings() | _graphs() | segments.samples()).items()))
