"""JVP rules for segment logsumexp and softmax, for where JAX differentiates the forward pass.

That happens with `implementation="xla"`, for example. `logsumexp` and `softmax` return their
`result` as it is, with a tangent that transposes to the backward pass's formula. JAX's own tangent
would let NaN through a zero cotangent. Arrays are whole, not one device's part.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.numerics import below, chain, product, shift
from jaxgpuops._engines.segments import cancelling
from jaxgpuops._engines.segments.indexing import cleared, take, total


def shares(x: jax.Array, ids: jax.Array, maxima: jax.Array, totals: jax.Array) -> jax.Array:
    """Returns each row's part of its segment's sum of exponentials, or 0 for a dropped row."""
    found = cancelling.share(below(x, take(shift(maxima), ids)), take(totals, ids))
    return cleared(ids < 0, found)


@jax.custom_jvp
def logsumexp(
    result: jax.Array, x: jax.Array, ids: jax.Array, maxima: jax.Array, totals: jax.Array
) -> jax.Array:
    """Returns `result`, with each segment's `sum(softmax(x) * dx)` as its tangent."""
    return result


@logsumexp.defjvp
def _logsumexp_jvp(primals: Any, tangents: Any) -> Any:
    (result, x, ids, maxima, totals), (_, dx, *_) = primals, tangents
    terms = chain(dx, shares(x, ids, maxima, totals))
    return logsumexp(*primals), total(terms, ids, result.shape[0])


@jax.custom_jvp
def softmax(result: jax.Array, x: jax.Array, ids: jax.Array, maxima: jax.Array) -> jax.Array:
    """Returns `result`, y, with the tangent `y * (dx - sum(y * dx))` within each segment."""
    return result


@softmax.defjvp
def _softmax_jvp(primals: Any, tangents: Any) -> Any:
    (_, _, ids, maxima), (_, dx, *_) = primals, tangents
    result = softmax(*primals)
    y = jnp.where(ids[:, None] >= 0, result, 0)
    means = total(product(y, dx), ids, maxima.shape[0])
    return result, product(y, dx - take(means, ids))
