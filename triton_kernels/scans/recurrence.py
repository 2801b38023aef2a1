"""The linear recurrence `h[t] = a[t] * h[t-1] + b[t]`, its adjoint, and cumulative sums.

In each tile (see `tiles.py`), a thread walks a run of steps in registers to find its map (see
`maps.py`). The threads scan those maps, and each walks its run again from the state that enters it.

With many columns a program takes all the tiles of its columns in turn. With few, each tile has a
program of its own, and `look_back.py` joins them. Either way each array is read once.

`S` is a `plans.RecurrencePlan`.
"""

import triton
import triton.language as tl

from ..common import program
from . import maps, tiles
from .look_back import earlier_tiles


@triton.jit
def _zero(COUNT: tl.constexpr, DTYPE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Returns the number 0 as `[width, COUNT]`, in the type that carries `DTYPE`."""
    zero = tiles.widen(tl.zeros((S.width, COUNT), DTYPE), S)
    return (zero,) if S.parts == 1 else (zero, zero)


@triton.jit
def _step(
    h: tl.tuple, gate: tl.tuple, value: tl.tuple, is_reset: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Returns the next state, and the step's result.

    The adjoint's state is `a[t] * g[t]`, which step t hands to the step before it. Its result is
    the cotangent `g[t]` of `h[t]`.
    """
    if S.is_adjoint:
        result = maps.add(h, value)
        return maps.select(is_reset, maps.filled(h, 0), maps.gated(gate, result, S)), result
    else:
        after = maps.select(is_reset, value, maps.add(maps.gated(gate, h, S), value))
        return after, maps.select(is_reset, maps.filled(h, 0), h) if S.is_exclusive else after


@triton.jit
def _walk(h: tl.tuple, a: tl.tuple, b: tl.tuple, resets: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Walks each run from `h`. Returns the runs' maps if `h` is 0, and the results in steps.

    `a` is empty in a cumulative sum.
    """
    one = maps.filled(_zero(S.runs, tl.float32, S), 1)
    product, results = one, ()
    for t in tl.static_range(
        tl.constexpr(S.steps - 1 if S.reverse else 0),
        tl.constexpr(-1 if S.reverse else S.steps),
        tl.constexpr(-1 if S.reverse else 1),
    ):
        gate = a[t] if len(a) > 0 else one
        if S.is_adjoint:
            gate = maps.conjugate(gate)
        h, result = _step(h, gate, b[t], resets >> t & 1 != 0, S)
        product = maps.multiply(gate, product)
        results = (result,) + results if S.reverse else results + (result,)
    return (maps.select(resets != 0, maps.filled(one, float("nan")), product), h), results


@triton.jit
def _within_segments(
    sums: tl.tensor, ids: tl.tensor, values: tl.tensor, cells: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """Gives 0 to the rows of a cumulative sum that no segment holds, and marks the invalid ones."""
    time, _, inside = cells
    segment = tl.load(ids + time, mask=time < S.length, other=0)
    is_marked = inside & (segment == S.invalid_id)
    if S.is_gradient:  # a bad result that the loss does not use leaves the gradient finite
        is_marked &= tl.load(values, mask=is_marked, other=0) != 0
    mark = tl.full((), float("nan") if sums.dtype.is_floating() else S.invalid_value, sums.dtype)
    return tl.where(segment >= 0, sums, tl.where(is_marked, mark, 0))


@triton.jit
def _previous_states(h: tl.tensor, edge: tl.tensor, cells: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Loads the states that the forward pass multiplied by the gates. `edge` came before `h`."""
    time, column, inside = cells
    is_edge = time == (0 if S.reverse else S.length - 1)
    pointers = h + tiles.cell_offsets(time + (-1 if S.reverse else 1), column, None, S.values, S)
    previous = tiles.load_number(pointers, inside & ~is_edge, S.values, S)
    if edge is not None:
        pointers = edge + tiles.offsets(0, column, S.ends)
        initial = tiles.load_number(pointers, column < S.columns, S.ends, S)
        previous = maps.select(is_edge, initial, previous)
    return previous


@triton.jit
def recurrence(
    a: tl.tensor,
    b: tl.tensor,
    resets: tl.tensor,
    initial: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    h: tl.tensor,
    edge: tl.tensor,
    tickets: tl.tensor,
    board: tl.tensor,
    out: tl.tensor,
    da: tl.tensor,
    final: tl.tensor,
    product: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Scans from `initial`, and writes those outputs that are not None.

    `out` gets each step's result, `final` the last state, and `product` the gate of the whole
    sequence's map. A cumulative sum has no `a`, and has the sorted `ids` of the rows in `order`.

    For the adjoint, `b` is the cotangent of the forward pass's states `h`, which began at `edge`.
    `da` gets the gates' gradient; if they are constant in time, summed over each program's steps.
    """
    number = program(S.huge)
    if S.looks_back:
        number = tl.atomic_add(tickets, 1, sem="relaxed").to(number.dtype)
    first, first_tile = number % S.blocks * S.width, number // S.blocks
    column = first + tl.arange(0, S.width)[:, None]
    ends, exists = tiles.offsets(0, column, S.ends), column < S.columns

    zero, sum_a = _zero(S.runs, b.dtype.element_ty, S), _zero(1, tl.float32, S)
    carry = maps.filled(_zero(S.runs, tl.float32, S), 1), zero
    if initial is not None:
        carry = carry[0], maps.add(zero, tiles.load_number(initial + ends, exists, S.ends, S))

    for turn in tl.range(1 if S.looks_back else S.tiles, num_stages=S.stages):
        tile = first_tile + turn
        start = (S.tiles - 1 - tile if S.reverse else tile) * (S.steps * S.runs)
        cells, bits = tiles.cells(start, first, S), tiles.resets_of_runs(resets, start, first, S)
        values, gates = tiles.load_steps(b, order, start, first, 0, S.values, S), ()
        if a is not None:
            gates = tiles.load_steps(a, None, start, first, 1, S.gates, S)
        if da is not None:
            previous = _previous_states(h, edge, cells, S)

        before, total = maps.scan(_walk(zero, gates, values, bits, S)[0], S.reverse, S)
        if S.looks_back:
            carry = maps.compose(carry, earlier_tiles(board, total, tile, column, S), S)
        result = tiles.in_cells(
            _walk(maps.apply(before, carry[1], S), gates, values, bits, S)[1], S
        )
        carry = maps.compose(carry, total, S)

        offsets, inside = tiles.cell_offsets(cells[0], cells[1], order, S.values, S), cells[2]
        if ids is not None:
            result = (_within_segments(result[0], ids, b + offsets, cells, S),)
        if out is not None:
            tiles.store_number(out + offsets, result, inside, S.values)
        if da is not None:
            counts = inside
            if resets is not None:
                counts &= ~tiles.resets_of_cells(resets, start, first, S)
            slope = maps.multiply(result, maps.conjugate(previous))
            slope = maps.select(counts, slope, maps.filled(slope, 0))
            if S.gates.time_stride == 0:
                sum_a = maps.add(sum_a, tiles.sum_over_time(slope, S))
            else:
                tiles.store_number(da + offsets, slope, inside, S.values)

    if da is not None and S.gates.time_stride == 0:
        tiles.store_number(da + first_tile * (S.parts * S.columns) + ends, sum_a, exists, S.ends)
    run = tl.arange(0, S.runs)[None, :]  # every run has the same carry
    is_last = exists & (run == 0) & (first_tile == (S.tiles - 1 if S.looks_back else 0))
    if final is not None:
        tiles.store_number(final + ends + run * 0, carry[1], is_last, S.ends)
    if product is not None:
        tiles.store_number(product + ends + run * 0, carry[0], is_last, S.ends)
