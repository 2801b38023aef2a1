"""Defines `Graph`: edges that are checked, and sorted by receiver and by sender, only once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.segments.indexing import total
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID
from jaxgpuops._engines.segments.locating import Segments, as_count, check_rows
from jaxgpuops._engines.segments.sorting import ENTRIES, define_on_whole_ids, permuted, sort


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Edges that are checked, and sorted by receiver and by sender. Make one with `from_edges`.

    It is a pytree, so it can be an argument of a jitted step. Arrays over edges stay in the order
    that the caller gave the edges in.

    Attributes:
      by_receiver: The edges as `Segments`, one for each receiver.
      by_sender: The same, one for each sender.
      degrees: The number of edges that each node receives, as int32.
      out_degrees: The number of edges that each sender sends, as int32.

    Example:
      >>> graph = jgo.graph.Graph.from_edges(jnp.array([0, 2, 1]), jnp.array([1, 1, 0]), 3)
      >>> print(graph.degrees, jgo.segment_sum(jnp.array([1.0, 2, 4]), graph.by_receiver))
      [1 2 0] [4. 3. 0.]
      >>> print(graph.out_degrees, jgo.graph.aggregate(graph.reversed(), jnp.array([1.0, 2, 4])))
      [1 1 1] [2. 1. 2.]
    """

    by_receiver: Segments
    by_sender: Segments
    degrees: jax.Array
    out_degrees: jax.Array
    senders_by_receiver: jax.Array
    receivers_by_sender: jax.Array
    crossing: jax.Array  # for each place in the senders' order, the place in the receivers'
    # An op's `mask`, on its way to the op's passes. The fields above take no account of it.
    mask: jax.Array | None = None

    @classmethod
    def from_edges(
        cls,
        senders: ArrayLike,
        receivers: ArrayLike,
        num_nodes: int,
        *,
        num_senders: int | None = None,
    ) -> "Graph":
        """The graph in which edge `e` goes from `senders[e]` to `receivers[e]`.

        An edge whose receiver is outside `[0, num_nodes)` is padding, and is dropped. A sender out
        of range on any other edge gives NaN at its receiver.

        Args:
          senders: `[edges]`.
          receivers: `[edges]`.
          num_nodes: The number of receivers.
          num_senders: The number of senders, if they are another set of nodes.
        """
        return _from_edges("Graph.from_edges", (senders, receivers), num_nodes, num_senders)

    @property
    def num_nodes(self) -> int:
        return self.by_receiver.count

    @property
    def num_senders(self) -> int:
        return self.by_sender.count

    @property
    def num_edges(self) -> int:
        return self.by_receiver.ids.shape[-1]

    @property
    def is_edge(self) -> jax.Array:
        """A boolean for each edge, which is False for padding."""
        return self.by_receiver.ids != DROPPED

    def reversed(self) -> "Graph":
        """The graph in which every edge points the other way. It sorts nothing.

        The edges keep their order, so arrays over edges serve both graphs, and padding stays
        padding. An edge whose sender was out of range now reaches no node.
        """
        return Graph(
            by_receiver=self.by_sender,
            by_sender=self.by_receiver,
            degrees=self.out_degrees,
            out_degrees=self.degrees,
            senders_by_receiver=self.receivers_by_sender,
            receivers_by_sender=self.senders_by_receiver,
            crossing=_inverses(self.crossing),
        )


jax.export.register_pytree_node_serialization(
    Graph,
    serialized_name="jaxgpuops.Graph",
    serialize_auxdata=lambda _: b"",  # it has no static fields of its own
    deserialize_auxdata=lambda _: (),
)


def in_receiver_order(graph: Graph) -> Graph:
    """The same graph with its edges renumbered, so that arrays over them are read in order."""
    return dataclasses.replace(
        graph,
        by_receiver=Segments(graph.by_receiver.sorted_ids, None, graph.num_nodes, is_sorted=True),
        by_sender=dataclasses.replace(
            graph.by_sender, ids=graph.senders_by_receiver, permutation=graph.crossing
        ),
    )


def _inverse(permutation: jax.Array) -> jax.Array:
    places = lax.iota(jnp.int32, permutation.size)
    return jnp.zeros_like(places).at[permutation].set(places, unique_indices=True)


@jax.jit
def _inverses(permutations: jax.Array) -> jax.Array:
    """Inverts each permutation along the last axis, and keeps the array's sharding."""
    if permutations.ndim > 1:
        return jax.vmap(_inverses)(permutations)
    return meshes.left_to_xla(lambda p: [_inverse(p)], [jax.typeof(permutations)])(permutations)[0]


def _sorted_edges(*, senders: jax.Array, receivers: jax.Array) -> dict[str, jax.Array]:
    inward, outward = sort(receivers), sort(senders)
    return {
        "sorted_receivers": inward.ids,
        "receiver_order": inward.permutation,
        "sorted_senders": outward.ids,
        "sender_order": outward.permutation,
        "senders_by_receiver": permuted(senders, inward.permutation),
        "receivers_by_sender": permuted(receivers, outward.permutation),
        "crossing": permuted(_inverse(inward.permutation), outward.permutation),
    }


_ORDERS = ["sorted_receivers", "receiver_order", "sorted_senders", "sender_order"]
_OTHER_ENDS = ["senders_by_receiver", "receivers_by_sender", "crossing"]
_SORT_EDGES = define_on_whole_ids(
    "sort_edges",
    _sorted_edges,
    ["senders", "receivers"],
    dict.fromkeys(_ORDERS + _OTHER_ENDS, ENTRIES),
)


def _degrees(ends: jax.Array, count: int) -> jax.Array:
    whole = jax.typeof(meshes.replicated(ends))  # its mesh, with no axis split

    def counted(ids: jax.Array) -> list[jax.Array]:
        return [total(jnp.ones_like(ids), ids, count)]

    return meshes.left_to_xla(counted, [whole])(ends)[0]


@public("op", "num_nodes", "num_senders")
def _from_edges(
    op: str, indices: tuple[Any, Any], num_nodes: int, num_senders: int | None
) -> Graph:
    senders = arguments.as_ids(op, "senders", indices[0])
    receivers = arguments.as_ids(op, "receivers", indices[1])
    if receivers.ndim != 1:
        raise ValueError(f"{op}: receivers has shape {receivers.shape}. Pass one id for each edge.")
    arguments.same_shape(op, "senders", senders, receivers.shape, "one id for each edge")
    check_rows(op, "receivers", receivers.size)
    num_nodes = as_count(op, "num_nodes", num_nodes)
    num_senders = num_nodes if num_senders is None else as_count(op, "num_senders", num_senders)

    senders = meshes.placed_like(senders, jax.typeof(receivers))
    is_edge = arguments.within(receivers, num_nodes)
    receivers = jnp.where(is_edge, receivers.astype(jnp.int32), DROPPED)
    senders = jnp.where(arguments.within(senders, num_senders), senders.astype(jnp.int32), INVALID)
    senders = jnp.where(is_edge, senders, DROPPED)
    found = _SORT_EDGES(senders=senders, receivers=receivers)
    return Graph(
        by_receiver=Segments(
            receivers,
            None,
            num_nodes,
            False,
            found["sorted_receivers"],
            found["receiver_order"],
        ),
        by_sender=Segments(
            senders, None, num_senders, False, found["sorted_senders"], found["sender_order"]
        ),
        degrees=_degrees(receivers, num_nodes),
        out_degrees=_degrees(senders, num_senders),
        **{name: found[name] for name in _OTHER_ENDS},
    )
