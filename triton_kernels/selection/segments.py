"""Kernels that find the k greatest entries of each segment, whatever the segments' lengths.

The entries are sorted by segment, and stand under a pyramid: each level holds the maxima of the
blocks of the level below. A segment starts at the level where it fits one tile. On the way down,
its candidates are the members of the k blocks that it chose, and the entries at its two ends that
fill no whole block.
"""

import triton
import triton.language as tl

from ..common import program
from .top_k import take_best


@triton.jit
def segment_edges(ids: tl.tensor, edges: tl.tensor, ROWS: tl.constexpr, TILE: tl.constexpr) -> None:
    """Writes each segment's first row and its end to `[segments, 2]`, given the sorted ids."""
    row = program(True) * TILE + tl.arange(0, TILE)
    own = tl.load(ids + row, row < ROWS, -1)
    before = tl.load(ids + row - 1, (row > 0) & (row < ROWS), -1)
    after = tl.load(ids + row + 1, row + 1 < ROWS, -1)
    pair = edges + own.to(tl.int64) * 2
    tl.store(pair, row.to(tl.int32), (own >= 0) & (own != before))
    tl.store(pair + 1, row.to(tl.int32) + 1, (own >= 0) & (own != after))


@triton.jit
def _span(start: tl.tensor, end: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the range of the blocks of `size` entries that lie wholly in a range of entries."""
    return start // size + (start % size != 0).to(tl.int32), end // size


@triton.jit
def _candidates(
    start: tl.tensor, end: tl.tensor, chosen: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the ascending positions of a range's candidates, and which of them exist."""
    column = tl.arange(0, S.tile)[None, :]
    is_long, slot = end - start > S.tile, column // S.block - 1
    block = tl.load(chosen + slot, is_long & (slot >= 0) & (slot < S.k), 0)
    head, tail = _span(start, end, S.block)
    block = tl.where(slot < 0, head - 1, tl.where(slot < S.k, block, tail))
    position = tl.where(is_long, block * S.block + column % S.block, start + column)
    return position, (position >= start) & (position < end) & (~is_long | (slot <= S.k))


@triton.jit
def segment_select(
    x: tl.tensor,
    pyramid: tl.tensor,
    level_starts: tl.tensor,
    edges: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Runs `take_best` for each segment. `S` is a `Select`, whose rows are the segments."""
    segment = program(True) * S.tile_rows + tl.arange(0, S.tile_rows)[:, None]
    start = tl.load(edges + segment * 2, segment < S.rows, 0)
    end = tl.load(edges + segment * 2 + 1, segment < S.rows, 0)
    chosen = positions + segment * S.k
    if pyramid is not None:
        level, size, longest = 0, 1, tl.max(end - start)
        while longest // size > S.tile:
            level, size = level + 1, size * S.block
        while level > 0:
            first, last = _span(start, end, size)
            position, mask = _candidates(first, last, chosen, S)
            maxima = pyramid + tl.load(level_starts + level - 1)
            tl.debug_barrier()  # `chosen` is read before it is written,
            take_best(maxima, position, mask, segment, positions, None, S)
            tl.debug_barrier()  # and written before it is read again
            level, size = level - 1, size // S.block
    position, mask = _candidates(start, end, chosen, S)
    tl.debug_barrier()
    take_best(x, position, mask, segment, positions, values, S)
    if values is None:
        slot = tl.arange(0, S.slots)[None, :]
        tl.store(chosen + slot, -1, (segment < S.rows) & (slot >= end - start) & (slot < S.k))
