"""Says which moments a buffer keeps, and where they lie. Users store this, so it must not change.

If a buffer's tables all have one kind of optimiser, each moment is laid out as the rows are. If
the kinds differ, each moment holds only the tables that keep it, so that Adam on a small table
costs nothing for a large one beside it. A moment's role is one of `update_rules.ROLES`.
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
        """Returns how many rows longer a moment's stripes are than the buffer's: 0 or less."""
        return self.layouts[role].depth - self.buffer.depth

    def shifts(self, role: str) -> tuple[int, ...]:
        """Returns how much deeper in its stripe each table's moment lies than its rows do.

        A stored row's moment is at `row + row // buffer.depth * extra_depth + shift`.
        """
        own, stripes = self.layouts[role].starts, self.buffer.stripes
        return tuple((own.get(k, at) - at) // stripes for k, at in self.buffer.starts.items())
