"""Computes each segment's population variance.

It takes two passes, the mean and then the squared deviations, so that a large mean costs no digits.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.numerics import chain, product, zero_with_derivative
from jaxgpuops._engines.segments import readers, reductions
from jaxgpuops._engines.segments.jobs import State

_ROUNDINGS = 256  # twice the error of a long sum, in units of the last place


class Moments(NamedTuple):
    """Holds each segment's variance, its mean as `centres + shifts`, and its number of rows."""

    variance: jax.Array
    centres: jax.Array  # the mean as it was rounded, which counts as a constant
    shifts: jax.Array  # the true mean minus that
    sizes: jax.Array


def moments(reduce: Callable[..., State]) -> Moments:
    """Returns each segment's `Moments`.

    `reduce(reduction, **fields)` must run a job on the rows, with a result in float32 or wider.
    """
    centres = lax.stop_gradient(reduce(reductions.MEAN).value)
    squares, deviations, sizes = reduce(
        reductions.SUM,
        reader=readers.DEVIATIONS,
        operands={"per_segment": centres},
        wants_aux=True,
        wants_count=True,
    )
    divisors = jnp.maximum(sizes, 1).astype(squares.dtype)
    shifts = deviations / divisors
    variance = squares / divisors - product(shifts, shifts)
    # Equal rows all deviate from the rounded mean by one amount, so the two terms are equal but for
    # their rounding. What that leaves must be 0, or its root would have a huge slope.
    is_noise = variance <= _ROUNDINGS * jnp.finfo(variance.dtype).eps * jnp.square(shifts)
    variance = jnp.where(is_noise, zero_with_derivative(variance), variance)
    return Moments(variance, centres, shifts, sizes)


@jax.custom_jvp
def root(variance: jax.Array) -> jax.Array:
    """Returns the square root. Its derivatives are 0 where the variance or the cotangent is 0."""
    return jnp.sqrt(variance)


@root.defjvp
def _root_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    deviation = root(*primals)
    is_zero = deviation == 0
    return deviation, chain(
        *tangents, jnp.where(is_zero, 0, 0.5 / jnp.where(is_zero, 1, deviation))
    )
