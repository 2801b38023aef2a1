"""Results, one JSON line for each workload. A new measurement replaces the old one."""

import json
import subprocess
from pathlib import Path
from typing import Any

from jaxgpuops._triton import toolchain

type Row = dict[str, Any]

RESULTS = Path(__file__).parent / "results"
GPUS = ("h100", "h200")  # whose files the report reads. They run the same device code.


def describe(error: Exception) -> str:
    """A failure, as a row records it."""
    return f"{type(error).__name__}: {error}"[:300]


def file_for(device_kind: str) -> str:
    """The stem of the name of a device's file: "cpu" or "h100"."""
    return device_kind.removeprefix("NVIDIA ").split()[0].lower()


def origin(commit: str | None) -> Row:
    """What every row records of the code that gave it."""
    asked = ["git", "rev-parse", "--short", "HEAD"]
    return {
        "versions": {name: toolchain.version(name) for name in ("jax", "jax-triton", "triton")},
        "commit": commit or subprocess.check_output(asked, text=True).strip(),
    }


def read(path: Path) -> dict[str, Row]:
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {row["name"]: row for row in rows}


def write(path: Path, row: Row) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}"))
    rows = read(path) | {row["name"]: rounded}
    path.write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
