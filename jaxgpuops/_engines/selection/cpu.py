"""The selection engine on a CPU, where it is faster than `reference.py`.

A long row is first narrowed down to its best blocks, and wide points are ranked by matrix products.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._engines.selection import cancellation, cuts, reference
from jaxgpuops._engines.selection.points import NARROW, Points, along, members_of
from jaxgpuops._triton.tiling import ceil_pow2

_LONG_ROW = 2**14


def top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `reference.top_k`. A row's k best entries lie in the k blocks with the best maxima."""
    rows, length = x.shape
    if length <= max(_LONG_ROW, 64 * k):
        return reference.top_k(x, k)
    block = ceil_pow2(math.isqrt(length // k))
    whole = length - length % block
    maxima = cuts.greatest(x[:, :whole].reshape(rows, whole // block, block))
    members = members_of(jnp.sort(reference.best_positions(maxima, k), 1), block)
    rest = whole + lax.broadcasted_iota(jnp.int32, (rows, length - whole), 1)
    likely = jnp.concatenate([members, rest], 1)
    positions = along(likely, reference.best_positions(along(x, likely), k))
    return along(x, positions, are_distinct=True), positions


def _expanded(centre: jax.Array, queries: jax.Array, points: jax.Array) -> jax.Array:
    """Ranks points by products around `centre`, in the order of minus their squared distances."""
    queries, points = queries - centre, points - centre
    squares = jnp.square(points).sum(2)[:, None]
    return jnp.where(
        squares == jnp.inf, -jnp.inf, 2 * reference.products(queries, points) - squares
    )


def nearest(
    queries: jax.Array, points: Points, k: int, metric: str, examples: int
) -> tuple[jax.Array, jax.Array]:
    """As `reference.nearest`. `cancellation.py` keeps the search by products exact."""
    search = functools.partial(reference.nearest, queries, points, metric=metric, examples=examples)
    if metric == "dot" or queries.shape[2] <= NARROW:
        return search(k)
    centre = points.centre()
    by_products = functools.partial(search, rank=functools.partial(_expanded, centre))
    return cancellation.guarded(by_products, search, widen(queries) - centre, points, k)
