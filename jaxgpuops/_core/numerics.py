"""The jnp twins of the guards in `triton_kernels/common.py`."""

import jax
import jax.numpy as jnp


def shift(peak: jax.Array) -> jax.Array:
    """What to subtract before `exp`: the maximum, unless that would give inf - inf."""
    return jnp.where(jnp.isfinite(peak), peak, 0)


def times(weight: jax.Array, value: jax.Array) -> jax.Array:
    """A product in which a zero weight cancels anything, and still has its derivative."""
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value)
