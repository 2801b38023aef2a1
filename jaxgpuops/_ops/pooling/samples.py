"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxgpuops._ops.pooling import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    rng = np.random.default_rng(0)
    image = rng.standard_normal((2, 6, 10, 8), np.float32)
    values, indices = (
        rng.standard_normal((24, 1), np.float32),
        rng.integers(0, 24, (24, 1), np.int32),
    )
    window: dict[str, Any] = dict(window_shape=(3, 3), strides=2, padding="SAME")
    return {
        "max_pool": (partial(functions.max_pool, **window), [image]),
        "avg_pool": (partial(functions.avg_pool, **window), [image]),
        "max_unpool": (partial(functions.max_unpool, output_shape=(24,)), [values, indices]),
    }
