"""Finds the threshold that keeps a row's best entries, without sorting the row.

A key is an integer that sorts as a value does. Entries rank by key, and equal keys by position, the
lower first. A `Cut` is a threshold in that order, and `search` finds one a few bits at a time.
Arrays are `[rows, length]`, and what belongs to a whole row is `[rows]`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import is_float, widen
from jaxgpuops._engines.segments import shards
from jaxgpuops._engines.segments.jobs import Over

NOWHERE = 2**31 - 1  # a position after all others


def key_dtype(dtype: Any) -> np.dtype:
    """Returns the dtype of the keys of values of `dtype`."""
    return np.dtype(np.int64 if jnp.dtype(dtype).itemsize == 8 else np.int32)


def key_of(x: jax.Array) -> jax.Array:
    """Returns integers that sort as `x` does. NaN is greatest, and -0 equals 0."""
    dtype, bits = key_dtype(x.dtype), 8 * x.dtype.itemsize
    if is_float(x.dtype):
        infinity = (1 << bits - 1) - (1 << jnp.finfo(x.dtype).nmant)
        signed = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{bits}").astype(dtype)
        size = signed & (1 << bits - 1) - 1
        return jnp.where(size > infinity, infinity + 1, jnp.where(signed < 0, -size, size))
    if jnp.issubdtype(x.dtype, jnp.unsignedinteger) and bits >= 32:
        return lax.bitcast_convert_type(x, dtype) ^ np.iinfo(dtype).min
    return x.astype(dtype)


def value_of(keys: jax.Array, dtype: Any) -> jax.Array:
    """Inverts `key_of`, for a floating-point `dtype`."""
    bits = 8 * jnp.dtype(dtype).itemsize
    signed = jnp.where(keys < 0, -keys | -(1 << bits - 1), keys)
    return lax.bitcast_convert_type(signed.astype(f"int{bits}"), dtype)


def greatest(x: jax.Array) -> jax.Array:
    """Returns the maximum along the last axis. XLA's own can drop NaN on a CPU, and this cannot."""
    return jnp.where(jnp.isnan(x).any(-1), jnp.nan, x.max(-1)) if is_float(x.dtype) else x.max(-1)


class Cut(NamedTuple):
    """Keeps the entries whose key is above `key`, and those with that key up to position `last`."""

    key: jax.Array
    last: jax.Array

    @classmethod
    def nowhere(cls, x: jax.Array) -> "Cut":
        """Returns the cut that keeps every entry of `x`."""
        dtype = key_dtype(x.dtype)
        lowest = jnp.full(x.shape[0], np.iinfo(dtype).min, dtype)
        return cls(lowest, jnp.full(x.shape[0], NOWHERE, jnp.int32))

    def keeps(self, x: jax.Array) -> jax.Array:
        """Whether each entry of `x` is kept."""
        keys, key = key_of(x), self.key[:, None]
        position = lax.broadcasted_iota(jnp.int32, x.shape, 1)
        return (keys > key) | ((keys == key) & (position <= self.last[:, None]))

    def by_value(self, dtype: Any) -> "Cut":
        """Returns the cut with a float for its key, for kernels that compare values of `dtype`."""
        lowest = key_of(jnp.array(-jnp.inf, dtype))
        return Cut(widen(value_of(jnp.maximum(self.key, lowest), dtype)), self.last)

    def where(self, condition: jax.Array, other: "Cut") -> "Cut":
        """Returns this cut in the rows where `condition` holds, and `other` in the rest."""
        return Cut(*(jnp.where(condition, own, theirs) for own, theirs in zip(self, other)))

    def is_above(self, other: "Cut") -> jax.Array:
        """Whether this cut is the stricter of the two."""
        return (self.key > other.key) | ((self.key == other.key) & (self.last < other.last))

    def moved(self, by: Any) -> "Cut":
        """Returns the cut for positions that are greater by `by`."""
        return Cut(self.key, jnp.minimum(self.last, NOWHERE - jnp.maximum(by, 0)) + by)


class Weights(NamedTuple):
    """What an entry weighs: 1, or `exp((x - row_max) * scale)`; but 0 if `floor` drops it."""

    floor: Cut | None = None
    row_max: Any = None
    scale: Any = None

    def of(self, x: jax.Array) -> jax.Array:
        """Returns the weight of each entry of `x`."""
        weights = jnp.ones(x.shape, jnp.int32)
        if self.scale is not None:
            weights = jnp.exp((widen(x) - self.row_max[:, None]) * self.scale[:, None])
        return weights if self.floor is None else jnp.where(self.floor.keeps(x), weights, 0)


# weigh(pivots, tied) -> `[rows, pivots]`, the weight of the entries at or above each pivot. A pivot
# is a key; or if the key `tied` is given, minus the position of the last tie that counts.
type Weigh = Callable[[jax.Array, jax.Array | None], jax.Array]


def _threshold(
    weigh: Callable[[jax.Array], jax.Array], target: jax.Array, least: Any, bits: int, ways: int
) -> jax.Array:
    """Returns the greatest of `2**bits` pivots from `least` that reaches `target`, or `least`."""
    digit = int(math.log2(ways))
    rounds, digits = -(-bits // digit), np.arange(1, ways, dtype=least.dtype)

    def with_a_digit(turn: Any, low: jax.Array) -> jax.Array:
        place = jnp.maximum(bits - digit * (turn + 1), 0).astype(low.dtype)
        # The steps may wrap around, since the sums do not. A short last digit repeats a pivot.
        steps = jnp.minimum(digits, (1 << jnp.minimum(bits - digit * turn, digit)) - 1)
        pivots = low[:, None] + (steps.astype(low.dtype) << place)
        return jnp.where(weigh(pivots) >= target[:, None], pivots, low[:, None]).max(1)

    return lax.fori_loop(0, rounds, with_a_digit, jnp.full(target.shape, least), unroll=ways > 2)


def search(
    weigh: Weigh, x: jax.Array, target: jax.Array, ways: int, over: Over = (), first: Any = 0
) -> Cut:
    """Returns the cut that keeps each row's fewest best entries whose weight reaches `target`.

    Each round splits the range `ways` ways. The rows may be split over the mesh axes `over`, with
    this device's part starting at position `first`. Only sums travel, and the cut is for that part.
    """
    bits = 8 * x.dtype.itemsize
    is_from_zero = jnp.issubdtype(x.dtype, jnp.unsignedinteger) and bits < 32
    least = key_dtype(x.dtype).type(0 if is_from_zero else -(1 << bits - 1))
    key = _threshold(
        lambda pivots: shards.summed(weigh(pivots, None), over), target, least, bits, ways
    )

    def of_ties(pivots: jax.Array) -> jax.Array:
        return shards.summed(weigh(pivots + first, key), over)

    bits = max(x.shape[1] * (lax.axis_size(over) if over else 1) - 1, 1).bit_length()
    return Cut(key, -_threshold(of_ties, target, np.int32(1 - (1 << bits)), bits, ways) - first)
