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

from ..common import strided
from ..rows.formulas import row_sum


class Moments(NamedTuple):
    """The statistics of a part of a set, from which the set's mean and variance are merged."""

    count: tl.tensor
    mean: tl.tensor
    squares: tl.tensor  # the sum of the squared distances from that mean


@triton.jit
def read(array: tl.tensor, offsets: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Loads from `array` as `DTYPE`. It gives 0 outside the mask, and if the array is None."""
    if array is None:
        return tl.full((1, 1), 0, DTYPE)
    else:
        return tl.load(array + offsets, mask=mask, other=0).to(DTYPE)


@triton.jit
def write(array: tl.tensor, offsets: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Stores `value` in the array's dtype, unless the array is None."""
    if array is not None:
        tl.store(array + offsets, value.to(array.dtype.element_ty), mask=mask)


@triton.jit
def row_start(example: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """Returns the offset of an example's row in a parameter, given its terms in `Examples`."""
    if TERMS is None:
        return 0
    else:
        return strided(example, TERMS)


@triton.jit
def factors(
    scale: tl.tensor, feature: tl.tensor, mask: tl.tensor, N: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns `scale + scale_offset` for the given features, or 1 if there is no scale."""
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
    """Returns `total / count`.

    Adding 0 rounds the quotient once for all its uses, where only some might fuse with it.
    """
    return total / count + 0.0


@triton.jit
def mean_of_exact_sum(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Returns `total / count`, corrected for a GPU's division, which may be off by 2 ulp."""
    estimate = estimated_mean(total, count)
    return estimate + tl.fma(-estimate, count, total) / count


@triton.jit
def merged(parts: Moments, SUMS_EXACTLY: tl.constexpr) -> Moments:
    """Merges the moments of parts that lie along the columns. An absent part is all 0."""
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
    """Returns `1 / sqrt(variance + epsilon)`, or NaN, not 0, if the variance has overflowed."""
    return tl.where(variance < float("inf"), libdevice.rsqrt(variance + N.epsilon), float("nan"))
