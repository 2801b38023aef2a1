"""The formulas that compute one output row for each input row, from it and its segment's values.

`source`, `divisors`, `maxima` and `shifts` are read at the row's segment, and `x` and `weights` at
the row itself. They give lookups, the softmax, and the gradients of the reductions. The end of
the file lists each one's equation. A row's share is its softmax weight within its segment.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import below, chain, product
from jaxgpuops._engines.segments import tangents
from jaxgpuops._engines.segments.indexing import cleared, take
from jaxgpuops._engines.segments.jobs import Spread, SpreadFormula, by_heads
from jaxgpuops.extend import LazyModule

_KERNELS = LazyModule("jaxgpuops._kernels.segments.spreads")


def _kept(job: Spread, values: jax.Array) -> jax.Array:
    return cleared(job.ids < 0, values)


def _x(job: Spread) -> jax.Array:
    return _kept(job, widen(job.x))


def _divided(job: Spread) -> jax.Array:
    value = widen(job.source)
    if job.divisors is not None:
        # Counts of 0 reach no row, but would put NaN into a second derivative.
        value = value / jnp.maximum(job.divisors, 1).astype(value.dtype)
    return take(value, job.ids)


def _copy(job: Spread) -> jax.Array:
    value = _divided(job)
    if job.weights is None:
        return value
    return _kept(job, by_heads(product, job.weights.astype(value.dtype), value))


def _to_the_maxima(job: Spread) -> jax.Array:
    return jnp.where(_x(job) == take(job.maxima, job.ids), _divided(job), 0)


def _shares(job: Spread) -> jax.Array:
    return tangents.shares(_x(job), job.ids, job.maxima, job.divisors)


def _softmax(job: Spread) -> jax.Array:
    divisors = job.divisors * jnp.where(job.divisors == jnp.inf, jnp.nan, 1)
    return _shares(dataclasses.replace(job, divisors=divisors))


def _by_shares(job: Spread) -> jax.Array:
    return chain(take(widen(job.source), job.ids), _shares(job))


def _centred(job: Spread) -> jax.Array:
    return _kept(job, product(_x(job), widen(job.weights) - _divided(job)))


def _by_deviation(job: Spread) -> jax.Array:
    deviations = below(_x(job), take(job.maxima, job.ids)) - take(job.shifts, job.ids)
    return product(_divided(job), deviations)


# `source / divisors * weights`
COPY = SpreadFormula(_copy, _KERNELS.copy)
# `source / divisors` where `x` equals `maxima`
TO_THE_MAXIMA = SpreadFormula(_to_the_maxima, _KERNELS.to_the_maxima)
# `exp(x - shift(maxima)) / divisors`, or NaN if that is infinite
SHARES = SpreadFormula(_softmax, _KERNELS.shares)
# `source` times those shares
BY_SHARES = SpreadFormula(_by_shares, _KERNELS.by_shares)
# `x * (weights - source)`, with a weight for each value
CENTRED = SpreadFormula(_centred, _KERNELS.centred)
# `source * (x - maxima - shifts)`
BY_DEVIATION = SpreadFormula(_by_deviation, _KERNELS.by_deviation)
