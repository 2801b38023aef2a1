"""The row reduction under softmax, logsumexp and cross-entropy, on either backend.

A sweep reduces each row to a few statistics, such as its maximum ("gathers" them), merges those of
the row's parts, and computes a new row from them ("emits" it). A `RowFormula` says what is gathered
and emitted; the engine knows no formula by name.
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
    """The sweep that a pass calls: the one in jnp, or the one in Triton."""

    sweep: Sweep
    on_gpu: bool  # also true when Triton's interpreter stands in for the GPU


JNP = Backend(reference.sweep, on_gpu=False)
KERNELS = Backend(LazyModule("jaxgpuops._engines.rows.plans").sweep, on_gpu=True)


def terms(axis: int) -> tuple[str, str]:
    """Returns the `axes` terms of an array of rows, and of an array with one value for each row.

    The rows run along `axis`, which counts from the end.
    """
    inner = axes.spell("inner", -axis - 1)
    return f"... {CLASSES} {inner}", f"... {inner}"
