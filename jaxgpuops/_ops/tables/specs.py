"""How a user describes tables, features and bags."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import is_integer
from jaxgpuops._ops.tables.optimizers import Optimizer, check_optimizer

COMBINERS = ("sum", "mean", "sqrtn", None)
MOST_TABLE_ROWS = 2**31 - 2**25  # of a table and of a buffer, before that is padded
# Ids of 64 bits are clipped to this range, so its ends cannot mean anything else.
LEAST_ID, GREATEST_ID = -(2**31) + 1, 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Table:
    """An embedding table of `[rows, width]` floats.

    Attributes:
      optimizer: The table's own, which overrides the collection's.
      trainable: If False, `update` leaves the table as it is. It keeps its moments, so one state
        serves a collection in which the table is frozen and one in which it is not.
      init: `init(key, shape, dtype)` draws the rows, as those of `jax.nn.initializers` do. By
        default they are normal with a variance of 1 / width.
    """

    rows: int
    width: int
    dtype: DTypeLike = jnp.float32
    _: dataclasses.KW_ONLY
    optimizer: Optimizer | None = None
    trainable: bool = True
    init: Callable[..., Any] | None = None

    def _checked(self, name: str) -> "Table":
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
        check_optimizer(f"Collection: table {name!r}", self.optimizer)
        if not isinstance(self.trainable, bool):
            raise TypeError(
                f"Collection: table {name!r} has trainable={self.trainable!r}. Pass True or False."
            )
        if self.init is not None and not callable(self.init):
            raise TypeError(
                f"Collection: table {name!r} has an init that is a {type(self.init).__name__}. "
                "Pass a function (key, shape, dtype), or give the rows to from_arrays."
            )
        return dataclasses.replace(self, rows=int(self.rows), width=int(self.width), dtype=dtype)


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

    def _checked(self, name: str, tables: list[str]) -> "Feature":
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


jax.export.register_namedtuple_serialization(Bags, serialized_name="jaxgpuops.tables.Bags")
