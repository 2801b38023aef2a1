"""The selection engine in jnp."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import is_float, nominal_size, widen
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines.selection import cancellation, cuts
from jaxgpuops._engines.selection.points import (
    NARROW,
    Pairs,
    Points,
    along,
    in_chunks,
    members_of,
    scores_of,
)
from jaxgpuops._triton.tiling import ceil_pow2
from jaxgpuops.extend import setting

# rank(queries, points) -> `[clouds, queries, points]` that are in the order of the scores.
type Rank = Callable[[jax.Array, jax.Array], jax.Array]

_HELD_BYTES = 2**24  # of scores
_CHUNK_POINTS, _CHUNK_COORDINATES = 2**14, 2**18
_LONG_ROW = 2**14


def _best_positions(keys: jax.Array, dtype: Any, k: int) -> jax.Array:
    """Floats are fastest on a CPU. Those that come from keys have one NaN and one 0."""
    return lax.top_k(widen(cuts.value_of(keys, dtype)) if is_float(dtype) else keys, k)[1]


def _likely_positions(x: jax.Array, k: int) -> jax.Array:
    """Returns the members of the k blocks with the best maxima, and the row's last few."""
    rows, length = x.shape
    block = ceil_pow2(math.isqrt(length // k))
    whole = length - length % block
    blocks = lax.stop_gradient(x)[:, :whole].reshape(rows, whole // block, block)
    maxima = cuts.key_of(cuts.greatest(blocks))
    members = members_of(jnp.sort(_best_positions(maxima, x.dtype, k), 1), block)
    rest = whole + lax.broadcasted_iota(jnp.int32, (rows, length - whole), 1)
    return jnp.concatenate([members, rest], 1)


def top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the values and positions of the k <= length best entries of `[rows, length]`."""
    if nominal_size(x.shape[1:]) > max(_LONG_ROW, 64 * k):  # so that no long row is copied
        likely = _likely_positions(x, k)
        positions = along(likely, _best_positions(cuts.key_of(along(x, likely)), x.dtype, k))
    else:
        positions = _best_positions(cuts.key_of(x), x.dtype, k)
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


def _products(queries: jax.Array, points: jax.Array) -> jax.Array:
    return jnp.einsum("cqw,cpw->cqp", queries, points, precision="highest")


def _by_differences(queries: jax.Array, points: jax.Array) -> jax.Array:
    """Returns minus the squared distances, added up column by column to hold no more than them."""

    def square(column: tuple[jax.Array, ...]) -> jax.Array:
        return jnp.square(column[0][:, :, None] - column[1][:, None])

    columns = jnp.moveaxis(queries, 2, 0), jnp.moveaxis(points, 2, 0)
    first, rest = tuple(c[0] for c in columns), tuple(c[1:] for c in columns)
    return -lax.scan(lambda s, c: (s + square(c), None), square(first), rest, unroll=NARROW)[0]


def _expanded(centre: jax.Array, queries: jax.Array, points: jax.Array) -> jax.Array:
    """Ranks points by products around `centre`, in the order of minus their squared distances."""
    queries, points = queries - centre, points - centre
    squares = jnp.square(points).sum(2)[:, None]
    return jnp.where(squares == jnp.inf, -jnp.inf, 2 * _products(queries, points) - squares)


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
    queries: jax.Array, points: Points, k: int, metric: str, examples: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the scores and indices `[clouds, queries, k]` of the k <= length best points.

    A slot that stays empty has the score -inf and any index. `examples` counts those of a vmap.
    """
    queries = queries.astype(jnp.promote_types(widen(queries).dtype, points.dtype))

    def search(rank: Rank) -> cancellation.Search:
        return lambda k: _search(queries, points, k, metric, examples, rank)

    if metric == "dot" or queries.shape[2] <= NARROW:
        return search(_products if metric == "dot" else _by_differences)(k)
    centre = points.centre()
    searches = search(functools.partial(_expanded, centre)), search(_by_differences)
    return cancellation.guarded(*searches, queries - centre, points, k)


def _search(
    queries: jax.Array, points: Points, k: int, metric: str, examples: int, rank: Rank
) -> tuple[jax.Array, jax.Array]:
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
