"""Message passing that never stores a message.

Make a `Graph` once, and pass it to the ops. Their kernels sort nothing, use no atomics, and write
nothing of size edges x width in either pass, apart from `gather`'s result and the gradient of an
argument that has this size.
"""

from jaxgpuops._ops.graph.functions import (
    additive_attention,
    aggregate,
    attention,
    edge_dot,
    edge_softmax,
    gather,
    gatv2_attention,
)
from jaxgpuops._ops.graph.structure import Graph

__all__ = [
    "Graph",
    "additive_attention",
    "aggregate",
    "attention",
    "edge_dot",
    "edge_softmax",
    "gather",
    "gatv2_attention",
]
