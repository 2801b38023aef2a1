"""Graph ops, weights with heads, and the reductions that graph networks add."""

from functools import partial

import numpy as np

import jaxgpuops as jgo
from jaxgpuops import graph as ops
from tests import graph_oracles as oracles
from tests.cases.table import case, ids, normal, tied, uniform, with_all_tests

# Bipartite, with padding edges, and a last receiver that has no edges.
NODES, SENDERS, EDGES = 7, 5, 40
ENDS = ids(EDGES, high=SENDERS), ids(EDGES, low=-1, high=NODES - 1)


def on_a_graph(function):
    """The last two arguments are the senders and the receivers."""

    def call(*args):
        *arrays, senders, receivers = args
        return function(
            ops.Graph.from_edges(senders, receivers, NODES, num_senders=SENDERS), *arrays
        )

    return call


def aggregate(name):
    return on_a_graph(lambda graph, x, w=None: ops.aggregate(graph, x, weights=w, reduce=name))


for name, features, heads in [
    ("sum", (2, 8), (2,)),
    ("mean", (12,), ()),
    ("max", (2, 3), (2, 3)),
    ("std", (3, 4), (3,)),
]:
    data = tied if name == "max" else normal
    case(
        f"aggregate {name}, weighted",
        aggregate(name),
        lambda x, w, s, r, name=name: oracles.aggregate(name, x, w, s, r, NODES),
        data(SENDERS, *features),
        data(EDGES, *heads),
        *ENDS,
        batched=(1, 2, 3) if name == "sum" else None,
        linear_in=((0,), (1,)) if name in ("sum", "mean") else (),
        rounds_inside=name == "mean",
    )
case(
    "aggregate min",
    aggregate("min"),
    lambda x, s, r: oracles.aggregate("min", x, None, s, r, NODES),
    tied(SENDERS, 8),
    *ENDS,
)
case(
    "graph gather",
    on_a_graph(ops.gather),
    lambda x, s, r: oracles.gather(x, s, r, NODES),
    normal(SENDERS, 2, 3),
    *ENDS,
    linear_in=((0,),),
    takes_integers=True,
)
case(
    "edge_dot",
    on_a_graph(ops.edge_dot),
    oracles.edge_dot,
    normal(NODES, 3, 12),
    normal(SENDERS, 3, 12),
    *ENDS,
    batched=(2, 3),
    linear_in=((0,), (1,)),
)
case(
    "graph attention",
    on_a_graph(lambda graph, q, k, v, bias: ops.attention(graph, q, k, v, bias=bias)),
    oracles.attention,
    normal(NODES, 2, 8),
    normal(SENDERS, 2, 8),
    normal(SENDERS, 2, 4),
    normal(EDGES, 2),
    *ENDS,
    batched=(),  # making the graph gathers the ids; test_graphs.py splits one that is made
)
case(
    "additive_attention",
    on_a_graph(ops.additive_attention),
    lambda a, b, v, s, r: oracles.additive_attention(a, b, v, None, s, r),
    normal(NODES, 4),
    normal(SENDERS, 4),
    normal(SENDERS, 4, 8),
    *ENDS,
)
case(
    "additive_attention, reversed",
    on_a_graph(lambda graph, *arrays: ops.additive_attention(graph.reversed(), *arrays)),
    lambda a, b, v, s, r: oracles.additive_attention(a, b, v, None, r, oracles.masked(s, r >= 0)),
    normal(SENDERS, 2),
    normal(NODES, 2),
    normal(NODES, 2, 4),
    *ENDS,
)
case(
    "gatv2_attention",
    on_a_graph(ops.gatv2_attention),
    oracles.gatv2_attention,
    normal(NODES, 4, 8),
    normal(SENDERS, 4, 8),
    normal(4, 8, scale=0.5),
    *ENDS,
    rounds_inside=True,  # the senders' features have one gradient as values and one in the scores
)


def mask(rng, _dtype):
    return rng.random(EDGES) < 0.6


case(
    "gatv2_attention with every option",
    on_a_graph(
        lambda graph, r, s, vector, v, e, slope, bias, mask: ops.gatv2_attention(
            graph,
            r,
            s,
            vector,
            values=v,
            edge_features=e,
            negative_slope=slope,
            bias=bias,
            mask=mask,
        )
    ),
    lambda r, s, vector, v, e, slope, bias, mask, senders, receivers: oracles.gatv2_attention(
        r, s, vector, senders, oracles.masked(receivers, mask), v, e, slope, bias
    ),
    normal(NODES, 2, 6),
    normal(SENDERS, 2, 6),
    normal(2, 6, scale=0.5),
    normal(SENDERS, 2, 4),
    normal(EDGES, 2, 6),
    uniform(),
    normal(EDGES, 2),
    mask,
    *ENDS,
    batched=with_all_tests(4, 6, 7, 8, 9),
)


def masked_case(name, function, oracle, *inputs, **options):
    """`function` takes a graph, the inputs and `mask`. The oracle gets padding in its place."""
    case(
        f"{name}, masked",
        on_a_graph(lambda graph, *args: function(graph, *args[:-1], mask=args[-1])),
        lambda *args: oracle(*args[:-3], args[-2], oracles.masked(args[-1], args[-3])),
        *inputs,
        mask,
        *ENDS,
        **options,
    )


for name, data in [("mean", normal), ("max", tied)]:
    masked_case(
        f"aggregate {name}",
        lambda graph, x, w, mask, name=name: ops.aggregate(
            graph, x, weights=w, reduce=name, mask=mask
        ),
        lambda x, w, s, r, name=name: oracles.aggregate(name, x, w, s, r, NODES),
        data(SENDERS, 8),
        data(EDGES),
        batched=(1, 2, 3, 4) if name == "mean" else None,
        linear_in=((0,), (1,)) if name == "mean" else (),
        rounds_inside=name == "mean",
    )
masked_case(
    "graph gather",
    ops.gather,
    lambda x, s, r: oracles.gather(x, s, r, NODES),
    normal(SENDERS, 3),
    linear_in=((0,),),
)
masked_case(
    "edge_softmax",
    ops.edge_softmax,
    lambda x, s, r: oracles.segments("softmax", x, r, NODES),
    normal(EDGES, 2),
    batched=with_all_tests(0, 1, 2, 3),
    rounds_inside=True,
)


def with_zeros(*shape):
    factors = uniform(*shape, low=0.5, high=1.5)
    return lambda rng, dtype: (
        factors(rng, dtype) * rng.choice([1, 1, 1, -1, -1, 0], shape).astype(dtype)
    )


for name, data in [("prod", with_zeros(40, 6)), ("var", normal(40, 3)), ("std", normal(40, 2, 4))]:
    case(
        f"segment_{name} of Segments",
        lambda x, i, name=name: getattr(jgo, f"segment_{name}")(x, jgo.Segments.from_ids(i, 7)),
        partial(oracles.segments, name, count=7),
        data,
        ids(40, low=-1, high=6),
        batched=(0, 1) if name == "std" else None,
    )
case(
    "segment_sum weighted by head",
    lambda x, w, i: jgo.segment_sum(x, i, 7, weights=w),
    lambda x, w, i: oracles.segments("sum", oracles.weighted(x, w), i, 7),
    normal(40, 3, 8),
    normal(40, 3),
    ids(40, low=-1, high=8),
    linear_in=((0,), (1,)),
)
case(
    "embedding_bag weighted by channel",
    lambda table, w, i: jgo.embedding_bag(table, i, weights=w),
    lambda table, w, i: (table[np.asarray(i)] * w).sum(1),
    normal(9, 2, 4),
    normal(6, 5, 2, 4),
    ids(6, 5, high=9),
    linear_in=((0,), (1,)),
)
