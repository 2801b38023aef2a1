"""What the kernels of all norms share. `N` is a `jaxgpuops._ops.norms.norm.Norm`.

A set is the values that are normalised together: a row, or a group of an example's channels.
With `slope` the cotangent of the normalised values, a set's drift is the mean of `slope`, and its
stretch the mean of `slope * normed`. The input's gradient is
`(slope - drift - normed * stretch) / deviation`.

The mean of equal values must be that value exactly: their deviation is only `sqrt(epsilon)`, which
would magnify a rounding error. So wherever their sum may be rounded, the mean distance from a first
estimate of the mean is added to that estimate.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..rows.formulas import row_sum


class Moments(NamedTuple):
    """Of a part of a set."""

    count: tl.tensor
    mean: tl.tensor
    squares: tl.tensor  # the sum of the squared distances from that mean


@triton.jit
def read(array: tl.tensor, offsets: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """0 outside the mask, and for an array that is absent."""
    if array is None:
        return tl.full((1, 1), 0, DTYPE)
    else:
        return tl.load(array + offsets, mask=mask, other=0).to(DTYPE)


@triton.jit
def write(array: tl.tensor, offsets: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if array is not None:
        tl.store(array + offsets, value.to(array.dtype.element_ty), mask=mask)


@triton.jit
def factors(
    scale: tl.tensor, feature: tl.tensor, mask: tl.tensor, N: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if scale is None:
        return tl.full((1, 1), 1, DTYPE)
    elif N.scale_offset == 0:
        return read(scale, feature, mask, DTYPE)
    else:
        return read(scale, feature, mask, DTYPE) + N.scale_offset


@triton.constexpr_function
def sums_exactly(stored: tl.dtype, terms: int) -> bool:
    """Whether float32 holds every sum of up to `terms` copies of one value of dtype `stored`."""
    return terms * 2 ** (stored.fp_mantissa_width + 1) <= 2**24


@triton.jit
def estimated_mean(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Adding 0 rounds the quotient once for all its uses, where only some might fuse with it."""
    return total / count + 0.0


@triton.jit
def mean_of_exact_sum(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Corrects the GPU's division, which may be off by two units in the last place."""
    estimate = estimated_mean(total, count)
    return estimate + tl.fma(-estimate, count, total) / count


@triton.jit
def merged(parts: Moments, SUMS_EXACTLY: tl.constexpr) -> Moments:
    """From those of parts that lie along the columns, and are all 0 where there is no part."""
    count = row_sum(parts.count)
    total, divisor = row_sum(parts.count * parts.mean), tl.maximum(count, 1)
    if SUMS_EXACTLY:
        mean = mean_of_exact_sum(total, divisor)
    else:
        mean = estimated_mean(total, divisor)
        mean += row_sum(parts.count * (parts.mean - mean)) / divisor
    apart = parts.mean - mean
    return Moments(count, mean, row_sum(parts.squares + parts.count * apart * apart))


@triton.jit
def inverse_deviation(variance: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """NaN if the sum of squares has overflowed, where the formula would give 0."""
    return tl.where(variance < float("inf"), libdevice.rsqrt(variance + N.epsilon), float("nan"))
