"""Defines the ops `max_pool`, `avg_pool` and `max_unpool`, which the adaptive pools use too.

Each pass is written once, and calls a `backend`: the module of the reference, of the launch plans
or of the CPU's code. For its backward pass, `max_pool` saves each maximum's `place`, which is its
cell's number in the window. `max_unpool` saves `destinations`: a flag for each value, set if it
is in the result.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from jaxgpuops._core import axes
from jaxgpuops._core.arguments import widen
from jaxgpuops._ops.pooling import cpu, reference, unpool_reference
from jaxgpuops._ops.pooling.cpu import unpooling
from jaxgpuops._ops.pooling.geometry import Geometry, spatial_dims
from jaxgpuops._triton.layouts import Channels, follows_convolutions
from jaxgpuops.extend import LazyModule, Saved, declare_settings, define_op_over

type Arrays = Mapping[str, Any]

_plans = LazyModule("jaxgpuops._ops.pooling.plans")
_unpool_plans = LazyModule("jaxgpuops._ops.pooling.unpool_plans")

declare_settings("pool_stages", "launch")
declare_settings("pool_forward", "rows", "run", "stored", "tile", "vector", "warps")
declare_settings("pool_backward", "rows", "run", "stored", "tile", "vector", "warps")
declare_settings("pool_loops", "columns", "steps", "tile", "unroll", "warps", "waves")
declare_settings("pool_loops_backward", "rows", "tile", "unroll")
declare_settings("unpool", "small", "tile")


def _signature(dims: range, arguments: Sequence[str], outputs: Sequence[str]) -> str:
    """Returns the `axes` signature, in which the spatial axes are never split over devices."""
    term = f"... {axes.whole(len(dims))} {'c' if dims.stop else ''}"
    return axes.signature(dict.fromkeys(arguments, term), dict.fromkeys(outputs, term))


def _channel_axis(dims: range) -> tuple[int]:
    return (-1 if dims.stop else dims.start - 1,)


def _pooled_channels(*, x: jax.Array, geometry: Geometry, **_others: Any) -> Channels:
    last = dataclasses.replace(geometry, channels_last=True)
    return Channels(x, _channel_axis(geometry.dims), {"geometry": last})


def _unpooled_channels(*, y: jax.Array, dims: range, **_others: Any) -> Channels:
    return Channels(y, _channel_axis(dims), {"dims": spatial_dims(len(dims), channels_last=True)})


@follows_convolutions(_pooled_channels)
def _max_pool(backend: Any, *, wanted: Collection[str], **named: Any) -> Arrays:
    y, place = backend.max_pool(with_place="place" in wanted, **named)
    return {"y": y, "place": place}


@follows_convolutions(_pooled_channels)
def _avg_pool(backend: Any, **named: Any) -> Arrays:
    return {"y": backend.avg_pool(**named)}


@follows_convolutions(_pooled_channels)
def _pool_backward(
    backend: Any,
    dy: jax.Array,
    outputs: Arrays,
    *,
    x: jax.Array,
    blend: jax.Array | None,
    beta: float,
    wanted: Collection[str],
    **options: Any,
) -> Arrays:
    """The backward pass of both pools. Of `x`, a backend reads only the shape and dtype."""
    gradients = {} if blend is None else {"blend": (beta * widen(dy)).astype(blend.dtype)}
    if "x" in wanted and "place" in outputs:
        gradients["x"] = backend.max_pool_backward(dy, x, place=outputs["place"], **options)
    elif "x" in wanted:
        gradients["x"] = backend.avg_pool_backward(dy, x, **options)
    return gradients


@follows_convolutions(_unpooled_channels)
def _max_unpool(backend: Any, **named: Any) -> Arrays:
    unpooled, destinations = backend.max_unpool(**named)
    return {"unpooled": unpooled, "destinations": destinations}


@follows_convolutions(_unpooled_channels)
def _max_unpool_backward(
    backend: Any,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    indices: jax.Array,
    dims: range,
    **_others: Any,
) -> Arrays:
    return {
        "y": backend.max_unpool_backward(cotangent, indices, outputs["destinations"], dims=dims)
    }


max_pool = define_op_over(
    "max_pool",
    _max_pool,
    _pool_backward,
    reference,
    _plans,
    cpu,
    axes=lambda geometry, **_: _signature(geometry.dims, ["x", "blend"], ["y", "place"]),
    saves=Saved(outputs=["place"]),
)
avg_pool = define_op_over(
    "avg_pool",
    _avg_pool,
    _pool_backward,
    reference,
    _plans,
    cpu,
    axes=lambda geometry, **_: _signature(geometry.dims, ["x", "blend"], ["y"]),
    saves=Saved(),
    linear_in=["x, blend"],
)
max_unpool = define_op_over(
    "max_unpool",
    _max_unpool,
    _max_unpool_backward,
    unpool_reference,
    _unpool_plans,
    unpooling,
    axes=lambda dims, **_: _signature(dims, ["y", "indices"], ["unpooled", "destinations"]),
    saves=Saved(args=["indices"], outputs=["destinations"]),
    linear_in=["y"],
)
