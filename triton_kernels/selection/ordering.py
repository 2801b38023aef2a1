"""The order of all selection kernels, and the search for a threshold in it.

A value's key is an integer that sorts as the value does. Entries rank by key, and equal keys by
position, the lower first. A cut `(key, last)` keeps the entries with a greater key, and those with
that key up to the position `last`.

A tile is `[rows, entries]`, and what belongs to a whole row is `[rows, 1]`.
"""

import triton
import triton.language as tl

from ..common import widen

NOWHERE = tl.constexpr(2**31 - 1)  # a position after all others


@triton.jit
def key_of(x: tl.tensor) -> tl.tensor:
    """Returns int32 keys, or int64 for 64-bit values. NaN is greatest, and -0 equals 0."""
    BITS: tl.constexpr = x.dtype.primitive_bitwidth
    KEY: tl.constexpr = tl.int64 if BITS == 64 else tl.int32
    if x.dtype.is_floating():
        INFINITY: tl.constexpr = (1 << (BITS - 1)) - (1 << x.dtype.fp_mantissa_width)
        bits = x.to(tl.int16 if BITS == 16 else KEY, bitcast=True).to(KEY)
        size = bits & ((1 << (BITS - 1)) - 1)
        key = tl.where(size > INFINITY, INFINITY + 1, tl.where(bits < 0, -size, size))
    elif x.dtype.is_int_unsigned() and BITS >= 32:
        key = x.to(KEY, bitcast=True) ^ -(1 << (BITS - 1))
    else:
        key = x.to(KEY)
    return key


@triton.jit
def comparable(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Returns the keys of `x`; or if `bound` is a float, which saves their cost, its values."""
    if bound.dtype.is_floating():
        return widen(x)
    else:
        return key_of(x)


@triton.jit
def or_lowest(keys: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns `keys` where `mask` holds, and elsewhere the lowest integer of their type."""
    return tl.where(mask, keys, -(1 << (keys.dtype.primitive_bitwidth - 1)))


@triton.jit
def greatest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Returns the maximum along an axis. Unlike `tl.max`, it is NaN if any entry is."""
    best = tl.max(x, AXIS)
    if x.dtype.is_floating():
        size = tl.sum(tl.abs(x), AXIS)
        best = tl.where(size == size, best, size)
    return best


@triton.jit
def first_maximum(scores: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's greatest score, and the lowest position that has it."""
    best = tl.max(scores, 1, keep_dims=True)
    return best, tl.min(tl.where(scores == best, position, NOWHERE), 1, keep_dims=True)


@triton.jit
def keeps(keys: tl.tensor, position: tl.tensor, key: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Whether the cut `(key, last)` keeps each entry. If `last` is None it keeps all ties."""
    if last is None:
        return keys >= key
    else:
        return (keys > key) | ((keys == key) & (position <= last))


@triton.jit
def weigh_tile(
    tile: tl.tuple, key: tl.tensor, last: tl.tensor, S: tl.constexpr = None
) -> tl.tensor:
    """Returns the weight that a cut keeps of each row of a tile `(keys, position, weights)`."""
    keys, position, weights = tile
    return tl.sum(tl.where(keeps(keys, position, key, last), weights, 0), 1, keep_dims=True)


@triton.jit
def bisect(
    WEIGH: tl.constexpr,
    source: tl.tuple,
    tied: tl.tensor,
    target: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    S: tl.constexpr = None,
) -> tl.tensor:
    """Returns a threshold from `low` to `high` that keeps the least weight that reaches `target`.

    It is `low` if none does. `WEIGH(source, key, last, S)` gives the weight that a cut keeps. The
    threshold is a key; or if the key `tied` is given, minus the position of the last tie.
    """
    while tl.max((low < high).to(tl.int32)) > 0:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        if tied is None:
            weight = WEIGH(source, middle, None, S)
        else:
            weight = WEIGH(source, tied, -middle, S)
        is_open = low < high
        low = tl.where(is_open & (weight >= target), middle, low)
        high = tl.where(
            is_open & (weight > target), high, tl.where(weight < target, middle - 1, low)
        )
        high = tl.where(is_open, high, low)
    return low


@triton.jit
def key_range(keys: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's least and greatest key among those where `mask` holds."""
    high = tl.max(or_lowest(keys, mask), 1, keep_dims=True)
    return tl.min(tl.where(mask, keys, high), 1, keep_dims=True), high


@triton.jit
def cut_of_tile(
    keys: tl.tensor, position: tl.tensor, weights: tl.tensor, target: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the cut that keeps each row's fewest best entries whose weight reaches `target`."""
    tile = (keys, position, weights)
    low, high = key_range(keys, weights > 0)
    key = bisect(weigh_tile, tile, None, target, low, high)
    latest, earliest = key_range(-position, (keys == key) & (weights > 0))
    return key, -bisect(weigh_tile, tile, key, target, tl.maximum(latest, -NOWHERE), earliest)
