"""Runs the kernels of a channels-first op channels-last, where XLA keeps the arrays that way.

XLA chooses the layout of a convolution's arrays, whatever the program says, but a kernel gets its
arrays row-major. A channels-first kernel between two channels-last convolutions therefore costs
four transpositions. If the pass moves the channels last itself, XLA cancels all of them. Without
such convolutions the moves would be real, so they are made only in a program that has some.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._core import settings
from jaxgpuops._core.convolutions import Images
from jaxgpuops._core.table import CPU, REFERENCE

type Pass = Callable[..., Any]

settings.declare_settings("layout", "channels_last")


class Channels(NamedTuple):
    """Where the arrays of a pass have their channels. The spatial axes are those that follow."""

    like: jax.Array  # every array of the same rank as this one has channel axes
    axes: tuple[int, ...]  # counted from the end
    options_if_last: dict[str, Any]  # what the pass gets instead, once the channels are last
    # What a convolution's images must have in common with `like`, to be taken for the same arrays.
    # An op that is also used on other data than images needs more evidence than the rank.
    evidence: Literal["rank", "spatial shape", "shape"] = "rank"

    def are_stored_last(self, images: Images) -> bool:
        """Whether a convolution's `images` match `like`, so that XLA stores it channels-last."""
        channels, *spatial = self.like.shape[self.axes[-1] :]
        if self.evidence == "rank":
            return len(images.spatial) == len(spatial)
        has_the_channels = self.evidence != "shape" or images.leading_channels == channels
        return has_the_channels and images.spatial == tuple(spatial)


def follows_convolutions(describe: Callable[..., Channels | None]) -> Callable[[Pass], Pass]:
    """Makes a pass move its channels last if the program's convolutions store them so.

    `describe` gets the pass's named arguments and returns its `Channels`, or None to leave the
    layout alone.
    """

    def decorator(function: Pass) -> Pass:
        @functools.wraps(function)
        def in_their_layout(*args: Any, **named: Any) -> Any:
            channels, target = describe(**named), settings.current_target()
            is_jnp = target is None or target.backend in (REFERENCE, CPU)  # XLA lays that out
            if is_jnp or channels is None or channels.axes[-1] == -1:
                return function(*args, **named)
            is_stored_last = any(map(channels.are_stored_last, target.channels_last))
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
    return Channels(scores, (axis,), {"axis": -1}, evidence="spatial shape")


# For a pass of the row engine, on `x` or `logits` with the classes along `axis`.
classes_follow_convolutions = follows_convolutions(_classes)
