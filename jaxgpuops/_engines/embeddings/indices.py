"""Checks a caller's indices into a table, and marks those that are ignored or out of range."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID
from jaxgpuops._engines.segments.locating import check_rows


def checked_indices(
    op: str, table: jax.Array, indices: ArrayLike, ignore_index: int | None = None
) -> jax.Array:
    """Returns the indices as int32, with DROPPED where ignored and INVALID where out of range."""
    if table.ndim == 0:
        raise ValueError(f"{op}: table has shape (). Give it a first axis of rows.")
    indices = arguments.as_ids(op, "indices", indices)
    check_rows(op, "table", table.shape[0])
    check_rows(op, "indices", indices.size)
    gather_indices = jnp.where(
        arguments.within(indices, table.shape[0]), indices.astype(jnp.int32), INVALID
    )
    return jnp.where(arguments.equals(indices, ignore_index), DROPPED, gather_indices)
