"""The walk through a lattice, under CTC, its alignment and the transducer.

A lattice has a state for each number of labels that a path has emitted, from none to all. At each
step a path stays in its state, or moves up by one. One program takes one example in one direction,
with the states side by side in its threads. The reversed walk is the same walk over the frames and
labels in reverse order. `L` is the launch's `jaxgpuops._ops.lattices.plans.Lattice`.

A state holds two log-probabilities: its `own`, and the one that is `passed` to the state above. A
lattice defines its moves with three functions:

  PREPARE(arrays, strip, L)                                -> what stays fixed along the steps
  READ(fixed, strip, step, L)                              -> the step's scores, as they are stored
  MOVE(fixed, strip, step, scores, own, passed, below, L)  -> (own, passed, choices)

Log-probabilities are carried in float64. They grow with the length, and a gradient depends on their
differences, which float32 would round away. Only what `log_add` adds is in the inputs' precision.

More states than a program holds are taken in strips, one after another. Each leaves the values that
its last state passed on in `edges`, for the first state of the next.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..activations.formulas import log1p
from ..common import exp, program, store

IMPOSSIBLE = tl.constexpr(float("-inf"))
CHOICE_BITS = tl.constexpr(2)


class Strip(NamedTuple):
    """The states that a program is walking, and their example."""

    example: tl.tensor
    is_reversed: tl.tensor
    frames: tl.tensor  # the example's length
    labels: tl.tensor  # and the number of its labels
    state: tl.tensor  # [L.block], counted in the direction of the walk


class Tile(NamedTuple):
    """Some frames and states of one example, whose occupancy a program computes."""

    example: tl.tensor
    frame: tl.tensor  # [L.tile_frames, 1]
    state: tl.tensor  # [1, L.tile_states]
    frames: tl.tensor
    labels: tl.tensor
    total: tl.tensor  # the log of the sum over all paths, in float64


@triton.jit
def as_float64(words: tl.tensor) -> tl.tensor:
    """Returns a pointer to float64. JAX may not have that dtype, so it holds pairs of uint32."""
    return words.to(tl.pointer_type(tl.float64), bitcast=True)


@triton.jit
def _narrow(x: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return x if L.is_float64 else x.to(tl.float32)


@triton.jit
def log_add(a: tl.tensor, b: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Returns log(exp(a) + exp(b)) for float64 `a` and `b`, either or both of which may be -inf."""
    gap = tl.where(a == b, 0, tl.abs(_narrow(a - b, L)))
    return tl.where(a > b, a, b) + log1p(exp(-gap)).to(tl.float64)


@triton.jit
def sums_of(
    sums: tl.tensor, example: tl.tensor, is_reversed: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    """Returns where an example's forward or backward variables start, as [frames + 1, states]."""
    return as_float64(sums) + (2 * example + is_reversed) * ((L.frames + 1) * L.states)


@triton.jit
def _read_ahead(
    fixed: tl.tuple,
    strip: Strip,
    first: tl.tensor,
    steps: tl.tensor,
    edge: tl.tensor,
    READ: tl.constexpr,
    L: tl.constexpr,
) -> tl.tuple:
    """Loads the scores of `L.unroll` steps, each with what the strip below passes to this one."""
    found = ()
    for i in tl.static_range(tl.constexpr(L.unroll)):
        entering = tl.full((), IMPOSSIBLE, tl.float64)
        if edge is not None:
            is_there = (strip.state >= L.block) & (first + i < steps)
            pointers = edge + first + i + tl.zeros_like(strip.state)
            entering = tl.load(pointers, mask=is_there, other=IMPOSSIBLE)
        found = found + ((READ(fixed, strip, first + i, L), entering),)
    return found


@triton.jit
def _walk_strip(
    fixed: tl.tuple,
    strip: Strip,
    edge_below: tl.tensor,
    edge_above: tl.tensor,
    choices: tl.tensor,
    READ: tl.constexpr,
    MOVE: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:
    """Takes one strip through all the steps, and returns each state's `own` value at the end.

    Past the last frame a blank scores 0 and a label -inf, so further steps change nothing.
    """
    slot = tl.arange(0, L.block)
    own = tl.where(strip.state == 0, 0, IMPOSSIBLE).to(tl.float64)
    passed = own if L.is_diagonal else tl.full((L.block,), IMPOSSIBLE, tl.float64)
    steps = strip.frames + 1 + (strip.labels if L.is_diagonal else 0)
    # A step is shorter than a load from memory, so the loads run one round of the loop ahead.
    ahead = _read_ahead(fixed, strip, 0 * steps, steps, edge_below, READ, L)
    for first in range(0, steps, L.unroll):
        loaded = ahead
        ahead = _read_ahead(fixed, strip, first + L.unroll, steps, edge_below, READ, L)
        packed = tl.zeros((L.block,), tl.int32)
        for i in tl.static_range(tl.constexpr(L.unroll)):
            scores, entering = loaded[i]
            if edge_above is not None:
                is_last = (slot == L.block - 1) & (first + i < steps)
                tl.store(edge_above + first + i + 0 * slot, passed, mask=is_last)
            below = tl.where(slot == 0, entering, tl.gather(passed, tl.maximum(slot - 1, 0), 0))
            own, passed, chosen = MOVE(fixed, strip, first + i, scores, own, passed, below, L)
            if choices is not None:
                packed |= chosen << (CHOICE_BITS * i)
        if choices is not None:
            row = strip.example * L.rounds + first // L.unroll
            store(choices + row * L.states + strip.state, packed, strip.state <= strip.labels)
    return own


@triton.jit
def walk(
    arrays: tl.tuple,
    logit_lengths: tl.tensor,
    label_lengths: tl.tensor,
    edges: tl.tensor,
    choices: tl.tensor,
    totals: tl.tensor,
    exact_totals: tl.tensor,
    PREPARE: tl.constexpr,
    READ: tl.constexpr,
    MOVE: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """Walks this program's example, and stores the value of its last state in `totals`.

    `exact_totals` gets that in float64, and `choices` the bits that `MOVE` returns, with one word
    for each state and `L.unroll` steps. Both may be None.
    """
    number = program(L.huge)
    example, is_reversed = number // L.directions, number % L.directions == 1
    frames = tl.load(logit_lengths + example).to(number.dtype)
    labels = tl.load(label_lengths + example).to(number.dtype)
    for index in range(1 if edges is None else labels // L.block + 1):
        state = index * L.block + tl.arange(0, L.block)
        strip = Strip(example, is_reversed, frames, labels, state)
        fixed = PREPARE(arrays, strip, L)
        if edges is None:
            own = _walk_strip(fixed, strip, None, None, choices, READ, MOVE, L)
        else:
            below = as_float64(edges) + (2 * number + index % 2) * L.steps
            above = as_float64(edges) + (2 * number + 1 - index % 2) * L.steps
            own = _walk_strip(fixed, strip, below, above, choices, READ, MOVE, L)
            tl.debug_barrier()  # other threads read this strip's edge
        is_the_end = (state == labels) & (number % L.directions == 0)
        store(totals + example + 0 * state, own, is_the_end)
        if exact_totals is not None:
            tl.store(as_float64(exact_totals) + example + 0 * state, own, mask=is_the_end)


@triton.jit
def locate_tile(
    logit_lengths: tl.tensor, label_lengths: tl.tensor, exact_totals: tl.tensor, L: tl.constexpr
) -> Tile:
    """Returns this program's tile, in a launch that covers all the frames and states."""
    number = program(L.huge)
    example, tile = number // (L.tiles_down * L.tiles_across), number // L.tiles_across
    frame = tile % L.tiles_down * L.tile_frames + tl.arange(0, L.tile_frames)[:, None]
    state = number % L.tiles_across * L.tile_states + tl.arange(0, L.tile_states)[None, :]
    frames, labels = tl.load(logit_lengths + example), tl.load(label_lengths + example)
    return Tile(example, frame, state, frames, labels, tl.load(as_float64(exact_totals) + example))


@triton.jit
def occupancy(through: tl.tensor, tile: Tile, L: tl.constexpr) -> tl.tensor:
    """Returns the share of all paths that those with log-probability `through` have, or else 0."""
    return tl.where(tile.total > IMPOSSIBLE, exp(_narrow(through - tile.total, L)), 0)
