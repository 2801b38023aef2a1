"""Launches the strip kernels, which unroll small windows.

A worker is one row of a program's tile. It takes `rows` by `run` neighbouring
windows, for one vector of channels. It loads the strip of input that they cover once, so that
overlapping windows share their loads. `fits` says which pools these kernels can take.
"""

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
_MOST_SPAN = 16
_MOST_PER_WORKER = 100  # cells loaded in forward, and cells of windows visited in backward
_MOST_BYTES_PER_WORKER = 800  # for those cells
_MOST_RESULTS = 64  # of a thread
_SECTOR_BYTES = 32  # what a store should fill
_SHARED_WINDOWS = 4  # the windows that a worker takes where that saves loads or index arithmetic


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strips:
    """The plan of a strip kernel. A thread holds one vector for each column of its strip."""

    programs: int
    workers: int
    vector: int  # of channels
    rows: int  # of windows, for each worker
    run: int  # the windows in each of those rows
    bands: int  # the workers down a plane
    runs: int  # the workers across it
    load_vector: int  # of columns
    store_vector: int


def _columns(pool: Pool, *sizes: int) -> int:
    """Returns the number of columns in one access. They are adjacent only with one channel."""
    return tiling.vector(pool.dtype, *sizes) if pool.channels == 1 else 1


def _access_bytes(pool: Pool) -> int:
    return pool.vector * _columns(pool, pool.width.size) * pool.dtype.itemsize


def _work(pool: Pool, rows: int, run: int, *, is_forward: bool) -> int:
    """Returns the number of cells that a worker unrolls for `rows` by `run` windows."""
    if not is_forward:
        return rows * run * max(pool.cells, math.prod(axis.stride for axis in pool.axes))
    return math.prod(
        min((count - 1) * axis.stride + axis.span, count * axis.window)
        for axis, count in zip(pool.axes, (1, rows, run))
    )


def _wanted_windows(pool: Pool) -> tuple[int, int]:
    """Returns how many rows of windows a worker would best take, and how many windows in each."""
    rows, run = (_SHARED_WINDOWS if a.overlap > 2 else 1 for a in (pool.height, pool.width))
    if _access_bytes(pool) < tiling.VECTOR_BYTES // 2 and pool.height.out > 1:
        # Narrow accesses coalesce only if neighbouring workers lie close.
        return _SHARED_WINDOWS, run if pool.cells > _MOST_CELLS else 1
    if pool.channels == 1:  # enough windows for their inputs to fill a vector
        return rows, _columns(pool) // _columns(pool, pool.width.stride)
    is_thin = pool.channels * pool.dtype.itemsize < _SECTOR_BYTES
    return rows, 1 if is_thin and pool.width.overlap <= _SHARED_WINDOWS else run


def _windows_per_worker(pool: Pool, *, is_forward: bool) -> tuple[int, int]:
    rows, run = _wanted_windows(pool)
    while _work(pool, rows, run, is_forward=is_forward) > _MOST_PER_WORKER:
        rows, run = (rows // 2, run) if rows >= run else (rows, run // 2)
    return rows, run


def _is_a_pool_in_backward(pool: Pool) -> bool:
    """Whether the pool is a mean at stride 1, whose gradient is a sum over mirrored windows."""
    return not pool.is_max and all(axis.stride == 1 for axis in pool.axes)


def _mirrored(pool: Pool) -> Pool:
    """Returns the pool whose forward pass, run on `dy`, gives this pool's gradient."""
    depth, height, width = (axis.mirrored() for axis in pool.axes)
    counts_vary = not all(axis.dividing.counts_all for axis in pool.axes)
    return dataclasses.replace(
        pool, depth=depth, height=height, width=width, divides_inputs=counts_vary
    )


def fits(pool: Pool, *, is_forward: bool) -> bool:
    """Whether the strip kernels can run this pass of the pool.

    Forward takes larger windows than backward if they overlap, since they share their work.
    """
    shares = (is_forward or _is_a_pool_in_backward(pool)) and pool.width.overlap > 2
    shared_work = _work(pool, _SHARED_WINDOWS, _SHARED_WINDOWS, is_forward=True)
    return (
        not any(axis.adaptive for axis in pool.axes)
        and (pool.cells <= _MOST_CELLS or (shares and shared_work <= _MOST_PER_WORKER))
        and not pool.has_wide_places
        and math.prod(axis.stride for axis in pool.axes) <= _MOST_CELLS
        and max(axis.span for axis in pool.axes) <= _MOST_SPAN
    )


def _launch(pool: Pool, *, is_forward: bool, **arrays: Any) -> dict[str, jax.Array]:
    """Launches one pass. Workers divide up the windows in forward, and the inputs in backward."""
    name = "pool_forward" if is_forward else "pool_backward"
    layers, height, width = (a.out if is_forward else a.strides_in_size for a in pool.axes)
    rows, run = _windows_per_worker(pool, is_forward=is_forward)
    rows = min(setting(f"{name}.rows", rows), height)
    run = min(setting(f"{name}.run", run), ceil_pow2(width))
    warps = setting(f"{name}.warps", 4)
    work_bytes = _work(pool, rows, run, is_forward=is_forward) * pool.dtype.itemsize
    most_channels = min(_MOST_BYTES_PER_WORKER // work_bytes, _MOST_RESULTS // (rows * run))
    vector = min(pool.vector, setting(f"{name}.vector", floor_pow2(most_channels)))
    # A thread takes several workers if one has too few bytes to hide the memory's latency.
    worker_bytes = rows * run * vector * pool.dtype.itemsize
    repeats = min(
        floor_pow2(tiling.VECTOR_BYTES // 2 // worker_bytes), floor_pow2(36 // pool.cells)
    )
    tile = setting(f"{name}.tile", WARP * warps * vector * repeats)
    inputs = run * pool.width.stride
    loaded, stored = (inputs, run) if is_forward else (run, inputs)
    workers, bands, runs = max(tile // vector, 1), cdiv(height, rows), cdiv(width, run)
    strips = Strips(
        programs=cdiv(pool.batch * layers * bands * runs * pool.channels // vector, workers),
        workers=workers,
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
    """Pools `x`, and returns `y` and any `places`, the maxima's cell numbers in their windows."""
    return _launch(pool, is_forward=True, **arrays)


def backward(pool: Pool, **arrays: Any) -> dict[str, jax.Array]:
    """Returns `dx`, and for a later stage of a max pool the `inner_places` of the stage before."""
    if not _is_a_pool_in_backward(pool):
        return _launch(pool, is_forward=False, **arrays)
    unused = dict.fromkeys(["inner_places", "blend", "places"])
    return {"dx": forward(_mirrored(pool), x=arrays["dy"], y=arrays["dx"], **unused)["y"]}
