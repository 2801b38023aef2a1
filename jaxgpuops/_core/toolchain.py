"""Whether the installed Triton stack can run the kernels, and what to do if it cannot."""

import functools
import importlib.metadata
import re
from typing import Any

import jax

INSTALL = "From a jaxgpuops checkout, run: pip install '.[cuda13]' (or '.[cuda12]')."

# Lowest supported version, and the first unsupported one.
_SUPPORTED = {
    "triton": ("3.9", "3.10"),
    "jax-triton": ("0.4.1", "0.5"),
    "jax": ("0.11.2", "0.13"),
}

# The architectures that the kernels serve (90 is sm_90), each with the PTX version to write for
# it. LLVM ends the process if a version is too old for the architecture, and CUDA 12's assembler
# refuses the newest, which Triton would choose.
PTX_VERSIONS = {80: 87, 86: 87, 87: 87, 89: 87, 90: 87, 100: 87, 103: 88, 110: 90, 120: 87, 121: 88}
# The most shared memory that one program may have on each, from CUDA's programming guide.
SHARED_MEMORY_BYTES = {
    **dict.fromkeys((86, 89, 120, 121), 99 * 1024),
    **dict.fromkeys((80, 87), 163 * 1024),
    **dict.fromkeys((90, 100, 103, 110), 227 * 1024),
}


def version(package: str) -> str | None:
    """The installed version of a distribution, if there is one."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:3]]


def _problem(package: str) -> str | None:
    low, high = _SUPPORTED[package]
    found = version(package)
    if found is None:
        return f"{package} is not installed."
    if not _numbers(low) <= _numbers(found) < _numbers(high):
        return f"{package} {found} is installed, but the kernels need >={low},<{high}."
    return None


@functools.cache
def interpreter_problem() -> str | None:
    """Why Triton's interpreter cannot run here, with the remedy; None if it can."""
    problem = _problem("triton")
    return problem and f"{problem} From a jaxgpuops checkout, run: pip install '.[interpret]'."


@functools.cache
def compiler_problem() -> str | None:
    """Why the kernels cannot be compiled for CUDA here, with the remedy; None if they can."""
    for package in _SUPPORTED:
        if problem := _problem(package):
            return f"{problem} {INSTALL}"
    return None


def architecture_problem(architecture: int | None) -> str | None:
    """Why the kernels cannot be compiled for an architecture; None if they can."""
    if architecture is None:
        return "the program is lowered without a GPU, so its architecture is not known."
    if architecture not in PTX_VERSIONS:
        served = ", ".join(f"sm_{number}" for number in PTX_VERSIONS)
        return f"the GPU is an sm_{architecture}, and the kernels serve {served}."
    return None


def architecture_of(device: Any) -> int | None:
    """Returns a device's architecture: 90 for compute capability 9.0, None if no NVIDIA GPU."""
    found = re.fullmatch(r"(\d+)\.(\d)[af]?", getattr(device, "compute_capability", ""))
    return int(found[1] + found[2]) if found else None


def has_nvidia_gpu() -> bool:
    """Whether JAX's first local device is an NVIDIA GPU."""
    return architecture_of(jax.local_devices()[0]) is not None
