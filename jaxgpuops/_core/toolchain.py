"""Whether the installed Triton stack can run the kernels, and what to do if it cannot."""

import functools
import importlib.metadata
import re

import jax

INSTALL = "From a jaxgpuops checkout, run: pip install '.[cuda13]' (or '.[cuda12]')."

# Lowest supported version, and the first unsupported one.
_SUPPORTED = {
    "triton": ("3.9", "3.10"),
    "jax-triton": ("0.4.1", "0.5"),
    "jax": ("0.11.2", "0.12"),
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
    if compute_capability() < 80:
        return "Triton needs a GPU of compute capability 8.0 or later."
    return None


def has_nvidia_gpu() -> bool:
    return "cuda" in jax.local_devices()[0].client.platform_version.lower()


def compute_capability() -> int:
    """That of this process's NVIDIA GPU (90 for 9.0). Without one, an H100's."""
    if has_nvidia_gpu():
        return int(jax.local_devices()[0].compute_capability.replace(".", ""))
    return 90
