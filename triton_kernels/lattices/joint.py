"""The kernels around a transducer's output layer: its input, and the gradients through that.

A cell is one frame and one state of one example, and cells are numbered in that array's order. A
chunk has some of them as its rows, in rising order. `J` is a `jaxgpuops._ops.lattices.plans.Joint`.
"""

import triton
import triton.language as tl

from ..common import program, store, widen


@triton.jit
def _rows_of(cell: tl.tensor, J: tl.constexpr) -> tl.tuple:
    """Returns a cell's row of `encoded`, and its row of `predicted`."""
    return cell // J.states, cell // (J.frames * J.states) * J.states + cell % J.states


@triton.jit
def joint_hidden(
    encoded: tl.tensor,
    predicted: tl.tensor,
    cells: tl.tensor,
    counts: tl.tensor,
    hidden: tl.tensor,
    J: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stores `activation(encoded + predicted)` for a chunk. A row that only fills it reads 0."""
    number = program(J.huge)
    row = number // J.blocks * J.tile + tl.arange(0, J.tile)[:, None]
    column = number % J.blocks * J.block + tl.arange(0, J.block)[None, :]
    frame, state = _rows_of(tl.load(cells + row, mask=row < J.rows, other=0).to(row.dtype), J)
    is_read = (tl.load(counts + row, mask=row < J.rows, other=0) != 0) & (column < J.width)
    x = widen(tl.load(encoded + frame * J.width + column, mask=is_read, other=0))
    x += widen(tl.load(predicted + state * J.width + column, mask=is_read, other=0))
    value = ACTIVATION(x) if J.parameter is None else ACTIVATION(x, J.parameter)
    store(hidden + row * J.width + column, value, (row < J.rows) & (column < J.width))


@triton.jit
def joint_gradient(
    own: tl.tensor,
    others: tl.tensor,
    cotangent: tl.tensor,
    places: tl.tensor,
    bounds: tl.tensor,
    gradient: tl.tensor,
    J: tl.constexpr,
    OF_ENCODED: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Adds a chunk's terms to the gradient of `own`, which is `encoded` or else `predicted`.

    `cotangent` is that of the chunk's hidden rows, and `bounds` has its first and last cell.
    `places` numbers the cells of all the chunks, and is -1 for any other. A task sums one block of
    columns of one row of `own`, over the example's rows of `others`.
    """
    OWN: tl.constexpr = J.frames if OF_ENCODED else J.states
    OTHERS: tl.constexpr = J.states if OF_ENCODED else J.frames
    number = program(J.huge)
    first, last = tl.load(bounds).to(number.dtype), tl.load(bounds + 1).to(number.dtype)
    start = tl.load(places + first)
    if OF_ENCODED:
        lowest, highest = first // J.states, last // J.states
    else:
        lowest = first // (J.frames * J.states) * J.states
        highest = (last // (J.frames * J.states) + 1) * J.states - 1
    for task in range(lowest * J.blocks + number, (highest + 1) * J.blocks, J.programs):
        row = task // J.blocks
        column = task % J.blocks * J.block + tl.arange(0, J.block)[None, :]
        example, is_column = row // OWN, column < J.width
        mine = widen(tl.load(own + row * J.width + column, mask=is_column, other=0))
        total = tl.zeros((J.tile, J.block), mine.dtype)
        for other_start in range(0, OTHERS, J.tile):
            other = other_start + tl.arange(0, J.tile)[:, None]
            if OF_ENCODED:
                cell = row * J.states + other
            else:
                cell = (example * J.frames + other) * J.states + row % OWN
            is_near = (other < OTHERS) & (cell >= first) & (cell <= last)
            place = tl.load(places + cell, mask=is_near, other=-1)
            if tl.max(place) >= 0:
                is_read = (place >= 0) & is_column
                offsets = (place - start).to(number.dtype) * J.width + column
                g = widen(tl.load(cotangent + offsets, mask=is_read, other=0))
                offsets = (example * OTHERS + other) * J.width + column
                x = mine + widen(tl.load(others + offsets, mask=is_read, other=0))
                slopes = SLOPE(g, x) if J.parameter is None else SLOPE(g, x, J.parameter)
                total += tl.where(is_read, slopes[0], 0)
        pointers = gradient + row * J.width + column
        total = tl.sum(total, 0, keep_dims=True) + tl.load(pointers, mask=is_column, other=0)
        tl.debug_barrier()  # several threads may hold a column, and one of them stores it
        tl.store(pointers, total, mask=is_column)
