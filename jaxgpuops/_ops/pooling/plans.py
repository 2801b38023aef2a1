"""The Triton backend of `max_pool` and `avg_pool`: chooses the kernels, and runs them in order.

Small windows go to the strip kernels, which unroll them, and all others to the loop kernels. Where
it saves work, a pool is first cut into stages (`stages.py`), each of which pools the result of the
one before. A place is a cell's number in its window; an inner place is its number in the part of
the window that earlier stages have pooled.
"""

import functools
import math
from typing import Any

import jax
import numpy as np

from jaxgpuops._core.arguments import wide
from jaxgpuops._ops.pooling import loop_plans, stages, strip_plans
from jaxgpuops._ops.pooling.geometry import Geometry, planes, with_spatial
from jaxgpuops._ops.pooling.problem import Pool
from jaxgpuops._triton import tiling
from jaxgpuops.extend import setting

_COST_OF_A_LAUNCH = 2**24  # in visits to a cell


type _Stage = tuple[Geometry, Pool]  # its windows, and the same as the kernels take them


def _as_stages(
    x: jax.Array, parts: list[Geometry], *, between: np.dtype, is_max: bool, **scales: float
) -> list[_Stage]:
    """Makes a stage of each part. Only the last one applies `scales`, which are alpha and beta.

    `between` is the dtype of the arrays between stages.
    """
    flat = planes(x.shape, parts[0].dims)
    found = []
    for i, part in enumerate(parts):
        inner_cells = math.prod(earlier.cells for earlier in parts[:i])
        pool = Pool.of(
            batch=flat.batch,
            axes=part.axes,
            channels=flat.channels,
            dtype=x.dtype if len(parts) == 1 else between,
            is_max=is_max,
            inner_cells=inner_cells,
            has_wide_places=tiling.is_huge(inner_cells * part.cells),
            **scales if i == len(parts) - 1 else {},
        )
        found.append((part, pool))
    return found


def _stages(x: jax.Array, geometry: Geometry, *, is_forward: bool, **options: Any) -> list[_Stage]:
    """Returns the pool as one stage, or as several if they save more than their launches cost.

    The two passes may differ in their stages, since a place is the same however it was found.
    """
    [(_, pool)] = whole = _as_stages(x, [geometry], **options)
    if strip_plans.fits(pool, is_forward=is_forward):
        return whole
    flat, parts = planes(x.shape, geometry.dims), stages.separated(geometry)
    saved = flat.batch * flat.channels * (stages.cost([geometry]) - stages.cost(parts))
    launching = setting("pool_stages.launch", _COST_OF_A_LAUNCH) * (len(parts) - 1)
    return _as_stages(x, parts, **options) if saved > launching else whole


def _forward(
    x: jax.Array, blend: jax.Array | None, *, is_max: bool, with_place: bool, **options: Any
) -> tuple[jax.Array, jax.Array | None]:
    """Returns `alpha * pooled + beta * blend`, and if asked, each maximum's place in its window."""
    between = x.dtype if is_max else wide(x.dtype)
    every = _stages(x, is_forward=True, between=between, is_max=is_max, **options)
    pooled, places = x, None
    for i, (part, pool) in enumerate(every):
        is_last, shape = i == len(every) - 1, part.pooled_shape(x.shape)
        place_dtype = np.min_scalar_type(pool.inner_cells * part.cells - 1)
        plans = strip_plans if strip_plans.fits(pool, is_forward=True) else loop_plans
        found = plans.forward(
            pool,
            x=pooled,
            inner_places=places,
            blend=blend if is_last else None,
            y=jax.ShapeDtypeStruct(shape, x.dtype if is_last else between),
            places=jax.ShapeDtypeStruct(shape, place_dtype) if with_place else None,
        )
        pooled, places = found["y"], found.get("places")
    return pooled, places


def _backward(dy: jax.Array, x: jax.Array, place: Any = None, **options: Any) -> jax.Array:
    """Returns the gradient of `x`: of a max pool given each maximum's `place`, else of a mean."""
    every = _stages(x, is_forward=False, between=wide(x.dtype), is_max=place is not None, **options)
    for i, (part, pool) in reversed(list(enumerate(every))):
        is_first, shape = i == 0, with_spatial(x.shape, part.dims, [a.size for a in part.axes])
        inner_places = jax.ShapeDtypeStruct(shape, np.min_scalar_type(pool.inner_cells - 1))
        plans = strip_plans if strip_plans.fits(pool, is_forward=False) else loop_plans
        found = plans.backward(
            pool,
            dy=dy,
            places=place,
            dx=jax.ShapeDtypeStruct(shape, x.dtype if is_first else wide(x.dtype)),
            inner_places=None if is_first or place is None else inner_places,
        )
        dy, place = found["dx"], found.get("inner_places")
    return dy


def avg_pool(x: jax.Array, blend: jax.Array | None, **options: Any) -> jax.Array:
    """Returns `alpha * mean + beta * blend` for each window."""
    return _forward(x, blend, is_max=False, with_place=False, **options)[0]


max_pool = functools.partial(_forward, is_max=True)
max_pool_backward = avg_pool_backward = _backward
