"""Kernels that search rows too long for registers for a cut. `ordering.py` says what a cut is.

Programs share a row in chunks. `weigh` adds up the weight at or above each of several keys, the
pivots, which narrows down the cut's key. `compact` then lists the entries between two keys, and
`finish` searches those alone. `S` is a `Chunks`.

An entry weighs 1, or `exp((x - row_max) * scale)` if those are given. It weighs 0 if an earlier
cut, the floor, drops it.
"""

import triton
import triton.language as tl

from ..common import exp, program, put, widen
from .ordering import NOWHERE, bisect, cut_of_tile, keeps, key_of, or_lowest, weigh_tile


@triton.jit
def locate(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's row, and the position at which its chunk starts."""
    return program(True) // S.chunks, tl.program_id(0) % S.chunks * S.chunk


@triton.jit
def load_tile(x: tl.tensor, row: tl.tensor, start: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns `[1, S.tile]` entries of a row, their positions, and which of them are inside it."""
    position = start + tl.arange(0, S.tile)[None, :]
    is_inside = position < S.length
    return tl.load(x + row * S.length + position, is_inside, S.worst), position, is_inside


@triton.jit
def of_row(array: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Returns `array[row]`, or 0 if there is no such array."""
    if array is None:
        return 0
    else:
        return tl.load(array + row)


@triton.jit
def _weights(
    values: tl.tensor, position: tl.tensor, mask: tl.tensor, how: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    floor_key, floor_last, row_max, scale = how
    if S.has_floor:
        mask &= keeps(key_of(values), position, floor_key, floor_last)
    if S.by_mass:
        return tl.where(mask, exp((widen(values) - row_max) * scale), 0)
    else:
        return mask.to(tl.int32)


@triton.jit
def weigh(
    x: tl.tensor,
    pivots: tl.tensor,
    tied: tl.tensor,
    floor_key: tl.tensor,
    floor_last: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    totals: tl.tensor,
    PIVOTS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Writes `[rows, chunks, PIVOTS]`: the weight of each chunk's entries at or above each pivot.

    With the key `tied`, a pivot is minus a position, and stands for the cut at that tie.
    """
    row, first = locate(S)
    how = (of_row(floor_key, row), of_row(floor_last, row), of_row(row_max, row), of_row(scale, row))
    tied_key = of_row(tied, row)
    bounds, sums = (), ()
    for i in tl.static_range(PIVOTS):
        bounds = bounds + (tl.load(pivots + row * PIVOTS + i),)
        sums = sums + (tl.zeros((1, S.tile), totals.dtype.element_ty),)
    for start in tl.range(first, tl.minimum(first + S.chunk, S.length), S.tile, num_stages=S.stages):
        values, position, is_inside = load_tile(x, row, start, S)
        keys, weights = key_of(values), _weights(values, position, is_inside, how, S)
        if tied is not None:
            keys = or_lowest(tl.where(keys > tied_key, NOWHERE, -position), keys >= tied_key)
        for i in tl.static_range(PIVOTS):
            sums = put(sums, i, tl.where(keys >= bounds[i], sums[i] + weights, sums[i]))
    for i in tl.static_range(PIVOTS):
        tl.store(totals + program(True) * PIVOTS + i, tl.sum(sums[i]))


@triton.jit
def compact(
    x: tl.tensor,
    low: tl.tensor,
    last: tl.tensor,
    high: tl.tensor,
    offsets: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    SLOTS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Lists, in `[rows, SLOTS]`, the positions that the cut `(low, last)` keeps, up to key `high`.

    A chunk's list starts at its entry of `offsets`. Without those it has an equal share of the
    slots, drops what does not fit, and writes how many it found to `counts`.
    """
    row, first = locate(S)
    low_key, last_tie, high_key = tl.load(low + row), of_row(last, row), of_row(high, row)
    ROOM: tl.constexpr = SLOTS // S.chunks if offsets is None else SLOTS
    if offsets is None:
        slots = listed + row * SLOTS + first // S.chunk * ROOM
    else:
        slots = listed + row * SLOTS + tl.load(offsets + program(True))
    count = 0
    for start in tl.range(first, tl.minimum(first + S.chunk, S.length), S.tile, num_stages=S.stages):
        values, position, is_listed = load_tile(x, row, start, S)
        keys = key_of(values)
        if last is None:
            is_listed &= (keys >= low_key) & (keys <= high_key)
        else:
            is_listed &= keeps(keys, position, low_key, last_tie)
        found = tl.sum(is_listed.to(tl.int32))
        if found > 0:
            slot = count + tl.cumsum(is_listed.to(tl.int32), 1) - 1
            tl.store(slots + slot, position, is_listed & (slot < ROOM))
        count += found
    if counts is not None:
        tl.store(counts + program(True), count)


@triton.jit
def _weigh_row(source: tl.tuple, key: tl.tensor, last: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Like `weigh_tile`, but reads the whole row."""
    x, row, how, zero = source
    total = zero
    for start in range(0, S.length, S.tile):
        values, position, is_inside = load_tile(x, row, start, S)
        weights = _weights(values, position, is_inside, how, S)
        total += weigh_tile((key_of(values), position, weights), key, last)
    return total


@triton.jit
def finish(
    x: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    above: tl.tensor,
    target: tl.tensor,
    floor_key: tl.tensor,
    floor_last: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    cut_key: tl.tensor,
    cut_last: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Finds a row's cut among the `S.tile` entries that `compact` listed from `low` to `high`.

    `above` is the weight of the greater entries. If a list overflowed, it searches the whole row.
    """
    row = program(True) + tl.zeros((1, 1), tl.int64)
    how = (of_row(floor_key, row), of_row(floor_last, row), of_row(row_max, row), of_row(scale, row))
    wanted = tl.load(target + row)
    ROOM: tl.constexpr = S.tile // S.chunks
    slot = tl.arange(0, S.tile)[None, :]
    count = tl.load(counts + row * S.chunks + slot // ROOM, slot < ROOM * S.chunks, 0)
    if tl.max(count) <= ROOM:
        is_listed = slot % ROOM < count
        position = tl.load(listed + row * S.tile + slot, is_listed, 0)
        values = tl.load(x + row * S.length + position, is_listed, S.worst)
        weights = _weights(values, position, is_listed, how, S)
        key, last = cut_of_tile(key_of(values), position, weights, wanted - tl.load(above + row))
        key = tl.maximum(key, tl.load(low + row))
    else:
        source = (x, row, how, tl.zeros_like(wanted))
        key = bisect(_weigh_row, source, None, wanted, tl.load(low + row), tl.load(high + row), S)
        start = tl.zeros((1, 1), tl.int32)
        last = -bisect(_weigh_row, source, key, wanted, start - S.length, start, S)
    tl.store(cut_key + row, key)
    tl.store(cut_last + row, last)
