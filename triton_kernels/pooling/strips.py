"""Pooling with small windows, unrolled.

Each lane owns a run of neighbouring windows in each of a few rows. It loads the strip of input that
they cover as a tuple of columns, so windows share loads and every position is known at compile
time. With channels last a column is a vector of channels. With one channel the strip is loaded in
vectors along the width, which are taken apart in registers. `S` is a `strip_plans.Strips`.
"""

import triton
import triton.language as tl

from ..common import maximum, program, store, widen
from .windows import divisor, first_place, inside, lanes, scaled, share, store_result, unravel


@triton.jit
def _columns(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """[lanes, COUNT] to COUNT of [lanes, 1]."""
    if COUNT == 1:
        return (tile,)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], COUNT // 2, 2)))
        evens, odds = _columns(even, COUNT // 2), _columns(odd, COUNT // 2)
        columns = ()
        for i in tl.static_range(len(evens)):
            columns = columns + (evens[i], odds[i])
        return columns


@triton.jit
def _tile(
    columns: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """The inverse of `_columns`, for COUNT columns that lie STEP apart."""
    if COUNT == 1:
        return columns[FIRST]
    else:
        even = _tile(columns, FIRST, COUNT // 2, 2 * STEP)
        odd = _tile(columns, FIRST + STEP, COUNT // 2, 2 * STEP)
        return tl.reshape(tl.join(even, odd), (even.shape[0], COUNT))


@triton.jit
def _address(
    row: tl.tuple, column: tl.tensor, WIDTH: tl.constexpr, VECTOR: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of VECTOR columns. `row` is (row number, whether it exists, channels)."""
    number, exists, channel = row
    if VECTOR > 1:
        column = column + tl.arange(0, VECTOR)[None, :]
    mask = exists & (column >= 0) & (column < WIDTH)
    if P.channels == 1:
        return number * WIDTH + column, mask
    else:
        return (number * WIDTH + column) * P.channels + channel, mask


@triton.jit
def _load_strip(
    array: tl.tensor,
    row: tl.tuple,
    origin: tl.tensor,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
    FILL: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Columns `origin + FIRST` to `origin + LAST`. The compiler drops the loads of unused ones."""
    strip = ()
    for v in tl.static_range(FIRST // VECTOR, LAST // VECTOR + 1):
        offsets, mask = _address(row, origin + v * VECTOR, WIDTH, VECTOR, P)
        columns = _columns(tl.load(array + offsets, mask=mask, other=FILL), VECTOR)
        for i in tl.static_range(VECTOR):
            if v * VECTOR + i >= FIRST:
                strip = strip + (columns[i],)
    return strip


@triton.jit
def _maximum(cells: tl.tuple) -> tl.tensor:
    """It is found before its place, so that half precision stays packed."""
    best = cells[0]
    for k in tl.static_range(1, len(cells)):
        best = maximum(best, cells[k]).to(best.dtype)
    return best


@triton.jit
def _place(best: tl.tensor, cells: tl.tuple, first: tl.tensor) -> tl.tensor:
    """The first place of the maximum. `first` is that of the first cell with data."""
    place = tl.full(best.shape, len(cells) - 1, tl.int32)
    for k in tl.static_range(len(cells) - 2, -1, -1):
        place = tl.where((cells[k] == best) | (cells[k] != cells[k]), k, place)
    # Padding can only lead where it ties with every cell, and then the first with data wins.
    return tl.maximum(place, first)


@triton.jit
def _whole_place(place: tl.tensor, inner_places: tl.tuple, P: tl.constexpr) -> tl.tensor:
    inner = inner_places[0].to(tl.int32)
    for k in tl.static_range(1, len(inner_places)):
        inner = tl.where(place == k, inner_places[k].to(tl.int32), inner)
    return place * P.inner_cells + inner


@triton.jit
def _windows(
    array: tl.tensor,
    lane: tl.tuple,
    ROW: tl.constexpr,
    FILL: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The cells of each window in one of a lane's rows."""
    image, od, band, run, channel = lane
    D: tl.constexpr = P.depth
    H: tl.constexpr = P.height
    W: tl.constexpr = P.width
    strips = ()
    for k in tl.static_range(tl.constexpr(D.window * H.window)):
        d = od * D.stride + (k // H.window * D.dilation - D.before)
        h = band * (S.rows * H.stride) + (ROW * H.stride + k % H.window * H.dilation - H.before)
        exists = (image < P.batch) & inside(d, D.size) & inside(h, H.size)
        strip = _load_strip(
            array,
            ((image * D.size + d) * H.size + h, exists, channel),
            run * (S.run * W.stride),
            -W.before,
            (S.run - 1) * W.stride + W.span - 1 - W.before,
            W.size,
            S.load_vector,
            FILL,
            P,
        )
        strips = strips + (strip,)
    windows = ()
    for r in tl.static_range(tl.constexpr(S.run)):
        cells = ()
        for k in tl.static_range(tl.constexpr(P.cells)):
            cells = cells + (strips[k // W.window][r * W.stride + k % W.window * W.dilation],)
        windows = windows + (cells,)
    return windows


@triton.jit
def pool_strips_forward(
    x: tl.tensor,
    inner_places: tl.tensor,
    blend: tl.tensor,
    y: tl.tensor,
    places: tl.tensor,
    P: tl.constexpr,
    S: tl.constexpr,
) -> None:
    item, channel = lanes(program(P.huge) * S.lanes, S.lanes, S.vector, P)
    image, od, band, run = unravel(item, P.depth.out, S.bands, S.runs)
    lane = (image, od, band, run, channel)

    # All loads come before the first store, so that the compiler can merge the repeated ones.
    results, winners = (), ()
    for i in tl.static_range(tl.constexpr(S.rows)):
        windows = _windows(x, lane, i, P.identity, S, P)
        if inner_places is not None:
            inner = _windows(inner_places, lane, i, 0, S, P)
        for r in tl.static_range(tl.constexpr(S.run)):
            oh, ow = band * S.rows + i, run * S.run + r
            if P.is_max:
                result = _maximum(windows[r])
                winner = _place(result, windows[r], first_place(od, oh, ow, P))
                if inner_places is not None:
                    winner = _whole_place(winner, inner[r], P)
                winners = winners + (winner,)
            else:
                result = widen(windows[r][0])
                for k in tl.static_range(1, tl.constexpr(P.cells)):
                    result += widen(windows[r][k])
                result *= 1.0 / divisor(od, oh, ow, P)
            results = results + (widen(result),)

    for i in tl.static_range(0, tl.constexpr(S.rows * S.run), tl.constexpr(S.store_vector)):
        oh = band * S.rows + i // S.run
        exists = (image < P.batch) & (oh < P.height.out)
        row = ((image * P.depth.out + od) * P.height.out + oh, exists, channel)
        offsets, mask = _address(row, run * S.run + i % S.run, P.width.out, S.store_vector, P)
        store_result(y, blend, offsets, _tile(results, i, S.store_vector, 1), mask, P)
        if places is not None:
            store(places + offsets, _tile(winners, i, S.store_vector, 1), mask)


@triton.jit
def _add_cell(
    found: tl.tuple, windows: tl.tuple, SHIFT: tl.constexpr, PLACE: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """Adds to an input's (gradient, inner place) from a window, if one starts at this shift."""
    if SHIFT % P.width.stride == 0:
        cotangent, winner, inner = windows[SHIFT // P.width.stride]
        if P.is_max:
            won = winner == PLACE
            found = (tl.where(won, found[0] + cotangent, found[0]), tl.where(won, inner, found[1]))
        else:
            found = (found[0] + cotangent, found[1])
    return found


@triton.jit
def _add_row(
    strip: tl.tuple,
    dy: tl.tensor,
    places: tl.tensor,
    position: tl.tuple,
    K: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Adds what a strip of inputs gets from the row of windows in whose row K they lie."""
    image, od, oh, run, channel = position
    W: tl.constexpr = P.width
    FIRST: tl.constexpr = -((W.span - 1 - W.before) // W.stride)
    LAST: tl.constexpr = (S.run * W.stride - 1 + W.before) // W.stride
    exists = (image < P.batch) & inside(od, P.depth.out) & inside(oh, P.height.out)
    row = ((image * P.depth.out + od) * P.height.out + oh, exists, channel)
    cotangents = _load_strip(dy, row, run * S.run, FIRST, LAST, W.out, S.load_vector, 0, P)
    if P.is_max:
        winners = _load_strip(places, row, run * S.run, FIRST, LAST, W.out, S.load_vector, 0, P)
    windows = ()
    for o in tl.static_range(LAST + 1 - FIRST):
        cotangent = widen(cotangents[o])
        if P.is_max:
            winner = winners[o].to(tl.int32)
            windows = windows + ((cotangent, winner // P.inner_cells, winner % P.inner_cells),)
        else:
            windows = windows + ((cotangent * share(od, oh, run * S.run + FIRST + o, P), 0, 0),)
    added = ()
    for i in tl.static_range(len(strip)):
        found = strip[i]
        for kw in tl.static_range(tl.constexpr(W.window)):
            found = _add_cell(
                found,
                windows,
                i + W.before - kw * W.dilation - FIRST * W.stride,
                K * W.window + kw,
                P,
            )
        added = added + (found,)
    return added


@triton.jit
def _add_phase(
    strip: tl.tuple,
    dy: tl.tensor,
    places: tl.tensor,
    box: tl.tuple,
    SHIFT_D: tl.constexpr,
    SHIFT_H: tl.constexpr,
    K: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Calls `_add_row` if a window starts at this shift from the box's corner."""
    if SHIFT_D % P.depth.stride == 0 and SHIFT_H % P.height.stride == 0:
        image, layer, band, run, channel = box
        od, oh = layer + SHIFT_D // P.depth.stride, band * S.rows + SHIFT_H // P.height.stride
        strip = _add_row(strip, dy, places, (image, od, oh, run, channel), K, S, P)
    return strip


@triton.jit
def pool_strips_backward(
    dy: tl.tensor,
    places: tl.tensor,
    dx: tl.tensor,
    inner_places: tl.tensor,
    P: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """A lane owns a box of inputs, which is as many strides large as it has windows in forward."""
    D: tl.constexpr = P.depth
    H: tl.constexpr = P.height
    TALL: tl.constexpr = S.rows * H.stride
    WIDE: tl.constexpr = S.run * P.width.stride
    item, channel = lanes(program(P.huge) * S.lanes, S.lanes, S.vector, P)
    image, layer, band, run = unravel(item, D.strides_in_size, S.bands, S.runs)
    zeros = tl.zeros((S.lanes, S.vector), tl.int32)

    # All loads come before the first store, so that the compiler can merge the repeated ones.
    sums, inners = (), ()
    for phase in tl.static_range(D.stride * TALL):
        strip = ()
        for _ in tl.static_range(WIDE):
            strip = strip + ((widen(zeros.to(dy.dtype.element_ty)), zeros),)
        for k in tl.static_range(tl.constexpr(D.window * H.window)):
            strip = _add_phase(
                strip,
                dy,
                places,
                (image, layer, band, run, channel),
                phase // TALL + D.before - k // H.window * D.dilation,
                phase % TALL + H.before - k % H.window * H.dilation,
                k,
                S,
                P,
            )
        for i in tl.static_range(WIDE):
            sums, inners = sums + (strip[i][0],), inners + (strip[i][1],)

    for i in tl.static_range(0, len(sums), tl.constexpr(S.store_vector)):
        d, h = layer * D.stride + i // WIDE // TALL, band * TALL + i // WIDE % TALL
        exists = (image < P.batch) & (d < D.size) & (h < H.size)
        row = ((image * D.size + d) * H.size + h, exists, channel)
        offsets, mask = _address(row, run * WIDE + i % WIDE, P.width.size, S.store_vector, P)
        store(dx + offsets, scaled(_tile(sums, i, S.store_vector, 1), P), mask)
        if inner_places is not None:
            store(inner_places + offsets, _tile(inners, i, S.store_vector, 1), mask)
