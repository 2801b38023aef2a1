"""The selection engine in jnp: each row's k best entries, and each query's k nearest points.

`nearest` scores a chunk of the points at a time, so that it never holds all the scores. `cpu.py`
has faster ways for long rows and wide points.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import is_float, nominal_size, widen
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines.selection import cuts
from jaxgpuops._engines.selection.points import NARROW, Pairs, Points, along, in_chunks, scores_of
from jaxgpuops.extend import setting

# rank(queries, points) -> `[clouds, queries, points]` that are in the order of the scores.
type Rank = Callable[[jax.Array, jax.Array], jax.Array]

_HELD_BYTES = 2**24  # of scores
_CHUNK_POINTS, _CHUNK_COORDINATES = 2**14, 2**18


def best_positions(x: jax.Array, k: int) -> jax.Array:
    """Returns the positions of the k best entries of each row, best first."""
    keys = cuts.key_of(x)
    # Floats are sorted fastest. Those that come from keys have only one NaN and one 0.
    return lax.top_k(widen(cuts.value_of(keys, x.dtype)) if is_float(x.dtype) else keys, k)[1]


def top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the values and positions of the k <= length best entries of `[rows, length]`."""
    positions = best_positions(x, k)
    return along(x, positions, are_distinct=True), positions


def place(values: jax.Array, positions: jax.Array, length: int) -> jax.Array:
    """Returns `[rows, length]`: `values` at their distinct `positions`, and 0 elsewhere.

    A position of -1 is skipped.
    """

    def row(own: jax.Array, at: jax.Array) -> jax.Array:
        at = jnp.where(at < 0, length + lax.iota(jnp.int32, at.shape[0]), at)
        return jnp.zeros(length, own.dtype).at[at].set(own, mode="drop", unique_indices=True)

    return jax.vmap(row)(values, positions)


def weigher(x: jax.Array, weights: cuts.Weights) -> cuts.Weigh:
    """Returns the function with which `cuts.search` weighs the entries of `x`."""
    keys, each = cuts.key_of(x)[:, None], lax.stop_gradient(weights.of(x))[:, None]
    position = lax.iota(jnp.int32, x.shape[1])

    def weigh(pivots: jax.Array, tied: jax.Array | None) -> jax.Array:
        if tied is None:
            counts = keys >= pivots[..., None]
        else:
            key = tied[:, None, None]
            counts = (keys > key) | ((keys == key) & (-position >= pivots[..., None]))
        return jnp.where(counts, each, 0).sum(2, dtype=each.dtype)

    return weigh


def products(queries: jax.Array, points: jax.Array) -> jax.Array:
    """Returns the inner products of all pairs, as `[clouds, queries, points]`."""
    return jnp.einsum("cqw,cpw->cqp", queries, points, precision="highest")


def _by_differences(queries: jax.Array, points: jax.Array) -> jax.Array:
    """Returns minus the squared distances, added up column by column to hold no more than them."""

    def square(column: tuple[jax.Array, ...]) -> jax.Array:
        return jnp.square(column[0][:, :, None] - column[1][:, None])

    columns = jnp.moveaxis(queries, 2, 0), jnp.moveaxis(points, 2, 0)
    first, rest = tuple(c[0] for c in columns), tuple(c[1:] for c in columns)
    return -lax.scan(lambda s, c: (s + square(c), None), square(first), rest, unroll=NARROW)[0]


def _candidates(queries: jax.Array, points: Points, k: int, rank: Rank, size: int) -> jax.Array:
    """Returns the k best points in ascending order, or -1. It scores `size` points at a time."""
    (clouds, count, _), total = queries.shape, points.length

    def best_of(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        indices = jnp.broadcast_to(first + lax.iota(jnp.int32, size), (clouds, size))
        is_valid, indices = indices < total, jnp.minimum(indices, total - 1)
        if points.mask is not None:
            is_valid &= along(points.mask, indices)
        scores = rank(queries, points.take(indices).astype(queries.dtype))
        scores = jnp.where(is_valid[:, None], scores, -jnp.inf)
        best, at = top_k(scores.reshape(clouds * count, size), k)
        return best, first + at

    def merge(best: Any, first: jax.Array) -> tuple[Any, None]:
        scores, indices = (jnp.concatenate(pair, 1) for pair in zip(best, best_of(first)))
        scores, at = top_k(scores, k)
        return (scores, along(indices, at)), None

    scores, indices = best_of(jnp.int32(0))
    if size < total:
        starts = jnp.arange(size, total, size, dtype=jnp.int32)
        (scores, indices), _ = lax.scan(merge, (scores, indices), starts)
    return jnp.sort(jnp.where(scores == -jnp.inf, -1, indices), 1).reshape(clouds, count, k)


def nearest(
    queries: jax.Array, points: Points, k: int, metric: str, examples: int, rank: Rank | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns the scores and indices `[clouds, queries, k]` of the k <= length best points.

    A slot that stays empty has the score -inf and any index. `examples` counts those of a vmap.
    `rank` chooses the points, and by default gives the scores themselves.
    """
    queries = queries.astype(jnp.promote_types(widen(queries).dtype, points.dtype))
    rank = rank or (products if metric == "dot" else _by_differences)
    clouds, count, width = queries.shape
    cells = setting("nearest.bytes", _HELD_BYTES) // 4 // nominal_size((clouds, examples))
    size = min(max(min(_CHUNK_POINTS, _CHUNK_COORDINATES // width, cells), k), points.length)
    fixed = points._replace(stored=lax.stop_gradient(points.stored))
    search = functools.partial(_candidates, points=fixed, k=k, rank=rank, size=size)
    indices = in_chunks(search, lax.stop_gradient(queries), cells // size)
    # The winners are scored again from differences, which is also what JAX differentiates.
    is_found = (indices >= 0)[..., None]
    found = jnp.where(is_found, points.take(jnp.maximum(indices, 0)), 0).astype(queries.dtype)
    scores = scores_of(jnp.where(is_found, queries[:, :, None], 0), found, metric)
    scores, at = top_k(jnp.where(indices >= 0, scores, -jnp.inf).reshape(clouds * count, k), k)
    indices = along(indices.reshape(clouds * count, k), at)
    return scores.reshape(clouds, count, k), indices.reshape(clouds, count, k)


def slopes(
    queries: jax.Array, points: Points, pairs: Pairs, metric: str, by_pair: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the queries' gradient, and `[clouds, queries, k, width]` terms of the points'.

    Here "l2" is the squared distance itself. The kernels give the second only with `by_pair`.
    """
    is_found, dtype = (pairs.indices >= 0)[..., None], pairs.cotangent.dtype
    to_query = jnp.where(is_found, points.take(jnp.maximum(pairs.indices, 0)), 0).astype(dtype)
    to_point = jnp.where(is_found, queries[:, :, None], 0).astype(dtype)
    if metric == "l2":
        to_query, to_point = 2 * (to_point - to_query), 2 * (to_query - to_point)
    factors = jnp.broadcast_to(jnp.where(is_found, pairs.cotangent[..., None], 0), to_query.shape)
    return chain(factors, to_query).sum(2), chain(factors, to_point)
