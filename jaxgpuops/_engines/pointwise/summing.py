"""Sums in jnp that stay accurate at any length, and broadcasts whose gradients are such sums.

On a CPU, XLA adds pairwise along adjacent axes, but not across a gap between them. So a long run
of axes is summed on its own, behind a barrier that keeps XLA from merging it with the rest.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

_MANY_TERMS = 2**12


def _long_run(shape: Sequence[int], axes: Collection[int]) -> tuple[int, ...]:
    """Returns adjacent axes among `axes` to sum before the others, or () if one sum will do."""

    def terms(run: Sequence[int]) -> float:
        count = math.prod(shape[axis] for axis in run)
        return math.inf if jax.export.is_symbolic_dim(count) else count

    present = [axis for axis in range(-len(shape), 0) if shape[axis] != 1]
    groups = itertools.groupby(present, lambda axis: axis in axes)
    runs = [tuple(run) for is_summed, run in groups if is_summed]
    longest = max(runs, key=terms, default=())
    return longest if len(runs) > 1 and terms(longest) >= _MANY_TERMS else ()


def total(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Sums `x`, in its own dtype, over axes that count from the end."""
    if run := _long_run(x.shape, axes):
        x = lax.optimization_barrier(jnp.sum(x, run, x.dtype, keepdims=True))
    return jnp.sum(x, axes, x.dtype) if axes else x


def broadcast(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Broadcasts `x` to `shape`, so that its gradient is summed as accurately as by `total`."""
    axes = range(-len(shape), 0)
    repeated = [axis for axis in axes if axis < -x.ndim or x.shape[axis] == 1]
    if run := _long_run(shape, repeated):
        partial_shape = [1 if axis in run else shape[axis] for axis in axes]
        x = lax.optimization_barrier(jnp.broadcast_to(x, partial_shape))
    return jnp.broadcast_to(x, shape)
