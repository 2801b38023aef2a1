"""Graphs at their edges: bad ids, hubs, meshes, other libraries, and the program for an H100."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline, programs, static
from benchmarks.workloads import graphs as workloads
from examples import graph_attention, potential
from jaxgpuops import graph as ops
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients, with_tangents
from jaxgpuops.graph import Graph
from tests import graph_oracles as oracles
from tests.support import (
    SMALL_BLOCKS,
    assert_right,
    needs_compiler,
    needs_devices,
    needs_triton,
    on_both_backends,
    on_every_implementation,
    right_answer,
    run,
    some,
)

NAN, INF = np.nan, np.inf
f32, i32 = partial(np.array, dtype=np.float32), partial(np.array, dtype=np.int32)
REDUCTIONS = ("sum", "mean", "max", "min", "std")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", some(range(10), 2))
@on_both_backends
def test_random_graphs(seed, implementation):
    rng = np.random.default_rng(seed)
    (nodes, others, heads, width), edges = rng.integers(1, 10, 4), rng.integers(1, 50)
    senders, receivers = rng.integers(0, others, edges), rng.integers(-1, nodes + 1, edges)
    graph, name = (
        Graph.from_edges(senders, receivers, nodes, num_senders=others),
        REDUCTIONS[seed % 5],
    )
    assert_right(
        lambda x, w: ops.aggregate(graph, x, weights=w, reduce=name),
        lambda x, w: oracles.aggregate(name, x, w, senders, receivers, nodes),
        normal(others, heads, width),
        normal(*(edges, heads, width)[: 1 + seed % 3], seed=1),
        implementation=implementation,
        tuning=SMALL_BLOCKS,
        slack=30,
    )


@on_every_implementation
def test_bad_senders_padding_and_lonely_nodes(implementation):
    # Node 0 hears a bad sender, node 1 a good one, and node 2 nobody. Two edges are padding.
    graph = Graph.from_edges(np.int64([2**32, 1, 0, 7, 2]), i32([0, 0, 1, -1, 3]), 3)
    x, weights = f32([[2], [3], [NAN]]), f32([0, 1, 5, NAN, INF])
    with jgo.use_implementation(implementation):
        for name, heard in zip(REDUCTIONS, [10, 10, 10, 10, 0]):
            total = partial(ops.aggregate, graph, reduce=name)
            value, pullback = jax.vjp(lambda x, w, f=total: f(x, weights=w)[:, 0], x, weights)
            assert_close(value, f32([NAN, heard, 0]))
            slopes = f32([[5], [0], [0]]), f32([0, 0, 2, 0, 0])
            assert_close(pullback(f32([0, 1, 1])), [slope * (name != "std") for slope in slopes])
        assert_close(ops.gather(graph, x)[:, 0], f32([NAN, 3, 2, 0, 0]))
        assert_close(ops.edge_dot(graph, x, x), f32([NAN, 6, 6, 0, 0]))
        assert_close(ops.attention(graph, x, x, x)[:, 0], f32([NAN, 2, 0]))
        assert_close(
            ops.additive_attention(graph, *x.T[[0, 0]], x, bias=weights)[:, 0], f32([NAN, 2, 0])
        )


@on_both_backends
def test_a_masked_edge_and_a_zero_weight(implementation):
    graph, values = Graph.from_edges(i32([0, 1]), i32([0, 0]), 2), f32([[-2], [NAN]])
    with jgo.use_implementation(implementation):
        masked = partial(ops.additive_attention, graph, bias=f32([0, -INF]))
        value, gradients = run(
            masked, f32([1, 1]), f32([1, 1]), values, implementation=implementation
        )
        assert_close(value, f32([[-2], [0]]))
        assert all(np.isfinite(gradient).all() for gradient in gradients)
        assert_close(
            ops.aggregate(graph, values, weights=f32([1, 0]), reduce="max"), f32([[0], [0]])
        )


@pytest.mark.parametrize("nodes, edges", [(3, 0), (0, 0), (0, 2)])
@on_both_backends
def test_empty_graphs(nodes, edges, implementation):
    graph, x = Graph.from_edges(*np.zeros((2, edges), np.int32), nodes), normal(nodes, 2, 4)

    def model(x):
        return ops.attention(graph, x, x, x) + ops.aggregate(graph, x, reduce="std")

    assert_close(run(model, x, implementation=implementation), [0 * x, 0 * x])


def test_a_hub_of_a_million_edges():
    senders = np.arange(10**6) % 1000
    graph, x = Graph.from_edges(senders, 0 * senders, 2, num_senders=1000), 3 + normal(1000, 1, 2)
    exact, scores = np.float64(x), x[:, :, 0]
    for name in ("mean", "std"):
        assert_close(ops.aggregate(graph, x, reduce=name)[0], getattr(exact, name)(0))
    shares = np.exp(np.where(scores > 0, 1, 0.2) * exact[:, :, 0])[:, None]
    attended = ops.additive_attention(graph, np.zeros((2, 1), np.float32), scores, x)
    assert_close(attended[0], (shares * exact).sum(0) / shares.sum())


@on_every_implementation
@pytest.mark.parametrize("dtype, mean", [(np.float32, 1e6), (jnp.bfloat16, 100), (np.float16, 300)])
def test_a_variance_with_a_large_mean(dtype, mean, implementation):
    x, ids = (mean + normal(60, 2)).astype(dtype), np.arange(60) % 3
    x[ids == 2] = x[2]
    for name in ("var", "std"):
        _, [gradient] = assert_right(
            lambda x, name=name: getattr(jgo, f"segment_{name}")(x, ids, 4),
            lambda x, name=name: oracles.segments(name, x, ids, 4),
            x,
            implementation=implementation,
        )
        assert not gradient[ids == 2].any()


@on_every_implementation
@pytest.mark.parametrize("width", [1, 16])
def test_equal_products_have_a_deviation_of_zero(width, implementation):
    """XLA may fuse a product with the subtraction of its mean, in one pass and not in the other."""
    receivers = np.repeat(np.arange(40), [1, 1, 3, 7] * 10)
    x, weights = normal(40, width), normal(40, seed=1)[receivers]
    graph = Graph.from_edges(receivers, receivers, 40)

    def deviations(x, weights):
        messages = x[receivers] * weights[:, None]
        return (
            ops.aggregate(graph, x, weights=weights, reduce="std"),
            jgo.segment_std(messages, receivers, 40),
        )

    with jgo.use_implementation(implementation):
        lowered = jax.jit(with_gradients(deviations)).lower(x, weights)
    usual = {"xla_backend_optimization_level": 3, "xla_backend_extra_options": ""}
    for leaf in jax.tree.leaves(lowered.compile(usual)(x, weights)):
        np.testing.assert_array_equal(leaf, 0)


@on_every_implementation
@pytest.mark.parametrize("kind", ["attention", "additive_attention"])
@pytest.mark.parametrize("level", [0, np.finfo(np.float32).min])
def test_a_masked_edge_is_not_there(kind, level, implementation):
    """Sender 3 holds NaN, and all its edges are masked. Node 1 has no other."""
    senders, receivers = i32([0, 3, 1, 3, 2, 0]), i32([0, 0, 0, 1, 2, 2])
    bias, is_kept = f32([level, -INF, level, -INF, 0.5, 0])[:, None], senders != 3
    sides = normal(2, 4, 1, 2) if kind == "attention" else normal(2, 4, 1)
    clean = *sides, normal(4, 1, 2, seed=1)
    spoilt = [array.copy() for array in clean]
    spoilt[0][1] = spoilt[1][3] = spoilt[2][3] = NAN
    name = "scale" if kind == "attention" else "negative_slope"

    def derivatives(edges, *arrays):
        def attend(*arrays):
            graph = Graph.from_edges(senders[edges], receivers[edges], 4)
            return getattr(ops, kind)(graph, *arrays[:3], bias=bias[edges], **{name: arrays[3]})

        every = lambda *a: (with_gradients(attend)(*a), with_tangents(attend)(*a))  # noqa: E731
        with jgo.use_implementation(implementation):
            return jax.jit(every)(*arrays, np.float32(0.3))

    assert_close(derivatives(slice(None), *spoilt), derivatives(is_kept, *clean))


@needs_triton
def test_narrow_values_do_not_make_attention_read_its_keys_in_narrow_steps():
    def columns(value_width):
        def attend(senders, queries, values):
            return ops.attention(Graph.from_edges(senders, senders, 9000), queries, queries, values)

        shapes = [(9000, 4, 64), (9000, 4, value_width)]
        args = np.zeros(10**5, np.int32), *[jax.ShapeDtypeStruct(s, np.float32) for s in shapes]
        launches = compiling.launches(attend, *args)
        return next(r.constants["S"].columns for r in launches if "per_value" in r.arrays)

    assert columns(1) == columns(64) == 64


@on_every_implementation
def test_the_derivatives_of_a_product_with_zeros(implementation):
    x, ids = f32([2, 3, 0, 5, 0, 0, 7, 0, 0, 0, 4]), i32([0, 0, 1, 1, 2, 2, 2, 3, 3, 3, -1])

    def derivatives(product):
        slopes = jax.grad(lambda x: product(x).sum())
        second = jax.grad(lambda x: slopes(x) @ np.arange(1.0, 12))
        return lambda x: (product(x), slopes(x), second(x), jax.jvp(second, (x,), (x + 1,))[1])

    ours = derivatives(lambda x: jgo.segment_prod(x, ids, 5, implementation=implementation))
    oracle = partial(oracles.segments, "prod", ids=ids, count=5)
    assert_close(jax.jit(ours)(x), right_answer(oracle, x, transform=derivatives), slack=10)


@on_both_backends
def test_segments_stand_for_what_they_were_made_from(implementation):
    x, ids, lengths = normal(6, 2), i32([2, 0, 2, 9, 0, 2]), i32([2, 0, 3, 4])
    pairs = [
        (jgo.Segments.from_ids(ids, 3), dict(segment_ids=ids, num_segments=3)),
        (
            jgo.Segments.from_ids(ids, 3, True),
            dict(segment_ids=ids, num_segments=3, indices_are_sorted=True),
        ),
        (jgo.Segments.from_lengths(lengths, 6), dict(lengths=lengths)),
        (jgo.Segments.from_offsets(i32([1, 3, 6]), 6), dict(offsets=i32([1, 3, 6]))),
    ]

    def several(x, **where):
        bags = jgo.embedding_bag(x, i32([5, 5, 0, 1, 2, 3]), **where)
        return bags, jgo.segment_softmax(x, **where), jgo.segment_argmax(x, **where)

    for segments, where in pairs:
        found = run(partial(several, segment_ids=segments), x, implementation=implementation)
        assert_close(found, run(partial(several, **where), x))


@on_both_backends
def test_a_stack_of_segments_over_shared_rows(implementation):
    x, ids, weights = normal(5, 2, 3), i32([[1, 0, 1, 7, 0], [0, 1, 1, 1, -1]]), normal(5, 2)
    stack = jax.vmap(partial(jgo.Segments.from_ids, num_segments=2))(ids)
    assert_right(
        lambda x, w: jax.vmap(lambda segments: jgo.segment_sum(x, segments, weights=w))(stack),
        lambda x, w: jnp.stack([jax.ops.segment_sum(x * w[..., None], i, 2) for i in ids]),
        x,
        weights,
        implementation=implementation,
    )


def every_op(graph, x, weights):
    return [
        ops.attention(graph, x, x, x),
        ops.additive_attention(graph, x[..., 0], x[..., 1], x, bias=weights),
        *[ops.aggregate(graph, x, weights=weights, reduce=name) for name in ("mean", "max", "std")],
        jgo.segment_prod(ops.gather(graph, x), graph.by_receiver),
    ]


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_edges_and_heads_over_devices(kind):
    ends, x, weights = (
        np.random.default_rng(0).integers(0, 8, (2, 512)),
        normal(8, 2, 4),
        normal(512, 2),
    )
    x = 1 + x / 20
    expected = run(every_op, Graph.from_edges(*ends, 8), x, weights)
    with jax.set_mesh(jax.make_mesh((2, 2), ("edges", "heads"), (kind, kind))):
        graph = Graph.from_edges(*[jax.device_put(end, P("edges")) for end in ends], 8)
        args = (
            graph,
            jax.device_put(x, P(None, "heads")),
            jax.device_put(weights, P("edges", "heads")),
        )
        program = jax.jit(with_gradients(every_op)).lower(*args).compile()
        assert_close(program(*args), expected, slack=100)
    assert (
        max(size for _, size in static.collectives(program)) < 4 * 512
    )  # less than the edges' ids


@needs_devices
def test_a_graph_for_each_device():
    ends, x = np.random.default_rng(0).integers(0, 8, (2, 64)), normal(8, 4)

    @jax.shard_map(
        mesh=jax.make_mesh((4,), ("edges",), (AxisType.Auto,)),
        in_specs=(P(), P("edges"), P("edges")),
        out_specs=P(),
    )
    def split(x, senders, receivers):
        return jax.lax.psum(ops.aggregate(Graph.from_edges(senders, receivers, 8), x), "edges")

    assert_right(split, lambda x, *ends: oracles.aggregate("sum", x, None, *ends, 8), x, *ends)


@needs_triton
def test_sorts_and_messages_in_higher_derivatives():
    edges, x, weights = 4096, normal(16, 2, 32), normal(4096, 2)
    graph = Graph.from_edges(*np.random.default_rng(0).integers(0, 16, (2, edges)), 16)

    def linear(graph, x, weights):
        return ops.edge_dot(graph, x, ops.aggregate(graph, x, weights=weights, reduce="mean"))

    def attention(graph, x, weights):
        return ops.attention(graph, x, x, x, bias=weights)

    def twice(model):
        return with_gradients(lambda *args: with_gradients(model)(*args)[1])

    def program(function):
        with jgo.use_implementation("interpret"):
            return jax.jit(function).lower(graph, x, weights).compile().as_text()

    of_linear, of_attention = program(twice(linear)), program(twice(attention))
    assert " sort(" not in of_linear + of_attention + program(with_gradients(every_op))
    shapes = re.findall(r"f32\[([\d,]+)\]", of_linear + of_attention)
    assert max(np.prod(i32(shape.split(","))) for shape in shapes) < edges * 32


def compiled_for_an_h100(workload, function):
    with jgo.extend.tuning({"unroll": 1}):  # which compiles sooner, and to the same buffers
        both = programs.both_passes(workload, function)
        return offline.compile_for_h100s(both, programs.types(workload))


def assert_neither_sorts_nor_scatters(program):
    assert not re.search(r" scatter\(| sort\(|RadixSort", program.as_text())


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    "size, gigabytes", some([(workloads.SMALL_GRAPH, 3), (workloads.LARGE_GRAPH, 32)], 2), ids=str
)
def test_the_memory_of_a_gat(size, gigabytes):
    workload = workloads.gat_workload(size)
    program = compiled_for_an_h100(workload, workload.ours)
    assert_neither_sorts_nor_scatters(program)
    assert program.memory_analysis().temp_size_in_bytes <= gigabytes * 1e9


@pytest.mark.slow
@needs_compiler
def test_the_memory_of_a_loss_on_forces():
    workload = workloads.forces_workload(workloads.ATOMS)
    ours, stock = (
        compiled_for_an_h100(workload, f) for f in (workload.ours, workload.right_answer)
    )
    assert_neither_sorts_nor_scatters(ours)
    with pytest.raises(AssertionError):
        assert_neither_sorts_nor_scatters(stock)
    assert ours.memory_analysis().temp_size_in_bytes < stock.memory_analysis().temp_size_in_bytes


@needs_compiler
def test_weights_with_heads_keep_the_loads_wide():
    graph = jax.eval_shape(lambda ids: Graph.from_edges(ids, ids, 10**5), i32(np.zeros(10**6)))
    x, weights = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(10**5, 4, 32), (10**6, 4)])
    both = with_gradients(lambda graph, x, weights: ops.aggregate(graph, x, weights=weights))
    launches = compiling.launches(both, graph, x, weights)
    records = [r for r in launches if {"weights", "gather_indices"} <= r.arrays.keys()]
    for kernel in (compiling.compile_kernel(record, 90) for record in records[-2:]):
        assert kernel.widest("ld") == 16 and not kernel.spilled_bytes and kernel.registers <= 128


def test_the_graph_example_matches_dense_attention():
    def dense(features, attention):
        of_receivers, of_senders = (features * attention[:, None]).sum(-1)
        scores = jax.nn.leaky_relu(of_receivers[:, None] + of_senders, 0.2)
        weights = jax.nn.softmax(scores, 1, graph_attention.adjacency.T[..., None])
        return jnp.einsum("rsh,shw->rhw", weights, features)

    params = jax.tree.map(lambda array: 5 * array, graph_attention.initial_params())
    expected = run(partial(graph_attention.predict, attend=dense), params)
    assert_close(run(graph_attention.predict, params), expected, slack=30)


@pytest.mark.slow
def test_the_potential_learns_energies_and_forces():
    assert max(potential.main()) < 0.1


@on_both_backends
def test_jraph_s_network_takes_our_reducers(implementation):
    ends = np.random.default_rng(0).integers(0, 5, (2, 12), np.int32)
    one = jraph.GraphsTuple(normal(5, 3), normal(12, 3), *ends, normal(1, 3), i32([5]), i32([12]))
    batch = jraph.pad_with_graphs(jraph.batch([one, one]), n_node=12, n_edge=32, n_graph=3)

    def network(module, nodes):
        return jraph.GraphNetwork(
            update_edge_fn=lambda *parts: jnp.tanh(sum(parts)),
            update_node_fn=lambda *parts: jnp.tanh(sum(parts)),
            update_global_fn=lambda *parts: sum(parts),
            aggregate_edges_for_nodes_fn=module.segment_sum,
            aggregate_nodes_for_globals_fn=module.segment_mean,
            aggregate_edges_for_globals_fn=module.segment_max,
            attention_logit_fn=lambda edges, *_: edges.sum(-1, keepdims=True),
            attention_normalize_fn=module.segment_softmax,
            attention_reduce_fn=jnp.multiply,
        )(batch._replace(nodes=nodes)).globals

    found = run(partial(network, jgo), batch.nodes, implementation=implementation)
    assert_close(found, run(partial(network, jraph), batch.nodes), slack=30)
    graph = Graph.from_edges(batch.senders, batch.receivers, len(batch.nodes))
    expected = jraph.segment_mean(batch.nodes[batch.senders], batch.receivers, len(batch.nodes))
    assert_close(
        ops.aggregate(graph, batch.nodes, reduce="mean", implementation=implementation), expected
    )
