"""The records that describe a job of the segment engine. Arrays are [rows, width].

`Reduce`, `Spread`, `Dots` and `ProductGradient` are the jobs, and a `Backend` runs them. An entry
is one element of a job's `ids`. It belongs to the segment `ids[entry]`, and reads the row
`gather_indices[entry]`, or else its own row.

An id or a gather index is a row number, DROPPED, or INVALID for one that comes from bad input.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jaxgpuops._core.lazy import Lazy

DROPPED, INVALID = -1, -2
MOST_ROWS = 2**31 - 2**24
SHORT = 128  # Adding this many float32 terms one by one leaves a relative error of at most 4e-6.
type Over = tuple[str, ...]  # the mesh axes that the rows are split over


def flat(array: jax.Array, leading: int = 1) -> jax.Array:
    """Reshapes an array to [rows, width], where the first `leading` axes make the rows."""
    return array.reshape(math.prod(array.shape[:leading]), math.prod(array.shape[leading:]))


def flat_weights(weights: jax.Array | None, leading: int = 1) -> Any:
    """Reshapes weights to [entries], or to [entries, heads] if each entry has several."""
    if weights is None:
        return None
    weights = flat(weights, leading)
    return weights[:, 0] if weights.shape[1] == 1 else weights


def heads_of(weights: jax.Array | None) -> int:
    """Returns the number of weights that each entry has, or 1 without weights."""
    return 1 if weights is None else math.prod(weights.shape[1:])


def by_heads(
    function: Callable[[jax.Array, jax.Array], jax.Array], weights: jax.Array, rows: jax.Array
) -> jax.Array:
    """Returns `function(weights, rows)`, where each head's weight applies to its own columns."""
    if weights.ndim == 1:
        return function(weights[:, None], rows)
    heads = weights.shape[1]
    split = rows.reshape(rows.shape[0], heads, rows.shape[1] // heads if heads != 0 else 0)
    return function(weights[:, :, None], split).reshape(rows.shape)


class Sorting(NamedTuple):
    """A job's entries in the order of their ids."""

    ids: Any
    permutation: Any  # each sorted entry's place in the job's own order
    gather_indices: Any = None  # the job's, if they have been put in order too


class State(NamedTuple):
    """Holds what a reduction gives for each segment. A field not asked for may be None."""

    value: Any  # the sum, or the extreme
    aux: Any  # such as a maximum's ties; `reductions.py` says what it is for each reduction
    count: Any = None  # [segments, 1]: the number of rows


class Rows(NamedTuple):
    """Holds what a reader gives the jnp reduction, with one row for each entry."""

    values: jax.Array
    ids: jax.Array
    aux: jax.Array | None = None
    gather_indices: jax.Array | None = None  # for a reduction that gathers from `values` itself


class SpreadFormula(NamedTuple):
    """Computes the value that a spread gives each row, in jnp and in Triton."""

    reference: Callable[["Spread"], jax.Array]
    device_code: Lazy


class Finish(NamedTuple):
    """A last step on a segment's complete state, such as a mean's division by the row count."""

    reference: Callable[[State], State]
    device_code: Lazy


class Reduction(NamedTuple):
    """Defines how a segment's rows are combined, in jnp, across devices and in Triton."""

    identity: Callable[[Any], Any]  # from the values' dtype to the value of no rows
    reference: Callable[..., tuple[Any, ...]]  # (rows, segments) -> (value, aux)
    merge: Callable[["Reduce", State, Over], tuple[Any, ...]]  # (value, aux) over all devices
    device_code: Lazy
    gradient: SpreadFormula | None  # spreads a cotangent, with the state as maxima and divisors
    finish: Finish | None = None  # with one, a segment without rows is 0
    is_a_sum: bool = False  # whether the value is the sum of the rows
    needs_aux: bool = False  # whether the result is made from the aux
    has_positions: bool = False  # whether the aux is an int32 row number, or -1
    # Whether rows count by a weight for each of the job's groups. The aux, which is -inf for no
    # rows, and the count are then floats [segments, groups]; `reference` and `merge` give both.
    # `reference` then also takes the backend's `reduce`, to run its weighted sum.
    weighs: bool = False


class Reader(NamedTuple):
    """Computes each entry's row from a job's arrays, in jnp and in Triton."""

    reference: Callable[["Reduce"], Rows]
    device_code: Lazy
    takes_dots: bool = False  # whether its kernel notes each row's dot product with `per_segment`


class Slope(NamedTuple):
    """Gives the part of a segment's cotangent that reaches a row `weights * x[gather_indices]`."""

    reference: Callable[..., jax.Array]  # (source, that row, maxima, shifts) -> values
    device_code: Lazy
    reader: Reader  # reads those parts times the weights, which add up to the gradient of `x`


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
    weights: jax.Array | None = None  # [entries], or [entries, heads]
    sorting: Sorting | None = None  # saves the kernels a sort
    # The reader's other arrays, by the kernel's names. A sort does not move them.
    operands: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    # The width and dtype of a row as it is read, if they are not those of `values`.
    decoded: jax.ShapeDtypeStruct | None = None
    loads_like: Any = None  # the dtype whose vector a thread holds, if not that of such a row
    groups: int = 1  # of columns, such as heads, that the reader treats apart
    is_covered: bool = False  # whether every segment is among `ids`
    is_short: bool = False  # whether no segment has more than SHORT entries
    length: int | None = None  # if given, every segment is this many consecutive entries
    skips: bool = False  # whether a gather index can be DROPPED or INVALID
    # Whether `sorting` still lists entries that `ids` drops. Their gather indices are DROPPED.
    is_masked: bool = False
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

    formula: SpreadFormula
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
    marks_invalid: bool = False  # whether an INVALID row is NaN rather than 0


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
    # Only with gather indices. In this order the rows of `source` stay cached.
    sorting: Sorting | None = None
    marks_invalid: bool = False  # whether an INVALID gather index gives NaN rather than 0


@dataclasses.dataclass(frozen=True)
class ProductGradient:
    """Asks for each row's gradient: its segment's cotangent times the product of the other rows."""

    x: jax.Array
    cotangent: jax.Array
    dtype: Any
    ids: jax.Array
    is_sorted: bool
    sorting: Sorting | None


class Faults(NamedTuple):
    """Holds the arrays that show which result rows bad ids have made NaN. Each may be None."""

    ids: Any = None  # each entry's row of the result, if that is not the entry's own number
    gather_indices: Any = None  # INVALID for an entry whose index is bad
    bad: Any = None  # for each row of the result, whether its segment is bad


class Blame(NamedTuple):
    """Says which rows of an argument's gradient become NaN if the loss uses such a result row."""

    entries: bool  # whether the gradient has a row for each entry, and the bad entries' are NaN
    last_row: bool
    owns_last_row: jax.Array | None = None  # if the rows are split: whether this device has it


class Backend(NamedTuple):
    """Holds the engine's operations, as the reference, for a CPU or as Triton launches."""

    reduce: Callable[[Reduce], State]
    spread: Callable[[Spread], jax.Array]
    dots: Callable[[Dots], jax.Array]
    # Both gradients of a weighted sum of gathered rows, which need the same cotangents.
    reduce_and_dots: Callable[[Reduce, Dots], tuple[jax.Array, jax.Array]]
    add_rows: Callable[..., jax.Array]
    product_gradient: Callable[[ProductGradient], jax.Array]
    # (gradient, cotangent, faults, blame) -> the gradient, with NaN if a bad result is used.
    marked: Callable[[jax.Array, jax.Array, Faults, Blame], jax.Array]
    # (result, faults, arguments with their blame) -> the result, whose derivative has that NaN.
    tied: Callable[..., jax.Array]
    # For an array that several jobs read. In jnp it is widened once, so that the terms of its
    # derivative are added up before they are rounded.
    for_several_uses: Callable[[jax.Array], jax.Array]
    # (job, divisors) -> the softmax of rows on one device, if that beats `reduce` and `spread`.
    softmax: Callable[..., jax.Array] | None = None
