"""Each graph op alone. The edges come sorted by receiver, which is the best case for plain JAX."""

from functools import partial
from typing import Any

import jax

from benchmarks.workloads import graphs, neighbours
from benchmarks.workloads.baselines import also_checkpointed, widen
from benchmarks.workloads.graph_baselines import Flat, FlatInBlocks
from benchmarks.workloads.graphs import Size
from benchmarks.workloads.inputs import Floats, segment_ids
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Workload

NAMES = ("gather", "aggregate", "edge_dot", "edge_softmax", "attention", "additive_attention")
GATV2 = "gatv2_attention"
GROUP = "graph ops"


def message_op(
    name: str,
    size: Size,
    heads: int,
    dtype: str,
    skew: str = "power law",
    reduce: str = "sum",
    is_weighted: bool = False,
) -> Workload:
    """`size.width` is that of one head. The last two arguments are for `aggregate`."""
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
    floats = [Floats(shape, dtype) for shape in shapes]
    if name == GATV2:  # a vector that keeps the scores near 1, as an initialiser's does
        floats[2] = Floats(shapes[2], dtype, size.width**-0.5)

    def call(ops: Any, *arrays: jax.Array) -> jax.Array:
        if name != "aggregate":
            return getattr(ops, name)(*arrays)
        return ops.aggregate(arrays[0], weights=arrays[1] if is_weighted else None, reduce=reduce)

    def plain(graph: Any, *arrays: jax.Array) -> jax.Array:
        return call(Flat(*graph), *map(widen, arrays)).astype(arrays[0].dtype)

    def in_blocks(graph: Any, *arrays: jax.Array) -> jax.Array:
        return call(FlatInBlocks(*graph), *arrays).astype(arrays[0].dtype)

    has_edge_values = name in ("edge_dot", "attention", "additive_attention", GATV2)
    variants = {"jax.ops": plain} if name == "gather" else also_checkpointed({"jax.ops": plain})
    if has_edge_values or (name == "aggregate" and reduce in ("sum", "mean")):
        variants[neighbours.VARIANT] = in_blocks
    label = f"{name} {'weighted ' * is_weighted}{reduce}" if name == "aggregate" else name
    of_heads = f"{heads} heads" + f" of {size.width}" * (name != "edge_softmax")
    workload = Workload(
        f"graph.{label} {dtype}, {size.nodes} nodes, {size.edges} edges, {of_heads}, {skew}",
        GROUP,
        lambda graph, *arrays: call(graphs.Ours(*graph), *arrays),
        variants,
        tuple(floats),
    )
    receivers = segment_ids(size.edges, size.nodes, skew)
    return graphs.with_graph(workload, receivers, size.nodes, is_weighted or has_edge_values)


def gatv2_layer(size: Size) -> Workload:
    """The attention of one layer of the GATv2 model. `size.width` is that of all the heads."""
    of_a_head = size._replace(width=size.width // graphs.HEADS)
    return message_op(GATV2, of_a_head, graphs.HEADS, "f32")


def workloads(scale: Scale) -> list[Workload]:
    size = graphs.SMALL_GRAPH._replace(width=32).at(scale)
    op = partial(message_op, size=size, heads=graphs.HEADS, dtype=scale.half)
    found = [op(name, is_weighted=name == "aggregate") for name in NAMES]
    return [*found, gatv2_layer(graphs.SMALL_GRAPH.at(scale))]
