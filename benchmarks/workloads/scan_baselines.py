"""The scans in plain JAX: the usual calls, and the fastest hand-written code that we found."""

import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.workloads.baselines import widen, with_backward
from benchmarks.workloads.spec import Function

UNROLL, CHECKPOINT_STEPS = 8, 64

# The recurrence. Its arrays are [batch, length, channels].


def _compose(earlier: Any, later: Any) -> tuple[jax.Array, jax.Array]:
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def associative(a: jax.Array, b: jax.Array) -> jax.Array:
    gates = jnp.broadcast_to(widen(a), b.shape)
    return lax.associative_scan(_compose, (gates, widen(b)), axis=1)[1].astype(b.dtype)


def _looped(a: jax.Array, b: jax.Array, reverse: bool = False) -> jax.Array:
    def step(h: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        h = now[0] * h + now[1]
        return h, h.astype(b.dtype)

    steps = a.swapaxes(0, 1), b.swapaxes(0, 1)
    first = widen(jnp.zeros_like(b[:, 0]))
    return lax.scan(step, first, steps, reverse=reverse, unroll=UNROLL)[1].swapaxes(0, 1)


def _shifted(x: jax.Array, reverse: bool) -> jax.Array:
    """Gives each step the value of the step before it, and the first step 0."""
    edges = [(0, 0, 0), (-1, 1, 0) if reverse else (1, -1, 0), *[(0, 0, 0)] * (x.ndim - 2)]
    return lax.pad(x, jnp.zeros((), x.dtype), edges)


def _in_blocks(x: jax.Array, size: int) -> list[jax.Array]:
    """Returns for each of a block's `size` steps that step of every block."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % size), *[(0, 0)] * (x.ndim - 2)])
    x = x.reshape(len(x), -1, size, *x.shape[2:])
    return [widen(x[:, :, i]) for i in range(size)]


def _from_blocks(steps: list[jax.Array], length: int) -> jax.Array:
    x = jnp.stack(steps, 2)
    return x.reshape(len(x), -1, *x.shape[3:])[:, :length]


def _blocked(a: jax.Array, b: jax.Array, reverse: bool = False, size: int = UNROLL) -> jax.Array:
    """Runs unrolled blocks in parallel. A scan over the blocks gives each its starting state."""
    size = min(size, b.shape[1])
    steps = list(zip(_in_blocks(a, size), _in_blocks(b, size)))[:: -1 if reverse else 1]
    h, states = jnp.zeros((), steps[0][1].dtype), []
    if size < b.shape[1]:
        maps = lax.optimization_barrier(functools.reduce(_compose, steps))
        h = _shifted(_blocked(*maps, reverse, size), reverse)
    for gate, value in steps:
        h = gate * h + value
        states.append(h.astype(b.dtype))
    return _from_blocks(states[:: -1 if reverse else 1], b.shape[1])


def _with_adjoint(scan: Function) -> Function:
    """Gives a scan the reversed scan as its gradient, so that only `a` and `h` are saved."""

    def forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, Any]:
        h = scan(a, b)
        return h, (a, h)

    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        a, h = saved
        g = scan(_shifted(a, reverse=True), cotangent, reverse=True)
        return (g * _shifted(h, reverse=False)).astype(a.dtype), g

    function = with_backward(forward, backward)
    return lambda a, b: function(jnp.broadcast_to(a, b.shape), b)


blocked, looped = _with_adjoint(_blocked), _with_adjoint(_looped)


# The selective scan, as functions of (u, dt, A, B, C, D) that return y.


def _advance(A: jax.Array, h: Any, u: jax.Array, dt: jax.Array, B: jax.Array) -> jax.Array:
    """One step, with the channels as the last axis of `h`, which suits XLA's reductions."""
    return jnp.exp(dt[..., None, :] * A.T) * h + (dt * u)[..., None, :] * B[..., None]


def selective_looped(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any) -> jax.Array:
    """A `scan` over checkpointed chunks, each a `scan` over its steps."""

    def step(h: jax.Array, now: Any) -> tuple[jax.Array, jax.Array]:
        u_now, dt_now, B_now, C_now = map(widen, now)
        h = _advance(A, h, u_now, dt_now, B_now)
        return h, ((h * C_now[..., None]).sum(-2) + D * u_now).astype(u.dtype)

    def in_chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x.swapaxes(0, 1), [(0, -x.shape[1] % CHECKPOINT_STEPS), (0, 0), (0, 0)])
        return x.reshape(-1, CHECKPOINT_STEPS, *x.shape[1:])

    chunk = jax.checkpoint(lambda h, steps: lax.scan(step, h, steps))
    first = jnp.zeros((len(u), *A.T.shape), A.dtype)
    y = lax.scan(chunk, first, [in_chunks(x) for x in (u, dt, B, C)])[1]
    return y.reshape(-1, *y.shape[2:]).swapaxes(0, 1)[:, : u.shape[1]]


def selective_blocked(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any) -> jax.Array:
    """Runs unrolled chunks in parallel. A scan over the chunks gives each its starting state."""

    def in_chunks(x: jax.Array) -> list[jax.Array]:
        return _in_blocks(x, min(UNROLL, math.isqrt(x.shape[1])))

    @jax.checkpoint
    def maps(u: jax.Array, dt: jax.Array, A: jax.Array, B: jax.Array) -> tuple[Any, Any]:
        sizes, h = in_chunks(dt), 0
        for now in zip(in_chunks(u), sizes, in_chunks(B)):
            h = _advance(A, h, *now)
        return jnp.exp(sum(sizes[1:], sizes[0])[..., None, :] * A.T), h

    @jax.checkpoint
    def outputs(h: jax.Array, u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any) -> jax.Array:
        found = []
        for *now, C_now in zip(*[in_chunks(x) for x in (u, dt, B, C)]):
            h = _advance(A, h, *now)
            found.append(((h * C_now[..., None]).sum(-2) + D * now[0]).astype(u.dtype))
        return _from_blocks(found, u.shape[1])

    entering = _shifted(blocked(*maps(u, dt, A, B)), reverse=False)
    return outputs(entering, u, dt, A, B, C, D)


def selective_by_mosaic(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any) -> jax.Array:
    """The Mosaic GPU kernel of jax-linear-attention, which needs Hopper."""
    return importlib.import_module("jla.ops.mosaic_gpu.mamba1").mamba1(C, B, u, dt, A, d=D)[0]


# Cumulative sums of [rows, width] within segments, as functions of (data, ids).


def _keeps(ids: jax.Array) -> jax.Array:
    """Gates of 0 where a segment of sorted ids begins, and of 1 elsewhere."""
    return (ids == jnp.roll(ids, 1))[None, :, None]


def cumsum_by(recurrence: Function) -> Function:
    return lambda x, ids: recurrence(_keeps(ids).astype(x.dtype), x[None])[0]


def after_sorting(cumsum: Function) -> Function:
    """Permutes the rows by gathers both ways, in both passes."""

    def forward(x: jax.Array, order: jax.Array, inverse: jax.Array) -> tuple[jax.Array, Any]:
        return x[order], inverse

    permuted = with_backward(forward, lambda inverse, cotangent: (cotangent[inverse], None, None))

    def function(x: jax.Array, ids: jax.Array) -> jax.Array:
        rows = jnp.arange(len(ids), dtype=jnp.int32)
        in_order, order = lax.sort_key_val(ids, rows)
        inverse = jnp.zeros_like(rows).at[order].set(rows, unique_indices=True)
        return permuted(cumsum(permuted(x, order, inverse), in_order), inverse, order)

    return function
