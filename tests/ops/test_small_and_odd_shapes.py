"""The launch plans for small arrays, odd widths and very long rows, and what a loss stores."""

import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxgpuops as jgo
from benchmarks import offline, static
from jaxgpuops import primitives
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests import oracles
from tests.support import (
    HAS_GPU,
    assert_right,
    needs_compiler,
    needs_devices,
    needs_triton,
    on_kernels,
    run,
)

NAN, INF = np.nan, np.inf
NARROW = {"weighed_rows.small": 0}
NOT_SMALL = NARROW | {"weighed_rows.narrow": 0}


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def ids(*shape, high):
    return np.random.default_rng(shape).integers(0, high, shape, np.int32)


def plans_of(function, *args, tuning=None, name="R"):
    with jgo.extend.tuning(tuning or {}):
        records = compiling.launches(with_gradients(function), *args)
    return [record.constants[name] for record in records if name in record.constants]


# One launch for each pass


def mean_of(loss, **options):
    return partial(loss, reduction="mean", **options)


def weighted(loss):
    return lambda x, y, w: loss(x, y, weights=w, reduction="mean")


half = partial(normal, dtype=jnp.bfloat16)
LABELS = ids(128, high=10)
# The function, its arguments, how many of those get a gradient, and the launches of both passes.
SMALL = {
    "cross_entropy": (jgo.cross_entropy, [half(128, 10), LABELS], 1, 2),
    "its mean": (mean_of(jgo.cross_entropy), [normal(128, 10), LABELS], 1, 1),
    "its mean, float16": (mean_of(jgo.cross_entropy), [normal(128, 10, dtype="f2"), LABELS], 1, 2),
    "its mean, every option": (
        lambda x, y, w, c: mean_of(jgo.cross_entropy, label_smoothing=0.1, z_loss=0.1)(
            x, y, weights=w, class_weights=c
        ),
        [normal(128, 10), LABELS, LABELS > 2, normal(10)],
        1,
        1,
    ),
    "its mean, several programs": (mean_of(jgo.cross_entropy), [half(128, 1000), LABELS], 1, 2),
    "softmax": (jgo.softmax, [normal(32, 32)], 1, 2),
    "logsumexp": (jgo.logsumexp, [half(32, 33)], 1, 2),
    "squared_error": (mean_of(jgo.squared_error), [normal(256, 100)] * 2, 1, 1),
    "squared_error, weighted": (
        weighted(jgo.squared_error),
        [normal(256, 100)] * 2 + [normal(256, 1)],
        1,
        1,
    ),
    "binary, float16": (mean_of(jgo.binary_cross_entropy), [normal(99, 9, dtype="f2")] * 2, 1, 2),
    "sum": (primitives.sum, [normal(256, 200)], 1, 2),
    "sum over 0": (partial(primitives.sum, axis=0), [normal(4096, 10)], 1, 2),
    "bias": (lambda x, b: jgo.gelu(x, bias=b), [half(512, 100), half(100)], 2, 2),
    "layer_norm": (jgo.layer_norm, [half(128, 201), half(201), half(201)], 3, 2),
}


@needs_compiler
@pytest.mark.parametrize("name", SMALL)
def test_the_launches_of_small_arrays(name):
    function, args, moving, launches = SMALL[name]
    result = jax.eval_shape(function, *args)

    def both_passes(cotangent, *args):
        value, pullback = jax.vjp(lambda *own: function(*own, *args[moving:]), *args[:moving])
        return value, pullback(cotangent if value.ndim else jnp.ones_like(value))

    assert len(static.kernels(offline.compile_for_h100s(both_passes, [result, *args]))) == launches


# Cross-entropy that weighs inside its kernel

EDGE_LOGITS = normal(6, 5)
EDGE_LOGITS[1], EDGE_LOGITS[4, 0] = NAN, INF


@on_kernels
@pytest.mark.parametrize("tuning", [{}, NARROW], ids=["small", "narrow"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_kernel_weighs_as_the_reference_does(reduction, tuning, implementation):
    def loss(x, labels, weights):
        options = dict(class_weights=np.float32([2, 1, 0, 3, 1]), label_smoothing=0.1)
        return jgo.cross_entropy(x, labels, weights=weights, reduction=reduction, **options)

    function = jax.jit(with_gradients(loss))
    for labels, weights in [
        ([0, -100, 4, 2, 3, 1], [1, 1, 2, 3, 0, 1]),  # the rows that are not finite do not count
        ([0, 1, 4, 2, 3, 1], [1, 1, 1, 1, 1, 1]),
        ([5, -100, -1, 2, -100, 1], [0, 1, 1, 1, 1, 1]),  # bad labels
        ([-100] * 6, [1] * 6),
        ([1, 1, 1, 1, 1, 1], [1, 0, -1, 0, 0, 0]),  # weights that cancel
    ]:
        args = EDGE_LOGITS, np.int32(labels), np.float32(weights)
        with jgo.use_implementation(implementation), jgo.extend.tuning(tuning):
            actual = function(*args)
        with jgo.use_implementation("xla"):
            expected = function(*args)
        jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-6), actual, expected)


@on_kernels
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("is_dense", [False, True])
def test_few_classes_with_learnt_weights_under_vmap(reduction, is_dense, implementation):
    x, weights = normal(2, 70, 5), np.abs(normal(2, 70))
    labels = np.abs(normal(2, 70, 5)) if is_dense else ids(2, 70, high=5)
    loss = jax.vmap(lambda x, y, w: jgo.cross_entropy(x, y, weights=w, reduction=reduction))

    def oracle(x, y, w):
        losses = [oracles.cross_entropy(*each, reduction=reduction) for each in zip(x, y, w)]
        return jnp.stack(losses)

    tuning, args = NARROW | {"rows.tile": 128}, (x, labels, weights)
    assert {plan.steps for plan in plans_of(loss, *args, tuning=tuning, name="S")} == {1}
    assert_right(loss, oracle, *args, implementation=implementation, tuning=tuning)


@needs_compiler
@pytest.mark.parametrize("reduction, least", [("none", 3 * 10 + 16), ("mean", 2 * 10 + 4)])
def test_few_classes_move_little_but_their_logits(reduction, least):
    """`least` is the bytes for each example. A mean reads the labels once more, for its divisor."""

    def both_passes(x, labels, cotangent):
        value, pullback = jax.vjp(lambda x: jgo.cross_entropy(x, labels, reduction=reduction), x)
        return value, pullback(cotangent if value.ndim else jnp.ones_like(value))

    rows = 2**29  # so that offsets need 64 bits
    types = [((rows, 5), jnp.bfloat16), ((rows,), np.int32), ((rows,), np.float32)]
    program = offline.compile_for_h100s(both_passes, [jax.ShapeDtypeStruct(*t) for t in types])
    assert least <= sum(size for _, size in static.kernels(program)) / rows < least + 7


@on_kernels
def test_small_labels_of_other_dtypes(implementation):
    x, expected = normal(2, 300), optax.softmax_cross_entropy_with_integer_labels
    loss = partial(jgo.cross_entropy, x, implementation=implementation)
    assert_close(loss(np.uint8([156, 255])), expected(x, np.int32([156, 255])))  # 156 is -100
    np.testing.assert_array_equal(loss(np.int8([-100, -1])), [0, NAN])
    with jax.enable_x64():
        assert np.isnan(loss(np.uint64([2**64 - 100, 2**32]))).all()


@on_kernels
@pytest.mark.parametrize(
    "tuning",
    [NOT_SMALL, {"tile": 64}, {"tile": 64, "lone": 0}],
    ids=["large", "one program", "several programs"],
)
def test_a_smoothed_loss_on_odd_planes(tuning, implementation):
    x, labels, weights = normal(2, 6, 5, 7), ids(2, 5, 7, high=6), np.abs(normal(5, 1))
    options = dict(reduction="mean", label_smoothing=0.1)

    def loss(x, y, w):
        return jgo.cross_entropy(x, y, weights=w, axis=1, **options)

    def oracle(x, y, w):
        return oracles.cross_entropy(jnp.moveaxis(x, 1, -1), y, w * np.ones(y.shape), **options)

    tuning = tuning | {"rows.tile": 64}
    assert plans_of(loss, x, labels, weights, tuning=tuning)[0].plane_tiles == 3
    assert_right(loss, oracle, x, labels, weights, implementation=implementation, tuning=tuning)


@needs_devices
@on_kernels
def test_a_small_mean_counts_the_examples_of_all_devices(implementation):
    def means(module, x, labels):
        weights = (labels >= 0)[:, None]
        entropy = module.cross_entropy(x, labels, reduction="mean")
        if module is oracles:
            return entropy, (weights * x**2).sum() / (5 * weights.sum())
        return entropy, jgo.squared_error(x, 0 * x, weights=weights, reduction="mean")

    x, labels = normal(8, 5), np.int32([0, 1, -100, -100, -100, 2, 3, 4])
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        placed = jax.device_put((x, labels), P("x"))
        actual = run(partial(means, jgo), *placed, implementation=implementation)
    assert_close(actual, run(partial(means, oracles), x, labels))


# Rows that turn

TURNING = {"rows.resident": 32, "tile": 32, "chunks.most_streamed": 1}


@on_kernels
@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
def test_rows_that_turn(name, implementation):
    length, tuning = (3_000_001, {}) if HAS_GPU else (131, TURNING)
    args, function, oracle = [normal(3, length)], jgo.softmax, jax.nn.softmax
    if name == "cross_entropy":
        args.append(np.int32([0, length - 1, length // 2]))
        function, oracle = mean_of(jgo.cross_entropy), mean_of(oracles.cross_entropy)
    assert {plan.mode for plan in plans_of(function, *args, tuning=tuning)} == {"turning"}
    assert_right(function, oracle, *args, implementation=implementation, tuning=tuning, slack=3)


@on_kernels
def test_strided_rows_are_streamed(implementation):
    shape, tuning = (2, 30, 37), {"rows.resident": 32, "tile": 256, "chunks.lag": 1}
    if HAS_GPU:
        shape, tuning = (2, 3000, 1001), {}
    x, function = normal(*shape), partial(jgo.log_softmax, axis=1)
    assert {plan.mode for plan in plans_of(function, x, tuning=tuning)} == {"streamed"}
    oracle = partial(jax.nn.log_softmax, axis=1)
    assert_right(function, oracle, x, implementation=implementation, tuning=tuning, slack=3)


# Odd widths


@on_kernels
@pytest.mark.parametrize(
    "length, dtype, lanes",
    [(5, jnp.bfloat16, 2), (22, jnp.bfloat16, 4), (77, np.float16, 16), (19, np.float32, 8)],
)
def test_short_rows_that_few_threads_share(length, dtype, lanes, implementation):
    x, where = normal(41, length, dtype=dtype), ids(41, length, high=9) > 0
    where[:, 0] = True
    ours, oracle = (partial(module.softmax, where=where) for module in (jgo, jax.nn))
    assert {plan.lanes for plan in plans_of(ours, x)} == {lanes}
    assert_right(ours, oracle, x, implementation=implementation, slack=3)


@on_kernels
def test_logits_whose_block_is_mostly_padding(implementation):
    x, labels = normal(41, 80), ids(41, high=80)
    loss, oracle = (mean_of(module.cross_entropy, label_smoothing=0.1) for module in (jgo, oracles))
    assert [plan.lanes for plan in plans_of(loss, x, labels, tuning=NOT_SMALL)] == [16]
    assert_right(loss, oracle, x, labels, implementation=implementation, tuning=NOT_SMALL)


@needs_triton
def test_fewer_threads_in_a_row_take_fewer_shuffles():
    def shuffles(tuning):
        with jgo.extend.tuning(tuning):
            [record] = compiling.launches(jgo.softmax, half(4096, 21))
        return compiling.compile_kernel(record, 90).ptx.count("shfl.sync")

    assert 0 < 10 * shuffles({}) < shuffles({"rows.lanes": 32})


@on_kernels
def test_a_product_of_padded_operands(implementation):
    a, b = (half(301, 1001), half(1001, 203)) if HAS_GPU else (half(19, 37), half(37, 21))
    tuning = {"matmul.pad_from": 1}
    for plan in plans_of(primitives.matmul, a, b, tuning=tuning, name="M"):
        assert all(max(f.outer_stride, f.inner_stride) % 8 == 0 for f in (plan.a, plan.b))
    assert_right(primitives.matmul, jnp.matmul, a, b, implementation=implementation, tuning=tuning)


def scaled_rows(module, x, bias, of_rows):
    return module.multiply(module.add(x, bias), jax.lax.stop_gradient(of_rows))


@on_kernels
@pytest.mark.parametrize("shape", [(64, 3), (67, 17), (2, 64, 5)])
def test_odd_rows_side_by_side(shape, implementation):
    *batch, rows, columns = shape
    rows, tuning = (rows + 2**21, {}) if HAS_GPU else (rows, {"fold.above": 0, "fold.bytes": 16})
    x, bias = normal(*batch, rows, columns), normal(*batch, 1, columns)
    args = x, bias, normal(*batch, rows, 1)
    ours = partial(scaled_rows, primitives)
    assert any(
        plan.rows < rows < plan.rows * plan.columns // 2
        for plan in plans_of(ours, *args, tuning=tuning, name="T")
    )
    tolerances = dict(
        implementation=implementation,
        tuning=tuning | {"map_and_sum.tile": 64} if not HAS_GPU else {},
        slack=10,
    )
    assert_right(ours, partial(scaled_rows, jnp), *args, **tolerances)


@needs_triton
@pytest.mark.parametrize(
    "function, shapes",
    [
        (lambda x, bias: jgo.relu(x, bias=bias), [(2**22 + 1, 17), (17,)]),
        (partial(primitives.sum, axis=0), [(2**24, 3)]),
    ],
    ids=["bias", "sum"],
)
def test_odd_rows_move_in_whole_vectors(function, shapes):
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    def both_passes(*args):
        value, pullback = jax.vjp(function, *args)
        return value, pullback(value)

    records = compiling.launches(both_passes, *args)
    large = [r for r in records if any(a.size == args[0].size for a in r.arrays.values())]
    assert len(large) == 2
    for record in large:
        kernel = compiling.compile_kernel(record, 90)
        assert max(kernel.widest("ld"), kernel.widest("st")) == 16


@on_kernels
def test_a_wide_rms_norm_that_holds_its_row(implementation):
    x, scale = half(9, 16384 - 8), normal(16384 - 8)
    backward = plans_of(jgo.rms_norm, x, scale)[1]
    assert not backward.rereads and not backward.holds_scale

    def oracle(x, scale):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale

    assert_right(jgo.rms_norm, oracle, x, scale, implementation=implementation)


@on_kernels
def test_a_wide_layer_norm_that_reads_its_row_twice(implementation):
    x, scale, bias = normal(5, 14000), normal(14000), normal(14000)
    backward = plans_of(jgo.layer_norm, x, scale, bias)[1]
    assert backward.rereads and backward.parts > 4

    def oracle(x, scale, bias):
        return jax.nn.standardize(x, epsilon=1e-6) * scale + bias

    assert_right(jgo.layer_norm, oracle, x, scale, bias, implementation=implementation)


@needs_triton
def test_a_streamed_group_norm_moves_no_tile_through_shared_memory():
    x = jax.ShapeDtypeStruct((16, 64, 64, 320), jnp.bfloat16)
    records = compiling.launches(with_gradients(partial(jgo.group_norm, num_groups=32)), x)
    assert [record.constants["G"].mode for record in records] == ["streamed"] * 2
    assert all(compiling.compile_kernel(record, 90).shared_bytes <= 2048 for record in records)


@on_kernels
@pytest.mark.parametrize("channels, groups", [(30, 10), (44, 4)])
def test_groups_that_straddle_chunks(channels, groups, implementation):
    shape, tuning = (2, 20, channels), {"tile": 64, "width": 8, "chunks.lag": 2}
    if HAS_GPU:
        shape, tuning = (20, 2000, 10 * channels), {}
    args = 3 + normal(*shape), normal(shape[-1]), normal(1, shape[-1])[0]

    def ours(x, scale, bias):
        return jgo.group_norm(x, groups, scale, bias)

    def oracle(x, scale, bias):
        return nn.GroupNorm(groups).apply({"params": {"scale": scale, "bias": bias}}, x)

    assert all(plan.straddles for plan in plans_of(ours, *args, tuning=tuning, name="G"))
    assert_right(ours, oracle, *args, implementation=implementation, tuning=tuning, slack=10)


@needs_triton
def test_a_transposed_tf32_operand_reaches_shared_memory_in_vectors():
    args = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(512, 4096), (4096, 4096)]]
    record = compiling.launches(partial(primitives.matmul, precision="default"), *args)[-1]
    stores = re.findall(r"st\.shared\S*", compiling.compile_kernel(record, 90).ptx)
    assert stores and all(".v4." in store for store in stores)


# What is stored


@needs_compiler
def test_a_weighted_mean_writes_its_gradient_once():
    x = jax.ShapeDtypeStruct((4096, 1001), np.float32)
    weights = jax.ShapeDtypeStruct((4096, 1), np.float32)
    loss = jax.value_and_grad(weighted(jgo.squared_error))
    kernels = static.kernels(offline.compile_for_h100s(loss, [x, x, weights]))
    assert sum(moved for _, moved in kernels) < 3.05 * 4 * x.size


@pytest.mark.parametrize(
    "loss",
    [
        jgo.binary_cross_entropy,
        jgo.multiclass_cross_entropy,
        jgo.sigmoid_binary_cross_entropy,
        lambda x, t, **options: jgo.cross_entropy(
            x, ids(256, high=9), label_smoothing=0.1, **options
        ),
    ],
    ids=["binary", "multiclass", "sigmoid", "smoothed"],
)
def test_a_cpu_stores_nothing_beside_a_loss_s_gradient(loss):
    x = jax.ShapeDtypeStruct((256, 4096), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(jax.value_and_grad(mean_of(loss))).lower(x, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < x.size
