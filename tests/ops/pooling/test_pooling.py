"""Pools that are split over programs or into stages, and unpooling of every kind of index."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, cotangent_for, with_gradients
from jaxgpuops._triton import tiling
from tests import oracles
from tests.support import (
    KERNELS,
    assert_right,
    needs_gpu,
    needs_triton,
    on_both_backends,
    on_every_implementation,
    run,
    some,
)

# Settings under which small inputs take the paths of large ones.
IN_STAGES = {"pool_stages.launch": 0}
IN_PARTS = {"pool_loops.tile": 64, "pool_loops.steps": 2}
IN_THREE_LAUNCHES = {"unpool.small": 0, "unpool.tile": 64}

KINDS = ["max", "avg"]
in_jnp = pytest.mark.parametrize("implementation", ["xla", "cpu"])
over_kinds = pytest.mark.parametrize("kind", KINDS)


def tied(kind, *shape, dtype=np.float32):
    """With many ties. For a maximum, one channel is all -inf and another has a few NaNs."""
    rng = np.random.default_rng(0)
    x = np.round(rng.standard_normal(shape)).astype(dtype)
    if kind == "max":
        x[..., 0] = -np.inf
        x[..., 1][rng.random(shape[:-1]) < 0.01] = np.nan
    return x


class Windows(NamedTuple):
    sizes: tuple[int, ...]
    window: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    tuning: dict[str, int]
    launches: int  # in forward
    stride: int = 1
    dilation: int = 1
    first: bool = False


LARGE = {
    "shared": Windows((9, 11), (7, 6), ((3, 3), (4, 1)), IN_STAGES, 1),
    "by axis": Windows((9, 14), (13, 12), ((3, 7), (9, 1)), IN_STAGES, 2),
    "planes": Windows((10, 8), (9, 9), ((4, 4), (4, 4)), IN_STAGES, 2, first=True),
    "3d": Windows((5, 6, 7), (4, 4, 5), ((2, 1), (1, 2), (2, 2)), IN_STAGES, 3),
    "factors": Windows((150,), (60,), ((45, 20),), IN_STAGES, 2, dilation=2),
    "tiles": Windows((403,), (96,), ((24, 30),), IN_STAGES, 2, stride=8),
    "parts": Windows((14, 30), (12, 25), ((7, 0), (18, 0)), IN_PARTS, 2, stride=9),
    "stage in parts": Windows((24, 5), (19, 5), ((17, 3), (2, 2)), IN_STAGES | IN_PARTS, 3),
    "global": Windows((20, 19), (20, 19), ((0, 0), (0, 0)), IN_PARTS, 2, first=True),
}


def oracle_of(kind, case):
    """For channels last."""
    axes = zip(case.sizes, case.window, case.padding)
    spans = [oracles.windows(n, k, case.stride, pad, case.dilation) for n, k, pad in axes]

    def oracle(x):
        if kind == "avg":
            return oracles.pool(kind, x, spans, count_padding=False)
        # The oracle would let padding win a tie with -inf.
        _, indices = oracles.pool(kind, jnp.where(x == -np.inf, -99, x), spans)
        flat, where = (a.reshape(len(x), -1, x.shape[-1]) for a in (x, indices))
        return jnp.take_along_axis(flat, where, 1).reshape(indices.shape), indices

    return oracle


def pool_of(kind, case):
    """Takes and gives channels last, whichever layout it pools in."""
    options = {"return_indices": True} if kind == "max" else {"count_include_pad": False}
    pool = partial(
        getattr(jgo, f"{kind}_pool"),
        window_shape=case.window,
        strides=case.stride,
        padding=case.padding,
        dilation=case.dilation,
        **options,
    )

    def in_planes(x):
        found = pool(jnp.moveaxis(x, -1, 1), layout="channels_first")
        return jax.tree.map(lambda a: jnp.moveaxis(a, 1, -1), found)

    return in_planes if case.first else pool


def launched(function, x, tuning=None):
    with jgo.extend.tuning(tuning or {}):
        return compiling.launches(function, x)


@on_every_implementation
@pytest.mark.parametrize(
    "name, kind", [(name, kind) for i, name in enumerate(LARGE) for kind in some(KINDS, 2, i)]
)
def test_large_windows(implementation, name, kind):
    case = LARGE[name]
    x, pool = tied(kind, 1, *case.sizes, 3), pool_of(kind, case)
    if implementation in KERNELS.values:
        assert len(launched(pool, x, case.tuning)) == case.launches
    assert_right(pool, oracle_of(kind, case), x, implementation=implementation, tuning=case.tuning)


@in_jnp
def test_a_nan_wins_a_long_window_in_jnp(implementation):
    x = np.zeros((2, 30_000, 8), np.float32)
    x[1, 20_077, 3] = np.nan
    y, indices = jgo.adaptive_max_pool(x, (1,), return_indices=True, implementation=implementation)
    np.testing.assert_array_equal(y, x.max(1, keepdims=True))
    np.testing.assert_array_equal(indices, x.argmax(1, keepdims=True))


@over_kinds
def test_long_windows_are_not_written_out_on_a_cpu(kind):
    pool = partial(getattr(jgo, f"{kind}_pool"), window_shape=(1000,))
    x = jax.ShapeDtypeStruct((2**20, 4), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(with_gradients(pool)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16 * x.size * 4


@in_jnp
@pytest.mark.parametrize("shape", [(2, 131, 3), (2, 9, 67, 3)])
def test_a_few_long_uneven_windows_in_jnp(implementation, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    pool = partial(jgo.adaptive_avg_pool, output_shape=(3,) * (len(shape) - 2))

    def oracle(x):
        for axis, size in enumerate(shape[1:-1], 1):
            windows = [np.arange(o * size // 3, -(-(o + 1) * size // 3)) for o in range(3)]
            x = jnp.stack([x.take(window, axis).mean(axis) for window in windows], axis)
        return x

    assert_right(pool, oracle, x, implementation=implementation)


@in_jnp
@pytest.mark.parametrize("stride", [1, 1009])
def test_long_sums_of_positive_terms_are_accurate(implementation, stride):
    x = np.full((1, 60_000, 1), 0.1, np.float32)
    pool = partial(jgo.avg_pool, window_shape=(30_000,), strides=stride)
    y, pullback = jax.vjp(partial(pool, implementation=implementation), x)
    np.testing.assert_allclose(y, 0.1, rtol=1e-5)
    holding = np.convolve(np.arange(30_001) % stride == 0, np.ones(30_000))
    np.testing.assert_allclose(pullback(np.ones_like(y))[0].ravel(), holding / 30_000, rtol=1e-5)


def test_a_cpu_stores_the_winners_places_for_the_gradient():
    gradient = jax.grad(lambda x: jnp.square(jgo.max_pool(x, (3, 3), 2, "SAME")).sum())
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(gradient).lower(np.zeros((2, 16, 16, 8), np.float32)).compile()
    assert "u8[2,8,8,8]" in program.as_text().partition("ENTRY")[2]


def test_a_window_too_large_to_number():
    x = jax.ShapeDtypeStruct((1, 2**17, 2**16, 1), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"adaptive_max_pool: .* enable x64"):
        jax.eval_shape(partial(jgo.adaptive_max_pool, output_shape=(1, 1)), x)


@on_both_backends
@pytest.mark.parametrize("tuning", [{}, IN_THREE_LAUNCHES], ids=["one launch", "three"])
@pytest.mark.parametrize(
    "sizes, window, stride, channels, first",
    [((8, 12), 2, 2, 8, False), ((9, 7), 3, 2, 3, False), ((7, 8), 2, 2, 2, True)],
    ids=["own boxes", "overlapping", "planes"],
)
def test_unpooling(implementation, tuning, sizes, window, stride, channels, first):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, *sizes, channels), np.float32)
    y, indices = map(np.array, jgo.max_pool(x, (window,) * 2, stride, return_indices=True))
    y = rng.standard_normal(y.shape, np.float32)  # so that it shows which of two repeats won
    size = np.prod(sizes)
    indices[1] = np.where(
        rng.random(y.shape[1:]) < 0.3, rng.integers(0, size, y.shape[1:]), indices[1]
    )

    def unpool(y, indices):
        if not first:
            return jgo.max_unpool(y, indices, sizes)
        planes = jnp.moveaxis(y, -1, 1), jnp.moveaxis(indices, -1, 1)
        return jnp.moveaxis(jgo.max_unpool(*planes, sizes, layout="channels_first"), 1, -1)

    def oracle(y, indices):
        flat = oracles.unpool(y.reshape(3, -1, channels), indices.reshape(3, -1, channels), size)
        return flat.reshape(x.shape)

    options = dict(implementation=implementation, tuning=tuning)
    out, dy = map(np.array, jax.tree.leaves(assert_right(unpool, oracle, y, indices, **options)))
    # With every index in its own box, a CPU takes another way.
    if stride == window:
        assert_right(
            unpool, oracle, y[::2].repeat((2, 1), 0), indices[::2].repeat((2, 1), 0), **options
        )
    # A bad index spoils its own plane, also in the tiles that hold no stray.
    indices[2, -1, -1, 1], out[2, ..., 1] = size, np.nan
    index = indices[2, ..., 1]
    used = cotangent_for(out)[2, ..., 1].ravel()[index.clip(0, size - 1)] != 0
    dy[2, ..., 1] = np.where(used & (index != -1), np.nan, 0)
    assert_close(jax.tree.leaves(run(unpool, y, indices, **options)), [out, dy])


@needs_triton
@over_kinds
@pytest.mark.parametrize(
    "shape, out, layout",
    [
        ((8, 512, 512, 32), (1, 1), "channels_last"),
        ((4, 2**20, 128), (1,), "channels_last"),
        ((1, 2048, 2048, 3), (1, 1), "channels_last"),
        ((1, 3, 4001, 4001), (2, 2), "channels_first"),
        ((1, 1, 2**16, 40_000), (1, 1), "channels_first"),
        ((1, 2**31 + 8, 1), (1,), "channels_last"),
    ],
)
def test_huge_windows_fill_the_gpu(kind, shape, out, layout):
    pool = partial(getattr(jgo, f"adaptive_{kind}_pool"), output_shape=out, layout=layout)
    parts, joining, backward = launched(
        with_gradients(pool), jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    )
    assert min(parts.grid[0], backward.grid[0]) > 1.5 * tiling.MULTIPROCESSORS
    if np.prod(shape) > 2**31:
        for record in (parts, joining, backward):
            assert not compiling.compile_kernel(record, 90).spilled_bytes


@needs_triton
def test_small_pools_take_one_launch_a_pass():
    x = np.ones((2, 20, 20, 8), np.float32)
    for function in [
        partial(jgo.max_pool, window_shape=(9, 9), padding="SAME"),
        partial(jgo.adaptive_avg_pool, output_shape=(1, 1)),
        partial(jgo.max_unpool, indices=x.astype(np.int32), output_shape=(40, 40)),
    ]:
        assert len(launched(with_gradients(function), x)) == 2


@needs_gpu
@pytest.mark.parametrize(
    "function, shape",
    [
        (partial(jgo.adaptive_max_pool, output_shape=(1,), return_indices=True), (2, 300_001, 24)),
        (partial(jgo.adaptive_avg_pool, output_shape=(2, 3)), (1, 1001, 1001, 3)),
        (partial(jgo.max_pool, window_shape=(13, 9), padding="SAME"), (16, 40, 40, 64)),
        (partial(jgo.max_pool, window_shape=(5, 5), padding="SAME"), (16, 40, 40, 64)),
        (partial(jgo.max_pool, window_shape=(600,), padding="SAME"), (4, 50_000, 4)),
    ],
)
def test_large_pools_on_a_full_gpu(function, shape):
    x = tied("max" if "max" in function.func.__name__ else "avg", *shape, dtype=jnp.bfloat16)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(run(function, x))
    assert_close(run(function, x, implementation="triton"), expected)
