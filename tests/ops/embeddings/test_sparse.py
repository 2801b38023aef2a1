"""Row-sparse steps equal dense ones, and cost what their batch costs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import hlo, offline
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests.support import needs_compiler, needs_devices, on_every_implementation, some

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


@pytest.mark.parametrize("rows", [30, 3000], ids=["by marking", "by sorting"])
@pytest.mark.parametrize("size", [None, 0, 7, 40])
def test_select_is_numpy_s_unique_and_rows_beyond_its_size_are_nan(rows, size):
    table, bags = np.float32(np.arange(rows))[:, None], np.where(BAGS == 7, rows, BAGS)
    selected = jgo.sparse.select(table, bags, ignore_index=5, size=size)
    kept = np.unique(bags[(bags != 5) & (bags < rows)])[:size]
    assert len(selected.ids) == (min(rows, bags.size) if size is None else size)
    np.testing.assert_array_equal(selected.ids, [*kept, *[rows] * (len(selected.ids) - len(kept))])
    found = jgo.embedding_lookup(selected.values, selected.indices, ignore_index=-1)[..., 0]
    expected = np.where(bags == 5, 0, np.where(np.isin(bags, kept), bags, np.nan))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("rows", [4, 400], ids=["by marking", "by sorting"])
def test_a_row_that_is_named_twice_becomes_nan(rows):
    named = jgo.sparse.Rows(np.int32([3, 0, -1, 2, rows, 3, -1]), None, None)
    updated = jgo.sparse.sgd(np.zeros(rows, np.float32), named, np.ones(7, np.float32), 1.0)
    np.testing.assert_array_equal(updated, [-1, 0, -1, np.nan, *[0] * (rows - 4)])


@pytest.mark.parametrize("size", [-1, 2.0, True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="select: size="):
        jgo.sparse.select(TABLE, BAGS, size=size)


def test_a_step_on_100_million_rows_allocates_only_for_its_batch():
    def step(table, accumulator, bags):
        return jgo.sparse.adagrad(table, accumulator, *sparse_gradient(table, bags), 0.1)

    types = [((10**8, 16), np.float32), ((10**8,), np.float32), ((1024, 8), np.int32)]
    program = jax.jit(step, donate_argnums=(0, 1)).lower(*[jax.ShapeDtypeStruct(*t) for t in types])
    memory = program.compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10**7
    assert memory.alias_size_in_bytes >= 10**8 * 17 * 4


def test_an_optimiser_of_one_s_own_leaves_the_last_row_alone():
    rows = jgo.sparse.select(TABLE, [3, 3, 7, 3])
    updated = jnp.asarray(TABLE).at[rows.ids].set(rows.values + 1)
    assert_close(updated, TABLE + np.isin(np.arange(50), [3, 7])[:, None])


@on_every_implementation
def test_with_a_key_steps_under_half_a_spacing_count(implementation):
    table, gradient = jnp.ones((4, 2048), jnp.bfloat16), -jnp.ones((2, 2048))
    with jgo.use_implementation(implementation):
        step = jgo.sparse.select(table, [1, 2]), gradient, 2.0**-9
        assert (jgo.sparse.sgd(table, *step) == 1).all()
        first = jgo.sparse.sgd(table, *step, key=jax.random.key(0))
        second, _ = jgo.sparse.adagrad(table, jnp.zeros(4), *step, key=jax.random.key(1))
    for updated in (first, second):
        np.testing.assert_allclose(np.mean(updated > 1, 1), [0, 0.25, 0.25, 0], 0.12)
    assert (first != second).any()


@needs_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P(("x", "y")), jax.P("y", "x")])
def test_a_step_and_its_gradients_on_a_split_table(spec, axis_type):
    def step(table, rate, bags):
        rows, gradient = sparse_gradient(table, bags)
        return jgo.sparse.adagrad(table, jnp.ones(48), rows, gradient, rate)[0]

    args = TABLE[:48], np.float32(0.5), BAGS[:7, :3]
    expected = jax.jit(with_gradients(step))(*args)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)):
        found = jax.jit(with_gradients(step))(jax.device_put(args[0], spec), *args[1:])
    assert_close(found, expected, 1e-4)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("axis_type", some([AxisType.Auto, AxisType.Explicit], 2))
def test_no_device_holds_the_whole_batch_s_rows(axis_type):
    def step(table, accumulator, bags):
        updated = jgo.sparse.adagrad(table, accumulator, *sparse_gradient(table, bags), 0.1)
        return [array.sum() for array in updated]

    types = [((2**23, 128), np.float32), ((2**23,), np.float32), ((2**16, 64), np.int32)]
    args = [jax.ShapeDtypeStruct(*type_) for type_ in types]
    program = offline.compile_for_h100s(step, args, [jax.P("x")] * 3, axis_type)
    sizes = [array.size for i in hlo.everywhere(hlo.entry(program)) for array in i.results]
    assert max(sizes) <= 2**22 * 128 // 4  # a device's share of the table
