"""The figures that can be worked out from one row of timings, and which ratios are artefacts."""

from collections.abc import Callable, Iterable

from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC

LONG_SECONDS = 100e-6  # a shorter call mostly measures the host's dispatch
SLOW_PATH_RATIO = 20
CHECKPOINT_GAIN = 1.15
LAYOUT_FAULT, SLOW_PATH, SAVED_VALUES = "layout fault", "slow path", "saved values"

type Measure = Callable[[Row], float | None]  # None for a row that it does not apply to


class NotMeasured(Exception):
    """A row does not hold what a figure needs."""


def _times(row: Row, name: str) -> Row:
    if name not in row["times"] or "failure" in row:  # a wrong result has no speed
        raise NotMeasured
    return row["times"][name]


def seconds(row: Row, name: str = "ours") -> float:
    return _times(row, name)["seconds"]


def gigabytes(row: Row, name: str = "ours") -> float:
    """Returns the temporary memory of a variant's compiled program."""
    return _times(row, name)["temporary_bytes"] / 1e9


def best_baseline(row: Row, by: Callable[[Row, str], float] = seconds) -> str:
    """Returns the fastest baseline in XLA's default mode, if all of them have been timed."""
    names = [name for name in row["times"] if name not in ("ours", DETERMINISTIC)]
    if row.get("missing") or not names:
        raise NotMeasured
    return min(names, key=lambda name: by(row, name))


def over(name: str) -> Measure:
    return lambda row: seconds(row, name) / seconds(row)


def over_library(row: Row) -> float:
    """Returns our speed over the library call that a user would replace."""
    return seconds(row, row["library"]) / seconds(row)


def over_best(row: Row) -> float:
    """Returns our speed over the best hand-written JAX, which is the fastest baseline."""
    return seconds(row, best_baseline(row)) / seconds(row)


def over_peer(name: str) -> Measure:
    def ratio(row: Row) -> float | None:
        if row["peers"] is None:
            return None
        if name not in row["peers"]:
            raise NotMeasured
        return row["peers"][name]["seconds"] / seconds(row)

    return ratio


def leaner_than_best(row: Row) -> float:
    """Returns the fastest baseline's memory over ours, with the inputs and results in both."""
    if "array_bytes" not in row:
        raise NotMeasured
    arrays = row["array_bytes"] / 1e9
    return (arrays + gigabytes(row, best_baseline(row))) / (arrays + gigabytes(row))


def of_copy(row: Row) -> float | None:
    """Returns the op's least bytes over our time, as a share of a copy's bandwidth."""
    taken = seconds(row)
    return row["least_bytes"] and row["least_bytes"] / taken / row["copy_bytes_per_second"]


def of_copy_if_long(row: Row) -> float | None:
    return of_copy(row) if seconds(row) > LONG_SECONDS else None


def artefact(measure: Measure, row: Row) -> str | None:
    """Says why a row's ratio is no fair measure of the kernels, or returns None if it is one.

    docs/performance.md explains the three answers.
    """
    if measure in (of_copy, of_copy_if_long, gigabytes, leaner_than_best):
        return None
    if measure is over_library and row["name"].startswith("GAT ") and row["device"] != "cpu":
        return LAYOUT_FAULT
    if (measure(row) or 0) >= SLOW_PATH_RATIO:
        return SLOW_PATH
    if measure is over_library and (again := f"{row['library']}, checkpoint") in row["times"]:
        gain = seconds(row, row["library"]) / seconds(row, again)
        return SAVED_VALUES if gain >= CHECKPOINT_GAIN else None
    return None


def measured(measure: Measure, found: Iterable[Row]) -> tuple[list[tuple[float, Row]], int]:
    """Returns each figure with its row, least first, and the number of rows that still lack it."""
    values, lacking = [], 0
    for row in found:
        try:
            if (value := measure(row)) is not None:
                values.append((value, row))
        except NotMeasured:
            lacking += 1
    return sorted(values, key=lambda pair: pair[0]), lacking


def each(measure: Measure, found: Iterable[Row]) -> list[float]:
    """Returns the figure of every row, or an empty list unless all of them have it."""
    values, lacking = measured(measure, found)
    return [] if lacking else [value for value, _ in values]


def fair(measure: Measure, found: Iterable[Row]) -> list[float]:
    """Returns the figures that are measured and are no artefacts, least first."""
    return [value for value, row in measured(measure, found)[0] if not artefact(measure, row)]
