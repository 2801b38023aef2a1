"""What a worker that runs JAX finds out about its device, and the environment that it starts in."""

import os
import shutil

import jax
import jax.numpy as jnp

from benchmarks.store import Row
from jaxgpuops._core import toolchain

# One process at a time takes nearly all of the GPU's memory, in one piece.
EXCLUSIVE = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
    "XLA_CLIENT_MEM_FRACTION": "0.9",
    # On a CPU, page faults on fresh buffers would dominate. These make glibc keep freed memory.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
}
# JAX's usual allocator keeps what it has once taken, and this one gives it back to the driver.
RELEASING = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}


def environment(settings: dict[str, str]) -> dict[str, str]:
    """Returns this process's environment with one GPU visible, and no other memory settings."""
    memory = ("XLA_PYTHON_CLIENT_", "XLA_CLIENT_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(memory)}
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    shared = {"CUDA_VISIBLE_DEVICES": first, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    return kept | shared | settings


def probe() -> None:
    """Raises an error if an earlier fault has spoiled this process's CUDA context."""
    (jnp.ones(8) + 1).block_until_ready()


def describe() -> Row:
    """Returns the device's name and usable memory, and why the kernels cannot run if that is so."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        is_overlooked = shutil.which("nvidia-smi") and os.environ.get("JAX_PLATFORMS") != "cpu"
        problem = f"JAX sees no GPU. {toolchain.INSTALL} JAX_PLATFORMS=cpu measures the CPU."
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        return {"kind": "cpu", "memory": memory, "problem": problem if is_overlooked else None}
    architecture = toolchain.architecture_of(device)
    problem = toolchain.compiler_problem() or toolchain.architecture_problem(architecture)
    memory = device.memory_stats()["bytes_limit"]
    return {"kind": device.device_kind, "memory": memory, "problem": problem}
