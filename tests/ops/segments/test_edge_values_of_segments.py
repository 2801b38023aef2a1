"""Segments, bags and sparse steps on bad ids, long segments, and values that are not finite."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.test_util import check_grads

import jaxgpuops as jgo
from tests.support import needs_devices, on_every_implementation

NAN, INF = np.nan, np.inf
f32, i32 = partial(np.array, dtype=np.float32), partial(np.array, dtype=np.int32)
on_jnp = pytest.mark.parametrize("implementation", [None, "xla"])


@pytest.fixture(autouse=True)
def _select(implementation):
    with jgo.use_implementation(implementation):
        yield


def same(actual, expected):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=1e-5)


def pull(function, *args, cotangent):
    """The value, and then the gradients."""

    def both(*args):
        value, pullback = jax.vjp(function, *args)
        return value, *pullback(jnp.asarray(cotangent, value.dtype))

    return jax.jit(both)(*args)


def steps(table, ids):
    """The tables after sgd and adagrad, and the accumulator. Each step subtracts 2 from a row."""
    rows, gradient = jgo.sparse.Rows(ids, None, None), np.full((len(ids), 2), 2, np.float32)
    return (
        jgo.sparse.sgd(table, rows, gradient, 1.0),
        *jgo.sparse.adagrad(table, jnp.zeros_like(table[:, 0]), rows, gradient, 2.0),
    )


def assert_stepped(found, touched):
    same(found[0], -2 * np.stack([touched, touched], 1))
    same(found[1], -2 * np.stack([touched, touched], 1))
    same(found[2], 4 * touched)


@on_every_implementation
@pytest.mark.parametrize(
    "ids",
    [i32([3, 50]), i32([2**31 - 1, 3, -3, 10]), np.int8([-128, 3, 127]), np.uint32([2**32 - 2, 3])],
    ids=str,
)
def test_a_step_drops_ids_outside_the_table(ids):
    assert_stepped(steps(jnp.zeros((10, 2)), ids), np.arange(10) == 3)


@on_every_implementation
def test_a_step_does_not_wrap_64_bit_ids():
    with jax.enable_x64():
        found = steps(jnp.zeros((10, 2), np.float32), np.int64([2**32 + 1, 3]))
    assert_stepped(found, np.arange(10) == 3)


@on_every_implementation
def test_a_repeated_id_spoils_its_row():
    assert_stepped(steps(jnp.zeros((4, 2)), i32([2, -1, 0, 2, -1])), f32([1, 0, NAN, 0]))


@needs_devices
@on_every_implementation
def test_a_step_on_a_split_table_drops_ids_outside_it():
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        table = jax.device_put(np.zeros((8, 2), np.float32), P("rows"))
        assert_stepped(steps(table, i32([50, 3, 8, -7])), np.arange(8) == 3)


def long_ids(rows):
    """Two long segments that take turns, a short one, an empty one, and a dropped row."""
    ids = np.arange(rows, dtype=np.int32) % 2 * 3
    ids[:6] = 1, 1, 1, -1, 1, 1
    return ids, np.bincount(ids[ids >= 0])


@on_jnp
def test_the_mean_of_more_ones_than_float32_can_count():
    rows = 20_000_000
    same(jgo.segment_mean(np.ones(rows, np.float32), np.zeros(rows, np.int32), 1), [1])


@on_jnp
@pytest.mark.parametrize("width", [1, 5])
def test_long_segments(width):
    ids, sizes = long_ids(100_001)
    x = np.full((len(ids), width), 0.1, np.float32)
    same(jgo.segment_sum(x, ids, 4)[:, -1], 0.1 * sizes)
    same(jgo.embedding_bag(x[:1], 0 * ids, segment_ids=ids, num_segments=4)[:, -1], 0.1 * sizes)

    x[6:8] = 2  # the peaks of the long segments
    kept, exps = ids >= 0, np.exp(np.float64(x[:, 0]))
    totals = np.bincount(ids[kept], exps[kept])
    same(jgo.segment_logsumexp(x, ids, 4)[[0, 3], -1], np.log(totals[[0, 3]]))
    cotangent = np.where(x == 2, 1, x)
    y, dx = pull(lambda x: jgo.segment_softmax(x, ids, 4), x, cotangent=cotangent)
    shares = kept * exps / totals[ids]
    means = np.bincount(ids[kept], (shares * cotangent[:, 0])[kept])
    same(y[:, -1], shares)
    same(dx[6:8, -1], (shares * (cotangent[:, 0] - means[ids]))[6:8])


@on_jnp
@pytest.mark.parametrize("shape", [(4, 1), (4, 3), (30_000, 3)], ids=str)
def test_the_gradient_of_a_busy_row(shape):
    ids, sizes = long_ids(40_000)
    table, cotangent = jnp.ones(shape), np.full((len(ids), shape[1]), 0.1)
    for gather in (
        lambda t: jgo.embedding_lookup(t, ids, ignore_index=-1),
        lambda t: jgo.embedding_bag(t, ids[:, None], combiner="mean", ignore_index=-1),
    ):
        same(
            pull(gather, table, cotangent=cotangent)[1][:, -1],
            np.pad(0.1 * sizes, (0, len(table) - 4)),
        )


@pytest.mark.parametrize("implementation", ["xla"])
def test_long_sums_under_transforms():
    ids, sizes = long_ids(20_000)
    x, both = np.full((len(ids), 3), 0.1, np.float32), np.stack([ids, ids[::-1]])
    total = partial(jgo.segment_sum, num_segments=4)
    for axes, args in [((0, None), ([x, x], ids)), ((None, 0), (x, both)), (0, ([x, x], both))]:
        same(jax.vmap(total, axes)(*map(np.array, args))[1, :, 0], 0.1 * sizes)
    same(jax.jvp(lambda x: total(x, ids), (x,), (x,))[1][:, 0], 0.1 * sizes)

    weighted = jax.linear_transpose(lambda rows: total(rows, ids, weights=x[:, 0]), x)
    same(weighted(jnp.ones((4, 3)))[0], x * (ids >= 0)[:, None])
    lookups = jax.vmap(partial(jgo.embedding_lookup, ignore_index=-1), (None, 0))
    gradient = pull(lambda t: lookups(t, both), x[:4], cotangent=[x, x])[1]
    same(gradient[:, 0], 0.2 * sizes)

    [rows] = jax.export.symbolic_shape("rows")
    types = jax.ShapeDtypeStruct((rows, 3), np.float32), jax.ShapeDtypeStruct((rows,), np.int32)
    same(jax.export.export(jax.jit(total))(*types).call(x, ids)[:, 0], 0.1 * sizes)


@on_jnp
def test_higher_derivatives(implementation):
    ids = i32([0, 2, 0, -1, 2])

    def function(x, weights):
        y = jgo.segment_softmax(x, ids, 3)
        return jgo.segment_sum(y, ids, 3, weights=weights) * jgo.segment_logsumexp(x, ids, 3)[0]

    modes = ["fwd", "rev"] if implementation else ["rev"]
    with jax.enable_x64():
        args = np.linspace(-1, 1, 5), np.array([1.0, 0, -2, 3, 0.5])
        check_grads(jax.jit(function), args, 2, modes)


@on_every_implementation
@pytest.mark.parametrize("name", ["logsumexp", "logmeanexp", "softmax"])
def test_a_zero_cotangent_gives_a_zero_gradient(name):
    x = f32([0, 0, -INF, -INF, INF, 1, NAN, 1])
    op = partial(getattr(jgo, f"segment_{name}"), lengths=i32([2, 2, 2, 2, 0]))
    slope = jax.grad(lambda x: op(x)[0])
    first, second = ([0.25, -0.25], [0, 0]) if name == "softmax" else ([0.5, 0.5], [0.25, -0.25])
    same(jax.jit(slope)(x), first + [0] * 6)
    same(jax.jit(jax.grad(lambda x: slope(x)[0]))(x), second + [0] * 6)


@on_every_implementation
def test_any_other_cotangent_shows_what_is_not_finite():
    x, lengths = f32([-INF, -INF, INF, 1, NAN, 1]), i32([2, 2, 2])
    logsumexp = partial(jgo.segment_logsumexp, lengths=lengths)
    same(pull(logsumexp, x, cotangent=[1, 1, 1])[1], [NAN, NAN, NAN, 0, NAN, NAN])
    softmax = partial(jgo.segment_softmax, lengths=lengths)
    same(pull(softmax, x, cotangent=[1, 0] * 3)[1], [NAN] * 6)


@on_every_implementation
def test_a_share_of_zero_cancels_its_cotangent():
    softmax = partial(jgo.segment_softmax, lengths=i32([3]))
    same(pull(softmax, f32([0, 0, -INF]), cotangent=[1, 0, INF])[1], [0.25, -0.25, 0])


def weighted_sum(x, weights):
    return jgo.segment_sum(x, lengths=i32([2, 2]), weights=weights)


def weighted_bag(table, weights):
    return jgo.embedding_bag(table, i32([0, 1, 2, 3]), lengths=i32([2, 2]), weights=weights)


@on_every_implementation
@pytest.mark.parametrize("op", [weighted_sum, weighted_bag])
@pytest.mark.parametrize(
    "x, weights, cotangent, value, dx, dweights",
    [
        ([2, NAN, INF, 3], [5, 0, 0, 0], [1, 7], [10, 0], [5, 0, 0, 0], [2, 0, 0, 21]),
        ([2, 3, NAN, 1], [1, 1, 1, INF], [1, 0], [5, NAN], [1, 1, 0, 0], [2, 3, 0, 0]),
        ([2, NAN, 0, 1], [0, 1, NAN, 1], [INF, 1], [NAN, NAN], [0, INF, NAN, 1], [INF, NAN, 0, 1]),
    ],
    ids=["zero weights", "zero cotangent", "neither"],
)
def test_zeros_cancel_in_a_weighted_sum(op, x, weights, cotangent, value, dx, dweights):
    found = pull(op, f32(x), f32(weights), cotangent=cotangent)
    for actual, expected in zip(found, (value, dx, dweights)):
        same(actual, expected)


@on_every_implementation
def test_a_zero_weight_does_not_hide_a_bad_index():
    def bag(table, weights):
        return jgo.embedding_bag(table, i32([[0, 9], [1, -1]]), weights=weights, ignore_index=-1)

    value, dtable, dweights = pull(bag, f32([2, 3]), f32([[4, 0], [5, NAN]]), cotangent=[1, 1])
    same(value, [NAN, 15])
    same(dtable, [4, NAN])
    same(dweights, [[2, NAN], [3, 0]])


@on_every_implementation
def test_ids_that_break_their_promise_of_order_give_a_gradient_of_nan():
    where = dict(segment_ids=i32([1, 0]), num_segments=2, indices_are_sorted=True)
    bag = partial(jgo.embedding_bag, indices=i32([0, 1]))
    for op in (jgo.segment_mean, jgo.segment_logsumexp, jgo.segment_softmax, bag):
        value, gradient = pull(partial(op, **where), f32([1, 2]), cotangent=[1, 2])
        same(value, [NAN, NAN])
        same(gradient, [0, NAN] if op is bag else [NAN, NAN])


@on_jnp
@pytest.mark.parametrize("scale", [lambda x: x / 0.7, lambda x: x * 1.3 + 3e8], ids=["div", "fma"])
def test_a_fused_multiply_add_does_not_move_the_peak(scale):
    ids = i32([0, 0, 0])

    def results(x):
        ops = (jgo.segment_logsumexp, jgo.segment_max, jgo.segment_min)
        slopes = [jax.grad(lambda y, op=op: op(y, ids, 1).sum())(scale(x)) for op in ops]
        return (
            jgo.segment_softmax(scale(x), ids, 1),
            *slopes,
            jgo.segment_argmax(scale(x), ids, 1),
            jgo.segment_logsumexp(scale(x), ids, 1),
        )

    x = f32([2e9, 7e9, -1e9])
    program = jax.jit(results).lower(x).compile({"xla_backend_optimization_level": 3})
    for actual, expected in zip(program(x), [*[[0, 1, 0]] * 3, [0, 0, 1], [1], [scale(7e9)]]):
        same(actual, expected)


@on_every_implementation
def test_a_broken_promise_spoils_only_its_own_example():
    x, ids = f32([1, 2, 4]), i32([[0, 0, 1], [1, 0, 1], [-1, 1, 1]])
    where = dict(num_segments=2, indices_are_sorted=True)
    for op in (jgo.segment_sum, partial(jgo.embedding_bag, indices=i32([0, 1, 2]))):
        mapped = jax.vmap(lambda x, ids, op=op: op(x, segment_ids=ids, **where), (None, 0))
        cotangent = [[1, 1], [0, 0], [1, 1]]
        value, gradient = pull(lambda x, f=mapped: f(x, ids), x, cotangent=cotangent)
        same(value, [[3, 4], [NAN, NAN], [0, 6]])
        same(gradient, [1, 2, 2])


@on_every_implementation
def test_examples_that_share_their_rows():
    x, weights = f32([1, 2, 4]), f32([[1, 0, 2], [3, 1, 1]])
    total = jax.vmap(lambda x, w: jgo.segment_sum(x, i32([1, 0, 1]), 2, weights=w), (None, 0))
    found = pull(total, x, weights, cotangent=[[1, 2], [3, 4]])
    for actual, expected in zip(found, ([[0, 9], [2, 7]], [14, 3, 8], [[2, 2, 8], [4, 6, 16]])):
        same(actual, expected)
    mean = jax.vmap(lambda lengths: jgo.segment_mean(x, lengths=lengths))
    same(mean(i32([[2, 1], [0, 2], [1, 3]])), [[1.5, 4], [0, 1.5], [1, NAN]])
