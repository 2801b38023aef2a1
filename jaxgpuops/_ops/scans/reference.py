"""The linear recurrence and its adjoint in jnp. `jobs.Recurrence` says what they return."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import invalid_value, is_float
from jaxgpuops._core.numerics import chain, slope_by
from jaxgpuops._engines.segments.indexing import take, total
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

# Float32 adds this many terms one by one within about 1e-5. A longer scan is done in blocks.
_LONGEST_LOOP = 1024
_BLOCK = 64

type Steps = Any  # (a, b, resets), with time as the first axis. A constant has one step.


def _step(h: jax.Array, a: Any, b: jax.Array, reset: Any, are_products: bool) -> jax.Array:
    """The equation. A reset clears both factors, so that no NaN crosses it in a derivative."""
    if reset is not None:
        h = jnp.where(reset, 0, h)
    if a is None:
        return h + b
    if are_products:  # a product of gates may have overflowed, and a state of 0 must still stay 0
        a = slope_by(h, a)
    return (a if reset is None else jnp.where(reset, 0, a)) * h + b


def _loop(h: jax.Array, steps: Steps, reverse: bool, are_products: bool) -> tuple[jax.Array, Any]:
    """Takes the steps one by one. Returns the last state, and all of them."""
    varying = [x if x is not None and x.shape[0] == steps[1].shape[0] else None for x in steps]

    def step(h: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        a, b, reset = (x[0] if own is None and x is not None else own for x, own in zip(steps, now))
        h = _step(h, a, b, reset, are_products)
        return h, h

    return lax.scan(step, h, varying, reverse=reverse)


def _states(h: jax.Array, steps: Steps, reverse: bool, are_products: bool = False) -> jax.Array:
    """Returns all the states, by one loop or in blocks: their maps, a scan of those, the blocks."""
    length = steps[1].shape[0]
    if jax.export.is_symbolic_dim(length) or length <= _LONGEST_LOOP:
        return _loop(h, steps, reverse, are_products)[1]
    blocks, padding = -(-length // _BLOCK), -length % _BLOCK

    def in_blocks(x: Any) -> Any:
        """Returns `[_BLOCK, blocks, ...]`. The padding comes last in the scan's direction."""
        if x is None or x.shape[0] == 1:
            return x if x is None else x[None]
        x = jnp.pad(x, [(padding, 0) if reverse else (0, padding), *[(0, 0)] * (x.ndim - 1)])
        return x.reshape(blocks, _BLOCK, *x.shape[1:]).swapaxes(0, 1)

    a, b, resets = blocked = [in_blocks(x) for x in steps]
    sums, _ = _loop(jnp.zeros_like(b[0]), blocked, reverse, are_products)
    products, cuts = None, None if resets is None else resets.any(0)
    if a is not None:
        products = a[0] ** _BLOCK if len(a) == 1 else a.prod(0)
        cuts = jnp.isnan(products) | (False if cuts is None else cuts)  # as in the kernels' maps
    entering = shifted(_states(h, (products, sums, cuts), reverse, True), h[None], 0, reverse)
    states = _loop(entering, blocked, reverse, are_products)[1].swapaxes(0, 1)
    states = states.reshape(blocks * _BLOCK, *h.shape)
    return states[padding:] if reverse else states[:length]


def _time_first(job: Recurrence, x: jax.Array | None) -> Any:
    """Returns booleans as they are, and numbers as real or complex ones in the state's dtype."""
    if x is not None and x.dtype != jnp.bool_:
        x = from_parts(x.astype(job.ends.dtype), job.axis - 1)
    return None if x is None else jnp.moveaxis(x, job.axis, 0)


def _restored(job: Recurrence, x: jax.Array) -> jax.Array:
    """Undoes `_time_first`."""
    return to_parts(jnp.moveaxis(x, 0, job.axis), job.axis - 1)


def _within_segments(job: Recurrence, rows: Rows, h: jax.Array, first: jax.Array) -> jax.Array:
    """Turns the states into a cumulative sum's result. Time is the first axis."""
    ids = jnp.expand_dims(rows.ids, range(1, h.ndim))
    if rows.is_exclusive:
        h = jnp.where(_time_first(job, job.resets), 0, shifted(h, first, 0, job.reverse))
    h = jnp.where(ids >= 0, h, 0)
    if rows.order is not None:  # ids that had to be sorted are never invalid
        return total(h, rows.order, h.shape[0])
    mark = np.asarray(invalid_value(job.dtype)).astype(h.dtype)
    if not is_float(h.dtype):
        return jnp.where(ids == INVALID, mark, h)
    marks = chain(_time_first(job, job.b), jnp.full_like(h, mark))  # NaN, but 0 for a factor of 0
    return jnp.where(ids == INVALID, marks if rows.is_gradient else marks + mark, h)


def recurrence(job: Recurrence, wanted: Collection[str]) -> Arrays:
    """Returns at least the wanted ones of `out`, `final` and `product`."""
    if job.length == 0:
        return {"out": job.b.astype(job.dtype)}
    a, b, resets, first = (_time_first(job, x) for x in (job.a, job.b, job.resets, job.initial))
    if job.rows is not None and job.rows.order is not None:
        b = take(b, job.rows.order)
    first = jnp.zeros_like(b[:1]) if first is None else first
    h = _states(first[0], (a, b, resets), job.reverse)
    out = h if job.rows is None else _within_segments(job, job.rows, h, first)
    found = {"out": _restored(job, out).astype(job.dtype)}
    if "final" in wanted:
        found["final"] = _restored(job, last_step(h, 0, job.reverse))
    if "product" in wanted:
        gates = jnp.ones(b.shape, job.gate_dtype) if a is None else jnp.broadcast_to(a, b.shape)
        marked = gates if resets is None else jnp.where(resets, jnp.nan, gates)
        found["product"] = _restored(job, marked.prod(0, keepdims=True))
    return found


def entering(job: Recurrence, products: jax.Array, finals: jax.Array) -> jax.Array:
    """Returns the state that enters each stretch of a sequence, given the stretches' maps."""
    cuts = jnp.isnan(products).any(job.axis - 1, keepdims=True)
    arrays = job.initial, None if job.a is None else products, finals, cuts
    first, *steps = (_time_first(job, x) for x in arrays)
    states = _states(first[0], steps, job.reverse, are_products=True)
    return _restored(job, shifted(states, first, 0, job.reverse))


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

    def numbers(x: jax.Array) -> jax.Array:
        return from_parts(x.astype(dtype), parts)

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
