"""What the campaign prints: a line for each result as it comes, and a summary at the end."""

import collections
from collections.abc import Sequence

from benchmarks import symptoms
from benchmarks.harness.planning import Task
from benchmarks.report import cells, stored
from benchmarks.store import Row

EXAMPLE = "tests/docs/test_examples.py::test_the_cnn_reaches_97_percent"
MOST_LISTED = 20
_TITLES = {
    "rows": "Rows",
    "random": "Random cases",
    "tests": "Tests",
    "peers": "Rows of PyTorch peers",
    "interfaces": "Cases through an interface",
}


def state(row: Row | None) -> str:
    if row is None:
        return "left to run"
    return "failed" if "failure" in row else "skipped" if "skipped" in row else "passed"


def _failure(row: Row) -> str:
    return "under compute-sanitizer, " * ("sanitized" in row) + " ".join(row["failure"].split())


def line(row: Row) -> str:
    """Returns a result's figures and failures on one line."""
    parts = [f"FAILED: {_failure(row)}"] if "failure" in row else []
    parts += [f"skipped: {row['skipped']}"] if "skipped" in row else []
    parts += [f"{name} {t['seconds'] * 1e6:,.0f} µs" for name, t in row.get("times", {}).items()]
    parts += [
        f"{name} {sum(p['kernels'].values())} launches, {p['bytes'] / 1e6:.0f} MB, "
        f"{p['temporary_bytes'] / 1e6:.0f} MB temporary"
        for name, p in row.get("programs", {}).items()
    ]
    parts += [f"{name} did not run: {why[:80]}" for name, why in row.get("failures", {}).items()]
    parts += [f"{row['value']:.2g}{row['unit']}"] if "value" in row else []
    return " ".join(f"{row['name']}: {'; '.join(parts) or 'done'}".split())


def _speeds(rows: Sequence[Row]) -> str:
    """Returns each group's range of both ratios. Artefacts are left out, as in the results."""
    lines = []
    for group in sorted({row["group"] for row in rows}):
        found = [row for row in rows if row["group"] == group]
        both = [cells.spread(m, found, with_median=True) for m in cells.BOTH_RATIOS.values()]
        lines.append([group, len(found), *both])
    return cells.table(["Group", "Rows", *cells.BOTH_RATIOS], lines)


def _listed(title: str, lines: Sequence[str]) -> list[str]:
    more = [f"and {len(lines) - MOST_LISTED} more"] * (len(lines) > MOST_LISTED)
    return [title, *[f"  {text}" for text in [*lines[:MOST_LISTED], *more]]] if lines else []


def text(found: Sequence[tuple[Task, Row | None]]) -> str:
    """Sums up each task's latest result, which is None where it is still left to run."""

    def passed(part: str) -> list[Row]:
        return [row for task, row in found if task.part == part and state(row) == "passed"]

    def timed(part: str) -> list[Row]:
        return stored.timed(map(stored.with_library, passed(part)))

    counts, tables = [], [(_speeds, "rows"), (cells.interfaces, "interfaces")]
    for part, title in _TITLES.items():
        if states := collections.Counter(state(row) for task, row in found if task.part == part):
            counts.append(f"{title}: {', '.join(f'{n} {s}' for s, n in sorted(states.items()))}")
    counts += [f"The example's training: {state(r)}" for t, r in found if t.name == EXAMPLE]
    worst = [f"{name}: {why}" for _, name, why in symptoms.ranked(passed("random"))]
    sections = [
        *[[summed(rows)] for summed, part in tables if (rows := timed(part))],
        _listed("Random cases that are worth a look, worst first", worst),
        _listed("Failures", [f"{t.name}: {_failure(r)}" for t, r in found if state(r) == "failed"]),
        counts,
    ]
    return "\n\n".join("\n".join(section) for section in sections if section)
