"""The speed targets, each as a measure of the result rows whose names match a pattern."""

from typing import NamedTuple

from benchmarks.report.ratios import (
    Measure,
    gigabytes,
    leaner_than_best,
    of_copy,
    of_copy_if_long,
    over,
    over_best,
    over_peer,
)
from benchmarks.workloads import DETERMINISTIC


class Target(NamedTuple):
    what: str
    pattern: str  # for "group: name"
    measure: Measure
    bound: float  # the least that is enough; for `gigabytes`, the most
    cause: str = ""  # of a miss
    source: str = "GPU"  # or "CPU", "GPU, random cases", "CPU, random cases"
    of_median: bool = False  # or else it holds for each row

    def is_met_by(self, value: float) -> bool:
        return value <= self.bound if self.measure is gigabytes else value >= self.bound


_MAX, _LOSS = r"^pooling: max_pool .*112", "^losses: cross_entropy"
_HEAD, _SORTED = "^losses: linear", "power law, sorted"
_IGNORED = "^heads: .*half ignored"
_CTC, _JOINT = "^sequence losses: ctc_loss", "^sequence losses: linear_transducer"
_MEANS = r"^pooling: (avg|adaptive|max_pool .*16, 56)"
_LONGEST = "A row of 262,144 is shared between programs, which wait for each other's sums."
_UNTUNED = "Not profiled; these launches have not been tuned."
_OPS = "^(?!whole steps|training steps)"
_SMALL = "A small call is all dispatch, and an op at the roofline can only tie."
_OFF_THE_ROOFLINE = (
    "Two trips through memory for large windows, narrow segments, rows too long for L2 and "
    "float16 `cross_entropy`; short loads for odd widths."
)
_ON_A_CPU = (
    "Checks of bad ids, more accurate sums and formulas, loops that save memory but use fewer "
    "threads, and exponentials or logits that we compute again where XLA stores them."
)
TARGETS = [
    Target(
        "ResNet-50: 1x the best",
        "^whole steps: ResNet",
        over_best,
        1,
        "We have no convolution or batch norm, and a baseline writes its batch norm by hand.",
    ),
    Target("Fine-tuning and DLRM: 1x the best", "^whole steps: (fine|DLRM)", over_best, 1),
    Target("Mamba's step: 2x the best", "^whole steps: Mamba", over_best, 2),
    Target("`linear_recurrence`: 85% of copy", "^scans: linear", of_copy, 0.85),
    Target("`linear_recurrence`: 2.5x the best", "^scans: linear", over_best, 2.5),
    Target("`selective_scan`: 8x the best", "^scans: selective_scan,", over_best, 8),
    Target("`selective_scan`: at most 0.4 GB", "^scans: selective_scan, state 16", gigabytes, 0.4),
    Target(
        "`selective_scan`: ahead of its rival", "^scans: .*against", over("jax-linear-attention"), 1
    ),
    Target("Every op above 100 µs: 70% of copy", _OPS, of_copy_if_long, 0.7, _OFF_THE_ROOFLINE),
    Target("Every op: 1x the best", _OPS, over_best, 1, _SMALL),
    Target(
        "Random cases above 100 µs: 70% of copy",
        "",
        of_copy_if_long,
        0.7,
        source="GPU, random cases",
    ),
    Target("Random cases: 1x the best", "", over_best, 1, _SMALL, "GPU, random cases"),
    *[
        Target(f"{source}: {what}", "", measure, 0.5, cause, source)
        for source in ("CPU", "CPU, random cases")
        for what, measure, cause in [
            ("at most twice the time of the best", over_best, _ON_A_CPU),
            ("at most twice the memory of the best", leaner_than_best, ""),
        ]
    ],
    Target(
        "CPU, random cases: a median of 0.9x the best",
        "",
        over_best,
        0.9,
        _ON_A_CPU,
        "CPU, random cases",
        of_median=True,
    ),
    Target(
        "`max_pool`: 3x the best",
        _MAX,
        over_best,
        3,
        "A `custom_vjp` in jnp moves the same bytes.",
    ),
    Target("`max_pool`: 2x PyTorch", _MAX, over_peer("torch"), 2),
    Target("`max_pool`: 85% of copy", _MAX, of_copy, 0.85),
    Target(
        "Average, adaptive and 3-D pooling: 1x the best",
        _MEANS,
        over_best,
        1,
        "Uneven windows cost index arithmetic in backward.",
    ),
    Target(
        "Average and 3-D pooling: 85% of copy", r"^pooling: (avg|max_pool .*16, 56)", of_copy, 0.85
    ),
    Target(
        "Adaptive pooling: 85% of copy",
        "^pooling: adaptive",
        of_copy,
        0.85,
        "7 x 7 planes allow no wide loads.",
    ),
    Target("`cross_entropy`: 3x optax on upcast logits", _LOSS, over("optax upcast"), 3),
    Target(
        "`cross_entropy`: 1.8x the best",
        _LOSS,
        over_best,
        1.8,
        "An online softmax in jnp makes three passes over the logits, and we make two.",
    ),
    Target("`cross_entropy`: ahead of Liger", _LOSS, over_peer("liger"), 1),
    Target("`linear_cross_entropy`: at most 2.6 GB of temporary memory", _HEAD, gigabytes, 2.6),
    Target(
        "`linear_cross_entropy`: 1.1x the best",
        _HEAD,
        over_best,
        1.1,
        "The three cuBLAS products take over 90% of the time, and optax has the same three.",
    ),
    Target(
        "`linear_cross_entropy`: 2x Liger",
        _HEAD,
        over_peer("liger"),
        2,
        "Liger is bound by the same products.",
    ),
    Target(
        "Heads, half the labels ignored: 1.9x the best",
        _IGNORED,
        over_best,
        1.9,
        "Plain JAX can gather the live rows too, given a bound on their number.",
    ),
    Target("Heads: at most 2.6 GB of temporary memory", "^heads: linear_(?!kl)", gigabytes, 2.6),
    Target("Distillation: at most 3.6 GB of temporary memory", "^heads: linear_kl", gigabytes, 3.6),
    Target("Heads: 1x the best", "^heads", over_best, 1),
    Target("Heads: ahead of Liger", "^heads", over_peer("liger"), 1),
    Target("`ctc_loss`: 50x optax", _CTC, over("optax"), 50),
    Target("`ctc_loss`: 5x the best", _CTC, over_best, 5),
    Target("`ctc_loss`: ahead of PyTorch", _CTC, over_peer("torch"), 1),
    Target("Conformer: 1.5x that with optax", "^whole steps: Conformer", over("optax"), 1.5),
    Target("`linear_transducer_loss`: 1.7x the best", f"{_JOINT}(?!.*padding)", over_best, 1.7),
    Target("The same, half padding: 3x the best", f"{_JOINT}.*padding", over_best, 3),
    Target("`linear_transducer_loss`: at most 1.5 GB of temporary memory", _JOINT, gigabytes, 1.5),
    Target("`softmax`: 85% of copy", "^softmax: softmax", of_copy, 0.85, _LONGEST),
    Target(
        "`softmax`, rows from 32,768: 1.4x the best",
        r"^softmax: softmax.*, (32768|65536|262144)]",
        over_best,
        1.4,
        _LONGEST,
    ),
    Target(
        "RMS norm and layer norm: 90% of copy",
        "^norms: (rms|layer)",
        of_copy,
        0.9,
        "A row of 16,384 fills a program's registers in backward.",
    ),
    Target("RMS norm and layer norm: ahead of tokamax", "^norms: (rms|layer)", over("tokamax"), 1),
    Target(
        "`group_norm`: 2x the best",
        "^norms: group",
        over_best,
        2,
        "Compiled, a program has dozens of barriers, and nearly ten instructions for each byte.",
    ),
    Target("Norms: ahead of Liger", "^norms", over_peer("liger"), 1),
    Target(
        "`segment_sum` float32: 85% of copy",
        f"^segments: segment_sum f32.*{_SORTED}",
        of_copy,
        0.85,
    ),
    Target(
        "`segment_sum` bf16: 2x the best",
        f"^segments: segment_sum bf16.*{_SORTED}",
        over_best,
        2,
        "The baseline is so near the bandwidth that 1.6x is the most there is room for.",
    ),
    Target(
        "`segment_sum`: 10x XLA's deterministic mode",
        "^segments: segment_sum",
        over(DETERMINISTIC),
        10,
    ),
    Target(
        "`segment_max`, `segment_softmax`: 2x the best",
        "^segments: segment_(max|softmax)",
        over_best,
        2,
        "`segment_max` is within a sixth of the bandwidth of a copy.",
    ),
    Target("Bags and lookups, bf16: 2x the best", "^segments: embedding.* bf16", over_best, 2),
    Target("Bags, float32: 1.3x the best", "^segments: embedding.* f32", over_best, 1.3),
    Target("DLRM's tables, row-wise Adagrad: 2x the best", "^recommenders: DLRM", over_best, 2),
    Target(
        "A recommender, float32 SGD: 1.5x the best", "^training.*recommender.*SGD$", over_best, 1.5
    ),
    Target(
        "A recommender with `jgo.sparse`: 1x the best",
        "^training.*jgo.sparse",
        over_best,
        1,
        "Without a `size` it writes a row and a gradient for every index, and most are zeros.",
    ),
    Target("8-bit and 4-bit bags: 2x the best", "^recommenders: embedding_bag", over_best, 2),
    Target("Bags and lookups: 2x PyTorch", "^segments: embedding", over_peer("torch"), 2),
    Target("GATv2: 2x the best", "^graphs: GATv2", over_best, 2),
    Target(
        "A GATv2 layer: at most 1 GB of temporary memory", "^graph ops: graph.gatv2", gigabytes, 1
    ),
    Target("GAT: 2x the best", "^graphs: GAT ", over_best, 2),
    Target(
        "GAT, 2.5M edges: at most 3 GB of temporary memory", "^graphs: GAT .* 169343", gigabytes, 3
    ),
    Target(
        "GAT, 126M edges: at most 32 GB of temporary memory",
        "^graphs: GAT.* 2450000",
        gigabytes,
        32,
    ),
    Target(
        "GCN and GraphSAGE, float32: 1.5x the best",
        "^graphs: G(CN|raphSAGE) f32",
        over_best,
        1.5,
        _UNTUNED,
    ),
    Target(
        "GCN and GraphSAGE, bf16: 2x the best",
        "^graphs: G(CN|raphSAGE) bf16",
        over_best,
        2,
        _UNTUNED,
    ),
    Target("A loss on forces: 1.5x the best", "^graphs: forces", over_best, 1.5),
    Target(
        "Narrow rows, given a `Segments`: 70% of copy",
        "^graphs: segment_",
        of_copy,
        0.7,
        "Each pass of a softmax reads its rows twice, which caps it at 58%. Unsorted rows of 12 "
        "bytes are fetched one by one.",
    ),
    Target(
        "Activations, pointwise losses, primitives: 90% of copy",
        "^(activations|losses: (?!cross|linear)|primitives: (?!matmul|normal|sign))",
        of_copy,
        0.9,
    ),
    Target(
        "`normal`: 90% of copy",
        "^primitives: normal",
        of_copy,
        0.9,
        "Threefry's integer arithmetic is the bound, not memory.",
    ),
    Target(
        "`matmul`: 0.95x the best",
        "^primitives: matmul",
        over_best,
        0.95,
        "At 8192 cubed; the kernel is not persistent and uses no TMA.",
    ),
    Target("`top_k`: 60% of copy", "^selection: top_k", of_copy, 0.6),
    Target("`top_k`: 2x the best", "^selection: top_k", over_best, 2),
    Target("`nearest`: 3x the best", "^selection: nearest", over_best, 3),
    Target("`nearest`: at most 0.3 GB of temporary memory", "^selection: nearest", gigabytes, 0.3),
    Target("`farthest_points`: 8x the best", "^selection: farthest_points", over_best, 8),
    Target("`sample`: 2x the best", "^selection: sample", over_best, 2),
    Target("PointNet++: 2x the best", "^whole steps: PointNet", over_best, 2),
]
