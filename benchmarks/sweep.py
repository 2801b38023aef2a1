"""`python -m benchmarks.sweep`: what the launch heuristics lose against the best setting."""

import argparse
import functools
import itertools
import json
import multiprocessing
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxgpuops as jgo
from benchmarks import programs, timing
from benchmarks.workloads import Workload, workloads
from jaxgpuops._checks import compiling
from jaxgpuops._core import settings, toolchain

WORKERS = min(os.cpu_count() or 1, 12)
_stopwatch_lock: Any = None


def _share_lock(lock: Any) -> None:
    global _stopwatch_lock
    _stopwatch_lock = lock


@functools.cache
def _workloads() -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads(not toolchain.has_nvidia_gpu())}


def _neighbours(name: str) -> Iterator[dict[str, int]]:
    """Every setting that the workload's plans ask for, halved and doubled (stages: by one)."""
    workload = _workloads()[name]
    with settings.listening() as asked:
        compiling.launches(programs.both_passes(workload, workload.ours), *programs.types(workload))
    for key, value in asked.items():
        others = (value - 1, value + 1) if key.endswith("stages") else (value // 2, value * 2)
        yield from ({key: other} for other in others if other > 0)


def _select(
    pattern: str, grids: list[dict[str, list[int]]] | None
) -> list[tuple[str, dict[str, int]]]:
    trials = []
    for name, workload in _workloads().items():
        if re.search(pattern, f"{workload.group}: {name}"):
            crossed = [
                dict(zip(grid, values))
                for grid in grids or []
                for values in itertools.product(*grid.values())
            ]
            tunings: list[dict[str, int]] = [{}, *(_neighbours(name) if grids is None else crossed)]
            trials += [(name, tuning) for tuning in tunings]
    return trials


_inputs: dict[str, Any] = {}


def _time(trial: tuple[str, dict[str, int]]) -> dict[str, Any]:
    name, tuning = trial
    workload = _workloads()[name]
    try:
        if name not in _inputs:
            _inputs.clear()
            _inputs[name] = programs.inputs_to_time(workload)
        with jgo.extend.tuning(tuning):
            program = programs.lower(workload, workload.ours).compile()
        run = programs.stopwatch(program, itertools.cycle(_inputs[name]), workload.updates)
        run(1)
        with _stopwatch_lock:
            return {"name": name, "tuning": tuning} | timing.measure(run, repeats=9)
    except Exception as error:
        return {"name": name, "tuning": tuning, "failure": repr(error)[:200]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for 'group: name'")
    parser.add_argument("--plan", type=Path, help='JSON: {regex: [{"setting": [values]}]} to cross')
    parser.add_argument("--log", type=Path, default=os.devnull, help="where to write every trial")
    options = parser.parse_args()
    plan = json.loads(options.plan.read_text()) if options.plan else {options.pattern: None}
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{0.85 / WORKERS:.3f}")
    context = multiprocessing.get_context("spawn")
    # Workers compile in parallel, and take turns with the stopwatch. Their warm-up runs still
    # disturb each other's timings, so the least time counts.
    with (
        context.Pool(WORKERS, _share_lock, (context.Lock(),)) as pool,
        options.log.open("w") as log,
    ):
        trials = itertools.chain.from_iterable(pool.starmap(_select, plan.items()))
        for name, results in itertools.groupby(pool.imap(_time, trials), lambda r: r["name"]):
            default, *others = results
            print(*map(json.dumps, [default, *others]), sep="\n", file=log, flush=True)
            if "failure" in default:
                print(f"{name}: {default['failure']}", flush=True)
                continue
            best = min([default, *others], key=lambda r: r.get("least", float("inf")))
            loss = default["least"] / best["least"] - 1
            print(
                f"{name}: {default['least'] * 1e6:.0f} us, loses {loss:.1%} to {best['tuning']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
