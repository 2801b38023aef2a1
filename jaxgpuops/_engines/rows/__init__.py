"""The row reduction under softmax, logsumexp and cross-entropy, on each backend.

A sweep reduces each row to a few statistics, such as its maximum ("gathers" them), merges those of
the row's parts, and computes a new row from them ("emits" it). A `RowFormula` says what is gathered
and emitted; the engine knows no formula by name.
"""

import functools
from typing import Any, NamedTuple

from jaxgpuops._core import axes
from jaxgpuops._engines.rows import reference
from jaxgpuops._engines.rows.jobs import Job, Stats, Sweep
from jaxgpuops._engines.rows.shards import CLASSES
from jaxgpuops.extend import LazyModule, declare_settings, define_op_over

# The launch settings of `plans.py`: for rows that one program holds, and for longer ones, which are
# cut into chunks.
declare_settings("rows", "resident", "tile", "held", "body_from", "lanes")
declare_settings("chunks", "tile", "held", "lag", "most_streamed", "most_turning")

# A CPU stores the exponentials of rows up to this long more slowly than it takes them twice.
_SHORT_ROW = 32


class Backend(NamedTuple):
    """The sweep that a pass calls: the reference's, the CPU's or the one in Triton."""

    sweep: Sweep
    on_gpu: bool  # also true when Triton's interpreter stands in for the GPU
    is_differentiated: bool = False  # whether JAX may take derivatives of the pass's own code


def _cpu_sweep(job: Job, stats: Stats | None = None, emits: bool = True) -> Any:
    """Runs the reference, and lets it skip work that no row needs."""
    is_short = job.x.shape[job.axis] <= _SHORT_ROW
    return reference.sweep(job.but(may_branch=True, recomputes=is_short), stats, emits)


JNP = Backend(reference.sweep, on_gpu=False, is_differentiated=True)
CPU = Backend(_cpu_sweep, on_gpu=False)
KERNELS = Backend(LazyModule("jaxgpuops._engines.rows.plans").sweep, on_gpu=True)
# Defines an op whose two passes take one of these backends as their first argument.
define_op = functools.partial(define_op_over, reference=JNP, kernels=KERNELS, cpu=CPU)


def terms(axis: int) -> tuple[str, str]:
    """Returns the `axes` terms of an array of rows, and of an array with one value for each row.

    The rows run along `axis`, which counts from the end.
    """
    inner = axes.numbered("inner", -axis - 1)
    return f"... {CLASSES} {inner}", f"... {inner}"
