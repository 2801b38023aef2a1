"""Pooling with large or adaptive windows, in loops whose code does not grow with the window.

Forward loops over the cells of each window, and backward over the windows that hold each input. A
worker is one row of a program's tile. `L` is a `loop_plans.Forward` or a
`loop_plans.Backward`. `windows.py` explains `P`, `A` and places.
"""

import triton
import triton.language as tl

from ..common import beats, store, widen
from .windows import (
    bounded_program,
    cell_and_inner,
    divisor,
    first_place,
    inside,
    length,
    scaled,
    share,
    start,
    store_result,
    unravel,
    workers,
)


@triton.jit
def _cell(o: tl.tensor, k: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """The input position of window `o`'s cell `k`, and whether it holds data."""
    if A.is_global:
        return k, k < A.size
    else:
        position = start(o, A) + k * A.dilation
        if A.is_padded:
            return position, inside(position, A.size) & (k < length(o, A))
        else:
            return position, k < length(o, A)


@triton.jit
def _patch(step: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """The cells of a window that one step reads, along each axis."""
    cell = tl.arange(0, L.rows * L.columns)[None, :, None]
    kd = step // L.steps_across // L.steps_down
    kh = step // L.steps_across % L.steps_down * L.rows
    kw = step % L.steps_across * L.columns
    if L.rows == 1:  # a case of its own, so that Triton sees that cells are adjacent
        return kd, kh, kw + cell
    else:
        return kd, kh + cell // L.columns, kw + cell % L.columns


@triton.jit
def _first_maximum(values: tl.tensor, winners: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Returns the maximum along axis 1, and the least of the places in `winners` that have it."""
    is_nan = values != values
    has_nan = tl.max(is_nan.to(tl.int32), 1, keep_dims=True) > 0
    top = tl.max(tl.where(is_nan, P.identity, values), 1, keep_dims=True)
    leads = tl.where(has_nan, is_nan, values == top)
    first = tl.min(tl.where(leads, winners, P.nowhere), 1, keep_dims=True)
    if top.dtype.is_floating():
        top = tl.where(has_nan, float("nan"), top)
    return top, first


@triton.jit
def pool_loops_forward(
    x: tl.tensor,
    inner_places: tl.tensor,
    blend: tl.tensor,
    y: tl.tensor,
    places: tl.tensor,
    P: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Writes the maximum or the mean of each window, or of each part of a window that is split.

    Tiles are [window, cell of the window, channel], and results [window, part, channel].
    """
    D: tl.constexpr = P.depth
    H: tl.constexpr = P.height
    W: tl.constexpr = P.width
    SHAPE: tl.constexpr = (L.workers, L.rows * L.columns, L.channels)
    PLACE: tl.constexpr = tl.int64 if P.has_wide_places else tl.int32
    _, tile, part, block = unravel(bounded_program(L.programs, P), L.programs, L.parts, L.blocks)
    worker = tile * L.workers + tl.arange(0, L.workers)[:, None, None]
    channel = block * L.channels + tl.arange(0, L.channels)[None, None, :]
    image, od, oh, ow = unravel(worker, D.out, H.out, W.out)
    live = (image < P.batch) & (channel < P.channels)

    result = widen(tl.full(SHAPE, P.identity, x.dtype.element_ty))
    if L.is_long:
        result = result.to(tl.float64)
    winner = tl.full(SHAPE, P.nowhere, PLACE)
    for step in tl.range(L.steps, loop_unroll_factor=L.unroll):
        kd, kh, kw = _patch(part * L.steps + step, L)
        d, has_d = _cell(od, kd, D)
        h, has_h = _cell(oh, kh, H)
        w, has_w = _cell(ow, kw, W)
        offsets = ((image * D.size + d) * H.size + h) * W.size + w
        if P.channels > 1:
            offsets = offsets * P.channels + channel
        mask = live & has_d & has_h & has_w
        value = widen(tl.load(x + offsets, mask=mask, other=P.identity))
        if P.is_max:
            wins, place = beats(value, result), ((kd * H.window + kh) * W.window + kw).to(PLACE)
            if inner_places is not None:
                wins |= mask & (winner == P.nowhere)
                inner = tl.load(inner_places + offsets, mask=mask, other=0)
                place = place * P.inner_cells + inner.to(PLACE)
            result = tl.where(wins, value, result)
            winner = tl.where(wins, place, winner)
        else:
            result += value

    if P.is_max:
        result, winner = _first_maximum(result, winner, P)
        if inner_places is None:  # where nothing beat the identity, the first cell with data wins
            fallback = first_place(od, oh, ow, P)
        else:  # only padding was read, which must not win a tie with another part
            fallback = P.cells * P.inner_cells - 1
        winner = tl.where(winner == P.nowhere, fallback, winner)
    else:
        result = tl.sum(result, 1, keep_dims=True) / divisor(od, oh, ow, P)
    offsets = (worker * L.parts + part) * P.channels + channel
    store_result(y, blend, offsets, result, live, P)
    if places is not None:
        store(places + offsets, winner, live)


@triton.jit
def _near(i: tl.tensor, turn: tl.tensor, RUN: tl.constexpr, A: tl.constexpr) -> tl.tuple:
    """Returns number `turn` of the windows that may hold one of the RUN inputs from `i` on.

    The second result says whether that window exists.
    """
    if A.is_global:
        return tl.zeros((1, 1), i.dtype), True
    elif A.is_sparse:
        reach = i + A.before - turn * A.dilation
        return reach // A.stride, inside(reach, A.out * A.stride) & (reach % A.stride == 0)
    else:
        if A.adaptive:
            last = ((i.to(tl.int64 if A.overflows else i.dtype) + RUN) * A.out - 1) // A.size
        else:
            last = (i + RUN - 1 + A.before) // A.stride
        o = tl.minimum(last, A.out - 1).to(i.dtype) - turn
        return o, o >= 0


@triton.jit
def _cell_at(i: tl.tensor, o: tl.tensor, A: tl.constexpr) -> tl.tuple:
    """Returns the cell number of input `i` in window `o`, and whether the window holds it."""
    if A.is_global:
        return i, True
    else:
        distance = i - start(o, A)
        k = distance // A.dilation
        UNSIGNED: tl.constexpr = tl.uint64 if k.dtype == tl.int64 else tl.uint32  # tests both ends
        return k, (k.to(UNSIGNED) < length(o, A).to(UNSIGNED)) & (distance % A.dilation == 0)


@triton.jit
def pool_loops_backward(
    dy: tl.tensor,
    places: tl.tensor,
    dx: tl.tensor,
    inner_places: tl.tensor,
    P: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Writes `dx`: each input gathers the cotangents of the windows that cover it.

    Finding those windows costs more than the gather, so a worker takes a column of inputs, which
    share the search and the loads.
    """
    D: tl.constexpr = P.depth
    H: tl.constexpr = P.height
    W: tl.constexpr = P.width
    PLACE: tl.constexpr = tl.int64 if P.has_wide_places else tl.int32
    item, channel = workers(bounded_program(L.programs, P) * L.workers, L.workers, L.vector, P)
    image, d, band, run = unravel(item, D.size, L.bands, W.size // L.columns)
    live = item < P.batch * D.size * L.bands * (W.size // L.columns)
    h, w = band * L.rows, run * L.columns
    column = tl.arange(0, L.columns)[None, :]

    SHAPE: tl.constexpr = (L.workers, L.vector * L.columns)
    zero = widen(tl.full(SHAPE, 0, tl.float64 if L.is_long else dy.dtype.element_ty))
    totals, inners = (), ()
    for _ in tl.static_range(tl.constexpr(L.rows)):
        totals, inners = totals + (zero,), inners + (tl.zeros(SHAPE, PLACE),)
    for step in tl.range(L.turns_deep * L.turns_down, loop_unroll_factor=L.unroll_down):
        od, has_d = _near(d, step // L.turns_down, 1, D)
        oh, has_h = _near(h, step % L.turns_down, L.rows, H)
        kd, in_d = _cell_at(d, od, D)
        shared = zero  # an average gives all of a window's rows the same
        for turn in tl.range(L.turns_across, loop_unroll_factor=L.unroll_across):
            ow, has_w = _near(w, turn, 1, W)
            kw, in_w = _cell_at(w, ow, W)
            offsets = ((image * D.out + od) * H.out + oh) * W.out + ow
            if P.channels > 1:
                offsets = offsets * P.channels + channel
            mask = live & has_d & has_h & has_w & in_d & in_w
            cotangent = widen(tl.load(dy + offsets, mask=mask, other=0))
            if P.is_max:
                place = tl.load(places + offsets, mask=mask, other=0).to(PLACE)
                winner, inner = cell_and_inner(place, P)
                added, found = (), ()
                for i in tl.static_range(tl.constexpr(L.rows)):
                    kh, in_h = _cell_at(h + i, oh, H)
                    cell = (kd * H.window + kh) * W.window + kw + column
                    won = winner == tl.where(mask & in_h, cell, -1)
                    added = added + (tl.where(won, totals[i] + cotangent, totals[i]),)
                    found = found + (tl.where(won, inner, inners[i]),)
                totals, inners = added, found
            else:
                shared += cotangent * share(od, oh, ow, P)
        if not P.is_max:
            added = ()
            for i in tl.static_range(tl.constexpr(L.rows)):
                in_h = _cell_at(h + i, oh, H)[1]
                added = added + (tl.where(in_h, totals[i] + shared, totals[i]),)
            totals = added

    if L.rows == 1:  # a case of its own, so that Triton sees that cells are adjacent
        corner = item * L.columns
    else:
        corner = ((image * D.size + d) * H.size + h) * W.size + w
    corner = corner * P.channels + channel if P.channels > 1 else corner + column
    for i in tl.static_range(tl.constexpr(L.rows)):
        exists = live if H.size % L.rows == 0 else live & (h + i < H.size)
        store(dx + corner + i * W.size * P.channels, scaled(totals[i], P), exists)
        if inner_places is not None:
            store(inner_places + corner + i * W.size * P.channels, inners[i], exists)
