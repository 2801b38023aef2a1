"""GATv2: random shapes, a whole model, bad input, and its memory on an H100 and on a CPU."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.workloads import graphs, messages
from jaxgpuops import graph as ops
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops.graph import Graph
from tests import graph_oracles as oracles
from tests.ops.graph.test_graphs import (
    INF,
    NAN,
    assert_neither_sorts_nor_scatters,
    compiled_for_an_h100,
    f32,
    i32,
    normal,
)
from tests.support import (
    SMALL_BLOCKS,
    assert_right,
    needs_compiler,
    on_both_backends,
    on_every_implementation,
    right_answer,
    run,
    some,
)

# The heads, the width, and the values' width. A small tile holds 64 columns.
SHAPES = [((1,), 70, None), ((3,), 5, 80), ((), 3, 1), ((3,), 32, None), ((2, 2), 1, 2)]


@pytest.mark.parametrize("seed", some(range(len(SHAPES)), 2))
@on_both_backends
def test_random_graphs(seed, implementation):
    rng, (heads, width, value_width) = np.random.default_rng(seed), SHAPES[seed]
    (nodes, others), edges = rng.integers(4, 7, 2), rng.integers(12, 20)
    senders, receivers = rng.integers(0, others, edges), rng.integers(-1, nodes + 1, edges)
    graph = Graph.from_edges(senders, receivers, nodes, num_senders=others)
    shapes = [(nodes, *heads, width), (others, *heads, width), (*heads, width)]
    shapes += [(edges, *heads, width)] + [(others, *heads, value_width)] * bool(value_width)
    assert_right(
        lambda r, s, a, e, v=None: ops.gatv2_attention(graph, r, s, a, values=v, edge_features=e),
        lambda r, s, a, e, v=None: oracles.gatv2_attention(r, s, a, senders, receivers, v, e),
        *[rng.standard_normal(shape, np.float32) / 2 for shape in shapes],
        implementation=implementation,
        tuning=SMALL_BLOCKS,
        slack=30,
    )


@on_both_backends
def test_a_model_matches_dense_attention(implementation):
    adjacency = (np.random.default_rng(0).random((9, 9)) < 0.3) | np.eye(9, dtype=bool)
    graph = Graph.from_edges(*np.nonzero(adjacency), 9)

    def dense(received, sent, vector):
        scores = (vector * jax.nn.leaky_relu(received[:, None] + sent, 0.2)).sum(-1)
        weights = jax.nn.softmax(scores, 1, adjacency.T[..., None])
        return jnp.einsum("rsh,shw->rhw", weights, sent)

    def model(attend, x, kernels, vectors):
        for kernel, vector in zip(kernels, vectors):
            received, sent = jnp.einsum("nf,sfhw->snhw", x, kernel)
            x = jax.nn.elu(attend(received, sent, vector)).reshape(x.shape)
        return x

    assert_right(
        partial(model, partial(ops.gatv2_attention, graph)),
        partial(model, dense),
        normal(9, 8),
        normal(2, 2, 8, 2, 4, seed=1) / 3,
        normal(2, 2, 4, seed=2),
        implementation=implementation,
        slack=100,
    )


@on_every_implementation
def test_edges_that_do_not_count_may_hold_anything(implementation):
    """Edge 1 has a bias of -inf, 3 is padding, and 4 has a bad sender, whose receiver is unused."""
    senders, receivers = i32([0, 2, 1, 0, 9, 1]), i32([0, 0, 0, -1, 1, 1])
    graph, is_kept = Graph.from_edges(senders, receivers, 3), np.isin(np.arange(6), [0, 2])
    clean = normal(3, 1, 4), normal(3, 1, 4, seed=1), normal(1, 4), normal(6, 1, 4), f32(0.3)
    spoilt = [array.copy() for array in clean]
    spoilt[1][2] = spoilt[3][1] = spoilt[3][3] = NAN

    def ours(r, s, vector, e, slope):
        bias = f32([0, -INF, 0, NAN, 0, 0])[:, None]
        options = dict(edge_features=e, negative_slope=slope, bias=bias)
        return ops.gatv2_attention(graph, r, s, vector, **options)

    def oracle(r, s, vector, e, slope):
        ends = senders, oracles.masked(receivers, is_kept)
        return oracles.gatv2_attention(r, s, vector, *ends, None, e, slope)[::2]

    actual = run(lambda *a: ours(*a)[::2], *spoilt, implementation=implementation)
    assert_close(actual, right_answer(oracle, *clean), slack=30)
    value, gradients = run(ours, *spoilt, implementation=implementation)
    assert np.isnan(value[1]).all() and np.isnan(gradients[1][-1]).all()


@on_both_backends
def test_many_masks_over_shared_features(implementation):
    """The shared arrays' gradients are too large to hold for each example. Padding holds NaN."""
    rng = np.random.default_rng(0)
    senders, receivers, masks = *rng.integers(0, 5, (2, 12)), rng.random((4, 12)) < 0.7
    receivers[0] = -1
    graph, x, edges = Graph.from_edges(senders, receivers, 5), normal(5, 2, 8), normal(12, 2, 8)

    def ours(x, vector, edges):
        attend = partial(ops.gatv2_attention, graph, x, x, vector, values=x[..., :1])
        edges = jnp.where(graph.is_edge[:, None, None], edges, NAN)
        return jax.vmap(lambda mask: attend(edge_features=edges, mask=mask))(masks)

    def oracle(x, vector, edges):
        attend = partial(oracles.gatv2_attention, x, x, vector, senders)
        return jnp.stack([attend(oracles.masked(receivers, m), x[..., :1], edges) for m in masks])

    assert_right(ours, oracle, x, x[0] / 2, edges, implementation=implementation, slack=30)


@pytest.mark.parametrize("nodes, edges, width", [(3, 0, 4), (0, 2, 4), (3, 2, 0)])
def test_empty_arrays(nodes, edges, width):
    graph, x = Graph.from_edges(*np.zeros((2, edges), np.int32), nodes), normal(nodes, 2, width)
    vector = normal(2, width)
    actual = run(lambda x, vector: ops.gatv2_attention(graph, x, x, vector), x, vector)
    assert_close(actual, [0 * x, 0 * x, 0 * vector])


@pytest.mark.parametrize(
    "name, shape, remedy",
    [
        ("receiver_features", (2, 2, 4), r"\[3, ..., width\]"),
        ("sender_features", (3, 8), r"shape \(3, 2, 4\)"),
        ("vector", (8,), r"shape \(2, 4\)"),
        ("values", (3, 1, 5), r"shape \(3, 2, 5\)"),
        ("edge_features", (5, 4), r"shape \(5, 2, 4\)"),
        ("bias", (5,), r"shape \(5, 2\)"),
        ("negative_slope", (2,), r"shape \(\)"),
    ],
)
def test_a_wrong_shape(name, shape, remedy):
    graph, x = Graph.from_edges(*np.zeros((2, 5), np.int32), 3), normal(3, 2, 4)
    arguments = dict(receiver_features=x, sender_features=x, vector=x[0]) | {name: normal(*shape)}
    with pytest.raises(ValueError, match=f"gatv2_attention: {name} has shape .* Pass {remedy}"):
        ops.gatv2_attention(graph, **arguments)


@pytest.mark.no_device
def test_a_cpu_stores_no_message():
    nodes, edges, rng = 50, 40_001, np.random.default_rng(0)
    senders, receivers = rng.integers(0, nodes, (2, edges))
    graph = Graph.from_edges(senders, receivers, nodes)
    args = normal(nodes, 2, 64), normal(nodes, 2, 64, seed=1), normal(2, 64) / 8

    def dense(received, sent, vector):
        counts = np.zeros((nodes, nodes, 1))
        np.add.at(counts, (receivers, senders), 1)
        shares = counts * jnp.exp(
            (vector * jax.nn.leaky_relu(received[:, None] + sent, 0.2)).sum(-1)
        )
        return jnp.einsum("rsh,shw->rhw", shares / shares.sum(1, keepdims=True), sent)

    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(with_gradients(ops.gatv2_attention)).lower(graph, *args).compile()
        assert_close(program(graph, *args), right_answer(dense, *args), slack=100)
    assert program.memory_analysis().temp_size_in_bytes < edges * 128 * 4  # one array of messages


@pytest.mark.slow
@needs_compiler
def test_the_memory_of_a_gatv2_layer():
    workload = messages.gatv2_layer(graphs.SMALL_GRAPH)
    program = compiled_for_an_h100(workload, workload.ours)
    assert_neither_sorts_nor_scatters(program)
    assert program.memory_analysis().temp_size_in_bytes <= 1e9
