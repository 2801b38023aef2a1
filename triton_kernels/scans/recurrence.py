"""The linear recurrence `h[t] = a[t] * h[t-1] + b[t]`, its adjoint, and cumulative sums.

A column is one independent sequence. A tile is `S.width` columns by `S.runs` runs of `S.steps`
consecutive steps. A thread walks a run in registers to find its map (see `maps.py`), the threads
scan those maps, and each walks its run again from the state that enters it.

With many columns a program takes all the tiles of its columns in turn. With few, each tile has a
program of its own, and `look_back.py` joins them. Either way each array is read once.

`S` is a `plans.RecurrencePlan`, and a `LAYOUT` a `plans.Layout`.
"""

import triton
import triton.language as tl

from ..common import program, store, strided
from . import maps
from .exchange import stack, unstack
from .look_back import earlier_tiles


@triton.jit
def _gate_type(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return x.to(tl.float64 if S.is_double else tl.float32)


@triton.jit
def _widen(x: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Casts to the type that the state is carried in."""
    if x.dtype.is_floating():
        return _gate_type(x, S)
    else:
        return x.to(tl.int64 if S.is_double else tl.int32)


@triton.jit
def _in_each_part(x: tl.tensor, S: tl.constexpr) -> tl.tuple:
    return (x,) if S.parts == 1 else (x, x)


@triton.jit
def _columns(first: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, S.width)[:, None]


@triton.jit
def _indices(start: tl.tensor, first: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns the time and the column of each cell of a tile, as it is loaded and stored.

    A wide tile is `[steps, width, runs]`, which gives each thread whole runs. A narrow one is
    `[runs, steps, width]`, as in memory, and is transposed through shared memory.
    """
    step, column, run = tl.arange(0, S.steps), tl.arange(0, S.width), tl.arange(0, S.runs)
    if S.is_narrow:
        time = run[:, None, None] * S.steps + step[None, :, None]
        return start + time, first + column[None, None, :]
    else:
        time = run[None, None, :] * S.steps + step[:, None, None]
        return start + time, first + column[None, :, None]


@triton.jit
def _inside(time: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tensor:
    mask = tl.full((time + column).shape, True, tl.int1)
    if S.length % (S.steps * S.runs) != 0:
        mask &= time < S.length
    if S.columns % S.width != 0:
        mask &= column < S.columns
    return mask


@triton.jit
def _offsets(time: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    return time * LAYOUT.time_stride + column * 0 + strided(column, LAYOUT.column_terms)


@triton.jit
def _cells(time: tl.tensor, column: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """`_offsets` for a whole tile. A thread gets `LAYOUT.vector` columns, if that is not 0."""
    offsets = _offsets(time, column, LAYOUT)
    if LAYOUT.vector > 0:
        offsets = tl.max_contiguous(offsets, (1, tl.constexpr(LAYOUT.vector), 1))
    return offsets


@triton.jit
def _load_steps(
    array: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    OTHER: tl.constexpr,
    LAYOUT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns a tile as one `[width, runs]` for each step, with `OTHER` outside the array."""
    if LAYOUT.is_tiled:
        time, column = _indices(start, first, S)
        offsets = _cells(_rows(order, time, S), column, LAYOUT)
        tile = tl.load(array + offsets, mask=_inside(time, column, S), other=OTHER)
        if S.is_narrow:
            tile = tl.permute(tile, (1, 2, 0))
        return unstack(tile)
    else:  # the array is broadcast over the tile's steps or columns, so less is loaded
        column, steps = first if LAYOUT.is_shared else _columns(first, S), ()
        for step in tl.static_range(tl.constexpr(S.steps)):
            time = start + step + tl.arange(0, S.runs)[None, :] * S.steps
            if LAYOUT.time_stride == 0:
                value = tl.load(array + _offsets(0, column, LAYOUT), column < S.columns, OTHER)
                value = tl.where(_inside(time, first, S), value, OTHER)
            else:
                offsets = _offsets(_rows(order, time, S), column, LAYOUT)
                value = tl.load(array + offsets, mask=_inside(time, column, S), other=OTHER)
            steps += (value,)
        return steps


@triton.jit
def _rows(order: tl.tensor, time: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Returns the row of the data that each step takes."""
    if order is None:
        return time
    else:
        return tl.load(order + time, mask=time < S.length, other=0).to(time.dtype)


@triton.jit
def _load_numbers(
    array: tl.tensor,
    order: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    OTHER: tl.constexpr,
    LAYOUT: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """`_load_steps` for real or complex numbers."""
    real, numbers = _load_steps(array, order, start, first, OTHER, LAYOUT, S), ()
    if S.parts == 2:
        imaginary = _load_steps(array + LAYOUT.part_stride, order, start, first, 0, LAYOUT, S)
    for step in tl.static_range(tl.constexpr(S.steps)):
        number = (_widen(real[step], S),)
        if S.parts == 2:
            number += (_widen(imaginary[step], S),)
        numbers += (number,)
    return numbers


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """Loads a number whose parts lie `STRIDE` apart."""
    number = ()
    for part in tl.static_range(tl.constexpr(S.parts)):
        number += (_widen(tl.load(pointers + part * STRIDE, mask=mask, other=0), S),)
    return number


@triton.jit
def _store(pointers: tl.tensor, number: tl.tuple, mask: tl.tensor, STRIDE: tl.constexpr) -> None:
    for part in tl.static_range(len(number)):
        store(pointers + part * STRIDE, number[part], mask)


@triton.jit
def _as_tile(numbers: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Stacks a number for each step into one number in the shape of `_indices`."""
    number = ()
    for part in tl.static_range(tl.constexpr(S.parts)):
        steps = ()
        for step in tl.static_range(len(numbers)):
            steps += (numbers[step][part],)
        number += (tl.permute(stack(steps), (2, 0, 1)) if S.is_narrow else stack(steps),)
    return number


@triton.jit
def _walk(h: tl.tuple, a: tl.tuple, b: tl.tuple, resets: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Walks each run from the state `h`. Returns the run's map if `h` is 0, and each step's result.

    The adjoint carries `a[t] * g[t]`, which is what step t hands to the step before it, and its
    result is the cotangent `g[t]` of `h[t]`.
    """
    product, results = maps.filled(_in_each_part(_gate_type(h[0], S), S), 1), ()
    for i in tl.static_range(tl.constexpr(S.steps)):
        gate, value, is_reset = _of_step(a, b, resets, product, S.steps - 1 - i if S.reverse else i)
        if S.is_adjoint:
            gate, result = maps.conjugate(gate), maps.add(h, value)
            h = maps.select(is_reset, maps.filled(h, 0), maps.gated(gate, result, S))
        else:
            before = maps.select(is_reset, maps.filled(h, 0), h)
            h = maps.select(is_reset, value, maps.add(maps.gated(gate, h, S), value))
            result = before if S.is_exclusive else h
        marked = maps.filled(product, float("nan"))
        product = maps.select(is_reset, marked, maps.multiply(gate, product))
        results = (result,) + results if S.reverse else results + (result,)
    return (product, h), results


@triton.jit
def _of_step(
    a: tl.tuple, b: tl.tuple, resets: tl.tuple, like: tl.tuple, STEP: tl.constexpr
) -> tl.tuple:
    """Returns one step's gate, value and reset. `a` and `resets` may be empty."""
    gate = a[STEP] if len(a) > 0 else maps.filled(like, 1)
    return gate, b[STEP], resets[STEP] != 0 if len(resets) > 0 else tl.full((), False, tl.int1)


@triton.jit
def _without_dropped_rows(
    result: tl.tensor,
    ids: tl.tensor,
    cells: tl.tensor,
    time: tl.tensor,
    mask: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Gives 0 to the rows of a cumulative sum that no segment holds, and marks the invalid ones."""
    segment = tl.load(ids + time, mask=time < S.length, other=0)
    is_marked = mask & (segment == S.invalid_id)
    if S.is_gradient:  # a bad result that the loss does not use leaves the gradient finite
        is_marked &= tl.load(cells, mask=is_marked, other=0) != 0
    mark = tl.full(
        (), float("nan") if result.dtype.is_floating() else S.invalid_value, result.dtype
    )
    return tl.where(segment >= 0, result, tl.where(is_marked, mark, 0))


@triton.jit
def _previous_states(
    h: tl.tensor, edge: tl.tensor, start: tl.tensor, first: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Loads the tile of states that the forward pass multiplied by the gates. `edge` came first."""
    time, column = _indices(start, first, S)
    is_edge, mask = time == (0 if S.reverse else S.length - 1), _inside(time, column, S)
    offsets = _cells(time + (-1 if S.reverse else 1), column, S.values)
    previous = _load(h + offsets, mask & ~is_edge, S.values.part_stride, S)
    if edge is not None:
        initial = _load(
            edge + _offsets(0, column, S.ends), column < S.columns, S.ends.part_stride, S
        )
        previous = maps.select(is_edge, initial, previous)
    return previous


@triton.jit
def _sum_over_time(x: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Sums a number in the shape of `_indices` to `[width, 1]`."""
    number = ()
    for part in tl.static_range(len(x)):
        number += (tl.sum(tl.sum(x[part], 0), 0 if S.is_narrow else 1)[:, None],)
    return number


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
    first, span = number % S.blocks * S.width, number // S.blocks
    column = _columns(first, S)
    ends, exists = _offsets(0, column, S.ends), column < S.columns

    zero = _in_each_part(_widen(tl.zeros((S.width, S.runs), b.dtype.element_ty), S), S)
    carry = maps.filled(_in_each_part(_gate_type(zero[0], S), S), 1), zero
    if initial is not None:
        carry = carry[0], maps.add(zero, _load(initial + ends, exists, S.ends.part_stride, S))
    sum_a = _in_each_part(_gate_type(tl.zeros((S.width, 1), tl.float32), S), S)

    for turn in tl.range(1 if S.looks_back else S.tiles, num_stages=S.stages):
        tile = span + turn
        start = (S.tiles - 1 - tile if S.reverse else tile) * (S.steps * S.runs)
        values = _load_numbers(b, order, start, first, 0, S.values, S)
        gates, flags = (), ()
        if a is not None:
            gates = _load_numbers(a, None, start, first, 1, S.gates, S)
        if resets is not None:
            flags = _load_steps(resets, None, start, first, 0, S.resets, S)
        if da is not None:
            previous = _previous_states(h, edge, start, first, S)

        runs, _ = _walk(zero, gates, values, flags, S)
        before, total = maps.scan(runs, S.reverse, S)
        if S.looks_back:
            carry = maps.compose(carry, earlier_tiles(board, total, tile, column, S), S)
        _, results = _walk(maps.apply(before, carry[1], S), gates, values, flags, S)
        carry = maps.compose(carry, total, S)

        time, cell_column = _indices(start, first, S)
        offsets = _cells(_rows(order, time, S), cell_column, S.values)
        mask, result = _inside(time, cell_column, S), _as_tile(results, S)
        if ids is not None:
            result = (_without_dropped_rows(result[0], ids, b + offsets, time, mask, S),)
        if out is not None:
            _store(out + offsets, result, mask, S.values.part_stride)
        if da is not None:
            counts = mask
            if resets is not None:
                shared = first if S.resets.is_shared else cell_column
                flag = tl.load(
                    resets + _offsets(time, shared, S.resets), _inside(time, shared, S), 0
                )
                counts &= flag == 0
            slope = maps.multiply(result, maps.conjugate(previous))
            slope = maps.select(counts, slope, maps.filled(slope, 0))
            if S.gates.time_stride == 0:
                sum_a = maps.add(sum_a, _sum_over_time(slope, S))
            else:
                _store(da + offsets, slope, mask, S.values.part_stride)

    if da is not None and S.gates.time_stride == 0:
        _store(da + span * (S.parts * S.columns) + ends, sum_a, exists, S.ends.part_stride)
    run = tl.arange(0, S.runs)[None, :]
    is_last = exists & (run == 0) & (span == (S.tiles - 1 if S.looks_back else 0))
    if final is not None:
        _store(final + ends + run * 0, carry[1], is_last, S.ends.part_stride)
    if product is not None:
        _store(product + ends + run * 0, carry[0], is_last, S.ends.part_stride)
