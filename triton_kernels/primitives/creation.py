"""The kernels of `arange` and `normal`, which compute each element from its position.

Each program writes `TILE` of the `SIZE` elements. `HUGE` says that positions need 64 bits.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import program, store


@triton.jit
def arange(
    start: tl.tensor,
    step: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Writes `out[i] = start + i * step`."""
    index = program(HUGE) * TILE + tl.arange(0, TILE)
    value = tl.load(start) + index.to(start.dtype.element_ty) * tl.load(step)
    store(out + index, value, index < SIZE)


@triton.jit
def _mix(a: tl.tensor, b: tl.tensor, ROTATION: tl.constexpr) -> tl.tuple:
    a += b
    return a, ((b << ROTATION) | (b >> (32 - ROTATION))) ^ a


@triton.jit
def _threefry(key: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011) of a 64-bit counter."""
    first, second = tl.load(key), tl.load(key + 1)
    keys = (first, second, first ^ second ^ 0x1BD11BDA)
    a, b = (index.to(tl.uint64) >> 32).to(tl.uint32) + first, index.to(tl.uint32) + second
    for group in tl.static_range(5):
        a, b = _mix(a, b, 17 if group % 2 else 13)
        a, b = _mix(a, b, 29 if group % 2 else 15)
        a, b = _mix(a, b, 16 if group % 2 else 26)
        a, b = _mix(a, b, 24 if group % 2 else 6)
        a, b = a + keys[(group + 1) % 3], b + keys[(group + 2) % 3] + (group + 1)
    return a, b


@triton.jit
def normal(
    key: tl.tensor,
    bits: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    HUGE: tl.constexpr,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    LOW: tl.constexpr,
    SPAN: tl.constexpr,
    ROOT_TWO: tl.constexpr,
) -> None:
    """Writes `sqrt(2) * erfinv(uniform)`, rounded to the output's type wherever JAX rounds.

    The random bits are read from `bits`, or if that is None, made from `key` with Threefry.
    """
    DTYPE: tl.constexpr = out.dtype.element_ty
    WIDE: tl.constexpr = tl.float64 if BITS == 64 else tl.float32
    index = program(HUGE) * TILE + tl.arange(0, TILE)
    if bits is not None:
        word = tl.load(bits + index, mask=index < SIZE, other=0)
    else:
        a, b = _threefry(key, index)
        if BITS == 64:
            word = (a.to(tl.uint64) << 32) | b.to(tl.uint64)
        else:
            word = (a ^ b) << (32 - BITS) >> (32 - BITS)
    fraction = (word >> (BITS - MANTISSA)).to(WIDE) * (1 / (1 << MANTISSA))
    uniform = (fraction * SPAN + LOW).to(DTYPE).to(WIDE)
    store(out + index, libdevice.erfinv(uniform).to(DTYPE).to(WIDE) * ROOT_TWO, index < SIZE)
