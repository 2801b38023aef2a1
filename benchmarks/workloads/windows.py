"""Pooling in plain JAX, as someone who wants it fast would write it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.spec import Shape, Variants, also_checkpointed, widen, with_backward

_MOST_IN_A_PRODUCT = 512  # the side of a plane whose matrix is still a small constant


@dataclasses.dataclass(frozen=True)
class Windows:
    """Square windows over neighbouring axes, each padded by `(low, high)`."""

    axes: tuple[int, ...]
    size: int
    stride: int
    low: int
    high: int

    @property
    def cells(self) -> int:
        return self.size ** len(self.axes)

    def count(self, length: int) -> int:
        return (length + self.low + self.high - self.size) // self.stride + 1

    def per_axis[T](self, rank: int, pooled: T, other: T) -> list[T]:
        return [pooled if axis in self.axes else other for axis in range(rank)]

    def corners(self, side: int) -> Iterator[tuple[int, ...]]:
        return itertools.product(range(side), repeat=len(self.axes))


def _identity(kind: str, x: jax.Array) -> np.ndarray:
    return np.array(-np.inf if kind == "max" else 0, x.dtype)


def _reframe(
    x: jax.Array, fill: np.ndarray, axes: Shape, lows: list[int], lengths: list[int]
) -> jax.Array:
    """Moves `x` up by `lows` along `axes`, and pads or crops those to `lengths`."""
    padding = [(0, 0, 0)] * x.ndim
    for axis, low, length in zip(axes, lows, lengths):
        padding[axis] = (low, length - low - x.shape[axis], 0)
    return lax.pad(x, fill, padding)


def _replace(shape: Shape, axes: Shape, sizes: list[int]) -> Shape:
    return (*shape[: axes[0]], *sizes, *shape[axes[-1] + 1 :])


def by_reduce_window(kind: str, windows: Windows, x: jax.Array) -> jax.Array:
    reduced = lax.reduce_window(
        x,
        _identity(kind, x),
        lax.max if kind == "max" else lax.add,
        windows.per_axis(x.ndim, windows.size, 1),
        windows.per_axis(x.ndim, windows.stride, 1),
        windows.per_axis(x.ndim, (windows.low, windows.high), (0, 0)),
    )
    return reduced if kind == "max" else reduced / windows.cells


def by_reshape(kind: str, windows: Windows, x: jax.Array) -> jax.Array:
    """For windows whose stride is their size."""
    axes, size = windows.axes, windows.size
    counts = [windows.count(x.shape[axis]) for axis in axes]
    x = _reframe(x, _identity(kind, x), axes, [windows.low] * len(axes), [n * size for n in counts])
    split = x.reshape(_replace(x.shape, axes, [side for n in counts for side in (n, size)]))
    within = tuple(axes[0] + 2 * i + 1 for i in range(len(axes)))
    return split.max(within) if kind == "max" else split.mean(within)


def _cells(kind: str, windows: Windows, x: jax.Array) -> list[jax.Array]:
    """Each cell of every window, as a strided slice."""
    padding = windows.per_axis(x.ndim, (windows.low, windows.high, 0), (0, 0, 0))
    padded = lax.pad(x, _identity(kind, x), padding)
    strides = windows.per_axis(x.ndim, windows.stride, 1)

    def cell(corner: tuple[int, ...]) -> jax.Array:
        starts, limits = [0] * x.ndim, list(x.shape)
        for axis, start in zip(windows.axes, corner):
            starts[axis] = start
            limits[axis] = start + (windows.count(x.shape[axis]) - 1) * windows.stride + 1
        return lax.slice(padded, starts, limits, strides)

    return list(map(cell, windows.corners(windows.size)))


def _maximum_and_place(windows: Windows, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A running maximum, and the winner's place in its window, in a byte."""
    best, *others = _cells("max", windows, x)
    place = jnp.zeros(best.shape, jnp.int8)
    for number, other in enumerate(others, 1):
        place, best = jnp.where(other > best, number, place), jnp.maximum(best, other)
    return best, place


def _gather_gradient(
    windows: Windows, shape: Shape, cotangent: jax.Array, place: jax.Array | None
) -> jax.Array:
    """Each input cell adds up the windows that hold it or, given `place`, that it won.

    The input is seen as blocks of one stride, so the windows' values only shift and broadcast.
    """
    axes, size, stride = windows.axes, windows.size, windows.stride
    blocks = [-(-(shape[axis] + windows.low) // stride) for axis in axes]
    split = _replace(shape, axes, [side for n in blocks for side in (n, stride)])
    within = [axes[0] + 2 * i + 1 for i in range(len(axes))]

    def spread(values: jax.Array, shift: tuple[int, ...]) -> jax.Array:
        moved = _reframe(values, np.zeros((), values.dtype), axes, list(shift), blocks)
        return jnp.expand_dims(moved, within)

    total = jnp.zeros(split, cotangent.dtype)
    for shift in windows.corners(math.ceil(size / stride)):
        counts, number = jnp.bool(True), jnp.int8(0)
        for axis, step in zip(within, shift):
            offset = lax.broadcasted_iota(jnp.int8, split, axis) + step * stride
            counts, number = counts & (offset < size), number * size + offset
        if place is not None:
            counts &= spread(place, shift) == number
        total += jnp.where(counts, spread(cotangent, shift), 0)
    merged = total.reshape(_replace(shape, axes, [n * stride for n in blocks]))
    lows, lengths = [-windows.low] * len(axes), [shape[axis] for axis in axes]
    return _reframe(merged, np.zeros((), merged.dtype), axes, lows, lengths)


def by_gathering(kind: str, windows: Windows, x: jax.Array, slicing: bool = False) -> jax.Array:
    """A `custom_vjp` that needs neither `select_and_scatter` nor a dilated `reduce_window`."""
    shape = x.shape

    def forward(x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if kind == "max":
            return _maximum_and_place(windows, x)
        if slicing:
            return functools.reduce(jnp.add, _cells(kind, windows, x)) / windows.cells, None
        return by_reduce_window(kind, windows, x), None

    def backward(place: jax.Array | None, cotangent: jax.Array) -> tuple[jax.Array]:
        share = cotangent if kind == "max" else cotangent / windows.cells
        return (_gather_gradient(windows, shape, share, place),)

    return with_backward(forward, backward)(x)


def axis_by_axis(kind: str, windows: Windows, x: jax.Array) -> jax.Array:
    for axis in reversed(windows.axes):
        x = by_gathering(kind, dataclasses.replace(windows, axes=(axis,)), x)
    return x


def by_running_sums(windows: Windows, x: jax.Array) -> jax.Array:
    """Averages as differences of a cumulative sum, whose cost does not grow with the window."""
    y, size = widen(x), windows.size
    for axis in windows.axes:
        edges = [(windows.low + 1, windows.high) if i == axis else (0, 0) for i in range(x.ndim)]
        sums = jnp.cumsum(jnp.pad(y, edges), axis)
        part = functools.partial(lax.slice_in_dim, sums, stride=windows.stride, axis=axis)
        y = (part(size, None) - part(0, -size)) / size
    return y.astype(x.dtype)


def _adaptive_cells(size: int, out: int) -> np.ndarray:
    """Whether each of `out` adaptive windows holds each position."""
    o, i = np.arange(out)[:, None], np.arange(size)
    return (i >= o * size // out) & (i < -(-(o + 1) * size // out))


def adaptive_means(shape: Shape, axes: Shape, out: int) -> Variants:
    """For two spatial axes of one size."""
    batch, size, is_first = shape[0], shape[axes[0]], axes[0] == 2
    inside = _adaptive_cells(size, out)
    weights = inside / inside.sum(1, keepdims=True)

    def plain(x: jax.Array) -> jax.Array:
        if out == 1:
            return x.mean(axes, keepdims=True)
        product = "nchw,ih,jw->ncij" if is_first else "nhwc,ih,jw->nijc"
        return jnp.einsum(product, x, *[weights.astype(x.dtype)] * 2)

    def one_product(x: jax.Array) -> jax.Array:
        matrix = np.kron(weights, weights).astype(x.dtype)
        if is_first:
            return (x.reshape(batch, -1, size**2) @ matrix.T).reshape(batch, -1, out, out)
        # A batched product leaves x as it lies, where a single one would transpose it.
        matrices = jnp.broadcast_to(matrix, (batch, *matrix.shape))
        return (matrices @ x.reshape(batch, size**2, -1)).reshape(batch, out, out, -1)

    return {"jnp": plain} | ({"one product": one_product} if size <= _MOST_IN_A_PRODUCT else {})


def _first_maximum(axis: int, out: int, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Adaptive windows along one axis: their maxima, and where along the axis those lie."""
    maxima, positions = [], []
    for inside in _adaptive_cells(x.shape[axis], out):
        start = int(inside.argmax())
        window = lax.slice_in_dim(x, start, start + int(inside.sum()), axis=axis)
        maxima.append(window.max(axis))
        positions.append(start + window.argmax(axis))
    return jnp.stack(maxima, axis), jnp.stack(positions, axis)


def adaptive_maxima(shape: Shape, axes: Shape, out: int) -> Variants:
    """The first maximum takes the gradient, except that `jnp.max` shares it among ties."""

    def taking(axis: int, x: jax.Array) -> jax.Array:
        return jnp.take_along_axis(x, _first_maximum(axis, out, x)[1], axis)

    def comparing(axis: int, x: jax.Array) -> jax.Array:
        def backward(positions: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
            here = lax.broadcasted_iota(positions.dtype, x.shape, axis)
            windows = zip(jnp.split(positions, out, axis), jnp.split(cotangent, out, axis))
            return (functools.reduce(jnp.add, [jnp.where(here == p, g, 0) for p, g in windows]),)

        return with_backward(functools.partial(_first_maximum, axis, out), backward)(x)

    def pooled(along: Callable[[int, jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        if out == 1:
            x = along(axes[0], x.reshape(_replace(shape, axes, [-1])))
            return x.reshape(_replace(shape, axes, [1] * len(axes)))
        for axis in reversed(axes):
            x = along(axis, x)
        return x

    variants: Variants = {
        "argmax": functools.partial(pooled, taking),
        "custom_vjp": functools.partial(pooled, comparing),
    }
    if out == 1:
        variants |= also_checkpointed({"jnp": lambda x: x.max(axes, keepdims=True)})
    return variants
