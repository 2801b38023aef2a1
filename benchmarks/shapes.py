"""`python -m benchmarks.shapes`: draws shapes, dtypes and options for every op, worst first.

It checks and times the draws beside stock JAX on this machine's device, or with `--static`
compiles them for an H100 that need not be there.
"""

import argparse
import math
import multiprocessing
import os
import queue
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import measure, static, store
from benchmarks.draws import Draw, draws
from benchmarks.store import Row, describe
from benchmarks.symptoms import ranked
from benchmarks.workloads import Workload
from jaxgpuops._triton import toolchain

ON_A_CPU = 1 / 64  # of the size
SHARE_FOR_COMPILING = 0.65  # of a time limit
SHARE_OF_MEMORY = 0.75
RUNS = 3


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for 'seed.number op'")
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="each draws every op")
    parser.add_argument("--count", type=int, help="stop after this many draws")
    parser.add_argument("--times", type=float, default=1, help="a factor on the sizes, such as 10")
    parser.add_argument("--static", action="store_true", help="compile for an H100; needs no GPU")
    parser.add_argument("--workers", type=int, help="processes, which share the GPU's memory")
    parser.add_argument("--seconds", type=float, default=math.inf, help="a time limit")
    parser.add_argument("--output", type=Path, default=store.RESULTS, help="the results' folder")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    return parser.parse_args()


def _chosen(options: argparse.Namespace) -> list[Draw]:
    every = [draw for seed in options.seed for draw in draws(seed)]
    chosen = [d for d in every if re.search(options.pattern, f"{d.seed}.{d.number} {d.op}")]
    return chosen[: options.count]


def _named(workload: Workload, row: Row) -> Row:
    return {"name": workload.name, "group": workload.group} | row


def _compiled(options: argparse.Namespace) -> Iterator[Row]:
    end = time.time() + options.seconds
    for draw in _chosen(options):
        if time.time() > end:
            return
        workload = draw.workload(options.times)
        try:
            row = static.in_detail(workload)
        except Exception as error:
            row = {"failure": describe(error)}
        yield _named(workload, {"device": "none"} | row)


class _Team:
    """Processes that compile and check side by side, and then time one at a time.

    XLA tunes on the GPU as it compiles, so no timing starts until all have finished compiling.
    """

    def __init__(self, options: argparse.Namespace, workers: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.options, self.start, self.workers = options, time.time(), workers
        self.taken, self.compiled = context.Value("i", 0), context.Value("i", 0)
        self.stopwatch, self.rows = context.Lock(), context.Queue()

    def _has_time(self, share: float) -> bool:
        return time.time() < self.start + share * self.options.seconds

    def _turns(self) -> Iterator[Draw]:
        chosen = _chosen(self.options)
        while self.workers == 1 or self._has_time(SHARE_FOR_COMPILING - 0.1):
            with self.taken.get_lock():
                number, self.taken.value = self.taken.value, self.taken.value + 1
            if number >= len(chosen):
                return
            yield chosen[number]

    def _checked(self) -> Iterator[measure.Prepared]:
        on_gpu = toolchain.has_nvidia_gpu()
        for draw in self._turns():
            workload = draw.workload(self.options.times * (1 if on_gpu else ON_A_CPU), on_gpu)
            self.rows.put(_named(workload, {"started": True}))
            try:
                with ThreadPoolExecutor(2) as pool:
                    prepared = measure.prepare(pool, workload, checks=True, stored={})
                measure.check(prepared)
            except Exception as error:
                self.rows.put(_named(workload, {"failure": describe(error)}))
            else:
                yield prepared

    def _wait_for_the_others(self) -> None:
        with self.compiled.get_lock():
            self.compiled.value += 1
        while self.compiled.value < self.workers and self._has_time(SHARE_FOR_COMPILING):
            time.sleep(0.1)

    def work(self) -> None:
        ready: Any = self._checked()
        if self.workers > 1:
            ready = list(ready)
            self._wait_for_the_others()
        for prepared in ready:
            try:
                sets = prepared.input_sets()
                with self.stopwatch:
                    row = measure.timed(prepared, sets, repeats=RUNS)
            except Exception as error:
                row = {"failure": describe(error)}
            sets = []
            self.rows.put(_named(prepared.workload, row))


def _timed(options: argparse.Namespace, on_gpu: bool) -> Iterator[Row]:
    workers = options.workers or (min(os.cpu_count() or 1, 12) if on_gpu else 1)
    # Each worker takes its share of the GPU's memory in one piece.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{SHARE_OF_MEMORY / workers:.3f}"
    team, unfinished = _Team(options, workers), set[str]()
    spawn = multiprocessing.get_context("spawn").Process
    processes = [spawn(target=team.work, daemon=True) for _ in range(workers)]
    for process in processes:
        process.start()
    copy = measure.copy_bandwidth(small=not on_gpu)  # while they import
    common = {"device": jax.devices()[0].device_kind, "copy_bytes_per_second": copy}
    while time.time() < team.start + options.seconds:
        is_over = not any(process.is_alive() for process in processes)
        if any(process.exitcode for process in processes):  # no other must wait for that one
            team.compiled.value += sum(bool(process.exitcode) for process in processes)
            processes = [process for process in processes if not process.exitcode]
        try:
            row = team.rows.get(timeout=0.2)
        except queue.Empty:
            if is_over:
                break
            continue
        unfinished ^= {row["name"]}
        if "started" not in row:
            yield common | row
    for process in processes:
        process.kill()
    for name in sorted(unfinished):
        print(f"Not finished: {name}")


def main() -> int:
    options, rows = _arguments(), []
    common = store.origin(options.commit)
    if options.static:
        jax.config.update("jax_platforms", "cpu")
    on_gpu = not options.static and toolchain.has_nvidia_gpu()
    file = "h100-static" if options.static else store.file_for(jax.devices()[0].device_kind)
    for row in _compiled(options) if options.static else _timed(options, on_gpu):
        store.write(options.output / f"{file}-shapes.jsonl", common | row)
        rows.append(row)
    for factor, name, symptoms in (found := ranked(rows)):
        print(f"{factor:5.1f}  {name}: {symptoms}")
    print(f"{len(rows) - len(found)} of {len(rows)} draws show nothing.")
    return any("failure" in row for row in rows)


if __name__ == "__main__":
    raise SystemExit(main())
