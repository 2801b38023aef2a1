"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxgpuops._ops.primitives import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 24, 40)).astype(np.float32)
    of_one = ("abs", "cos", "exp", "negative", "sign", "sin", "square", "sum", "transpose")
    of_two = ("add", "divide", "multiply", "subtract")
    return {
        **{name: (getattr(functions, name), [x - y]) for name in of_one},
        **{name: (getattr(functions, name), [x, y]) for name in of_two},
        "rsqrt": (functions.rsqrt, [x]),
        "sqrt": (functions.sqrt, [x]),
        "arange": (partial(functions.arange, 2, 50, 3), []),
        "broadcast_to": (partial(functions.broadcast_to, shape=(3, 24, 40)), [x]),
        "full": (partial(functions.full, (24, 40)), [x[0, 0]]),
        "matmul": (functions.matmul, [x, y.T]),
        "normal": (partial(functions.normal, shape=(50,)), [jax.random.PRNGKey(0)]),
        "reshape": (partial(functions.reshape, shape=-1), [x]),
    }
