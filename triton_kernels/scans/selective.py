"""Mamba's selective scan, forward and backward. `S` is a `selective_plans.SelectivePlan`.

A program owns a block of one example's channels. It walks a span of the sequence with the state in
registers, one chunk of `S.chunk` unrolled steps at a time. Forward saves the state that enters each
chunk, and backward computes the chunk's other states again from that one.

Every tensor is `[channels, states, threads]`, with 1 for an axis that it does not depend on: a
thread holds `S.thread_channels` channels by `S.thread_states` states. `S.state_lanes` neighbouring
threads share their channels. Naming the threads as an axis fixes Triton's layout, so that only
`sum_and_scatter` and the sums over warps move data between threads.

The kernels are bound by instructions, so each step loads what it needs straight from L1, and
`_prefetch` brings the next chunk there.
"""

import triton
import triton.language as tl

from ..common import instruction, program, store, widen
from .exchange import stack, sum_and_scatter, unstack

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _exp2(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.exp2(x)
    else:
        return instruction("ex2.approx.ftz.f32 $0, $1;", x)


@triton.jit
def _threads(S: tl.constexpr) -> tl.tensor:
    return tl.arange(0, S.threads)[None, None, :]


@triton.jit
def _place(S: tl.constexpr) -> tl.tuple:
    """Returns this program's example, span and block, and each thread's channels and states."""
    number, thread = program(S.huge), _threads(S)
    block, span = number % S.blocks, number // S.blocks % S.spans
    channel = block * S.block_channels + thread // S.state_lanes * S.thread_channels
    channel += tl.arange(0, S.thread_channels)[:, None, None]
    state = thread % S.state_lanes * S.thread_states
    state += tl.arange(0, S.thread_states)[None, :, None]
    return number // (S.blocks * S.spans), span, block, channel, state


@triton.jit
def _below(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns `index < SIZE`, which costs nothing if whole blocks cover the size."""
    if SIZE % BLOCK == 0:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < SIZE


@triton.jit
def _cells(array: tl.tensor, index: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns the pointers to `array[index]` of `[*, channels, states]`, and their mask."""
    _, _, _, channel, state = place
    mask = _below(channel, S.channels, S.block_channels) & _below(state, S.states, S.block_states)
    return array + ((index * S.channels + channel) * S.states + state), mask


@triton.jit
def _load_cells(array: tl.tensor, index: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Returns `array[index]` of `[*, channels, states]`, or zeros if the array is None."""
    if array is None:
        shape: tl.constexpr = (S.thread_channels, S.thread_states, S.threads)
        return tl.zeros(shape, tl.float64 if S.is_double else tl.float32)
    else:
        pointers, mask = _cells(array, index, place, S)
        return tl.load(pointers, mask=mask, other=0)


@triton.jit
def _store_cells(
    array: tl.tensor, index: tl.tensor, value: tl.tensor, place: tl.tuple, S: tl.constexpr
) -> None:
    if array is not None:
        pointers, mask = _cells(array, index, place, S)
        tl.store(pointers, value, mask=mask)


@triton.jit
def _of_channels(
    array: tl.tensor, step: tl.tensor, start: tl.tensor, place: tl.tuple, S: tl.constexpr
) -> tl.tuple:
    """Returns the pointers and mask of the steps `start + step` in `[batch, length, channels]`.

    They are `[steps, channels, threads]`.
    """
    example, _, _, channel, _ = place
    channel = tl.permute(channel, (1, 0, 2))
    mask = _below(channel, S.channels, S.block_channels) & _below(start + step, S.length, S.chunk)
    return array + ((example * S.length + start) * S.channels + channel) + step * S.channels, mask


@triton.jit
def _load_channels(
    array: tl.tensor, step: tl.tensor, start: tl.tensor, place: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    pointers, mask = _of_channels(array, step, start, place, S)
    return tl.load(pointers, mask=mask, other=0).to(tl.float64 if S.is_double else tl.float32)


@triton.jit
def _each(tile: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Returns a tile's steps, each in `SHAPE`."""
    parts, steps = unstack(tile), ()
    for i in tl.static_range(len(parts)):
        steps += (tl.reshape(parts[i], SHAPE),)
    return steps


@triton.jit
def _channels(array: tl.tensor, start: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns each step of a chunk of `u`, `dt` or `dy`."""
    tile = _load_channels(array, tl.arange(0, S.chunk)[:, None, None], start, place, S)
    return _each(tile, (S.thread_channels, 1, S.threads))


@triton.jit
def _states(array: tl.tensor, start: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns each step of a chunk of `B` or `C`."""
    example, _, _, _, state = place
    step = tl.arange(0, S.chunk)[:, None, None]
    mask = _below(state, S.states, S.block_states) & _below(start + step, S.length, S.chunk)
    pointers = array + ((example * S.length + start) * S.states + state) + step * S.states
    return _each(widen(tl.load(pointers, mask=mask, other=0)), (1, S.thread_states, S.threads))


@triton.jit
def _resets(resets: tl.tensor, start: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Returns whether each step of a chunk is a reset."""
    steps = ()
    for step in tl.static_range(tl.constexpr(S.chunk)):
        if resets is None:
            steps += (tl.full((), False, tl.int1),)
        else:
            mask = _below(start + step, S.length, S.chunk)
            steps += (tl.load(resets + (place[0] * S.length + start) + step, mask, 0) != 0,)
    return steps


@triton.jit
def _touch(
    array: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    place: tl.tuple,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Loads one element for each thread, spread evenly over a chunk of `[batch, length, WIDTH]`."""
    if array is None:
        return ()
    else:
        cell = _threads(S) * (S.chunk * BLOCK) // S.threads
        step = tl.minimum(start + cell // BLOCK, S.length - 1)
        column = tl.minimum(first + cell % BLOCK, WIDTH - 1)
        return (tl.load(array + ((place[0] * S.length + step) * WIDTH + column)),)


@triton.jit
def _prefetch(inputs: tl.tuple, chunk: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tuple:
    """Starts to load a chunk of each input into L1. Returns a few elements, for `_consume`."""
    u, dt, dy, B, C, resets = inputs
    start, first, found = tl.maximum(chunk, 0) * S.chunk, place[2] * S.block_channels, ()
    if S.prefetches:
        found += _touch(u, start, first, place, S.channels, S.block_channels, S)
        found += _touch(dt, start, first, place, S.channels, S.block_channels, S)
        found += _touch(dy, start, first, place, S.channels, S.block_channels, S)
        found += _touch(B, start, 0, place, S.states, S.block_states, S)
        found += _touch(C, start, 0, place, S.states, S.block_states, S)
        found += _touch(resets, start, 0, place, 1, 1, S)
    return found


@triton.jit
def _consume(checksum: tl.tensor, fetched: tl.tuple) -> tl.tensor:
    """Adds prefetched elements to a sum that is stored, or the compiler would drop their loads."""
    for i in tl.static_range(len(fetched)):
        checksum += fetched[i].to(tl.float32)
    return checksum


@triton.jit
def _chunks(span: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """Returns a span's first chunk, and the one after its last."""
    return span * S.span_chunks, tl.minimum((span + 1) * S.span_chunks, S.chunks)


@triton.jit
def _advance(
    h: tl.tensor,
    rates: tl.tensor,
    inputs: tl.tuple,
    start: tl.tensor,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns `h`, and the state after each step of a chunk. `rates` is `A * log2(e)`."""
    u, dt, _, B, _, resets = inputs
    u, dt = _channels(u, start, place, S), _channels(dt, start, place, S)
    B, resets, states = _states(B, start, place, S), _resets(resets, start, place, S), (h,)
    for t in tl.static_range(tl.constexpr(S.chunk)):
        added = dt[t] * u[t] * B[t]
        advanced = tl.where(resets[t], added, tl.fma(_exp2(dt[t] * rates), states[t], added))
        states += (tl.where(_below(start + t, S.length, S.chunk), advanced, states[t]),)
    return states


@triton.jit
def _retreat(
    g: tl.tensor,
    rates: tl.tensor,
    inputs: tl.tuple,
    start: tl.tensor,
    place: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns for each step of a chunk the cotangent of its state, and what it hands back.

    `g` is what the next chunk handed back.
    """
    _, dt, dy, _, C, resets = inputs
    dt, dy = _channels(dt, start, place, S), _channels(dy, start, place, S)
    C, resets = _states(C, start, place, S), _resets(resets, start, place, S)
    cotangents, handed_back = (), ()
    for t in tl.static_range(tl.constexpr(S.chunk - 1), -1, -1):
        cotangents = (tl.fma(dy[t], C[t], g),) + cotangents
        g = tl.where(resets[t], 0, cotangents[0] * _exp2(dt[t] * rates))
        handed_back = (g,) + handed_back
    return cotangents, handed_back


@triton.jit
def _elapsed(dt: tl.tensor, start: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Returns the sum of a chunk's `dt`."""
    tile = _load_channels(dt, tl.arange(0, S.chunk)[:, None, None], start, place, S)
    return tl.reshape(tl.sum(tile, 0), (S.thread_channels, 1, S.threads))


@triton.jit
def _own_steps(S: tl.constexpr) -> tl.tensor:
    """Returns the steps of a chunk whose sums `_over_states` leaves with each thread."""
    return tl.arange(0, S.chunk // S.group)[:, None, None] * S.group + _threads(S) % S.group


@triton.jit
def _over_states(parts: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Finishes each step's sum over states, as `[own steps, channels, threads]`."""
    return stack(sum_and_scatter(parts, 1, S.state_lanes))


@triton.jit
def _store_own_steps(
    array: tl.tensor, value: tl.tensor, start: tl.tensor, place: tl.tuple, S: tl.constexpr
) -> None:
    pointers, mask = _of_channels(array, _own_steps(S), start, place, S)
    store(pointers, value, mask & _below(_threads(S) % S.state_lanes, S.group, S.state_lanes))


@triton.jit
def _skip_weights(D: tl.tensor, place: tl.tuple, S: tl.constexpr) -> tl.tensor:
    channel = tl.permute(place[3], (1, 0, 2))
    return tl.load(D + channel, mask=_below(channel, S.channels, S.block_channels), other=0)


@triton.jit
def selective_scan(
    u: tl.tensor,
    dt: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    D: tl.tensor,
    resets: tl.tensor,
    entering: tl.tensor,
    y: tl.tensor,
    saved: tl.tensor,
    leaving: tl.tensor,
    decays: tl.tensor,
    checksums: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Scans each span from its `entering` state, and writes those outputs that are not None.

    `saved` gets the state that enters each chunk. `leaving` gets the state after each span, and
    `decays` the product of the span's gates.
    """
    place = _place(S)
    example, span, _, _, _ = place
    inputs = (u, dt, None, B, C, resets)
    rates = _load_cells(A, 0, place, S) * LOG2_E
    h = _load_cells(entering, example * S.spans + span, place, S)
    elapsed = tl.zeros((S.thread_channels, 1, S.threads), h.dtype)
    if D is not None:
        skip = _skip_weights(D, place, S)

    first, end = _chunks(span, S)
    fetched, checksum = _prefetch(inputs, first, place, S), tl.zeros((1, 1, S.threads), tl.float32)
    for chunk in range(first, end):
        checksum = _consume(checksum, fetched)
        fetched = _prefetch(inputs, chunk + 1, place, S)
        _store_cells(saved, example * S.chunks + chunk, h, place, S)
        start = chunk * S.chunk
        states = _advance(h, rates, inputs, start, place, S)
        h = states[S.chunk]
        if decays is not None:
            elapsed += _elapsed(dt, start, place, S)
        if y is not None:
            readout, parts = _states(C, start, place, S), ()
            for t in tl.static_range(tl.constexpr(S.chunk)):
                parts += (tl.sum(states[t + 1] * readout[t], 1),)
            result = _over_states(parts, S)
            if D is not None:
                result += skip * _load_channels(u, _own_steps(S), start, place, S)
            _store_own_steps(y, result, start, place, S)

    _store_cells(leaving, example * S.spans + span, h, place, S)
    _store_cells(decays, example * S.spans + span, _exp2(elapsed * rates), place, S)
    tl.store(checksums + program(S.huge) * S.threads + _threads(S), checksum)


@triton.jit
def selective_scan_adjoint(
    dt: tl.tensor,
    A: tl.tensor,
    C: tl.tensor,
    resets: tl.tensor,
    dy: tl.tensor,
    leaving: tl.tensor,
    decays: tl.tensor,
    checksums: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes the cotangent that each span's own `dy` gives the state before it, and its decay."""
    place = _place(S)
    example, span, _, _, _ = place
    inputs = (None, dt, dy, None, C, resets)
    rates = _load_cells(A, 0, place, S) * LOG2_E
    g = _load_cells(None, 0, place, S)
    elapsed = tl.zeros((S.thread_channels, 1, S.threads), g.dtype)

    first, end = _chunks(span, S)
    fetched = _prefetch(inputs, end - 1, place, S)
    checksum = tl.zeros((1, 1, S.threads), tl.float32)
    for done in range(end - first):
        chunk = end - 1 - done
        checksum = _consume(checksum, fetched)
        fetched = _prefetch(inputs, chunk - 1, place, S)
        g = _retreat(g, rates, inputs, chunk * S.chunk, place, S)[1][0]
        elapsed += _elapsed(dt, chunk * S.chunk, place, S)

    _store_cells(leaving, example * S.spans + span, g, place, S)
    _store_cells(decays, example * S.spans + span, _exp2(elapsed * rates), place, S)
    tl.store(checksums + program(S.huge) * S.threads + _threads(S), checksum)


@triton.jit
def _store_over_channels(
    array: tl.tensor, parts: tl.tuple, start: tl.tensor, place: tl.tuple, S: tl.constexpr
) -> None:
    """Sums each step's `[states, threads]` over the block's channels, for `B`'s or `C`'s gradient.

    `array` is `[batch, blocks, length, states]`.
    """
    example, _, block, _, _ = place
    lanes: tl.constexpr = max(32 // S.state_lanes, 1)  # a warp's threads that share their states
    width: tl.constexpr = lanes * S.state_lanes
    sums = stack(sum_and_scatter(parts, S.state_lanes, lanes))
    sums = tl.sum(tl.reshape(sums, (sums.shape[0], S.thread_states, S.threads // width, width)), 2)
    thread = tl.arange(0, width)[None, None, :]
    step = tl.arange(0, sums.shape[0])[:, None, None] * lanes + thread // S.state_lanes
    state = thread % S.state_lanes * S.thread_states + tl.arange(0, S.thread_states)[None, :, None]
    mask = _below(step, S.chunk, lanes) & _below(start + step, S.length, S.chunk)
    row = (example * S.blocks + block) * S.length + start + step
    tl.store(array + (row * S.states + state), sums, mask & _below(state, S.states, S.block_states))


@triton.jit
def selective_scan_backward(
    u: tl.tensor,
    dt: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    D: tl.tensor,
    resets: tl.tensor,
    saved: tl.tensor,
    dy: tl.tensor,
    entering: tl.tensor,
    du: tl.tensor,
    ddt: tl.tensor,
    dA: tl.tensor,
    dB: tl.tensor,
    dC: tl.tensor,
    dD: tl.tensor,
    leaving: tl.tensor,
    checksums: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Walks each span backwards from `entering`, the cotangent of its last state.

    `dA` and `dD` get a partial sum for each span, and `dB` and `dC` one for each block of channels.
    `leaving` gets the cotangent of the state before the span.
    """
    place = _place(S)
    example, span, _, channel, _ = place
    inputs = (u, dt, dy, B, C, resets)
    rates = _load_cells(A, 0, place, S) * LOG2_E
    g = _load_cells(entering, example * S.spans + span, place, S)
    sum_A, sum_D = tl.zeros_like(g), tl.zeros((S.thread_channels, S.threads), g.dtype)
    if D is not None:
        skip = _skip_weights(D, place, S)

    first, end = _chunks(span, S)
    fetched = _prefetch(inputs, end - 1, place, S)
    checksum = tl.zeros((1, 1, S.threads), tl.float32)
    h = _load_cells(saved, example * S.chunks + end - 1, place, S)
    for done in range(end - first):
        chunk = end - 1 - done
        start, checksum = chunk * S.chunk, _consume(checksum, fetched)
        states = _advance(h, rates, inputs, start, place, S)
        slopes, for_C = _channels(dy, start, place, S), ()
        for t in tl.static_range(tl.constexpr(S.chunk)):
            for_C += (tl.sum(states[t + 1] * slopes[t], 0),)
        _store_over_channels(dC, for_C, start, place, S)

        # The inputs are loaded again, since the states take most of the registers.
        fetched = _prefetch(inputs, chunk - 1, place, S)
        h = _load_cells(saved, example * S.chunks + tl.maximum(chunk - 1, 0), place, S)
        cotangents, handed_back = _retreat(g, rates, inputs, start, place, S)
        g, is_reset = handed_back[0], _resets(resets, start, place, S)
        values, sizes = _channels(u, start, place, S), _channels(dt, start, place, S)
        weights = _states(B, start, place, S)
        for_B, for_input, for_decay = (), (), ()  # the input is dt * u
        for t in tl.static_range(tl.constexpr(S.chunk - 1), -1, -1):
            d_exponent = tl.where(is_reset[t], 0, handed_back[t] * states[t])
            sum_A += d_exponent * sizes[t]
            for_decay = (tl.sum(d_exponent * rates, 1),) + for_decay
            for_input = (tl.sum(cotangents[t] * weights[t], 1),) + for_input
            for_B = (tl.sum(cotangents[t] * (sizes[t] * values[t]), 0),) + for_B

        own_u, d_input = (
            _load_channels(u, _own_steps(S), start, place, S),
            _over_states(for_input, S),
        )
        d_size = d_input * own_u + _over_states(for_decay, S) * LN_2
        d_u = d_input * _load_channels(dt, _own_steps(S), start, place, S)
        if D is not None:
            own_dy = _load_channels(dy, _own_steps(S), start, place, S)
            d_u += skip * own_dy
            sum_D += tl.sum(own_dy * own_u, 0)
        _store_over_channels(dB, for_B, start, place, S)
        _store_own_steps(du, d_u, start, place, S)
        _store_own_steps(ddt, d_size, start, place, S)

    _store_cells(leaving, example * S.spans + span, g, place, S)
    _store_cells(dA, example * S.spans + span, sum_A, place, S)
    if D is not None:
        sum_D = tl.reshape(sum_and_scatter((sum_D,), 1, S.group)[0], channel.shape)
        is_first = (_threads(S) % S.state_lanes == 0) & (channel < S.channels)
        tl.store(dD + ((example * S.spans + span) * S.channels + channel), sum_D, mask=is_first)
    tl.store(checksums + program(S.huge) * S.threads + _threads(S), checksum)
