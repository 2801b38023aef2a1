"""The speed targets, each as a measure of the result rows whose names match a pattern."""

from typing import NamedTuple

from benchmarks.ratios import (
    Measure,
    leaner_than_stock,
    of_copy,
    of_copy_if_long,
    over,
    over_peer,
    over_stock,
    times,
)
from benchmarks.workloads import DETERMINISTIC


def _within(gigabytes: float) -> Measure:
    return lambda row: gigabytes * 1e9 / times(row)["temporary_bytes"]


class Target(NamedTuple):
    what: str
    pattern: str  # for "group: name"
    measure: Measure
    least: float
    cause: str = ""  # of a miss
    source: str = "gpu"  # or "cpu", "gpu draws", "cpu draws"


_MAX, _LOSS = r"^pooling: max_pool .*112", "^losses: cross_entropy"
_HEAD, _SORTED = "^losses: linear", "power law, sorted"
_IGNORED = "^heads: .*half ignored"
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
    "threads, and exponentials or logits that we compute again where stock stores them."
)
_CPU_MEMORY = (
    "Checked copies of the ids beside narrow rows, a product's count of zeros, and further arrays "
    "of a chunk's logits for a head's statistics."
)
TARGETS = [
    Target(
        "ResNet-50: 1x stock",
        "^whole steps: ResNet",
        over_stock,
        1,
        "Convolutions and batch norms are XLA's in both, and stock fuses a norm into its pool.",
    ),
    Target("Fine-tuning and DLRM: 1x stock", "^whole steps: (fine|DLRM)", over_stock, 1),
    Target("Every op above 100 µs: 70% of copy", _OPS, of_copy_if_long, 0.7, _OFF_THE_ROOFLINE),
    Target("Every op: 1x stock", _OPS, over_stock, 1, _SMALL),
    Target("Random shapes above 100 µs: 70% of copy", "", of_copy_if_long, 0.7, source="gpu draws"),
    Target("Random shapes: 1x stock", "", over_stock, 1, _SMALL, "gpu draws"),
    Target("CPU, every op: 0.9x stock", _OPS, over_stock, 0.9, _ON_A_CPU, "cpu"),
    Target("CPU, every op: 0.9x stock in memory", _OPS, leaner_than_stock, 0.9, _CPU_MEMORY, "cpu"),
    Target("CPU, random shapes: 0.9x stock", "", over_stock, 0.9, _ON_A_CPU, "cpu draws"),
    Target(
        "CPU, random shapes: 0.9x stock in memory", "", leaner_than_stock, 0.9, source="cpu draws"
    ),
    Target(
        "`max_pool`: 3x stock", _MAX, over_stock, 3, "A `custom_vjp` in jnp moves the same bytes."
    ),
    Target("`max_pool`: 2x PyTorch", _MAX, over_peer("torch"), 2),
    Target("`max_pool`: 85% of copy", _MAX, of_copy, 0.85),
    Target(
        "Average, adaptive and 3-D pooling: 1x stock",
        _MEANS,
        over_stock,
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
        "`cross_entropy`: 1.8x stock",
        _LOSS,
        over_stock,
        1.8,
        "An online softmax in jnp makes three passes over the logits, and we make two.",
    ),
    Target("`cross_entropy`: ahead of Liger", _LOSS, over_peer("liger"), 1),
    Target("`linear_cross_entropy`: 2.6 GB over its temporaries", _HEAD, _within(2.6), 1),
    Target(
        "`linear_cross_entropy`: 1.1x stock",
        _HEAD,
        over_stock,
        1.1,
        "The three cuBLAS products take over 90% of the time, and stock has the same three.",
    ),
    Target(
        "`linear_cross_entropy`: 2x Liger",
        _HEAD,
        over_peer("liger"),
        2,
        "Liger is bound by the same products.",
    ),
    Target("Heads, half the labels ignored: 1.9x stock", _IGNORED, over_stock, 1.9),
    Target("Heads: 2.6 GB over their temporaries", "^heads: linear_(?!kl)", _within(2.6), 1),
    Target("Distillation: 3.6 GB over its temporaries", "^heads: linear_kl", _within(3.6), 1),
    Target("Heads: 1x stock", "^heads", over_stock, 1),
    Target("Heads: ahead of Liger", "^heads", over_peer("liger"), 1),
    Target(
        "CPU, half the labels ignored: 1.9x stock",
        _IGNORED,
        over_stock,
        1.9,
        "The kernel is read, and its gradient written, however few rows count.",
        "cpu",
    ),
    Target("`softmax`: 85% of copy", "^softmax: softmax", of_copy, 0.85, _LONGEST),
    Target(
        "`softmax`, rows from 32,768: 1.4x stock",
        r"^softmax: softmax.*, (32768|65536|262144)]",
        over_stock,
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
        "`group_norm`: 2x stock",
        "^norms: group",
        over_stock,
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
        "`segment_sum` bf16: 2x stock",
        f"^segments: segment_sum bf16.*{_SORTED}",
        over_stock,
        2,
        "Stock is so near the bandwidth that 1.6x is the most there is room for.",
    ),
    Target(
        "`segment_sum`: 10x deterministic stock", "^segments: segment_sum", over(DETERMINISTIC), 10
    ),
    Target(
        "`segment_max`, `segment_softmax`: 2x stock",
        "^segments: segment_(max|softmax)",
        over_stock,
        2,
        "`segment_max` is within a sixth of the bandwidth of a copy.",
    ),
    Target("Bags and lookups, bf16: 2x stock", "^segments: embedding.* bf16", over_stock, 2),
    Target("Bags, float32: 1.3x stock", "^segments: embedding.* f32", over_stock, 1.3),
    Target("DLRM's tables, row-wise Adagrad: 2x stock", "^recommenders: DLRM", over_stock, 2),
    Target(
        "A recommender, float32 SGD: 1.5x stock", "^training.*recommender.*SGD$", over_stock, 1.5
    ),
    Target(
        "A recommender with `jgo.sparse`: 1x stock",
        "^training.*jgo.sparse",
        over_stock,
        1,
        "Without a `size` it writes a row and a gradient for every index, and most are zeros.",
    ),
    Target("8-bit and 4-bit bags: 2x stock", "^recommenders: embedding_bag", over_stock, 2),
    Target("Bags and lookups: 2x PyTorch", "^segments: embedding", over_peer("torch"), 2),
    Target("GAT: 2x stock", "^graphs: GAT", over_stock, 2),
    Target("GAT, 2.5M edges: 3 GB over its temporaries", "^graphs: GAT.* 169343", _within(3), 1),
    Target("GAT, 126M edges: 32 GB over its temporaries", "^graphs: GAT.* 2450000", _within(32), 1),
    Target(
        "GCN and GraphSAGE, float32: 1.5x stock",
        "^graphs: G(CN|raphSAGE) f32",
        over_stock,
        1.5,
        _UNTUNED,
    ),
    Target(
        "GCN and GraphSAGE, bf16: 2x stock", "^graphs: G(CN|raphSAGE) bf16", over_stock, 2, _UNTUNED
    ),
    Target("A loss on forces: 1.5x stock", "^graphs: forces", over_stock, 1.5),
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
        "`matmul`: 0.95x stock",
        "^primitives: matmul",
        over_stock,
        0.95,
        "At 8192 cubed; the kernel is not persistent and uses no TMA.",
    ),
    Target(
        "CPU, `max_pool`: 3x stock",
        _MAX,
        over_stock,
        3,
        "A `custom_vjp` in jnp does the same work.",
        "cpu",
    ),
]
