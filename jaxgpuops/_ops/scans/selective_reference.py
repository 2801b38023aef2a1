"""The selective scan in jnp: a loop over chunks, which never holds every step's state.

Forward saves the state that enters each chunk. Backward takes the chunks in reverse, and
differentiates each from its saved state.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._ops.scans.jobs import Arrays, chunk_steps

_IN_TIME = ("u", "dt", "B", "C", "resets")


def _step(A: jax.Array, D: Any, h: jax.Array, now: Arrays) -> tuple[jax.Array, jax.Array]:
    """The equation, for states `h` of `[*batch, channels, state]`."""
    u, dt, B, C = (now[name].astype(h.dtype) for name in ("u", "dt", "B", "C"))
    exponent, kept = dt[..., None] * A, h
    if now["resets"] is not None:  # both factors, so that no NaN crosses in a derivative
        is_reset = now["resets"][..., None, None]
        exponent, kept = jnp.where(is_reset, 0, exponent), jnp.where(is_reset, 0, h)
    h = jnp.exp(exponent) * kept + (dt * u)[..., None] * B[..., None, :]
    y = (h * C[..., None, :]).sum(-1)
    return h, (y if D is None else y + D * u).astype(now["u"].dtype)


def _chunk(A: jax.Array, D: Any, h: jax.Array, steps: Arrays) -> tuple[jax.Array, jax.Array]:
    """Returns the state after some steps, and their `y`. Time is the first axis."""
    return lax.scan(jax.checkpoint(functools.partial(_step, A, D), prevent_cse=False), h, steps)


def _cut(arrays: Arrays, axis: int) -> tuple[Arrays, Arrays]:
    """Returns the whole chunks as `[chunks, steps, ...]`, and the steps after them."""
    length = arrays["u"].shape[axis]
    size = chunk_steps(length)
    arrays = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), arrays)
    count = length // size
    whole = jax.tree.map(lambda x: x[: count * size].reshape(count, size, *x.shape[1:]), arrays)
    return whole, jax.tree.map(lambda x: x[count * size :], arrays)


def _joined(whole: jax.Array, rest: jax.Array, axis: int) -> jax.Array:
    """Undoes `_cut` for one array."""
    flat = whole.reshape(whole.shape[0] * whole.shape[1], *whole.shape[2:])
    return jnp.moveaxis(jnp.concatenate([flat, rest]), 0, axis)


def forward(*, A: jax.Array, D: Any, initial: Any, **inputs: Any) -> Arrays:
    """Returns `y`, the `final` state, and the state that enters each chunk as `saved`."""
    batch = inputs["u"].shape[:-2]
    whole, rest = _cut(inputs, len(batch))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(h: jax.Array, steps: Arrays) -> tuple[jax.Array, Any]:
        after, y = _chunk(A, D, h, steps)
        return after, (y, h)

    h = jnp.zeros_like(inputs["u"], A.dtype, (*batch, *A.shape)) if initial is None else initial
    h, (y, saved) = lax.scan(one, h, whole)
    last_y = rest["u"]
    if rest["u"].shape[0] != 0:
        saved = jnp.concatenate([saved, h[None]])
        h, last_y = _chunk(A, D, h, rest)
    saved = jnp.moveaxis(saved, 0, len(batch))
    return {"y": _joined(y, last_y, len(batch)), "final": h, "saved": saved}


def backward(
    cotangents: Arrays, outputs: Arrays, *, A: jax.Array, D: Any, initial: Any, **inputs: Any
) -> Arrays:
    """Returns the gradient of every float argument."""
    batch, saved = inputs["u"].shape[:-2], outputs["saved"]
    dy, g = cotangents["y"], cotangents["final"]
    dy = jnp.zeros_like(inputs["u"]) if dy is None else dy
    g = jnp.zeros_like(saved, shape=(*batch, *A.shape)) if g is None else g
    whole, rest = _cut(inputs | {"dy": dy}, len(batch))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one(carry: Any, chunk: Any) -> tuple[Any, Arrays]:
        (g, sums), (index, steps) = carry, chunk
        h = lax.dynamic_index_in_dim(saved, index, len(batch), keepdims=False)
        floats = {name: steps[name] for name in _IN_TIME if name != "resets"}
        resets = {"resets": steps["resets"]}
        _, pullback = jax.vjp(lambda p, h, x: _chunk(p[0], p[1], h, x | resets), (A, D), h, floats)
        of_parameters, g, of_floats = pullback((g, steps["dy"]))
        return (g, jax.tree.map(jnp.add, sums, of_parameters)), of_floats

    count = whole["u"].shape[0]
    carry, last = (g, jax.tree.map(jnp.zeros_like, (A, D))), rest
    if rest["u"].shape[0] != 0:
        carry, last = one(carry, (count, rest))
    found = whole
    if count != 0:
        carry, found = lax.scan(one, carry, (jnp.arange(count), whole), reverse=True)
    g, (dA, dD) = carry
    gradients = {name: _joined(found[name], last[name], len(batch)) for name in _IN_TIME[:-1]}
    return gradients | {"A": dA, "D": dD, "initial": g}
