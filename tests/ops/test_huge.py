"""Sizes past 32-bit offsets and past CUDA's grid limits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import primitives
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close
from tests.support import needs_gpu, needs_triton, run

ROWS, COLUMNS = 16385, 131072
# They take up to 20 GB each, so under xdist they share one process.
huge = pytest.mark.xdist_group("huge")


def marked(shape, index, value):
    return jax.jit(lambda: jnp.zeros(shape, jnp.bfloat16).at[index].set(value))()


def total(array):
    return float(jnp.sum(array, dtype=jnp.float32))


@needs_gpu
@huge
def test_rows_past_32_bits():
    x = marked((ROWS, COLUMNS), (-1, 5), 100)
    assert jgo.softmax(x)[-1, 5] == 1
    loss, gradient = jax.value_and_grad(jgo.cross_entropy)(x, jnp.full(ROWS, 6), reduction="sum")
    np.testing.assert_allclose(loss, 100 + (ROWS - 1) * np.log(COLUMNS), rtol=1e-5)
    assert gradient[-1, 5:7].tolist() == [1, -1]


@needs_gpu
@huge
def test_pointwise_past_32_bits():
    x = marked((ROWS, COLUMNS), (-1, 5), 100)
    assert jgo.relu(x)[-1, 5] == primitives.sum(x) == primitives.sum(x, 0)[5] == 100
    assert primitives.transpose(x)[5, -1] == 100
    assert primitives.matmul(x, jnp.ones((COLUMNS, 16), x.dtype))[-1, 0] == 100


@needs_gpu
@huge
@pytest.mark.parametrize("window", [2, 64])
def test_pooling_past_32_bits(window):
    x = marked((ROWS, 2048, 64), (-1, -1, -1), 100)
    y, pullback = jax.vjp(partial(jgo.max_pool, window_shape=(window,), strides=window), x)
    [dx] = pullback(y)
    assert y[-1, -1, -1] == dx[-1, -1, -1] == total(dx) == 100


@needs_gpu
@huge
def test_id_times_width_past_32_bits():
    table, last = marked((2**24 + 1, 128), -1, 3), jnp.array([[2**24]])
    for function in (jgo.embedding_bag, jgo.embedding_lookup):
        y, pullback = jax.vjp(partial(function, indices=last), table)
        [gradient] = pullback(y)
        assert total(y) == total(gradient[-1]) == total(gradient) == 3 * 128
        del gradient
    assert total(jgo.segment_sum(table, lengths=jnp.array([2**24, 1]))[1]) == 3 * 128


WIDE = [
    (partial(jgo.max_pool, window_shape=(2, 2)), (70_000, 3, 3, 2)),
    (partial(jgo.avg_pool, window_shape=(2, 2)), (1, 3, 3, 70_000)),
    (partial(jgo.max_pool, window_shape=(2, 2), layout="channels_first"), (1, 70_000, 3, 3)),
    (jax.vmap(jgo.softmax), (70_000, 5)),
    (jax.vmap(partial(jgo.cross_entropy, labels=np.arange(2), reduction="mean")), (70_000, 2, 5)),
    (jax.vmap(partial(jgo.segment_sum, lengths=np.array([1, 2]))), (70_000, 3)),
]


@needs_gpu
@pytest.mark.parametrize("function, shape", WIDE)
def test_more_than_65535_along_an_axis(function, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_close(run(function, x, implementation="triton"), run(function, x, implementation="xla"))


@needs_triton
@pytest.mark.parametrize("function, shape", WIDE)
def test_grids_fit_cuda(function, shape):
    for record in compiling.launches(function, jax.ShapeDtypeStruct(shape, np.float32)):
        assert max(record.grid[1:]) <= 65_535


@needs_triton
@pytest.mark.parametrize(
    "function",
    [
        jgo.softmax,
        jgo.relu,
        primitives.transpose,
        partial(jgo.max_pool, window_shape=(2,)),
        partial(jgo.embedding_bag, indices=np.zeros((1, 1), np.int32)),
    ],
)
def test_offsets_past_32_bits_are_64_bit(function):
    records = compiling.launches(function, jax.ShapeDtypeStruct((ROWS, COLUMNS), jnp.bfloat16))
    [record] = [r for r in records if max(a.size for a in r.arrays.values()) > 2**31]
    assert any(getattr(plan, "huge", False) for plan in record.constants.values())
    assert not compiling.compile_kernel(record, 90).spilled_bytes
