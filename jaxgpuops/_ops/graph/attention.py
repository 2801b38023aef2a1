"""The forward and backward passes of dot-product and additive attention over a graph's edges.

Forward is one walk with an online softmax, which saves two numbers for each node and head. Backward
makes the edges' weights again from those, and one walk against the edges gives the gradients of
the values and of the weights. The rest is arithmetic on `[edges, heads]`, which XLA fuses.

A node's mass is the softmax's denominator, `sum(exp(score - maximum))` over its edges. The two
saved numbers are that maximum and the mass.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes, meshes
from jaxgpuops._core.arguments import wide, widen
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._core.lazy import Lazy
from jaxgpuops._core.numerics import below, chain, shift
from jaxgpuops._core.table import REFERENCE
from jaxgpuops._engines.segment_ops import softmax_gradient
from jaxgpuops._engines.segments import JNP, readers, reductions, shards, slopes, spreads
from jaxgpuops._engines.segments.indexing import take
from jaxgpuops._engines.segments.jobs import (
    INVALID,
    Backend,
    Dots,
    Finish,
    Over,
    Reader,
    Reduce,
    Reduction,
    Rows,
    Spread,
    State,
    by_heads,
    flat,
)
from jaxgpuops._engines.segments.sorting import ENTRIES
from jaxgpuops._ops.graph import edges, passes
from jaxgpuops._ops.graph.softmax import EDGE_SOFTMAX, divisors
from jaxgpuops._ops.graph.structure import Graph
from jaxgpuops.extend import LazyModule, Saved

type Arrays = Mapping[str, Any]

_KERNELS = LazyModule("jaxgpuops._kernels.graph.attention")
_SIDES = ("queries", "keys")  # what the receivers and the senders bring to a score


class Score(NamedTuple):
    """An edge's score is `activation(joined, factor)`, where `joined` comes from its two ends."""

    activation: Callable[[jax.Array, jax.Array], jax.Array]
    join: Callable[..., jax.Array]  # a job's two sides, in jnp
    device_code: Lazy  # a reader that does both
    joined: Callable[..., jax.Array]  # `join` for a backward pass, which stores no message
    joined_backward: Callable[..., Arrays]
    joined_in_ops: Callable[..., jax.Array]
    own_axes: str = ""  # that a side has after its heads


def _multiplied(backend: Backend, job: Reduce, queries: jax.Array, keys: jax.Array) -> jax.Array:
    dtype = wide(queries.dtype)
    return backend.dots(
        Dots(job.ids, slopes.WHOLE, queries, keys, dtype, job.groups, job.gather_indices)
    )


def _added(_backend: Backend, job: Reduce, received: jax.Array, sent: jax.Array) -> jax.Array:
    return readers.gathered(received, job.ids) + readers.gathered(sent, job.gather_indices)


def _products(backend: Backend, queries: jax.Array, **rest: Any) -> jax.Array:
    return passes.edge_dot(backend, queries=queries, dtype=wide(queries.dtype), **rest)


def _products_in_ops(queries: jax.Array, **rest: Any) -> jax.Array:
    return passes.EDGE_DOT(queries=queries, dtype=wide(queries.dtype), **rest)


def _ends(graph: Graph, queries: jax.Array, keys: jax.Array) -> dict[str, Arrays]:
    """The arguments of a gather for each side."""
    return {
        "queries": dict(segments=graph.by_receiver, mask=graph.mask, x=queries),
        "keys": dict(segments=graph.by_sender, mask=graph.mask, x=keys),
    }


def _sums(_backend: Backend, mesh_axes: MeshAxes, **sides: Any) -> jax.Array:
    received, sent = (
        passes.gather(JNP, **{**end, "x": widen(end["x"])}) for end in _ends(**sides).values()
    )
    return received + sent


def _sums_backward(
    backend: Backend,
    cotangent: jax.Array,
    _outputs: None,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    **sides: Any,
) -> Arrays:
    return {
        name: passes.gather_backward(backend, cotangent, None, mesh_axes=mesh_axes, **end)["x"]
        for name, end in _ends(**sides).items()
        if name in wanted
    }


def _sums_in_ops(implementation: str | None, **sides: Any) -> jax.Array:
    received, sent = (
        passes.GATHER(**{**end, "x": widen(end["x"])}, implementation=implementation)
        for end in _ends(**sides).values()
    )
    return received + meshes.placed_like(sent, jax.typeof(received))


PRODUCTS = Score(
    activation=lambda joined, scale: scale * joined,
    join=_multiplied,
    device_code=_KERNELS.by_products,
    joined=_products,
    joined_backward=passes.edge_dot_backward,
    joined_in_ops=_products_in_ops,
    own_axes="_",
)
SUMS = Score(
    activation=jax.nn.leaky_relu,
    join=_added,
    device_code=_KERNELS.by_sums,
    joined=_sums,
    joined_backward=_sums_backward,
    joined_in_ops=_sums_in_ops,
)


def _scores(score: Score, joined: jax.Array, factor: jax.Array, bias: Any) -> jax.Array:
    """The edges' scores. One whose bias is -inf is -inf, whatever its two ends hold."""
    if bias is None:
        return score.activation(joined, factor)
    bias = meshes.placed_like(bias.astype(joined.dtype).reshape(joined.shape), jax.typeof(joined))
    return score.activation(jnp.where(bias == -jnp.inf, 0, joined), factor) + bias


# The walk's reader and reduction, in jnp.


def _read(score: Score, backend: Backend, job: Reduce) -> Rows:
    """The senders' values, with the scores as the aux."""
    assert job.gather_indices is not None
    joined = score.join(backend, job, job.operands["per_segment"], job.operands["per_value"])
    scores = _scores(score, joined, job.operands["factor"], job.weights)
    scores = jnp.where(job.gather_indices[:, None] == INVALID, jnp.nan, scores)
    return Rows(job.values, job.ids, aux=scores, gather_indices=job.gather_indices)


def _weighted_sums(rows: Rows, count: int, reduce: Callable[[Reduce], State]) -> State:
    assert rows.aux is not None
    scores = Rows(rows.aux, rows.ids)
    maxima, masses = reductions.LOGSUMEXP.reference(scores, count)
    weights = jnp.exp(below(scores.values, take(shift(maxima), rows.ids)))
    job = Reduce(reductions.SUM, readers.ROWS, rows.values, rows.ids, count, weights.dtype)
    sums = reduce(
        dataclasses.replace(job, gather_indices=rows.gather_indices, weights=weights)
    ).value
    return State(sums, maxima, masses)


def _merge(job: Reduce, own: State, over: Over) -> State:
    maxima, masses = reductions.LOGSUMEXP.merge(job, State(own.aux, own.count), over)
    sums = by_heads(chain, jnp.exp(own.aux - shift(maxima)), own.value)
    return State(lax.psum(sums, over), maxima, masses)


def _normalised(state: State) -> State:
    return state._replace(value=by_heads(jnp.multiply, 1 / divisors(state.count), state.value))


ATTENTION = Reduction(
    identity=lambda _: 0,
    reference=_weighted_sums,
    merge=_merge,
    device_code=_KERNELS.ATTENTION,
    gradient=None,
    finish=Finish(_normalised, _KERNELS.normalised),
    needs_aux=True,
    weighs=True,
)


def _forward(
    score: Score,
    backend: Backend,
    *,
    graph: Graph,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    factor: jax.Array,
    bias: jax.Array | None,
    dtype: Any,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
) -> Arrays:
    over = mesh_axes.get(ENTRIES, ())
    reader = Reader(functools.partial(_read, score, backend), score.device_code)
    operands = dict(per_segment=flat(queries), per_value=flat(keys), factor=factor)
    job = job_of(reader, operands, values, bias, wanted, dtype=dtype, **edges.along(graph, over))
    return outputs_of(shards.reduce(backend, job, over), values, wanted)


def job_of(
    reader: Reader, operands: Arrays, values: Any, bias: Any, wanted: Collection[str], **fields: Any
) -> Reduce:
    """Returns the `ATTENTION` reduction of `values`, under the scores that `reader` computes."""
    fields |= dict(groups=math.prod(values.shape[1:-1]), wants_count="masses" in wanted)
    weights = None if bias is None else flat(bias)
    return Reduce(ATTENTION, reader, flat(values), weights=weights, operands=operands, **fields)


def outputs_of(state: State, values: jax.Array, wanted: Collection[str]) -> dict[str, jax.Array]:
    """Names and shapes what an `ATTENTION` reduction gave: the result, the maxima and masses."""
    nodes, statistics = state.value.shape[0], {"maxima": state.aux, "masses": state.count}
    return {"result": state.value.reshape(nodes, *values.shape[1:])} | {
        name: statistics[name].reshape(nodes, *values.shape[1:-1])
        for name in statistics.keys() & wanted
    }


def mean_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    graph: Graph,
    scores: jax.Array,
    values: jax.Array,
    bias: jax.Array | None,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
) -> dict[str, Any]:
    """Returns the gradients of `values`, and if anything else is wanted, of `scores` and `bias`."""
    over = mesh_axes.get(ENTRIES, ())
    x, receivers = flat(scores), edges.grouped(graph.by_receiver, graph.mask, over)
    saved: Arrays = dict(maxima=flat(outputs["maxima"]), divisors=divisors(flat(outputs["masses"])))
    weights = JNP.spread(Spread(spreads.SHARES, receivers.ids, x.shape[1], x.dtype, x=x, **saved))

    of_messages = passes.sum_backward(
        backend,
        cotangent,
        {},
        graph=graph,
        x=values,
        weights=weights,
        wanted=["x"] * ("values" in wanted) + ["weights"] * (set(wanted) != {"values"}),
        mesh_axes=mesh_axes,
    )
    gradients = {"values": of_messages.get("x")}
    if "weights" in of_messages:
        of_scores = softmax_gradient(backend, receivers, weights, of_messages["weights"], over, JNP)
        gradients["scores"] = of_scores.reshape(scores.shape)
        if bias is not None:
            gradients["bias"] = of_scores.reshape(bias.shape).astype(bias.dtype)
    return gradients


def _backward(
    score: Score,
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    graph: Graph,
    values: jax.Array,
    factor: jax.Array,
    bias: jax.Array | None,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    **arguments: Any,
) -> Arrays:
    # XLA would otherwise make the weights of all a model's layers long before they are needed.
    sides, cotangent = lax.optimization_barrier(({k: arguments[k] for k in _SIDES}, cotangent))
    common: Arrays = dict(graph=graph, mesh_axes=mesh_axes)
    joined = score.joined(backend, **sides, **common)
    scores, pullback = jax.vjp(functools.partial(_scores, score, bias=bias), joined, factor)
    arrays: Arrays = dict(scores=scores, values=values, bias=bias)
    gradients = mean_backward(backend, cotangent, outputs, wanted=wanted, **arrays, **common)
    if "scores" in gradients:
        of_joined, of_factor = pullback(gradients.pop("scores"))
        gradients |= score.joined_backward(
            backend, of_joined, None, wanted=wanted, **sides, **common
        )
        gradients["factor"] = shards.summed(of_factor, mesh_axes.get(ENTRIES, ()))
    return gradients


def mean_in_ops(
    graph: Graph, scores: jax.Array, values: jax.Array, dtype: Any, implementation: str | None
) -> jax.Array:
    """Returns the mean of the senders' values under a softmax of the scores, by two other ops."""
    how: dict[str, Any] = {"implementation": implementation}
    weights = EDGE_SOFTMAX(scores=scores, segments=graph.by_receiver, mask=graph.mask, **how)
    return passes.AGGREGATES["sum"](graph=graph, x=values, weights=weights, dtype=dtype, **how)


def _in_ops(
    score: Score,
    *,
    graph: Graph,
    values: jax.Array,
    factor: jax.Array,
    bias: jax.Array | None,
    dtype: Any,
    implementation: str | None,
    **sides: jax.Array,
) -> jax.Array:
    """Builds attention from three other ops, whose derivatives neither store a message nor sort."""
    joined = score.joined_in_ops(graph=graph, **sides, implementation=implementation)
    return mean_in_ops(graph, _scores(score, joined, factor, bias), values, dtype, implementation)


def define(name: str, in_ops: Callable[..., jax.Array], **options: Any) -> Callable[..., jax.Array]:
    """Defines an attention op with the `options` of `define_op_over`, and returns its function.

    `in_ops` is the forward pass written with other ops. Forward mode and higher derivatives come
    from it. It also runs under "xla", where JAX differentiates the code itself.
    """

    def backward_in_ops(
        cotangent: jax.Array, _outputs: Any, *, wanted: Collection[str], **arguments: Any
    ) -> Arrays:
        moving = {name: arguments[name] for name in sorted(wanted)}
        result, pullback = jax.vjp(lambda moved: in_ops(**arguments | moved), moving)
        return pullback(meshes.placed_like(cotangent, jax.typeof(result)))[0]

    op = passes.define_op(name, backward_in_ops=backward_in_ops, **options)

    def attend(*, implementation: str | None, **arguments: Any) -> jax.Array:
        if op.backends.select(implementation) == REFERENCE:
            return in_ops(implementation=REFERENCE, **arguments)
        return op(implementation=implementation, **arguments)

    return attend


def _with_score(name: str, score: Score) -> Callable[..., jax.Array]:
    def signature(values: jax.Array, **_: Any) -> str:
        heads = axes.numbered("f", values.ndim - 2)
        inputs = passes.GRAPH | dict.fromkeys(_SIDES, f"_ {heads} {score.own_axes}")
        inputs |= {"values": f"_ {heads} _", "factor": "", "bias": f"{ENTRIES} {heads}"}
        statistics = dict.fromkeys(["maxima", "masses"], f"_ {heads}")
        return axes.signature(inputs, {"result": f"_ {heads} _"} | statistics)

    return define(
        name,
        functools.partial(_in_ops, score),
        forward=functools.partial(_forward, score),
        backward=functools.partial(_backward, score),
        axes=signature,
        saves=Saved(["graph", *_SIDES, "values", "factor", "bias"], ["maxima", "masses"]),
    )


by_products = _with_score("attention", PRODUCTS)
by_sums = _with_score("additive_attention", SUMS)
