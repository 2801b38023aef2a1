"""The jnp code of `segment_top_k`, `farthest_points` and `sample`. Arrays have one leading axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import lowest, widen
from jaxgpuops._engines.rows.shards import Columns
from jaxgpuops._engines.segments.locating import Segments
from jaxgpuops._engines.selection import cuts, reference
from jaxgpuops._engines.selection.cuts import Cut, Weights
from jaxgpuops._engines.selection.points import along
from jaxgpuops._kernels.segments.noise import mixed
from jaxgpuops._ops.selection import filtering
from jaxgpuops._ops.selection.draws import Draw, Filters, Slopes


def segment_top_k(data: jax.Array, segments: Segments, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns the values and rows `[segments, k]` of each segment's best entries."""
    worst = jnp.full((segments.count, k), lowest(data.dtype), data.dtype)
    if data.shape[0] == 0:
        return worst, jnp.full(worst.shape, -1, jnp.int32)
    keys = segments.ids, ~cuts.key_of(data), lax.iota(jnp.int32, data.shape[0])
    ids, _, rows = lax.sort(keys, num_keys=2, is_stable=True)
    edges = jnp.searchsorted(ids, lax.iota(jnp.int32, segments.count + 1)).astype(jnp.int32)
    places = edges[:-1, None] + lax.iota(jnp.int32, k)
    is_filled = places < edges[1:, None]
    rows = rows[jnp.where(is_filled, places, 0)]
    return jnp.where(is_filled, data[rows], worst), jnp.where(is_filled, rows, -1)


def farthest_points(points: jax.Array, gaps: jax.Array, first: jax.Array, count: int) -> jax.Array:
    """Returns `[clouds, count]` indices into `points` `[clouds, width, length]`, from `first` on.

    `gaps` is inf for each valid point and -1 for the others.
    """
    position = lax.iota(jnp.int32, points.shape[2])

    def step(state: tuple[jax.Array, jax.Array], _: None) -> tuple[Any, jax.Array]:
        gaps, chosen = state
        point = jnp.take_along_axis(points, jnp.maximum(chosen, 0)[:, None, None], 2)
        distances = jnp.square(points - point).sum(1)
        gaps = jnp.where(position == chosen[:, None], -1, jnp.minimum(gaps, distances))
        is_farthest = (gaps == gaps.max(1, keepdims=True)) & (gaps >= 0)
        farthest = jnp.where(is_farthest, position, cuts.NOWHERE).min(1)
        return (gaps, jnp.where(farthest == cuts.NOWHERE, -1, farthest)), chosen

    return lax.scan(step, (gaps, first), length=count)[1].T


def _gumbel(classes: jax.Array, seeds: jax.Array) -> jax.Array:
    bits = mixed(mixed(classes.astype(jnp.uint32) ^ seeds[:, :1]) + seeds[:, 1:])
    u = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, np.float32(1 - 2.0**-24))
    return -jnp.log(-jnp.log1p(-u))


def _kept_logits(
    x: jax.Array, row_max: jax.Array, filters: Filters, cut: Cut | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the logits, with 0 for a class that is dropped; and which classes are kept."""
    gaps, scale = widen(x) - row_max[:, None], filters.scale[:, None]
    is_kept = (gaps * scale >= filters.least[:, None]) & (gaps * scale > -jnp.inf)
    if cut is not None:
        is_kept &= cut.keeps(x)
    return jnp.where(is_kept, gaps, 0) * scale, is_kept


def draw(
    x: jax.Array, classes: Any, seeds: jax.Array, filters: Filters, columns: Columns
) -> tuple[jax.Array, Cut | None, Draw]:
    """Returns each row's maximum, the cut of its filters, and the `Draw` from the kept classes.

    `classes` has the entries' numbers if they are candidates, and is otherwise None.
    """
    fixed = lax.stop_gradient(x)
    row_max = filtering.row_maximum(cuts.greatest(widen(fixed))[:, None], columns)

    def find(weights: Weights, amount: jax.Array) -> Cut:
        return filtering.searched(reference.weigher(fixed, weights), 2, x, weights, amount, columns)

    cut = filtering.cut_of(find, x, row_max, lax.stop_gradient(filters))
    logits, is_kept = _kept_logits(x, row_max, filters, cut)
    if classes is None:
        classes = columns.first + lax.broadcasted_iota(jnp.int32, x.shape, 1)
    noisy = lax.stop_gradient(logits) + filters.is_random[:, None] * _gumbel(classes, seeds)
    scores = jnp.where(is_kept, noisy, -jnp.inf)
    at = lax.argmax(scores, 1, jnp.int32)[:, None]
    # At the maximum, expm1 adds 0 to the mass but has its derivative.
    masses = jnp.where(is_kept, jnp.where(logits < 0, jnp.exp(logits), jnp.expm1(logits)), 0)
    at_max = (is_kept & (logits == 0)).sum(1, jnp.int32, keepdims=True)
    score, token, logit = (along(array, at) for array in (scores, classes, logits))
    return row_max, cut, Draw(score, token, logit, masses.sum(1, keepdims=True), at_max)


def log_prob_gradient(
    x: jax.Array, row_max: jax.Array, filters: Filters, cut: Cut, slopes: Slopes, wants_moment: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the gradient that `slopes` describes, and each row's sum of it times the logits."""
    logits, is_kept = _kept_logits(x, row_max, filters, cut)
    token, at_token, factor, log_total = (array[:, None] for array in slopes)
    gradient = -factor * jnp.where(is_kept, jnp.exp(logits - log_total), 0)
    gradient = jnp.where(lax.iota(jnp.int32, x.shape[1]) == token, at_token, gradient)
    return gradient.astype(x.dtype), (gradient * logits).sum(1)
