"""Turns a packed batch into one list of uses: a row of the buffer, its bag and its weight.

A use is one id of the batch. The lookup and the update both work from this list, for all the
features at once. `batches.py` defines members, slots and loose features.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._engines.embeddings.passes import LOOKUP
from jaxgpuops._engines.segment_ops import SUM
from jaxgpuops._engines.segments.bounds import BOUNDS, SEGMENT_IDS
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID
from jaxgpuops._engines.segments.locating import Segments
from jaxgpuops._ops.tables.batches import Group, Member, Packed


class Uses(NamedTuple):
    """Holds each id's row in the buffer, its bag and its weight.

    The uses of one bag stand together, which is all that a walk needs of sorted ids.
    """

    rows: jax.Array  # DROPPED for an ignored id, and INVALID for one outside its table
    bags: jax.Array
    weights: jax.Array | None  # with the divisor of a mean in them
    bad: jax.Array | None = None  # for each bag, whether its bounds are wrong

    def segments(self, count: int) -> Segments:
        """Returns the `count` bags as the `Segments` of the uses."""
        return Segments(self.bags, self.bad, count, is_sorted=True)


def _array_module(sizes: Iterable[Any]) -> Any:
    """Returns NumPy, whose arrays are constants of the program, or jnp if a size is symbolic."""
    return jnp if any(map(jax.export.is_symbolic_dim, sizes)) else np


def _repeated(values: Sequence[Any], counts: Sequence[Any], dtype: Any) -> Any:
    """`np.repeat` for counts that may be symbolic."""
    xp = _array_module(counts)
    return xp.concatenate([xp.full((n,), value, dtype) for value, n in zip(values, counts)])


def _rows(group: Group, members: Sequence[Member], ids: jax.Array, owners: Any) -> jax.Array:
    """Returns each id's stored row. `owners` has the position in `members` of each id's feature."""
    sizes, starts = dict(group.buffer.tables), group.buffer.starts
    features = [member.feature for member in members]

    def of_owner(values: list[Any]) -> Any:
        if len(set(values)) == 1:
            return values[0]
        array = np.array(values, bool if isinstance(values[0], bool) else np.int32)
        return array[owners] if isinstance(owners, np.ndarray) else jnp.asarray(array)[owners]

    is_inside = (ids >= 0) & (ids < of_owner([sizes[f.table] for f in features]))
    first_rows = of_owner([starts[f.table] for f in features])
    rows = group.buffer.stored_row(first_rows + jnp.where(is_inside, ids, 0))
    is_ignored = ids == of_owner([int(f.ignore_index or 0) for f in features])
    is_ignored &= of_owner([f.ignore_index is not None for f in features])
    return jnp.where(is_ignored, DROPPED, jnp.where(is_inside, rows, INVALID))


def _dense(group: Group, packed: Packed) -> Uses:
    members, first_slots = group.dense, group.first_slots()
    owners = _repeated(range(len(members)), [m.columns for m in members], np.int32)[None]
    xp = _array_module(size for member in members for size in member.shape[1:])
    slots = [
        xp.arange(m.columns, dtype=np.int32) // m.longest_bag + first_slots[m] for m in members
    ]
    examples = lax.broadcasted_iota(jnp.int32, packed.dense_ids.shape, 0)
    bags = examples * group.slots + xp.concatenate(slots).astype(np.int32)[None]
    weights = None if packed.dense_weights is None else packed.dense_weights.ravel()
    return Uses(_rows(group, members, packed.dense_ids, owners).ravel(), bags.ravel(), weights)


def _column(sizes: Sequence[Any]) -> Any:
    """Returns sizes, which may be symbolic, as int32 `[len(sizes), 1]`."""
    xp = _array_module(sizes)
    return xp.stack([xp.asarray(size, np.int32) for size in sizes])[:, None]


def _bounds(group: Group, packed: Packed) -> list[jax.Array]:
    """Each ragged member's starts, ends and bad bags, as `[members, batch]`."""
    sizes = [member.shape[0] for member in group.ragged]
    longest, found, order = functools.reduce(jax.core.max_dim, sizes), [], []
    for kind, bounds in BOUNDS.items():
        own = [i for i, member in enumerate(group.ragged) if member.bounds == kind]
        if not own:
            continue
        given, limits = getattr(packed, kind).T, _column([sizes[i] for i in own])
        if kind == "offsets":
            given = jnp.where(given > limits, longest + 1, given)
        starts, ends, bad = jax.vmap(functools.partial(bounds, rows=longest))(given)
        found.append((starts, jnp.minimum(ends, limits), bad | (ends > limits)))
        order += own
    return [jnp.concatenate(parts)[np.argsort(order)] for parts in zip(*found)]


def _ragged(group: Group, packed: Packed, implementation: str | None) -> Uses:
    members, ids = group.ragged, packed.ragged_ids
    sizes = [member.shape[0] for member in members]
    bases = _column(list(itertools.accumulate(sizes[:-1], initial=0)))
    starts, ends, bad = _bounds(group, packed)
    numbers = SEGMENT_IDS(
        starts=jnp.where(bad, ids.shape[0], starts + bases).ravel(),
        ends=(ends + bases).ravel(),
        outside=jnp.int32(DROPPED),
        rows=ids.shape[0],
        implementation=implementation,
    )
    is_covered = numbers >= 0
    owners, examples = jnp.divmod(jnp.maximum(numbers, 0), jax.core.max_dim(group.batch, 1))
    rows = jnp.where(is_covered, _rows(group, members, ids, owners), DROPPED)

    # The pooled members have the last slots, and each id of a loose one is a bag.
    pooled = sum(not member.is_loose for member in members)
    tail = sum(sizes[:pooled])
    slotted = jnp.where(is_covered, examples * group.slots + group.slots - pooled + owners, DROPPED)
    loose = jnp.arange(group.batch * group.slots, group.bags, dtype=jnp.int32)
    bad_slots = jnp.pad(bad[:pooled].T, ((0, 0), (group.slots - pooled, 0)))
    invalid = [jnp.full(size, own.any()) for size, own in zip(sizes[pooled:], bad[pooled:])]
    is_lost = jnp.concatenate([jnp.zeros(tail, bool), *invalid]) & ~is_covered
    return Uses(
        jnp.where(is_lost, INVALID, rows),
        jnp.concatenate([slotted[:tail], loose]),
        packed.ragged_weights,
        jnp.pad(bad_slots.ravel(), (0, loose.shape[0])),
    )


def _normalised(group: Group, uses: Uses, weights: jax.Array, implementation: Any) -> jax.Array:
    """The weights, divided as the combiners ask. Where a divisor is 0 they are 0."""
    slots = [member.slots for member in group.members]
    is_slotted = (uses.bags >= 0) & (uses.bags < group.batch * group.slots)

    def is_under(combiner: str) -> jax.Array:
        flags = _repeated([m.feature.combiner == combiner for m in group.members], slots, bool)
        return is_slotted & jnp.asarray(flags)[uses.bags % group.slots]

    is_mean, is_root = is_under("mean"), is_under("sqrtn")
    counted = jnp.where(uses.rows == DROPPED, 0, weights)
    terms = jnp.where(is_root, counted**2, counted)
    totals = SUM(
        data=terms,
        segments=uses._replace(bad=None).segments(group.bags),
        weights=None,
        implementation=implementation,
    )
    totals = LOOKUP(table=totals, indices=uses.bags, implementation=implementation)
    totals = jnp.where(is_mean | is_root, totals, 1)
    safe = jnp.where(totals == 0, 1, totals)
    divisors = jnp.where(is_root, jnp.sqrt(jnp.where(is_root, safe, 1)), safe)
    return jnp.where(totals == 0, 0, counted / divisors)


def _filled(arrays: Sequence[Any], defaults: Sequence[jax.Array]) -> jax.Array | None:
    """Concatenates the arrays, with its default for each that is None. Returns None if all are."""
    if all(array is None for array in arrays):
        return None
    return jnp.concatenate([d if a is None else a for a, d in zip(arrays, defaults)])


def uses_of(group: Group, packed: Packed, implementation: str | None) -> Uses:
    """Lists the uses of a packed batch: the dense features' first, and then the ragged ones'."""
    parts = [_dense(group, packed)] if group.dense else []
    parts += [_ragged(group, packed, implementation)] if group.ragged else []
    rows, bags = (jnp.concatenate(arrays) for arrays in zip(*[part[:2] for part in parts]))
    ones = [jnp.ones(part.rows.shape, group.wide_dtype) for part in parts]
    uses = Uses(rows, bags, _filled([part.weights for part in parts], ones), parts[-1].bad)
    if not any(m.feature.combiner in ("mean", "sqrtn") and m.slots for m in group.members):
        return uses
    weights = jnp.concatenate(ones) if uses.weights is None else uses.weights
    return uses._replace(weights=_normalised(group, uses, weights, implementation))


def joined(groups: Sequence[Group], parts: Sequence[Uses]) -> Uses:
    """Joins the uses of several groups, whose bags are numbered one group after the other."""
    if len(parts) == 1:
        return parts[0]
    firsts = itertools.accumulate((group.bags for group in groups), initial=0)
    dtype = groups[0].wide_dtype
    bags = [jnp.where(p.bags >= 0, p.bags + first, DROPPED) for p, first in zip(parts, firsts)]
    return Uses(
        jnp.concatenate([part.rows for part in parts]),
        jnp.concatenate(bags),
        _filled([p.weights for p in parts], [jnp.ones(p.rows.shape, dtype) for p in parts]),
        _filled([part.bad for part in parts], [jnp.zeros(group.bags, bool) for group in groups]),
    )
