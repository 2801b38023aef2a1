"""Workloads with one fault each, which the campaign's workers build by name."""

import os
import signal

import jax
import jax.numpy as jnp

from benchmarks.workloads import Floats, Workload


def right(x):
    return 2 * x


def crash(x):
    os.kill(os.getpid(), signal.SIGTERM)


def hang(x):
    return jax.lax.while_loop(lambda x: x[0, 0] < 2, jnp.sin, jnp.tanh(x))


def zeroed_row(x):
    return right(x).at[5000].set(0)


def racy(x):
    """Right to within its last bits, which XLA's stateful generator changes in each run."""
    return right(x) * (1 + 1e-6 * jax.lax.rng_uniform(0.0, 1.0, x.shape))


def workload(name, shrink=1):
    inputs = (Floats((8192 // shrink, 16), jnp.float32, has_gradient=False),)
    return Workload(name, "planted", globals()[name.split()[0]], {"jnp": lambda x: x + x}, inputs)


def rows(*names):
    """Stands in for `recipes.rows`."""
    return lambda _scale: [([f"{__name__}:workload", name], workload(name)) for name in names]
