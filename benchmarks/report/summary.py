"""Writes docs/results.md: the whole steps, each family's range of ratios, and the targets."""

import statistics

from benchmarks import store
from benchmarks.report import cells, ratios, stored
from benchmarks.report.cells import BOTH_RATIOS, NOT_MEASURED, table
from benchmarks.report.targets import TARGETS, Target
from benchmarks.store import Row

_INTRODUCTION = """# Results

Each figure is of forward plus backward, against [two baselines](performance.md#two-ratios): the
library call that a user would replace, and the best hand-written JAX. Outside the targets, a range
leaves out [artefacts](performance.md#artefacts) and what is not measured, and says how many rows
remain. [Every row](rows.md) has all the times. `python -m docs.build` writes both pages from
`benchmarks/results/`."""
MANY_ROWS = 20  # a target with more names its worst
STEPS = {
    "ResNet-50, 256 images": "^whole steps: ResNet",
    "Fine-tuning Llama 3.2 1B, 8,192 tokens, half ignored": "^whole steps: fine-tuning",
    "DLRM, 8,192 examples, with its optimisers": "^whole steps: DLRM",
    "GCN, 3 layers, 2.5M edges, bfloat16": "^graphs: GCN bf16.* 169343 ",
    "GraphSAGE, 3 layers, 2.5M edges, bfloat16": "^graphs: GraphSAGE bf16.* 169343 ",
    "GAT, 6 layers, 2.5M edges": "^graphs: GAT .* 169343 ",
    "GATv2, 3 layers, 2.5M edges": "^graphs: GATv2 ",
    "Mamba 130M, 8 x 2,048 tokens": "^whole steps: Mamba",
    "PointNet++, 32 clouds of 4,096 points": "^whole steps: PointNet",
    "Conformer with CTC, 32 x 750 frames": "^whole steps: Conformer",
}
FAMILIES = {
    "`max_pool`": "^pooling: max_pool",
    "`avg_pool`": "^pooling: avg_pool",
    "`softmax`, rows of 256 to 262,144": "^softmax: softmax",
    "`cross_entropy`": "^losses: cross_entropy",
    "`linear_cross_entropy`": "^losses: linear_cross_entropy",
    "The same, half the labels ignored": "^heads: .*half ignored",
    "`linear_recurrence`": "^scans: linear_recurrence",
    "`selective_scan`": "^scans: selective_scan, ",
    "`top_k`": "^selection: top_k",
    "`nearest`": "^selection: nearest",
    "`sample`": "^selection: sample",
    "`ctc_loss`": "^sequence losses: ctc_loss",
    "`transducer_loss`, `linear_transducer_loss`": "^sequence losses: .*transducer",
    "`rms_norm`, `layer_norm`": "^norms: (rms|layer)",
    "`group_norm` with SiLU": "^norms: group",
    "Norms with adaLN, FiLM or a shift": "^modulated norms",
    "Activations": "^activations",
    "Segment ops": "^segments: segment_",
    "Graph ops": "^graph ops",
    "`embedding_bag`, `embedding_lookup`": "^(segments|recommenders): embedding",
}


def _steps(gpu: list[Row]) -> str:
    def line(label: str, row: Row) -> list[str]:
        cost = cells.cost(row) if ratios.each(ratios.seconds, [row]) else NOT_MEASURED
        both = [cells.against(measure, row) for measure in BOTH_RATIOS.values()]
        return [label + cells.marks(row), cost, *both]

    return table(
        ["Step", "Our time and temporary memory", *BOTH_RATIOS],
        [line(label, *stored.matching(gpu, pattern)) for label, pattern in STEPS.items()],
    )


def _families(gpu: list[Row]) -> str:
    def line(label: str, found: list[Row]) -> list[str]:
        shares = ratios.fair(ratios.of_copy, found)
        return [
            label + cells.marks(*found),
            *[cells.spread(measure, found) for measure in BOTH_RATIOS.values()],
            cells.extremes(ratios.of_copy, shares) if shares else "",
        ]

    return table(
        ["Op", *BOTH_RATIOS, "Share of copy bandwidth"],
        [line(label, stored.matching(gpu, pattern)) for label, pattern in FAMILIES.items()],
    )


def _overall(sources: dict[str, list[Row]]) -> str:
    def line(label: str, found: list[Row]) -> list[object]:
        failed = sum("failure" in row for row in found)
        right = sum("error" in row and "failure" not in row for row in found)
        both = [cells.spread(measure, found, with_median=True) for measure in BOTH_RATIOS.values()]
        return [label + cells.marks(*found), len(stored.timed(found)), right, failed, *both]

    return table(
        ["Rows", "Timed", "Passed a check against float64", "Failed", *BOTH_RATIOS],
        [line(label, found) for label, found in sources.items()],
    )


def _interfaces(label: str, *devices: str) -> list[str]:
    found = stored.random_cases(*devices, file="interfaces")
    if not found:
        return [f"On {label}: {NOT_MEASURED}."]
    return [f"On {label}. {cells.origin(found)}", cells.interfaces(found)]


def _verdict(target: Target, found: list[Row]) -> tuple[str, list[str]]:
    """Returns "missed", "met" or `NOT_MEASURED`, and the target's line in that table."""
    measure = target.measure
    values, lacking = ratios.measured(measure, stored.matching(found, target.pattern))
    if not values:
        return NOT_MEASURED, [target.what]
    figures, rows = [value for value, _ in values], [row for _, row in values]
    if target.of_median:
        median = statistics.median(figures)
        shown, count = cells.number(measure, median), f"the median of {len(rows)}"
        is_missed = not target.is_met_by(median)
    else:
        ends = [cells.figure(measure, row) for row in (rows[0], rows[-1])]
        misses = sum(not target.is_met_by(value) for value in figures)
        shown, is_missed = " to ".join(dict.fromkeys(ends)), misses > 0
        count = f"{misses} of {len(rows)}" if misses else f"{len(rows)}"
    count += f"; {lacking} {NOT_MEASURED}" * bool(lacking)
    line = [target.what + cells.marks(*rows), shown, count]
    if not is_missed:
        return "met", line
    if len(rows) > MANY_ROWS:
        line[-1] += f". Worst: {rows[0]['name']}"
    return "missed", [*line, target.cause or "Not profiled."]


def _targets(sources: dict[str, list[Row]]) -> list[str]:
    lines: dict[str, list[list[str]]] = {"missed": [], "met": [], NOT_MEASURED: []}
    for target in TARGETS:
        verdict, line = _verdict(target, sources[target.source])
        lines[verdict].append(line)
    unknown = "\n".join(f"- {what}" for [what] in lines[NOT_MEASURED])
    return [
        "## Targets missed",
        'A target is for the GPU unless it names the CPU. "The best" is the best hand-written JAX.',
        table(["Target", "Measured", "Rows that miss", "Cause"], lines["missed"]),
        "## Targets met",
        table(["Target", "Measured", "Rows"], lines["met"]),
        *["## Targets not measured", unknown] * bool(unknown),
    ]


def page() -> str:
    sources = {
        "GPU": stored.gpu_rows(),
        "GPU, random cases": stored.random_cases(*store.GPUS),
        "CPU": stored.rows("cpu"),
        "CPU, random cases": stored.random_cases("cpu"),
    }
    sections = [
        _INTRODUCTION,
        "## Whole steps on an H100",
        _steps(sources["GPU"]),
        "## Ops on an H100",
        _families(sources["GPU"]),
        "## All rows, and random cases",
        "A [random case](measuring.md#random-shapes) has a random shape, dtype and options. "
        "Every op has some.",
        _overall(sources),
        "## Each interface",
        "One small and one large random case of every op, beside plain JAX "
        "[through the same interface](measuring.md#interfaces).",
        *_interfaces("a GPU", *store.GPUS),
        *_interfaces("a CPU", "cpu"),
        *_targets(sources),
    ]
    return cells.with_legend("\n\n".join(sections)) + "\n"
