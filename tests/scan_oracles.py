"""The scans' equations as plain loops over time, which JAX differentiates itself."""

import jax
import jax.numpy as jnp


def recurrence(a, b, initial=None, resets=None, *, axis=0, reverse=False):
    steps = jnp.broadcast_arrays(a, b, False if resets is None else resets)

    def step(h, now):
        a, b, reset = now
        h = jnp.where(reset, b, a * h + b)
        return h, h

    steps = [jnp.moveaxis(x, axis, 0) for x in steps]
    first = jnp.zeros(steps[1].shape[1:], jnp.result_type(a, b))
    first += 0 if initial is None else initial
    return jnp.moveaxis(jax.lax.scan(step, first, steps, reverse=reverse)[1], 0, axis)


def cumsum(data, ids, count, *, exclusive=False, reverse=False):
    """Sums each row's earlier rows with a mask of all pairs."""
    place = jnp.arange(len(ids)) * (-1 if reverse else 1)
    is_before = place[None] + exclusive <= place[:, None]
    pairs = is_before & (ids[None] == ids[:, None]) & (ids >= 0) & (ids < count)
    return jnp.where(pairs.reshape(*pairs.shape, *[1] * (data.ndim - 1)), data, 0).sum(1)


def selective(u, dt, A, B, C, D=None, initial=None, resets=None):
    """Holds every state, as `[batch, length, channels, state]`."""
    resets = None if resets is None else resets[..., None, None]
    gates, inputs = jnp.exp(dt[..., None] * A), (dt * u)[..., None] * B[:, :, None]
    h = recurrence(gates, inputs, initial, resets, axis=1)
    return (h * C[:, :, None]).sum(-1) + (0 if D is None else D * u), h[:, -1]
