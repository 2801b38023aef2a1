"""Cuts a [batch, rows, columns] problem into tiles for the pointwise kernel.

Sizes go in, and a `Tiles` comes out, which is the kernel's plan. Without a sum, each program takes
one tile. With one, a program steps through several tiles along the summed axis, which we call its
walk. A block is all the tiles of one program, and gives one partial sum.
"""

import dataclasses
import math
from collections.abc import Sequence

from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2
from jaxgpuops.extend import setting

_LEAST_ITEMSIZE = 2  # narrower elements take as many registers
_ELEMENTS_PER_THREAD = 4
# A program takes up to this many tiles to finish a sum by itself, which saves a launch.
_WHOLE_WALK = 16
_LEAST_STEPS = 4
# Up to this many elements, a sum over rows takes narrow tiles, so that one walk covers all rows.
SMALL_SUM = 2**22
_LEAST_COLUMNS = 8
# A small sum's tiles grow by one of `_GROWTHS`, if it then ends within `_GROWN_WALK` steps.
_GROWTHS, _GROWN_WALK, _MOST_WARPS = (2, 4, 8), 8, 16


@dataclasses.dataclass(frozen=True)
class Mode:
    """The settings for one kind of launch.

    Attributes:
      name: The settings' prefix.
      tile_bytes: The size of a tile.
      most_warps: The warps of a program with a full tile.
      width: The most columns in a tile, if tiles should be tall. Few rows make it wider.
      waves: For a sum, the programs to leave for each multiprocessor.
    """

    name: str
    tile_bytes: int
    most_warps: int = 4
    width: int | None = None
    waves: int | None = None


MAP = Mode("pointwise", tile_bytes=4096)
TRANSPOSE = Mode("transpose", tile_bytes=32768, most_warps=8, width=64)
SUM_ROWS = Mode("sum", tile_bytes=4096, width=256, waves=32)
SUM_COLUMNS = Mode("sum", tile_bytes=4096, waves=32)
MAP_AND_SUM_ROWS = Mode("map_and_sum", tile_bytes=2048, width=1024, waves=32)
MAP_AND_SUM_COLUMNS = Mode("map_and_sum", tile_bytes=2048, waves=128)


@dataclasses.dataclass(frozen=True)
class InverseTotal:
    """Marks an input as weights, which the kernel reads as one scalar: 1 over their total."""

    size: int
    repeats: int  # how often each weight counts

    @property
    def block(self) -> int:
        return ceil_pow2(self.size)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Access:
    """How the kernel reads or writes an array."""

    batch: tuple[int, ...]  # the batch axes' strides, in the form of `tiling.terms`
    row: int
    column: tuple[int, ...]  # in the same form, since several axes may be merged into the columns
    factor: float = 1  # what the values are multiplied by
    sums_rows: bool = False
    sums_columns: bool = False
    accumulates: bool = False  # summed along the axis that a program steps along
    limit: float | None = None  # the magnitude that an output saturates at
    inverse_total: InverseTotal | None = None

    @classmethod
    def of(cls, sizes: Sequence[int], strides: Sequence[int], column_axes: int = 1) -> "Access":
        """Builds the access for an array with these strides along [*batch, rows, *columns]."""
        row = len(sizes) - column_axes - 1
        return cls(
            batch=tiling.terms(sizes[:row], strides[:row]),
            row=strides[row],
            column=tiling.terms(sizes[row + 1 :], strides[row + 1 :]),
        )

    @property
    def has_batch(self) -> bool:
        return bool(self.batch)

    @property
    def has_column(self) -> bool:
        return bool(self.column)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiles:
    """The pointwise kernel's plan: the problem's sizes, a tile's, and each array's access."""

    batch: int
    rows: int
    columns: int
    tile_batch: int
    tile_rows: int
    tile_columns: int
    huge: bool
    last_columns: int | None = None  # the length of the last row, if it is shorter
    # The tiles that one program takes. It steps along one axis at most.
    row_steps: int = 1
    column_steps: int = 1
    inputs: tuple[Access, ...] = ()
    outputs: tuple[Access, ...] = ()

    @property
    def row_blocks(self) -> int:
        return cdiv(self.rows, self.tile_rows * self.row_steps)

    @property
    def column_blocks(self) -> int:
        return cdiv(self.columns, self.tile_columns * self.column_steps)

    @property
    def grid(self) -> int:
        return cdiv(self.batch, self.tile_batch) * self.row_blocks * self.column_blocks

    @property
    def peels(self) -> bool:
        """Whether all tiles but the last go without a mask, which would break up their vectors."""
        return self.batch * self.rows == 1 and self.columns % 16 != 0


def _most_columns(mode: Mode, sizes: Sequence[int], elements: int, sums_rows: bool) -> int:
    """Returns the most columns that a tile of `elements` elements may have."""
    if mode.width is None:
        return elements
    height = ceil_pow2(sizes[-2])
    most = max(setting(f"{mode.name}.width", mode.width), elements // height)
    if sums_rows and math.prod(sizes) <= SMALL_SUM:
        most = min(most, max(_WHOLE_WALK * elements // height, _LEAST_COLUMNS))
    return min(most, elements)


def _steps(tile_count: int, length: int, waves: int) -> int:
    """How many of the `length` tiles along a summed axis one program takes.

    Long walks leave few partial sums, and short ones leave enough programs.
    """
    if length <= _WHOLE_WALK:
        return length
    most = max(tile_count // (waves * tiling.MULTIPROCESSORS), _LEAST_STEPS)
    walks = cdiv(length, most)
    return cdiv(length, walks)


def cut(mode: Mode, sizes: Sequence[int], itemsize: int, sums_rows: bool) -> Tiles:
    """Returns the tiles for axes of these sizes, of which all but the last two are the batch."""
    *batch_sizes, rows, columns = sizes
    batch = math.prod(batch_sizes)
    elements = setting(f"{mode.name}.tile", mode.tile_bytes // max(itemsize, _LEAST_ITEMSIZE))
    tile_columns = tiling.block(columns, _most_columns(mode, sizes, elements, sums_rows))
    tile_rows = tiling.block(rows, elements // tile_columns)
    tiles = Tiles(
        batch=batch,
        rows=rows,
        columns=columns,
        tile_batch=min(elements // tile_columns // tile_rows, ceil_pow2(batch)),
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        huge=tiling.is_huge(math.prod(sizes)),
    )
    if mode.waves is None:
        return tiles
    waves = setting(f"{mode.name}.waves", mode.waves)
    if sums_rows:
        return dataclasses.replace(tiles, row_steps=_steps(tiles.grid, tiles.row_blocks, waves))
    return dataclasses.replace(tiles, column_steps=_steps(tiles.grid, tiles.column_blocks, waves))


def for_size(mode: Mode, sizes: Sequence[int], itemsize: int, sums_rows: bool) -> Mode:
    """Returns `mode`, with larger tiles if those let one short walk finish a small sum."""
    if mode.waves is None or math.prod(sizes) > SMALL_SUM:
        return mode
    found = mode
    for growth in (1, *_GROWTHS):
        most_warps = min(growth * mode.most_warps, _MOST_WARPS)
        grown = dataclasses.replace(
            mode, tile_bytes=growth * mode.tile_bytes, most_warps=most_warps
        )
        tiles = cut(grown, sizes, itemsize, sums_rows)
        steps = tiles.row_steps * tiles.column_steps
        if (tiles.row_blocks if sums_rows else tiles.column_blocks) == 1:
            if steps <= _LEAST_STEPS or tiles.grid >= tiling.MULTIPROCESSORS:
                return grown
            if steps <= _GROWN_WALK:
                found = grown
    return found


def warps(mode: Mode, tiles: Tiles) -> int:
    """Returns the number of warps for a program with these tiles."""
    elements = tiles.tile_batch * tiles.tile_rows * tiles.tile_columns
    fitting = tiling.warps_for(elements, _ELEMENTS_PER_THREAD, mode.most_warps)
    return setting(f"{mode.name}.warps", fitting)
