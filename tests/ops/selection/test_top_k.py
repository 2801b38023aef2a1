"""`top_k` and `segment_top_k`, on each of their paths, against a stable sort."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgpuops as jgo
from tests import selection_oracles as oracles
from tests.ops.selection.support import assert_same, awkward, call, on_backends
from tests.support import needs_gpu, on_both_backends, on_kernels, some, x64_if

SMALL = {"select.most": 32, "select.turns": 4, "order_chosen.tile": 4, "cuts.chunk": 128}
# Each is (length, k, tuning), and reaches its own part of the plan.
PATHS = {
    "turns": (37, 5, {}),
    "search, then order": (100, 20, {}),
    "levels of maxima": (301, 3, SMALL),
    "levels, and ordered in parts": (150, 7, SMALL),
    "too many for one program": (200, 50, SMALL | {"cuts.ways": 4, "select.ranked": 16}),
    "maxima, then too many": (700, 10, SMALL | {"cuts.ways": 8, "cuts.chunk": 64}),
    "more than there are": (18, 21, {}),
}
DTYPES = ["bfloat16", "float16", "float64", "int32", "uint32", "uint8", "int8", "int64"]


@on_backends("path", PATHS, jnp_step=5)
def test_top_k_is_a_stable_sort(path, implementation):
    length, k, tuning = PATHS[path]
    rng = np.random.default_rng(length)
    x = awkward(rng, (2, length))
    x[1] = np.where(rng.random(length) < 2 / length, rng.standard_normal(length), -np.inf)
    found = call(jgo.top_k, x, k=k, implementation=implementation, tuning=tuning)
    assert_same(found, oracles.top_k(x, k))


@on_backends("dtype", DTYPES, 2, 4)
def test_top_k_orders_every_dtype(dtype, implementation):
    for path in some(list(PATHS)[1:5], 4, DTYPES.index(dtype)):
        length, k, tuning = PATHS[path]
        x = awkward(np.random.default_rng(0), (1, length), jnp.dtype(dtype))
        with x64_if(x.dtype):
            found = call(jgo.top_k, x, k=k, implementation=implementation, tuning=tuning)
        assert_same(found, oracles.top_k(x, k))


@on_kernels
@pytest.mark.parametrize("seed", some(range(12), 4))
def test_top_k_of_random_shapes_is_that_of_lax(seed, implementation):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 5, rng.integers(0, 3)))
    axis, length = int(rng.integers(len(shape) + 1)), int(rng.integers(1, 70))
    x = rng.integers(1, 20, (*shape[:axis], length, *shape[axis:])).astype(np.float32)
    k = int(rng.integers(1, min(length, 24) + 1))
    found = call(jgo.top_k, x, k=k, axis=axis, implementation=implementation)
    assert_same(found, jax.device_get(lax.top_k(x, k, axis=axis)))


@pytest.mark.no_device
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_a_long_row_in_jnp(implementation):
    x = awkward(np.random.default_rng(0), (2, 20_011))
    x[1], x[1, -1] = np.nan_to_num(x[1], posinf=0), 99
    assert_same(call(jgo.top_k, x, k=9, implementation=implementation), oracles.top_k(x, 9))


@on_kernels
def test_ties_in_bfloat16_do_not_depend_on_the_batch(implementation):
    """A row alone is taken whole, and in a batch by its blocks' maxima."""
    x = (1 + np.random.default_rng(0).random((3, 300)) / 32).astype(jnp.bfloat16)
    options = dict(k=4, implementation=implementation, tuning={"select.direct": 300})
    alone, together = call(jgo.top_k, x[2:], **options), call(jgo.top_k, x, **options)
    assert (x[2] == alone[0][0, -1]).sum() > 4
    assert_same(alone, [part[2:] for part in together])
    assert_same(together, oracles.top_k(x, 4))


@needs_gpu
@pytest.mark.parametrize(
    ("shape", "k"),
    [((999, 256), 8), ((7, 151_936), 1000), ((1, 3_000_001), 50), ((3, 700_000), 9000)],
)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_top_k_of_long_rows(shape, k, dtype):
    x = np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)
    assert_same(call(jgo.top_k, x, k=k, implementation="triton"), oracles.top_k(x, k))


@on_backends("case", [(2, np.float32), (2, np.int32), (5, np.float32), (5, np.int32)], 3, 4)
def test_segments_of_very_different_lengths(case, implementation):
    k, dtype = case
    rng = np.random.default_rng(k)
    lengths = np.array([0, 3, 1, 290, 0, 33, 6], np.int32)
    ids = np.append(np.repeat(np.arange(7), lengths), [-1, 9]).astype(np.int32)
    data, tuning = awkward(rng, ids.shape, dtype), SMALL | {"segment_top_k.whole": 0}
    if dtype == np.int32:
        ids = rng.permutation(ids)
        function, where = lambda x, ids: jgo.segment_top_k(x, k, ids, 7), ids
    else:
        function, where = lambda x, n: jgo.segment_top_k(x, k, lengths=n), lengths
    found = call(function, data, where, implementation=implementation, tuning=tuning)
    assert_same(found, oracles.segment_top_k(data, k, ids, 7))


@needs_gpu
@pytest.mark.parametrize("k", [1, 8, 100, 3000])
def test_many_skewed_segments(k):
    rng = np.random.default_rng(k)
    ids = (rng.zipf(1.3, 400_000) % 310 - 5).astype(np.int32)
    data = rng.standard_normal(len(ids)).astype(jnp.bfloat16)
    found = call(
        lambda x, ids: jgo.segment_top_k(x, k, ids, 300), data, ids, implementation="triton"
    )
    assert_same(found, oracles.segment_top_k(data, k, ids, 300))


@on_both_backends
def test_a_bad_segment_is_nan_and_so_is_the_gradient_that_uses_it(implementation):
    data, lengths = np.arange(6, dtype=np.float32), np.array([2, -1, 3], np.int32)

    def values_and_gradients(data):
        values, pullback = jax.vjp(lambda x: jgo.segment_top_k(x, 2, lengths=lengths)[0], data)
        masked = jnp.ones((3, 2)).at[1].set(0)
        return values, pullback(jnp.ones((3, 2)))[0], pullback(masked)[0]

    values, used, masked = call(values_and_gradients, data, implementation=implementation)
    np.testing.assert_array_equal(values, [[1, 0], [np.nan, np.nan], [4, 3]])
    assert np.isnan(used).any()
    np.testing.assert_array_equal(masked, [1, 1, 0, 1, 1, 0])
