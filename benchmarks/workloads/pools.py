"""Pooling, adaptive pooling and unpooling."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks.workloads import windows
from benchmarks.workloads.baselines import IN_BOUNDS, also_checkpointed
from benchmarks.workloads.inputs import DTYPES, Floats, Ids, Shape
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Variants, Workload

GROUP = "pooling"
_MOST_UNROLLED_CELLS = 27


def spatial_axes(shape: Shape, first: bool) -> Shape:
    """`first` says whether the channels come before the spatial axes."""
    return tuple(range(1 + first, len(shape) - 1 + first))


def pooling(
    group: str, kind: str, shape: Shape, k: int, s: int, dtype: str, first: bool = False
) -> Workload:
    """Windows of side `k` and stride `s`. `shape` has its channels last, even if they go first."""
    rank, pad = len(shape) - 2, (k - 1) // 2
    options = dict(window_shape=(k,) * rank, strides=(s,) * rank, padding=((pad, pad),) * rank)
    flax_pool = partial(getattr(nn, f"{kind}_pool"), **options)
    where = dict.fromkeys(spatial_axes(shape, first), windows.Window(k, s, pad, pad))

    def by_plane(x: jax.Array) -> jax.Array:
        """Flax pools the axes before the last one, so give it a last axis of 1."""
        y = flax_pool(x.reshape(-1, *x.shape[2:], 1))
        return y.reshape(*x.shape[:2], *y.shape[1:-1])

    plain: Variants = {"flax": by_plane if first else flax_pool}
    if first:
        shape = (shape[0], shape[-1], *shape[1:-1])
        plain["reduce_window"] = partial(windows.by_reduce_window, kind, where)
    if k == s:
        reshaped: Variants = {"reshape": partial(windows.by_reshape, kind, where)}
        plain |= also_checkpointed(reshaped) if kind == "max" else reshaped
    if k**rank <= _MOST_UNROLLED_CELLS:
        plain["custom_vjp"] = partial(windows.by_gathering, kind, where)
        if kind == "avg":
            plain["custom_vjp, slices"] = partial(windows.by_gathering, kind, where, slicing=True)
    if k <= _MOST_UNROLLED_CELLS and (s == 1 or (k > s and k**rank >= _MOST_UNROLLED_CELLS)):
        plain["custom_vjp by axis"] = partial(windows.axis_by_axis, kind, where)
    if k > _MOST_UNROLLED_CELLS and kind == "avg":
        plain["running sums"] = partial(windows.by_running_sums, where)
    layout = "channels_first" if first else "channels_last"
    return Workload(
        f"{kind}_pool {k}/{s} {dtype}{list(shape)}{' NCHW' * first}",
        group,
        partial(getattr(jgo, f"{kind}_pool"), **options, layout=layout),
        plain,
        (Floats(shape, dtype),),
        rereads=(0, 2 / np.dtype(DTYPES[dtype]).itemsize if kind == "max" else 0),
        peer=dict(op="pool", kind=kind, shape=shape, k=k, s=s, pad=pad, first=first, dtype=dtype),
    )


def adaptive(
    kind: str, shape: Shape, out: int, first: bool = False, group: str = GROUP
) -> Workload:
    """Pools each of the equal spatial axes to `out`. `shape` is the input's, in its own layout."""
    rank, axes = len(shape) - 2, spatial_axes(shape, first)
    layout: Any = "channels_first" if first else "channels_last"
    place_bytes = np.min_scalar_type((-(-shape[axes[0]] // out)) ** rank - 1).itemsize
    return Workload(
        f"adaptive_{kind}_pool to {out} bf16{list(shape)}{' NCHW' * first}",
        group,
        partial(getattr(jgo, f"adaptive_{kind}_pool"), output_shape=(out,) * rank, layout=layout),
        (windows.adaptive_maxima if kind == "max" else windows.adaptive_means)(shape, axes, out),
        (Floats(shape, "bf16"),),
        rereads=(0, place_bytes if kind == "max" else 0),
    )


def unpooling(shape: Shape, group: str = GROUP, overlapping: bool = False) -> Workload:
    """Undoes a pool of 2 x 2 windows; or if `overlapping`, of 3 x 3 windows at stride 2."""
    batch, side, _, channels = shape
    unpooled = (batch, 2 * side, 2 * side, channels)

    def winners() -> np.ndarray:
        if overlapping:
            x = np.random.default_rng(0).standard_normal(unpooled, np.float32)
            return np.asarray(jgo.max_pool(x, (3, 3), 2, 1, return_indices=True)[1])
        cell = np.random.default_rng(0).integers(0, 4, shape, np.int32)
        row, column = 2 * np.indices((side, side, 1), np.int32)[:2]
        return (row + cell // 2) * 2 * side + column + cell % 2

    def by_last_scatter(y: jax.Array, indices: jax.Array) -> jax.Array:
        """A scatter leaves open which of equal indices wins, so a maximum has to settle that."""
        image, position, channel = jnp.indices((batch, side**2, channels), jnp.int32, sparse=True)
        where = image, indices.reshape(batch, -1, channels), channel
        owners = jnp.zeros((batch, 4 * side**2, channels), jnp.int32).at[where].max(position)
        return by_scatter(jnp.where((owners[where] == position).reshape(shape), y, 0), indices)

    def by_scatter(y: jax.Array, indices: jax.Array, unique: bool = False) -> jax.Array:
        flat = jnp.zeros((batch, 4 * side**2, channels), y.dtype)
        image, _, channel = jnp.indices((batch, 1, channels), sparse=True)
        at = flat.at[image, indices.reshape(batch, -1, channels), channel]
        values = y.reshape(batch, -1, channels)
        if unique:
            return at.set(values, unique_indices=True, mode=IN_BOUNDS).reshape(unpooled)
        return at.add(values).reshape(unpooled)

    def by_comparing(y: jax.Array, indices: jax.Array) -> jax.Array:
        """Relies on each index lying in its own window, which `max_unpool` does not."""
        positions = jnp.arange(4 * side**2).reshape(side, 2, side, 2, 1)
        is_winner = jnp.expand_dims(indices, (2, 4)) == positions
        return jnp.where(is_winner, jnp.expand_dims(y, (2, 4)), 0).reshape(unpooled)

    plain: Variants = {
        "scatter": by_scatter,
        "unique scatter": partial(by_scatter, unique=True),
        "compare in windows": by_comparing,
    }
    return Workload(
        f"max_unpool{' 3/2' * overlapping} bf16{list(shape)}",
        group,
        partial(jgo.max_unpool, output_shape=unpooled[1:3]),
        also_checkpointed({"two scatters": by_last_scatter} if overlapping else plain),
        (Floats(shape, "bf16"), Ids(shape, winners)),
        rereads=(0, 0),
    )


def workloads(scale: Scale) -> list[Workload]:
    images, volumes = scale.images(256, 112, 112, 64), scale.images(64, 16, 56, 56, 64)
    return [
        *[
            pooling(GROUP, kind, images, k, 2, scale.half, first)
            for kind in ("max", "avg")
            for k in (3, 2)
            for first in (False, True)
        ],
        *[pooling(GROUP, kind, volumes, 2, 2, scale.half) for kind in ("max", "avg")],
        adaptive("avg", scale.images(2048, 7, 7, 2048), 1),
        adaptive("avg", scale.images(2048, 2048, 7, 7), 1, first=True),
        adaptive("avg", scale.images(256, 56, 56, 256), 5),
        adaptive("max", scale.images(256, 56, 56, 256), 5),
        unpooling(scale.images(64, 56, 56, 64)),
        *_other_shapes(scale),
    ]


def _other_shapes(scale: Scale) -> list[Workload]:
    group, images, half = "other shapes", scale.images, scale.half
    points = scale.width(scale.batch(2**20))
    return [
        adaptive("avg", images(16, 512, 512, 32), 1, group=group),
        adaptive("max", (4, points, scale.side(128)), 1, group=group),
        adaptive("avg", (2, *[scale.side(scale.batch(2**12))] * 2, 3), 1, group=group),
        adaptive("max", images(8, 16, 1024, 1024), 1, first=True, group=group),
        adaptive("avg", images(64, 512, 65, 65), 6, first=True, group=group),
        pooling(group, "max", images(256, 28, 28, 256), 3, 1, half),
        pooling(group, "max", images(64, 80, 80, 256), 5, 1, half),
        pooling(group, "max", images(64, 40, 40, 512), 13, 1, half, first=True),
        pooling(group, "avg", images(64, 128, 128, 64), 7, 1, half),
        pooling(group, "avg", images(64, 128, 128, 128), 7, 4, half),
        pooling(group, "max", images(16, 32, 64, 64, 64), 3, 2, half),
        pooling(group, "max", images(256, 4001, 128), 3, 2, half, first=True),
        pooling(group, "avg", images(64, 16384, 32), 100, 1, "f32"),
        unpooling(images(64, 56, 56, 64), group, overlapping=True),
    ]
