"""Bad ids that make a loss NaN make its gradient NaN too, unless that result is masked."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxgpuops as jgo
from jaxgpuops import graph as ops
from jaxgpuops._checks.comparing import assert_close
from tests.support import needs_devices, on_every_implementation, on_kernels

NAN = np.nan
i32 = partial(np.array, dtype=np.int32)
X = np.random.default_rng(0).uniform(1, 2, (8, 2, 3)).astype(np.float32)
WEIGHTS = np.linspace(1, 2, 8, dtype=np.float32)
RECEIVERS = i32([0, 0, 1, 1, 2, 3, 3, -1])


def _graph(sender):
    return ops.Graph.from_edges(jnp.array([1, 2, 0, 3, sender, 5, 6, 99]), RECEIVERS, 8)


def _segments(name, x, _, fault):
    return getattr(jgo, f"segment_{name}")(x, lengths=jnp.array([3, 2, 3 + 6 * fault]))


def _indices(fault):
    return jnp.array([1, 2, 0, 3, 4 + 9 * fault, 5, 6, 6])


def _attention(x, weights, fault):
    return ops.attention(_graph(4 + 9 * fault), x, x, x, bias=jnp.stack([weights] * 2, 1))


def _unpooled(x, _, fault):
    indices = jnp.broadcast_to(jnp.array([[0], [2]]), x.shape).at[2, 1].add(9 * fault)
    return jgo.max_unpool(x, indices, (4,))


# Functions of the rows, a weight for each, and whether to plant a fault.
CALLS = {
    **{
        f"segment_{name}": partial(_segments, name)
        for name in ("mean", "prod", "std", "max", "logsumexp", "softmax")
    },
    "weighted sum": lambda x, w, fault: jgo.segment_sum(
        x, offsets=jnp.array([0, 3, 5, 8 + fault]), weights=w
    ),
    "bad segment without rows": lambda x, _, fault: jgo.segment_sum(
        x, lengths=jnp.array([3, 5, -fault])
    ),
    "lookup": lambda x, _, fault: jgo.embedding_lookup(x, _indices(fault)),
    "bag": lambda x, w, fault: jgo.embedding_bag(
        x, _indices(fault).reshape(4, 2), weights=w.reshape(4, 2)
    ),
    "max bag": lambda x, _, fault: jgo.embedding_bag(
        x, _indices(fault).reshape(4, 2), combiner="max"
    ),
    "bag past its indices": lambda x, w, fault: jgo.embedding_bag(
        x, _indices(0), lengths=jnp.array([3, 5 + fault]), weights=w
    ),
    "gather": lambda x, _, fault: ops.gather(_graph(4 + 9 * fault), x),
    "aggregate": lambda x, w, fault: ops.aggregate(_graph(4 + 9 * fault), x, weights=w),
    "aggregate max": lambda x, _, fault: ops.aggregate(_graph(4 + 9 * fault), x, reduce="max"),
    "edge_dot": lambda x, _, fault: ops.edge_dot(_graph(4 + 9 * fault), x, 2 * x),
    "attention": _attention,
    "max_unpool": _unpooled,
}


def _value_and_gradients(name, x, weights, fault, is_used):
    value, pullback = jax.vjp(lambda *floats: CALLS[name](*floats, fault), x, weights)
    return value, pullback(jnp.where(is_used, jnp.ones_like(value), 0))


@on_every_implementation
@pytest.mark.parametrize("name", CALLS)
def test_only_a_bad_result_that_is_used_gives_a_gradient_of_nan(name, implementation):
    both = jax.jit(partial(_value_and_gradients, name, X, WEIGHTS))
    with jgo.use_implementation(implementation):
        every = np.ones(jax.eval_shape(CALLS[name], X, WEIGHTS, 0).shape, bool)
        value, (dx, dweights) = both(1, every)
        is_sound = ~np.isnan(value)
        masked, expected = both(1, is_sound)[1], both(0, is_sound)[1]
        uses_weights = both(0, np.arange(every.size).reshape(every.shape) % 2 == 0)[1][1].any()
    assert 0 < is_sound.sum() < is_sound.size
    assert np.isnan(dx).any() and np.isfinite(dx).any()
    assert np.isnan(dweights).any() == uses_weights
    assert np.isfinite(expected[0]).all()
    assert_close(masked, expected)


@on_every_implementation
def test_where_the_nan_lands(implementation):
    def gradient(function, rows):
        with jgo.use_implementation(implementation):
            return jax.grad(lambda x: function(x).sum())(jnp.ones(rows))

    same = np.testing.assert_array_equal
    same(gradient(partial(jgo.segment_sum, lengths=i32([2, 9])), 5), [1, 1, NAN, NAN, NAN])
    same(gradient(partial(jgo.segment_sum, lengths=i32([3, 1])), 3), [1, 1, NAN])
    same(gradient(partial(jgo.embedding_lookup, indices=i32([0, 7, 0])), 3), [2, 0, NAN])


@on_kernels
@pytest.mark.parametrize("place", [0, 15, 29])
def test_a_fault_is_found_by_any_program(place, implementation):
    indices = np.where(np.arange(30) == place, 50, 0).astype(np.int32).reshape(-1, 2)

    def total(table, weights):
        return jgo.embedding_bag(table, indices, weights=weights).sum()

    with jgo.use_implementation(implementation), jgo.extend.tuning({"faults.tile": 2}):
        dtable, dweights = jax.grad(total, (0, 1))(jnp.ones((2, 5)), jnp.ones(indices.shape))
    np.testing.assert_array_equal(dtable, [[29] * 5, [NAN] * 5])
    np.testing.assert_array_equal(dweights, np.where(indices == 50, NAN, 5))


@needs_devices
@pytest.mark.parametrize("name", ["weighted sum", "bad segment without rows", "bag", "lookup"])
def test_a_mesh_does_not_move_the_nan(name):
    both = jax.jit(lambda x, w: _value_and_gradients(name, x, w, 1, True)[1])
    expected = both(X, WEIGHTS)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))):
        assert_close(both(jax.device_put(X, P("rows")), WEIGHTS), expected)


def test_one_example_s_fault_does_not_reach_the_weights_of_another():
    def total(weights, indices):
        return jgo.embedding_bag(X[:, 0], indices, weights=weights).sum()

    slopes = jax.vmap(jax.grad(total))(jnp.ones((2, 2)), i32([[0, 99], [1, 2]]))
    np.testing.assert_array_equal(np.isnan(slopes), [[False, True], [False, False]])
