"""The launches of the search for neighbours. `triton_kernels/selection/nearest.py` has the kernels.

A query's k best points lie in the k blocks of points with the best scores. So one kernel scores
all pairs but stores only each block's best, top-k chooses the blocks, another kernel scores their
members, and top-k chooses among those. One or two queries are scored against all points at once.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._core.toolchain import SHARED_MEMORY_BYTES
from jaxgpuops._engines.selection import cancellation, top_k_plans
from jaxgpuops._engines.selection.points import NARROW, Pairs, Points, along, in_chunks
from jaxgpuops._kernels.selection import nearest as kernels
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import MULTIPROCESSORS, cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import architecture, launch, setting

_HELD_BYTES = 200 * 10**6  # of block maxima, or of candidates' scores
_LEAST_BLOCK, _MOST_BLOCK = 4, 128
_LEAST_PRODUCT = 16  # the least size of a tensor core's operand along any axis


class Stored(NamedTuple):
    """How a kernel reads the points."""

    length: int
    width: int
    stride: int  # of the stored rows
    bits: int  # of a code, or 0

    @classmethod
    def of(cls, points: Points, width: int) -> "Stored":
        """Returns the layout of `points`, which have `width` columns once decoded."""
        return cls(points.length, width, points.stored.shape[2], points.bits or 0)


class Tiles(NamedTuple):
    """A program takes `tile_queries` queries, and `tile` points or blocks at a time."""

    queries: int
    results: int  # for each query
    parts: int  # the programs that share a query
    block: int
    tile_queries: int
    tile: int
    tile_width: int = 1
    steps: int = 1  # the tiles of a program in `wide_maxima`; elsewhere a loop's unrolling
    is_l2: bool = False
    holds_queries: bool = False

    def programs(self, clouds: int) -> int:
        """Returns the size of the grid."""
        return clouds * cdiv(self.queries, self.tile_queries) * self.parts

    def run(self, kernel: Any, queries: jax.Array, **arguments: Any) -> jax.Array:
        """Launches a kernel that has one output."""
        programs = self.programs(len(queries))
        [result] = launch(kernel, programs, queries=queries, S=self, **arguments).values()
        return result


def _results(queries: jax.Array, points: Points, count: int) -> jax.ShapeDtypeStruct:
    dtype = wide(jnp.promote_types(queries.dtype, points.dtype))
    return jax.ShapeDtypeStruct((*queries.shape[:2], count), dtype)


def _scores(
    queries: jax.Array, points: Points, metric: str, blocks: jax.Array | None = None, block: int = 1
) -> jax.Array:
    """Returns the scores for all points, or for the members of each query's `blocks`."""
    _, count, width = queries.shape
    results = points.length if blocks is None else blocks.shape[1] * block
    tile_width = 1 if width <= NARROW else tiling.block(width, setting("scores.width", 128))
    cells = setting("scores.tile", 2**12) // (4 if tile_width == 1 else tile_width)
    tile = tiling.block(results, cells)
    tile_queries = min(max(cells // tile, 1), ceil_pow2(count))
    sizes = count, results, cdiv(results, tile), block, tile_queries, tile, tile_width
    return Tiles(*sizes, min(cdiv(width, tile_width), 4), metric == "l2").run(
        kernels.score,
        queries,
        warps=setting("scores.warps", 4),
        points=points.stored,
        rows=points.rows,
        mask=points.mask,
        blocks=blocks,
        scores=_results(queries, points, results),
        P=Stored.of(points, width),
    )


def _narrow_maxima(points: Points, metric: str, block: int) -> Any:
    """Returns the function from queries to their blocks' best scores, by differences."""
    clouds, blocks = len(points.stored), cdiv(points.length, block)
    # Past the end, the last point stands in, which changes no maximum.
    members = jnp.minimum(jnp.arange(blocks * block).reshape(blocks, block).T, points.length - 1)
    members = jnp.broadcast_to(members.astype(jnp.int32), (clouds, block, blocks))
    columns = points.take(members).swapaxes(2, 3)
    mask = None if points.mask is None else along(points.mask, members)

    def maxima(queries: jax.Array) -> jax.Array:
        count, width = queries.shape[1:]
        tile = tiling.block(blocks, setting("narrow.tile", 128))
        tile_queries = min(setting("narrow.queries", 32 if width <= 4 else 16), ceil_pow2(count))
        plan = Tiles(count, blocks, cdiv(blocks, tile), block, tile_queries, tile)
        return plan._replace(steps=setting("narrow.unroll", 2), is_l2=metric == "l2").run(
            kernels.narrow_maxima,
            queries,
            warps=setting("narrow.warps", 4),
            points=columns,
            mask=mask,
            maxima=_results(queries, points, blocks),
            WIDTH=width,
        )

    return maxima


def _wide_plan(queries: jax.Array, points: Points, block: int) -> tuple[Tiles, dict[str, int]]:
    (clouds, count, width), is_half = queries.shape, queries.dtype.itemsize == 2
    is_roomy = SHARED_MEMORY_BYTES[architecture()] > 200_000
    tile_queries = setting("wide.queries", 128 if is_half or is_roomy else 64)
    tile_queries = max(min(tile_queries, ceil_pow2(count)), _LEAST_PRODUCT)
    tile = max(min(setting("wide.tile", 128), ceil_pow2(points.length)), block, _LEAST_PRODUCT)
    tile_width = tiling.block(width, setting("wide.width", 64 if is_half and is_roomy else 32))
    holds_queries = is_half and width <= (128 if is_roomy else 96)
    tiles, groups = cdiv(points.length, tile), clouds * cdiv(count, tile_queries)
    steps = setting("wide.steps", min(cdiv(tiles * groups, 16 * MULTIPROCESSORS), 32))
    plan = Tiles(
        *(count, cdiv(points.length, block), cdiv(tiles, steps), block, tile_queries, tile),
        *(max(tile_width, _LEAST_PRODUCT), steps),
        holds_queries=holds_queries,
    )
    warps = setting("wide.warps", 4 if is_half and architecture() < 100 else 8)
    return plan, dict(warps=warps, stages=setting("wide.stages", 3 if is_roomy else 2))


def _wide_maxima(
    points: Points, metric: str, block: int, dtype: Any, width: int, centre: jax.Array | None
) -> Any:
    """Returns the function from queries to numbers that rank as their blocks' best scores.

    For "l2" those are `q . p - p . p / 2`, around `centre` or else the origin.
    """
    is_half = centre is None and dtype.itemsize == 2
    bias = None if points.mask is None else jnp.where(points.mask, jnp.float32(0), -jnp.inf)
    if metric == "l2":  # these scores are -inf where the mask is false, too
        origin = jnp.zeros((len(points.stored), 1, width), jnp.float32)
        bias = _scores(origin if centre is None else centre, points, metric) / 2

    def maxima(queries: jax.Array) -> jax.Array:
        queries = queries.astype(dtype if is_half else jnp.float32)
        plan, options = _wide_plan(queries, points, block)
        return plan.run(
            kernels.wide_maxima,
            queries if centre is None else queries - centre,
            **dict(points=points.stored, rows=points.rows, centre=centre, bias=bias) | options,
            maxima=_results(queries, points, plan.results),
            P=Stored.of(points, width),
        )

    return maxima


def _block(queries: jax.Array, points: Points, k: int) -> int:
    """Returns the size of a block of points, or 1 if all points are scored one by one."""
    (_, count, width), dtype = queries.shape, _results(queries, points, 0).dtype
    if count <= setting("nearest.few", 2) or (dtype == jnp.float64 and width > NARROW):
        return 1
    # A block's maximum costs about as much as reading 24 bytes of a candidate.
    cost = max(points.stored.shape[2] * points.stored.dtype.itemsize // 24, 1)
    block = ceil_pow2(math.isqrt(points.length // (k * cost)))
    block = setting("nearest.block", min(max(block, _LEAST_BLOCK), _MOST_BLOCK))
    return floor_pow2(block) if k * block < points.length else 1


def nearest(
    queries: jax.Array, points: Points, k: int, metric: str, examples: int
) -> tuple[jax.Array, jax.Array]:
    """See `reference.nearest`."""
    width, block = queries.shape[2], _block(queries, points, k)
    search = functools.partial(_search, queries, points, metric, examples)
    if block == 1:
        return search(1, None, k)
    if width <= NARROW:
        return search(block, _narrow_maxima(points, metric, block), k)
    dtype = jnp.promote_types(queries.dtype, points.dtype)
    # Bfloat16 stays on its own tensor cores, without a centre: float32 holds its products exactly.
    centre = points.centre() if metric == "l2" and dtype != jnp.bfloat16 else None
    maxima = _wide_maxima(points, metric, block, dtype, width, centre)
    if metric == "dot":
        return search(block, maxima, k)
    searches = functools.partial(search, block, maxima), functools.partial(search, 1, None)
    return cancellation.guarded(
        *searches, queries if centre is None else queries - centre, points, k
    )


def _search(
    queries: jax.Array, points: Points, metric: str, examples: int, block: int, maxima: Any, k: int
) -> tuple[jax.Array, jax.Array]:
    """Scores the members of each query's k blocks with the best `maxima`, or else all points."""
    clouds, held = len(queries), max(cdiv(points.length, block), k * block)

    def search(some: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, blocks = clouds * some.shape[1], None
        if maxima is not None:
            blocks = top_k_plans.choose(maxima(some).reshape(rows, -1), k)
        scores = _scores(some, points, metric, blocks, block)
        scores, at = top_k_plans.top_k(scores.reshape(rows, -1), k)
        if blocks is not None:
            at = along(blocks, lax.div(at, jnp.int32(block))) * block + (at & block - 1)
        return scores.reshape(clouds, -1, k), at.reshape(clouds, -1, k)

    each = clouds * examples * held * _results(queries, points, 0).dtype.itemsize
    return in_chunks(search, queries, setting("nearest.bytes", _HELD_BYTES) // each)


def slopes(
    queries: jax.Array, points: Points, pairs: Pairs, metric: str, by_pair: bool
) -> tuple[jax.Array, jax.Array | None]:
    """See `reference.slopes`."""
    (clouds, count, width), (indices, cotangent) = queries.shape, pairs
    k, tile_width, cells = indices.shape[2], tiling.block(width, 128), setting("slopes.tile", 1024)
    tile = min(ceil_pow2(k), 8)
    tile_queries = min(max(cells // (tile * tile_width), 1), ceil_pow2(count))
    plan = Tiles(count, k, cdiv(width, tile_width), 1, tile_queries, tile, tile_width)
    found = launch(
        kernels.slopes,
        plan.programs(clouds),
        **dict(queries=queries, points=points.stored, rows=points.rows) | pairs._asdict(),
        by_query=tiling.like(queries, cotangent.dtype),
        by_pair=jax.ShapeDtypeStruct((*indices.shape, width), cotangent.dtype) if by_pair else None,
        P=Stored.of(points, width),
        S=plan._replace(is_l2=metric == "l2"),
    )
    return found["by_query"], found.get("by_pair")
