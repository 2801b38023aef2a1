"""Graph networks on a fixed graph. Plain gets the edges already sorted too, if it wants them."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import gatv2_scores, neighbours, segments
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.segments import IN_BOUNDS, Scatters
from benchmarks.workloads.spec import DTYPES, Floats, Function, Ids, Variants, Workload, widen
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


def as_inputs(make: Callable[..., Any], *ids: Ids) -> tuple[Any, tuple[Ids, ...]]:
    """The structure of the pytree `make(*ids)`, and its leaves as a workload's inputs."""
    types = jax.eval_shape(make, *[jax.ShapeDtypeStruct(i.shape, i.dtype) for i in ids])
    made = functools.cache(lambda: jax.device_get(jax.tree.leaves(make(*[i.make() for i in ids]))))
    leaves = enumerate(jax.tree.leaves(types))
    inputs = tuple(Ids(leaf.shape, lambda i=i: made()[i], leaf.dtype) for i, leaf in leaves)  # type: ignore[misc]
    return jax.tree.structure(types), inputs


def _shuffled_ids(rows: int, count: int) -> Ids:
    return Ids((rows,), lambda: np.random.default_rng(0).permutation(data.sorted_ids(rows, count)))


class Ours:
    """The steps that the models below are written in."""

    def __init__(self, graph: Graph) -> None:
        self.gather = partial(jgo.graph.gather, graph)
        self.attend = partial(jgo.graph.additive_attention, graph)
        self.attend_v2 = partial(jgo.graph.gatv2_attention, graph)
        self.sum = lambda x, weights=None: jgo.graph.aggregate(graph, x, weights=weights)
        self.mean = partial(jgo.graph.aggregate, graph, reduce="mean")
        self.degrees = graph.degrees

    def layer(self, function: Function) -> Function:
        return function


class Plain:
    """The same steps in `jax.ops`, scattering in float32."""

    def __init__(self, graph: Graph, is_sorted: bool, checkpoints: bool) -> None:
        self.ends = {"senders": graph.by_sender.ids, "receivers": graph.by_receiver.ids}
        if is_sorted:
            self.ends = dict(
                senders=graph.senders_by_receiver, receivers=graph.by_receiver.sorted_ids
            )
        self.scatters, self.degrees = Scatters(graph.num_nodes, is_sorted, IN_BOUNDS), graph.degrees
        self.layer = jax.checkpoint if checkpoints else lambda function: function

    def gather(self, x: jax.Array, end: str = "senders") -> jax.Array:
        return widen(x).at[self.ends[end]].get(mode=IN_BOUNDS)

    def sum(self, x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        messages = self.gather(x)
        if weights is not None:
            messages *= jnp.expand_dims(weights, range(weights.ndim, x.ndim))
        return self.scatters.sum(messages, self.ends["receivers"]).astype(x.dtype)

    def mean(self, x: jax.Array) -> jax.Array:
        return (self.sum(widen(x)) / jnp.maximum(self.degrees, 1)[:, None]).astype(x.dtype)

    def attend(self, of_receivers: jax.Array, of_senders: jax.Array, x: jax.Array) -> jax.Array:
        scores = self.gather(of_receivers, "receivers") + self.gather(of_senders)
        return self.under_a_softmax(jax.nn.leaky_relu(scores, 0.2), x)

    def attend_v2(self, received: jax.Array, sent: jax.Array, vector: jax.Array) -> jax.Array:
        totals = self.gather(received, "receivers") + self.gather(sent)
        return self.under_a_softmax((vector * jax.nn.leaky_relu(totals, 0.2)).sum(-1), sent)

    def under_a_softmax(self, scores: jax.Array, x: jax.Array) -> jax.Array:
        softmax = segments.softmax_by_hand(self.scatters)
        return self.sum(x, softmax(scores, self.ends["receivers"]))


def _row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


class RowMajorPlain(Plain):
    """Left alone, XLA may make the nodes a scatter's minor axis, which is many times slower."""

    def gather(self, x: jax.Array, end: str = "senders") -> jax.Array:
        return super().gather(_row_major(x), end)

    def sum(self, x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        return _row_major(super().sum(x, None if weights is None else _row_major(weights)))


class InBlocks(RowMajorPlain):
    """Sums the neighbours in blocks of eight, in both passes."""

    def __init__(self, graph: Graph, blocks: Any) -> None:
        super().__init__(graph, is_sorted=True, checkpoints=False)
        self.aggregate = partial(neighbours.aggregate, graph, blocks)
        self.scores_v2 = partial(gatv2_scores.scores, graph, blocks)

    def attend_v2(self, received: jax.Array, sent: jax.Array, vector: jax.Array) -> jax.Array:
        return self.under_a_softmax(_row_major(self.scores_v2(received, sent, vector)), sent)

    def sum(self, x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        return _row_major(self.aggregate(x, None if weights is None else _row_major(weights)))

    def mean(self, x: jax.Array) -> jax.Array:
        return (widen(self.sum(x)) / jnp.maximum(self.degrees, 1)[:, None]).astype(x.dtype)


def graph_inputs(
    senders: Ids, receivers: Ids, nodes: int, has_blocks: bool, is_weighted: bool
) -> tuple[Any, tuple[Ids, ...]]:
    """Returns `as_inputs` of a `Graph` and of its blocks of neighbours, or of None for those."""

    def make(senders: jax.Array, receivers: jax.Array) -> tuple[Graph, Any]:
        graph = Graph.from_edges(senders, receivers, nodes)
        return graph, neighbours.both_directions(graph, is_weighted) if has_blocks else None

    return as_inputs(jax.jit(make), senders, receivers)


def _score(x: jax.Array) -> jax.Array:
    return jnp.square(widen(x)).mean()


def gat(ops: Any, x: jax.Array, kernels: jax.Array, vectors: jax.Array) -> jax.Array:
    @ops.layer
    def layer(x: jax.Array, kernel: jax.Array, vector: jax.Array) -> jax.Array:
        values = (x @ kernel).reshape(len(x), HEADS, -1)
        scores = [(values * side.reshape(HEADS, -1)).sum(-1) for side in vector]
        return jax.nn.relu(ops.attend(*scores, values)).reshape(x.shape)

    for kernel, vector in zip(kernels, vectors):
        x = layer(x, kernel, vector)
    return _score(x)


def gatv2(ops: Any, x: jax.Array, kernels: jax.Array, vectors: jax.Array) -> jax.Array:
    @ops.layer
    def layer(x: jax.Array, kernel: jax.Array, vector: jax.Array) -> jax.Array:
        received, sent = ((x @ side).reshape(len(x), HEADS, -1) for side in kernel)
        attended = ops.attend_v2(received, sent, vector.reshape(HEADS, -1))
        return jax.nn.relu(attended).reshape(x.shape)

    for kernel, vector in zip(kernels, vectors):
        x = layer(x, kernel, vector)
    return _score(x)


def gcn(ops: Any, x: jax.Array, kernels: jax.Array) -> jax.Array:
    norms = jax.lax.rsqrt(jnp.maximum(ops.degrees, 1).astype(jnp.float32))[:, None].astype(x.dtype)
    for kernel in kernels:
        x = ops.layer(lambda x, kernel: jax.nn.relu(norms * ops.sum(norms * (x @ kernel))))(
            x, kernel
        )
    return _score(x)


def sage(ops: Any, x: jax.Array, kernels: jax.Array) -> jax.Array:
    for kernel in kernels:
        x = ops.layer(lambda x, k: jax.nn.relu(x @ k[0] + ops.mean(x) @ k[1]))(x, kernel)
    return _score(x)


def forces(ops: Any, x: jax.Array, kernels: jax.Array, filters: jax.Array, at: jax.Array) -> Any:
    """A loss on the forces of a potential with a filter for each channel, as SchNet has."""

    @ops.layer
    def layer(x: jax.Array, radial: jax.Array, kernel: jax.Array, filter_: jax.Array) -> jax.Array:
        return x + jnp.tanh(ops.sum(x @ kernel, radial @ filter_))

    def energy(at: jax.Array) -> jax.Array:
        squares = jnp.square(ops.gather(at) - ops.gather(at, "receivers")).sum(-1, keepdims=True)
        radial, hidden = jnp.exp(-squares * np.linspace(0.2, 2, filters.shape[1], dtype="f")), x
        for kernel, filter_ in zip(kernels, filters):
            hidden = layer(hidden, radial, kernel, filter_)
        return jnp.square(hidden).sum()

    return _score(jax.grad(energy)(at))


def _model(name: str, model: Function, size: Size, dtype: str, *parameters: Floats) -> Workload:
    senders = Ids((size.edges,), partial(data.table_ids, size.edges, size.nodes, "uniform"))
    receivers, is_weighted = _shuffled_ids(size.edges, size.nodes), model in (gat, gatv2, forces)
    structure, leaves = graph_inputs(senders, receivers, size.nodes, True, is_weighted)
    floats = (Floats((size.nodes, size.width), DTYPES[dtype], has_gradient=False), *parameters)

    def written_in(ops: Function) -> Function:
        def loss(*args: jax.Array) -> jax.Array:
            graph, blocks = structure.unflatten(args[len(floats) :])
            return model(
                ops(graph, blocks) if ops is InBlocks else ops(graph), *args[: len(floats)]
            )

        return loss

    # XLA gives the other models' scatters a good layout by itself.
    expert, label = (RowMajorPlain, ", row-major") if model in (gat, gatv2) else (Plain, "")
    plain: Variants = {"jax.ops": written_in(partial(Plain, is_sorted=False, checkpoints=False))}
    for checkpoints in (False, True):
        ops = partial(expert, is_sorted=True, checkpoints=checkpoints)
        plain[f"jax.ops, sorted{label}{', checkpoint' * checkpoints}"] = written_in(ops)
    plain[neighbours.VARIANT] = written_in(InBlocks)
    inputs = (*floats, *leaves)
    return Workload(f"{name} {dtype}, {size}", GROUP, written_in(Ours), plain, inputs, rereads=None)


def _weights(size: Size, dtype: str, *leading: int) -> Floats:
    return Floats((*leading, size.width), DTYPES[dtype], size.width**-0.5)


def gat_workload(size: Size) -> Workload:
    parameters = _weights(size, "f32", 6, size.width), _weights(size, "f32", 6, 2)
    return _model("GAT", gat, size, "f32", *parameters)


def gatv2_workload(size: Size) -> Workload:
    parameters = _weights(size, "f32", 3, 2, size.width), _weights(size, "f32", 3)
    return _model("GATv2", gatv2, size, "f32", *parameters)


def forces_workload(size: Size) -> Workload:
    positions = Floats((size.nodes, 3), jnp.float32, has_gradient=False)
    parameters = _weights(size, "f32", 2, size.width), _weights(size, "f32", 2, 8), positions
    return _model("forces", forces, size, "f32", *parameters)


def _narrow(name: str, shape: tuple[int, int], count: int, dtype: str, given: str) -> Workload:
    """The rows of `segments.py`, with a `Segments` that was made beforehand."""
    by_ids = segments.segments(GROUP, name, shape, count, dtype, given=given)
    floats, ids = by_ids.inputs
    assert isinstance(ids, Ids)
    make = partial(jgo.Segments.from_ids, num_segments=count, indices_are_sorted=given == "sorted")
    structure, leaves = as_inputs(make, ids)
    op = getattr(jgo, f"segment_{name}")

    def on_the_ids(function: Function) -> Function:
        return lambda x, *leaves: function(x, structure.unflatten(leaves).ids)

    return Workload(
        f"{by_ids.name}, as Segments",
        GROUP,
        lambda x, *leaves: op(x, structure.unflatten(leaves)),
        {label: on_the_ids(function) for label, function in by_ids.plain.items()},
        (floats, *leaves),
        rereads=by_ids.rereads,
        slow=by_ids.slow,
    )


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
        _narrow("softmax", scale.matrix(2**22, 8), count, scale.half, "sorted"),
        _narrow("sum", scale.matrix(2**22, 3), count, "f32", "unsorted"),
    ]
