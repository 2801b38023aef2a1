"""The passes of `edge_softmax`: a segment softmax in which a score of -inf removes its edge.

A node's mass is the softmax's denominator, `sum(exp(score - maximum))` over its edges. Where all of
a node's scores are -inf its mass is 0, and its weights are 0 where `segment_softmax` gives NaN.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.segment_ops import SOFTMAX, softmax, softmax_gradient
from jaxgpuops._engines.segments.jobs import Backend, flat
from jaxgpuops._engines.segments.locating import Segments
from jaxgpuops._engines.segments.sorting import ENTRIES
from jaxgpuops._ops.graph import edges, passes
from jaxgpuops.extend import Saved

type Arrays = Mapping[str, Any]


def divisors(masses: jax.Array) -> jax.Array:
    """Returns the masses, with 1 for a node that has none: it has no edges, or all are masked."""
    return jnp.where(masses == 0, 1, masses)


def _forward(
    backend: Backend,
    *,
    scores: jax.Array,
    segments: Segments,
    mask: jax.Array | None,
    mesh_axes: MeshAxes,
) -> jax.Array:
    over = mesh_axes.get(ENTRIES, ())
    x, segments = backend.for_several_uses(flat(scores)), edges.grouped(segments, mask, over)
    return softmax(backend, segments, x, over, divisors).astype(scores.dtype).reshape(scores.shape)


def _backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    segments: Segments,
    mask: jax.Array | None,
    mesh_axes: MeshAxes,
    **_: Any,
) -> Arrays:
    over = mesh_axes.get(ENTRIES, ())
    arrays = flat(outputs["result"]), flat(cotangent)
    gradient = softmax_gradient(
        backend, edges.grouped(segments, mask, over), *arrays, over, backend
    )
    return {"scores": gradient.reshape(cotangent.shape)}


def _backward_in_ops(
    cotangent: jax.Array, outputs: Arrays, *, segments: Segments, implementation: Any, **_: Any
) -> Arrays:
    """Returns the gradient of `segment_softmax`. A masked edge drops out by its weight of 0."""
    assert SOFTMAX.backward_in_ops is not None
    how = dict(segments=segments, implementation=implementation)
    return {"scores": SOFTMAX.backward_in_ops(cotangent, outputs, **how)["data"]}


def _signature(scores: jax.Array, **_: Any) -> str:
    of_edges = f"{ENTRIES} {axes.numbered('f', scores.ndim - 1)}"
    inputs = {"scores": of_edges, "segments": ENTRIES, "mask": ENTRIES}
    return axes.signature(inputs, {"result": of_edges})


EDGE_SOFTMAX = passes.define_op(
    "edge_softmax",
    _forward,
    _backward,
    axes=_signature,
    saves=Saved(["segments", "mask"], ["result"]),
    backward_in_ops=_backward_in_ops,
)
