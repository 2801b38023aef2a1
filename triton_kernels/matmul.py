"""A batched matrix product on tensor cores. `M` is a `jaxgpuops.primitives.plans.Product`."""

import triton
import triton.language as tl

from .common import program, store, strided


@triton.jit
def _operand(
    array: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    A: tl.constexpr,
    M: tl.constexpr,
) -> tl.tensor:
    """The [outer, inner] tile at a corner, where inner is the contracted axis."""
    outer = outer + tl.arange(0, A.tile)[:, None]
    inner = inner + tl.arange(0, M.tile_k)[None, :]
    pointers = array + outer * A.outer_stride + inner * A.inner_stride
    if A.size % A.tile == 0 and M.k % (M.tile_k * M.steps) == 0:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask=(outer < A.size) & (inner < M.k), other=0)


@triton.jit
def matmul(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, M: tl.constexpr, DTYPE: tl.constexpr
) -> None:
    """The output is [batch, split, m, n]: a long contraction is split over programs."""
    tile = program(M.huge) % (M.a.blocks * M.b.blocks)
    matrix = program(M.huge) // (M.a.blocks * M.b.blocks)
    # Neighbouring programs go down a band of rows before they go across, and so share L2.
    band_start = tile // (M.band * M.b.blocks) * M.band
    band = tl.minimum(M.a.blocks - band_start, M.band)
    row = (band_start + tile % (M.band * M.b.blocks) % band) * M.a.tile
    column = tile % (M.band * M.b.blocks) // band * M.b.tile

    left, right = (
        a + strided(matrix // M.splits, M.a.batch),
        b + strided(matrix // M.splits, M.b.batch),
    )
    total = tl.zeros((M.a.tile, M.b.tile), DTYPE)
    for step in range(M.steps):
        inner = (matrix % M.splits * M.steps + step) * M.tile_k
        x, y = _operand(left, row, inner, M.a, M), tl.trans(_operand(right, column, inner, M.b, M))
        if DTYPE.is_floating():
            total = tl.dot(x, y, total, input_precision=M.precision, out_dtype=DTYPE)
        else:
            total += tl.sum(x[:, :, None] * y[None, :, :], 1).to(DTYPE)

    rows = row + tl.arange(0, M.a.tile)[:, None]
    columns = column + tl.arange(0, M.b.tile)[None, :]
    offsets = (matrix * M.a.size + rows) * M.b.size + columns
    store(out + offsets, total, (rows < M.a.size) & (columns < M.b.size))
