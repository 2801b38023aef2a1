"""Pooling with small windows, unrolled.

Each worker owns a run of neighbouring windows in each of a few rows. It loads the strip of input
that they cover as a tuple of columns, so windows share loads and every position is known at compile
time. With channels last a column is a vector of channels. With one channel the strip is loaded in
vectors along the width, which are taken apart in registers. `S` is a `strip_plans.Strips`.

A worker is one row of a program's tile. `windows.py` explains `P` and places, and
`sliding.py` explains items.
"""

import triton
import triton.language as tl

from ..common import store, widen
from .sliding import slide
from .windows import (
    bounded_program,
    cell_and_inner,
    divisor,
    first_place,
    inside,
    scaled,
    share,
    store_result,
    unravel,
    workers,
)


@triton.jit
def _columns(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """Splits a tile [workers, COUNT] into a tuple of COUNT columns [workers, 1]."""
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
def _corner(worker: tl.tuple, SIZES: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """The offsets of a worker's (image, layer, row, column, channels) in an array of `SIZES`."""
    image, d, h, w, channel = worker
    position = ((image * SIZES[0] + d) * SIZES[1] + h) * SIZES[2] + w
    return position if P.channels == 1 else position * P.channels + channel


@triton.jit
def _near(
    worker: tl.tuple,
    SHIFT: tl.constexpr,
    VECTOR: tl.constexpr,
    SIZES: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Returns how far VECTOR columns at SHIFT lie from a worker's corner, and whether they exist.

    The distance is constant, so added to the corner's pointers it is part of the instruction.
    """
    image, d, h, w, _ = worker
    distance = ((SHIFT[0] * SIZES[1] + SHIFT[1]) * SIZES[2] + SHIFT[2]) * P.channels
    column = w + SHIFT[2]
    if VECTOR > 1:
        distance += tl.arange(0, VECTOR)[None, :]
        column += tl.arange(0, VECTOR)[None, :]
    exists = (image < P.batch) & inside(d + SHIFT[0], SIZES[0]) & inside(h + SHIFT[1], SIZES[1])
    return distance, exists & (column >= 0) & (column < SIZES[2])


@triton.jit
def _load_strip(
    array: tl.tensor,
    worker: tl.tuple,
    SHIFT: tl.constexpr,
    COUNT: tl.constexpr,
    SIZES: tl.constexpr,
    FILL: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Loads COUNT columns from SHIFT on, as a tuple. The compiler drops the unused loads."""
    VECTOR: tl.constexpr = S.load_vector
    corner = array + _corner(worker, SIZES, P)
    strip = ()
    for first in tl.static_range(SHIFT[2] // VECTOR * VECTOR, SHIFT[2] + COUNT, VECTOR):
        distance, mask = _near(worker, (SHIFT[0], SHIFT[1], first), VECTOR, SIZES, P)
        columns = _columns(tl.load(corner + distance, mask=mask, other=FILL), VECTOR)
        for i in tl.static_range(VECTOR):
            if first + i >= SHIFT[2]:
                strip = strip + (columns[i],)
    return strip


@triton.jit
def _pool_row(
    x: tl.tensor,
    inner_places: tl.tensor,
    worker: tl.tuple,
    SHIFT: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Pools one row of the input along the width. Returns an item for each window of a run."""
    W: tl.constexpr = P.width
    COUNT: tl.constexpr = (S.run - 1) * W.stride + W.span
    values = _load_strip(x, worker, SHIFT, COUNT, P.sizes, P.identity, S, P)
    if inner_places is not None:
        inner = _load_strip(inner_places, worker, SHIFT, COUNT, P.sizes, 0, S, P)
    items = ()
    for i in tl.static_range(COUNT):
        if inner_places is not None:
            item = (values[i], inner[i].to(tl.int32), worker[3] + i < W.before)
        else:
            value = values[i] if P.is_max else widen(values[i])
            if P.divides_inputs:
                value *= share(
                    worker[1] + SHIFT[0], worker[2] + SHIFT[1], worker[3] + SHIFT[2] + i, P
                )
            item = (value, tl.zeros(value.shape, tl.int32), tl.zeros((1, 1), tl.int1))
        items = items + (item,)
    return slide(items, S.run, P.inner_cells, W, P.is_max)


@triton.jit
def _slide_across(
    groups: tl.tuple, COUNT: tl.constexpr, WEIGHT: tl.constexpr, A: tl.constexpr, P: tl.constexpr
) -> tl.tuple:
    """Pools across groups, such as rows: the j-th items of all the groups are pooled together.

    Returns COUNT groups, one after another in one tuple.
    """
    slid, results = (), ()
    for j in tl.static_range(len(groups[0])):
        items = ()
        for i in tl.static_range(len(groups)):
            items = items + (groups[i][j],)
        slid = slid + (slide(items, COUNT, WEIGHT, A, P.is_max),)
    for i in tl.static_range(COUNT):
        for j in tl.static_range(len(slid)):
            results = results + (slid[j][i],)
    return results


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
    """Pools each row along the width, then those results down the height, then in depth."""
    D: tl.constexpr = P.depth
    H: tl.constexpr = P.height
    W: tl.constexpr = P.width
    item, channel = workers(bounded_program(S.programs, P) * S.workers, S.workers, S.vector, P)
    image, od, band, run = unravel(item, D.out, S.bands, S.runs)
    oh, ow = band * S.rows, run * S.run
    worker = (image, od * D.stride, oh * H.stride, ow * W.stride, channel)

    layers = ()
    for d in tl.static_range(tl.constexpr(-D.before), tl.constexpr(D.span - D.before)):
        rows = ()
        for h in tl.static_range(
            tl.constexpr(-H.before), tl.constexpr((S.rows - 1) * H.stride + H.span - H.before)
        ):
            rows = rows + (
                _pool_row(x, inner_places, worker, (d, h, tl.constexpr(-W.before)), S, P),
            )
        layers = layers + (_slide_across(rows, S.rows, W.window, H, P),)
    pooled = _slide_across(layers, 1, H.window * W.window, D, P)

    results, winners = (), ()
    for i in tl.static_range(len(pooled)):
        result, winner, _ = pooled[i]
        row, column = oh + i // S.run, ow + i % S.run
        if not P.is_max and not P.divides_inputs:
            result *= 1.0 / divisor(od, row, column, P)
        if P.is_max and inner_places is None:
            # Padding leads only if it ties with every cell, and then the first with data wins.
            winner = tl.maximum(winner, first_place(od, row, column, P))
        results, winners = results + (widen(result),), winners + (winner,)

    worker = (image, od, oh, ow, channel)
    corner = _corner(worker, P.outs, P)
    if blend is not None:
        blend += corner
    for i in tl.static_range(0, len(results), tl.constexpr(S.store_vector)):
        distance, mask = _near(worker, (0, i // S.run, i % S.run), S.store_vector, P.outs, P)
        store_result(y + corner, blend, distance, _tile(results, i, S.store_vector, 1), mask, P)
        if places is not None:
            store(places + corner + distance, _tile(winners, i, S.store_vector, 1), mask)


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
    worker: tl.tuple,
    BEYOND: tl.constexpr,
    K: tl.constexpr,
    S: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Adds to a strip's gradients the cotangents of the windows whose row K the strip lies in.

    Such windows would start BEYOND = (layers, rows) of input after the worker's first window. If
    the strides put none there, nothing is added.
    """
    if BEYOND[0] % P.depth.stride == 0 and BEYOND[1] % P.height.stride == 0:
        W: tl.constexpr = P.width
        FIRST: tl.constexpr = -((W.span - 1 - W.before) // W.stride)
        COUNT: tl.constexpr = (S.run * W.stride - 1 + W.before) // W.stride + 1 - FIRST
        DEEP: tl.constexpr = BEYOND[0] // P.depth.stride
        DOWN: tl.constexpr = BEYOND[1] // P.height.stride
        cotangents = _load_strip(dy, worker, (DEEP, DOWN, FIRST), COUNT, P.outs, 0, S, P)
        if P.is_max:
            winners = _load_strip(places, worker, (DEEP, DOWN, FIRST), COUNT, P.outs, 0, S, P)
        windows = ()
        for o in tl.static_range(COUNT):
            cotangent = widen(cotangents[o])
            if P.is_max:
                cell, inner = cell_and_inner(winners[o].to(tl.int32), P)
                windows = windows + ((cotangent, cell, inner),)
            else:
                cotangent *= share(worker[1] + DEEP, worker[2] + DOWN, worker[3] + FIRST + o, P)
                windows = windows + ((cotangent, 0, 0),)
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
        strip = added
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
    """Writes `dx`: each input gathers the cotangents of the windows that cover it.

    A worker owns a box of inputs, which is `S.rows` strides tall and `S.run` strides wide.
    """
    D: tl.constexpr = P.depth
    H: tl.constexpr = P.height
    TALL: tl.constexpr = S.rows * H.stride
    WIDE: tl.constexpr = S.run * P.width.stride
    item, channel = workers(bounded_program(S.programs, P) * S.workers, S.workers, S.vector, P)
    image, layer, band, run = unravel(item, D.strides_in_size, S.bands, S.runs)
    zeros = tl.full((S.workers, S.vector), 0, tl.int32)

    # All loads come before the first store, so that the compiler can merge the repeated ones.
    sums, inners = (), ()
    for phase in tl.static_range(tl.constexpr(D.stride * TALL)):
        strip = ()
        for _ in tl.static_range(WIDE):
            strip = strip + ((widen(zeros.to(dy.dtype.element_ty)), zeros),)
        for k in tl.static_range(tl.constexpr(D.window * H.window)):
            strip = _add_row(
                strip,
                dy,
                places,
                (image, layer, band * S.rows, run * S.run, channel),
                (
                    phase // TALL + D.before - k // H.window * D.dilation,
                    phase % TALL + H.before - k % H.window * H.dilation,
                ),
                k,
                S,
                P,
            )
        for i in tl.static_range(WIDE):
            sums, inners = sums + (strip[i][0],), inners + (strip[i][1],)

    worker = (image, layer * D.stride, band * TALL, run * WIDE, channel)
    corner = _corner(worker, P.sizes, P)
    for i in tl.static_range(0, len(sums), tl.constexpr(S.store_vector)):
        distance, mask = _near(
            worker, (i // WIDE // TALL, i // WIDE % TALL, i % WIDE), S.store_vector, P.sizes, P
        )
        store(dx + corner + distance, scaled(_tile(sums, i, S.store_vector, 1), P), mask)
        if inner_places is not None:
            store(inner_places + corner + distance, _tile(inners, i, S.store_vector, 1), mask)
