"""Kinds of fault that other kernel libraries have shipped, each with its right answer."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import primitives
from tests.support import on_every_implementation

INF, NAN, LN3 = math.inf, math.nan, math.log(3)
f32, i32 = partial(np.array, dtype=np.float32), partial(np.array, dtype=np.int32)
pytestmark = on_every_implementation


@pytest.fixture(autouse=True)
def _select(implementation):
    with jgo.use_implementation(implementation):
        yield


def same(actual, expected):
    actual = np.asarray(actual, np.float64)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(
        actual, expected, rtol=5e-6, atol=2e-7 * (np.abs(expected) < 1).all()
    )


def pull(function, x, cotangent=None):
    value, pullback = jax.vjp(function, x)
    return value, pullback(jnp.ones_like(value) if cotangent is None else f32(cotangent))[0]


def check(function, x, value, gradient, cotangent=None):
    actual = pull(function, x, cotangent)
    same(actual[0], value)
    same(actual[1], gradient)


def column(*values):
    return f32(values)[:, None]


@pytest.mark.parametrize("large", [False, True], ids=["unrolled", "looped"])
def test_windows_of_nan_and_minus_infinity(large):
    x, k = column(5, NAN, NAN, 8, -INF, -INF, 4, 4), 2
    if large:  # the same windows, filled up with -inf
        x, k = np.pad(x.reshape(4, 2), [(0, 0), (0, 38)], constant_values=-INF).reshape(-1, 1), 40
    y, indices = jgo.max_pool(x, (k,), k, return_indices=True)
    same(y, column(NAN, NAN, -INF, 4))
    winners = np.arange(4) * k + [1, 0, 0, 0]
    same(indices[:, 0], winners)
    same(pull(lambda x: jgo.max_pool(x, (k,), k), x)[1][:, 0], np.isin(np.arange(len(x)), winners))


def test_padding_never_wins_over_minus_infinity():
    pool = partial(jgo.max_pool, window_shape=(2, 2), strides=2, padding=((3, 0), (1, 0)))
    x = np.full((1, 1, 1), -INF, np.float32)
    same(pool(x, return_indices=True)[1].ravel(), [-1, 0])
    same(pull(pool, x)[1], [[[1]]])


def test_ceil_mode_starts_no_window_outside():
    same(jgo.max_pool(column(4, 7, 5), (2,), 2, 1, ceil_mode=True), column(4, 7))
    same(jgo.avg_pool(column(4, 7, 5), (2,), 2, ceil_mode=True), column(5.5, 5))


def test_adaptive_window_ends_round_up():
    same(jgo.adaptive_avg_pool(column(1, 2, 4, 8, 16), (3,)), column(1.5, 14 / 3, 12))


def test_blend_is_not_read_when_beta_is_zero():
    same(jgo.avg_pool(column(2, 4), (2,), alpha=2, beta=0, blend=column(NAN)), column(6))


def test_windows_of_more_than_256_cells():
    x = np.arange(600, dtype=np.float32).reshape(20, 30, 1)
    same(pull(lambda x: jgo.max_pool(x, (20, 30)), x)[1], x == 599)


@pytest.mark.parametrize("index", [-2, 4, 2**31 - 1])
def test_unpooling_with_a_bad_index(index):
    y, indices = f32([[1, 2], [3, 4]]), i32([[0, 0], [index, -1]])
    same(jgo.max_unpool(y, indices, (4,)), [[NAN, 2], [NAN, 0], [NAN, 0], [NAN, 0]])


def test_zero_size_inputs():
    empty, none = np.zeros((0, 3), np.float32), i32([])
    check(
        lambda a: primitives.matmul(a, empty),
        np.zeros((2, 0), np.float32),
        np.zeros((2, 3)),
        np.zeros((2, 0)),
    )
    check(lambda x: jgo.segment_sum(x, none, 2), empty, np.zeros((2, 3)), empty)
    check(lambda x: jgo.segment_max(x, lengths=[0]), empty, np.full((1, 3), -INF), empty)
    table = np.ones((2, 3), np.float32)
    check(lambda t: jgo.embedding_bag(t, none, lengths=none), table, empty, 0 * table)
    check(
        lambda t: jgo.embedding_bag(t, i32([[], []]), combiner="max"), table, 0 * table, 0 * table
    )
    check(lambda t: jgo.embedding_lookup(t, none), table, empty, 0 * table)
    check(lambda x: jgo.segment_mean(x, [0, 1], 0), table, empty, 0 * table)
    check(lambda x: jgo.cross_entropy(x, none, reduction="mean"), empty, 0, empty)
    check(
        lambda w: jgo.linear_cross_entropy(empty, w, none, reduction="mean"),
        table.T,
        0,
        0 * table.T,
    )
    check(lambda x: jgo.squared_error(x, x, reduction="mean"), empty, 0, empty)
    check(lambda b: jgo.gelu(empty, bias=b), table[0], empty, [0, 0, 0])
    check(jgo.logsumexp, empty.T, [-INF] * 3, empty.T)
    for rows in (empty, empty.T):
        check(jgo.softmax, rows, rows, rows)
    images = np.zeros((0, 4, 4, 3), np.float32)
    for pool in (jgo.max_pool, jgo.avg_pool):
        check(partial(pool, window_shape=(2, 2), strides=2), images, images[:, ::2, ::2], images)
    same(jax.vmap(partial(jgo.cross_entropy, reduction="sum"))(empty, none), [])


def test_every_label_ignored():
    loss = partial(jgo.cross_entropy, labels=i32([-100, -100]), reduction="mean")
    check(loss, f32([[2, 5], [1, 1]]), 0, np.zeros((2, 2)))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("row", [[NAN, 1], [INF, 1], [-INF, -INF]])
def test_an_ignored_row_may_hold_anything(row, reduction):
    def loss(x):
        return jgo.cross_entropy(x, i32([-100, 0]), reduction=reduction, z_loss=1e-9).sum()

    check(loss, f32([row, [1, 1]]), math.log(2), [[0, 0], [-0.5, 0.5]])


def test_the_gradient_does_not_overwrite_the_logits():
    z = jnp.ones((1, 2))
    value, pullback = jax.vjp(
        lambda z: jgo.cross_entropy(z, [0], reduction="sum") + (z**2).sum(), z
    )
    same(value, 2.693147)
    for _ in range(2):
        same(pullback(f32(1))[0], [[1.5, 2.5]])
    same(z, [[1, 1]])


def test_smoothing_with_class_weights_and_an_ignored_row():
    options = dict(class_weights=f32([1, 3]), label_smoothing=0.2, reduction="mean")
    loss = partial(jgo.cross_entropy, labels=i32([1, -100]), **options)
    check(loss, f32([[0, LN3], [9, -9]]), 0.305124, [[0.2, -0.2], [0, 0]])


@pytest.mark.parametrize("labels", [i32(2), f32([0, 0, 1])], ids=["integer", "one-hot"])
def test_zero_times_infinity(labels):
    check(
        partial(jgo.cross_entropy, labels=labels), f32([0, -INF, LN3]), 0.287682, [0.25, 0, -0.25]
    )


@pytest.mark.parametrize("label", [5, 6, -1, 2**31 - 1])
def test_a_bad_label_gives_nan(label):
    same(jgo.cross_entropy(np.zeros((2, 5), np.float32), i32([4, label])), [1.609438, NAN])
    x, kernel = np.zeros((2, 3), np.float32), np.zeros((3, 5), np.float32)
    same(jgo.linear_cross_entropy(x, kernel, i32([4, label]), reduction="none"), [1.609438, NAN])


def test_narrow_and_wide_id_types():
    logits = np.zeros((2, 300), np.float32)
    same(jgo.cross_entropy(logits, np.uint8([156, 255])), [math.log(300)] * 2)  # 156 is not -100
    same(jgo.segment_sum(f32([1, 2]), np.int8([127, -1]), 300)[127:129], [1, 0])
    with jax.enable_x64():
        wraps_to_one = np.int64([2**32 + 1, 1])
        same(jgo.cross_entropy(logits, wraps_to_one), [NAN, math.log(300)])
        same(jgo.segment_sum(f32([5, 7]), wraps_to_one, 2), [0, 7])
        same(jgo.segment_sum(f32([5, 7]), lengths=wraps_to_one[::-1]), [5, NAN])
        same(jgo.embedding_lookup(f32([5, 7]), wraps_to_one), [NAN, 7])


def test_the_fused_loss_keeps_the_bias():
    def loss(bias):
        return jgo.linear_cross_entropy(f32([[0]]), f32([[1, 1]]), [0], bias=bias, reduction="mean")

    check(loss, f32([0, LN3]), 1.386294, [-0.75, 0.75])


@pytest.mark.parametrize("length", [6, 20_001])
def test_rows_with_a_large_offset_and_masked_chunks(length):
    x = np.full(length, -1e30, np.float32)
    x[-2:] = 1e7, 1e7 + 1
    p = np.append(np.zeros(length - 2), [1 / (1 + math.e), math.e / (1 + math.e)])
    same(jgo.softmax(x), p)
    same(jgo.log_softmax(x)[-2:], np.log(p[-2:]))
    loss = partial(jgo.cross_entropy, labels=length - 1, reduction="sum")
    check(loss, np.where(x < 0, -INF, x), -math.log(p[-1]), p - (x == x[-1]))
    same(loss(x), -math.log(p[-1]))


def test_a_row_that_is_all_masked():
    x, where = f32([[1, NAN], [3, 3]]), np.array([[False], [True]])
    cotangent = [[1, 2], [1, 0]]
    check(
        partial(jgo.softmax, where=where),
        x,
        [[0, 0], [0.5, 0.5]],
        [[0, 0], [0.25, -0.25]],
        cotangent,
    )
    logs = [[-INF, -INF], [-math.log(2)] * 2]
    check(partial(jgo.log_softmax, where=where), x, logs, [[0, 0], [0.5, -0.5]], cotangent)


@pytest.mark.parametrize("softmax", [jgo.softmax, partial(jgo.segment_softmax, lengths=[2])])
def test_a_confident_half_precision_softmax_keeps_its_gradient(softmax):
    x = jnp.array([8, 0], jnp.bfloat16)
    slope = math.exp(-8) / (1 + math.exp(-8)) ** 2
    gradient = jax.grad(lambda x: softmax(x) @ jnp.array([2, 1], x.dtype))(x)
    np.testing.assert_allclose(np.float32(gradient), [slope, -slope], rtol=0.02)


def test_a_loss_scale_reaches_a_float16_gradient():
    rows, classes, scale = 64, 4096, 2.0**14
    labels, weights = np.zeros(rows, np.int32), np.full(rows, 2.0**-16, np.float32)
    options = dict(weights=weights, reduction="sum")
    expected = scale * 2.0**-16 / classes
    logits = jnp.zeros((rows, classes), jnp.float16)
    same(
        jax.grad(lambda x: scale * jgo.cross_entropy(x, labels, **options))(logits)[0, 1], expected
    )
    x, kernel = jnp.ones((rows, 1), jnp.float16), logits[:1]
    fused = jax.grad(lambda w: scale * jgo.linear_cross_entropy(x, w, labels, **options))
    same(fused(kernel)[0, 1], rows * expected)


def test_binary_cross_entropy_at_zero_and_far_out():
    loss = partial(jgo.sigmoid_binary_cross_entropy, targets=f32([0, 1, 0]), pos_weight=2)
    check(loss, f32([0, -200, 200]), [0.693147, 400, 200], [0.5, -2, 1])
    check(loss, f32([-INF, INF, -INF]), [0, 0, 0], [0, 0, 0])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
def test_losses_on_probabilities_of_zero_and_one(dtype):
    p, t = jnp.array([0, 1, 0, 1], dtype), jnp.array([0, 1, 1, 0], dtype)
    value, gradient = pull(partial(jgo.binary_cross_entropy, targets=t), p)
    same(value, [0, 0, 100, 100])
    assert np.isfinite(gradient).all() and gradient[2] < -1000 and gradient[3] > 1000
    value, gradient = pull(partial(jgo.multiclass_cross_entropy, targets=t), p)
    same(value, 100)
    assert np.isfinite(gradient).all() and gradient[0] == 0 and gradient[2] < -1000


def test_a_half_precision_mean_does_not_overflow():
    x = jnp.full(8, 100, jnp.float16)
    same(jgo.squared_error(x, 0 * x, reduction="mean"), 10_000)
    large = jnp.full((8, 1), 60_000, jnp.float16)
    same(jgo.avg_pool(large, (8,)), [[60_000]])
    same(jgo.segment_mean(large, lengths=[8]), [[60_000]])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_activations_do_not_overflow_inside(dtype):
    for far in (400, float(jnp.finfo(dtype).max) / 2):
        x = jnp.array([far, -far], dtype)
        for activation in (jgo.softplus, jgo.silu, jgo.gelu, partial(jgo.gelu, approximate=False)):
            check(activation, x, [x[0], 0], [1, 0])
        check(jgo.elu, x, [x[0], -1], [1, 0])
        check(jgo.tanh, x, [1, -1], [0, 0])
        check(jgo.sigmoid, x, [1, 0], [0, 0])


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "softplus", "silu", "gelu", "tanh"])
def test_slopes_at_zero_are_those_of_jax(name):
    check(getattr(jgo, name), f32(0), *pull(getattr(jax.nn, name), f32(0)))


def test_a_maximum_keeps_nan():
    same(jgo.relu(f32(NAN)), NAN)
    x = f32([2, NAN, 7])
    for reduce in (jgo.segment_max, jgo.segment_min, jgo.segment_logsumexp):
        same(reduce(x, lengths=[3]), [NAN])
    same(jgo.segment_argmax(x, lengths=[3]), [1])
    same(jgo.embedding_bag(x, [[0, 1, 2]], combiner="max"), [NAN])
    same(jgo.logsumexp(x), NAN)


@pytest.mark.parametrize("combiner, expected", [("sum", -8), ("mean", -4), ("max", -2)])
def test_empty_bags(combiner, expected):
    bag = partial(jgo.embedding_bag, column(-2, -6), combiner=combiner)
    same(bag([0, 1], lengths=[0, 2, 0]), column(0, expected, 0))
    same(bag([[9, 9, 9], [0, 9, 1]], ignore_index=9), column(0, expected))


@pytest.mark.parametrize(
    "combiner, value, shares", [("sum", 6, [1, 1]), ("mean", 3, [0.5, 0.5]), ("max", 4, [0, 1])]
)
def test_ids_after_the_last_offset(combiner, value, shares):
    for last in (2, 99):
        bag = partial(
            jgo.embedding_bag, indices=i32([0, 1, last]), offsets=i32([0, 2]), combiner=combiner
        )
        check(bag, column(2, 4, NAN), [[value]], column(*shares, 0))


def test_a_max_bag_has_its_own_gradient():
    bag = partial(jgo.embedding_bag, indices=i32([0, 1]), combiner="max")
    check(bag, f32([[1, 9], [5, 3]]), [5, 9], [[0, 20], [10, 0]], [10, 20])


def test_zero_is_not_the_identity():
    same(jgo.segment_max(f32([-5, -2]), lengths=[2]), [-2])
    same(jgo.segment_logsumexp(f32([-INF, 0, 0]), lengths=[1, 2, 0]), [-INF, math.log(2), -INF])


def test_a_half_precision_sum_does_not_stall():
    ones, zeros = jnp.ones(1024, jnp.bfloat16), np.zeros(1024, np.int32)
    same(jgo.segment_sum(ones, zeros, 1), [1024])
    same(primitives.sum(ones), 1024)
    check(lambda table: jgo.embedding_bag(table, zeros), ones[:1], 1024, [1024])
    same(pull(lambda table: jgo.embedding_lookup(table, zeros), ones[:1])[1], [1024])
    same(pull(lambda bias: jgo.relu(ones[:, None], bias=bias), ones[:1])[1], [1024])


def test_float32_does_not_run_as_tf32():
    a, b = np.full((32, 32), 1 + 2.0**-12, np.float32), np.ones((32, 32), np.float32)
    with jax.default_matmul_precision("default"):
        same(primitives.matmul(a, b, precision="highest"), 32.0078125 * b)
    with jax.default_matmul_precision("highest"):
        same(primitives.matmul(a, b), 32.0078125 * b)


_SHARES = [0.119203, 0.880797, 1.330482, 0.180061, 0.489457, 3]


@pytest.mark.parametrize(
    "name, value, gradient",
    [
        ("sum", [6, 6, 10], [1, 1, 2, 2, 2, 3]),
        ("mean", [3, 2, 10], [1 / 2, 1 / 2, 2 / 3, 2 / 3, 2 / 3, 3]),
        ("max", [4, 3, 10], [0, 1, 2, 0, 0, 3]),
        ("logsumexp", [4.126928, 3.407606, 10], _SHARES),
        ("logmeanexp", [3.433781, 2.308994, 10], _SHARES),
    ],
)
def test_caffe2_values(name, value, gradient):
    reduce = partial(getattr(jgo, f"segment_{name}"), lengths=i32([2, 3, 1]))
    check(reduce, f32([2, 4, 3, 1, 2, 10]), value, gradient, [1, 2, 3])


def test_caffe2_weighted_sum():
    data, weights = f32([2, 4, 3, 1, 2, 10]), f32([8, 2, 1, 4, 1, 0.6])
    total = partial(jgo.segment_sum, lengths=i32([2, 3, 1]))
    check(partial(total, weights=weights), data, [24, 9, 6], [8, 2, 2, 8, 2, 1.8], [1, 2, 3])
    check(lambda w: total(data, weights=w), weights, [24, 9, 6], [2, 4, 6, 2, 4, 30], [1, 2, 3])


def test_dropped_rows_reach_no_gradient():
    data, weights, ids = f32([2, NAN, 3]), f32([5, INF, 7]), i32([0, -1, 0])
    check(lambda x: jgo.segment_sum(x, ids, 1, weights=weights), data, [31], [5, 0, 7])
    check(lambda w: jgo.segment_sum(data, ids, 1, weights=w), weights, [31], [2, 0, 3])
    for reduce in (jgo.segment_logsumexp, jgo.segment_softmax, jgo.segment_max):
        assert pull(partial(reduce, segment_ids=ids, num_segments=2), data)[1][1] == 0


@pytest.mark.parametrize(
    "bounds, expected",
    [
        (dict(lengths=[1, 9, 0]), [1, NAN, NAN]),
        (dict(lengths=[1, -1, 2]), [1, NAN, 6]),
        (dict(lengths=[2**31 - 1, 2**31 - 1, 3]), [NAN, NAN, NAN]),
        (dict(offsets=[1, 3, 3]), [6, 0]),
        (dict(offsets=[-1, 1, 2]), [NAN, 2]),
        (dict(offsets=[0, 1, 99, 2, 4]), [1, NAN, NAN, 12]),
        (dict(offsets=[0, 3, 1, 4]), [7, NAN, NAN]),
        (dict(segment_ids=[-5, 0, 1, -1], num_segments=2, indices_are_sorted=True), [2, 4]),
        (dict(segment_ids=[0, 1, 0, 1], num_segments=2, indices_are_sorted=True), [NAN, NAN]),
        (dict(segment_ids=[0, -1, 0, 1], num_segments=2, indices_are_sorted=True), [NAN, NAN]),
    ],
    ids=str,
)
def test_bad_bounds_give_nan(bounds, expected):
    data = f32([1, 2, 4, 8])
    same(jgo.segment_sum(data, **bounds), expected)
    same(jgo.embedding_bag(data, np.arange(4), **bounds), expected)
    for reduce in (jgo.segment_mean, jgo.segment_max, jgo.segment_logmeanexp):
        same(np.isnan(reduce(data, **bounds)), np.isnan(expected))
    same(jgo.segment_argmax(data, **bounds) < -1, np.isnan(expected))


def test_a_softmax_segment_that_runs_past_the_data():
    same(jgo.segment_softmax(f32([1, 2, 3]), lengths=[1, 5]), [1, NAN, NAN])


@pytest.mark.parametrize("index", [-1, 2, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("combiner", ["sum", "mean", "max"])
def test_an_index_outside_the_table(index, combiner):
    table = column(3, 5)
    same(jgo.embedding_bag(table, i32([[0, index], [1, 1]]), combiner=combiner)[0], [NAN])
    lookup = partial(jgo.embedding_lookup, indices=i32([index, 0]))
    check(lookup, table, column(NAN, 3), column(1, NAN))
    check(lookup, table, column(NAN, 3), column(1, 0), cotangent=column(0, 1))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_64_bit_ids_do_not_wrap_without_x64(dtype):
    ids, table = np.array([2**32 + 3, 1], dtype), f32([5, 6, 7, 8])
    same(jgo.embedding_lookup(table, ids), [NAN, 6])
    same(jax.jit(lambda table: jgo.embedding_lookup(table, ids[0]))(table), NAN)
    same(jgo.embedding_bag(table, ids[:, None]), [NAN, 6])
    same(jgo.embedding_bag(table, ids[:, None], ignore_index=2**32 + 3), [0, 6])
    same(jgo.embedding_bag(table, ids[:, None], ignore_index=2**31 - 1), [NAN, 6])
    same(jgo.segment_sum(table[:2], ids, 4), [0, 6, 0, 0])
    same(jgo.segment_sum(table, lengths=ids[::-1]), [5, NAN])
    same(jgo.segment_sum(table, offsets=ids[::-1]), [NAN])
    same(jgo.max_unpool(column(1, 2), ids[:, None], (4,)), column(NAN, NAN, NAN, NAN))
    logits = np.zeros((2, 4), np.float32)
    same(jgo.cross_entropy(logits, ids), [NAN, math.log(4)])
    same(jgo.cross_entropy(logits, np.array([2**32 - 100, 1], dtype)), [NAN, math.log(4)])
    fused = jgo.linear_cross_entropy(logits[:, :2], logits, ids, reduction="none")
    same(fused, [NAN, math.log(4)])
    rows = jgo.sparse.select(table, ids)
    same(rows.ids, [1, 4])
    same(jgo.sparse.sgd(table, rows._replace(ids=ids), f32([1, 1]), 1.0), [5, 5, 7, 8])
