"""The records of the row engine: a sweep takes a `Job` with a `RowFormula`, and returns `Stats`.

A sweep reduces each row to a few statistics ("gathers" them), and then computes a new row from the
old one and those statistics ("emits" it). Softmax gathers the maximum and the sum of exponentials,
and emits the probabilities.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxgpuops._core.arguments import wide
from jaxgpuops._core.lazy import Lazy
from jaxgpuops._core.numerics import shift

_STATIC = {"static": True}


class Stats(NamedTuple):
    """The statistics of rows, one value for each. A field that the formula does not gather is 0."""

    row_max: jax.Array  # the maximum
    # sum(exp(x - shift(row_max))) - 1, with the digits that adding the 1 would round away.
    sumexp_minus_one: jax.Array
    weighted_sum: jax.Array  # sum(weights * values), both of the formula's choosing
    total_weight: jax.Array  # sum(weights)
    argmax: jax.Array | None = None  # the first column of the maximum, if the formula finds it
    summary: jax.Array | None = None  # the row's result in x's dtype, if a kernel has written it

    @classmethod
    def of(cls, **gathered: jax.Array) -> "Stats":
        """Returns the given statistics, with zeros for the rest of `GATHERED`."""
        zeros = jnp.zeros_like(next(iter(gathered.values())))
        return cls(**dict.fromkeys(GATHERED, zeros) | gathered)

    @property
    def total(self) -> jax.Array:
        """The sum of exponentials, `sum(exp(x - shift(row_max)))`."""
        return 1 + self.sumexp_minus_one

    @property
    def logsumexp(self) -> jax.Array:
        """`log(sum(exp(x)))` for each row."""
        return shift(self.row_max) + jnp.log1p(self.sumexp_minus_one)

    @property
    def defined_sumexp_minus_one(self) -> jax.Array:
        """`sumexp_minus_one`, or NaN for a row that holds +inf, which has no probabilities."""
        return self.sumexp_minus_one * jnp.where(self.row_max == jnp.inf, jnp.nan, 1)


GATHERED = ("row_max", "sumexp_minus_one", "weighted_sum", "total_weight")  # what every `Stats` has


def _unchanged(stats: Stats, _row_max: jax.Array) -> jax.Array:
    return stats.weighted_sum


@dataclasses.dataclass(frozen=True)
class RowFormula:
    """What to gather from a row, and what to emit. Its functions get a job in the wide dtype."""

    device_code: Lazy  # the same record in Triton
    gather: Callable[["Job"], Stats]
    emit: Callable[["Job", Stats], jax.Array]
    # `weighted_sum` of a part of a row, as if the given maximum had been that part's.
    rebase: Callable[[Stats, jax.Array], jax.Array] = _unchanged
    has_max: bool = True  # whether it gathers `row_max` and `sumexp_minus_one`
    has_weights: bool = False  # whether it gathers `weighted_sum` and `total_weight`
    needs_exact_sumexp: bool = True  # or else only `total` is accurate
    returns_stats: bool = False  # whether the caller reads them even when rows are emitted
    finds_argmax: bool = False  # whether it finds `argmax`, in a sweep that emits nothing
    is_lean: bool = True  # whether its kernel needs few registers beside the row


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """A sweep's inputs. Those with one value for each row have `x`'s shape less `axis`."""

    x: jax.Array
    formula: RowFormula = field(metadata=_STATIC)
    axis: int = field(metadata=_STATIC)  # from the end
    # The mesh axes that share each row.
    split_over: tuple[str, ...] = field(default=(), metadata=_STATIC)
    first_column: Any = None  # this device's first column, if the rows are split
    paired: jax.Array | None = None  # a second array of x's shape: a cotangent, or dense targets
    where: jax.Array | None = None
    column_weights: jax.Array | None = None
    labels: jax.Array | None = None  # a column for each row; one out of range selects nothing
    label_weights: jax.Array | None = None
    row_factors: jax.Array | None = None  # what each emitted row is multiplied by
    # Further numbers that the formula needs for each row, along one more axis at the end.
    row_numbers: jax.Array | None = None
    # The formula's own constants, in a frozen dataclass.
    options: Any = field(default=None, metadata=_STATIC)
    result_dtype: DTypeLike | None = field(default=None, metadata=_STATIC)  # if it is not x's
    # Whether x is a temporary that the result may replace.
    overwrites: bool = field(default=False, metadata=_STATIC)
    # Whether there is a result or a gradient, in whose buffer XLA can store the exponentials.
    has_room: bool = field(default=False, metadata=_STATIC)
    # Whether jnp code may branch to skip work that no row needs. A GPU would stall on a branch.
    may_branch: bool = field(default=False, metadata=_STATIC)
    # Whether to take the exponentials twice even if there is room to store them.
    recomputes: bool = field(default=False, metadata=_STATIC)

    def but(self, **changes: Any) -> "Job":
        """Returns a copy of the job with the given fields changed."""
        return dataclasses.replace(self, **changes)

    def widened(self) -> "Job":
        """Returns the job with `x` and `paired` in float32 or wider."""
        dtype = wide(self.x.dtype)
        paired = None if self.paired is None else self.paired.astype(dtype)
        return self.but(x=self.x.astype(dtype), paired=paired)

    def along(self, per_row: jax.Array | None) -> jax.Array:
        """One value for each row, shaped to broadcast against `x`."""
        assert per_row is not None
        return jnp.expand_dims(per_row, self.axis)

    def number(self, index: int) -> jax.Array:
        """One of `row_numbers`, shaped to broadcast against `x`."""
        assert self.row_numbers is not None
        return self.along(self.row_numbers[..., index])

    def across(self, per_column: jax.Array) -> jax.Array:
        """One value for each column, shaped to broadcast against `x`."""
        own = self.x.ndim + self.axis
        return jnp.expand_dims(per_column, [axis for axis in range(self.x.ndim) if axis != own])

    def has_column(self, labels: Any) -> jax.Array:
        """Returns whether each of `labels` is a column of `x`, and so on this device."""
        return (labels >= 0) & (labels < self.x.shape[self.axis])

    def masked(self, array: jax.Array, fill: float = 0) -> jax.Array:
        """Returns `array` with `fill` in the cells that `where` excludes."""
        return array if self.where is None else jnp.where(self.where, array, fill)


class Sweep(Protocol):
    """The signature that the jnp sweep and the Triton sweep share."""

    def __call__(
        self, job: Job, stats: Stats | None = None, emits: bool = True
    ) -> tuple[Stats, jax.Array | None]:
        """Gathers the statistics unless they are given, and emits the new rows if asked to."""
