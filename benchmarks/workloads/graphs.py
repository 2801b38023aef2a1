"""Graph networks on a fixed graph. The baselines may have the edges sorted beforehand too."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks.workloads import neighbours, segments
from benchmarks.workloads.baselines import mean_square
from benchmarks.workloads.graph_baselines import Plain, RowMajor, RowMajorInBlocks
from benchmarks.workloads.inputs import Floats, Ids, Shape, segment_ids, table_ids
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Workload
from jaxgpuops.graph import Graph

GROUP = "graphs"
HEADS = 4


class Size(NamedTuple):
    nodes: int
    edges: int
    width: int

    def at(self, scale: Scale) -> "Size":
        return Size(scale.batch(self.nodes), scale.batch(self.edges), scale.side(self.width))

    def __str__(self) -> str:
        return f"{self.nodes} nodes, {self.edges} edges, width {self.width}"


SMALL_GRAPH, LARGE_GRAPH = Size(169_343, 2_500_000, 256), Size(2_450_000, 126_000_000, 128)
ATOMS = Size(20_000, 10**6, 128)


def _with_tree(workload: Workload, make: Callable[..., Any], *ids: Ids) -> Workload:
    """Appends the leaves of the pytree `make(*ids)` to a workload's inputs.

    Each contender gets that tree, which is made before the timed step, as its first argument.
    """
    types = jax.eval_shape(make, *[jax.ShapeDtypeStruct(i.shape, i.dtype) for i in ids])
    made = functools.cache(lambda: jax.device_get(jax.tree.leaves(make(*[i.make() for i in ids]))))
    leaves, structure = jax.tree.flatten(types)
    more = [Ids(leaf.shape, lambda i=i: made()[i], leaf.dtype) for i, leaf in enumerate(leaves)]
    count = len(workload.inputs)

    def with_tree_first(contender: Function, *arrays: jax.Array) -> Any:
        return contender(structure.unflatten(arrays[count:]), *arrays[:count])

    return dataclasses.replace(workload, inputs=(*workload.inputs, *more)).inside(with_tree_first)


def with_graph(workload: Workload, receivers: Ids, nodes: int, is_weighted: bool) -> Workload:
    """Gives each contender a first argument: a `Graph`, and its blocks if a baseline needs them."""
    has_blocks = neighbours.VARIANT in workload.plain

    def make(senders: jax.Array, receivers: jax.Array) -> tuple[Graph, Any]:
        graph = Graph.from_edges(senders, receivers, nodes)
        return graph, neighbours.both_directions(graph, is_weighted) if has_blocks else None

    senders = table_ids(receivers.shape, nodes, "uniform")
    return _with_tree(workload, jax.jit(make), senders, receivers)


class Ours:
    """Has the functions of `jaxgpuops.graph` as its methods, like a class of the baselines."""

    def __init__(self, graph: Graph, _blocks: Any) -> None:
        self.graph = graph

    def __getattr__(self, name: str) -> Function:
        return partial(getattr(jgo.graph, name), self.graph)


# A model takes an object with the graph ops, a function `apply(layer, x, *weights)` that runs its
# layers, and then its arrays. Each weight has the layers along its first axis.


def _apply_layers(checkpoints: bool, layer: Function, x: jax.Array, *weights: Any) -> jax.Array:
    for of_layer in zip(*weights):
        x = (jax.checkpoint(layer) if checkpoints else layer)(x, *of_layer)
    return x


def gat(ops: Any, apply: Function, *arrays: jax.Array) -> jax.Array:
    def layer(x: jax.Array, kernel: jax.Array, vector: jax.Array) -> jax.Array:
        values = (x @ kernel).reshape(len(x), HEADS, -1)
        scores = [(values * side.reshape(HEADS, -1)).sum(-1) for side in vector]
        return jax.nn.relu(ops.additive_attention(*scores, values)).reshape(x.shape)

    return apply(layer, *arrays)


def gatv2(ops: Any, apply: Function, *arrays: jax.Array) -> jax.Array:
    def layer(x: jax.Array, kernel: jax.Array, vector: jax.Array) -> jax.Array:
        received, sent = ((x @ side).reshape(len(x), HEADS, -1) for side in kernel)
        attended = ops.gatv2_attention(received, sent, vector.reshape(HEADS, -1))
        return jax.nn.relu(attended).reshape(x.shape)

    return apply(layer, *arrays)


def gcn(ops: Any, apply: Function, x: jax.Array, kernels: jax.Array) -> jax.Array:
    degrees = jnp.maximum(ops.graph.degrees, 1).astype(jnp.float32)
    norms = jax.lax.rsqrt(degrees)[:, None].astype(x.dtype)
    return apply(lambda x, k: jax.nn.relu(norms * ops.aggregate(norms * (x @ k))), x, kernels)


def sage(ops: Any, apply: Function, *arrays: jax.Array) -> jax.Array:
    mean = partial(ops.aggregate, reduce="mean")
    return apply(lambda x, kernel: jax.nn.relu(x @ kernel[0] + mean(x) @ kernel[1]), *arrays)


def forces(ops: Any, apply: Function, x: Any, kernels: Any, filters: Any, at: Any) -> jax.Array:
    """The forces of a potential with a filter for each channel, as SchNet has."""

    def energy(at: jax.Array) -> jax.Array:
        squares = jnp.square(ops.gather(at) - ops.gather(at, "receivers")).sum(-1, keepdims=True)
        radial = jnp.exp(-squares * np.linspace(0.2, 2, filters.shape[1], dtype="f"))

        def layer(x: jax.Array, radial: jax.Array, kernel: Any, filter_: Any) -> jax.Array:
            return x + jnp.tanh(ops.aggregate(x @ kernel, weights=radial @ filter_))

        return jnp.square(apply(layer, x, itertools.repeat(radial), kernels, filters)).sum()

    return jax.grad(energy)(at)


def _model(name: str, model: Function, size: Size, dtype: str, *parameters: Floats) -> Workload:
    def loss(ops: Function, checkpoints: bool = False) -> Function:
        apply = partial(_apply_layers, checkpoints)
        return lambda graph, *arrays: mean_square(model(ops(*graph), apply, *arrays))

    # XLA gives the other models' scatters a good layout by itself.
    on_sorted, label = (RowMajor, ", row-major") if model in (gat, gatv2) else (Plain, "")
    plain = {
        "jax.ops": loss(partial(Plain, is_sorted=False)),
        f"jax.ops, sorted{label}": loss(on_sorted),
        f"jax.ops, sorted{label}, checkpoint": loss(on_sorted, checkpoints=True),
        neighbours.VARIANT: loss(RowMajorInBlocks),
    }
    x = Floats((size.nodes, size.width), dtype, has_gradient=False)
    workload = Workload(f"{name} {dtype}, {size}", GROUP, loss(Ours), plain, (x, *parameters))
    receivers = segment_ids(size.edges, size.nodes, is_sorted=False)
    return with_graph(workload, receivers, size.nodes, is_weighted=model in (gat, gatv2, forces))


def _weights(size: Size, dtype: str, *leading: int) -> Floats:
    return Floats((*leading, size.width), dtype, size.width**-0.5)


def gat_workload(size: Size) -> Workload:
    parameters = _weights(size, "f32", 6, size.width), _weights(size, "f32", 6, 2)
    return _model("GAT", gat, size, "f32", *parameters)


def gatv2_workload(size: Size) -> Workload:
    parameters = _weights(size, "f32", 3, 2, size.width), _weights(size, "f32", 3)
    return _model("GATv2", gatv2, size, "f32", *parameters)


def forces_workload(size: Size) -> Workload:
    positions = Floats((size.nodes, 3), "f32", has_gradient=False)
    parameters = _weights(size, "f32", 2, size.width), _weights(size, "f32", 2, 8), positions
    return _model("forces", forces, size, "f32", *parameters)


def _as_segments(name: str, shape: Shape, count: int, dtype: str, given: str) -> Workload:
    """A row of `segments.py`, with a `Segments` that was made beforehand."""
    by_ids = segments.segments(GROUP, name, shape, count, dtype, given=given)
    workload = dataclasses.replace(
        by_ids,
        name=f"{by_ids.name}, as Segments",
        ours=lambda made, x: getattr(jgo, f"segment_{name}")(x, made),
        plain={label: lambda made, x, f=f: f(x, made.ids) for label, f in by_ids.plain.items()},
        inputs=by_ids.inputs[:1],
    )
    make = partial(jgo.Segments.from_ids, num_segments=count, indices_are_sorted=given == "sorted")
    return _with_tree(workload, make, by_ids.inputs[1])


def workloads(scale: Scale) -> list[Workload]:
    sizes = [SMALL_GRAPH.at(scale), LARGE_GRAPH.at(scale)]
    kinds = [(size, dtype) for size in sizes for dtype in dict.fromkeys(("f32", scale.half))]
    count = scale.batch(200_000)
    return [
        *map(gat_workload, sizes),
        gatv2_workload(sizes[0]),
        *[_model("GCN", gcn, s, t, _weights(s, t, 3, s.width)) for s, t in kinds],
        *[_model("GraphSAGE", sage, s, t, _weights(s, t, 3, 2, s.width)) for s, t in kinds],
        forces_workload(ATOMS.at(scale)),
        _as_segments("softmax", scale.matrix(2**22, 8), count, scale.half, "sorted"),
        _as_segments("sum", scale.matrix(2**22, 3), count, "f32", "unsorted"),
    ]
