"""Which workers and columns a program of the walk holds. `S` is a `walk_plans.WalkPlan`.

A row has `S.groups` equal groups of columns, such as heads. Each is cut into `S.parts` blocks of
`S.columns`. A tile is one such block of `S.workers` workers, or that of `S.held` groups of one
worker.

A worker is one row of the tile, which walks a run of consecutive input rows. A band is the set of
workers that one program holds.
"""

import triton
import triton.language as tl

from ..common import program


@triton.jit
def band(S: tl.constexpr) -> tl.tensor:
    """Returns the number of this program's band."""
    if S.in_sweeps:
        return program(S.huge) % S.bands
    else:
        return program(S.huge) // S.column_blocks


@triton.jit
def workers(S: tl.constexpr) -> tl.tensor:
    """Returns the workers' numbers. A lone worker's is a scalar, so its indices are too."""
    if S.workers == 1:
        return tl.full((), 0, tl.int32)
    else:
        return tl.arange(0, S.workers)[:, None]


@triton.jit
def tall(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Broadcasts a value of each worker to `[S.height, 1]`, one for each row of the tile."""
    return x + tl.full((S.height, 1), 0, x.dtype)


@triton.jit
def block(S: tl.constexpr) -> tl.tensor:
    """Returns the number of this program's block of columns, among those of all the groups."""
    if S.in_sweeps:
        return program(False) // S.bands
    else:
        return program(False) % S.column_blocks


@triton.jit
def part(S: tl.constexpr) -> tl.tensor:
    """Returns the number of this program's block of columns within its group."""
    return block(S) % S.parts


@triton.jit
def group(S: tl.constexpr) -> tl.tensor:
    """Returns this program's group, or `[S.held, 1]` groups if the tile holds several."""
    first = block(S) // S.parts * S.held
    if S.held == 1:
        return first
    else:
        return first + tl.arange(0, S.held)[:, None]


@triton.jit
def in_groups(mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A mask without the rows of the tile that lie past the last group."""
    if S.groups % S.held != 0:
        mask &= group(S) < S.groups
    return mask


@triton.jit
def corner(S: tl.constexpr) -> tl.tensor:
    """Returns the tile's first column, for each group that it holds."""
    return group(S) * (S.width // S.groups) + part(S) * S.columns


@triton.jit
def columns(S: tl.constexpr) -> tl.tensor:
    """Returns the column of each of the tile's cells."""
    return corner(S) + tl.arange(0, S.columns)[None, :]


@triton.jit
def end(S: tl.constexpr) -> tl.tensor:
    """The column after the last of the group."""
    return tl.minimum(group(S) + 1, S.groups) * (S.width // S.groups)


@triton.jit
def holding(mask: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Turns a mask of workers into a mask of cells, without the columns past the group's end."""
    if S.is_ragged:
        mask &= column < end(S)
    return mask
