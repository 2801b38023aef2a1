"""Arithmetic for launch plans."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

MULTIPROCESSORS = 132  # of an H100; other GPUs are close enough for choosing a grid
VECTOR_BYTES = 16


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def ceil_pow2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def floor_pow2(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def vector(dtype: DTypeLike, *sizes: int) -> int:
    """The most elements per load that divide all of `sizes`."""
    return math.gcd(VECTOR_BYTES // jnp.dtype(dtype).itemsize, *sizes)


def block(size: int, limit: int) -> int:
    """A power of two up to `limit` that covers `size` in whole blocks with little waste."""
    width = min(ceil_pow2(size), floor_pow2(limit))
    while width > 32 and cdiv(size, width) * width > 1.2 * size:
        width //= 2
    return width


def warps_for(elements: int, per_thread: int, most: int = 16) -> int:
    return min(floor_pow2(elements // (32 * per_thread)), most)


def is_huge(*sizes: int) -> bool:
    """Whether offsets need 64 bits. The margin is for masked lanes past the end."""
    return max(sizes) >= 2**31 - 2**24


def like(array: Any, dtype: DTypeLike | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype if dtype is None else dtype)
