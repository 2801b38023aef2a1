"""Rounds a table's updated rows to half precision stochastically, in jnp.

It adds hashed noise to the float32 bits that half precision lacks, and then clears them, so a value
rounds up with the probability that keeps its mean. The kernels give the same bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._core.numerics import zero_with_derivative
from jaxgpuops._kernels.segments.noise import dithered, mixed


def is_half(dtype: Any) -> bool:
    """Returns whether `dtype` is narrower than the dtype that it is computed in."""
    return wide(dtype) != dtype


def seed_from(*words: Any) -> jax.Array:
    """Hashes several integers into one uint32 seed."""
    seed = jnp.uint32(1)
    for word in words:
        seed = mixed(seed + jnp.asarray(word).astype(jnp.uint32))
    return seed


def from_row(seed: jax.Array, first_row: Any) -> jax.Array:
    """Returns the pair that `rounded` takes as `seed`, for the shard that starts at `first_row`."""
    return jnp.stack([seed, jnp.asarray(first_row).astype(jnp.uint32)])


def rounded(values: jax.Array, dtype: Any, seed: jax.Array | None, rows: jax.Array) -> jax.Array:
    """Rounds `[n, width]` values, meant for a table's `rows`, to `dtype`.

    With a seed, half precision is rounded stochastically, with noise that depends on the seed, the
    row and the column. Without one, each value goes to the nearest.
    """
    if seed is None or not is_half(dtype):
        return values.astype(dtype)
    limits, exact = jnp.finfo(dtype), lax.stop_gradient(values)
    # float16's subnormals are spaced as its least normal numbers are, so they are lifted there.
    is_subnormal = (jnp.abs(exact) < float(limits.tiny)) & (dtype == jnp.float16)
    lift = jnp.where(is_subnormal, jnp.where(exact < 0, -1, 1) * jnp.float32(limits.tiny), 0)
    bits = dithered(
        lax.bitcast_convert_type(exact + lift, jnp.uint32),
        mixed(seed[0] ^ (seed[1] + rows.astype(jnp.uint32)))[:, None],
        mixed(lax.iota(jnp.uint32, values.shape[1]))[None, :],
        jnp.finfo(jnp.float32).nmant - limits.nmant,
    )
    chosen = lax.bitcast_convert_type(bits, jnp.float32) - lift + zero_with_derivative(values)
    return jnp.where(jnp.isfinite(exact), chosen, values).astype(dtype)
