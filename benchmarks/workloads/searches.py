"""The best plain JAX that we found for top-k, neighbours, farthest points and sampling."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.baselines import IN_BOUNDS, widen

type Best = tuple[jax.Array, jax.Array]
type Select = Callable[[jax.Array, int], Best]

along = partial(jnp.take_along_axis, axis=-1, mode=IN_BOUNDS)
_HELD_SCORES = 2**28  # at a time, in a search of many points


def _in_blocks(x: jax.Array, block: int) -> jax.Array:
    edges = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)]
    return jnp.pad(x, edges, constant_values=-jnp.inf).reshape(*x.shape[:-1], -1, block)


def _balanced_block(length: int, k: int) -> int:
    return 1 << max(math.isqrt(length // k) - 1, 1).bit_length()


def _members(blocks: jax.Array, block: int) -> jax.Array:
    members = blocks[..., None] * block + jnp.arange(block, dtype=blocks.dtype)
    return members.reshape(*blocks.shape[:-1], -1)


def top_k_by_maxima(x: jax.Array, k: int) -> Best:
    """The k best entries lie in the k blocks with the best maxima. Ties are as in `lax.top_k`."""
    block = _balanced_block(x.shape[-1], k)
    blocks = _in_blocks(lax.stop_gradient(x), block)
    if blocks.shape[-2] <= k:
        return lax.top_k(x, k)
    chosen = jnp.sort(lax.top_k(blocks.max(-1), k)[1])
    members = jnp.take_along_axis(blocks, chosen[..., None], -2, mode=IN_BOUNDS)
    at = along(_members(chosen, block), lax.top_k(members.reshape(*x.shape[:-1], -1), k)[1])
    return along(x, at), at


def top_k_by_turns(x: jax.Array, k: int) -> Best:
    """Takes the greatest entry that ranks after the last one, k times."""
    fixed, position = lax.stop_gradient(x), jnp.arange(x.shape[-1], dtype=jnp.int32)
    found, left = [], fixed
    for _ in range(k):
        found.append(lax.argmax(left, x.ndim - 1, jnp.int32)[..., None])
        best = along(fixed, found[-1])
        is_after = (fixed < best) | ((fixed == best) & (position > found[-1]))
        left = jnp.where(is_after, fixed, -jnp.inf)
    at = jnp.concatenate(found, -1)
    return along(x, at), at


def segment_top_k_by_sorting(k: int, count: int, data: jax.Array, ids: jax.Array) -> jax.Array:
    """Two radix sorts: by value, and then by segment."""
    rows = jnp.arange(len(data), dtype=jnp.int32)
    rows = lax.sort_key_val(-lax.stop_gradient(data), rows)[1]
    ids, rows = lax.sort_key_val(ids[rows], rows)
    edges = jnp.searchsorted(ids, jnp.arange(count + 1), method="scan_unrolled")
    places = edges[:-1, None] + jnp.arange(k)
    return jnp.where(places < edges[1:, None], data[rows[places]], -jnp.inf)


def _all_scores(queries: jax.Array, points: jax.Array, metric: str) -> jax.Array:
    if metric == "l2" and (width := points.shape[-1]) <= 8:
        differences = (widen(queries)[..., None, i] - points[..., None, :, i] for i in range(width))
        return -sum(map(jnp.square, differences))
    dtype = jnp.promote_types(points.dtype, jnp.float32)
    options: dict[str, Any] = dict(precision="highest", preferred_element_type=dtype)
    products = jnp.einsum("...qw,...pw->...qp", queries, points, **options)
    if metric == "dot":
        return products
    squares = [jnp.square(widen(array)).sum(-1) for array in (queries, points)]
    return 2 * products - squares[1][..., None, :] - squares[0][..., None]


def _pair_scores(queries: jax.Array, points: jax.Array, at: jax.Array, metric: str) -> jax.Array:
    gather = jnp.vectorize(lambda own, rows: own[rows], signature="(p,w),(q,k)->(q,k,w)")
    queries, found = widen(queries)[..., None, :], gather(widen(points), at)
    return -jnp.square(queries - found).sum(-1) if metric == "l2" else (queries * found).sum(-1)


def of_all_scores(select: Select, k: int, metric: str, queries: Any, points: Any) -> jax.Array:
    return select(_all_scores(queries, points, metric), k)[1]


def of_block_maxima(select: Select, k: int, metric: str, queries: Any, points: Any) -> jax.Array:
    """XLA fuses the differences into the maxima, and the best blocks are then scored again."""
    length = points.shape[-2]
    block = _balanced_block(length, k)
    if length <= k * block:
        return of_all_scores(select, k, metric, queries, points)
    maxima = _in_blocks(_all_scores(queries, points, metric), block).max(-1)
    members = _members(jnp.sort(select(maxima, k)[1]), block)
    scores = jnp.where(members < length, _pair_scores(queries, points, members, metric), -jnp.inf)
    return along(members, select(scores, k)[1])


def nearest(search: Any, select: Select, k: int, metric: str, queries: Any, points: Any) -> Best:
    """Runs a search on as many queries at a time as memory allows. The scores have gradients."""
    fixed, count = lax.stop_gradient(queries), queries.shape[-2]
    find = partial(search, select, k, metric, points=lax.stop_gradient(points))
    if points.ndim > 2 or count * len(points) <= 4 * _HELD_SCORES:
        at = find(fixed)
    else:
        size = 1 << (4 * _HELD_SCORES // len(points)).bit_length() - 1
        chunks = jnp.pad(fixed, ((0, -count % size), (0, 0))).reshape(-1, size, fixed.shape[1])
        at = lax.map(find, chunks).reshape(-1, k)[:count]
    scores = _pair_scores(queries, points, at, metric)
    return -scores if metric == "l2" else scores, at


def farthest_points(points: jax.Array, count: int, unroll: int = 1) -> jax.Array:
    columns = widen(points).swapaxes(1, 2)

    def step(state: Any, _: None) -> tuple[Any, jax.Array]:
        gaps, chosen = state
        difference = columns - along(columns, chosen[:, None, None])
        gaps = jnp.minimum(gaps, sum(jnp.square(part) for part in jnp.unstack(difference, axis=1)))
        return (gaps, lax.argmax(gaps, 1, jnp.int32)), chosen

    start = jnp.full(points.shape[:2], jnp.inf, columns.dtype), jnp.zeros(len(points), jnp.int32)
    return lax.scan(step, start, length=count, unroll=unroll)[1].T


def _draw(key: jax.Array, logits: jax.Array) -> Best:
    token = jax.random.categorical(key, logits)[:, None]
    return token[:, 0], along(logits, token)[:, 0] - jax.nn.logsumexp(logits, 1)


def sample_by_sorting(select: Select, key: Any, logits: Any, top_k: Any, top_p: float) -> Best:
    values, classes = select(logits, top_k or logits.shape[1])
    mass = jax.nn.softmax(widen(values))
    at, log_prob = _draw(key, jnp.where(mass.cumsum(1) - mass < top_p, widen(values), -jnp.inf))
    return along(classes, at[:, None])[:, 0], log_prob


def sample_by_threshold(digit: int, key: jax.Array, logits: jax.Array, top_p: float) -> Best:
    """Finds the threshold `digit` bits at a time. It keeps all the ties, which is less work."""
    bits = 8 * logits.dtype.itemsize
    signed = lax.bitcast_convert_type(logits, f"int{bits}")
    keys = jnp.where(signed < 0, ~signed, signed | jnp.iinfo(signed.dtype).min).view(f"uint{bits}")
    weights = jnp.exp(widen(logits) - logits.max(1, keepdims=True))
    target, low = top_p * weights.sum(1, keepdims=True), jnp.zeros((len(keys), 1), keys.dtype)
    for place in range(bits - digit, -1, -digit):
        for pivot in [low + keys.dtype.type(i << place) for i in range(1, 1 << digit)]:
            mass = jnp.where(keys >= pivot, weights, 0).sum(1, keepdims=True)
            low = jnp.where(mass >= target, pivot, low)
    return _draw(key, jnp.where(keys >= low, widen(logits), -jnp.inf))
