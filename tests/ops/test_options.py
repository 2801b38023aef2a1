"""Weights of pointwise losses, a gate in one array, and padded lookups, at their edges."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import offline, programs, static
from jaxgpuops._checks.comparing import assert_close
from tests.support import needs_compiler, on_both_backends, on_every_implementation, run

f32 = partial(np.array, dtype=np.float32)


@on_every_implementation
@pytest.mark.parametrize("loss", [jgo.squared_error, jgo.binary_cross_entropy])
def test_a_weight_of_zero_cancels_nan(loss, implementation):
    p, t = f32([0.25, np.nan, 0.5, 0.75]), f32([1, 0, np.inf, 0])
    weights, kept = f32([2, 0, 0, 2]), np.int32([0, 3])
    ours = partial(loss, reduction="mean", weights=weights, implementation=implementation)
    value, slopes = jax.value_and_grad(ours, (0, 1))(p, t)
    right, of_kept = jax.value_and_grad(lambda p, t: loss(p, t).mean(), (0, 1))(p[kept], t[kept])
    assert_close((value, slopes), (right, [jnp.zeros(4).at[kept].set(g) for g in of_kept]))


@on_both_backends
def test_a_weight_of_zero_has_a_gradient(implementation):
    def loss(weights):
        return jgo.squared_error(f32([3, 2]), f32([0, 0]), weights=weights, reduction="sum")

    with jgo.use_implementation(implementation):
        assert_close(jax.grad(loss)(f32([0, 1])), f32([9, 4]))


@on_both_backends
@pytest.mark.parametrize("weights, right", [([0, 0], 0), ([1, -1], np.nan), (3, 6.5)])
def test_the_weighted_mean_is_that_of_cross_entropy(weights, right, implementation):
    x, options = f32([3, 2]), dict(reduction="mean", implementation=implementation)
    assert_close(jgo.squared_error(x, 0 * x, weights=f32(weights), **options), f32(right))
    logits = np.stack([0 * x, np.log(np.expm1(x**2))], 1)  # whose losses are x**2 too
    assert_close(jgo.cross_entropy(logits, [0, 0], weights=f32(weights), **options), f32(right))


@on_every_implementation
def test_an_ignored_index_in_the_table_reads_nothing_and_gets_no_gradient(implementation):
    table = f32([[np.nan], [2], [3]])
    lookup = partial(jgo.embedding_lookup, indices=np.int32([0, 2, 0, 7]), ignore_index=0)
    rows, [gradient] = run(lookup, table, implementation=implementation)
    assert_close(rows[:, 0], f32([0, 3, 0, np.nan]))
    assert not gradient[:2].any() and gradient[2] != 0


@needs_compiler
def test_a_gate_in_one_array_moves_the_least_bytes():
    def both_passes(x):
        y, pullback = jax.vjp(jgo.gated, x)
        return y, pullback(y)

    x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    launched = static.kernels(offline.compile_for_h100s(both_passes, [x]))
    assert sum(size for _, size in launched) == 4 * programs.nbytes(x)
