"""Arranges the axes of broadcast arrays as the pointwise kernel's batch, rows and columns.

Shapes go in, and a `Space` comes out: the sizes of the axes that the kernel runs over, and each
array's strides along them. A stride of 0 means that an input is broadcast along that axis, or that
a result is summed over it.
"""

import dataclasses
import math
from collections.abc import Sequence

from jaxgpuops._triton import tiling

type Shape = tuple[int, ...]

ROWS, COLUMNS = -2, -1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Space:
    """The axes that the kernel runs over, [*batch, rows, *columns], and each array's strides."""

    sizes: list[int]
    input_strides: list[list[int]]
    result_strides: list[list[int]]
    summed: list[list[bool]]  # whether each result is summed along each axis
    transposes: bool = False
    column_axes: int = 1
    last_columns: int | None = None  # the length of the last row, if it is shorter

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        inputs: Sequence[Shape | None],
        results: Sequence[Shape | None],
        order: Sequence[int] | None,
    ) -> "Space":
        """Builds the space for arrays of these shapes, with one axis of columns.

        Neighbouring axes are merged where every array's strides allow it. `order` permutes the
        first input's axes.
        """
        own = [tiling.strides(each or (), len(shape)) for each in (*inputs, *results)]
        if order is not None:
            own[0] = [own[0][axis] for axis in order]
        merged_sizes, merged = tiling.collapse(shape, own)
        missing = max(2 - len(merged_sizes), 0)
        sizes, strides = [1] * missing + merged_sizes, [[0] * missing + each for each in merged]

        transposes = order is not None and strides[0][COLUMNS] > 1
        if transposes:  # the columns are written contiguously, so the rows should be read so
            contiguous = strides[0].index(1)
            for by_axis in (sizes, *strides):
                by_axis.insert(COLUMNS, by_axis.pop(contiguous))

        result_strides = strides[len(inputs) :]
        summed = [
            [result is not None and size > 1 and stride == 0 for size, stride in zip(sizes, each)]
            for result, each in zip(results, result_strides)
        ]
        return cls(
            sizes=sizes,
            input_strides=strides[: len(inputs)],
            result_strides=result_strides,
            summed=summed,
            transposes=transposes,
        )

    @property
    def row_axis(self) -> int:
        return len(self.sizes) - self.column_axes - 1

    @property
    def extents(self) -> list[int]:
        """The sizes as [*batch, rows, columns], with the column axes merged into one."""
        return [*self.sizes[: self.row_axis + 1], math.prod(self.sizes[self.row_axis + 1 :])]

    @property
    def sums_rows(self) -> bool:
        return any(summed[self.row_axis] for summed in self.summed)

    @property
    def sums_columns(self) -> bool:
        return any(summed[COLUMNS] for summed in self.summed)

    @property
    def can_flatten(self) -> bool:
        """Whether every result keeps all the axes, or none."""
        axes = sum(size > 1 for size in self.sizes)
        return axes > 1 and all(sum(summed) in (0, axes) for summed in self.summed)

    def flattened(self) -> "Space":
        """Returns the space with all axes merged into the columns of one row."""
        return Space(
            sizes=[1, *self.sizes],
            input_strides=[[0, *each] for each in self.input_strides],
            result_strides=[[0, *each] for each in self.result_strides],
            summed=[[False, *each] for each in self.summed],
            column_axes=len(self.sizes),
        )

    @property
    def can_fold(self) -> bool:
        """Whether every result that sums the columns sums the rows too."""
        return all(summed[ROWS] or not summed[COLUMNS] for summed in self.summed)

    def folded(self, count: int) -> "Space":
        """Returns the space with each `count` consecutive rows laid side by side as one row."""
        *batch, rows, columns = self.sizes

        def split(strides: list[int]) -> list[int]:
            return [*strides[:ROWS], strides[ROWS] * count, *strides[ROWS:]]

        return Space(
            sizes=[*batch, tiling.cdiv(rows, count), count, columns],
            input_strides=list(map(split, self.input_strides)),
            result_strides=list(map(split, self.result_strides)),
            summed=[[*each[:COLUMNS], *each[ROWS:]] for each in self.summed],
            column_axes=2,
            last_columns=rows % count * columns or None,
        )
