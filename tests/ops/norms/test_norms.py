"""The norms on every kind of cut, at the edges of their range, on meshes and compiled."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline, programs, static
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests.cases import norms as flax
from tests.support import (
    KERNELS,
    assert_right,
    needs_compiler,
    needs_devices,
    needs_triton,
    on_both_backends,
    on_kernels,
    right_answer,
    run,
    some,
    x64_if,
)

LONG_ROWS = {"resident": 32, "tile": 64}  # settings under which a short row takes two launches


def normals(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def with_residual(norm):
    return lambda x, residual, *parameters: norm(x, *parameters, residual=residual)


def in_groups(norm, groups, **options):
    return lambda x, *parameters: norm(x, groups, *parameters, **options)


def modes(function, *args, tuning=None):
    """Of the launches of the norms' own kernels, in both passes."""
    with jgo.extend.tuning(tuning or {}):
        records = compiling.launches(with_gradients(function), *args)
    plans = [r.constants.get("R") or r.constants.get("G") for r in records]
    return [plan.mode for plan in plans if plan]


@on_kernels
@pytest.mark.parametrize("seed", some(range(10), 2))
def test_random_rows(seed, implementation):
    rng = np.random.default_rng(seed)
    rows, width = rng.integers(1, 40), int(np.exp(rng.uniform(1.5, 6.5)))
    name, count = [("rms_norm", 1), ("layer_norm", 2)][seed % 2]
    args = normals(*[(rows, width)] * 2, *[width] * count, seed=seed)
    tuning = {"held": 4, "resident": 200, "tile": 128} if seed % 3 else {}
    ours, oracle = with_residual(getattr(jgo, name)), flax.after_residual(getattr(flax, name))
    assert_right(ours, oracle, *args, implementation=implementation, tuning=tuning, slack=3)


@on_kernels
@pytest.mark.parametrize("seed", some(range(10), 2))
def test_random_groups(seed, implementation):
    rng = np.random.default_rng(seed)
    groups, size = rng.integers(1, 6), rng.choice([1, 3, 4, 10, 70])
    spatial, channels = rng.integers(4, 7, 1 + seed % 3), groups * size
    layout = ["channels_last", "channels_first"][seed % 2]
    shape = (2, channels, *spatial) if seed % 2 else (2, *spatial, channels)
    assert_right(
        in_groups(partial(jgo.group_norm, activation="elu"), int(groups), layout=layout),
        lambda x, *rest: jax.nn.elu(flax.group_norm(x, int(groups), *rest, layout=layout)),
        *normals(shape, channels, channels, seed=seed),
        implementation=implementation,
        tuning={"tile": 2 ** int(rng.integers(8, 12)), "chunks.lag": 2},
        slack=10,
    )


@on_kernels
@pytest.mark.parametrize(
    "shape, tile, expected",
    [
        ((3, 12), 64, ["resident"] * 2),
        ((2, 30, 12), 128, ["streamed"] * 2),
        ((1, 70, 12), 32, ["gather", "emit"] * 2),
    ],
)
def test_each_mode_of_group_norm(shape, tile, expected, implementation):
    ours, args = in_groups(jgo.group_norm, 3), normals(shape, 12, 12)
    options = dict(implementation=implementation, tuning={"tile": tile}, slack=10)
    assert modes(ours, *args, tuning={"tile": tile}) == expected
    assert_right(ours, in_groups(flax.group_norm, 3), *args, **options)


@on_kernels
def test_the_widest_rows_that_a_program_holds(implementation):
    args = normals((5, 12_000), (5, 12_000), 12_000, 12_000)
    assert modes(with_residual(jgo.layer_norm), *args) == ["resident"] * 2
    oracle = flax.after_residual(flax.layer_norm)
    assert_right(with_residual(jgo.layer_norm), oracle, *args, implementation=implementation)


@on_both_backends
def test_a_width_of_one(implementation):
    x, scale, bias = np.float32([[3], [-2]]), np.float32([2]), np.float32([7])
    with jgo.use_implementation(implementation):
        assert_close(jgo.rms_norm(x, scale), np.float32([[2], [-2]]))
        assert_close(jgo.layer_norm(x, scale, bias), np.float32([[7], [7]]))
        assert not jax.grad(lambda x: jgo.layer_norm(x, scale).sum())(x).any()


@on_both_backends
@pytest.mark.parametrize("tuning", [{}, LONG_ROWS], ids=["whole", "chunks"])
def test_the_variance_survives_a_large_mean(tuning, implementation):
    x = 4096 + normals((2, 200))[0]
    options = dict(implementation=implementation, tuning=tuning, rtol=3e-3)
    assert_right(jgo.layer_norm, flax.layer_norm, x, **options)
    groups = in_groups(jgo.group_norm, 2), in_groups(flax.group_norm, 2)
    assert_right(*groups, x.reshape(2, 25, 8), **options)


def as_rows(norm):
    return lambda x: norm(x.reshape(len(x), -1))


def channels_first(norm):
    return lambda x: norm(jnp.moveaxis(x, -1, 1), layout="channels_first")


one_group = partial(jgo.group_norm, num_groups=1)
# A norm of whole [14, 14, 3] images, the settings that choose its path, and its forward modes.
PATHS = {
    "rms_norm": (as_rows(jgo.rms_norm), {}, ["resident"]),
    "rms_norm, long": (as_rows(jgo.rms_norm), LONG_ROWS, ["gather", "emit"]),
    "layer_norm": (as_rows(jgo.layer_norm), {}, ["resident"]),
    "layer_norm, long": (as_rows(jgo.layer_norm), LONG_ROWS, ["gather", "emit"]),
    "group_norm": (lambda x: one_group(x.reshape(-1, 28, 21)), {}, ["resident"]),
    "group_norm, streamed": (one_group, {"tile": 256}, ["streamed"]),
    "group_norm, long": (one_group, {"tile": 32}, ["gather", "emit"]),
    "group_norm, channels first": (channels_first(one_group), {"tile": 256}, ["streamed"]),
}


def on_paths(names):
    """Each path of the kernels, and the jnp code of each norm."""
    kernels = [pytest.param(name, *KERNELS.values, marks=KERNELS.marks) for name in names]
    in_jnp = [(name, i) for name in names if "," not in name for i in (None, "xla")]
    return pytest.mark.parametrize("name, implementation", kernels + in_jnp)


def on_path(name, x, dy, implementation):
    """The result and the gradient, with one row for each image."""
    norm, tuning, expected = PATHS[name]

    def both(x):
        y, pullback = jax.vjp(norm, x)
        return y, *pullback(dy.reshape(y.shape).astype(y.dtype))

    if implementation in KERNELS.values:
        assert modes(norm, x, tuning=tuning)[: len(expected)] == expected
    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning):
        y, dx = jax.jit(both)(x)
    dx = jnp.moveaxis(dx, -1, 1) if "first" in name else dx
    return np.reshape(y, dy.shape), np.reshape(dx, dy.shape)


def cotangents(count):
    return np.round(4 * normals((count, 588), seed=1)[0])


@on_paths([name for name in PATHS if "rms" not in name])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
def test_equal_values_give_exactly_0(name, dtype, implementation):
    levels = np.float32([1000.1, -77.7, 4096, 3e19])
    x, dy = np.tile(levels[:, None, None, None], (14, 14, 3)).astype(dtype), cotangents(4)
    y, dx = on_path(name, x, dy, implementation)
    assert not y.any()
    assert_close(dx, (dy - dy.mean(1, keepdims=True, dtype=float)) / np.sqrt(1e-6))


@on_both_backends
@pytest.mark.parametrize(
    "dtype, width", [("float16", 41), ("float16", 12_001), ("float32", 41), ("float64", 1001)]
)
def test_equal_values_at_many_levels(dtype, width, implementation):
    levels = np.append(np.geomspace(0.1, 6e4, 13), [1, 2, 4096]).astype(dtype)
    with x64_if(dtype), jgo.use_implementation(implementation):
        x = np.repeat(levels[:, None], width, 1)
        assert not jgo.layer_norm(x).any() and not one_group(x[..., None]).any()
        assert not jgo.layer_norm(x, residual=x[::-1] / 64)[0].any()


@on_paths(PATHS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
def test_huge_values_are_right_until_their_squares_overflow_and_then_nan(
    name, dtype, implementation
):
    sizes = np.float32([1e15, 5e17, 1e18, 3e19])  # 588 squares overflow from 7.6e17
    x, dy = (sizes[:, None, None, None] * normals((4, 14, 14, 3))[0]).astype(dtype), cotangents(4)
    dy *= 2.0**-30  # so that it underflows if it is divided by the variance
    y, dx = on_path(name, x, dy, implementation)
    assert np.isnan([y[2:], dx[2:]]).all()

    rows = np.float64(np.moveaxis(x, -1, 1) if "first" in name else x).reshape(4, -1)
    if "rms" not in name:
        rows, dy = rows - rows.mean(1, keepdims=True), dy - dy.mean(1, keepdims=True)
    deviation = np.sqrt(np.square(rows).mean(1, keepdims=True))
    normed = rows / deviation
    gradient = (dy - normed * (dy * normed).mean(1, keepdims=True)) / deviation
    assert_close([*y[:2], *dx[:2]], [*normed[:2], *gradient[:2]], slack=3)


@on_both_backends
def test_mixed_dtypes(implementation):
    x, residual, scale = normals((6, 40), (6, 40), 40)
    args = [x.astype(jnp.bfloat16), residual, scale]
    (y, total), gradients = actual = run(
        with_residual(jgo.rms_norm), *args, implementation=implementation
    )
    assert [a.dtype for a in (y, total, *gradients)] == [a.dtype for a in (*args[:2], *args)]
    assert_close(actual, right_answer(flax.after_residual(flax.rms_norm), *args))


@on_both_backends
@pytest.mark.parametrize("used", [0, 1], ids=["result", "sum"])
def test_one_of_the_two_results(used, implementation):
    ours, oracle = with_residual(jgo.layer_norm), flax.after_residual(flax.layer_norm)
    pair = [lambda *args, f=f: f(*args)[used] for f in (ours, oracle)]
    assert_right(*pair, *normals((3, 9), (3, 9), 9, 9), implementation=implementation)


@on_both_backends
def test_nan_stays_in_its_set(implementation):
    x = normals((3, 5, 8))[0]
    x[1, 2, 3] = np.nan
    rows, groups = np.zeros((2, *x.shape), bool)
    rows[1, 2], groups[1, :, :4] = True, True
    for norm, expected in [(jgo.layer_norm, rows), (in_groups(jgo.group_norm, 2), groups)]:
        y, [dx] = run(norm, x, implementation=implementation)
        np.testing.assert_array_equal(np.isnan([y, dx]), [expected, expected])


@on_both_backends
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (2, 3, 0)])
def test_empty_arrays(shape, implementation):
    for norm in (jgo.layer_norm, in_groups(jgo.group_norm, 2)):
        y, (_, d_scale) = run(norm, *normals(shape, shape[-1]), implementation=implementation)
        assert y.shape == shape and d_scale.shape == shape[-1:] and not d_scale.any()


SPLIT = {
    "features": (jgo.layer_norm, P("data", None, "model")),
    "groups": (in_groups(jgo.group_norm, 4), P("data", None, "model")),
    "one group": (in_groups(jgo.group_norm, 1), P("data", None, "model")),
    "positions": (in_groups(jgo.group_norm, 4), P("data", "model")),
}


@needs_devices
@on_both_backends
@pytest.mark.parametrize("name", SPLIT)
def test_a_split_set_is_not_gathered(name, implementation):
    (norm, spec), args = SPLIT[name], normals((4, 32, 64), 64, 64)
    expected = run(norm, *args, implementation="xla")
    kind = AxisType.Explicit if implementation else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind, kind))):
        placed = list(map(jax.device_put, args, [spec, P(*spec[2:]), P(*spec[2:])]))
        with jgo.use_implementation(implementation):
            program = jax.jit(with_gradients(norm)).lower(*placed).compile()
        assert_close(program(*placed), expected, slack=10)
    assert max(size for _, size in static.collectives(program)) < args[0].nbytes / 16


@needs_devices
@on_both_backends
@pytest.mark.parametrize("name", ["features", "positions"])
def test_a_split_set_of_equal_or_huge_values(name, implementation):
    norm, spec = SPLIT[name]
    x = np.stack([np.full((14, 24), 1000.1, np.float32), 3e19 * normals((14, 24))[0]])
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        flat, huge = np.asarray(
            run(norm, jax.device_put(x, spec), implementation=implementation)[0]
        )
    assert not flat.any() and np.isnan(huge).all()


@needs_devices
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    "function", [in_groups(jgo.group_norm, 2), jgo.gated], ids=["group_norm", "gated"]
)
def test_channels_on_more_devices_than_they_have_parts(function, kind):
    [x] = normals((2, 8, 32))
    expected = run(function, x, implementation="xla")
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (kind,))):
        assert_close(run(function, jax.device_put(x, P(None, None, "x"))), expected, slack=10)


def both_passes(function, *args):
    """With the results themselves as cotangents, which keeps constants out of the program."""
    results, pullback = jax.vjp(function, *args)
    return results, pullback(results)


def half_beside_float32(*shape, large=1, small=2):
    parameter = jax.ShapeDtypeStruct(shape[-1:], jnp.float32)
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * large + [parameter] * small


silu_groups = in_groups(jgo.group_norm, 32, activation="silu")


@needs_triton
@pytest.mark.parametrize(
    "function, args",
    [
        *[
            pytest.param(
                with_residual(jgo.layer_norm),
                half_beside_float32(16384, width, large=2),
                id=f"width {width}",
            )
            for width in some([128, 768, 4096, 4099, 5120, 8192, 16384], 2)
        ],
        pytest.param(silu_groups, half_beside_float32(64, 64, 64, 512), id="groups of 16"),
        pytest.param(silu_groups, half_beside_float32(16, 64, 64, 320), id="groups of 10"),
    ],
)
def test_the_kernels_use_whole_vectors_and_fit_their_registers(function, args):
    for record in compiling.launches(partial(both_passes, function), *args)[:2]:
        kernel = compiling.compile_kernel(record, 90)
        assert kernel.widest("ld") == kernel.widest("st") == 16
        # The sums for two parameters of the widest rows fill half of all registers.
        assert kernel.spilled_bytes <= (256 if args[0].shape[-1] == 16384 else 0)
        assert kernel.shared_bytes <= 99 * 1024


@needs_compiler
@pytest.mark.parametrize(
    "function, shape",
    [(jgo.layer_norm, (32768, 4096)), (silu_groups, (64, 64, 64, 512))],
    ids=["layer_norm", "group_norm"],
)
def test_five_passes_and_no_copy_beside_float32_parameters(function, shape):
    args = half_beside_float32(*shape)
    program = offline.compile_for_h100s(partial(both_passes, function), args)
    size = programs.nbytes(args[0])
    assert sum(moved for _, moved in static.kernels(program)) <= 1.05 * 5 * size
    assert program.memory_analysis().temp_size_in_bytes <= 0.1 * size
