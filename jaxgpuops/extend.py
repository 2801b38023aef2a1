"""Defines ops from your own Triton kernels, with the core that the built-in ops use."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxgpuops._core import toolchain
from jaxgpuops._core.definition import Saved
from jaxgpuops._core.lazy import LazyModule
from jaxgpuops._core.op import Op, define_op, define_op_over
from jaxgpuops._core.settings import declare_settings, setting, tuning
from jaxgpuops._core.table import INTERPRET, TRITON, register, table
from jaxgpuops._triton.launch import InPlace, architecture, launch

__all__ = [
    "InPlace",
    "LazyModule",
    "Op",
    "Saved",
    "architecture",
    "check",
    "declare_settings",
    "define_op",
    "define_op_over",
    "launch",
    "register",
    "setting",
    "table",
    "tuning",
]


def check(function: Callable[..., Any], *args: Any) -> list[str]:
    """Checks an op against its reference as the built-in ops are checked. It needs no GPU.

    The kernels run on the GPU if there is one, and in the interpreter in any case, which finds
    accesses out of bounds and outputs that are never written. The checks cover values,
    gradients, vmap, checkpoint, scan, second derivatives and meshes of the devices at hand, and
    that each kernel compiles for sm_80, sm_90 and sm_100 without spilling, and fits the
    shared memory of sm_89.

    Args:
      function: A function of arrays that calls the op and leaves `implementation` unset.
      *args: Small example arrays. Choose sizes that are not multiples of the kernels' blocks.

    Returns:
      The names of the checks that passed.

    Raises:
      AssertionError: For the first check that fails, with its name.
    """
    from jaxgpuops._checks import compiling, properties  # they would slow down `import jaxgpuops`

    arrays = [jnp.asarray(arg) for arg in args]
    if not compiling.launches(function, *arrays):
        raise AssertionError("check: the function launches no kernel. Call an op that has one.")
    kernels = TRITON if toolchain.has_nvidia_gpu() else INTERPRET
    plan: list[tuple[Any, str | None]] = [
        (properties.values, INTERPRET),
        (properties.gradients, INTERPRET),
        *[
            (basic, TRITON)
            for basic in (properties.values, properties.gradients)
            if kernels == TRITON
        ],
        (properties.gradients, None),
        (properties.vmap, kernels),
        (properties.checkpoint_and_scan, kernels),
        (properties.forward_mode, kernels),
        (properties.second_derivatives, kernels),
        (properties.sharded, kernels),
        (properties.sharded, None),
        (properties.compiles, TRITON),
    ]
    passed = []
    for run, implementation in plan:
        name = f"{run.__name__} ({implementation or 'default'})"
        try:
            run(function, arrays, implementation)
        except Exception as error:
            raise AssertionError(f"check: {name} failed: {error}") from error
        passed.append(name)
    return passed
