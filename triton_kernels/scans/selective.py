"""Mamba's selective scan, forward and backward. `S` is a `selective_plans.SelectivePlan`.

A program owns a block of one example's channels. It walks a span of the sequence with the state in
registers, one chunk of `S.chunk` unrolled steps at a time. Forward saves the state that enters each
chunk, and backward computes the chunk's other states again from that one.

`selective_arrays.py` has the layout. `inputs` is `(u, dt, dy, B, C, resets)`, with None for those
that a kernel does not read, and `rates` is `A * log2(e)`.
"""

import triton
import triton.language as tl

from ..common import instruction
from . import selective_arrays as arrays
from .selective_arrays import Place, by_channel, by_state, load_own, load_state, store_state

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _exp2(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float64:
        return tl.exp2(x)
    else:
        return instruction("ex2.approx.ftz.f32 $0, $1;", x)


@triton.jit
def _chunks(at: Place, S: tl.constexpr) -> tl.tuple:
    """Returns the span's first chunk, and the one after its last."""
    return at.span * S.span_chunks, tl.minimum((at.span + 1) * S.span_chunks, S.chunks)


@triton.jit
def _plus(total: tl.tensor, steps: tl.tuple) -> tl.tensor:
    for t in tl.static_range(len(steps)):
        total += steps[t]
    return total


@triton.jit
def _advance(
    h: tl.tensor, rates: tl.tensor, inputs: tl.tuple, start: tl.tensor, at: Place, S: tl.constexpr
) -> tl.tuple:
    """Returns the state before each step of a chunk, which is 0 at a reset, and that after it."""
    u, dt, _, B, _, resets = inputs
    u, dt, B = by_channel(u, start, at, S), by_channel(dt, start, at, S), by_state(B, start, at, S)
    bits, before, after = arrays.reset_bits(resets, start, at, S), (), ()
    for t in tl.static_range(tl.constexpr(S.chunk)):
        is_reset = bits & (1 << t) != 0
        before += (tl.where(is_reset, 0, h),)
        h = tl.fma(_exp2(tl.where(is_reset, 0, dt[t]) * rates), before[t], dt[t] * u[t] * B[t])
        after += (h,)
    return before, after


@triton.jit
def _retreat(
    g: tl.tensor, rates: tl.tensor, inputs: tl.tuple, start: tl.tensor, at: Place, S: tl.constexpr
) -> tl.tuple:
    """Returns for each step of a chunk the cotangents of the states before and after it.

    `g` is the cotangent of the state before the next chunk.
    """
    _, dt, dy, _, C, resets = inputs
    dt, dy = by_channel(dt, start, at, S), by_channel(dy, start, at, S)
    C, bits = by_state(C, start, at, S), arrays.reset_bits(resets, start, at, S)
    before, after = (), ()
    for t in tl.static_range(tl.constexpr(S.chunk - 1), -1, -1):
        after = (tl.fma(dy[t], C[t], g),) + after
        g = tl.where(bits & (1 << t) != 0, 0, after[0] * _exp2(dt[t] * rates))
        before = (g,) + before
    return before, after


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
    at, inputs = arrays.place(S), (u, dt, None, B, C, resets)
    span, rates = at.example * S.spans + at.span, load_state(A, 0, at, S) * LOG2_E
    h, elapsed = load_state(entering, span, at, S), tl.zeros(at.channel.shape, rates.dtype)
    if D is not None:
        skip = arrays.load_skip(D, at, S)

    first, end = _chunks(at, S)
    fetched = arrays.prefetch(inputs, first * S.chunk, at, S)
    checksum = tl.zeros((S.threads,), tl.float32)
    for chunk in range(first, end):
        start, checksum = chunk * S.chunk, arrays.consume(checksum, fetched)
        fetched = arrays.prefetch(inputs, start + S.chunk, at, S)
        store_state(saved, at.example * S.chunks + chunk, h, at, S)
        states = _advance(h, rates, inputs, start, at, S)[1]
        h = states[S.chunk - 1]
        if decays is not None:
            elapsed = _plus(elapsed, by_channel(dt, start, at, S))
        if y is not None:
            readout, parts = by_state(C, start, at, S), ()
            for t in tl.static_range(tl.constexpr(S.chunk)):
                parts += (tl.sum(states[t] * readout[t], 1),)
            result = arrays.over_states(parts, S)
            if D is not None:
                result += skip * load_own(u, start, at, S)
            arrays.store_own(y, result, start, at, S)

    store_state(leaving, span, h, at, S)
    store_state(decays, span, _exp2(elapsed * rates), at, S)
    arrays.store_checksum(checksums, checksum, S)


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
    at, inputs = arrays.place(S), (None, dt, dy, None, C, resets)
    span, rates = at.example * S.spans + at.span, load_state(A, 0, at, S) * LOG2_E
    g, elapsed = tl.zeros_like(rates), tl.zeros(at.channel.shape, rates.dtype)

    first, end = _chunks(at, S)
    fetched = arrays.prefetch(inputs, (end - 1) * S.chunk, at, S)
    checksum = tl.zeros((S.threads,), tl.float32)
    for done in range(end - first):
        start, checksum = (end - 1 - done) * S.chunk, arrays.consume(checksum, fetched)
        fetched = arrays.prefetch(inputs, start - S.chunk, at, S)
        g = _retreat(g, rates, inputs, start, at, S)[0][0]
        elapsed = _plus(elapsed, by_channel(dt, start, at, S))

    store_state(leaving, span, g, at, S)
    store_state(decays, span, _exp2(elapsed * rates), at, S)
    arrays.store_checksum(checksums, checksum, S)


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
    at, inputs = arrays.place(S), (u, dt, dy, B, C, resets)
    span, rates = at.example * S.spans + at.span, load_state(A, 0, at, S) * LOG2_E
    g = load_state(entering, span, at, S)
    sum_A, sum_D = tl.zeros_like(g), tl.zeros((S.thread_channels, S.threads), g.dtype)
    if D is not None:
        skip = arrays.load_skip(D, at, S)

    first, end = _chunks(at, S)
    fetched = arrays.prefetch(inputs, (end - 1) * S.chunk, at, S)
    checksum = tl.zeros((S.threads,), tl.float32)
    h = load_state(saved, at.example * S.chunks + end - 1, at, S)
    for done in range(end - first):
        chunk = end - 1 - done
        start, checksum = chunk * S.chunk, arrays.consume(checksum, fetched)
        before, after = _advance(h, rates, inputs, start, at, S)
        slopes, for_C = by_channel(dy, start, at, S), ()
        for t in tl.static_range(tl.constexpr(S.chunk)):
            for_C += (tl.sum(after[t] * slopes[t], 0),)
        arrays.store_over_channels(dC, for_C, start, at, S)

        # The states take half the registers, so after that store the inputs are loaded anew.
        fetched = arrays.prefetch(inputs, start - S.chunk, at, S)
        h = load_state(saved, at.example * S.chunks + tl.maximum(chunk - 1, 0), at, S)
        d_before, d_after = _retreat(g, rates, inputs, start, at, S)
        values, sizes = by_channel(u, start, at, S), by_channel(dt, start, at, S)
        g, weights = d_before[0], by_state(B, start, at, S)
        for_B, for_input, for_decay = (), (), ()  # the input is dt * u
        for t in tl.static_range(tl.constexpr(S.chunk - 1), -1, -1):
            d_exponent = d_before[t] * before[t]
            sum_A += d_exponent * sizes[t]
            for_decay = (tl.sum(d_exponent * rates, 1),) + for_decay
            for_input = (tl.sum(d_after[t] * weights[t], 1),) + for_input
            for_B = (tl.sum(d_after[t] * (sizes[t] * values[t]), 0),) + for_B

        own_u, d_input = load_own(u, start, at, S), arrays.over_states(for_input, S)
        d_size = d_input * own_u + arrays.over_states(for_decay, S) * LN_2
        d_value = d_input * load_own(dt, start, at, S)
        if D is not None:
            own_dy = load_own(dy, start, at, S)
            d_value += skip * own_dy
            sum_D += tl.sum(own_dy * own_u, 0)
        arrays.store_over_channels(dB, for_B, start, at, S)
        arrays.store_own(du, d_value, start, at, S)
        arrays.store_own(ddt, d_size, start, at, S)

    store_state(leaving, span, g, at, S)
    store_state(dA, span, sum_A, at, S)
    if D is not None:
        arrays.store_over_steps(dD, span, sum_D, at, S)
    arrays.store_checksum(checksums, checksum, S)
