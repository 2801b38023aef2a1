"""Runs the kernels of a channels-first op channels-last, where XLA keeps the arrays that way.

XLA chooses the layout of a convolution's arrays, whatever the program says, but a kernel gets its
arrays row-major. A channels-first kernel between two channels-last convolutions therefore costs
four transpositions. If the pass moves the channels last itself, XLA cancels all of them. Without
such convolutions the moves would be real, so they are made only in a program that has some.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jaxgpuops._core import settings
from jaxgpuops._core.table import REFERENCE

type Pass = Callable[..., Any]

settings.declare_settings("layout", "channels_last")


def _runs_channels_last(dtype: str, spatial_rank: int, architecture: int) -> bool:
    """XLA's choice for a convolution. `dtype` is MLIR's name."""
    if architecture >= 90:
        return dtype in ("bf16", "f16", "f32") and spatial_rank <= 2
    return dtype in ("bf16", "f16") and spatial_rank == 2


def channels_last_shapes(module: ir.Module, architecture: int) -> tuple[tuple[int, ...], ...]:
    """The spatial shapes that a module's channels-last convolutions read and write."""
    shapes = set()

    def visit(convolution: Any) -> ir.WalkResult:
        dims = stablehlo.ConvDimensionNumbers(convolution.attributes["dimension_numbers"])
        for type_, spatial in (
            (convolution.operands[0].type, dims.input_spatial_dimensions),
            (convolution.result.type, dims.output_spatial_dimensions),
        ):
            if _runs_channels_last(str(type_.element_type), len(spatial), architecture):
                shapes.add(tuple(type_.shape[axis] for axis in spatial))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, op_class=stablehlo.ConvolutionOp)
    return tuple(sorted(shapes))


class Channels(NamedTuple):
    """Where the arrays of a pass have their channels. The spatial axes are those that follow."""

    like: jax.Array  # the arrays of this one's rank have them
    axes: tuple[int, ...]  # counted from the end
    options_if_last: dict[str, Any]  # what the pass gets instead, once the channels are last
    # Whether the op is only used on images. If not, a convolution must have their spatial shape.
    are_of_images: bool = True

    def are_stored_last(self, convolved: tuple[tuple[int, ...], ...]) -> bool:
        spatial = self.like.shape[self.axes[-1] + 1 :]
        return len(spatial) in map(len, convolved) if self.are_of_images else spatial in convolved


def follows_convolutions(describe: Callable[..., Channels]) -> Callable[[Pass], Pass]:
    """Decorates a pass. `describe` gets the arguments that the pass gets by name."""

    def decorator(function: Pass) -> Pass:
        @functools.wraps(function)
        def in_their_layout(*args: Any, **named: Any) -> Any:
            channels, target = describe(**named), settings.current_target()
            is_jnp = target is None or target.backend == REFERENCE  # whose layout XLA chooses
            if is_jnp or channels.axes[-1] == -1:
                return function(*args, **named)
            is_stored_last = channels.are_stored_last(target.channels_last_shapes)
            if not settings.setting("layout.channels_last", int(is_stored_last)):
                return function(*args, **named)

            def moved(tree: Any, source: Any, destination: Any) -> Any:
                def move(leaf: Any) -> Any:
                    has_channels = isinstance(leaf, jax.Array) and leaf.ndim == channels.like.ndim
                    return jnp.moveaxis(leaf, source, destination) if has_channels else leaf

                return jax.tree.map(move, tree)

            last = tuple(range(-len(channels.axes), 0))
            args, named = moved((args, named), channels.axes, last)
            return moved(function(*args, **named | channels.options_if_last), last, channels.axes)

        return in_their_layout

    return decorator


def _classes(*, axis: int, **named: Any) -> Channels:
    scores = named["logits"] if "logits" in named else named["x"]
    return Channels(scores, (axis,), {"axis": -1}, are_of_images=False)


# For a pass of the row engine, on `x` or `logits` with the classes along `axis`.
classes_follow_convolutions = follows_convolutions(_classes)
