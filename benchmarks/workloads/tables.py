"""Embedding bags and lookups."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import segments
from benchmarks.workloads.baselines import IN_BOUNDS, count_distinct, widen, with_backward
from benchmarks.workloads.inputs import Floats, table_ids
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.segment_baselines import Scatters, sorted_sum, widened_name
from benchmarks.workloads.segments import GROUP
from benchmarks.workloads.spec import DETERMINISTIC, Function, Variants, Workload

MEAN_BAG = 32


# Like `sorted_sum`, each of these makes a table's gradient from its number of rows, the indices
# that were looked up, and a function that gives the gradients of some of those lookups.


def _unsorted_sum(size: int, indices: jax.Array, slopes: Function) -> jax.Array:
    return Scatters(size, False, IN_BOUNDS).sum(widen(slopes(...)), indices)


def _by_distinct_rows(bound: int, size: int, indices: jax.Array, slopes: Function) -> jax.Array:
    """Needs no float32 copy of the table. At most `bound` of the indices are distinct."""
    rows, slots = jnp.unique(indices, return_inverse=True, size=bound, fill_value=size)
    sums = _unsorted_sum(bound, slots, slopes).astype(slopes(...).dtype)
    empty = jnp.zeros((size, sums.shape[1]), sums.dtype)
    return empty.at[rows].set(sums, mode="drop", indices_are_sorted=True, unique_indices=True)


def _scattered(
    table: jax.Array,
    indices: jax.Array,
    offsets: jax.Array,
    weights: jax.Array,
    mode: str | None = IN_BOUNDS,
) -> jax.Array:
    bags = Scatters(len(offsets) - 1, True, mode)
    return bags.sum(table[indices] * weights[:, None], segments.ids_from(offsets, len(indices)))


def _widened(
    table: jax.Array, indices: jax.Array, offsets: jax.Array, weights: jax.Array
) -> jax.Array:
    return _scattered(widen(table), indices, offsets, weights).astype(table.dtype)


def _dense(
    longest: int, table: jax.Array, indices: jax.Array, offsets: jax.Array, weights: jax.Array
) -> jax.Array:
    """Pads every bag to the longest, which the caller must know, and so needs no scatter."""
    uses = offsets[:-1, None] + jnp.arange(longest)
    is_used = (uses < offsets[1:, None]).ravel()
    uses = jnp.where(is_used, uses.ravel(), 0)  # XLA fuses the gather into the sum only if flat
    rows = widen(table[indices[uses]]) * jnp.where(is_used, weights[uses], 0)[:, None]
    return rows.reshape(-1, longest, table.shape[1]).sum(1).astype(table.dtype)


def _bag_by_hand(pool: Function, size: int, add_up: Function) -> Function:
    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
        indices, offsets, weights = saved
        ids = segments.ids_from(offsets, len(indices))

        def slopes(uses: jax.Array) -> jax.Array:
            return widen(cotangent[ids[uses]]) * weights[uses][:, None]

        return add_up(size, indices, slopes).astype(cotangent.dtype), None, None, None

    return with_backward(lambda table, *bags: (pool(table, *bags), bags), backward)


def bags(
    group: str,
    table: int,
    width: int,
    count: int,
    dtype: str,
    skew: str = "zipf",
    given: str = "lengths",
) -> Workload:
    uses = MEAN_BAG * count

    def dense(*arrays: jax.Array) -> jax.Array:
        return _dense(int(data.lengths(uses, count, "uniform").max()), *arrays)

    def as_given(variant: Function) -> Function:
        return lambda table, indices, bounds, weights: variant(
            table, indices, segments.as_offsets(given, bounds), weights
        )

    def ours(table: jax.Array, indices: jax.Array, bounds: jax.Array, weights: Any) -> jax.Array:
        return jgo.embedding_bag(table, indices, weights=weights, **{given: bounds})

    plain: Variants = {
        "jax.ops": partial(_scattered, mode=None),
        widened_name(dtype): _widened,
        "sorted gradient": _bag_by_hand(_widened, table, sorted_sum),
        "dense bags": _bag_by_hand(dense, table, _unsorted_sum),
        "dense bags, sorted gradient": _bag_by_hand(dense, table, sorted_sum),
    }
    peer = dict(op="bag", table=table, width=width, count=count, dtype=dtype, skew=skew)
    return Workload(
        f"embedding_bag {dtype}[{table}, {width}], {count} bags, {skew}"
        + ", offsets" * (given == "offsets"),
        group,
        ours,
        {name: as_given(variant) for name, variant in plain.items()},
        (
            Floats((table, width), dtype),
            table_ids((uses,), table, skew),
            segments.bounds(given, uses, count, "uniform"),
            Floats((uses,), dtype, None, has_gradient=False),
        ),
        peer=peer if given == "lengths" else None,
        slow=() if dtype == "f32" else ("jax.ops",),
    )


def lookup(group: str, table: int, width: int, count: int, dtype: str) -> Workload:
    def take(table: jax.Array, indices: jax.Array) -> jax.Array:
        return table[indices]

    def bounded(*args: Any) -> jax.Array:
        return _by_distinct_rows(count_distinct(data.table_ids(count, table)), *args)

    def by_hand(add_up: Function) -> Function:
        def backward(indices: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, None]:
            gradient = add_up(table, indices, lambda uses: cotangent[uses])
            return gradient.astype(cotangent.dtype), None

        return with_backward(lambda table, indices: (table[indices], indices), backward)

    return Workload(
        f"embedding_lookup {dtype}[{table}, {width}], {count} ids",
        group,
        jgo.embedding_lookup,
        {
            "jnp": take,
            widened_name(dtype): by_hand(_unsorted_sum),
            "sorted gradient": by_hand(sorted_sum),
            "distinct rows": by_hand(partial(_by_distinct_rows, count)),
            "distinct rows, bounded": by_hand(bounded),
            DETERMINISTIC: take,
        },
        (Floats((table, width), dtype), table_ids((count,), table)),
        peer=dict(op="lookup", table=table, width=width, count=count, dtype=dtype),
        slow=() if dtype == "f32" else ("jnp",),
    )


def workloads(scale: Scale) -> list[Workload]:
    sizes = (*scale.matrix(2**20, 128), scale.batch(65536))
    return [
        *[bags(GROUP, *sizes, dtype) for dtype in dict.fromkeys(("f32", scale.half))],
        bags(GROUP, *sizes, scale.half, given="offsets"),
        lookup(GROUP, *scale.matrix(128_256, 4096), scale.batch(32768), scale.half),
    ]
