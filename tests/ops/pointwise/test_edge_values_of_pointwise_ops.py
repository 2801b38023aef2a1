"""Activations, pointwise losses and primitives at the ends of their range."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, ndtr

import jaxgpuops as jgo
from jaxgpuops import primitives
from jaxgpuops._checks import compiling
from tests.support import (
    IMPLEMENTATIONS,
    assert_right,
    needs_gpu,
    needs_triton,
    on_both_backends,
    on_every_implementation,
    on_kernels,
    x64_if,
)

INF, NAN = np.inf, np.nan
f32 = partial(np.array, dtype=np.float32)


def pull(function, *args, cotangent=1.0, implementation=None):
    """A function's value and its gradients, in float64."""

    def both(cotangent, *args):
        value, pullback = jax.vjp(function, *args)
        return value, *pullback(jnp.broadcast_to(cotangent, value.shape).astype(value.dtype))

    with jgo.use_implementation(implementation):
        return [np.asarray(found, np.float64) for found in jax.jit(both)(cotangent, *args)]


def same(actual, right, rtol=1e-5):
    np.testing.assert_allclose(actual, right, rtol=rtol)


# The matrix product at the default precision

ROUNDED_IN_THE_KERNEL = {}
ROUNDED_FIRST = {"matmul.round_a_first_from": 1, "matmul.round_b_first_from": 1}
on_both_roundings = pytest.mark.parametrize("tuning", [ROUNDED_IN_THE_KERNEL, ROUNDED_FIRST])
fast_matmul = partial(primitives.matmul, precision="default")


def nearest_tf32(x):
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.floor(fraction * 2**11 + 0.5), exponent - 11)


def positive_factors(m, k, n):
    rng = np.random.default_rng(0)
    return [f32(rng.uniform(0.5, 2, shape)) for shape in [(m, k), (k, n), (m, n)]]


def products(a, b, g):
    a, b, g = (x.astype(np.float64) for x in (a, b, g))
    return a @ b, g @ b.T, a.T @ g


@on_kernels
@on_both_roundings
def test_matmul_rounds_to_tf32(tuning, implementation):
    a, b, g = positive_factors(40, 70, 50)
    with jgo.extend.tuning(tuning):
        found = pull(fast_matmul, a, b, cotangent=g, implementation=implementation)
    of_rounded = products(*map(nearest_tf32, (a, b, g)))
    for actual, rounded, exact in zip(found, of_rounded, products(a, b, g)):
        same(actual, rounded, rtol=5e-6)
        assert abs(np.mean(actual / exact - 1)) < 3e-5  # truncation gives -7e-4


@on_kernels
@on_both_roundings
def test_rounding_to_tf32_keeps_the_extremes(tuning, implementation):
    nans = np.array([0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001], np.uint32).view(np.float32)
    largest = np.finfo(np.float32).max
    x = np.concatenate([nans, f32([INF, -INF, largest, -largest, 0])])
    product, one = partial(fast_matmul, implementation=implementation), f32([[1]])
    with jgo.extend.tuning(tuning):
        same(product(x[:, None], one)[:, 0], x, rtol=2**-10)
        same(product(one, x[None])[0], x, rtol=2**-10)


@needs_gpu
@pytest.mark.parametrize("sizes", [(256, 512, 384), (4096, 4096, 4096)])
def test_matmul_is_as_accurate_as_jnp(sizes):
    a, b, g = positive_factors(*sizes)
    signs = np.random.default_rng(1).choice(f32([-1, 1]), b.shape)
    ours = pull(fast_matmul, a, b * signs, cotangent=g, implementation="triton")
    stock = pull(partial(jnp.matmul, precision="default"), a, b * signs, cotangent=g)
    for actual, other, exact in zip(ours, stock, products(a, b * signs, g)):
        assert np.linalg.norm(actual - exact) < 1.5 * np.linalg.norm(other - exact)


@needs_triton
@pytest.mark.parametrize(
    "architecture, kibibytes",
    [
        (80, 163),
        (89, 99),
        (90, 227),
        (100, 227),
        (110, 227),
        (120, 99),
    ],
)
def test_matmul_s_largest_tiles_fit(architecture, kibibytes):
    for dtype, rows in [("bfloat16", 2048), ("float32", 2048), ("float32", 512)]:
        a, b = jax.ShapeDtypeStruct((rows, 1024), dtype), jax.ShapeDtypeStruct((1024, 3968), dtype)
        records = compiling.launches(fast_matmul, a, b, architecture=architecture)
        kernel = compiling.compile_kernel(records[-1], architecture)
        assert kernel.shared_bytes <= 1024 * kibibytes and not kernel.spilled_bytes


# Subnormal inputs. XLA takes them for 0 on a CPU, but not on a GPU.


@needs_triton
@pytest.mark.parametrize(
    "function",
    [
        primitives.sqrt,
        primitives.rsqrt,
        lambda x: primitives.divide(x, x),
        lambda p: jgo.binary_cross_entropy(p, p),
        lambda p: jgo.multiclass_cross_entropy(p, p),
    ],
)
def test_roots_and_logarithms_do_not_flush(function):
    x = jax.ShapeDtypeStruct((1024,), jnp.float32)
    for record in compiling.launches(jax.value_and_grad(lambda x: function(x).sum()), x):
        ptx = compiling.compile_kernel(record, 90).ptx
        assert not re.findall(r"\b(?:r?sqrt|lg2|div|setp|mul|fma)\.[\w.]*ftz", ptx)


@needs_gpu
@pytest.mark.parametrize("name", ["sqrt", "rsqrt", "sign", "abs", "sin", "divide"])
def test_subnormal_inputs_of_primitives(name):
    args = [f32([1e-40, 3e-39, 1e-44]), f32([2e-40, 1e-30, 1e-41])][: 1 + (name == "divide")]
    stock = jax.lax.rsqrt if name == "rsqrt" else getattr(jnp, name)
    ours = pull(getattr(primitives, name), *args, cotangent=1e-30, implementation="triton")
    same(ours[0], pull(stock, *args)[0])
    with jax.enable_x64():
        right = pull(stock, *[x.astype(np.float64) for x in args], cotangent=1e-30)
    if name == "rsqrt":  # its slope is past float32's range, as in JAX
        right = pull(stock, *args, cotangent=1e-30)
    for actual, exact in zip(ours, right):
        same(actual, exact)


@needs_gpu
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("loss", [jgo.binary_cross_entropy, jgo.multiclass_cross_entropy])
def test_subnormal_probabilities(loss, implementation):
    p = f32([[2.0**-130], [2.0**-130]])
    of_p = partial(loss, targets=f32([[1], [0]]))
    value, slope = pull(of_p, p, cotangent=2.0**-10, implementation=implementation)
    same(value.ravel()[0], 130 * np.log(2))
    same(slope.ravel(), [-(2.0**120), 2.0**-10 * (loss is jgo.binary_cross_entropy)])


# Losses on probabilities


@on_every_implementation
@pytest.mark.parametrize(
    "dtype, small, loss, reduction",
    [
        ("float16", 2.0**-16, jgo.binary_cross_entropy, "mean"),
        ("bfloat16", 2.0**-120, jgo.multiclass_cross_entropy, "sum"),
        ("float32", 1e-36, jgo.binary_cross_entropy, "mean"),
        ("float32", 1e-36, jgo.multiclass_cross_entropy, "none"),
        ("float64", 1e-305, jgo.binary_cross_entropy, "none"),
    ],
)
def test_slopes_at_small_probabilities(dtype, small, loss, reduction, implementation):
    floor, largest = 2.0**-14 if dtype == "float16" else 1e-12, float(jnp.finfo(dtype).max)
    with x64_if(dtype), np.errstate(over="ignore"):
        p = jnp.array([[small], [0], [0.5], [small]], dtype)
        of_p = partial(loss, targets=jnp.array([[1], [1], [1], [0]], dtype), reduction=reduction)
        slopes = np.array([-1 / small, -1 / floor, -2, loss is jgo.binary_cross_entropy])
        for cotangent in (1 / 64, 2.0**20):
            _, found = pull(of_p, p, cotangent=cotangent, implementation=implementation)
            right = slopes * (cotangent / (4 if reduction == "mean" else 1))
            same(found[:, 0], np.clip(right, -largest, largest), 4 * float(jnp.finfo(dtype).eps))


@on_every_implementation
@pytest.mark.parametrize("dtype, small", [("float16", 2.0**-18), ("float32", 2.0**-100)])
def test_forward_mode_does_not_saturate(dtype, small, implementation):
    p, t = np.array([small, 0.5], dtype), np.ones(2, dtype)
    loss = partial(
        jgo.binary_cross_entropy, targets=t, reduction="sum", implementation=implementation
    )
    same(jax.jit(jax.jacfwd(loss))(p), [-1 / small, -2])


@needs_triton
@pytest.mark.parametrize("dtype, architecture", [("bfloat16", 80), ("float64", 120)])
def test_clamping_compiles(dtype, architecture):
    gradient = jax.grad(lambda x: jgo.binary_cross_entropy(jgo.silu(x), x).sum())
    with x64_if(dtype):
        x = jax.ShapeDtypeStruct((64,), dtype)
        for record in compiling.launches(gradient, x, architecture=architecture):
            compiling.compile_kernel(record, architecture)


@on_every_implementation
def test_slopes_at_probabilities_near_one(implementation):
    p = jnp.array([1 - 2.0**-11, 1], jnp.float16)
    loss = partial(jgo.binary_cross_entropy, targets=0 * p)
    same(pull(loss, p, implementation=implementation)[1], [2**11, 2**14])
    same(pull(loss, p, cotangent=64, implementation=implementation)[1], [65504, 65504])


@on_every_implementation
def test_second_derivatives_at_small_probabilities(implementation):
    def slopes(p):
        loss = partial(jgo.multiclass_cross_entropy, targets=f32([1, 0, 1]), reduction="sum")
        return jax.grad(loss)(p)

    slope, curvature = pull(slopes, f32([1e-15, 1e-30, 0.5]), implementation=implementation)
    same(slope, [-1e15, 0, -2])
    same(curvature, [1e30, 0, 4])


@on_every_implementation
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_zero_weight_cancels_infinity_but_not_nan(reduction, implementation):
    x, t, w = f32(list(itertools.product([-INF, INF, NAN, 1], [0, 0.5, 1], [0, 2]))).T
    with np.errstate(invalid="ignore"):
        if_yes = np.where((w * t == 0) & (x == -INF), 0, np.logaddexp(0, -x))
        if_no = np.where((t == 1) & (x == INF), 0, np.logaddexp(0, x))
        value = w * t * if_yes + (1 - t) * if_no
        slopes = [(1 - t) * expit(x) - w * t * expit(-x), w * if_yes - if_no, t * if_yes]

    def loss(x, t, w):
        return jgo.sigmoid_binary_cross_entropy(x, t, pos_weight=w, reduction=reduction)

    found = pull(jax.vmap(loss), x[:, None], t[:, None], w, implementation=implementation)
    for actual, right in zip(found, [value, *slopes]):
        same(actual.ravel(), right)


@on_every_implementation
@pytest.mark.parametrize("loss", [jgo.binary_cross_entropy, jgo.multiclass_cross_entropy])
def test_a_zero_target_does_not_hide_nan(loss, implementation):
    assert np.isnan(pull(loss, f32([[NAN]]), f32([[0]]), implementation=implementation)[1:]).all()


# Activations


def bell(x):
    return expit(x) * expit(-x)


def density(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def gelu_slope(x):
    linear, cubic = np.sqrt(8 / np.pi), np.sqrt(8 / np.pi) * 0.044715
    logit = linear * x + cubic * x**3
    return expit(logit) + x * bell(logit) * (linear + 3 * cubic * x**2)


# For each activation: its slope in float64, how far out float32 holds that, and its limits.
SMOOTH = {
    "sigmoid": (bell, 80, [0, 1]),
    "tanh": (lambda x: 4 * bell(2 * x), 40, [-1, 1]),
    "silu": (lambda x: expit(x) + x * bell(x), 80, [0, INF]),
    "softplus": (expit, 80, [0, INF]),
    "elu": (lambda x: np.exp(np.minimum(x, 0)), 80, [-1, INF]),
    "gelu": (gelu_slope, 9, [0, INF]),
    "exact_gelu": (lambda x: ndtr(x) + x * density(x), 12, [0, INF]),
}
LIMITS = {name: limits for name, (*_, limits) in SMOOTH.items()}
LIMITS |= {"relu": [0, INF], "leaky_relu": [-INF, INF]}


def activation(name):
    return partial(jgo.gelu, approximate=False) if name == "exact_gelu" else getattr(jgo, name)


def slopes_of(function):
    return jax.grad(lambda x: function(x).sum())


@on_both_backends
@pytest.mark.parametrize("name", SMOOTH)
def test_slopes_are_accurate_in_both_tails(name, implementation):
    slope, far, _ = SMOOTH[name]
    x = f32([-far, -far / 2, -far / 4, -0.25, 0, 0.25, far / 4, far / 2, far])
    exact = x.astype(np.float64)
    for function in (activation(name), lambda x: jgo.gated(x, jnp.ones_like(x), name)):
        found, curvature = pull(slopes_of(function), x, implementation=implementation)
        same(found, slope(exact), rtol=3e-5)
    # The slope is even, or its odd part is, so the left tail gives the curvature in both.
    left, step = -np.abs(exact), 1e-6
    right = (slope(left + step) - slope(left - step)) / (2 * step)
    if name in ("sigmoid", "tanh"):
        right *= -np.sign(x)
    if name == "elu":
        right = np.where(x > 0, 0, np.exp(left))
    same(curvature, right, rtol=1e-4)


@on_every_implementation
def test_the_sigmoid_loss_is_accurate_in_both_tails(implementation):
    x, t = f32([20, -20, 80, 0, 20, -20]), f32([1, 0, 1, 1, 0, 1])
    loss = partial(jgo.sigmoid_binary_cross_entropy, targets=t)
    slope, curvature = pull(slopes_of(loss), x, implementation=implementation)
    same(slope, (1 - t) * expit(x) - t * expit(-x))
    same(curvature, bell(x))


@on_both_backends
@pytest.mark.parametrize("name", LIMITS)
def test_activations_at_infinity(name, implementation):
    x, ones, function = f32([-INF, INF, NAN]), f32([1, 1, 1]), activation(name)
    values = [*LIMITS[name], NAN]
    slopes = [0.01 * (name == "leaky_relu"), LIMITS[name][1] == INF]
    slopes += [{"relu": 0, "leaky_relu": 0.01}.get(name, NAN)]
    run = partial(pull, implementation=implementation)
    same(run(function, x), [values, slopes])
    same(run(lambda x, bias: function(x, bias=bias), x, ones), [values, slopes, slopes])
    same(run(partial(jgo.gated, activation=name), x, ones), [values, slopes, values])
    same(run(slopes_of(function), x[:2])[1], [0, 0])


@pytest.mark.parametrize("name", [*SMOOTH, "loss"])
def test_second_derivatives_inside_scan(name):
    """There JAX may drop a `custom_jvp` rule, and differentiate the function's own code."""
    x = f32([-200, -20, -1, 0, 1, 20, 200])
    loss = partial(jgo.sigmoid_binary_cross_entropy, targets=np.full_like(x, 0.25))
    function = loss if name == "loss" else activation(name)

    def square(x):
        return (1 + function(x)) ** 2

    def scanned(x):
        return jax.lax.scan(lambda carry, _: (square(carry), None), x, length=1)[0]

    found, right = (pull(slopes_of(f), x, implementation="xla") for f in (scanned, square))
    np.testing.assert_allclose(found, right, rtol=1e-5, atol=1e-6, equal_nan=False)


@on_every_implementation
def test_relu_with_a_wider_bias(implementation):
    x, bias = jnp.array([[-2, 1]], jnp.bfloat16), f32([1, 1])
    found = pull(lambda x, b: jgo.relu(x, bias=b), x, bias, implementation=implementation)
    same(np.vstack(found), [[0, 2], [0, 1], [0, 1]])


@on_every_implementation
def test_parameters_at_infinity(implementation):
    x, parameter = f32([-INF, INF, -INF, INF]), f32([2, 2, 0, 0])
    run = partial(pull, implementation=implementation)
    same(run(jgo.elu, x, parameter), [[-2, INF, 0, INF], [0, 1, 0, 1], [-1, 0, -1, 0]])
    found = run(jgo.leaky_relu, x, parameter)
    same(found, [[-INF, INF, 0, INF], [2, 1, 0, 1], [-INF, 0, 0, 0]])


# Long sums. Equal terms are the worst case, since their rounding errors do not cancel.

TERM, LONG = np.float32(0.1), 30_000_000


def gradient_at_ones(function, shape):
    return lambda cotangent: jax.vjp(function, jnp.ones(shape))[1](cotangent)[0]


@pytest.mark.parametrize(
    "function, shape, right",
    [
        (primitives.sum, (LONG,), LONG),
        (partial(primitives.sum, axis=(0, 2)), (LONG // 3, 2, 3), LONG),
        (lambda x: jgo.squared_error(x, 0 * x, reduction="mean"), (LONG,), TERM),
        (gradient_at_ones(lambda b: jgo.relu(jnp.ones((LONG, 1)), bias=b), 1), (LONG, 1), LONG),
        (
            gradient_at_ones(partial(primitives.broadcast_to, shape=(LONG // 3, 2, 3)), (2, 1)),
            (LONG // 3, 2, 3),
            LONG,
        ),
        (partial(jgo.adaptive_avg_pool, output_shape=(1,)), (LONG, 1), 1),
        (partial(jgo.avg_pool, window_shape=(10**6,)), (10**6 + 1, 1), 1),
        (partial(jgo.avg_pool, window_shape=(20_011,), strides=3), (30_000, 1), 1),
        (partial(jgo.avg_pool, window_shape=(200, 200)), (201, 201, 1), 1),
        (
            gradient_at_ones(partial(jgo.adaptive_avg_pool, output_shape=(10**5,)), (1, 1)),
            (10**5, 1),
            10**5,
        ),
        (
            gradient_at_ones(partial(jgo.adaptive_max_pool, output_shape=(10**5,)), (1, 1)),
            (10**5, 1),
            10**5,
        ),
        (
            gradient_at_ones(
                partial(jgo.max_pool, window_shape=(200, 200), padding=199), (1, 1, 1)
            ),
            (200, 200, 1),
            200**2,
        ),
    ],
)
def test_long_sums(function, shape, right):
    same(jax.jit(function)(jnp.full(shape, TERM)), right * float(TERM))


@pytest.mark.slow
@on_kernels
def test_long_loops_of_the_pooling_kernels(implementation):
    x = jnp.full((600, 1), 1 + 2.0**-16)  # from 256 on, a float32 total drops the fraction
    with jgo.use_implementation(implementation), jgo.extend.tuning({"pool_loops.tile": 1}):
        same(jgo.adaptive_avg_pool(x, (1,)), x[:1], rtol=1e-6)
        spread = partial(jgo.adaptive_max_pool, output_shape=(600,))
        same(gradient_at_ones(spread, (1, 1))(x), 600 * x[:1], rtol=1e-6)


@pytest.mark.parametrize("stride, dilation, padding", [(1, 1, 0), (3, 2, 700), (500, 1, 9)])
def test_long_windows_hold_the_right_cells(stride, dilation, padding):
    x = f32(np.random.default_rng(0).uniform(1, 2, (2, 2000, 2)))
    ours = partial(
        jgo.avg_pool, window_shape=(611,), strides=stride, padding=padding, dilation=dilation
    )

    def stock(x):
        pads, dilations = [(0, 0), (padding, padding), (0, 0)], (1, dilation, 1)
        return (
            jax.lax.reduce_window(
                x, 0.0, jax.lax.add, (1, 611, 1), (1, stride, 1), pads, None, dilations
            )
            / 611
        )

    with jax.enable_x64():
        right = pull(stock, x.astype(np.float64))
    for actual, exact in zip(pull(ours, x), right):
        same(actual, exact)


# Under vmap


@on_both_backends
@pytest.mark.parametrize("shared", ["predictions", "targets"])
def test_a_mean_loss_with_a_shared_operand(shared, implementation):
    rng = np.random.default_rng(0)
    axes = (None, 0) if shared == "predictions" else (0, None)
    args = [f32(rng.uniform(0.1, 0.9, (5, 7) if axis is None else (3, 5, 7))) for axis in axes]
    ours = jax.vmap(partial(jgo.binary_cross_entropy, reduction="mean"), axes)
    stock = jax.vmap(lambda p, t: -(t * jnp.log(p) + (1 - t) * jnp.log1p(-p)).mean(), axes)
    assert_right(ours, stock, *args, implementation=implementation)


@on_kernels
@pytest.mark.parametrize(
    "left, right", [((3, 1, 2, 5, 7), (4, 2, 7, 6)), ((2, 3, 5, 7), (2, 1, 7, 6))], ids=str
)
def test_matmul_with_batch_axes_of_every_kind(left, right, implementation):
    args = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in (left, right)]
    assert_right(primitives.matmul, jnp.matmul, *args, implementation=implementation)


# Strict promotion and symbolic shapes, where the table of ops has no row for them


def test_strict_promotion_takes_integers():
    def program(x):
        return jgo.elu(x), jgo.l2_loss(x, x), primitives.sum(x, 1)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = jax.eval_shape(program, np.ones((2, 3), np.int8))
    assert [result.dtype for result in found] == [np.float32, np.float32, np.int32]


def test_a_python_float_beside_integers_stays_weak():
    assert primitives.add(np.int32([1]), 0.5).weak_type == jnp.add(np.int32([1]), 0.5).weak_type


PROGRAMS = {
    "sum": lambda x: primitives.sum(x, (0, 2), keepdims=True),
    "shapes": lambda x: primitives.reshape(primitives.transpose(x), (-1, x.shape[0])),
    "broadcast_to": lambda x: primitives.broadcast_to(x[0, :, :1], x.shape),
    "arange": lambda x: primitives.arange(x.shape[0], dtype=x.dtype),
    "normal": lambda x: primitives.normal(jax.random.key(0), x.shape, x.dtype),
    "matmul": lambda x: primitives.matmul(primitives.matmul(x, x[0].T), x),
    "large window": lambda x: jgo.max_pool(x[..., None], (9, 2), 1, 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_export_with_a_symbolic_batch(name):
    @jax.jit
    def both(x):
        with jgo.use_implementation("xla"):
            value, pullback = jax.vjp(PROGRAMS[name], x)
            return value, *pullback(value)

    x = f32(np.random.default_rng(0).uniform(0.1, 0.9, (5, 12, 3)))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 12, 3"), x.dtype)
    for actual, right in zip(jax.export.export(both)(symbolic).call(x), both(x)):
        same(actual, right, rtol=1e-4)
