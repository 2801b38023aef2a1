"""The op `TOP_K`, and the steps that every selection shares: empty slots, and merging devices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import lowest
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.rows.shards import CLASSES, Columns, Uneven
from jaxgpuops._engines.segments.jobs import Over
from jaxgpuops._engines.selection import CPU, JNP, KERNELS, Backend
from jaxgpuops._engines.selection.points import along
from jaxgpuops.extend import Saved, define_op_over

type Best = tuple[jax.Array, jax.Array]  # values and indices, `[rows, k]`, best first


def as_rows(x: jax.Array) -> jax.Array:
    """Merges all axes but the last."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def padded(best: Best, k: int) -> Best:
    """Adds empty slots, with the worst value and the index -1, up to k."""
    values, indices = best
    edges = [(0, 0, 0), (0, k - values.shape[1], 0)]
    worst = jnp.array(lowest(values.dtype), values.dtype)
    return lax.pad(values, worst, edges), lax.pad(indices, jnp.int32(-1), edges)


def best_of(backend: Backend, x: jax.Array, k: int) -> Best:
    """Returns the k best entries of `[rows, length]`, or all if there are fewer."""
    return backend.top_k(x, min(k, x.shape[1])) if x.shape[1] else (x, x.astype(jnp.int32))


def merged(
    backend: Backend, own: Best, first: Any, over: Over, k: int, has_gaps: bool = False
) -> Best:
    """Returns the k best of all devices' candidates. This device's index 0 is `first` overall.

    `has_gaps` says whether the candidates may have empty slots.
    """
    if not over:
        return padded(own, k)
    values, indices = own[0], jnp.where(own[1] < 0, -1, own[1] + first)
    values, indices = (lax.all_gather(a, over, axis=1, tiled=True) for a in (values, indices))
    if has_gaps:  # an empty slot must lose even to a later device's entry of the worst value
        _, at = backend.top_k((indices >= 0).astype(jnp.int32), indices.shape[1])
        values, indices = along(values, at), along(indices, at)
    values, at = backend.top_k(values, min(k, values.shape[1]))
    return padded((values, along(indices, at)), k)


def own_indices(indices: jax.Array, first: Any, count: int) -> jax.Array:
    """Counts indices from this device's `first`, with -1 for those outside its `count`."""
    return jnp.where((indices >= first) & (indices - first < count), indices - first, -1)


def without_padding(x: jax.Array, columns: Columns) -> jax.Array:
    """Gives the worst value to the columns that only pad this device's part."""
    worst = jnp.array(lowest(x.dtype), x.dtype)
    return x if columns.is_real is None else jnp.where(columns.is_real, x, worst)


def _forward(
    backend: Backend, x: jax.Array, *, k: int, mesh_axes: MeshAxes, uneven: Uneven
) -> dict[str, jax.Array]:
    columns = Columns.of(x.shape[-1], mesh_axes, uneven)
    own = best_of(backend, without_padding(as_rows(x), columns), k)
    values, indices = merged(backend, own, columns.first, columns.split_over, k)
    if columns.is_real is not None:
        indices = jnp.where(indices < uneven[CLASSES], indices, -1)
    return {
        "values": values.reshape(*x.shape[:-1], k),
        "indices": indices.reshape(*x.shape[:-1], k),
    }


def _backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: dict[str, jax.Array],
    x: jax.Array,
    *,
    k: int,
    mesh_axes: MeshAxes,
    uneven: Uneven,
) -> dict[str, jax.Array]:
    length = x.shape[-1]
    first = Columns.of(length, mesh_axes, uneven).first
    indices = own_indices(as_rows(outputs["indices"]), first, length)
    return {"x": backend.place(as_rows(cotangent), indices, length).reshape(x.shape)}


TOP_K = define_op_over(
    "top_k",
    _forward,
    _backward,
    JNP,
    KERNELS,
    CPU,
    axes=f"x: ... {CLASSES} -> values: ... _, indices: ... _",
    saves=Saved(outputs=["indices"]),
)
