"""The launches of `sample`. `reference.py` says what each function returns.

A short row is filtered and drawn from in one kernel. A long one takes a pass for its maximum, a
few for each filter's cut, and one for the draw.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._engines.rows.shards import Columns
from jaxgpuops._engines.selection import cut_plans, cuts
from jaxgpuops._engines.selection.cut_plans import Chunks
from jaxgpuops._engines.selection.cuts import Cut, Weights
from jaxgpuops._kernels.selection import sampling as kernels
from jaxgpuops._ops.selection import filtering
from jaxgpuops._ops.selection.draws import Draw, Filters, Slopes
from jaxgpuops._triton.tiling import block, cdiv, ceil_pow2, like, vector, warps_for
from jaxgpuops.extend import launch, setting


def _draw_types(rows: int, parts: int, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    dtypes = Draw(dtype, jnp.int32, dtype, dtype, jnp.int32)._asdict()  # type: ignore[arg-type]
    return {name: jax.ShapeDtypeStruct((rows, parts), own) for name, own in dtypes.items()}


def _draw_short(
    x: jax.Array, classes: Any, seeds: jax.Array, filters: Filters
) -> tuple[jax.Array, Cut, Draw]:
    (rows, length), scale = x.shape, filters.scale
    tile = ceil_pow2(length)
    tile_rows = min(max(setting("sample.rows_tile", 256) // tile, 1), ceil_pow2(rows))
    found = launch(
        kernels.draw_short,
        cdiv(rows, tile_rows),
        warps=warps_for(tile_rows * tile, 8),
        **dict(x=x, classes=classes, seeds=seeds) | filters._asdict(),
        row_max=like(scale),
        cut_key=like(scale, cuts.key_dtype(x.dtype)),
        cut_last=like(scale, jnp.int32),
        **_draw_types(rows, 1, scale.dtype),
        **dict(ROWS=rows, LENGTH=length, TILE_ROWS=tile_rows, TILE=tile),
    )
    return found.pop("row_max"), Cut(found.pop("cut_key"), found.pop("cut_last")), Draw(**found)


def _find(
    x: jax.Array, row_min: Any, row_max: Any, scale: Any, weights: Weights, amount: jax.Array
) -> Cut:
    """Narrows the cut down with pivots that are evenly spaced in value, and then finishes it.

    The pivots start where the classes below them hold under 1% of the mass between them.
    """
    weigh, ways = cut_plans.weigher(x, weights), cut_plans.ways()
    keeps_all = amount >= (x.shape[1] if weights.scale is None else 1)
    bottom = row_max - (math.log(x.shape[1]) + 5) / scale
    low = jnp.where(keeps_all, row_max, jnp.minimum(row_min, row_max))
    high, above, target = jnp.full_like(low, jnp.inf), jnp.zeros_like(amount), amount
    fractions = np.arange(ways, dtype=scale.dtype) / ways
    for turn in range(setting("cuts.passes", 2)):
        end = jnp.minimum(high, row_max)
        start = jnp.where(bottom < end, jnp.maximum(low, bottom), low)
        pivots = start[:, None] * (1 - fractions) + end[:, None] * fractions
        weighs_all = turn == 0 and weights.scale is not None
        if weighs_all:
            pivots = jnp.where(fractions == 0, -jnp.inf, pivots)
        totals = weigh(pivots, None)
        target = amount * totals[:, 0] if weighs_all else target
        is_reached = totals >= target[:, None]
        low = jnp.maximum(low, jnp.where(is_reached, pivots, -jnp.inf).max(1))
        high = jnp.minimum(high, jnp.where(is_reached, jnp.inf, pivots).min(1))
        above = jnp.maximum(above, jnp.where(is_reached, 0, totals).max(1))
    cut = cut_plans.cut_between(x, weights, target, low, high, above)
    return Cut.nowhere(x).where(keeps_all, cut)


def draw(
    x: jax.Array, classes: Any, seeds: jax.Array, filters: Filters, columns: Columns
) -> tuple[jax.Array, Cut | None, Draw]:
    """Filters and draws. Rows that are split over devices search for their cuts together."""
    rows, length = x.shape
    is_short = length * filters.scale.dtype.itemsize <= 4 * setting("sample.short", 2**12)
    if classes is not None or (is_short and not columns.split_over):
        return _draw_short(x, classes, seeds, filters)
    plan = Chunks.of(x, max(2 * vector(x.dtype, length), 4))
    parts = jax.ShapeDtypeStruct((rows, plan.chunks), filters.scale.dtype)
    found = plan.run(kernels.extremes, x, lows=parts, highs=parts)
    row_max = filtering.row_maximum(found["highs"], columns)

    def together(weights: Weights, amount: jax.Array) -> Cut:
        weigh = cut_plans.weigher(x, weights)
        return filtering.searched(weigh, cut_plans.ways(), x, weights, amount, columns)

    alone = functools.partial(_find, x, found["lows"].min(1), row_max, filters.scale)
    cut = filtering.cut_of(together if columns.split_over else alone, x, row_max, filters)
    key, last = cut.by_value(x.dtype) if cut else (None, None)
    plan = Chunks.of(x, 8)
    found = plan.run(
        kernels.draw_chunks,
        x,
        first_class=jnp.int32(columns.first)[None] if columns.split_over else None,
        **dict(seeds=seeds, scale=filters.scale, is_random=filters.is_random, least=filters.least),
        **dict(row_max=row_max, cut_key=key, cut_last=last),
        **_draw_types(rows, plan.chunks, filters.scale.dtype),
    )
    return row_max, cut, Draw(**found)


def log_prob_gradient(
    x: jax.Array, row_max: jax.Array, filters: Filters, cut: Cut, slopes: Slopes, wants_moment: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Writes the gradient in one pass."""
    (rows, length), cells = x.shape, setting("sample.tile", 2**11)
    tile = block(length, cells)
    tile_rows, parts = min(max(cells // tile, 1), ceil_pow2(rows)), cdiv(length, tile)
    found = launch(
        kernels.log_prob_gradient,
        cdiv(rows, tile_rows) * parts,
        **dict(x=x, row_max=row_max, scale=filters.scale, least=filters.least) | slopes._asdict(),
        **dict(cut_key=cut.by_value(x.dtype).key, cut_last=cut.last, dx=like(x)),
        moments=jax.ShapeDtypeStruct((rows, parts), row_max.dtype) if wants_moment else None,
        **dict(ROWS=rows, LENGTH=length, TILE_ROWS=tile_rows, TILE=tile),
    )
    return found["dx"], found["moments"].sum(1) if wants_moment else None
