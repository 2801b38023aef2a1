"""Sums over each node's neighbours in plain JAX, with few atomic adds.

`jax.ops.segment_sum` scatters one row for each edge, and its gradient scatters them again in an
order that is not sorted. Here a node's edges are padded to blocks of eight. Each block is gathered
in the features' own dtype and added up in float32, and one sorted scatter adds the blocks. The
backward pass does the same on blocks of the reversed graph.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.workloads.baselines import IN_BOUNDS, widen
from jaxgpuops import Segments
from jaxgpuops.graph import Graph

BLOCK = 8
SLOPE = 0.2  # of the leaky ReLU in a graph attention's scores
VARIANT = "blocks of eight"


class Blocks(NamedTuple):
    """The edges of one direction. Padding holds an index that is out of range."""

    owners: jax.Array  # [blocks], sorted: the node that each block is added to
    neighbours: jax.Array  # [BLOCK, blocks]: the node at each edge's other end
    edges: jax.Array | None  # [BLOCK, blocks]: each edge's place in the order by receiver


def _blocks(by_owner: Segments, neighbours: jax.Array, edges: jax.Array | None) -> Blocks:
    """`neighbours` and `edges` are in the order of `by_owner.sorted_ids`."""
    nodes, size = by_owner.count, len(neighbours)
    starts = jnp.searchsorted(by_owner.sorted_ids, jnp.arange(nodes + 1))
    firsts = jnp.cumulative_sum(-(-jnp.diff(starts) // BLOCK), include_initial=True)
    blocks = jnp.arange((size + (BLOCK - 1) * nodes) // BLOCK)  # enough for any degrees
    owners = jnp.searchsorted(firsts[1:], blocks, side="right")
    places = starts[owners] + BLOCK * (blocks - firsts[owners]) + jnp.arange(BLOCK)[:, None]
    is_edge = places < starts.at[owners + 1].get(mode="clip")
    return Blocks(
        owners,
        jnp.where(is_edge, neighbours[places], nodes),
        None if edges is None else jnp.where(is_edge, edges[places], size),
    )


def both_directions(graph: Graph, is_weighted: bool) -> tuple[Blocks, Blocks]:
    """Returns the blocks by receiver and by sender. Like a `Graph`, they are made before a step."""
    edges = (jnp.arange(graph.num_edges), graph.crossing) if is_weighted else (None, None)
    return (
        _blocks(graph.by_receiver, graph.senders_by_receiver, edges[0]),
        _blocks(graph.by_sender, graph.receivers_by_sender, edges[1]),
    )


class Edges(NamedTuple):
    """What a sum from senders to receivers needs. The two ends are in the order by receiver."""

    by_receiver: Blocks
    by_sender: Blocks
    receivers: jax.Array
    senders: jax.Array

    def reversed(self) -> "Edges":
        return Edges(self.by_sender, self.by_receiver, self.senders, self.receivers)


# The gradients of `_sum` and `_dots` are `_sum` and `_dots` again, so a loss on forces, which takes
# a second derivative, stays on blocks too.


@jax.custom_vjp
def _sum(edges: Edges, x: jax.Array, weights: jax.Array | None) -> jax.Array:
    blocks = edges.by_receiver

    def message(place: int) -> jax.Array:
        rows = widen(x.at[blocks.neighbours[place]].get(mode="fill", fill_value=0))
        if weights is None or blocks.edges is None:
            return rows
        scales = weights.at[blocks.edges[place]].get(mode="clip")
        return rows * jnp.repeat(scales, x.shape[1] // weights.shape[1], axis=1)

    sums = sum(map(message, range(1, BLOCK)), message(0))
    return jax.ops.segment_sum(sums, blocks.owners, len(x), indices_are_sorted=True).astype(x.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _dots(heads: int, edges: Edges, x: jax.Array, y: jax.Array) -> jax.Array:
    """Returns, for each edge and head, the dot product of its sender's x and its receiver's y."""
    sent, received = x.at[edges.senders], y.at[edges.receivers]
    products = widen(sent.get(mode=IN_BOUNDS)) * received.get(mode=IN_BOUNDS)
    return products.reshape(len(products), heads, -1).sum(2)


def _sum_backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    edges, x, weights = saved
    d_x = _sum(edges.reversed(), cotangent, weights)
    if weights is None:
        return None, d_x, None
    return None, d_x, _dots(weights.shape[1], edges, x, cotangent).astype(weights.dtype)


def _dots_backward(_heads: int, saved: Any, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    edges, x, y = saved
    return None, _sum(edges.reversed(), y, cotangent), _sum(edges, x, cotangent)


_sum.defvjp(lambda *args: (_sum(*args), args), _sum_backward)
_dots.defvjp(lambda heads, *args: (_dots(heads, *args), args), _dots_backward)


def _flat(x: jax.Array) -> jax.Array:
    """Gathers and scatters with two axes are faster."""
    return x.reshape(len(x), -1)


def aggregate(edges: Edges, x: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Returns the sum of each node's senders' rows of `x`, which is `[nodes, ...]`.

    `weights` is `[edges, x.shape[1]]`, in the order by receiver.
    """
    return _sum(edges, _flat(x), weights).reshape(x.shape)


def edge_dot(edges: Edges, queries: jax.Array, keys: jax.Array) -> jax.Array:
    """Returns `[edges, heads]` dot products, in the order by receiver, of `[nodes, heads, n]`."""
    return _dots(keys.shape[1], edges, _flat(keys), _flat(queries))


def _rows(x: jax.Array, ids: jax.Array, mode: str = "clip") -> jax.Array:
    """Returns `x[ids]` as `[ids, heads * width]`, in float32."""
    return widen(_flat(x).at[ids].get(mode=mode))


@jax.custom_vjp
def gatv2_scores(edges: Edges, received: Any, sent: Any, vector: Any) -> jax.Array:
    """Returns `[edges, heads]`, in the order by receiver, for `[nodes, heads, width]` features.

    Neither pass stores an array of edges x width. XLA fuses the forward pass into one reduction,
    and backward adds up the two ends' features again, block by block.
    """

    def of_both_ends(of_receivers: jax.Array, of_senders: jax.Array) -> jax.Array:
        rows = _rows(of_receivers, edges.receivers, IN_BOUNDS)
        return rows + _rows(of_senders, edges.senders, IN_BOUNDS)

    # XLA stores the sums of features if they are used twice. So the leaky ReLU is written as a
    # multiple of the ReLU, plus a linear term that each node computes for itself.
    terms = jnp.maximum(of_both_ends(received, sent), 0) * vector.ravel()
    linear = of_both_ends(*[(widen(x) * vector).sum(2) for x in (received, sent)])
    return (1 - SLOPE) * terms.reshape(-1, *vector.shape).sum(2) + SLOPE * linear


def _gatv2_backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    (by_receiver, by_sender, _, _), received, sent, vector = saved

    def sums(blocks: Any, own: jax.Array, other: jax.Array) -> jax.Array:
        """Returns each node's sum of its edges' cotangents times the leaky ReLU's slopes."""
        own_rows = _rows(own, blocks.owners)
        of_blocks = jnp.zeros_like(own_rows)
        for neighbours, edges in zip(blocks.neighbours, blocks.edges):
            of_scores = cotangent.at[edges].get(mode="fill", fill_value=0)
            terms = jnp.repeat(of_scores, vector.shape[1], axis=1)
            of_blocks += jnp.where(own_rows + _rows(other, neighbours) >= 0, terms, SLOPE * terms)
        found = jax.ops.segment_sum(of_blocks, blocks.owners, len(own), indices_are_sorted=True)
        return found.reshape(own.shape)

    at_receivers, at_senders = sums(by_receiver, received, sent), sums(by_sender, sent, received)
    # The leaky ReLU is its slope times its argument, so the vector needs no pass over the edges.
    of_vector = (at_receivers * received).sum(0) + (at_senders * sent).sum(0)
    gradients = at_receivers * vector, at_senders * vector, of_vector
    return None, *[gradient.astype(vector.dtype) for gradient in gradients]


gatv2_scores.defvjp(lambda *args: (gatv2_scores(*args), args), _gatv2_backward)
