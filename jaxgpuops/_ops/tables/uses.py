"""Turns a packed batch into one list of uses: a row of the buffer, its bag and its weight.

A use is one id of the batch. The lookup and the update both work from this list, for all the
features at once. `batches.py` defines members, slots and loose features.
"""

from collections.abc import Sequence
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

    def segments(self, group: Group) -> Segments:
        """Returns the bags as the `Segments` of the uses."""
        return Segments(self.bags, self.bad, group.bags, is_sorted=True)


def _rows(group: Group, members: Sequence[Member], ids: jax.Array, owners: Any) -> jax.Array:
    """Returns each id's stored row. `owners` has the position in `members` of each id's feature."""
    sizes, starts = dict(group.buffer.tables), group.buffer.starts
    features = [member.feature for member in members]

    def of_owner(values: list[Any]) -> Any:
        if len(set(values)) == 1:
            return values[0]
        array = np.array(values, bool if isinstance(values[0], bool) else np.int32)
        return array[None, owners] if isinstance(owners, np.ndarray) else jnp.asarray(array)[owners]

    is_inside = (ids >= 0) & (ids < of_owner([sizes[f.table] for f in features]))
    first_rows = of_owner([starts[f.table] for f in features])
    rows = group.buffer.stored_row(first_rows + jnp.where(is_inside, ids, 0))
    is_ignored = ids == of_owner([int(f.ignore_index or 0) for f in features])
    is_ignored &= of_owner([f.ignore_index is not None for f in features])
    return jnp.where(is_ignored, DROPPED, jnp.where(is_inside, rows, INVALID))


def _dense(group: Group, packed: Packed) -> Uses:
    members, first_slots = group.dense, group.first_slots()
    owners = np.repeat(np.arange(len(members)), [member.columns for member in members])
    slots = [first_slots[m] + np.repeat(np.arange(m.slots), m.longest_bag) for m in members]
    examples = lax.broadcasted_iota(jnp.int32, packed.dense_ids.shape, 0)
    bags = examples * group.slots + np.concatenate(slots).astype(np.int32)[None]
    weights = None if packed.dense_weights is None else packed.dense_weights.ravel()
    return Uses(_rows(group, members, packed.dense_ids, owners).ravel(), bags.ravel(), weights)


def _bounds(group: Group, packed: Packed) -> list[jax.Array]:
    """Each ragged member's starts, ends and bad bags, as `[members, batch]`."""
    sizes = np.array([member.shape[0] for member in group.ragged], np.int32)
    longest, found, order = int(sizes.max()), [], []
    for kind, bounds in BOUNDS.items():
        own = [i for i, member in enumerate(group.ragged) if member.bounds == kind]
        if not own:
            continue
        given, limits = getattr(packed, kind).T, sizes[own, None]
        if kind == "offsets":
            given = jnp.where(given > limits, longest + 1, given)
        starts, ends, bad = jax.vmap(bounds, (0, None))(given, longest)
        found.append((starts, jnp.minimum(ends, limits), bad | (ends > limits)))
        order += own
    return [jnp.concatenate(parts)[np.argsort(order)] for parts in zip(*found)]


def _ragged(group: Group, packed: Packed, implementation: str | None) -> Uses:
    members, ids = group.ragged, packed.ragged_ids
    sizes = [member.shape[0] for member in members]
    bases = np.cumsum([0, *sizes[:-1]], dtype=np.int32)[:, None]
    starts, ends, bad = _bounds(group, packed)
    numbers = SEGMENT_IDS(
        starts=jnp.where(bad, len(ids), starts + bases).ravel(),
        ends=(ends + bases).ravel(),
        outside=jnp.int32(DROPPED),
        rows=len(ids),
        implementation=implementation,
    )
    is_covered = numbers >= 0
    owners, examples = jnp.divmod(jnp.maximum(numbers, 0), max(group.batch, 1))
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
        jnp.pad(bad_slots.ravel(), (0, len(loose))),
    )


def _normalised(group: Group, uses: Uses, weights: jax.Array, implementation: Any) -> jax.Array:
    """The weights, divided as the combiners ask. Where a divisor is 0 they are 0."""
    combiners = [m.feature.combiner for m in group.members for _ in range(m.slots)]
    is_slotted = (uses.bags >= 0) & (uses.bags < group.batch * group.slots)

    def is_under(combiner: str) -> jax.Array:
        flags = jnp.array([own == combiner for own in combiners])
        return is_slotted & flags[uses.bags % group.slots]

    is_mean, is_root = is_under("mean"), is_under("sqrtn")
    counted = jnp.where(uses.rows == DROPPED, 0, weights)
    terms = jnp.where(is_root, counted**2, counted)
    totals = SUM(
        data=terms,
        segments=uses._replace(bad=None).segments(group),
        weights=None,
        implementation=implementation,
    )
    totals = LOOKUP(table=totals, indices=uses.bags, implementation=implementation)
    totals = jnp.where(is_mean | is_root, totals, 1)
    safe = jnp.where(totals == 0, 1, totals)
    divisors = jnp.where(is_root, jnp.sqrt(jnp.where(is_root, safe, 1)), safe)
    return jnp.where(totals == 0, 0, counted / divisors)


def uses_of(group: Group, packed: Packed, implementation: str | None) -> Uses:
    """Lists the uses of a packed batch: the dense features' first, and then the ragged ones'."""
    parts = [_dense(group, packed)] if group.dense else []
    parts += [_ragged(group, packed, implementation)] if group.ragged else []
    rows, bags = (jnp.concatenate(arrays) for arrays in zip(*[part[:2] for part in parts]))
    uses = Uses(rows, bags, None, parts[-1].bad)
    divides = any(m.feature.combiner in ("mean", "sqrtn") and m.slots for m in group.members)
    if not divides and all(part.weights is None for part in parts):
        return uses
    weights = jnp.concatenate(
        [
            jnp.ones(part.rows.shape, group.wide_dtype) if part.weights is None else part.weights
            for part in parts
        ]
    )
    if divides:
        weights = _normalised(group, uses, weights, implementation)
    return uses._replace(weights=weights)
