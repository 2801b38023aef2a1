"""CTC's moves for the walk, and its kernels. `L` is a `jaxgpuops._ops.lattices.plans.Lattice`.

A step is a frame. State `u` holds two nodes of the usual trellis: the blank before label `u` as its
`own` value, and label `u` as the `passed` one. A score is a logit less its frame's maximum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import exp, program, shift, store, widen
from ..rows.formulas import residual
from .walk import CHOICE_BITS, IMPOSSIBLE, Strip, locate_tile, log_add, occupancy, sums_of, walk

# The bits of a state's choice: its blank is best reached from below; its label is best entered now.
_FROM_BELOW, _ENTERS = tl.constexpr(1), tl.constexpr(2)


class _Fixed(NamedTuple):
    """An example's arrays, and what each state of a strip reads and writes in a frame's row."""

    logits: tl.tensor
    row_max: tl.tensor
    sums: tl.tensor  # or None
    position: tl.tensor  # of the state's label in the example
    label: tl.tensor
    can_skip: tl.tensor  # whether a path may come from the label below with no blank between


@triton.jit
def _prepare(arrays: tl.tuple, strip: Strip, L: tl.constexpr) -> _Fixed:
    logits, row_max, labels, sums = arrays
    position = tl.where(strip.is_reversed, strip.labels - 1 - strip.state, strip.state)
    own, has_label = labels + strip.example * L.states + position, strip.state < strip.labels
    label = tl.load(own, mask=has_label, other=0)
    before = own + tl.where(strip.is_reversed, 1, -1)
    can_skip = label != tl.load(before, mask=has_label & (strip.state > 0), other=0)
    if sums is not None:
        sums = sums_of(sums, strip.example, strip.is_reversed, L)
    first = strip.example * L.frames
    return _Fixed(logits + first * L.classes, row_max + first, sums, position, label, can_skip)


@triton.jit
def _frame(strip: Strip, step: tl.tensor) -> tl.tensor:
    return tl.where(strip.is_reversed, strip.frames - 1 - step, step)


@triton.jit
def _read(fixed: _Fixed, strip: Strip, step: tl.tensor, L: tl.constexpr) -> tl.tuple:
    frame, is_frame = _frame(strip, step), step < strip.frames
    row, has_label = fixed.logits + frame * L.classes, is_frame & (strip.state < strip.labels)
    return (
        tl.load(row + L.blank, mask=is_frame, other=0),
        tl.load(row + fixed.label, mask=has_label, other=IMPOSSIBLE),
        tl.load(fixed.row_max + frame, mask=is_frame, other=0),
    )


@triton.jit
def _scores(loaded: tl.tuple) -> tl.tuple:
    blank, label, row_max = [widen(value).to(tl.float64) for value in loaded]
    return blank - row_max, label - row_max


@triton.jit
def _sum_paths(
    fixed: _Fixed,
    strip: Strip,
    step: tl.tensor,
    loaded: tl.tuple,
    blank: tl.tensor,
    label: tl.tensor,
    below: tl.tensor,
    L: tl.constexpr,
) -> tl.tuple:
    """The forward algorithm's step. It stores the labels' variables, if there is a `sums`."""
    blank_score, label_score = _scores(loaded)
    to_blank = log_add(blank, below, L)
    to_label = log_add(label, tl.where(fixed.can_skip, to_blank, blank), L)
    label = to_label + label_score
    if fixed.sums is not None:  # only one direction counts the frame's own score
        pointers = fixed.sums + _frame(strip, step) * L.states + fixed.position
        is_node = (step < strip.frames) & (strip.state < strip.labels)
        tl.store(pointers, tl.where(strip.is_reversed, to_label, label), mask=is_node)
    return to_blank + blank_score, label, 0


@triton.jit
def _best_path(
    fixed: _Fixed,
    strip: Strip,
    step: tl.tensor,
    loaded: tl.tuple,
    blank: tl.tensor,
    label: tl.tensor,
    below: tl.tensor,
    L: tl.constexpr,
) -> tl.tuple:
    """Viterbi's step. In a tie the path was already in its node."""
    blank_score, label_score = _scores(loaded)
    from_below = below > blank
    to_blank = tl.where(from_below, below, blank)
    entering = tl.where(fixed.can_skip, to_blank, blank)
    enters = entering > label
    choice = tl.where(from_below, _FROM_BELOW, 0) | tl.where(enters, _ENTERS, 0)
    return to_blank + blank_score, tl.where(enters, entering, label) + label_score, choice


@triton.jit
def ctc_walk(
    logits: tl.tensor,
    row_max: tl.tensor,
    labels: tl.tensor,
    logit_lengths: tl.tensor,
    label_lengths: tl.tensor,
    totals: tl.tensor,
    edges: tl.tensor,
    sums: tl.tensor,
    exact_totals: tl.tensor,
    choices: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Sums over each example's paths; or with `choices`, finds the best one."""
    walk(
        (logits, row_max, labels, sums),
        logit_lengths,
        label_lengths,
        edges,
        choices,
        totals,
        exact_totals,
        _prepare,
        _read,
        _sum_paths if choices is None else _best_path,
        L,
    )


@triton.jit
def ctc_occupancy(
    sums: tl.tensor,
    exact_totals: tl.tensor,
    logit_lengths: tl.tensor,
    label_lengths: tl.tensor,
    out: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Stores the probability that each label is emitted at each frame, as [states, frames]."""
    tile = locate_tile(logit_lengths, label_lengths, exact_totals, L)
    node = tile.frame * L.states + tile.state
    is_node = (tile.frame < tile.frames) & (tile.state < tile.labels)
    through = tl.load(sums_of(sums, tile.example, 0, L) + node, mask=is_node, other=IMPOSSIBLE)
    through += tl.load(sums_of(sums, tile.example, 1, L) + node, mask=is_node, other=IMPOSSIBLE)
    pointers = out + (tile.example * L.states + tile.state) * L.frames + tile.frame
    store(pointers, occupancy(through, tile, L), (tile.frame < L.frames) & (tile.state < L.states))


@triton.jit
def ctc_backtrack(
    choices: tl.tensor,
    labels: tl.tensor,
    logit_lengths: tl.tensor,
    label_lengths: tl.tensor,
    tokens: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Follows an example's choices back from its end, and stores the class of each of its frames.

    It starts at the step after the last frame, where every whole path is in the last blank.
    """
    example = program(L.huge)
    frames, state = tl.load(logit_lengths + example), tl.load(label_lengths + example)
    labels += example * L.states
    on_label = state < 0
    for back in range(frames + 1):
        step = frames - back
        label, before = tl.load(labels + state), tl.load(labels + tl.maximum(state - 1, 0))
        token = tl.where(on_label, label, L.blank)
        tl.store(tokens + example * L.frames + step, token, mask=step < frames)
        word = tl.load(choices + (example * L.rounds + step // L.unroll) * L.states + state)
        choice = word.to(tl.int32) >> (CHOICE_BITS * (step % L.unroll))
        leaves = on_label & ((choice & _ENTERS) != 0)
        drops = ((choice & _FROM_BELOW) != 0) & (~on_label | (leaves & (label != before)))
        on_label = drops | (on_label & ~leaves)
        state -= drops.to(tl.int32)


@triton.jit
def _slope(logit: tl.tensor, share: tl.tensor, row: tl.tuple) -> tl.tensor:
    """Returns `factor * (softmax - share)` for one class of each frame."""
    row_max, sumexp_minus_one, factor = row
    term, scale = exp(widen(logit) - shift(row_max)), factor / (1 + sumexp_minus_one)
    return residual(term, share, 1, sumexp_minus_one, scale)


@triton.jit
def ctc_label_gradients(
    logits: tl.tensor,
    row_max: tl.tensor,
    sumexp_minus_one: tl.tensor,
    factors: tl.tensor,
    shares: tl.tensor,
    sorted_labels: tl.tensor,
    order: tl.tensor,
    label_lengths: tl.tensor,
    gradient: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Replaces the gradient of the blank and of each class that is among the example's labels.

    `shares` is the occupancy. A thread takes one frame through the labels in sorted order, and adds
    up each run of equal ones. The blank has the rest of the frame's probability.
    """
    number = program(L.huge)
    example = number // L.frame_groups
    frame = number % L.frame_groups * L.group + tl.arange(0, L.group)
    row = example * L.frames + frame
    factor = tl.load(factors + row, mask=frame < L.frames, other=0)
    counts = factor != 0
    stats = (
        tl.load(row_max + row, mask=counts, other=0),
        tl.load(sumexp_minus_one + row, mask=counts, other=0),
        factor,
    )
    first, count = example * L.states, tl.load(label_lengths + example)
    run, of_labels = tl.zeros_like(factor), tl.zeros_like(factor)
    for start in range(0, count, L.unroll):
        loaded = ()  # all of a round's loads come before its stores, so that they overlap
        for i in tl.static_range(tl.constexpr(L.unroll)):
            place = tl.minimum(start + i, count - 1)
            label = tl.load(sorted_labels + first + place)
            is_label = counts & (start + i < count)
            ends_run = is_label & (tl.load(sorted_labels + first + place + 1) != label)
            position = first + tl.load(order + first + place)
            share = tl.load(shares + position * L.frames + frame, mask=is_label, other=0)
            logit = tl.load(logits + row * L.classes + label, mask=ends_run, other=0)
            loaded = loaded + ((label, ends_run, share, logit),)
        for i in tl.static_range(tl.constexpr(L.unroll)):
            label, ends_run, share, logit = loaded[i]
            run += share
            store(gradient + row * L.classes + label, _slope(logit, run, stats), ends_run)
            of_labels += tl.where(ends_run, run, 0)
            run = tl.where(ends_run, 0, run)
    blank = tl.load(logits + row * L.classes + L.blank, mask=counts, other=0)
    slope = _slope(blank, 1, stats) + factor * of_labels
    slope = tl.where(widen(blank) == IMPOSSIBLE, 0 * slope, slope)
    store(gradient + row * L.classes + L.blank, slope, counts)
