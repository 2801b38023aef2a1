"""The backends of the sequence losses: the reference `JNP`, `CPU`, and Triton's `KERNELS`.

`CPU` runs the reference's functions. As JAX does not differentiate it, it need not clear the
padding, and the fused transducer can skip the cells that do not count.
"""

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
    is_differentiated: bool = False  # whether JAX may take derivatives of the pass's own code


JNP = Backend(rows.JNP.sweep, reference, on_gpu=False, is_differentiated=True)
CPU = Backend(rows.CPU.sweep, reference, on_gpu=False)
KERNELS = Backend(rows.KERNELS.sweep, LazyModule("jaxgpuops._ops.lattices.plans"), on_gpu=True)
