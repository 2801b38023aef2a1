"""Describes a pool, or one stage of one, in the form that the kernels take as a constant.

Every layout and rank becomes [batch, depth, height, width, channels]. A cell is one element of a
window, and a place is a cell's number in its window.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import lowest
from jaxgpuops._ops.pooling.geometry import Axis, global_axis
from jaxgpuops._triton import tiling

WARP = 32  # threads


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pool:
    """A max or average pool of an array [batch, depth, height, width, channels]."""

    batch: int
    depth: Axis
    height: Axis
    width: Axis
    channels: int
    dtype: np.dtype  # the wider of the input's and the result's
    is_max: bool
    alpha: float = 1.0
    beta: float = 0.0
    inner_cells: int = 1  # by how much one cell advances a place
    has_wide_places: bool = False  # whether places need 64 bits
    # For an average's gradient run as a pool: each input is a window's cotangent, and is divided
    # by that window's count before the sum.
    divides_inputs: bool = False

    @classmethod
    def of(cls, *, batch: int, axes: Sequence[Axis], channels: int, **others: Any) -> "Pool":
        """Builds the pool on as few axes as will do.

        Outer axes that are not pooled join the batch or the channels, and trailing global axes
        merge.
        """
        axes = list(axes)
        while len(axes) > 1 and axes[0].is_identity:
            batch *= axes.pop(0).size
        while len(axes) > 1 and axes[-1].is_identity:
            channels *= axes.pop().size
        while len(axes) > 1 and all(axis.is_global and axis.counts_all for axis in axes[-2:]):
            axes[-2:] = [global_axis(axes[-2].size * axes[-1].size)]
        depth, height, width = [Axis()] * (3 - len(axes)) + axes
        return cls(
            batch=batch, depth=depth, height=height, width=width, channels=channels, **others
        )

    @property
    def axes(self) -> tuple[Axis, Axis, Axis]:
        return self.depth, self.height, self.width

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def outs(self) -> tuple[int, ...]:
        return tuple(axis.out for axis in self.axes)

    @property
    def cells(self) -> int:
        return math.prod(axis.window for axis in self.axes)

    @property
    def windows(self) -> int:
        return self.batch * math.prod(self.outs)

    @property
    def huge(self) -> bool:
        """Whether offsets need 64 bits, that of a window's corner beyond the data included."""
        reach = math.prod(max(axis.size, axis.out * axis.stride) for axis in self.axes)
        return tiling.is_huge(self.batch * reach * self.channels, self.cells)

    @property
    def identity(self) -> Any:
        """The value that padding is read as, which changes no maximum or sum."""
        return lowest(self.dtype) if self.is_max else 0

    @property
    def nowhere(self) -> int:
        """A place after all the real ones."""
        return 2**63 - 1 if self.has_wide_places else 2**31 - 1

    @property
    def double(self) -> bool:
        return self.dtype == jnp.float64

    @property
    def vector(self) -> int:
        """The number of channels in one load or store."""
        return tiling.vector(self.dtype, self.channels)
