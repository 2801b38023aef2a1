"""Gathers, aggregations and attention over a graph's edges."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import public, wide
from jaxgpuops._engines.segments import variances
from jaxgpuops._engines.segments.locating import checked_weights
from jaxgpuops._ops.graph import attention as attentions
from jaxgpuops._ops.graph import gatv2, passes
from jaxgpuops._ops.graph.softmax import EDGE_SOFTMAX
from jaxgpuops._ops.graph.structure import Graph, in_receiver_order


def _checked(op: str, graph: Any, mask: ArrayLike | None) -> Graph:
    """Checks a graph and its mask, and returns the graph with the mask in it."""
    if not isinstance(graph, Graph):
        raise TypeError(
            f"{op}: graph is a {type(graph).__name__}. Pass what `Graph.from_edges` returned."
        )
    if graph.degrees.ndim != 1:
        raise ValueError(
            f"{op}: graph is a stack of shape {graph.degrees.shape[:-1]}. Use `jax.vmap` over it."
        )
    if mask is None:
        return graph
    mask = jnp.asarray(mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"{op}: mask has dtype {mask.dtype}. Pass booleans, such as `mask != 0`, with True for "
            "the edges to keep."
        )
    arguments.same_shape(op, "mask", mask, (graph.num_edges,), "one boolean for each edge")
    mask = meshes.placed_like(mask, jax.typeof(graph.by_receiver.ids))
    return dataclasses.replace(graph, mask=mask)


def _rows(
    op: str, name: str, value: ArrayLike, count: int, of: str, rank: int = 1, integers: bool = False
) -> jax.Array:
    """An array of at least `rank` axes, with one row for each sender, receiver or edge."""
    array = arguments.as_real(op, value, integers)
    if array.ndim < rank or array.shape[0] != count:
        shape = f"[{count}, ...{', width' * (rank > 1)}]"
        raise ValueError(
            f"{op}: {name} has shape {array.shape}. Pass {shape}: a row for each {of}."
        )
    return array


def _ready(dtype: Any, *arrays: jax.Array) -> list[jax.Array]:
    """Cast so that widening them in a kernel gives the dtype that `dtype` is computed in."""
    return [a if wide(a.dtype) == wide(dtype) else a.astype(dtype) for a in arrays]


@public("end")
def gather(
    graph: Graph,
    x: ArrayLike,
    end: Literal["senders", "receivers"] = "senders",
    *,
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x[senders]` or `x[receivers]`, with a deterministic gradient that sorts nothing.

    A padding edge gets 0, and so does one where the boolean `mask`, `[edges]`, is False. A bad
    sender gets NaN. This is the one graph op that writes a row for each edge: where the rows are
    only to be weighted and combined, use `aggregate`.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 2, 1]), jnp.array([1, 1, -1]), 3)
      >>> print(jgo.graph.gather(graph, jnp.array([5.0, 6, 7])))
      [5. 7. 0.]
    """
    graph = _checked("gather", graph, mask)
    ends = {"senders": graph.by_sender, "receivers": graph.by_receiver}
    arguments.one_of("gather", "end", end, ends)
    x = _rows("gather", "x", x, ends[end].count, end.removesuffix("s"), integers=True)
    return passes.GATHER(segments=ends[end], mask=graph.mask, x=x, implementation=implementation)


@public("reduce")
def aggregate(
    graph: Graph,
    x: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduce: Literal["sum", "mean", "max", "min", "std"] = "sum",
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Combines the messages `weights * x[senders]` at their receivers, without storing them.

    A node without edges gets 0. Messages that tie for an extreme share its gradient.

    Args:
      graph: A `Graph`.
      x: `[senders, ...]`.
      weights: `[edges]`, or with some of `x`'s leading feature axes too: `[edges, heads]` or
        `[edges, heads, width]`.
      reduce: `"sum"`, `"mean"`, `"max"`, `"min"`, or `"std"` for the population's standard
        deviation. A mean divides by the number of edges, whatever their weights.
      mask: `[edges]` booleans. An edge where it is False is as if it were not there, in a mean
        and in an extreme too.

    Returns:
      `[nodes, ...]`.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 2, 1]), jnp.array([1, 1, 0]), 3)
      >>> print(jgo.graph.aggregate(graph, jnp.array([5.0, 6, 7]), reduce="mean"))
      [6. 6. 0.]
    """
    op = "aggregate"
    graph = _checked(op, graph, mask)
    arguments.one_of(op, "reduce", reduce, ("sum", "mean", "max", "min", "std"))
    x = _rows(op, "x", x, graph.num_senders, "sender")
    dtype = x.dtype
    if weights is not None:
        weights = checked_weights(op, weights, (graph.num_edges,), x.shape[1:], "edge")
        dtype = arguments.promoted(op, x, weights)
        [x] = _ready(dtype, x)
    # The backward pass finds a weighted extreme by its value, which must not have been rounded.
    stays_wide = reduce == "std" or (reduce in ("max", "min") and weights is not None)
    result = passes.AGGREGATES["var" if reduce == "std" else reduce](
        graph=graph,
        x=x,
        weights=weights,
        dtype=wide(dtype) if stays_wide else dtype,
        implementation=implementation,
    )
    return (variances.root(result) if reduce == "std" else result).astype(dtype)


def _queries_and_keys(
    op: str, graph: Graph, queries: ArrayLike, keys: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    queries = _rows(op, "queries", queries, graph.num_nodes, "receiver", rank=2)
    keys = arguments.as_real(op, keys)
    shape = (graph.num_senders, *queries.shape[1:])
    arguments.same_shape(op, "keys", keys, shape, "a row for each sender, like those of queries")
    return queries, keys


@public()
def edge_dot(
    graph: Graph,
    queries: ArrayLike,
    keys: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`sum(queries[receivers] * keys[senders], -1)`, without storing either factor.

    `queries` is `[nodes, ..., width]`, `keys` is `[senders, ..., width]`, and the result is
    `[edges, ...]`. A padding edge gets 0, and so does one where the boolean `mask`, `[edges]`, is
    False. An edge with a bad sender gets NaN.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 1]), jnp.array([1, 1]), 2)
      >>> x = jnp.array([[1.0, 0], [2, 3]])
      >>> print(jgo.graph.edge_dot(graph, x, x))
      [ 2. 13.]
    """
    graph = _checked("edge_dot", graph, mask)
    queries, keys = _queries_and_keys("edge_dot", graph, queries, keys)
    dtype = arguments.promoted("edge_dot", queries, keys)
    queries, keys = _ready(dtype, queries, keys)
    return passes.EDGE_DOT(
        graph=graph, queries=queries, keys=keys, dtype=dtype, implementation=implementation
    )


@public()
def edge_softmax(
    graph: Graph,
    scores: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """A softmax of `[edges, ...]` scores over each receiver's edges.

    An edge gets 0 if it is padding, if its score is -inf, or if the boolean `mask`, `[edges]`, is
    False there. That holds even if its receiver has no other edge.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 2, 1]), jnp.array([1, 1, 0]), 3)
      >>> print(jgo.graph.edge_softmax(graph, jnp.array([3.0, 3, 8])))
      [0.5 0.5 1. ]
    """
    graph = _checked("edge_softmax", graph, mask)
    scores = _rows("edge_softmax", "scores", scores, graph.num_edges, "edge")
    return EDGE_SOFTMAX(
        scores=scores, segments=graph.by_receiver, mask=graph.mask, implementation=implementation
    )


def _values(op: str, graph: Graph, values: ArrayLike, heads: tuple[int, ...]) -> jax.Array:
    values = _rows(op, "values", values, graph.num_senders, "sender", rank=2)
    shape = (graph.num_senders, *heads, values.shape[-1])
    arguments.same_shape(op, "values", values, shape, "a row for each sender and head")
    return values


def _bias(op: str, graph: Graph, bias: ArrayLike, heads: tuple[int, ...]) -> jax.Array:
    bias, shape = arguments.as_bias(op, bias), (graph.num_edges, *heads)
    arguments.same_shape(op, "bias", bias, shape, "one number for each edge and head")
    return bias


def _in_the_best_order(graph: Graph, *of_edges: jax.Array | None) -> Graph:
    """Renumbers the edges by receiver, unless an array over edges ties them to their order."""
    is_free = all(array is None for array in (graph.mask, *of_edges))
    return in_receiver_order(graph) if is_free else graph


def _attend(
    op: str,
    attend: Callable[..., jax.Array],
    graph: Graph,
    operands: tuple[jax.Array, jax.Array],
    factor: jax.Array,
    heads: tuple[int, ...],
    values: ArrayLike,
    bias: ArrayLike | None,
    implementation: str | None,
) -> jax.Array:
    """The mean of the senders' values under a softmax of the scores, in float32 or wider."""
    values = _values(op, graph, values, heads)
    bias = None if bias is None else _bias(op, graph, bias, heads)
    graph = _in_the_best_order(graph, bias)
    dtype = arguments.promoted(op, *operands, values, *[] if bias is None else [bias])
    queries, keys, values = _ready(dtype, *operands, values)
    arrays = dict(queries=queries, keys=keys, values=values, factor=factor.astype(wide(dtype)))
    return attend(graph=graph, bias=bias, dtype=dtype, implementation=implementation, **arrays)


def _scalar(op: str, name: str, value: ArrayLike) -> jax.Array:
    array = jnp.asarray(value)
    arguments.same_shape(op, name, array, (), "one number")
    return array


@public()
def attention(
    graph: Graph,
    queries: ArrayLike,
    keys: ArrayLike,
    values: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Dot-product attention of each node over the senders of its edges, as in graph transformers.

    The weights are `edge_softmax(scale * edge_dot(queries, keys) + bias)`. On a GPU neither
    pass writes a row for each edge. The backward pass needs the arguments, and two numbers for
    each node and head. A node without edges gets 0.

    Args:
      graph: A `Graph`.
      queries: `[nodes, heads, width]`.
      keys: `[senders, heads, width]`.
      values: `[senders, heads, value width]`.
      scale: By default `1 / sqrt(width)`.
      bias: `[edges, heads]`. A bias of -inf masks its edge for that head.
      mask: `[edges]` booleans. An edge where it is False is as if it were not there.

    Returns:
      `[nodes, heads, value width]`.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 1]), jnp.array([1, 1]), 2)
      >>> ones, values = jnp.ones((2, 1, 4)), jnp.array([[[2.0]], [[6.0]]])
      >>> print(jgo.graph.attention(graph, ones, ones, values)[:, 0, 0])
      [0. 4.]
    """
    op = "attention"
    graph = _checked(op, graph, mask)
    queries, keys = _queries_and_keys(op, graph, queries, keys)
    factor = _scalar(op, "scale", max(queries.shape[-1], 1) ** -0.5 if scale is None else scale)
    attend, heads = attentions.by_products, queries.shape[1:-1]
    return _attend(op, attend, graph, (queries, keys), factor, heads, values, bias, implementation)


@public()
def additive_attention(
    graph: Graph,
    receiver_scores: ArrayLike,
    sender_scores: ArrayLike,
    values: ArrayLike,
    *,
    negative_slope: ArrayLike = 0.2,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The attention of GAT (Veličković et al., 2018). See `attention`.

    An edge's score is `leaky_relu(receiver_scores[receiver] + sender_scores[sender]) + bias`.

    Args:
      graph: A `Graph`.
      receiver_scores: `[nodes, heads]`.
      sender_scores: `[senders, heads]`.
      values: `[senders, heads, width]`.
      negative_slope: That of the leaky ReLU.
      bias: `[edges, heads]`, which is added after the leaky ReLU.
      mask: `[edges]` booleans. An edge where it is False is as if it were not there.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 1]), jnp.array([1, 1]), 2)
      >>> scores, values = jnp.zeros((2, 1)), jnp.array([[[2.0]], [[6.0]]])
      >>> print(jgo.graph.additive_attention(graph, scores, scores, values)[:, 0, 0])
      [0. 4.]
    """
    op = "additive_attention"
    graph = _checked(op, graph, mask)
    receiver_scores = _rows(op, "receiver_scores", receiver_scores, graph.num_nodes, "receiver")
    sender_scores, heads = arguments.as_real(op, sender_scores), receiver_scores.shape[1:]
    shape = (graph.num_senders, *heads)
    arguments.same_shape(op, "sender_scores", sender_scores, shape, "one for each sender and head")
    slope = _scalar(op, "negative_slope", negative_slope)
    attend, operands = attentions.by_sums, (receiver_scores, sender_scores)
    return _attend(op, attend, graph, operands, slope, heads, values, bias, implementation)


@public()
def gatv2_attention(
    graph: Graph,
    receiver_features: ArrayLike,
    sender_features: ArrayLike,
    vector: ArrayLike,
    *,
    values: ArrayLike | None = None,
    edge_features: ArrayLike | None = None,
    negative_slope: ArrayLike = 0.2,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The attention of GATv2 (Brody et al., 2022). See `attention`.

    An edge's score is `sum(vector * leaky_relu(total), -1) + bias`, where `total` is
    `receiver_features[receiver] + sender_features[sender] + edge_features`. On a GPU neither pass
    stores the totals. The backward pass needs the arguments, and one number for each edge and head.

    Args:
      graph: A `Graph`.
      receiver_features: `[nodes, heads, width]`.
      sender_features: `[senders, heads, width]`.
      vector: `[heads, width]`.
      values: `[senders, heads, value width]`. By default they are `sender_features`.
      edge_features: `[edges, heads, width]`.
      negative_slope: That of the leaky ReLU.
      bias: `[edges, heads]`. A bias of -inf masks its edge for that head.
      mask: `[edges]` booleans. An edge where it is False is as if it were not there.

    Returns:
      `[nodes, heads, value width]`.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 1]), jnp.array([1, 1]), 2)
      >>> x = jnp.array([[[2.0, 6]], [[6.0, 2]]])
      >>> print(jgo.graph.gatv2_attention(graph, x, x, jnp.ones((1, 2)))[:, 0, 0])
      [0. 4.]
    """
    op = "gatv2_attention"
    graph = _checked(op, graph, mask)
    received = _rows(op, "receiver_features", receiver_features, graph.num_nodes, "receiver", 2)
    row, heads = received.shape[1:], received.shape[1:-1]

    def like_a_row(name: str, value: ArrayLike, leading: tuple[int, ...], why: str) -> jax.Array:
        array = arguments.as_real(op, value)
        arguments.same_shape(op, name, array, (*leading, *row), f"{why} of receiver_features")
        return array

    senders, edges = (graph.num_senders,), (graph.num_edges,)
    arrays = dict(
        receiver_features=received,
        sender_features=like_a_row(
            "sender_features", sender_features, senders, "a row for each sender, like those"
        ),
        vector=like_a_row("vector", vector, (), "that of one row"),
    )
    if values is not None:
        arrays["values"] = _values(op, graph, values, heads)
    if edge_features is not None:
        why = "a row for each edge, like those"
        arrays["edge_features"] = like_a_row("edge_features", edge_features, edges, why)
    bias = None if bias is None else _bias(op, graph, bias, heads)
    dtype = arguments.promoted(op, *arrays.values(), *[] if bias is None else [bias])
    ready = dict(zip(arrays, _ready(dtype, *arrays.values())))
    return gatv2.attend(
        implementation=implementation,
        graph=_in_the_best_order(graph, bias, arrays.get("edge_features")),
        slope=_scalar(op, "negative_slope", negative_slope).astype(wide(dtype)),
        bias=bias,
        dtype=dtype,
        **dict.fromkeys(["values", "edge_features"]) | ready,
    )
