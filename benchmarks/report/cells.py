"""How the pages write a figure, a row's name and a table."""

import statistics
from collections.abc import Iterable
from typing import Any

from benchmarks.report import ratios
from benchmarks.report.ratios import Measure
from benchmarks.store import Row

NOT_MEASURED = "not measured"
BOTH_RATIOS = {
    "Over the library call": ratios.over_library,
    "Over the best hand-written JAX": ratios.over_best,
}
_MARKS = {
    "†": ("Timed before the last change to its kernels", lambda row: row.get("is_outdated")),
    "‡": ("Timed on an H200", lambda row: "H200" in row.get("device", "")),
}


def table(header: Iterable[str], body: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return "\n".join(
        "| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *body]
    )


def number(measure: Measure, value: float) -> str:
    if measure in (ratios.of_copy, ratios.of_copy_if_long):
        return f"{value:.0%}"
    if measure is ratios.gigabytes:
        return f"{value:.1f} GB"
    return f"{value:.2f}x" if value < 10 else f"{value:,.0f}x"


def extremes(measure: Measure, values: list[float]) -> str:
    return " to ".join(dict.fromkeys(number(measure, pick(values)) for pick in (min, max)))


def spread(measure: Measure, found: list[Row], with_median: bool = False) -> str:
    """Returns the range of the fair figures, and says so if only some of the rows have one."""
    if not (values := ratios.fair(measure, found)):
        return "only artefacts" if ratios.measured(measure, found)[0] else NOT_MEASURED
    text = extremes(measure, values)
    if with_median:
        text += f", median {number(measure, statistics.median(values))}"
    return text + f" ({len(values)} of {len(found)} rows)" * (len(values) < len(found))


def figure(measure: Measure, row: Row, otherwise: str = NOT_MEASURED) -> str:
    """Returns a row's figure. An artefact is named, and a layout fault has no number at all."""
    if not (values := ratios.each(measure, [row])):
        return otherwise
    text, artefact = number(measure, *values), ratios.artefact(measure, row)
    if artefact == ratios.LAYOUT_FAULT:
        return f"*{artefact}*"
    return f"{text} (*{artefact}*)" if artefact else text


def against(measure: Measure, row: Row) -> str:
    """Returns one of `BOTH_RATIOS`, with the name of the baseline that it is against."""
    if not ratios.each(measure, [row]):
        return NOT_MEASURED
    baseline = row["library"] if measure is ratios.over_library else ratios.best_baseline(row)
    return f"{figure(measure, row)} `{baseline}`"


def cost(row: Row, variant: str = "ours") -> str:
    """Returns a variant's time and temporary memory."""
    return f"{ratios.seconds(row, variant) * 1e3:.1f} ms, {ratios.gigabytes(row, variant):.1f} GB"


def marks(*found: Row) -> str:
    return "".join(f" {mark}" for mark, (_, applies) in _MARKS.items() if any(map(applies, found)))


def legend(text: str) -> str:
    """Returns what the marks in a text mean."""
    return " ".join(f"{mark} {meaning}." for mark, (meaning, _) in _MARKS.items() if mark in text)


def with_legend(text: str) -> str:
    return f"{text}\n\n{legend(text)}".strip()


def name(row: Row) -> str:
    failure = f" (**{' '.join(row['failure'].split())}**)" if "failure" in row else ""
    return row["name"] + failure + marks(row)


def origin(found: Iterable[Row]) -> str:
    """Returns the devices, commits and versions that rows come from."""
    found = [row for row in found if "commit" in row]

    def listed(values: Iterable[str]) -> str:
        return ", ".join(sorted(set(values)))

    devices = listed(row["device"] for row in found if "device" in row)
    versions = listed(f"{n} {version}" for row in found for n, version in row["versions"].items())
    return f"Device: {devices}. Commit {listed(row['commit'] for row in found)}. {versions}."


def interfaces(found: list[Row]) -> str:
    """Returns a table of the median and the worst op, for each interface and size."""

    def cell(measure: Measure, rows: list[Row]) -> str:
        if not (pairs := ratios.measured(measure, rows)[0]):
            return ""
        median, (least, worst) = statistics.median(value for value, _ in pairs), pairs[0]
        return f"{number(measure, median)}, worst {number(measure, least)} `{worst['group']}`"

    groups: dict[str, list[Row]] = {}
    for row in found:
        groups.setdefault(row["name"].partition(":")[0], []).append(row)
    measures = BOTH_RATIOS | {"Its memory over ours": ratios.leaner_than_best}
    return table(
        ["Interface", "Ops", "Failed", *measures],
        [
            [label, len(rows), sum("failure" in row for row in rows)]
            + [cell(measure, rows) for measure in measures.values()]
            for label, rows in sorted(groups.items())
        ],
    )
