"""Checks and times workloads on this machine's device."""

import collections
import glob
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import programs, timing
from benchmarks.workloads import DETERMINISTIC, Workload

MOST_ERROR = 0.03  # bfloat16 operands give about 0.003, and a wrong kernel about 1


def copy_bandwidth(small: bool) -> float:
    """Bytes read plus bytes written per second."""
    x = jax.random.normal(jax.random.key(0), (2**23 if small else 2**28,))
    copy = jax.jit(jnp.copy)

    def run(calls: int) -> None:
        for _ in range(calls):
            y = copy(x)
        y.block_until_ready()

    return 2 * x.nbytes / timing.measure(run)["seconds"]


def kernel_times(run: Callable[[int], None], calls: int = 3) -> dict[str, float]:
    """Microseconds per call in each GPU kernel, in order of first launch, from JAX's profiler."""
    times: dict[str, float] = collections.defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            run(calls)
        [file] = glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)
        for plane in jax.profiler.ProfileData.from_file(file).planes:
            streams = [line for line in plane.lines if line.name.startswith("Stream")]
            events = sorted((e for line in streams for e in line.events), key=lambda e: e.start_ns)
            for i, event in enumerate(events):
                times[f"{i % max(len(events) // calls, 1)} {event.name[:32]}"] += (
                    event.duration_ns / 1e3 / calls
                )
    return dict(times)


def _start_compiling(
    pool: ThreadPoolExecutor, workload: Workload, checks: bool
) -> dict[str, Future]:
    lowered = {
        "ours": programs.lower(workload, workload.ours),
        "inputs": programs.lower_floats(workload),
    }
    lowered |= {
        name: programs.lower(workload, function) for name, function in workload.stock.items()
    }
    if checks:
        lowered["error"] = programs.lower_error(workload)
    if jax.default_backend() == "cpu":  # where stock JAX is always deterministic
        lowered.pop(DETERMINISTIC, None)
    options = {DETERMINISTIC: {"xla_gpu_deterministic_ops": True}}
    return {
        name: pool.submit(program.compile, options.get(name)) for name, program in lowered.items()
    }


def _row(workload: Workload, compiled: dict[str, Any], profiles: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"least_bytes": programs.least_bytes(workload), "times": {}}
    sets = programs.input_sets(workload, compiled.pop("inputs"))
    if check := compiled.pop("error", None):
        arrays = [jnp.copy(a) if workload.updates else a for a in sets[0]]
        with jax.enable_x64():
            row["error"] = float(check(compiled["ours"](*arrays), sets[0]))
        del arrays
        if not row["error"] <= MOST_ERROR:
            row["failure"] = f"the result is off by {row['error']:.2g} of its size"
    for name, program in compiled.items():
        run = programs.stopwatch(workload, program, sets)
        row["times"][name] = timing.measure(run) | {
            "temporary_bytes": program.memory_analysis().temp_size_in_bytes
        }
        if profiles and name == "ours":
            row["kernels"] = kernel_times(run)
    return row


def rows(
    selected: list[Workload], checks: bool, profiles: bool
) -> Iterator[tuple[Workload, dict[str, Any]]]:
    """Compiles everything first, in parallel, so that no compilation disturbs a timing."""
    pending = {}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for workload in selected:
            try:
                pending[workload.name] = _start_compiling(pool, workload, checks)
            except Exception as error:
                yield workload, {"failure": repr(error)[:500]}
    for workload in selected:
        try:
            if futures := pending.pop(workload.name, None):
                yield (
                    workload,
                    _row(workload, {k: f.result() for k, f in futures.items()}, profiles),
                )
        except Exception as error:
            yield workload, {"failure": repr(error)[:500]}
