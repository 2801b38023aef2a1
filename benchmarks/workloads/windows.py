"""Pooling in plain JAX, as someone who wants it fast would write it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads.baselines import also_checkpointed, widen, with_backward
from benchmarks.workloads.inputs import Shape
from benchmarks.workloads.spec import Variants

_MOST_IN_A_PRODUCT = 512  # the side of a plane whose matrix is still a small constant


class Window(NamedTuple):
    """The windows along an axis that is padded by `low` and `high`. `Window()` pools nothing."""

    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    dilation: int = 1  # only `cells` takes another

    def count(self, length: int) -> int:
        span = (self.size - 1) * self.dilation + 1
        return (length + self.low + self.high - span) // self.stride + 1


type Windows = dict[int, Window]  # by axis. The axes are neighbours.


def _area(windows: Windows) -> int:
    return math.prod(window.size for window in windows.values())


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
    sizes, strides, lows, highs, _ = zip(*[windows.get(i, Window()) for i in range(x.ndim)])
    combine = lax.max if kind == "max" else lax.add
    y = lax.reduce_window(x, _identity(kind, x), combine, sizes, strides, list(zip(lows, highs)))
    return y if kind == "max" else y / _area(windows)


def by_reshape(kind: str, windows: Windows, x: jax.Array) -> jax.Array:
    """For windows whose stride is their size."""
    axes, lows = tuple(windows), [window.low for window in windows.values()]
    pairs = [(window.count(x.shape[axis]), window.size) for axis, window in windows.items()]
    x = _reframe(x, _identity(kind, x), axes, lows, list(map(math.prod, pairs)))
    split = x.reshape(_replace(x.shape, axes, [side for pair in pairs for side in pair]))
    within = tuple(axes[0] + 2 * i + 1 for i in range(len(axes)))
    return split.max(within) if kind == "max" else split.mean(within)


def cells(kind: str, windows: Windows, x: jax.Array) -> list[jax.Array]:
    """Returns, for each place in a window, that cell of every window as a strided slice."""
    each = [windows.get(axis, Window()) for axis in range(x.ndim)]
    padded = lax.pad(x, _identity(kind, x), [(window.low, window.high, 0) for window in each])
    spans = [(window.count(side) - 1) * window.stride + 1 for window, side in zip(each, x.shape)]
    corners = itertools.product(*[range(0, w.size * w.dilation, w.dilation) for w in each])
    strides = [window.stride for window in each]
    return [lax.slice(padded, at, np.add(at, spans).tolist(), strides) for at in corners]


def _maximum_and_place(windows: Windows, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A running maximum, and the winner's place in its window, in a byte."""
    best, *others = cells("max", windows, x)
    place = jnp.zeros(best.shape, jnp.int8)
    for number, other in enumerate(others, 1):
        place, best = jnp.where(other > best, number, place), jnp.maximum(best, other)
    return best, place


def _gather_gradient(
    windows: Windows, shape: Shape, cotangent: jax.Array, place: jax.Array | None
) -> jax.Array:
    """Each input cell adds up the windows that hold it or, given `place`, that it won.

    The windows must be square. The input is seen as blocks of one stride, so the windows' values
    only shift and broadcast.
    """
    axes, [(size, stride, low, _, _)] = tuple(windows), set(windows.values())
    blocks = [-(-(shape[axis] + low) // stride) for axis in axes]
    split = _replace(shape, axes, [side for n in blocks for side in (n, stride)])
    within = [axes[0] + 2 * i + 1 for i in range(len(axes))]

    def spread(values: jax.Array, shift: tuple[int, ...]) -> jax.Array:
        moved = _reframe(values, np.zeros((), values.dtype), axes, list(shift), blocks)
        return jnp.expand_dims(moved, within)

    total = jnp.zeros(split, cotangent.dtype)
    for shift in itertools.product(range(math.ceil(size / stride)), repeat=len(axes)):
        counts, number = jnp.bool(True), jnp.int8(0)
        for axis, step in zip(within, shift):
            offset = lax.broadcasted_iota(jnp.int8, split, axis) + step * stride
            counts, number = counts & (offset < size), number * size + offset
        if place is not None:
            counts &= spread(place, shift) == number
        total += jnp.where(counts, spread(cotangent, shift), 0)
    merged = total.reshape(_replace(shape, axes, [n * stride for n in blocks]))
    lows, lengths = [-low] * len(axes), [shape[axis] for axis in axes]
    return _reframe(merged, np.zeros((), merged.dtype), axes, lows, lengths)


def by_gathering(kind: str, windows: Windows, x: jax.Array, slicing: bool = False) -> jax.Array:
    """A `custom_vjp` that needs neither `select_and_scatter` nor a dilated `reduce_window`."""
    shape = x.shape

    def forward(x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        if kind == "max":
            return _maximum_and_place(windows, x)
        if slicing:
            return functools.reduce(jnp.add, cells(kind, windows, x)) / _area(windows), None
        return by_reduce_window(kind, windows, x), None

    def backward(place: jax.Array | None, cotangent: jax.Array) -> tuple[jax.Array]:
        share = cotangent if kind == "max" else cotangent / _area(windows)
        return (_gather_gradient(windows, shape, share, place),)

    return with_backward(forward, backward)(x)


def axis_by_axis(kind: str, windows: Windows, x: jax.Array) -> jax.Array:
    for axis in reversed(windows):
        x = by_gathering(kind, {axis: windows[axis]}, x)
    return x


def by_running_sums(windows: Windows, x: jax.Array) -> jax.Array:
    """Averages as differences of a cumulative sum, whose cost does not grow with the window."""
    y = widen(x)
    for axis, (size, stride, low, high, _) in windows.items():
        edges = [(low + 1, high) if i == axis else (0, 0) for i in range(x.ndim)]
        sums = jnp.cumsum(jnp.pad(y, edges), axis)
        part = functools.partial(lax.slice_in_dim, sums, stride=stride, axis=axis)
        y = (part(size, None) - part(0, -size)) / size
    return y.astype(x.dtype)


def adaptive_bounds(size: int, out: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each of `out` adaptive windows starts along an axis, and where it ends."""
    multiples = np.arange(out + 1, dtype=np.int32) * size
    return multiples[:-1] // out, -(-multiples[1:] // out)


def adaptive_weights(cells: Any, out: int) -> Any:
    """Returns `[cells, out]`, whose product averages the windows. `cells` is an axis's `arange`."""
    starts, ends = adaptive_bounds(len(cells), out)
    return ((cells[:, None] >= starts) & (cells[:, None] < ends)) / (ends - starts)


def adaptive_means(shape: Shape, axes: Shape, out: int) -> Variants:
    """For two spatial axes of one size."""
    batch, size, is_first = shape[0], shape[axes[0]], axes[0] == 2
    weights = adaptive_weights(np.arange(size), out).T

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
    for start, end in np.transpose(adaptive_bounds(x.shape[axis], out)).tolist():
        window = lax.slice_in_dim(x, start, end, axis=axis)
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
