"""A collection on meshes, in checkpoints, across processes, and compiled for H100s."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxgpuops as jgo
from benchmarks import hlo, static
from benchmarks.workloads import recommenders
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, cotangent_for
from jaxgpuops.tables import Bags, Collection, Feature, Table
from tests import table_oracles as oracles
from tests.ops.tables.support import (
    AUTO,
    EXPLICIT,
    assert_same_bits,
    on_mesh,
    split,
    step_for_h100s,
)
from tests.support import ROOT, SMALL_BLOCKS, needs_compiler, needs_devices, needs_gpu, needs_triton
from tests.table_oracles import FEATURES, TABLES, tables_and_batch


@needs_devices
@pytest.mark.parametrize(
    "shape, axis_types",
    [((4,), [AUTO]), ((3,), [EXPLICIT]), ((2, 2), [EXPLICIT] * 2), ((2, 2), [EXPLICIT, AUTO])],
)
def test_a_step_on_a_mesh(shape, axis_types):
    arrays, batch = tables_and_batch()
    collection = Collection(TABLES, FEATURES, jgo.tables.rowwise_adam(0.1), stripes=12)

    @jax.jit(donate_argnums=0)
    def step(state, batch):
        pooled = collection.lookup(state, batch)
        return pooled, collection.update(state, batch, pooled)

    with on_mesh(shape, *axis_types):
        pooled, state = step(collection.from_arrays(arrays), split(batch, shape[0]))
        after = collection.to_arrays(state)
        served = collection.lookup(collection.quantize(state), split(batch, shape[0]))
    parts = np.prod([size for size, kind in zip(shape, axis_types) if kind == axis_types[0]])
    for array in jax.tree.leaves(state["buffers"]):
        assert len(array.addressable_shards[0].data) * parts == len(array)
    assert pooled["seen"].sharding.is_fully_replicated == (shape == (3,))
    expected = oracles.lookup(FEATURES, arrays, batch)
    assert_close(pooled, expected)
    assert_close(after, oracles.train(FEATURES, arrays, [(batch, expected)], "rowwise_adam", 0.1))
    assert_close(served, oracles.lookup(FEATURES, after, batch), 0.03)


@needs_devices
def test_one_busy_table_is_spread_over_the_devices():
    tables = {"busy": Table(64, 1), "large": Table(100_000, 1)}
    collection = Collection(tables, {"f": Feature("busy")})
    with on_mesh((4,), AUTO):
        state = collection.from_arrays({"busy": jnp.ones((64, 1)), "large": np.zeros((100_000, 1))})
    [rows] = jax.tree.leaves(state["buffers"])
    assert all(14 <= np.sum(np.asarray(shard.data)) <= 18 for shard in rows.addressable_shards)


@pytest.mark.slow
@needs_devices
def test_a_small_table_with_many_uses_steps_alike_on_any_mesh():
    rng, features = np.random.default_rng(0), {"f": Feature("t", "mean", ignore_index=-1)}
    collection = Collection({"t": Table(9, 24)}, features, jgo.tables.adagrad(0.1), stripes=12)
    arrays = {"t": rng.standard_normal((9, 24), np.float32)}
    ids = np.where(rng.random((6000, 8)) < 0.7, 7, rng.integers(-1, 6, (6000, 8)))
    steps = [({"f": ids}, {"f": rng.random((6000, 24), np.float32)})] * 2
    update = jax.jit(collection.update, compiler_options={"xla_backend_extra_options": ""})
    found = []
    for mesh in ([(4,), AUTO], [(3,), AUTO], [(2,), EXPLICIT], [()]):
        with on_mesh(*mesh):
            state = collection.from_arrays(arrays)
            assert "stablehlo.sort" not in update.lower(state, *steps[0]).as_text()
            found.append(functools.reduce(lambda state, step: update(state, *step), steps, state))
            assert_same_bits(found[-1], found[0])
    assert_close(
        collection.to_arrays(found[-1]), oracles.train(features, arrays, steps, "adagrad", 0.1)
    )


STORED = Collection(
    tables={
        "item": Table(20, 4, jnp.bfloat16),
        "user": Table(7, 4, jnp.bfloat16),
        "tag": Table(5, 2),
    },
    features={"a": Feature("item", "mean"), "b": Feature("user"), "c": Feature("tag")},
    optimizer=jgo.tables.rowwise_adam(0.1),
)
FIXTURE = ROOT / "tests" / "fixtures" / "collection_v1"


def stored_step(number):
    rng = np.random.default_rng(number)
    batch = {name: rng.integers(0, 5, (12, 3)) for name in "abc"}
    widths = dict(a=4, b=4, c=2)
    return batch, {k: rng.standard_normal((12, n), np.float32) for k, n in widths.items()}


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize("implementation", [None, pytest.param("interpret", marks=needs_triton)])
def test_a_checkpoint_resumes_bit_for_bit_on_another_number_of_devices(implementation, tmp_path):
    update = jax.jit(functools.partial(STORED.update, implementation=implementation))

    def trained(state, number):
        with jgo.extend.tuning(SMALL_BLOCKS | {"update.chunk": 8}):
            return update(state, *stored_step(number))

    with ocp.StandardCheckpointer() as checkpointer:
        with on_mesh((4,), AUTO):
            initial = STORED.init(jax.random.key(0))
            state = trained(initial, 0)
            checkpointer.save(tmp_path / "state", state)
            checkpointer.wait_until_finished()
            expected = trained(state, 1)
        for mesh in ([(3,), EXPLICIT], [()]):
            with on_mesh(*mesh):
                assert_same_bits(STORED.init(jax.random.key(0)), initial)
                restored = checkpointer.restore(tmp_path / "state", STORED.abstract_state())
                assert_same_bits(trained(restored, 1), expected)


def fixture_tables():
    return {name: cotangent_for(np.zeros((t.rows, t.width))) for name, t in STORED.tables.items()}


def test_a_state_of_format_1_opens_and_trains_on():
    """It is `from_arrays(fixture_tables())` after step 0. Never write it again."""
    state = ocp.StandardCheckpointer().restore(FIXTURE, STORED.abstract_state())
    steps = [stored_step(0), stored_step(1)]
    for taken in (1, 2):
        assert state["step"] == taken
        found = STORED.to_arrays(state)
        right = oracles.train(STORED.features, fixture_tables(), steps[:taken], "rowwise_adam", 0.1)
        assert_close(found, right, rounded_like=found["item"])
        assert_close(found["tag"], right["tag"])
        state = STORED.update(state, *steps[1])


def test_the_layout_is_the_documented_one():
    state = STORED.from_arrays(fixture_tables())
    assert sorted(state["buffers"]) == ["v1_bfloat16x4_1fcb9062", "v1_float32x2_4fa818f2"]
    tall = Collection({"b": Table(900, 1), "a": Table(700, 1)}, {"f": Feature("a")})
    numbers = np.arange(1600)
    [rows] = jax.tree.leaves(
        tall.from_arrays(dict(a=numbers[:700, None], b=numbers[700:, None]))["buffers"]
    )
    np.testing.assert_array_equal(rows[numbers * 475 % 768 * 3 + numbers // 768, 0], numbers)


def dlrm_step(devices):
    collection = recommenders.dlrm(recommenders.DLRM_ROWS, jnp.bfloat16)
    shapes = [lambda ids, n=n: ids((8192 * devices, n)) for n in recommenders.DLRM_BAGS]
    return step_for_h100s(collection, devices, shapes)


@pytest.mark.slow
@needs_compiler
def test_dlrm_s_tables_on_one_h100():
    program = dlrm_step(1)
    assert len(static.kernels(program)) <= 24
    assert hlo.sorts(program) == 1
    assert program.memory_analysis().temp_size_in_bytes <= 0.4e9


@pytest.mark.slow
@needs_compiler
def test_dlrm_s_tables_on_eight_h100s():
    program = dlrm_step(8)
    assert sum(size for _, size in static.collectives(program)) <= 1.4e9
    assert program.memory_analysis().temp_size_in_bytes <= 2.5e9


@pytest.mark.slow
@needs_compiler
def test_launches_do_not_grow_with_ragged_features():
    def launches(count):
        tables = {f"t{i}": Table(1000 + i, 64) for i in range(count)}
        features = {name: Feature(name, "mean") for name in tables}
        sizes = [2**15 // count + 16 * i for i in range(count)]
        shapes = [lambda ids, n=n: Bags(ids((n,)), ids((512,))) for n in sizes]
        collection = Collection(tables, features, jgo.tables.sgd(0.1))
        return len(static.kernels(step_for_h100s(collection, 1, shapes)))

    assert launches(24) <= launches(3) + 2


@needs_triton
@pytest.mark.parametrize(
    "name, dtype", [("sgd", "float32"), ("rowwise_adagrad", "bfloat16"), ("adam", "float16")]
)
def test_the_update_has_wide_offsets_and_loads_and_no_barrier(name, dtype):
    collection = recommenders.dlrm((2**25,), dtype, getattr(jgo.tables, name)(0.1))
    batch = {"00": jax.ShapeDtypeStruct((8192, 32), np.int32)}
    step = functools.partial(recommenders.step, collection)
    records = compiling.launches(step, collection.abstract_state(), batch)
    record = next(r for r in records if r.kernel.__name__ == "update_rows")
    kernel = compiling.compile_kernel(record, 90)
    assert record.constants["S"].huge and kernel.widest("ld") == kernel.widest("st") == 16
    # The workers join through shared memory, but only after the walk's loop.
    loop = re.search(r"^(\$L__BB\w+):.*bra(\.uni)?\s+\1;", kernel.ptx, re.MULTILINE | re.DOTALL)[0]
    assert "ld.global" in loop and not re.search(r"\.shared|bar\.", loop)
    assert not kernel.spilled_bytes


@needs_gpu
@pytest.mark.xdist_group("huge")
def test_a_buffer_past_32_bits():
    collection = recommenders.dlrm((2**24, 2**20), jnp.bfloat16, jgo.tables.rowwise_adagrad(1.0))
    state = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), collection.abstract_state())
    batch = {name: 2**20 - 1 - np.arange(768) for name in collection.features}
    gradients = {name: jnp.ones((768, 128), jnp.bfloat16) for name in batch}
    state = jax.jit(collection.update, donate_argnums=0)(state, batch, gradients)
    assert all((rows == -1).all() for rows in collection.lookup(state, batch).values())
    [arrays] = state["buffers"].values()
    assert arrays["rows"].sum(dtype=jnp.float32) == -2 * 768 * 128
