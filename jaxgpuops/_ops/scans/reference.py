"""The linear recurrence and its adjoint in jnp. `jobs.Recurrence` says what they return."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import meshes
from jaxgpuops._core.arguments import invalid_value, is_float
from jaxgpuops._core.numerics import chain, slope_by
from jaxgpuops._engines.segments.indexing import take, total
from jaxgpuops._engines.segments.jobs import INVALID
from jaxgpuops._ops.scans.jobs import Arrays, Recurrence, Rows

# Float32 adds this many terms one by one within about 1e-5. A longer scan is done in blocks.
_LONGEST_LOOP = 1024
_BLOCK = 64


def from_parts(x: jax.Array, axis: int) -> jax.Array:
    """Returns real or complex numbers, given their parts along `axis`, which keeps size 1."""
    return x if x.shape[axis] == 1 else lax.complex(*jnp.split(x, 2, axis))


def to_parts(x: jax.Array, axis: int) -> jax.Array:
    """Undoes `from_parts`."""
    return jnp.concatenate([x.real, x.imag], axis) if jnp.iscomplexobj(x) else x


def _step(h: jax.Array, a: Any, b: jax.Array, reset: Any, are_products: bool) -> jax.Array:
    """The equation. A reset clears both factors, so that no NaN crosses it in a derivative."""
    if reset is not None:
        h = jnp.where(reset, 0, h)
    if a is None:
        return h + b
    if are_products:  # a product of gates may have overflowed, and a state of 0 must still stay 0
        a = slope_by(h, a)
    return (a if reset is None else jnp.where(reset, 0, a)) * h + b


def _loop(h: jax.Array, steps: Any, reverse: bool, are_products: bool) -> tuple[jax.Array, Any]:
    """Takes the steps `(a, b, resets)` along their first axis. Returns the last state, and all."""
    length = len(steps[1]) if isinstance(steps[1].shape[0], int) else None
    varying = [x if x is not None and x.shape[0] == steps[1].shape[0] else None for x in steps]

    def step(h: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        values = [x[0] if own is None and x is not None else own for x, own in zip(steps, now)]
        h = _step(h, *values, are_products)
        return h, h

    return lax.scan(step, h, varying, length, reverse=reverse)


def _states(h: jax.Array, steps: Any, reverse: bool, are_products: bool = False) -> jax.Array:
    """Returns all the states, by one loop or in blocks: their maps, a scan of those, the blocks."""
    length = steps[1].shape[0]
    if jax.export.is_symbolic_dim(length) or length <= _LONGEST_LOOP:
        return _loop(h, steps, reverse, are_products)[1]
    blocks, padding = -(-length // _BLOCK), -length % _BLOCK

    def in_blocks(x: jax.Array | None) -> jax.Array | None:
        """Returns `[_BLOCK, blocks, ...]`. The padding comes last in the scan's direction."""
        if x is None or x.shape[0] == 1:
            return x if x is None else x[None]
        x = jnp.pad(x, [(padding, 0) if reverse else (0, padding), *[(0, 0)] * (x.ndim - 1)])
        return x.reshape(blocks, _BLOCK, *x.shape[1:]).swapaxes(0, 1)

    a, b, resets = blocked = [in_blocks(x) for x in steps]
    assert b is not None
    sums, _ = _loop(jnp.zeros_like(b[0]), blocked, reverse, are_products)
    products, cuts = None, None if resets is None else resets.any(0)
    if a is not None:
        products = a[0] ** _BLOCK if len(a) == 1 else a.prod(0)
        cuts = jnp.isnan(products) | (False if cuts is None else cuts)  # as in the kernels' maps
    entering = shifted(_states(h, (products, sums, cuts), reverse, True), h[None], 0, reverse)
    states = _loop(entering, blocked, reverse, are_products)[1].swapaxes(0, 1)
    states = states.reshape(blocks * _BLOCK, *h.shape)
    return states[padding:] if reverse else states[:length]


def shifted(x: jax.Array, first: Any, axis: int, reverse: bool) -> jax.Array:
    """Returns for each step the previous step's `x` in a scan's direction, from `first` on."""

    def shift(x: jax.Array, first: jax.Array) -> list[jax.Array]:
        edge = jnp.broadcast_to(first, step_at(x, 0, axis).shape)
        rest = lax.slice_in_dim(x, *(1, None) if reverse else (0, -1), axis=axis)
        return [jnp.concatenate([rest, edge] if reverse else [edge, rest], axis)]

    if x.shape[axis] == 0:
        return x
    return meshes.left_to_xla(shift, [jax.typeof(x)])(x, jnp.asarray(first, x.dtype))[0]


def step_at(x: jax.Array, index: int, axis: int) -> jax.Array:
    """Returns the first (0) or the last (-1) step of `x`, with its time axis."""
    return lax.index_in_dim(x, index, axis % x.ndim)


def _within_segments(job: Recurrence, rows: Rows, h: jax.Array, first: jax.Array) -> jax.Array:
    """Finishes a cumulative sum, whose time axis is the first of `h`."""
    ids = jnp.expand_dims(rows.ids, range(1, h.ndim))
    if rows.is_exclusive:
        assert job.resets is not None
        h = jnp.where(jnp.moveaxis(job.resets, job.axis, 0), 0, shifted(h, first, 0, job.reverse))
    h = jnp.where(ids >= 0, h, 0)
    if rows.order is not None:  # ids that were sorted here are never invalid
        return total(h, rows.order, h.shape[0])
    mark = np.asarray(invalid_value(job.dtype)).astype(h.dtype)
    if not is_float(h.dtype):
        return jnp.where(ids == INVALID, mark, h)
    values = jnp.moveaxis(job.b, job.axis, 0).astype(h.dtype)
    marks = chain(values, jnp.full_like(values, mark))  # NaN, but 0 for a value or cotangent of 0
    return jnp.where(ids == INVALID, marks if rows.is_gradient else marks + mark, h)


def recurrence(job: Recurrence, wanted: Collection[str]) -> Arrays:
    """Returns `out`, `final` and `product`, or at least those that are wanted."""
    axis, ends = job.axis, job.ends
    if job.b.shape[axis] == 0:
        return {"out": job.b.astype(job.dtype)}

    def numbers(x: jax.Array | None) -> Any:
        if x is None or x.dtype == jnp.bool_:
            return x if x is None else jnp.moveaxis(x, axis, 0)
        return jnp.moveaxis(from_parts(x.astype(ends.dtype), axis - 1), axis, 0)

    def restored(x: jax.Array) -> jax.Array:
        return to_parts(jnp.moveaxis(x, 0, axis), axis - 1)

    a, b, resets = map(numbers, (job.a, job.b, job.resets))
    if job.rows is not None and job.rows.order is not None:
        b = take(b, job.rows.order)
    first = jnp.zeros_like(b[:1]) if job.initial is None else numbers(job.initial)
    h = _states(first[0], (a, b, resets), job.reverse)
    out = h if job.rows is None else _within_segments(job, job.rows, h, first)
    found = {
        "out": restored(out).astype(job.dtype),
        "final": restored(h[:1] if job.reverse else h[-1:]),
    }
    if "product" in wanted:
        gates = jnp.ones(b.shape, job.gate_dtype) if a is None else jnp.broadcast_to(a, b.shape)
        marked = gates if resets is None else jnp.where(resets, jnp.nan, gates)
        found["product"] = restored(marked.prod(0, keepdims=True))
    return found


def summed_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Sums a gradient over the axes along which `like` is broadcast."""
    axes = [i for i in range(-like.ndim, 0) if like.shape[i] == 1 and x.shape[i] != 1]
    return x.sum(axes, keepdims=True) if axes else x


def adjoint_by(
    scan: Callable[[Recurrence], jax.Array],
    job: Recurrence,
    h: Any,
    edge: Any,
    wanted: Collection[str],
) -> Arrays:
    """The adjoint in terms of a forward `scan`, which runs with each gate moved one step."""
    assert job.a is not None
    axis, dtype = job.axis, job.ends.dtype
    if job.b.shape[axis] == 0:
        nothing = jnp.zeros(job.ends.shape, dtype)
        return {
            "out": job.b.astype(job.dtype),
            "final": nothing,
            "da": jnp.zeros_like(job.a, dtype),
        }

    def numbers(x: jax.Array) -> jax.Array:
        return from_parts(x.astype(dtype), axis - 1)

    def moved(x: Any, first: Any) -> Any:
        """A constant needs no move, unless it would wrongly apply to `initial`."""
        if x is None or (x.shape[axis] == 1 and job.initial is None):
            return x
        return shifted(
            jnp.repeat(x, job.b.shape[axis] // x.shape[axis], axis) if x.shape[axis] == 1 else x,
            first,
            axis,
            job.reverse,
        )

    def cleared(x: jax.Array) -> jax.Array:
        return x if job.resets is None else jnp.where(job.resets, 0, x)

    gates = numbers(job.a).conj()
    later = to_parts(moved(gates, 1), axis - 1)
    out = scan(job.but(a=later, resets=moved(job.resets, False), dtype=dtype))
    g, found = cleared(numbers(out)), {"out": out.astype(job.dtype)}
    if "final" in wanted:
        handed_back = cleared(gates) * g
        position = lax.broadcasted_iota(jnp.int32, g.shape[axis:], 0)
        is_last = position == (0 if job.reverse else g.shape[axis] - 1)
        found["final"] = to_parts(
            jnp.where(is_last, handed_back, 0).sum(axis, keepdims=True), axis - 1
        )
    if "da" in wanted:
        previous = shifted(numbers(h), 0 if edge is None else numbers(edge), axis, not job.reverse)
        found["da"] = summed_like(to_parts(g * cleared(previous).conj(), axis - 1), job.a)
    if "product" in wanted:
        found["product"] = recurrence(job.but(a=to_parts(gates, axis - 1)), wanted)["product"]
    return found


adjoint = functools.partial(adjoint_by, lambda job: recurrence(job, ["out"])["out"])


def entering(job: Recurrence, products: jax.Array, finals: jax.Array) -> jax.Array:
    """Returns the state that enters each stretch of a sequence, given the stretches' maps."""
    axis, cuts = job.axis, jnp.isnan(products).any(job.axis - 1, keepdims=True)
    a, b, first = (
        jnp.moveaxis(from_parts(x, axis - 1), axis, 0) for x in (products, finals, job.initial)
    )
    steps = (None if job.a is None else a, b, jnp.moveaxis(cuts, axis, 0))
    states = shifted(_states(first[0], steps, job.reverse, True), first, 0, job.reverse)
    return to_parts(jnp.moveaxis(states, 0, axis), axis - 1)
