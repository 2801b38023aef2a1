"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxgpuops._ops.cross_entropy import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    rng = np.random.default_rng(0)
    logits, labels = rng.standard_normal((24, 40), np.float32), rng.integers(0, 40, 24, np.int32)
    return {"cross_entropy": (partial(functions.cross_entropy, reduction="mean"), [logits, labels])}
