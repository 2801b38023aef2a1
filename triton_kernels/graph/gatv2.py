"""The readers of GATv2, for the segment walk. `S` is a `walk_plans.WalkPlan`.

An edge's total is the sum of its receiver's, its sender's and its own features, and its score is
`sum(vector * leaky_relu(total))` over a head's columns. Every reader adds up the total again in
registers, so it is never stored.

Of the `Inputs`, `per_segment` holds the features of the end that the edges are sorted by,
`per_entry` those of the edges, `per_column` the vector, and `factor` the negative slope.
"""

import triton
import triton.language as tl

from ..common import times, widen
from ..segments import tiles
from ..segments.readers import Inputs, Place, entry_at, gather_row, is_segment, weight_of
from ..segments.reductions import State
from .attention import biased


@triton.jit
def _total(
    inputs: Inputs,
    other_end: tl.tensor,
    place: Place,
    column: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Returns these columns of the edge's total, given those of the end that is gathered."""
    own_row = inputs.per_segment + place.segment.to(place.position.dtype) * S.operand_width
    total = widen(tl.load(own_row + column, mask=mask, other=0)) + other_end
    if inputs.per_entry is not None:
        edge_row = inputs.per_entry + entry_at(inputs, place.position, S) * S.operand_width
        total += widen(tl.load(edge_row + column, mask=mask, other=0))
    return total


@triton.jit
def _slopes(inputs: Inputs, total: tl.tensor) -> tl.tensor:
    """Returns the slopes of the leaky ReLU, which is `slopes * total`."""
    return tl.where(total >= 0, 1, tl.load(inputs.factor))


@triton.jit
def scored(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads an edge for `attention.ATTENTION`: its sender's value, its score, and a weight of 1.

    `data` holds the values and `weights` the bias. `per_value` holds the senders' features, or is
    None if they are the values. Padding has the score -inf, and an edge with a bad sender NaN.
    """
    gathered = gather_row(inputs.gather_indices, place, S)
    is_edge = gathered.is_there & is_segment(place.segment, S)
    senders = inputs.data if inputs.per_value is None else inputs.per_value
    head_width: tl.constexpr = S.operand_width // S.groups
    terms = tl.zeros_like(empty.value)
    for start in tl.static_range(0, head_width, tl.constexpr(S.columns)):
        column = start + tl.arange(0, S.columns)[None, :]
        in_head = tiles.in_groups(column < head_width, S)
        column, mask = column + tiles.group(S) * head_width, in_head & is_edge
        sent = widen(tl.load(senders + gathered.row * S.operand_width + column, mask=mask, other=0))
        total = _total(inputs, sent, place, column, mask, S)
        vector = widen(tl.load(inputs.per_column + column, mask=in_head, other=0))
        terms += vector * (_slopes(inputs, total) * total)
    score = biased(tl.sum(terms, 1, keep_dims=True), inputs, gathered, place, S)
    score = tl.where(gathered.row < -1, float("nan"), score)
    score = tl.where(gathered.row == -1, -float("inf"), score)
    if inputs.per_value is None and S.parts == 1:
        value = sent
    else:
        value = widen(tl.load(inputs.data + gathered.offsets, mask=gathered.mask, other=0))
    return State(value, score, empty.count + 1)


@triton.jit
def _for_a_gradient(inputs: Inputs, place: Place, S: tl.constexpr) -> tl.tuple:
    """Loads the gradient of the edge's scores from `weights`, and its total, and the vector.

    `data` holds the features of the end that is gathered.
    """
    gathered = gather_row(inputs.gather_indices, place, S)
    mask = gathered.mask & is_segment(place.segment, S)
    other_end = widen(tl.load(inputs.data + gathered.offsets, mask=mask, other=0))
    total = _total(inputs, other_end, place, place.column, mask, S)
    vector = widen(tl.load(inputs.per_column + place.column, mask=place.column < S.width, other=0))
    return tl.where(gathered.is_there, weight_of(inputs, gathered, place, S), 0), total, vector


@triton.jit
def feature_terms(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads the gradient of an edge's total. The aux is the edge's term of the vector's."""
    of_score, total, vector = _for_a_gradient(inputs, place, S)
    slopes = _slopes(inputs, total)
    return State(times(of_score, vector * slopes), times(of_score, slopes * total), empty.count)


@triton.jit
def slope_terms(
    inputs: Inputs, place: Place, empty: State, START: tl.constexpr, S: tl.constexpr
) -> State:
    """Reads the edge's terms of the negative slope's gradient, one for each column."""
    of_score, total, vector = _for_a_gradient(inputs, place, S)
    return State(times(of_score, vector * tl.where(total >= 0, 0, total)), empty.aux, empty.count)
