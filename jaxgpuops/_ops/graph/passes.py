"""The forward and backward passes of the graph ops `gather`, `edge_dot` and `aggregate`.

`sum(weights[e] * dot(x[senders[e]], y[receivers[e]]))` is linear in each of its three arrays. Its
derivatives are the sum along the edges, the sum against them, and the edges' dot products, so
those serve as each other's backward passes at every order.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._core import axes
from jaxgpuops._core.arguments import wide, widen
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.embeddings.passes import looked_up
from jaxgpuops._engines.segments import (
    CPU,
    JNP,
    KERNELS,
    faults,
    readers,
    reductions,
    shards,
    slopes,
    variances,
)
from jaxgpuops._engines.segments.jobs import (
    Backend,
    Dots,
    Faults,
    Over,
    Reduce,
    Reduction,
    Slope,
    State,
    flat,
    flat_weights,
)
from jaxgpuops._engines.segments.locating import Segments, job_fields
from jaxgpuops._engines.segments.sorting import ENTRIES
from jaxgpuops._ops.graph import edges
from jaxgpuops._ops.graph.edges import against, along
from jaxgpuops._ops.graph.structure import Graph
from jaxgpuops.extend import Op, Saved, define_op_over

type Arrays = Mapping[str, Any]
type Degrees = Callable[[], jax.Array]  # under a mask they must be counted, so only on demand

GRAPH = {"graph": ENTRIES, "graph.degrees": "_", "graph.out_degrees": "_"}
# Defines an op whose two passes take a backend of the segment engine as their first argument.
define_op = functools.partial(define_op_over, reference=JNP, kernels=KERNELS, cpu=CPU)


def _node_gradient(
    backend: Backend, job: Reduce, over: Over, cotangent: jax.Array, found: Faults
) -> jax.Array:
    """A sum over all devices' edges, with NaN in its last row if a bad sender's result is used."""
    own = backend.reduce(dataclasses.replace(job, dtype=wide(job.dtype)) if over else job).value
    return completed(backend, own, over, cotangent, found).astype(job.dtype)


def completed(
    backend: Backend, own: jax.Array, over: Over, cotangent: jax.Array, found: Faults
) -> jax.Array:
    """Adds up the devices' gradients of nodes. The last row is NaN if a bad result is used."""
    return shards.summed(backend.marked(own, flat(cotangent), found, faults.last_row()), over)


def gather(
    backend: Backend, *, x: jax.Array, segments: Segments, mask: jax.Array | None
) -> jax.Array:
    """Returns `x[segments.ids]`: 0 for padding and for a masked edge, and NaN for a bad id."""
    ids = edges.kept(segments.ids, mask)
    return looked_up(backend, flat(x), ids).reshape(*ids.shape, *x.shape[1:])


def gather_backward(
    backend: Backend,
    cotangent: jax.Array,
    _outputs: Any,
    *,
    x: jax.Array,
    segments: Segments,
    mask: jax.Array | None,
    mesh_axes: MeshAxes,
) -> Arrays:
    """Returns the gradient of `x`: for each node, the sum of its edges' cotangents."""
    over = mesh_axes.get(ENTRIES, ())
    segments = edges.grouped(segments, mask, over)
    job = Reduce(
        reductions.SUM, readers.ROWS, flat(cotangent), dtype=x.dtype, **job_fields(segments)
    )
    gradient = _node_gradient(backend, job, over, cotangent, Faults(gather_indices=segments.ids))
    return {"x": gradient.reshape(x.shape)}


def _gather_signature(x: jax.Array, **_: Any) -> str:
    features = axes.numbered("f", x.ndim - 1)
    inputs = {"segments": ENTRIES, "mask": ENTRIES, "x": f"_ {features}"}
    return axes.signature(inputs, {"result": f"{ENTRIES} {features}"})


GATHER = define_op(
    "graph_gather",
    gather,
    gather_backward,
    axes=_gather_signature,
    saves=Saved(["segments", "mask"]),
    linear_in=["x"],
)


def _dots(graph: Graph, mesh_axes: MeshAxes, **job: Any) -> Dots:
    fields = along(graph, mesh_axes.get(ENTRIES, ()))
    return Dots(**{name: fields[name] for name in ("ids", "gather_indices", "sorting")}, **job)


def edge_dot(
    backend: Backend,
    *,
    graph: Graph,
    queries: jax.Array,
    keys: jax.Array,
    dtype: Any,
    mesh_axes: MeshAxes,
) -> jax.Array:
    """Returns `sum(queries[receivers] * keys[senders], -1)`, as `[edges, *heads]`."""
    heads = queries.shape[1:-1]
    job = dict(source=flat(queries), x=flat(keys), heads=math.prod(heads), dtype=dtype)
    dots = backend.dots(_dots(graph, mesh_axes, slope=slopes.WHOLE, marks_invalid=True, **job))
    blamed = [(flat(side), faults.last_row()) for side in (queries, keys)]
    dots = backend.tied(dots, Faults(gather_indices=edges.senders(graph)), blamed)
    return dots.reshape(graph.num_edges, *heads)


def edge_dot_backward(
    backend: Backend,
    cotangent: jax.Array,
    _outputs: Any,
    *,
    graph: Graph,
    queries: jax.Array,
    keys: jax.Array,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    **_: Any,
) -> Arrays:
    """Returns the gradients of `queries` and `keys`: weighted sums along and against the edges."""
    over, weights = mesh_axes.get(ENTRIES, ()), flat_weights(cotangent)

    def gradient(own: jax.Array, other: jax.Array, direction: Callable[..., Any]) -> jax.Array:
        fields = direction(graph, over) | dict(weights=weights, dtype=own.dtype)
        job = Reduce(reductions.SUM, readers.ROWS, flat(other), **fields)
        found = Faults(gather_indices=edges.senders(graph))
        return _node_gradient(backend, job, over, cotangent, found).reshape(own.shape)

    sides = {"queries": (queries, keys, along), "keys": (keys, queries, against)}
    return {name: gradient(*side) for name, side in sides.items() if name in wanted}


def _edge_dot_signature(queries: jax.Array, **_: Any) -> str:
    heads = axes.numbered("f", queries.ndim - 2)
    nodes = dict.fromkeys(["queries", "keys"], f"_ {heads} d")
    return axes.signature(GRAPH | nodes, {"result": f"{ENTRIES} {heads}"})


EDGE_DOT = define_op(
    "edge_dot",
    edge_dot,
    edge_dot_backward,
    axes=_edge_dot_signature,
    saves=Saved(["graph", "queries", "keys"]),
    linear_in=["queries", "keys"],
)


class Aggregation(NamedTuple):
    """A way to combine a node's messages. Arrays are [nodes, width]."""

    # (reduce(reduction, **fields), the outputs that are wanted) -> the outputs
    forward: Callable[[Callable[..., State], Collection[str]], Arrays]
    # (cotangent, saved outputs, degrees()) -> what `slope` takes: `source`, `maxima` and `shifts`
    backward: Callable[[jax.Array, Arrays, Degrees], Arrays]
    slope: Slope = slopes.WHOLE
    saves: tuple[str, ...] = ()


def _plain(reduction: Reduction, reduce: Callable[..., State], wanted: Collection[str]) -> Arrays:
    state = reduce(reduction, wants_aux="ties" in wanted)
    return {"result": state.value, "ties": state.aux}


def _divided(cotangent: jax.Array, divisors: jax.Array) -> jax.Array:
    return widen(cotangent) / jnp.maximum(divisors, 1)


def _mean_backward(cotangent: jax.Array, _saved: Arrays, degrees: Degrees) -> Arrays:
    # float16 would lose a hub's small shares. bfloat16 does not, and halves what the edges read.
    shares = _divided(cotangent, degrees())
    return {"source": shares.astype(jnp.bfloat16) if cotangent.dtype == jnp.bfloat16 else shares}


def _extreme(reduction: Reduction) -> Aggregation:
    def backward(cotangent: jax.Array, saved: Arrays, _degrees: Degrees) -> Arrays:
        return {"source": _divided(cotangent, saved["ties"]), "maxima": saved["result"]}

    forward = functools.partial(_plain, reduction)
    return Aggregation(forward, backward, slopes.AT_THE_MAXIMA, ("result", "ties"))


def _variance(reduce: Callable[..., State], _wanted: Collection[str]) -> Arrays:
    moments = variances.moments(reduce)
    return {"result": moments.variance, "centres": moments.centres, "shifts": moments.shifts}


def _variance_backward(cotangent: jax.Array, saved: Arrays, degrees: Degrees) -> Arrays:
    source = 2 * _divided(cotangent, degrees())
    return {"source": source, "maxima": saved["centres"], "shifts": saved["shifts"]}


def _faults(graph: Graph) -> Faults:
    """A bad sender makes its receiver's row NaN."""
    return Faults(edges.receivers(graph), edges.senders(graph))


def _degrees(backend: Backend, graph: Graph, over: Over) -> jax.Array:
    """Returns the number of edges that each node receives and that are not masked: `[nodes, 1]`."""
    if graph.mask is None:
        return graph.degrees[:, None]
    ones = graph.mask.astype(jnp.int32)[:, None]
    fields = job_fields(edges.grouped(graph.by_receiver, None, over))
    job = Reduce(reductions.SUM, readers.ROWS, ones, dtype=ones.dtype, **fields)
    return shards.reduce(backend, job, over).value


def _aggregate(
    how: Aggregation,
    backend: Backend,
    *,
    graph: Graph,
    x: jax.Array,
    weights: jax.Array | None,
    dtype: Any,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
) -> Arrays:
    over = mesh_axes.get(ENTRIES, ())
    messages: dict[str, Any] = along(graph, over) | dict(
        reader=readers.ROWS,
        values=backend.for_several_uses(flat(x)),
        weights=flat_weights(weights),
        dtype=dtype,
        skips=True,
    )

    def reduce(reduction: Reduction, **fields: Any) -> State:
        return shards.reduce(backend, Reduce(reduction, **messages | fields), over)

    outputs = dict(how.forward(reduce, wanted))
    factors = weights if weights is None else flat(weights)
    blamed = [(messages["values"], faults.last_row()), (factors, faults.BAD_ENTRIES)]
    outputs["result"] = backend.tied(outputs["result"], _faults(graph), blamed)
    return {name: outputs[name].reshape(graph.num_nodes, *x.shape[1:]) for name in wanted}


def _aggregate_backward(
    how: Aggregation,
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    graph: Graph,
    x: jax.Array,
    weights: jax.Array | None,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    zeros: Collection[str] = (),
    **_: Any,
) -> Arrays:
    over, factors = mesh_axes.get(ENTRIES, ()), flat_weights(weights)
    saved = {name: flat(outputs[name]) for name in how.saves}
    shares = how.backward(flat(cotangent), saved, functools.partial(_degrees, backend, graph, over))
    operands = {"per_segment": flat(x), "per_value": shares["maxima"]} if saved else {}
    of_x = Reduce(
        reductions.SUM,
        how.slope.reader,
        shares["source"],
        dtype=wide(x.dtype) if over else x.dtype,
        weights=factors,
        operands=operands | {name: shares[name] for name in shares.keys() & {"shifts"}},
        of_cotangents=True,
        **against(graph, over),
    )

    evidence = flat(cotangent), _faults(graph)

    def whole(sums: jax.Array) -> jax.Array:
        return completed(backend, sums, over, *evidence).astype(x.dtype).reshape(x.shape)

    if weights is None or "weights" not in wanted:
        return {"x": whole(backend.reduce(of_x).value)}
    arrays = dict(x=flat(x), weights=factors, heads=math.prod(weights.shape[1:]), **shares)
    if "weights" in zeros:  # they may be as large as the messages
        arrays["weights"] = jnp.zeros((), weights.dtype)
    of_weights = _dots(graph, mesh_axes, slope=how.slope, dtype=weights.dtype, **arrays)
    gradients = {}
    if "x" in wanted:
        sums, dots = backend.reduce_and_dots(of_x, of_weights)
        gradients["x"] = whole(sums)
    else:
        dots = backend.dots(of_weights)
    dots = backend.marked(dots, *evidence, faults.BAD_ENTRIES)
    return gradients | {"weights": dots.reshape(weights.shape)}


def _define_aggregate(name: str, how: Aggregation) -> Op:
    is_linear = not how.saves

    def signature(x: jax.Array, weights: jax.Array | None, **_: Any) -> str:
        nodes = "_ " + axes.numbered("f", x.ndim - 1)
        of_edges = ENTRIES + " " + axes.numbered("f", 0 if weights is None else weights.ndim - 1)
        outputs = dict.fromkeys(["result", *how.saves], nodes)
        return axes.signature(GRAPH | {"x": nodes, "weights": of_edges}, outputs)

    def saves(*, wanted: Collection[str], **_: Any) -> Saved:
        needs_x = "weights" in wanted or not is_linear
        return Saved(["graph", "weights", *["x"] * needs_x], how.saves)

    return define_op(
        f"aggregate_{name}",
        functools.partial(_aggregate, how),
        functools.partial(_aggregate_backward, how),
        axes=signature,
        saves=saves,
        linear_in=["x", "weights"] * is_linear,
    )


_AGGREGATIONS = {
    "sum": Aggregation(functools.partial(_plain, reductions.SUM), lambda g, *_: {"source": g}),
    "mean": Aggregation(functools.partial(_plain, reductions.MEAN), _mean_backward),
    "max": _extreme(reductions.MAX_OR_ZERO),
    "min": _extreme(reductions.MIN_OR_ZERO),
    "var": Aggregation(_variance, _variance_backward, slopes.BY_DEVIATION, ("centres", "shifts")),
}
AGGREGATES = {name: _define_aggregate(name, how) for name, how in _AGGREGATIONS.items()}
sum_backward = functools.partial(_aggregate_backward, _AGGREGATIONS["sum"])
