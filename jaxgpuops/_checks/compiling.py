"""Compiles for a GPU that need not be there: single kernels, and whole programs for an H100."""

import dataclasses
import functools
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from jaxgpuops._core import launch, ptx, table

ARCHITECTURES = (80, 90, 100)

# An H100 SXM, in the text form of XLA's GpuTargetConfigProto.
_H100_FIGURES = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=2048,
    thread_dim_limit_x=1024,
    thread_dim_limit_y=1024,
    thread_dim_limit_z=64,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=65_535,
    block_dim_limit_z=65_535,
    registers_per_core_limit=65_536,
    registers_per_block_limit=65_536,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_core=228 * 1024,
    l2_cache_size=50 * 2**20,
    device_memory_size=84_942_979_072,
    memory_bandwidth=3_352_320_000_000,
    cuda_compute_capability="{major: 9 feature_extension: ACCELERATED_FEATURES}",
)
_H100 = (
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info {major: 9 minor: 10} "
    f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in _H100_FIGURES.items())}}}"
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str
    registers: int
    spilled_bytes: int
    shared_bytes: int

    def widest(self, access: str) -> int:
        """The bytes in the widest global `"ld"` or `"st"`."""
        if access == "ld" and re.search(r"cp\.async\.(bulk|cg)", self.ptx):
            return 16
        found = re.findall(rf"{access}\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", self.ptx)
        return max((int(count or 1) * int(bits) // 8 for count, bits in found), default=0)


def launches(function: Callable[..., Any], *args: Any) -> list[launch.Record]:
    """The kernel launches of a function. The arguments may be `jax.ShapeDtypeStruct`s."""
    with table.use_implementation(table.INTERPRET), launch.recording() as records:
        jax.jit(lambda *arrays: function(*arrays)).lower(*args)
    return records


def compile_kernel(record: launch.Record, architecture: int) -> Kernel:
    """Compiles as jax-triton would, and assembles with the CUDA 12 ptxas that Triton ships."""
    import triton
    from triton.backends.compiler import GPUTarget

    from jaxgpuops._core import interpreter

    names = record.kernel.arg_names
    signature = dict.fromkeys(names, "constexpr")
    signature |= {name: interpreter.pointer_name(t.dtype) for name, t in record.arrays.items()}
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in record.arrays}
    source = triton.compiler.ASTSource(record.kernel, signature, record.constants, aligned)
    options = dict(ptx.COMPILER_OPTIONS, num_warps=record.warps, num_stages=record.stages)
    with launch.triton_lock, ptx.mended():
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    text = compiled.asm["ptx"]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(text)
        file.flush()
        target = f"sm_{architecture}{'a' * (architecture >= 90)}"
        command = [
            triton.knobs.nvidia.ptxas.path,
            "-v",
            "-arch",
            target,
            "-o",
            "/dev/null",
            file.name,
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers, spilled = (
        int(re.findall(p, report)[0]) for p in (r"(\d+) registers", r"(\d+) bytes spill")
    )
    return Kernel(compiled.name, text, registers, spilled, compiled.metadata.shared)


@functools.cache
def _h100s() -> Sequence[Any]:
    jax.devices()  # loads the CUDA plugin
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology="1x1x8"
    ).devices


def compile_for_h100s(
    function: Callable[..., Any],
    args: Sequence[Any],
    specs: Sequence[jax.P] | None = None,
    axis_type: Any = jax.sharding.AxisType.Auto,
) -> Any:
    """XLA's compiled program for one H100; or with `specs`, for eight along the mesh axis "x"."""
    mesh = jax.sharding.Mesh(np.array(_h100s()[: 8 if specs else 1]), ("x",), (axis_type,))
    placed = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, spec))
        for a, spec in zip(args, specs or [jax.P()] * len(args))
    ]
    with jax.set_mesh(mesh):
        return jax.jit(function).lower(*placed).compile()
