"""Kernels that draw a class from each row of logits, and the gradient of its log-probability.

A class's logit is `(x - row_max) * scale`. The draw is the kept class whose logit plus Gumbel noise
is greatest. A class's noise is a hash of its number and the row's two seeds, so it does not depend
on how the row is shared out. A row whose `is_random` is 0 gets no noise.

Each part of a row leaves a `Draw`: its best noisy logit, that class and its plain logit, the mass
of the kept classes below the maximum, and the number of those at the maximum.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import exp, program, store, widen
from ..segments import noise
from .cuts import load_tile, locate, of_row
from .ordering import (
    NOWHERE,
    comparable,
    cut_of_tile,
    first_maximum,
    greatest,
    keeps,
    key_of,
    or_lowest,
)

_mixed = triton.jit(noise.mixed)


@triton.jit
def _gumbel(classes: tl.tensor, seeds: tl.tuple) -> tl.tensor:
    """Returns `-log(-log(1 - u))`. The greatest noise comes from the least u, which is exact."""
    bits = _mixed(_mixed(classes.to(tl.uint32) ^ seeds[0]) + seeds[1])
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    series = u + u * u * (0.5 + u * (0.33333334 + u * 0.25))
    return -libdevice.fast_logf(tl.where(u < 0.03125, series, -libdevice.fast_logf(1 - u)))


@triton.jit
def _kept_logits(
    values: tl.tensor, position: tl.tensor, row: tl.tuple, HAS_CUT: tl.constexpr
) -> tl.tensor:
    """Returns the logits, with -inf for the classes that the cut or `min_p` drops."""
    row_max, scale, least, cut_key, cut_last = row
    logits = (widen(values) - row_max) * scale
    is_kept = logits >= least
    if HAS_CUT:
        is_kept &= keeps(comparable(values, cut_key), position, cut_key, cut_last)
    return tl.where(is_kept, logits, -float("inf"))


@triton.jit
def _write_draw(outputs: tl.tuple, offset: tl.tensor, mask: tl.tensor, lanes: tl.tuple) -> None:
    """Reduces a tile that holds a `Draw` in each cell to one for each row, and stores that."""
    scores, classes, logits, below, at_max = lanes
    score, token = first_maximum(scores, classes)
    logit = tl.max(tl.where(classes == token, logits, -float("inf")), 1, keep_dims=True)
    below, at_max = tl.sum(below, 1, keep_dims=True), tl.sum(at_max, 1, keep_dims=True)
    found = (score, token, logit, below, at_max)
    for i in tl.static_range(5):
        tl.store(outputs[i] + offset, found[i], mask)


@triton.jit
def _draws(
    logits: tl.tensor, classes: tl.tensor, seeds: tl.tuple, is_random: tl.tensor
) -> tl.tuple:
    """Returns the `Draw` of each class alone."""
    scores = logits + is_random * _gumbel(classes, seeds)
    return scores, classes, logits, tl.where(logits < 0, exp(logits), 0), (logits == 0).to(tl.int32)


@triton.jit
def draw_short(
    x: tl.tensor,
    classes: tl.tensor,
    seeds: tl.tensor,
    scale: tl.tensor,
    is_random: tl.tensor,
    least: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    row_max: tl.tensor,
    cut_key: tl.tensor,
    cut_last: tl.tensor,
    score: tl.tensor,
    token: tl.tensor,
    logit: tl.tensor,
    below: tl.tensor,
    at_max: tl.tensor,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Filters and draws from rows that fit in registers. `classes` renumbers their entries."""
    row = program(True) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    is_row, row = row < ROWS, tl.minimum(row, ROWS - 1)
    position = tl.broadcast_to(tl.arange(0, TILE)[None, :], (TILE_ROWS, TILE))
    values = tl.load(x + row * LENGTH + position, position < LENGTH, -float("inf"))
    keys, top, factor = key_of(values), greatest(widen(values), 1)[:, None], tl.load(scale + row)
    key = or_lowest(tl.zeros((TILE_ROWS, 1), keys.dtype), False)
    last = tl.full((TILE_ROWS, 1), NOWHERE, tl.int32)
    if top_k is not None:
        key, last = cut_of_tile(
            keys, position, (position < LENGTH).to(tl.int32), tl.load(top_k + row)
        )
    if top_p is not None:
        share = tl.load(top_p + row)
        mass = tl.where(keeps(keys, position, key, last), exp((widen(values) - top) * factor), 0)
        nucleus = cut_of_tile(keys, position, mass, share * tl.sum(mass, 1, keep_dims=True))
        key, last = tl.where(share < 1, nucleus[0], key), tl.where(share < 1, nucleus[1], last)
    logits = _kept_logits(values, position, (top, factor, tl.load(least + row), key, last), True)
    numbers = position
    if classes is not None:
        numbers = tl.load(classes + row * LENGTH + position, position < LENGTH, NOWHERE)
    own_seeds = (tl.load(seeds + row * 2), tl.load(seeds + row * 2 + 1))
    lanes = _draws(logits, numbers, own_seeds, tl.load(is_random + row))
    _write_draw((score, token, logit, below, at_max), row, is_row, lanes)
    tl.store(row_max + row, top, is_row)
    tl.store(cut_key + row, key, is_row)
    tl.store(cut_last + row, last, is_row)


@triton.jit
def extremes(x: tl.tensor, lows: tl.tensor, highs: tl.tensor, S: tl.constexpr) -> None:
    """Writes each chunk's maximum, and its least entry that is not -inf. `S` is a `Chunks`."""
    row, first = locate(S)
    low = tl.full((1, S.tile), float("inf"), lows.dtype.element_ty)
    high = -low
    for start in tl.range(
        first, tl.minimum(first + S.chunk, S.length), S.tile, num_stages=S.stages
    ):
        values = widen(load_tile(x, row, start, S)[0])
        high = tl.maximum(high, values, propagate_nan=tl.PropagateNan.ALL)
        low = tl.where((values > -float("inf")) & (values < low), values, low)
    tl.store(lows + program(True), tl.min(low))
    tl.store(highs + program(True), tl.max(tl.reshape(greatest(high, 1), (1,))))


@triton.jit
def draw_chunks(
    x: tl.tensor,
    first_class: tl.tensor,
    seeds: tl.tensor,
    scale: tl.tensor,
    is_random: tl.tensor,
    least: tl.tensor,
    row_max: tl.tensor,
    cut_key: tl.tensor,
    cut_last: tl.tensor,
    score: tl.tensor,
    token: tl.tensor,
    logit: tl.tensor,
    below: tl.tensor,
    at_max: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes each chunk's `Draw`, for a long row whose maximum and cut are known."""
    row, first = locate(S)
    filters = (tl.load(row_max + row), tl.load(scale + row), tl.load(least + row))
    filters = filters + (of_row(cut_key, row), of_row(cut_last, row))
    own_seeds = (tl.load(seeds + row * 2), tl.load(seeds + row * 2 + 1))
    noisiness, offset = tl.load(is_random + row), of_row(first_class, 0)
    mass, count = tl.zeros((1, S.tile), below.dtype.element_ty), tl.zeros((1, S.tile), tl.int32)
    best, best_class, best_logit = mass - float("inf"), count + NOWHERE, mass - float("inf")
    for start in tl.range(
        first, tl.minimum(first + S.chunk, S.length), S.tile, num_stages=S.stages
    ):
        values, position, _ = load_tile(x, row, start, S)
        logits = _kept_logits(values, position, filters, cut_key is not None)
        new = _draws(logits, position + offset, own_seeds, noisiness)
        wins = new[0] > best
        best, best_class = tl.where(wins, new[0], best), tl.where(wins, new[1], best_class)
        best_logit, mass, count = tl.where(wins, logits, best_logit), mass + new[3], count + new[4]
    lanes = (best, best_class, best_logit, mass, count)
    chunk = program(True) + tl.zeros((1, 1), tl.int64)
    _write_draw((score, token, logit, below, at_max), chunk, None, lanes)


@triton.jit
def log_prob_gradient(
    x: tl.tensor,
    token: tl.tensor,
    at_token: tl.tensor,
    factor: tl.tensor,
    log_total: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    least: tl.tensor,
    cut_key: tl.tensor,
    cut_last: tl.tensor,
    dx: tl.tensor,
    moments: tl.tensor,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes `at_token` for the drawn class, and `-factor * probability` for the other kept ones.

    `moments` gets each tile's sum of that gradient times the logits.
    """
    PARTS: tl.constexpr = (LENGTH + TILE - 1) // TILE
    row = program(True) // PARTS * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    part, is_row, row = tl.program_id(0) % PARTS, row < ROWS, tl.minimum(row, ROWS - 1)
    position = part * TILE + tl.arange(0, TILE)[None, :]
    values = tl.load(x + row * LENGTH + position, position < LENGTH, -float("inf"))
    filters = (tl.load(row_max + row), tl.load(scale + row), tl.load(least + row))
    filters = filters + (tl.load(cut_key + row), tl.load(cut_last + row))
    logits = _kept_logits(values, position, filters, True)
    gradient = -tl.load(factor + row) * exp(logits - tl.load(log_total + row))
    gradient = tl.where(position == tl.load(token + row), tl.load(at_token + row), gradient)
    store(dx + row * LENGTH + position, gradient, is_row & (position < LENGTH))
    if moments is not None:
        terms = gradient * tl.where(logits > -float("inf"), logits, 0)
        tl.store(moments + row * PARTS + part, tl.sum(terms, 1, keep_dims=True), is_row)
