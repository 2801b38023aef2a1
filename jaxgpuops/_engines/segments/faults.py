"""Makes a gradient NaN where bad ids have made a result NaN, and the loss uses that result.

Rows with a bad id reach no segment, so their gradient would be a plausible 0. A bad index names no
row at all, so the table's last row takes the NaN. A cotangent of 0 cancels all this, so a caller
who masks the bad results gets a finite gradient.

A fault is such a bad id or index, and the blamed rows are the gradient's rows that take the NaN.
`marked` writes it in a backward pass, and `tied` where JAX differentiates the forward pass.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import is_float, widen
from jaxgpuops._core.numerics import product
from jaxgpuops._engines.segments.indexing import take, total
from jaxgpuops._engines.segments.jobs import INVALID, Blame, Faults, Over


def last_row(over: Over = (), entries: bool = False) -> Blame:
    """Returns a `Blame` for the last row of an array, which is split over the mesh axes `over`."""
    owns_it = lax.axis_index(over) == lax.axis_size(over) - 1 if over else None
    return Blame(entries=entries, last_row=True, owns_last_row=owns_it)


BAD_ENTRIES = Blame(entries=True, last_row=False)


def _bad_entries(faults: Faults) -> jax.Array:
    if faults.gather_indices is None:
        return faults.ids == INVALID
    if faults.ids is None:
        return faults.gather_indices == INVALID
    return (faults.ids == INVALID) | ((faults.gather_indices == INVALID) & (faults.ids >= 0))


def _bad_results(faults: Faults, count: int) -> jax.Array:
    """Returns whether each of the result's `count` rows is NaN because of a fault."""
    if faults.gather_indices is None:
        return faults.bad
    is_bad = faults.gather_indices == INVALID
    if faults.ids is not None:
        is_bad = total(is_bad.astype(jnp.int32), faults.ids, count) > 0
    return is_bad if faults.bad is None else is_bad | faults.bad


def _blamed(faults: Faults, blame: Blame, rows: int) -> jax.Array:
    """Returns whether each row of an argument takes the NaN, as `[rows, 1]`."""
    is_blamed = _bad_entries(faults) if blame.entries else jnp.zeros(rows, bool)
    if blame.last_row:
        is_last = lax.iota(jnp.int32, rows) == rows - 1
        is_blamed |= is_last if blame.owns_last_row is None else is_last & blame.owns_last_row
    return is_blamed[:, None]


def marked(gradient: jax.Array, cotangent: jax.Array, faults: Faults, blame: Blame) -> jax.Array:
    """Returns `gradient`, with NaN in the blamed rows if a bad result has a nonzero cotangent."""
    is_used, is_hit = (cotangent != 0).any(1), jnp.array(False)
    if faults.bad is not None:
        is_hit |= (faults.bad & is_used).any()
    if faults.gather_indices is not None:
        of_entries = is_used if faults.ids is None else take(is_used, faults.ids)
        is_hit |= ((faults.gather_indices == INVALID) & of_entries).any()
    # The NaN is added and not selected, so that forward mode, which transposes this, is unharmed.
    mark = jnp.where(is_hit, jnp.nan, 0).astype(gradient.dtype)
    if blame.entries or gradient.shape[0] == 0:
        return gradient + jnp.where(_blamed(faults, blame, gradient.shape[0]), mark, 0)
    last = gradient[-1:] + jnp.where(_blamed(faults, blame, 1), mark, 0)  # no pass over a table
    return lax.dynamic_update_slice_in_dim(gradient, last, gradient.shape[0] - 1, 0)


def tied(result: jax.Array, faults: Faults, arguments: Iterable[tuple[Any, Blame]]) -> jax.Array:
    """Returns `result` unchanged, with a derivative that has the NaN which `marked` would add.

    It serves where JAX differentiates a forward pass itself. `arguments` pairs each input with its
    `Blame`.
    """
    parts = [
        jnp.where(_blamed(faults, blame, array.shape[0]), widen(array), 0).sum()
        for array, blame in arguments
        if array is not None and is_float(array.dtype)
    ]
    if not parts or not is_float(result.dtype):
        return result
    return _tied(result, _bad_results(faults, result.shape[0]), sum(parts[1:], parts[0]))


@jax.custom_jvp
def _tied(result: jax.Array, is_bad: jax.Array, blamed_total: jax.Array) -> jax.Array:
    return result


@_tied.defjvp
def _tied_jvp(primals: Any, tangents: Any) -> Any:
    (result, is_bad, _), (dresult, _, dblamed) = primals, tangents
    slopes = jnp.where(is_bad[:, None], jnp.nan, 0).astype(result.dtype)
    spread = jnp.broadcast_to(dblamed.astype(result.dtype), result.shape)
    return _tied(*primals), dresult + product(slopes, spread)
