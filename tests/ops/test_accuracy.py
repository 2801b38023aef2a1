"""Errors of single values over the whole range, and the same bits on every run."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxgpuops as jgo
from benchmarks import data
from jaxgpuops._checks.comparing import assert_close
from tests.support import HAS_GPU, needs_gpu, on_both_backends, run, x64_if

expit, SIDE = scipy.special.expit, np.geomspace(1e-30, 80, 1000)


def _gelu_gate(x):
    return np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)


FUNCTIONS = {
    "tanh": (jgo.tanh, jnp.tanh, np.tanh),
    "sigmoid": (jgo.sigmoid, jax.nn.sigmoid, expit),
    "silu": (jgo.silu, jax.nn.silu, lambda x: x * expit(x)),
    "softplus": (jgo.softplus, jax.nn.softplus, partial(np.logaddexp, 0)),
    "elu": (jgo.elu, jax.nn.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
    "gelu": (jgo.gelu, jax.nn.gelu, lambda x: x * expit(_gelu_gate(x))),
    "exact gelu": (
        partial(jgo.gelu, approximate=False),
        partial(jax.nn.gelu, approximate=False),
        lambda x: x * scipy.special.ndtr(x),
    ),
}


@on_both_backends
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations_over_the_whole_range(name, dtype, implementation):
    ours, stock, exact = FUNCTIONS[name]
    x = np.concatenate([-SIDE, SIDE]).astype(dtype)
    right, eps = exact(x.astype(np.float64)), np.finfo(dtype).eps
    with x64_if(dtype):
        value, slope = jax.vmap(jax.value_and_grad(partial(ours, implementation=implementation)))(x)
    # A GELU's tail is the exponential of a rounded power of x, which magnifies that rounding.
    ulps = 8 + 2 * np.abs(_gelu_gate(np.clip(x, -30, 0))) * name.endswith("gelu")
    assert np.all(np.abs(value - right) <= ulps * eps * np.abs(right) + 1e3 * np.finfo(dtype).tiny)
    with jax.enable_x64():
        np.testing.assert_allclose(slope, jax.vmap(jax.grad(stock))(x.astype(float)), 0, 256 * eps)


@on_both_backends
def test_binary_cross_entropy_near_zero_and_one(implementation):
    tail = np.geomspace(1e-7, 0.5, 500)
    p = np.concatenate([tail, 1 - tail]).astype(np.float32)
    for target, right in [(1, -np.log(p.astype(float))), (0, -np.log1p(-p.astype(float)))]:
        loss = jgo.binary_cross_entropy(p, np.full_like(p, target), implementation=implementation)
        np.testing.assert_allclose(loss, right, rtol=2e-6)


@on_both_backends
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
@pytest.mark.parametrize(
    "generator, partitionable", [("threefry2x32", True), ("threefry2x32", False), ("rbg", True)]
)
def test_normal_gives_jax_s_numbers(dtype, generator, partitionable, implementation):
    with x64_if(dtype), jax.threefry_partitionable(partitionable):
        key = jax.random.key(2**31 - 7, impl=generator)
        ours = jgo.primitives.normal(key, (3, 700), dtype, implementation=implementation)
        assert ours.dtype == dtype
        assert_close(ours, jax.random.normal(key, (3, 700), dtype))


@on_both_backends
@pytest.mark.parametrize("length", [1, 2_000_003 if HAS_GPU else 70_003])
def test_the_shortest_and_longest_rows(length, implementation):
    x = np.random.default_rng(0).standard_normal((2, length), np.float32)
    right = scipy.special.softmax(x.astype(float), 1)
    assert_close(jgo.softmax(x, implementation=implementation), right)
    loss = jgo.cross_entropy(x, np.int32([0, length - 1]), implementation=implementation)
    assert_close(loss, -np.log(right[[0, 1], [0, -1]]))


@needs_gpu
@pytest.mark.parametrize(
    "function, shape, ids",
    [
        (
            partial(jgo.cross_entropy, reduction="mean"),
            (2048, 50_257),
            data.table_ids(2048, 50_257),
        ),
        (lambda x, _: jgo.softmax(x), (512, 131_072), np.int32(0)),
        (partial(jgo.segment_sum, num_segments=5000), (10**6, 24), data.table_ids(10**6, 5000)),
        (jgo.embedding_bag, (5000, 64), data.table_ids(10**6, 5000).reshape(-1, 50)),
        (
            partial(jgo.max_unpool, output_shape=(99,)),
            (64, 1000, 8),
            data.table_ids(512_000, 99).reshape(64, 1000, 8),
        ),
        (lambda x, _: jgo.group_norm(x.astype(jnp.bfloat16), 32), (2, 24, 24, 320), np.int32(0)),
    ],
    ids=["cross_entropy", "softmax", "segment_sum", "embedding_bag", "max_unpool", "group_norm"],
)
def test_the_same_bits_on_a_full_gpu(function, shape, ids):
    x = jax.random.normal(jax.random.key(0), shape)
    first = run(function, x, ids, implementation="triton")
    rtol = 1e-3 if first[0].dtype == jnp.float32 else 2e-2
    assert_close(first, run(function, x, ids, implementation="xla"), rtol)
    for _ in range(3):
        again = run(function, x, ids, implementation="triton")
        assert jax.tree.all(jax.tree.map(jnp.array_equal, first, again))
