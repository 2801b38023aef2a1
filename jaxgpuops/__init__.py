"""Fast, deterministic ops for JAX, on Triton kernels."""

import importlib
from types import ModuleType

from jaxgpuops import extend, graph, primitives, sparse, tables
from jaxgpuops._core import table as _table
from jaxgpuops._core.table import use_implementation
from jaxgpuops._engines.embeddings.quantized import QuantizedRows
from jaxgpuops._engines.segments.locating import Segments
from jaxgpuops._flax import intercept_depth as _intercept_depth  # noqa: F401  (made before any jit)
from jaxgpuops._ops.activations.functions import (
    elu,
    gated,
    gelu,
    leaky_relu,
    relu,
    sigmoid,
    silu,
    softplus,
    swish,
    tanh,
)
from jaxgpuops._ops.cross_entropy.functions import cross_entropy
from jaxgpuops._ops.embeddings.functions import embedding_bag, embedding_lookup
from jaxgpuops._ops.heads.functions import (
    linear_cross_entropy,
    linear_kl_divergence,
    linear_log_probs,
    linear_token_loss,
)
from jaxgpuops._ops.heads.tokens import TokenStats
from jaxgpuops._ops.lattices.functions import (
    ctc_align,
    ctc_loss,
    linear_transducer_loss,
    transducer_loss,
)
from jaxgpuops._ops.norms.functions import group_norm, layer_norm, rms_norm
from jaxgpuops._ops.pointwise_losses.functions import (
    binary_cross_entropy,
    l2_loss,
    multiclass_cross_entropy,
    sigmoid_binary_cross_entropy,
    squared_error,
)
from jaxgpuops._ops.pooling.functions import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    max_pool,
    max_unpool,
)
from jaxgpuops._ops.scans.functions import linear_recurrence, segment_cumsum, selective_scan
from jaxgpuops._ops.segments.functions import (
    segment_argmax,
    segment_logmeanexp,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_std,
    segment_sum,
    segment_var,
)
from jaxgpuops._ops.selection.functions import (
    farthest_points,
    nearest,
    sample,
    segment_top_k,
    top_k,
)
from jaxgpuops._ops.softmax.functions import log_softmax, logsumexp, softmax
from jaxgpuops._tuning.search import tune
from jaxgpuops._tuning.tuning import Tuning

_table.mark_built_in()

__version__ = "0.2.0"

__all__ = [
    "QuantizedRows",
    "Segments",
    "TokenStats",
    "Tuning",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "binary_cross_entropy",
    "cross_entropy",
    "ctc_align",
    "ctc_loss",
    "elu",
    "embedding_bag",
    "embedding_lookup",
    "extend",
    "farthest_points",
    "gated",
    "gelu",
    "graph",
    "group_norm",
    "l2_loss",
    "layer_norm",
    "leaky_relu",
    "linear_cross_entropy",
    "linear_kl_divergence",
    "linear_log_probs",
    "linear_recurrence",
    "linear_token_loss",
    "linear_transducer_loss",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "max_unpool",
    "multiclass_cross_entropy",
    "nearest",
    "primitives",
    "relu",
    "rms_norm",
    "sample",
    "segment_argmax",
    "segment_cumsum",
    "segment_logmeanexp",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_top_k",
    "segment_var",
    "selective_scan",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "silu",
    "softmax",
    "softplus",
    "sparse",
    "squared_error",
    "swish",
    "tables",
    "tanh",
    "top_k",
    "transducer_loss",
    "tune",
    "use_implementation",
]


def __getattr__(name: str) -> ModuleType:
    """Imports `jgo.nnx` and `jgo.linen` when they are first used, since they need Flax."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
