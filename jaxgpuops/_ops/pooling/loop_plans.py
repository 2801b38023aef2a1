"""Launches the loop kernels, which take any window, and splits a huge one over programs."""

import dataclasses
import math
from typing import Any

import jax

from jaxgpuops._core.arguments import wide
from jaxgpuops._kernels.pooling import loops as kernels
from jaxgpuops._ops.pooling.geometry import MOST_SERIAL_TERMS, Axis, global_axis
from jaxgpuops._ops.pooling.problem import WARP, Pool
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import launch, setting

_CHANNELS_IN_A_VECTOR = 8  # with fewer, loads are contiguous only along a window
_MOST_CHANNELS = 128
_MOST_ADJACENT_CELLS = 256
_LEAST_STRIDE_APART = 4  # windows that lie closer are read side by side, and not along each
_WAVES = 4  # the programs for each multiprocessor that keep a GPU busy
_SPLIT_WAVES = 16  # and those that leave little of it idle while the last ones finish
_LEAST_STEPS = 16  # of a part of a window: fewer do not repay a second launch
_COALESCED_BYTES = 64
_UNROLL = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forward:
    """A program steps through one part of a few windows, a patch of cells at a time."""

    lanes: int  # windows
    channels: int
    blocks: int  # of channels
    rows: int  # of a patch; over 1 only if its columns cover the window's
    columns: int
    steps_down: int  # the patches that cover a window
    steps_across: int
    parts: int
    steps: int  # of a part
    is_long: bool  # whether it adds in float64
    unroll: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward:
    """A lane owns a column of inputs, and looks at each window near it in turn."""

    lanes: int
    vector: int  # of channels
    rows: int
    bands: int  # the lanes down a plane
    turns_deep: int
    turns_down: int
    turns_across: int
    is_long: bool  # whether it adds in float64
    unroll: int


def _patch(pool: Pool, *, tile: int, channels: int) -> tuple[int, int]:
    """A tile reaches along a window where its cells are adjacent, or where windows are too few."""
    width = pool.width
    lie_apart = width.size >= _LEAST_STRIDE_APART * width.out
    is_adjacent = pool.channels < _CHANNELS_IN_A_VECTOR and lie_apart
    adjacent = tiling.block(width.window, _MOST_ADJACENT_CELLS) if is_adjacent else 1
    busy = _WAVES * tiling.MULTIPROCESSORS * tile
    filling = ceil_pow2(cdiv(busy, pool.windows * pool.channels))
    cells = min(max(adjacent, filling), tile // channels)
    columns = tiling.block(width.window, cells) if pool.height.window > 1 else cells
    columns = min(columns, ceil_pow2(width.window))
    rows = min(cells // columns, ceil_pow2(pool.height.window)) if columns >= width.window else 1
    return rows, columns


def _forward_plan(pool: Pool, *, may_split: bool) -> Forward:
    few_channels = pool.channels < _CHANNELS_IN_A_VECTOR
    tile = setting("pool_loops.tile", 4096 if few_channels and not pool.is_max else 2048)
    channels = tiling.block(pool.channels, min(tile, _MOST_CHANNELS))
    rows, columns = _patch(pool, tile=tile, channels=channels)
    lanes = min(tile // (channels * rows * columns), ceil_pow2(pool.windows))
    blocks = cdiv(pool.channels, channels)
    down, across = cdiv(pool.height.window, rows), cdiv(pool.width.window, columns)
    steps = pool.depth.window * down * across
    programs = cdiv(pool.windows, lanes) * blocks
    wanted = setting("pool_loops.waves", _SPLIT_WAVES) * tiling.MULTIPROCESSORS // programs
    parts = min(wanted, steps // setting("pool_loops.steps", _LEAST_STEPS)) if may_split else 1
    steps_each = cdiv(steps, max(parts, 1))
    return Forward(
        lanes=lanes,
        channels=channels,
        blocks=blocks,
        rows=rows,
        columns=columns,
        steps_down=down,
        steps_across=across,
        parts=cdiv(steps, steps_each),
        steps=steps_each,
        is_long=not pool.is_max and steps_each > MOST_SERIAL_TERMS,
        unroll=setting("pool_loops.unroll", _UNROLL),
    )


def _launch_forward(pool: Pool, plan: Forward, **arrays: Any) -> dict[str, jax.Array]:
    grid = cdiv(pool.windows, plan.lanes) * plan.parts * plan.blocks
    warps = setting("pool_loops.warps", 8)
    return launch(kernels.pool_loops_forward, grid, warps=warps, **arrays, P=pool, L=plan)


def forward(
    pool: Pool, *, x: jax.Array, inner_places: jax.Array | None, **results: Any
) -> dict[str, jax.Array]:
    plan = _forward_plan(pool, may_split=True)
    if plan.parts == 1:
        return _launch_forward(pool, plan, x=x, inner_places=inner_places, **results)
    # The parts' results are pooled in turn. They have their places in the whole window already,
    # and have been divided by its count.
    shape, places = (pool.windows, plan.parts, pool.channels), results["places"]
    parts = _launch_forward(
        dataclasses.replace(pool, alpha=1.0),
        plan,
        x=x,
        inner_places=inner_places,
        blend=None,
        y=jax.ShapeDtypeStruct(shape, x.dtype if pool.is_max else wide(x.dtype)),
        places=None if places is None else jax.ShapeDtypeStruct(shape, places.dtype),
    )
    joining = dataclasses.replace(
        pool,
        batch=pool.windows,
        depth=Axis(),
        height=Axis(),
        width=dataclasses.replace(global_axis(plan.parts), divides_as=Axis()),
        inner_cells=0,
    )
    plan = _forward_plan(joining, may_split=False)
    return _launch_forward(joining, plan, x=parts["y"], inner_places=parts.get("places"), **results)


def _turns(axis: Axis, positions: int = 1) -> int:
    return axis.window if axis.is_sparse else axis.windows_over(positions)


def backward(pool: Pool, **arrays: Any) -> dict[str, jax.Array]:
    is_flat = pool.depth == pool.height == Axis()
    if is_flat and pool.channels * pool.dtype.itemsize >= _COALESCED_BYTES:
        pool = dataclasses.replace(pool, height=pool.width, width=Axis())  # lanes take columns
    rows = setting("pool_loops_backward.rows", 4 if pool.vector > 2 else 8)
    rows = 1 if pool.height.is_sparse else min(rows, pool.height.size)
    warps = 4
    per_thread = max(pool.vector, 16 // ceil_pow2(rows))
    tile = setting("pool_loops_backward.tile", WARP * warps * per_thread)
    turns = _turns(pool.depth), _turns(pool.height, rows), _turns(pool.width)
    plan = Backward(
        lanes=floor_pow2(tile // pool.vector),
        vector=pool.vector,
        rows=rows,
        bands=cdiv(pool.height.size, rows),
        turns_deep=turns[0],
        turns_down=turns[1],
        turns_across=turns[2],
        is_long=math.prod(turns) > MOST_SERIAL_TERMS,
        unroll=setting("pool_loops_backward.unroll", _UNROLL),
    )
    lanes = pool.batch * pool.depth.size * plan.bands * pool.width.size * pool.vectors
    grid = cdiv(lanes, plan.lanes)
    return launch(kernels.pool_loops_backward, grid, warps=warps, **arrays, P=pool, L=plan)
