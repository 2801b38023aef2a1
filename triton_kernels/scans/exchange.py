"""Moves values between the threads of a program, in plain Triton."""

import triton
import triton.language as tl


@triton.constexpr_function
def log2(n: int) -> int:
    """Returns the exponent of a power of two."""
    return n.bit_length() - 1


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    """Reinterprets 32-bit or 64-bit numbers as signed integers."""
    return x.to(tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)


@triton.jit
def swapped(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Returns `x[:, i ^ DISTANCE]` for each i, where `DISTANCE` is a power of two.

    Each element gets its pair's integer sum less itself. The compiler cancels the arithmetic, so
    inside a warp this is one shuffle.
    """
    pairs = tl.reshape(as_bits(x), (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    others = tl.sum(pairs, 2, keep_dims=True) - pairs
    return tl.reshape(others, x.shape).to(x.dtype, bitcast=True)


@triton.jit
def stack(parts: tl.tuple) -> tl.tensor:
    """Stacks a power of two of 2-D tensors along a new first axis."""
    shape: tl.constexpr = (parts[0].shape[0], parts[0].shape[1], len(parts))
    for _ in tl.static_range(log2(len(parts))):
        joined = ()
        for i in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
        parts = joined
    return tl.permute(tl.reshape(parts[0], shape), (2, 0, 1))


@triton.constexpr_function
def _in_halves(count: int, rows: int, columns: int) -> tuple[int, ...]:
    return (2,) * log2(count) + (rows, columns)


@triton.constexpr_function
def _first_to_last(rank: int) -> tuple[int, ...]:
    return (*range(1, rank), 0)


@triton.jit
def unstack(tile: tl.tensor) -> tl.tuple:
    """Returns the slices of a 3-D tensor along its first axis. It undoes `stack`.

    If that axis is not in registers yet, Triton moves it there, and spreads the threads over the
    last axis first.
    """
    parts = (tl.reshape(tile, _in_halves(tile.shape[0], tile.shape[1], tile.shape[2])),)
    for _ in tl.static_range(log2(tile.shape[0])):
        halves = ()
        for i in tl.static_range(len(parts)):
            first, second = tl.split(tl.permute(parts[i], _first_to_last(len(parts[i].shape))))
            halves += (first, second)
        parts = halves
    return parts


@triton.jit
def sum_and_scatter(parts: tl.tuple, STRIDE: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Sums each part over a group of threads, and leaves each thread with a different sum.

    The last axis is the threads, and a group is `LANES` of them that lie `STRIDE` apart. In item j
    of the result, the group's thread i has the sum of `parts[j * LANES + i]`. With fewer parts
    than lanes, it has that of `parts[i % len(parts)]`.

    This takes about one shuffle for each part, where `tl.sum` would take `log2(LANES)`.
    """
    thread = tl.arange(0, parts[0].shape[1])[None, :]
    for level in tl.static_range(log2(LANES)):
        is_upper = (thread & (STRIDE << level)) != 0
        merged = ()
        if len(parts) == 1:
            merged = (parts[0] + swapped(parts[0], STRIDE << level),)
        else:
            for i in tl.static_range(0, len(parts), 2):
                kept = tl.where(is_upper, parts[i + 1], parts[i])
                sent = tl.where(is_upper, parts[i], parts[i + 1])
                merged = merged + (kept + swapped(sent, STRIDE << level),)
        parts = merged
    return parts
