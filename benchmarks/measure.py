"""Checks and times workloads on this machine's device."""

import collections
import dataclasses
import functools
import glob
import itertools
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import digests, hlo, programs, timing
from benchmarks.store import Row, describe
from benchmarks.workloads import DETERMINISTIC, Workload

MOST_ERROR = 0.03  # bfloat16 operands give about 0.003, and a wrong kernel about 1
CLOSE = 1.3  # a stock spelling within this factor of the best may win the next run
CPU_ROUNDS = 20
_UNTUNED = {"xla_gpu_autotune_level": 0}  # for programs that are not timed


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


@dataclasses.dataclass
class _Compiling:
    """A program that is being compiled in the background."""

    lowered: Any
    options: dict[str, Any] | None
    future: Future

    def result(self) -> Any:
        if self.future.exception():  # tuning beside other compilations can run out of memory
            self.future = Future()
            self.future.set_result(
                self.lowered.compile(None if self.options is _UNTUNED else self.options)
            )
        return self.future.result()


@dataclasses.dataclass
class _Check:
    workload: Workload
    inputs: _Compiling
    ours: _Compiling
    error: _Compiling


@dataclasses.dataclass
class Prepared:
    workload: Workload
    row: Row
    inputs: _Compiling
    check: _Check | None
    ours: _Compiling
    stock: dict[str, _Compiling]

    def input_sets(self) -> list[list[jax.Array]]:
        return programs.input_sets(self.workload, self.inputs.result())


def _out_of_the_race(stored: Row) -> dict[str, Any]:
    """The stored times that a cheap run keeps, each marked with the commit that it is from."""
    times = {name: t for name, t in stored.get("times", {}).items() if name != "ours"}
    best = min((t["seconds"] for name, t in times.items() if name != DETERMINISTIC), default=0)
    return {
        name: {"commit": stored["commit"]} | t
        for name, t in times.items()
        if t["seconds"] > CLOSE * best
    }


def prepare(pool: ThreadPoolExecutor, workload: Workload, checks: bool, stored: Row) -> Prepared:
    def start(lowered: Any, options: dict[str, Any] | None = None) -> _Compiling:
        return _Compiling(lowered, options, pool.submit(lowered.compile, options))

    on_gpu = jax.default_backend() != "cpu"
    kept = {name: t for name, t in _out_of_the_race(stored).items() if name in workload.stock}
    row: Row = {"least_bytes": programs.least_bytes(workload), "times": kept, "failures": {}}
    row["array_bytes"] = programs.array_bytes(workload)
    ours = start(programs.lower(workload, workload.ours))
    if on_gpu:
        try:
            row["device_code"] = digests.of_lowered(ours.lowered)
        except Exception as error:  # the times are still worth having
            row["failures"]["digest"] = describe(error)
    stock = {}
    for name, function in workload.stock.items():
        if name in kept or (name == DETERMINISTIC and not on_gpu):  # a CPU has no other mode
            continue
        options = {"xla_gpu_deterministic_ops": True} if name == DETERMINISTIC else None
        try:
            stock[name] = start(programs.lower(workload, function), options)
        except Exception as error:
            row["failures"][name] = describe(error)
    inputs, check = start(programs.lower_floats(workload), _UNTUNED), None
    if checks and (smaller := workload.checked_as):
        with jax.default_matmul_precision("highest"):
            lowered = programs.lower_floats(smaller), programs.lower(smaller, smaller.ours)
        lowered += (programs.lower_error(smaller),)
        check = _Check(smaller, *[start(program, _UNTUNED) for program in lowered])
    elif checks:
        check = _Check(workload, inputs, ours, start(programs.lower_error(workload), _UNTUNED))
    return Prepared(workload, row, inputs, check, ours, stock)


def _temporaries(program: Any) -> dict[str, int]:
    return {"temporary_bytes": program.memory_analysis().temp_size_in_bytes}


def _distinct_stock(prepared: Prepared) -> tuple[dict[str, Any], dict[str, str]]:
    """The programs, slow ones last; and for each spelling that compiles to one of them, which."""
    slow = {*prepared.workload.slow, DETERMINISTIC}
    found, twins, first_with = {}, {}, dict[str, str]()
    for name in sorted(prepared.stock, key=slow.__contains__):
        try:
            program = prepared.stock[name].result()
        except Exception as error:
            prepared.row["failures"][name] = describe(error)
            continue
        fingerprint = name if name == DETERMINISTIC else hlo.fingerprint(program)
        if (first := first_with.setdefault(fingerprint, name)) == name:
            found[name] = program
        else:
            twins[name] = first
    return found, twins


def _one_by_one(prepared: Prepared, runs: dict[str, timing.Run], repeats: int) -> dict[str, Any]:
    slow = {*prepared.workload.slow, DETERMINISTIC}
    times, best = {"ours": timing.measure(runs["ours"], repeats)}, math.inf
    for name, run in list(runs.items())[1:]:
        try:
            times[name] = timing.measure(run, repeats, rival=best, may_be_slow=name in slow)
            best = min(best, times[name]["seconds"])
        except Exception as error:
            prepared.row["failures"][name] = describe(error)
    return times


def check(prepared: Prepared) -> None:
    """Records in the row how far our results lie from those in float64."""
    if not (parts := prepared.check):
        return
    row, updates = prepared.row, parts.workload.updates
    [arrays] = programs.input_sets(parts.workload, parts.inputs.result(), copies=1)
    given = [jnp.copy(array) if i < updates else array for i, array in enumerate(arrays)]
    results = jax.block_until_ready(parts.ours.result()(*given))
    try:
        program = parts.error.result()
        with jax.enable_x64():
            row["error"] = float(program(results, arrays))
    except jax.errors.JaxRuntimeError as error:  # float64 may not fit where the op does
        row["failures"]["the float64 check"] = describe(error)
    if not row.get("error", 0) <= MOST_ERROR:
        row["failure"] = f"the result is off by {row['error']:.2g} of its size"


def timed(
    prepared: Prepared, sets: list[list[jax.Array]], profiles: bool = False, repeats: int = 7
) -> Row:
    row, (stock, twins) = prepared.row, _distinct_stock(prepared)
    contenders = {"ours": prepared.ours.result()} | stock
    # With a rotation of its own, a contender would find in the cache what the one before it read.
    stopwatch = functools.partial(programs.stopwatch, rotation=itertools.cycle(sets))
    runs = {name: stopwatch(prepared.workload, program) for name, program in contenders.items()}
    if jax.default_backend() == "cpu":
        times = timing.in_turns(runs, CPU_ROUNDS)
    else:
        times = _one_by_one(prepared, runs, repeats)
    times = {name: found | _temporaries(contenders[name]) for name, found in times.items()}
    for name, first in twins.items():
        if first in times:
            times[name] = times[first] | {"same_as": first}
        else:
            row["failures"][name] = row["failures"][first]
    if profiles:
        row["kernels"] = kernel_times(runs["ours"])
    return row | {"times": times | row["times"]}


def rows(
    selected: list[Workload], checks: bool, profiles: bool, stored: dict[str, Row]
) -> Iterator[tuple[Workload, Row]]:
    """Compiles everything first, in parallel, so that no compilation disturbs a timing.

    A stock spelling that was far behind in its `stored` row keeps that time.
    """
    start, pending = time.perf_counter(), collections.deque[Prepared]()

    def report(stage: str) -> None:
        print(f"{stage} after {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for workload in selected:
            try:
                pending.append(prepare(pool, workload, checks, stored.get(workload.name, {})))
            except Exception as error:
                yield workload, {"failure": describe(error)}
        report("Lowered")
    report("Compiled")
    while pending:
        prepared = pending.popleft()
        try:
            check(prepared)
            row = timed(prepared, prepared.input_sets(), profiles)
        except Exception as error:
            row = {"failure": describe(error)}
        yield prepared.workload, row
    report("Timed")
