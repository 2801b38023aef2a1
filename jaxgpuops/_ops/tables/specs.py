"""How a user describes tables, features and bags."""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import is_integer

COMBINERS = ("sum", "mean", "sqrtn", None)
MOST_TABLE_ROWS = 2**31 - 2**25  # of a table and of a buffer, before that is padded
# Ids of 64 bits are clipped to this range, so its ends cannot mean anything else.
LEAST_ID, GREATEST_ID = -(2**31) + 1, 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Table:
    """An embedding table of `[rows, width]` floats."""

    rows: int
    width: int
    dtype: DTypeLike = jnp.float32

    def checked(self, name: str) -> "Table":
        for field, value in (("rows", self.rows), ("width", self.width)):
            if not is_integer(value, 1, MOST_TABLE_ROWS):
                raise ValueError(
                    f"Collection: table {name!r} has {field}={value!r}. "
                    f"Pass an integer from 1 to {MOST_TABLE_ROWS}."
                )
        if (dtype := jnp.dtype(self.dtype)) not in arguments.FLOATS:
            raise TypeError(
                f"Collection: table {name!r} has dtype {dtype}. Pass float32, bfloat16, float16 "
                "or float64; Collection.quantize makes smaller rows for serving."
            )
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(
                f"Collection: table {name!r} has dtype {dtype}. Turn on jax_enable_x64."
            )
        return Table(int(self.rows), int(self.width), dtype)


@dataclasses.dataclass(frozen=True)
class Feature:
    """An input that looks up a table.

    Attributes:
      table: The table's name. Features may share one.
      combiner: `"sum"` adds a bag's weighted rows. `"mean"` divides that by the sum of the
        weights, and `"sqrtn"` by the root of the sum of their squares; without weights, these
        are the bag's size and its root. None leaves a sequence's rows apart.
      ignore_index: An id that is skipped, and does not count. In a sequence its row is 0.
    """

    table: str
    combiner: Literal["sum", "mean", "sqrtn"] | None = "sum"
    ignore_index: int | None = None

    def checked(self, name: str, tables: list[str]) -> "Feature":
        op = f"Collection: feature {name!r}"
        arguments.one_of(op, "table", self.table, tables)
        arguments.one_of(op, "combiner", self.combiner, COMBINERS)
        ignored = self.ignore_index
        if ignored is not None and not is_integer(ignored, LEAST_ID + 1, GREATEST_ID - 1):
            raise ValueError(
                f"{op}: ignore_index={ignored!r}. "
                f"Pass None, or an integer from {LEAST_ID + 1} to {GREATEST_ID - 1}."
            )
        return self


class Bags(NamedTuple):
    """A feature's ids, where they have weights or the bags differ in size.

    Attributes:
      indices: `[batch, bag]`; or flat, with one of `lengths` and `offsets`. Flat ids that no bag
        covers are padding, so that the shape can stay the same from batch to batch.
      lengths: `[batch]`, the size of each bag.
      offsets: `[batch + 1]`, where each bag starts and the last one ends.
      weights: One factor for each id.
    """

    indices: ArrayLike
    lengths: ArrayLike | None = None
    offsets: ArrayLike | None = None
    weights: ArrayLike | None = None
