"""GATv2's scores in plain JAX, with a backward pass that stores nothing of size edges x width.

XLA fuses the forward pass into one reduction. Backward adds up the two ends' features again, for
the blocks of eight neighbours that `neighbours.py` makes, so that it scatters one row for a block.
"""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.workloads.neighbours import Blocks
from benchmarks.workloads.segments import IN_BOUNDS
from benchmarks.workloads.spec import widen
from jaxgpuops.graph import Graph

SLOPE = 0.2


def _rows(x: jax.Array, ids: jax.Array, mode: str = "clip") -> jax.Array:
    """Returns `x[ids]` as `[ids, heads * width]`. Gathers with two axes are faster."""
    return widen(x.reshape(len(x), -1).at[ids].get(mode=mode))


@jax.custom_vjp
def scores(
    graph: Graph,
    blocks: tuple[Blocks, Blocks],
    received: jax.Array,
    sent: jax.Array,
    vector: jax.Array,
) -> jax.Array:
    """Returns `[edges, heads]`, in the order by receiver, for `[nodes, heads, width]` features."""

    def of_both_ends(of_receivers: jax.Array, of_senders: jax.Array) -> jax.Array:
        rows = _rows(of_receivers, graph.by_receiver.sorted_ids, IN_BOUNDS)
        return rows + _rows(of_senders, graph.senders_by_receiver, IN_BOUNDS)

    # XLA stores the sums of features if they are used twice. So the leaky ReLU is written as a
    # multiple of the ReLU, plus a linear term that each node computes for itself.
    terms = jnp.maximum(of_both_ends(received, sent), 0) * vector.ravel()
    linear = of_both_ends(*[(widen(x) * vector).sum(2) for x in (received, sent)])
    return (1 - SLOPE) * terms.reshape(-1, *vector.shape).sum(2) + SLOPE * linear


def _backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    _, (by_receiver, by_sender), received, sent, vector = saved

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
    return None, None, *[gradient.astype(vector.dtype) for gradient in gradients]


scores.defvjp(lambda *args: (scores(*args), args), _backward)
