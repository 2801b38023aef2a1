"""The README's figures. None of them is an artefact, and each says what it is against."""

import statistics
import textwrap
from typing import NamedTuple

from benchmarks.report import cells, ratios, stored
from benchmarks.report.cells import BOTH_RATIOS, NOT_MEASURED
from benchmarks.report.ratios import Measure, over_best, over_library
from benchmarks.store import Row


class Headline(NamedTuple):
    label: str
    library: str  # the library call, in a reader's words
    pattern: str  # for the "group: name" of one row

    def row(self, gpu: list[Row]) -> Row:
        [found] = stored.matching(gpu, self.pattern)
        return found


POOL = Headline("`max_pool` 3x3, stride 2", "Flax", r"^pooling: max_pool 3/2 .*64\]$")
TABLE = Headline("SGD step on an embedding table", "`jax.grad`", "^training.*recommender.*SGD$")
GCN = Headline("GCN step, 2.5M edges, bfloat16", "`jax.ops`", "^graphs: GCN bf16.* 169343 ")
LOSS = Headline("`cross_entropy`, 128k classes", "optax", "^losses: cross_entropy.*128256")
HEAD = Headline("Language-model head", "optax", "^losses: linear_cross_entropy")
MLP = Headline("`gelu` inside an MLP", "`jax.nn`", "^training.*gelu in an MLP")
LLAMA = Headline("Llama 1B step, half the labels ignored", "Flax and optax", "^whole steps: fine-t")
GAINS = (
    TABLE,
    GCN,
    Headline("GraphSAGE step, the same", "`jax.ops`", "^graphs: GraphSAGE bf16.* 169343 "),
    Headline("DLRM step", "`jnp.unique`", "^whole steps: DLRM"),
    LLAMA,
    Headline("Mamba 130M step", "`lax.scan`", "^whole steps: Mamba"),
    Headline("Conformer step with CTC", "optax", "^whole steps: Conformer"),
    POOL,
    LOSS,
)
PICTURED = (
    POOL,
    TABLE,
    Headline("`max_pool` 2x2, stride 2", "Flax", r"^pooling: max_pool 2/2 .*112, 64\]$"),
    GCN,
    Headline("`avg_pool` 3x3, stride 2", "Flax", r"^pooling: avg_pool 3/2 .*64\]$"),
    Headline("`softmax`, rows of 32,768", "`jax.nn`", "^softmax: softmax.*32768"),
    LOSS,
    Headline("`embedding_bag`, float32", "`jax.ops`", "^segments: embedding_bag f32"),
    LLAMA,
    MLP,
    Headline("`segment_sum`, sorted float32", "`jax.ops`", "^segments: segment_sum f32"),
    HEAD,
)
RESNET = Headline("ResNet-50 step", "Flax and optax", "^whole steps: ResNet")
NARROW = Headline("Narrow unsorted sum", "`jax.ops`", "^other shapes: segment_sum f32.*unsorted")


def ratio(measure: Measure, row: Row) -> str:
    """Returns a row's ratio if it is a fair one, and else why there is none."""
    if values := ratios.fair(measure, [row]):
        return cells.number(measure, *values)
    return "no fair figure" if ratios.each(measure, [row]) else NOT_MEASURED


def _wrapped(text: str) -> str:
    indent = "  " * text.startswith("- ")
    return textwrap.fill(text, 100, subsequent_indent=indent, break_on_hyphens=False)


def _memory_of_a_head(row: Row) -> str:
    if not ratios.each(over_library, [row]):
        return "A language model's head never stores all its logits."
    ours, optax = (ratios.gigabytes(row, name) for name in ("ours", row["library"]))
    text = (
        "A language model's head never stores all its logits. Compiled for 32,768 tokens and 128k "
        f"classes, it needs **{ours:.1f} GB of temporary memory where optax needs {optax:.1f} GB**"
        f"{cells.marks(row)}, and it ran at {ratio(over_library, row)} optax's speed."
    )
    if (loop := "scan custom_vjp") in row["times"]:
        text += (
            f" A hand-written loop over chunks needs {ratios.gigabytes(row, loop):.1f} GB, and "
            f"takes {ratio(ratios.over(loop), row)} our time."
        )
    return text


def gains() -> str:
    """Returns the README's table of speeds, and its sentence on a head's memory."""
    gpu = stored.gpu_rows()

    def line(headline: Headline) -> list[str]:
        row = headline.row(gpu)
        library = ratio(over_library, row)
        if ratios.fair(over_library, [row]):
            library = f"**{library}** ({headline.library})"
        return [headline.label + cells.marks(row), library, ratio(over_best, row)]

    speeds = cells.table(["Forward plus backward on an H100", *BOTH_RATIOS], map(line, GAINS))
    return cells.with_legend(f"{speeds}\n\n{_wrapped(_memory_of_a_head(HEAD.row(gpu)))}")


def limits() -> str:
    """Returns the README's list of cases in which the ops gain nothing."""
    gpu = stored.gpu_rows()

    def of(headline: Headline, measure: Measure = over_library) -> str:
        return ratio(measure, headline.row(gpu)) + cells.marks(headline.row(gpu))

    cpu = ratios.fair(over_best, stored.random_cases("cpu"))
    median, worst = (cells.number(over_best, pick(cpu)) for pick in (statistics.median, min))
    items = [
        "- **Steps that matrix products or convolutions fill.** ResNet-50 runs at "
        f"{of(RESNET, ratios.over('custom_vjp pool'))} the speed of plain JAX with a hand-written "
        "pool.",
        "- **Pointwise ops between other ops,** since XLA cannot fuse a kernel with its "
        f"neighbours. `gelu` inside an MLP is {of(MLP)} `jax.nn`.",
        "- **Small arrays, and narrow unsorted segments.** Summing unsorted rows of 3 floats runs "
        f"at {of(NARROW)} the speed of `jax.ops`, which is not deterministic.",
        f"- **A CPU.** On random shapes the median is {median} the best hand-written JAX, and the "
        f"worst {worst}.",
    ]
    return cells.with_legend("\n".join(map(_wrapped, items)))
