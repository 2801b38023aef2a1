"""`python -m benchmarks.report`: writes the pages of results and their plot."""

import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks import cells, listing, plot, ratios, store
from benchmarks.cells import NOT_MEASURED, span, table
from benchmarks.ratios import of_copy, over_stock
from benchmarks.store import Row
from benchmarks.symptoms import ranked
from benchmarks.targets import TARGETS, Target

DOCS = Path(__file__).parent.parent / "docs"
WORST_DRAWS, MANY_ROWS = 5, 20
STEPS = {
    "ResNet-50, 256 images": "^whole steps: ResNet",
    "Fine-tuning Llama 3.2 1B, 8,192 tokens, half ignored": "^whole steps: fine-tuning",
    "DLRM, 8,192 examples, with its optimisers": "^whole steps: DLRM",
    "GAT, 6 layers, 2.5M edges": "^graphs: GAT.* 169343 ",
}
OPS = {
    "`max_pool`": "^pooling: max_pool",
    "`avg_pool`": "^pooling: avg_pool",
    "`softmax`, rows of 256 to 262,144": "^softmax: softmax",
    "`cross_entropy`": "^losses: cross_entropy",
    "`linear_cross_entropy`": "^losses: linear_cross_entropy",
    "The same, half the labels ignored": "^heads: .*half ignored",
    "`rms_norm`, `layer_norm`": "^norms: (rms|layer)",
    "`group_norm` with SiLU": "^norms: group",
    "Activations": "^activations",
    "Segment ops": "^segments: segment_",
    "Graph ops": "^graph ops",
    "`embedding_bag`, `embedding_lookup`": "^(segments|recommenders): embedding",
}


def _step_line(label: str, row: Row) -> list[str]:
    def cost(name: str) -> str:
        found = ratios.times(row, name)
        return f"{found['seconds'] * 1e3:.1f} ms, {found['temporary_bytes'] / 1e9:.1f} GB"

    label += cells.marks([row])
    if not ratios.each(over_stock, [row]):
        return [label, NOT_MEASURED, cost("ours") if row["times"] else "", ""]
    return [label, span(over_stock, [row]), cost("ours"), cost(ratios.best_stock(row))]


def _op_line(label: str, found: list[Row]) -> list[str]:
    """Says so if the ratios are those of only some of the rows."""
    values, lacking = ratios.measured(over_stock, found)
    speed = cells.extremes(over_stock, [value for value, _ in values]) if values else NOT_MEASURED
    if values and lacking:
        speed += f" ({len(values)} of {len(found)} rows)"
    return [label + cells.marks(found), speed, span(of_copy, ratios.timed(found), "")]


def headline() -> str:
    """The tables of speeds that the README and the results open with."""
    gpu = ratios.gpu_rows()
    steps = table(
        ["Whole step", "Over the best stock JAX", "Our time and temporary memory", "Stock's"],
        [_step_line(label, *ratios.matching(gpu, pattern)) for label, pattern in STEPS.items()],
    )
    ops = table(
        ["Op", "Over the best stock JAX", "Share of copy bandwidth"],
        [_op_line(label, ratios.matching(gpu, pattern)) for label, pattern in OPS.items()],
    )
    return cells.with_legend(f"{steps}\n\n{ops}")


def _draws(found: dict[str, dict[str, Row]]) -> list[str]:
    lines, worst = [], []
    for where, source in (("GPU", "gpu draws"), ("CPU", "cpu draws")):
        rows = list(found[source].values())
        speeds = [value for value, _ in ratios.measured(over_stock, rows)[0]]
        if not speeds:
            lines.append([where, NOT_MEASURED, "", "", ""])
            continue
        right, failed = (
            sum("error" in row and "failure" not in row for row in rows),
            sum("failure" in row for row in rows),
        )
        median = cells.figure(over_stock, statistics.median(speeds))
        speed = f"{cells.extremes(over_stock, speeds)}, median {median}"
        lines.append([where + cells.marks(rows), len(rows), right, failed, speed])
        worst += [[name, shown] for _, name, shown in ranked(rows)[:WORST_DRAWS]]
    return [
        table(["Device", "Draws", "Agree with float64", "Failed", "Over stock"], lines),
        *[table(["Worst draws", "Why"], worst)] * bool(worst),
    ]


class _Verdict(NamedTuple):
    target: Target
    values: list[tuple[float, Row]]  # least first
    lacking: int  # rows

    @property
    def misses(self) -> int:
        return sum(value < self.target.least for value, _ in self.values)

    def line(self) -> list[str]:
        what = self.target.what + cells.marks([row for _, row in self.values])
        figures = cells.extremes(self.target.measure, [value for value, _ in self.values])
        rows = f"{self.misses} of {len(self.values)}" if self.misses else f"{len(self.values)}"
        rows += f"; {self.lacking} {NOT_MEASURED}" * bool(self.lacking)
        if self.misses and len(self.values) > MANY_ROWS:
            rows += f". Worst: {self.values[0][1]['name']}"
        return [what, figures, rows, *[self.target.cause or "Not profiled."] * bool(self.misses)]


def _targets(found: dict[str, dict[str, Row]]) -> list[str]:
    verdicts = [
        _Verdict(t, *ratios.measured(t.measure, ratios.matching(found[t.source], t.pattern)))
        for t in TARGETS
    ]
    missed = [verdict.line() for verdict in verdicts if verdict.misses]
    met = [verdict.line() for verdict in verdicts if verdict.values and not verdict.misses]
    unknown = [f"- {verdict.target.what}" for verdict in verdicts if not verdict.values]
    return [
        "## Targets missed",
        table(["Target", "Measured", "Rows that miss", "Cause"], missed),
        "## Targets met",
        table(["Target", "Measured", "Rows"], met),
        *["## Targets not measured", "\n".join(unknown)] * bool(unknown),
    ]


def page() -> str:
    found = {
        "gpu": ratios.gpu_rows(),
        "cpu": ratios.rows("cpu"),
        "gpu draws": ratios.drawn_rows(*store.GPUS),
        "cpu draws": ratios.drawn_rows("cpu"),
    }
    rest = [
        "## Random shapes",
        "`python -m benchmarks.shapes` draws shapes, dtypes and options for every op. A draw's "
        "name starts with its seed and its number.",
        *_draws(found),
        *_targets(found),
    ]
    sections = [
        "# Results",
        "Forward plus backward on an H100, against the fastest of several spellings in stock JAX. "
        "[Every row](rows.md) has the times, the winning spellings and the CPU's figures, and "
        "[Performance](performance.md) the method. "
        "`python -m benchmarks.report` writes this page and that of the rows.",
        headline(),
        cells.with_legend("\n\n".join(rest)),
    ]
    return "\n\n".join(sections) + "\n"


def pages() -> dict[str, str]:
    return {"results.md": page(), "rows.md": listing.page()}


if __name__ == "__main__":
    for file, text in pages().items():
        (DOCS / file).write_text(text)
    plot.figure(ratios.gpu_rows()).savefig(DOCS / "h100.png", dpi=100)
