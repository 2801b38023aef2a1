"""A collection's lookups and updates, against float64 NumPy and optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close, cotangent_for
from jaxgpuops.tables import Bags, Collection, Feature, Table
from tests import table_oracles as oracles
from tests.ops.tables.support import SMALL, gradients_for
from tests.support import on_both_backends, on_every_implementation, some, x64_if
from tests.table_oracles import FEATURES, TABLES, tables_and_batch

OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam", "rowwise_adam"]


def single(rows, width, optimizer, dtype=jnp.float32, **feature):
    return Collection(
        {"t": Table(rows, width, dtype)}, {"f": Feature("t", **feature)}, optimizer, 4
    )


@on_every_implementation
def test_every_kind_of_feature(implementation):
    collection, (arrays, batch) = Collection(TABLES, FEATURES, stripes=12), tables_and_batch()
    state = collection.from_arrays(arrays)
    with jgo.extend.tuning(SMALL):
        pooled = collection.lookup(state, batch, implementation=implementation)
    assert list(pooled) == list(FEATURES)
    assert_close(pooled, oracles.lookup(FEATURES, arrays, batch))
    assert_close(collection.to_arrays(state), arrays, 0)


@on_both_backends
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(name, implementation):
    optimizer = getattr(jgo.tables, name)(0.1, weight_decay=0.25)
    features = (
        FEATURES if name == "rowwise_adagrad" else {k: FEATURES[k] for k in ("seen", "title")}
    )
    collection, arrays = Collection(TABLES, features, optimizer, 12), tables_and_batch()[0]
    state, steps = collection.from_arrays(arrays), []
    for seed in (1, 2):
        batch = {k: v for k, v in tables_and_batch(seed)[1].items() if k in features}
        steps.append((batch, gradients_for(jax.eval_shape(collection.lookup, state, batch), seed)))
        with jgo.extend.tuning(SMALL):
            state = collection.update(state, *steps[-1], implementation=implementation)
    assert state["step"] == 2
    assert_close(
        collection.to_arrays(state), oracles.train(features, arrays, steps, name, 0.1, 0.25)
    )


def test_adam_on_a_schedule_is_optax_s_if_every_row_is_used():
    schedule, table = optax.linear_schedule(0.3, 0.01, 4), tables_and_batch()[0]["user"]
    collection = single(5, 8, jgo.tables.adam(schedule, 0.8, 0.9, 1e-3, weight_decay=0.1))
    theirs = optax.adamw(schedule, 0.8, 0.9, 1e-3, weight_decay=0.1)
    state, moments = collection.from_arrays({"t": table}), theirs.init(table)
    for seed in range(5):
        gradient = cotangent_for(table, seed)
        state = collection.update(state, {"f": np.arange(5)}, {"f": gradient})
        step, moments = theirs.update(gradient, moments, table)
        table = table + step
    assert_close(collection.to_arrays(state)["t"], table)


@on_both_backends
@pytest.mark.parametrize("seed", some(range(6), 3))
def test_random_collections(seed, implementation):
    rng = np.random.default_rng(seed)
    dtype = [np.float32, jnp.bfloat16, np.float16, np.float64][seed % 4]
    width, size, name = rng.choice([1, 6, 24, 130, 520]), rng.integers(1, 6), OPTIMIZERS[~seed % 5]
    tables = {f"t{i}": Table(rng.integers(1, 30), width, dtype) for i in range(3)}
    features, batch = {}, {}
    for i in range(4):
        table, combiner = rng.choice(list(tables)), ["sum", "mean", "sqrtn", None][rng.integers(4)]
        features[f"f{i}"] = Feature(str(table), combiner, ignore_index=-1)
        ids = rng.integers(-1, tables[table].rows, (size, rng.integers(0, 5)))
        lengths = rng.multinomial(ids.size, np.ones(size + 1) / (size + 1))[:size]
        batch[f"f{i}"] = ids if rng.random() < 0.5 else Bags(ids.ravel(), lengths)
    arrays = {k: rng.standard_normal((t.rows, width)).astype(dtype) for k, t in tables.items()}
    with x64_if(dtype), jgo.use_implementation(implementation):
        optimizer = getattr(jgo.tables, name)(0.5)
        collection = Collection(tables, features, optimizer, int(rng.integers(1, 9)))
        state = collection.from_arrays(arrays)
        pooled = collection.lookup(state, batch)
        assert {array.dtype for array in pooled.values()} == {
            np.dtype(dtype if dtype != np.float16 else "float32")
        }
        assert_close(pooled, oracles.lookup(features, arrays, batch))
        gradients = gradients_for(pooled)
        after = collection.to_arrays(collection.update(state, batch, gradients))
        assert_close(after, oracles.train(features, arrays, [(batch, gradients)], name, 0.5))


@on_both_backends
@pytest.mark.parametrize("stripes", [2, 16], ids=["few rows", "more rows than uses"])
def test_bad_ids_and_bounds_spoil_their_bags_and_reach_no_other_table(stripes, implementation):
    tables = {"a": Table(3, 2), "b": Table(3, 2)}
    features = {"x": Feature("a"), "y": Feature("b", "mean"), "z": Feature("b", None)}
    collection = Collection(tables, features, jgo.tables.sgd(1.0), stripes)
    state = collection.from_arrays(dict.fromkeys(tables, np.ones((3, 2))))
    batch = {
        "x": np.array([[3, 0], [2**32 + 1, 0], [0, 0]]),
        "y": Bags(np.array([-1, 0, 0, 1]), lengths=np.array([2, 1, 2])),
        "z": Bags(np.array([2, 1, 1]), offsets=np.array([0, 1, 1, 4])),
    }
    with jgo.use_implementation(implementation):
        pooled = collection.lookup(state, batch)
        state = collection.update(state, batch, jax.tree.map(jnp.ones_like, pooled))
    expected = dict(x=[np.nan, np.nan, 2], y=[np.nan, 1, np.nan], z=[1, np.nan, np.nan])
    np.testing.assert_equal({k: np.asarray(v[:, 0]) for k, v in pooled.items()}, expected)
    after = {k: v[:, 0].tolist() for k, v in collection.to_arrays(state).items()}
    assert after == dict(a=[-3, 1, 1], b=[-0.5, 1, 0])


def test_an_empty_batch_changes_no_row():
    collection = single(5, 2, jgo.tables.adam(0.1), combiner="mean")
    state = collection.init(jax.random.key(0))
    none = np.zeros(0, int)
    for ids in (
        none.reshape(0, 3),
        none.reshape(3, 0),
        Bags(none, np.zeros(3, int)),
        Bags([1], none),
    ):
        pooled = collection.lookup(state, {"f": ids})
        assert not pooled["f"].any()
        assert_close(collection.update(state, {"f": ids}, pooled)["buffers"], state["buffers"], 0)


@pytest.mark.parametrize("dtype, start, step", [("bfloat16", 1, 1e-3), ("float16", 0, 1e-8)])
def test_small_steps_add_up_in_half_precision(dtype, start, step):
    collection = single(8, 64, jgo.tables.sgd(step), dtype)
    batch, gradients = {"f": np.arange(8)}, {"f": -np.ones((8, 64), dtype)}
    state = collection.from_arrays({"t": np.full((8, 64), start)})
    state = jax.lax.fori_loop(0, 1000, lambda _, s: collection.update(s, batch, gradients), state)
    moved = (np.asarray(collection.to_arrays(state)["t"], np.float64) - start) / (1000 * step)
    assert abs(moved.mean() - 1) < 0.015  # four standard errors
    # The cells wander independently, and no farther than with true coin flips.
    assert 0.06 < moved.std() < 0.1 and moved.mean(0).std() < 0.04 and moved.mean(1).std() < 0.02


@on_both_backends
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_keeps_exact_values_and_is_the_same_on_every_backend(dtype, implementation):
    collection = single(6, 16, jgo.tables.sgd(1.0), dtype)
    special = np.resize([0, 1, -2.5, np.nan, 2.0**-20, 65280], 16)
    table = np.vstack([special, np.zeros(16), np.ones((4, 16))])
    gradient = np.float32([0, 2.0**-26, 2.0**-12, 2.0**-12, np.nan, np.inf])[:, None] * np.ones(
        16, "f"
    )
    step = collection.from_arrays({"t": table}), {"f": np.arange(6)}, {"f": gradient}
    ours, theirs = (
        np.asarray(collection.to_arrays(collection.update(*step, implementation=way))["t"], "f")
        for way in (implementation, "xla")
    )
    np.testing.assert_array_equal(ours, theirs)
    np.testing.assert_array_equal(ours[0], special)
    assert (ours[4:] == 1).all() and len(np.unique(ours[2:4])) == 2


@pytest.mark.parametrize("rows", [3, 20_000], ids=["a small table", "a large one"])
def test_a_row_with_very_many_uses_is_summed_in_float32(rows):
    collection, uses = single(rows, 4, jgo.tables.sgd(1.0), jnp.float32), 30_000
    gradient = {"f": np.full((uses, 4), 0.1, jnp.bfloat16)}
    state = collection.from_arrays({"t": np.zeros((rows, 4))})
    state = collection.update(state, {"f": np.ones(uses, int)}, gradient)
    assert_close(
        collection.to_arrays(state)["t"][1], np.full(4, -uses * float(gradient["f"][0, 0]))
    )


@pytest.mark.parametrize("chunk", [512, 16])
def test_one_row_of_a_long_table_that_takes_every_use(chunk):
    count = 2**20
    collection = single(count, 2, jgo.tables.sgd(1.0), jnp.float32)
    state = collection.from_arrays({"t": np.zeros((count, 2), np.float32)})
    batch, gradients = {"f": np.full(count, 7, np.int32)}, {"f": np.full((count, 2), 0.1, "f")}
    with jgo.extend.tuning({"update.chunk": chunk}):
        rows = collection.to_arrays(collection.update(state, batch, gradients))["t"]
    np.testing.assert_allclose(rows[7], -0.1 * count, rtol=1e-5)


def test_a_lookup_s_gradients_and_vmap():
    collection, (arrays, batch) = Collection(TABLES, FEATURES, stripes=12), tables_and_batch()
    cotangents = gradients_for(oracles.lookup(FEATURES, arrays, batch))

    def score(lookup, arrays, weights):
        pooled = lookup(arrays, batch | {"bought": batch["bought"]._replace(weights=weights)})
        return sum((pooled[name] * cotangents[name]).sum() for name in pooled)

    def ours(arrays, weights):
        return score(lambda a, b: collection.lookup(collection.from_arrays(a), b), arrays, weights)

    def theirs(weights):
        return score(lambda a, b: oracles.lookup(FEATURES, a, b), arrays, weights)

    weights = batch["bought"].weights
    by_table, by_weight = jax.jit(jax.grad(ours, (0, 1)))(arrays, weights)
    assert_close(by_table, oracles.row_gradients(FEATURES, arrays, batch, cotangents)[0])
    slopes = [(theirs(weights + h) - theirs(weights - h)) / 2e-5 for h in 1e-5 * np.eye(14)]
    assert_close(by_weight, np.array(slopes), 1e-4)
    both = np.stack([weights, weights[::-1]])
    assert_close(jax.jit(jax.vmap(ours, (None, 0)))(arrays, both), np.array([*map(theirs, both)]))


def test_init_draws_what_flax_does_and_pads_with_zeros():
    collection = Collection({"a": Table(1000, 16), "b": Table(1000, 16)}, {"f": Feature("a")})
    state = collection.init(jax.random.key(0))
    arrays = collection.to_arrays(state)
    assert_close([arrays["a"].std(), arrays["b"].std()], [0.25, 0.25], 0.01)
    assert abs(np.mean(arrays["a"] * arrays["b"])) < 0.003
    assert_close(collection.from_arrays(arrays), state, 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["sgd", "rowwise_adam"])
def test_a_step_on_100_million_rows_allocates_only_for_its_batch(name, dtype):
    collection = single(10**8, 32, getattr(jgo.tables, name)(0.1), dtype)

    def step(state, batch):
        return collection.update(state, batch, collection.lookup(state, batch))

    batch = {"f": jax.ShapeDtypeStruct((1024, 8), np.int32)}
    program = jax.jit(step, donate_argnums=0).lower(collection.abstract_state(), batch).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**7
