"""One small call of each op, for `python -m jaxgpuops`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxgpuops._engines.segments.locating import Segments
from jaxgpuops._ops.segments import functions


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((24, 40), np.float32), rng.integers(0, 24, 24, np.int32)
    public = inspect.getmembers(functions, inspect.isfunction)
    names = [name for name, _ in public if name.startswith("segment_")]
    found: dict[str, Any] = {
        name: (partial(getattr(functions, name), num_segments=24), [x, ids]) for name in names
    }
    found["check_bounds"] = lambda x, n: functions.segment_sum(x, lengths=n), [x, ids[:6] % 5]
    found["sort_segments"] = (
        lambda x, i: functions.segment_sum(x, Segments.from_ids(i, 24)),
        [x, ids],
    )
    found["check_order"] = lambda x, i: functions.segment_sum(x, i, 24, True), [x, np.sort(ids)]
    del found["segment_std"]  # the op is `segment_var`
    return found
