"""The sweep on a GPU: chooses how the row kernel cuts up a job's rows, and launches it.

`sweep` takes a `Job`, and returns each row's statistics and the new rows. The array is seen as
[outer, length, inner], with rows along `length`; they are strided if `inner > 1`. A program takes a
tile of `tile_rows` rows by `block` columns: whole rows if they fit in registers, or else one chunk
of them. A long row that is no whole number of vectors (16-byte loads) is cut into an aligned body
and two edges. `triton_kernels/rows/kernel.py` describes the modes.
"""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.rows.jobs import GATHERED, Job, RowFormula, Stats
from jaxgpuops._engines.rows.reference import merge_chunks, merge_devices
from jaxgpuops._kernels.rows import kernel as kernels
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2
from jaxgpuops.extend import InPlace, launch, setting

type Mode = Literal["resident", "streamed", "turning", "gather", "emit"]  # see the kernel's module

_WARP, _MOST_WARPS = 32, 32
# What a thread holds of all its operands: whole rows once they are widened, and chunks as stored.
_RESIDENT_BYTES_PER_THREAD, _CHUNK_BYTES_PER_THREAD = 128, 64
# The threads of a program: at least, for a tile of short rows and for a chunk; and at most.
_ROW_TILE_THREADS, _CHUNK_THREADS, _MOST_THREADS = 64, 128, 512
# Twice the most threads leave room for one program on a multiprocessor. That pays only where a
# row fills this share of them, and the formula needs few registers.
_DOUBLE_BLOCK_FILL = 0.9
# Every program reads the statistics of all its row's chunks, so chunks grow to keep them this few.
_PREFERRED_CHUNKS = 32
# Beyond this, reading every chunk's statistics costs a program more than its own chunk does.
_MOST_STREAMED_CHUNKS = 256
_LEAST_CELLS_PER_STATISTIC = 4  # the same limit for strided rows, whose chunks are short
# Beyond this, L2 holds too little of a row to pay for the wait at its turn.
_MOST_TURNING_CHUNKS = 4096
# How far emitting trails gathering. Less, and programs wait; more, and chunks have left L2.
_LAG_BYTES = 6_400_000
# A row of odd length gets an aligned body if it has this many vectors.
_LEAST_BODY_VECTORS = 16
# How far a warp's load from several short rows may reach. L1 serves one line of 128 at a time.
_LOAD_SPAN_BYTES = 384
# A block that is at most so full is loaded in parts, and those that hold only padding cost nothing.
_PADDED_FILL, _PART_BYTES = 0.8, 64
# A tile of strided rows is this many vectors wide, so that it fills its sectors.
_STRIDED_VECTORS = 4
_LEAST_PLANE_TILES = 2


@dataclasses.dataclass(frozen=True)
class RowPlan:
    """The row kernel's constants: its mode, the array's sizes, the tile and the options."""

    mode: Mode
    rows: int
    length: int
    inner: int
    alignment: int
    tile_rows: int
    block: int
    lanes: int | None  # the columns of a row that one load takes, if not the whole block
    chunks: int
    warps: int
    lag: int
    huge: bool
    has_where: bool
    where_rows: tuple[int, ...]
    where_column: int
    has_max: bool
    needs_exact_sumexp: bool
    numbers: int
    options: Any

    @property
    def chunks_block(self) -> int:
        return ceil_pow2(self.chunks)

    @property
    def plane_tiles(self) -> int | None:
        """The number of tiles across `inner`, if each tile stays in one [length, inner] plane.

        Tiles do so where they do not divide `inner`, and the last one's idle rows cost little.
        """
        is_ragged = self.inner % self.tile_rows != 0
        is_wide = self.inner > _LEAST_PLANE_TILES * self.tile_rows
        return cdiv(self.inner, self.tile_rows) if is_ragged and is_wide else None

    @property
    def tasks(self) -> int:
        """The number of tiles that cover the array."""
        if self.plane_tiles is not None:
            return self.rows // self.inner * self.plane_tiles * self.chunks
        return cdiv(self.rows, self.tile_rows) * self.chunks

    @property
    def programs(self) -> int:
        return 2 * self.tasks if self.mode == "turning" else self.tasks + self.lag

    @property
    def waits(self) -> bool:
        """Whether programs wait for each other's statistics."""
        return self.mode in ("streamed", "turning")

    @property
    def first_use(self) -> str:
        """The cache hint for a chunk that will be read again."""
        return "evict_last" if self.mode == "streamed" else ""

    @property
    def last_use(self) -> str:
        """The cache hint that keeps finished data from pushing waiting chunks out of L2."""
        return "evict_first" if self.waits else ""

    @property
    def skips_rare_work(self) -> bool:
        """Whether a program tests if its chunk holds the label, or a maximum that dominates.

        Few chunks of a long row do. Among several rows one usually does, and a resident row has
        no registers to keep its terms in until the test.
        """
        return self.tile_rows == 1 and self.mode != "resident"

    @property
    def fill(self) -> float:
        """The value that is loaded for cells past a row's end."""
        return -math.inf if self.has_max else 0.0


def body_alignment(length: int, vector: int) -> int:
    """Returns the alignment of a contiguous row's body, in elements; 1 if the row has no edges."""
    least = setting("rows.body_from", _LEAST_BODY_VECTORS)
    return vector if length % vector and length >= least * vector else 1


class _Extent(NamedTuple):
    """A job's array as [outer, length, inner]."""

    rows: int
    length: int
    inner: int
    alignment: int  # of a row's body, in elements; 1 if the row is not cut into body and edges
    least_tile_rows: int
    operands: int  # how many arrays of this shape are read
    itemsize: int

    @classmethod
    def of(cls, job: Job) -> "_Extent":
        axis, vector = job.x.ndim + job.axis, tiling.vector(job.x.dtype)
        length, inner = job.x.shape[axis], math.prod(job.x.shape[axis + 1 :])
        return cls(
            rows=job.x.size // length,
            length=length,
            inner=inner,
            alignment=body_alignment(length, vector) if inner == 1 else 1,
            least_tile_rows=min(ceil_pow2(inner), _STRIDED_VECTORS * vector),
            operands=1 + (job.paired is not None),
            itemsize=job.x.dtype.itemsize,
        )

    @property
    def body(self) -> int:
        return self.length // self.alignment * self.alignment

    def tile_rows(self, tile: int, block: int) -> int:
        """The rows in a tile of about `tile` elements and `block` columns."""
        return min(max(tile // block, self.least_tile_rows), ceil_pow2(self.rows))


class _Cut(NamedTuple):
    """The tile that one program takes, and how much of it each thread holds."""

    tile_rows: int
    block: int
    per_thread: int  # elements


def _whole_rows(job: Job, extent: _Extent, emits: bool) -> _Cut | None:
    """Tiles of whole rows, if those fit in a program's registers."""
    per_thread = _RESIDENT_BYTES_PER_THREAD // (extent.operands * wide(job.x.dtype).itemsize)
    needed, usual = extent.body * extent.least_tile_rows, _MOST_THREADS * per_thread
    is_lean = job.formula.is_lean and job.where is None and extent.alignment == 1
    doubles = is_lean and emits and needed > _DOUBLE_BLOCK_FILL * 2 * usual
    if needed > setting("rows.resident", 2 * usual if doubles else usual):
        return None
    tile, block = setting("rows.tile", _ROW_TILE_THREADS * per_thread), ceil_pow2(extent.body)
    return _Cut(extent.tile_rows(tile, block), block, setting("rows.held", per_thread))


def _chunks(extent: _Extent) -> _Cut:
    """Returns tiles that hold one chunk of their rows."""
    per_thread = _CHUNK_BYTES_PER_THREAD // (extent.operands * extent.itemsize)
    share = extent.least_tile_rows * ceil_pow2(extent.body // _PREFERRED_CHUNKS)
    preferred = max(_CHUNK_THREADS * per_thread, share)
    tile = setting("chunks.tile", min(preferred, _MOST_THREADS * per_thread))
    block = tiling.block(extent.body, max(tile // extent.least_tile_rows, 1))
    return _Cut(extent.tile_rows(tile, block), block, setting("chunks.held", per_thread))


def _lanes(job: Job, extent: _Extent, cut: _Cut) -> int | None:
    """Returns how many columns of a short row one load takes, or None for the whole block.

    Fewer threads then share a row, which pays where instructions and not memory are the bound.
    """
    row_bytes, lanes = extent.length * extent.itemsize, cut.block
    is_whole = extent.inner == extent.alignment == 1 and cut.block >= extent.length
    if not is_whole or cut.tile_rows == 1:
        return None
    if row_bytes % 8:  # loads are so narrow that a row would be spread over a whole warp
        lanes = min(max(ceil_pow2(cdiv(_WARP * row_bytes, _LOAD_SPAN_BYTES)), 2), _WARP // 2)
    elif not job.formula.is_lean and extent.length <= _PADDED_FILL * cut.block:
        lanes = max(min(cut.block // 4, _PART_BYTES // extent.itemsize), 8 // extent.itemsize)
    lanes = setting("rows.lanes", lanes)
    return lanes if lanes < cut.block else None


def _plan(job: Job, extent: _Extent, mode: Mode, cut: _Cut, lag: int = 0) -> RowPlan:
    shape, axis = job.x.shape, job.x.ndim + job.axis
    where_strides = tiling.strides(() if job.where is None else job.where.shape, len(shape))
    where_column = where_strides.pop(axis)
    return RowPlan(
        mode=mode,
        rows=extent.rows,
        length=extent.length,
        inner=extent.inner,
        alignment=extent.alignment,
        tile_rows=cut.tile_rows,
        block=cut.block,
        lanes=_lanes(job, extent, cut) if mode != "emit" else None,
        chunks=cdiv(extent.body, cut.block),
        warps=tiling.warps_for(cut.tile_rows * cut.block, cut.per_thread, _MOST_WARPS),
        lag=lag,
        huge=tiling.is_huge(job.x.size),
        has_where=job.where is not None,
        where_rows=tiling.terms(shape[:axis] + shape[axis + 1 :], where_strides),
        where_column=where_column,
        has_max=job.formula.has_max,
        needs_exact_sumexp=job.formula.needs_exact_sumexp,
        numbers=0 if job.row_numbers is None else job.row_numbers.shape[-1],
        options=job.options,
    )


def resident(job: Job) -> RowPlan | None:
    """Returns the plan in which each program holds a tile of whole rows; None if they don't fit."""
    extent = _Extent.of(job)
    cut = _whole_rows(job, extent, emits=True)
    return cut and _plan(job, extent, "resident", cut)


def in_tiles(job: Job, cells: int, per_thread: int) -> RowPlan | None:
    """Returns a plan of whole rows in tiles of about `cells` cells; None if the rows don't fit.

    It serves a kernel whose programs loop over tiles.
    """
    extent = _Extent.of(job)
    if (cut := _whole_rows(job, extent, emits=False)) is None:
        return None
    cut = _Cut(extent.tile_rows(cells, cut.block), cut.block, per_thread)
    plan = _plan(job, extent, "resident", cut)
    return dataclasses.replace(plan, warps=min(plan.warps, _MOST_THREADS // _WARP))


def streaming_lag(*, rows: int, chunks: int, chunk_bytes: int) -> int | None:
    """Returns by how many programs emitting trails gathering; None if rows are too long."""
    if chunks > _MOST_STREAMED_CHUNKS:
        return None
    return min(chunks + setting("chunks.lag", _LAG_BYTES // chunk_bytes), rows * chunks)


def _streamed(job: Job, extent: _Extent) -> RowPlan | None:
    """Returns a "streamed" plan, or a "turning" one for longer contiguous rows, or else None."""
    cut = _chunks(extent)
    if extent.inner == 1:
        cut = cut._replace(tile_rows=1)
    chunks = cdiv(extent.body, cut.block)
    chunk_bytes = cut.tile_rows * cut.block * extent.operands * extent.itemsize
    tiles = cdiv(extent.rows, cut.tile_rows)
    lag = streaming_lag(rows=tiles, chunks=chunks, chunk_bytes=chunk_bytes)
    most = _MOST_STREAMED_CHUNKS if extent.inner == 1 else cut.block // _LEAST_CELLS_PER_STATISTIC
    if lag is not None and chunks <= setting("chunks.most_streamed", most):
        return _plan(job, extent, "streamed", cut, lag)
    turns = extent.inner == 1 and chunks <= setting("chunks.most_turning", _MOST_TURNING_CHUNKS)
    return _plan(job, extent, "turning", cut) if turns else None


def _launch(job: Job, plan: RowPlan, stats: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """The kernel's outputs by name, and the emitted rows if the mode has any."""
    emits = plan.mode != "gather"
    in_place = emits and job.overwrites
    formula = job.formula.device_code.load()
    results = launch(
        kernels.rows,
        plan.programs,
        warps=plan.warps,
        x=InPlace(job.x) if in_place else job.x,
        paired=job.paired,
        where=job.where,
        column_weights=job.column_weights,
        labels=job.labels,
        label_weights=job.label_weights,
        row_factors=job.row_factors,
        row_numbers=job.row_numbers,
        arrivals=InPlace(jnp.zeros(plan.rows + 1, jnp.int32)) if plan.waits else None,
        **{name: stats.get(name) for name in Stats._fields},
        out=tiling.like(job.x, job.result_dtype) if emits and not in_place else None,
        R=plan,
        # One by one, since Triton's cache key has a function's source only if it is an argument.
        GATHER=formula.gather,
        EMIT=formula.emit,
        REBASE=formula.rebase,
        ADD_LABEL=formula.add_label,
        LOCATE=formula.locate,
        SUMMARISE=formula.summarise,
    )
    return results, results.get("x" if in_place else "out")


def _gathered(formula: RowFormula) -> list[str]:
    """The names of the statistics that a formula has."""
    of_max = ["row_max", "sumexp_minus_one"] if formula.has_max else []
    return of_max + (["weighted_sum", "total_weight"] if formula.has_weights else [])


def _gather(job: Job, plan: RowPlan) -> tuple[Stats, jax.Array | None]:
    """The statistics of whole rows, and the new rows if the plan emits them in the same launch."""
    axis = job.x.ndim + job.axis
    shape = (*job.x.shape[:axis], *job.x.shape[axis + 1 :], plan.chunks)
    part = jax.ShapeDtypeStruct(shape, wide(job.x.dtype))
    stores = job.formula.returns_stats or plan.mode != "resident"
    wanted = dict.fromkeys(_gathered(job.formula) if stores else [], part)
    if job.formula.finds_argmax:
        wanted["argmax"] = tiling.like(part, jnp.int32)
    if job.formula.device_code.load().summarise and plan.chunks == 1 and not job.split_over:
        wanted["summary"] = tiling.like(part, job.x.dtype)
    results, out = _launch(job, plan, wanted)
    found = {name: results.get(name, jnp.zeros(shape, part.dtype)) for name in GATHERED}
    parts = Stats(**found, argmax=results.get("argmax"), summary=results.get("summary"))
    is_merged = plan.chunks == 1 or plan.mode == "turning"
    stats = jax.tree.map(lambda s: s[..., 0], parts) if is_merged else merge_chunks(job, parts)
    return merge_devices(job, stats), out


def sweep(
    job: Job, stats: Stats | None = None, emits: bool = True
) -> tuple[Stats, jax.Array | None]:
    """Returns each row's statistics, gathered unless they are given, and the new rows if `emits`.

    One launch does both, unless the rows are split over devices or are too long.
    """
    extent, out = _Extent.of(job), None
    if stats is None:
        in_one_launch = emits and not job.split_over
        plan = (resident(job) or _streamed(job, extent)) if in_one_launch else None
        if plan is None:
            plan = _plan(job, extent, "gather", _whole_rows(job, extent, emits) or _chunks(extent))
        stats, out = _gather(job, plan)
    if emits and out is None:
        given = {name: getattr(stats, name) for name in _gathered(job.formula)}
        _, out = _launch(job, _plan(job, extent, "emit", _chunks(extent)), given)
    return stats, out
