"""Kernels that score points against queries. A greater score is nearer, so "l2" is negated.

A cloud is the points of one example, and a block is a run of consecutive points. A first kernel
keeps only each block's best score: `narrow_maxima` for points of a few coordinates, and
`wide_maxima`, by matrix products, for more. `score` then scores the members of each query's best
blocks exactly, from `query - point`.

`P` says how the points are stored, and `S` is the launch's plan. Both are from `nearest_plans.py`.
"""

import triton
import triton.language as tl

from ..common import maximum, program, store, times
from ..embeddings.codings import as_floats, load_word, low_half


@triton.jit
def _load_points(
    points: tl.tensor, row: tl.tensor, column: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """Returns `points[row, column]`, decoded if it is quantised, and 0 past the last column."""
    start, mask = points + row.to(tl.int64) * P.stride, column < P.width
    if P.bits == 8:
        scale = load_word(start + P.width, row >= 0, P.width % 4 == 0).to(tl.float32, bitcast=True)
        bias = load_word(start + P.width + 4, row >= 0, P.width % 4 == 0).to(
            tl.float32, bitcast=True
        )
        return tl.where(mask, as_floats(tl.load(start + column, mask, 0)) * scale + bias, 0)
    elif P.bits == 4:
        both = load_word(start + P.width // 2, row >= 0, P.width % 8 == 0)
        codes = tl.load(start + column // 2, mask, 0).to(tl.int32) >> (column % 2 * 4) & 15
        return tl.where(mask, as_floats(codes) * low_half(both) + low_half(both >> 16), 0)
    else:
        return tl.load(start + column, mask, 0)


@triton.jit
def _stored_row(rows: tl.tensor, cloud: tl.tensor, point: tl.tensor, P: tl.constexpr) -> tl.tensor:
    if rows is None:
        return cloud * P.length + point
    else:
        return tl.load(rows + point)


@triton.jit
def _locate(S: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's cloud, its queries, and which part of the cloud's points it scores.

    Programs that run together take the same points, which then come from L2.
    """
    GROUPS: tl.constexpr = (S.queries + S.tile_queries - 1) // S.tile_queries
    query = tl.program_id(0) % GROUPS * S.tile_queries + tl.arange(0, S.tile_queries)
    return program(True) // (GROUPS * S.parts), query, tl.program_id(0) // GROUPS % S.parts


@triton.jit
def _term(query: tl.tensor, point: tl.tensor, S: tl.constexpr) -> tl.tensor:
    if S.is_l2:
        difference = query - point
        return difference * -1.0 * difference
    else:
        return query * point


@triton.jit
def score(
    queries: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    blocks: tl.tensor,
    scores: tl.tensor,
    P: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Writes each query's scores for all points, or for the members of its `blocks`."""
    DTYPE: tl.constexpr = scores.dtype.element_ty
    cloud, query, part = _locate(S)
    own = cloud * S.queries + tl.minimum(query, S.queries - 1)[:, None]
    slot = part * S.tile + tl.arange(0, S.tile)[None, :]
    point = slot
    if blocks is not None:
        block = tl.load(
            blocks + own * (S.results // S.block) + slot // S.block, slot < S.results, 0
        )
        point = block * S.block + slot % S.block
    is_point, point = point < P.length, tl.minimum(point, P.length - 1)
    if mask is not None:
        is_point &= tl.load(mask + cloud * P.length + point) != 0
    row = _stored_row(rows, cloud, point, P)
    if S.tile_width == 1:
        total = tl.zeros((S.tile_queries, S.tile), DTYPE)
        for i in tl.static_range(P.width):
            found = _load_points(points, row, tl.full((1, 1), i, tl.int32), P).to(DTYPE)
            total += _term(tl.load(queries + own * P.width + i).to(DTYPE), found, S)
    else:
        terms = tl.zeros((S.tile_queries, S.tile, S.tile_width), DTYPE)
        for start in tl.range(0, P.width, S.tile_width, loop_unroll_factor=S.steps):
            column = start + tl.arange(0, S.tile_width)[None, None, :]
            wanted = tl.load(queries + own[:, :, None] * P.width + column, column < P.width, 0)
            found = _load_points(points, row[:, :, None], column, P)
            terms += _term(wanted.to(DTYPE), found.to(DTYPE), S)
        total = tl.sum(terms, 2)
    is_inside = (query < S.queries)[:, None] & (slot < S.results)
    tl.store(scores + own * S.results + slot, tl.where(is_point, total, -float("inf")), is_inside)


@triton.jit
def narrow_maxima(
    queries: tl.tensor,
    points: tl.tensor,
    mask: tl.tensor,
    maxima: tl.tensor,
    WIDTH: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Writes each block's best score, for points of a few columns.

    `points` is `[clouds, block, WIDTH, blocks]` and `mask` `[clouds, block, blocks]`, so that a
    thread meets all the members of its blocks and needs no other thread.
    """
    cloud, query, part = _locate(S)
    own = cloud * S.queries + tl.minimum(query, S.queries - 1)[:, None]
    block = part * S.tile + tl.arange(0, S.tile)[None, :]
    is_block = block < S.results
    wanted = ()
    for i in tl.static_range(WIDTH):
        wanted = wanted + (tl.load(queries + own * WIDTH + i).to(maxima.dtype.element_ty),)
    best = tl.full((S.tile_queries, S.tile), -float("inf"), maxima.dtype.element_ty)
    # Pointers for every query have the layout of `best`, so no tile moves between threads.
    spread = block + tl.zeros((S.tile_queries, 1), tl.int32)
    for member in tl.range(S.block, loop_unroll_factor=S.steps):
        line = cloud * S.block + member
        start = points + line * WIDTH * S.results + spread
        total = _term(wanted[0], tl.load(start, is_block, 0), S)
        for i in tl.static_range(1, WIDTH):
            total += _term(wanted[i], tl.load(start + i * S.results, is_block, 0), S)
        if mask is not None:
            is_point = tl.load(mask + line * S.results + block, is_block, 0) != 0
            total = tl.where(is_point, total, -float("inf"))
        best = maximum(best, total)
    tl.store(maxima + own * S.results + block, best, (query < S.queries)[:, None] & is_block)


@triton.jit
def _load_queries(
    queries: tl.tensor, start: tl.tensor, P: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    column = start + tl.arange(0, S.tile_width)[None, :]
    return tl.load(queries + column, column < P.width, 0)


@triton.jit
def _add_products(
    total: tl.tensor,
    wanted: tl.tensor,
    points: tl.tensor,
    row: tl.tensor,
    centre: tl.tensor,
    start: tl.tensor,
    P: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """Adds the products over `S.tile_width` columns. Float32 takes three passes of TF32."""
    column = start + tl.arange(0, S.tile_width)[None, :]
    found = _load_points(points, row[:, None], column, P).to(wanted.dtype)
    if centre is not None:
        found -= tl.load(centre + column, column < P.width, 0)
    if wanted.dtype == tl.float32:
        return tl.dot(wanted, tl.trans(found), total, input_precision="tf32x3")
    else:
        return tl.dot(wanted, tl.trans(found), total)


@triton.jit
def wide_maxima(
    queries: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    centre: tl.tensor,
    bias: tl.tensor,
    maxima: tl.tensor,
    P: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Writes each block's greatest `query . (point - centre) + bias`, on tensor cores.

    A point whose bias is -inf counts for nothing, whatever it holds.
    """
    BLOCKS: tl.constexpr = S.tile // S.block
    cloud, query, part = _locate(S)
    own = cloud * S.queries + tl.minimum(query, S.queries - 1)[:, None]
    if centre is not None:
        centre += cloud * P.width
    held = ()
    if S.holds_queries:
        for i in tl.static_range(0, P.width, S.tile_width):
            held = held + (_load_queries(queries + own * P.width, i, P, S),)
    TILES: tl.constexpr = (P.length + S.tile - 1) // S.tile
    for tile in range(part * S.steps, tl.minimum((part + 1) * S.steps, TILES)):
        # Past the end, the last point stands in, which changes no maximum.
        point = tl.minimum(tile * S.tile + tl.arange(0, S.tile), P.length - 1)
        row = _stored_row(rows, cloud, point, P)
        total = tl.zeros((S.tile_queries, S.tile), tl.float32)
        if S.holds_queries:
            for i in tl.static_range(len(held)):
                total = _add_products(total, held[i], points, row, centre, i * S.tile_width, P, S)
        else:
            for start in range(0, P.width, S.tile_width):
                wanted = _load_queries(queries + own * P.width, start, P, S)
                total = _add_products(total, wanted, points, row, centre, start, P, S)
        if bias is not None:
            added = tl.load(bias + cloud * P.length + point)[None, :]
            total = tl.where(added == -float("inf"), added, total + added)
        best = tl.reduce(tl.reshape(total, (S.tile_queries, BLOCKS, S.block)), 2, maximum)
        block = tile * BLOCKS + tl.arange(0, BLOCKS)[None, :]
        is_inside = (query < S.queries)[:, None] & (block < S.results)
        tl.store(maxima + own * S.results + block, best, is_inside)


@triton.jit
def slopes(
    queries: tl.tensor,
    points: tl.tensor,
    rows: tl.tensor,
    indices: tl.tensor,
    cotangent: tl.tensor,
    by_query: tl.tensor,
    by_pair: tl.tensor,
    P: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Writes the queries' gradient, and the part of its point's gradient that each pair gives.

    Here "l2" is not negated. A program takes `S.tile` of a query's pairs at a time, and one of
    `S.parts` blocks of columns. A pair whose index is -1 or whose cotangent is 0 gives 0.
    """
    DTYPE: tl.constexpr = cotangent.dtype.element_ty
    cloud, query, part = _locate(S)
    is_query = (query < S.queries)[:, None, None]
    own = cloud * S.queries + tl.minimum(query, S.queries - 1)[:, None, None]
    column = part * S.tile_width + tl.arange(0, S.tile_width)[None, None, :]
    is_inside = is_query & (column < P.width)
    wanted = tl.load(queries + own * P.width + column, column < P.width, 0).to(DTYPE)
    total = tl.zeros((S.tile_queries, S.tile, S.tile_width), DTYPE)
    for start in range(0, S.results, S.tile):
        slot = start + tl.arange(0, S.tile)[None, :, None]
        pair, is_pair = own * S.results + slot, slot < S.results
        point = tl.load(indices + pair, is_pair, -1)
        factor = tl.where(point >= 0, tl.load(cotangent + pair, is_pair, 0), 0)
        row = _stored_row(rows, cloud, tl.maximum(point, 0), P)
        found = _load_points(points, row, column, P).to(DTYPE)
        to_query = times(factor, 2 * (wanted - found) if S.is_l2 else found)
        total += to_query
        if by_pair is not None:
            to_point = -to_query if S.is_l2 else times(factor, wanted)
            tl.store(by_pair + pair * P.width + column, to_point, is_inside & is_pair)
    store(by_query + own * P.width + column, tl.sum(total, 1, keep_dims=True), is_inside)
