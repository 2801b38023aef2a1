"""Formulas that several families' references share."""

import jax
import jax.numpy as jnp


def shift(peak: jax.Array) -> jax.Array:
    """What to subtract before `exp`: the maximum, unless that would give inf - inf."""
    return jnp.where(jnp.isfinite(peak), peak, 0)


def times(weight: jax.Array, value: jax.Array) -> jax.Array:
    """A product in which a zero weight cancels anything, and still has its derivative."""
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value)


@jax.custom_jvp
def softplus(x: jax.Array) -> jax.Array:
    """Unlike `jax.nn.softplus`, its slope does not need its value."""
    return jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))


softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))
