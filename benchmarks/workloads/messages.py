"""Each graph op alone. The edges come sorted by receiver, which is the best case for plain JAX."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import gatv2_scores, graphs, neighbours, segments, statistics
from benchmarks.workloads.graphs import Size
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.segments import IN_BOUNDS, Scatters
from benchmarks.workloads.spec import (
    DTYPES,
    Floats,
    Function,
    Ids,
    Workload,
    also_checkpointed,
    widen,
)
from jaxgpuops.graph import Graph

NAMES = ("gather", "aggregate", "edge_dot", "edge_softmax", "attention", "additive_attention")
GATV2 = "gatv2_attention"


class _Plain:
    """`jaxgpuops.graph` in `jax.ops`. Gathers and scatters have two axes, which is faster."""

    def __init__(self, graph: Graph) -> None:
        self.senders, self.receivers = graph.by_sender.ids, graph.by_receiver.ids
        self.scatters, self.has_edges = (
            Scatters(graph.num_nodes, True, IN_BOUNDS),
            graph.degrees > 0,
        )

    def _at(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        flat = x.reshape(len(x), -1).at[ids]
        rows = flat.get(mode=IN_BOUNDS, indices_are_sorted=ids is self.receivers)
        return rows.reshape(-1, *x.shape[1:])

    def gather(self, x: jax.Array) -> jax.Array:
        return self._at(x, self.senders)

    def aggregate(
        self, x: jax.Array, weights: jax.Array | None = None, reduce: str = "sum"
    ) -> jax.Array:
        messages = self.gather(x.reshape(len(x), -1))
        if weights is not None:
            messages *= jnp.repeat(weights, x.shape[-1], axis=1)
        if reduce == "std":
            combined = statistics.std(self.scatters, messages, self.receivers)
        else:
            combined = getattr(self.scatters, reduce)(messages, self.receivers)
        if reduce == "max":
            combined = jnp.where(self.has_edges[:, None], combined, 0)
        return combined.reshape(x.shape)

    def edge_dot(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        return (self._at(queries, self.receivers) * self.gather(keys)).sum(-1)

    def edge_softmax(self, scores: jax.Array) -> jax.Array:
        return segments.softmax_by_hand(self.scatters)(scores, self.receivers)

    def attention(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        scores = self.edge_dot(queries, keys) * queries.shape[-1] ** -0.5
        return self.aggregate(values, self.edge_softmax(scores))

    def additive_attention(
        self, of_receivers: jax.Array, of_senders: jax.Array, values: jax.Array
    ) -> jax.Array:
        scores = self._at(of_receivers, self.receivers) + self.gather(of_senders)
        return self.aggregate(values, self.edge_softmax(jax.nn.leaky_relu(scores, 0.2)))

    def gatv2_attention(self, received: jax.Array, sent: jax.Array, vector: jax.Array) -> jax.Array:
        totals = self._at(received, self.receivers) + self.gather(sent)
        scores = (vector * jax.nn.leaky_relu(totals, 0.2)).sum(-1)
        return self.aggregate(sent, self.edge_softmax(scores))


class _InBlocks(_Plain):
    """Sums the neighbours in blocks of eight, in both passes."""

    def __init__(self, graph: Graph, blocks: Any) -> None:
        super().__init__(graph)
        self.graph, self.blocks = graph, blocks

    def gather(self, x: jax.Array) -> jax.Array:
        return super().gather(widen(x))  # so that its gradient is added up in float32

    def edge_dot(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        return neighbours.edge_dot(self.graph, self.blocks, queries, keys)

    def additive_attention(self, of_receivers: jax.Array, *rest: jax.Array) -> jax.Array:
        return super().additive_attention(widen(of_receivers), *rest)

    def gatv2_attention(self, received: jax.Array, sent: jax.Array, vector: jax.Array) -> jax.Array:
        scores = gatv2_scores.scores(self.graph, self.blocks, received, sent, vector)
        return self.aggregate(sent, self.edge_softmax(scores))

    def aggregate(
        self, x: jax.Array, weights: jax.Array | None = None, reduce: str = "sum"
    ) -> jax.Array:
        sums = neighbours.aggregate(self.graph, self.blocks, x, weights)
        return sums if reduce == "sum" else sums / jnp.maximum(self.graph.degrees, 1)[:, None, None]


def message_op(
    group: str,
    name: str,
    size: Size,
    heads: int,
    dtype: str,
    skew: str = "power law",
    reduce: str = "sum",
    is_weighted: bool = False,
) -> Workload:
    """`size.width` is that of one head. The last two arguments are for `aggregate`."""
    senders = Ids((size.edges,), partial(data.table_ids, size.edges, size.nodes, "uniform"))
    receivers = Ids((size.edges,), partial(data.sorted_ids, size.edges, size.nodes, skew))
    has_edge_values = name in ("edge_dot", "attention", "additive_attention", GATV2)
    has_blocks = has_edge_values or (name == "aggregate" and reduce in ("sum", "mean"))
    structure, leaves = graphs.graph_inputs(
        senders, receivers, size.nodes, has_blocks, is_weighted or has_edge_values
    )
    of_nodes, of_edges = (size.nodes, heads, size.width), (size.edges, heads)
    shapes = {
        "gather": [of_nodes],
        "aggregate": [of_nodes, *[of_edges] * is_weighted],
        "edge_dot": [of_nodes] * 2,
        "edge_softmax": [of_edges],
        "attention": [of_nodes] * 3,
        "additive_attention": [of_nodes[:2], of_nodes[:2], of_nodes],
        GATV2: [of_nodes, of_nodes, of_nodes[1:]],
    }[name]
    floats = [Floats(shape, DTYPES[dtype]) for shape in shapes]
    if name == GATV2:  # a vector that keeps the scores near 1, as an initialiser's does
        floats[2] = Floats(shapes[2], DTYPES[dtype], size.width**-0.5)

    def call(op: Function, arrays: tuple[jax.Array, ...]) -> jax.Array:
        if name != "aggregate":
            return op(*arrays)
        return op(arrays[0], weights=arrays[1] if is_weighted else None, reduce=reduce)

    def ours(*args: jax.Array) -> jax.Array:
        graph, _ = structure.unflatten(args[len(shapes) :])
        return call(partial(getattr(jgo.graph, name), graph), args[: len(shapes)])

    def plain(*args: jax.Array) -> jax.Array:
        graph, _ = structure.unflatten(args[len(shapes) :])
        op = getattr(_Plain(graph), name)
        return call(op, tuple(map(widen, args[: len(shapes)]))).astype(args[0].dtype)

    def in_blocks(*args: jax.Array) -> jax.Array:
        op = getattr(_InBlocks(*structure.unflatten(args[len(shapes) :])), name)
        return call(op, args[: len(shapes)]).astype(args[0].dtype)

    variants = {"jax.ops": plain} if name == "gather" else also_checkpointed({"jax.ops": plain})
    if has_blocks:
        variants[neighbours.VARIANT] = in_blocks
    label = f"{name} {'weighted ' * is_weighted}{reduce}" if name == "aggregate" else name
    of_heads = f"{heads} heads" + f" of {size.width}" * (name != "edge_softmax")
    return Workload(
        f"graph.{label} {dtype}, {size.nodes} nodes, {size.edges} edges, {of_heads}, {skew}",
        group,
        ours,
        variants,
        (*floats, *leaves),
        rereads=None,
    )


def gatv2_layer(size: Size) -> Workload:
    """The attention of one layer of the GATv2 model. `size.width` is that of all the heads."""
    of_a_head = size._replace(width=size.width // graphs.HEADS)
    return message_op("graph ops", GATV2, of_a_head, graphs.HEADS, "f32")


def workloads(scale: Scale) -> list[Workload]:
    size = graphs.SMALL_GRAPH._replace(width=32).at(scale)
    return [
        message_op(
            "graph ops", name, size, graphs.HEADS, scale.half, is_weighted=name == "aggregate"
        )
        for name in NAMES
    ] + [gatv2_layer(graphs.SMALL_GRAPH.at(scale))]
