"""Plans and launches the kernels that reduce rows into segments.

A small job takes one launch, in which each segment looks at every id. Any other job is sorted, its
empty segments are filled, and it is walked level by level: the first level reads the rows, and each
later one the pieces that the level before it left.

A worker is one row of a tile, which takes a run of consecutive input rows. A band is the set of
workers of one program. A group is an equal part of a row's columns, such as a head.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton.language as tl

from jaxgpuops._core.arguments import invalid_value, wide
from jaxgpuops._engines.segments import plans, readers
from jaxgpuops._engines.segments.jobs import Dots, Reduce, State, heads_of
from jaxgpuops._engines.segments.sorting import permuted, sort
from jaxgpuops._kernels.segments import fill_empty, reductions, small_reduce, states
from jaxgpuops._kernels.segments import readers as reader_kernels
from jaxgpuops._kernels.segments import walk as walks
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import InPlace, launch, setting

_LINE_BYTES, _NARROW_BYTES = 128, 32
_CACHED_BYTES = 24 * 2**20  # what stays in an H100's L2 while every multiprocessor reads it
_LONGEST_SMALL_WALK = 64


@dataclasses.dataclass(frozen=True)
class WalkPlan:
    """The constants of one launch of the walk, the small reduce or the fill of empty segments."""

    rows: int
    width: int
    segments: int
    huge: bool
    # The tile, and the programs that cover the job.
    warps: int
    workers: int
    columns: int
    groups: int
    held: int  # the groups in a tile, which then has one worker
    bands: int
    in_sweeps: bool  # whether all the programs of one block of columns run before the next block's
    branches: bool  # whether to test first if any worker's segment ends, and else skip the stores
    holds_eight: bool  # whether a thread has eight columns
    walk: int  # the rows that one worker reads
    unroll: int
    # What the reader needs.
    heads: int  # the weights that a row has
    run: int  # of columns that one thread holds and that have one weight
    operand_width: int  # of `per_value`
    skips_zero_weights: bool  # whether such a row is not even loaded
    skips: bool
    is_masked: bool  # whether a row whose gather index is -1 counts as no row, whatever the reader
    of_cotangents: bool
    # What the reduction needs.
    weighs: bool
    dtype: Any  # of a state's value
    identity: Any
    blank: Any  # the result of no rows
    invalid: Any
    aux_dtype: Any
    empty_aux: float
    invalid_aux: Any
    count_dtype: Any
    store_options: Any = None

    @property
    def parts(self) -> int:
        """The number of blocks of columns that one group is cut into."""
        return cdiv(self.width // self.groups, self.columns)

    @property
    def column_blocks(self) -> int:
        return cdiv(self.groups, self.held) * self.parts

    @property
    def height(self) -> int:
        """The number of rows of a tile."""
        return self.workers * self.held

    @property
    def is_ragged(self) -> bool:
        """Whether some tile reaches past its group, or past the last one."""
        return bool(self.width // self.groups % self.columns or self.groups % self.held)

    @property
    def programs(self) -> int:
        return self.bands * self.column_blocks


class Store(NamedTuple):
    """What a walk does with each finished segment."""

    device_code: Any  # like `states.store_state`
    in_place: Mapping[str, Any]  # the arrays that it updates, by the kernel's names
    operands: Mapping[str, Any] = {}  # the arrays and constants that it reads
    kernel: Any = walks.segment_reduce  # one that takes those, and the reader's arrays
    whole_rows: bool = False  # whether one program must hold all of a row's columns
    options: Any = None  # what its device code finds in `S.store_options`
    warps: int | None = None
    most_unrolled: int = 64  # less for one that needs many registers


class _Tile(NamedTuple):
    """The shape of a program's tile, in which a thread holds one vector of one worker's state."""

    warps: int
    vector: int
    workers: int
    columns: int
    held: int = 1

    @classmethod
    def of(cls, job: Reduce, dtype: Any, warps: int, most_columns: int = 2**20) -> "_Tile":
        # Attention reads its keys with the tile of its values, so it is cut for the wider of them.
        group = max(job.shape[1], _operand_width(job)) // job.groups
        vector = tiling.vector(dtype, group)
        size = setting("walk.tile", 32 * warps * vector)
        columns, most = tiling.block(group, min(size, most_columns)), min(size, most_columns)
        covered = cdiv(group, columns) * columns
        columns = math.gcd(covered, floor_pow2(most))  # fewer blocks, with no more waste
        return cls(warps, vector, size // columns, columns)

    def with_groups(self, groups: int) -> "_Tile":
        """If one worker's groups fill the tile, they stand for the workers and share their ids."""
        held = min(ceil_pow2(groups), setting("walk.depth", 1) * self.workers)
        return self._replace(workers=1, held=held) if held >= self.workers else self

    def with_whole_rows(self, width: int) -> "_Tile":
        columns, size = ceil_pow2(width), self.workers * self.columns
        warps = min(self.warps * max(columns // size, 1), 16)
        return _Tile(warps, self.vector, max(size // columns, 1), columns)


def _operand_width(job: Reduce) -> int:
    return job.operands["per_value"].shape[1] if "per_value" in job.operands else job.shape[1]


def _state_types(job: Reduce, rows: int) -> State:
    """The arrays that hold `rows` states, with None for the fields that are not kept."""
    dtypes = _state_dtypes(job)
    widths = State(job.shape[1], job.groups if job.reduction.weighs else job.shape[1], job.groups)
    is_kept = State(True, job.keeps_aux, job.keeps_count)
    fields = zip(is_kept, widths, dtypes)
    return State(*[jax.ShapeDtypeStruct((rows, w), t) if kept else None for kept, w, t in fields])


def _state_dtypes(job: Reduce) -> State:
    dtype, integer = wide(job.row.dtype), jnp.dtype(jnp.int32)
    aux = integer if job.reduction.has_positions else dtype
    return State(dtype, aux, dtype if job.reduction.weighs else integer)


def _named(prefix: str, state: State) -> dict[str, Any]:
    return {f"{prefix}_{name}": a for name, a in state._asdict().items() if a is not None}


def _plan(
    job: Reduce, tile: _Tile, *, rows: int, bands: int, walk: int = 1, unroll: int = 1, **rest: Any
) -> WalkPlan:
    reduction, width, heads = job.reduction, job.shape[1], heads_of(job.weights)
    dtypes, identity = _state_dtypes(job), reduction.identity(job.row.dtype)
    operand_width = _operand_width(job)
    tallest = max(rows, job.count, len(job.values))
    per_thread = min(tile.vector, tile.workers * tile.held * tile.columns // (32 * tile.warps))
    return WalkPlan(
        rows=rows,
        width=width,
        segments=job.count,
        huge=tiling.is_huge(tallest * max(width, operand_width)),
        warps=tile.warps,
        workers=tile.workers,
        columns=tile.columns,
        groups=job.groups,
        held=tile.held,
        bands=bands,
        holds_eight=per_thread == 8 and tile.columns >= 8,
        walk=walk,
        unroll=min(unroll, walk),
        heads=heads,
        run=math.gcd(tile.vector, width // heads, tile.columns),
        operand_width=operand_width,
        # Weights for each head come through a load of their own, which the row need not wait for.
        skips_zero_weights=heads == 1 and job.gather_indices is not None and identity == 0,
        skips=job.skips,
        is_masked=job.is_masked,
        of_cotangents=job.of_cotangents,
        weighs=reduction.weighs,
        dtype=getattr(tl, dtypes.value.name),
        identity=identity,
        blank=0 if reduction.finish else identity,
        invalid=invalid_value(job.dtype),
        aux_dtype=getattr(tl, dtypes.aux.name),
        empty_aux=-math.inf if reduction.weighs else -1 if reduction.has_positions else 0,
        invalid_aux=invalid_value(dtypes.aux),
        count_dtype=getattr(tl, dtypes.count.name),
        **dict(in_sweeps=False, branches=False) | rest,
    )


def _level(
    job: Reduce, store: Store, tile: _Tile, rows: int, walk: int, unroll: int, **rest: Any
) -> WalkPlan:
    if store.whole_rows:
        tile = tile.with_whole_rows(job.shape[1])
    if rows <= 2 * walk * tile.workers:  # a longer walk costs less than another launch
        walk = ceil_pow2(cdiv(rows, tile.workers))
    return _plan(
        job,
        tile,
        rows=rows,
        bands=cdiv(rows, walk * tile.workers),
        walk=walk,
        unroll=min(unroll, store.most_unrolled),
        store_options=store.options,
        **rest,
    )


def _slab_bytes(job: Reduce) -> int:
    """Returns the bytes of each row to gather before any of the next, so that L2 holds them.

    It is 0 if no row is read often, if the whole array is cached anyway, or if no slab would be.
    """
    rows, size = len(job.values), job.values.nbytes
    is_reused = (
        job.gather_indices is not None
        and len(job.gather_indices) >= 4 * rows
        and job.decoded is None
    )
    pays = is_reused and size > 2 * _CACHED_BYTES and rows * _LINE_BYTES <= _CACHED_BYTES
    return setting("walk.slab", floor_pow2(_CACHED_BYTES // rows) if pays else 0)


def _first_warps(job: Reduce, row_bytes: int) -> int:
    """Returns the first level's warps. A walk bound by instructions needs the fewest with one."""
    if job.reader.takes_dots:  # its heads share one store
        return 2 if row_bytes >= 2 * 32 * tiling.VECTOR_BYTES else 1
    has_short_loads = row_bytes <= _NARROW_BYTES or row_bytes % tiling.VECTOR_BYTES != 0
    return 1 if has_short_loads or job.keeps_aux else 2


def _first_level(job: Reduce, store: Store) -> WalkPlan:
    rows, width, dtype = len(job.ids), job.shape[1], jnp.dtype(job.loads_like or job.row.dtype)
    sums_columns = job.reduction.weighs or job.reader.takes_dots
    # Such readers would repeat their work on a group in each of its slabs.
    slab = 0 if sums_columns or store.whole_rows else _slab_bytes(job)
    is_narrow = width * dtype.itemsize <= _NARROW_BYTES
    warps = setting("walk.warps", store.warps or _first_warps(job, width * dtype.itemsize))
    tile = _Tile.of(job, dtype, warps, slab // dtype.itemsize or 2**20).with_groups(job.groups)
    # Long walks leave few pieces, and short ones leave enough programs. Narrow rows put many
    # workers into a warp, whose loads share cache lines only if the walks are short.
    programs = cdiv(rows, tile.workers) * cdiv(width, tile.held * tile.columns)
    walk = min(max(floor_pow2(programs // (4 * tiling.MULTIPROCESSORS)), 16), 128)
    walk = setting("walk.length", 8 if is_narrow else walk)
    in_sweeps = slab > 0 or (sums_columns and _slab_bytes(job) > 0)
    # The test is cheap if it needs no barrier, and pays if the workers are few and segments long.
    may_branch = (warps == 1 or tile.workers == 1) and rows >= 2 * tile.workers * job.count
    modes = dict(in_sweeps=in_sweeps, branches=bool(setting("walk.branches", may_branch)))
    unroll = setting("walk.unroll", 4 if sums_columns else 8)
    return _level(job, store, tile, rows, walk, unroll, **modes)


def _later_level(job: Reduce, store: Store, rows: int) -> WalkPlan:
    """Plans a level that reduces pieces, with many workers of few columns, so that few follow."""
    dtype, warps = _state_dtypes(job).value, setting("pieces.warps", store.warps or 4)
    tile = _Tile.of(
        dataclasses.replace(job, operands={}), dtype, warps, _LINE_BYTES // dtype.itemsize
    )
    walk = setting("pieces.length", 32 if store.whole_rows else 16)
    return _level(job, store, tile, rows, walk, setting("pieces.unroll", 8))


def _sorted(job: Reduce) -> Reduce:
    if job.is_sorted:
        return job
    ids, permutation, gather_indices = job.sorting or sort(job.ids)
    if gather_indices is None:
        gather_indices = (
            permutation if job.gather_indices is None else permuted(job.gather_indices, permutation)
        )
    job = dataclasses.replace(job, ids=ids, gather_indices=gather_indices, is_sorted=True)
    # Weights for each head may be as large as the rows, so they stay where they are.
    stay = job.weights is not None and (heads_of(job.weights) > 1 or job.reduction.weighs)
    if stay or job.reader.takes_dots or "per_entry" in job.operands:
        job = dataclasses.replace(job, operands={**job.operands, "entries": permutation})
    if job.weights is None or stay:
        return job
    return dataclasses.replace(job, weights=permuted(job.weights, permutation))


def _functions(job: Reduce) -> dict[str, Any]:
    reduction, finish = job.reduction.device_code.load(), job.reduction.finish
    return dict(
        READ=job.reader.device_code.load(),
        START=reduction.start,
        COMBINE=reduction.combine,
        FINISH=reductions.as_it_is if finish is None else finish.device_code.load(),
    )


def _inputs(job: Reduce) -> dict[str, Any]:
    return dict(
        ids=job.ids,
        values=job.values,
        gather_indices=job.gather_indices,
        weights=job.weights,
        **job.operands,
    )


def _launch(kernel: Any, plan: WalkPlan, **arguments: Any) -> dict[str, jax.Array]:
    """Launches a kernel, with None for each parameter that `arguments` does not have."""
    arguments = dict.fromkeys(kernel.arg_names) | arguments | {"S": plan}
    return launch(kernel, plan.programs, warps=plan.warps, **arguments)


def walk(job: Reduce, store: Store) -> dict[str, jax.Array]:
    """Reduces level by level, and returns the store's arrays. The store sees no empty segment.

    The reader of dot products adds `notes`, with one for each entry and block of columns.
    """
    job, outputs, noted = _sorted(job), dict(store.in_place), dict[str, jax.Array]()
    constants = dict(_functions(job), STORE=store.device_code, **store.operands)
    plan, inputs = _first_level(job, store), _inputs(job)
    if job.reader.takes_dots:
        notes = jax.ShapeDtypeStruct((plan.rows, plan.groups * plan.parts), wide(job.row.dtype))
        inputs |= dict(notes=notes, NOTE=reader_kernels.note_dots)
    while True:
        pieces = _named("piece", _state_types(job, 2 * plan.bands))
        pieces["piece_ids"] = jax.ShapeDtypeStruct((2 * plan.bands,), jnp.int32)
        arrays = {k: InPlace(a) if isinstance(a, jax.Array) else a for k, a in outputs.items()}
        arrays |= pieces if plan.bands > 1 else {}
        results = _launch(store.kernel, plan, **constants, **inputs, **arrays)
        outputs = {name: results[name] for name in outputs}
        noted |= {name: results[name] for name in results.keys() & {"notes"}}
        if plan.bands == 1:
            return outputs | noted
        inputs = _named("earlier", State(*[results.get(f"piece_{k}") for k in State._fields]))
        inputs["ids"] = results["piece_ids"]
        plan = _later_level(job, store, 2 * plan.bands)


def _output_types(job: Reduce) -> dict[str, Any]:
    value, aux, count = _state_types(job, job.count)
    return _named(
        "out", State(tiling.like(value, job.dtype), aux, count if job.wants_count else None)
    )


def _filled_empty(job: Reduce) -> dict[str, Any]:
    """Returns a sorted job's outputs, with the segments that have no rows already filled."""
    outputs = _output_types(job)
    if job.is_covered:
        return outputs
    rows, row_bytes = len(job.ids), job.shape[1] * jnp.dtype(job.dtype).itemsize
    search_from = setting("fill_empty.search_from", 2**24 if row_bytes >= _LINE_BYTES else 2**62)
    searches = rows >= job.count and job.count * row_bytes >= search_from
    # A search wants a worker for each thread, or Triton repeats it for every column.
    size = setting("fill_empty.tile", 2**14 if searches else 2**11)
    columns = tiling.block(job.shape[1] // job.groups, min(max(size // 16, 1), 128))
    tile = _Tile(4, 1, min(size // columns, ceil_pow2(job.count)), columns)
    plan = _plan(job, tile, rows=rows, bands=cdiv(job.count, tile.workers))
    arrays = dict(ids=job.ids if searches else None, bad=job.bad)
    arrays |= dict(values=job.values, weights=job.weights)
    return _launch(fill_empty.segment_fill_empty, plan, **arrays, **outputs)


def _small_reduce_tile(job: Reduce) -> _Tile:
    """Returns the first tile with enough workers. Fewer columns and more warps both give more."""
    dtype = jnp.dtype(job.loads_like or job.row.dtype)
    shapes = (4, _LINE_BYTES), (4, _NARROW_BYTES), (16, _NARROW_BYTES)
    tiles = [_Tile.of(job, dtype, warps, size // dtype.itemsize) for warps, size in shapes]
    return next(
        (tile for tile in tiles if len(job.ids) <= _LONGEST_SMALL_WALK * tile.workers), tiles[0]
    )


def _small_reduce(job: Reduce) -> dict[str, jax.Array] | None:
    """Runs the job in one launch in which each segment sees every id; None if it is too large."""
    rows, tile = len(job.ids), _small_reduce_tile(job)
    ways = min(tile.workers, ceil_pow2(cdiv(rows, 4)))
    walk, bands = ceil_pow2(cdiv(rows, ways)), cdiv(job.count * ways, tile.workers)
    plan = _plan(job, tile, rows=rows, bands=bands, walk=walk, unroll=setting("walk.unroll", 8))
    if walk > _LONGEST_SMALL_WALK or plan.programs * plan.warps * walk > setting(
        "small_reduce.work", 2**18
    ):
        return None
    arrays = dict(_inputs(job), bad=job.bad, **_output_types(job))
    return _launch(small_reduce.segment_small_reduce, plan, WAYS=ways, **_functions(job), **arrays)


def _walked(job: Reduce) -> dict[str, jax.Array]:
    job = _sorted(job)
    return walk(job, Store(states.store_state, _filled_empty(job)))


def _state(outputs: Mapping[str, jax.Array]) -> State:
    return State(*[outputs.get(f"out_{name}") for name in State._fields])


def reduce(job: Reduce) -> State:
    """Returns the `State` of each of the job's segments."""
    return _state(_small_reduce(job) or _walked(job))


def reduce_and_notes(job: Reduce) -> tuple[State, jax.Array]:
    """Returns each segment's `State`, and the sums of each row's aux, for a reader that takes dots.

    The sums are `[entries, groups, blocks of columns]`, in the job's own order.
    """
    outputs = _walked(job)
    return _state(outputs), outputs["notes"].reshape(len(job.ids), job.groups, -1)


def reduce_and_dots(of_rows: Reduce, of_weights: Dots) -> tuple[jax.Array, jax.Array]:
    """Returns the sums of the first job and the dot products of the second.

    One walk gives both, if a head has enough columns for a program of its own.
    """
    heads, x = of_weights.heads, of_weights.x
    if of_rows.reader is not readers.ROWS or x.shape[1] // heads * x.dtype.itemsize < 32:
        return reduce(of_rows).value, plans.dots(of_weights)
    fields: dict[str, Any] = dict(reader=readers.ROWS_AND_DOTS, operands={"per_segment": x})
    state, notes = reduce_and_notes(dataclasses.replace(of_rows, groups=heads, **fields))
    return state.value, notes.sum(2).astype(of_weights.dtype)
