"""Each way in which the segment kernels can run a job, against the same oracles."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import graph as ops
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests import graph_oracles as oracles
from tests.support import SMALL_BLOCKS, assert_right, needs_triton, on_kernels, run, some

WALKS = {
    "workers that join": SMALL_BLOCKS,
    "one worker": SMALL_BLOCKS | {"walk.tile": 8, "walk.length": 8, "walk.branches": 1},
    "workers that branch": SMALL_BLOCKS | {"walk.tile": 32, "walk.branches": 1},
    "slabs": SMALL_BLOCKS | {"walk.slab": 32, "walk.depth": 2},
}


def skewed_ids(rng, rows, count):
    """Shuffled, with a segment that crosses several programs, empty ones, and dropped rows."""
    ids = np.where(rng.random(rows) < 0.5, count // 2, rng.integers(-1, count - 1, rows))
    return np.int32(ids)


@pytest.mark.parametrize("name", some(["mean", "max", "logsumexp", "std"], 2))
@pytest.mark.parametrize("walk", ["workers that join", "workers that branch"])
@on_kernels
def test_segments_that_cross_workers_and_programs(name, walk, implementation):
    rng = np.random.default_rng(0)
    ids = skewed_ids(rng, 150, 9)
    assert_right(
        lambda x: getattr(jgo, f"segment_{name}")(x, ids, 9),
        lambda x: oracles.segments(name, x, ids, 9),
        rng.standard_normal((150, 3), np.float32),
        implementation=implementation,
        tuning=WALKS[walk],
        slack=10,
    )


@pytest.mark.parametrize(
    "heads, width, walk",
    [
        (3, 12, "workers that join"),
        (1, 8, "one worker"),
        (3, 8, "slabs"),
        (2, 1, "workers that join"),
    ],
)
@on_kernels
def test_attention_with_ragged_heads_and_its_factors(heads, width, walk, implementation):
    rng = np.random.default_rng(1)
    senders, receivers = np.int32(rng.integers(0, 4, 24)), skewed_ids(rng, 24, 5)
    graph = ops.Graph.from_edges(senders, receivers, 5, num_senders=4)
    shapes = [(5, heads, 5), (4, heads, 5), (4, heads, width), (24, heads), ()]
    assert_right(
        lambda q, k, v, bias, scale: ops.attention(graph, q, k, v, scale=scale, bias=bias),
        lambda q, k, v, b, scale: oracles.attention(
            q * scale * 5**0.5, k, v, b, senders, receivers
        ),
        *[np.float32(rng.standard_normal(shape)) for shape in shapes],
        implementation=implementation,
        tuning=WALKS[walk],
        slack=30,
    )


@on_kernels
def test_slabs_of_picked_rows(implementation):
    rng = np.random.default_rng(2)
    senders, receivers = np.int32(rng.integers(0, 4, 40)), skewed_ids(rng, 40, 4)
    assert_right(
        partial(ops.aggregate, ops.Graph.from_edges(senders, receivers, 4)),
        lambda x: oracles.aggregate("sum", x, None, senders, receivers, 4),
        rng.standard_normal((4, 20), np.float32),
        implementation=implementation,
        tuning=WALKS["slabs"],
    )


def keeps_its_promise(ids, count):
    kept = np.flatnonzero((ids >= 0) & (ids < count))
    return np.all(np.diff(kept) == 1) and np.all(np.diff(ids[kept]) >= 0)


@pytest.mark.parametrize("tuning", [{}, {"order.tile": 4}], ids=["one program", "several"])
@on_kernels
def test_a_promise_of_order_is_checked_at_every_place(tuning, implementation):
    good = np.int32([-1, 9, *np.repeat(np.arange(6), 3), 7, -2])
    places = np.arange(len(good))
    tried = np.stack([np.where(places == at, id_, good) for at in places for id_ in (-1, 2)])
    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning):
        found = jax.vmap(lambda ids: jgo.Segments.from_ids(ids, 6, True))(tried)
    is_kept = np.array([keeps_its_promise(ids, 6) for ids in tried])[:, None]
    assert 0 < is_kept.sum() < len(tried)
    np.testing.assert_array_equal(found.bad, np.broadcast_to(~is_kept, (len(tried), 6)))
    cleaned = np.where((tried >= 0) & (tried < 6), tried, -1)
    np.testing.assert_array_equal(found.ids, np.where(is_kept, cleaned, -2))


@pytest.mark.parametrize("given", ["lengths", "offsets"])
@on_kernels
def test_few_bounds_are_checked_as_many_are(given, implementation):
    rng = np.random.default_rng(3)
    bounds = rng.integers(0, 5, (30, 6))
    bounds = bounds.cumsum(1) if given == "offsets" else bounds
    wild = rng.choice([-(2**31), -1, 0, 3, 9, 17, 2**31 - 1], bounds.shape)
    bounds = np.int32(np.where(rng.random(bounds.shape) < 0.15, wild, bounds))

    def located(implementation):
        with jgo.use_implementation(implementation):
            found = jax.vmap(partial(getattr(jgo.Segments, f"from_{given}"), rows=16))(bounds)
        return found.ids, found.bad

    ids, bad = located("xla")
    assert 0 < bad.any(1).sum() < len(bounds)
    jax.tree.map(np.testing.assert_array_equal, located(implementation), (ids, bad))


@needs_triton
@pytest.mark.parametrize(
    "where, checks",
    [
        (lambda ids: dict(segment_ids=ids, num_segments=50), []),
        (
            lambda ids: dict(segment_ids=ids, num_segments=50, indices_are_sorted=True),
            ["count_faults"],
        ),
        (lambda ids: dict(lengths=ids[:50]), ["few_segment_ids"]),
    ],
    ids=["unsorted", "sorted", "lengths"],
)
def test_a_small_sum_takes_one_launch_a_pass(where, checks):
    both = with_gradients(lambda x, ids: jgo.segment_sum(x, **where(ids)))
    records = compiling.launches(both, jnp.zeros((1000, 16)), jnp.zeros(1000, jnp.int32))
    assert [r.kernel.__name__ for r in records] == [
        *checks,
        "segment_small_reduce",
        "segment_spread",
        *["mark_faults" for _ in checks],
    ]


@pytest.mark.parametrize("rows, warps", [(300, 4), (1100, 16)])
@on_kernels
def test_a_few_long_segments_of_odd_width_take_one_launch(rows, warps, implementation):
    rng = np.random.default_rng(6)
    ids, x = skewed_ids(rng, rows, 3), rng.standard_normal((rows, 21), np.float32)
    ours = partial(jgo.segment_max, segment_ids=ids, num_segments=3)
    [record] = compiling.launches(ours, x)
    assert (record.kernel.__name__, record.warps) == ("segment_small_reduce", warps)
    oracle = partial(oracles.segments, "max", ids=ids, count=3)
    assert_right(ours, oracle, x, implementation=implementation)


@pytest.mark.parametrize("dtype", some([np.float32, jnp.bfloat16], 2))
def test_the_cpu_s_loops_over_many_edges(dtype):
    rng = np.random.default_rng(4)
    senders, receivers = np.int32(rng.integers(0, 6, 17001)), skewed_ids(rng, 17001, 6)
    graph = ops.Graph.from_edges(senders, receivers, 6)
    x, bias = (rng.standard_normal(shape).astype(dtype) for shape in [(6, 2, 32), (17001, 2)])

    def attend(x, bias):
        return ops.attention(graph, x, x, x, bias=bias)

    with jax.default_device(jax.devices("cpu")[0]):
        graph = jax.device_put(graph, jax.devices("cpu")[0])
        assert_right(
            attend,
            lambda x, bias: oracles.attention(x, x, x, bias, senders, receivers),
            x,
            bias,
            slack=30,
        )
        memory = jax.jit(with_gradients(attend)).lower(x, bias).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 17001 * 64 * 4


@pytest.mark.parametrize("name", ["std", "softmax", "weighted sum"])
def test_the_cpu_s_loops_over_rows_that_it_computes(name):
    rng = np.random.default_rng(5)
    ids, x = skewed_ids(rng, 17001, 9), rng.standard_normal((17001, 64), np.float32)
    weights = rng.random(17001, np.float32)
    x += 100 * (name == "std")

    def ours(x):
        if name == "weighted sum":
            return jgo.segment_sum(x, ids, 9, weights=weights)
        return getattr(jgo, f"segment_{name}")(x, ids, 9)

    def oracle(x):
        if name == "weighted sum":
            return oracles.segments("sum", x * weights[:, None], ids, 9)
        return oracles.segments(name, x, ids, 9)

    with jax.default_device(jax.devices("cpu")[0]):
        assert_right(ours, oracle, x, slack=10)
        memory = jax.jit(ours).lower(x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.nbytes * (1.5 if name == "softmax" else 0.5)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_node_whose_edges_are_all_masked_gets_zero(implementation):
    graph, x = ops.Graph.from_edges(np.int32([0, 1]), np.int32([0, 1]), 2), np.ones((2, 1, 4), "f")
    attend = partial(ops.attention, graph, x, x, bias=np.float32([[0], [-np.inf]]))
    value, [gradient] = run(attend, x, implementation=implementation)
    assert_close(value[:, 0, 0], np.float32([1, 0]))
    assert np.isfinite(gradient).all() and not gradient[1].any()
