"""Names and lays out one buffer's optimiser state. Checkpoints rely on both, in every release.

A buffer is one array with the rows of several tables (`layout.py`). A moment is an array that an
optimiser keeps beside those rows, and its role says which: Adam's `"means"` of the gradients, the
`"squares"` of Adam or Adagrad, or `"row_squares"`, which has one number for each row.

If all the buffer's tables have one kind of optimiser, a row's moments have the same index as the
row. If the kinds differ, each moment holds only the tables that need it, so that Adam on a small
table costs nothing for a large one beside it. A row's moments then have another index, which
`shifts` gives, but they stay in the row's stripe: a run of stored rows on one device.
"""

import dataclasses
import functools

from jaxgpuops._engines.update_rules import ROLES, Rule
from jaxgpuops._ops.tables.layout import Buffer, Layout, digest_of


@dataclasses.dataclass(frozen=True)
class Moments:
    """The moments of one buffer."""

    buffer: Buffer
    rules: tuple[Rule, ...]  # each table's kind of optimiser

    @functools.cached_property
    def layouts(self) -> dict[str, Layout]:
        """The layout of each moment that some table keeps, by role."""
        pairs = list(zip(self.buffer.starts, self.rules))
        keepers = {role: [name for name, rule in pairs if role in rule.roles] for role in ROLES}
        return {role: self.buffer.only(names) for role, names in keepers.items() if names}

    @functools.cached_property
    def keys(self) -> dict[str, str]:
        """Each moment's name in the state, by role."""
        if len(set(self.rules)) == 1:
            return {role: role.removeprefix("row_") for role in self.layouts}
        digest = digest_of([repr(rule) for rule in self.rules])
        return {role: f"{role}_{digest}" for role in self.layouts}

    def shape(self, role: str) -> tuple[int, ...]:
        height = self.layouts[role].height
        return (height,) if role == "row_squares" else (height, self.buffer.width)

    def extra_depth(self, role: str) -> int:
        """Returns the length of this moment's stripes minus that of the buffer's: 0 or less."""
        return self.layouts[role].depth - self.buffer.depth

    def shifts(self, role: str) -> tuple[int, ...]:
        """Returns for each table how far its moments have moved within a stripe, against its rows.

        A stored row has its moment at `row + row // buffer.depth * extra_depth + shift`.
        """
        own, stripes = self.layouts[role].starts, self.buffer.stripes
        return tuple((own.get(k, at) - at) // stripes for k, at in self.buffer.starts.items())
