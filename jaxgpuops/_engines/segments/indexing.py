"""`take` and `total`, a gather and a scatter-add of rows that are each other's transposes.

XLA's scatter adds a segment's rows one by one, so that in float32 its error grows with their
number. `total` is accurate at any length, and because the two are primitives, so is every
derivative that JAX takes of either. Ids outside the table are dropped.

The primitives take a table `[*batch, count, *features]`, ids `[*batch, *entries]`, and rows
`[*batch, *entries, *features]`. The parameter `batch` counts the axes that vmap has added.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad, batching, mlir

from jaxgpuops._core import jax_private, meshes, opaque
from jaxgpuops._core.arguments import within
from jaxgpuops._core.table import REFERENCE
from jaxgpuops._engines.segments import row_masks

# Adding this many float32 terms one by one leaves a relative error of at most 4e-6.
SHORT = 128
# One row in this many is counted. The chance that a segment of 400 rows passes for short is 4e-9.
_SAMPLED = 8
# Up to this width, or this many elements, finding the long segments costs more than float64 does.
_NARROW, _SMALL = 8, 2**15
# The elements that are cast to float64 at a time: an eighth of all, within these bounds.
_LEAST_CHUNK, _MOST_CHUNK = 2**12, 2**14

_take = jax_private.primitive("jaxgpuops_take")
_total = jax_private.primitive("jaxgpuops_total")


def take(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `table[ids]`, with zeros for the ids that are dropped."""
    return _take.bind(*meshes.vary_together([table, ids]), batch=0)[0]


def total(rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Returns `[count, ...]`, whose row i is the sum of the rows that have the id i."""
    return _total.bind(*meshes.vary_together([rows, ids]), count=count, batch=0)[0]


def scatter(method: str, start: Any, rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Runs XLA's own scatter, such as `"max"`, into `count` rows that are filled with `start`."""
    table = jnp.full((count, *rows.shape[ids.ndim :]), np.array(start, rows.dtype))
    return updated(method, table, ids, rows)


def updated(method: str, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """`table.at[ids].method(rows)`, such as `"set"`, without the rows whose ids are dropped.

    The scatter is opaque code, or else checkify would report each dropped id as out of bounds.
    """
    arrays = meshes.vary_together([table, ids, rows])
    types = (jax.typeof(arrays[0]).update(weak_type=False),)
    code = opaque.Code(method, lambda *given: [_update(method, *given)], types, REFERENCE)
    return opaque.bind(code, *arrays)[0]


def _update(method: str, table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    if table.shape[0] == 0:
        return table
    return getattr(table.at[ids], method)(rows, mode="drop", wrap_negative_indices=False)


def _gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    if table.shape[0] == 0:
        return jnp.zeros((*ids.shape, *table.shape[1:]), table.dtype)
    return table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _is_reused(table: jax.Array, ids: jax.Array) -> bool:
    sizes = table.shape[0], ids.size
    return not any(map(jax.export.is_symbolic_dim, sizes)) and 4 * sizes[0] <= sizes[1]


def _cpu_gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    if table.shape[0] == 0 or table.dtype != jnp.float32:
        return _gather(table, ids)
    if _is_reused(table, ids):  # XLA would compute a row of the table anew for each of its uses
        table = lax.optimization_barrier(table)
    rows = table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)  # XLA clamps
    return row_masks.on_a_cpu(~within(ids, table.shape[0]), rows, 0)


def _plain_total(rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    return _update("add", jnp.zeros((count, *rows.shape[ids.ndim :]), rows.dtype), ids, rows)


def _float64_total(rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    return _plain_total(rows.astype(jnp.float64), ids, count).astype(rows.dtype)


def _chunked_total(rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """`_float64_total` without a copy of the rows, which XLA would make on a CPU."""
    elements = min(max(rows.size // 8, _LEAST_CHUNK), _MOST_CHUNK)
    size = min(max(elements // rows.shape[1], 1), len(ids))
    chunks, rest = divmod(len(ids), size)

    def add_chunk(index: jax.Array, sums: jax.Array) -> jax.Array:
        own_ids, own_rows = (lax.dynamic_slice_in_dim(a, index * size, size) for a in (ids, rows))
        return _update("add", sums, own_ids, own_rows.astype(sums.dtype))

    last = slice(len(ids) - rest, None)
    sums = _plain_total(rows[last].astype(jnp.float64), ids[last], count)
    return lax.fori_loop(0, chunks, add_chunk, sums).astype(rows.dtype)


def _scrambled(size: int) -> jax.Array:
    """31 bits that look random for each position, so that no pattern of ids lines up with them."""
    bits = lax.iota(jnp.uint32, size)
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return (bits ^ (bits >> 16)).astype(jnp.int32) & np.int32(2**31 - 1)


def estimated_sizes(ids: jax.Array, count: int) -> jax.Array:
    """Estimates each segment's number of rows, by counting one row in every `_SAMPLED`."""
    samples = len(ids) // _SAMPLED
    positions = lax.iota(jnp.int32, samples) * _SAMPLED + (_scrambled(samples) & (_SAMPLED - 1))
    return _plain_total(jnp.full(samples, _SAMPLED, jnp.int32), _gather(ids, positions), count)


class Slots(NamedTuple):
    """Splits each long segment's sum into short partial sums, so that float32 stays accurate.

    A slot holds one partial sum. A long segment's rows are dealt out to slots of its own, which are
    then added up.
    """

    targets: jax.Array  # for each row its segment, or `count` plus its slot
    firsts: jax.Array  # for each segment its first slot, or -1
    capacity: int

    @classmethod
    def of(cls, ids: jax.Array, sizes: jax.Array) -> "Slots":
        """Assigns the slots, given each row's id and each segment's estimated size."""
        count, is_long = len(sizes), sizes > SHORT
        # A long segment gets a power of two of slots.
        masks = jnp.where(is_long, (1 << (32 - lax.clz((sizes - 1) // SHORT))) - 1, 0)
        owned = jnp.where(is_long, masks + 1, 0)
        firsts = jnp.where(is_long, jnp.cumsum(owned, dtype=jnp.int32) - owned, -1)
        bases = jnp.where(is_long, count + firsts, lax.iota(jnp.int32, count))
        base, mask = (
            a.at[ids].get(mode="clip", wrap_negative_indices=False) for a in (bases, masks)
        )
        targets = jnp.where((ids >= 0) & (ids < count), base + (_scrambled(len(ids)) & mask), -1)
        return cls(targets, firsts, 2 * len(ids) // SHORT)

    def folded(self, sums: jax.Array, parts: jax.Array, add: Callable[..., Any] = total) -> Any:
        """Returns the short segments' `sums`, with the long ones' added from the slots' `parts`."""
        segments, slots = lax.iota(jnp.int32, len(sums)), lax.iota(jnp.int32, self.capacity)
        owners = scatter("max", -1, segments, self.firsts, self.capacity)  # -1 but in a first slot
        leaders = lax.cummax(jnp.where(owners >= 0, slots, 0))
        return _update("add", sums, owners, add(parts, leaders, self.capacity))


def _split_total(rows: jax.Array, ids: jax.Array, sizes: jax.Array) -> jax.Array:
    count, slots = len(sizes), Slots.of(ids, sizes)
    if 2 * count < len(ids):  # copying the sums costs less than a second pass over the rows
        sums, parts = jnp.split(_plain_total(rows, slots.targets, count + slots.capacity), [count])
    else:
        sums = _plain_total(rows, slots.targets, count)
        parts = _plain_total(rows, slots.targets - count, slots.capacity)
    return slots.folded(sums, parts, add=_chunked_total)


def _cpu_total(rows: jax.Array, ids: jax.Array, count: int) -> jax.Array:
    """Computes `total` of `[rows, width]` on one CPU device, nearly as fast as a plain scatter."""
    if (rows.shape[1] <= _NARROW or rows.size <= _SMALL) and count <= len(ids):
        return _chunked_total(rows, ids, count)
    sizes = estimated_sizes(ids, count)
    return lax.cond(
        sizes.max() > SHORT,
        lambda: _split_total(rows, ids, sizes),
        lambda: _plain_total(rows, ids, count),
    )


def _flat_cpu_total(rows: jax.Array, ids: jax.Array, count: int, batch: int) -> jax.Array:
    """Offsets each example's ids, so that one scatter serves the batch."""
    examples, features = math.prod(ids.shape[:batch]), rows.shape[ids.ndim :]
    numbered = ids.reshape(examples, -1)
    if examples > 1:
        starts = count * lax.broadcasted_iota(ids.dtype, numbered.shape, 0)
        numbered = jnp.where((numbered >= 0) & (numbered < count), numbered + starts, -1)
    sums = _cpu_total(rows.reshape(ids.size, -1), numbered.ravel(), examples * count)
    return sums.reshape(*ids.shape[:batch], count, *features)


def _mapped(function: Callable[..., jax.Array], batch: int) -> Callable[..., jax.Array]:
    return _mapped(jax.vmap(function), batch - 1) if batch else function


def _lower(function: Callable[..., jax.Array], context: Any, *values: Any) -> Any:
    return meshes.lower_untyped(lambda *arrays: [function(*arrays)], context, values)


def _lower_take(context: Any, *values: Any, batch: int, gather: Any = _gather) -> Any:
    return _lower(_mapped(gather, batch), context, *values)


def _lower_total(context: Any, *values: Any, count: int, batch: int, platform: str | None) -> Any:
    rows, ids = context.avals_in
    is_static = not any(map(jax.export.is_symbolic_dim, (*rows.shape, count)))
    is_short = is_static and (math.prod(ids.shape[batch:]) <= SHORT or rows.size * count == 0)
    is_on_kernels = jax_private.is_replaced(context, lax.scatter_add_p)  # in opaque code
    if rows.dtype != jnp.float32 or is_short or is_on_kernels or platform is None:
        return _lower(
            _mapped(functools.partial(_plain_total, count=count), batch), context, *values
        )
    fits_int32 = is_static and ids.size + math.prod(ids.shape[:batch]) * count < 2**31
    # XLA can split a single scatter over devices, but would gather the rows for a loop.
    if platform == "cpu" and fits_int32 and jax_private.mesh_to_partition(context) is None:
        function: Any = functools.partial(_flat_cpu_total, count=count, batch=batch)
    else:
        function = _mapped(functools.partial(_float64_total, count=count), batch)
    # Only the tracing has x64. Lowering with it would take symbolic sizes, int32, for int64.
    return _lower(jax.enable_x64()(function), context, *values)


def _resized(type_: Any, shape: tuple[int, ...]) -> Any:
    whole = type_.sharding.update(spec=jax.P(*[None] * len(shape)))
    return type_.update(shape=shape, sharding=whole, weak_type=False)


@_take.def_abstract_eval
def _rows_type(table: Any, ids: Any, *, batch: int) -> Any:
    return [_resized(table, (*ids.shape, *table.shape[batch + 1 :]))]


@_total.def_abstract_eval
def _table_type(rows: Any, ids: Any, *, count: int, batch: int) -> Any:
    return [_resized(rows, (*ids.shape[:batch], count, *rows.shape[ids.ndim :]))]


def _transpose_take(cotangents: Any, table: Any, ids: jax.Array, *, batch: int) -> list[Any]:
    if isinstance(cotangents[0], ad.Zero):
        return [None, None]
    return [*_total.bind(*cotangents, ids, count=table.aval.shape[batch], batch=batch), None]


def _transpose_total(cotangents: Any, _rows: Any, ids: jax.Array, *, batch: int, **_: Any) -> Any:
    if isinstance(cotangents[0], ad.Zero):
        return [None, None]
    return [*_take.bind(*cotangents, ids, batch=batch), None]


def _vmap(
    primitive: Any, arrays: Sequence[Any], dims: Sequence[Any], *, batch: int, **rest: Any
) -> tuple[list[jax.Array], list[int]]:
    (values, ids), (values_dim, ids_dim) = arrays, dims
    if ids_dim is None:  # one more feature
        [result] = primitive.bind(jnp.moveaxis(values, values_dim, -1), ids, batch=batch, **rest)
        return [result], [result.ndim - 1]
    if values_dim is None and primitive is _take:  # more entries, so the table has one gradient
        return _take.bind(values, jnp.moveaxis(ids, ids_dim, batch), batch=batch), [batch]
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
mlir.register_lowering(_take, functools.partial(_lower_take, gather=_cpu_gather), "cpu")
# Other platforms have no float64.
for _platform in ("cpu", "cuda", "rocm", None):
    mlir.register_lowering(_total, functools.partial(_lower_total, platform=_platform), _platform)
