"""How the pages of results write a figure, a row's name and a table."""

from collections.abc import Iterable
from typing import Any

from benchmarks import ratios
from benchmarks.ratios import Measure
from benchmarks.store import Row

NOT_MEASURED = "not measured"
_MARKS = {
    "†": (
        "was timed before the last change to its device code",
        lambda row: row.get("is_outdated"),
    ),
    "‡": ("was timed on an H200", lambda row: "H200" in row.get("device", "")),
}


def table(header: Iterable[str], body: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return "\n".join(
        "| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *body]
    )


def figure(measure: Measure, value: float) -> str:
    if measure in (ratios.of_copy, ratios.of_copy_if_long):
        return f"{value:.0%}"
    return f"{value:.2f}x" if value < 10 else f"{value:,.0f}x"


def extremes(measure: Measure, values: list[float]) -> str:
    return " to ".join(dict.fromkeys(figure(measure, pick(values)) for pick in (min, max)))


def span(measure: Measure, found: list[Row], otherwise: str = NOT_MEASURED) -> str:
    """The least and the greatest figure, if all the rows have one."""
    values = ratios.each(measure, found)
    return extremes(measure, values) if values else otherwise


def marks(found: list[Row]) -> str:
    return "".join(f" {mark}" for mark, (_, applies) in _MARKS.items() if any(map(applies, found)))


def with_legend(text: str) -> str:
    """The text, and then what the marks in it mean."""
    meanings = [f"{mark} {meaning}." for mark, (meaning, _) in _MARKS.items() if mark in text]
    return "\n\n".join(filter(None, [text, " ".join(meanings)]))


def name(row: Row) -> str:
    return row["name"] + f" (**{row.get('failure')}**)" * ("failure" in row) + marks([row])


def origin(found: Iterable[Row]) -> str:
    """The devices, commits and versions that rows come from."""
    found = [row for row in found if "commit" in row]

    def listed(values: Iterable[str]) -> str:
        return ", ".join(sorted(set(values)))

    devices = listed(row["device"] for row in found if "device" in row)
    versions = listed(f"{n} {version}" for row in found for n, version in row["versions"].items())
    return f"Device: {devices}. Commit {listed(row['commit'] for row in found)}. {versions}."
