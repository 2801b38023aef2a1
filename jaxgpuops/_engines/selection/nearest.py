"""The op `NEAREST`: each query's k best points, and the gradient of their scores.

`points` is `[count, n]`, which all the queries `[..., width]` share, or `[..., count, n]` for the
queries `[..., queries, width]`. With `rows`, point i is the row `rows[i]` of shared points.
"""

import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._core.call import MeshAxes, Vmapped
from jaxgpuops._engines.rows.shards import CLASSES, Columns, Uneven
from jaxgpuops._engines.segments import readers, reductions, shards
from jaxgpuops._engines.segments.jobs import DROPPED, Reduce
from jaxgpuops._engines.selection import CPU, JNP, KERNELS, Backend
from jaxgpuops._engines.selection.points import Pairs, Points
from jaxgpuops._engines.selection.top_k import as_rows, merged, own_indices
from jaxgpuops.extend import Saved, define_op_over


def _as_clouds(
    queries: jax.Array, points: jax.Array, bits: int | None, rows: Any, mask: Any
) -> tuple[jax.Array, Points]:
    """Gives the queries and the points exactly one axis of clouds."""
    batch = points.ndim - 2
    clouds, count = math.prod(points.shape[:batch]), math.prod(queries.shape[batch:-1])
    mask = None if mask is None else mask.reshape(clouds, mask.shape[-1])
    stored = points.reshape(clouds, *points.shape[batch:])
    return queries.reshape(clouds, count, queries.shape[-1]), Points(stored, bits, rows, mask)


def _forward(
    backend: Backend,
    queries: jax.Array,
    points: jax.Array,
    rows: jax.Array | None,
    mask: jax.Array | None,
    *,
    k: int,
    metric: str,
    bits: int | None,
    mesh_axes: MeshAxes,
    uneven: Uneven,
    vmapped: Vmapped,
) -> dict[str, jax.Array]:
    own_queries, own = _as_clouds(queries, points, bits, rows, mask)
    columns = Columns.of(own.length, mesh_axes, uneven)
    if columns.is_real is not None:
        is_real = jnp.broadcast_to(columns.is_real, (len(own.stored), own.length))
        own = own._replace(mask=is_real if own.mask is None else own.mask & is_real)
    if own.length:
        found = backend.nearest(own_queries, own, min(k, own.length), metric, vmapped.examples)
    else:
        empty = own_queries[..., :0].astype(wide(jnp.promote_types(queries.dtype, own.dtype)))
        found = empty, empty.astype(jnp.int32)
    best = as_rows(found[0]), as_rows(found[1])
    scores, indices = merged(backend, best, columns.first, columns.split_over, k)
    shape = (*queries.shape[:-1], k)
    return {
        "scores": (0 - scores if metric == "l2" else scores).reshape(shape),
        "indices": jnp.where(scores == -jnp.inf, -1, indices).reshape(shape),
    }


def _backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: dict[str, jax.Array],
    queries: jax.Array,
    points: jax.Array,
    rows: jax.Array | None,
    mask: jax.Array | None,
    *,
    k: int,
    metric: str,
    bits: int | None,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    uneven: Uneven,
) -> dict[str, jax.Array]:
    """Gathers each query's k points, and sums the pairs' slopes by query and by point."""
    own_queries, own = _as_clouds(queries, points, bits, rows, None)
    if own.length == 0:
        return {"queries": jnp.zeros_like(queries), "points": jnp.zeros_like(points)}
    columns, shape = Columns.of(own.length, mesh_axes, uneven), (*own_queries.shape[:2], k)
    indices = own_indices(outputs["indices"].reshape(shape), columns.first, own.length)
    pairs = Pairs(indices, cotangent.reshape(shape))
    by_query, by_pair = backend.slopes(own_queries, own, pairs, metric, "points" in wanted)
    total = shards.summed(by_query, columns.split_over)
    gradients = {"queries": total.astype(queries.dtype).reshape(queries.shape)}
    if "points" in wanted:
        clouds, held, _ = own.stored.shape
        ids = own.row_of(jnp.maximum(indices, 0)) + lax.broadcasted_iota(jnp.int32, shape, 0) * held
        ids = jnp.where(indices < 0, DROPPED, ids).ravel()
        job = Reduce(
            reductions.SUM, readers.ROWS, as_rows(by_pair), ids, clouds * held, points.dtype
        )
        gradients["points"] = backend.segments.reduce(job).value.reshape(points.shape)
    return gradients


def _signature(points: jax.Array, rows: jax.Array | None, **_: Any) -> str:
    cloud, query = ("", "...") if points.ndim == 2 else ("...", "... q")
    point = CLASSES if rows is None else "_"
    return (
        f"queries: {query} _, points: {cloud} {point} _, rows: _, mask: {cloud} {point} "
        f"-> scores: {query} _, indices: {query} _"
    )


NEAREST = define_op_over(
    "nearest",
    _forward,
    _backward,
    JNP,
    KERNELS,
    CPU,
    axes=_signature,
    saves=Saved(["queries", "points", "rows"], ["indices"]),
)
