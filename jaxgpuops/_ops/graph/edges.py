"""Gives a pass one device's edges, without those that the graph's `mask` removes.

A masked edge gets the id DROPPED at both ends, as padding has. To move it out of the sorted orders
too would take a sort. So it keeps its place there, and the index that a kernel reads at that place
is DROPPED.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._engines.segments.jobs import DROPPED, Over, Sorting
from jaxgpuops._engines.segments.locating import Segments, job_fields, on_one_device
from jaxgpuops._engines.segments.sorting import permuted
from jaxgpuops._ops.graph.structure import Graph


def kept(ids: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Returns `ids`, with DROPPED where `mask` is False."""
    return ids if mask is None else jnp.where(mask, ids, DROPPED)


def senders(graph: Graph) -> jax.Array:
    """Returns each edge's sender: DROPPED if it is padding or masked, and INVALID if it is bad."""
    return kept(graph.by_sender.ids, graph.mask)


def receivers(graph: Graph) -> jax.Array:
    """Returns each edge's receiver, or DROPPED if the edge is padding or masked."""
    return kept(graph.by_receiver.ids, graph.mask)


def grouped(segments: Segments, mask: jax.Array | None, over: Over) -> Segments:
    """Returns the `Segments` of one end, for reducing an array over edges without weights."""
    segments = on_one_device(segments, over)
    order = segments.permutation
    if mask is not None and order is not None:
        order = kept(order, permuted(mask, order))
    return dataclasses.replace(segments, ids=kept(segments.ids, mask), permutation=order)


def _direction(
    own: Segments, other_ends: jax.Array, sorted_other_ends: jax.Array, mask: jax.Array | None
) -> dict[str, Any]:
    fields = job_fields(own) | dict(ids=kept(own.ids, mask), gather_indices=kept(other_ends, mask))
    if own.permutation is None:
        return fields
    sorted_mask = None if mask is None else permuted(mask, own.permutation)
    sorting = Sorting(own.sorted_ids, own.permutation, kept(sorted_other_ends, sorted_mask))
    return fields | dict(sorting=sorting, is_masked=mask is not None)


def along(graph: Graph, over: Over) -> dict[str, Any]:
    """Returns the fields of a `Reduce` from senders to receivers, on one device's edges."""
    own = on_one_device(graph.by_receiver, over)
    return _direction(own, graph.by_sender.ids, graph.senders_by_receiver, graph.mask)


def against(graph: Graph, over: Over) -> dict[str, Any]:
    """Returns the fields of a `Reduce` from receivers to senders, on one device's edges."""
    own = on_one_device(graph.by_sender, over)
    return _direction(own, graph.by_receiver.ids, graph.receivers_by_sender, graph.mask)
