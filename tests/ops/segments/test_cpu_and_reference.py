"""The segment engine's two jnp backends, at sizes that reach each of the CPU's loops."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._engines import segments
from tests import graph_oracles as oracles
from tests.support import HAS_GPU, NO_GPU_HERE, assert_right

pytestmark = pytest.mark.skipif(HAS_GPU, reason=NO_GPU_HERE)
on_jnp = pytest.mark.parametrize("implementation", [None, "xla"])


def lowered(function, *shapes, implementation):
    types = [jax.ShapeDtypeStruct(s, np.float32 if len(s) > 1 else np.int32) for s in shapes]
    with jgo.use_implementation(implementation):
        return jax.jit(function).lower(*types)


def operations(program):
    return re.findall(r'= "?stablehlo\.(\w+)', program.as_text())


def test_the_reference_s_sum_is_one_scatter():
    total = functools.partial(jgo.segment_sum, num_segments=1000)
    found = operations(lowered(total, (100_000, 64), (100_000,), implementation="xla"))
    assert found.count("scatter") == 1 and len(found) <= 30


@pytest.mark.parametrize("name", ["mean", "var", "logsumexp", "softmax"])
def test_the_reference_is_the_same_code_at_any_size(name):
    both = jax.value_and_grad(lambda x, ids: getattr(jgo, f"segment_{name}")(x, ids, 9).sum())
    small, large = (
        operations(lowered(both, shape, shape[:1], implementation="xla"))
        for shape in [(20, 3), (10**6, 64)]
    )
    assert small == large and "while" not in large


def test_an_op_on_the_segment_engine_has_its_cpu_backend():
    """Without it, a CPU would silently store the gathered rows, and in float64."""
    table = jgo.extend.table()
    on_the_engine = {
        op
        for (_, op), entry in table.items()
        if any(a is segments.JNP for a in getattr(entry.forward, "args", ()))
    }
    assert "segment_sum" in on_the_engine
    # These two only move rows, so they have no sum that a loop could make faster.
    assert {op for op in on_the_engine if ("cpu", op) not in table} == {"take_rows", "add_rows"}


@on_jnp
@pytest.mark.parametrize(
    "width, count",
    [(3, 64), (9, 64), (9, 30_000), (1, 50_000)],
    ids=["float64", "slots", "slots in a table of their own", "narrow slots"],
)
@pytest.mark.parametrize("has_weights", [False, True])
def test_long_sums_of_ids_with_a_period(width, count, has_weights, implementation):
    """Adding one of these segments' rows one by one would be off by 2e-4."""
    rng, rows = np.random.default_rng(width), 40_003
    ids = np.where(rng.random(rows) < 0.1, rng.integers(-1, count, rows), np.arange(rows) % 2 * 7)
    x, weights = np.full((rows, width), 0.1, np.float32), np.full(rows, 2, np.float32)
    options = dict(weights=weights if has_weights else None, implementation=implementation)
    found = jgo.segment_sum(x, np.int32(ids), count, **options)
    sums = np.bincount(ids[ids >= 0], minlength=count) * 0.1 * (1 + has_weights)
    np.testing.assert_allclose(found, np.tile(sums[:, None], width), rtol=5e-6)


@on_jnp
@pytest.mark.parametrize(
    "name, width, dtype",
    [
        ("mean", 20, jnp.bfloat16),
        ("logsumexp", 3, np.float32),
        ("logsumexp", 20, np.float32),
        ("softmax", 5, np.float32),
    ],
)
def test_values_and_gradients_over_several_chunks(name, width, dtype, implementation):
    rng, rows, count = np.random.default_rng(width), 3001, 40
    ids = np.int32(np.where(rng.random(rows) < 0.3, 2, rng.integers(-1, count, rows)))
    x = rng.standard_normal((rows, width))
    assert_right(
        lambda x: getattr(jgo, f"segment_{name}")(x, ids, count),
        lambda x: oracles.segments(name, x, ids, count),
        x.astype(dtype),
        implementation=implementation,
        slack=10,
    )


def test_a_cpu_s_products_over_several_chunks():
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal((3001, 20)), np.int32(rng.integers(0, 40, 3001))
    x, expected = np.float32(np.where(x > 3, 0, 1 + x / 50)), np.ones((40, 20))
    np.multiply.at(expected, ids, x)
    np.testing.assert_allclose(jgo.segment_prod(x, ids, 40), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["sum", "logsumexp", "prod"])
@pytest.mark.parametrize("width", [4, 64])
def test_a_cpu_makes_no_copy_of_the_rows(name, width):
    reduce = functools.partial(getattr(jgo, f"segment_{name}"), num_segments=100)
    program = lowered(reduce, (10**5, width), (10**5,), implementation=None).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.75 * 10**5 * width * 4
