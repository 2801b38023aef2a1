"""The reductions of the segment walk: sum, maximum, minimum, argmax, logsumexp and product.

Each is two functions: `start` makes the `State` of one row, and `combine` joins two states. The
engine's `reductions.py` has each in jnp, and says what its value and its aux hold.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..common import beats, exp, is_finite, maximum, shift


class Reduction(NamedTuple):
    """The device functions of a `jaxgpuops._engines.segments.jobs.Reduction`."""

    combine: Any  # (state, the state of later rows) -> State
    start: Any  # (value, its row number, empty state) -> the State of that one row


class State(NamedTuple):
    """The partial result of some rows of a segment, for each worker (a row of the walk's tile).

    It may instead hold pointers to arrays of such results, with None for the fields not kept.
    """

    value: tl.tensor  # [workers, columns]: the sum, or the extreme
    aux: tl.tensor  # [workers, columns]: such as a maximum's ties, or a logsumexp's sum
    count: tl.tensor  # [workers, 1]: the number of rows; if `S.weighs`, their total weight


@triton.jit
def counted_once(value: tl.tensor, row: tl.tensor, empty: State) -> State:
    """Returns the state of one row, with an aux of 1 and a count of 1."""
    one = tl.full(value.shape, 1, empty.aux.dtype)
    return State(value, one, tl.full(row.shape, 1, tl.int32))


@triton.jit
def _with_position(value: tl.tensor, row: tl.tensor, empty: State) -> State:
    position = tl.broadcast_to(row.to(tl.int32), value.shape)
    return State(value, position, tl.full(row.shape, 1, tl.int32))


@triton.jit
def _add(state: State, later: State) -> State:
    total, second_total = state.value + later.value, state.aux + later.aux
    return State(total, second_total, state.count + later.count)


@triton.jit
def _with_ties(best: tl.tensor, state: State, later: State) -> State:
    ties = tl.where(state.value == best, state.aux, 0)
    ties += tl.where(later.value == best, later.aux, 0)
    return State(best.to(state.value.dtype), ties, state.count + later.count)


@triton.jit
def _greater(state: State, later: State) -> State:
    return _with_ties(maximum(state.value, later.value), state, later)


@triton.jit
def _lesser(state: State, later: State) -> State:
    least = tl.minimum(state.value, later.value, propagate_nan=tl.PropagateNan.ALL)
    return _with_ties(least, state, later)


@triton.jit
def _first_greatest(state: State, later: State) -> State:
    wins = (later.aux >= 0) & (beats(later.value, state.value) | (state.aux < 0))
    max_value = tl.where(wins, later.value, state.value)
    position = tl.where(wins, later.aux, state.aux)
    return State(max_value, position, state.count + later.count)


@triton.jit
def _add_exponentials(state: State, later: State) -> State:
    max_value = maximum(state.value, later.value)
    # The part that holds the maximum keeps its sum, so only the other one needs an exponential.
    rises = later.value > state.value
    lower = exp(tl.minimum(state.value, later.value) - shift(max_value))
    kept = tl.where(rises, later.aux, state.aux)
    kept = tl.where(
        is_finite(max_value), kept, kept * maximum(max_value, 0)
    )  # exp(max_value), if it has no shift
    total = kept + lower * tl.where(rises, state.aux, later.aux)
    return State(max_value.to(state.value.dtype), total, state.count + later.count)


@triton.jit
def _with_zeros_apart(value: tl.tensor, row: tl.tensor, empty: State) -> State:
    zeros = (value == 0).to(empty.aux.dtype)
    return State(tl.where(value == 0, 1, value), zeros, tl.full(row.shape, 1, tl.int32))


@triton.jit
def _multiply(state: State, later: State) -> State:
    nonzeros, zeros = state.value * later.value, state.aux + later.aux
    return State(nonzeros, zeros, state.count + later.count)


PRODUCT = Reduction(_multiply, _with_zeros_apart)
SUM = Reduction(_add, counted_once)
MAX = Reduction(_greater, counted_once)
MIN = Reduction(_lesser, counted_once)
ARGMAX = Reduction(_first_greatest, _with_position)
LOGSUMEXP = Reduction(_add_exponentials, counted_once)


# The ways to finish a segment.


@triton.jit
def as_it_is(state: State) -> State:
    """Returns the state unchanged."""
    return state


@triton.jit
def averaged(state: State) -> State:
    """Divides the sum by the number of rows, or by 1 if there are none."""
    mean = state.value * (1 / tl.maximum(state.count, 1).to(state.value.dtype))
    return State(mean, state.aux, state.count)


@triton.jit
def zero_if_empty(state: State) -> State:
    """Sets the value of a segment without rows to 0."""
    return State(tl.where(state.count == 0, 0, state.value), state.aux, state.count)
