"""Copies a table's rows between arrays that are laid out, and split over devices, differently.

XLA would gather the whole table on every device for this. Here the table goes by in chunks: every
device sees each chunk, and keeps the part that it owns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import P, lax

from jaxgpuops._core import meshes
from jaxgpuops._engines.segments import shards
from jaxgpuops._engines.segments.indexing import take, updated
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._ops.tables.layout import Layout
from jaxgpuops._ops.tables.placement import Placement

# A chunk is a quarter of one device's share of the table, within these numbers of elements.
_LEAST_CHUNK, _MOST_CHUNK = 2**12, 2**24


class Holder(NamedTuple):
    """An array that holds a table, perhaps beside others."""

    array: jax.Array
    spec: P  # splits its rows, its columns or nothing
    row_of: Callable[[jax.Array], jax.Array]  # maps the table's ids to rows of the array

    @classmethod
    def stored(cls, place: Placement, array: jax.Array, layout: Layout, table: str) -> "Holder":
        """Describes an array of a state."""
        return cls(array, place.spec, lambda ids: layout.stored_row(layout.starts[table] + ids))

    @classmethod
    def plain(cls, place: Placement, array: jax.Array) -> "Holder":
        """Describes a table in its own order."""
        return cls(array, place.spec_for_table(*array.shape), lambda ids: ids)

    def axes_of(self, axis: int) -> Any:
        """Returns the mesh axes that split the rows (0) or the columns (1), or ()."""
        return (*self.spec, None, None)[axis] or ()

    def local_rows(self, part: jax.Array, ids: jax.Array) -> jax.Array:
        """Returns the rows of this device's `part` that hold `ids`, or DROPPED for another's."""
        rows = jnp.where(ids >= 0, self.row_of(ids), DROPPED)
        return shards.local_rows(rows, len(part), self.axes_of(0))

    def read(self, part: jax.Array, ids: jax.Array) -> jax.Array:
        """Returns the whole rows of `ids`, on every device."""
        found = take(part, self.local_rows(part, ids))  # with zeros for another device's rows
        if over := self.axes_of(1):
            return lax.all_gather(found, over, axis=1, tiled=True)
        return shards.summed(found, self.axes_of(0))

    def write(self, part: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns this device's `part`, with what it owns of the whole `rows` of `ids`."""
        if over := self.axes_of(1):
            width = part.shape[1]
            rows = lax.dynamic_slice_in_dim(rows, lax.axis_index(over) * width, width, 1)
        return updated("set", part, self.local_rows(part, ids), rows.astype(part.dtype))


def copied(
    place: Placement,
    count: int,
    source: Holder,
    target: Holder,
    decode: Callable[[jax.Array], jax.Array] = lambda rows: rows,
) -> jax.Array:
    """Returns the target's array, with the table's first `count` rows taken from the source."""
    width = target.array.size // len(target.array)
    elements = min(max(count * width // (4 * place.devices), _LEAST_CHUNK), _MOST_CHUNK)
    size = min(max(elements // width, 1), count)

    def on_a_device(own_source: jax.Array, own_target: jax.Array) -> jax.Array:
        def copy_chunk(number: jax.Array, part: jax.Array) -> jax.Array:
            ids = jnp.int32(number) * size + lax.iota(jnp.int32, size)
            ids = jnp.where(ids < count, ids, DROPPED)
            return target.write(part, ids, decode(source.read(own_source, ids)))

        return lax.fori_loop(0, -(-count // size), copy_chunk, own_target)

    arrays = tuple(meshes.vary_together([source.array, target.array]))
    return place.mapped(on_a_device, arrays, (source.spec, target.spec), target.spec)
