"""Launches the strip kernels, which unroll small windows."""

import dataclasses
import math
from typing import Any

import jax

from jaxgpuops._kernels.pooling import strips as kernels
from jaxgpuops._ops.pooling.problem import WARP, Pool
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import launch, setting

# What the kernels can unroll, hold in registers, and compile in a second or two.
_MOST_CELLS = 27
_MOST_CELLS_PER_STRIDE = 16
_MOST_SPAN = 16
_MOST_CELLS_PER_LANE = 80
_MOST_PLACES = 2**16
_SHARED_WINDOWS = 4  # the windows that a lane takes where that saves loads or index arithmetic


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strips:
    """How a strip kernel shares out its work. A thread holds one vector for each column."""

    programs: int
    lanes: int
    vector: int  # of channels
    rows: int  # of windows, for each lane
    run: int  # the windows in each of those rows
    bands: int  # the lanes down a plane
    runs: int  # the lanes across it
    load_vector: int  # of columns
    store_vector: int


def fits(pool: Pool) -> bool:
    return (
        not any(axis.adaptive for axis in pool.axes)
        and pool.cells * pool.inner_cells <= _MOST_PLACES
        and pool.cells <= _MOST_CELLS
        and math.prod(axis.stride for axis in pool.axes) <= _MOST_CELLS_PER_STRIDE
        and max(axis.span for axis in pool.axes) <= _MOST_SPAN
    )


def _columns(pool: Pool, *sizes: int) -> int:
    """The columns in one access. They are adjacent only if there is one channel."""
    return tiling.vector(pool.dtype, *sizes) if pool.channels == 1 else 1


def _access_bytes(pool: Pool) -> int:
    return pool.vector * _columns(pool, pool.width.size) * pool.dtype.itemsize


def _windows_per_lane(pool: Pool) -> tuple[int, int]:
    """The rows of windows that a lane takes, and the windows in each."""
    width = pool.width
    most = floor_pow2(_MOST_CELLS_PER_LANE // max(pool.cells, pool.height.stride * width.stride))
    shared = min(_SHARED_WINDOWS, most)
    if _access_bytes(pool) < tiling.VECTOR_BYTES // 2 and pool.height.out > 1:
        return shared, 1  # narrow accesses coalesce only if neighbouring lanes are neighbours
    if pool.channels == 1:  # enough windows for their inputs to fill a vector
        return 1, min(_columns(pool) // _columns(pool, width.stride), most)
    return 1, shared if width.window > 2 * width.stride else 1


def _launch(pool: Pool, *, is_forward: bool, **arrays: Any) -> dict[str, jax.Array]:
    """Lanes tile the windows in forward, and the input's strides in backward."""
    name = "pool_forward" if is_forward else "pool_backward"
    layers, height, width = (a.out if is_forward else a.strides_in_size for a in pool.axes)
    rows, run = _windows_per_lane(pool)
    rows = min(setting(f"{name}.rows", rows), height)
    run = min(setting(f"{name}.run", run), ceil_pow2(width))
    warps = setting(f"{name}.warps", 4)
    vector = min(pool.vector, setting(f"{name}.vector", pool.vector))
    # A thread takes several lanes if one has too few bytes to hide the memory's latency.
    lane_bytes = rows * run * vector * pool.dtype.itemsize
    repeats = min(floor_pow2(tiling.VECTOR_BYTES // 2 // lane_bytes), floor_pow2(36 // pool.cells))
    tile = setting(f"{name}.tile", WARP * warps * vector * repeats)
    inputs = run * pool.width.stride
    loaded, stored = (inputs, run) if is_forward else (run, inputs)
    lanes, bands, runs = max(tile // vector, 1), cdiv(height, rows), cdiv(width, run)
    strips = Strips(
        programs=cdiv(pool.batch * layers * bands * runs * pool.channels // vector, lanes),
        lanes=lanes,
        vector=vector,
        rows=rows,
        run=run,
        bands=bands,
        runs=runs,
        load_vector=_columns(pool, pool.width.size if is_forward else pool.width.out, loaded),
        store_vector=min(_columns(pool, stored), setting(f"{name}.stored", 16)),
    )
    kernel = kernels.pool_strips_forward if is_forward else kernels.pool_strips_backward
    return launch(kernel, strips.programs, warps=warps, **arrays, P=pool, S=strips)


def forward(pool: Pool, **arrays: Any) -> dict[str, jax.Array]:
    return _launch(pool, is_forward=True, **arrays)


def backward(pool: Pool, **arrays: Any) -> dict[str, jax.Array]:
    return _launch(pool, is_forward=False, **arrays)
