"""Sorts segment ids. The op `SORT` does so once, for all the ops that will use them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.segments.jobs import Sorting
from jaxgpuops.extend import Op, define_op

ENTRIES = "N"


def sort_by(ids: jax.Array, carried: jax.Array) -> tuple[jax.Array, ...]:
    """Returns the stably sorted `ids`, and `carried` in the same order.

    With exactly two operands XLA uses CUB's radix sort.
    """
    return lax.sort((ids, carried), num_keys=1, is_stable=True)


def sort(ids: jax.Array) -> Sorting:
    """Returns the sorted ids, and the place that each had before."""
    return Sorting(*sort_by(ids, lax.iota(jnp.int32, ids.size)))


def permuted(array: jax.Array, permutation: jax.Array) -> jax.Array:
    """Returns `array[permutation]`, without a check of bounds."""
    return array.at[permutation].get(mode="promise_in_bounds", wrap_negative_indices=False)


def define_on_whole_ids(
    name: str,
    function: Callable[..., dict[str, jax.Array]],
    arguments: list[str],
    outputs: dict[str, str],
) -> Op:
    """Defines a jnp op that all-gathers its arguments, and returns each device's own results."""

    def on_the_whole(*, mesh_axes: MeshAxes, **named: jax.Array) -> dict[str, jax.Array]:
        if not (over := mesh_axes.get(ENTRIES)):
            return function(**named)
        held = len(named[arguments[0]])
        found = function(
            **named | {k: lax.all_gather(named[k], over, tiled=True) for k in arguments}
        )
        own = functools.partial(
            lax.dynamic_slice_in_dim, start_index=lax.axis_index(over) * held, slice_size=held
        )
        return {k: own(a) if outputs[k] == ENTRIES else a for k, a in found.items()}

    signature = axes.signature(dict.fromkeys(arguments, ENTRIES), outputs)
    return define_op(name, on_the_whole, forward=on_the_whole, axes=signature, results=[*outputs])


def _sorted_ids(*, ids: jax.Array) -> dict[str, jax.Array]:
    sorting = sort(ids)
    return {"sorted_ids": sorting.ids, "permutation": sorting.permutation}


SORT = define_on_whole_ids(
    "sort_segments", _sorted_ids, ["ids"], dict.fromkeys(["sorted_ids", "permutation"], ENTRIES)
)
