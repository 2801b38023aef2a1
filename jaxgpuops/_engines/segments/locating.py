"""Checks a caller's segment ids, lengths or offsets, and makes one int32 id for each row.

`locate` turns a `Location`, the unchecked arguments, into `Segments`. Whatever integers the
arguments hold, each id that comes out is a segment's number, DROPPED or INVALID.
"""

import dataclasses
import functools
import json
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.segments.bounds import CHECK_BOUNDS, clipped
from jaxgpuops._engines.segments.jobs import MOST_ROWS, Over, Sorting
from jaxgpuops._engines.segments.orders import IN_ORDER, kept
from jaxgpuops._engines.segments.sorting import SORT


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["segment_ids", "lengths", "offsets"],
    meta_fields=["num_segments", "indices_are_sorted"],
)
@dataclasses.dataclass(frozen=True)
class Location:
    """The arguments with which a caller says where the segments are, unchecked."""

    segment_ids: Any
    num_segments: Any
    indices_are_sorted: bool
    lengths: Any
    offsets: Any

    def frozen(self, op: str) -> "Location":
        """Returns a copy whose static fields are plain Python values, ready for jit.

        `num_segments` comes from the largest id if need be, as in `jax.ops`.
        """
        count, ids = self.num_segments, self.segment_ids
        is_ready = type(count) is int or (count is None and ids is None)
        if is_ready and type(self.indices_are_sorted) is bool:
            return self
        if count is None and ids is not None:
            count = ids.count if isinstance(ids, Segments) else _count_from_ids(op, ids)
        return dataclasses.replace(
            self,
            num_segments=arguments.frozen(op, "num_segments", count),
            indices_are_sorted=arguments.frozen(op, "indices_are_sorted", self.indices_are_sorted),
        )

    @property
    def is_given(self) -> bool:
        given = (self.segment_ids, self.num_segments, self.lengths, self.offsets)
        return any(value is not None for value in given)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["ids", "bad", "sorted_ids", "permutation"],
    meta_fields=["count", "is_sorted"],
)
@dataclasses.dataclass(frozen=True, eq=False)
class Segments:
    """Segments that are checked and sorted once, to stand where `segment_ids` does.

    It is a pytree. Make one with `from_ids`, `from_lengths` or `from_offsets`, under jit or outside
    it. Their arguments mean what those of `segment_sum` do.

    Attributes:
      ids: Each row's segment as int32, in the caller's order; negative for a row that is dropped.
      count: The number of segments.

    Example:
      >>> segments = jgo.Segments.from_ids(jnp.array([1, 0, 1]), 2)
      >>> print(jgo.segment_mean(jnp.array([1.0, 5, 3]), segments))
      [5. 2.]
    """

    ids: jax.Array  # the arrays may have leading axes of examples
    bad: jax.Array | None  # for each segment, whether its bounds are wrong
    count: int
    is_sorted: bool
    sorted_ids: Any = None
    permutation: Any = None  # for each of the sorted ids, its row

    @classmethod
    def from_ids(
        cls, segment_ids: ArrayLike, num_segments: int, indices_are_sorted: bool = False
    ) -> "Segments":
        """From each row's segment. Ids outside `[0, num_segments)` are dropped."""
        location = Location(segment_ids, num_segments, indices_are_sorted, None, None)
        return _prepared("Segments.from_ids", location.frozen("Segments.from_ids"), None)

    @classmethod
    def from_lengths(cls, lengths: ArrayLike, rows: int) -> "Segments":
        """From each segment's number of rows, for arrays of `rows` rows."""
        return _prepared("Segments.from_lengths", Location(None, None, False, lengths, None), rows)

    @classmethod
    def from_offsets(cls, offsets: ArrayLike, rows: int) -> "Segments":
        """From each segment's first row and the end of the last, for arrays of `rows` rows."""
        return _prepared("Segments.from_offsets", Location(None, None, False, None, offsets), rows)


jax.export.register_pytree_node_serialization(
    Segments,
    serialized_name="jaxgpuops.Segments",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def on_one_device(segments: Segments, over: Over) -> Segments:
    """Returns the segments without their sort order if the rows are split: it spans all devices."""
    return (
        Segments(segments.ids, segments.bad, segments.count, segments.is_sorted)
        if over
        else segments
    )


def flatten_examples(segments: Segments) -> Segments:
    """Offsets each example's ids, so that one reduction serves the whole batch."""
    batch = segments.ids.shape[:-1]
    if not batch:
        return segments
    examples = math.prod(batch)
    check_rows("vmap", "the batch", examples * segments.count)
    example = lax.iota(jnp.int32, examples).reshape(*batch, 1)

    def offset(ids: Any, count: int) -> Any:
        return None if ids is None else jnp.where(ids >= 0, ids + example * count, ids).ravel()

    return Segments(
        offset(segments.ids, segments.count),
        None if segments.bad is None else segments.bad.ravel(),
        examples * segments.count,
        segments.is_sorted,
        offset(segments.sorted_ids, segments.count),
        offset(segments.permutation, segments.ids.shape[-1]),
    )


def job_fields(segments: Segments) -> dict[str, Any]:
    """Returns the fields of a `Reduce` that say where its segments are."""
    sorting = (
        None if segments.permutation is None else Sorting(segments.sorted_ids, segments.permutation)
    )
    return dict(
        ids=segments.ids,
        count=segments.count,
        bad=segments.bad,
        is_sorted=segments.is_sorted,
        sorting=sorting,
    )


def _count_from_ids(op: str, segment_ids: Any) -> int:
    segment_ids = arguments.read_variables(segment_ids)
    if isinstance(segment_ids, jax.core.Tracer):
        raise ValueError(
            f"{op}: num_segments=None, but segment_ids is traced, so the result's size is not "
            "known. Pass num_segments as a Python integer."
        )
    ids = np.asarray(segment_ids)
    return max(int(ids.max()) + 1, 0) if ids.size else 0


def check_rows(op: str, name: str, rows: int) -> None:
    """Raises ValueError if `rows` is too many for the engine's int32 row numbers."""
    if not jax.export.is_symbolic_dim(rows) and rows > MOST_ROWS:
        raise ValueError(
            f"{op}: {name} has {rows} rows. Split it into parts of {MOST_ROWS} or fewer."
        )


def as_count(op: str, name: str, count: Any) -> Any:
    """Returns `count` as an int, and raises ValueError unless it is from 0 to `MOST_ROWS`."""
    if jax.export.is_symbolic_dim(count):
        return count
    if not (isinstance(count, numbers.Integral) and 0 <= int(count) <= MOST_ROWS):
        raise ValueError(f"{op}: {name}={count!r}. Pass an integer from 0 to {MOST_ROWS}.")
    return int(count)


def checked_weights(
    op: str, weights: ArrayLike, entries: tuple[int, ...], features: tuple[int, ...], entry: str
) -> jax.Array:
    """Returns `weights`, whose shape must be `entries` plus any leading axes of `features`."""
    weights = jnp.asarray(weights)
    shapes = [(*entries, *features[:rank]) for rank in range(len(features) + 1)]
    if weights.shape not in shapes:
        raise ValueError(
            f"{op}: weights has shape {weights.shape}. Pass shape {' or '.join(map(str, shapes))}: "
            f"one factor for each {entry}, or for leading axes of its features too."
        )
    return weights


def _as_given(op: str, segments: Segments, rows: int, num_segments: Any) -> Segments:
    if segments.ids.shape != (rows,):
        raise ValueError(
            f"{op}: segment_ids is a Segments of shape {segments.ids.shape}. Pass one made for "
            f"{rows} rows."
        )
    if num_segments != segments.count:
        raise ValueError(
            f"{op}: num_segments={num_segments}, but the Segments has {segments.count}. Leave "
            "num_segments out."
        )
    return segments


def locate(op: str, location: Location, rows: int, implementation: str | None) -> Segments:
    """Checks `location` for an array of `rows` rows, and returns its `Segments`. It never sorts."""
    num_segments = location.num_segments
    choices = {name: getattr(location, name) for name in ("segment_ids", "lengths", "offsets")}
    named = [name for name, value in choices.items() if value is not None]
    if len(named) != 1:
        raise ValueError(f"{op}: got {named or 'none'} of {list(choices)}. Pass exactly one.")
    [name] = named
    if isinstance(location.segment_ids, Segments):
        return _as_given(op, location.segment_ids, rows, num_segments)
    values = arguments.as_ids(op, name, choices[name])
    if num_segments is not None:
        num_segments = as_count(op, "num_segments", num_segments)
    check_rows(op, "the input", rows)
    if name == "segment_ids":
        arguments.same_shape(op, name, values, (rows,), "one id for each row")
        if not location.indices_are_sorted:
            return Segments(kept(values, num_segments), None, num_segments, is_sorted=False)
        given = values if values.dtype == jnp.int32 else kept(values, num_segments)
        checked = IN_ORDER(given=given, count=num_segments, implementation=implementation)
        return Segments(checked["ids"], checked["bad"], num_segments, is_sorted=True)

    count = values.size - (name == "offsets")
    if values.ndim != 1 or count < 0:
        entries = "one entry" if name == "lengths" else "a first entry, and then one"
        raise ValueError(f"{op}: {name} has shape {values.shape}. Pass {entries} for each segment.")
    if num_segments not in (None, count):
        raise ValueError(
            f"{op}: num_segments={num_segments}, but {name} describes {count} segments. Leave "
            "num_segments out, and note that n segments have n + 1 offsets."
        )
    check_rows(op, name, count)
    bounds = meshes.replicated(values)
    bounds = bounds if bounds.dtype == jnp.int32 else clipped(bounds, rows)
    found = CHECK_BOUNDS(bounds=bounds, given=name, rows=rows, implementation=implementation)
    return Segments(found["ids"], found["bad"], count, is_sorted=True)


@public("op", "rows")
def _prepared(op: str, location: Location, rows: int | None) -> Segments:
    if location.segment_ids is not None:
        rows = jnp.asarray(location.segment_ids).size
    segments = locate(op, location, as_count(op, "rows", rows), None)
    if segments.is_sorted:
        return segments
    return dataclasses.replace(segments, **SORT(ids=segments.ids))
