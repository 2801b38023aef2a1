"""The readers, which compute the row that each entry of a `Reduce` adds to its segment.

The plain one, `ROWS`, gives `values[gather_indices] * weights`. Each is a record of the jnp
function here and its Triton twin.
"""

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import wide, widen
from jaxgpuops._core.numerics import below, chain, product
from jaxgpuops._engines.segments.indexing import cleared, invalid, take
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID, Reader, Reduce, Rows, by_heads
from jaxgpuops.extend import LazyModule

_KERNELS = LazyModule("jaxgpuops._kernels.segments.readers")


def gathered(array: jax.Array, gather_indices: jax.Array | None) -> jax.Array:
    """Returns `array[gather_indices]`, or the whole array without them, in float32 or wider."""
    if gather_indices is None:
        return widen(array)
    return take(array, gather_indices, wide(array.dtype))


def weighted(job: Reduce, values: jax.Array) -> Rows:
    """Multiplies gathered `values` by the job's weights, and returns them with their ids.

    With `job.skips`, a DROPPED gather index drops its entry, and an INVALID one makes its row NaN.
    """
    ids = job.ids
    if job.weights is not None:
        weights = job.weights.astype(values.dtype)
        if job.gather_indices is not None:
            weights = jnp.where(
                jnp.expand_dims(job.gather_indices >= 0, range(1, weights.ndim)), weights, 0
            )
        values = by_heads(product if job.of_cotangents else chain, weights, values)
    if job.skips and job.gather_indices is not None:
        ids = jnp.where(job.gather_indices == DROPPED, DROPPED, ids)
        values = invalid(job.gather_indices == INVALID, values, values.dtype)
    return Rows(values, ids)


def _rows(job: Reduce) -> Rows:
    return weighted(job, gathered(job.values, job.gather_indices))


def _deviations(job: Reduce) -> Rows:
    values, ids, *_ = _rows(job)
    deviations = cleared(ids < 0, below(values, take(job.operands["per_segment"], ids)))
    return Rows(product(deviations, deviations), ids, aux=deviations)


def _moments(job: Reduce) -> Rows:
    masses, factors = (
        gathered(a, job.gather_indices) for a in (job.values, job.operands["per_value"])
    )
    return Rows(product(masses, factors), job.ids, aux=masses)


# `values[gather_indices] * weights`
ROWS = Reader(_rows, _KERNELS.rows)
# `(row - per_segment[ids]) ** 2` for a variance, with the differences themselves as the aux.
DEVIATIONS = Reader(_deviations, _KERNELS.deviations)
# `values * per_value` for a softmax's gradient, with `values` as the aux.
MOMENTS = Reader(_moments, _KERNELS.moments)
# `ROWS` for a sum of cotangents, in the walk that gives the weights' gradient too.
ROWS_AND_DOTS = Reader(_rows, _KERNELS.rows_and_dots, takes_dots=True)
