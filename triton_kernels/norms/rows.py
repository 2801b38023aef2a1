"""The forward and backward kernels of RMS norm and layer norm.

`R` is a `norms.row_plans.RowNormPlan`. Rows are cut into spans as in the row engine, and
`formulas.py` defines a row's drift and stretch.

A program holds `R.parts` blocks of each of its rows, so that a width need not be a power of two.
In the mode "resident" that is the whole row. Longer or split rows take two launches: "gather"
writes the sums of each chunk, and "emit" is given those of the row.

A backward program walks down many rows, and keeps its columns' sums for the parameters' gradients.
A walk is the rows that one program takes. They lie in one example, and so share their parameters.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import program, put, strided
from ..rows.formulas import row_sum
from ..rows.kernel import Span, cut
from .formulas import (
    estimated_mean,
    factors,
    inverse_deviation,
    mean_of_exact_sum,
    read,
    row_start,
    sums_exactly,
    write,
)


class _Walk(NamedTuple):
    """Which walk a program takes, and which chunk of its rows."""

    number: tl.tensor  # among all walks
    example: tl.tensor
    own: tl.tensor  # its number among its example's walks
    chunk: tl.tensor


@triton.jit
def _walk(R: tl.constexpr) -> _Walk:
    number, chunk = program(R.huge) // R.chunks, program(R.huge) % R.chunks
    if R.examples.count == 1:
        return _Walk(number, number * 0, number, chunk)
    else:
        return _Walk(number, number // R.partial_sums, number % R.partial_sums, chunk)


@triton.jit
def _places(walk: _Walk, step: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Returns the rows of one step of a walk, as [rows, 1] places in their example.

    Rows of odd length are dealt out so that those of a walk have their bodies in the same columns.
    """
    tile = walk.own // R.alignment * R.steps + step
    in_turn = tile * R.tile_rows + tl.arange(0, R.tile_rows)[:, None]
    return in_turn * R.alignment + walk.own % R.alignment


@triton.jit
def _rows(walk: _Walk, place: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Returns the array's rows at places in an example. Past its end, they are past the array's."""
    if R.examples.count == 1:
        return place
    else:
        row = strided(walk.example, R.first_row) + strided(place, R.later_row)
        return tl.where(place < R.example_rows, row, R.rows)


@triton.jit
def _spans(row: tl.tensor, chunk: tl.tensor, R: tl.constexpr) -> tl.tuple:
    """Returns the spans of a chunk: its blocks, and then in a row of odd length the edges."""
    spans = ()
    for i in tl.static_range(tl.constexpr(R.parts)):
        spans = spans + (cut(row, chunk * R.parts + i, R).spans[0],)
    if R.alignment > 1:
        spans = spans + (cut(row, chunk, R).spans[1],)
    return spans


@triton.jit
def _columns(walk: _Walk, R: tl.constexpr) -> tl.tuple:
    """Returns the spans of one row whose columns are those of every row of the walk."""
    place = tl.full((1, 1), 0, walk.own.dtype) + walk.own % R.alignment
    return _spans(_rows(walk, place, R), walk.chunk, R)


@triton.jit
def _total(terms: tl.tuple, R: tl.constexpr) -> tl.tensor:
    """Returns each row's sum of `terms`, which has one array for each span."""
    body = terms[0]
    for i in tl.static_range(1, tl.constexpr(R.parts)):
        body += terms[i]
    total = row_sum(body)
    if R.alignment > 1:
        total += row_sum(terms[len(terms) - 1])
    return total


@triton.jit
def _input(
    x: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    row: tl.tensor,
    span: Span,
    R: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    value = read(x, span.offsets, span.mask, DTYPE)
    if residual is not None:  # the sum is normalised as it is stored
        if R.residual_rows is None:
            offsets = span.offsets
        else:
            offsets = strided(row, R.residual_rows) + span.column
        value += read(residual, offsets, span.mask, DTYPE)
        value = value.to(total.dtype.element_ty).to(DTYPE)
    return value


@triton.jit
def _mean(
    values: tl.tuple, spans: tl.tuple, count: tl.tensor, STORED: tl.constexpr, R: tl.constexpr
) -> tl.tensor:
    """Each row's mean, of values that were widened from the dtype `STORED`."""
    if sums_exactly(STORED, R.parts * R.block + 2 * (R.alignment - 1)):
        return mean_of_exact_sum(_total(values, R), count)
    else:
        estimate, distances = estimated_mean(_total(values, R), count), ()
        for i in tl.static_range(len(spans)):
            distances = distances + (tl.where(spans[i].mask, values[i] - estimate, 0),)
        return estimate + _total(distances, R) / count


@triton.jit
def norm_rows(
    x: tl.tensor,
    residual: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    inverse: tl.tensor,
    counts: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    R: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Writes `y`, each row's `mean` and `inverse` deviation, and `total = x + residual`.

    The mode "gather" writes each chunk's `counts`, `means` and `squares` in place of the first
    three, and "emit" is given `mean` and `inverse`. An absent array is None.
    """
    walk = _walk(R)
    row, chunk = _rows(walk, _places(walk, 0, R), R), walk.chunk
    live, spans = row < R.rows, _spans(row, chunk, R)
    values = [_input(x, residual, total, row, span, R, DTYPE) for span in spans]
    for i in tl.static_range(len(spans)):
        write(total, spans[i].offsets, values[i], spans[i].mask)

    if R.mode == "emit":
        centre, spread = read(mean, row, live, DTYPE), read(inverse, row, live, DTYPE)
    else:
        if R.mode == "gather":
            count = _total([span.mask.to(DTYPE) for span in spans], R)
        else:
            count = tl.full((1, 1), R.length, DTYPE)
        centre = tl.full((R.tile_rows, 1), 0, DTYPE)
        if R.norm.is_centred:
            source = x if total is None else total
            centre = _mean(values, spans, tl.maximum(count, 1), source.dtype.element_ty, R)
        terms = ()
        for i in tl.static_range(len(spans)):
            apart = values[i]
            if R.norm.is_centred:
                apart = tl.where(spans[i].mask, apart - centre, 0)
            terms = terms + (apart * apart,)
        square_sum = _total(terms, R)
        spread = inverse_deviation(square_sum / count, R.norm)
        write(counts, row * R.chunks + chunk, count, live)
        write(means, row * R.chunks + chunk, centre, live)
        write(squares, row * R.chunks + chunk, square_sum, live)
        write(mean, row, centre, live)
        write(inverse, row, spread, live)

    if R.mode != "gather":
        if scale is not None:
            scale += row_start(walk.example, R.examples.scale)
        if bias is not None:
            bias += row_start(walk.example, R.examples.bias)
        columns = _columns(walk, R)
        for i in tl.static_range(len(spans)):
            feature, is_feature = columns[i].column, columns[i].mask
            value = (
                (values[i] - centre) * spread * factors(scale, feature, is_feature, R.norm, DTYPE)
            )
            if bias is not None:
                value += read(bias, feature, is_feature, DTYPE)
            write(y, spans[i].offsets, value, spans[i].mask)


class _Piece(NamedTuple):
    """One span's normalised values and cotangent, in float32 or wider."""

    normed: tl.tensor
    dy: tl.tensor


@triton.jit
def _stored(x: tl.tensor, dy: tl.tensor, span: Span, EVICT: tl.constexpr) -> tl.tuple:
    value = tl.load(x + span.offsets, mask=span.mask, other=0, eviction_policy=EVICT)
    return value, tl.load(dy + span.offsets, mask=span.mask, other=0, eviction_policy=EVICT)


@triton.jit
def _piece(stored: tl.tuple, centre: tl.tensor, spread: tl.tensor) -> _Piece:
    return _Piece((stored[0].to(spread.dtype) - centre) * spread, stored[1].to(spread.dtype))


@triton.jit
def _all_factors(
    scale: tl.tensor, columns: tl.tuple, R: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    return [factors(scale, span.column, span.mask, R.norm, DTYPE) for span in columns]


@triton.jit
def _streamed_sums(
    x: tl.tensor,
    dy: tl.tensor,
    scale: tl.tensor,
    spans: tl.tuple,
    centre: tl.tensor,
    spread: tl.tensor,
    R: tl.constexpr,
) -> tl.tuple:
    """Returns `sum(dy * scale)` and `sum(dy * scale * normed)` for each row, keeping no block.

    The first is 0 for RMS norm.
    """
    slopes, products = (), ()
    for i in tl.static_range(len(spans)):
        if R.parts > 4 and i == R.parts // 2:
            tl.debug_barrier()  # keeps the compiler from loading both halves at once
        span = spans[i]
        piece = _piece(_stored(x, dy, span, ""), centre, spread)
        slope = piece.dy * factors(scale, span.column, span.mask, R.norm, spread.dtype)
        slopes, products = slopes + (slope,), products + (slope * piece.normed,)
    return _total(slopes, R) if R.norm.is_centred else tl.zeros_like(spread), _total(products, R)


@triton.jit
def norm_rows_backward(
    x: tl.tensor,
    scale: tl.tensor,
    mean: tl.tensor,
    inverse: tl.tensor,
    dy: tl.tensor,
    d_total: tl.tensor,
    drift: tl.tensor,
    stretch: tl.tensor,
    drifts: tl.tensor,
    stretches: tl.tensor,
    dx: tl.tensor,
    d_residual: tl.tensor,
    d_scales: tl.tensor,
    d_biases: tl.tensor,
    R: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Writes `dx`, and each walk's sums of the parameters' gradients in `d_scales` and `d_biases`.

    `x` is what was normalised. The mode "gather" writes only each chunk's `drifts` and `stretches`,
    and "emit" is given each row's means of them. With `R.rereads`, only the columns' sums stay in
    registers.
    """
    walk = _walk(R)
    columns, chunk = _columns(walk, R), walk.chunk
    if scale is not None:
        scale += row_start(walk.example, R.examples.scale)
    by_scale = ()
    for i in tl.static_range(len(columns)):
        by_scale = by_scale + (tl.full((R.tile_rows, columns[i].mask.shape[1]), 0, DTYPE),)
    by_bias = by_scale
    if R.holds_scale:
        held = _all_factors(scale, columns, R, DTYPE)

    for step in tl.range(R.steps, num_stages=R.stages):
        place = _places(walk, step, R)
        row = _rows(walk, place, R)
        live, spans = row < R.rows, _spans(row, chunk, R)
        # Rows past the end have no cotangent, and add 0. Another example's statistics may be NaN.
        known = _rows(walk, tl.minimum(place, R.example_rows - 1), R)
        spread = tl.load(inverse + known)
        centre = tl.zeros_like(spread) if mean is None else tl.load(mean + known)
        stored = [_stored(x, dy, span, "") for span in spans]
        slopes = [tl.zeros(span.mask.shape, DTYPE) for span in spans]
        row_drift, row_stretch = tl.zeros_like(spread), tl.zeros_like(spread)

        if R.rereads:
            row_drift, row_stretch = _streamed_sums(x, dy, scale, spans, centre, spread, R)
        # In a branch the scale is not loaded ahead, and x is not kept wide for what follows.
        elif R.holds_scale or walk.own // R.alignment * R.steps + step < R.rows:
            gains = held if R.holds_scale else _all_factors(scale, spans, R, DTYPE)
            products = ()
            for i in tl.static_range(len(spans)):
                early = _piece(stored[i], centre, spread)
                slopes = put(slopes, i, early.dy * gains[i])
                products = products + (slopes[i] * early.normed,)
                by_scale = put(by_scale, i, by_scale[i] + early.dy * early.normed)
                by_bias = put(by_bias, i, by_bias[i] + early.dy)
            row_stretch = _total(products, R)
            if R.norm.is_centred:
                row_drift = _total(slopes, R)

        if R.mode == "emit":
            row_drift, row_stretch = read(drift, row, live, DTYPE), read(stretch, row, live, DTYPE)
        else:
            write(drifts, row * R.chunks + chunk, row_drift, live)
            write(stretches, row * R.chunks + chunk, row_stretch, live)
            row_drift, row_stretch = row_drift / R.length, row_stretch / R.length

        if R.mode != "gather":
            for i in tl.static_range(len(spans)):
                piece, slope, span = _piece(stored[i], centre, spread), slopes[i], spans[i]
                if R.rereads:
                    tl.debug_barrier()  # keeps the compiler from holding every block at once
                    piece = _piece(_stored(x, dy, span, "evict_first"), centre, spread)
                    slope = piece.dy * factors(scale, span.column, span.mask, R.norm, DTYPE)
                    by_scale = put(by_scale, i, by_scale[i] + piece.dy * piece.normed)
                    by_bias = put(by_bias, i, by_bias[i] + piece.dy)
                value = (slope - row_drift - piece.normed * row_stretch) * spread
                if d_total is not None:
                    value += read(d_total, span.offsets, span.mask, DTYPE)
                write(dx, span.offsets, value, span.mask)
                write(d_residual, span.offsets, value, span.mask)

    for i in tl.static_range(len(columns)):
        offsets, mask = walk.number * R.length + columns[i].column, columns[i].mask
        write(d_scales, offsets, tl.sum(by_scale[i], 0, keep_dims=True), mask)
        write(d_biases, offsets, tl.sum(by_bias[i], 0, keep_dims=True), mask)
