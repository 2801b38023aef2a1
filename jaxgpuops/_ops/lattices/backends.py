"""The two sets of functions that the sequence losses' passes are written over."""

from typing import Any, NamedTuple

from jaxgpuops._engines import rows
from jaxgpuops._engines.rows.jobs import Sweep
from jaxgpuops._ops.lattices import reference
from jaxgpuops.extend import LazyModule, declare_settings

declare_settings("lattice", "states", "unroll", "warps", "tile")
declare_settings("joint", "tile", "block")
declare_settings("joint_gradient", "tile", "warps", "programs")


class Backend(NamedTuple):
    """The row engine's sweep, and the module with the lattices: `reference` or `plans`."""

    sweep: Sweep
    lattices: Any
    on_gpu: bool  # also true when Triton's interpreter stands in for the GPU


JNP = Backend(rows.JNP.sweep, reference, on_gpu=False)
KERNELS = Backend(rows.KERNELS.sweep, LazyModule("jaxgpuops._ops.lattices.plans"), on_gpu=True)
