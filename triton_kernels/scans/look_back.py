"""Joins the tiles of a sequence that is split over programs, in one launch and in a fixed order.

Each program posts its tile's map on a board in global memory. `S.radix` consecutive tiles form a
group, whose last program posts the group's map on the next level, and so on up a tree. A program
then composes the earlier members of its group on each level. What it composes never depends on
timing, as it would in the usual decoupled look-back, so the result is the same in every run.

Programs draw their tiles by ticket, so none waits for one that has not started.

The board starts as zeros. A value is posted as its bits and as their complement, and has arrived
once the two agree. That needs no fence: if only one has arrived and they agree, the other is 0.
`S` is a `plans.RecurrencePlan`.
"""

import triton
import triton.language as tl

from . import maps
from .exchange import as_bits, stack, unstack


@triton.jit
def _first_run(x: tl.tuple) -> tl.tuple:
    """Returns `x[:, :1]` of a number."""
    is_first, number = tl.arange(0, x[0].shape[1])[None, :] == 0, ()
    for part in tl.static_range(len(x)):
        bits = tl.sum(tl.where(is_first, as_bits(x[part]), 0), 1, keep_dims=True)
        number += (bits.to(x[part].dtype, bitcast=True),)
    return number


@triton.jit
def _words(slots: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the pointers to each word of some slots, along a new first axis."""
    return slots[None, :, :] + tl.arange(0, 4 * S.parts)[:, None, None] * S.slots


@triton.jit
def _post(slots: tl.tensor, run: tl.tuple, mask: tl.tensor, S: tl.constexpr) -> None:
    values, words = run[0] + run[1], ()
    for i in tl.static_range(len(values)):
        words += (as_bits(values[i]), ~as_bits(values[i]))
    tl.store(_words(slots, S), stack(words), mask=mask, cache_modifier=".cg")


@triton.jit
def _wait_for(slots: tl.tensor, mask: tl.tensor, like: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns the maps in some slots once they have arrived, and the identity where masked."""
    pointers, missing = _words(slots, S), tl.full((), 1, tl.int32)
    pointers = tl.max_contiguous(pointers, (1, 1, 1))
    posted = tl.zeros(pointers.shape, slots.dtype.element_ty)
    while missing > 0:
        posted = tl.load(pointers, mask=mask[None, :, :], other=0, volatile=True)
        words, differs = unstack(posted), tl.zeros(slots.shape, tl.int1)
        for i in tl.static_range(0, len(words), 2):
            differs |= words[i] != ~words[i + 1]
        missing = tl.sum((differs & mask).to(tl.int32))
    words, gate, state = unstack(posted), (), ()
    for part in tl.static_range(tl.constexpr(S.parts)):
        gate += (words[2 * part].to(like[0][0].dtype, bitcast=True),)
        state += (words[2 * (S.parts + part)].to(like[1][0].dtype, bitcast=True),)
    return maps.choose(mask, (gate, state), maps.identity((gate, state)))


@triton.jit
def earlier_tiles(
    board: tl.tensor, total: tl.tuple, tile: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Posts a tile's map `total`, and returns the map of all the tiles before it.

    `tile` counts in the direction of the scan, and `column` is `[columns, 1]`.
    """
    own = _first_run(total[0]), _first_run(total[1])
    before, closes_group = maps.identity(own), tl.full((), True, tl.int1)
    member = tl.arange(0, S.radix)[None, :]
    slots = board + column * (4 * S.parts * S.slots)
    for level in tl.static_range(len(S.level_starts)):
        _post(slots + (S.level_starts[level] + tile), maps.compose(before, own, S), closes_group, S)
        place, tile = tile % S.radix, tile // S.radix
        group = slots + (S.level_starts[level] + tile * S.radix + member)
        _, found = maps.scan(_wait_for(group, member < place, own, S), False, S)
        before = maps.compose((_first_run(found[0]), _first_run(found[1])), before, S)
        closes_group &= place == S.radix - 1
    return before
