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


def of_other_libraries(x, p, w):
    """What rlax and mamba_ssm define the migration page's calls to give, by function name."""

    def returns(lambda_):
        found = [w[-1]]
        for t in reversed(range(len(w))):
            found.insert(0, x[t, 0] + p[t, 0] * ((1 - lambda_) * w[t] + lambda_ * found[0]))
        return jnp.array(found[:-1])

    def advantages(rewards, discounts):
        errors = rewards + discounts * w[1:] - w[:-1]
        return recurrence(0.9 * discounts, errors, reverse=True)

    def mamba():
        return selective(x[None], p[None], -p[:4], x[None], p[None], w[:4])

    return {
        "discounted_returns": lambda: returns(1),
        "lambda_returns": lambda: returns(0.9),
        "advantage_estimation": lambda: advantages(x[1:, 0], p[1:, 0]),
        "selective_scan_fn": lambda: mamba()[0].mT,
        "selective_state_update": lambda: selective(
            x[:1, None], p[:1, None], -p[:4], x[:1, None], p[:1, None], None, x[None, :4]
        )[0][:, 0],
    }
