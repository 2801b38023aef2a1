"""The softmax family and the cross-entropies at zero weights, NaN, and results near 0."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P

import jaxgpuops as jgo
from jaxgpuops._checks import compiling
from tests.support import needs_compiler, needs_devices, on_every_implementation, on_kernels

NAN, INF = np.nan, np.inf
TINY = math.exp(-20)
f32, i32 = partial(np.array, dtype=np.float32), partial(np.array, dtype=np.int32)
SHORT_CHUNKS = {"rows.resident": 32, "tile": 32, "chunks.lag": 2}


@pytest.fixture(autouse=True)
def _use(request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    with jgo.use_implementation(parameters.get("implementation")):
        yield


def same(actual, expected, rtol=1e-5, atol=0):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol, atol)


def pull(function, x, cotangent):
    value, pullback = jax.vjp(function, x)
    return value, pullback(jnp.broadcast_to(jnp.asarray(cotangent, value.dtype), value.shape))[0]


def through_a_head(logits, labels, **options):
    """`cross_entropy`, by way of `linear_cross_entropy`."""
    identity = np.eye(logits.shape[-1], dtype=np.float32)
    return jgo.linear_cross_entropy(logits, identity, labels, **options)


on_both_losses = pytest.mark.parametrize("loss", [jgo.cross_entropy, through_a_head])
on_reductions = pytest.mark.parametrize("reduction", ["none", "sum"])


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("length", [3, 5000])
def test_a_product_is_rounded_before_its_peak_is_subtracted(implementation, length):
    x = np.resize(f32([2e9, -1e9]), (1, length))
    x[0, 1] = 7e9
    is_peak, label = f32(x == 7e9), i32([1])

    def family(x):
        def scaled(function, cotangent=1.0):
            return pull(lambda x: function(x / 0.7), x, cotangent)

        losses = [
            scaled(partial(jgo.cross_entropy, labels=labels, **options))
            for labels in (label, is_peak)
            for options in ({}, {"reduction": "sum"}, {"softcap": 3e10})
        ]
        return scaled(jgo.softmax), scaled(jgo.log_softmax, is_peak), scaled(jgo.logsumexp), losses

    program = jax.jit(family).lower(x).compile({"xla_backend_optimization_level": 3})
    softmax, log_softmax, logsumexp, losses = program(x)
    same(softmax, [is_peak, 0 * x])
    same(log_softmax[0][0, :2], [-5e9 / 0.7, 0])
    same(log_softmax[1], 0)
    same(logsumexp[0], [1e10])
    same(logsumexp[1], is_peak / 0.7)
    for result in jax.tree.leaves(losses):
        same(result, 0)


@needs_compiler
def test_a_streamed_program_does_not_take_its_task_from_its_number():
    [record] = compiling.launches(jgo.softmax, jax.ShapeDtypeStruct((4, 2**16), np.float32))
    assert "%ctaid" not in compiling.compile_kernel(record, 90).ptx


@on_kernels
def test_streamed_rows_under_a_vmap_that_does_not_fold(implementation):
    x, labels = np.random.default_rng(0).normal(size=(2, 99)).astype("f"), i32([[0, 98], [40, 7]])

    def mapped(loss):
        return jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0)))(x, labels)

    with jgo.extend.tuning(SHORT_CHUNKS):
        actual = mapped(partial(jgo.cross_entropy, reduction="sum"))
    stock = mapped(lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y).sum())
    jax.tree.map(same, actual, stock)


@on_every_implementation
@pytest.mark.parametrize(
    "dtype, options",
    [
        (np.int64, {}),
        (np.bool_, {"weights": np.ones(2, np.float64)}),
        (np.uint8, {"class_weights": np.ones(2, np.int64), "weights": np.ones(2, bool)}),
    ],
)
def test_targets_and_weights_of_other_dtypes(implementation, dtype, options):
    x, targets = f32([[1, 2], [3, 1]]), np.eye(2, dtype=dtype)
    stock = pull(partial(optax.softmax_cross_entropy, labels=f32(targets)), x, 1)
    with jax.enable_x64():
        actual = pull(partial(jgo.cross_entropy, labels=targets, **options), x, 1)
    assert [a.dtype for a in actual] == [np.float32] * 2
    jax.tree.map(same, actual, stock)


@on_every_implementation
@on_reductions
def test_rows_that_do_not_count_reach_no_gradient_of_a_head(implementation, reduction):
    def loss(x, kernel, bias, weights, class_weights):
        options = dict(bias=bias, weights=weights, class_weights=class_weights)
        labels = i32([0, -100, 1, 1])
        return jgo.linear_cross_entropy(x, kernel, labels, reduction=reduction, **options).sum()

    args = f32([[1], [NAN], [NAN], [INF]]), f32([[0, 0]]), f32([0, 0]), f32([1, 1, 0, 0])
    value, gradients = jax.jit(jax.value_and_grad(loss, range(5)))(*args, f32([1, 1]))
    log2 = math.log(2)
    same(value, log2)
    for got, want in zip(gradients, [0, [[-0.5, 0.5]], [-0.5, 0.5], [log2, 0, 0, 0], [log2, 0]]):
        same(got, want)


@on_every_implementation
@on_both_losses
@on_reductions
@pytest.mark.parametrize("zero", ["weights", "class_weights", "cotangent"])
def test_second_derivatives_at_a_zero(implementation, loss, reduction, zero):
    def total(x, w):
        options = {"weights": {zero: w[None]}, "class_weights": {zero: jnp.stack([w, 1])}}
        value = loss(x, i32([0]), reduction=reduction, **options.get(zero, {})).sum()
        return w * value if zero == "cotangent" else value

    def both_orders(x, w):
        by_weight = jax.grad(lambda w: jax.grad(total)(x, w)[0, 0])(w)
        return by_weight, jax.grad(jax.grad(total, 1))(x, w)[0, 0]

    same(jax.jit(both_orders)(f32([[0, 0]]), f32(0)), [-0.5, -0.5])


@on_every_implementation
@on_both_losses
@on_reductions
def test_a_zero_weight_on_a_loss_that_is_not_finite(implementation, loss, reduction):
    x, weights = f32([[0, 0], [NAN, 0], [INF, 0], [-INF, 0], [-INF, -INF]]), f32([1, 0, 0, 0, 0])

    def total(x, weights):
        return loss(x, i32([0] * 5), weights=weights, reduction=reduction).sum()

    def derivatives(x, weights):
        slopes = jax.grad(total, (0, 1))
        by_x, by_weights = jax.grad(lambda *a: slopes(*a)[0][:, 0].sum(), (0, 1))(x, weights)
        other_order = jax.grad(lambda x: slopes(x, weights)[1].sum())(x)
        return *slopes(x, weights), by_x, by_weights, other_order

    first_rows = [[-0.5, 0.5], math.log(2), [0.25, -0.25], -0.5, [-0.5, 0.5]]
    for got, want in zip(jax.jit(derivatives)(x, weights), first_rows):
        same(got[0], want)
        same(got[1:], 0)


@on_both_losses
@pytest.mark.parametrize("mapped", range(3))
def test_the_gradient_of_jnp_code_mapped_over_one_argument(loss, mapped):
    args = [f32([[0, 1], [3, 0]]), i32([0, 0]), f32([1, 2])]
    args[mapped] = np.stack([args[mapped], 1 - args[mapped]])

    def gradients(function):
        each = jax.vmap(function, [0 if i == mapped else None for i in range(3)])
        return jax.jit(jax.grad(lambda *args: each(*args).sum(), (0, 2)))(*args)

    actual = gradients(lambda x, y, w: loss(x, y, weights=w, reduction="sum", implementation="xla"))
    stock = gradients(lambda x, y, w: w @ optax.softmax_cross_entropy_with_integer_labels(x, y))
    jax.tree.map(partial(same, atol=1e-7), actual, stock)


@on_every_implementation
@on_both_losses
@pytest.mark.parametrize("name", ["weights", "class_weights"])
def test_a_mean_over_weights_that_cancel(implementation, loss, name):
    @jax.jit
    def mean(weights):
        weights = jnp.append(weights, 1) if name == "weights" else weights
        function = partial(loss, labels=i32([0, 1, -100]), reduction="mean", **{name: weights})
        return pull(function, f32([[0, 1], [0, 3], [0, 0]]), 1)

    value, gradient = mean(f32([1, -1]))
    same(value, NAN)
    same(gradient, [[NAN, NAN], [NAN, NAN], [0, 0]])
    for result in mean(f32([0, 0])):
        same(result, 0)


def _check_confident_rows(length, place=lambda x: x):
    """Row 0 has its peak in the middle, row 1 at the end, and row 2 has two peaks."""
    x, labels = np.full((3, length), -20, np.float32), i32([length // 2, length - 1, 0])
    x[range(3), labels] = x[2, -1] = 0
    is_label = f32(np.arange(length) == labels[:, None])
    terms = np.exp(np.float64(x))
    others = (terms * (1 - is_label)).sum(1)
    loss = np.log1p(others)
    gradient = np.where(is_label, -others[:, None], terms) / (1 + others[:, None])

    @jax.jit
    def family(x):
        by_log_softmax = pull(lambda x: -(is_label * jgo.log_softmax(x)).sum(1), x, 1)
        return jgo.logsumexp(x), [by_log_softmax] + [
            pull(partial(jgo.cross_entropy, labels=y, reduction=reduction), x + 20, 1)
            for y, reduction in ((labels, "none"), (labels, "sum"), (is_label, "sum"))
        ]

    logsumexp, losses = family(place(x))
    same(logsumexp, loss)
    for value, slopes in losses:
        same(value, loss if value.ndim else loss.sum())
        same(slopes, gradient)


@on_every_implementation
@pytest.mark.parametrize("length, tuning", [(2, {}), (96, SHORT_CHUNKS), (99, SHORT_CHUNKS)])
def test_relative_accuracy_near_zero(implementation, length, tuning):
    with jgo.extend.tuning(tuning):
        _check_confident_rows(length)


@needs_devices
@on_every_implementation
def test_relative_accuracy_near_zero_with_split_classes(implementation):
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        _check_confident_rows(8, lambda x: jax.device_put(x, P(None, "x")))


@on_every_implementation
def test_a_confident_head(implementation):
    value, gradient = pull(partial(through_a_head, labels=[0], reduction="sum"), f32([[20, 0]]), 1)
    same(value, TINY)
    same(gradient, [[-TINY, TINY]])


@on_every_implementation
def test_logsumexp_of_a_row_of_minus_infinity(implementation):
    gradient = jax.grad(lambda x: jgo.logsumexp(jgo.logsumexp(x)))(f32([[0, 0], [-INF, -INF]]))
    same(gradient, [[0.5, 0.5], [0, 0]])


@on_every_implementation
@pytest.mark.parametrize(
    "function",
    [
        jgo.softmax,
        partial(jgo.softmax, where=np.array([True, True])),
        jgo.log_softmax,
        jgo.logsumexp,
        partial(jgo.cross_entropy, labels=i32([0, 0, 0])),
        lambda x: jgo.cross_entropy(x, jnp.exp(jnp.where(jnp.isfinite(x), x, 0))),
        lambda x: jgo.linear_cross_entropy(x, jnp.eye(2) + x[0, 1], i32([0] * 3), reduction="none"),
    ],
)
def test_a_zero_cotangent_gives_a_zero_gradient(implementation, function):
    x = f32([[NAN, 0], [INF, 0], [-INF, -INF]])
    gradient = jax.jit(lambda cotangent: pull(function, x, cotangent)[1])
    same(gradient(0.0), 0)
    assert np.isnan(gradient(1.0)).any(1).all()


@on_every_implementation
def test_a_loss_scale_reaches_float16_probabilities_that_underflow(implementation):
    x = np.zeros((4, 2**14 + 8), np.float16)
    x[:, 0], x[2, 1] = 19, NAN
    where = np.ones(x.shape, bool)
    where[1, 5:] = where[3] = False
    cotangent = np.where(np.arange(x.shape[1]) % 2, 2.0**15, 0) * [[1], [1], [0], [1]]
    _, gradient = pull(partial(jgo.softmax, where=where), x, cotangent)
    _, stock = pull(partial(jax.nn.softmax, where=where[:2]), f32(x[:2]), cotangent[:2])
    same(gradient[:2], stock, 2e-3, 1e-7)
    same(gradient[2:], 0)


@on_every_implementation
@on_both_losses
@on_reductions
def test_second_derivatives_by_shared_weights_beside_an_ignored_nan(
    implementation, loss, reduction
):
    def total(x, labels, kernel, class_weights):
        options = dict(class_weights=class_weights, label_smoothing=0.2, reduction=reduction)
        if loss is through_a_head:
            return jgo.linear_cross_entropy(x, kernel, labels, **options).sum()
        return loss(x + kernel[0], labels, **options).sum()

    @jax.jit
    def curvature(*args):
        def steepness(*shared):
            slopes = jax.grad(total, (0, 2, 3))(*args[:2], *shared)
            return sum(jnp.square(slope).sum() for slope in slopes)

        return jax.grad(steepness, (0, 1))(*args[2:])

    x, labels = f32([[1, 2], [NAN, 0]]), i32([0, -100])
    shared = f32([[1, 0], [0.5, 1]]), f32([2, 3])
    alone = curvature(x[:1], labels[:1], *shared)
    assert np.isfinite(alone[0]).all()
    jax.tree.map(same, curvature(x, labels, *shared), alone)


@needs_devices
@on_reductions
@pytest.mark.parametrize("classes", [5, 131])
def test_a_head_whose_classes_the_devices_do_not_divide(reduction, classes):
    split = jax.NamedSharding(
        jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), P(None, "x")
    )
    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal((6, 8), np.float32), rng.random((8, classes), np.float32)

    def total(place, x, kernel):
        labels, options = i32([0, classes - 1, -100] * 2), dict(label_smoothing=0.1)
        kernel = 1 / place(kernel + 1)  # so that the padding is not finite
        return jgo.linear_cross_entropy(x, kernel, labels, reduction=reduction, **options).sum()

    actual, expected = (
        jax.jit(jax.value_and_grad(partial(total, place), (0, 1)))(x, kernel)
        for place in (lambda kernel: jax.lax.with_sharding_constraint(kernel, split), jnp.asarray)
    )
    jax.tree.map(partial(same, atol=1e-5), actual, expected)


@pytest.mark.parametrize("others", [0, -np.inf])
def test_a_nan_survives_the_maximum_of_a_large_array_on_a_cpu(others):
    """XLA's own maximum drops it there."""
    x, labels = np.zeros((64, 4096), np.float32), np.zeros(64, np.int32)
    x[1], x[1, 5] = others, np.nan
    losses = [partial(jgo.cross_entropy, labels=labels, label_smoothing=s) for s in (0.0, 0.1)]
    with jax.default_device(jax.devices("cpu")[0]):
        for function in (jgo.softmax, jgo.log_softmax, jgo.logsumexp, *losses):
            for found in pull(function, x, 2):
                is_nan = np.isnan(found).reshape(64, -1)
                assert is_nan[1].all() and is_nan.sum() == is_nan.shape[1]
