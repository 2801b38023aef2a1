"""`python -m benchmarks.report`: writes docs/results.md and its plot from the stored results."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import store, targets
from benchmarks.targets import Row, of_copy, over_stock, seconds
from benchmarks.workloads import DETERMINISTIC

DOCS = Path(__file__).parent.parent / "docs"


def rows(device: str) -> dict[str, Row]:
    peers = store.read(store.RESULTS / f"{device}-peers.jsonl")
    found = store.read(store.RESULTS / f"{device}.jsonl")
    return {
        n: row | {"peers": peers.get(n, {}).get("times", {})}
        for n, row in found.items()
        if "times" in row
    }


def _table(header: Iterable[str], body: Iterable[Iterable[Any]]) -> str:
    header = list(header)
    return "\n".join(
        "| " + " | ".join(map(str, line)) + " |" for line in [header, ["---"] * len(header), *body]
    )


def _times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:,.0f}x"


def _verdict(target: targets.Target) -> list[str]:
    matching = [
        r
        for r in rows(target.device).values()
        if re.search(target.pattern, f"{r['group']}: {r['name']}")
    ]
    try:
        values = [target.measure(row) for row in matching]
        shown = "{:.0%}".format if target.measure is of_copy else _times
        figure = " to ".join(dict.fromkeys(map(shown, (min(values), max(values)))))
    except (KeyError, ValueError):
        return [target.what, "not measured", "", ""]
    misses = sum(value < target.least for value in values)
    if misses:
        return [target.what, f"**missed** on {misses} of {len(values)}", figure, target.cause]
    return [target.what, "met", figure, ""]


def _origin(found: dict[str, Row]) -> str:
    first = next(iter(found.values()))
    versions = ", ".join(f"{name} {version}" for name, version in first["versions"].items())
    commits = ", ".join(sorted({row["commit"] for row in found.values()}))
    return f"Device: {first['device']}. Commit {commits}. {versions}."


def _gpu_line(row: Row) -> list[str]:
    others = [
        f"{name} {_times(targets.over(name)(row))}"
        for name in [DETERMINISTIC, *row["peers"]]
        if name in row["times"] | row["peers"]
    ]
    return [
        row["name"] + f" (**{row.get('failure')}**)" * ("failure" in row),
        f"{seconds(row) * 1e6:,.0f} ± {row['times']['ours']['spread']:.0%}",
        _times(over_stock(row)),
        f"{of_copy(row):.0%}" if row["least_bytes"] else "",
        ", ".join(others),
    ]


def _static_line(row: Row) -> list[str]:
    ours = row["programs"]["ours"]
    stock = min(
        (p for name, p in row["programs"].items() if name != "ours"), key=lambda p: p["bytes"]
    )
    megabytes = [
        f"{ours[key] / 1e6:,.0f} / {stock[key] / 1e6:,.0f}" for key in ("bytes", "temporary_bytes")
    ]
    least = f"{row['least_bytes'] / 1e6:,.0f}" if row["least_bytes"] else ""
    return [row["name"], f"{len(ours['kernels'])} / {len(stock['kernels'])}", least, *megabytes]


def page() -> str:
    gpu, cpu = rows("h100"), rows("cpu")
    static, peers, overheads = (
        store.read(store.RESULTS / f"{n}.jsonl")
        for n in ("h100-static", "h100-peers", "cpu-overheads")
    )
    copy = next(iter(gpu.values()))["copy_bytes_per_second"]
    sections = [
        "# Results",
        "`python -m benchmarks.report` writes this page from `benchmarks/results/`. "
        "[Performance](performance.md) has the method and how to read the figures.",
        "## Targets",
        _table(
            ["Target", "Verdict", "Measured", "Cause of the miss"], map(_verdict, targets.TARGETS)
        ),
        "## H100",
        f"{_origin(gpu)} A copy ran at {copy / 1e12:.2f} TB/s.",
        f"The peers were timed in a separate run. {_origin(peers)}",
        "![Speed over stock JAX and share of copy bandwidth on an H100](h100.png)",
    ]
    for group in dict.fromkeys(row["group"] for row in gpu.values()):
        lines = [_gpu_line(row) for row in gpu.values() if row["group"] == group]
        sections += [
            f"### {group.capitalize()}",
            _table(["Workload", "µs", "Over stock", "Of copy", "Over others"], lines),
        ]
    heads = [row for name, row in gpu.items() if name.startswith("linear_cross_entropy")]
    sections += [
        "### Temporary memory of a language-model head, in GB",
        _table(
            ["Workload", *heads[0]["times"]],
            [
                [r["name"], *[f"{t['temporary_bytes'] / 1e9:.2f}" for t in r["times"].values()]]
                for r in heads
            ],
        ),
        "## CPU",
        f"Two x86-64 cores. {_origin(cpu)}",
        _table(
            ["Workload", "µs", "Over stock"],
            [[n, f"{seconds(r) * 1e6:,.0f}", _times(over_stock(r))] for n, r in cpu.items()],
        ),
        "### Overheads and growth",
        _table(
            ["Measure", "Value"],
            [[n, f"{r['value']:.2g}{r['unit']}"] for n, r in overheads.items()],
        ),
        "## Compiled for an H100",
        "Each pair is ours / the stock spelling that moves least. Bytes are the sizes of each "
        "kernel's operands and results. They leave out loops, and count in full an array that "
        "is only gathered from or updated in place.",
        _table(
            ["Workload", "Kernels", "Least MB", "MB", "Temporary MB"],
            map(_static_line, static.values()),
        ),
    ]
    return "\n\n".join(sections) + "\n"


def plot() -> Figure:
    shown = [
        r
        for r in rows("h100").values()
        if r["group"] in ("pooling", "losses", "softmax", "segments", "training steps")
    ]
    figure = Figure(figsize=(11, 0.22 * len(shown) + 1), layout="constrained")
    speed, share = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    names, ratios = [row["name"] for row in shown], [over_stock(row) for row in shown]
    bars = speed.barh(
        names, [min(r, 8) for r in ratios], color=["C0" if r >= 1 else "C3" for r in ratios]
    )
    speed.bar_label(bars, list(map(_times, ratios)), padding=2, fontsize=8)
    speed.axvline(1, color="black", linewidth=0.8)
    speed.set(
        xlim=(0, 9.5), ylim=(len(shown) - 0.4, -0.6), xlabel="Speed over stock JAX (bars end at 8x)"
    )
    speed.tick_params("y", labelsize=8)
    share.barh(
        names, [100 * of_copy(row) if row["least_bytes"] else 0 for row in shown], color="C2"
    )
    share.set(xlabel="% of copy bandwidth, where defined")
    figure.suptitle("Forward plus backward on an H100")
    return figure


if __name__ == "__main__":
    (DOCS / "results.md").write_text(page())
    plot().savefig(DOCS / "h100.png", dpi=100)
