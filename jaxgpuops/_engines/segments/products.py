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
from jaxgpuops._engines.segments.indexing import take, total
from jaxgpuops._engines.segments.jobs import DROPPED, ProductGradient
from jaxgpuops._engines.segments.sorting import sort

type Run = tuple[jax.Array, jax.Array]  # the product of some neighbouring rows, and their id


@jax.jit
def _multiply(left: jax.Array, right: jax.Array) -> jax.Array:
    """A product in which 0 cancels an infinity, but not NaN."""
    has_nan = jnp.isnan(left) | jnp.isnan(right)
    return jnp.where(has_nan, jnp.nan, numerics.product(left, right))


def _by_loops(x: jax.Array, ids: jax.Array) -> jax.Array:
    """For each row, the product of the other rows of its segment: one loop down, and one up."""

    def step(run: Run, row: tuple[jax.Array, ...]) -> tuple[Run, jax.Array]:
        value, segment, *from_above = row
        passed = jnp.where(run[1] == segment, run[0], 1)
        run = _multiply(passed, jnp.where(segment >= 0, value, 1)), segment
        return run, functools.reduce(_multiply, from_above, passed)

    start = jnp.ones_like(x[0]), ids[0]
    _, above = lax.scan(step, start, (x, ids))
    return lax.scan(step, start, (x, ids, above), reverse=True)[1]


def _by_trees(x: jax.Array, ids: jax.Array) -> jax.Array:
    """Computes `_by_loops` in parallel, for a device on which each step of a loop is a launch."""
    x = jnp.where(ids >= 0, x, 1)

    def joined(run: Run, later: Run) -> Run:
        return jnp.where(run[1] == later[1], _multiply(run[0], later[0]), later[0]), later[1]

    def passed(reverse: bool) -> jax.Array:
        edges = [(-1, 1, 0) if reverse else (1, -1, 0), (0, 0, 0)]
        follows = lax.pad(ids, jnp.int32(DROPPED), edges) == ids
        previous = jnp.where(follows, lax.pad(x, jnp.ones((), x.dtype), edges), 1)
        return lax.associative_scan(joined, (previous, ids), reverse)[0]

    return _multiply(passed(reverse=False), passed(reverse=True))


def _of_other_rows(x: jax.Array, ids: jax.Array, order: jax.Array | None) -> jax.Array:
    """For each row, the product of the other rows of its segment. `order` sorts the ids."""
    if order is not None:
        promises: dict[str, Any] = dict(unique_indices=True, mode="promise_in_bounds")
        found = _of_other_rows(x.at[order].get(**promises), ids.at[order].get(**promises), None)
        return jnp.zeros_like(x).at[order].set(found, **promises)
    if x.shape[0] == 0:
        return x
    if jax.export.is_symbolic_dim(x.shape[0]):
        return _by_loops(x, ids[:, None])
    return lax.platform_dependent(x, ids[:, None], cpu=_by_loops, default=_by_trees)


def gradient(job: ProductGradient) -> jax.Array:
    """Returns each row's gradient: its segment's cotangent times the product of the other rows."""
    order = None if job.is_sorted else (job.sorting or sort(job.ids)).permutation
    others = _of_other_rows(widen(job.x), job.ids, order)
    return numerics.chain(take(widen(job.cotangent), job.ids), others).astype(job.dtype)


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
    others = _of_other_rows(x, ids, None if is_sorted else sort(ids).permutation)
    terms = numerics.chain(dx, others)
    return with_tangent(*primals, is_sorted), total(terms, ids, result.shape[0])
