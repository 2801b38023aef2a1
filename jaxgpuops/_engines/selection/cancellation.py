"""Keeps a search for wide points exact where expanding the squared distance cancels.

Matrix products rank points by `q . p - p . p / 2` around a centre, with an error that grows with
the query's squared distance from that centre. The search finds one neighbour too many. If that one
is further than the k-th by more than the error, no point can have been missed. Otherwise, as in
tight clusters that lie far apart, the search runs again on differences.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._engines.branching import in_any_example
from jaxgpuops._engines.selection.points import Points

# search(k) -> the scores and indices `[clouds, queries, k]`. Scores are minus squared distances.
type Search = Callable[[int], tuple[jax.Array, jax.Array]]

# In units of the dtype's epsilon: the error of two expanded distances, relative to the square of
# the query's offset; and the relative difference below which two distances count as equal.
_ERROR, _TOLERANCE = 16, 1024


def guarded(
    by_products: Search, by_differences: Search, offsets: jax.Array, points: Points, k: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the k nearest points. `offsets` are the queries less the products' centre."""
    if k == points.length:  # none can be missed
        return by_products(k)
    scores, indices = by_products(k + 1)
    last, runner_up = (-lax.stop_gradient(scores[..., i]) for i in (k - 1, k))
    epsilon = jnp.finfo(scores.dtype).eps
    error = _ERROR * epsilon * jnp.square(offsets.astype(scores.dtype)).sum(-1)
    is_in_doubt = in_any_example(error > (runner_up - last) + _TOLERANCE * epsilon * last)
    found = scores[..., :k], indices[..., :k]
    return lax.cond(is_in_doubt, lambda: by_differences(k), lambda: found)
