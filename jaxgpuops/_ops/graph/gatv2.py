"""The forward and backward passes of GATv2's attention, which store nothing of edges x width.

An edge's total is the sum of its receiver's, its sender's and its own features, and its score is
`sum(vector * leaky_relu(total))` over a head's columns.

Forward is the walk of `attention.py` with another reader. To make a score again would gather a row
of features, so the walk saves the scores, one number for each edge and head. Backward turns them
into the gradients of the values and of the scores, as the other attentions do. Then one walk along
the edges and one against them add up the totals' gradients at the two ends.

The jobs name their arrays as the kernel does: `per_segment` holds the features of the end that the
edges are sorted by, `per_entry` those of the edges, `per_column` the vector, and `factor` the
negative slope. Forward, `per_value` holds the senders' features, unless those are the values.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes, meshes
from jaxgpuops._core.arguments import wide, widen
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.segments import CPU, JNP, KERNELS, reductions, shards
from jaxgpuops._engines.segments.jobs import (
    Backend,
    Faults,
    Over,
    Reader,
    Reduce,
    State,
    flat,
    flat_weights,
)
from jaxgpuops._engines.segments.sorting import ENTRIES
from jaxgpuops._ops.graph import attention, edges, passes
from jaxgpuops._ops.graph import gatv2_reference as reference
from jaxgpuops._ops.graph.structure import Graph
from jaxgpuops.extend import LazyModule, Saved

type Arrays = Mapping[str, Any]

_CHUNK = 2**18  # the elements of the totals that a CPU holds at once, and keeps in its cache
_WALKS = LazyModule("jaxgpuops._engines.segments.walk_plans")
_KERNELS = LazyModule("jaxgpuops._kernels.graph.gatv2")
_SCORED = Reader(reference.scored, _KERNELS.scored)
_FEATURE_TERMS = Reader(reference.feature_terms, _KERNELS.feature_terms)
_SLOPE_TERMS = Reader(reference.slope_terms, _KERNELS.slope_terms)


class _Engine(NamedTuple):
    """The segment engine's backend, with the two jobs that jnp and Triton run differently."""

    backend: Backend
    attend: Callable[[Reduce, Over, bool], tuple[State, Any]]  # and the scores, if they are wanted
    add_up: Callable[[Reduce], State]


def _in_chunks(function: Callable[..., jax.Array], of_edges: Any, width: int) -> jax.Array:
    """Maps a function of one edge over chunks, as a CPU would store all the edges' totals."""
    return lax.map(function, of_edges, batch_size=max(_CHUNK // max(width, 1), 1))


def _in_jnp(backend: Backend, map_edges: Callable[..., jax.Array]) -> _Engine:
    attend = functools.partial(reference.attend, backend, map_edges)
    return _Engine(backend, attend, functools.partial(reference.add_up, backend))


def _attend_by_kernels(job: Reduce, over: Over, wants_scores: bool) -> tuple[State, Any]:
    if not wants_scores:
        return shards.reduce(KERNELS, job, over), None
    scores = []

    def noting_scores(own: Reduce) -> State:
        state, notes = _WALKS.reduce_and_notes(own)
        scores.append(notes[:, :, 0])  # every block of a head's columns has the whole score
        return state

    job = dataclasses.replace(job, reader=job.reader._replace(takes_dots=True))
    return shards.reduce(KERNELS._replace(reduce=noting_scores), job, over), scores[0]


def _operands(
    own: jax.Array, vector: jax.Array, edge_features: jax.Array | None, slope: jax.Array
) -> dict[str, jax.Array]:
    operands = dict(per_segment=flat(own), per_column=vector.ravel(), factor=slope)
    return operands if edge_features is None else operands | dict(per_entry=flat(edge_features))


def _forward(
    engine: _Engine,
    *,
    graph: Graph,
    receiver_features: jax.Array,
    sender_features: jax.Array,
    vector: jax.Array,
    values: jax.Array | None,
    edge_features: jax.Array | None,
    slope: jax.Array,
    bias: jax.Array | None,
    dtype: Any,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
) -> Arrays:
    over, heads = mesh_axes.get(ENTRIES, ()), vector.shape[:-1]
    operands = _operands(receiver_features, vector, edge_features, slope)
    if values is None:
        values = sender_features
    else:
        operands["per_value"] = flat(sender_features)
    fields = edges.along(graph, over)
    job = attention.job_of(_SCORED, operands, values, bias, wanted, dtype=dtype, **fields)
    state, scores = engine.attend(job, over, "scores" in wanted)
    outputs = attention.outputs_of(state, values, wanted)
    if "scores" in wanted:
        outputs["scores"] = scores.reshape(graph.num_edges, *heads)
    return outputs


def _scores_backward(
    engine: _Engine,
    of_scores: jax.Array,
    *,
    graph: Graph,
    receiver_features: jax.Array,
    sender_features: jax.Array,
    vector: jax.Array,
    edge_features: jax.Array | None,
    slope: jax.Array,
    wanted: Collection[str],
    over: Over,
) -> dict[str, jax.Array]:
    """Returns the gradients of what the scores are made from, given that of the scores."""

    def sums_at(own: jax.Array, other: jax.Array, direction: Callable[..., Any]) -> Reduce:
        return Reduce(
            reductions.SUM,
            _FEATURE_TERMS,
            flat(other),
            dtype=wide(own.dtype) if over else own.dtype,
            weights=flat_weights(of_scores),
            operands=_operands(own, vector, edge_features, slope),
            **direction(graph, over),
        )

    def shaped(sums: jax.Array, like: jax.Array) -> jax.Array:
        return sums.astype(like.dtype).reshape(like.shape)

    def of_nodes(sums: jax.Array, features: jax.Array) -> jax.Array:
        faults = Faults(gather_indices=edges.senders(graph))
        return shaped(passes.completed(engine.backend, sums, over, of_scores, faults), features)

    gradients = {}
    at_receivers = sums_at(receiver_features, sender_features, edges.along)
    if "receiver_features" in wanted or "vector" in wanted:
        sums, terms, _ = engine.add_up(
            dataclasses.replace(at_receivers, wants_aux="vector" in wanted)
        )
        gradients["receiver_features"] = of_nodes(sums, receiver_features)
        if "vector" in wanted:
            gradients["vector"] = shaped(shards.summed(terms.sum(0), over), vector)
    if "sender_features" in wanted:
        sums = engine.add_up(sums_at(sender_features, receiver_features, edges.against)).value
        gradients["sender_features"] = of_nodes(sums, sender_features)
    if "slope" in wanted:
        job = dataclasses.replace(at_receivers, reader=_SLOPE_TERMS, dtype=slope.dtype)
        gradients["slope"] = shards.summed(engine.add_up(job).value.sum(), over)
    if edge_features is not None and "edge_features" in wanted:  # XLA fuses this with its gathers
        gradients["edge_features"] = shaped(reference.of_edge_features(at_receivers), edge_features)
    return gradients


def _backward(
    engine: _Engine,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    graph: Graph,
    values: jax.Array | None,
    bias: jax.Array | None,
    dtype: Any,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    **arguments: Any,
) -> Arrays:
    # XLA would otherwise make the weights of all a model's layers long before they are needed.
    scores, cotangent = lax.optimization_barrier((outputs["scores"], cotangent))
    features_are_values = values is None and "sender_features" in wanted
    gradients = attention.mean_backward(
        engine.backend,
        cotangent,
        outputs,
        graph=graph,
        scores=scores,
        values=arguments["sender_features"] if values is None else values,
        bias=bias,
        wanted={*wanted, "values"} if features_are_values else wanted,
        mesh_axes=mesh_axes,
    )
    if "scores" in gradients:
        of_scores, over = gradients.pop("scores"), mesh_axes.get(ENTRIES, ())
        gradients |= _scores_backward(
            engine, of_scores, graph=graph, wanted=wanted, over=over, **arguments
        )
    if features_are_values:
        gradients["sender_features"] += gradients.pop("values")
    return gradients


def _in_ops(
    *,
    graph: Graph,
    receiver_features: jax.Array,
    sender_features: jax.Array,
    vector: jax.Array,
    values: jax.Array | None,
    edge_features: jax.Array | None,
    slope: jax.Array,
    bias: jax.Array | None,
    dtype: Any,
    implementation: str | None,
) -> jax.Array:
    """Builds GATv2 from other ops. It stores the totals, but none of its derivatives sorts."""
    totals = attention.SUMS.joined_in_ops(
        graph=graph, queries=receiver_features, keys=sender_features, implementation=implementation
    )
    if edge_features is not None:
        totals += meshes.placed_like(widen(edge_features), jax.typeof(totals))
    # What an edge that does not count holds must not reach the vector's gradient.
    counts = jnp.expand_dims(edges.senders(graph) >= 0, range(1, vector.ndim))
    if bias is not None:
        bias = meshes.placed_like(bias.astype(totals.dtype), jax.typeof(totals.sum(-1)))
        counts &= bias != -jnp.inf
    activations = jax.nn.leaky_relu(jnp.where(counts[..., None], totals, 0), slope)
    scores = (meshes.replicated(widen(vector))[None] * activations).sum(-1)
    scores = scores if bias is None else scores + bias
    values = sender_features if values is None else values
    return attention.mean_in_ops(graph, scores, values, dtype, implementation)


def _signature(vector: jax.Array, **_: Any) -> str:
    heads = axes.numbered("f", vector.ndim - 1)
    inputs = passes.GRAPH | dict.fromkeys(["receiver_features", "sender_features"], f"_ {heads} _")
    inputs |= {"vector": f"{heads} _", "values": f"_ {heads} _", "slope": ""}
    inputs |= {"edge_features": f"{ENTRIES} {heads} _", "bias": f"{ENTRIES} {heads}"}
    saved = dict.fromkeys(["maxima", "masses"], f"_ {heads}") | {"scores": f"{ENTRIES} {heads}"}
    return axes.signature(inputs, {"result": f"_ {heads} _"} | saved)


_NODES = ("receiver_features", "sender_features", "values")
attend = attention.define(
    "gatv2_attention",
    _in_ops,
    forward=_forward,
    backward=_backward,
    reference=_in_jnp(JNP, lambda function, of_edges, _width: jax.vmap(function)(of_edges)),
    kernels=_Engine(KERNELS, _attend_by_kernels, KERNELS.reduce),
    cpu=_in_jnp(CPU, _in_chunks),
    axes=_signature,
    saves=Saved(
        ["graph", *_NODES, "vector", "edge_features", "slope", "bias"],
        ["maxima", "masses", "scores"],
    ),
)
