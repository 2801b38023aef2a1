"""Takes each kind of task through its pools of workers.

Only one pool exists at a time. Builders and tests share the GPU, and a process that times has it
alone.
"""

import collections
import dataclasses
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.harness import device
from benchmarks.harness.planning import Task
from benchmarks.harness.pool import Job, Pool, Result

type Outcomes = Iterator[tuple[Task, Result]]
type Runner = Callable[[Sequence[Task]], Outcomes]

# The seconds after which a job counts as hung.
PATIENCE = {"build": 300, "time": 180, "test": 180}
WAVE_SECONDS = 60  # for which builders take new workloads, before those that are built are timed
SHARE_FOR_BUILDING = 0.6  # of the time that is left
TESTS = ["tests", "--ignore", "tests/docs/test_docs.py"]  # which needs Jupyter, and no device
# An access out of bounds then ends the CUDA context, which fails the test that made it.
SANITIZER = ["compute-sanitizer", "--tool", "memcheck", "--destroy-on-device-error", "context"]
SANITIZER += ["--report-api-errors", "no"]
_CROWDED = re.compile(r"RESOURCE_EXHAUSTED|out.of.memory|ALLOC_FAILED|autotun|Killed", re.I)


def _pool(
    function: str, settings: dict[str, str], workers: int, patience: float, python: str = ""
) -> Pool:
    """Returns workers that call a function in `benchmarks`. Another `python` is PyTorch's."""
    probe = "benchmarks.peers:synchronize" if python else "benchmarks.harness.device:probe"
    command = [python or sys.executable, "-m", "benchmarks.harness.pool"]
    command += [f"benchmarks.{function}", probe]
    return Pool(command, device.environment(settings), workers, patience)


def _run(
    pool: Pool, batches: Sequence[Sequence[Task]], end: float, last_start: float | None = None
) -> Outcomes:
    """Runs tasks. One that ran out of memory beside the others then gets a second try, alone."""
    tasks = {id(task.job): task for batch in batches for task in batch}
    jobs, crowded = [[task.job for task in batch] for batch in batches], []
    for job, result in pool.run(jobs, end, last_start):
        errors = [result.get("failure", ""), *result.get("failures", {}).values()]
        if pool.workers > 1 and any(map(_CROWDED.search, errors)):
            crowded.append([tasks[id(job)]])
        else:
            yield tasks[id(job)], result
    if crowded:
        yield from _run(dataclasses.replace(pool, workers=1), crowded, end)


def _each(tasks: Sequence[Task]) -> list[list[Task]]:
    return [[task] for task in tasks]


def _one_job(pool: Pool, end: float) -> Result:
    """Returns the result of a job without arguments, or a failure if it gave none in time."""
    results = [result for _, result in pool.run([[{}]], end)]
    return results[0] if results else {"failure": "no worker answered"}


def describe_device() -> Result:
    """Asks a worker, so that the campaign's own process never holds GPU memory."""
    settings = device.EXCLUSIVE | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    pool = _pool("harness.device:describe", settings, 1, PATIENCE["time"])
    return _one_job(pool, float("inf"))


@dataclasses.dataclass
class Stages:
    """Each method runs one kind of task, and yields the results that come before `end`."""

    workers: int
    end: float  # the `time.monotonic()` at which the command must stop
    memory: int  # the bytes that the device has for one workload
    for_cpu: bool  # whether to time as suits a CPU
    profiles: bool = False
    has_time_to_build: bool = True

    def workloads(self, tasks: Sequence[Task]) -> Outcomes:
        """Builds a wave of workloads in parallel, checks and times them alone, and repeats."""
        waiting = list(tasks)
        while waiting and self.has_time_to_build:
            with tempfile.TemporaryDirectory(prefix="campaign-") as folder:
                paths = {f"{folder}/{i}": task for i, task in enumerate(waiting)}
                rows = self._build(paths)
                waiting = [task for path, task in paths.items() if path not in rows]
                ready = []
                for path, task in paths.items():
                    if "device_code" in rows.get(path, {}):
                        job = self._job(path, profiles=self.profiles)
                        ready.append(dataclasses.replace(task, job=job))
                    elif path in rows:
                        yield task, rows[path]
                timer = _pool("harness.measuring:measure", device.EXCLUSIVE, 1, PATIENCE["time"])
                for task, row in _run(timer, _each(ready), self.end):
                    yield task, rows[task.job["path"]] | row

    def _job(self, path: str, **more: Any) -> Job:
        return {"path": path, "memory": self.memory, "for_cpu": self.for_cpu} | more

    def _build(self, paths: dict[str, Task]) -> dict[str, Result]:
        """Returns the result for the path of each workload that was finished in this wave."""
        pool = _pool("harness.building:build", device.RELEASING, self.workers, PATIENCE["build"])
        wave = [dataclasses.replace(t, job=self._job(path, **t.job)) for path, t in paths.items()]
        now = time.monotonic()
        last_start = now + min(WAVE_SECONDS, (self.end - now) / 4)
        end = now + SHARE_FOR_BUILDING * (self.end - now)
        rows = {task.job["path"]: row for task, row in _run(pool, _each(wave), end, last_start)}
        print(f"Built {len(rows)} of {len(wave)} in {time.monotonic() - now:.0f} s.", flush=True)
        # A workload that was cut off would be cut off again, with less time left.
        self.has_time_to_build = bool(rows) and time.monotonic() < end
        return rows

    def static(self, tasks: Sequence[Task]) -> Outcomes:
        pool = _pool("static:of_recipe", {}, self.workers, PATIENCE["build"])
        return _run(pool, _each(tasks), self.end)

    def peers(self, tasks: Sequence[Task], python: str) -> Outcomes:
        settings = {} if tasks[0].job["on_gpu"] else {"CUDA_VISIBLE_DEVICES": ""}
        pool = _pool("peers:row", settings, 1, PATIENCE["time"], python)
        return _run(pool, _each(tasks), self.end)

    def interfaces(self, tasks: Sequence[Task]) -> Outcomes:
        """One process compiles and times, since an eager call cannot be built ahead."""
        pool = _pool("interfaces:measure", device.EXCLUSIVE, 1, PATIENCE["build"])
        of_case, due = collections.defaultdict[str, Job](dict), []
        for task in tasks:  # those of one case share a dict of their baselines
            shared = of_case[str(task.job["recipe"])]
            shared[task.job["interface"]] = task.job["baselines"]
            job = task.job | {"baselines": shared, "for_cpu": self.for_cpu}
            due.append(dataclasses.replace(task, job=job))
        return _run(pool, _each(due), self.end)

    def overheads(self) -> Result:
        pool = _pool("overheads:rows", device.EXCLUSIVE, 1, PATIENCE["build"])
        return _one_job(pool, self.end)

    def _testers(self, workers: int, wrapper: Sequence[str] | None = None) -> Pool:
        """The sanitizer knows an array's bounds only if each has an allocation of its own."""
        command = [*(wrapper or []), sys.executable, "-m", "benchmarks.harness.testing", *TESTS]
        environment = device.environment({} if wrapper is None else device.RELEASING)
        return Pool(command, environment, workers, PATIENCE["test"])

    def list_tests(self) -> Result:
        return _one_job(self._testers(1), float("inf"))

    def tests(self, tasks: Sequence[Task], wrapper: Sequence[str] | None = None) -> Outcomes:
        """Runs the tests of one group in one worker, and the huge ones last and alone."""
        batches = collections.defaultdict(list)
        for task in tasks:
            batches[task.group].append(task)
        huge = batches.pop("huge", [])
        yield from _run(self._testers(self.workers, wrapper), list(batches.values()), self.end)
        yield from _run(self._testers(1, wrapper), _each(huge), self.end)
