"""Readers for the segment walk, which decode a table's rows to floats as they load them.

A row holds plain integers, or 8-bit or 4-bit codes followed by a scale and a bias.
"""

import triton
import triton.language as tl

from ..segments import tiles
from ..segments.readers import Gathered, Inputs, Place, gather_row, started, weighted
from ..segments.reductions import State


@triton.jit
def load_word(start: tl.tensor, mask: tl.tensor, IS_ALIGNED: tl.constexpr) -> tl.tensor:
    """The four bytes from `start` on."""
    if IS_ALIGNED:
        word = tl.load(start.to(tl.pointer_type(tl.uint32)), mask=mask, other=0)
    else:
        word = tl.load(start, mask=mask, other=0).to(tl.uint32)
        for byte in tl.static_range(1, 4):
            word |= tl.load(start + byte, mask=mask, other=0).to(tl.uint32) << (8 * byte)
    return word


@triton.jit
def as_floats(codes: tl.tensor) -> tl.tensor:
    """Converts codes to float32 via the last bits of 2**23: several times faster than a cast."""
    return (codes.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0


@triton.jit
def low_half(word: tl.tensor) -> tl.tensor:
    """The float16 in a word's low 16 bits, as float32."""
    return word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _load_integers(
    inputs: Inputs, gathered: Gathered, place: Place, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    numbers = tl.load(inputs.data + gathered.offsets, mask=mask, other=0)
    return tl.where(mask, numbers.to(S.dtype), S.identity)


@triton.jit
def _load_bytes(
    inputs: Inputs, gathered: Gathered, place: Place, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    row = inputs.data + gathered.row.to(tl.int64) * (S.width + 8)
    codes = tl.load(row + place.column, mask=mask, other=0)
    scale = load_word(row + S.width, gathered.is_there, S.width % 4 == 0).to(
        tl.float32, bitcast=True
    )
    bias = load_word(row + S.width + 4, gathered.is_there, S.width % 4 == 0).to(
        tl.float32, bitcast=True
    )
    return tl.where(mask, as_floats(codes) * scale + bias, S.identity)


@triton.jit
def _load_nibbles(
    inputs: Inputs, gathered: Gathered, place: Place, mask: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    row = inputs.data + gathered.row.to(tl.int64) * (S.width // 2 + 4)
    pair = tiles.block(S) * (S.columns // 2) + tl.arange(0, S.columns // 2)[None, :]
    pairs = tl.load(row + pair, mask=gathered.is_there & (pair < S.width // 2), other=0)
    codes = tl.reshape(tl.join(pairs & 15, pairs >> 4), (S.workers, S.columns))
    both = load_word(row + S.width // 2, gathered.is_there, S.width % 8 == 0)
    return tl.where(mask, as_floats(codes) * low_half(both) + low_half(both >> 16), S.identity)


@triton.jit
def integers(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads a weighted row of integers as floats."""
    gathered = gather_row(inputs.gather_indices, place, S)
    value = weighted(_load_integers, inputs, gathered, place, empty, S)
    return started(value, gathered, empty, START, S)


@triton.jit
def eight_bits(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads a weighted row of 8-bit codes, which ends in a float32 scale and bias."""
    gathered = gather_row(inputs.gather_indices, place, S)
    return started(
        weighted(_load_bytes, inputs, gathered, place, empty, S), gathered, empty, START, S
    )


@triton.jit
def four_bits(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads a weighted row of 4-bit codes, which ends in a float16 scale and bias."""
    gathered = gather_row(inputs.gather_indices, place, S)
    value = weighted(_load_nibbles, inputs, gathered, place, empty, S)
    return started(value, gathered, empty, START, S)
