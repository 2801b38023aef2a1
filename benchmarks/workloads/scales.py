"""The sizes that the workloads come in. Each family states its shapes at full size."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Scale:
    batch: Callable[[int], int] = int  # of examples, rows and segments
    width: Callable[[int], int] = int  # of a row
    side: Callable[[int], int] = int  # of an image, and its channels
    half: str = "bf16"
    f16: str = "f16"

    def matrix(self, rows: int, columns: int) -> tuple[int, int]:
        return self.batch(rows), self.width(columns)

    def images(self, count: int, *sides: int) -> tuple[int, ...]:
        return self.batch(count), *map(self.side, sides)

    @property
    def square(self) -> tuple[int, int]:
        """The shape of the pointwise workloads."""
        return self.matrix(2**14, 2**14)


FULL = Scale()
SMALL = Scale(batch=lambda size: max(size // 64, 1), half="f32", f16="f32")
# For testing the variants. Batches are even, and an odd width or side stays odd.
TINY = Scale(
    batch=lambda size: 2 * round(size ** (1 / 3) / 2),
    width=lambda size: min(size, 128 + size % 2),
    side=lambda size: min(size, 8 + size % 2),
)
