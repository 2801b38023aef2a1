"""Reductions and softmax over segments."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import (
    DETERMINISTIC,
    DTYPES,
    Floats,
    Function,
    Ids,
    Shape,
    Variants,
    Workload,
    widen,
    with_backward,
)

GROUP = "segments"
IN_BOUNDS = "promise_in_bounds"
# XLA's sorted scatter is slow for wide rows on a GPU, so those also get variants that do not
# declare their ids sorted.
_WIDE = 512

type Saved = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Scatters:
    """The segment ops in `jax.ops`, with what a caller can declare about the ids."""

    count: int
    is_sorted: bool
    mode: str | None = None

    def sum(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x, ids, self.count, self.is_sorted, mode=self.mode)

    def max(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.ops.segment_max(x, ids, self.count, self.is_sorted, mode=self.mode)

    def mean(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        sizes = jnp.maximum(self.sum(jnp.ones(len(x)), ids), 1)
        return self.sum(x, ids) / sizes[:, None].astype(x.dtype)

    def logsumexp(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        peak = jax.lax.stop_gradient(self.max(x, ids))
        return peak + jnp.log(self.sum(jnp.exp(x - peak[ids]), ids))

    def softmax(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        powers = jnp.exp(x - jax.lax.stop_gradient(self.max(x, ids))[ids])
        return powers / self.sum(powers, ids)[ids]


def _widened(function: Function) -> Function:
    """Scatters in float32, whose atomic operations do not slow down when ids repeat."""
    return lambda x, ids: function(widen(x), ids).astype(x.dtype)


def _max_by_hand(scatters: Scatters) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, Saved]:
        peak = _widened(scatters.max)(x, ids)
        return peak, (x, ids, peak)

    def backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
        x, ids, peak = saved
        wins = x == peak[ids]
        shares = cotangent / scatters.sum(widen(wins), ids)
        return jnp.where(wins, shares.astype(x.dtype)[ids], 0), None

    return with_backward(forward, backward)


def _logsumexp_by_hand(scatters: Scatters) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, Saved]:
        total = scatters.logsumexp(widen(x), ids)
        return total.astype(x.dtype), (x, ids, total)

    def backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
        x, ids, total = saved
        return (jnp.exp(x - total[ids]) * cotangent[ids]).astype(x.dtype), None

    return with_backward(forward, backward)


def softmax_by_hand(scatters: Scatters) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, Saved]:
        y = _widened(scatters.softmax)(x, ids)
        return y, (y, ids)

    def backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
        y, ids = saved
        mean = scatters.sum(widen(y) * cotangent, ids)
        return (y * (cotangent - mean[ids])).astype(y.dtype), None

    return with_backward(forward, backward)


def _sum_after_sorting(count: int) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        in_order, rows = jax.lax.sort_key_val(ids, jnp.arange(len(ids)))
        return _widened(Scatters(count, True, IN_BOUNDS).sum)(x[rows], in_order), ids

    return with_backward(forward, lambda ids, cotangent: (cotangent[ids], None))


_BY_HAND = {"max": _max_by_hand, "logsumexp": _logsumexp_by_hand, "softmax": softmax_by_hand}


def widened_name(dtype: str) -> str:
    """The variant that scatters in float32, and promises that the ids are in bounds."""
    return "in bounds" if dtype == "f32" else "widened"


def _variants(name: str, count: int, is_sorted: bool, dtype: str) -> Variants:
    promised = Scatters(count, is_sorted, IN_BOUNDS)
    plain, widened = getattr(Scatters(count, is_sorted), name), _widened(getattr(promised, name))
    found = {"jax.ops": plain, widened_name(dtype): widened}
    if name in _BY_HAND:
        found[f"{widened_name(dtype)}, checkpoint"] = jax.checkpoint(widened)
        found["custom_vjp"] = _BY_HAND[name](promised)
    if name == "sum" and not is_sorted:
        found["sorted first"] = _sum_after_sorting(count)
    if name == "sum":
        found[DETERMINISTIC] = plain
    return found


def bounds(given: str, rows: int, count: int, skew: str) -> Ids:
    """The `"lengths"` or the `"offsets"` of `count` segments."""
    if given == "lengths":
        return Ids((count,), partial(data.lengths, rows, count, skew))
    return Ids((count + 1,), partial(data.offsets, rows, count, skew))


def as_offsets(given: str, bounds: jax.Array) -> jax.Array:
    return bounds if given == "offsets" else jnp.cumulative_sum(bounds, include_initial=True)


def ids_from(offsets: jax.Array, rows: int) -> jax.Array:
    """What `jnp.repeat` gives, without its gather."""
    return jnp.zeros(rows, jnp.int32).at[offsets[1:-1]].add(1, mode="drop").cumsum()


def segments(
    group: str,
    name: str,
    shape: Shape,
    count: int,
    dtype: str,
    skew: str = "power law",
    given: str = "sorted",
) -> Workload:
    """`given` is "sorted" or "unsorted" for ids, or else "lengths" or "offsets"."""
    rows, op, is_sorted = shape[0], getattr(jgo, f"segment_{name}"), given != "unsorted"
    plain = _variants(name, count, is_sorted, dtype)
    if is_sorted and shape[-1] > _WIDE:
        unsorted = _variants(name, count, False, dtype)
        labels = [label for label in (widened_name(dtype), "custom_vjp") if label in unsorted]
        plain |= {f"{label}, as if unsorted": unsorted[label] for label in labels}

    def make_ids() -> np.ndarray:
        ids = data.sorted_ids(rows, count, skew)
        return ids if is_sorted else np.random.default_rng(0).permutation(ids)

    def from_bounds(by_ids: Function) -> Function:
        return lambda x, bounds: by_ids(x, ids_from(as_offsets(given, bounds), rows))

    def ours(x: jax.Array, where: jax.Array) -> Any:
        if given in ("lengths", "offsets"):
            return op(x, **{given: where})
        return op(x, where, num_segments=count, indices_are_sorted=is_sorted)

    where = Ids((rows,), make_ids)
    if given in ("lengths", "offsets"):
        where = bounds(given, rows, count, skew)
        plain = {label: from_bounds(by_ids) for label, by_ids in plain.items()}
    return Workload(
        f"segment_{name} {dtype}{list(shape)} into {count}, {skew}, {given}",
        group,
        ours,
        plain,
        (Floats(shape, DTYPES[dtype]), where),
        rereads=(0, 0) if name in ("sum", "mean") else (1, 0),
        slow=() if dtype == "f32" else ("jax.ops",),
    )


def workloads(scale: Scale) -> list[Workload]:
    half, shape, count = scale.half, scale.matrix(2**22, 128), scale.batch(200_000)
    return [
        *[segments(GROUP, "sum", shape, count, dtype) for dtype in dict.fromkeys(("f32", half))],
        *[segments(GROUP, name, shape, count, half) for name in ("mean", "max", "logsumexp")],
        segments(GROUP, "softmax", scale.matrix(2**22, 8), count, half),
        *[
            segments(GROUP, "sum", shape, count, half, given=given)
            for given in ("lengths", "offsets", "unsorted")
        ],
    ]
