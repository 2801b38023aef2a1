"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxgpuops._ops.scans import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    rng = np.random.default_rng(0)
    u, gates = rng.uniform(0, 1, (2, 2, 4, 12)).astype(np.float32)
    B, C = rng.standard_normal((2, 2, 4, 8), np.float32)
    A = -rng.uniform(0, 2, (12, 8)).astype(np.float32)
    return {
        "linear_recurrence": (partial(functions.linear_recurrence, axis=1), [gates, u]),
        "segment_cumsum": (
            partial(functions.segment_cumsum, num_segments=3),
            [A, rng.integers(0, 3, 12, np.int32)],
        ),
        "selective_scan": (functions.selective_scan, [u, gates, A, B, C]),
    }
