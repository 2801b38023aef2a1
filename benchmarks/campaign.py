"""Tests, checks and times the package on this machine's GPU, or else on its CPU.

What never ran goes first, and then what is stale. Each result is stored as it comes, so the same
command carries on where the last one stopped. It ends with status 0 if everything has passed, 1 if
something has failed, and 3 if something is left to run.
"""

import argparse
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from benchmarks import store
from benchmarks.harness import planning, recipes, stages, summary
from benchmarks.harness.planning import Need, Task
from benchmarks.harness.pool import ROOT
from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC

PARTS = ("rows", "random", "tests", "peers", "sanitizer", "interfaces", "overheads")
FAILED, UNFINISHED = 1, 3
MOST_WORKERS, BYTES_PER_WORKER = 16, 3e9  # each has a CUDA context, and arrays to tune on
# The rows' scale, and a factor on the size of the random cases.
SIZES = {"gpu": ("FULL", 1), "cpu": ("SMALL", 1 / 64), "rehearsal": ("TINY", 1e-4)}
SMALL, LARGE = 2**12, 2**26  # elements in the two cases that go through each interface, on a GPU
# A rehearsal's number of tasks of each part, and the one op that it takes through the interfaces.
REHEARSED, REHEARSED_OP = {"rows": 8, "random": 3, "tests": 5, "peers": 2, "interfaces": 3}, "relu"


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.campaign", description=__doc__)
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("pattern", nargs="?", default="", help="a regex for a name, or for 'group: name'")
    add("--only", nargs="+", choices=PARTS, metavar="PART", help=f"some of: {', '.join(PARTS)}")
    add("--again", action="store_true", help="also run what has a result for today's code")
    add("--seconds", type=float, default=540, help="when to stop (default: 540), or inf")
    add("--output", type=Path, default=store.RESULTS, help="the folder to write results to")
    add("--resume-from", type=Path, default=store.RESULTS, help="the folder of earlier results")
    add("--peers", metavar="PYTHON", help="an interpreter that has PyTorch, to time the peers")
    add("--seed", type=int, nargs="+", default=[0], help="each gives random cases of every op")
    add("--times", type=float, default=1, help="a factor on the size of the random cases")
    add("--profile", action="store_true", help="also time each of our GPU kernels")
    add("--workers", type=int, help="how many processes compile or test at once")
    add("--commit", help="the commit to record, where git cannot tell")
    mode("--static", action="store_true", help="only compile, for an H100; needs no GPU")
    mode("--rehearse", action="store_true", help="run a tiny sample on the CPU, and store nothing")
    options = parser.parse_args(argv)
    try:
        re.compile(options.pattern)
    except re.error as error:
        parser.error(f"{options.pattern!r} is no regex: {error}")
    for name in ("seconds", "times", "workers"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be positive")
    if options.static and set(options.only or []) - {"rows", "random"}:
        parser.error("--static compiles only rows and random cases")
    if options.peers and not shutil.which(options.peers):
        parser.error(f"--peers: {options.peers} is no program")
    if "peers" in (options.only or []) and not options.peers:
        parser.error("--only peers needs --peers PYTHON")
    return options


def _commit() -> str:
    status, found = subprocess.getstatusoutput(f"git -C '{ROOT}' rev-parse --short HEAD")
    return "unknown" if status else found


class Campaign:
    """One command's tasks, from choosing them to the summary."""

    def __init__(self, options: argparse.Namespace, device: Row, end: float) -> None:
        self.options, self.on_gpu = options, device["kind"] != "cpu"
        # A rehearsal does what a GPU does, except that it is small.
        self.is_like_gpu = self.on_gpu or options.rehearse
        self.parts = options.only or PARTS[: 6 if options.rehearse else 5 if self.on_gpu else 2]
        room = max(int(device["memory"] // BYTES_PER_WORKER), 1)
        workers = options.workers or min(os.cpu_count() or 1, MOST_WORKERS, room)
        for_cpu = not self.is_like_gpu
        self.stages = stages.Stages(workers, end, device["memory"], for_cpu, options.profile)
        self.kind = "none" if options.static else device["kind"]
        self.origin = {"versions": planning.VERSIONS, "commit": options.commit or _commit()}
        stem = "h100-static" if options.static else store.file_for(self.kind)
        self.results = planning.Results(stem, options.output, options.resume_from)
        self.problems: list[str] = []  # failures that belong to no task
        # On a CPU, workloads that differ only in dtype are the same and have one name.
        tasks = {(task.part, task.name): task for task in [*self._workloads(), *self._tests()]}
        self.tasks = self._chosen(list(tasks.values()))
        self.needs = {(task.part, task.name): self._need(task) for task in self.tasks}

    def _workloads(self) -> Iterator[Task]:
        options, is_full = self.options, self.on_gpu or self.options.static
        scale, times = SIZES["rehearsal" if options.rehearse else "gpu" if is_full else "cpu"]
        times, has_halves = times * options.times, is_full or options.rehearse
        found = {"rows": recipes.rows(scale), "random": []}
        for seed in options.seed if "random" in self.parts else []:
            found["random"] += recipes.random_cases(seed, times, has_halves)
        for part in filter(self.parts.__contains__, found):
            for recipe, w in found[part]:
                baselines = [name for name in w.plain if name != DETERMINISTIC]
                yield Task(part, w.name, {"recipe": recipe}, w.group, baselines)
        for _, w in found["rows"] if options.peers and "peers" in self.parts else []:
            if w.peer and w.group != "other shapes":
                yield Task("peers", w.name, {"description": w.peer, "on_gpu": self.on_gpu}, w.group)
        sizes = {"large": max(round(LARGE * times), SMALL), "small": SMALL}
        for seed, size in (
            itertools.product(options.seed, sizes) if "interfaces" in self.parts else []
        ):
            cases = recipes.random_cases(seed, times, has_halves, sizes[size])
            for recipe, w in {w.group: (recipe, w) for recipe, w in cases}.values():
                if w.group == REHEARSED_OP or options.pattern or not options.rehearse:
                    yield from self.results.interfaces(size, recipe, w)

    def _tests(self) -> Iterator[Task]:
        if not {"tests", "sanitizer"} & set(self.parts):
            return
        found = self.stages.list_tests()
        uncollected = found.get("uncollected", {}) or {"the tests": found.get("failure")}
        self.problems += [f"Could not collect {f}: {why}" for f, why in uncollected.items() if why]
        for test in sorted(found.get("tests", []), key=lambda t: t["name"] != summary.EXAMPLE):
            yield Task("tests", test["name"], {"name": test["name"]}, test["group"])

    def _chosen(self, tasks: list[Task]) -> list[Task]:
        """Returns the tasks that match the pattern; or for a rehearsal without one, a sample."""
        if self.options.rehearse and not self.options.pattern:
            of_part = {part: [t for t in tasks if t.part == part] for part in REHEARSED}
            steps = {part: len(of_part[part]) // count + 1 for part, count in REHEARSED.items()}
            return [task for part, step in steps.items() for task in of_part[part][::step]]
        search = re.compile(self.options.pattern).search
        return [task for task in tasks if search(task.name) or search(f"{task.group}: {task.name}")]

    def _need(self, task: Task) -> Need:
        if task.part not in self.parts:  # a test that is there for the sanitizer
            return Need.NONE
        need = self.results.need(task)
        return min(need, Need.OLD) if self.options.again else need

    def _record(self, task: Task, result: Row) -> None:
        row = {"name": task.name, "group": task.group, "device": self.kind} | self.origin | result
        if task.part == "tests":
            row, stored = {"name": task.name, "device": self.kind} | result, self.results.of(task)
            is_changed = row.get("device_code") != stored.get("device_code")
            if "sanitized" not in row and (is_changed or "needs_sanitizer" in stored):
                row["needs_sanitizer"] = True
        self.results.add(task.part, row)
        self.needs[task.part, task.name] = Need.NONE
        if task.part != "tests" or "failure" in row:
            print(summary.line(row), flush=True)

    def _unsanitized(self) -> list[Task]:
        """Returns the tests that pass with device code which the sanitizer has not seen."""
        rows = [(t, store.latest(self.results.of(t))) for t in self.tasks if t.part == "tests"]
        return [task for task, row in rows if store.has_passed(row) and "needs_sanitizer" in row]

    def _run(self, need: Need) -> None:
        python = self.options.peers and os.path.abspath(shutil.which(self.options.peers))
        workloads = self.stages.static if self.options.static else self.stages.workloads
        runners = {
            ("rows", "random"): workloads,
            ("tests",): self.stages.tests,
            ("peers",): lambda tasks: self.stages.peers(tasks, python),
            ("interfaces",): self.stages.interfaces,
        }
        for parts, runner in runners.items():
            due = [t for t in self.tasks if t.part in parts and self.needs[t.part, t.name] == need]
            if due and time.monotonic() < self.stages.end:
                why = need.name.lower().replace("_", " ")
                self._stage(f"{' and '.join(parts)}, {why}", due, runner)

    def _stage(self, title: str, due: list[Task], runner: stages.Runner) -> None:
        start, count = time.monotonic(), 0
        print(f"== {title}: {len(due)} to run", flush=True)
        for task, result in runner(due):
            self._record(task, result)
            count += 1
        print(f"{count} of {len(due)} ran in {time.monotonic() - start:.0f} s.", flush=True)

    def _sanitize(self) -> None:
        """A CPU has no sanitizer, so a rehearsal runs one test again without it."""
        due, wrapper = self._unsanitized(), stages.SANITIZER
        if not self.on_gpu:
            due, wrapper = [task for task in self.tasks if task.part == "tests"][-1:], []

        def runner(tasks: Sequence[Task]) -> stages.Outcomes:
            for task, result in self.stages.tests(tasks, wrapper):
                yield task, result | {"sanitized": True}

        if due and self.on_gpu and not shutil.which(wrapper[0]):
            print(f"{wrapper[0]} is not on the PATH. It comes with the CUDA toolkit.")
        elif due and time.monotonic() < self.stages.end:
            self._stage("tests under compute-sanitizer", due, runner)

    def run(self) -> None:
        for need in (Need.NEVER_RAN, Need.STALE, Need.OLD):
            self._run(need)
        if "sanitizer" in self.parts:
            self._sanitize()
        if "overheads" in self.parts:
            found = self.stages.overheads()
            self.problems += [f"The overheads: {found['failure']}"] if "failure" in found else []
            for row in found.get("rows", []):
                self.results.add("overheads", row)
                print(summary.line(row), flush=True)

    def report(self) -> int:
        """Prints the state of all the chosen tasks, whichever command ran them."""
        found = []
        for task in self.tasks:
            row = store.latest(self.results.of(task))
            if task.part in self.parts or "failure" in row:
                found.append((task, row if self.needs[task.part, task.name] == Need.NONE else None))
        states, notes = {summary.state(row) for _, row in found}, list(self.problems)
        if unsanitized := len(self._unsanitized()):
            notes.append(f"compute-sanitizer has yet to see {unsanitized} tests with new kernels.")
        if "peers" in self.parts and not self.options.peers:
            notes.append("The PyTorch peers need --peers PYTHON.")
        if "left to run" in states:
            notes.append("Run the command again to carry on.")
        elif not self.results.written:
            notes.append("Today's code has these results already. --again repeats them.")
        if self.options.rehearse:
            notes.append("This was a rehearsal: its times mean nothing, and nothing is stored.")
        elif self.results.written:
            notes.append(f"The results are in {self.options.output}.")
        print("", summary.text(found), *notes, sep="\n", flush=True)
        if self.problems or "failed" in states:
            return FAILED
        return UNFINISHED if "left to run" in states else 0


def main(argv: Sequence[str] | None = None) -> int:
    start, options = time.monotonic(), _arguments(argv)
    if options.static or options.rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the workers
    device = stages.describe_device()
    if problem := device.get("failure") or device["problem"]:
        sys.exit(f"The campaign cannot start: {problem}")
    with tempfile.TemporaryDirectory() as scratch:
        if options.rehearse:
            options.output = options.resume_from = Path(scratch)
        campaign = Campaign(options, device, start + options.seconds)
        if not (campaign.tasks or campaign.problems or "overheads" in campaign.parts):
            sys.exit(f"Nothing matches {options.pattern!r}.")
        print(f"On {device['kind']}, with {campaign.stages.workers} workers.", flush=True)
        try:
            campaign.run()
        except KeyboardInterrupt:
            print("Interrupted.")
        finally:
            campaign.results.tidy()
        return campaign.report()


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # only the workers may hold GPU memory
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
