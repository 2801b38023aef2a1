"""Exports that are serialised, with symbolic numbers of examples and of ids."""

import jax
import numpy as np
import pytest
from jax import export

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops.tables import Bags, Collection
from tests import table_oracles as oracles
from tests.support import some
from tests.table_oracles import FEATURES, TABLES, tables_and_batch

pytestmark = pytest.mark.no_device


def shipped(function, *types):
    exported = export.export(jax.jit(function))(*types)
    return export.deserialize(exported.serialize()).call


def symbolic_batch():
    """The types of `tables_and_batch`'s batch, with every size symbolic."""
    b, seen, history, bought, friends, session, c = export.symbolic_shape("b, s, h, n, f, m, c")

    def ids(*shape):
        return jax.ShapeDtypeStruct(shape, np.int32)

    return {
        "seen": ids(b, seen),
        "history": ids(b, history),
        "bought": Bags(ids(bought), ids(b), weights=ids(bought).update(dtype=np.float32)),
        "who": ids(c),
        "friends": Bags(ids(friends), offsets=ids(b + 1)),
        "session": Bags(ids(session), ids(b)),
        "title": Bags(ids(b, 2), weights=ids(b, 2).update(dtype=np.float32)),
    }


def shortened(batch):
    return batch | {"who": batch["who"][:1], "seen": batch["seen"][:, :2]}


@pytest.mark.parametrize("bits", some([8, None], 2))
def test_a_serialised_lookup_takes_any_number_of_ids(bits):
    collection = Collection(TABLES, FEATURES, stripes=12)
    state = collection.from_arrays(tables_and_batch()[0])
    state = collection.quantize(state, bits) if bits else state
    lookup = shipped(collection.lookup, collection.abstract_state(bits), symbolic_batch())
    for batch in (tables_and_batch(1, size=3)[1], shortened(tables_and_batch(2, size=6)[1])):
        assert_close(
            lookup(state, batch), oracles.lookup(FEATURES, collection.to_arrays(state), batch)
        )


def test_a_serialised_update_takes_any_number_of_ids():
    features = {name: FEATURES[name] for name in ("seen", "who", "friends")}
    collection = Collection(TABLES, features, jgo.tables.adagrad(0.1), stripes=12)
    arrays, batch = tables_and_batch()
    batch, types = ({k: own[k] for k in features} for own in (shortened(batch), symbolic_batch()))

    def step(state, batch):
        return collection.update(state, batch, collection.lookup(state, batch))

    state = shipped(step, collection.abstract_state(), types)(collection.from_arrays(arrays), batch)
    steps = [(batch, oracles.lookup(features, arrays, batch))]
    assert_close(
        collection.to_arrays(state), oracles.train(features, arrays, steps, "adagrad", 0.1)
    )


def test_segments_selected_rows_and_quantised_rows_are_serialised():
    table, ids = np.float32([[0, 15], [15, 30], [30, 0]]), np.int32([2, 0, 2, 1])

    def function(packed, segments, rows):
        return jgo.embedding_bag(packed, ids, segment_ids=segments), rows.values[rows.indices]

    given = (
        jgo.QuantizedRows.quantize(table, 4),
        jgo.Segments.from_ids(np.int32([1, 0, 1, 1]), 2),
        jgo.sparse.select(table, ids),
    )
    assert_close(shipped(function, *given)(*given), (np.float32([[0, 15], [75, 30]]), table[ids]))


@pytest.mark.parametrize("bits", [8, None])
def test_a_bag_takes_any_number_of_ids(bits):
    table = np.float32([[0, 255], [255, 510], [255, 0]])
    table = jgo.QuantizedRows.quantize(table, bits) if bits else table
    types = [jax.ShapeDtypeStruct((n,), np.int32) for n in export.symbolic_shape("n, b")]
    bag = shipped(lambda t, ids, lengths: jgo.embedding_bag(t, ids, lengths=lengths), table, *types)
    found = bag(table, np.int32([2, 0, 1, 0]), np.int32([1, 2]))
    assert_close(found, np.float32([[255, 0], [255, 765]]))
