"""The linear recurrence and its adjoint in jnp. `jobs.Recurrence` says what they return.

`_step` is the equation, and a loop over it gives the states. But a float32 loop drifts: it sums a
million terms of 0.1 to 100,958. So a long sequence is cut into blocks. What a block does to a state
is a map `h -> product * h + sum`, and those maps are a shorter recurrence of the same kind.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import invalid_value, is_float
from jaxgpuops._core.numerics import chain, slope_by
from jaxgpuops._engines.segments.indexing import scatter, take
from jaxgpuops._engines.segments.jobs import INVALID
from jaxgpuops._ops.scans.jobs import Arrays, Recurrence, Rows
from jaxgpuops._ops.scans.steps import (
    from_parts,
    last_step,
    over_time,
    shifted,
    summed_like,
    to_parts,
)

MOST_SERIAL_STEPS = 256  # whose float32 sum is still good to about 1e-5
_BLOCK = 8

type Steps = Any  # (a, b, resets) as numbers and booleans. A constant has one step.


def _step(h: jax.Array, a: Any, b: jax.Array, reset: Any, are_products: bool) -> jax.Array:
    """The equation. A reset clears both factors, so that no NaN crosses it in a derivative."""
    if reset is not None:
        h = jnp.where(reset, 0, h)
    if a is None:
        return h + b
    if are_products:  # a product of gates may have overflowed, and a state of 0 must still stay 0
        a = slope_by(h, a)
    return (a if reset is None else jnp.where(reset, 0, a)) * h + b


def _by_a_loop(job: Recurrence, first: jax.Array, steps: Steps, are_products: bool) -> jax.Array:
    """Returns all the states, one step after another."""
    first, steps = jax.tree.map(lambda x: jnp.moveaxis(x, job.axis, 0), (first, steps))
    varying = [x if x is not None and x.shape[0] == steps[1].shape[0] else None for x in steps]

    def step(h: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        a, b, reset = (x[0] if own is None and x is not None else own for x, own in zip(steps, now))
        h = _step(h, a, b, reset, are_products)
        return h, h

    return jnp.moveaxis(lax.scan(step, first[0], varying, reverse=job.reverse)[1], 0, job.axis)


def _in_blocks(job: Recurrence, first: jax.Array, steps: Steps, are_products: bool) -> jax.Array:
    """Returns all the states. Blocks run side by side, from what a scan of their maps gives."""
    axis, direction = steps[1].ndim + job.axis, -1 if job.reverse else 1
    length = steps[1].shape[axis]
    padding = -length % _BLOCK  # which comes last in the scan's direction
    edges = [(0, padding * (i == axis))[::direction] for i in range(steps[1].ndim)]

    def of_every_block(x: Any) -> list[Any]:
        """Returns each of a block's steps, in the scan's order."""
        if x is None or x.shape[axis] == 1:
            return [x] * _BLOCK
        x = jnp.pad(x, edges)
        return [lax.slice_in_dim(x, i, None, _BLOCK, axis) for i in range(_BLOCK)[::direction]]

    a, b, resets = map(of_every_block, steps)

    def walk(h: jax.Array) -> list[jax.Array]:
        return [h := _step(h, now[0], now[1], now[2], are_products) for now in zip(a, b, resets)]

    products, cuts = None, None if steps[2] is None else functools.reduce(jnp.logical_or, resets)
    if steps[0] is not None:
        products = math.prod(a if cuts is None else [jnp.where(cuts, 1, gate) for gate in a])
        cuts = jnp.isnan(products) | (False if cuts is None else cuts)  # as in the kernels' maps
    maps = lax.optimization_barrier((products, walk(jnp.zeros_like(b[0]))[-1], cuts))
    states = jnp.stack(walk(_entering(job, first, maps))[::direction], axis + 1)
    start = edges[axis][0]
    return lax.slice_in_dim(lax.collapse(states, axis, axis + 2), start, start + length, axis=axis)


def _states(job: Recurrence, first: jax.Array, steps: Steps, are_products: bool) -> jax.Array:
    length = steps[1].shape[job.axis]
    is_short = jax.export.is_symbolic_dim(length) or length <= MOST_SERIAL_STEPS
    return (_by_a_loop if is_short else _in_blocks)(job, first, steps, are_products)


def _entering(job: Recurrence, first: jax.Array, maps: Steps) -> jax.Array:
    return shifted(_states(job, first, maps, are_products=True), first, job.axis, job.reverse)


def _numbers(job: Recurrence, x: Any) -> Any:
    """Returns an array of parts as real or complex numbers, as wide as the state."""
    return None if x is None else from_parts(x.astype(job.ends.dtype), job.axis - 1)


def _within_segments(job: Recurrence, rows: Rows, h: jax.Array, first: jax.Array) -> jax.Array:
    """Turns the states, which are `[1, rows, ...]`, into a cumulative sum's result."""
    ids = jnp.expand_dims(rows.ids, range(1, h.ndim - 1))
    if rows.is_exclusive and job.resets is not None:
        h = jnp.where(job.resets, 0, shifted(h, first, job.axis, job.reverse))
    h = jnp.where(ids >= 0, h, 0)
    if rows.order is not None:  # ids that had to be sorted are never invalid
        return scatter("add", 0, h[0], rows.order, job.length)[None]
    mark = np.asarray(invalid_value(job.dtype)).astype(h.dtype)
    if not is_float(h.dtype):
        return jnp.where(ids == INVALID, mark, h)
    marks = chain(_numbers(job, job.b), jnp.full_like(h, mark))  # NaN, but 0 for a factor of 0
    return jnp.where(ids == INVALID, marks if rows.is_gradient else marks + mark, h)


def recurrence(job: Recurrence, wanted: Collection[str]) -> Arrays:
    """Returns at least the wanted ones of `out`, `final` and `product`."""
    if job.length == 0:
        return {"out": job.b.astype(job.dtype)}
    a, b, first = (_numbers(job, x) for x in (job.a, job.b, job.initial))
    if job.rows is not None and job.rows.order is not None:
        b = take(b[0], job.rows.order)[None]
    if first is None:
        first = jnp.zeros_like(last_step(b, job.axis, job.reverse))
    h = _states(job, first, (a, b, job.resets), are_products=False)
    out = h if job.rows is None else _within_segments(job, job.rows, h, first)
    found = {"out": to_parts(out, job.axis - 1).astype(job.dtype)}
    if "final" in wanted:
        found["final"] = to_parts(last_step(h, job.axis, job.reverse), job.axis - 1)
    if "product" in wanted:
        gates = jnp.ones(b.shape, job.gate_dtype) if a is None else jnp.broadcast_to(a, b.shape)
        marked = gates if job.resets is None else jnp.where(job.resets, jnp.nan, gates)
        found["product"] = to_parts(marked.prod(job.axis, keepdims=True), job.axis - 1)
    return found


def entering(job: Recurrence, products: jax.Array, finals: jax.Array) -> jax.Array:
    """Returns the state that enters each stretch of a sequence, given the stretches' maps."""
    cuts = jnp.isnan(products).any(job.axis - 1, keepdims=True)
    maps = None if job.a is None else _numbers(job, products), _numbers(job, finals), cuts
    return to_parts(_entering(job, _numbers(job, job.initial), maps), job.axis - 1)


def adjoint_by(
    scan: Callable[[Recurrence], jax.Array],
    job: Recurrence,
    h: Any,
    edge: Any,
    wanted: Collection[str],
) -> Arrays:
    """The adjoint `g[t] = b[t] + conj(a[t+1]) * g[t+1]`, in terms of a forward `scan`."""
    assert job.a is not None
    axis, parts, dtype = job.axis, job.axis - 1, job.ends.dtype
    if job.length == 0:
        zeros = {"final": jnp.zeros(job.ends.shape, dtype), "da": jnp.zeros_like(job.a)}
        return zeros | {"out": job.b.astype(job.dtype)}

    numbers = functools.partial(_numbers, job)

    def of_the_next_step(x: Any, last: Any) -> Any:
        """A constant stays one, unless it would then wrongly apply to `initial` too."""
        if x is None or (x.shape[axis] == 1 and job.initial is None):
            return x
        return shifted(over_time(x, job.length, axis), last, axis, job.reverse)

    def cleared(x: jax.Array) -> jax.Array:
        return x if job.resets is None else jnp.where(job.resets, 0, x)

    gates = numbers(job.a).conj()
    later = to_parts(of_the_next_step(gates, 1), parts)
    out = scan(job.but(a=later, resets=of_the_next_step(job.resets, False), dtype=dtype))
    g, found = cleared(numbers(out)), {"out": out.astype(job.dtype)}
    if "final" in wanted:
        found["final"] = to_parts(last_step(cleared(gates) * g, axis, job.reverse), parts)
    if "da" in wanted:
        previous = shifted(numbers(h), 0 if edge is None else numbers(edge), axis, not job.reverse)
        found["da"] = summed_like(to_parts(g * cleared(previous).conj(), parts), job.a)
    if "product" in wanted:
        found["product"] = recurrence(job.but(a=to_parts(gates, parts)), wanted)["product"]
    return found


adjoint = functools.partial(adjoint_by, lambda job: recurrence(job, ["out"])["out"])
