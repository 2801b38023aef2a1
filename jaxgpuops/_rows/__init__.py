"""The row reduction under softmax, logsumexp and cross-entropy, on either backend."""

from jaxgpuops._core import axes, table
from jaxgpuops._rows.reference import Sweep

kernel_sweep: Sweep = table.deferred("jaxgpuops._rows.plans:sweep")

CLASSES = "C"


def terms(axis: int) -> tuple[str, str]:
    """The `axes` terms of an array with rows along `axis` (from the end), and of one per row."""
    inner = axes.spell("inner", -axis - 1)
    return f"... {CLASSES} {inner}", f"... {inner}"
