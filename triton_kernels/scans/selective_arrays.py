"""How the selective scan's kernels read and write. `S` is a `selective_plans.SelectivePlan`.

A state is `[channels, states, threads]`: a thread holds `S.thread_channels` channels by
`S.thread_states` states, and `S.state_lanes` neighbouring threads share their channels. Naming the
threads as an axis fixes Triton's layout, so that the other axes are registers.

The kernels are bound by instructions. So each thread loads what it needs straight from L1, where
`prefetch` has brought it, and sums over threads go through `sum_and_scatter`.

`start` is a chunk's first step, and `step` counts from there. Steps past the end read as 0, which
leaves the state as it is.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import program, store
from .exchange import stack, sum_and_scatter, unstack


class Place(NamedTuple):
    """What a program works on. `channel` and `state` are each thread's."""

    example: tl.tensor
    span: tl.tensor
    block: tl.tensor
    channel: tl.tensor
    state: tl.tensor


@triton.jit
def _threads(S: tl.constexpr) -> tl.tensor:
    return tl.arange(0, S.threads)[None, None, :]


@triton.jit
def place(S: tl.constexpr) -> Place:
    """Returns this program's place."""
    number, thread = program(S.huge), _threads(S)
    block, span = number % S.blocks, number // S.blocks % S.spans
    channel = block * S.block_channels + thread // S.state_lanes * S.thread_channels
    channel += tl.arange(0, S.thread_channels)[:, None, None]
    state = thread % S.state_lanes * S.thread_states
    state += tl.arange(0, S.thread_states)[None, :, None]
    return Place(number // (S.blocks * S.spans), span, block, channel, state)


@triton.jit
def _below(index: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns `index < SIZE`, which costs nothing if whole blocks cover the size."""
    if SIZE % BLOCK == 0:
        return tl.full(index.shape, True, tl.int1)
    else:
        return index < SIZE


@triton.jit
def _load(cells: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Loads `(pointers, mask)` in the states' dtype."""
    return tl.load(cells[0], mask=cells[1], other=0).to(tl.float64 if S.is_double else tl.float32)


# Arrays of `[*, channels, states]`.


@triton.jit
def _of_state(array: tl.tensor, index: tl.tensor, at: Place, S: tl.constexpr) -> tl.tuple:
    mask = _below(at.channel, S.channels, S.block_channels)
    mask &= _below(at.state, S.states, S.block_states)
    return array + ((index * S.channels + at.channel) * S.states + at.state), mask


@triton.jit
def load_state(array: tl.tensor, index: tl.tensor, at: Place, S: tl.constexpr) -> tl.tensor:
    """Returns `array[index]`, or zeros if the array is None."""
    if array is None:
        return tl.zeros((at.channel + at.state).shape, tl.float64 if S.is_double else tl.float32)
    else:
        return _load(_of_state(array, index, at, S), S)


@triton.jit
def store_state(
    array: tl.tensor, index: tl.tensor, value: tl.tensor, at: Place, S: tl.constexpr
) -> None:
    """Stores `array[index]`, unless the array is None."""
    if array is not None:
        pointers, mask = _of_state(array, index, at, S)
        tl.store(pointers, value, mask=mask)


# A chunk, as a tuple of steps that broadcast to a state.


@triton.jit
def _of_channels(
    array: tl.tensor, start: tl.tensor, step: tl.tensor, at: Place, S: tl.constexpr
) -> tl.tuple:
    """Returns pointers into `[batch, length, channels]` as `[steps, channels, threads]`, masked."""
    channel, row = tl.permute(at.channel, (1, 0, 2)), at.example * S.length + start
    mask = _below(channel, S.channels, S.block_channels) & _below(start + step, S.length, S.chunk)
    return array + (row * S.channels + channel) + step * S.channels, mask


@triton.jit
def _each_step(tile: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    parts, steps = unstack(tile), ()
    for i in tl.static_range(len(parts)):
        steps += (tl.reshape(parts[i], SHAPE),)
    return steps


@triton.jit
def by_channel(array: tl.tensor, start: tl.tensor, at: Place, S: tl.constexpr) -> tl.tuple:
    """Loads a chunk of `u`, `dt` or `dy`."""
    tile = _load(_of_channels(array, start, tl.arange(0, S.chunk)[:, None, None], at, S), S)
    return _each_step(tile, (S.thread_channels, 1, S.threads))


@triton.jit
def by_state(array: tl.tensor, start: tl.tensor, at: Place, S: tl.constexpr) -> tl.tuple:
    """Loads a chunk of `B` or `C`."""
    step, row = tl.arange(0, S.chunk)[:, None, None], at.example * S.length + start
    mask = _below(at.state, S.states, S.block_states) & _below(start + step, S.length, S.chunk)
    tile = _load((array + (row * S.states + at.state) + step * S.states, mask), S)
    return _each_step(tile, (1, S.thread_states, S.threads))


@triton.jit
def reset_bits(resets: tl.tensor, start: tl.tensor, at: Place, S: tl.constexpr) -> tl.tensor:
    """Returns a chunk's resets as one integer, whose bit t is that of step t."""
    if resets is None:
        return tl.full((), 0, tl.int32)
    else:
        return tl.load(resets + (at.example * S.chunks + start // S.chunk))


# Sums over states. They leave each thread with some steps of a chunk, which are its "own".


@triton.jit
def _own_steps(S: tl.constexpr) -> tl.tensor:
    return tl.arange(0, S.chunk // S.group)[:, None, None] * S.group + _threads(S) % S.group


@triton.jit
def over_states(steps: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """Sums each step's `[channels, threads]` over threads, to `[own steps, channels, threads]`."""
    return stack(sum_and_scatter(steps, 1, S.state_lanes))


@triton.jit
def load_own(array: tl.tensor, start: tl.tensor, at: Place, S: tl.constexpr) -> tl.tensor:
    """Loads each thread's own steps of `u`, `dt` or `dy`."""
    return _load(_of_channels(array, start, _own_steps(S), at, S), S)


@triton.jit
def store_own(
    array: tl.tensor, value: tl.tensor, start: tl.tensor, at: Place, S: tl.constexpr
) -> None:
    """Stores each thread's own steps. Of several threads with the same, the first does."""
    pointers, mask = _of_channels(array, start, _own_steps(S), at, S)
    store(pointers, value, mask & _below(_threads(S) % S.state_lanes, S.group, S.state_lanes))


@triton.jit
def load_skip(D: tl.tensor, at: Place, S: tl.constexpr) -> tl.tensor:
    """Loads `D`, so that it broadcasts to the own steps."""
    channel = tl.permute(at.channel, (1, 0, 2))
    return _load((D + channel, _below(channel, S.channels, S.block_channels)), S)


@triton.jit
def store_over_steps(
    array: tl.tensor, index: tl.tensor, sums: tl.tensor, at: Place, S: tl.constexpr
) -> None:
    """Adds up the threads' sums over their own steps, for `array[index]` of `[*, channels]`."""
    total = tl.reshape(sum_and_scatter((sums,), 1, S.group)[0], at.channel.shape)
    is_first = (_threads(S) % S.state_lanes == 0) & (at.channel < S.channels)
    tl.store(array + (index * S.channels + at.channel), total, mask=is_first)


# Sums over channels.


@triton.jit
def store_over_channels(
    array: tl.tensor, steps: tl.tuple, start: tl.tensor, at: Place, S: tl.constexpr
) -> None:
    """Sums each step's `[states, threads]` over threads, to `[batch, blocks, length, states]`."""
    lanes: tl.constexpr = max(32 // S.state_lanes, 1)  # a warp's threads that share their states
    width: tl.constexpr = lanes * S.state_lanes
    sums = stack(sum_and_scatter(steps, S.state_lanes, lanes))
    sums = tl.sum(tl.reshape(sums, (sums.shape[0], S.thread_states, S.threads // width, width)), 2)
    thread = tl.arange(0, width)[None, None, :]
    step = tl.arange(0, sums.shape[0])[:, None, None] * lanes + thread // S.state_lanes
    state = thread % S.state_lanes * S.thread_states + tl.arange(0, S.thread_states)[None, :, None]
    mask = _below(step, S.chunk, lanes) & _below(start + step, S.length, S.chunk)
    row = (at.example * S.blocks + at.block) * S.length + start + step
    tl.store(array + (row * S.states + state), sums, mask & _below(state, S.states, S.block_states))


# Prefetching. Triton has no instruction for it, so these are real loads, whose sum is stored.


@triton.jit
def _touch(
    array: tl.tensor,
    start: tl.tensor,
    first: tl.tensor,
    at: Place,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
) -> tl.tuple:
    """Loads one element for each thread, spread evenly over a chunk of `[batch, length, WIDTH]`."""
    if array is None:
        return ()
    else:
        cell = tl.arange(0, S.threads) * (S.chunk * BLOCK) // S.threads
        step = tl.minimum(start + cell // BLOCK, S.length - 1)
        column = tl.minimum(first + cell % BLOCK, WIDTH - 1)
        return (tl.load(array + ((at.example * S.length + step) * WIDTH + column)),)


@triton.jit
def prefetch(inputs: tl.tuple, start: tl.tensor, at: Place, S: tl.constexpr) -> tl.tuple:
    """Starts to load a chunk of each input into L1. Returns a few elements, for `consume`."""
    u, dt, dy, B, C, _ = inputs
    start, first = tl.maximum(start, 0), at.block * S.block_channels
    found = _touch(u, start, first, at, S.channels, S.block_channels, S)
    found += _touch(dt, start, first, at, S.channels, S.block_channels, S)
    found += _touch(dy, start, first, at, S.channels, S.block_channels, S)
    found += _touch(B, start, 0, at, S.states, S.block_states, S)
    return found + _touch(C, start, 0, at, S.states, S.block_states, S)


@triton.jit
def consume(checksum: tl.tensor, fetched: tl.tuple) -> tl.tensor:
    """Adds prefetched elements to each thread's checksum. Call it a chunk later, so none waits."""
    for i in tl.static_range(len(fetched)):
        checksum += fetched[i].to(tl.float32)
    return checksum


@triton.jit
def store_checksum(checksums: tl.tensor, checksum: tl.tensor, S: tl.constexpr) -> None:
    """Nothing reads this, but without it the compiler would drop the prefetching loads."""
    tl.store(checksums + program(S.huge) * S.threads + tl.arange(0, S.threads), checksum)
