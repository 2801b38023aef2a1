"""Launches the search for the threshold (a `Cut`) that keeps the best entries of a long row.

Each pass tries several thresholds, the pivots, at once: it counts the entries at or above each, or
sums their probabilities. `triton_kernels/selection/cuts.py` has the kernels.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import lowest
from jaxgpuops._engines.selection import cuts
from jaxgpuops._engines.selection.cuts import Cut, Weights
from jaxgpuops._kernels.selection import cuts as kernels
from jaxgpuops._triton.tiling import MULTIPROCESSORS, cdiv, ceil_pow2, like, vector, warps_for
from jaxgpuops.extend import launch, setting

_LEAST_CHUNK, _MOST_CHUNK = 2**11, 2**15
_WORD_BITS = 32
_LEAST_ROOM = 128  # the entries that each chunk can list for `finish`


class Chunks(NamedTuple):
    """How programs share rows of `length`: each takes a `chunk`, one `tile` at a time."""

    length: int
    chunk: int
    chunks: int  # in a row
    tile: int
    stages: int
    worst: Any  # the value of an entry past the end
    has_floor: bool = False
    by_mass: bool = False

    @classmethod
    def of(cls, x: jax.Array, per_thread: int, most: int | None = None) -> "Chunks":
        """Returns a plan that fills the GPU, with at most `most` chunks in a row."""
        rows, length = x.shape
        chunk = min(max(rows * length // (16 * MULTIPROCESSORS), _LEAST_CHUNK), _MOST_CHUNK)
        chunk = setting("cuts.chunk", chunk)
        tile = setting("cuts.tile", 32 * cls.warps() * per_thread)
        tile = min(tile, ceil_pow2(chunk), ceil_pow2(length))
        chunk = cdiv(cdiv(length, min(cdiv(length, chunk), most or length)), tile) * tile
        stages = setting("cuts.stages", 3)
        return cls(length, chunk, cdiv(length, chunk), tile, stages, lowest(x.dtype))

    @staticmethod
    def warps() -> int:
        return setting("cuts.warps", 4)

    def with_weights(self, weights: Weights) -> "Chunks":
        """Returns the plan with the flags for `weights`."""
        return self._replace(has_floor=weights.floor is not None, by_mass=weights.scale is not None)

    def run(self, kernel: Any, x: jax.Array, **arguments: Any) -> Any:
        """Launches a program for each chunk of `x`."""
        return launch(kernel, len(x) * self.chunks, warps=self.warps(), x=x, S=self, **arguments)


def ways() -> int:
    """Returns the number of parts into which one pass splits a range of keys."""
    return setting("cuts.ways", 16)


def _arguments(x: jax.Array, weights: Weights) -> dict[str, Any]:
    key, last = weights.floor.by_value(x.dtype) if weights.floor else (None, None)
    return dict(floor_key=key, floor_last=last, row_max=weights.row_max, scale=weights.scale)


def _weigh_chunks(
    plan: Chunks, x: jax.Array, weights: Weights, pivots: jax.Array, tied: jax.Array | None
) -> jax.Array:
    dtype = jnp.int32 if weights.scale is None else weights.scale.dtype
    totals = jax.ShapeDtypeStruct((len(x), plan.chunks, pivots.shape[1]), dtype)
    arrays = dict(pivots=pivots, tied=tied, totals=totals, **_arguments(x, weights))
    return plan.with_weights(weights).run(kernels.weigh, x, PIVOTS=pivots.shape[1], **arrays)[
        "totals"
    ]


def weigher(x: jax.Array, weights: Weights) -> cuts.Weigh:
    """Returns the function with which `cuts.search` weighs the entries of `x`."""
    by_chunk = functools.partial(_weigh_chunks, Chunks.of(x, 4), x, weights)

    def weigh(pivots: jax.Array, tied: jax.Array | None) -> jax.Array:
        totals = by_chunk(pivots, tied)
        return totals.sum(1, dtype=totals.dtype)

    return weigh


def choose(x: jax.Array, k: int) -> jax.Array:
    """Returns the ascending positions of each row's k best entries, for any k and any length."""
    plan, target = Chunks.of(x, 4), jnp.full(len(x), k, jnp.int32)
    cut = cuts.search(weigher(x, Weights()), x, target, ways())
    counts = _weigh_chunks(plan, x, Weights(), -cut.last[:, None], cut.key)[..., 0]
    offsets = jnp.cumsum(counts, 1, dtype=jnp.int32) - counts
    arrays = dict(cut_key=cut.key, cut_last=cut.last, offsets=offsets)
    listed = jax.ShapeDtypeStruct((len(x), k), jnp.int32)
    return plan.run(kernels.list_kept, x, listed=listed, K=k, **arrays)["listed"]


def cut_between(
    x: jax.Array, weights: Weights, target: Any, low: jax.Array, high: jax.Array, above: jax.Array
) -> Cut:
    """Returns the cut that reaches `target`, given that its value is from `low` to below `high`.

    `above` is the weight of the greater entries. It is quick if few entries lie in that range.
    """
    rows, slots = len(x), setting("cuts.listed", 2**13 * 4 // low.dtype.itemsize)
    plan = Chunks.of(x, _WORD_BITS, most=max(slots // _LEAST_ROOM, 2))
    width = min(vector(x.dtype, x.shape[1]), plan.tile)
    found = plan.run(
        kernels.list_between,
        x,
        low=low,
        high=high,
        listed=jax.ShapeDtypeStruct((rows, slots), jnp.int32),
        counts=jax.ShapeDtypeStruct((rows, plan.chunks), jnp.int32),
        SLOTS=slots,
        VECTOR=width,
        LOADS=min(_WORD_BITS, plan.tile) // width,
    )
    found = launch(
        kernels.finish,
        rows,
        warps=warps_for(slots, 16),
        x=x,
        **found | _arguments(x, weights) | dict(low=low, high=high, above=above, target=target),
        cut_key=like(low, cuts.key_dtype(x.dtype)),
        cut_last=like(low, jnp.int32),
        S=plan.with_weights(weights)._replace(tile=slots),
    )
    return Cut(found["cut_key"], found["cut_last"])
