"""Checks and times a workload that `building.py` has compiled, with the device to itself."""

import collections
import functools
import glob
import itertools
import math
import pickle
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import programs, timing
from benchmarks.harness.building import Built, Check, Inputs
from benchmarks.harness.pool import describe
from benchmarks.store import Row

CPU_ROUNDS, COMPARED_RUNS = 20, 3


@functools.cache
def _copy_bandwidth() -> float:
    """Returns the bytes that a copy reads and writes in a second."""
    size = 2**23 if jax.default_backend() == "cpu" else 2**28
    x, copy = jax.random.normal(jax.random.key(0), (size,)), jax.jit(lambda x: (jnp.copy(x),))
    run = programs.stopwatch(copy, itertools.repeat([x]))
    return 2 * x.nbytes / timing.measure(run)["seconds"]


def _kernel_times(run: timing.Run, calls: int = 3) -> dict[str, float]:
    """Returns the microseconds of a call in each GPU kernel, in order of launch."""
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


def _input_sets(inputs: Inputs, copies: int) -> list[list[jax.Array]]:
    ids = [file and np.load(file, mmap_mode="r") for file in inputs.ids]
    return programs.input_sets(inputs.floats.load(), ids, copies)


def _run_on_copies(program: Any, arrays: list[jax.Array], updates: int) -> Any:
    """Runs a program without giving up the arrays that it updates in place."""
    given = [*map(jnp.copy, arrays[:updates]), *arrays[updates:]]
    return jax.block_until_ready(program(*given))


def _compare_with_float64(check: Check, arrays: list[jax.Array]) -> Row:
    results = _run_on_copies(check.ours.load(), arrays, check.inputs.updates)
    with jax.enable_x64():
        return check.tolerance.verdict(np.asarray(check.errors.load()(results, arrays)))


def _compare_runs(built: Built, arrays: list[jax.Array]) -> Row:
    run = functools.partial(_run_on_copies, built.repeatable.load(), arrays, built.inputs.updates)
    first, same_bits = run(), built.same_bits.load()
    for _ in range(COMPARED_RUNS - 1):
        if not (same := np.asarray(same_bits(first, run()))).all():
            return {"failure": f"the bits of result {same.argmin()} differ between runs"}
    return {}


def race(runs: Mapping[str, timing.Run], slow: set[str], failures: Row, rounds: int) -> Row:
    """Times the contenders in `rounds` turns, or without any, one by one, as suits a GPU.

    There, a baseline that cannot run is added to `failures`.
    """
    if rounds:
        return timing.in_turns(runs, rounds)
    times, best = {"ours": timing.measure(runs["ours"])}, math.inf
    for name, run in list(runs.items())[1:]:
        try:
            times[name] = timing.measure(run, rival=best, may_be_slow=name in slow)
            best = min(best, times[name]["seconds"])
        except Exception as error:
            failures[name] = describe(error)
    return times


def _time(built: Built, sets: list[Any], memory: int, for_cpu: bool, profiles: bool) -> Row:
    """Times each distinct program once. Baselines that compile to the same one share its time."""
    failures, runs, twins, first_with = dict(built.row["failures"]), {}, {}, dict[str, str]()
    # With a rotation of its own, a contender would find in the cache what the one before it read.
    rotation = itertools.cycle(sets)
    for name, program in built.contenders.items():
        if name != "ours" and program.needed_bytes > memory:
            failures[name] = f"RESOURCE_EXHAUSTED: it needs {program.needed_bytes / 1e9:.3g} GB"
        elif name != "ours" and first_with.setdefault(program.fingerprint, name) != name:
            twins[name] = first_with[program.fingerprint]
        else:
            runs[name] = programs.stopwatch(program.load(), rotation, built.inputs.updates)
    times = race(runs, built.slow, failures, CPU_ROUNDS * for_cpu)
    for name, found in times.items():
        found["temporary_bytes"] = built.contenders[name].temporary_bytes
    for name, first in twins.items():
        if first in times:
            times[name] = times[first] | {"same_as": first}
        else:
            failures[name] = failures[first]
    row = {"times": times, "failures": failures}
    return row | {"kernels": _kernel_times(runs["ours"])} if profiles else row


def measure(path: str, memory: int, for_cpu: bool, profiles: bool) -> Row:
    """Returns a workload's row. One that fails a check is still timed, and has a "failure".

    Args:
      path: The file that `building.build` wrote.
      memory: The bytes that the device has for one workload.
      for_cpu: Whether to time the contenders in turns.
      profiles: Whether to add the time of each GPU kernel.
    """
    built: Built = pickle.loads(Path(path).read_bytes())
    row, check = built.row | {"copy_bytes_per_second": _copy_bandwidth()}, built.check
    sets = functools.cache(
        lambda: _input_sets(built.inputs, timing.copies_for(built.inputs.nbytes))
    )
    try:
        if check and check.inputs is built.inputs:
            row |= _compare_with_float64(check, sets()[0])
        elif check:
            row |= _compare_with_float64(check, _input_sets(check.inputs, 1)[0])
    except jax.errors.JaxRuntimeError as error:
        row["failure"] = f"not checked: {describe(error)}"
    row |= _compare_runs(built, sets()[0])
    return row | _time(built, sets(), memory, for_cpu, profiles)
