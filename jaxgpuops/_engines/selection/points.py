"""The points that a search for neighbours looks through, and the ways to score them in jnp.

A greater score is nearer: it is the inner product, or minus the squared distance.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.embeddings import quantized

NARROW = 8  # up to this width, differences cost no more than a matrix product
_SAMPLED = 16


def along(array: jax.Array, indices: jax.Array, are_distinct: bool = False) -> jax.Array:
    """Returns `array[i, indices[i, ...]]` for each i, for indices that are in range."""
    options: dict[str, Any] = dict(mode="promise_in_bounds", unique_indices=are_distinct)
    return jax.vmap(lambda own, at: own.at[at].get(**options))(array, indices)


def members_of(blocks: jax.Array, block: int) -> jax.Array:
    """Returns the positions in `[rows, k]` blocks of `block` entries, as `[rows, k * block]`."""
    members = blocks[..., None] * block + lax.iota(jnp.int32, block)
    return members.reshape(blocks.shape[0], blocks.shape[1] * block)


class Points(NamedTuple):
    """Clouds of points as they are stored."""

    stored: jax.Array  # [clouds, rows, n]
    bits: int | None  # of a code, if the rows are quantised
    rows: jax.Array | None  # [length]: each point's row, if that is not its own number
    mask: jax.Array | None  # [clouds, length]

    @property
    def length(self) -> int:
        return self.stored.shape[1] if self.rows is None else self.rows.shape[0]

    @property
    def dtype(self) -> Any:
        return self.stored.dtype if self.bits is None else jnp.dtype(jnp.float32)

    def row_of(self, indices: jax.Array) -> jax.Array:
        """Returns the rows in which the points `indices` are stored."""
        return indices if self.rows is None else self.rows.at[indices].get(mode="promise_in_bounds")

    def decoded(self, stored: jax.Array) -> jax.Array:
        """Returns some stored rows as floats, in float32 or wider."""
        if self.bits is None:
            return stored.astype(wide(stored.dtype))
        return quantized.decoded(stored, self.bits)

    def take(self, indices: jax.Array) -> jax.Array:
        """Returns the points `[clouds, ...]` of each cloud as `[clouds, ..., width]`."""
        return self.decoded(along(self.stored, self.row_of(indices)))

    def centre(self) -> jax.Array:
        """Returns `[clouds, 1, width]`, the median of a few valid points of each cloud.

        Squares that are expanded around it do not cancel, and an outlier cannot move it.
        """
        clouds, count = self.stored.shape[0], min(_SAMPLED, self.length)
        stride = self.length // count
        indices = lax.broadcasted_iota(jnp.int32, (clouds, count), 1) * stride
        is_valid = jnp.ones((clouds, count), bool)
        if self.mask is not None:  # the first valid point of each stretch
            stretches = self.mask[:, : count * stride].reshape(clouds, count, stride)
            indices, is_valid = indices + lax.argmax(stretches, 2, jnp.int32), stretches.any(2)
        some = lax.stop_gradient(self.take(indices))
        is_valid = is_valid[..., None] & jnp.isfinite(some)
        at_most = (is_valid[:, None] & (some[:, None] <= some[:, :, None])).sum(2)
        is_upper = is_valid & (2 * at_most >= is_valid.sum(1, keepdims=True))
        median = jnp.where(is_upper, some, jnp.inf).min(1, keepdims=True)
        return jnp.where(jnp.isfinite(median), median, 0)


class Pairs(NamedTuple):
    """Each query's k points, or -1, and the cotangents of their scores: `[clouds, queries, k]`."""

    indices: jax.Array
    cotangent: jax.Array


def scores_of(queries: jax.Array, points: jax.Array, metric: str) -> jax.Array:
    """Returns the scores of pairs, from arrays `[..., width]` that broadcast together."""
    return -jnp.square(queries - points).sum(-1) if metric == "l2" else (queries * points).sum(-1)


def in_chunks(search: Callable[[jax.Array], Any], queries: jax.Array, most: int) -> Any:
    """Runs `search` on at most `most` of the queries `[clouds, queries, width]` at a time."""
    clouds, count, width = queries.shape
    if jax.export.is_symbolic_dim(count) or count <= most:
        return search(queries)
    chunks = -(-count // max(most, 1))
    size = -(-count // chunks)
    padded = jnp.pad(queries, ((0, 0), (0, chunks * size - count), (0, 0)), mode="edge")
    found = lax.map(search, padded.reshape(clouds, chunks, size, width).swapaxes(0, 1))
    return jax.tree.map(
        lambda a: a.swapaxes(0, 1).reshape(clouds, chunks * size, a.shape[-1])[:, :count], found
    )
