"""Bad gradients, skipping, clipping, frozen tables, own optimisers and shared negatives."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpuops as jgo
from benchmarks import hlo, static
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops.tables import Bags, Collection, Feature, Table
from tests import table_oracles as oracles
from tests.ops.tables.support import (
    AUTO,
    EXPLICIT,
    SMALL,
    assert_same_bits,
    gradients_for,
    on_mesh,
    split,
    step_for_h100s,
)
from tests.support import ROOT, needs_compiler, needs_devices, needs_triton, on_both_backends, some

KINDS = ["rowwise_adam", "adagrad", "sgd", "adam", "rowwise_adagrad"]


@on_both_backends
@pytest.mark.parametrize("kind", some(KINDS, 3))
def test_one_bad_cell_leaves_its_row_and_moments_alone(kind, implementation):
    """Row 1 has uses in several programs, and the last two rows overflow in a sum and a square."""
    rng, optimizer = np.random.default_rng(0), getattr(jgo.tables, kind)(0.1, weight_decay=0.5)
    collection = Collection({"t": Table(60, 130)}, {"f": Feature("t")}, optimizer, 4)
    arrays = {"t": rng.standard_normal((60, 130), np.float32)}
    batch = {"f": np.int32([0, *[1] * 20, 2, 3, 4, 4, 5, 6])}
    good = rng.standard_normal((27, 130), np.float32)
    bad = good.copy()
    bad[9, 129], bad[21, 0], bad[23:25, 7], bad[25, 64] = np.nan, -np.inf, 3e38, 1e20
    state = collection.from_arrays(arrays)
    with jgo.extend.tuning(SMALL):
        for gradient in (good, bad, good):
            state = collection.update(state, batch, {"f": gradient}, implementation=implementation)
    bad[23:26] = np.nan
    steps = [(batch, {"f": gradient}) for gradient in (good, bad, good)]
    right = oracles.train(collection.features, arrays, steps, kind, 0.1, 0.5)
    assert_close(collection.to_arrays(state), right)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(state))


def test_one_bad_id_under_an_in_batch_softmax_spoils_no_row():
    tables = {"user": Table(20, 4), "item": Table(30, 4)}
    collection = Collection(tables, {k: Feature(k) for k in tables}, jgo.tables.adam(0.1), 4)

    @jax.jit
    def step(state, batch):
        def loss(pooled):
            logits = pooled["user"] @ pooled["item"].T
            return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(8)).mean()

        value, gradients = jax.value_and_grad(loss)(collection.lookup(state, batch))
        skipped = collection.update(state, batch, gradients, skip=~jnp.isfinite(value))
        return collection.update(state, batch, gradients), skipped

    state, skipped = step(collection.init(jax.random.key(0)), dict.fromkeys(tables, np.arange(8)))
    assert_same_bits(skipped, state)
    after, skipped = step(state, {"user": np.arange(8), "item": np.arange(23, 31)})
    assert_same_bits(after["buffers"], state["buffers"])
    assert_same_bits(skipped, state)
    assert after["step"] == 2


@on_both_backends
def test_a_skipped_step_changes_nothing(implementation):
    optimizer = jgo.tables.adam(0.1, weight_decay=0.5)
    collection = Collection({"t": Table(3, 4, jnp.bfloat16)}, {"f": Feature("t")}, optimizer, 2)
    state = collection.from_arrays({"t": np.ones((3, 4))})

    @jax.jit
    def step(skip, max_norm):
        options = dict(skip=skip, max_norm=max_norm, implementation=implementation)
        return collection.update(state, {"f": np.arange(9) % 3}, {"f": np.ones((9, 4))}, **options)

    for skip, max_norm in [(True, 1.0), (False, -1.0), (False, np.nan)]:
        assert_same_bits(step(skip, max_norm), state)
    after = step(False, np.inf)
    assert after["step"] == 1
    assert_close(collection.to_arrays(after)["t"], np.full((3, 4), 0.85))


def random_problem(seed):
    """Tables in one buffer with their own optimisers, and features of several batch sizes."""
    rng = np.random.default_rng(seed)
    width, tables, settings = [3, 8, 40, 130][seed % 4], {}, {}
    for i, kind in enumerate([*rng.permutation(KINDS), rng.choice(KINDS)]):
        rate, start = rng.uniform(0.1, 0.5), 0.3 * ("adagrad" in kind)
        own = {"initial_accumulator": start} if start else {}
        optimizer = getattr(jgo.tables, kind)(rate, weight_decay=0.1 * i, **own)
        settings[f"t{i}"] = dict(name=kind, rate=rate, decay=0.1 * i, accumulator=start)
        tables[f"t{i}"] = Table(int(rng.integers(1, 50)), width, optimizer=optimizer)
    default = tables["t0"].optimizer
    tables["t0"] = dataclasses.replace(tables["t0"], optimizer=None)
    tables["t5"] = dataclasses.replace(tables["t5"], trainable=False)
    settings["t5"]["rate"] = 0
    features, batch = {}, {}
    for i, table in enumerate([*tables, "t1"]):
        features[f"f{i}"] = Feature(table, rng.choice(["sum", "mean", None]), ignore_index=-1)
        size = [4, 7][i % 3 == 0]
        ids = rng.integers(-1, tables[table].rows, (size, 3))
        lengths = rng.multinomial(ids.size - 1, np.ones(size) / size)
        batch[f"f{i}"] = Bags(ids.ravel(), lengths) if i in (1, 3) else ids
    arrays = {k: rng.standard_normal((t.rows, width), np.float32) for k, t in tables.items()}
    return Collection(tables, features, default, 12), arrays, batch, settings


def check_random_problem(seed, parts=None):
    collection, arrays, batch, settings = random_problem(seed)
    max_norm = [1.5, None][seed % 2]
    right = oracles.lookup(collection.features, arrays, batch)
    steps = [(batch, jax.tree.map(np.float32, gradients_for(right, i))) for i in range(2)]
    steps[0][1]["f2"][1] = np.nan

    @jax.jit
    def step(state, batch, gradients):
        del gradients["f5"]  # of the frozen table
        after = collection.update(state, batch, gradients, max_norm=max_norm)
        return collection.lookup(state, batch), after

    given = split(batch, parts) if parts else batch
    pooled, state = step(collection.from_arrays(arrays), given, steps[0][1])
    assert_close(pooled, right)
    after = collection.to_arrays(step(state, given, steps[1][1])[1])
    for name, own in settings.items():
        trained = oracles.train(
            collection.features, arrays, steps, **own, max_norm=max_norm or np.inf
        )
        assert_close(after[name], trained[name])


@on_both_backends
@pytest.mark.parametrize("seed", some(range(4), 4))
def test_random_tables_with_their_own_optimisers(seed, implementation):
    with jgo.use_implementation(implementation), jgo.extend.tuning({"update.chunk": 16}):
        check_random_problem(seed)


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize(
    "implementation, mesh",
    some([(None, [(2, 2), EXPLICIT, EXPLICIT]), ("interpret", [(3,), AUTO])], 2),
)
def test_so_they_train_on_a_mesh(implementation, mesh):
    with on_mesh(*mesh), jgo.use_implementation(implementation):
        check_random_problem(4, parts=mesh[0][0])


def test_a_table_s_schedule_accumulator_and_clipping_are_optax_s():
    schedule, table = optax.linear_schedule(0.3, 0.01, 3), np.float32([[1, -2, 3]])
    own = jgo.tables.adagrad(schedule, eps=0, initial_accumulator=0.1)
    tables = {"a": Table(1, 3), "b": Table(1, 3, optimizer=own)}
    collection = Collection(tables, {k: Feature(k) for k in tables}, jgo.tables.adagrad(1.0), 2)
    theirs = optax.chain(optax.clip_by_global_norm(2.0), optax.adagrad(schedule, 0.1, eps=0))
    state, moments = collection.from_arrays(dict.fromkeys(tables, table)), theirs.init(table)
    for scale in (0.1, 2, 0.3):
        gradients, batch = (
            dict.fromkeys(tables, scale * table),
            dict.fromkeys(tables, np.int32([0])),
        )
        state = collection.update(state, batch, gradients, max_norm=2.0)
        step, moments = theirs.update(gradients["b"], moments)
        table = np.asarray(table + step)
    assert_close(collection.to_arrays(state, ["b"]), {"b": table})


def test_adam_on_a_small_table_costs_a_large_one_nothing():
    tables = {"large": Table(10**8, 64), "small": Table(1000, 64, optimizer=jgo.tables.adam(0.1))}
    collection = Collection(tables, {"f": Feature("small")}, jgo.tables.rowwise_adagrad(0.1))
    floats = sum(array.size for array in jax.tree.leaves(collection.abstract_state()))
    assert floats < 1.001 * 10**8 * 65


def test_a_float16_table_s_small_gradients_survive():
    collection = Collection(
        {"t": Table(4, 2, jnp.float16)}, {"f": Feature("t")}, jgo.tables.adagrad(0.5, 0), 2
    )
    state, batch = collection.from_arrays({"t": np.ones((4, 2))}), {"f": np.int32([1])}
    pooled = collection.lookup(state, batch)
    gradients = jax.grad(lambda pooled: 1e-9 * jnp.float32(pooled["f"]).sum())(pooled)
    after = collection.to_arrays(collection.update(state, batch, gradients))["t"]
    assert_close(after[:, 0], np.float32([1, 0.5, 1, 1]))
    for stored in (state, collection.quantize(state)):
        for dtype in (jnp.float16, jnp.bfloat16):
            found = collection.lookup(stored, batch, dtype=dtype)["f"]
            assert found.dtype == dtype and (found == 1).all()


def test_a_wider_result_is_not_rounded_to_the_table_s_dtype():
    collection = Collection({"t": Table(2, 1, jnp.bfloat16)}, {"f": Feature("t")}, stripes=1)
    state = collection.from_arrays({"t": np.float32([[256], [1]])})
    assert collection.lookup(state, {"f": np.int32([[0, 1]])}, dtype=jnp.float32)["f"] == 257


def test_the_manual_s_recipes():
    """The first block is the manual's opening example."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tables.md").read_text(), re.DOTALL)
    opening, recipes = {}, {}
    exec(blocks[0], opening)
    exec(blocks[1], recipes)
    assert opening["served"]["user"].shape == (2, 64)
    collection, batch = recipes["collection"], {"seen": recipes["ids"].ravel()}
    arrays = collection.to_arrays(collection.init(jax.random.key(0)))
    pooled = oracles.lookup(collection.features, arrays, batch)["seen"]
    steps = [(batch, {"seen": 2 * pooled / pooled.size})]
    right = oracles.train(collection.features, arrays, steps, "adagrad", 0.1)
    assert_close(collection.to_arrays(recipes["state"]), right)
    counts = np.bincount(recipes["rows_of_integers"](np.arange(100_000) * 1000 << 32))
    assert len(counts) == 1000 and 60 < counts.min() < counts.max() < 140


def large_tables(has_options):
    own = dict(optimizer=jgo.tables.adam(0.1)) if has_options else {}
    tables = {
        "frozen": Table(10**6, 128, jnp.bfloat16, trainable=not has_options),
        "item": Table(10**8, 128, jnp.bfloat16),
        "user": Table(10**6, 128, jnp.bfloat16, **own),
    }
    features = {name: Feature(name) for name in tables} | {"negatives": Feature("item")}
    return Collection(tables, features, jgo.tables.rowwise_adagrad(0.1))


def guarded_step(collection, state, batch):
    gradients = jax.lax.optimization_barrier(collection.lookup(state, batch))
    return collection.update(state, batch, gradients, skip=state["step"] % 7 == 0, max_norm=1.0)


@pytest.mark.slow
@needs_compiler
def test_the_options_cost_no_copy_exchange_sort_or_kernel():
    def plain_step(collection, state, batch):
        gradients = jax.lax.optimization_barrier(collection.lookup(state, batch))
        return collection.update(state, batch, gradients)

    shapes = [lambda ids: ids((8192, 4))] * 4
    plain = step_for_h100s(large_tables(False), 8, shapes, plain_step)
    negatives = [lambda ids: ids((2048, 16))]
    ours = step_for_h100s(large_tables(True), 8, shapes[:3] + negatives, guarded_step)

    def costs(program):
        kernels = [name for name, _ in static.kernels(program)].count("triton")
        exchanged = sum(size for _, size in static.collectives(program))
        return np.array([kernels, hlo.sorts(program), exchanged])

    assert (costs(ours) <= costs(plain)).all()
    assert ours.memory_analysis().temp_size_in_bytes < 5e7  # and a device's rows take 3.3e9


@needs_triton
def test_mixed_optimisers_keep_wide_accesses_and_no_barrier():
    collection = large_tables(True)
    batch = dict.fromkeys(collection.features, jax.ShapeDtypeStruct((8192, 32), np.int32))
    records = compiling.launches(
        lambda *args: guarded_step(collection, *args), collection.abstract_state(), batch
    )
    kernel = compiling.compile_kernel(
        next(r for r in records if r.kernel.__name__ == "update_rows"), 90
    )
    loop = re.search(r"^(\$L__BB\w+):.*bra(\.uni)?\s+\1;", kernel.ptx, re.MULTILINE | re.DOTALL)[0]
    assert "ld.global" in loop and not re.search(r"\.shared|bar\.", loop)
    assert kernel.widest("ld") == kernel.widest("st") == 16 and not kernel.spilled_bytes
