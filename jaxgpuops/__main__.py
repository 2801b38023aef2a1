"""`python -m jaxgpuops` prints which backend runs on this machine and why, and checks every op."""

import platform
import sys

import jax

import jaxgpuops
from jaxgpuops._checks import properties
from jaxgpuops._checks.samples import samples
from jaxgpuops._core import toolchain
from jaxgpuops._core.table import INTERPRET, TRITON


def main() -> int:
    """Prints the report, and returns the exit status: 1 if an op disagrees with its reference."""
    print(f"jaxgpuops {jaxgpuops.__version__} on Python {platform.python_version()}")
    for package in ("jax", "jaxlib", "jax-triton", "triton"):
        print(f"{package} {toolchain.version(package) or 'is not installed'}")
    print("Devices:", ", ".join(device.device_kind for device in jax.local_devices()))

    reason = toolchain.compiler_problem()
    if not toolchain.has_nvidia_gpu():
        reason = f"JAX sees no NVIDIA GPU. If there is one: {toolchain.INSTALL}"
    implementations: list[str | None] = [None if reason else TRITON]
    if reason is None:
        print("Backend: Triton kernels, because JAX sees an NVIDIA GPU and the versions fit.")
    else:
        print(f"Backend: the jnp reference, because {reason}")
        if problem := toolchain.interpreter_problem():
            print(f"The kernels are not checked, because {problem}")
        else:
            implementations.append(INTERPRET)

    names = " and ".join(name or "the default" for name in implementations)
    print(f"Checking values and gradients of {names} against plain jnp:")
    failures, calls = 0, samples()
    for op, (function, args) in calls.items():
        try:
            with jax.default_matmul_precision("highest"):
                for implementation in implementations:
                    properties.gradients(function, args, implementation)
        except Exception as error:
            failures += 1
            print(f"  {op}: FAILED: {error}", flush=True)
        else:
            print(f"  {op}: ok", flush=True)
    print(f"{len(calls) - failures} of {len(calls)} ops agree.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
