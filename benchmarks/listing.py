"""The page with every row of the benchmark."""

import collections

from benchmarks import cells, ratios, store
from benchmarks.cells import NOT_MEASURED, span, table
from benchmarks.ratios import best_stock, of_copy, over_stock, seconds
from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC, Workload


def _absences(found: list[Row]) -> str:
    counts = collections.Counter(
        (name, why.partition(":")[0])
        for row in found
        for name, why in row.get("failures", {}).items()
    )
    listed = [f"{name} ({why}, {count} of the rows)" for (name, why), count in counts.items()]
    return f" Did not run: {'; '.join(listed)}." if listed else ""


def _against_stock(row: Row) -> list[str]:
    """The ratio, the spelling that it is against, and the share of a copy's bandwidth."""
    winner = best_stock(row) if ratios.each(over_stock, [row]) else ""
    return [span(over_stock, [row]), winner, span(of_copy, [row], "")]


def _gpu_line(row: Row) -> list[str]:
    if not row["times"]:
        return [cells.name(row), NOT_MEASURED, *[""] * 4]
    rivals = {name: ratios.over_peer(name) for name in row["peers"]}
    others = [
        f"{name} {span(measure, [row])}"
        for name, measure in ({DETERMINISTIC: ratios.over(DETERMINISTIC)} | rivals).items()
        if ratios.each(measure, [row])
    ]
    time = f"{seconds(row) * 1e6:,.0f} ± {row['times']['ours']['spread']:.0%}"
    return [cells.name(row), time, *_against_stock(row), ", ".join(others)]


def _memory_line(row: Row) -> list[str]:
    def cost(name: str) -> str:
        gigabytes = row["times"][name]["temporary_bytes"] / 1e9
        return f"{gigabytes:.2f} GB, {seconds(row, name) * 1e3:.1f} ms"

    if not ratios.each(over_stock, [row]):
        return [row["name"], cost("ours"), NOT_MEASURED, NOT_MEASURED]
    rivals = best_stock(row), best_stock(row, by="temporary_bytes")
    return [row["name"], cost("ours"), *[f"{cost(name)} ({name})" for name in rivals]]


def _gpu_sections() -> list[str]:
    gpu = ratios.gpu_rows()
    timed = ratios.timed(gpu.values())
    copies = {row["device"]: row["copy_bytes_per_second"] for row in timed}
    speeds = " and ".join(f"{copy / 1e12:.2f} TB/s on the {kind}" for kind, copy in copies.items())
    peers = store.read(store.RESULTS / "h100-peers.jsonl")
    sections = [
        "## GPU",
        f"{cells.origin(timed)} A copy ran at {speeds}.{_absences(timed)}",
        f"The PyTorch peers were timed in a separate run. {cells.origin(peers.values())}",
        "![Speed over stock JAX and share of copy bandwidth](h100.png)",
    ]
    header = ["Workload", "µs", "Over stock", "Best stock", "Of copy", "Over others"]
    for group in dict.fromkeys(row["group"] for row in gpu.values()):
        lines = [_gpu_line(row) for row in gpu.values() if row["group"] == group]
        sections += [f"### {group.capitalize()}", table(header, lines)]
    heads = ratios.timed(ratios.matching(gpu, "linear_|language-model"))
    return [
        *sections,
        "### Temporary memory of a language model's head",
        table(["Workload", "Ours", "Fastest stock", "Leanest stock"], map(_memory_line, heads)),
    ]


def _cpu_line(row: Row) -> list[str]:
    memory = span(ratios.leaner_than_stock, [row], "")
    return [cells.name(row), f"{seconds(row) * 1e6:,.0f}", *_against_stock(row), memory]


def _cpu_sections() -> list[str]:
    cpu = ratios.timed(ratios.rows("cpu").values())
    overheads = store.read(store.RESULTS / "cpu-overheads.jsonl")
    header = ["Workload", "µs", "Over stock", "Best stock", "Of copy", "Its memory over ours"]
    return [
        "## CPU",
        f"Two x86-64 cores. {cells.origin(cpu)}{_absences(cpu)}",
        table(header, map(_cpu_line, cpu)),
        "### Overheads and growth",
        table(
            ["Measure", "Value"],
            [[n, f"{r['value']:.2g}{r['unit']}"] for n, r in overheads.items()],
        ),
    ]


def _static_line(workload: Workload, row: Row) -> list[str]:
    def figures(program: Row) -> list[str]:
        more = "+" * bool(program.get("unknown_loops"))
        return [
            f"{collections.Counter(program['kernels']).total():,}{more}",
            f"{program['bytes'] / 1e6:,.0f}{more}",
            f"{program['temporary_bytes'] / 1e6:,.0f}",
        ]

    programs = row["programs"]
    least = f"{row['least_bytes'] / 1e6:,.0f}" if row["least_bytes"] else ""
    if ratios.missing(workload, row, programs):
        return [row["name"], least, *figures(programs["ours"]), NOT_MEASURED]
    winner = min(filter(programs.__contains__, workload.stock), key=lambda n: programs[n]["bytes"])
    pairs = map(" / ".join, zip(figures(programs["ours"]), figures(programs[winner])))
    return [row["name"], least, *pairs, winner]


def _static_sections() -> list[str]:
    static = store.read(store.RESULTS / "h100-static.jsonl")
    known = [w for w in ratios.todays_workloads(False) if w.name in static]
    rows = [static[workload.name] for workload in known]
    return [
        "## Compiled for an H100",
        "Each pair is ours / the stock spelling that moves least, by "
        "[this count](performance.md#bytes-without-a-gpu). A + marks a program with a loop of "
        f"unknown length, which is counted once. {cells.origin(rows)}{_absences(rows)}",
        table(
            ["Workload", "Least MB", "Launches", "MB", "Temporary MB", "Stock spelling"],
            map(_static_line, known, rows),
        ),
    ]


def page() -> str:
    sections = [
        "# Every row of the benchmark",
        "[Results](results.md) sums these up, and [Performance](performance.md) has the method. A "
        "row shows a ratio only once it has been timed against all of its stock spellings.",
        cells.with_legend("\n\n".join(_gpu_sections())),
        *_cpu_sections(),
        *_static_sections(),
    ]
    return "\n\n".join(sections) + "\n"
