"""The CPU backend of `max_unpool`, which avoids the scatter if the pool's windows did not overlap.

The op is not told the pool's windows, so it guesses them from the two shapes: a value's box is its
block of the output, if that is cut evenly. Indices that lie outside their boxes take the reference.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._ops.pooling import unpool_reference
from jaxgpuops._ops.pooling.geometry import along, likely_strides, with_spatial
from jaxgpuops._triton import tiling

_MOST_CELLS = 32  # of a box

max_unpool_backward = unpool_reference.max_unpool_backward


def _in_own_boxes(
    y: jax.Array, indices: jax.Array, *, dims: range, sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Unpools indices that all lie in their own boxes, by comparing each with its box's cells."""
    # Each spatial axis of the output becomes two, the box and the cell in it. These are the second.
    within = [dim - (len(dims) - 1 - i) for i, dim in enumerate(dims)]
    split = [n for dim, size in zip(dims, sizes) for n in (y.shape[dim], size // y.shape[dim])]
    positions = jnp.arange(math.prod(sizes), dtype=jnp.int32).reshape(split)
    is_here = jnp.expand_dims(indices, within) == along(positions, dims[-1], y.ndim + len(dims))
    out = jnp.where(is_here, jnp.expand_dims(y, within), 0)
    return out.reshape(with_spatial(y.shape, dims, sizes)), (indices >= 0).astype(jnp.uint8)


def max_unpool(
    y: jax.Array, indices: jax.Array, *, dims: range, sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Returns the result, and for each value a flag that is 0 if it is not in the result.

    If a pool's windows tiled the output, each index lies in its own box, and nothing is scattered.
    """
    small = [y.shape[dim] for dim in dims]
    box, steps = likely_strides(small, sizes), tiling.strides(sizes, len(sizes))
    anywhere = functools.partial(unpool_reference.max_unpool, dims=dims, sizes=sizes)
    if tuple(np.multiply(small, box)) != sizes or math.prod(box) > _MOST_CELLS:
        return anywhere(y, indices)
    distance = indices  # from the corner of the box
    for dim, count, side, step in zip(dims, small, box, steps):
        distance -= along(jnp.arange(count, dtype=jnp.int32) * (side * step), dim, y.ndim)
    in_box = [distance == int(np.dot(cell, steps)) for cell in np.ndindex(box)]
    in_own_boxes = functools.partial(_in_own_boxes, dims=dims, sizes=sizes)
    return lax.cond(
        functools.reduce(jnp.logical_or, in_box).all(), in_own_boxes, anywhere, y, indices
    )
