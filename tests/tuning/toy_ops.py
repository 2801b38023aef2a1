"""Ops whose backends are slow, wrong or broken on purpose. Each computes `2 * x`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops import extend

x = np.random.default_rng(0).standard_normal((8, 12), np.float32)
extend.declare_settings("toy", "tile")


class Clock:
    """Stands in for `time`. It moves when an op is slow, so no test depends on the machine."""

    now = 0.0

    @classmethod
    def perf_counter(cls):
        cls.now += 1e-3
        return cls.now


def slowly(value, seconds=0.02):
    def wait(value):
        Clock.now += seconds
        return value

    return jax.pure_callback(wait, jax.ShapeDtypeStruct(value.shape, value.dtype), value)


def doubling(name, reference=lambda x: 2 * x, **backends):
    """Defines an op, and registers each backend's forward pass, or its two passes."""
    op = extend.define_op(name, reference, axes="x: ... -> y: ...")
    for backend, passes in backends.items():
        extend.register(backend, name, *(passes if isinstance(passes, tuple) else [passes]))
    return op


def slow(x):
    return slowly(2 * x)


def wrong(x):
    return (2 * x).at[(0,) * x.ndim].add(0.1)


def broken(x):
    raise NotImplementedError("no such device")


def marked(x):
    """Right to a rounding, and yet told apart from the reference by its last bits."""
    return 2 * x * (1 + 2**-20)


def by_tile(x):
    """Slow by default, and faster with each halving of the tile, until it is wrong."""
    tile = extend.setting("toy.tile", 32)
    if tile > 32:
        return jnp.zeros(3) + jnp.zeros(4)  # it does not trace
    return slowly(2 * x * (1 + 2**-23 * tile), tile**2 / 32_000) if tile > 4 else wrong(x)


def with_gradient(op):
    return jax.jit(jax.value_and_grad(lambda x: jnp.sin(op(x)).sum()))
