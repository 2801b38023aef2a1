"""One kernel for every formula that is applied element by element.

Operands are read in place through their strides, which covers broadcasting and transposes.
An output that lacks an axis is summed over it, which covers `sum`, reduced losses and the
gradients of broadcast operands. Tiles are [batch, row, column], and `T` is a `tiles.Tiles`.

`VALUE` and `GRADIENT` are a formula's device functions. `FORM`, one of the functions at the end of
this file, calls them to make the outputs of a forward or a backward pass. `A` is a `tiles.Access`:
one array's strides. Its batch and column may each be several axes, but its row is one stride.
"""

import triton
import triton.language as tl

from ..common import is_finite, program, put, store, strided
from ..primitives.arithmetic import clamped


@triton.jit
def _locate(index: tl.tuple, inside: tl.tuple, A: tl.constexpr) -> tl.tuple:
    """Returns the offsets and the mask of a tile, over only the axes that array `A` has."""
    offsets = tl.zeros((1, 1, 1), index[0].dtype)
    mask = tl.full((1, 1, 1), 1, tl.int1)
    if A.has_batch:
        offsets, mask = offsets + strided(index[0], A.batch), mask & inside[0]
    if A.row != 0:
        offsets, mask = offsets + index[1] * A.row, mask & inside[1]
    if A.has_column:
        offsets, mask = offsets + strided(index[2], A.column), mask & inside[2]
    return offsets, mask


@triton.jit
def _inverse_total(weights: tl.tensor, S: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns a weighted mean's 1 / sum(weights): 0 if all are 0, and NaN if they cancel.

    There are `S.size` weights, and broadcasting uses each `S.repeats` times.
    """
    index = tl.arange(0, S.block)[None, None, :]
    values = tl.load(weights + index, mask=index < S.size, other=0).to(DTYPE)
    total = tl.sum(values, 2, keep_dims=True) * S.repeats
    is_empty = tl.max((values != 0).to(tl.int32), 2, keep_dims=True) == 0
    return tl.where(is_empty, 0, 1 / tl.where(total == 0, float("nan"), total))


@triton.jit
def _read(
    array: tl.tensor, index: tl.tuple, inside: tl.tuple, A: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if array is None:  # an operand that the wanted results do not depend on
        return tl.zeros((1, 1, 1), DTYPE)
    elif A.inverse_total is not None:
        return _inverse_total(array, A.inverse_total, DTYPE)
    else:
        offsets, mask = _locate(index, inside, A)
        value = tl.load(array + offsets, mask=mask).to(DTYPE)
        return value if A.factor == 1 else value * A.factor


@triton.jit
def _write(
    array: tl.tensor,
    value: tl.tensor,
    index: tl.tuple,
    inside: tl.tuple,
    blocks: tl.tuple,
    A: tl.constexpr,
) -> None:
    """Stores a tile. Along a summed axis, each program stores one partial sum, at `blocks`."""
    row, in_rows = index[1], inside[1]
    column, in_columns = index[2], inside[2]
    if A.sums_rows:
        value, row, in_rows = tl.sum(value, 1, keep_dims=True), blocks[0], True
    if A.sums_columns:
        value, column, in_columns = tl.sum(value, 2, keep_dims=True), blocks[1], True
    if A.factor != 1:
        value *= A.factor
    if A.limit is not None:
        value = clamped(value, A.limit)
    offsets, mask = _locate((index[0], row, column), (inside[0], in_rows, in_columns), A)
    store(array + offsets + tl.zeros(value.shape, tl.int32), value, mask)


@triton.jit
def _position(corner: tl.tuple, T: tl.constexpr, IS_FULL: tl.constexpr) -> tl.tuple:
    """Returns a tile's batch, row and column indices, and whether each is in bounds."""
    batch = corner[0] + tl.arange(0, T.tile_batch)[:, None, None]
    row = corner[1] + tl.arange(0, T.tile_rows)[None, :, None]
    column = corner[2] + tl.arange(0, T.tile_columns)[None, None, :]
    in_rows, in_columns = row < T.rows, True if IS_FULL and T.peels else column < T.columns
    if T.last_columns is not None and not IS_FULL:
        in_rows &= (row < T.rows - 1) | (column < T.last_columns)
    return (batch, row, column), (batch < T.batch, in_rows, in_columns)


@triton.jit
def _tile(
    inputs: tl.tuple,
    outputs: tl.tuple,
    sums: tl.tuple,
    corner: tl.tuple,
    blocks: tl.tuple,
    FORM: tl.constexpr,
    VALUE: tl.constexpr,
    GRADIENT: tl.constexpr,
    T: tl.constexpr,
    IS_FULL: tl.constexpr,
) -> tl.tuple:
    """Computes one tile. Each output is stored, or added to the running `sums` that it returns."""
    index, inside = _position(corner, T, IS_FULL)
    operands = ()
    for i in tl.static_range(len(T.inputs)):
        operands = operands + (_read(inputs[i], index, inside, T.inputs[i], sums[0].dtype),)
    results = FORM(operands, VALUE, GRADIENT)
    for i in tl.static_range(len(T.outputs)):
        if outputs[i] is not None:
            value = tl.broadcast_to(results[i], sums[i].shape)
            if T.outputs[i].sums_rows or T.outputs[i].sums_columns:
                value = tl.where(inside[0] & inside[1] & inside[2], value, 0)
            if T.outputs[i].accumulates:
                sums = put(sums, i, sums[i] + value)
            else:
                _write(outputs[i], value, index, inside, blocks, T.outputs[i])
    return sums


@triton.jit
def apply(
    inputs: tl.tuple,
    outputs: tl.tuple,
    T: tl.constexpr,
    DTYPE: tl.constexpr,
    FORM: tl.constexpr,
    VALUE: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    """Does one program's work: `T.row_steps` tiles down, or else `T.column_steps` tiles across."""
    column_block = program(T.huge) % T.column_blocks
    row_block = program(T.huge) // T.column_blocks % T.row_blocks
    batch = program(T.huge) // T.column_blocks // T.row_blocks * T.tile_batch
    row = row_block * (T.tile_rows * T.row_steps)
    column = column_block * (T.tile_columns * T.column_steps)
    blocks = (row_block, column_block)

    zero = tl.full((T.tile_batch, T.tile_rows, T.tile_columns), 0, DTYPE)
    sums = (zero, zero, zero, zero, zero)
    for step in range(T.row_steps * T.column_steps):
        if T.row_steps > 1:
            corner = (batch, row + step * T.tile_rows, column)
        else:
            corner = (batch, row, column + step * T.tile_columns)
        # With an odd length a mask would break up every vector, so only the last tiles have one.
        if (T.peels and corner[2] + T.tile_columns <= T.columns) or (
            T.last_columns is not None and corner[1] + T.tile_rows < T.rows
        ):
            sums = _tile(inputs, outputs, sums, corner, blocks, FORM, VALUE, GRADIENT, T, True)
        else:
            sums = _tile(inputs, outputs, sums, corner, blocks, FORM, VALUE, GRADIENT, T, False)

    index, inside = _position((batch, row, column), T, False)
    for i in tl.static_range(len(T.outputs)):
        if T.outputs[i].accumulates:
            _write(outputs[i], sums[i], index, inside, blocks, T.outputs[i])


@triton.jit
def pointwise(
    in0: tl.tensor,
    in1: tl.tensor,
    in2: tl.tensor,
    in3: tl.tensor,
    in4: tl.tensor,
    in5: tl.tensor,
    out0: tl.tensor,
    out1: tl.tensor,
    out2: tl.tensor,
    out3: tl.tensor,
    out4: tl.tensor,
    T: tl.constexpr,
    DTYPE: tl.constexpr,
    FORM: tl.constexpr,
    VALUE: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    """The kernel, for up to six inputs and five outputs. Those that are not used are None."""
    inputs, outputs = (in0, in1, in2, in3, in4, in5), (out0, out1, out2, out3, out4)
    apply(inputs, outputs, T, DTYPE, FORM, VALUE, GRADIENT)


# Forms: how an op's VALUE and GRADIENT formulas make the outputs from the operands. In a
# backward pass the cotangent is the first operand.


@triton.jit
def plain(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the formula's value."""
    return (VALUE(*operands),)


@triton.jit
def each(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the operands as they are, so that one launch can sum several arrays."""
    return operands


@triton.jit
def plain_backward(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the gradient of each operand."""
    return GRADIENT(*operands)


@triton.jit
def plain_both(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the formula's value, and then the gradient of each operand."""
    return (VALUE(*operands[1:]),) + GRADIENT(*operands)


@triton.jit
def biased(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns `VALUE(x + bias)`."""
    x, bias = operands[0], operands[1]
    return (VALUE(x + bias, *operands[2:]),)


@triton.jit
def biased_backward(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the gradients of `x`, of `bias` and of any parameters."""
    g, x, bias = operands[0], operands[1], operands[2]
    gradients = GRADIENT(g, x + bias, *operands[3:])
    return (gradients[0],) + gradients


@triton.jit
def gated(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns `VALUE(gate) * up`."""
    gate, up = operands[0], operands[1]
    return (VALUE(gate, *operands[2:]) * up,)


@triton.jit
def gated_backward(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the gradients of `gate` and of `up`."""
    g, gate, up = operands[0], operands[1], operands[2]
    return GRADIENT(g * up, gate, *operands[3:])[0], g * VALUE(gate, *operands[3:])


@triton.jit
def _unless_cancelled(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    return tl.where((weight == 0) & ~is_finite(value), 0, value)


@triton.jit
def weighted(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns `weight * VALUE(first, second)`. A weight of 0 cancels inf and NaN."""
    first, second, weight = operands[0], operands[1], operands[2]
    return (weight * _unless_cancelled(weight, VALUE(first, second, *operands[3:])),)


@triton.jit
def weighted_backward(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the gradients of `first`, `second`, `weight` and any parameters."""
    g, first, second, weight = operands[0], operands[1], operands[2], operands[3]
    slopes = GRADIENT(g * weight, first, second, *operands[4:])
    by_weight = g * _unless_cancelled(weight, VALUE(first, second, *operands[4:]))
    gradients = ()
    for i in tl.static_range(len(slopes)):
        gradients = gradients + (tl.where(weight == 0, 0, slopes[i]),)
    return gradients[:2] + (by_weight,) + gradients[2:]


@triton.jit
def weighted_both(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the result of `weighted`, and then its gradients."""
    return weighted(operands[1:], VALUE, GRADIENT) + weighted_backward(operands, VALUE, GRADIENT)


@triton.jit
def _as_weighted(operands: tl.tuple, WEIGHT: tl.constexpr) -> tl.tuple:
    """Replaces two operands, the weight and 1 over the total weight, by their product."""
    weight, inverse_total = operands[WEIGHT], operands[WEIGHT + 1]
    return (
        operands[:WEIGHT]
        + (weight * _unless_cancelled(weight, inverse_total),)
        + operands[WEIGHT + 2 :]
    )


@triton.jit
def averaged(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns a weighted mean's term: `weighted`, with each weight divided by the total weight."""
    return weighted(_as_weighted(operands, 2), VALUE, GRADIENT)


@triton.jit
def averaged_backward(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the gradients of `first`, `second`, `weight`, `inverse_total` and any parameters."""
    weight, inverse_total = operands[3], operands[4]
    found = weighted_backward(_as_weighted(operands, 3), VALUE, GRADIENT)
    return (
        found[:2]
        + (found[2] * _unless_cancelled(weight, inverse_total), found[2] * weight)
        + found[3:]
    )


@triton.jit
def averaged_both(operands: tl.tuple, VALUE: tl.constexpr, GRADIENT: tl.constexpr) -> tl.tuple:
    """Returns the result of `averaged`, and then the gradients of `first` and `second`.

    The values after those are not used.
    """
    return weighted_both(_as_weighted(operands, 3), VALUE, GRADIENT)
