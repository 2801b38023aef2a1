"""The gather and the scatters of rows that the references are written with.

`take(table, ids)` is `table[ids]`, and `total(rows, ids, count)` is a segment sum. Both drop the
ids that are outside the table.

XLA's scatter adds a segment's rows one by one, so in float32 its error grows with their number.
`total` therefore adds in float64. The two are primitives, and each other's transposes, so that
every derivative that JAX takes of either is as accurate, and none needs x64 to be on.

The primitives take a table `[*batch, count, *features]`, ids `[*batch, *entries]`, and rows
`[*batch, *entries, *features]`. The parameter `batch` counts the axes that vmap has added.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir

from jaxgpuops._core import jax_private, meshes, opaque
from jaxgpuops._core.arguments import invalid_value
from jaxgpuops._core.table import REFERENCE

_take = jax_private.primitive("jaxgpuops_take")
_total = jax_private.primitive("jaxgpuops_total")


def take(table: jax.Array, ids: jax.Array, dtype: Any = None) -> jax.Array:
    """Returns `table[ids]`, with zeros for the ids that are dropped.

    The rows are cast to `dtype` after the gather, and their cotangents are added before the cast
    back. So a half-precision table is not copied, and its gradient is rounded only once.
    """
    arrays = meshes.vary_together([table, ids])
    return _take.bind(*arrays, dtype=jnp.dtype(dtype or table.dtype), batch=0)[0]


def total(rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Returns `[count, ...]`, whose row i is the sum of the rows that have the id i."""
    arrays = meshes.vary_together([rows, ids])
    return _total.bind(*arrays, count=count, dtype=rows.dtype, batch=0)[0]


def scatter(method: str, start: Any, rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Runs XLA's own scatter, such as `"max"`, into `count` rows that are filled with `start`."""
    table = jnp.full((count, *rows.shape[ids.ndim :]), np.array(start, rows.dtype))
    return updated(method, table, ids, rows)


def updated(method: str, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `table.at[ids].method(rows)`, such as `"set"`, without the rows of dropped ids.

    The scatter is opaque code, or else checkify would report each dropped id as out of bounds.
    """
    arrays = meshes.vary_together([table, ids, rows])
    types = (jax.typeof(arrays[0]).update(weak_type=False),)
    code = opaque.Code(method, lambda *given: [_update(method, *given)], types, REFERENCE)
    return opaque.bind(code, *arrays)[0]


def cleared(is_dropped: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `[n, width]` rows, with 0 in those for which `is_dropped` holds."""
    return jnp.where(is_dropped[:, None], np.array(0, rows.dtype), rows)


def invalid(is_bad: jax.Array, rows: jax.Array, dtype: Any) -> jax.Array:
    """Sets the bad rows to the value that stands for bad input in `dtype`: NaN for floats."""
    return jnp.where(is_bad[:, None], np.array(invalid_value(dtype), rows.dtype), rows)


def _update(method: str, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    if table.shape[0] == 0:
        return table
    return getattr(table.at[ids], method)(rows, mode="drop", wrap_negative_indices=False)


# The rules of the two primitives.


def _lower(function: Callable[..., jax.Array], batch: int, context: Any, values: Any) -> Any:
    for _ in range(batch):
        function = jax.vmap(function)
    return meshes.lower_untyped(lambda *arrays: [function(*arrays)], context, values)


def _lower_take(context: Any, *values: Any, dtype: Any, batch: int) -> Any:
    def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
        if table.shape[0] == 0:
            return jnp.zeros((*ids.shape, *table.shape[1:]), dtype)
        rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return rows.astype(dtype)

    return _lower(gather, batch, context, values)


def _lower_total(
    context: Any, *values: Any, count: int, dtype: Any, batch: int, has_float64: bool
) -> Any:
    # In opaque code on a GPU, the scatter becomes the segment kernel, which is accurate as it is.
    is_on_kernels = jax_private.is_replaced(context, lax.scatter_add_p)
    in_float64 = has_float64 and context.avals_in[0].dtype == jnp.float32 and not is_on_kernels

    def scatter_add(rows: jax.Array, ids: jax.Array) -> jax.Array:
        rows = rows.astype(jnp.float64) if in_float64 else rows
        zeros = jnp.zeros((count, *rows.shape[ids.ndim :]), rows.dtype)
        return _update("add", zeros, ids, rows).astype(dtype)

    with jax.enable_x64(in_float64 or jax.enable_x64.value):
        return _lower(scatter_add, batch, context, values)


def _result_type(operand: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    whole = operand.sharding.update(spec=jax.P(*[None] * len(shape)))
    return operand.update(shape=shape, dtype=dtype, sharding=whole, weak_type=False)


@_take.def_abstract_eval
def _rows_type(table: Any, ids: Any, *, dtype: Any, batch: int) -> Any:
    return [_result_type(table, (*ids.shape, *table.shape[batch + 1 :]), dtype)]


@_total.def_abstract_eval
def _table_type(rows: Any, ids: Any, *, count: int, dtype: Any, batch: int) -> Any:
    return [_result_type(rows, (*ids.shape[:batch], count, *rows.shape[ids.ndim :]), dtype)]


def _transpose_take(cotangents: Any, table: Any, ids: jax.Array, *, batch: int, **_: Any) -> Any:
    if isinstance(cotangents[0], ad.Zero):
        return [None, None]
    count, dtype = table.aval.shape[batch], table.aval.dtype
    return [*_total.bind(*cotangents, ids, count=count, dtype=dtype, batch=batch), None]


def _transpose_total(cotangents: Any, rows: Any, ids: jax.Array, *, batch: int, **_: Any) -> Any:
    if isinstance(cotangents[0], ad.Zero):
        return [None, None]
    return [*_take.bind(*cotangents, ids, dtype=rows.aval.dtype, batch=batch), None]


def _vmap(
    primitive: Any, arrays: Sequence[Any], dims: Sequence[Any], *, batch: int, **rest: Any
) -> tuple[list[jax.Array], list[int]]:
    (values, ids), (values_dim, ids_dim) = arrays, dims
    if ids_dim is None:  # one more feature
        [result] = primitive.bind(jnp.moveaxis(values, values_dim, -1), ids, batch=batch, **rest)
        return [result], [result.ndim - 1]
    if values_dim is None and primitive is _take:  # more entries, so the table has one gradient
        return _take.bind(values, jnp.moveaxis(ids, ids_dim, batch), batch=batch, **rest), [batch]
    ids = jnp.moveaxis(ids, ids_dim, 0)
    if values_dim is None:
        values, values_dim = lax.broadcast(values, ids.shape[:1]), 0
    return primitive.bind(jnp.moveaxis(values, values_dim, 0), ids, batch=batch + 1, **rest), [0]


def _jvp(primitive: Any, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    results = primitive.bind(*primals, **params)
    if isinstance(tangents[0], ad.Zero):
        return results, [ad.Zero(jax.typeof(results[0]).to_tangent_aval())]
    return results, primitive.bind(tangents[0], primals[1], **params)


for _primitive, _transpose in ((_take, _transpose_take), (_total, _transpose_total)):
    ad.primitive_jvps[_primitive] = functools.partial(_jvp, _primitive)
    ad.primitive_transposes[_primitive] = _transpose
    batching.primitive_batchers[_primitive] = functools.partial(_vmap, _primitive)
mlir.register_lowering(_take, _lower_take)
mlir.register_lowering(_total, functools.partial(_lower_total, has_float64=False))
for _platform in ("cpu", "cuda", "rocm"):
    mlir.register_lowering(_total, functools.partial(_lower_total, has_float64=True), _platform)
