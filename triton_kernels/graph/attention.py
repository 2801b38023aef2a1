"""Graph attention as one segment walk with an online softmax. `S` is a `walk_plans.WalkPlan`.

A row of a tile is one head. A state's value is the weighted sum of the senders' values, its aux
the greatest score, and its count the sum of the weights, which are `exp(score - greatest score)`.

Of the `Inputs`, `per_segment` and `per_value` are what the receivers and the senders bring to a
score, `factor` is its scale or slope, and `weights` is the bias.
"""

import triton
import triton.language as tl

from ..common import exp, is_finite, maximum, shift, times, widen
from ..segments import tiles
from ..segments.readers import Gathered, Inputs, Place, entry_at, gather_row, is_segment
from ..segments.reductions import Reduction, State, counted_once


@triton.jit
def _of_both_ends(
    inputs: Inputs, gathered: Gathered, place: Place, column: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Loads the given columns of this head from the receiver's array and from the sender's."""
    mask = tiles.in_groups(gathered.is_there & is_segment(place.segment, S), S)
    mask &= column < S.operand_width // S.groups
    column += tiles.group(S) * (S.operand_width // S.groups)
    received = inputs.per_segment + place.segment.to(gathered.row.dtype) * S.operand_width
    sent = inputs.per_value + gathered.row * S.operand_width
    return (
        widen(tl.load(received + column, mask=mask, other=0)),
        widen(tl.load(sent + column, mask=mask, other=0)),
    )


@triton.jit
def biased(
    score: tl.tensor, inputs: Inputs, gathered: Gathered, place: Place, S: tl.constexpr
) -> tl.tensor:
    """Adds the edge's bias to its score, if there is one."""
    if inputs.weights is not None:
        own = inputs.weights + entry_at(inputs, place.position, S) * S.groups + tiles.group(S)
        bias = tl.load(own, mask=tiles.in_groups(gathered.is_there, S), other=0).to(score.dtype)
        score = tl.where(bias == -float("inf"), bias, score + bias)  # which masks even NaN
    return score


@triton.jit
def _scored(
    score: tl.tensor,
    inputs: Inputs,
    gathered: Gathered,
    place: Place,
    empty: State,
    S: tl.constexpr,
) -> State:
    """Returns one edge's state: the sender's value, the score plus the bias, and a weight of 1."""
    score = biased(score, inputs, gathered, place, S)
    value = tl.load(inputs.data + gathered.offsets, mask=gathered.mask, other=0).to(score.dtype)
    return State(value, tl.where(gathered.is_there, score, float("nan")), empty.count + 1)


@triton.jit
def by_products(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads an edge whose score is `factor * dot(query, key)`."""
    gathered = gather_row(inputs.gather_indices, place, S)
    terms = tl.zeros_like(empty.value)
    for start in tl.static_range(
        0, tl.constexpr(S.operand_width // S.groups), tl.constexpr(S.columns)
    ):
        column = start + tl.arange(0, S.columns)[None, :]
        query, key = _of_both_ends(inputs, gathered, place, column, S)
        terms += query * key
    score = tl.load(inputs.factor) * tl.sum(terms, 1, keep_dims=True)
    return _scored(score, inputs, gathered, place, empty, S)


@triton.jit
def by_sums(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads an edge whose score is the leaky ReLU of its receiver's score plus its sender's."""
    gathered = gather_row(inputs.gather_indices, place, S)
    received, sent = _of_both_ends(inputs, gathered, place, tl.zeros((1, 1), tl.int32), S)
    total = received + sent
    score = tl.where(total >= 0, total, tl.load(inputs.factor) * total)
    return _scored(score, inputs, gathered, place, empty, S)


@triton.jit
def _attend(state: State, later: State) -> State:
    """Joins two states, and rescales their weights to the greater of their maximum scores."""
    max_value = maximum(state.aux, later.aux)
    # The part that holds the maximum keeps its weights, so only the other needs an exponential.
    rises = later.aux > state.aux
    lower = exp(tl.minimum(state.aux, later.aux) - shift(max_value))
    # Without a finite maximum the upper part is masked whole, or else makes the node NaN.
    upper = tl.where(is_finite(max_value), 1, maximum(max_value, 0))
    kept, added = tl.where(rises, lower, upper), tl.where(rises, upper, lower)
    value = times(kept, state.value) + times(added, later.value)
    return State(value, max_value, kept * state.count + added * later.count)


ATTENTION = Reduction(_attend, counted_once)


@triton.jit
def normalised(state: State) -> State:
    """Divides the weighted sum by the sum of the weights, unless that is 0."""
    divisor = tl.where(state.count == 0, 1, state.count)
    return State(state.value * (1 / divisor), state.aux, state.count)
