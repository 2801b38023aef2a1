"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgpuops._ops.pointwise_losses import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    pair = list(np.random.default_rng(0).uniform(0.1, 0.9, (2, 24, 40)).astype(np.float32))
    return {
        "squared_error": (functions.squared_error, pair),
        "l2_loss": (functions.l2_loss, pair),
        "binary_cross_entropy": (functions.binary_cross_entropy, pair),
        "multiclass_cross_entropy": (functions.multiclass_cross_entropy, pair),
        "sigmoid_binary_cross_entropy": (functions.sigmoid_binary_cross_entropy, pair),
    }
