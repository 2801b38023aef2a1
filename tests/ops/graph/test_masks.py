"""Edges that do not count: masks, scores of -inf and padding. And the properties of a `Graph`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import static
from examples import potential
from jaxgpuops import graph as ops
from jaxgpuops._checks.comparing import assert_close, with_curvature, with_gradients, with_tangents
from jaxgpuops.graph import Graph
from tests import graph_oracles as oracles
from tests.ops.graph.test_graphs import INF, NAN, REDUCTIONS, f32, i32, normal
from tests.support import (
    SMALL_BLOCKS,
    needs_devices,
    needs_triton,
    on_both_backends,
    on_every_implementation,
    right_answer,
    run,
    some,
)

NODES = 6


def aggregate(name):
    return (
        lambda graph, x, w, mask: ops.aggregate(graph, x, weights=w, reduce=name, mask=mask),
        lambda x, w, s, r: oracles.aggregate(name, x, w, s, r, len(x)),
    )


# Each op and its oracle, as functions of `[nodes, heads, width]` and of `[edges, heads]`.
OPS = {name: aggregate(name) for name in REDUCTIONS} | {
    "gather": (
        lambda graph, x, _, mask: ops.gather(graph, x, mask=mask),
        lambda x, _, s, r: oracles.gather(x, s, r, len(x)),
    ),
    "edge_dot": (
        lambda graph, x, _, mask: ops.edge_dot(graph, x, 2 * x, mask=mask),
        lambda x, _, s, r: oracles.edge_dot(x, 2 * x, s, r),
    ),
    "edge_softmax": (
        lambda graph, _, w, mask: ops.edge_softmax(graph, w, mask=mask),
        lambda x, w, _, r: oracles.segments("softmax", w, r, len(x)),
    ),
    "attention": (
        lambda graph, x, _, mask: ops.attention(graph, x, x, x, mask=mask),
        lambda x, _, s, r: oracles.attention(x, x, x, None, s, r),
    ),
    "additive_attention": (
        lambda graph, x, w, mask: ops.additive_attention(
            graph, x[..., 0], x[..., 1], x, bias=w, mask=mask
        ),
        lambda x, w, s, r: oracles.additive_attention(x[..., 0], x[..., 1], x, w, s, r),
    ),
    "gatv2_attention": (
        lambda graph, x, _, mask: ops.gatv2_attention(graph, x, x, x[0], mask=mask),
        lambda x, _, s, r: oracles.gatv2_attention(x, x, x[0], s, r),
    ),
}


@pytest.mark.parametrize("seed, name", list(enumerate(OPS)))
@on_both_backends
def test_a_masked_edge_may_hold_anything(seed, name, implementation):
    """Masked edges have NaN weights, and some a bad sender. Node 1 has no other edges."""
    rng, edges = np.random.default_rng(seed), 24 + 3 * seed
    senders, receivers = rng.integers(0, NODES, edges), rng.integers(-1, NODES, edges)
    mask = (rng.random(edges) < 0.7) & (receivers != 1)
    x, weights = normal(NODES, 2, 8, seed=seed), normal(edges, 2, seed=seed)
    ours, oracle = OPS[name]
    expected = right_answer(oracle, x, weights, senders, oracles.masked(receivers, mask))

    graph = Graph.from_edges(np.where(mask | (senders > 2), senders, 99), receivers, NODES)
    args = graph, x, np.where(mask[:, None], weights, NAN), mask
    actual = run(ours, *args, implementation=implementation, tuning=SMALL_BLOCKS)
    assert_close(actual, expected, slack=30)


def every_op(graph, x, weights, mask):
    return [ours(graph, x, weights, mask) for ours, _ in OPS.values()]


@pytest.mark.parametrize("name", some(["gatv2_attention", "std", "edge_softmax", "attention"], 2))
def test_second_derivatives_under_a_mask(name):
    rng = np.random.default_rng(0)
    (senders, receivers), mask = rng.integers(0, NODES, (2, 30)), rng.random(30) < 0.6
    x, weights, (ours, oracle) = normal(NODES, 2, 3), normal(30, 2), OPS[name]
    args = x, weights, senders, oracles.masked(receivers, mask)
    graph = Graph.from_edges(senders, receivers, NODES)
    actual = jax.jit(with_curvature(ours))(graph, x, np.where(mask[:, None], weights, NAN), mask)
    assert_close(actual, right_answer(oracle, *args, transform=with_curvature), slack=100)


@needs_triton
def test_a_mask_and_a_reversal_sort_nothing():
    ids = np.zeros(10**5, np.int32)
    graph = jax.eval_shape(lambda ids: Graph.from_edges(ids, ids, 1000), ids)
    both = with_gradients(lambda graph, *rest: every_op(graph.reversed(), *rest))
    with jgo.use_implementation("interpret"):
        program = jax.jit(both).lower(graph, normal(1000, 2, 8), normal(10**5, 2), ids > 0)
    assert "stablehlo.sort" not in program.as_text()


@needs_devices
@pytest.mark.parametrize("kind", some([AxisType.Explicit, AxisType.Auto], 2), ids=str)
def test_a_mask_over_devices(kind):
    rng = np.random.default_rng(0)
    ends, mask = rng.integers(0, 8, (2, 512)), rng.random(512) < 0.5
    x, weights = normal(8, 2, 4), normal(512, 2)

    def model(graph, x, weights, mask):
        names = "mean", "edge_softmax", "gatv2_attention"
        return [OPS[name][0](graph.reversed(), x, weights, mask) for name in names]

    expected = run(model, Graph.from_edges(*ends, 8), x, weights, mask)
    with jax.set_mesh(jax.make_mesh((2, 2), ("edges", "heads"), (kind, kind))):
        graph = Graph.from_edges(*[jax.device_put(end, P("edges")) for end in ends], 8)
        specs = P(None, "heads"), P("edges", "heads"), P("edges")
        args = graph, *map(jax.device_put, (x, weights, mask), specs)
        program = jax.jit(with_gradients(model)).lower(*args).compile()
        assert_close(program(*args), expected, slack=100)
    assert max(size for _, size in static.collectives(program)) < 4 * 512  # the edges' ids


@on_every_implementation
def test_a_node_whose_scores_are_all_minus_infinity_gets_weights_of_zero(implementation):
    graph, scores = Graph.from_edges(i32([0] * 5), i32([0, 1, 0, 1, 1]), 2), normal(5)
    is_kept = np.array([False, True, False, False, True])

    def derivatives(function):
        return lambda x: [t(function)(x) for t in (with_gradients, with_tangents, with_curvature)]

    def oracle(x):
        return jnp.zeros(5, x.dtype).at[is_kept].set(jax.nn.softmax(x[is_kept]))

    ours = derivatives(partial(ops.edge_softmax, graph, implementation=implementation))
    actual = jax.jit(ours)(np.where(is_kept, scores, -INF))
    assert_close(actual, right_answer(oracle, scores, transform=derivatives), slack=30)


@pytest.mark.parametrize(
    "mask, error, message",
    [
        (np.ones(3), TypeError, "mask has dtype float32. Pass booleans"),
        (np.ones((3, 2), bool), ValueError, r"mask has shape \(3, 2\). Pass shape \(3,\)"),
    ],
)
def test_a_bad_mask(mask, error, message):
    graph = Graph.from_edges(i32([0, 1, 1]), i32([1, 0, 1]), 2)
    for ours, _ in OPS.values():
        with pytest.raises(error, match=message):
            ours(graph, normal(2, 2, 4), normal(3, 2), mask)


@pytest.mark.parametrize("seed", range(3))
def test_degrees_padding_and_the_reversed_graph(seed):
    rng = np.random.default_rng(seed)
    senders, receivers = rng.integers(0, 5, 30), rng.integers(-1, 9, 30)
    graph, is_edge = (
        Graph.from_edges(senders, receivers, 7, num_senders=5),
        np.isin(receivers, range(7)),
    )
    np.testing.assert_array_equal(graph.is_edge, is_edge)
    np.testing.assert_array_equal(graph.out_degrees, np.bincount(senders[is_edge], minlength=5))

    made_anew = Graph.from_edges(receivers, np.where(is_edge, senders, -1), 5, num_senders=7)
    jax.tree.map(np.testing.assert_array_equal, graph.reversed(), made_anew)
    stack, expected = (jax.tree.map(lambda a: jnp.stack([a, a]), g) for g in (graph, made_anew))
    jax.tree.map(np.testing.assert_array_equal, stack.reversed(), expected)


@on_both_backends
def test_a_reversed_edge_with_a_bad_sender_reaches_no_node(implementation):
    graph, x = Graph.from_edges(i32([0, 9, 1]), i32([1, 1, 0]), 2), f32([[2], [3]])

    def model(graph, x):
        return ops.aggregate(graph, x, reduce="mean"), ops.attention(graph, x, x, x)

    expected = run(lambda x: (x[::-1], x[::-1]), x)
    assert_close(run(model, graph.reversed(), x, implementation=implementation), expected)
    jax.tree.map(np.testing.assert_array_equal, graph.reversed().reversed(), graph)


def test_padding_changes_neither_a_force_loss_nor_its_gradient():
    ends, positions = np.nonzero(1 - np.eye(4)), normal(4, 3) / 2
    params = dict(
        filters=normal(1, potential.BASIS, potential.WIDTH),
        kernels=normal(1, potential.WIDTH, potential.WIDTH),
        readout=normal(potential.WIDTH),
    )

    def loss_and_gradient(padding):
        graph = Graph.from_edges(*[np.pad(e, (0, padding), constant_values=-1) for e in ends], 4)
        clusters = jgo.Segments.from_lengths(i32([4]), 4)
        batch = dict(graph=graph, clusters=clusters, positions=positions, energies=0, forces=0)
        return jax.jit(jax.value_and_grad(lambda p: potential.errors(p, batch)[1]))(params)

    padded = loss_and_gradient(3)
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(padded))
    assert_close(padded, loss_and_gradient(0), slack=30)


@pytest.mark.no_device
def test_an_exported_op_takes_a_graph_after_it_is_serialised():
    def layer(graph, x, mask):
        return ops.aggregate(graph, x, reduce="mean", mask=mask), graph.reversed()

    x, mask = normal(4, 3), np.array([True, True, False, True, True])
    first = Graph.from_edges(i32([0] * 5), i32([0] * 5), 3, num_senders=4)
    senders, receivers = i32([3, 0, 1, 2, 2]), i32([0, 0, 0, 2, -1])
    graph = Graph.from_edges(senders, receivers, 3, num_senders=4)
    with jax.default_device(jax.devices("cpu")[0]):
        exported = jax.export.export(jax.jit(layer), platforms=["cpu"])(first, x, mask)
        means, reversed_graph = jax.export.deserialize(exported.serialize()).call(graph, x, mask)
    assert_close(means, np.stack([(x[3] + x[0]) / 2, 0 * x[0], x[2]]))
    assert (reversed_graph.num_nodes, reversed_graph.num_senders) == (4, 3)
