"""Long sequences on a mesh, whose rows and gradients go through an all-to-all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import hlo
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops.tables import Bags, Collection, Feature, Table
from tests import table_oracles as oracles
from tests.ops.tables.support import (
    AUTO,
    EXPLICIT,
    assert_same_bits,
    gradients_for,
    on_mesh,
    split,
    step_for_h100s,
)
from tests.support import needs_compiler, needs_devices, some

FEATURES = {"history": Feature("item", None, ignore_index=-1), "liked": Feature("item", "mean")}
COLLECTION = Collection({"item": Table(200, 4)}, FEATURES, jgo.tables.adagrad(0.1), stripes=12)
ARRAYS = {"item": np.random.default_rng(0).standard_normal((200, 4), np.float32)}


def batch_with(skew):
    """In a share `skew` of the places is one id. Some others are ignored, and one is bad."""
    rng = np.random.default_rng(1)
    ids = np.where(rng.random((4, 40)) < skew, 7, rng.integers(0, 200, (4, 40)))
    ids[:3, 30:], ids[1, 5] = -1, 200
    ids[3] = np.where(skew, ids[3], np.arange(40))
    history = Bags(ids, weights=rng.random((4, 40), np.float32))
    return {"history": history, "liked": rng.integers(0, 10, (4, 3))}


@pytest.mark.slow
@needs_devices
@pytest.mark.parametrize(
    "implementation, mesh",
    some([(None, [(4,), AUTO]), ("interpret", [(2, 2), EXPLICIT, EXPLICIT])], 2),
)
def test_any_skew_gives_what_one_device_does(implementation, mesh):
    @jax.jit(compiler_options={"xla_backend_extra_options": ""})
    def step(state, batch, gradients):
        with jgo.use_implementation(implementation):
            return COLLECTION.lookup(state, batch), COLLECTION.update(state, batch, gradients)

    for skew in (0, 0.2, 1):  # one for each capacity
        batch = batch_with(skew)
        right = oracles.lookup(FEATURES, ARRAYS, batch)
        gradients = jax.tree.map(lambda g: np.float32(g / 3), gradients_for(right))
        with on_mesh(*mesh):
            given = COLLECTION.from_arrays(ARRAYS), split(batch, mesh[0][0]), gradients
            pooled, state = step(*given)
            assert "all_to_all" in step.lower(*given).as_text()
        assert_close(pooled, right)
        alone = step(COLLECTION.from_arrays(ARRAYS), batch, gradients)[1]
        assert_same_bits(state, alone)
        steps = [(batch, gradients)]
        assert_close(
            COLLECTION.to_arrays(alone), oracles.train(FEATURES, ARRAYS, steps, "adagrad", 0.1)
        )


@pytest.mark.slow
@needs_devices
def test_routed_rows_have_gradients_under_vmap_and_may_be_quantised():
    collection = Collection(COLLECTION.tables, {"history": FEATURES["history"]}, stripes=12)
    ids = np.stack([batch_with(skew)["history"].indices % 200 for skew in (0, 1)])

    def loss(lookup, table):
        return jnp.sin(jax.vmap(lookup, (None, 0))(table, ids)).sum()

    def ours(table, ids):
        return collection.lookup(collection.from_arrays({"item": table}), {"history": ids})[
            "history"
        ]

    right = jax.grad(loss, 1)(lambda table, ids: table[ids], jnp.asarray(ARRAYS["item"]))
    with on_mesh((4,), AUTO):
        assert_close(jax.jit(jax.grad(loss, 1), static_argnums=0)(ours, ARRAYS["item"]), right)
        packed = collection.quantize(collection.from_arrays(ARRAYS))
        found = collection.lookup(packed, {"history": ids[0]})["history"]
    assert_close(found, ARRAYS["item"][ids[0]], 0.01)


@pytest.mark.slow
@needs_compiler
def test_sequences_on_eight_h100s_exchange_under_twice_the_least():
    tables, features = {"item": Table(10**8, 128, jnp.bfloat16)}, {"f": Feature("item", None)}
    collection = Collection(tables, features, jgo.tables.rowwise_adagrad(0.1))
    program = step_for_h100s(collection, 8, [lambda ids: ids((8 * 1024, 200))])

    def exchanged(computation):
        kinds = ("all-to-all", "all-gather", "all-reduce", "reduce-scatter")
        own = [i for i in computation if i.opcode in kinds]
        nested = [min(map(exchanged, i.called)) for i in computation if i.called and i not in own]
        return sum(max(i.bytes, sum(o.bytes for o in i.operands)) for i in own) + sum(nested)

    least = 2 * 1024 * 200 * 128 * 2  # each row one way, and its gradient back
    assert least < exchanged(hlo.entry(program)) <= 1.35 * least
    assert program.memory_analysis().temp_size_in_bytes <= 1.5e9
