"""The passes of `table[ids]` and `table[ids] += scales * values`, for ids that all differ.

On a mesh the table, the ids and the values come in `blocks`, as a new first axis. The values are
then split as the table's rows are, and go round the devices one share at a time.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.embeddings.passes import TABLE, table_terms
from jaxgpuops._engines.segments import JNP, KERNELS, rounding, shards, slopes, spreads
from jaxgpuops._engines.segments.jobs import DROPPED, Backend, Dots, Over, Spread, flat
from jaxgpuops.extend import Saved, define_op_over

_BLOCKS = "B"


class _LocalTable:
    """One device's rows of a table, as `[rows, width]`."""

    def __init__(self, table: jax.Array, ids: jax.Array, mesh_axes: MeshAxes) -> None:
        self.rows = flat(table, ids.ndim)
        self.ring: Over = mesh_axes.get(_BLOCKS, ())
        self.over: Over = self.ring or mesh_axes.get(TABLE, ())
        self.ids = ids.ravel()

    def gather_indices(self, ids: jax.Array) -> jax.Array:
        return shards.local_rows(ids, self.rows.shape[0], self.over)

    def in_turns(self, work: Callable[..., Any], kept: Any, passed: Any) -> Any:
        """Runs `kept, passed = work(local ids, kept, passed)` for each device's ids in turn."""
        if not self.ring:
            return work(self.gather_indices(self.ids), kept, passed)
        devices = lax.axis_size(self.ring)
        onward = [(device, (device + 1) % devices) for device in range(devices)]

        def take_turn(_: jax.Array, carry: Any) -> Any:
            kept, (ids, passed) = carry
            kept, passed = work(self.gather_indices(ids), kept, passed)
            return kept, lax.ppermute((ids, passed), self.ring, onward)

        kept, (_, passed) = lax.fori_loop(0, devices, take_turn, (kept, (self.ids, passed)))
        return kept, passed

    def taken(self, backend: Backend) -> jax.Array:
        """The rows for this device's ids, from whichever device holds them."""
        width, dtype = self.rows.shape[1], self.rows.dtype

        def add_own(gather_indices: jax.Array, _: None, found: jax.Array) -> tuple[None, jax.Array]:
            job = Spread(spreads.COPY, gather_indices, width, dtype, source=self.rows)
            return None, found + backend.spread(job)

        return self.in_turns(add_own, None, jnp.zeros((self.ids.size, width), dtype))[1]


def _take_rows(
    backend: Backend, *, table: jax.Array, ids: jax.Array, mesh_axes: MeshAxes
) -> jax.Array:
    rows = _LocalTable(table, ids, mesh_axes).taken(backend)
    return rows.reshape(*ids.shape, *table.shape[2:])


def _take_rows_backward(
    backend: Backend,
    cotangent: jax.Array,
    _outputs: Any,
    *,
    table: jax.Array,
    ids: jax.Array,
    mesh_axes: MeshAxes,
) -> dict[str, jax.Array]:
    ones = jnp.ones(ids.shape, jnp.float32)
    arrays = dict(table=jnp.zeros_like(table), ids=ids, values=cotangent, scales=ones)
    return {"table": _add_rows(backend, **arrays, seed=None, mesh_axes=mesh_axes)}


def _add_rows(
    backend: Backend,
    *,
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    seed: jax.Array | None,
    mesh_axes: MeshAxes,
) -> jax.Array:
    share = _LocalTable(table, ids, mesh_axes)
    if seed is not None:
        first_row = lax.axis_index(share.over) * share.rows.shape[0] if share.over else 0
        seed = rounding.from_row(seed, first_row)

    def add(gather_indices: jax.Array, rows: jax.Array, given: Any) -> tuple[jax.Array, Any]:
        return backend.add_rows(rows, gather_indices, *given, seed), given

    rows, _ = share.in_turns(add, share.rows, (flat(values, ids.ndim), scales.ravel()))
    return rows.reshape(table.shape)


def _add_rows_backward(
    backend: Backend,
    cotangent: jax.Array,
    _outputs: Any,
    *,
    ids: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    **_: Any,
) -> dict[str, jax.Array]:
    share = _LocalTable(cotangent, ids, mesh_axes)
    source, gather_indices = share.rows, share.gather_indices(share.ids)
    if share.ring:
        source = share.taken(backend)
        gather_indices = jnp.where(share.ids >= 0, lax.iota(jnp.int32, len(source)), DROPPED)
    partial_over = mesh_axes.get(TABLE, ())
    gradients = {"table": cotangent}
    if "values" in wanted:
        own = backend.spread(
            Spread(
                spreads.COPY,
                gather_indices,
                source.shape[1],
                values.dtype,
                source,
                weights=scales.ravel(),
            )
        )
        gradients["values"] = shards.summed(own, partial_over).reshape(values.shape)
    if "scales" in wanted:
        x = flat(values, ids.ndim)
        own = backend.dots(
            Dots(gather_indices, slopes.WHOLE, source, x, scales.dtype, weights=scales.ravel())
        )
        gradients["scales"] = shards.summed(own, partial_over).reshape(scales.shape)
    return gradients


def _terms(table: jax.Array, ids: jax.Array) -> tuple[str, str, str]:
    """Returns the `axes` terms of the table, the ids and the values."""
    if ids.ndim == 1:
        rows, features = table_terms(table)
        return rows, "_", f"_ {features}"
    blocks = f"{_BLOCKS} _ {axes.numbered('f', table.ndim - 2)}"
    return blocks, f"{_BLOCKS} _", blocks


def _add_signature(table: jax.Array, ids: jax.Array, **_: Any) -> str:
    text = "table: {0}, ids: {1}, values: {2}, scales: {1}, seed: -> result: {0}"
    return text.format(*_terms(table, ids))


def _saves(*, wanted: Collection[str], **_: Any) -> Saved:
    return Saved(["ids", "scales", *["values"] * ("scales" in wanted)])


TAKE_ROWS = define_op_over(
    "take_rows",
    _take_rows,
    _take_rows_backward,
    JNP,
    KERNELS,
    axes=lambda table, ids: "table: {}, ids: {} -> values: {}".format(*_terms(table, ids)),
    saves=Saved(["table", "ids"]),  # the table only for its sharding
    linear_in=["table"],
)
ADD_ROWS = define_op_over(
    "add_rows",
    _add_rows,
    _add_rows_backward,
    JNP,
    KERNELS,
    axes=_add_signature,
    saves=_saves,
    linear_in=["table, values"],
)
