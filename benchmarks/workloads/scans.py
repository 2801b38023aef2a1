"""Linear recurrences, cumulative sums within segments, and the selective scan."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import scan_baselines as baselines
from benchmarks.workloads.scales import SMALL, TINY, Scale
from benchmarks.workloads.spec import DTYPES, Floats, Function, Ids, Shape, Workload, simple

GROUP = "scans"
RIVAL = "jax-linear-attention"
_LONGEST_LOOP = 2**14  # past this, a loop over the steps is no contender on a GPU


def _recurrences(length: int) -> dict[str, Function]:
    looped = {"scan, custom_vjp": baselines.looped(8)} if length <= _LONGEST_LOOP else {}
    return {"jax": baselines.associative, "blocks, custom_vjp": baselines.blocked(8), **looped}


def recurrence(shape: Shape, dtype: str, gates: Shape | None = None) -> Workload:
    """`shape` is `[batch, length, channels]`. Backward reads the gates and the states again."""
    workload = simple(
        GROUP,
        "linear_recurrence" if gates is None else f"linear_recurrence, gates {list(gates)},",
        lambda b, a: jgo.linear_recurrence(a, b, axis=1),
        {name: lambda b, a, f=f: f(a, b) for name, f in _recurrences(shape[1]).items()},
        dtype,
        shape,
        Floats(gates or shape, DTYPES[dtype], None),
    )
    return dataclasses.replace(workload, rereads=(1, 0))  # the states are as large as `b`


def cumsum(shape: tuple[int, int], count: int, dtype: str, is_sorted: bool = True) -> Workload:
    def make_ids() -> np.ndarray:
        ids = data.sorted_ids(shape[0], count)
        return ids if is_sorted else np.random.default_rng(0).permutation(ids)

    plain = {name: baselines.cumsum_by(f) for name, f in _recurrences(shape[0]).items()}
    order = "sorted" if is_sorted else "unsorted"
    return Workload(
        f"segment_cumsum {dtype}{list(shape)} into {count}, {order}",
        GROUP,
        partial(jgo.segment_cumsum, num_segments=count, indices_are_sorted=is_sorted),
        plain if is_sorted else {name: baselines.after_sorting(f) for name, f in plain.items()},
        (Floats(shape, DTYPES[dtype]), Ids(shape[:1], make_ids)),
        rereads=(0, 0),
    )


def our_selective_scan(u: Any, dt: Any, A: Any, B: Any, C: Any, D: Any) -> jax.Array:
    return jgo.selective_scan(u, dt, A, B, C, D=D)[0]


SELECTIVE_SCANS = {
    "jax": baselines.selective_looped(64, 1),
    "chunks in parallel": baselines.selective_blocked(8),
}


def selective(shape: Shape, state: int, dtype: str, against_rival: bool = False) -> Workload:
    """The kernels are bound by instructions, so there is no share of a copy's bandwidth."""

    def decaying(scan: Function) -> Function:
        return lambda u, dt, rates, *others: scan(u, dt, -rates, *others)

    plain, channels = SELECTIVE_SCANS, shape[-1]
    if against_rival:  # in rows of their own, so that the others show the gain over plain JAX
        plain = {"jax": plain["jax"], RIVAL: baselines.selective_by_the_rival}
    workload = simple(
        GROUP,
        f"selective_scan{f' against {RIVAL}' * against_rival}, state {state},",
        decaying(our_selective_scan),
        {name: decaying(scan) for name, scan in plain.items()},
        dtype,
        shape,
        Floats(shape, DTYPES[dtype], None),
        Floats((channels, state), jnp.float32, None),
        *[(*shape[:2], state)] * 2,
        Floats((channels,), jnp.float32),
        rereads=None,
    )
    return dataclasses.replace(workload, optional=(RIVAL,) * against_rival)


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
