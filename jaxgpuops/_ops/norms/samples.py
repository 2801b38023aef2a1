"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgpuops._ops.norms import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((2, 4, 6, 40), np.float32)
    scale, bias = rng.standard_normal((2, 40), np.float32)

    def with_residual(x: Any, residual: Any, scale: Any) -> Any:
        return functions.rms_norm(x, scale, residual=residual)

    def with_silu(x: Any, scale: Any, bias: Any) -> Any:
        return functions.group_norm(x, 4, scale, bias, activation="silu")

    return {
        "rms_norm": (with_residual, [x, residual, scale]),
        "layer_norm": (functions.layer_norm, [x, scale, bias]),
        "group_norm": (with_silu, [x, scale, bias]),
    }
