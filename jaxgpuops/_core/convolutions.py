"""Finds the arrays of a program that XLA stores channels-last, because a convolution uses them."""

from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


class Images(NamedTuple):
    """The shape of the input or output of a convolution that XLA runs channels-last."""

    spatial: tuple[int, ...]
    leading_channels: int  # the number of channels if the program has them on axis 1, else 0


def _runs_channels_last(dtype: str, spatial_rank: int, architecture: int) -> bool:
    """Whether XLA runs such a convolution channels-last. `dtype` is MLIR's name for the type."""
    if architecture >= 90:
        return dtype in ("bf16", "f16", "f32") and spatial_rank <= 2
    return dtype in ("bf16", "f16") and spatial_rank == 2


def stored_channels_last(module: ir.Module, architecture: int) -> tuple[Images, ...]:
    """Returns the distinct shapes that a module's channels-last convolutions read and write."""
    found = set()

    def visit(convolution: Any) -> ir.WalkResult:
        dims = stablehlo.ConvDimensionNumbers(convolution.attributes["dimension_numbers"])
        for side, array in (("input", convolution.operands[0]), ("output", convolution.result)):
            spatial, shape = getattr(dims, f"{side}_spatial_dimensions"), array.type.shape
            if _runs_channels_last(str(array.type.element_type), len(spatial), architecture):
                is_first = getattr(dims, f"{side}_feature_dimension") == 1 < min(spatial)
                found.add(Images(tuple(shape[axis] for axis in spatial), shape[1] * is_first))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, op_class=stablehlo.ConvolutionOp)
    return tuple(sorted(found))
