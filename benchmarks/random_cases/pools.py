"""Random cases of pools."""

import math
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgpuops as jgo
from benchmarks.random_cases.dice import Dice, labelled
from benchmarks.workloads import pools, windows
from benchmarks.workloads.baselines import widen
from benchmarks.workloads.inputs import Shape
from benchmarks.workloads.spec import Function, Variants, Workload, of_op

_SIDES = {1: (64, 2**20), 2: (7, 1024), 3: (8, 128)}
_WINDOWS = {1: 512, 2: 15, 3: 5}  # the longest side


def _images(dice: Dice) -> tuple[Shape, bool]:
    """A shape with its channels last, and whether they are to go first."""
    rank = dice.choice([1, 2, 2, 2, 3])
    channels = dice.size(1, min(1024, dice.elements / _SIDES[rank][0] ** rank))
    room = dice.elements / channels
    side = dice.size(_SIDES[rank][0], min(_SIDES[rank][1], room ** (1 / rank)))
    return (max(round(room / side**rank), 1), *[side] * rank, channels), dice.chance(0.3)


def _with_layout(
    name: str, options: dict[str, Any], plain: Variants, dice: Dice, shape: Shape, first: bool
) -> Workload:
    """Returns a pool's case. Each of `plain` takes the spatial axes and the array."""
    axes = pools.spatial_axes(shape, first)
    if first:
        shape, options = (shape[0], shape[-1], *shape[1:-1]), options | {"layout": "channels_first"}
    return of_op(
        "",
        labelled(name, options),
        partial(getattr(jgo, name), **options),
        {label: partial(function, axes) for label, function in plain.items()},
        dice.dtype,
        shape,
        rereads=(0, 1 if "max" in name else 0),
    )


def _square(dice: Dice, op: str) -> Workload:
    shape, first = _images(dice)
    size = min(dice.between(2, 9 if len(shape) < 5 else 3), shape[1])
    stride = dice.choice([1, 2, size])
    return pools.pooling("", op.removesuffix("_pool"), shape, size, stride, dice.dtype, first)


def _any_window(dice: Dice, op: str) -> Workload:
    shape, first = _images(dice)
    rank, side = len(shape) - 2, shape[1]
    window = tuple(dice.between(1, min(_WINDOWS[rank], side)) for _ in range(rank))
    strides = tuple(dice.choice([1, 2, size]) for size in window)
    fits = math.prod(window) <= 32 and 2 * max(window) <= side
    dilation, padding = 1 + (dice.chance(0.4) and fits), dice.choice(["VALID", "SAME"])
    spans = [(size - 1) * dilation + 1 for size in window]
    edges = lax.padtype_to_pads(shape[1:-1], spans, strides, padding)
    each = [windows.Window(k, s, *pads, dilation) for k, s, pads in zip(window, strides, edges)]

    def by_reduce_window(axes: Shape, x: jax.Array) -> jax.Array:
        if op == "max_pool":
            return windows.by_reduce_window("max", dict(zip(axes, each)), x)
        return windows.by_reduce_window("avg", dict(zip(axes, each)), widen(x)).astype(x.dtype)

    def by_slices(axes: Shape, x: jax.Array) -> jax.Array:
        """JAX has no gradient for the maximum of a dilated window."""
        cells = windows.cells(op.removesuffix("_pool"), dict(zip(axes, each)), x)
        if op == "avg_pool":
            return (sum(map(widen, cells)) / len(cells)).astype(x.dtype)
        return reduce(lambda best, cell: jnp.where(cell > best, cell, best), cells)

    options = dict(window_shape=window, strides=strides, padding=padding, dilation=dilation)
    plain = {"slices": by_slices} if dilation > 1 else {"reduce_window": by_reduce_window}
    return _with_layout(op, options, plain, dice, shape, first)


def _first_maximum(x: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis).squeeze(axis)


def _adaptive(dice: Dice, op: str) -> Workload:
    shape, first = _images(dice)
    side = shape[1]
    out = dice.choice([1, dice.between(2, min(side, 16))])
    starts, ends = windows.adaptive_bounds(side, out)

    def windows_along(x: jax.Array, axis: int) -> jax.Array:
        """A short window repeats its last cell."""
        if side % out == 0:
            return x.reshape(*x.shape[:axis], out, -1, *x.shape[axis + 1 :])
        cells = jnp.minimum(starts[:, None] + jnp.arange((ends - starts).max()), ends[:, None] - 1)
        return jnp.take(x, cells, axis, mode="clip")

    def axis_by_axis(maximum: Function, axes: Shape, x: jax.Array) -> jax.Array:
        for axis in reversed(axes):
            x = maximum(windows_along(x, axis), axis + 1)
        return x

    def means(axes: Shape, x: jax.Array) -> jax.Array:
        if side % out == 0:
            for axis in reversed(axes):
                x = windows_along(x, axis)
            return x.mean([axis + i + 1 for i, axis in enumerate(axes)])
        weights = windows.adaptive_weights(jnp.arange(side), out).astype(x.dtype)
        for axis in axes:
            x = jnp.moveaxis(jnp.tensordot(x, weights, (axis, 0)), -1, axis)
        return x

    plain: Variants = {"jnp": means}
    if op == "adaptive_max_pool":
        maxima = {"argmax": _first_maximum, "max": jnp.max}
        plain = {name: partial(axis_by_axis, maximum) for name, maximum in maxima.items()}
    return _with_layout(op, {"output_shape": (out,) * (len(shape) - 2)}, plain, dice, shape, first)


def _unpool(dice: Dice, _op: str) -> Workload:
    channels = dice.size(1, min(512, dice.elements / 64))
    room = dice.elements / 4 / channels
    side = dice.size(4, min(256, room**0.5))
    return pools.unpooling((max(round(room / side**2), 1), side, side, channels))


GENERATORS = {
    _square: ("max_pool", "avg_pool") * 2,
    _any_window: ("max_pool", "avg_pool") * 2,
    _adaptive: ("adaptive_max_pool", "adaptive_avg_pool") * 2,
    _unpool: ("max_unpool",),
}
