"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgpuops._ops.softmax import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    x = np.random.default_rng(0).standard_normal((24, 40), np.float32)
    return {
        "softmax": (functions.softmax, [x]),
        "log_softmax": (functions.log_softmax, [x]),
        "logsumexp": (functions.logsumexp, [x]),
    }
