"""Properties under seeded options and ids that no benchmark has: odd paddings, and bad ids."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from tests import oracles
from tests.support import HAS_GPU, SMALL_BLOCKS, assert_right, on_both_backends, run

# A GPU runs these fast, and only there can a fault of the compiler or a race show.
pytestmark = [on_both_backends, pytest.mark.parametrize("seed", range(24 if HAS_GPU else 8))]
SCALE = 20 if HAS_GPU else 1


@pytest.fixture
def rng(seed, request):
    return np.random.default_rng([seed, len(request.node.originalname)])


@pytest.fixture
def check(seed, implementation):
    return partial(
        assert_right, implementation=implementation, tuning=SMALL_BLOCKS if seed % 3 == 0 else {}
    )


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def floats(rng, *shape):
    return (2 * rng.standard_normal(shape)).astype(pick(rng, np.float32, jnp.bfloat16, np.float16))


def saved_result(name, x):
    """A softmax takes its gradient from its result, which has been rounded to `x`'s dtype."""
    return [x] if name in ("softmax", "segment_softmax") else []


def test_pooling(rng, check):
    rank, kind, first = rng.integers(1, 4), pick(rng, "max", "avg"), pick(rng, False, True)
    window, strides, dilation = (
        rng.integers(1, top, rank).tolist() for top in ((40, 7, 4)[rank - 1], 5, 3)
    )
    padding = [rng.integers(0, (k + 1) // 2, 2).tolist() for k in window]
    sizes = [(k - 1) * d + 1 + pick(rng, *range(12 // rank)) for k, d in zip(window, dilation)]
    sizes[-1] += -sizes[-1] % pick(rng, 1, 8)
    ceil_mode, counts_padding = pick(rng, False, True), pick(rng, False, True)
    channels = pick(rng, 1, 3, 8, 17, 40)
    x = np.round(floats(rng, 2, *([channels, *sizes] if first else [*sizes, channels])))
    options = dict(
        dilation=dilation,
        ceil_mode=ceil_mode,
        layout="channels_first" if first else "channels_last",
    )
    options |= {"return_indices": True} if kind == "max" else {"count_include_pad": counts_padding}
    spans = [
        oracles.windows(*axis, ceil_mode) for axis in zip(sizes, window, strides, padding, dilation)
    ]
    check(
        lambda x: getattr(jgo, f"{kind}_pool")(x, window, strides, padding, **options),
        partial(
            oracles.pool, kind, per_axis=spans, channels_first=first, count_padding=counts_padding
        ),
        x,
    )


def wild_ids(rng, count, size):
    """Skewed ids, among them negative and huge ones."""
    ids = (count * rng.random(size) ** pick(rng, 1, 6)).astype(np.int32)
    bad = rng.choice(np.int32([-1, -2, -(2**31), 2**31 - 1, count, count + 1]), size)
    return np.where(rng.random(size) < pick(rng, 0, 0.1), bad, ids)


def test_segments(rng, check):
    name = pick(rng, "sum", "mean", "max", "min", "argmax", "logsumexp", "logmeanexp", "softmax")
    rows, count, is_sorted = (
        rng.integers(1, 200 * SCALE),
        int(rng.integers(1, 30)),
        pick(rng, False, True),
    )
    ids = wild_ids(rng, count, rows)
    x = np.round(floats(rng, rows, pick(rng, 1, 3, 8, 20, 72)))
    check(
        partial(getattr(jgo, f"segment_{name}"), num_segments=count, indices_are_sorted=is_sorted),
        partial(oracles.segments, name, count=count),
        x,
        np.sort(ids) if is_sorted else ids,
        slack=3,
        rounded_like=saved_result(name, x),
    )


def test_bags_with_bad_indices(rng, implementation):
    combiner, count = pick(rng, "sum", "mean", "max"), rng.integers(1, 40)
    lengths = rng.geometric(0.1 / SCALE, count).astype(np.int32) * (rng.random(count) < 0.8)
    table, indices = floats(rng, 25, pick(rng, 1, 6, 16, 136)), wild_ids(rng, 25, lengths.sum() + 3)
    ids = oracles.ids_from_lengths(lengths, len(indices))
    is_bad = ((indices < 0) | (indices >= 25)) & (indices != -1)
    expected = oracles.bag(
        combiner, table.astype(np.float32), np.where(is_bad, -1, indices), ids, count, None, -1
    )
    expected = np.where(np.isin(np.arange(count), ids[is_bad])[:, None], np.nan, expected)
    bag = partial(jgo.embedding_bag, lengths=lengths, combiner=combiner, ignore_index=-1)
    actual = run(bag, table, indices, implementation=implementation)
    assert_close(actual[0], expected)
    with jax.enable_x64():
        assert_close(
            actual[1],
            run(bag, table.astype(float), indices, implementation="xla")[1],
            slack=3,
        )


def test_any_lengths_and_offsets_give_one_answer(rng, implementation):
    rows, name = rng.integers(1, 300), pick(rng, "lengths", "offsets")
    bounds = wild_ids(rng, rows // 4 + 1 if name == "lengths" else rows, 12)
    bounds = (
        np.where(rng.random(12) < 0.9, np.sort(bounds), bounds) if name == "offsets" else bounds
    )
    op, x = pick(rng, jgo.segment_sum, jgo.segment_max, jgo.segment_softmax), floats(rng, rows, 5)
    results = [
        run(lambda x, b: op(x, **{name: b}), x, bounds, implementation=i)
        for i in (implementation, "xla")
    ]
    assert_close(*results, rounded_like=saved_result(op.__name__, x))
