"""Decides from the stored results what has to run and in which order, and stores what has run."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import digests, store
from benchmarks.harness.pool import ROOT, Job
from benchmarks.report import ratios
from benchmarks.store import Row
from benchmarks.workloads import Workload, library_call
from jaxgpuops._core import toolchain

VERSIONS = {name: toolchain.version(name) for name in ("jax", "jax-triton", "triton")}
_PACKAGE = ("jaxgpuops/**/*.py", "triton_kernels/**/*.py")
_WORKLOADS = (*_PACKAGE, "benchmarks/**/*.py")
# For each part of the campaign: the end of its file's name, and the code that its results rest on.
_PARTS = {
    "rows": ("", _WORKLOADS),
    "random": ("-shapes", _WORKLOADS),
    "tests": ("-tests", (*_PACKAGE, "tests/**/*.py", "examples/*.py")),
    "peers": ("-peers", ("benchmarks/peers.py",)),
    "interfaces": ("-interfaces", _WORKLOADS),
    "overheads": ("-overheads", _WORKLOADS),
}


class Need(enum.IntEnum):
    """Why a task has to run. The lowest goes first."""

    NEVER_RAN = 0  # or never passed
    STALE = 1  # its device code or its baselines have changed, or it lacks today's check
    OLD = 2  # only other code has changed
    NONE = 3


@dataclasses.dataclass(frozen=True)
class Task:
    """One row of a result file, and the job that gives it."""

    part: str
    name: str
    job: Job
    group: str = ""
    baselines: Sequence[str] = ()


@functools.cache
def source(part: str) -> str:
    """Returns a digest of the code and the versions that a part's results rest on."""
    files = sorted(file for pattern in _PARTS[part][1] for file in ROOT.glob(pattern))
    text = b"".join([repr(VERSIONS).encode(), *map(Path.read_bytes, files)])
    return hashlib.sha256(text).hexdigest()[:12]


def need(task: Task, stored: Row, todays_code: str | None) -> Need:
    """Returns how much a task needs a run. A failure of today's code is not tried again."""
    if store.latest(stored).get("source") == source(task.part):
        return Need.NONE
    if not store.has_passed(stored):
        return Need.NEVER_RAN
    if task.part == "peers":  # our code has no part in their times
        return Need.OLD if stored["failures"] else Need.NONE
    is_stale = (
        "last_attempt" in stored
        or (todays_code is not None and todays_code != stored.get("device_code"))
        or (task.part in ("rows", "random") and "row_error" not in stored)
        or any(name not in stored["times"] | stored["failures"] for name in task.baselines)
    )
    return Need.STALE if is_stale else Need.OLD


class Results:
    """One device's files. One that is written starts with all the rows that it resumes from."""

    def __init__(self, stem: str, output: Path, resume_from: Path) -> None:
        self.paths = {part: output / f"{stem}{end}.jsonl" for part, (end, _) in _PARTS.items()}
        self.rows = {
            part: store.read(resume_from / path.name) | store.read(path)
            for part, path in self.paths.items()
        }
        self.today = store.read(digests.TODAY)
        self.written: set[str] = set()

    def of(self, task: Task) -> Row:
        return self.rows[task.part].get(task.name, {})

    def need(self, task: Task) -> Need:
        return need(task, self.of(task), self.today.get(task.name, {}).get("device_code"))

    def interfaces(self, size: str, recipe: Sequence[object], case: Workload) -> Iterator[Task]:
        """Yields a task for each interface of a case.

        Baselines by hand take long to compile, so only one runs beside the library call: the winner
        of this op's stored random case, at the large size and through the interface that it won in.
        """
        found = [row for row in self.rows["random"].values() if row["group"] == case.group]
        winners = [ratios.best_baseline(r) for _, r in ratios.measured(ratios.over_best, found)[0]]
        best = [name for name in winners if name in case.plain and size == "large"][:1]
        whole = "grad" if any(i.has_gradient for i in case.inputs) and not case.updates else "jit"
        for interface in dict.fromkeys(("eager", "jit", whole, "vmap")):
            names = dict.fromkeys([library_call(case.plain), *best * (interface == whole)])
            job = {"recipe": recipe, "interface": interface, "baselines": list(names)}
            yield Task("interfaces", f"{interface}, {size}: {case.name}", job, case.group)

    def add(self, part: str, row: Row) -> None:
        rows, path = self.rows[part], self.paths[part]
        row = row | {"source": source(part)}
        rows[row["name"]] = store.merged(rows.get(row["name"], {}), row)
        if part in self.written:
            store.write(path, rows[row["name"]])
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            store.rewrite(path, rows.values())
            self.written.add(part)

    def tidy(self) -> None:
        """Leaves one line for each name."""
        for part in self.written:
            store.rewrite(self.paths[part], self.rows[part].values())
