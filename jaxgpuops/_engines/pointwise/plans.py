"""Launches the pointwise kernel on inputs that may be broadcast or transposed.

`apply` takes device functions, input arrays and the results' shapes, and returns the results. It
arranges the axes (`spaces.py`) and cuts them into tiles (`tiles.py`). Where several programs add to
one sum, each writes a partial sum, and a further launch adds those up.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.pointwise import tiles as tilings
from jaxgpuops._engines.pointwise.spaces import COLUMNS, Space
from jaxgpuops._engines.pointwise.tiles import Access, InverseTotal, Mode, Tiles
from jaxgpuops._kernels.pointwise import kernel as pointwise
from jaxgpuops._kernels.primitives import arithmetic
from jaxgpuops._triton import tiling
from jaxgpuops.extend import launch, setting

_INPUTS = ("in0", "in1", "in2", "in3", "in4", "in5")
_OUTPUTS = ("out0", "out1", "out2", "out3", "out4")
_FOLDED_BYTES, _NARROW_LINES = 256, 2
_LEAST_FOLDED_ROWS = 16  # so that the partial sums are small beside the array


class Code(NamedTuple):
    """The device functions that the kernel calls: a form, and the formula that the form calls."""

    value: Any
    gradient: Any = None
    form: Any = pointwise.plain


@dataclasses.dataclass(frozen=True)
class Result:
    """An array to compute. If it `saturates`, it stops at its dtype's largest finite value."""

    shape: tuple[int, ...]
    dtype: np.dtype
    saturates: bool = False
    factor: float = 1  # multiplies the result, after any sum

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class InverseTotalOf(NamedTuple):
    """A scalar input that the kernel works out by itself: 1 over the total of some weights."""

    weights: jax.Array
    repeats: int


type Input = jax.Array | InverseTotalOf | None


def _input(given: Input, access: Access) -> Access:
    if not isinstance(given, InverseTotalOf):
        return access
    return dataclasses.replace(
        access, inverse_total=InverseTotal(given.weights.size, given.repeats)
    )


def _mode(space: Space, results: Sequence[Result | None]) -> Mode:
    maps = any(result and not any(summed) for result, summed in zip(results, space.summed))
    if space.sums_rows:
        return tilings.MAP_AND_SUM_ROWS if maps else tilings.SUM_ROWS
    if space.sums_columns:
        return tilings.MAP_AND_SUM_COLUMNS if maps else tilings.SUM_COLUMNS
    return tilings.TRANSPOSE if space.transposes else tilings.MAP


def _arranged(space: Space, results: Sequence[Result | None], dtype: Any) -> tuple[Space, Mode]:
    """Returns the space to run over, and its mode.

    Axes are merged where that saves a launch, or where rows of odd length then fill whole vectors.
    """
    *batch, rows, columns = space.sizes
    vector, is_small = tiling.vector(dtype), math.prod(space.sizes) <= tilings.SMALL_SUM
    is_odd, mode = columns % vector != 0, _mode(space, results)
    if space.transposes:
        return space, mode
    if space.can_flatten and (is_odd or (is_small and space.sums_columns)):
        return space.flattened(), _mode(space.flattened(), results)
    if not (is_odd and space.sums_rows and space.can_fold):
        return space, mode
    # Narrow rows are folded further, so that a tile's columns are whole lines of the cache.
    line = setting("fold.bytes", _FOLDED_BYTES) // dtype.itemsize
    count = line if columns < _NARROW_LINES * line else vector
    is_worthwhile = math.prod(space.sizes) > setting("fold.above", tilings.SMALL_SUM)
    if not is_worthwhile or rows < _LEAST_FOLDED_ROWS * count or (batch and rows % count):
        return space, mode
    return space.folded(count), dataclasses.replace(mode, width=line) if count == line else mode


@dataclasses.dataclass(frozen=True)
class _Output:
    """What the kernel writes for a result: the result itself, or partial sums of it."""

    access: Access
    buffer: jax.ShapeDtypeStruct | None
    sum_to: tuple[int, ...] | None = None  # the shape that partial sums are yet to be summed to


def _output(
    result: Result | None, index: int, space: Space, tiles: Tiles, dtype: np.dtype
) -> _Output:
    strides, summed = space.result_strides[index], space.summed[index]
    access = Access.of(space.sizes, strides, space.column_axes)
    if result is None:
        return _Output(access, buffer=None)
    buffer, sum_to = jax.ShapeDtypeStruct(result.shape, result.dtype), None
    sums_rows, sums_columns = summed[space.row_axis], summed[COLUMNS]
    if any(summed):  # each block has its own sum, and the batch is never summed
        parts = list(space.sizes)
        if sums_rows:
            parts[space.row_axis] = tiles.row_blocks
        if sums_columns:
            parts[space.row_axis + 1 :] = [*[1] * (space.column_axes - 1), tiles.column_blocks]
        access = Access.of(parts, tiling.strides(parts, len(parts)), space.column_axes)
        if math.prod(parts) > result.size:
            buffer = jax.ShapeDtypeStruct(parts, wide(dtype))
            sum_to = tuple(1 if is_summed else n for n, is_summed in zip(space.sizes, summed))
    access = dataclasses.replace(
        access,
        factor=result.factor if sum_to is None else 1,
        sums_rows=sums_rows,
        sums_columns=sums_columns,
        accumulates=sums_rows if space.sums_rows else sums_columns,
        limit=float(jnp.finfo(result.dtype).max) if result.saturates else None,
    )
    return _Output(access, buffer, sum_to)


def _finished(written: Any, output: _Output, result: Result | None) -> jax.Array | None:
    """Returns a result from what the kernel wrote, and adds up any partial sums."""
    if result is None or output.sum_to is None:
        return written
    whole = Result(output.sum_to, result.dtype, factor=result.factor)
    return _of_one(written, whole, shape=written.shape).reshape(result.shape)


def _shapes(arrays: Sequence[jax.Array | Result | None]) -> list[tuple[int, ...] | None]:
    return [None if array is None else array.shape for array in arrays]


def apply(
    code: Code,
    *,
    shape: Sequence[int],
    dtype: np.dtype,
    inputs: Sequence[Input],
    results: Sequence[Result | None],
    order: Sequence[int] | None = None,
    first_factor: float = 1,
) -> list[jax.Array | None]:
    """Evaluates a formula over `shape`, computing in `wide(dtype)`, and returns the results.

    Inputs are broadcast to `shape`, after the first one is put in `order` and multiplied by
    `first_factor`. Each result is summed over the axes along which it would have to be broadcast.
    An input that is None is not read, and a result that is None is not written.
    """
    broadcast = [None if isinstance(given, InverseTotalOf) else given for given in inputs]
    read = [given.weights if isinstance(given, InverseTotalOf) else given for given in inputs]
    arrays = [array for array in (*broadcast, *results) if array is not None]
    largest = max(arrays, key=lambda array: (array.size, array.dtype.itemsize)).dtype
    space = Space.of(shape, _shapes(broadcast), _shapes(results), order)
    space, mode = _arranged(space, results, largest)
    mode = tilings.for_size(mode, space.extents, largest.itemsize, sums_rows=space.sums_rows)
    tiles = tilings.cut(mode, space.extents, largest.itemsize, sums_rows=space.sums_rows)
    outputs = [_output(result, i, space, tiles, dtype) for i, result in enumerate(results)]
    accesses = [Access.of(space.sizes, each, space.column_axes) for each in space.input_strides]
    first, *others = map(_input, inputs, accesses)
    plan = dataclasses.replace(
        tiles,
        last_columns=space.last_columns,
        inputs=(dataclasses.replace(first, factor=first_factor), *others),
        outputs=tuple(output.access for output in outputs),
    )
    written = launch(
        pointwise.pointwise,
        plan.grid,
        warps=tilings.warps(mode, plan),
        **dict(itertools.zip_longest(_INPUTS, read)),
        **dict(itertools.zip_longest(_OUTPUTS, [output.buffer for output in outputs])),
        T=plan,
        DTYPE=getattr(tl, wide(dtype).name),
        FORM=code.form,
        VALUE=code.value,
        GRADIENT=code.gradient,
    )
    return list(map(_finished, map(written.get, _OUTPUTS), outputs, results))


def _of_one(
    x: jax.Array,
    result: Result,
    *,
    shape: Sequence[int],
    function: Any = arithmetic.identity,
    order: Sequence[int] | None = None,
) -> jax.Array:
    """Applies a device function to one array, and returns the one result."""
    dtype = jnp.dtype(jnp.uint8) if x.dtype == jnp.bool_ else x.dtype
    code = Code(value=function)
    [array] = apply(code, shape=shape, dtype=dtype, inputs=[x], results=[result], order=order)
    assert array is not None
    return array


def total(x: jax.Array, result: jax.ShapeDtypeStruct) -> jax.Array:
    """Sums `x` over the axes along which `result` would have to be broadcast."""
    return _of_one(x, Result(result.shape, result.dtype), shape=x.shape)


def totals(arrays: Sequence[jax.Array], results: Sequence[jax.ShapeDtypeStruct]) -> list[Any]:
    """Returns the `total` of each of several arrays of one shape and dtype, in shared launches."""
    wanted = [Result(result.shape, result.dtype) for result in results]
    code, first = Code(value=None, form=pointwise.each), arrays[0]
    return apply(code, shape=first.shape, dtype=first.dtype, inputs=arrays, results=wanted)


def transpose(x: jax.Array, order: Sequence[int], function: Any = arithmetic.identity) -> jax.Array:
    """Applies a device function to each element of `x`, and puts the axes in `order`."""
    shape = tuple(x.shape[axis] for axis in order)
    return _of_one(x, Result(shape, x.dtype), shape=shape, function=function, order=order)
