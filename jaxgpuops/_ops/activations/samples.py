"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxgpuops._ops.activations import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    x, up = np.random.default_rng(0).standard_normal((2, 24, 40), np.float32)
    return {
        "elu": (functions.elu, [x]),
        "gelu": (functions.gelu, [x]),
        "leaky_relu": (functions.leaky_relu, [x]),
        "relu": (functions.relu, [x]),
        "sigmoid": (functions.sigmoid, [x]),
        "silu": (functions.silu, [x]),
        "softplus": (functions.softplus, [x]),
        "tanh": (functions.tanh, [x]),
        "exact_gelu": (partial(functions.gelu, approximate=False), [x]),
        "gated": (functions.gated, [x, up]),
        "gated_halves": (functions.gated, [x]),
    }
