"""Where a table's rows lie in a collection's state. Users store this, so it must not change.

`docs/tables.md` describes the format. One that differs needs a new `VERSION`, and a way to read
this one. Nothing here depends on the devices.

Tables of one width and dtype share one array, a buffer. Its rows are dealt out to equal parts, the
stripes, so that every table is spread over all the devices.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._ops.tables.specs import MOST_TABLE_ROWS, Table

VERSION = 1


def _distinct(array: Any, index: Any) -> Any:
    """`array[index]`, where no index repeats, so that its gradient needs no atomic scatter."""
    return (
        array[index] if isinstance(array, np.ndarray) else array.at[index].get(unique_indices=True)
    )


def digest_of(value: Any) -> str:
    """Returns the first eight hex digits of the SHA-256 of a value's compact JSON."""
    return hashlib.sha256(json.dumps(value, separators=(",", ":")).encode()).hexdigest()[:8]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Tables that are laid along one sequence of rows, which is then dealt out to stripes.

    Row n of that sequence is row `n // stripes` of stripe `n * stride % stripes`. A device holds
    neighbouring stripes, and the stride puts neighbouring rows far apart.
    """

    tables: tuple[tuple[str, int], ...]  # each one's name and rows
    first_rows: tuple[int, ...]  # where each one starts in the sequence
    stripes: int

    @functools.cached_property
    def starts(self) -> dict[str, int]:
        """Each table's first row in the sequence, by name."""
        return {name: start for (name, _), start in zip(self.tables, self.first_rows)}

    @property
    def used_rows(self) -> int:
        """The length of the sequence."""
        return self.first_rows[-1] + self.tables[-1][1]

    @property
    def depth(self) -> int:
        """The number of rows in one stripe."""
        return -(-self.used_rows // self.stripes)

    @property
    def height(self) -> int:
        """The number of stored rows, padding included."""
        return self.stripes * self.depth

    @property
    def stride(self) -> int:
        """The golden section of the stripes, or the next number that is coprime to them."""
        candidates = range(self.stripes * 618 // 1000, self.stripes + 1)
        return next(n for n in candidates if math.gcd(n, self.stripes) == 1)

    @property
    def inverse_stride(self) -> int:
        return pow(self.stride, -1, self.stripes)

    def _stripe_of(self, row: Any) -> Any:
        return row % self.stripes * self.stride % self.stripes

    def stored_row(self, row: Any) -> Any:
        """Maps a row of the sequence to its row in the stored array."""
        return self._stripe_of(row) * self.depth + row // self.stripes

    def unstored_row(self, stored: Any) -> Any:
        """Inverts `stored_row`."""
        stripe = stored // self.depth
        return stored % self.depth * self.stripes + stripe * self.inverse_stride % self.stripes

    def by_table(self, stored: Any, values: Sequence[Any], dtype: Any) -> jax.Array:
        """Gives each of the `stored` rows the value of its table. `values` has one for each."""
        found, row = jnp.full_like(stored, values[0], dtype), self.unstored_row(stored)
        for start, value, before in zip(self.first_rows[1:], values[1:], values):
            if value != before:
                found = jnp.where(row >= start, np.array(value, dtype), found)
        return found

    def only(self, names: Container[str]) -> "Layout":
        """Returns a layout of some of the tables, in which each row keeps its stripe.

        So a row's moments lie on the device that holds the row.
        """
        tables, first_rows, end = tuple(t for t in self.tables if t[0] in names), [], 0
        for name, rows in tables:
            first_rows.append(end + (self.starts[name] - end) % self.stripes)
            end = first_rows[-1] + rows
        return Layout(tables, tuple(first_rows), self.stripes)


@dataclasses.dataclass(frozen=True)
class Buffer(Layout):
    """The array that holds the rows of tables of one width and dtype, end to end."""

    width: int
    dtype: np.dtype

    @functools.cached_property
    def digest(self) -> str:
        """Eight hex digits that identify the stripes, and the tables' names and sizes."""
        return digest_of([self.stripes, self.tables])

    @property
    def key(self) -> str:
        """The buffer's name in the state, which no buffer that is laid out otherwise has."""
        return f"v{VERSION}_{self.dtype.name}x{self.width}_{self.digest}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    def joined(self, arrays: Mapping[str, Any], xp: Any) -> Any:
        """The tables end to end, as `[depth, stripes, width]`. `xp` is NumPy or jnp."""
        padding = xp.zeros((self.shape[0] - self.used_rows, self.width), self.dtype)
        parts = [xp.asarray(arrays[name]).astype(self.dtype) for name in self.starts]
        return xp.concatenate([*parts, padding]).reshape(self.depth, self.stripes, self.width)

    def dealt(self, joined: Any, rows: slice = slice(None)) -> Any:
        """Returns the stored `rows`, which must be whole stripes, from the result of `joined`."""
        first_rows = self.unstored_row(np.arange(*rows.indices(self.shape[0])[:2], self.depth))
        return _distinct(joined, (slice(None), first_rows)).swapaxes(0, 1).reshape(-1, self.width)

    def table(self, stored: Any, name: str) -> Any:
        """One table's rows, from an array that is laid out as the buffer is."""
        start, rows = self.starts[name], dict(self.tables)[name]
        first, skipped = divmod(start, self.stripes)
        last = -(-(start + rows) // self.stripes)
        stripes = stored.reshape(self.stripes, self.depth, -1)[:, first:last]
        in_order = _distinct(stripes, self._stripe_of(np.arange(self.stripes))).swapaxes(0, 1)
        return in_order.reshape(-1, stored.shape[1])[skipped : skipped + rows]


def _end_to_end(tables: Sequence[tuple[str, int]]) -> tuple[int, ...]:
    return tuple(itertools.accumulate((rows for _, rows in tables[:-1]), initial=0))


def buffers_for(tables: Mapping[str, Table], stripes: int) -> tuple[Buffer, ...]:
    """Groups tables into buffers by width and dtype, in the order of the tables' names.

    A table that would make a buffer's row numbers overflow int32 starts another buffer.
    """
    groups: dict[tuple[int, Any], list[list[tuple[str, int]]]] = {}
    for name, table in sorted(tables.items()):
        group = groups.setdefault((table.width, table.dtype), [[]])
        if sum(rows for _, rows in group[-1]) + table.rows > MOST_TABLE_ROWS:
            group.append([])
        group[-1].append((name, table.rows))
    return tuple(
        Buffer(tuple(members), _end_to_end(members), stripes, width, dtype)
        for (width, dtype), group in groups.items()
        for members in group
    )
