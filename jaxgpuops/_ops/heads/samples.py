"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._ops.heads import functions
from jaxgpuops._ops.heads.tokens import TokenStats


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a function and its arguments for each op, by the op's name."""
    rng = np.random.default_rng(0)
    x, kernel = (rng.standard_normal(shape, np.float32) / 2 for shape in [(24, 16), (16, 40)])
    labels = rng.integers(0, 40, 24, np.int32)

    def focal(stats: TokenStats) -> jax.Array:
        return -jnp.square(jnp.expm1(stats.log_prob)) * stats.log_prob

    def distilled(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return functions.linear_kl_divergence(x, kernel, x[::-1], kernel, reduction="mean")

    args = [x, kernel, labels]
    return {
        "linear_cross_entropy": (partial(functions.linear_cross_entropy, reduction="mean"), args),
        "linear_log_probs": (functions.linear_log_probs, args),
        "linear_token_loss": (partial(functions.linear_token_loss, focal, reduction="mean"), args),
        "linear_kl_divergence": (distilled, [x, kernel]),
    }
