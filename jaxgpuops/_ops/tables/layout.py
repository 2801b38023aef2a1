"""Where a table's rows lie in a collection's state. Users store this, so it must not change.

`docs/tables.md` describes the format. One that differs needs a new `VERSION`, and a way to read
this one. Nothing here depends on the devices.

Tables of one width and dtype share one array, a buffer. Its rows are dealt out to equal parts, the
stripes, so that every table is spread over all the devices.
"""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgpuops._ops.tables.specs import MOST_TABLE_ROWS, Table

VERSION = 1


def _distinct(array: Any, index: Any) -> Any:
    """`array[index]`, where no index repeats, so that its gradient needs no atomic scatter."""
    return (
        array[index] if isinstance(array, np.ndarray) else array.at[index].get(unique_indices=True)
    )


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Tables of one width and dtype, laid end to end and then dealt out to stripes.

    Row n of that sequence is row `n // stripes` of stripe `n * stride % stripes`. A device holds
    neighbouring stripes, and the stride puts neighbouring rows far apart.
    """

    tables: tuple[tuple[str, int], ...]  # each one's name and rows
    width: int
    dtype: np.dtype
    stripes: int

    @functools.cached_property
    def digest(self) -> str:
        """Eight hex digits that identify the stripes, and the tables' names and sizes."""
        text = json.dumps([self.stripes, self.tables], separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:8]

    @property
    def key(self) -> str:
        """The buffer's name in the state, which no buffer that is laid out otherwise has."""
        return f"v{VERSION}_{self.dtype.name}x{self.width}_{self.digest}"

    @functools.cached_property
    def starts(self) -> dict[str, int]:
        """Each table's first row, when the tables are laid end to end."""
        names, rows = zip(*self.tables)
        return dict(zip(names, np.cumsum([0, *rows]).tolist()))

    @property
    def used_rows(self) -> int:
        return sum(rows for _, rows in self.tables)

    @property
    def depth(self) -> int:
        """The number of rows in one stripe."""
        return -(-self.used_rows // self.stripes)

    @property
    def shape(self) -> tuple[int, int]:
        return self.stripes * self.depth, self.width

    @property
    def stride(self) -> int:
        """The golden section of the stripes, or the next number that is coprime to them."""
        candidates = range(self.stripes * 618 // 1000, self.stripes + 1)
        return next(n for n in candidates if math.gcd(n, self.stripes) == 1)

    def _stripe_of(self, row: Any) -> Any:
        return row % self.stripes * self.stride % self.stripes

    def stored_row(self, row: Any) -> Any:
        """Maps a row of the tables laid end to end to its row in the stored buffer."""
        return self._stripe_of(row) * self.depth + row // self.stripes

    def unstored_row(self, stored: Any) -> Any:
        """Inverts `stored_row`."""
        inverse = pow(self.stride, -1, self.stripes)
        return stored % self.depth * self.stripes + stored // self.depth * inverse % self.stripes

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
        Buffer(tuple(members), width, dtype, stripes)
        for (width, dtype), group in groups.items()
        for members in group
    )
