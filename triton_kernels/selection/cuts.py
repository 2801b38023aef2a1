"""Kernels that search rows too long for registers for a cut. `ordering.py` says what a cut is.

Programs share a row in chunks. `weigh` adds up the weight at or above each of several keys or
values, the pivots, which narrows the cut down. `list_between` then lists the entries between two
pivots, and `finish` searches those alone. `S` is a `Chunks`.

An entry weighs 1, or `exp((x - row_max) * scale)` if those are given. It weighs 0 if an earlier
cut, the floor, drops it. The floor has a value in the place of its key.
"""

import triton
import triton.language as tl

from ..common import exp, program, put, widen
from .ordering import NOWHERE, bisect, comparable, cut_of_tile, keeps, key_of, or_lowest, weigh_tile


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
        mask &= keeps(widen(values), position, floor_key, floor_last)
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
    how = (
        of_row(floor_key, row),
        of_row(floor_last, row),
        of_row(row_max, row),
        of_row(scale, row),
    )
    tied_key = of_row(tied, row)
    bounds, sums = (), ()
    for i in tl.static_range(PIVOTS):
        bounds = bounds + (tl.load(pivots + row * PIVOTS + i),)
        sums = sums + (tl.zeros((1, S.tile), totals.dtype.element_ty),)
    for start in tl.range(
        first, tl.minimum(first + S.chunk, S.length), S.tile, num_stages=S.stages
    ):
        values, position, is_inside = load_tile(x, row, start, S)
        keys, weights = comparable(values, bounds[0]), _weights(values, position, is_inside, how, S)
        if tied is not None:
            keys = or_lowest(tl.where(keys > tied_key, NOWHERE, -position), keys >= tied_key)
        for i in tl.static_range(PIVOTS):
            sums = put(sums, i, tl.where(keys >= bounds[i], sums[i] + weights, sums[i]))
    for i in tl.static_range(PIVOTS):
        tl.store(totals + program(True) * PIVOTS + i, tl.sum(sums[i]))


@triton.jit
def list_kept(
    x: tl.tensor,
    cut_key: tl.tensor,
    cut_last: tl.tensor,
    offsets: tl.tensor,
    listed: tl.tensor,
    K: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Lists the K positions that a cut keeps in each row, ascending, from chunks' `offsets`."""
    row, first = locate(S)
    key, last, count = (
        tl.load(cut_key + row),
        tl.load(cut_last + row),
        tl.load(offsets + program(True)),
    )
    for start in tl.range(
        first, tl.minimum(first + S.chunk, S.length), S.tile, num_stages=S.stages
    ):
        values, position, is_inside = load_tile(x, row, start, S)
        is_kept = is_inside & keeps(key_of(values), position, key, last)
        found = tl.sum(is_kept.to(tl.int32))
        if found > 0:
            slot = count + tl.cumsum(is_kept.to(tl.int32), 1) - 1
            tl.store(listed + row * K + slot, position, is_kept)
        count += found


@triton.jit
def list_between(
    x: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    listed: tl.tensor,
    counts: tl.tensor,
    SLOTS: tl.constexpr,
    VECTOR: tl.constexpr,
    LOADS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Lists the positions of the few values from `low` to below `high`, and counts them.

    A chunk has an equal share of its row's `SLOTS`, and drops what does not fit. Each thread notes
    its finds as bits of one word, so that only the threads' counts need a scan.
    """
    ROOM: tl.constexpr = SLOTS // S.chunks
    THREADS: tl.constexpr = S.tile // (LOADS * VECTOR)
    row, first = locate(S)
    least, bound = tl.load(low + row), tl.load(high + row)
    slots = listed + row * SLOTS + first // S.chunk * ROOM
    own = tl.arange(0, THREADS) * VECTOR
    load, member = tl.arange(0, LOADS)[:, None, None], tl.arange(0, VECTOR)[None, None, :]
    count = 0
    for start in range(first, tl.minimum(first + S.chunk, S.length), S.tile):
        position = start + load * (THREADS * VECTOR) + own[None, :, None] + member
        values = widen(tl.load(x + row * S.length + position, position < S.length, float("nan")))
        is_found = (values >= least) & (values < bound)
        bits = tl.sum(tl.sum(tl.where(is_found, 1 << (load * VECTOR + member), 0), 2), 0)
        found = tl.sum(tl.sum(is_found.to(tl.int32), 2), 0)
        slot = count + tl.cumsum(found, 0) - found
        for _ in range(tl.max(found)):
            lowest = bits & -bits
            bit = ((lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) & 255) - 127
            at = start + bit // VECTOR * (THREADS * VECTOR) + own + bit % VECTOR
            tl.store(slots + slot, at, (bits != 0) & (slot < ROOM))
            bits, slot = bits ^ lowest, slot + 1
        count += tl.sum(found)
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
    """Finds a row's cut among the `S.tile` entries that `list_between` listed.

    `above` is the weight of the greater entries. If a list overflowed, it searches the whole row.
    """
    row = program(True) + tl.zeros((1, 1), tl.int64)
    how = (
        of_row(floor_key, row),
        of_row(floor_last, row),
        of_row(row_max, row),
        of_row(scale, row),
    )
    wanted, least = tl.load(target + row), key_of(tl.load(low + row).to(x.dtype.element_ty))
    ROOM: tl.constexpr = S.tile // S.chunks
    slot = tl.arange(0, S.tile)[None, :]
    count = tl.load(counts + row * S.chunks + slot // ROOM, slot < ROOM * S.chunks, 0)
    if tl.max(count) <= ROOM:
        is_listed = slot % ROOM < count
        position = tl.load(listed + row * S.tile + slot, is_listed, 0)
        values = tl.load(x + row * S.length + position, is_listed, S.worst)
        weights = _weights(values, position, is_listed, how, S)
        key, last = cut_of_tile(key_of(values), position, weights, wanted - tl.load(above + row))
        key = tl.maximum(key, least)
    else:
        source = (x, row, how, tl.zeros_like(wanted))
        most = key_of(tl.load(high + row).to(x.dtype.element_ty))
        key = bisect(_weigh_row, source, None, wanted, least, most, S)
        start = tl.zeros((1, 1), tl.int32)
        last = -bisect(_weigh_row, source, key, wanted, start - S.length, start, S)
    tl.store(cut_key + row, key)
    tl.store(cut_last + row, last)
