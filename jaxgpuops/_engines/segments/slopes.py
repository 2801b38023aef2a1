"""The gradients of reductions of gathered rows, as in max bags and graph aggregation.

A message is one row `weights * x[gather_indices]` that was reduced. A `Slope` gives a message's
cotangent from its segment's, which is `source`. For a sum that is the `WHOLE` of it. For a maximum
or minimum it reaches only the messages `AT_THE_MAXIMA`. For a variance it is scaled `BY_DEVIATION`
from the mean, which is `maxima + shifts`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxgpuops._core.numerics import below, chain, product
from jaxgpuops._engines.segments import readers
from jaxgpuops._engines.segments.jobs import Reader, Reduce, Rows, Slope, by_heads
from jaxgpuops.extend import LazyModule

_READERS = LazyModule("jaxgpuops._kernels.segments.readers")
_KERNELS = LazyModule("jaxgpuops._kernels.segments.dots")


def _read(slope: Callable[..., jax.Array], job: Reduce) -> Rows:
    """Reads the terms of `x`'s gradient, in a job that gathers cotangents into the rows of `x`."""
    message = readers.gathered(job.operands["per_segment"], job.ids)
    if job.weights is not None:
        message = by_heads(chain, job.weights.astype(message.dtype), message)
    source, maxima, shifts = (
        None if array is None else readers.gathered(array, job.gather_indices)
        for array in (job.values, job.operands["per_value"], job.operands.get("shifts"))
    )
    return readers.weighted(job, slope(source, message, maxima, shifts))


def _at_the_maxima(source: jax.Array, message: jax.Array, maxima: jax.Array, _: None) -> jax.Array:
    return jnp.where(message == maxima, source, 0)


def _by_deviation(
    source: jax.Array, message: jax.Array, maxima: jax.Array, shifts: jax.Array
) -> jax.Array:
    return product(source, below(message, maxima) - shifts)


WHOLE = Slope(lambda source, *_: source, _KERNELS.whole, readers.ROWS)
AT_THE_MAXIMA = Slope(
    _at_the_maxima,
    _KERNELS.at_the_maxima,
    Reader(functools.partial(_read, _at_the_maxima), _READERS.matching_rows),
)
BY_DEVIATION = Slope(
    _by_deviation,
    _KERNELS.by_deviation,
    Reader(functools.partial(_read, _by_deviation), _READERS.deviating_rows),
)
