"""The stored timings, and the figures that they bear out."""

import functools
import re
from collections.abc import Callable, Iterable

from benchmarks import digests, store
from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC, Workload, workloads

LONG_SECONDS = 100e-6  # a shorter call mostly measures the host's dispatch

type Measure = Callable[[Row], float | None]  # None for a row that it does not apply to


class NotMeasured(Exception):
    """A row does not hold what a figure needs."""


def missing(workload: Workload, row: Row, measured: Iterable[str]) -> list[str]:
    """The stock spellings that might beat those in a row.

    One that ran out of memory could not. Nor does a ratio wait for an optional library.
    """
    excused = [
        name
        for name, why in row.get("failures", {}).items()
        if name in workload.optional or "RESOURCE_EXHAUSTED" in why
    ]
    return [name for name in workload.stock if name not in {*measured, *excused, DETERMINISTIC}]


def _read(name: str) -> dict[str, Row]:
    return store.read(store.RESULTS / f"{name}.jsonl")


todays_workloads = functools.cache(workloads)


def rows(device: str) -> dict[str, Row]:
    """A row for each of today's workloads, with its "peers" and its "missing" spellings.

    Its "times" are empty if it has not been timed. It "is_outdated" if its device code has changed.
    """
    stored, peers, today = _read(device), _read(f"{device}-peers"), store.read(digests.TODAY)
    found = {}
    for workload in todays_workloads(device == "cpu"):
        name, row = workload.name, stored.get(workload.name, {})
        times = {n: t for n, t in row.get("times", {}).items() if n in {"ours", *workload.stock}}
        is_changed = row.get("device_code") != today.get(name, row).get("device_code")
        found[name] = row | {
            "name": name,
            "group": workload.group,
            "times": times,
            "peers": peers.get(name, {}).get("times", {}),
            "has_peers": workload.peer is not None,
            "missing": missing(workload, row, times),
            "is_outdated": bool(times) and device != "cpu" and is_changed,
        }
    return found


def gpu_rows() -> dict[str, Row]:
    """Each workload's row from the first of `store.GPUS` that has the most to show."""

    def lacks(row: Row) -> tuple[bool, ...]:
        return not row["times"], bool(row["missing"]), row["is_outdated"]

    found = list(map(rows, store.GPUS))
    return {name: min((of_gpu[name] for of_gpu in found), key=lacks) for name in found[0]}


def drawn_rows(*devices: str) -> dict[str, Row]:
    """The timed draws of `benchmarks.shapes`, each from the first device that has it."""
    found = {n: row for d in reversed(devices) for n, row in _read(f"{d}-shapes").items()}
    return {name: {"times": {}} | row for name, row in found.items()}


def timed(found: Iterable[Row]) -> list[Row]:
    return [row for row in found if row["times"]]


def matching(found: dict[str, Row], pattern: str) -> list[Row]:
    return [row for row in found.values() if re.search(pattern, f"{row['group']}: {row['name']}")]


def times(row: Row, name: str = "ours") -> Row:
    if name not in row["times"]:
        raise NotMeasured
    return row["times"][name]


def seconds(row: Row, name: str = "ours") -> float:
    return times(row, name)["seconds"]


def best_stock(row: Row, by: str = "seconds") -> str:
    """The best spelling in XLA's default mode, which need not be deterministic."""
    names = [name for name in row["times"] if name not in ("ours", DETERMINISTIC)]
    if row.get("missing") or not names:
        raise NotMeasured
    return min(names, key=lambda name: row["times"][name][by])


def over(name: str) -> Measure:
    return lambda row: seconds(row, name) / seconds(row)


def over_peer(name: str) -> Measure:
    def ratio(row: Row) -> float | None:
        if not row["has_peers"]:
            return None
        if row["missing"] or name not in row["peers"]:
            raise NotMeasured
        return row["peers"][name]["seconds"] / seconds(row)

    return ratio


def over_stock(row: Row) -> float:
    return seconds(row, best_stock(row)) / seconds(row)


def leaner_than_stock(row: Row) -> float:
    """The fastest stock spelling's memory over ours, with the inputs and the results in both."""
    if "array_bytes" not in row:
        raise NotMeasured
    stock, ours = (times(row, name)["temporary_bytes"] for name in (best_stock(row), "ours"))
    return (row["array_bytes"] + stock) / (row["array_bytes"] + ours)


def of_copy(row: Row) -> float | None:
    taken = seconds(row)
    return row["least_bytes"] and row["least_bytes"] / taken / row["copy_bytes_per_second"]


def of_copy_if_long(row: Row) -> float | None:
    return of_copy(row) if seconds(row) > LONG_SECONDS else None


def measured(measure: Measure, found: Iterable[Row]) -> tuple[list[tuple[float, Row]], int]:
    """Each row that has the measure, with it, least first; and how many rows still lack it."""
    values, lacking = [], 0
    for row in found:
        try:
            if (value := measure(row)) is not None:
                values.append((value, row))
        except NotMeasured:
            lacking += 1
    return sorted(values, key=lambda pair: pair[0]), lacking


def each(measure: Measure, found: Iterable[Row]) -> list[float]:
    """The measure of every row, or of none unless all of them have it."""
    values, lacking = measured(measure, found)
    return [] if lacking else [value for value, _ in values]
