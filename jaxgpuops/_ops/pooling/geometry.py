"""Checks pooling arguments, and works out where every window lies.

`regular` and `adaptive` turn an input's shape and the arguments into a `Geometry`, which has an
`Axis` for each spatial axis. The rest of the family uses these words: a cell is one element of a
window, a place is a cell's row-major number in its window, and a plane is the spatial axes of one
image and one channel.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import one_of
from jaxgpuops._triton.tiling import cdiv

# A float32 sum of up to this many terms, added one after another, is good to about 1e-5.
MOST_SERIAL_TERMS = 512
MOST_IN_A_TABLE = 4096  # a longer constant would slow the compiler


@dataclasses.dataclass(frozen=True, kw_only=True)
class Axis:
    """The windows along one spatial axis: `out` windows of `window` cells, over `size` inputs.

    `before` is the padding in front. If `adaptive`, `window` is the length of the longest window.
    """

    size: int = 1
    out: int = 1
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    # The input positions that count in an average.
    counted_start: int = 0
    counted_end: int = 1
    adaptive: bool = False
    # For a part of a larger pool: the axis whose counts divide these windows' sums.
    divides_as: "Axis | None" = None

    @property
    def dividing(self) -> "Axis":
        """The axis whose counts divide these windows' sums in an average."""
        return self.divides_as or self

    @property
    def span(self) -> int:
        """The number of positions from a window's first cell to its last, both included."""
        return (self.window - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How far the last window reaches past the input; negative if it stops short."""
        return (self.out - 1) * self.stride + self.span - self.before - self.size

    @property
    def is_padded(self) -> bool:
        return not self.adaptive and max(self.before, self.after) > 0

    @property
    def tiles(self) -> bool:
        """Whether the windows follow each other with neither gap nor overlap."""
        follows = self.stride == self.window or self.out == 1
        return follows and self.span == self.window and not self.adaptive

    @property
    def is_global(self) -> bool:
        """Whether there is one window, which is exactly the whole axis."""
        return (self.out, self.window, self.span, self.before) == (1, self.size, self.size, 0)

    @property
    def is_identity(self) -> bool:
        """Whether pooling leaves this axis as it is."""
        unmoved = (self.out, self.window, self.stride, self.before) == (self.size, 1, 1, 0)
        return unmoved and not self.divides_as

    @property
    def counts_all(self) -> bool:
        """Whether every cell of every window counts in its average."""
        covers = self.counted_start <= -self.before and self.counted_end >= self.size + self.after
        return covers and not self.adaptive

    @property
    def overlap(self) -> int:
        """The most windows that can hold one input position."""
        return self.windows_over(1)

    @property
    def is_sparse(self) -> bool:
        """Whether a window has fewer cells than there are windows that span one position."""
        return not self.adaptive and self.window < self.overlap

    @property
    def strides_in_size(self) -> int:
        return cdiv(self.size, self.stride)

    @property
    def overflows(self) -> bool:
        """Whether an adaptive window's bounds need 64-bit products."""
        return (self.size + 1) * (self.out + 1) >= 2**31

    def windows_over(self, positions: int) -> int:
        """The most windows that can reach into this many neighbouring input positions."""
        if self.adaptive:
            return min(cdiv(positions * self.out, self.size) + 1, self.out)
        return min(cdiv(self.span + positions - 1, self.stride), self.out)

    def mirrored(self) -> "Axis":
        """Returns the windows that compute the transpose of a sum over these windows.

        Their input is these windows' values, set a stride apart with zeros between them. There is
        one mirrored window for each original input.
        """
        return dataclasses.replace(
            self,
            size=(self.out - 1) * self.stride + 1,
            out=self.size,
            stride=1,
            before=self.span - 1 - self.before,
            divides_as=self.dividing,
        )

    def numbers(self) -> Any:
        """Returns the windows' numbers, `arange(out)`, as a constant unless that would be long."""
        is_constant = self.out <= MOST_IN_A_TABLE or (self.adaptive and self.overflows)
        return np.arange(self.out) if is_constant else jnp.arange(self.out)

    # These methods take window numbers `o`, as a NumPy or JAX array.

    def starts(self, o: Any) -> Any:
        """Returns the input position of each window's first cell, which may lie in the padding."""
        return o * self.size // self.out if self.adaptive else o * self.stride - self.before

    def lengths(self, o: Any) -> Any:
        """Returns the number of cells in each window, padding included."""
        return (
            cdiv((o + 1) * self.size, self.out) - self.starts(o) if self.adaptive else self.window
        )

    def cells_before(self, o: Any, position: int) -> Any:
        """Returns how many of each window's cells lie before an input position."""
        return (-((self.starts(o) - position) // self.dilation)).clip(0, self.lengths(o))

    def counts(self, o: Any) -> Any:
        """Returns how many of each window's cells count in its average."""
        return self.cells_before(o, self.counted_end) - self.cells_before(o, self.counted_start)


def global_axis(size: int) -> Axis:
    """Returns an axis with one window, which covers all `size` inputs."""
    return Axis(size=size, window=size, counted_end=size)


def identity_axis(size: int) -> Axis:
    """Returns an axis that is not pooled: each input is a window of its own."""
    return Axis(size=size, out=size, counted_end=size)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The windows of a pool along each spatial axis, and the layout of its arrays."""

    axes: tuple[Axis, ...]
    channels_last: bool

    @property
    def dims(self) -> range:
        """The spatial axes of an array, counted from its end."""
        return spatial_dims(len(self.axes), self.channels_last)

    @property
    def by_dim(self) -> dict[int, Axis]:
        """Each `Axis`, keyed by its entry in `dims`."""
        return dict(zip(self.dims, self.axes))

    @property
    def cells(self) -> int:
        """The number of cells in a window."""
        return math.prod(axis.window for axis in self.axes)

    @property
    def overlap(self) -> int:
        """The most windows that can hold one input position."""
        return math.prod(axis.overlap for axis in self.axes)

    @property
    def place_dtype(self) -> np.dtype:
        """The narrowest dtype for a cell's number in its window."""
        return np.min_scalar_type(self.cells - 1)

    def counting_all(self) -> "Geometry":
        """Returns the same windows, with every cell counting in their averages."""
        axes = [
            dataclasses.replace(a, counted_start=-a.before, counted_end=a.size + max(a.after, 0))
            for a in self.axes
        ]
        return dataclasses.replace(self, axes=tuple(axes))

    def pooled_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the result's shape for an input of this shape."""
        return with_spatial(shape, self.dims, [axis.out for axis in self.axes])


def spatial_dims(count: int, channels_last: bool) -> range:
    """Returns the `count` spatial axes of an array in this layout, counted from its end."""
    return range(-count - channels_last, -channels_last)


def with_spatial(shape: Sequence[int], dims: range, sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns `shape` with `sizes` in place of its sizes along `dims`."""
    result = list(shape)
    for dim, size in zip(dims, sizes, strict=True):
        result[dim] = size
    return tuple(result)


def along(table: Any, dim: int, rank: int) -> Any:
    """Reshapes a table to `rank` axes for broadcasting, with its own last axis at `dim`."""
    shape = table.shape + (1,) * (-dim - 1)
    return table.reshape((1,) * (rank - len(shape)) + shape)


def likely_strides(small: Sequence[int], large: Sequence[int]) -> tuple[int, ...]:
    """Guesses the strides of a pool that turned the spatial shape `large` into `small`."""
    return tuple(max(round(size / count), 1) for count, size in zip(small, large))


class Planes(NamedTuple):
    """An array's shape, flattened to three axes. `positions` is the size of a plane."""

    batch: int
    positions: int
    channels: int


def planes(shape: Sequence[int], dims: range) -> Planes:
    """Flattens a shape's batch axes and its spatial axes. Leading channels join the batch."""
    return Planes(
        batch=math.prod(shape[: dims.start]),
        positions=math.prod(shape[dim] for dim in dims),
        channels=shape[-1] if dims.stop else 1,
    )


def _are_integers(values: Any, least: int) -> bool:
    return all(isinstance(v, numbers.Integral) and int(v) >= least for v in values)


def spatial_sizes(op: str, name: str, value: Any, shape: Sequence[int], layout: str) -> list[int]:
    """Checks the argument that sets the number of spatial axes, and returns the input's sizes."""
    one_of(op, "layout", layout, ("channels_last", "channels_first"))
    if not isinstance(value, tuple):
        raise TypeError(
            f"{op}: {name}={value!r} does not say how many spatial axes there are. "
            f"Pass one size per axis, such as ({value!r}, {value!r})."
        )
    if not 1 <= len(value) <= 3 or not _are_integers(value, 1):
        raise ValueError(f"{op}: {name}={value!r} is not valid. Pass 1 to 3 positive integers.")
    if len(shape) <= len(value):
        raise ValueError(
            f"{op}: {name}={value!r} needs an input with {len(value)} spatial axes and a channel "
            f"axis, but it has shape {tuple(shape)}. Add a channel axis, or shorten {name}."
        )
    return [shape[dim] for dim in spatial_dims(len(value), layout == "channels_last")]


def _per_axis(op: str, name: str, value: Any, count: int) -> tuple[int, ...]:
    values = value if isinstance(value, tuple) else (value,) * count
    if len(values) != count or not _are_integers(values, 1):
        raise ValueError(
            f"{op}: {name}={value!r} is not valid. Pass one positive integer, or {count} of them."
        )
    return tuple(map(int, values))


def _padding(op: str, padding: Any, axes: Sequence[Axis]) -> list[tuple[int, int]]:
    """Checks the `padding` argument, and returns (before, after) for each axis."""
    if isinstance(padding, str):
        one_of(op, "padding", padding.upper(), ("VALID", "SAME", "SAME_LOWER"))
        if padding.upper() == "VALID":
            return [(0, 0)] * len(axes)
        totals = [max((a.strides_in_size - 1) * a.stride + a.span - a.size, 0) for a in axes]
        befores = [(total + (padding.upper() == "SAME_LOWER")) // 2 for total in totals]
        return [(before, total - before) for before, total in zip(befores, totals)]
    entries = padding if isinstance(padding, tuple) else (padding,) * len(axes)
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if len(pairs) != len(axes) or not all(len(p) == 2 and _are_integers(p, 0) for p in pairs):
        raise ValueError(
            f"{op}: padding={padding!r} is not valid. Pass 'VALID', 'SAME', 'SAME_LOWER', an "
            f"integer >= 0, or {len(axes)} such integers or (before, after) pairs."
        )
    return [(int(before), int(after)) for before, after in pairs]


def _placed(axis: Axis, *, before: int, after: int, ceil_mode: bool, count_padding: bool) -> Axis:
    """Lays the windows out along an axis with this padding."""
    steps, left_over = divmod(before + axis.size + after - axis.span, axis.stride)
    out = steps + 1
    next_starts_inside = out * axis.stride < before + axis.size
    if ceil_mode and left_over and next_starts_inside:
        out += 1
    return dataclasses.replace(
        axis,
        out=out if axis.size else 0,
        before=before,
        counted_start=-before if count_padding else 0,
        counted_end=axis.size + after if count_padding else axis.size,
    )


def regular(
    op: str,
    shape: Sequence[int],
    *,
    window_shape: Any,
    strides: Any,
    padding: Any,
    layout: str,
    dilation: Any,
    ceil_mode: bool,
    count_padding: bool = True,
) -> Geometry:
    """Checks the arguments of `max_pool` or `avg_pool`, and returns the windows for this shape."""
    sizes = spatial_sizes(op, "window_shape", window_shape, shape, layout)
    strides = _per_axis(op, "strides", 1 if strides is None else strides, len(sizes))
    dilations = _per_axis(op, "dilation", dilation, len(sizes))
    bare = [
        Axis(size=size, window=int(window), stride=stride, dilation=apart)
        for size, window, stride, apart in zip(sizes, window_shape, strides, dilations)
    ]
    axes = []
    for axis, (before, after) in zip(bare, _padding(op, padding, bare)):
        padded = axis.size + before + after
        if axis.size and axis.span > padded:
            raise ValueError(
                f"{op}: window_shape={window_shape} spans {axis.span} cells where the padded "
                f"input has {padded} (shape {tuple(shape)}, layout={layout!r}). Use a smaller "
                "window or dilation, add padding, or check the layout."
            )
        placed = _placed(
            axis, before=before, after=after, ceil_mode=ceil_mode, count_padding=count_padding
        )
        axes.append(placed)
    return Geometry(tuple(axes), channels_last=layout == "channels_last")


def _adaptive_axis(size: int, out: int) -> Axis:
    if size % out == 0:  # the windows are regular
        return Axis(size=size, out=out, window=size // out, stride=size // out, counted_end=size)
    axis = Axis(size=size, out=out, counted_end=size, adaptive=True)
    return dataclasses.replace(axis, window=int(axis.lengths(np.arange(out)).max()))


def adaptive(op: str, shape: Sequence[int], output_shape: Any, layout: str) -> Geometry:
    """Checks an adaptive pool's arguments, and returns the windows for an input of this shape."""
    sizes = spatial_sizes(op, "output_shape", output_shape, shape, layout)
    if 0 in sizes:
        raise ValueError(f"{op}: x has shape {tuple(shape)}. Pass spatial axes that are not empty.")
    axes = tuple(_adaptive_axis(size, int(out)) for size, out in zip(sizes, output_shape))
    return Geometry(axes, channels_last=layout == "channels_last")
