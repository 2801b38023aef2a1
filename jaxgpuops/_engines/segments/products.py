"""The derivatives of a segment's product, in jnp.

The derivative by one row is the product of the other rows: those before it times those after it.
Nothing is divided, so it is right where a factor is 0 or the whole product over- or underflows, and
JAX can differentiate it again to any order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import numerics
from jaxgpuops._core.arguments import widen
from jaxgpuops._engines.segments.indexing import total
from jaxgpuops._engines.segments.jobs import DROPPED, ProductGradient
from jaxgpuops._engines.segments.readers import gathered
from jaxgpuops._engines.segments.sorting import sort

type Pair = tuple[jax.Array, jax.Array]


@jax.jit
def _multiply(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns a product in which 0 cancels an infinity, but not NaN."""
    has_nan = jnp.isnan(left) | jnp.isnan(right)
    return jnp.where(has_nan, jnp.nan, numerics.product(left, right))


def others_by_loops(x: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Returns for each row the product of its segment's other rows, by a loop in each direction.

    The loops keep each segment's product so far, so the ids may be in any order.
    """

    def step(carry: Pair, row: jax.Array) -> tuple[Pair, None]:
        so_far, others = carry
        segment = jnp.where(ids[row] >= 0, ids[row], count)  # a spare one for the dropped rows
        passed = so_far[segment]
        so_far = so_far.at[segment].set(_multiply(passed, jnp.where(ids[row] >= 0, x[row], 1)))
        return (so_far, others.at[row].set(_multiply(others[row], passed))), None

    rows, ones = lax.iota(jnp.int32, x.shape[0]), jnp.ones_like(x, shape=(count + 1, x.shape[1]))
    (_, before), _ = lax.scan(step, (ones, jnp.ones_like(x)), rows)
    return lax.scan(step, (ones, before), rows, reverse=True)[0][1]


def _others_by_scans(x: jax.Array, ids: jax.Array) -> jax.Array:
    """Computes the same for sorted `[rows, 1]` ids, by a parallel scan in each direction."""
    x = jnp.where(ids >= 0, x, 1)

    def joined(run: Pair, later: Pair) -> Pair:
        """A run is the product of some neighbouring rows, and the last one's id."""
        return jnp.where(run[1] == later[1], _multiply(run[0], later[0]), later[0]), later[1]

    def passed(reverse: bool) -> jax.Array:
        edges = [(-1, 1, 0) if reverse else (1, -1, 0), (0, 0, 0)]
        follows = lax.pad(ids, jnp.int32(DROPPED), edges) == ids
        previous = jnp.where(follows, lax.pad(x, jnp.ones((), x.dtype), edges), 1)
        return lax.associative_scan(joined, (previous, ids), reverse)[0]

    return _multiply(passed(reverse=False), passed(reverse=True))


def _others(x: jax.Array, ids: jax.Array, count: int, order: jax.Array | None) -> jax.Array:
    """Returns for each row the product of its segment's other rows. `order` sorts the ids."""
    if jax.export.is_symbolic_dim(x.shape[0]):  # `associative_scan` needs a concrete length
        return others_by_loops(x, ids, count)
    if x.shape[0] == 0:
        return x
    if order is None:
        return _others_by_scans(x, ids[:, None])
    promises: dict[str, Any] = dict(unique_indices=True, mode="promise_in_bounds")
    found = _others_by_scans(x.at[order].get(**promises), ids.at[order].get(**promises)[:, None])
    return jnp.zeros_like(x).at[order].set(found, **promises)


def gradient(job: ProductGradient) -> jax.Array:
    """Returns each row's gradient: its segment's cotangent times the product of the other rows."""
    order = None if job.is_sorted else (job.sorting or sort(job.ids)).permutation
    others = _others(widen(job.x), job.ids, job.cotangent.shape[0], order)
    return numerics.chain(gathered(job.cotangent, job.ids), others).astype(job.dtype)


def of_other_devices(own: jax.Array, over: tuple[str, ...]) -> jax.Array:
    """Returns each segment's product over all the other devices, given this device's `own`."""
    parts = lax.all_gather(own, over).at[lax.axis_index(over)].set(1)
    return functools.reduce(_multiply, jnp.unstack(parts))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def with_tangent(result: jax.Array, x: jax.Array, ids: jax.Array, is_sorted: bool) -> jax.Array:
    """Returns `result`, the segments' products of `x`, with a JVP for use as under "xla"."""
    return result


@with_tangent.defjvp
def _product_jvp(is_sorted: bool, primals: Any, tangents: Any) -> Any:
    (result, x, ids), (_, dx, _) = primals, tangents
    others = _others(x, ids, result.shape[0], None if is_sorted else sort(ids).permutation)
    terms = numerics.chain(dx, others)
    return with_tangent(*primals, is_sorted), total(terms, ids, result.shape[0])
