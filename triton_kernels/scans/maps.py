"""The algebra of a linear recurrence: a run of steps is the map `h -> gate * h + state`.

A number is a tuple of tensors: one if it is real, and two if it is complex. A map is the pair
`(gate, state)` of numbers. A gate of NaN marks a run that holds a reset, and so ignores `h`.
Products of gates carry that mark along at no cost. A NaN among the caller's own gates is not lost,
since it has made the run's state NaN too.

`S` is a `plans.RecurrencePlan`.
"""

import triton
import triton.language as tl

from .exchange import log2, swapped


@triton.jit
def filled(like: tl.tuple, VALUE: tl.constexpr) -> tl.tuple:
    """Returns the real constant `VALUE` as a number of the shape and dtype of `like`."""
    number = (tl.full(like[0].shape, VALUE, like[0].dtype),)
    if len(like) == 2:
        number += (tl.zeros_like(like[1]),)
    return number


@triton.jit
def select(condition: tl.tensor, x: tl.tuple, y: tl.tuple) -> tl.tuple:
    number = ()
    for part in tl.static_range(len(x)):
        number += (tl.where(condition, x[part], y[part]),)
    return number


@triton.jit
def add(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    number = ()
    for part in tl.static_range(len(x)):
        number += (x[part] + y[part],)
    return number


@triton.jit
def multiply(x: tl.tuple, y: tl.tuple) -> tl.tuple:
    if len(x) == 1:
        return (x[0] * y[0],)
    else:
        return tl.fma(x[0], y[0], -x[1] * y[1]), tl.fma(x[0], y[1], x[1] * y[0])


@triton.jit
def conjugate(x: tl.tuple) -> tl.tuple:
    if len(x) == 1:
        return x
    else:
        return x[0], -x[1]


@triton.jit
def gated(gate: tl.tuple, h: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns `gate * h`. A cumulative sum has no gates, and its `h` may be an integer."""
    if S.gates is None:
        return h
    else:
        return multiply(gate, h)


@triton.jit
def apply(run: tl.tuple, h: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns the state after a run, given the state `h` before it."""
    gate, state = run
    ignores = gate[0] != gate[0]
    if S.gates is not None:  # a product of gates may have overflowed, and 0 must still stay 0
        ignores |= (h[0] == 0) & (h[len(h) - 1] == 0)
    return select(ignores, state, add(gated(gate, h, S), state))


@triton.jit
def compose(earlier: tl.tuple, later: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns the map of two consecutive runs."""
    return multiply(later[0], earlier[0]), apply(later, earlier[1], S)


@triton.jit
def identity(like: tl.tuple) -> tl.tuple:
    """Returns the map of no steps."""
    return filled(like[0], 1), filled(like[1], 0)


@triton.jit
def choose(condition: tl.tensor, x: tl.tuple, y: tl.tuple) -> tl.tuple:
    """`tl.where` for maps."""
    return select(condition, x[0], y[0]), select(condition, x[1], y[1])


@triton.jit
def _swapped(x: tl.tuple, DISTANCE: tl.constexpr) -> tl.tuple:
    number = ()
    for part in tl.static_range(len(x)):
        number += (swapped(x[part], DISTANCE),)
    return number


@triton.jit
def scan(runs: tl.tuple, REVERSE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Scans maps of `[columns, runs]` along the runs, as a butterfly.

    Returns for each run the map of all the runs before it, and the map of all the runs.
    """
    run = tl.arange(0, runs[0][0].shape[1])[None, :]
    before, total = identity(runs), runs
    for level in tl.static_range(log2(runs[0][0].shape[1])):
        other = _swapped(total[0], 1 << level), _swapped(total[1], 1 << level)
        is_later = (run >> level & 1) != REVERSE
        before = choose(is_later, compose(other, before, S), before)
        total = compose(choose(is_later, other, total), choose(is_later, total, other), S)
    return before, total
