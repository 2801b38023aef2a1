"""The CPU backend of the pools: the passes of `../reference.py`, in jnp that a CPU runs faster.

On a CPU, XLA vectorises slices and selects, but not gathers, scatters or `argmax`. So `maxima.py`
and `sums.py` build the windows from slices, and `gathering.py` computes gradients with no scatter.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import widen
from jaxgpuops._ops.pooling import reference
from jaxgpuops._ops.pooling.cpu import gathering, maxima, sums
from jaxgpuops._ops.pooling.geometry import Geometry, planes

_LEAST_CHANNELS = 16  # that make a gather of whole rows faster than a scatter


def _stored(of_windows: Any) -> Any:
    """Makes XLA store arrays that have one value per window.

    A CPU would otherwise compute them anew, forward pass and all, for each input of a window.
    """
    return jax.tree.map(jax.lax.optimization_barrier, of_windows)


def max_pool(
    x: jax.Array, blend: jax.Array | None, *, geometry: Geometry, with_place: bool, **scales: float
) -> tuple[jax.Array, jax.Array | None]:
    """Returns `alpha * max + beta * blend`, and if asked, each maximum's place in its window."""
    pooled, place = maxima.winners(x, geometry)
    return reference.blended(pooled, blend, **scales).astype(x.dtype), place if with_place else None


def max_pool_backward(
    dy: jax.Array, x: jax.Array, *, place: jax.Array, geometry: Geometry, alpha: float
) -> jax.Array:
    """Returns the gradient of `x`, of which only the shape and dtype are read."""
    dy, place = _stored((dy, place))
    is_regular = not any(axis.adaptive for axis in geometry.axes)
    has_rows = planes(x.shape, geometry.dims).channels >= _LEAST_CHANNELS
    if (is_regular or has_rows) and gathering.fits(geometry.by_dim):
        return gathering.gathered(alpha * widen(dy), place, geometry.by_dim).astype(x.dtype)
    return reference.max_pool_backward(dy, x, place=place, geometry=geometry, alpha=alpha)


def avg_pool(
    x: jax.Array, blend: jax.Array | None, *, geometry: Geometry, **scales: float
) -> jax.Array:
    """Returns `alpha * mean + beta * blend` for each window."""
    mean = sums.sums(x, geometry.by_dim) / reference.counts(x, geometry)
    return reference.blended(mean, blend, **scales).astype(x.dtype)


def avg_pool_backward(
    dy: jax.Array, x: jax.Array, *, geometry: Geometry, alpha: float
) -> jax.Array:
    """Returns the gradient of `x`, of which only the shape and dtype are read."""
    shares = widen(_stored(dy)) * (alpha / jnp.maximum(reference.counts(x, geometry), 1))
    if all(axis.is_global for axis in geometry.axes):  # rounds once for each window
        shares = _stored(shares.astype(x.dtype))
    return sums.spread(shares, geometry.by_dim).astype(x.dtype)
