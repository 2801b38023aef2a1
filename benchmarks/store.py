"""Results, one JSON line for each workload or test. A later line replaces one of the same name."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

type Row = dict[str, Any]

RESULTS = Path(__file__).parent / "results"
GPUS = ("h100", "h200")  # whose files the report reads. They run the same device code.


def file_for(device_kind: str) -> str:
    """Returns the stem of a device's files, such as "cpu", "h100" or "geforce-rtx-4090"."""
    name = device_kind.removeprefix("NVIDIA ").replace("H100 80GB HBM3", "H100")
    return "-".join(name.lower().replace("/", " ").split())


def read(path: Path) -> dict[str, Row]:
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {row["name"]: row for row in rows}


def _line(row: Row) -> str:
    rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded) + "\n"


def write(path: Path, row: Row) -> None:
    """Appends a row, so that a command which is killed loses none of the earlier ones."""
    with path.open("a") as file:
        file.write(_line(row))


def rewrite(path: Path, rows: Iterable[Row]) -> None:
    """Replaces the whole file in one step."""
    unfinished = path.with_suffix(".part")
    unfinished.write_text("".join(map(_line, rows)))
    unfinished.replace(path)


def has_passed(row: Row) -> bool:
    return bool(row) and not row.keys() & {"failure", "skipped"}


def merged(stored: Row, new: Row) -> Row:
    """Returns what to store, so that no failure replaces a good result.

    A row that has not passed becomes the good one's "last_attempt". A baseline or a peer that
    could not run keeps its old time, marked with the commit that it is from.
    """
    if not has_passed(stored):
        return new
    if not has_passed(new):
        return stored | {"last_attempt": new}
    old = stored.get("times", {})
    lost = [name for name in new.get("failures", {}) if name in old]
    kept = {name: {"commit": stored["commit"]} | old[name] for name in lost}
    return new | {"times": new["times"] | kept} if kept else new


def latest(row: Row) -> Row:
    return row.get("last_attempt", row)
