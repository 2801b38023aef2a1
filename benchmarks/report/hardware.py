"""Says which of today's device code has run on a GPU, from the stored digests."""

import textwrap
from collections.abc import Iterable

from benchmarks import digests, store
from benchmarks.report import cells, stored


def _ops(rows: Iterable[store.Row]) -> set[str]:
    return {op for row in rows for op in row["ops"]}


def _status() -> dict[str, tuple[list[store.Row], list[store.Row]]]:
    """Returns, for the tests and for the benchmark's rows, those that have run and the others."""
    today = store.read(digests.TODAY)
    stale = set(digests.changed(today))
    found: dict[str, tuple[list[store.Row], list[store.Row]]] = {
        kind: ([], []) for kind in ("tests", "rows")
    }
    for name, row in today.items():
        found["tests" if "ops" in row else "rows"][name in stale].append(row)
    return found


def sentence() -> str:
    """Returns the README's one sentence."""
    tests, rows = (f"{len(ran)} of {len(ran) + len(rest)}" for ran, rest in _status().values())
    gpus = " or ".join(gpu.upper() for gpu in store.GPUS if stored.read(gpu))
    return textwrap.fill(
        f"With today's kernels, {tests} tests against float64 and {rows} benchmark rows have run "
        f"on an {gpus}, and nothing has run on another architecture or on several GPUs.",
        100,
    )


def details() -> str:
    """Returns the counts of tests and rows, and the ops that have a test which has not run."""
    status = _status()
    labels = {"tests": "Tests against float64", "rows": "Rows of the benchmark"}
    counts = cells.table(
        ["", "Have run with today's kernels", "Are new, or have changed since"],
        [[labels[kind], len(ran), len(rest)] for kind, (ran, rest) in status.items()],
    )
    passed, waiting = map(_ops, status["tests"])
    lists = {
        "Every test of these ops has passed": passed - waiting,
        "Some tests of these have not run with today's kernels": waiting & passed,
        "No test of these has run with today's kernels": waiting - passed,
    }
    paragraphs = [
        textwrap.fill(f"{text}: {', '.join(f'`{op}`' for op in sorted(ops))}.", 100)
        for text, ops in lists.items()
        if ops
    ]
    return "\n\n".join([counts, *paragraphs])
