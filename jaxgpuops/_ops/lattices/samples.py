"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxgpuops._ops.lattices import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    rng = np.random.default_rng(0)
    labels = rng.integers(1, 5, (2, 3), np.int32)

    def inputs(*shapes: tuple[int, ...]) -> list[Any]:
        return [*(rng.standard_normal(shape, np.float32) / 2 for shape in shapes), labels]

    return {
        "ctc_loss": (functions.ctc_loss, inputs((2, 7, 5))),
        "ctc_align": (functions.ctc_align, inputs((2, 7, 5))),
        "transducer_loss": (functions.transducer_loss, inputs((2, 4, 4, 5))),
        "linear_transducer_loss": (
            functions.linear_transducer_loss,
            inputs((2, 4, 16), (2, 4, 16), (16, 5)),
        ),
    }
