"""Kernels for `activation(gate) * up`, on an array whose rows hold the gate and then `up`.

They run the pointwise kernel's gated form with two pointers into that array. `parameter` is the
activation's own, such as elu's `alpha`, or None.
"""

import triton
import triton.language as tl

from ..pointwise.kernel import apply, gated, gated_backward


@triton.jit
def gated_halves(
    halves: tl.tensor,
    parameter: tl.tensor,
    y: tl.tensor,
    T: tl.constexpr,
    DTYPE: tl.constexpr,
    VALUE: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    """Writes `y = VALUE(gate) * up`."""
    apply((halves, halves + T.columns, parameter), (y,), T, DTYPE, gated, VALUE, GRADIENT)


@triton.jit
def gated_halves_backward(
    halves: tl.tensor,
    parameter: tl.tensor,
    dy: tl.tensor,
    d_halves: tl.tensor,
    T: tl.constexpr,
    DTYPE: tl.constexpr,
    VALUE: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    """Writes the gradients of the gate and of `up` into the two halves of `d_halves`."""
    inputs, outputs = (dy, halves, halves + T.columns, parameter), (d_halves, d_halves + T.columns)
    apply(inputs, outputs, T, DTYPE, gated_backward, VALUE, GRADIENT)
