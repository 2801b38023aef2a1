"""The public `embedding_lookup` and `embedding_bag`, and the checks of their arguments.

A bag combines several rows of a table into one. Its gathered rows never exist in memory.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.embeddings import codings, passes
from jaxgpuops._engines.embeddings.indices import checked_indices
from jaxgpuops._engines.embeddings.quantized import QuantizedRows, decoded
from jaxgpuops._engines.segments.jobs import INVALID
from jaxgpuops._engines.segments.locating import (
    Location,
    Segments,
    checked_weights,
    locate,
)


def _checked_sharding(given: Any, table: jax.Array, gather_indices: jax.Array) -> jax.NamedSharding:
    is_whole = isinstance(given, jax.NamedSharding)
    spec = given.spec if is_whole else given
    mesh = (
        given.mesh if is_whole else meshes.mesh_of([jax.typeof(table), jax.typeof(gather_indices)])
    )
    rank = gather_indices.ndim + table.ndim - 1
    fits = isinstance(spec, jax.P) and len(spec) <= rank
    if not fits or not set(jax.tree.leaves(tuple(spec))) <= set(mesh.explicit_axes):
        raise ValueError(
            f"embedding_lookup: out_sharding={given!r} does not fit. Pass a PartitionSpec of at "
            f"most {rank} entries over the explicit mesh axes {mesh.explicit_axes}; for automatic "
            "ones, call jax.lax.with_sharding_constraint on the result."
        )
    return jax.NamedSharding(mesh, spec)


@public("ignore_index", "out_sharding")
def embedding_lookup(
    table: ArrayLike | QuantizedRows,
    indices: ArrayLike,
    *,
    ignore_index: int | None = None,
    out_sharding: jax.P | jax.NamedSharding | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`table[indices]`, with a deterministic gradient that is added up in float32 or wider.

    An index outside the table, a negative one included, gives a row of NaN. `ignore_index`, such
    as a padding id, gives a row of 0 and no gradient, whether or not it is in the table. `table`
    may be `QuantizedRows`.

    Args:
      out_sharding: How an explicit mesh splits the result, as in jnp. Without it, a table that is
        split over the indices' own mesh axis gives every device the whole batch.

    Example:
      >>> print(jgo.embedding_lookup(jnp.array([[1.0], [2.0]]), jnp.array([1, 1, 5]))[:, 0])
      [ 2.  2. nan]
    """
    if isinstance(table, QuantizedRows):
        gather_indices = checked_indices("embedding_lookup", table.data, indices, ignore_index)
        data = passes.LOOKUP(
            table=table.data, indices=gather_indices, implementation=implementation
        )
        return jnp.where(gather_indices[..., None] == INVALID, jnp.nan, decoded(data, table.bits))
    table = arguments.as_real("embedding_lookup", table, integers=True)
    gather_indices = checked_indices("embedding_lookup", table, indices, ignore_index)
    if out_sharding is None:
        return passes.LOOKUP(table=table, indices=gather_indices, implementation=implementation)
    placed = _checked_sharding(out_sharding, table, gather_indices)
    if passes.is_smaller_than_its_lookup(table, gather_indices):
        table = jax.reshard(
            table, placed.update(spec=jax.P(None, *placed.spec[gather_indices.ndim :]))
        )
        gather_indices = jax.reshard(
            gather_indices, placed.update(spec=jax.P(*placed.spec[: gather_indices.ndim]))
        )
    rows = passes.LOOKUP(table=table, indices=gather_indices, implementation=implementation)
    return jax.reshard(rows, placed)


@public("op", "combiner", "ignore_index")
def _checked_bag(
    op: str,
    table: Any,
    indices: ArrayLike,
    location: Location,
    combiner: str,
    weights: ArrayLike | None,
    ignore_index: int | None,
    implementation: str | None,
) -> jax.Array:
    arguments.one_of(op, "combiner", combiner, tuple(passes.COMBINERS))
    table, coding, dtype = codings.stored(op, table, weights)
    gather_indices = checked_indices(op, table, indices, ignore_index)
    if weights is not None:
        if combiner != "sum":
            raise ValueError(
                f"{op}: weights has no meaning with combiner={combiner!r}. Pass combiner='sum'; "
                "for a weighted mean, normalise the weights first."
            )
        features = () if coding and coding.needs_whole_rows else table.shape[1:]
        weights = checked_weights(op, weights, gather_indices.shape, features, "index")
    if gather_indices.ndim == 0 or (gather_indices.ndim > 1 and location.is_given):
        raise ValueError(
            f"{op}: indices has shape {gather_indices.shape}. Pass [*batch, bag] alone, or a flat "
            "array with one of lengths, offsets and segment_ids."
        )
    length, has_length = gather_indices.shape[-1], combiner != "max" and not location.is_given
    return passes.BAGS[combiner](
        table=table,
        indices=gather_indices,
        segments=locate(op, location, gather_indices.size, implementation)
        if location.is_given
        else None,
        weights=weights,
        combiner=combiner,
        coding=coding,
        dtype=dtype,
        length=length if has_length and passes.are_short(length) else None,
        implementation=implementation,
    )


def embedding_bag(
    table: ArrayLike | QuantizedRows,
    indices: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    combiner: Literal["sum", "mean", "max"] = "sum",
    weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Combines the rows `table[indices]` bag by bag.

    An empty bag is 0. A bag with an index outside the table, a negative one included, is NaN.

    Args:
      table: `[rows, ...]`, or `QuantizedRows`. Codes and integers become floats only as they are
        read.
      indices: `[*batch, bag]`; or flat, with the bags given as the segments of `segment_sum`
        are, by `lengths`, `offsets` or `segment_ids`.
      combiner: `"sum"`, `"mean"` or `"max"`.
      weights: One factor for each index, or for the leading axes of its row too. With `"sum"` only.
      ignore_index: An index that is skipped, and does not count in a mean.

    Example:
      >>> table, indices = jnp.array([[2.0], [6.0]]), jnp.array([[0, 1], [1, -1]])
      >>> print(jgo.embedding_bag(table, indices, combiner="mean", ignore_index=-1)[:, 0])
      [4. 6.]
    """
    op = "embedding_bag"
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets).frozen(op)
    return _checked_bag(
        op, table, indices, location, combiner, weights, ignore_index, implementation
    )
