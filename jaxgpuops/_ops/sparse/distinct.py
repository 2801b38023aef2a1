"""Finds the distinct rows that gather indices name: by marks in a short table, else by a sort.

Either way the work grows with the indices, and not with the table. A negative index stays so.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._engines.segments.indexing import scatter, take, total
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._engines.segments.sorting import sort

# Up to this many rows for each index, a few passes over one number per row cost less than a sort.
_ROWS_PER_INDEX = 8


def _is_short(rows: Any, gather_indices: jax.Array) -> bool:
    is_static = not any(map(jax.export.is_symbolic_dim, (rows, gather_indices.size)))
    return is_static and 0 < rows <= _ROWS_PER_INDEX * gather_indices.size


def _listed(ids: jax.Array, slots: jax.Array, is_new: jax.Array, size: Any) -> jax.Array:
    return scatter("set", DROPPED, ids, jnp.where(is_new, slots, DROPPED), size)


def numbered(gather_indices: jax.Array, rows: Any, size: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the first `size` distinct indices, and each index's rank among the distinct ones.

    The distinct indices are in increasing order, and padded with DROPPED.
    """
    if _is_short(rows, gather_indices):
        is_used = scatter("set", 0, jnp.ones_like(gather_indices), gather_indices, rows)
        slots = jnp.cumsum(is_used, dtype=jnp.int32) - 1
        ids = _listed(lax.iota(jnp.int32, rows), slots, is_used != 0, size)
        return ids, jnp.where(gather_indices >= 0, take(slots, gather_indices), gather_indices)
    ordered, order, _ = sort(gather_indices)
    is_new = (ordered >= 0) & (ordered != jnp.append(DROPPED, ordered[:-1]))
    slots = jnp.where(ordered >= 0, jnp.cumsum(is_new, dtype=jnp.int32) - 1, ordered)
    ranks = jnp.zeros_like(slots).at[order].set(slots, unique_indices=True)
    return _listed(ordered, slots, is_new, size), ranks


def is_repeated(gather_indices: jax.Array, rows: Any) -> jax.Array:
    """Returns, for each gather index, whether another one names the same row."""
    if _is_short(rows, gather_indices):
        return take(total(jnp.ones_like(gather_indices), gather_indices, rows), gather_indices) > 1
    ordered, order, _ = sort(gather_indices)
    padded = jnp.pad(ordered, 1, constant_values=DROPPED)
    has_twin = (ordered >= 0) & ((ordered == padded[:-2]) | (ordered == padded[2:]))
    return jnp.zeros_like(has_twin).at[order].set(has_twin, unique_indices=True)
