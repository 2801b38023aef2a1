"""Rounds stochastically to half precision, with the same bits as the engine's `rounding.py`."""

import triton
import triton.language as tl

from ..common import is_finite
from . import noise

_mixed, _dithered = triton.jit(noise.mixed), triton.jit(noise.dithered)


@triton.jit
def load_seed(seed: tl.tensor) -> tl.tuple:
    """Loads the random word and the first row's number, as `rounded` takes them."""
    return tl.load(seed), tl.load(seed + 1)


@triton.jit
def rounded(
    value: tl.tensor, seed: tl.tuple, row: tl.tensor, column: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Rounds stochastically to a float32 that the half-precision `DTYPE` holds exactly.

    `seed` is a random word and the number of the first row of this part of the table.
    """
    lifted = value
    if tl.float16 == DTYPE:
        lift = tl.where(tl.abs(value) < 2.0**-14, tl.where(value < 0, -(2.0**-14), 2.0**-14), 0.0)
        lifted = value + lift
    bits = _dithered(
        lifted.to(tl.uint32, bitcast=True),
        _mixed(seed[0] ^ (seed[1] + row.to(tl.uint32))),
        _mixed(column.to(tl.uint32)),
        13 if tl.float16 == DTYPE else 16,
    )
    chosen = bits.to(tl.float32, bitcast=True)
    if tl.float16 == DTYPE:
        chosen -= lift
    return tl.where(is_finite(value), chosen, value)
