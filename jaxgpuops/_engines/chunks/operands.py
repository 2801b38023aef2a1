"""The dtype of a fused linear layer's product, and the check of its bias."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import wide


def dtype_and_bias(
    op: str, kernel: jax.Array, bias: ArrayLike | None, *inputs: ArrayLike, name: str = "bias"
) -> tuple[Any, jax.Array | None]:
    """Returns the dtype for `inputs` and `kernel`, and the bias in the dtype of the whole sum.

    `name` is the bias's, for error messages.
    """
    dtype = arguments.promoted(op, *inputs, kernel)
    if bias is None:
        return dtype, None
    bias = arguments.as_bias(op, bias)
    arguments.same_shape(op, name, bias, kernel.shape[1:], "one value for each class of the kernel")
    # A float32 bias does not drag half-precision products up to float32.
    summed = arguments.promoted(op, *inputs, kernel, bias)
    return dtype if wide(dtype) == wide(summed) else summed, bias.astype(summed)
