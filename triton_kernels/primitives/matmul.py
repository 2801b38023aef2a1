"""A batched matrix product on tensor cores. `M` is a `primitives.product_plans.Product`."""

import triton
import triton.language as tl

from ..common import program, store, strided

_LARGEST_TF32 = tl.constexpr((2 - 2.0**-10) * 2.0**127)


@triton.jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds x so that tensor cores, which drop its lowest 13 bits, read the nearest TF32.

    The `cvt` instructions would round the largest values to inf. Adding 0 sets a NaN's top bit,
    so that it stays a NaN without the lowest ones.
    """
    # If the `where` came last, ptxas would make an H100 wait for each product in turn.
    half_a_step = tl.where(tl.abs(x) < _LARGEST_TF32, 1 << 12, 0)
    return ((x + 0.0).to(tl.int32, bitcast=True) + half_a_step).to(tl.float32, bitcast=True)


@triton.jit
def _dealt(x: tl.tensor, HANDS: tl.constexpr) -> tl.tensor:
    """Reorders the columns into HANDS groups, side by side. Column j goes to group `j % HANDS`."""
    hands = tl.reshape(x, (x.shape[0], x.shape[1] // HANDS, HANDS))
    return tl.reshape(tl.permute(hands, (0, 2, 1)), x.shape)


@triton.jit
def _operand(
    array: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    A: tl.constexpr,
    M: tl.constexpr,
    SHUFFLES: tl.constexpr,
) -> tl.tensor:
    """Loads the [outer, inner] tile that starts at these indices. The inner axis is contracted.

    Tensor cores need TF32 with its inner axis contiguous. A plain transposition would send 16 of
    a warp's stores to one bank of shared memory. With `SHUFFLES`, each thread loads four adjacent
    inner indices and stores them as one vector, and `_dealt(..., 4)` reorders the outer axis.
    """
    outer = outer + tl.arange(0, A.tile)[:, None]
    step = tl.arange(0, M.tile_k)[None, :]
    if SHUFFLES:
        step = step % (M.tile_k // 4) * 4 + step // (M.tile_k // 4)
    inner = inner + step
    pointers = array + outer * A.outer_stride + inner * A.inner_stride
    if A.size % A.tile == 0 and A.depth == M.tile_k * M.steps * M.splits:
        tile = tl.load(pointers)
    else:
        tile = tl.load(pointers, mask=(outer < A.size) & (inner < A.depth), other=0)
    if A.rounds:
        tile = nearest_tf32(tile)
    if SHUFFLES:
        tile = tl.trans(_dealt(tl.trans(_dealt(tile, M.tile_k // 4)), 4))
    return tile


@triton.jit
def matmul(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, M: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """Each program computes one tile of `a @ b`, over one part of the contraction.

    The output is [batch, split, m, n]: a long contraction is split over programs.
    """
    tile = program(M.huge) % (M.a.blocks * M.b.blocks)
    matrix = program(M.huge) // (M.a.blocks * M.b.blocks)
    # Neighbouring programs go down a band of rows before they go across, and so share L2.
    band_start = tile // (M.band * M.b.blocks) * M.band
    band = tl.minimum(M.a.blocks - band_start, M.band)
    row = (band_start + tile % (M.band * M.b.blocks) % band) * M.a.tile
    column = tile % (M.band * M.b.blocks) // band * M.b.tile

    left = a + strided(matrix // M.splits, M.a.batch)
    right = b + strided(matrix // M.splits, M.b.batch)
    total = tl.full((M.a.tile, M.b.tile), 0, DTYPE)
    for step in range(M.steps):
        inner = (matrix % M.splits * M.steps + step) * M.tile_k
        x = _operand(left, row, inner, M.a, M, False)
        y = tl.trans(_operand(right, column, inner, M.b, M, M.shuffles))
        if DTYPE.is_floating():
            total = tl.dot(x, y, total, input_precision=M.precision, out_dtype=DTYPE)
        else:
            total += tl.sum(x[:, :, None] * y[None, :, :], 1).to(DTYPE)
    if M.shuffles:
        total = _dealt(total, M.b.tile // 4)

    rows = row + tl.arange(0, M.a.tile)[:, None]
    columns = column + tl.arange(0, M.b.tile)[None, :]
    offsets = (matrix * M.m + rows) * M.n + columns
    store(out + offsets, total, (rows < M.m) & (columns < M.n))
