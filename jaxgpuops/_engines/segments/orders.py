"""Checks a caller's promise that ids are sorted. If they are not, every segment is made NaN.

The op `IN_ORDER` returns the ids, with those out of range dropped, and a flag `bad` for each
segment. A broken promise makes every id INVALID and sets every flag.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import arguments
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID, Over
from jaxgpuops._engines.segments.sorting import ENTRIES
from jaxgpuops.extend import define_op


def kept(ids: jax.Array, count: int) -> jax.Array:
    """Returns ids of any integer dtype as int32, with DROPPED for those outside `[0, count)`."""
    return jnp.where(arguments.within(ids, count), ids.astype(jnp.int32), DROPPED)


def id_before(ids: jax.Array, over: Over) -> jax.Array | None:
    """Returns the previous device's last id as `[1]`, or None if the ids are not split."""
    if not over:
        return None
    onwards = [(device, device + 1) for device in range(lax.axis_size(over) - 1)]
    return jnp.where(lax.axis_index(over) > 0, lax.ppermute(ids[-1:], over, onwards), DROPPED)


def _breaks(before: jax.Array | int, ids: jax.Array) -> jax.Array:
    """Counts 1 for each place where kept ids begin, and 2 for each where they descend."""
    return jnp.where(ids >= 0, (before < 0) + 2 * (before > ids), 0).sum(dtype=jnp.uint32)


def _in_order(*, given: jax.Array, count: int, mesh_axes: MeshAxes) -> dict[str, jax.Array]:
    """Returns `ids` and `bad`. In sorted ids, the kept ones begin once and never descend."""
    over, ids = mesh_axes.get(ENTRIES, ()), kept(given, count)
    first = id_before(ids, over)
    breaks = _breaks(DROPPED if first is None else first, ids[:1]) + _breaks(ids[:-1], ids[1:])
    is_broken = (lax.psum(breaks, over) if over else breaks) > 1
    ids = lax.optimization_barrier(jnp.where(is_broken, INVALID, ids))  # or each user repeats this
    return {"ids": ids, "bad": jnp.broadcast_to(is_broken, (count,))}


IN_ORDER = define_op(
    "check_order",
    _in_order,
    forward="jaxgpuops._engines.segments.plans:in_order",
    axes=f"given: {ENTRIES} -> ids: {ENTRIES}, bad: _",
    results=["ids", "bad"],
)
