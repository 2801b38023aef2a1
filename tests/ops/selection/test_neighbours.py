"""`nearest` and `farthest_points`, on each of their paths, against NumPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

import jaxgpuops as jgo
from tests import selection_oracles as oracles
from tests.ops.selection.support import call, on_backends
from tests.support import needs_gpu, on_kernels, some, x64_if

# Each is (queries, points, width, metric, dtype, tuning).
PATHS = {
    "one query": (1, 90, 20, "dot", np.float32, {"scores.width": 8}),
    "narrow": (5, 70, 3, "l2", np.float32, {"narrow.tile": 8, "narrow.queries": 4}),
    "narrow, in chunks": (7, 40, 2, "dot", np.float16, {"nearest.bytes": 150}),
    "wide": (3, 41, 40, "l2", np.float32, {"wide.tile": 16, "wide.steps": 2}),
    "wide, in half precision": (4, 30, 24, "l2", jnp.bfloat16, {"wide.width": 16}),
    "wide, in float64": (3, 20, 12, "l2", np.float64, {}),
}


def masked_nearest(queries, points, mask, **options):
    return jgo.nearest(queries, points, mask=mask, **options)


def assert_neighbours(found, expected, tolerance=1e-6):
    np.testing.assert_array_equal(found[1], expected[1])
    scale = np.abs(expected[0][np.isfinite(expected[0])]).max()
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=tolerance * scale)


@on_backends("path", PATHS, jnp_step=6)
def test_nearest_with_ties_and_a_mask(path, implementation):
    """The coordinates are small integers, so that scores are exact and tie."""
    count, length, width, metric, dtype, tuning = PATHS[path]
    rng = np.random.default_rng(length)
    queries, points = (rng.integers(-1, 2, (2, n, width)).astype(dtype) for n in (count, length))
    mask = np.stack([rng.random(length) < 0.8, np.isin(np.arange(length), [5, length - 1])])
    points[~mask] = rng.choice([np.nan, np.inf, 0], ((~mask).sum(), 1))
    with x64_if(dtype):
        options = dict(k=3, metric=metric, implementation=implementation, tuning=tuning)
        scores, indices = call(masked_nearest, queries, points, mask, **options)
    for i in range(2):
        expected = oracles.nearest(queries[i], points[i], 3, metric, mask[i])
        assert_neighbours((scores[i], indices[i]), expected, tolerance=0)
    assert (indices[1, :, 2] == -1).all()


@on_backends("width", [24, 40, 3], 2)
def test_neighbours_far_from_the_origin_are_those_of_scikit_learn(width, implementation):
    rng = np.random.default_rng(width)
    queries, points = (np.float32(3e4 + rng.standard_normal((n, width))) for n in (4, 60))
    points[0] = -1e9  # an outlier must not move the centre
    search = NearestNeighbors(n_neighbors=4, algorithm="kd_tree").fit(points.astype(np.float64))
    distances, indices = search.kneighbors(queries.astype(np.float64))
    expanded = (queries**2).sum(1)[:, None] - 2 * queries @ points.T + (points**2).sum(1)
    assert (np.argsort(expanded, 1)[:, :4] != indices).any()
    found = call(jgo.nearest, queries, points, k=4, implementation=implementation)
    assert_neighbours(found, (distances**2, indices))


@on_backends("dtype", [np.float32], jnp_step=1)
def test_neighbours_in_tight_clusters_that_are_far_apart(dtype, implementation):
    """No one centre is near both clusters."""
    rng = np.random.default_rng(0)
    queries, points = (
        (rng.standard_normal((n, 12)) + 1e5 * (np.arange(n) % 2)[:, None]).astype(dtype)
        for n in (4, 60)
    )
    found = call(jgo.nearest, queries, points, k=2, implementation=implementation)
    assert_neighbours(found, oracles.nearest(queries, points, 2))


@pytest.mark.no_device
def test_under_vmap_only_one_of_the_two_searches_runs():
    search = jax.vmap(lambda q, p: jgo.nearest(q, p, 2, implementation="cpu"))
    clouds = jax.ShapeDtypeStruct((3, 20, 12), np.float32)
    assert "stablehlo.case" in jax.jit(search).lower(clouds, clouds).as_text()


@on_backends("width", [16, 2], 2)
def test_nan_shows_in_the_scores_and_leaves_indices_in_range(width, implementation):
    rng = np.random.default_rng(0)
    queries, points = (rng.standard_normal((n, width), np.float32) for n in (3, 30))
    queries[1, 0] = points[29, 1] = np.nan
    found = call(jgo.nearest, queries, points, k=3, implementation=implementation)
    assert_neighbours(found, oracles.nearest(queries, points, 3))
    assert np.isnan(found[0][:, 0]).all()


@on_backends("case", [(8, 18, "dot"), (4, 6, "dot"), (4, 16, "l2")], 2, 3)
def test_quantised_points_are_their_decoded_rows(case, implementation):
    bits, width, metric = case
    rng = np.random.default_rng(bits)
    queries, points = (rng.standard_normal((n, width), np.float32) for n in (3, 30))
    packed = jgo.QuantizedRows.quantize(points, bits)
    found = call(jgo.nearest, queries, packed, k=2, metric=metric, implementation=implementation)
    assert_neighbours(found, oracles.nearest(queries, packed.dequantize(), 2, metric))


@on_kernels
@pytest.mark.parametrize("seed", some(range(12), 12))
def test_nearest_of_random_shapes(seed, implementation):
    rng = np.random.default_rng(seed)
    count, length, width, k = map(int, rng.integers(1, [8, 50, 14, 22]))
    queries, points = (rng.standard_normal((n, width), np.float32) for n in (count, length))
    metric = ("l2", "dot")[seed % 3 == 0]
    found = call(jgo.nearest, queries, points, k=k, metric=metric, implementation=implementation)
    assert_neighbours(found, oracles.nearest(queries, points, k, metric))


@needs_gpu
@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.parametrize(
    ("width", "dtype"), [(3, np.float32), (96, jnp.bfloat16), (100, np.float32), (512, np.float16)]
)
def test_nearest_among_many_points(width, dtype, metric):
    rng = np.random.default_rng(width)
    queries, points = (rng.integers(-9, 10, (n, width)).astype(dtype) for n in (130, 20_011))
    found = call(jgo.nearest, queries, points, k=20, metric=metric, implementation="triton")
    expected = oracles.nearest(queries[::13], points, 20, metric)
    assert_neighbours([part[::13] for part in found], expected, tolerance=0)


@on_backends("tuning", [{}, {"farthest.held": 0, "farthest.tile": 16}])
def test_farthest_points_with_ties_duplicates_and_few_valid_points(tuning, implementation):
    rng = np.random.default_rng(0)
    points = rng.integers(0, 3, (4, 21, 2)).astype(np.float32)
    points[0, 7], points[2] = np.nan, 1
    mask, start = np.ones((4, 21), bool), np.array([20, 3, 4, 0], np.int32)
    mask[1], mask[3] = np.isin(np.arange(21), [2, 17, 19]), False

    def choose(points, start, mask):
        return jgo.farthest_points(points, 5, start=start, mask=mask)

    found = call(choose, points, start, mask, implementation=implementation, tuning=tuning)
    expected = [oracles.farthest_points(p, 5, s, m) for p, s, m in zip(points, start, mask)]
    np.testing.assert_array_equal(found, expected)


@needs_gpu
@pytest.mark.parametrize("shape", [(3, 4096, 3), (2, 30_001, 3), (1, 700, 40)])
def test_farthest_points_of_large_clouds(shape):
    points = np.random.default_rng(0).integers(0, 200, shape).astype(np.float32)
    found = call(jgo.farthest_points, points, count=20, implementation="triton")
    np.testing.assert_array_equal(found, [oracles.farthest_points(p, 20) for p in points])


def test_a_traced_start_out_of_range_chooses_nothing():
    found = jgo.farthest_points(jnp.ones((2, 3, 1)), 2, start=jnp.array([3, 2]))
    np.testing.assert_array_equal(found, [[-1, -1], [2, 0]])
