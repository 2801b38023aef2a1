"""The transducer's moves for the walk, and its kernels.

Node (t, u) has read t frames and emitted u labels. From it a blank leads to (t + 1, u), and the
next label to (t, u + 1). A step is one diagonal of nodes, on which t + u is constant. A state has
one value, which is both its `own` and the `passed` one. The scores are log-probabilities, as
[frames, states]. `L` is a `jaxgpuops._ops.lattices.plans.Lattice`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import store
from .walk import IMPOSSIBLE, Strip, locate_tile, log_add, occupancy, sums_of, walk


class _Fixed(NamedTuple):
    """An example's arrays, and the `u` of each state of a strip."""

    blank_scores: tl.tensor
    label_scores: tl.tensor
    sums: tl.tensor  # or None
    position: tl.tensor


@triton.jit
def _prepare(arrays: tl.tuple, strip: Strip, L: tl.constexpr) -> _Fixed:
    blank_scores, label_scores, sums = arrays
    if sums is not None:
        sums = sums_of(sums, strip.example, strip.is_reversed, L)
    first = strip.example * L.frames * L.states
    position = tl.where(strip.is_reversed, strip.labels - strip.state, strip.state)
    return _Fixed(blank_scores + first, label_scores + first, sums, position)


@triton.jit
def _frame(strip: Strip, step: tl.tensor) -> tl.tensor:
    """Returns the `t` of each state's node on the diagonal `step`."""
    return tl.where(strip.is_reversed, strip.frames - (step - strip.state), step - strip.state)


@triton.jit
def _read(fixed: _Fixed, strip: Strip, step: tl.tensor, L: tl.constexpr) -> tl.tuple:
    """Loads the scores of the two arcs that lead to each node of the next diagonal.

    A score belongs to the node that its arc leaves, which in reverse is the one that it reaches.
    """
    frame, back = _frame(strip, step + 1), tl.where(strip.is_reversed, 0, 1)
    node, is_state = frame * L.states + fixed.position, strip.state <= strip.labels
    has_blank = is_state & (frame - back >= 0) & (frame - back < strip.frames)
    has_label = is_state & (strip.state > 0) & (frame >= 0) & (frame < strip.frames)
    return (
        tl.load(fixed.blank_scores + (node - back * L.states), mask=has_blank, other=0),
        tl.load(fixed.label_scores + (node - back), mask=has_label, other=IMPOSSIBLE),
    )


@triton.jit
def _sum_paths(
    fixed: _Fixed,
    strip: Strip,
    step: tl.tensor,
    scores: tl.tuple,
    own: tl.tensor,
    passed: tl.tensor,
    below: tl.tensor,
    L: tl.constexpr,
) -> tl.tuple:
    """Stores this diagonal's variables, if there is a `sums`, and returns the next one's."""
    if fixed.sums is not None:
        frame = _frame(strip, step)
        is_node = (strip.state <= strip.labels) & (frame >= 0) & (frame <= strip.frames)
        tl.store(fixed.sums + (frame * L.states + fixed.position), own, mask=is_node)
    own = log_add(own + scores[0].to(tl.float64), below + scores[1].to(tl.float64), L)
    return own, own, 0


@triton.jit
def transducer_walk(
    blank_scores: tl.tensor,
    label_scores: tl.tensor,
    logit_lengths: tl.tensor,
    label_lengths: tl.tensor,
    totals: tl.tensor,
    edges: tl.tensor,
    sums: tl.tensor,
    exact_totals: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Sums over each example's paths."""
    walk(
        (blank_scores, label_scores, sums),
        logit_lengths,
        label_lengths,
        edges,
        None,
        totals,
        exact_totals,
        _prepare,
        _read,
        _sum_paths,
        L,
    )


@triton.jit
def transducer_occupancy(
    blank_scores: tl.tensor,
    label_scores: tl.tensor,
    sums: tl.tensor,
    exact_totals: tl.tensor,
    logit_lengths: tl.tensor,
    label_lengths: tl.tensor,
    of_blanks: tl.tensor,
    of_labels: tl.tensor,
    L: tl.constexpr,
) -> None:
    """Stores the probability that a path leaves each node by a blank, and by a label."""
    tile = locate_tile(logit_lengths, label_lengths, exact_totals, L)
    node = tile.frame * L.states + tile.state
    cell = tile.example * L.frames * L.states + node
    has_blank = (tile.frame < tile.frames) & (tile.state <= tile.labels)
    has_label = (tile.frame < tile.frames) & (tile.state < tile.labels)
    before = tl.load(sums_of(sums, tile.example, 0, L) + node, mask=has_blank, other=IMPOSSIBLE)
    after = sums_of(sums, tile.example, 1, L) + node
    by_blank = tl.load(after + L.states, mask=has_blank, other=IMPOSSIBLE)
    by_blank += tl.load(blank_scores + cell, mask=has_blank, other=0).to(tl.float64)
    by_label = tl.load(after + 1, mask=has_label, other=IMPOSSIBLE)
    by_label += tl.load(label_scores + cell, mask=has_label, other=0).to(tl.float64)
    is_cell = (tile.frame < L.frames) & (tile.state < L.states)
    store(of_blanks + cell, occupancy(before + by_blank, tile, L), is_cell)
    store(of_labels + cell, occupancy(before + by_label, tile, L), is_cell)
