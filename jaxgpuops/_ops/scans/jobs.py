"""The records that tell a backend which scan to run. `reference.py` and the plans both take them.

A recurrence's arrays are `[*batch, parts, time, *channels]`. `parts` has size 1 for real numbers,
and holds the real and the imaginary part of complex ones, since a kernel takes no complex array.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxgpuops._core.arguments import is_float, wide
from jaxgpuops._core.settings import setting
from jaxgpuops._triton.tiling import ceil_pow2, floor_pow2

type Arrays = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Rows:
    """What makes a recurrence a cumulative sum within segments.

    Attributes:
      ids: Each step's segment, in the order of the scan; negative if it is dropped or invalid.
      order: Each step's row of the data, or None if the rows are already in order.
      is_exclusive: Whether a row's own value is left out of its sum.
      is_gradient: Whether the values are cotangents. An invalid row is then NaN only if its own
        value is not 0.
    """

    ids: jax.Array
    order: jax.Array | None
    is_exclusive: bool
    is_gradient: bool


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """`h[t] = a[t] * h[t-1] + b[t]`, or `b[t]` where `resets` holds.

    A backend's `recurrence(job, wanted)` returns those of these that `wanted` names:
      out: `h`, in `dtype`.
      final: The state after the last step.
      product: The product of all the gates, or NaN if there is a reset.

    Its `adjoint(job, h, edge, wanted)` runs the transposed scan. `b` is then the cotangent of the
    states `h`, which began at `edge`; `initial` is what later steps hand back; and `reverse` is the
    opposite of the forward pass's. `out` is the gradient of the forward pass's `b`, `final` that of
    `edge`, and `da` that of `a`.

    Attributes:
      a: The gates, which broadcast to `b`. None stands for 1.
      resets: Booleans that broadcast to `b`, or None.
      initial: The state before the first step, of `ends`'s shape and dtype; or None for 0.
      axis: The time axis, counted from the end.
    """

    a: jax.Array | None
    b: jax.Array
    resets: jax.Array | None
    initial: jax.Array | None
    axis: int
    reverse: bool
    dtype: Any
    rows: Rows | None = None

    def but(self, **changes: Any) -> "Recurrence":
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def length(self) -> int:
        """The number of steps."""
        return self.b.shape[self.axis]

    @property
    def parts(self) -> int:
        """1 for real numbers, and 2 for complex ones."""
        return self.b.shape[self.axis - 1]

    @property
    def columns(self) -> int:
        """The number of independent sequences."""
        return self.ends.size // self.parts

    @property
    def inner(self) -> int:
        """The number of sequences that lie side by side in memory."""
        return math.prod(self.b.shape[self.axis :][1:])

    @property
    def ends(self) -> jax.ShapeDtypeStruct:
        """The type of a state: `b`'s shape with one step, in 32 or 64 bits."""
        shape, dtype = list(self.b.shape), np.dtype(self.b.dtype)
        shape[self.axis] = 1
        carried = wide(dtype) if is_float(dtype) else np.dtype(f"int{max(8 * dtype.itemsize, 32)}")
        return jax.ShapeDtypeStruct(tuple(shape), carried)

    @property
    def gate_dtype(self) -> np.dtype:
        """The float dtype that is as wide as a state's."""
        return np.dtype(f"float{8 * self.ends.dtype.itemsize}")


def chunk_steps(length: Any) -> int:
    """Returns the steps between two of the states that the selective scan saves."""
    most = floor_pow2(min(setting("selective_scan.chunk", 16), 16))
    return most if jax.export.is_symbolic_dim(length) else min(most, ceil_pow2(length))
