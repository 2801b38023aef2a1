"""Writes docs/rows.md, the page with every row of the benchmark."""

import collections

from benchmarks import store
from benchmarks.report import cells, ratios, stored
from benchmarks.report.cells import BOTH_RATIOS, NOT_MEASURED, figure, table
from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC, Workload

_INTRODUCTION = """# Every row of the benchmark

[Results](results.md) sums these up. Each ratio names the baseline that it is against, and
[Performance](performance.md#two-ratios) says how those are chosen. A row has no ratio over the best
hand-written JAX until all of its baselines have been timed. Words in italics mark
[an artefact](performance.md#artefacts), which is no measure of the kernels."""


def _absences(found: list[Row]) -> str:
    counts = collections.Counter(
        (name, why.partition(":")[0])
        for row in found
        for name, why in row.get("failures", {}).items()
    )
    listed = [f"{name} ({why}, {count} of the rows)" for (name, why), count in counts.items()]
    return f" Did not run: {'; '.join(listed)}." if listed else ""


def _others(row: Row) -> str:
    """Returns the ratios over XLA's deterministic mode and over the PyTorch peers."""
    rivals = {DETERMINISTIC: ratios.over(DETERMINISTIC)}
    rivals |= {name: ratios.over_peer(name) for name in row.get("peers") or ()}
    figures = {name: figure(measure, row, "") for name, measure in rivals.items()}
    return "; ".join(f"{name} {text}" for name, text in figures.items() if text)


def _timings(found: list[Row], on_gpu: bool) -> str:
    def line(row: Row) -> list[str]:
        if not ratios.each(ratios.seconds, [row]):
            return [cells.name(row), NOT_MEASURED, *[""] * 4]
        spread = f" ± {row['times']['ours']['spread']:.0%}" if on_gpu else ""
        return [
            cells.name(row),
            f"{ratios.seconds(row) * 1e6:,.0f}{spread}",
            *[cells.against(measure, row) for measure in BOTH_RATIOS.values()],
            figure(ratios.of_copy, row, ""),
            _others(row) if on_gpu else figure(ratios.leaner_than_best, row, ""),
        ]

    last = "Over others" if on_gpu else "Its memory over ours"
    return table(["Workload", "µs", *BOTH_RATIOS, "Of copy", last], map(line, found))


def _random_cases(*devices: str) -> list[str]:
    found = stored.random_cases(*devices)
    if not found:
        return ["None has been timed."]
    return [cells.origin(found), _timings(found, on_gpu=devices != ("cpu",))]


def _memory_line(row: Row) -> list[str]:
    def cost(name: str) -> str:
        return f"{cells.cost(row, name)} `{name}`"

    library, leanest = NOT_MEASURED, NOT_MEASURED
    if ratios.each(ratios.over_library, [row]):
        library = cost(row["library"])
    if ratios.each(ratios.over_best, [row]):
        leanest = cost(ratios.best_baseline(row, by=ratios.gigabytes))
    return [cells.name(row), cells.cost(row), library, leanest]


def _gpu_sections() -> list[str]:
    gpu = stored.gpu_rows()
    timed = stored.timed(gpu)
    copies = {row["device"]: row["copy_bytes_per_second"] for row in timed}
    speeds = " and ".join(f"{copy / 1e12:.2f} TB/s on the {kind}" for kind, copy in copies.items())
    peers = stored.read("h100-peers").values()
    sections = [
        "## GPU",
        f"{cells.origin(timed)} A copy ran at {speeds}.{_absences(timed)}",
        f"The PyTorch peers were timed in a separate run. {cells.origin(peers)}",
    ]
    for group in dict.fromkeys(row["group"] for row in gpu):
        members = [row for row in gpu if row["group"] == group]
        sections += [f"### {group.capitalize()}", _timings(members, on_gpu=True)]
    heads, _ = ratios.measured(ratios.seconds, stored.matching(gpu, "linear_|language-model"))
    return [
        *sections,
        "### Temporary memory of a language model's head",
        table(
            ["Workload", "Ours", "The library call", "The leanest hand-written JAX"],
            [_memory_line(row) for _, row in heads],
        ),
        "### Random cases on a GPU",
        *_random_cases(*store.GPUS),
    ]


def _cpu_sections() -> list[str]:
    cpu, overheads = stored.rows("cpu"), stored.read("cpu-overheads")
    return [
        "## CPU",
        f"Two x86-64 cores. {cells.origin(cpu)}{_absences(cpu)}",
        _timings(cpu, on_gpu=False),
        "### Random cases on a CPU",
        *_random_cases("cpu"),
        "### Overheads and growth",
        table(
            ["Measure", "Value"],
            [[name, f"{row['value']:.2g}{row['unit']}"] for name, row in overheads.items()],
        ),
    ]


def _compiled_line(workload: Workload, row: Row) -> list[str]:
    def figures(program: Row) -> list[str]:
        more = "+" * bool(program.get("unknown_loops"))
        return [
            f"{collections.Counter(program['kernels']).total():,}{more}",
            f"{program['bytes'] / 1e6:,.0f}{more}",
            f"{program['temporary_bytes'] / 1e6:,.0f}",
        ]

    programs = row["programs"]
    least = f"{row['least_bytes'] / 1e6:,.0f}" if row["least_bytes"] else ""
    if stored.missing(workload, row, programs):
        return [row["name"], least, *figures(programs["ours"]), NOT_MEASURED]
    winner = min(filter(programs.__contains__, workload.plain), key=lambda n: programs[n]["bytes"])
    pairs = map(" / ".join, zip(figures(programs["ours"]), figures(programs[winner])))
    return [row["name"], least, *pairs, winner]


def _compiled_sections() -> list[str]:
    compiled = stored.read("h100-static")
    known = [w for w in stored.todays_workloads(False) if "programs" in compiled.get(w.name, ())]
    rows = [compiled[workload.name] for workload in known]
    return [
        "## Compiled for an H100",
        "These are counts from compiled programs, and no timings. Each pair is ours / the baseline "
        "that moves least, by [this count](performance.md#bytes-without-a-gpu). A + marks a "
        "program with a loop of unknown length, which is counted once. Attention is XLA's here and "
        "cuDNN's on a GPU, so the fine-tuning step is larger than where it is timed. "
        f"{cells.origin(rows)}{_absences(rows)}",
        table(
            ["Workload", "Least MB", "Launches", "MB", "Temporary MB", "Baseline"],
            map(_compiled_line, known, rows),
        ),
    ]


def page() -> str:
    gpu = cells.with_legend("\n\n".join(_gpu_sections()))
    return "\n\n".join([_INTRODUCTION, gpu, *_cpu_sections(), *_compiled_sections()]) + "\n"
