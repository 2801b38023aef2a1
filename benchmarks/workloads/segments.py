"""Reductions, statistics and softmax over segments."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import segment_baselines
from benchmarks.workloads.inputs import Floats, Ids, Shape, segment_ids
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Workload

GROUP = "segments"
STATISTICS = ("min", *segment_baselines.WITHOUT_LIBRARY_CALL)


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
    plain = segment_baselines.variants(name, count, is_sorted, dtype, shape[-1])

    def from_bounds(by_ids: Function) -> Function:
        return lambda x, bounds: by_ids(x, ids_from(as_offsets(given, bounds), rows))

    def ours(x: jax.Array, where: jax.Array) -> Any:
        if given in ("lengths", "offsets"):
            return op(x, **{given: where})
        return op(x, where, num_segments=count, indices_are_sorted=is_sorted)

    where = segment_ids(rows, count, skew, is_sorted)
    if given in ("lengths", "offsets"):
        where = bounds(given, rows, count, skew)
        plain = {label: from_bounds(by_ids) for label, by_ids in plain.items()}
    return Workload(
        f"segment_{name} {dtype}{list(shape)} into {count}, {skew}, {given}",
        group,
        ours,
        plain,
        (Floats(shape, dtype, None if name == "prod" else 1.0, name != "argmax"), where),
        rereads=(0, 0) if name in ("sum", "mean") else (1, 0),
        slow=() if dtype == "f32" else ("jax.ops",),
    )


def workloads(scale: Scale) -> list[Workload]:
    half, shape, count = scale.half, scale.matrix(2**22, 128), scale.batch(200_000)
    fewer = scale.matrix(2**21, 128)
    return [
        *[segments(GROUP, "sum", shape, count, dtype) for dtype in dict.fromkeys(("f32", half))],
        *[segments(GROUP, name, shape, count, half) for name in ("mean", "max", "logsumexp")],
        segments(GROUP, "softmax", scale.matrix(2**22, 8), count, half),
        *[
            segments(GROUP, "sum", shape, count, half, given=given)
            for given in ("lengths", "offsets", "unsorted")
        ],
        *[segments(GROUP, name, fewer, scale.batch(100_000), half) for name in STATISTICS],
    ]
