"""Reads the stored timings, and joins each row with what today's workload says about it."""

import functools
import re
from collections.abc import Iterable

from benchmarks import digests, store
from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC, Workload, library_call, workloads

todays_workloads = functools.cache(workloads)


def read(name: str) -> dict[str, Row]:
    return store.read(store.RESULTS / f"{name}.jsonl")


def missing(workload: Workload, row: Row, measured: Iterable[str]) -> list[str]:
    """Returns the baselines that are not among `measured`, and that might have beaten those.

    One that ran out of memory could not. Nor does a ratio wait for an optional library.
    """
    excused = [
        name
        for name, why in row.get("failures", {}).items()
        if name in workload.optional or "RESOURCE_EXHAUSTED" in why
    ]
    return [name for name in workload.plain if name not in {*measured, *excused, DETERMINISTIC}]


def rows(device: str) -> list[Row]:
    """Returns a row for each of today's workloads. Its "times" are empty if it was never timed.

    Each also has the name of its "library" call, its "missing" baselines, the times of its
    "peers", and "is_outdated", which says that its device code has changed since it was timed.
    """
    stored, peers, today = read(device), read(f"{device}-peers"), store.read(digests.TODAY)

    def joined(workload: Workload) -> Row:
        name, row = workload.name, stored.get(workload.name, {})
        times = {n: t for n, t in row.get("times", {}).items() if n in {"ours", *workload.plain}}
        is_changed = row.get("device_code") != today.get(name, row).get("device_code")
        return row | {
            "name": name,
            "group": workload.group,
            "times": times,
            "library": library_call(workload.plain),
            "missing": missing(workload, row, times),
            "peers": peers.get(name, {}).get("times", {}) if workload.peer else None,
            "is_outdated": bool(times) and device != "cpu" and is_changed,
        }

    # On a CPU, workloads that differ only in dtype are the same, and have one name.
    return list({w.name: joined(w) for w in todays_workloads(device == "cpu")}.values())


def gpu_rows() -> list[Row]:
    """Returns each workload's row from the first of `store.GPUS` that has the most to show."""

    def lacks(row: Row) -> tuple[bool, ...]:
        return not row["times"], bool(row["missing"]), row["is_outdated"]

    return [min(of_workload, key=lacks) for of_workload in zip(*map(rows, store.GPUS))]


def with_library(row: Row) -> Row:
    """Adds the name of the library call to a row as the campaign stores it."""
    variants = [*row.get("times", ()), *row.get("failures", ())]
    return {"times": {}, "library": library_call(variants)} | row


def random_cases(*devices: str, file: str = "shapes") -> list[Row]:
    """Returns the stored random cases, each from the first device that has it."""
    found = {n: row for d in reversed(devices) for n, row in read(f"{d}-{file}").items()}
    return list(map(with_library, found.values()))


def timed(found: Iterable[Row]) -> list[Row]:
    return [row for row in found if row["times"]]


def matching(found: Iterable[Row], pattern: str) -> list[Row]:
    """Returns the rows in whose "group: name" the regex is found."""
    return [row for row in found if re.search(pattern, f"{row['group']}: {row['name']}")]
