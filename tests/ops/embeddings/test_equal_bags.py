"""A CPU adds up many bags of one length place by place, which small cases do not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops.tables import Collection, Feature, Table
from tests.support import HAS_GPU, NO_GPU_HERE

pytestmark = pytest.mark.skipif(HAS_GPU, reason=NO_GPU_HERE)

rng = np.random.default_rng(0)
TABLE, IGNORED = rng.standard_normal((300, 64), np.float32), 7


def ids_of(length):
    """The first bag has a bad id, and the second only ignored ones."""
    ids = rng.integers(0, 20, (1100 // length + 2, length), np.int32)
    ids[0, -1], ids[1] = len(TABLE), IGNORED
    return ids


def by_numpy(table, ids, weights=1.0, is_mean=False):
    rows = np.vstack([np.float64(table), np.full(64, np.nan)])[ids]
    counts = (ids != IGNORED)[..., None]
    return (rows * weights * counts).sum(1) / (np.maximum(counts.sum(1), 1) if is_mean else 1)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("length, combiner", [(1, "sum"), (11, "mean"), (128, "sum")])
def test_sums_and_means(length, combiner, implementation):
    ids, options = ids_of(length), dict(ignore_index=IGNORED, implementation=implementation)
    found = jgo.embedding_bag(TABLE, ids, combiner=combiner, **options)
    assert_close(found, by_numpy(TABLE, ids, is_mean=combiner == "mean"))


def test_weights_for_each_head_under_vmap():
    ids = ids_of(19)
    weights = rng.standard_normal((2, *ids.shape, 4), np.float32)
    table = TABLE.reshape(-1, 4, 16)
    found = jax.vmap(lambda w: jgo.embedding_bag(table, ids, weights=w, ignore_index=IGNORED))(
        weights
    )
    expected = [by_numpy(TABLE, ids, np.repeat(w, 16, -1)) for w in weights]
    assert_close(found.reshape(2, -1, 64), np.stack(expected))


def test_quantised_rows():
    ids, rows = ids_of(11), jgo.QuantizedRows.quantize(TABLE, 4)
    found = jgo.embedding_bag(rows, ids, ignore_index=IGNORED)
    assert_close(found, by_numpy(rows.dequantize(), ids))


def test_a_collection_whose_features_have_one_length():
    features = {c: Feature("t", c, IGNORED) for c in ("sum", "mean")}
    collection = Collection({"t": Table(*TABLE.shape)}, features, stripes=4)
    batch = {name: ids_of(9) for name in features}
    found = collection.lookup(collection.from_arrays({"t": TABLE}), batch)
    assert_close(found, {c: by_numpy(TABLE, batch[c], is_mean=c == "mean") for c in features})


@pytest.mark.parametrize("other_length", [32, 5])
def test_neither_a_half_precision_table_nor_the_picked_rows_are_copied(other_length):
    features = {"a": Feature("t"), "b": Feature("t")}
    collection = Collection({"t": Table(2**16, 128, jnp.bfloat16)}, features)
    state = jax.eval_shape(collection.init, jax.random.key(0))
    batch = {"a": np.zeros((1024, 32), np.int32), "b": np.zeros((1024, other_length), np.int32)}
    memory = jax.jit(collection.lookup).lower(state, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**22


def test_nor_is_the_table_of_ragged_bags():
    table = jax.ShapeDtypeStruct((2**16, 128), jnp.bfloat16)
    bags = jax.jit(lambda table, ids, lengths: jgo.embedding_bag(table, ids, lengths=lengths))
    program = bags.lower(table, np.zeros(2**15, np.int32), np.full(1024, 32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**22
