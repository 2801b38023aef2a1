"""Replaces XLA's floating-point scatters with segment reductions, in the opaque code of any op.

On a GPU those scatters use atomics, whose order varies; the reductions are deterministic. `RULES`
maps each scatter primitive to its replacement, which returns None to keep XLA's own. It also runs
`indexing.total` on the segment kernel, which is accurate without float64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import opaque
from jaxgpuops._core.arguments import FLOATS
from jaxgpuops._engines.segments import indexing
from jaxgpuops._ops.segments.functions import segment_max, segment_min, segment_prod, segment_sum


def _targets(
    shape: list[int], indices: jax.Array, window: list[int], numbers: Any, mode: Any
) -> jax.Array:
    """For each update, its flat position in an array of `shape`; -1 if it is dropped."""
    return lax.gather(
        lax.iota(jnp.int32, math.prod(shape)).reshape(shape),
        indices,
        lax.GatherDimensionNumbers(
            offset_dims=numbers.update_window_dims,
            collapsed_slice_dims=numbers.inserted_window_dims,
            start_index_map=numbers.scatter_dims_to_operand_dims,
            operand_batching_dims=numbers.operand_batching_dims,
            start_indices_batching_dims=numbers.scatter_indices_batching_dims,
        ),
        window,
        mode="clip" if mode == lax.GatherScatterMode.CLIP else "fill",
        fill_value=-1,
    )


def _scatter(
    scatter: Callable[..., jax.Array],
    reduce: Callable[..., jax.Array],
    combine: Callable[..., jax.Array],
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: Any,
    unique_indices: bool,
    mode: Any,
    implementation: str,
    **_: Any,
) -> jax.Array | None:
    if unique_indices or operand.dtype not in FLOATS or not operand.size or not updates.size:
        return None
    numbers = dimension_numbers
    batch = numbers.scatter_indices_batching_dims
    if all(size == 1 for axis, size in enumerate(indices.shape[:-1]) if axis not in batch):
        # One index for each example, as in the gradient of `take_along_axis`: none can collide.
        return scatter(operand, indices, updates, numbers, unique_indices=True, mode=mode)

    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    in_window = [axis for axis in range(operand.ndim) if axis not in absent]
    update_axis = dict(zip(in_window, numbers.update_window_dims))
    # Axes that every update covers whole are the columns of the segments' rows.
    columns = [
        axis
        for axis in in_window
        if updates.shape[update_axis[axis]] == operand.shape[axis]
        and axis not in numbers.scatter_dims_to_operand_dims
    ]
    rows = [1 if axis in columns else size for axis, size in enumerate(operand.shape)]
    window = [
        updates.shape[update_axis[axis]] if axis in in_window and axis not in columns else 1
        for axis in range(operand.ndim)
    ]
    ids = _targets(rows, indices, window, numbers, mode).ravel()
    last = range(-len(columns), 0)
    data = jnp.moveaxis(updates, [update_axis[axis] for axis in columns], last)
    reduced = reduce(
        data.reshape(len(ids), -1), ids, math.prod(rows), implementation=implementation
    )
    unflattened = reduced.reshape(jnp.moveaxis(operand, columns, last).shape)
    return combine(operand, jnp.moveaxis(unflattened, last, columns))


def _negated_sum(data: jax.Array, ids: jax.Array, count: int, *, implementation: str) -> jax.Array:
    return -segment_sum(data, ids, count, implementation=implementation)


def _total(*arrays: jax.Array, implementation: str, **params: Any) -> jax.Array:
    """Runs `indexing.total` on the segment kernel, which is accurate without float64."""
    plain = functools.partial(indexing.plain_total, **params)
    types = tuple(jax.make_jaxpr(plain)(*arrays).out_avals)
    code = opaque.Code("total", lambda *given: [plain(*given)], types, implementation)
    return opaque.bind(code, *arrays)[0]


RULES = {
    indexing.total_p: _total,
    lax.scatter_add_p: functools.partial(_scatter, lax.scatter_add, segment_sum, lax.add),
    lax.scatter_sub_p: functools.partial(_scatter, lax.scatter_sub, _negated_sum, lax.add),
    lax.scatter_mul_p: functools.partial(_scatter, lax.scatter_mul, segment_prod, lax.mul),
    lax.scatter_max_p: functools.partial(_scatter, lax.scatter_max, segment_max, lax.max),
    lax.scatter_min_p: functools.partial(_scatter, lax.scatter_min, segment_min, lax.min),
}
