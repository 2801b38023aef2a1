"""The row reduction under softmax, logsumexp and cross-entropy, on either backend.

A sweep gathers statistics from each row, merges those of its parts, and emits a new row. A
`Formula` says what is gathered and emitted; the engine knows none by name.
"""

from typing import NamedTuple

from jaxgpuops._core import axes
from jaxgpuops._engines.rows import reference
from jaxgpuops._engines.rows.jobs import Sweep
from jaxgpuops._engines.rows.shards import CLASSES
from jaxgpuops.extend import LazyModule, declare_settings

declare_settings("rows", "resident", "tile", "held", "body_from", "lanes")
declare_settings("chunks", "tile", "held", "lag", "most_streamed", "most_turning")


class Backend(NamedTuple):
    sweep: Sweep
    on_gpu: bool  # which the interpreter stands in for


JNP = Backend(reference.sweep, on_gpu=False)
KERNELS = Backend(LazyModule("jaxgpuops._engines.rows.plans").sweep, on_gpu=True)


def terms(axis: int) -> tuple[str, str]:
    """The `axes` terms of an array with rows along `axis` (from the end), and of one per row."""
    inner = axes.spell("inner", -axis - 1)
    return f"... {CLASSES} {inner}", f"... {inner}"
