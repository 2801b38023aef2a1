"""Linear recurrences, cumulative sums within segments, and the selective scan."""

from functools import partial
from typing import Any

import jax

import jaxgpuops as jgo
from benchmarks.workloads import scan_baselines as baselines
from benchmarks.workloads.inputs import Floats, Shape, positive, segment_ids
from benchmarks.workloads.scales import SMALL, TINY, Scale
from benchmarks.workloads.spec import Function, Workload, of_op

GROUP = "scans"
RIVAL = "jax-linear-attention"
_LONGEST_LOOP = 2**14  # past this, a loop over the steps is no contender on a GPU


def _recurrences(length: int) -> dict[str, Function]:
    looped = {"scan, custom_vjp": baselines.looped} if length <= _LONGEST_LOOP else {}
    return {"jax": baselines.associative, "blocks, custom_vjp": baselines.blocked, **looped}


def recurrence(shape: Shape, dtype: str, gates: Shape | None = None) -> Workload:
    """`shape` is `[batch, length, channels]`. Backward reads the gates and the states again."""
    return of_op(
        GROUP,
        "linear_recurrence" if gates is None else f"linear_recurrence, gates {list(gates)},",
        partial(jgo.linear_recurrence, axis=1),
        _recurrences(shape[1]),
        dtype,
        shape,
        Floats(gates or shape, dtype, None),
    ).inside(lambda scan, b, a: scan(a, b))


def cumsum(shape: tuple[int, int], count: int, dtype: str, is_sorted: bool = True) -> Workload:
    plain = {name: baselines.cumsum_by(f) for name, f in _recurrences(shape[0]).items()}
    order = "sorted" if is_sorted else "unsorted"
    return Workload(
        f"segment_cumsum {dtype}{list(shape)} into {count}, {order}",
        GROUP,
        partial(jgo.segment_cumsum, num_segments=count, indices_are_sorted=is_sorted),
        plain if is_sorted else {name: baselines.after_sorting(f) for name, f in plain.items()},
        (Floats(shape, dtype), segment_ids(shape[0], count, is_sorted=is_sorted)),
        rereads=(0, 0),
    )


def our_selective_scan(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any) -> jax.Array:
    return jgo.selective_scan(u, dt, A, B, C, D=D)[0]


SELECTIVE_SCANS = {
    "jax": baselines.selective_looped,
    "chunks in parallel": baselines.selective_blocked,
}


def selective(shape: Shape, state: int, dtype: str, against_rival: bool = False) -> Workload:
    """The kernels are bound by instructions, so there is no share of a copy's bandwidth."""
    plain, channels = SELECTIVE_SCANS, shape[-1]
    if against_rival:  # in rows of their own, so that the others show the gain over plain JAX
        plain = {"jax": plain["jax"], RIVAL: baselines.selective_by_mosaic}
    return of_op(
        GROUP,
        f"selective_scan{f' against {RIVAL}' * against_rival}, state {state},",
        our_selective_scan,
        plain,
        dtype,
        shape,
        Floats(shape, dtype, None),
        positive(channels, state),
        *[(*shape[:2], state)] * 2,
        Floats((channels,), "f32"),
        rereads=None,
    ).inside(lambda scan, u, dt, rates, *others: scan(u, dt, -rates, *others))


def workloads(scale: Scale) -> list[Workload]:
    shape = (4, scale.batch(2048), scale.width(4096))
    found = [
        recurrence(shape, scale.half),
        recurrence((1, scale.batch(2**24), 4), scale.half),
        cumsum(scale.matrix(2**20, 64), scale.batch(2**12), "f32"),
        selective(shape, 16, scale.half),
    ]
    # These are for a GPU alone. The rival has backward kernels for states of up to 32.
    if scale not in (SMALL, TINY):
        found.append(selective(shape, 64, scale.half))
        found += [selective(shape, state, scale.half, against_rival=True) for state in (4, 16, 32)]
    return found
