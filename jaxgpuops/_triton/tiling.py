"""Integer arithmetic for launch plans: block sizes, warps, vector widths and strides."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MULTIPROCESSORS = 132  # of an H100; other GPUs are close enough for choosing a grid
VECTOR_BYTES = 16


def cdiv(a: int, b: int) -> int:
    """Returns `a / b`, rounded up."""
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    """Returns the smallest power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    """Returns the largest power of two that is at most `n`, or 1 if `n` is below 1."""
    return 1 << (max(n, 1).bit_length() - 1)


def vector(dtype: DTypeLike, *sizes: int) -> int:
    """Returns the most elements that fit one 16-byte load and that divide all of `sizes`."""
    return math.gcd(VECTOR_BYTES // jnp.dtype(dtype).itemsize, *sizes)


def block(size: int, limit: int) -> int:
    """A power of two up to `limit` that covers `size` in whole blocks with little waste."""
    width = min(ceil_pow2(size), floor_pow2(limit))
    while width > 32 and cdiv(size, width) * width > 1.2 * size:
        width //= 2
    return width


def warps_for(elements: int, per_thread: int, most: int = 16) -> int:
    """Returns the warps, a power of two up to `most`, that give each thread about `per_thread`.

    `elements` is the size of the tile. The number of warps is rounded down, but is at least 1.
    """
    return min(floor_pow2(elements // (32 * per_thread)), most)


def is_huge(*sizes: int) -> bool:
    """Whether offsets need 64 bits. The margin is for a tile's masked elements past the end."""
    return max(sizes) >= 2**31 - 2**24


def like(array: Any, dtype: DTypeLike | None = None) -> jax.ShapeDtypeStruct:
    """Returns a `launch` output with the shape of `array`, and its dtype unless one is given."""
    return jax.ShapeDtypeStruct(array.shape, array.dtype if dtype is None else dtype)


def strides(shape: Sequence[int], rank: int) -> list[int]:
    """Returns an array's row-major strides when broadcast to `rank` axes: 0 on a broadcast axis."""
    own = [math.prod(shape[i + 1 :]) * (size != 1) for i, size in enumerate(shape)]
    return [0] * (rank - len(shape)) + own


def collapse(
    shape: Sequence[int], layouts: Sequence[Sequence[int]]
) -> tuple[list[int], list[list[int]]]:
    """Drops axes of size 1, and merges neighbours that every array's strides treat as one.

    `layouts` has each array's strides over `shape`. Returns the new shape and the new strides.
    """
    sizes: list[int] = []
    columns: list[Sequence[int]] = []
    for size, *column in zip(shape, *layouts):
        if size == 1:
            continue
        if sizes and all(outer == inner * size for outer, inner in zip(columns[-1], column)):
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(column)
    return sizes, [[column[i] for column in columns] for i in range(len(layouts))]


def terms(shape: Sequence[int], layout: Sequence[int]) -> tuple[int, ...]:
    """Returns the constants with which `common.strided` turns a flat index into an offset.

    `layout` is the array's strides over `shape`. The result is a flat tuple of (divisor, modulus,
    stride) triples, and the offset is the sum of `index // divisor % modulus * stride` over them. A
    modulus of 0 means that none is taken.
    """
    sizes, (merged,) = collapse(shape, [layout])
    triples = [(math.prod(sizes[i + 1 :]), sizes[i] * (i > 0), s) for i, s in enumerate(merged)]
    return tuple(number for triple in triples if triple[2] for number in triple)
