"""Computes, for each entry and head, the dot product of `source[ids]` and `x[gather_indices]`.

With `weights`, the result is their gradient, and `source` is the segments' cotangent. A slope,
`(source, message, maxima, shifts) -> values`, then says how much of `source` reaches a message
`weight * x`. The engine's `slopes.py` has each slope in jnp.

`S` is a `jaxgpuops._engines.segments.plans.DotPlan`.
"""

import triton
import triton.language as tl

from ..common import is_finite, program, store, times, widen
from .spreads import product


@triton.jit
def whole(source: tl.tensor, message: tl.tensor, maxima: tl.tensor, shifts: tl.tensor) -> tl.tensor:
    """The slope of a sum: every message gets all of `source`."""
    return source


@triton.jit
def at_the_maxima(
    source: tl.tensor, message: tl.tensor, maxima: tl.tensor, shifts: tl.tensor
) -> tl.tensor:
    """The slope of an extreme: only the messages that equal it get `source`."""
    return tl.where(message == maxima, source, 0)


@triton.jit
def by_deviation(
    source: tl.tensor, message: tl.tensor, maxima: tl.tensor, shifts: tl.tensor
) -> tl.tensor:
    """The slope of a variance: `source` times the message less the mean, `maxima + shifts`."""
    return product(source, message - maxima - shifts)


@triton.jit
def by_the_weight(cotangent: tl.tensor, weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The gradient of `weight * x` by the weight. What a zero has cancelled counts as 0."""
    return tl.where((cotangent == 0) | ((weight == 0) & ~is_finite(x)), 0, cotangent * x)


@triton.jit
def load_or_zero(array: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads values in float32 or wider, with 0 where they are masked or the array is None."""
    if array is None:
        return 0.0
    else:
        return widen(tl.load(array + offsets, mask=mask, other=0))


@triton.jit
def segment_dots(
    ids: tl.tensor,
    gather_indices: tl.tensor,
    entries: tl.tensor,
    source: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    maxima: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """Writes the dot products to `out`, `[entries, heads]`.

    A tile is `S.workers` entries by heads by columns. If the ids were sorted, `entries` gives each
    position its row of `weights` and of `out`.
    """
    position = program(S.huge) // S.head_blocks * S.workers + tl.arange(0, S.workers)[:, None, None]
    first_head = program(S.huge) % S.head_blocks * S.held_heads
    head = first_head + tl.arange(0, S.held_heads)[None, :, None]
    segment = tl.load(ids + position, mask=position < S.rows, other=-1).to(position.dtype)
    row, entry = position, position
    if gather_indices is not None:
        row = tl.load(gather_indices + position, mask=position < S.rows, other=-1).to(
            position.dtype
        )
    if entries is not None:
        entry = tl.load(entries + position, mask=position < S.rows, other=0).to(position.dtype)
    is_live = (segment >= 0) & (row >= 0) & (head < S.heads)
    if S.has_one_weight:
        weight = widen(tl.load(weights))
    else:
        weight = load_or_zero(weights, entry * S.heads + head, is_live)

    terms = tl.full((S.workers, S.held_heads, S.columns), 0, S.dtype)
    for start in range(0, S.group, S.columns):
        column = start + tl.arange(0, S.columns)[None, None, :]
        mask = is_live & (column < S.group)
        shared = (segment * S.heads + head) * S.group + column
        own = load_or_zero(x, (row * S.heads + head) * S.group + column, mask)
        value = load_or_zero(source, shared, mask)
        if weights is None:
            terms += value * own
        else:
            max_value, shift = (
                load_or_zero(maxima, shared, mask),
                load_or_zero(shifts, shared, mask),
            )
            value = SLOPE(value, times(weight, own), max_value, shift)
            terms += by_the_weight(value, weight, own)
    total = tl.sum(terms, 2, keep_dims=True)
    if S.marks_invalid:
        total = tl.where(row < -1, float("nan"), total)
    store(out + entry * S.heads + head, total, (position < S.rows) & (head < S.heads))
