"""One kernel for every op that reduces a row to statistics and then maps the row with them.

The first step is called gathering, and the second emitting. `R` is the launch's `RowPlan`.
The array is [outer, length, inner], and a row runs along `length`. A row is cut into chunks of
`R.block` columns, one per program. `R.mode` says what a program does:

  "resident"  The row is one chunk. It stays in registers from gathering to emitting.
  "streamed"  Gather one chunk, then emit the chunk `R.lag` programs back, which is still in L2.
              So device memory is read once, however long the row.
  "turning"   For a row that L2 may not hold: gather all its chunks, and then emit them from its end
              backwards, so that the latest are still there. The last to arrive merges for all.
  "gather"    Only write each chunk's statistics.
  "emit"      Only emit, from statistics that are given. It goes backwards too.

CUDA starts programs in no promised order, so a program that waits draws its task from a counter. It
waits only for lower tasks, whose programs are running and gather before they wait. Chunks merge in
a fixed order, so the bits are the same on every run.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import program, store, strided, widen
from . import streaming
from .formulas import DeviceFormula, PerRow, Piece, Stats, merge, merge_columns


class Inputs(NamedTuple):
    """Pointers to the arrays of a `jaxgpuops._engines.rows.jobs.Job`, or None."""

    x: tl.tensor
    paired: tl.tensor
    where: tl.tensor
    column_weights: tl.tensor
    labels: tl.tensor
    label_weights: tl.tensor
    row_factors: tl.tensor
    row_numbers: tl.tensor


class Span(NamedTuple):
    """Where a piece lies: its cells' offsets in the array, their columns, and which cells exist."""

    offsets: tl.tensor
    column: tl.tensor
    mask: tl.tensor


class Task(NamedTuple):
    """One chunk of a tile of rows, which is what a program gathers or emits."""

    row: tl.tensor  # [rows, 1]
    chunk: tl.tensor
    spans: tl.tuple  # the chunk; and in a row of odd length, the edges


@triton.jit
def _aligned_body(row: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """The offset, first column and length of the part of a row that whole vectors cover."""
    start = row * R.length
    first = (start + R.alignment - 1) // R.alignment * R.alignment
    body = ((start + R.length) // R.alignment - first // R.alignment) * R.alignment
    return first, first - start, body


@triton.jit
def _chunk_of(column: tl.tensor, row: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Returns the chunk that holds a column. A row's edges belong to its first chunk."""
    if R.chunks == 1:
        return tl.zeros_like(row)
    elif R.alignment == 1:
        return column // R.block
    else:
        _, head, body = _aligned_body(row, R)
        return tl.where((column >= head) & (column < head + body), (column - head) // R.block, 0)


@triton.jit
def _offsets(row: tl.tensor, column: tl.tensor, R: tl.constexpr) -> tl.tensor:
    return (row // R.inner * R.length + column) * R.inner + row % R.inner


@triton.jit
def locate(number: tl.tensor, R: tl.constexpr) -> Task:
    """Returns the rows and the chunk of the task with this number."""
    chunk, tile = number % R.chunks, number // R.chunks
    lane = tl.arange(0, R.tile_rows)[:, None]
    if R.plane_tiles is None:
        return cut(tile * R.tile_rows + lane, chunk, R)
    else:
        # A tile stays in one plane, which shows the compiler that its rows are adjacent.
        plane, across = tile // R.plane_tiles, tile % R.plane_tiles * R.tile_rows + lane
        place = chunk * R.block + tl.arange(0, R.block)[None, :]
        offsets = (plane * R.length + place) * R.inner + across
        span = Span(offsets, place, (across < R.inner) & (place < R.length))
        return Task(tl.where(across < R.inner, plane * R.inner + across, R.rows), chunk, (span,))


@triton.jit
def cut(row: tl.tensor, chunk: tl.tensor, R: tl.constexpr) -> Task:
    """Returns the task for one chunk of the rows `row`, which is [rows, 1]."""
    live = row < R.rows
    place = chunk * R.block + tl.arange(0, R.block)[None, :]
    if R.inner > 1:
        return Task(row, chunk, (Span(_offsets(row, place, R), place, live & (place < R.length)),))
    elif R.alignment == 1:
        return Task(row, chunk, (Span(row * R.length + place, place, live & (place < R.length)),))
    else:
        # An odd length: the chunks cover the row's aligned body, and the first adds both edges.
        first, head, body = _aligned_body(row, R)
        edge = tl.arange(0, 2 * R.alignment)[None, :]
        column = tl.where(edge < head, edge, edge + body)
        edges = Span(row * R.length + column, column, live & (chunk == 0) & (column < R.length))
        return Task(row, chunk, (Span(first + place, head + place, live & (place < body)), edges))


@triton.jit
def _read_numbers(
    array: tl.tensor, row: tl.tensor, COUNT: tl.constexpr, R: tl.constexpr
) -> tl.tuple:
    numbers, first = (), array + row.to(tl.int64) * COUNT
    for i in tl.static_range(COUNT):
        numbers = numbers + (tl.load(first + i, mask=row < R.rows, other=0),)
    return numbers


@triton.jit
def _dealt(cells: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Reshapes [rows, block] to [parts, rows, lanes], where a lane is a column of one load.

    Triton gives threads to the last axes first.
    """
    return cells.reshape(R.tile_rows, R.block // R.lanes, R.lanes).permute(1, 0, 2)


@triton.jit
def _load(
    array: tl.tensor, span: Span, FILL: tl.constexpr, R: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    """Loads a span of `array`, in parts of `R.lanes` columns if that is set.

    The threads that load a row also reduce it, so fewer of them need fewer shuffles.
    """
    if R.lanes is None:
        return tl.load(array + span.offsets, mask=span.mask, other=FILL, eviction_policy=EVICT)
    else:
        pointers, mask = array + _dealt(span.offsets, R), _dealt(span.mask, R)
        cells = tl.load(pointers, mask=mask, other=FILL, eviction_policy=EVICT)
        return cells.permute(1, 0, 2).reshape(R.tile_rows, R.block)


@triton.jit
def _read(
    inputs: Inputs, row: tl.tensor, span: Span, R: tl.constexpr, EVICT: tl.constexpr
) -> Piece:
    offsets, column, mask = span.offsets, span.column, span.mask
    x = widen(_load(inputs.x, span, R.fill, R, EVICT))
    paired = inputs.paired
    if paired is not None:
        paired = _load(paired, span, 0, R, EVICT).to(x.dtype)
    counts = mask
    if inputs.where is not None:
        flags = inputs.where + strided(row, R.where_rows) + column * R.where_column
        counts = tl.load(flags + tl.zeros_like(offsets), mask=mask, other=0) != 0
    if inputs.column_weights is None:
        weight = tl.full((1, 1), 1, x.dtype)
    else:
        weight = tl.load(inputs.column_weights + column, mask=column < R.length, other=0)
    numbers = inputs.row_numbers
    if numbers is not None:
        numbers = _read_numbers(numbers, row, R.numbers, R)
    return Piece(x, paired, weight, column, counts, numbers)


@triton.jit
def read_pieces(inputs: Inputs, task: Task, R: tl.constexpr, EVICT: tl.constexpr) -> tl.tuple:
    """Loads a `Piece` for each of the task's spans, with the cache hint `EVICT`."""
    return [_read(inputs, task.row, span, R, EVICT) for span in task.spans]


@triton.jit
def _of_rows(array: tl.tensor, task: Task, R: tl.constexpr) -> tl.tensor:
    if array is None:
        return 0
    else:
        return widen(tl.load(array + task.row, mask=task.row < R.rows, other=0))


@triton.jit
def _read_per_row(inputs: Inputs, task: Task, R: tl.constexpr) -> PerRow:
    label = _of_rows(inputs.labels, task, R)
    holds_label = _chunk_of(label, task.row, R) == task.chunk
    label_weight = _of_rows(inputs.label_weights, task, R)
    return PerRow(label, label_weight, _of_rows(inputs.row_factors, task, R), holds_label)


@triton.jit
def gather(
    formula: DeviceFormula,
    inputs: Inputs,
    task: Task,
    pieces: tl.tuple,
    per_row: PerRow,
    R: tl.constexpr,
) -> Stats:
    """Returns the statistics of the task's chunk, with the label's term if the chunk holds it."""
    label = per_row.label
    if inputs.labels is not None:
        is_here = (task.row < R.rows) & (label >= 0) & (label < R.length) & per_row.holds_label
        picked = widen(tl.load(inputs.x + _offsets(task.row, label, R), mask=is_here, other=0))
    stats = formula.gather(pieces[0], R)
    if len(pieces) > 1:
        stats = merge(formula, stats, formula.gather(pieces[1], R), R)
    if inputs.labels is not None:
        stats = formula.add_label(stats, picked, tl.where(is_here, per_row.label_weight, 0), R)
    return stats


@triton.jit
def emit(
    formula: DeviceFormula,
    out: tl.tensor,
    task: Task,
    pieces: tl.tuple,
    stats: Stats,
    per_row: PerRow,
    R: tl.constexpr,
) -> None:
    """Computes the new values of the task's chunk from its rows' statistics, and stores them."""
    for i in tl.static_range(len(pieces)):
        value, span = formula.emit(pieces[i], stats, per_row, R), task.spans[i]
        pointers = out + span.offsets
        tl.store(pointers, value.to(out.dtype.element_ty), span.mask, eviction_policy=R.last_use)


@triton.jit
def publish(parts: Stats, stats: Stats, task: Task, R: tl.constexpr) -> None:
    """Stores a chunk's statistics in `parts`, whose arrays are [rows, chunks] or None."""
    for i in tl.static_range(len(parts)):
        if parts[i] is not None:
            tl.store(parts[i] + task.row * R.chunks + task.chunk, stats[i], mask=task.row < R.rows)


@triton.jit
def _publish_argmax(
    formula: DeviceFormula,
    out: tl.tensor,
    task: Task,
    pieces: tl.tuple,
    stats: Stats,
    R: tl.constexpr,
) -> None:
    first = tl.full(task.row.shape, R.length, tl.int32)
    for i in tl.static_range(len(pieces)):
        is_max = formula.locate(pieces[i], stats, R) & pieces[i].counts
        columns = tl.where(is_max, pieces[i].column.to(tl.int32), R.length)
        first = tl.minimum(first, tl.min(columns, 1, keep_dims=True))
    tl.store(out + task.row * R.chunks + task.chunk, first, mask=task.row < R.rows)


@triton.jit
def _load_statistic(
    array: tl.tensor, offsets: tl.tensor, mask: tl.tensor, EMPTY: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if array is None:
        return tl.zeros(offsets.shape, DTYPE)
    else:
        empty = tl.full((1, 1), EMPTY, DTYPE)
        return tl.load(array + offsets, mask=mask, other=empty, cache_modifier=".cg")


@triton.jit
def _collect(parts: Stats, offsets: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> Stats:
    """Loads stored statistics. Outside the mask they are those of an empty chunk."""
    return Stats(
        _load_statistic(parts.row_max, offsets, mask, -float("inf"), DTYPE),
        _load_statistic(parts.sumexp_minus_one, offsets, mask, -1, DTYPE),
        _load_statistic(parts.weighted_sum, offsets, mask, 0, DTYPE),
        _load_statistic(parts.total_weight, offsets, mask, 0, DTYPE),
    )


@triton.jit
def _merged_chunks(
    formula: DeviceFormula, parts: Stats, task: Task, DTYPE: tl.constexpr, R: tl.constexpr
) -> Stats:
    chunk = tl.arange(0, R.chunks_block)[None, :]
    mask = (task.row < R.rows) & (chunk < R.chunks)
    found = _collect(parts, task.row * R.chunks + chunk, mask, DTYPE)
    return merge_columns(formula, found, R)


@triton.jit
def _gather_ahead(
    formula: DeviceFormula,
    inputs: Inputs,
    parts: Stats,
    arrivals: tl.tensor,
    number: tl.tensor,
    R: tl.constexpr,
) -> None:
    """Gathers a chunk that another program will emit."""
    task = locate(number, R)
    pieces = read_pieces(inputs, task, R, R.first_use)
    stats = gather(formula, inputs, task, pieces, _read_per_row(inputs, task, R), R)
    publish(parts, stats, task, R)
    if R.mode == "streamed":
        streaming.arrive(arrivals, number, R)
    elif streaming.arrives_last(arrivals, number, R):
        whole = _merged_chunks(formula, parts, task, stats.row_max.dtype, R)
        tl.debug_barrier()  # the row's statistics replace those of its first chunk
        publish(parts, whole, Task(task.row, 0, task.spans), R)
        streaming.arrive(arrivals, number, R)


@triton.jit
def _sweep(
    formula: DeviceFormula,
    inputs: Inputs,
    parts: Stats,  # pointers, to [rows, chunks]
    argmax: tl.tensor,
    summary: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    R: tl.constexpr,
) -> None:
    """Does one program's work, as `R.mode` says."""
    number = program(R.huge)
    if arrivals is not None:
        # `arrivals` counts each row's gathered chunks, and in its last slot the tasks drawn.
        number = streaming.draw(arrivals + R.rows).to(number.dtype)

    if R.mode == "streamed":
        if number < R.tasks:
            _gather_ahead(formula, inputs, parts, arrivals, number, R)
        number -= R.lag
    elif R.mode == "turning":
        first, turn = number // (2 * R.chunks) * R.chunks, number % (2 * R.chunks)
        if turn < R.chunks:
            _gather_ahead(formula, inputs, parts, arrivals, first + turn, R)
        number = tl.where(turn < R.chunks, -1, first + (2 * R.chunks - 1 - turn))
    elif R.mode == "emit":
        number = R.tasks - 1 - number

    if number >= 0:
        task = locate(number, R)
        pieces = read_pieces(inputs, task, R, R.last_use)
        per_row = _read_per_row(inputs, task, R)
        if R.mode == "streamed":
            streaming.wait(arrivals, number, R)
            stats = _merged_chunks(formula, parts, task, pieces[0].x.dtype, R)
        elif R.mode == "turning":
            streaming.wait(arrivals, number, R, 1)
            stats = _collect(parts, task.row * R.chunks, task.row < R.rows, pieces[0].x.dtype)
        elif R.mode == "emit":
            stats = _collect(parts, task.row, task.row < R.rows, pieces[0].x.dtype)
        else:
            stats = gather(formula, inputs, task, pieces, per_row, R)
            publish(parts, stats, task, R)
            if argmax is not None:
                _publish_argmax(formula, argmax, task, pieces, stats, R)
            if summary is not None:
                store(summary + task.row, formula.summarise(stats), task.row < R.rows)
            if out is None:  # every thread must have read the label's cell before it is replaced
                tl.debug_barrier()
        if R.mode != "gather":
            emit(formula, inputs.x if out is None else out, task, pieces, stats, per_row, R)


@triton.jit
def rows(
    x: tl.tensor,
    paired: tl.tensor,
    where: tl.tensor,
    column_weights: tl.tensor,
    labels: tl.tensor,
    label_weights: tl.tensor,
    row_factors: tl.tensor,
    row_numbers: tl.tensor,
    arrivals: tl.tensor,
    row_max: tl.tensor,
    sumexp_minus_one: tl.tensor,
    weighted_sum: tl.tensor,
    total_weight: tl.tensor,
    argmax: tl.tensor,
    summary: tl.tensor,
    out: tl.tensor,
    R: tl.constexpr,
    GATHER: tl.constexpr,
    EMIT: tl.constexpr,
    REBASE: tl.constexpr,
    ADD_LABEL: tl.constexpr,
    LOCATE: tl.constexpr,
    SUMMARISE: tl.constexpr,
) -> None:
    """The row kernel. An absent array is None. Without `out`, the emitted rows replace `x`."""
    inputs = Inputs(
        x, paired, where, column_weights, labels, label_weights, row_factors, row_numbers
    )
    parts = Stats(row_max, sumexp_minus_one, weighted_sum, total_weight)
    _sweep(
        DeviceFormula(GATHER, EMIT, REBASE, ADD_LABEL, LOCATE, SUMMARISE),
        inputs,
        parts,
        argmax,
        summary,
        arrivals,
        out,
        R,
    )
