"""Each layer gives what Flax's gives, whatever its options, in NNX and in Linen."""

import itertools
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close, with_curvature
from tests.frameworks.layers import (
    OPS,
    ROWS,
    WIDTH,
    assert_same,
    in_both,
    no_warning,
    normal,
    ops_in,
    pair,
    traced,
)
from tests.support import on_kernels, x64_if

IDS = np.int32([[0, 3, 3], [10, 7, 3]])
DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]


def input_of(name, shape=(2, 3, WIDTH), dtype=np.float32):
    return IDS if name == "Embed" else normal(*shape, dtype=dtype)


def doubled(*arrays, dtype=None, inexact=True):
    """A `promote_dtype` that is more than a cast. NNX passes one tuple, and Linen its entries."""
    arrays = arrays[0] if isinstance(arrays[0], tuple) else arrays
    return [None if array is None else 2 * array for array in arrays]


SUPPORTED = [
    ("RMSNorm", (2, 3, WIDTH), dict(epsilon=0.5)),
    ("RMSNorm", (WIDTH,), dict(use_scale=False)),
    ("LayerNorm", (2, 3, WIDTH), dict(reduction_axes=(2,), feature_axes=[-1], epsilon=0.5)),
    ("LayerNorm", (3, WIDTH), dict(use_scale=False, use_fast_variance=False)),
    ("GroupNorm", (2, 3, 2, WIDTH), dict(epsilon=0.5)),
    ("GroupNorm", (WIDTH,), dict(num_groups=None, group_size=4, use_bias=False)),
    ("GroupNorm", (3, 2, WIDTH), dict(reduction_axes=(-3, -2, -1))),
    ("GroupNorm", (2, 2, 3, WIDTH), dict(reduction_axes=(2, 3))),
    ("Embed", None, dict()),
    ("Embed", None, dict(promote_dtype=doubled, dtype=jnp.bfloat16)),
]


@in_both
@pytest.mark.parametrize("name, shape, options", SUPPORTED)
def test_options_that_we_have(framework, name, shape, options):
    x = input_of(name, shape)
    theirs, ours, params = pair(framework, name, x, **options)
    with no_warning():
        assert ops_in(ours, params, x) == {OPS[name]} and not ops_in(theirs, params, x)
        assert_same(theirs, ours, params, x)


@on_kernels
@pytest.mark.parametrize("name", OPS)
def test_on_the_kernels(name, implementation):
    x = input_of(name, dtype=jnp.bfloat16)
    theirs, ours, params = pair("nnx", name, x)
    with jgo.use_implementation(implementation):
        assert_same(theirs, ours, params, x)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm", "GroupNorm"])
def test_a_norm_obeys_its_promote_dtype(name):
    x = input_of(name, dtype=jnp.bfloat16)
    theirs, ours, params = pair("nnx", name, x, promote_dtype=doubled, epsilon=0.5)
    assert ops_in(ours, params, x) == {OPS[name]}
    assert_close(jax.jit(ours)(params, x), jax.jit(theirs)(params, x))


LACKING = [
    ("RMSNorm", dict(reduction_axes=(1, 2)), "reduction_axes"),
    ("LayerNorm", dict(reduction_axes=1), "reduction_axes"),
    ("LayerNorm", dict(feature_axes=1), "feature_axes"),
    ("LayerNorm", dict(axis_name="batch"), "axis_name"),
    ("RMSNorm", dict(epsilon=-1e-3), "epsilon"),
    ("RMSNorm", dict(dtype=jnp.complex64), "dtype=complex64"),
    ("GroupNorm", dict(reduction_axes=(0, 2)), "reduction_axes"),
    ("Embed", dict(rows=1), "num_embeddings"),
    ("Embed", dict(dtype=jnp.int32), "dtype=int32"),
]


@in_both
@pytest.mark.parametrize("name, options, named", LACKING, ids=[row[2] for row in LACKING])
def test_an_option_that_we_lack_runs_flaxs_code(framework, name, options, named):
    x = input_of(name, (2, WIDTH, WIDTH))
    theirs, ours, params = pair(framework, name, x, **options)
    with pytest.warns(UserWarning, match=f"the {name} to Flax: {named}"):
        assert str(traced(ours)(params, x)) == str(traced(theirs)(params, x))


@in_both
@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm", "GroupNorm"])
def test_a_mask_or_a_complex_input_runs_flaxs_code(framework, name):
    x = input_of(name)
    theirs, ours, params = pair(framework, name, x)
    for array, named, reason in ((x, dict(mask=x > -1), "mask="), (x * 1j, {}, "complex64")):
        with pytest.warns(UserWarning, match=reason):
            actual = jax.jit(ours)(params, array, **named)
        np.testing.assert_array_equal(actual, jax.jit(theirs)(params, array, **named))
    assert ops_in(partial(ours, mask=None), params, x) == {OPS[name]}


@in_both
@pytest.mark.parametrize("name", OPS)
def test_every_combination_of_dtypes(framework, name):
    """Types are compared for all; values and gradients for a few that are drawn."""
    inputs = [jnp.int32] if name == "Embed" else [*DTYPES, jnp.int32]
    floats = list(itertools.product([None, *DTYPES], DTYPES, inputs[:3]))
    drawn = random.Random(framework + name).sample(floats, 2)
    for dtype, param_dtype in itertools.product([None, *DTYPES], DTYPES):
        options = dict(dtype=dtype, param_dtype=param_dtype)
        theirs, ours, params = pair(framework, name, input_of(name), **options)
        for given in inputs:
            x = input_of(name, dtype=given)
            with no_warning():
                assert jax.eval_shape(ours, params, x) == jax.eval_shape(theirs, params, x)
            if (dtype, param_dtype, given) in drawn:  # Flax adds gradients up in half precision
                assert_same(theirs, ours, params, x, rtol=2e-2)


@in_both
@pytest.mark.parametrize(
    "given, dtype",
    [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, None), (jnp.float32, jnp.float64)],
)
def test_the_input_is_rounded_where_flax_rounds_it(framework, given, dtype):
    """NNX casts to `dtype` first and Linen does not, which shows beside a large mean."""
    with x64_if(dtype or given):
        x = (normal(3, WIDTH) + 50).astype(given)
        options = dict(dtype=dtype, use_fast_variance=False)
        theirs, ours, params = pair(framework, "LayerNorm", x, **options)
        assert_close(jax.jit(ours)(params, x), jax.jit(theirs)(params, x))


@in_both
@pytest.mark.parametrize(
    "ids",
    [
        np.int32([-1, -ROWS, -ROWS - 1, ROWS, 2, -(2**31), 2**31 - 1]),
        np.int8([-128, -2, 127, 0] * 3),
        np.uint32([2**32 - 1, 10, 11]),
        np.int32(4),
        np.zeros((0, 2), np.int32),
    ],
    ids=["int32", "int8", "uint32", "scalar", "empty"],
)
def test_negative_ids_count_from_the_end_and_others_outside_have_no_gradient(framework, ids):
    theirs, ours, params = pair(framework, "Embed", IDS)
    assert_same(theirs, ours, params, ids)


def test_small_ids_index_a_large_table():
    """NumPy is the oracle, since `jnp.take` overflows here in jax 0.11."""
    _, ours, params = pair("nnx", "Embed", IDS, rows=300)
    ids = np.int8([-128, -1, 127])
    assert_close(ours(params, ids), params["embedding"][...][ids], 0)


def test_a_float16_table_adds_up_small_gradients_in_the_layers_dtype():
    _, ours, params = pair("nnx", "Embed", IDS, param_dtype=jnp.float16, dtype=jnp.float32)
    ids = np.zeros(8, np.int32)
    gradient = jax.grad(lambda params: ours(params, ids).sum() * 2**-26)(params)
    assert gradient["embedding"][0, 0] == 2**-23


@in_both
def test_flaxs_errors_stay(framework):
    _, embed, params = pair(framework, "Embed", IDS)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="must be an integer"):
        embed(params, normal(3))
    _, norm, params = pair(framework, "GroupNorm", normal(2, WIDTH))
    with pytest.warns(UserWarning), pytest.raises((ValueError, TypeError), match=r"divide|reshape"):
        jax.eval_shape(norm, params, normal(2, 7))


@pytest.mark.parametrize("name", [pytest.param("LayerNorm", marks=pytest.mark.slow), "Embed"])
def test_second_derivatives(name):
    x = input_of(name)
    theirs, ours, params = pair("nnx", name, x)
    actual, expected = (jax.jit(with_curvature(f))(params, x) for f in (ours, theirs))
    assert_close(actual, expected, slack=20)
