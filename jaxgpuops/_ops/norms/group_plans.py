"""Cuts an image up into slabs and chunks for the kernels of group norm, and launches those.

A set is the values that are normalised together: one group of one example, at all positions. A slab
is all of an example's positions in a few whole groups. It is cut into chunks of [positions,
channels], one for each program, and a band is the chunks at the same positions. A slab takes one
launch if it is one chunk ("resident") or can wait in L2 ("streamed"), and else two ("gather", then
"emit"). It takes two as well if devices share a set.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl

from jaxgpuops._engines.pointwise.activations import Activation
from jaxgpuops._engines.rows.plans import Mode, streaming_lag
from jaxgpuops._kernels.norms import groups as kernels
from jaxgpuops._ops.norms.examples import Examples
from jaxgpuops._ops.norms.norm import Norm
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import InPlace, launch, setting

_TILE_BYTES, _BYTES_PER_THREAD = 32_768, 128  # once widened
_LINE_BYTES = 128  # a slab whose channels are contiguous is at least a cache line wide
_MOST_CHANNELS = 512  # in a chunk
# The most entries in a table of groups by channels, or by chunks, as a share of a tile's.
_TABLE_SHARE = 0.5


class _Slab(NamedTuple):
    """The number of channels in a slab, and in each of its chunks."""

    width: int  # a slab's channels
    block: int  # a chunk's


def _slab(*, channels: int, group_size: int, least: int, most: int, vector: int) -> _Slab:
    """Returns a slab of whole groups that starts at a whole vector, with the least padding."""
    if group_size > most:
        return _Slab(group_size, tiling.block(group_size, most))
    unit = math.lcm(group_size, vector)
    unit = unit if unit <= most else group_size
    narrow = min(max(ceil_pow2(unit), least), ceil_pow2(channels), most)
    blocks = [block for block in (narrow, 2 * narrow) if block <= most]
    slabs = [_Slab(min(block // unit * unit, channels), block) for block in blocks]
    return min(slabs, key=lambda slab: cdiv(channels, slab.width) * slab.block)


def _most_overlapped(width: int, size: int, other: int) -> int:
    """Returns the most pieces of length `other` that one of `size` overlaps, within `width`."""
    ends = ((start, min(start + size, width) - 1) for start in range(0, width, size))
    return max(last // other - first // other + 1 for first, last in ends)


def _device_function(activation: Activation, is_backward: bool) -> Any:
    if activation.name == "silu":  # whose arithmetic would otherwise take longer than memory
        return kernels.quick_silu_gradient if is_backward else kernels.quick_silu
    return (activation.formula.gradient if is_backward else activation.formula.value).load()


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupNormPlan:
    """The constants of group norm's kernels: the mode, the image's layout, and its cut."""

    norm: Norm
    mode: Mode
    is_backward: bool
    dtype: np.dtype
    examples: Examples
    positions: int
    groups: int
    group_size: int
    position_stride: int
    channel_stride: int
    width: int  # a slab's channels
    block: int  # a chunk's
    tile_positions: int
    warps: int
    huge: bool
    lag: int = 0
    sums_while_gathering: bool = True

    @classmethod
    def of(
        cls,
        norm: Norm,
        read: Mapping[str, jax.Array],
        examples: Examples,
        *,
        is_backward: bool,
        is_split: bool,
    ) -> "GroupNormPlan":
        """Plans a pass that reads the large arrays `read`. `is_split`: devices share a set."""
        x, name = read["x"], "group_norm_backward" if is_backward else "group_norm"
        groups, group_size = (x.shape[axis] for axis in norm.features)
        positions = math.prod(x.shape[axis] for axis in norm.positions)
        channels, dtype = groups * group_size, norm.arithmetic(x.dtype)
        tile = setting(f"{name}.tile", _TILE_BYTES // dtype.itemsize)
        is_channels_last = norm.features[-1] == -1 or positions == 1
        # The channels that fill a tile, and the most that keep the table of their groups small.
        filling = tile // tiling.block(positions, tile)
        tabled = floor_pow2(math.isqrt(int(_TABLE_SHARE * tile) * group_size))
        most = min(tabled, _MOST_CHANNELS, tile if is_channels_last else filling)
        line = setting(f"{name}.width", _LINE_BYTES // x.dtype.itemsize)
        slab = _slab(
            channels=channels,
            group_size=group_size,
            least=max(filling, line) if is_channels_last else filling,
            most=most,
            vector=tiling.vector(x.dtype, channels) if is_channels_last else 1,
        )
        tile_positions = tiling.block(positions, tile // slab.block)
        held = setting(f"{name}.held", _BYTES_PER_THREAD // dtype.itemsize)
        plan = cls(
            norm=norm,
            mode="gather",
            is_backward=is_backward,
            dtype=dtype,
            examples=examples,
            positions=positions,
            groups=groups,
            group_size=group_size,
            position_stride=channels if is_channels_last else 1,
            channel_stride=1 if is_channels_last else positions,
            width=slab.width,
            block=slab.block,
            tile_positions=tile_positions,
            warps=tiling.warps_for(tile_positions * slab.block, held),
            huge=tiling.is_huge(x.size + slab.block * positions + tile * channels),
        )
        if is_split:
            return plan
        if is_channels_last and plan.chunks > 1 and slab.width % line and channels > line:
            lined = plan._in_lines(line, tile)._in_one_launch(read, tile)
            if lined.mode == "streamed":
                warps = tiling.warps_for(lined.tile_positions * lined.block, held)
                return dataclasses.replace(lined, warps=warps)
        return plan._in_one_launch(read, tile)

    def _in_lines(self, line: int, tile: int) -> "GroupNormPlan":
        """Returns the plan with chunks one cache line wide, in slabs of whole groups and lines."""
        return dataclasses.replace(
            self,
            width=min(math.lcm(self.group_size, line), self.channels),
            block=line,
            tile_positions=tiling.block(self.positions, max(tile // line, 1)),
        )

    def _in_one_launch(self, read: Mapping[str, jax.Array], tile: int) -> "GroupNormPlan":
        """Returns a "resident" or "streamed" plan if the slabs allow one, or else this plan."""
        if self.chunks == 1:
            return dataclasses.replace(self, mode="resident")
        cell_bytes = sum(array.dtype.itemsize for array in read.values())
        chunk_bytes = self.tile_positions * self.block * cell_bytes
        slabs = self.examples.count * self.slabs
        lag = streaming_lag(rows=slabs, chunks=self.chunks, chunk_bytes=chunk_bytes)
        if (
            lag is None
            or self.groups_block * max(self.parts_block, self.block) > _TABLE_SHARE * tile
        ):
            return self
        return dataclasses.replace(self, mode="streamed", lag=lag)

    @property
    def channels(self) -> int:
        return self.groups * self.group_size

    @property
    def set_size(self) -> int:
        return self.positions * self.group_size

    @property
    def slabs(self) -> int:
        """The number of slabs in one example."""
        return cdiv(self.channels, self.width)

    @property
    def slab_groups(self) -> int:
        return self.width // self.group_size

    @property
    def groups_block(self) -> int:
        """Room for the groups that have channels in one chunk."""
        return ceil_pow2(_most_overlapped(self.width, self.block, self.group_size))

    @property
    def most_crossed(self) -> int:
        """The most chunks that one group has along the channels."""
        return _most_overlapped(self.width, self.group_size, self.block)

    @property
    def straddles(self) -> bool:
        """Whether groups may differ in how many chunks they have along the channels."""
        return self.channel_chunks > 1 and self.slab_groups > 1

    @property
    def bands(self) -> int:
        """The number of chunks along the positions."""
        return cdiv(self.positions, self.tile_positions)

    @property
    def channel_chunks(self) -> int:
        return cdiv(self.width, self.block)

    @property
    def chunks(self) -> int:
        return self.bands * self.channel_chunks

    @property
    def set_parts(self) -> int:
        """The number of slots for one set's partial statistics, one for each chunk it may have."""
        return self.bands * self.most_crossed

    @property
    def parts_block(self) -> int:
        return ceil_pow2(self.set_parts)

    @property
    def tasks(self) -> int:
        return self.examples.count * self.slabs * self.chunks

    @property
    def partial_sums(self) -> int:
        """The number of partial sums of a parameter's gradient in each example."""
        return self.bands

    @property
    def publishes(self) -> bool:
        """Whether programs store their chunks' statistics for others to merge."""
        return self.mode in ("gather", "streamed")

    @property
    def first_use(self) -> str:
        """With `last_use`, the cache hints that keep a waiting chunk in L2."""
        return "evict_last" if self.mode == "streamed" else ""

    @property
    def last_use(self) -> str:
        return "evict_first" if self.mode == "streamed" else ""

    @property
    def activation_parameters(self) -> tuple[float, ...]:
        return tuple(self.norm.activation.defaults.values()) if self.norm.activation else ()

    def launch(self, **arrays: Any) -> dict[str, jax.Array]:
        """Launches the pass's kernel and returns its outputs. An array not given is None."""
        kernel = kernels.norm_groups_backward if self.is_backward else kernels.norm_groups
        given = arrays | {"G": self, "DTYPE": getattr(tl, self.dtype.name)}
        if self.mode == "streamed":
            given["arrivals"] = InPlace(jnp.zeros(self.examples.count * self.slabs + 1, jnp.int32))
        if self.norm.activation is not None:
            given["ACTIVATION"] = _device_function(self.norm.activation, self.is_backward)
        named = {name: given.get(name) for name in kernel.arg_names}
        return launch(kernel, self.tasks + self.lag, warps=self.warps, **named)
