"""Finds the arrays of a program that XLA stores channels-last, because a convolution uses them."""

from typing import Any, NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


class Images(NamedTuple):
    """The input or the output of such a convolution."""

    spatial: tuple[int, ...]
    leading_channels: int  # if the program itself puts them before the spatial axes, and else 0


def _runs_channels_last(dtype: str, spatial_rank: int, architecture: int) -> bool:
    """XLA's choice for a convolution. `dtype` is MLIR's name."""
    if architecture >= 90:
        return dtype in ("bf16", "f16", "f32") and spatial_rank <= 2
    return dtype in ("bf16", "f16") and spatial_rank == 2


def stored_channels_last(module: ir.Module, architecture: int) -> tuple[Images, ...]:
    """The distinct images that a module's channels-last convolutions read and write."""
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
