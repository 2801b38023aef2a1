"""The forward and backward kernels of group norm, with an activation fused in.

`G` is a `norms.group_plans.GroupNormPlan`. A set is one group of one example, at all positions;
`formulas.py` defines its drift and stretch.

A slab is all of an example's positions in a few whole groups of channels. It is cut into chunks
of [positions, channels], one for each program, and plays the part of a row in the row engine,
whose modes these kernels share. So a slab that L2 can hold is read from memory once a pass.
A group may straddle chunks, which lets those be whole cache lines whatever the group's size.

A `shift` is added to the cells once they are widened, and that sum is never stored.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import exp, program, reciprocal
from ..rows import streaming
from ..rows.formulas import row_sum
from .formulas import (
    Moments,
    estimated_mean,
    factors,
    inverse_deviation,
    mean_of_exact_sum,
    merged,
    read,
    row_start,
    sums_exactly,
    write,
)


class _Chunk(NamedTuple):
    """Where a chunk lies. Its cells are [positions, channels], and groups' values [groups, 1]."""

    offsets: tl.tensor
    mask: tl.tensor
    example: tl.tensor
    positions: tl.tensor  # how many
    channel: tl.tensor
    is_channel: tl.tensor
    set_of_channel: tl.tensor  # sets are numbered through all examples
    set: tl.tensor
    is_set: tl.tensor
    is_member: tl.tensor  # [groups, channels]
    part: tl.tensor  # which of each set's parts it is
    crossed: tl.tensor  # how many chunks each set has along the channels
    partial_sums: tl.tensor  # the offsets of its share of the parameters' gradients


@triton.jit
def _locate(task: tl.tensor, G: tl.constexpr) -> _Chunk:
    number, slab = task % G.chunks, task // G.chunks % G.slabs
    example = task // G.chunks // G.slabs
    band = number // G.channel_chunks
    position = band * G.tile_positions + tl.arange(0, G.tile_positions)[:, None]
    across = number % G.channel_chunks
    in_slab = across * G.block + tl.arange(0, G.block)[None, :]
    channel = slab * G.width + in_slab
    is_channel = (in_slab < G.width) & (channel < G.channels)
    in_example = position * G.position_stride + channel * G.channel_stride
    own = across * G.block // G.group_size + tl.arange(0, G.groups_block)[:, None]
    first, last = own * G.group_size // G.block, ((own + 1) * G.group_size - 1) // G.block
    group = slab * G.slab_groups + own
    return _Chunk(
        example * (G.positions * G.channels) + in_example,
        (position < G.positions) & is_channel,
        example,
        tl.minimum(G.positions - band * G.tile_positions, G.tile_positions),
        channel,
        is_channel,
        example * G.groups + channel // G.group_size,
        example * G.groups + group,
        (own < G.slab_groups) & (group < G.groups) & (first <= across),
        (in_slab // G.group_size == own) & is_channel,
        band * G.most_crossed + across - first,
        last - first + 1,
        (example * G.bands + band) * G.channels + channel,
    )


@triton.jit
def _cells(array: tl.tensor, chunk: _Chunk, EVICT: tl.constexpr) -> tl.tensor:
    return tl.load(array + chunk.offsets, chunk.mask, other=0, eviction_policy=EVICT)


@triton.jit
def _store_cells(array: tl.tensor, value: tl.tensor, chunk: _Chunk, G: tl.constexpr) -> None:
    value = value.to(array.dtype.element_ty)
    tl.store(array + chunk.offsets, value, chunk.mask, eviction_policy=G.last_use)


@triton.jit
def _column_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 0, keep_dims=True)


@triton.jit
def _of_members(value: tl.tensor, chunk: _Chunk) -> tl.tensor:
    return tl.where(chunk.is_member, value, 0)


@triton.jit
def _to_channels(of_groups: tl.tensor, chunk: _Chunk) -> tl.tensor:
    """Gives each channel its group's value: [groups, 1] becomes [1, channels]."""
    return _column_sum(_of_members(of_groups, chunk))


@triton.jit
def _of_sets(array: tl.tensor, chunk: _Chunk, DTYPE: tl.constexpr) -> tl.tensor:
    """For each channel, its set's entry."""
    return read(array, chunk.set_of_channel, chunk.is_channel, DTYPE)


@triton.jit
def _of_channels(
    parameter: tl.tensor, chunk: _Chunk, TERMS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Returns a bias or a shift for each of the chunk's channels, or 0 if there is none."""
    offsets = row_start(chunk.example, TERMS) + chunk.channel
    return read(parameter, offsets, chunk.is_channel, DTYPE)


@triton.jit
def _gains(scale: tl.tensor, chunk: _Chunk, G: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the scale for each of the chunk's channels, or 1 if there is none."""
    offsets = row_start(chunk.example, G.examples.scale) + chunk.channel
    return factors(scale, offsets, chunk.is_channel, G.norm, DTYPE)


@triton.jit
def _apart(cells: tl.tensor, shift: tl.tensor, centre: tl.tensor, G: tl.constexpr) -> tl.tensor:
    """Returns each shifted cell's distance from its mean.

    `cells - (centre - shift)` would save an addition, but is not exactly 0 for equal values.
    """
    values = cells.to(centre.dtype)
    if G.examples.shift is not None:
        values += shift
    return values - centre


@triton.jit
def _publish(parts: tl.tensor, value: tl.tensor, chunk: _Chunk, G: tl.constexpr) -> None:
    write(parts, chunk.set * G.set_parts + chunk.part, value, chunk.is_set)


@triton.jit
def _collect(parts: tl.tensor, chunk: _Chunk, G: tl.constexpr) -> tl.tensor:
    """What all the chunks of its sets have published, as [groups, parts].

    It goes before the load of the cells. Triton lays a tile out as the last large load that feeds
    it, and would move the cells through shared memory to suit this one.
    """
    part = tl.arange(0, G.parts_block)[None, :]
    mask = chunk.is_set & (part < G.set_parts)
    if G.straddles:
        mask &= part % G.most_crossed < chunk.crossed
    return tl.load(parts + chunk.set * G.set_parts + part, mask, other=0, cache_modifier=".cg")


@triton.jit
def _task(arrivals: tl.tensor, G: tl.constexpr) -> tl.tensor:
    task = program(G.huge)
    if G.mode == "streamed":
        task = streaming.draw(arrivals + G.examples.count * G.slabs).to(task.dtype)
    return task


@triton.jit
def _parameters(G: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Returns the activation's parameters, each as a [1, 1] tensor."""
    found = ()
    for i in tl.static_range(len(G.activation_parameters)):
        found = found + (tl.full((1, 1), G.activation_parameters[i], DTYPE),)
    return found


@triton.jit
def quick_silu(x: tl.tensor) -> tl.tensor:
    """Returns SiLU of a normalised value, which is finite and so needs half the instructions."""
    return x * reciprocal(1 + exp(-x))


@triton.jit
def quick_silu_gradient(g: tl.tensor, x: tl.tensor) -> tl.tuple:
    """Returns the cotangent `g` times SiLU's derivative at a finite `x`, in a tuple."""
    gate = reciprocal(1 + exp(-x))
    return (g * gate * (1 + x * (1 - gate)),)


@triton.jit
def _moments(
    cells: tl.tensor, shift: tl.tensor, chunk: _Chunk, G: tl.constexpr, DTYPE: tl.constexpr
) -> Moments:
    """Returns each group's moments in this chunk, merged from those of its channels."""
    values, count = cells.to(DTYPE), tl.full((1, 1), 0, DTYPE) + chunk.positions.to(DTYPE)
    SUMS_EXACTLY: tl.constexpr = sums_exactly(cells.dtype, cells.shape[0] * cells.shape[1])
    if SUMS_EXACTLY:
        mean = mean_of_exact_sum(_column_sum(values), count)
    else:
        mean = estimated_mean(_column_sum(values), count)
        mean += _column_sum(tl.where(chunk.mask, values - mean, 0)) / count
    apart = tl.where(chunk.mask, values - mean, 0)
    squares = _column_sum(apart * apart)
    if G.examples.shift is not None:  # it moves a channel's mean, and leaves its squares alone
        mean += shift
    parts = Moments(
        _of_members(count, chunk), _of_members(mean, chunk), _of_members(squares, chunk)
    )
    return merged(parts, SUMS_EXACTLY and G.examples.shift is None)


@triton.jit
def norm_groups(
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    y: tl.tensor,
    mean: tl.tensor,
    inverse: tl.tensor,
    counts: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    arrivals: tl.tensor,
    G: tl.constexpr,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Writes `y = activation((x + shift - mean) * inverse * scale + bias)`, `mean` and `inverse`.

    `counts`, `means` and `squares` take each chunk's moments. The mode "gather" writes only those,
    and "emit" is given `mean` and `inverse`.
    """
    task = _task(arrivals, G)
    if G.publishes and task < G.tasks:
        early = _locate(task, G)
        early_shift = _of_channels(shift, early, G.examples.shift, DTYPE)
        part = _moments(_cells(x, early, G.first_use), early_shift, early, G, DTYPE)
        _publish(counts, part.count, early, G)
        _publish(means, part.mean, early, G)
        _publish(squares, part.squares, early, G)
        if G.mode == "streamed":
            streaming.arrive(arrivals, task, G)

    task -= G.lag
    if G.mode != "gather" and task >= 0:
        chunk = _locate(task, G)
        if G.mode == "streamed":
            streaming.wait(arrivals, task, G)
            parts = Moments(
                _collect(counts, chunk, G), _collect(means, chunk, G), _collect(squares, chunk, G)
            )
        values = _cells(x, chunk, G.last_use)
        gain = _gains(scale, chunk, G, DTYPE)
        own_bias = _of_channels(bias, chunk, G.examples.bias, DTYPE)
        own_shift = _of_channels(shift, chunk, G.examples.shift, DTYPE)
        if G.mode == "emit":
            centre, spread = _of_sets(mean, chunk, DTYPE), _of_sets(inverse, chunk, DTYPE)
        else:
            if G.mode == "streamed":
                whole = merged(parts, shift is None and sums_exactly(values.dtype, G.set_size))
            else:
                whole = _moments(values, own_shift, chunk, G, DTYPE)
            of_groups = inverse_deviation(whole.squares / G.set_size, G.norm)
            write(mean, chunk.set, whole.mean, chunk.is_set & (chunk.part == 0))
            write(inverse, chunk.set, of_groups, chunk.is_set & (chunk.part == 0))
            centre, spread = _to_channels(whole.mean, chunk), _to_channels(of_groups, chunk)
        value = _apart(values, own_shift, centre, G) * (spread * gain) + own_bias
        if ACTIVATION is not None:
            value = ACTIVATION(value, *_parameters(G, DTYPE))
        _store_cells(y, value, chunk, G)


class _Saved(NamedTuple):
    """Pointers to what the backward pass reads, or None."""

    x: tl.tensor
    scale: tl.tensor
    bias: tl.tensor
    shift: tl.tensor
    mean: tl.tensor
    inverse: tl.tensor
    dy: tl.tensor


class _Stored(NamedTuple):
    """A chunk's cells as they are stored, in few registers, and its channels' constants."""

    x: tl.tensor
    dy: tl.tensor
    centre: tl.tensor
    spread: tl.tensor
    gain: tl.tensor
    bias: tl.tensor
    shift: tl.tensor


@triton.jit
def _load(
    saved: _Saved, chunk: _Chunk, G: tl.constexpr, EVICT: tl.constexpr, DTYPE: tl.constexpr
) -> _Stored:
    return _Stored(
        _cells(saved.x, chunk, EVICT),
        _cells(saved.dy, chunk, EVICT),
        _of_sets(saved.mean, chunk, DTYPE),
        _of_sets(saved.inverse, chunk, DTYPE),
        _gains(saved.scale, chunk, G, DTYPE),
        _of_channels(saved.bias, chunk, G.examples.bias, DTYPE),
        _of_channels(saved.shift, chunk, G.examples.shift, DTYPE),
    )


@triton.jit
def _pulled_back(stored: _Stored, G: tl.constexpr, ACTIVATION: tl.constexpr) -> tl.tuple:
    """Each cell's distance from its mean, and the cotangent of the activation's input."""
    apart = _apart(stored.x, stored.shift, stored.centre, G)
    cotangent = stored.dy.to(apart.dtype)
    if ACTIVATION is not None:
        before = apart * (stored.spread * stored.gain) + stored.bias
        cotangent = ACTIVATION(cotangent, before, *_parameters(G, apart.dtype))[0]
    return apart, cotangent


@triton.jit
def _sums(
    stored: _Stored,
    chunk: _Chunk,
    d_scales: tl.tensor,
    d_biases: tl.tensor,
    G: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """Stores the chunk's share of the parameters' gradients, and returns two sums for each group.

    They are the chunk's terms of the drift and the stretch, not yet divided by the set's size.
    """
    apart, cotangent = _pulled_back(stored, G, ACTIVATION)
    by_bias, by_scale = _column_sum(cotangent), _column_sum(cotangent * apart) * stored.spread
    write(d_scales, chunk.partial_sums, by_scale, chunk.is_channel)
    write(d_biases, chunk.partial_sums, by_bias, chunk.is_channel)
    drift = row_sum(_of_members(by_bias * stored.gain, chunk))
    return drift, row_sum(_of_members(by_scale * stored.gain, chunk))


@triton.jit
def norm_groups_backward(
    x: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    inverse: tl.tensor,
    dy: tl.tensor,
    drift: tl.tensor,
    stretch: tl.tensor,
    drifts: tl.tensor,
    stretches: tl.tensor,
    dx: tl.tensor,
    d_scales: tl.tensor,
    d_biases: tl.tensor,
    d_shifts: tl.tensor,
    arrivals: tl.tensor,
    G: tl.constexpr,
    DTYPE: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Writes `dx`, and the parameters' partial gradients `d_scales`, `d_biases` and `d_shifts`.

    `drifts` and `stretches` take each chunk's sums. The mode "emit" is given each set's `drift` and
    `stretch`. `ACTIVATION` is the activation's gradient.
    """
    saved, task = _Saved(x, scale, bias, shift, mean, inverse, dy), _task(arrivals, G)
    if G.publishes and task < G.tasks:
        early = _locate(task, G)
        gathered = _load(saved, early, G, G.first_use, DTYPE)
        part_drift, part_stretch = _sums(gathered, early, d_scales, d_biases, G, ACTIVATION)
        _publish(drifts, part_drift, early, G)
        _publish(stretches, part_stretch, early, G)
        if G.mode == "streamed":
            streaming.arrive(arrivals, task, G)

    task -= G.lag
    if G.mode != "gather" and task >= 0:
        chunk = _locate(task, G)
        if G.mode == "streamed":
            streaming.wait(arrivals, task, G)
            each_drift, each_stretch = _collect(drifts, chunk, G), _collect(stretches, chunk, G)
        stored = _load(saved, chunk, G, G.last_use, DTYPE)
        if G.mode == "emit":
            own_drift = _of_sets(drift, chunk, DTYPE)
            own_stretch = _of_sets(stretch, chunk, DTYPE)
        else:
            if G.mode == "streamed":
                all_drift, all_stretch = row_sum(each_drift), row_sum(each_stretch)
            else:
                all_drift, all_stretch = _sums(stored, chunk, d_scales, d_biases, G, ACTIVATION)
            own_drift = _to_channels(all_drift / G.set_size, chunk)
            own_stretch = _to_channels(all_stretch / G.set_size, chunk)
        apart, cotangent = _pulled_back(stored, G, ACTIVATION)
        # The inverse deviation is applied in two steps, because its square could underflow.
        pull = apart * (own_stretch * stored.spread) + own_drift
        value = (cotangent * stored.gain - pull) * stored.spread
        _store_cells(dx, value, chunk, G)
        if d_shifts is not None:
            by_shift = _column_sum(tl.where(chunk.mask, value, 0))
            write(d_shifts, chunk.partial_sums, by_shift, chunk.is_channel)
