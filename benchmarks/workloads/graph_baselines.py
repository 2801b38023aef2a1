"""The ops of `jaxgpuops.graph` in plain JAX, as methods of classes that hold one graph.

`Plain`, `RowMajor` and `RowMajorInBlocks` serve the models. `Flat` and `FlatInBlocks` serve the
rows of one op, whose features are `[nodes, heads, width]`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from benchmarks.workloads import neighbours
from benchmarks.workloads.baselines import IN_BOUNDS, widen
from benchmarks.workloads.neighbours import SLOPE
from benchmarks.workloads.segment_baselines import Scatters, softmax_by_hand
from jaxgpuops.graph import Graph


class Plain:
    """Calls `jax.ops`, and scatters in float32. With `is_sorted`, the edges go by receiver."""

    def __init__(self, graph: Graph, blocks: Any, is_sorted: bool = True) -> None:
        self.graph = graph
        self.senders = graph.senders_by_receiver if is_sorted else graph.by_sender.ids
        self.receivers = graph.by_receiver.sorted_ids if is_sorted else graph.by_receiver.ids
        self.scatters = Scatters(graph.num_nodes, is_sorted, IN_BOUNDS)
        self.edges = blocks and neighbours.Edges(*blocks, self.receivers, self.senders)

    def gather(self, x: jax.Array, end: str = "senders") -> jax.Array:
        return widen(x).at[getattr(self, end)].get(mode=IN_BOUNDS)

    def _sum(self, x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        messages = self.gather(x)
        if weights is not None:
            messages *= jnp.expand_dims(weights, range(weights.ndim, x.ndim))
        return self.scatters.sum(messages, self.receivers).astype(x.dtype)

    def _float32_sum(self, x: jax.Array) -> jax.Array:
        return self._sum(widen(x))

    def aggregate(self, x: jax.Array, weights: Any = None, reduce: str = "sum") -> jax.Array:
        if reduce == "sum":
            return self._sum(x, weights)
        return (self._float32_sum(x) / jnp.maximum(self.graph.degrees, 1)[:, None]).astype(x.dtype)

    def edge_dot(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        return (self.gather(queries, "receivers") * self.gather(keys)).sum(-1)

    def edge_softmax(self, scores: jax.Array) -> jax.Array:
        return softmax_by_hand(self.scatters)(scores, self.receivers)

    def attention(self, queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        scores = self.edge_dot(queries, keys) * queries.shape[-1] ** -0.5
        return self.aggregate(values, self.edge_softmax(scores))

    def _joined(self, received: jax.Array, sent: jax.Array) -> jax.Array:
        return jax.nn.leaky_relu(self.gather(received, "receivers") + self.gather(sent), SLOPE)

    def additive_attention(self, received: jax.Array, sent: jax.Array, values: Any) -> jax.Array:
        return self.aggregate(values, self.edge_softmax(self._joined(received, sent)))

    def _gatv2_scores(self, received: jax.Array, sent: jax.Array, vector: jax.Array) -> jax.Array:
        return (vector * self._joined(received, sent)).sum(-1)

    def gatv2_attention(self, received: jax.Array, sent: jax.Array, vector: jax.Array) -> jax.Array:
        return self.aggregate(sent, self.edge_softmax(self._gatv2_scores(received, sent, vector)))


def _row_major(x: Any) -> Any:
    return x if x is None else with_layout_constraint(x, Layout(tuple(range(x.ndim))))


class RowMajor(Plain):
    """Left alone, XLA may make the nodes a scatter's minor axis, which is many times slower."""

    def gather(self, x: jax.Array, end: str = "senders") -> jax.Array:
        return super().gather(_row_major(x), end)

    def _sum(self, x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        return _row_major(super()._sum(x, _row_major(weights)))


class RowMajorInBlocks(RowMajor):
    """Sums the neighbours in blocks of eight, in both passes."""

    def _sum(self, x: jax.Array, weights: jax.Array | None = None) -> jax.Array:
        return _row_major(neighbours.aggregate(self.edges, x, _row_major(weights)))

    def _float32_sum(self, x: jax.Array) -> jax.Array:
        return widen(self._sum(x))

    def _gatv2_scores(self, *arrays: jax.Array) -> jax.Array:
        return _row_major(neighbours.gatv2_scores(self.edges, *arrays))


class Flat(Plain):
    """Gathers and scatters with two axes, which is faster, and in the dtype that it is given."""

    def gather(self, x: jax.Array, end: str = "senders") -> jax.Array:
        flat = x.reshape(len(x), -1).at[getattr(self, end)]
        rows = flat.get(mode=IN_BOUNDS, indices_are_sorted=end == "receivers")
        return rows.reshape(-1, *x.shape[1:])

    def aggregate(self, x: jax.Array, weights: Any = None, reduce: str = "sum") -> jax.Array:
        messages = self.gather(x.reshape(len(x), -1))
        if weights is not None:
            messages *= jnp.repeat(weights, x.shape[-1], axis=1)
        combined = getattr(self.scatters, reduce)(messages, self.receivers)
        if reduce == "max":
            combined = jnp.where((self.graph.degrees > 0)[:, None], combined, 0)
        return combined.reshape(x.shape)


class FlatInBlocks(Flat):
    """Sums the neighbours in blocks of eight, in both passes."""

    def gather(self, x: jax.Array, end: str = "senders") -> jax.Array:
        return super().gather(widen(x), end)  # so that its gradient is added up in float32

    def aggregate(self, x: jax.Array, weights: Any = None, reduce: str = "sum") -> jax.Array:
        sums = neighbours.aggregate(self.edges, x, weights)
        return sums if reduce == "sum" else sums / jnp.maximum(self.graph.degrees, 1)[:, None, None]

    def edge_dot(self, queries: jax.Array, keys: jax.Array) -> jax.Array:
        return neighbours.edge_dot(self.edges, queries, keys)

    def _gatv2_scores(self, *arrays: jax.Array) -> jax.Array:
        return neighbours.gatv2_scores(self.edges, *arrays)
