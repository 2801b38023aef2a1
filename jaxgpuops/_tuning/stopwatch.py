"""Times compiled programs. Two rivals take turns, so that a change of clock speed hits both."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

type Program = Callable[[], Any]

_SAMPLE_SECONDS = 0.005  # a faster program is queued several times, to hide the wait for it
_MOST_QUEUED = 100
_FEWEST_ROUNDS, _ROUNDS = 5, 11


def _sample(program: Program, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls - 1):
        program()
    jax.block_until_ready(program())
    return (time.perf_counter() - start) / calls


def _warmed_up(program: Program) -> Callable[[], float]:
    """Returns a function that measures the seconds that one call of the program takes."""
    _sample(program, 1)
    calls = min(max(int(_SAMPLE_SECONDS / _sample(program, 1)), 1), _MOST_QUEUED)
    return lambda: _sample(program, calls)


def seconds(program: Program) -> float:
    """Returns the median time of a call."""
    measure = _warmed_up(program)
    return statistics.median(measure() for _ in range(_FEWEST_ROUNDS))


class Race(NamedTuple):
    """The median seconds of a call of each program, and whether the challenger has won."""

    holder: float
    challenger: float
    is_won: bool


def race(holder: Program, challenger: Program, margin: float) -> Race:
    """Times two programs in turns.

    The challenger wins if it is ahead in ten rounds of eleven, which luck does once in 170 races,
    and if its median is ahead by `margin` seconds.
    """
    measures = _warmed_up(holder), _warmed_up(challenger)
    times: tuple[list[float], list[float]] = ([], [])
    losses = 0
    for turn in range(_ROUNDS):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(measures[side]())
        losses += times[1][-1] >= times[0][-1]
        if losses > 1 and turn + 1 >= _FEWEST_ROUNDS:
            break
    old, new = map(statistics.median, times)
    return Race(old, new, losses <= 1 and new < old - margin)
