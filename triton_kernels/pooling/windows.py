"""Helpers of the pooling kernels: where windows lie, what a mean divides by, and the store.

Arrays are [batch, depth, height, width, channels]; channels-first data has one channel and a
larger batch. `A` is a `jaxgpuops._ops.pooling.geometry.Axis`, and `P` a `problem.Pool`.

A place is a cell's number in its window. Where a pool is one stage of a larger one, each input is
the winner of an earlier stage, and has its own place there in `inner_places`. The place in the
whole window is then `cell * P.inner_cells + inner place`.

`o`, `od`, `oh` and `ow` are windows' numbers along an axis. A worker is one row of a program's
tile.
"""

import triton
import triton.language as tl

from ..common import program, store, widen


@triton.jit
def bounded_program(PROGRAMS: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """This program's number. Given its bound, LLVM sees that no index is negative."""
    number = program(P.huge)
    tl.assume(number < PROGRAMS)
    return number


@triton.jit
def start(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The input position of window `o`'s first cell, which may lie in the padding."""
    if A.adaptive:
        return (o.to(tl.int64 if A.overflows else o.dtype) * A.size // A.out).to(o.dtype)
    else:
        return o * A.stride - A.before


@triton.jit
def length(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The number of cells in window `o`, padding included."""
    if A.adaptive:
        end = ((o.to(tl.int64 if A.overflows else o.dtype) + 1) * A.size + A.out - 1) // A.out
        return end.to(o.dtype) - start(o, A)
    else:
        return tl.full(o.shape, A.window, o.dtype)


@triton.jit
def cells_before(o: tl.tensor, position: tl.constexpr, A: tl.constexpr) -> tl.tensor:
    """How many of window `o`'s cells lie before an input position."""
    distance = tl.maximum(position - start(o, A), 0)
    return tl.minimum((distance + A.dilation - 1) // A.dilation, length(o, A))


@triton.jit
def first_cell(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """The first cell of window `o` that is not padding."""
    if A.before == 0:
        return 0
    else:
        return tl.minimum(cells_before(o, 0, A), A.window - 1).to(tl.int32)


@triton.jit
def first_place(od: tl.tensor, oh: tl.tensor, ow: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The first cell of a window, in row-major order, that is not padding."""
    zero = tl.zeros((), tl.int64 if P.has_wide_places else tl.int32)
    row = (zero + first_cell(od, P.depth)) * P.height.window + first_cell(oh, P.height)
    return row * P.width.window + first_cell(ow, P.width)


@triton.jit
def cell_and_inner(place: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Splits a place into this stage's cell and the inner place from the earlier stages."""
    if P.inner_cells == 1:
        cell = place
    elif P.cells * P.inner_cells <= 2**16:
        # Given a division, LLVM would turn each comparison of the quotient into a range test.
        RECIPROCAL: tl.constexpr = (2**32 - 1) // P.inner_cells + 1
        cell = tl.umulhi(place.to(tl.uint32), tl.full((), RECIPROCAL, tl.uint32)).to(place.dtype)
    else:
        cell = place // P.inner_cells
    return cell, place - cell * P.inner_cells


@triton.jit
def counted(o: tl.tensor, A: tl.constexpr) -> tl.tensor:
    """How many of window `o`'s cells count in its average."""
    if A.counts_all:
        return tl.constexpr(A.window)
    else:
        return cells_before(o, A.counted_end, A) - cells_before(o, A.counted_start, A)


@triton.jit
def divisor(od: tl.tensor, oh: tl.tensor, ow: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Returns the number of cells that a window's average divides by, as a float."""
    FLOAT: tl.constexpr = tl.float64 if P.double else tl.float32
    rows = counted(od, P.depth.dividing) * counted(oh, P.height.dividing)
    return tl.cast(rows, FLOAT) * tl.cast(counted(ow, P.width.dividing), FLOAT)


@triton.jit
def share(od: tl.tensor, oh: tl.tensor, ow: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Returns the fraction of a window's cotangent that each cell gets in an average."""
    return 1.0 / tl.maximum(divisor(od, oh, ow, P), 1.0)


@triton.jit
def unravel(index: tl.tensor, D: tl.constexpr, H: tl.constexpr, W: tl.constexpr) -> tl.tuple:
    """Splits a flat index into its coordinates in an array of shape [any, D, H, W]."""
    return index // W // H // D, index // W // H % D, index // W % H, index % W


@triton.jit
def workers(
    first: tl.tensor, WORKERS: tl.constexpr, VECTOR: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """Gives each worker one vector of channels, so that no worker is idle whatever their number.

    Returns each worker's flat index over the other axes as [WORKERS, 1], and its channels as
    [WORKERS, VECTOR].
    """
    VECTORS: tl.constexpr = P.channels // VECTOR
    worker = first + tl.arange(0, WORKERS)[:, None]
    if VECTORS == 1:
        return worker, tl.arange(0, VECTOR)[None, :]
    else:
        return worker // VECTORS, worker % VECTORS * VECTOR + tl.arange(0, VECTOR)[None, :]


@triton.jit
def inside(position: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Whether `0 <= position < SIZE`."""
    return (position >= 0) & (position < SIZE)


@triton.jit
def scaled(value: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Returns `alpha * value`."""
    if P.alpha != 1:
        value = value * P.alpha
    return value


@triton.jit
def store_result(
    y: tl.tensor,
    blend: tl.tensor,
    offsets: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Stores `alpha * value + beta * blend` in `y`."""
    value = scaled(value, P)
    if blend is not None:
        value += widen(tl.load(blend + offsets, mask=mask)) * P.beta
    store(y + offsets, value, mask)
