"""How the recurrence's kernel reads and writes a tile.

A column is one independent sequence. A tile is `S.width` columns by `S.runs` runs of `S.steps`
consecutive steps, from the step `start` and the column `first`. It has two forms:

- In cells, as it is loaded and stored. A wide tile is `[steps, width, runs]`, which gives each
  thread whole runs. A narrow one is `[runs, steps, width]`, as in memory, and is transposed through
  shared memory.
- In steps: a tuple with one `[width, runs]` for each step.

`maps.py` defines a number. `S` is a `plans.RecurrencePlan`, and a `LAYOUT` a `plans.Layout`.
"""

import triton
import triton.language as tl

from ..common import store, strided
from .exchange import stack, unstack


@triton.jit
def widen(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Casts to the type that the state is carried in."""
    if x.dtype.is_floating():
        return x.to(tl.float64 if S.is_double else tl.float32)
    else:
        return x.to(tl.int64 if S.is_double else tl.int32)


@triton.jit
def _axes(S: tl.constexpr) -> tl.tuple:
    """Returns the step, the column and the run of each cell."""
    step, column, run = tl.arange(0, S.steps), tl.arange(0, S.width), tl.arange(0, S.runs)
    if S.is_narrow:
        return step[None, :, None], column[None, None, :], run[:, None, None]
    else:
        return step[:, None, None], column[None, :, None], run[None, None, :]


@triton.jit
def cells(start: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns each cell's time and column, and whether it is inside the array."""
    step, column, run = _axes(S)
    time, column = start + (run * S.steps + step), first + column
    return time, column, _inside(time, column, S)


@triton.jit
def _inside(time: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tensor:
    mask = tl.full((time + column).shape, True, tl.int1)
    if S.length % (S.steps * S.runs) != 0:
        mask &= time < S.length
    if S.columns % S.width != 0:
        mask &= column < S.columns
    return mask


@triton.jit
def offsets(time: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Returns the offsets of real parts, in the shape of `time + column`."""
    return time * LAYOUT.time_stride + column * 0 + strided(column, LAYOUT.column_terms)


@triton.jit
def cell_offsets(
    time: tl.tensor, column: tl.tensor, order: tl.tensor, LAYOUT: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`offsets` for a tile's cells. If there is an `order`, it has the row of each time."""
    if order is not None:
        time = tl.load(order + time, mask=time < S.length, other=0).to(time.dtype)
    found = offsets(time, column, LAYOUT)
    if LAYOUT.vector > 0:
        found = tl.max_contiguous(found, (1, tl.constexpr(LAYOUT.vector), 1))
    return found


@triton.jit
def load_number(
    pointers: tl.tensor, mask: tl.tensor, LAYOUT: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """Loads a number, given the pointers to its real part."""
    number = ()
    for part in tl.static_range(tl.constexpr(S.parts)):
        number += (widen(tl.load(pointers + part * LAYOUT.part_stride, mask=mask, other=0), S),)
    return number


@triton.jit
def store_number(
    pointers: tl.tensor, number: tl.tuple, mask: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    """Stores a number, given the pointers to its real part."""
    for part in tl.static_range(len(number)):
        store(pointers + part * LAYOUT.part_stride, number[part], mask)


@triton.jit
def _load_part(
    array: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    OTHER: tl.constexpr,
    LAYOUT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    if LAYOUT.is_tiled:
        time, column, inside = cells(start, first, S)
        tile = tl.load(array + cell_offsets(time, column, order, LAYOUT, S), inside, OTHER)
        return unstack(tl.permute(tile, (1, 2, 0)) if S.is_narrow else tile)
    else:  # gates that the tile's steps or columns share, of which less is loaded
        column, steps = first if LAYOUT.is_shared else first + tl.arange(0, S.width)[:, None], ()
        if LAYOUT.time_stride == 0:
            constant = tl.load(array + offsets(0, column, LAYOUT), column < S.columns, OTHER)
        for step in tl.static_range(tl.constexpr(S.steps)):
            time = start + step + tl.arange(0, S.runs)[None, :] * S.steps
            inside = _inside(time, first, S)
            if LAYOUT.time_stride == 0:
                steps += (tl.where(inside, constant, OTHER),)
            else:
                steps += (tl.load(array + offsets(time, first, LAYOUT), inside, OTHER),)
        return steps


@triton.jit
def load_steps(
    array: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    OTHER: tl.constexpr,
    LAYOUT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns a tile in steps, with a number for each. Outside the array it is `OTHER`."""
    real, numbers = _load_part(array, order, start, first, OTHER, LAYOUT, S), ()
    if S.parts == 2:
        imaginary = _load_part(array + LAYOUT.part_stride, order, start, first, 0, LAYOUT, S)
    for step in tl.static_range(tl.constexpr(S.steps)):
        number = (widen(real[step], S),)
        if S.parts == 2:
            number += (widen(imaginary[step], S),)
        numbers += (number,)
    return numbers


@triton.jit
def in_cells(numbers: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Turns a tile in steps into one number in cells."""
    number = ()
    for part in tl.static_range(tl.constexpr(S.parts)):
        steps = ()
        for step in tl.static_range(len(numbers)):
            steps += (numbers[step][part],)
        number += (tl.permute(stack(steps), (2, 0, 1)) if S.is_narrow else stack(steps),)
    return number


@triton.jit
def sum_over_time(x: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Sums a number in cells to `[width, 1]`."""
    number = ()
    for part in tl.static_range(len(x)):
        number += (tl.sum(tl.sum(x[part], 0), 0 if S.is_narrow else 1)[:, None],)
    return number


@triton.jit
def _reset_bits(
    resets: tl.tensor, run: tl.tensor, first: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if S.resets.is_shared:
        return tl.load(resets + offsets(run, first, S.resets))
    else:
        return tl.load(
            resets + offsets(run, first + column, S.resets), first + column < S.columns, 0
        )


@triton.jit
def resets_of_runs(
    resets: tl.tensor, start: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Returns each run's resets as one integer, whose bit t is that of step t."""
    if resets is None:
        return tl.full((), 0, tl.int32)
    else:
        run, column = tl.arange(0, S.runs)[None, :], tl.arange(0, S.width)[:, None]
        return _reset_bits(resets, start // S.steps + run, first, column, S)


@triton.jit
def resets_of_cells(
    resets: tl.tensor, start: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """Returns whether each cell is a reset."""
    step, column, run = _axes(S)
    return _reset_bits(resets, start // S.steps + run, first, column, S) >> step & 1 != 0
