"""One Flax layer as two functions, with and without our ops, in NNX or in Linen."""

import contextlib
import re
import warnings
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxgpuops.linen
from jaxgpuops import nnx as jnx
from jaxgpuops._checks.comparing import assert_close, with_gradients

WIDTH, ROWS = 8, 11
OPS = dict(
    RMSNorm="rms_norm", LayerNorm="layer_norm", GroupNorm="group_norm", Embed="embedding_lookup"
)
in_both = pytest.mark.parametrize("framework", ["nnx", "linen"])
traced = partial(jax.make_jaxpr, axis_env=[("batch", 2)])


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def irregular(tree):
    """Parameters of the same types that are far from their initial ones and zeros."""
    leaves, structure = jax.tree.flatten(tree)
    drawn = [normal(*a.shape, dtype=a.dtype, seed=i + 1) for i, a in enumerate(leaves)]
    return structure.unflatten(drawn)


def ops_in(function, *args, direction="forward"):
    """The names of our ops in a function's program."""
    return set(re.findall(rf"call=(\w+)\.{direction}", str(jax.make_jaxpr(function)(*args))))


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jaxgpuops")
        yield


def intercepted(function):
    return jaxgpuops.linen.intercept()(function)


def pair(framework, name, x, **options):
    """Returns Flax's layer and ours as functions of `(params, x, **call_options)`, and `params`."""
    if name == "GroupNorm":
        options = {"num_groups": 2} | options
    sizes = (ROWS, WIDTH) if name == "Embed" else (WIDTH,) * (framework == "nnx")
    sizes = (options.pop("rows"), WIDTH) if "rows" in options else sizes
    if framework == "linen":
        layer = getattr(nn, name)(*sizes, **options)
        _, params = traced(layer.init, return_shape=True)(jax.random.key(0), x)
        return layer.apply, intercepted(layer.apply), irregular(params)

    def of(module):
        made = nnx.eval_shape(lambda: getattr(module, name)(*sizes, **options, rngs=nnx.Rngs(0)))
        graph, params = nnx.split(made)

        def apply(params, x, **named):
            return nnx.merge(graph, jax.tree.map(jax.numpy.asarray, params))(x, **named)

        return apply, params

    (theirs, params), (ours, _) = of(nnx), of(jnx)
    return theirs, ours, irregular(params)


def assert_same(theirs, ours, *args, rtol=None):
    """Asserts that values and gradients agree, and their dtypes too."""
    expected, actual = (jax.jit(with_gradients(function))(*args) for function in (theirs, ours))
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected, rtol, slack=4)
