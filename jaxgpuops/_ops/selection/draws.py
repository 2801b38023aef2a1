"""The records that `sample`'s passes hand to a backend, and get back. Arrays are by row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Filters(NamedTuple):
    """How logits become a distribution. A class's logit is `(x - row_max) * scale`."""

    scale: jax.Array  # finite and above 0
    is_random: jax.Array  # 1, or 0 to take the first maximum
    least: jax.Array  # the least logit that is kept
    top_k: Any = None
    top_p: Any = None

    @classmethod
    def of(cls, scale: jax.Array, min_p: Any, top_k: Any = None, top_p: Any = None) -> "Filters":
        """Makes the filters from `scale`, which is 1 / temperature, or NaN for a bad setting."""
        limits, is_random = jnp.finfo(scale.dtype), scale < jnp.inf
        finite = jnp.where(is_random, jnp.maximum(scale, limits.tiny), limits.max)
        least = jnp.full_like(scale, -jnp.inf) if min_p is None else jnp.log(min_p)
        return cls(finite, is_random.astype(scale.dtype), least, top_k, top_p)


class Draw(NamedTuple):
    """What each part of a row contributes to the draw, as `[rows, parts]`."""

    score: jax.Array  # the greatest logit plus noise among the kept classes
    token: jax.Array  # the first class that has it
    logit: jax.Array  # that class's logit
    below: jax.Array  # the mass of the kept classes whose logit is below 0
    at_max: jax.Array  # the number of those whose logit is 0


class Slopes(NamedTuple):
    """The gradient is `at_token` at `token`, and else `-factor * exp(logit - log_total)`."""

    token: jax.Array
    at_token: jax.Array
    factor: jax.Array
    log_total: jax.Array
