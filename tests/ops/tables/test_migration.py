"""A state's life: drawn, described, stored, read out and migrated, on any mesh."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops.tables import Collection, Feature, Table
from tests import table_oracles as oracles
from tests.ops.tables.support import AUTO, EXPLICIT, assert_same_bits, h100s, on_mesh
from tests.support import ROOT, needs_compiler, needs_devices, some

KEY = jax.random.key(0)


def of_tables(tables, optimizer=None, stripes=12):
    return Collection(tables, {name: Feature(name) for name in tables}, optimizer, stripes)


def random_step(tables, seed):
    rng = np.random.default_rng(seed)
    batch = {name: rng.integers(0, table.rows, 30) for name, table in tables.items()}
    return batch, {k: rng.standard_normal((30, t.width), np.float32) for k, t in tables.items()}


def random_arrays(tables):
    rng = np.random.default_rng(0)
    return {k: rng.standard_normal((t.rows, t.width), np.float32) for k, t in tables.items()}


def test_equal_collections_share_their_programs_and_others_do_not():
    def change(rate, combiner="sum"):
        tables, features = {"t": Table(4, 1)}, {"f": Feature("t", combiner)}
        collection = Collection(tables, features, jgo.tables.sgd(rate), stripes=1)
        state = collection.from_arrays({"t": np.zeros((4, 1))})
        state = collection.update(state, {"f": np.int32([[0, 1]])}, {"f": np.float32([[-1]])})
        return collection.to_arrays(state)["t"][0, 0]

    assert change(0.5) == 0.5
    with jax.no_tracing():
        again = change(0.5)
    assert (again, change(0.5, "mean"), change(2.0)) == (0.5, 0.25, 2)


def test_a_new_collection_calls_its_init_again():
    def init(_key, shape, dtype):
        return np.full(shape, pretrained, dtype)

    for pretrained in (1, 2):
        tables, features = {"t": Table(4, 1, init=init)}, {"f": Feature("t")}
        collection = Collection(tables, features, jgo.tables.sgd(1), stripes=1)
        assert (collection.to_arrays(collection.init(jax.random.key(0)))["t"] == pretrained).all()


@needs_devices
@pytest.mark.parametrize(
    "mesh", some([[(4,), AUTO], [()], [(3,), EXPLICIT], [(2, 2), EXPLICIT, AUTO]], 2)
)
def test_training_goes_on_through_a_migration(mesh):
    """One table grows, two swap names, one goes, one comes, and one gets another optimiser."""
    adam, adagrad = jgo.tables.rowwise_adam(0.1), jgo.tables.adagrad(0.2, initial_accumulator=0.5)
    before = {name: Table(rows, 4) for name, rows in zip("abcde", [13, 7, 7, 5, 9])}
    after = {"a": Table(40, 4), "b": before["c"], "c": before["b"], "aa": Table(3, 4)}
    after["e"] = Table(9, 4, optimizer=adagrad)
    old, new = of_tables(before, adam), of_tables(after, adam, stripes=24)
    arrays, first, second = random_arrays(before), random_step(before, 1), random_step(after, 2)
    with on_mesh(*mesh):
        state = old.update(old.from_arrays(arrays), *first)
        state = new.migrate(state, old, renamed={"b": "c", "c": "b", "d": None}, key=KEY)
        found, drawn = (new.to_arrays(s) for s in (new.update(state, *second), new.init(KEY)))
        for array in jax.tree.leaves(state["buffers"]):
            assert array.sharding.is_fully_replicated == (mesh == [()])
    assert state["step"] == 1

    def trained(table, steps, *settings, **more):
        steps = [({"f": ids[name]}, {"f": gradients[name]}) for (ids, gradients), name in steps]
        return oracles.train({"f": Feature("t")}, {"t": table}, steps, *settings, **more)["t"]

    nothing = {"": np.zeros(0, int)}, {"": np.zeros((0, 4))}
    arrays |= {"a": np.vstack([arrays["a"], np.asarray(drawn["a"])[13:]]), "": drawn["aa"]}
    for name, source in {"a": "a", "b": "c", "c": "b", "aa": ""}.items():
        steps = [(first if source else nothing, source), (second, name)]
        assert_close(found[name], trained(arrays[source], steps, "rowwise_adam", 0.1))
    halfway = trained(arrays["e"], [(first, "e")], "rowwise_adam", 0.1)
    assert_close(found["e"], trained(halfway, [(second, "e")], "adagrad", 0.2, accumulator=0.5))


def test_a_migration_and_its_inverse_keep_every_bit():
    own = jgo.tables.adam(0.1)
    tables = {"a": Table(5, 2, jnp.bfloat16), "b": Table(6, 2, optimizer=own), "c": Table(3, 1)}
    old = of_tables(tables, jgo.tables.rowwise_adagrad(0.1))
    new = of_tables(tables | {"a": Table(5, 2)}, jgo.tables.rowwise_adagrad(0.5))
    state = old.update(old.init(KEY), *random_step(tables, 0))
    moved = new.migrate(state, old)
    assert_same_bits(old.migrate(moved, new), state)
    jax.tree.map(lambda array: array.delete(), moved)  # as donating it would
    assert np.isfinite(old.to_arrays(state)["c"]).all() and state["step"] == 1


@needs_devices
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_tables_go_in_and_out_whether_or_not_the_devices_divide_them(kind):
    tables = {"rows": Table(1500, 6), "columns": Table(1101, 8), "neither": Table(1001, 6)}
    collection, arrays = of_tables(tables), random_arrays(tables)
    arrays["rows"][0] = [-np.inf, np.inf, np.nan, 0, 1, 2]
    right = collection.from_arrays(arrays)
    decoded = collection.to_arrays(collection.quantize(right), ["columns"])
    with on_mesh((4,), kind):
        state = collection.from_arrays(arrays)
        found = collection.to_arrays(state)
        assert_same_bits(collection.from_arrays(found | {"rows": arrays["rows"]}), right)
        assert_close(collection.to_arrays(collection.quantize(state), ["columns"]), decoded)
    assert_same_bits(found, arrays)
    shards = [array.addressable_shards[0].data.shape for array in found.values()]
    assert shards == [(375, 6), (1101, 2), (1001, 6)]


@needs_devices
def test_a_table_s_own_initialiser_sees_its_shape_on_any_mesh():
    tables = {"a": Table(7, 4), "b": Table(9, 4), "c": Table(200, 4), "d": Table(200, 4)}
    inits = dict.fromkeys("cd", jax.nn.initializers.lecun_uniform())
    inits["b"] = lambda _, shape, dtype: jnp.eye(*shape, dtype=dtype)
    collection = of_tables(
        {k: dataclasses.replace(t, init=inits.get(k)) for k, t in tables.items()}
    )
    state, plain = collection.init(KEY), of_tables(tables)
    with on_mesh((4,), EXPLICIT):
        assert_same_bits(collection.init(KEY), state)
    found = collection.to_arrays(state)
    assert_same_bits(found["a"], plain.to_arrays(plain.init(KEY), ["a"])["a"])
    assert_close(found["b"], np.eye(9, 4))
    assert 0.99 < np.abs(found["c"]).max() / np.sqrt(3 / 200) <= 1
    assert abs(np.corrcoef(found["c"].ravel(), found["d"].ravel())[0, 1]) < 0.15


@needs_compiler
@pytest.mark.parametrize("rows", some([200_000_001, 200_000_000], 2))
def test_no_h100_holds_much_more_than_its_shard(rows):
    optimizer, shard = jgo.tables.rowwise_adagrad(0.1), rows * 128 * 4 / 8
    old = of_tables({"t": Table(rows, 128)}, optimizer, 768)
    grown = Table(rows + 1000, 128, init=jax.nn.initializers.normal())
    new, mesh = of_tables({"t": grown}, optimizer, 768), h100s(8)
    with jax.set_mesh(mesh):
        state, spec = old.abstract_state(), P(None, "x") if rows % 8 else P("x")
        table = jax.ShapeDtypeStruct(
            (rows, 128), np.float32, sharding=jax.NamedSharding(mesh, spec)
        )
        for function, given, shards in [
            (old.to_arrays, state, 0.1),
            (old.from_arrays, {"t": table}, 0.1),
            (lambda state: new.migrate(state, old, key=jax.random.key(0)), state, 1.1),
        ]:
            memory = jax.jit(function).lower(given).compile().memory_analysis()
            assert memory.temp_size_in_bytes <= shards * shard
            assert memory.output_size_in_bytes <= 1.01 * shard


MIXED = Collection(
    tables={
        "item": Table(20, 4),
        "tag": Table(5, 4, optimizer=jgo.tables.adam(optax.constant_schedule(0.1))),
        "user": Table(7, 4, optimizer=jgo.tables.adagrad(0.3, initial_accumulator=0.25)),
        "word": Table(3, 4, optimizer=jgo.tables.sgd(0.0), trainable=False),
    },
    features={name: Feature(name, "mean", -1) for name in ("item", "tag", "user", "word")},
    optimizer=jgo.tables.rowwise_adagrad(0.2, weight_decay=0.5),
    stripes=4,
)
FIXTURE = ROOT / "tests" / "fixtures" / "collection_v1_mixed"


def test_a_described_state_with_mixed_optimisers_opens_and_trains_on():
    """It is `MIXED.from_arrays(random_arrays(...))` after step 0. Never write it again."""
    text = (FIXTURE / "collection.json").read_text()
    collection = Collection.from_json(text, {"tag": MIXED.tables["tag"].optimizer})
    assert dataclasses.astuple(collection)[:4] == dataclasses.astuple(MIXED)[:4]
    assert Collection.from_json(text).to_json() == MIXED.to_json()
    state = ocp.StandardCheckpointer().restore(FIXTURE / "state", collection.abstract_state())
    steps = [random_step(MIXED.tables, seed) for seed in range(2)]
    found = collection.to_arrays(collection.update(state, *steps[1]))
    settings = {
        "item": ("rowwise_adagrad", 0.2, 0.5),
        "tag": ("adam", 0.1),
        "user": ("adagrad", 0.3, 0, np.inf, 0.25),
        "word": ("sgd", 0),
    }
    for name, own in settings.items():
        right = oracles.train(MIXED.features, random_arrays(MIXED.tables), steps, *own)
        assert_close(found[name], right[name])


def test_a_quantised_state_is_restored_from_its_description(tmp_path):
    state = MIXED.quantize(MIXED.from_arrays(random_arrays(MIXED.tables)), bits=4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        wanted = Collection.from_json(MIXED.to_json()).abstract_state(bits=4)
        assert_same_bits(checkpointer.restore(tmp_path / "state", wanted), state)
