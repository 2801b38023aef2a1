"""Measures the costs of import, tracing and compilation, and how costs grow with size."""

import itertools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from benchmarks import programs, timing, tracing
from benchmarks.workloads import Workload, heads, losses, pools, segments, softmaxes, tables
from jaxgpuops._checks.comparing import with_gradients
from jaxgpuops._checks.samples import samples

# Each makes a workload whose size is proportional to n.
FAMILIES: list[Callable[[int], Workload]] = [
    lambda n: pools.pooling("", "max", (n, 8, 8, 8), 2, 2, "f32"),
    lambda n: softmaxes.rows_op("", "softmax", (4, 128 * n), "f32"),
    lambda n: losses.cross_entropy("", 8 * n, 64, "f32"),
    lambda n: heads.linear_cross_entropy("", 4 * n, 32, 256, "f32"),
    lambda n: segments.segments("", "sum", (32 * n, 16), 4 * n, "f32", given="lengths"),
    lambda n: tables.bags("", 16 * n, 16, n, "f32"),
]


def _import_seconds() -> float:
    code = "from time import time; import jax; t = time(); import jaxgpuops; print(time() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))


def _slowest_compile() -> tuple[float, str]:
    times = []
    for op, (function, args) in samples().items():
        start = time.perf_counter()
        jax.jit(with_gradients(function)).lower(*args).compile()
        times.append((time.perf_counter() - start, op))
    return max(times)


def _rows() -> Iterator[dict[str, Any]]:
    yield {"name": "`import jaxgpuops` after jax", "value": _import_seconds(), "unit": " s"}
    seconds, op = _slowest_compile()
    yield {"name": "Slowest op to trace and compile", "value": seconds, "unit": f" s (`{op}`)"}
    yield from tracing.rows()
    for family in FAMILIES:
        op, costs = family(1).name.split()[0], []
        for workload in (family(4096), family(40960)):
            program = programs.lower(workload, workload.ours).compile()
            run = programs.stopwatch(program, itertools.cycle(programs.inputs_to_time(workload)))
            seconds = timing.measure(run)["seconds"]
            memory = program.memory_analysis()
            costs.append((seconds, memory.temp_size_in_bytes + memory.output_size_in_bytes))
        for what, small, large in zip(("time", "memory"), *costs):
            name = f"`{op}`: {what} at ten times the size"
            yield {"name": name, "value": large / small, "unit": "x"}


def rows() -> dict[str, Any]:
    return {"rows": list(_rows())}
