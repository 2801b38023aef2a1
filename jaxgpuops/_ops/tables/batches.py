"""Checks a batch, and packs all the features of one buffer into a few arrays.

All later work is on those arrays, so that its launches do not grow with the features. Features
whose numbers of examples differ are packed apart, in groups.

A buffer is one array that holds several tables (`layout.py`). A feature is dense if its ids are
`[batch, ...]`, and ragged if they are flat, with lengths or offsets. A slot is one row of an
example's results. A ragged feature without a combiner is loose: it has a row for each id instead.
"""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import arguments
from jaxgpuops._ops.tables import placement
from jaxgpuops._ops.tables.layout import Buffer
from jaxgpuops._ops.tables.specs import GREATEST_ID, LEAST_ID, MOST_TABLE_ROWS, Bags, Feature

_LONG_SEQUENCE = 16  # the ids of an example from which a sequence is long


def check_names(
    op: str, what: str, given: Any, kind: str, known: Sequence[str], optional: Container[str] = ()
) -> None:
    """Raises an error unless `given` is a dict with the `known` names, less any `optional` ones."""
    if not isinstance(given, Mapping):
        raise TypeError(f"{op}: {what} is a {type(given).__name__}. Pass a dict by {kind} name.")
    if unknown := [name for name in given if name not in known]:
        raise ValueError(
            f"{op}: {what} has {unknown}, but there is no such {kind}. Pass {list(known)}."
        )
    if missing := [name for name in known if name not in given and name not in optional]:
        raise ValueError(f"{op}: {what} lacks {missing}. Pass an entry for every {kind}.")


def _as_int32(op: str, name: str, ids: Any) -> Any:
    """Casts ids to int32 without wrapping around, so that an id which is out of range stays so."""
    if ids is None:
        return None
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if ids.size and not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} has dtype {ids.dtype}. Cast it to an integer dtype.")
    if ids.dtype == np.int32:
        return ids
    if ids.size and not np.can_cast(ids.dtype, np.int32):
        least = max(LEAST_ID, jnp.iinfo(ids.dtype).min)
        ids = ids.clip(np.array(least, ids.dtype), np.array(GREATEST_ID, ids.dtype))
    return ids.astype(np.int32)


def _checked_bags(op: str, given: Any) -> Bags:
    """Checks one feature's input."""
    given = arguments.read_variables(given)
    if type(given) is tuple and any(map(np.ndim, given)):
        raise TypeError(
            f"{op}: got a tuple of {len(given)} arrays. Pass one array of ids, or "
            "Bags(ids, lengths=lengths) for ragged bags."
        )
    bags = given if isinstance(given, Bags) else Bags(given)
    indices, lengths, offsets = (_as_int32(op, *item) for item in zip(Bags._fields, bags[:3]))
    if indices is None:
        raise TypeError(f"{op}: the ids are None. Pass an integer array, or Bags.")
    weights: Any = bags.weights
    if weights is not None:
        weights = weights if isinstance(weights, jax.Array) else np.asarray(weights)
        arguments.promoted(op, weights)
        arguments.same_shape(op, "weights", weights, indices.shape, "one factor for each id")
    if lengths is not None and offsets is not None:
        raise ValueError(f"{op}: got both lengths and offsets. Pass one of them.")
    name, bounds = ("lengths", lengths) if offsets is None else ("offsets", offsets)
    if indices.ndim == 0 or (bounds is not None and indices.ndim > 1):
        raise ValueError(
            f"{op}: the ids have shape {indices.shape}. Pass [batch, bag], or flat ids with "
            "lengths or offsets."
        )
    if bounds is not None and (bounds.ndim != 1 or (name == "offsets" and bounds.shape[0] == 0)):
        shape = "[batch]" if name == "lengths" else "[batch + 1]"
        raise ValueError(f"{op}: {name} has shape {bounds.shape}. Pass {shape}.")
    return Bags(indices, lengths, offsets, weights)


def checked(op: str, batch: Any, features: Sequence[str]) -> dict[str, Bags]:
    """Checks a batch, and returns each feature's input as `Bags` of int32."""
    check_names(op, "batch", batch, "feature", features)
    return {name: _checked_bags(f"{op}: feature {name!r}", batch[name]) for name in features}


@dataclasses.dataclass(frozen=True)
class Member:
    """A feature, with the shape that it has in this batch."""

    name: str
    feature: Feature
    shape: tuple[int, ...]  # of its ids
    bounds: str | None  # "lengths" or "offsets", if it is ragged

    @property
    def is_long_sequence(self) -> bool:
        """Whether it is a dense sequence with so many rows that they are worth routing."""
        is_sequence = self.bounds is None and self.feature.combiner is None
        is_static = not any(map(jax.export.is_symbolic_dim, self.shape))
        return is_sequence and is_static and self.columns >= _LONG_SEQUENCE

    @property
    def is_loose(self) -> bool:
        """Whether it is a ragged sequence, whose results go by id and not by example."""
        return self.bounds is not None and self.feature.combiner is None

    @property
    def is_pooled_on_an_axis(self) -> bool:
        return self.feature.combiner is not None and len(self.shape) > 1

    @property
    def inner_shape(self) -> tuple[int, ...]:
        """The axes of its result between the first and the last."""
        return self.shape[1:-1] if self.is_pooled_on_an_axis else self.shape[1:]

    @property
    def longest_bag(self) -> int:
        is_pooled = self.is_pooled_on_an_axis or (self.bounds is not None and not self.is_loose)
        return self.shape[-1] if is_pooled else 1

    @property
    def columns(self) -> int:
        """The number of ids that each example has, if the feature is dense."""
        return math.prod(self.shape[1:])

    @property
    def slots(self) -> int:
        """The number of result rows that each example has; 0 if the feature is loose."""
        return 0 if self.is_loose else math.prod(self.inner_shape)


class Packed(NamedTuple):
    """The members' arrays, side by side. Each is None if no member has such an array."""

    dense_ids: Any  # [batch, columns]
    dense_weights: Any
    ragged_ids: Any  # flat
    ragged_weights: Any
    lengths: Any  # [batch, members]
    offsets: Any  # [batch + 1, members]


class Results(NamedTuple):
    """A buffer's results, or their gradients. Bags are numbered through `slotted`, then `loose`."""

    slotted: Any  # [batch, slots, width]
    loose: Any  # [ids of ragged sequences, width]


@dataclasses.dataclass(frozen=True)
class Group:
    """Features that look up one buffer, and have the same number of examples."""

    buffer: Buffer
    batch: int
    members: tuple[Member, ...]  # the dense ones first, and the loose ones last

    @property
    def dense(self) -> list[Member]:
        return [member for member in self.members if member.bounds is None]

    @property
    def ragged(self) -> list[Member]:
        return [member for member in self.members if member.bounds is not None]

    @property
    def slots(self) -> int:
        return sum(member.slots for member in self.members)

    @property
    def bags(self) -> int:
        """The number of result rows, over all the members and examples."""
        return self.batch * self.slots + sum(m.shape[0] for m in self.members if m.is_loose)

    @property
    def wide_dtype(self) -> np.dtype:
        return arguments.wide(self.buffer.dtype)

    def result_shape(self, member: Member) -> tuple[int, ...]:
        leading = member.shape[0] if member.is_loose else self.batch
        return leading, *member.inner_shape, self.buffer.width

    def pack(self, batch: Mapping[str, Bags]) -> Packed:
        """Concatenates the members' ids, weights and bounds. Missing weights count as 1."""
        dtype = self.wide_dtype

        def ids_and_weights(members: list[Member], flat: Any) -> tuple[Any, Any]:
            given = [batch[member.name] for member in members]
            ids = [flat(member, bags.indices) for member, bags in zip(members, given)]
            weights = [
                jnp.ones_like(own, dtype) if b.weights is None else flat(m, b.weights).astype(dtype)
                for m, b, own in zip(members, given, ids)
            ]
            has_weights = any(bags.weights is not None for bags in given)
            return placement.joined(ids, -1), placement.joined(weights * has_weights, -1)

        def bounds(kind: str) -> Any:
            given = [getattr(batch[m.name], kind) for m in self.members if m.bounds == kind]
            return placement.joined([array[:, None] for array in given], 1)

        return Packed(
            *ids_and_weights(self.dense, lambda m, array: array.reshape(self.batch, m.columns)),
            *ids_and_weights(self.ragged, lambda _, array: array),
            bounds("lengths"),
            bounds("offsets"),
        )

    def results_from(self, rows: jax.Array) -> Results:
        """Splits `[bags, width]` rows into the slotted results and the loose ones."""
        slotted, loose = jnp.split(rows, [self.batch * self.slots])
        return Results(slotted.reshape(self.batch, self.slots, self.buffer.width), loose)

    def by_feature(self, results: Results) -> dict[str, jax.Array]:
        """Splits the results into one array for each feature, by name."""
        found = {}
        for is_loose, array, axis in ((False, results.slotted, 1), (True, results.loose, 0)):
            members = [member for member in self.members if member.is_loose == is_loose]
            sizes = [member.shape[0] if is_loose else member.slots for member in members]
            for member, part in zip(members, placement.parted(array, sizes, axis)):
                found[member.name] = part.reshape(self.result_shape(member))
        return found

    def pack_gradients(self, op: str, gradients: Mapping[str, Any]) -> Results:
        """Checks each feature's gradient, and packs them as the inverse of `by_feature`.

        A feature that has none gets zeros.
        """
        given = {}
        for member in self.members:
            if member.name in gradients:
                where, shape = f"{op}: feature {member.name!r}", self.result_shape(member)
                given[member] = arguments.as_real(where, gradients[member.name])
                why = "that of what lookup returns"
                arguments.same_shape(where, "the gradient", given[member], shape, why)
        dtype = self.common_dtype(given.values())
        given = {
            m: given[m].astype(dtype) if m in given else jnp.zeros(self.result_shape(m), dtype)
            for m in self.members
        }
        slotted = [
            gradient.reshape(self.batch, member.slots, self.buffer.width)
            for member, gradient in given.items()
            if not member.is_loose
        ]
        loose = [gradient for member, gradient in given.items() if member.is_loose]
        return Results(placement.joined(slotted, 1), placement.joined(loose, 0))

    def common_dtype(self, gradients: Iterable[jax.Array]) -> np.dtype:
        """Returns the gradients' dtype if they all have one, and else the one they are added in."""
        dtypes = {gradient.dtype for gradient in gradients}
        return dtypes.pop() if len(dtypes) == 1 else self.wide_dtype

    def first_slots(self) -> dict[Member, int]:
        """Returns the number of each member's first slot within an example."""
        starts = itertools.accumulate((member.slots for member in self.members), initial=0)
        return dict(zip(self.members, starts))


def groups_of(
    op: str, buffer: Buffer, features: Mapping[str, Feature], batch: Mapping[str, Bags]
) -> list[Group]:
    """Groups the features whose tables are in `buffer` by their number of examples.

    Long sequences get groups of their own, on one device too, so that a row's uses are added up in
    the same order on any mesh.
    """
    found: dict[tuple[int, bool], list[Member]] = {}
    for name, feature in features.items():
        if feature.table in buffer.starts:
            bags = batch[name]
            bounds = next((k for k in ("lengths", "offsets") if getattr(bags, k) is not None), None)
            member = Member(name, feature, jnp.shape(bags.indices), bounds)
            examples = getattr(bags, bounds or "indices").shape[0] - int(bounds == "offsets")
            found.setdefault((examples, member.is_long_sequence), []).append(member)
    groups = [
        Group(buffer, size, tuple(sorted(own, key=lambda m: (m.bounds is not None, m.is_loose))))
        for (size, _), own in found.items()
    ]
    count = sum(group.bags + sum(math.prod(m.shape) for m in group.members) for group in groups)
    if not jax.export.is_symbolic_dim(count) and count > MOST_TABLE_ROWS:
        raise ValueError(f"{op}: the batch has {count} ids and bags. Pass under {MOST_TABLE_ROWS}.")
    return groups
