"""The `reduction` argument that every loss takes."""

from typing import Literal

import jax
import jax.numpy as jnp

type Reduction = Literal["none", "sum", "mean"]
REDUCTIONS = ("none", "sum", "mean")


def takes_one_pass(reduction: str, *arrays: jax.Array) -> bool:
    """Whether a loss writes its gradient in the forward pass, for the backward rule to scale.

    In float16 that gradient would underflow before a loss scale in the cotangent could reach it.
    """
    return reduction != "none" and all(array.dtype != jnp.float16 for array in arrays)
