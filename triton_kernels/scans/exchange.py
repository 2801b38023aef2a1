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
    layers = ()
    for i in tl.static_range(len(parts)):
        layers = layers + (parts[i][None, :, :],)
    for _ in tl.static_range(log2(len(parts))):
        joined = ()
        for i in tl.static_range(0, len(layers), 2):
            both = tl.permute(tl.join(layers[i], layers[i + 1]), (3, 0, 1, 2))
            joined = joined + (tl.reshape(both, (2 * both.shape[1], both.shape[2], both.shape[3])),)
        layers = joined
    return layers[0]


@triton.jit
def unstack(tile: tl.tensor) -> tl.tuple:
    """Returns the slices of a 3-D tensor along its first axis. It undoes `stack`."""
    layers = (tile,)
    for _ in tl.static_range(log2(tile.shape[0])):
        halves = ()
        for i in tl.static_range(len(layers)):
            both = tl.reshape(layers[i], (2, layers[i].shape[0] // 2, tile.shape[1], tile.shape[2]))
            first, second = tl.split(tl.permute(both, (1, 2, 3, 0)))
            halves = halves + (first, second)
        layers = halves
    parts = ()
    for i in tl.static_range(len(layers)):
        parts = parts + (tl.reshape(layers[i], (tile.shape[1], tile.shape[2])),)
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
