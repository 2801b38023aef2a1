"""Pools that are split over programs or into stages, and unpooling of every kind of index."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops._triton import tiling
from tests import oracles
from tests.support import assert_right, needs_gpu, needs_triton, on_both_backends, run

# Settings under which small inputs take the paths of large ones.
IN_STAGES = {"pool_stages.launch": 0}
IN_PARTS = {"pool_loops.tile": 64, "pool_loops.steps": 2}
IN_THREE_LAUNCHES = {"unpool.small": 0, "unpool.tile": 64}

over_kinds = pytest.mark.parametrize("kind", ["max", "avg"])


def tied(kind, *shape, dtype=np.float32):
    """With many ties. For a maximum, one channel is all -inf and another has a few NaNs."""
    rng = np.random.default_rng(0)
    x = np.round(rng.standard_normal(shape)).astype(dtype)
    if kind == "max":
        x[..., 0] = -np.inf
        x[..., 1][rng.random(shape[:-1]) < 0.01] = np.nan
    return x


def pool_and_oracle(kind, sizes, window, strides, padding, dilation, first):
    options = {"return_indices": True} if kind == "max" else {"count_include_pad": False}
    options |= dict(dilation=dilation, layout="channels_first" if first else "channels_last")
    spans = [oracles.windows(*axis) for axis in zip(sizes, window, strides, padding, dilation)]

    def oracle(x):
        # Padding ties with -inf there, so the oracle gets a finite value below all the others.
        is_lowest = x == -np.inf
        found = oracles.pool(kind, jnp.where(is_lowest, 0, x) - 99 * is_lowest, spans, first, False)
        if kind == "avg":
            return found
        y, indices = found
        flat = x if first else jnp.moveaxis(x, -1, 1)
        where = indices if first else jnp.moveaxis(indices, -1, 1)
        y = jnp.take_along_axis(
            flat.reshape(*flat.shape[:2], -1), where.reshape(*flat.shape[:2], -1), 2
        )
        return y.reshape(where.shape) if first else jnp.moveaxis(
            y.reshape(where.shape), 1, -1
        ), indices

    pool = getattr(jgo, f"{kind}_pool")
    return lambda x: pool(x, window, strides, padding, **options), oracle


def launched(function, x, tuning=None):
    with jgo.extend.tuning(tuning or {}):
        return compiling.launches(function, x)


@on_both_backends
@over_kinds
@pytest.mark.parametrize(
    "sizes, window, strides, padding, dilation, first, tuning, launches",
    [
        ((9, 11), (7, 6), (1, 1), ((3, 3), (4, 1)), (1, 1), False, IN_STAGES, 1),
        ((9, 14), (13, 12), (1, 1), ((3, 7), (9, 1)), (1, 1), False, IN_STAGES, 2),
        ((10, 8), (7, 9), (1, 1), ((4, 4), (4, 4)), (2, 1), True, IN_STAGES, 2),
        ((5, 6, 7), (4, 4, 5), (1, 1, 1), ((2, 1), (1, 2), (2, 2)), (1, 1, 1), False, IN_STAGES, 3),
        ((150,), (60,), (1,), ((45, 20),), (2,), False, IN_STAGES, 2),
        ((24, 5), (19, 5), (1, 1), ((17, 3), (2, 2)), (1, 1), False, IN_STAGES | IN_PARTS, 3),
        ((14, 30), (12, 25), (9, 20), ((7, 0), (18, 0)), (1, 1), False, IN_PARTS, 2),
        ((20, 19), (20, 19), (1, 1), ((0, 0), (0, 0)), (1, 1), True, IN_PARTS, 2),
    ],
    ids=["shared", "by axis", "planes", "3d", "factors", "stage in parts", "parts", "global"],
)
def test_large_windows(
    implementation, kind, sizes, window, strides, padding, dilation, first, tuning, launches
):
    x = tied(kind, 1, *sizes, 4 if first else 3)
    x = np.moveaxis(x, -1, 1) if first else x
    pool, oracle = pool_and_oracle(kind, sizes, window, strides, padding, dilation, first)
    if implementation:
        assert len(launched(pool, x, tuning)) == launches
    assert_right(pool, oracle, x, implementation=implementation, tuning=tuning)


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
    # A bad index spoils its own plane, also in the tiles that hold no stray.
    indices[2, -1, -1, 1], out[2, ..., 1], dy[2, ..., 1] = size, np.nan, 0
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
