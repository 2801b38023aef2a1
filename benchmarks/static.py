"""What a workload compiles to for an H100. It needs no GPU, and gives no timings."""

import math
import re
from typing import Any

from benchmarks import programs
from benchmarks.workloads import DETERMINISTIC, Workload
from jaxgpuops._checks import compiling

_FREE = ("bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple", "while")
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)$")


def _bytes(type_: str) -> int:
    arrays = re.findall(r"(pred|[a-z]+(\d+))\[([\d,]*)\]", type_)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for _, bits, sizes in arrays
    )


def kernels(program: Any) -> list[tuple[str, int]]:
    """Each kernel outside loops, with the bytes in its operands and results."""
    text = program.as_text()
    sizes, found = {}, []
    for line in text[text.index("\nENTRY") :].splitlines():
        if match := _INSTRUCTION.match(line):
            name, type_, opcode, operands, rest = match.groups()
            sizes[name] = _bytes(type_)
            if opcode not in _FREE:
                label = "triton" if "triton_kernel_call" in rest else re.sub(r"[%.\d]", "", name)
                found.append(
                    (label, sizes[name] + sum(sizes[o] for o in re.findall(r"%[\w.-]+", operands)))
                )
    return found


def row(workload: Workload) -> dict[str, Any]:
    types = programs.types(workload)
    found: dict[str, Any] = {"least_bytes": programs.least_bytes(workload), "programs": {}}
    for name, function in ({"ours": workload.ours} | workload.stock).items():
        if name != DETERMINISTIC:
            program = compiling.compile_for_h100s(programs.both_passes(workload, function), types)
            launched = kernels(program)
            found["programs"][name] = {
                "kernels": [label for label, _ in launched],
                "bytes": sum(size for _, size in launched),
                "temporary_bytes": program.memory_analysis().temp_size_in_bytes,
            }
    return found
