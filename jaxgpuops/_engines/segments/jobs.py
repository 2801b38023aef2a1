"""What the engine is asked to do, and the kinds of record that say how. Arrays are [rows, width].

An id or a pick is a row number, DROPPED, or INVALID for one that comes from bad input.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jaxgpuops._core.lazy import Lazy

DROPPED, INVALID = -1, -2
MOST_ROWS = 2**31 - 2**24
type Over = tuple[str, ...]  # the mesh axes that the rows are split over


def flat(array: jax.Array, leading: int = 1) -> jax.Array:
    """An array as [rows, width]."""
    return array.reshape(math.prod(array.shape[:leading]), math.prod(array.shape[leading:]))


def flat_weights(weights: jax.Array | None, leading: int = 1) -> Any:
    """Weights as [entries], or as [entries, heads] if there are several for each."""
    if weights is None:
        return None
    weights = flat(weights, leading)
    return weights[:, 0] if weights.shape[1] == 1 else weights


def heads_of(weights: jax.Array | None) -> int:
    return 1 if weights is None else math.prod(weights.shape[1:])


def by_heads(
    function: Callable[[jax.Array, jax.Array], jax.Array], weights: jax.Array, rows: jax.Array
) -> jax.Array:
    """`function(weights, rows)`, where each of a row's weights serves an equal run of columns."""
    if weights.ndim == 1:
        return function(weights[:, None], rows)
    heads = weights.shape[1]
    split = rows.reshape(rows.shape[0], heads, rows.shape[1] // heads if heads != 0 else 0)
    return function(weights[:, :, None], split).reshape(rows.shape)


class Sorting(NamedTuple):
    """A job's entries in the order of their ids."""

    ids: Any
    permutation: Any  # each one's place in the job's own order
    gather_indices: Any = None  # the job's, if they have been put in order too


class State(NamedTuple):
    """Of each segment. A field that the job does not ask for may be None."""

    value: Any  # the sum, or the extreme
    aux: Any  # what the reduction keeps beside it
    count: Any = None  # [segments, 1]: the number of rows


class Rows(NamedTuple):
    """What a reader gives the reference, for each position."""

    values: jax.Array
    ids: jax.Array
    aux: jax.Array | None = None
    gather_indices: jax.Array | None = None  # for a reduction that gathers from `values` itself


class Formula(NamedTuple):
    """What a spread gives each row."""

    reference: Callable[["Spread"], jax.Array]
    device_code: Lazy


class Finish(NamedTuple):
    """What follows the reduction of all of a segment's rows. It may use their count."""

    reference: Callable[[State], State]
    device_code: Lazy


class Reduction(NamedTuple):
    identity: Callable[[Any], Any]  # from the values' dtype to the value of no rows
    reference: Callable[[Rows, int], tuple[Any, ...]]  # to the value and its companion
    merge: Callable[["Reduce", State, Over], tuple[Any, ...]]  # the same, of all devices
    device_code: Lazy
    gradient: Formula | None  # spreads a cotangent, given the state as peaks and divisors
    finish: Finish | None = None  # with one, a segment without rows is 0
    is_a_sum: bool = False  # whether the value is that of the rows
    needs_aux: bool = False  # whether the result is made from it
    has_positions: bool = False  # whether the companion is an int32 row number, or -1
    # Whether rows count by a weight for each of the job's groups. The companion, which is -inf for
    # no rows, and the count are then floats [segments, groups]; `reference` and `merge` give both.
    weighs: bool = False


class Reader(NamedTuple):
    """How the values at a position come from a job's arrays."""

    reference: Callable[["Reduce"], Rows]
    device_code: Lazy
    takes_dots: bool = False  # whether its kernel notes each row's dot product with `per_segment`


class Slope(NamedTuple):
    """The share of a segment's cotangent that reaches a message, `weights * x[gather_indices]`."""

    reference: Callable[..., jax.Array]  # (source, message, peaks, shifts) -> values
    device_code: Lazy
    reader: Reader  # of those shares times the weights, which add up to the gradient of `x`


@dataclasses.dataclass(frozen=True)
class Reduce:
    """Reduces the rows that `reader` gives, such as `values[gather_indices]`, by their `ids`."""

    reduction: Reduction
    reader: Reader
    values: jax.Array
    ids: jax.Array
    count: int  # of segments
    dtype: Any  # of the result's value
    is_sorted: bool = False
    bad: jax.Array | None = None  # segments that have no rows, and whose result is NaN
    gather_indices: jax.Array | None = None
    weights: jax.Array | None = None  # [positions], or [positions, heads]
    sorting: Sorting | None = None  # saves the kernels a sort
    # The reader's other arrays, by the kernel's names. A sort does not move them.
    operands: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    # The width and dtype of a row as it is read, if they are not those of `values`.
    decoded: jax.ShapeDtypeStruct | None = None
    loads_like: Any = None  # the dtype whose vector a thread holds, if not that of such a row
    groups: int = 1  # of columns, such as heads, that the reader treats apart
    is_covered: bool = False  # whether every segment is among `ids`
    is_short: bool = False  # whether it is a sum of picked rows, few enough to add one by one
    skips: bool = False  # whether a pick can be DROPPED or INVALID
    of_cotangents: bool = False  # whether a zero value cancels its weight, too
    wants_aux: bool = False
    wants_count: bool = False

    @property
    def row(self) -> jax.ShapeDtypeStruct:
        return self.decoded or jax.ShapeDtypeStruct(self.values.shape[1:], self.values.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, self.row.shape[0]

    @property
    def keeps_aux(self) -> bool:
        return self.wants_aux or self.reduction.needs_aux

    @property
    def keeps_count(self) -> bool:
        return self.wants_count or self.reduction.finish is not None


@dataclasses.dataclass(frozen=True)
class Spread:
    """Gives each row a `formula` of its own arrays and its segment's. Dropped rows get 0."""

    formula: Formula
    ids: jax.Array
    width: int
    dtype: Any
    # A row for each segment. `divisors` may have a single column.
    source: Any = None
    divisors: Any = None
    maxima: Any = None
    shifts: Any = None
    # A row for each id.
    x: Any = None
    weights: Any = None
    marks_invalid: bool = False  # whether a INVALID row is NaN rather than 0


@dataclasses.dataclass(frozen=True)
class Dots:
    """`source[ids] * x[gather_indices]`, summed over each head's columns to [entries, heads].

    With `weights` it is their gradient: `slope` applies to `source`, and zeros cancel. A
    scalar stands for all the weights.
    """

    ids: jax.Array
    slope: Slope
    source: jax.Array
    x: jax.Array
    dtype: Any
    heads: int = 1
    gather_indices: jax.Array | None = None
    weights: jax.Array | None = None
    maxima: jax.Array | None = None
    shifts: jax.Array | None = None
    sorting: Sorting | None = None  # with picks; in that order the rows of `source` stay cached
    marks_invalid: bool = False  # whether a INVALID pick gives NaN rather than 0


@dataclasses.dataclass(frozen=True)
class ProductGradient:
    """For each row of `x`, its segment's cotangent times the segment's other rows."""

    x: jax.Array
    cotangent: jax.Array
    dtype: Any
    ids: jax.Array
    is_sorted: bool
    sorting: Sorting | None


class Faults(NamedTuple):
    """What tells which rows of a result are NaN because of bad ids. Each may be None."""

    ids: Any = None  # each entry's row of the result, if that is not the entry's own number
    gather_indices: Any = None  # INVALID for an entry whose index is bad
    bad: Any = None  # for each row of the result, whether its segment is bad


class Blame(NamedTuple):
    """Which rows of an argument's gradient become NaN for such faults."""

    entries: bool  # whether it has a row for each entry, and those of the bad entries do
    last_row: bool
    owns_last_row: jax.Array | None = None  # if the rows are split: whether this device has it


class Backend(NamedTuple):
    reduce: Callable[[Reduce], State]
    spread: Callable[[Spread], jax.Array]
    dots: Callable[[Dots], jax.Array]
    # Both gradients of a weighted sum of picked rows, which need the same cotangents.
    reduce_and_dots: Callable[[Reduce, Dots], tuple[jax.Array, jax.Array]]
    add_rows: Callable[..., jax.Array]
    product_gradient: Callable[[ProductGradient], jax.Array]
    # (gradient, cotangent, faults, blame) -> the gradient, with NaN if a bad result is used.
    marked: Callable[[jax.Array, jax.Array, Faults, Blame], jax.Array]
    # (result, faults, arguments with their blame) -> the result, with that in its own derivative.
    tied: Callable[..., jax.Array]
    # For an array that several jobs read. In jnp it is widened once, so that the terms of its
    # derivative are added up before they are rounded.
    for_several_uses: Callable[[jax.Array], jax.Array]
