"""Chooses the backend and GPU architecture of a pass.

The choice is made at lowering, so one trace serves any platform.
"""

import functools
import warnings
from typing import Any

from jaxgpuops._core import convolutions, jax_private, toolchain
from jaxgpuops._core.table import CPU, INTERPRET, REFERENCE, TRITON, Backends, Target

_PLATFORM_BACKENDS: dict[str | None, str] = {"cuda": TRITON, "cpu": CPU}


@functools.cache
def warn_once(problem: str) -> None:
    """Warns that a GPU runs the jnp code instead of the kernels, once for each problem."""
    warnings.warn(f"jaxgpuops runs its jnp reference code on this GPU: {problem}", stacklevel=1)


def _architecture(context: Any) -> int | None:
    return toolchain.architecture_of(jax_private.lowering_device(context))


def kernel_problem(context: Any, is_asked_for: bool) -> str | None:
    """Returns why a program for CUDA cannot use the kernels, or None if it can.

    `is_asked_for` says whether the caller chose `implementation="triton"`.
    """
    if jax_private.has_symbolic_sizes(context):
        return "the kernels need concrete sizes. To export symbolic ones, use implementation='xla'."
    if jax_private.is_for_export(context) and not is_asked_for:
        return "an exported program should not depend on Triton. implementation='xla' says so."
    return toolchain.compiler_problem() or toolchain.architecture_problem(_architecture(context))


def choose(
    backends: Backends, implementation: str | None, context: Any, platform: str | None
) -> Target:
    """Returns a pass's target: by default its platform's own backend, or else the reference.

    If the kernels cannot run, an explicit `implementation` raises RuntimeError, and the default
    warns and takes the reference.
    """
    backend = implementation or _PLATFORM_BACKENDS.get(platform, REFERENCE)
    if backend not in (INTERPRET, *backends.entries):
        backend = REFERENCE
    if backend == CPU and jax_private.has_symbolic_sizes(context):  # it chooses by the sizes
        backend = REFERENCE
    problem = None
    if backend == INTERPRET:
        problem = toolchain.interpreter_problem()
    elif backend == TRITON and platform == "cuda":
        problem = kernel_problem(context, is_asked_for=implementation is not None)
    elif backend == TRITON:
        problem = (
            "the program is not being compiled for an NVIDIA GPU. Put the arrays on one, pass "
            "implementation='interpret' to run the kernels on the CPU, or leave it out."
        )
    if problem and implementation:
        raise RuntimeError(f"{backends.op}: cannot use implementation={backend!r}: {problem}")
    if problem:
        warn_once(problem)
        return Target(REFERENCE)
    architecture = _architecture(context)
    if architecture is None:
        return Target(backend)
    if backend != TRITON:
        return Target(backend, architecture)
    convolved = convolutions.stored_channels_last(jax_private.module_so_far(context), architecture)
    return Target(backend, architecture, convolved)
