"""Inputs and calls that the tests of selection share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support import HAS_GPU, KERNELS, some


def on_backends(name, cases, kernels_step=1, jnp_step=3):
    """Runs cases on the kernels and on the jnp code. Short of TESTS=all, steps thin them out."""
    cases = list(cases)
    runs = [(case, KERNELS.values[0], KERNELS.marks) for case in some(cases, kernels_step)]
    runs += [(case, None, ()) for case in some(cases, jnp_step, 1) if not HAS_GPU]
    parameters = [pytest.param(case, backend, marks=marks) for case, backend, marks in runs]
    return pytest.mark.parametrize((name, "implementation"), parameters)


def call(function, *args, implementation, tuning=None, **options):
    """A function's results as NumPy arrays."""
    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning or {}):
        return jax.device_get(jax.jit(lambda *arrays: function(*arrays, **options))(*args))


def awkward(rng, shape, dtype=np.float32):
    """Values with many ties; and for floats, infinities, both zeros and NaN of both signs."""
    if not jnp.issubdtype(dtype, jnp.floating):
        limits = np.iinfo(dtype)
        return rng.choice(np.array([limits.min, limits.min, 0, 1, 7, limits.max], dtype), shape)
    values = np.round(4 * rng.standard_normal(shape)) / 2
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, -np.inf, -0.0], shape)
    return np.where(rng.random(shape) < 0.03, special, values).astype(dtype)


def assert_same(actual, expected):
    for ours, right in zip(actual, expected, strict=True):
        assert ours.dtype == right.dtype
        as_float = np.float64 if jnp.issubdtype(right.dtype, jnp.floating) else right.dtype
        np.testing.assert_array_equal(ours.astype(as_float), right.astype(as_float))
