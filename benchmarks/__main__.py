"""`python -m benchmarks`: checks and times every op beside stock JAX, forward plus backward."""

import argparse
import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for the peers

import jax

from benchmarks import measure, static, store
from benchmarks.workloads import Workload, workloads
from jaxgpuops._triton import toolchain


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for 'group: name'")
    parser.add_argument("--static", action="store_true", help="compile for an H100; needs no GPU")
    parser.add_argument(
        "--peers", metavar="PYTHON", help="time the PyTorch peers with this Python instead"
    )
    parser.add_argument(
        "--fastest-only",
        action="store_true",
        help=f"keep the stored times of stock spellings that were over {measure.CLOSE}x the best",
    )
    parser.add_argument("--no-check", action="store_true", help="skip the float64 reference")
    parser.add_argument("--profile", action="store_true", help="also time each GPU kernel")
    parser.add_argument("--output", type=Path, default=store.RESULTS, help="the results' folder")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    return parser.parse_args()


def _summary(row: dict[str, Any]) -> str:
    times = [f"{name} {t['seconds'] * 1e6:.0f} us" for name, t in row.get("times", {}).items()]
    sizes = [
        f"{name} {p['kernels'].total()} launches, {p['bytes'] / 1e6:.0f} MB, "
        f"{p['temporary_bytes'] / 1e6:.0f} MB temporary"
        for name, p in row.get("programs", {}).items()
    ]
    failures = [f"{name} failed: {why[:80]}" for name, why in row.get("failures", {}).items()]
    return "; ".join(filter(None, [*times, *sizes, *failures, row.get("failure")]))


def _peer_rows(python: str, selected: list[Workload]) -> Any:
    chosen = {w.name: w for w in selected if w.peer and w.group != "other shapes"}
    command = [python, "-m", "benchmarks.peers"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        assert peer.stdin and peer.stdout
        json.dump({name: workload.peer for name, workload in chosen.items()}, peer.stdin)
        peer.stdin.close()
        for row in (json.loads(line) for line in peer.stdout if line.startswith("{")):
            yield chosen[row["name"]], row


def main() -> int:
    options = _arguments()
    if options.static:
        jax.config.update("jax_platforms", "cpu")
    small = not options.static and not toolchain.has_nvidia_gpu()
    selected = [w for w in workloads(small) if re.search(options.pattern, f"{w.group}: {w.name}")]
    kind = jax.devices()[0].device_kind
    file, common = store.file_for(kind), {"device": kind} | store.origin(options.commit)
    rows: Iterator[tuple[Workload, store.Row]]
    if options.static:
        file, common["device"] = "h100-static", "none"
        rows = ((workload, static.row(workload)) for workload in selected)
    elif options.peers:
        file, rows = f"{file}-peers", _peer_rows(options.peers, selected)
    else:
        common["copy_bytes_per_second"] = measure.copy_bandwidth(small)
        stored: dict[str, store.Row] = {}
        for folder in (store.RESULTS, options.output) if options.fastest_only else ():
            stored |= store.read(folder / f"{file}.jsonl")
        rows = measure.rows(selected, not options.no_check, options.profile, stored)

    failures = 0
    for workload, row in rows:
        store.write(
            options.output / f"{file}.jsonl",
            {"name": workload.name, "group": workload.group} | common | row,
        )
        failures += "failure" in row
        print(f"{workload.name}: {_summary(row)}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
