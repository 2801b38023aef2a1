"""Kernels that find each row's k greatest entries without sorting the row.

Cut a row into blocks. Its k best entries lie in the k blocks with the best maxima, so one pass
over the row, `block_maxima`, leaves two small problems of the same kind. `select` solves one that
fits in registers. It lists its choice in the row's own order, so that ties still go to the lower
position at the next level. `order` puts the last level's choice best first.
"""

import triton
import triton.language as tl

from ..common import program, store, widen
from .ordering import (
    NOWHERE,
    bisect,
    first_maximum,
    greatest,
    key_of,
    key_range,
    or_lowest,
    weigh_tile,
)


@triton.jit
def block_maxima(x: tl.tensor, maxima: tl.tensor, S: tl.constexpr) -> None:
    """Writes the maximum of each `S.block` neighbours in a row. `S` is a `Blocks`."""
    index = program(S.is_huge) * S.tile_blocks + tl.arange(0, S.tile_blocks)
    is_inside = index < S.rows * S.blocks
    member = tl.arange(0, S.block)[None, :]
    if S.length % S.block == 0:
        pointers, mask = x + index[:, None] * S.block + member, is_inside[:, None]
    else:
        position = (index % S.blocks)[:, None] * S.block + member
        pointers = x + (index // S.blocks)[:, None] * S.length + position
        mask = is_inside[:, None] & (position < S.length)
    store(maxima + index, greatest(widen(tl.load(pointers, mask, S.worst)), 1), is_inside)


@triton.jit
def extract(keys: tl.tensor, position: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns `[rows, S.slots]` positions, best first, by taking the maximum `S.k` times."""
    slot = tl.arange(0, S.slots)[None, :]
    found = tl.full((S.tile_rows, S.slots), NOWHERE, tl.int32)
    keys, position = or_lowest(keys, mask), tl.where(mask, position, NOWHERE)
    for turn in range(S.k):
        _, first = first_maximum(keys, position)
        found = tl.where(slot == turn, first, found)
        is_left = position != first
        keys, position = or_lowest(keys, is_left), tl.where(is_left, position, NOWHERE)
    return tl.where(found == NOWHERE, -1, found)


@triton.jit
def choose(keys: tl.tensor, mask: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns which entries of a tile are among their row's K best, and numbers those in order."""
    keys = or_lowest(keys, mask)
    low, high = key_range(keys, mask)
    key = bisect(weigh_tile, (keys, 0, 1), None, K, low, high)
    is_above, is_tied = keys > key, (keys == key) & mask
    room = K - tl.sum(is_above.to(tl.int32), 1, keep_dims=True)
    both = tl.cumsum(tl.where(is_above, 1 << 16, is_tied.to(tl.int32)), 1)  # two counts in one scan
    ties = both & 0xFFFF
    return is_above | (is_tied & (ties <= room)), (both >> 16) + tl.minimum(ties, room) - 1


@triton.jit
def write_results(
    entries: tl.tensor,
    found: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    WORST: tl.constexpr,
) -> None:
    """Stores the positions `found` at `offset`, and their values from the row at `entries`."""
    tl.store(positions + offset, found, mask)
    tl.store(values + offset, tl.load(entries + found, mask & (found >= 0), WORST), mask)


@triton.jit
def take_best(
    entries: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    row: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes where the `S.k` best of the candidates `entries[position]` are.

    With `values` they come best first. Without, they come in the candidates' order.
    """
    keys = key_of(tl.load(entries + position, mask, 0))
    if values is None:
        is_taken, slot = choose(keys, mask, S.k)
        tl.store(positions + row * S.k + slot, position, is_taken)
    else:
        slot = tl.arange(0, S.slots)[None, :]
        found, is_inside = extract(keys, position, mask, S), (row < S.rows) & (slot < S.k)
        write_results(entries, found, row * S.k + slot, is_inside, positions, values, S.worst)


@triton.jit
def select(
    x: tl.tensor, blocks: tl.tensor, positions: tl.tensor, values: tl.tensor, S: tl.constexpr
) -> None:
    """Runs `take_best` on whole rows, or on their `S.k` chosen `blocks`. `S` is a `Select`."""
    row = program(S.is_huge) * S.tile_rows + tl.arange(0, S.tile_rows)[:, None]
    column = tl.arange(0, S.tile)[None, :]
    if blocks is None:
        position, mask = tl.broadcast_to(column, (S.tile_rows, S.tile)), row < S.rows
    else:
        mask = (row < S.rows) & (column < S.k * S.block)
        block = tl.load(blocks + row * S.k + column // S.block, mask, 0)
        position = block * S.block + column % S.block
    take_best(x + row * S.length, position, mask & (position < S.length), row, positions, values, S)


@triton.jit
def _chosen_keys(
    x: tl.tensor, chosen: tl.tensor, row: tl.tensor, slot: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    position = tl.load(chosen + row * S.k + slot, (row < S.rows) & (slot < S.k), -1)
    keys = key_of(tl.load(x + row * S.length + position, position >= 0, 0))
    return position, or_lowest(keys, position >= 0)


@triton.jit
def gather_keys(x: tl.tensor, chosen: tl.tensor, keys: tl.tensor, S: tl.constexpr) -> None:
    """Writes the keys of the entries at `chosen` side by side. `S` is an `Order`."""
    index = program(S.is_huge) * S.tile + tl.arange(0, S.tile)
    _, found = _chosen_keys(x, chosen, index // S.k, index % S.k, S)
    tl.store(keys + index, found, index < S.rows * S.k)


@triton.jit
def order(
    x: tl.tensor,
    chosen: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    values: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Puts each row's `chosen` entries best first, by counting the entries that beat each one.

    A program ranks `S.tile` entries of a row. It needs `keys` only if there are others.
    """
    PARTS: tl.constexpr = (S.k + S.tile - 1) // S.tile
    row = program(S.is_huge) // PARTS * S.tile_rows + tl.arange(0, S.tile_rows)[:, None]
    first = tl.program_id(0) % PARTS * S.tile
    slot = first + tl.arange(0, S.tile)[None, :]
    found, own = _chosen_keys(x, chosen, row, slot, S)
    ours, theirs = own[:, :, None], own[:, None, :]
    beaten = tl.where(slot[:, None, :] < slot[:, :, None], theirs >= ours, theirs > ours)
    beaten = beaten.to(tl.int32)
    if keys is not None:
        for start in range(0, first, S.tile):
            earlier = tl.load(keys + row * S.k + start + tl.arange(0, S.tile)[None, :])
            beaten += (earlier[:, None, :] >= ours).to(tl.int32)
        for start in range(first + S.tile, S.k, S.tile):
            other = start + tl.arange(0, S.tile)[None, :]
            later = or_lowest(tl.load(keys + row * S.k + other, other < S.k, 0), other < S.k)
            beaten += (later[:, None, :] > ours).to(tl.int32)
    offset, mask = row * S.k + tl.sum(beaten, 2), (row < S.rows) & (slot < S.k)
    write_results(x + row * S.length, found, offset, mask, positions, values, S.worst)


@triton.jit
def place(
    values: tl.tensor,
    positions: tl.tensor,
    result: tl.tensor,
    COUNT: tl.constexpr,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Stores `[rows, K]` values at their distinct positions in rows of `LENGTH`, but not at -1."""
    index = program(True) * TILE + tl.arange(0, TILE)
    position = tl.load(positions + index, index < COUNT, -1)
    value = tl.load(values + index, position >= 0, 0)
    tl.store(result + index // K * LENGTH + position, value, position >= 0)
