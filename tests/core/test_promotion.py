"""NumPy arrays, Python scalars, lists and mixed dtypes behave as in jnp."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpuops as jgo
from jaxgpuops import primitives
from jaxgpuops._checks.comparing import assert_close
from tests.support import on_both_backends, right_answer, run

pytestmark = on_both_backends
VALUES = [
    3,
    2.5,
    np.array([True, False]),
    np.int8([100, -7]),
    np.uint8([200, 3]),
    np.float16([0.1, 3]),
    np.array([0.1, 9], jnp.bfloat16),
    np.float64([0.1, 5]),
]


def assert_same(ours, theirs):
    assert ours.dtype == theirs.dtype
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["add", "multiply", "divide"])
def test_pairs(name, implementation):
    for x, y in list(itertools.combinations_with_replacement(VALUES, 2))[len(name) % 2 :: 2]:
        assert_same(
            getattr(primitives, name)(x, y, implementation=implementation), getattr(jnp, name)(x, y)
        )


@pytest.mark.parametrize("name", ["abs", "exp", "square", "sum", "transpose"])
def test_single_values(name, implementation):
    for x in VALUES:
        assert_same(
            getattr(primitives, name)(x, implementation=implementation), getattr(jnp, name)(x)
        )


def test_other_ops(implementation):
    half, single = jnp.ones((2, 3), jnp.bfloat16), jnp.arange(3.0)
    with jgo.use_implementation(implementation):
        assert_same(jgo.relu(np.int32([-1, 2])), jax.nn.relu(np.int32([-1, 2])))
        assert_same(jgo.tanh(1), jnp.tanh(1))
        assert_same(jgo.elu(-half, 0.5), jax.nn.elu(-half, 0.5))
        assert_same(jgo.silu(half, bias=single), jax.nn.silu(half + single))
        assert_same(jgo.softmax([1, 2]), jax.nn.softmax(jnp.array([1.0, 2.0])))
        assert_same(jgo.squared_error(half, half > 0), jnp.zeros((2, 3)))
        assert_same(jgo.avg_pool(np.uint8([[255], [254]]), [2]), jnp.array([[254.5]]))
        assert_same(
            jgo.max_pool(np.uint8([[0], [254]]), np.array([2]), padding=1),
            np.uint8([[0], [254], [254]]),
        )
        assert_same(jgo.segment_sum(np.array([True, True]), [0, 0]), jnp.array([2]))
        assert_same(primitives.matmul(half, single), half @ single)
        assert_same(primitives.sign(np.uint8([0, 9])), np.uint8([0, 1]))
        assert_same(primitives.full(2, True), jnp.full(2, True))
        assert_same(primitives.full((2,), 7, jnp.float16), jnp.full(2, 7, jnp.float16))
        for bounds in [(5,), (0.5, 2, 0.25), (9, 0, -4), (3, 1), (0, 4, 1, jnp.bfloat16)]:
            assert_same(primitives.arange(*bounds), jnp.arange(*bounds))


IDS = np.int32([0, 2, 2, 1, 0, 2])
MIXED = {
    "bag": (lambda t, w: jgo.embedding_bag(t, IDS, weights=w), lambda t, w: w @ t[IDS]),
    "segments": (
        lambda x, w: jgo.segment_sum(x, IDS, 3, weights=w),
        lambda x, w: jax.ops.segment_sum(x * w[:, None], IDS, 3),
    ),
    "head": (
        lambda x, b: jgo.linear_cross_entropy(x, x.T, IDS, bias=b, reduction="sum"),
        lambda x, b: optax.softmax_cross_entropy_with_integer_labels(x @ x.T + b, IDS).sum(),
    ),
}


@pytest.mark.parametrize("name", MIXED)
def test_a_float32_factor_does_not_copy_a_half_precision_array(name, implementation):
    ours, oracle = MIXED[name]
    rng = np.random.default_rng(0)
    large, small = (rng.random((6, 16)) / 2).astype(jnp.bfloat16), rng.random(6, np.float32)
    value, gradients = run(ours, large, small, implementation=implementation)
    assert [a.dtype for a in (value, *gradients)] == [np.float32, jnp.bfloat16, np.float32]
    assert_close((value, gradients), right_answer(oracle, large, small), 0.03)
    assert "f32[6,16]" not in str(jax.make_jaxpr(ours)(large, small))
