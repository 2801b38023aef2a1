"""Launches the loop kernels, which pool windows of any size, adaptive ones included.

Forward loops over a window's cells, a rectangular patch of them at each step. If that gives too few
programs, each window is split into parts, and a second launch pools the parts' results. Backward
loops over the windows that may hold an input; a turn is one step of that loop.

A worker is one row of a program's tile. It has one window in forward, and a column
of inputs in backward. A place is a cell's number in its window.
"""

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
_EVEN_WAVES = 16  # with this many for each, little of the GPU idles while the last ones finish
_LEAST_STEPS = 16  # of a part of a window: fewer do not repay a second launch
_COALESCED_BYTES = 64
_UNROLL = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forward:
    """The forward plan. A program steps through one part of a few windows, patch by patch."""

    programs: int
    workers: int  # the windows in a tile
    channels: int
    blocks: int  # of channels
    rows: int  # of a patch; over 1 only if its columns cover the window's
    columns: int
    steps_down: int  # the patches that cover a window
    steps_across: int
    parts: int
    steps: int  # of a part
    is_long: bool  # whether sums are so long that they are added in float64
    unroll: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Backward:
    """The backward plan. A worker owns a column of inputs, and visits each window near it."""

    programs: int
    workers: int
    vector: int  # of channels
    columns: int  # in one store, if there is one channel; they lie in the same windows
    rows: int
    bands: int  # the workers down a plane
    turns_deep: int
    turns_down: int
    turns_across: int
    is_long: bool  # whether sums are so long that they are added in float64
    unroll_down: int
    unroll_across: int


def _columns(pool: Pool) -> int:
    """How many cells of a row are adjacent, aligned, and in the same windows."""
    width = pool.width
    if pool.channels > 1 or width.adaptive or width.dilation > 1:
        return 1
    stride = width.stride if width.out > 1 else 0
    return tiling.vector(pool.dtype, width.size, width.window, width.before, stride)


def _patch(pool: Pool, *, tile: int, channels: int) -> tuple[int, int]:
    """Returns the rows and columns of the cells that one step reads from each window.

    A patch has several cells where they are adjacent in memory, or where windows are too few to
    fill the GPU.
    """
    width = pool.width
    lie_apart = width.size >= _LEAST_STRIDE_APART * width.out
    is_adjacent = pool.channels < _CHANNELS_IN_A_VECTOR and lie_apart
    most_adjacent = setting("pool_loops.columns", _MOST_ADJACENT_CELLS)
    adjacent = tiling.block(width.window, most_adjacent) if is_adjacent else 1
    for_a_wave = tiling.MULTIPROCESSORS * tile / (pool.windows * pool.channels)
    filling = ceil_pow2(math.ceil(_WAVES * for_a_wave))
    evening = min(
        int(setting("pool_loops.waves", _EVEN_WAVES) * for_a_wave), pool.cells // _LEAST_STEPS
    )
    cells = min(max(adjacent, filling, floor_pow2(evening)), tile // channels)
    columns = tiling.block(width.window, cells) if pool.height.window > 1 else cells
    columns = min(columns, ceil_pow2(width.window))
    rows = min(cells // columns, ceil_pow2(pool.height.window)) if columns >= width.window else 1
    return rows, columns


def _tile(pool: Pool) -> int:
    """Returns the number of elements in a forward tile."""
    is_narrow = pool.vector * _columns(pool) < 4
    if is_narrow and not pool.width.is_global:
        return 512  # each element of a tile keeps its own window's bounds in registers
    return 4096 if pool.channels < _CHANNELS_IN_A_VECTOR and not pool.is_max else 2048


def _forward_plan(pool: Pool, *, may_split: bool) -> Forward:
    tile = setting("pool_loops.tile", _tile(pool))
    channels = tiling.block(pool.channels, min(tile, _MOST_CHANNELS))
    rows, columns = _patch(pool, tile=tile, channels=channels)
    workers = min(tile // (channels * rows * columns), ceil_pow2(pool.windows))
    blocks = cdiv(pool.channels, channels)
    down, across = cdiv(pool.height.window, rows), cdiv(pool.width.window, columns)
    steps = pool.depth.window * down * across
    programs = cdiv(pool.windows, workers) * blocks
    wanted = setting("pool_loops.waves", _EVEN_WAVES) * tiling.MULTIPROCESSORS // programs
    most_parts = min(wanted, steps // setting("pool_loops.steps", _LEAST_STEPS))
    is_idle = programs < _EVEN_WAVES // 2 * tiling.MULTIPROCESSORS
    steps_each = cdiv(steps, most_parts) if may_split and is_idle and most_parts else steps
    parts = cdiv(steps, steps_each)
    return Forward(
        programs=programs * parts,
        workers=workers,
        channels=channels,
        blocks=blocks,
        rows=rows,
        columns=columns,
        steps_down=down,
        steps_across=across,
        parts=parts,
        steps=steps_each,
        is_long=not pool.is_max and steps_each > MOST_SERIAL_TERMS,
        unroll=setting("pool_loops.unroll", _UNROLL if tile > 512 else 2 * _UNROLL),
    )


def _launch_forward(pool: Pool, plan: Forward, **arrays: Any) -> dict[str, jax.Array]:
    warps = setting("pool_loops.warps", 8)
    return launch(kernels.pool_loops_forward, plan.programs, warps=warps, **arrays, P=pool, L=plan)


def forward(
    pool: Pool, *, x: jax.Array, inner_places: jax.Array | None, **results: Any
) -> dict[str, jax.Array]:
    """Pools `x`, and returns `y` and any `places`. `results` has their shapes, and `blend`."""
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
    """Returns how many windows a worker visits along an axis, for this many neighbouring inputs."""
    if axis.tiles and math.gcd(axis.stride, axis.before) % positions == 0:
        return 1
    return axis.window if axis.is_sparse else axis.windows_over(positions)


def _rows(height: Axis, most: int) -> int:
    """Returns the number of inputs in a worker's column. It is best if all lie in one window."""
    if height.is_sparse:
        return 1
    in_one_window = [rows for rows in range(cdiv(most, 4), most + 1) if _turns(height, rows) == 1]
    if in_one_window and height.out > 1:
        return in_one_window[-1]
    return cdiv(height.size, cdiv(height.size, most))


def _with_rows(pool: Pool) -> Pool:
    """Restates a pool along one axis as a pool with a height, if each row then has enough bytes."""
    if not pool.depth == pool.height == Axis():
        return pool
    width, cell_bytes = pool.width, pool.channels * pool.dtype.itemsize
    if cell_bytes >= _COALESCED_BYTES:
        return dataclasses.replace(pool, height=width, width=Axis())
    row = math.gcd(width.size, _MOST_ADJACENT_CELLS)
    if width.is_global and width.counts_all and row * cell_bytes >= _COALESCED_BYTES:
        rows = dataclasses.replace(global_axis(width.size // row), divides_as=width.dividing)
        each = dataclasses.replace(global_axis(row), divides_as=Axis())
        return dataclasses.replace(pool, height=rows, width=each)
    return pool


def backward(pool: Pool, **arrays: Any) -> dict[str, jax.Array]:
    """Returns `dx`, and for a later stage of a max pool the `inner_places` of the stage before."""
    pool = _with_rows(pool)
    columns = _columns(pool)
    access = pool.vector * columns
    rows = _rows(pool.height, setting("pool_loops_backward.rows", 4 if access > 2 else 16))
    bands = cdiv(pool.height.size, rows)
    warps = 4
    per_thread = max(access, 16 // ceil_pow2(rows))
    workers = floor_pow2(setting("pool_loops_backward.tile", WARP * warps * per_thread) // access)
    deep, down, across = _turns(pool.depth), _turns(pool.height, rows), _turns(pool.width)
    row_accesses = pool.width.size * pool.channels // access
    unroll = setting("pool_loops_backward.unroll", _UNROLL)
    plan = Backward(
        programs=cdiv(pool.batch * pool.depth.size * bands * row_accesses, workers),
        workers=workers,
        vector=pool.vector,
        columns=columns,
        rows=rows,
        bands=bands,
        turns_deep=deep,
        turns_down=down,
        turns_across=across,
        is_long=deep * down * across > MOST_SERIAL_TERMS,
        unroll_down=deep * down if deep * down * across <= 2 * unroll else cdiv(unroll, across),
        unroll_across=min(across, unroll),
    )
    return launch(kernels.pool_loops_backward, plan.programs, warps=warps, **arrays, P=pool, L=plan)
