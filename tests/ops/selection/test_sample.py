"""`sample`, on each of its paths, against filters that sort in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxgpuops as jgo
from tests import selection_oracles as oracles
from tests.ops.selection.support import call, on_backends
from tests.support import needs_gpu, on_kernels, some, x64_if

LONG = {"sample.short": 0, "cuts.chunk": 64, "cuts.ways": 4, "cuts.listed": 64}
PATHS = {"long": LONG, "short": {}}
KEY = np.array([0, 1], np.uint32)


def drawn(logits, settings, implementation, tuning=None, **static):
    """The tokens, their log-probabilities, and the gradient of those."""

    def function(logits, settings):
        def log_prob(logits):
            return jgo.sample(KEY, logits, **settings, **static)[::-1]

        found, pullback, token = jax.vjp(log_prob, logits, has_aux=True)
        return token, found, pullback(jnp.ones_like(found))[0]

    return call(function, logits, settings, implementation=implementation, tuning=tuning)


def assert_drawn_right(found, logits, settings, tolerance=2e-5, **static):
    """The gradient is not 0 just where a class is kept, so it shows the whole distribution."""
    for i, (token, log_prob, gradient) in enumerate(zip(*found)):
        own = {name: values[i] for name, values in settings.items()} | static
        expected = oracles.log_probs(logits[i], **own)
        np.testing.assert_allclose(log_prob, expected[token], rtol=tolerance)
        slopes = -np.exp(expected)
        slopes[token] = -np.expm1(expected[token])
        slopes /= own.get("temperature", 1) or 1
        rounding = max(tolerance, float(jnp.finfo(logits.dtype).eps))
        np.testing.assert_allclose(gradient.astype(np.float64), slopes, rtol=rounding, atol=1e-30)


@on_backends("path", ["long", "short"], 2)
def test_filters_for_each_row_with_ties_in_bfloat16(path, implementation):
    rng = np.random.default_rng(0)
    logits = (np.round(3 * rng.standard_normal((4, 100))) / 2).astype(jnp.bfloat16)
    logits[2, rng.random(100) < 0.9] = -np.inf
    settings = dict(
        temperature=np.float32([0.7, 1.5, 1, 0]),
        top_k=np.int32([30, 500, 40, 3]),
        top_p=np.float32([0.8, 0.55, 1, 0.9]),
        min_p=np.float32([0, 0.01, 0.05, 0]),
    )
    found = drawn(logits, settings, implementation, PATHS[path])
    assert_drawn_right(found, logits, settings)


@on_kernels
def test_more_ties_at_the_cut_than_can_be_listed(implementation):
    logits, settings = np.float32([np.arange(100) % 3]), dict(top_p=np.float32([0.8]))
    found = drawn(logits, settings, implementation, LONG | {"cuts.listed": 16})
    assert_drawn_right(found, logits, settings)


@on_kernels
@pytest.mark.parametrize("dtype", some([np.float32, np.float64], 2))
def test_a_static_top_k_draws_what_a_traced_one_does(dtype, implementation):
    logits = np.round(np.random.default_rng(1).standard_normal((3, 60)) * 2).astype(dtype)
    settings = dict(top_p=np.float32([0.3, 0.9, 1]))
    with x64_if(dtype):
        found = drawn(logits, settings, implementation, top_k=12)
        traced = drawn(logits, settings | dict(top_k=np.full(3, 12, np.int32)), None)
    assert_drawn_right(found, logits, settings, top_k=12)
    np.testing.assert_array_equal(found[0], traced[0])


@on_backends("path", PATHS, 2)
def test_one_class_with_nearly_all_the_mass_and_rows_that_cannot_be_drawn(path, implementation):
    logits = np.random.default_rng(2).standard_normal((6, 70), np.float32)
    logits[:2, 66], logits[2], logits[3, 69], logits[4, 5] = 25, -np.inf, np.nan, np.inf
    settings = dict(top_p=np.float32([1, 0.99, 0.9, 0.9, 0.9, 1.5]))
    token, log_prob, gradient = found = drawn(logits, settings, implementation, PATHS[path])
    assert_drawn_right([part[:2] for part in found], logits, settings)
    assert -1e-8 < log_prob[0] < 0
    np.testing.assert_array_equal(token, [66, 66, -1, -1, -1, -1])
    np.testing.assert_array_equal(log_prob[2:], [-np.inf, np.nan, np.nan, np.nan])
    assert (gradient[2] == 0).all()
    assert np.isnan(gradient[3:]).all()


@on_backends("filters", [dict(temperature=0.6, top_k=9, top_p=0.9, min_p=0.03), {}], 2)
def test_draws_follow_the_distribution(filters, implementation):
    row = np.random.default_rng(3).standard_normal(16).astype(np.float32)
    draws = 500 if implementation == "interpret" else 100_000
    logits = np.broadcast_to(row, (draws, 16))
    tuning = {"sample.rows_tile": 2**13 if implementation == "interpret" else 256}
    tuning |= {"select.tile": tuning["sample.rows_tile"]}
    tokens, _ = call(
        jgo.sample, KEY, logits, **filters, implementation=implementation, tuning=tuning
    )
    counts, expected = np.bincount(tokens, minlength=16), np.exp(oracles.log_probs(row, **filters))
    assert counts[expected == 0].sum() == 0
    assert stats.chisquare(counts[expected > 0], draws * expected[expected > 0]).pvalue > 1e-3


def test_a_long_row_s_tail_gets_its_share_and_its_nan_is_seen():
    """Noise of too few bits, or noise that neighbouring classes share, would starve it."""
    logits = np.zeros((1000, 4096), np.float32)
    logits[:, 0], logits[0, 7] = np.log(4095), np.nan  # a CPU's maximum can drop NaN at this size
    spoiled, tokens = np.split(np.asarray(jgo.sample(jax.random.key(4), logits)[0]), [1])
    assert spoiled == -1
    assert stats.binomtest(int((tokens > 0).sum()), 999).pvalue > 1e-3
    assert stats.kstest(tokens[tokens > 0] / 4096, "uniform").pvalue > 1e-3


def test_with_a_key_for_each_row_a_draw_does_not_depend_on_the_batch():
    keys, logits = jax.random.split(jax.random.key(5), 8), jnp.zeros((8, 50))
    together = jgo.sample(keys, logits)[0]
    assert len(set(together.tolist())) > 4
    np.testing.assert_array_equal(together[5:], jax.vmap(jgo.sample)(keys[5:], logits[5:])[0])


@needs_gpu
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("top_k", [None, 50, "traced"])
def test_a_large_vocabulary(top_k, dtype):
    rng = np.random.default_rng(6)
    logits = rng.standard_normal((5, 50_257)) * np.array([[0], [0.02], [1], [3], [8]])
    logits, settings = logits.astype(dtype), dict(top_p=np.float32([0.5, 0.3, 0.9, 0.95, 0.99]))
    if top_k == "traced":
        settings["top_k"] = np.int32([9999, 20_000, 40_000, 700, 3])
    static = dict(top_k=50) if top_k == 50 else {}
    token, log_prob, gradient = drawn(logits, settings, "triton", **static)
    np.testing.assert_array_equal(token, drawn(logits, settings, "xla", **static)[0])
    for i, row in enumerate(logits):
        expected = oracles.log_probs(row, **{k: v[i] for k, v in settings.items()}, **static)
        np.testing.assert_allclose(log_prob[i], expected[token[i]], rtol=1e-4, atol=1e-6)
        is_kept = (gradient[i] != 0) | (np.arange(len(row)) == token[i])
        assert (is_kept != (expected > -np.inf)).sum() <= 1  # rounding can move the cut by one
