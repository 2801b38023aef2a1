"""The jobs of GATv2 in jnp. `gatv2.py` makes them, and says what their arrays hold.

An edge's total is the sum of its receiver's, its sender's and its own features, and its score is
`sum(vector * leaky_relu(total))` over a head's columns. Arrays are [rows, heads * width].
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines.segments import shards
from jaxgpuops._engines.segments.indexing import take
from jaxgpuops._engines.segments.jobs import (
    DROPPED,
    INVALID,
    Backend,
    Over,
    Reduce,
    Rows,
    State,
    by_heads,
)

type Edges = tuple[jax.Array, ...]  # arrays with a row for each edge


def _widened(job: Reduce) -> Reduce:
    """Casts the nodes' features and the vector, so that their derivatives add up in float32."""
    operands = {k: a if k == "per_entry" else widen(a) for k, a in job.operands.items()}
    return dataclasses.replace(job, values=widen(job.values), operands=operands)


def _totals(
    job: Reduce, own_ends: jax.Array, other_ends: jax.Array, entries: jax.Array
) -> jax.Array:
    """Returns the totals of the edges `entries`, given the nodes at their two ends."""
    own, other = job.operands["per_segment"], job.operands.get("per_value", job.values)
    totals = take(own, own_ends) + take(other, other_ends)
    if "per_entry" in job.operands:
        totals += widen(take(job.operands["per_entry"], entries))
    return totals


def _slopes(job: Reduce, totals: jax.Array) -> jax.Array:
    """Returns the slopes of the leaky ReLU, which is `slopes * totals`."""
    return jnp.where(totals >= 0, 1, job.operands["factor"])


def _numbers(job: Reduce) -> jax.Array:
    return lax.iota(jnp.int32, job.ids.shape[0])


# The forward pass.


def _scores(job: Reduce, map_edges: Callable[..., jax.Array]) -> jax.Array:
    """Returns `[edges, heads]` scores with their bias: -inf for padding, NaN for a bad sender."""
    assert job.gather_indices is not None
    vector, senders = job.operands["per_column"], job.gather_indices[:, None]
    bias = jnp.zeros_like(vector, shape=(1, 1)) if job.weights is None else job.weights
    is_masked = (senders == DROPPED) | (bias == -jnp.inf)

    def score(edge: Edges) -> jax.Array:
        *where, is_left_out = edge
        by_head = job.groups, vector.size // max(job.groups, 1)
        # Clearing a masked edge's total keeps what it holds out of the vector's derivative.
        total = jnp.where(is_left_out[:, None], 0, _totals(job, *where).reshape(by_head))
        return (vector.reshape(by_head) * (_slopes(job, total) * total)).sum(1)

    edges = job.ids, job.gather_indices, _numbers(job), is_masked
    scores = map_edges(score, edges, vector.size) + bias.astype(vector.dtype)
    return jnp.where(senders == INVALID, jnp.nan, jnp.where(is_masked, -jnp.inf, scores))


def scored(job: Reduce) -> Rows:
    """Reads the senders' values, with the scores that `attend` has put in `weights` as the aux."""
    return Rows(job.values, job.ids, aux=job.weights, gather_indices=job.gather_indices)


def attend(
    backend: Backend,
    map_edges: Callable[..., jax.Array],
    job: Reduce,
    over: Over,
    _wants_scores: bool,
) -> tuple[State, jax.Array]:
    """Returns the nodes' states and the edges' scores. `map_edges` is a vmap or a loop."""
    job = _widened(job)
    scores = _scores(job, map_edges)
    return shards.reduce(backend, dataclasses.replace(job, weights=scores), over), scores


# The backward pass.


def _by_number(job: Reduce) -> Reduce:
    """Makes the gather indices the edges' numbers, and moves the nodes to `other_ends`.

    The engine may give a reader only some of the edges, and the reader must find their features.
    """
    assert job.gather_indices is not None
    operands = {**job.operands, "other_ends": job.gather_indices}
    return dataclasses.replace(job, gather_indices=_numbers(job), operands=operands)


def add_up(backend: Backend, job: Reduce) -> State:
    """Runs a sum of `feature_terms` or of `slope_terms`."""
    return backend.reduce(_by_number(_widened(job)))


def _for_a_gradient(job: Reduce) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
    """Returns a function that multiplies by the scores' gradient, and the edges' totals."""
    assert job.gather_indices is not None and job.weights is not None
    other_ends = take(job.operands["other_ends"], job.gather_indices)
    of_scores = jnp.where(
        jnp.expand_dims(other_ends >= 0, range(1, job.weights.ndim)), job.weights, 0
    )
    totals = _totals(job, job.ids, other_ends, job.gather_indices)
    return lambda slopes: by_heads(chain, of_scores, slopes), totals


def feature_terms(job: Reduce) -> Rows:
    """Reads the gradients of the edges' totals. The aux holds their terms of the vector's."""
    chained, totals = _for_a_gradient(job)
    slopes = _slopes(job, totals)
    of_vector = chained(slopes * totals) if job.wants_aux else None
    return Rows(chained(job.operands["per_column"] * slopes), job.ids, aux=of_vector)


def slope_terms(job: Reduce) -> Rows:
    """Reads the edges' terms of the negative slope's gradient, one for each column."""
    chained, totals = _for_a_gradient(job)
    negative = jnp.where(totals >= 0, 0, totals)
    return Rows(chained(job.operands["per_column"] * negative), job.ids)


def of_edge_features(job: Reduce) -> jax.Array:
    """Returns the rows that a job of `feature_terms` adds up: the edge features' gradient."""
    return feature_terms(_by_number(_widened(job))).values
