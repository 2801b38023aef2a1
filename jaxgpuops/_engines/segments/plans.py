"""Plans and launches the segment kernels that give a result for each row.

These are the spread, the dots, the update of rows, the checks of ids and bounds, and the NaN marks
in a gradient. `walk_plans.py` launches the reductions.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton.language as tl
from jax import lax

from jaxgpuops._core.arguments import invalid_value, wide
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.segments.bounds import Spans
from jaxgpuops._engines.segments.jobs import Blame, Dots, Faults, Spread, heads_of
from jaxgpuops._engines.segments.orders import id_before
from jaxgpuops._engines.segments.sorting import ENTRIES
from jaxgpuops._kernels.segments import bounds as bound_kernels
from jaxgpuops._kernels.segments import dots as dot_kernels
from jaxgpuops._kernels.segments import faults as fault_kernels
from jaxgpuops._kernels.segments import orders, spreads
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2
from jaxgpuops.extend import InPlace, launch, setting

_FEW_SEGMENTS = 1024


@dataclasses.dataclass(frozen=True)
class SpreadPlan:
    """The constants of a spread. A tile is `workers` blocks, each `columns` cells of one row."""

    rows: int
    width: int
    workers: int
    columns: int
    huge: bool
    heads: int = 1  # the weights that a row has
    divisor_per_segment: bool = False
    invalid: Any = None


@dataclasses.dataclass(frozen=True)
class DotPlan:
    """The constants of the dots. A tile is `workers` entries by `held_heads` heads by `columns`."""

    rows: int
    heads: int
    group: int  # the columns of one head
    workers: int
    held_heads: int
    columns: int
    dtype: Any
    marks_invalid: bool
    has_one_weight: bool
    huge: bool

    @property
    def head_blocks(self) -> int:
        return cdiv(self.heads, self.held_heads)


@dataclasses.dataclass(frozen=True)
class OrderPlan:
    """The constants of the kernels that check that ids are sorted."""

    rows: int
    segments: int
    programs: int
    tile: int
    steps: int  # the tiles of rows that one program has
    segment_steps: int


@dataclasses.dataclass(frozen=True)
class FaultPlan:
    """The constants of the kernel that writes NaN into a gradient for bad ids."""

    entries: int
    results: int  # the cotangent's rows
    result_width: int
    rows: int  # the gradient's
    width: int
    blames_entries: bool
    blames_last_row: bool
    tile: int
    steps: int  # the tiles of entries and of results that one program looks at


def _row_launch(kernel: Any, plan: SpreadPlan, **arrays: Any) -> Any:
    grid = cdiv(plan.rows * plan.width, plan.workers * plan.columns)
    return launch(kernel, grid, warps=setting("spread.warps", 4), S=plan, **arrays)


def _row_tiles(rows: int, width: int, dtype: Any, tallest: int) -> dict[str, Any]:
    vector = max(tiling.vector(dtype, width), 4)
    tile = setting("spread.tile", (256 if width >= 32 else 128) * vector)
    columns = math.gcd(width, tile)
    huge = tiling.is_huge(rows * width, tallest * width)
    return dict(rows=rows, width=width, workers=tile // columns, columns=columns, huge=huge)


def spread(job: Spread) -> jax.Array:
    """Launches a spread, and returns its `[rows, width]` result."""
    arrays = {
        name: getattr(job, name)
        for name in ("source", "divisors", "maxima", "shifts", "x", "weights")
    }
    tallest = max(len(array) for array in arrays.values() if array is not None)
    plan = SpreadPlan(
        **_row_tiles(len(job.ids), job.width, job.dtype if job.x is None else job.x.dtype, tallest),
        heads=heads_of(job.weights),
        divisor_per_segment=job.divisors is not None and job.divisors.shape[1] < job.width,
        invalid=invalid_value(job.dtype) if job.marks_invalid else None,
    )
    out = jax.ShapeDtypeStruct((plan.rows, job.width), job.dtype)
    arrays |= dict(ids=job.ids, out=out, FORMULA=job.formula.device_code.load())
    return _row_launch(spreads.segment_spread, plan, **arrays)["out"]


def dots(job: Dots) -> jax.Array:
    """Launches the dot products, and returns them as `[entries, heads]`."""
    ids, entries, gather_indices = job.sorting or (job.ids, None, job.gather_indices)
    rows, width = len(ids), job.x.shape[1]
    group, warps = width // job.heads, setting("dots.warps", 4)
    tile = setting("dots.tile", 64 * warps * max(tiling.vector(job.x.dtype, width), 4))
    columns = tiling.block(group, min(tile, 256))
    held_heads = min(ceil_pow2(job.heads), tile // columns)
    plan = DotPlan(
        rows=rows,
        heads=job.heads,
        group=group,
        workers=tile // (columns * held_heads),
        held_heads=held_heads,
        columns=columns,
        dtype=getattr(tl, wide(job.x.dtype).name),
        marks_invalid=job.marks_invalid,
        has_one_weight=job.weights is not None and job.weights.ndim == 0,
        huge=tiling.is_huge(rows * job.heads, job.x.size, job.source.size),
    )
    return launch(
        dot_kernels.segment_dots,
        cdiv(rows, plan.workers) * plan.head_blocks,
        warps=warps,
        ids=ids,
        gather_indices=gather_indices,
        entries=entries,
        **{name: getattr(job, name) for name in ("source", "x", "weights", "maxima", "shifts")},
        out=jax.ShapeDtypeStruct((rows, job.heads), job.dtype),
        S=plan,
        SLOPE=job.slope.device_code.load(),
    )["out"]


def add_rows(
    table: jax.Array, ids: jax.Array, values: jax.Array, scales: jax.Array, seed: jax.Array | None
) -> jax.Array:
    """Launches `table[ids] += scales * values` in place, for ids that are all different."""
    plan = SpreadPlan(**_row_tiles(len(ids), table.size // len(table), table.dtype, len(table)))
    arrays = dict(table=InPlace(table), ids=ids, values=values, scales=scales, seed=seed)
    return _row_launch(spreads.add_rows, plan, **arrays)["table"]


def marked(gradient: jax.Array, cotangent: jax.Array, faults: Faults, blame: Blame) -> jax.Array:
    """Launches the kernel for `faults.marked`, which writes NaN into `gradient` in place."""
    entries = len(faults.gather_indices if faults.ids is None else faults.ids)
    flags = max(len(array) for array in (faults.gather_indices, faults.bad) if array is not None)
    tile = min(setting("faults.tile", 1024), max(ceil_pow2(flags), 128))
    steps = cdiv(flags, 8 * tiling.MULTIPROCESSORS * tile)
    (results, result_width), (rows, width) = cotangent.shape, gradient.shape
    sizes = entries, results, result_width, rows, width
    return launch(
        fault_kernels.mark_faults,
        cdiv(flags, steps * tile),
        **faults._asdict(),
        cotangent=cotangent,
        owns_last_row=blame.owns_last_row,
        gradient=InPlace(gradient),
        S=FaultPlan(*sizes, blame.entries, blame.last_row, tile, steps),
    )["gradient"]


def segment_ids(*, starts: jax.Array, ends: jax.Array, outside: jax.Array, rows: int) -> jax.Array:
    """Returns each row's segment id, found by bisection in the fields of a `Spans`."""
    tile = setting("segment_ids.tile", 512)
    return launch(
        bound_kernels.segment_ids,
        cdiv(rows, tile),
        starts=starts,
        ends=ends,
        outside=outside,
        ids=jax.ShapeDtypeStruct((rows,), jnp.int32),
        ROWS=rows,
        SEGMENTS=len(ends),
        BITS=len(ends).bit_length(),
        TILE=tile,
    )["ids"]


def check_bounds(*, bounds: jax.Array, given: str, rows: int) -> dict[str, jax.Array]:
    """Returns `ids` and `bad` from lengths or offsets. A small job is checked in the kernel."""
    count = len(bounds) - (given == "offsets")
    if not 0 < count <= _FEW_SEGMENTS or rows > setting("segment_ids.few_rows", 2**13):
        starts, ends, bad, outside = Spans.of(bounds, given, rows)
        return {
            "ids": segment_ids(starts=starts, ends=ends, outside=outside, rows=rows),
            "bad": bad,
        }
    tile = min(8 * _FEW_SEGMENTS // ceil_pow2(count), ceil_pow2(rows))
    return launch(
        bound_kernels.few_segment_ids,
        cdiv(rows, tile),
        bounds=bounds,
        ids=jax.ShapeDtypeStruct((rows,), jnp.int32),
        bad=jax.ShapeDtypeStruct((count,), jnp.bool_),
        ROWS=rows,
        SEGMENTS=count,
        TILE=tile,
        SPANS=bound_kernels.from_lengths if given == "lengths" else bound_kernels.from_offsets,
    )


def in_order(*, given: jax.Array, count: int, mesh_axes: MeshAxes) -> dict[str, jax.Array]:
    """Returns `ids` and `bad` as `orders.IN_ORDER` defines them, in one launch or two."""
    over, rows, tile = mesh_axes.get(ENTRIES, ()), len(given), setting("order.tile", 2048)
    tiles = cdiv(max(rows, count), tile)
    programs = 1 if tiles <= 4 else cdiv(tiles, cdiv(tiles, 8 * tiling.MULTIPROCESSORS))
    steps, segment_steps = (cdiv(size, programs * tile) for size in (rows, count))
    plan = OrderPlan(rows, count, programs, tile, steps, segment_steps)
    bad = jax.ShapeDtypeStruct((count,), jnp.bool_)
    arrays = dict(given=given, before=id_before(given, over), ids=tiling.like(given), S=plan)
    if programs == 1 and not over:
        return launch(orders.count_faults, 1, warps=8, faults=None, bad=bad, **arrays)
    faults = jax.ShapeDtypeStruct((programs,), jnp.int32)
    found = launch(orders.count_faults, programs, warps=8, faults=faults, bad=None, **arrays)
    every = lax.psum(found["faults"], over) if over else found["faults"]
    ids = InPlace(found["ids"])
    return launch(orders.judge_order, programs, faults=every, ids=ids, bad=bad, S=plan)
