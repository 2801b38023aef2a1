"""Plans and launches the recurrence's kernel. `jobs.Recurrence` says what the two functions return.

`triton_kernels/scans/recurrence.py` defines the words: column, tile and run.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import invalid_value, is_float
from jaxgpuops._engines.segments.jobs import INVALID
from jaxgpuops._kernels.scans import recurrence as kernels
from jaxgpuops._ops.scans.jobs import Arrays, Recurrence
from jaxgpuops._ops.scans.steps import summed_like
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import InPlace, launch, setting

_SECTOR_BYTES = 32


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where an array that broadcasts to the values has each step, column and part."""

    time_stride: int
    column_terms: tuple[int, ...]  # for `common.strided`
    part_stride: int
    is_shared: bool  # whether all the columns of a tile have one value
    is_tiled: bool  # whether each cell of a tile has its own value
    vector: int

    @classmethod
    def of(cls, shape: tuple[int, ...], job: Recurrence, width: int, vector: int) -> "Layout":
        """Describes an array of this shape, for tiles of `width` columns."""
        sizes, strides = list(job.b.shape), tiling.strides(shape, job.b.ndim)
        time_stride, part_stride = strides[job.axis], strides[job.axis - 1]
        sizes[job.axis] = sizes[job.axis - 1] = 1
        terms = tiling.terms(sizes, strides)
        is_shared = all(divisor % width == 0 for divisor in terms[::3])
        is_tiled = shape == job.b.shape or (time_stride > 0 and (width == 1 or not is_shared))
        return cls(
            time_stride, terms, part_stride, is_shared, is_tiled, vector * (shape == job.b.shape)
        )


@dataclasses.dataclass(frozen=True)
class RecurrencePlan:
    """The constants of the recurrence's kernel."""

    length: int
    columns: int
    parts: int
    # A tile, and the number of them along the time axis and across the columns.
    width: int
    runs: int
    steps: int
    tiles: int
    blocks: int
    is_narrow: bool
    stages: int
    # The tree of `look_back.py`: each level's first slot, and the slots of all levels.
    looks_back: bool
    radix: int
    level_starts: tuple[int, ...]
    slots: int
    # The arrays.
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


def _plan(job: Recurrence, is_adjoint: bool) -> tuple[RecurrencePlan, int]:
    """Returns the plan, and the warps of a program."""
    name = "recurrence_backward" if is_adjoint else "recurrence"
    parts, length = job.b.shape[job.axis - 1], job.b.shape[job.axis]
    columns = job.b.size // (parts * length)
    inner = math.prod(job.b.shape[job.b.ndim + job.axis + 1 :])
    itemsize = max(array.dtype.itemsize for array in (job.a, job.b) if array is not None)
    is_narrow = inner * job.b.dtype.itemsize < _SECTOR_BYTES
    # The cells that a thread holds in registers, for each array.
    held = 32 // (parts * job.ends.dtype.itemsize // 4)
    warps = setting(f"{name}.warps", 4)
    cells = floor_pow2(setting(f"{name}.tile", 32 * warps * held))

    if is_narrow:
        width = max(ceil_pow2(inner), cells // ceil_pow2(length))
    else:
        width = max(tiling.block(inner, 128 // itemsize), cells // ceil_pow2(length))
    width = floor_pow2(min(setting(f"{name}.width", width), ceil_pow2(columns), cells))
    span = min(cells // width, ceil_pow2(length))
    per_thread = max(width * span // (32 * warps), 1)
    vector = floor_pow2(min(setting(f"{name}.vector", 4), tiling.vector(job.b.dtype, inner), width))
    across = min(width, 4) if is_narrow else vector
    steps = floor_pow2(min(setting(f"{name}.steps", min(max(per_thread // across, 4), 16)), span))
    warps = min(warps, tiling.warps_for(width * span // steps, 1, warps))
    tiles, blocks = cdiv(length, span), cdiv(columns, width)
    looks_back = tiles > setting(f"{name}.walked", 4) and blocks < setting(f"{name}.programs", 128)
    # With fewer slots than threads, warps would read a slot twice, and could disagree on it.
    radix = max(floor_pow2(setting(f"{name}.radix", 8)), 32 * warps // width, 2)
    level_starts, slots = _tree(tiles, radix) if looks_back else ((), 0)

    def layout(array: Any) -> Any:
        return (
            None
            if array is None
            else Layout.of(array.shape, job, width, 0 if is_narrow else vector)
        )

    plan = RecurrencePlan(
        length=length,
        columns=columns,
        parts=parts,
        width=width,
        runs=span // steps,
        steps=steps,
        tiles=tiles,
        blocks=blocks,
        is_narrow=is_narrow,
        stages=1 if looks_back else max(min(setting(f"{name}.stages", 3), tiles), 1),
        looks_back=looks_back,
        radix=radix,
        level_starts=level_starts,
        slots=slots,
        values=layout(job.b),
        ends=layout(job.ends),
        gates=layout(job.a),
        resets=layout(job.resets),
        is_double=job.ends.dtype.itemsize == 8,
        huge=tiling.is_huge(job.b.size + span * inner, 4 * parts * slots * blocks * width),
        reverse=job.reverse,
        is_adjoint=is_adjoint,
        is_exclusive=job.rows is not None and job.rows.is_exclusive,
        is_gradient=job.rows is not None and job.rows.is_gradient,
        invalid_id=INVALID,
        invalid_value=0
        if is_float(job.dtype)
        else int(np.asarray(invalid_value(job.dtype)).astype(job.ends.dtype)),
    )
    return plan, warps


def _launch(job: Recurrence, wanted: Collection[str], is_adjoint: bool, **saved: Any) -> Arrays:
    plan, warps = _plan(job, is_adjoint)
    spans = plan.tiles if plan.looks_back else 1
    outputs = {
        "out": tiling.like(job.b, job.dtype),
        "final": job.ends,
        "product": tiling.like(job.ends, job.gate_dtype),
        "da": None,
    }
    if job.a is not None and plan.gates is not None:
        if plan.gates.time_stride == 0:
            outputs["da"] = jax.ShapeDtypeStruct((spans, *job.ends.shape), job.ends.dtype)
        else:  # a gradient that is still to be summed is not rounded yet
            outputs["da"] = tiling.like(
                job.b, (job.a if job.a.shape == job.b.shape else job.ends).dtype
            )
    workspace: Arrays = dict(tickets=None, board=None)
    if plan.looks_back:
        words = 4 * plan.parts * plan.slots * plan.blocks * plan.width
        board = jnp.zeros(words, f"int{8 * job.ends.dtype.itemsize}")
        workspace = dict(tickets=InPlace(jnp.zeros(1, jnp.int32)), board=InPlace(board))
    return launch(
        kernels.recurrence,
        plan.blocks * spans,
        warps=warps,
        a=job.a,
        b=job.b,
        resets=job.resets,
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
