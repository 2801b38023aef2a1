"""Row-sparse steps equal dense ones, and cost what their batch costs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from tests.support import on_every_implementation

rng = np.random.default_rng(0)
TABLE, BAGS = rng.standard_normal((50, 6), np.float32), rng.integers(0, 30, (9, 4), np.int32)


def sparse_gradient(table, bags):
    rows = jgo.sparse.select(table, bags, ignore_index=5)
    bag = lambda values: jgo.embedding_bag(values, rows.indices, ignore_index=-1)  # noqa: E731
    return rows, jax.grad(lambda values: jnp.sin(bag(values)).sum())(rows.values)


def dense_gradient(table):
    return jax.grad(lambda t: jnp.sin((t[BAGS] * (BAGS != 5)[..., None]).sum(1)).sum())(table)


@on_every_implementation
def test_sgd_is_optax_s(implementation):
    table, optimiser = jnp.asarray(TABLE), optax.sgd(0.1)
    expected = table + optimiser.update(dense_gradient(table), optimiser.init(table))[0]
    with jgo.use_implementation(implementation):
        assert_close(jgo.sparse.sgd(table, *sparse_gradient(table, BAGS), 0.1), expected)
    np.testing.assert_array_equal(table, TABLE)


@on_every_implementation
def test_row_wise_adagrad(implementation):
    ours = dense = jnp.asarray(TABLE), jnp.zeros(len(TABLE))
    for _ in range(3):
        with jgo.use_implementation(implementation):
            ours = jgo.sparse.adagrad(*ours, *sparse_gradient(ours[0], BAGS), 0.1, eps=1e-3)
        gradient = dense_gradient(dense[0])
        total = dense[1] + (gradient**2).mean(1)
        dense = dense[0] - 0.1 * gradient / (jnp.sqrt(total)[:, None] + 1e-3), total
    assert_close(ours, dense, 1e-4)


@on_every_implementation
def test_a_bad_index_spoils_its_bag_and_writes_nowhere(implementation):
    with jgo.use_implementation(implementation):
        rows = jgo.sparse.select(TABLE, [[0, 50], [-1, 0], [0, 0]])
        assert np.isnan(jgo.embedding_bag(rows.values, rows.indices)[:, 0]).tolist() == [
            True,
            True,
            False,
        ]
        updated = jgo.sparse.sgd(TABLE, rows, jnp.ones_like(rows.values), 1.0)
    assert_close(updated, TABLE - (np.arange(50) == 0)[:, None])


def test_a_step_on_100_million_rows_allocates_only_for_its_batch():
    def step(table, accumulator, bags):
        return jgo.sparse.adagrad(table, accumulator, *sparse_gradient(table, bags), 0.1)

    types = [((10**8, 16), np.float32), ((10**8,), np.float32), ((1024, 8), np.int32)]
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*[jax.ShapeDtypeStruct(*t) for t in types])
    memory = program.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**7
    assert memory.alias_size_in_bytes >= 10**8 * 17 * 4
