"""Finds a function's kernels, and compiles them for a GPU that need not be there."""

import dataclasses
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxgpuops._core import table, toolchain
from jaxgpuops._triton import launch, ptx

ARCHITECTURES = (80, 90, 100)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A compiled kernel: its PTX, its machine code, and the registers and memory that it uses."""

    name: str
    ptx: str
    cubin: bytes
    registers: int
    spilled_bytes: int
    shared_bytes: int

    def widest(self, access: str) -> int:
        """Returns the bytes of the widest global load (`"ld"`) or store (`"st"`) in the PTX."""
        if access == "ld" and re.search(r"cp\.async\.(bulk|cg)", self.ptx):
            return 16
        found = re.findall(rf"{access}\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", self.ptx)
        return max((int(count or 1) * int(bits) // 8 for count, bits in found), default=0)


def launches(
    function: Callable[..., Any], *args: Any, architecture: int = 90
) -> list[launch.Record]:
    """Returns a function's kernel launches. The arguments may be `jax.ShapeDtypeStruct`s."""
    with table.use_implementation(table.INTERPRET), launch.recording(architecture) as records:
        jax.jit(lambda *arrays: function(*arrays)).lower(*args)
    return records


def compile_to_ptx(record: launch.Record, architecture: int) -> tuple[str, int]:
    """A launch's PTX and bytes of shared memory. Raises ValueError if the GPU has too few."""
    import triton

    from jaxgpuops._triton import interpreter

    names = record.kernel.arg_names
    signature = dict.fromkeys(names, "constexpr")
    signature |= {name: interpreter.pointer_name(t.dtype) for name, t in record.arrays.items()}
    aligned = {(names.index(name),): [["tt.divisibility", 16]] for name in record.arrays}
    source = triton.compiler.ASTSource(record.kernel, signature, record.constants, aligned)
    with launch.triton_lock:
        return ptx.compile_source(source, architecture, record.warps, record.stages)


def check_shared_memory(function: Callable[..., Any], *args: Any, architecture: int) -> None:
    """Raises ValueError if a kernel of a function needs more shared memory than a GPU has."""
    for record in launches(function, *args, architecture=architecture):
        compile_to_ptx(record, architecture)


def compile_kernel(record: launch.Record, architecture: int) -> Kernel:
    """Compiles as jax-triton would, and assembles with the oldest fitting ptxas of Triton's."""
    import triton

    text, shared_bytes = compile_to_ptx(record, architecture)
    tools = triton.knobs.nvidia
    assembler = tools.ptxas if toolchain.PTX_VERSIONS[architecture] <= 87 else tools.ptxas_blackwell
    with tempfile.TemporaryDirectory() as folder:
        given, made = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        given.write_text(text)
        target = f"sm_{architecture}{'a' * (architecture >= 90)}"
        command = [assembler.path, "-v", "-arch", target, "-o", made, given]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        cubin = made.read_bytes()
    registers, spilled = (
        int(re.findall(p, report)[0]) for p in (r"(\d+) registers", r"(\d+) bytes spill")
    )
    return Kernel(record.kernel.__name__, text, cubin, registers, spilled, shared_bytes)
