"""Unpooling, on [batch, position, channels].

Indices may repeat, and then the last value wins. An integer maximum settles that whatever order
the programs run in, so the result is deterministic although `unpool_claim` uses atomics.
"""

import triton
import triton.language as tl

from .common import program


@triton.jit
def _elements(
    BATCH: tl.constexpr, SIZE: tl.constexpr, C: tl.constexpr, TILE: tl.constexpr, HUGE: tl.constexpr
) -> tl.tuple:
    offsets = program(HUGE) * TILE + tl.arange(0, TILE)
    return (
        offsets,
        offsets < BATCH * SIZE * C,
        offsets // C // SIZE,
        offsets // C % SIZE,
        offsets % C,
    )


@triton.jit
def unpool_claim(
    indices: tl.tensor,
    owners: tl.tensor,
    spoiled: tl.tensor,
    BATCH: tl.constexpr,
    SMALL: tl.constexpr,
    LARGE: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    """Records which position owns each output cell, and which planes hold a bad index."""
    offsets, live, image, position, channel = _elements(BATCH, SMALL, C, TILE, HUGE)
    index = tl.load(indices + offsets, mask=live, other=-1)
    lands = (index >= 0) & (index < LARGE)
    target = (image * LARGE + index) * C + channel
    tl.atomic_max(owners + target, position.to(tl.int32), mask=lands, sem="relaxed")
    tl.store(spoiled + image * C + channel, 1, mask=~lands & (index != -1))


@triton.jit
def unpool_forward(
    y: tl.tensor,
    owners: tl.tensor,
    spoiled: tl.tensor,
    out: tl.tensor,
    SPOILED: tl.constexpr,
    BATCH: tl.constexpr,
    SMALL: tl.constexpr,
    LARGE: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    offsets, live, image, _, channel = _elements(BATCH, LARGE, C, TILE, HUGE)
    owner = tl.load(owners + offsets, mask=live, other=-1)
    value = tl.load(y + (image * SMALL + owner) * C + channel, mask=owner >= 0, other=0)
    is_spoiled = tl.load(spoiled + image * C + channel, mask=live, other=0) != 0
    tl.store(out + offsets, tl.where(is_spoiled, SPOILED, value), mask=live)


@triton.jit
def unpool_backward(
    cotangent: tl.tensor,
    kept: tl.tensor,
    dy: tl.tensor,
    BATCH: tl.constexpr,
    SMALL: tl.constexpr,
    LARGE: tl.constexpr,
    C: tl.constexpr,
    TILE: tl.constexpr,
    HUGE: tl.constexpr,
) -> None:
    offsets, live, image, _, channel = _elements(BATCH, SMALL, C, TILE, HUGE)
    index = tl.load(kept + offsets, mask=live, other=-1)
    value = tl.load(cotangent + (image * LARGE + index) * C + channel, mask=index >= 0, other=0)
    tl.store(dy + offsets, value, mask=live)
