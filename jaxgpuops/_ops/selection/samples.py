"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxgpuops._ops.selection import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    rng = np.random.default_rng(0)
    x, points = (
        rng.standard_normal((8, 40), np.float32),
        rng.standard_normal((2, 40, 3), np.float32),
    )
    ids = rng.integers(0, 5, 40).astype(np.int32)
    return {
        "top_k": (lambda x: functions.top_k(x, 3), [x]),
        "segment_top_k": (lambda x, ids: functions.segment_top_k(x, 3, ids, 5), [x[0], ids]),
        "nearest": (lambda q, p: functions.nearest(q, p, 3), [points[:, :8] + 0.1, points]),
        "farthest_points": (lambda p: functions.farthest_points(p, 4), [points]),
        "sample": (lambda x: functions.sample(jax.random.key(0), x, top_p=0.9), [x]),
    }
