"""Sets the rows that a mask selects to 0 or to NaN, in a form that a CPU vectorises."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import settings
from jaxgpuops._core.arguments import invalid_value

_WIDE = 32  # columns


def _selected(is_set: jax.Array, rows: jax.Array, value: Any) -> jax.Array:
    is_set = jnp.expand_dims(is_set, range(is_set.ndim, rows.ndim))
    return jnp.where(is_set, np.array(value, rows.dtype), rows)


def on_a_cpu(is_set: jax.Array, rows: jax.Array, value: Any) -> jax.Array:
    """Sets the rows where `is_set` holds to `value`, which must be 0 or NaN for float32.

    Short float32 rows get a mask of bits, since a test for each row would keep XLA's loop scalar.
    """
    width = math.prod(rows.shape[is_set.ndim :])
    if rows.dtype != jnp.float32 or jax.export.is_symbolic_dim(width) or not 1 < width < _WIDE:
        return _selected(is_set, rows, value)
    ones = lax.optimization_barrier(-is_set.astype(jnp.int32))
    ones = jnp.expand_dims(ones, range(is_set.ndim, rows.ndim))
    bits = lax.bitcast_convert_type(rows, jnp.int32)
    return lax.bitcast_convert_type(bits & ~ones if value == 0 else bits | ones, rows.dtype)


def _set(is_set: jax.Array, rows: jax.Array, value: Any) -> jax.Array:
    if not settings.is_final.value:  # bits have no derivative
        return _selected(is_set, rows, value)
    cpu, default = (functools.partial(way, value=value) for way in (on_a_cpu, _selected))
    return lax.platform_dependent(is_set, rows, cpu=cpu, default=default)


def cleared(is_dropped: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `rows`, with 0 where `is_dropped` holds."""
    return _set(is_dropped, rows, 0)


def invalid(is_bad: jax.Array, rows: jax.Array, dtype: Any) -> jax.Array:
    """Sets the bad rows to the value that stands for bad input in `dtype`: NaN for floats."""
    return _set(is_bad, rows, invalid_value(dtype))
