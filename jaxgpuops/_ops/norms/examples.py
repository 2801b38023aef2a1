"""Tells the kernels which row of each parameter belongs to which example.

A parameter is shared, or has batch axes that broadcast against those of `x`. An example is a part
of `x` for which every parameter has one row: an image, or the tokens of a sequence. A program stays
within one example, so it loads the parameters once, and its sums for their gradients are that
example's.
"""

import dataclasses
import math
from collections.abc import Mapping

from jaxgpuops._ops.norms.norm import Norm, Shape
from jaxgpuops._triton import tiling

type Terms = tuple[int, ...]  # from `tiling.terms`: how a kernel turns an index into an offset


def row_offsets(batch: Shape, own: Shape, length: int) -> Terms:
    """Maps an index into `batch` to the start of a row of an array [*own, length] that fits it."""
    return tiling.terms(batch, [length * stride for stride in tiling.strides(own, len(batch))])


@dataclasses.dataclass(frozen=True)
class Examples:
    """The examples of one pass, and for each parameter the offset of an example's row."""

    shape: Shape  # the batch axes of x, with 1 for an axis that lies within an example
    scale: Terms | None = None  # None for a parameter that the pass does not use
    bias: Terms | None = None
    shift: Terms | None = None

    @classmethod
    def of(cls, norm: Norm, x: Shape, parameters: Mapping[str, Shape]) -> "Examples":
        """Returns the examples of an input of shape `x`, given the parameters' shapes by name."""
        batch = x[: -len(norm.features) - len(norm.positions)]
        owns = {name: norm.batch_of(shape, len(batch)) for name, shape in parameters.items()}
        # Group norm's programs take one image each. A row norm's may cross any axis that is shared.
        shape = batch if norm.has_groups else tuple(map(max, zip([1] * len(batch), *owns.values())))
        length = math.prod(x[axis] for axis in norm.features)
        return cls(shape, **{name: row_offsets(shape, own, length) for name, own in owns.items()})

    @property
    def count(self) -> int:
        return math.prod(self.shape)
