"""Plans and launches the recurrence's kernel. `jobs.Recurrence` says what the two functions return.

`triton_kernels/scans/tiles.py` defines the words: column, tile and run.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import invalid_value, is_float
from jaxgpuops._engines.segments.jobs import INVALID
from jaxgpuops._kernels.scans import recurrence as kernels
from jaxgpuops._ops.scans.jobs import Arrays, Recurrence
from jaxgpuops._ops.scans.steps import over_time, packed, summed_like
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import InPlace, launch, setting

_SECTOR_BYTES, _LINE_BYTES = 32, 128  # the least that memory delivers, and a line of L1
_HELD_BYTES = 128  # of each array, in a thread's registers


@dataclasses.dataclass(frozen=True)
class Tile:
    """A tile's shape, and the program that holds it."""

    width: int
    runs: int
    steps: int
    is_narrow: bool
    vector: int  # the neighbouring columns that a thread of a wide tile holds
    warps: int

    @classmethod
    def of(cls, job: Recurrence, name: str) -> "Tile":
        """Chooses the tile, with the settings under `name`."""
        is_narrow = job.inner * job.b.dtype.itemsize < _SECTOR_BYTES
        warps, length = floor_pow2(setting(f"{name}.warps", 4)), ceil_pow2(job.length)
        held = _HELD_BYTES // (job.parts * job.ends.dtype.itemsize)
        cells = floor_pow2(setting(f"{name}.tile", 32 * warps * held))
        width = tiling.block(job.inner, _LINE_BYTES // job.b.dtype.itemsize)
        width = setting(f"{name}.width", max(width, cells // length))
        width = floor_pow2(min(width, ceil_pow2(job.columns), cells))
        span = min(cells // width, length)
        vector = min(setting(f"{name}.vector", 4), tiling.vector(job.b.dtype, job.inner), width)
        vector = 1 if is_narrow else floor_pow2(vector)
        # Runs are as long as the threads allow, since scanning them costs more than walking them.
        steps = setting(f"{name}.steps", max(width * span // (32 * warps * vector), 4))
        steps = floor_pow2(min(steps, span, 32))
        warps = tiling.warps_for(width * span // steps, 1, warps)
        return cls(width, span // steps, steps, is_narrow, vector, warps)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where an array that broadcasts to the values has each step, column and part."""

    time_stride: int
    column_terms: tuple[int, ...]  # for `common.strided`
    part_stride: int
    is_shared: bool  # whether all the columns of a tile have one value
    is_tiled: bool  # whether it is loaded in cells
    vector: int  # as in `Tile`, or 0 to leave that to Triton

    @classmethod
    def of(cls, shape: tuple[int, ...], job: Recurrence, tile: Tile) -> "Layout":
        """Describes an array of this shape."""
        sizes, strides = list(job.b.shape), tiling.strides(shape, job.b.ndim)
        time_stride, part_stride = strides[job.axis], strides[job.axis - 1]
        sizes[job.axis] = sizes[job.axis - 1] = 1
        terms, is_whole = tiling.terms(sizes, strides), shape == job.b.shape
        is_shared = all(divisor % tile.width == 0 for divisor in terms[::3])
        is_tiled = is_whole or (time_stride > 0 and (tile.width == 1 or not is_shared))
        vector = tile.vector if is_whole and not tile.is_narrow else 0
        return cls(time_stride, terms, part_stride, is_shared, is_tiled, vector)


@dataclasses.dataclass(frozen=True)
class RecurrencePlan(Tile):
    """The constants of the recurrence's kernel."""

    length: int
    columns: int
    parts: int
    tiles: int  # along the time axis
    blocks: int  # of columns
    stages: int
    # The tree of `look_back.py`: each level's first slot, and the slots of all levels.
    looks_back: bool
    radix: int
    level_starts: tuple[int, ...]
    slots: int
    # The arrays. The resets are packed, with one integer for each run.
    values: Layout
    ends: Layout
    gates: Layout | None
    resets: Layout | None
    is_double: bool
    huge: bool
    # What is computed.
    reverse: bool
    is_adjoint: bool
    is_exclusive: bool
    is_gradient: bool
    invalid_id: int
    invalid_value: int  # of an integer result


def _tree(tiles: int, radix: int) -> tuple[tuple[int, ...], int]:
    """Returns the first slot of each level of the look-back, and the number of slots."""
    starts, slots = [], 0
    while tiles > 1:
        tiles = cdiv(tiles, radix)
        starts.append(slots)
        slots += tiles * radix
    return tuple(starts), slots


def _plan(job: Recurrence, is_adjoint: bool) -> tuple[RecurrencePlan, jax.Array | None]:
    """Returns the plan, and the resets as it has them packed."""
    name = "recurrence_backward" if is_adjoint else "recurrence"
    tile = Tile.of(job, name)
    span = tile.runs * tile.steps
    tiles, blocks = cdiv(job.length, span), cdiv(job.columns, tile.width)
    looks_back = tiles > setting(f"{name}.walked", 4) and blocks < setting(f"{name}.programs", 128)
    # With fewer slots than threads, two warps would read one slot, and could disagree on it.
    radix = max(floor_pow2(setting(f"{name}.radix", 8)), 32 * tile.warps // tile.width, 2)
    level_starts, slots = _tree(tiles, radix) if looks_back else ((), 0)
    # Each further stage keeps a tile of every input in shared memory.
    is_half = all(x.dtype.itemsize <= 2 for x in (job.a, job.b) if x is not None)
    stages = setting(f"{name}.stages", 3 if is_half or job.a is None else 2)
    bits = None
    if job.resets is not None:
        flags = over_time(job.resets, job.length, job.axis)
        bits = packed(flags, tile.steps, tiles * tile.runs, job.axis)

    def layout(array: Any) -> Any:
        return None if array is None else Layout.of(array.shape, job, tile)

    mark = 0 if is_float(job.dtype) else np.asarray(invalid_value(job.dtype)).astype(job.ends.dtype)
    plan = RecurrencePlan(
        **vars(tile),
        length=job.length,
        columns=job.columns,
        parts=job.parts,
        tiles=tiles,
        blocks=blocks,
        stages=1 if looks_back else max(min(stages, tiles), 1),
        looks_back=looks_back,
        radix=radix,
        level_starts=level_starts,
        slots=slots,
        values=layout(job.b),
        ends=layout(job.ends),
        gates=layout(job.a),
        resets=layout(bits),
        is_double=job.ends.dtype.itemsize == 8,
        huge=tiling.is_huge(job.b.size + span * job.inner, 8 * slots * blocks * tile.width),
        reverse=job.reverse,
        is_adjoint=is_adjoint,
        is_exclusive=job.rows is not None and job.rows.is_exclusive,
        is_gradient=job.rows is not None and job.rows.is_gradient,
        invalid_id=INVALID,
        invalid_value=int(mark),
    )
    return plan, bits


def _launch(job: Recurrence, wanted: Collection[str], is_adjoint: bool, **saved: Any) -> Arrays:
    plan, resets = _plan(job, is_adjoint)
    spans = plan.tiles if plan.looks_back else 1
    outputs = {
        "out": tiling.like(job.b, job.dtype),
        "final": job.ends,
        "product": tiling.like(job.ends, job.gate_dtype),
        # A gradient that is still to be summed is not rounded yet.
        "da": tiling.like(job.b, job.ends.dtype),
    }
    if job.a is not None and job.a.shape[job.axis] == 1:
        outputs["da"] = jax.ShapeDtypeStruct((spans, *job.ends.shape), job.ends.dtype)
    elif job.a is not None and job.a.shape == job.b.shape:
        outputs["da"] = tiling.like(job.a)
    workspace: Arrays = dict(tickets=None, board=None)
    if plan.looks_back:
        words = 4 * plan.parts * plan.slots * plan.blocks * plan.width
        board = jnp.zeros(words, f"int{8 * job.ends.dtype.itemsize}")
        workspace = dict(tickets=InPlace(jnp.zeros(1, jnp.int32)), board=InPlace(board))
    return launch(
        kernels.recurrence,
        plan.blocks * spans,
        warps=plan.warps,
        a=job.a,
        b=job.b,
        resets=resets,
        initial=job.initial,
        ids=job.rows and job.rows.ids,
        order=job.rows and job.rows.order,
        **saved,
        **workspace,
        **{name: output if name in wanted else None for name, output in outputs.items()},
        S=plan,
    )


def recurrence(job: Recurrence, wanted: Collection[str]) -> Arrays:
    """Runs the scan in one launch."""
    return _launch(job, wanted, is_adjoint=False, h=None, edge=None)


def adjoint(job: Recurrence, h: Any, edge: Any, wanted: Collection[str]) -> Arrays:
    """Runs the transposed scan in one launch."""
    if "da" not in wanted:
        return _launch(job, wanted, is_adjoint=True, h=None, edge=None)
    assert job.a is not None
    found = _launch(job, wanted, is_adjoint=True, h=h, edge=edge)
    gradient = found["da"].sum(0) if found["da"].ndim > job.a.ndim else found["da"]
    return found | {"da": summed_like(gradient, job.a)}
