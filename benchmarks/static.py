"""What a workload compiles to for an H100. It needs no GPU, and gives no timings.

A loop counts as its body times its trips, or once if XLA cannot tell how often it runs. A
conditional counts as the branch that moves most.
"""

import collections
import math
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import hlo, offline, programs, traffic
from benchmarks.harness import recipes
from benchmarks.harness.pool import describe
from benchmarks.hlo import Instruction
from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC, Workload
from jaxgpuops._checks import compiling
from jaxgpuops._triton import launch

type Costs = list[tuple[str, int]]

_HEAVY = 0.2  # of the bytes of the largest launch
_JUMP = re.compile(r"BRA\b.*?`\((\S+)\)")
_FREE = (
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "tuple",
)
_COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)


def _total(costs: Costs) -> int:
    return sum(size for _, size in costs)


def _costs_as_run(computation: list[Instruction], cost: Callable[[Instruction], Costs]) -> Costs:
    found: Costs = []
    for instruction in computation:
        if instruction.opcode in ("async", "call", "conditional", "while"):
            parts = [_costs_as_run(called, cost) for called in instruction.called]
            if instruction.opcode != "while":
                found += max(parts, key=_total)
            elif (trips := instruction.trips) is None:
                found += [item for part in parts for item in part]
            else:  # XLA does not evaluate the condition of a loop whose trips it knows
                found += parts[-1] * trips
        elif instruction.opcode not in _FREE:
            found += cost(instruction)
    return found


def kernels(program: Any, launches: Sequence[Any] = ()) -> Costs:
    """Each launch of a kernel, with the bytes that it reads and writes.

    Without the program's `compiling.launches`, a Triton kernel's arguments all count in full.
    """

    def cost(kernel: Instruction) -> Costs:
        label = "triton" if traffic.is_triton(kernel) else re.sub(r"[%.\d]", "", kernel.name)
        return [(label, traffic.moved(kernel, launches))]

    return _costs_as_run(hlo.entry(program), cost)


def collectives(program: Any) -> Costs:
    """Each collective's kind, and the larger of what one device puts into it and gets from it."""

    def cost(instruction: Instruction) -> Costs:
        if instruction.opcode == "fusion":
            return _costs_as_run(instruction.called[0], cost)
        if instruction.opcode not in _COLLECTIVES:
            return []
        given = sum(operand.bytes for operand in instruction.operands)
        return [(instruction.opcode, max(given, instruction.bytes))]

    return _costs_as_run(hlo.entry(program), cost)


def unknown_loops(program: Any) -> int:
    """The number of loops that `kernels` and `collectives` count once for want of a trip count."""
    return sum(i.opcode == "while" and i.trips is None for i in hlo.everywhere(hlo.entry(program)))


def _summary(workload: Workload, function: Callable[..., Any], launches: Sequence[Any]) -> Row:
    program = programs.lower(workload, function, offline.absent_gpus()[0]).compile()
    launched = kernels(program, launches)
    return {
        "kernels": collections.Counter(label for label, _ in launched),
        "bytes": _total(launched),
        "unknown_loops": unknown_loops(program),
        "collective_bytes": _total(collectives(program)),
        "temporary_bytes": program.memory_analysis().temp_size_in_bytes,
    }


def row(workload: Workload) -> Row:
    both = programs.both_passes(workload, workload.ours)
    launches = compiling.launches(both, *programs.types(workload))
    found, failures = {"ours": _summary(workload, workload.ours, launches)}, {}
    for name, function in workload.plain.items():
        try:
            if name != DETERMINISTIC:
                found[name] = _summary(workload, function, ())
        except Exception as error:
            failures[name] = describe(error)
    return {"least_bytes": programs.least_bytes(workload), "programs": found, "failures": failures}


def _instructions(kernel: compiling.Kernel) -> int | None:
    """Returns the most instructions that a thread runs, or None if the kernel has a loop."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.cubin)
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        listing = subprocess.check_output(command, text=True)
    body = listing[: listing.rindex("EXIT")]  # subroutines for rare values follow, and padding
    if any(f"\n{jump[1]}:" in body[: jump.start()] for jump in _JUMP.finditer(body)):
        return None
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/", body))


def _kernel_figures(record: launch.Record) -> Row:
    kernel, programs = compiling.compile_kernel(record, 90), math.prod(record.grid)
    count, threads = _instructions(kernel), 32 * record.warps * programs
    return {
        "name": kernel.name,
        "programs": programs,
        "instructions_per_byte": count and count * threads / traffic.touched(record),
        "registers": kernel.registers,
        "spilled_bytes": kernel.spilled_bytes,
        "widest_access": max(kernel.widest("ld"), kernel.widest("st")),
    }


def in_detail(workload: Workload) -> Row:
    """Our program alone, with what the assembler makes of its heavy kernels."""
    device, start = offline.absent_gpus()[0], time.process_time()
    with launch.recording(90) as launches:
        program = programs.lower(workload, workload.ours, device).compile()
    seconds, launched = time.process_time() - start, kernels(program, launches)
    sizes = list(map(traffic.touched, launches))
    heavy = [record for record, size in zip(launches, sizes) if size >= _HEAVY * max(sizes)]
    return {
        "least_bytes": programs.least_bytes(workload),
        "launches": len(launched),
        "bytes": _total(launched),
        "temporary_bytes": program.memory_analysis().temp_size_in_bytes,
        "compile_seconds": seconds,
        "kernels": list(map(_kernel_figures, heavy)),
    }


def of_recipe(recipe: recipes.Recipe) -> Row:
    """Returns a random case's figures `in_detail`, and any other workload's `row`."""
    return (in_detail if recipe[0] == recipes.RANDOM_CASE else row)(recipes.build(recipe))
