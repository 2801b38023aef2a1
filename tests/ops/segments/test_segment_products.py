"""The derivatives of `segment_prod`, beside those of `jnp.prod`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests import graph_oracles as oracles
from tests.support import (
    assert_right,
    needs_devices,
    on_every_implementation,
    right_answer,
    run,
)

NAN, INF = np.nan, np.inf
same = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-38)  # a CPU flushes subnormals


def of_all(x, implementation):
    return jgo.segment_prod(x, np.zeros(len(x), np.int32), 1, implementation=implementation)[0]


@on_every_implementation
def test_gradients_where_the_product_is_not_a_normal_number(implementation):
    gradient = jax.jit(jax.grad(partial(of_all, implementation=implementation)))
    for x, expected in [
        ([1e-30, 1e-10, 1], [1e-10, 1e-30, 0]),
        ([1e20, 1e20, 1], [1e20, 1e20, INF]),
        ([INF, 2, 3], [6, INF, INF]),
        ([INF, 0, 3], [0, INF, 0]),
        ([NAN, 0, 3], [0, NAN, NAN]),
    ]:
        same(gradient(np.float32(x)), expected)


@on_every_implementation
def test_the_hessian_beside_a_tiny_factor(implementation):
    x = np.float32([3e-8, 2, 3])
    hessian = jax.jit(jax.hessian(partial(of_all, implementation=implementation)))
    same(hessian(x), jax.hessian(jnp.prod)(x))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_fifth_derivative_of_five_zeros(implementation):
    def derivative(t):
        return of_all(t * np.float32([1, 2, 3, 4, 5]), implementation)

    for _ in range(5):
        derivative = jax.grad(derivative)
    assert jax.jit(derivative)(0.0) == 120 * 120


def problem(seed, rows=70, count=6):
    rng = np.random.default_rng(seed)
    ids = np.where(rng.random(rows) < 0.5, 2, rng.integers(-1, count - 1, rows)).astype(np.int32)
    x = rng.uniform(0.7, 1.4, (rows, 3)) * rng.choice([-1, 1, 0], (rows, 3), p=[0.4, 0.58, 0.02])
    return np.float32(x), ids, count


@on_every_implementation
@pytest.mark.parametrize("seed, is_sorted", [(0, False), (1, True), (2, False)])
def test_segments_that_cross_blocks_and_levels(seed, is_sorted, implementation):
    x, ids, count = problem(seed)
    ids = np.sort(ids) if is_sorted else ids
    assert_right(
        lambda x: jgo.segment_prod(x, ids, count, is_sorted),
        lambda x: oracles.segments("prod", x, ids, count),
        x,
        implementation=implementation,
        tuning={"product.block": 4 << seed},
    )


def test_a_cpu_divides_only_where_that_gives_the_reference_s_answer():
    """Factors of 1e-12 and 1e12 take products out of float32. One example of three is special."""
    rng = np.random.default_rng(0)
    ids = np.int32(rng.permutation(np.arange(-4, 60) // 4))
    x = np.float32(rng.standard_normal((3, 64, 2)))
    x[:, ids % 2 == 1] *= np.float32([1e-12, 1e12])

    @partial(jax.jit, static_argnums=1)
    def results(x, implementation):
        product = partial(jgo.segment_prod, num_segments=16, implementation=implementation)
        value, pullback = jax.vjp(jax.vmap(lambda x: product(x, ids)), x)
        return value, *pullback(jnp.ones_like(value))

    for special in [(2, 1), (0, 1), (INF, 1), (NAN, 1), (INF, 0)]:
        x[1, ids == 2, 0], x[2, ids == -1] = (*special, 3, 1), special[0]
        for found, expected in zip(results(x, "cpu"), results(x, "xla")):
            same(found, expected)


def test_the_gradient_exports_with_a_symbolic_number_of_rows():
    x, ids, count = problem(0)
    [rows] = jax.export.symbolic_shape("rows")
    types = jax.ShapeDtypeStruct((rows, 3), x.dtype), jax.ShapeDtypeStruct((rows,), ids.dtype)
    both = jax.jit(with_gradients(partial(jgo.segment_prod, num_segments=count)))
    expected = right_answer(lambda x: oracles.segments("prod", x, ids, count), x)
    assert_close(jax.export.export(both)(*types).call(x, ids), expected)


@needs_devices
def test_rows_on_several_devices():
    x, ids, count = problem(3, rows=24)
    expected = right_answer(lambda x: oracles.segments("prod", x, ids, count), x)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",))):
        placed = jax.device_put((x, ids), P("rows"))
        assert_close(run(partial(jgo.segment_prod, num_segments=count), *placed), expected)
