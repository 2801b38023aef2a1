"""The launches of `segment_top_k` and `farthest_points`. `reference.py` says what each returns."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._engines.segments import sorting
from jaxgpuops._engines.segments.locating import Segments
from jaxgpuops._engines.selection import cuts, top_k_plans
from jaxgpuops._engines.selection.top_k import padded
from jaxgpuops._kernels.selection import farthest
from jaxgpuops._kernels.selection import segments as segment_kernels
from jaxgpuops._ops.selection import reference
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2, like, warps_for
from jaxgpuops.extend import InPlace, launch, setting

_EDGE_TILE = 1024


def _pyramid(data: jax.Array, block: int, tile: int) -> dict[str, Any]:
    """Returns the levels of block maxima above `data` end to end, up to one that fits a tile."""
    levels = [data[None]]
    while levels[-1].size > tile:
        levels.append(top_k_plans.block_maxima(levels[-1], block))
    if len(levels) == 1:
        return dict(pyramid=None, level_starts=None)
    starts = list(itertools.accumulate((level.size for level in levels[1:-1]), initial=0))
    return dict(pyramid=jnp.concatenate(levels[1:], 1), level_starts=jnp.asarray(np.int32(starts)))


def segment_top_k(data: jax.Array, segments: Segments, k: int) -> tuple[jax.Array, jax.Array]:
    """Sorts the rows by segment if they are not, and selects in each segment."""
    rows, count, most = len(data), segments.count, top_k_plans.most_held(data.dtype)
    taken = min(k, rows)
    if rows > most and 2 * (taken + 2) > most:  # a tile cannot hold even blocks of two
        return reference.segment_top_k(data, segments, k)
    ids, permutation = segments.sorted_ids, segments.permutation
    if segments.is_sorted:
        ids = segments.ids
    elif permutation is None:
        ids, permutation, _ = sorting.sort(segments.ids)
    if permutation is not None:
        data = sorting.permuted(data, permutation)
    edges = launch(
        segment_kernels.segment_edges,
        cdiv(rows, _EDGE_TILE),
        ids=ids,
        edges=InPlace(jnp.zeros((count, 2), jnp.int32)),
        ROWS=rows,
        TILE=_EDGE_TILE,
    )["edges"]
    # A tile holds a typical segment whole, or k blocks and one more at each end.
    typical = min(rows // count, setting("segment_top_k.whole", 512))
    tile = min(ceil_pow2(max(4 * (taken + 2), 2 * typical)), ceil_pow2(rows), most)
    block = max(floor_pow2(tile // (taken + 2)), 2)
    plan = top_k_plans.Select.of(count, rows, data.dtype, taken, block, tile)
    outputs = top_k_plans.results(count, taken, data.dtype)
    found = launch(
        segment_kernels.segment_select,
        plan.programs,
        warps=plan.warps,
        **dict(x=data, edges=edges, S=plan) | _pyramid(data, block, tile),
        **outputs | ({} if top_k_plans.takes_turns(taken) else {"values": None}),
    )
    values, at = found.get("values"), found["positions"]
    if values is None:
        values, at = top_k_plans.in_order(data[None], at)
    if permutation is not None:
        at = jnp.where(at < 0, -1, sorting.permuted(permutation, jnp.maximum(at, 0)))
    return padded((values, at), k)


def _farthest_in_steps(
    points: jax.Array, gaps: jax.Array, first: jax.Array, count: int
) -> jax.Array:
    """Launches once for each point, so that many programs can share a cloud."""
    clouds, width, length = points.shape
    tile = setting("farthest.tile", max(1024, ceil_pow2(cdiv(length, 2048))))
    tile = min(tile, ceil_pow2(length))
    parts = cdiv(length, tile)
    sizes = dict(LENGTH=length, WIDTH=width, TILE=tile, PARTS=parts, PARTS_TILE=ceil_pow2(parts))

    def step(state: tuple[jax.Array, ...], _: None) -> tuple[Any, jax.Array]:
        gaps, leading_gaps, leaders = state
        found = launch(
            farthest.farthest_step,
            clouds * parts,
            warps=warps_for(tile, 4),
            **dict(points=points, leading_gaps=leading_gaps, leaders=leaders) | sizes,
            gaps=InPlace(gaps),
            next_gaps=like(leading_gaps),
            next_leaders=like(leaders),
            chosen_points=like(first),
        )
        return (found["gaps"], found["next_gaps"], found["next_leaders"]), found["chosen_points"]

    leaders = jnp.broadcast_to(first[:, None], (clouds, parts))
    state = gaps, jnp.zeros(leaders.shape, gaps.dtype), leaders
    return lax.scan(step, state, length=count, unroll=setting("farthest.unroll", 8))[1].T


def farthest_points(points: jax.Array, gaps: jax.Array, first: jax.Array, count: int) -> jax.Array:
    """Keeps a cloud in one program's registers if it fits."""
    clouds, width, length = points.shape
    tile = ceil_pow2(length)
    words = tile * (width + 1) * cuts.key_dtype(points.dtype).itemsize // 4
    if words > setting("farthest.held", 2**15) or width > 32:
        return _farthest_in_steps(points, gaps, first, count)
    return launch(
        farthest.farthest_in_registers,
        clouds,
        warps=setting("farthest.warps", warps_for(words, 64)),
        **dict(points=points, first_gaps=gaps, first=first),
        indices=jax.ShapeDtypeStruct((clouds, count), jnp.int32),
        **dict(LENGTH=length, WIDTH=width, COUNT=count, TILE=tile),
    )["indices"]
