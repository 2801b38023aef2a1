"""Flax NNX's norms and embedding, on our ops.

Each layer is a subclass of Flax's with the same arguments, parameters and results, so checkpoints
load both ways. A call that needs an option that we lack runs Flax's code, with a warning that names
the option. Import this module as `from jaxgpuops import nnx as jnx`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxgpuops._core.arguments import wide
from jaxgpuops._flax import embeddings, norms
from jaxgpuops._flax.unsupported import Unsupported, check_unused, warn

__all__ = ["Embed", "GroupNorm", "LayerNorm", "RMSNorm", "convert"]


def _normalised(kind: norms.Kind, layer: Any, given: Any, mask: Any) -> jax.Array:
    """Returns the result of a norm layer, or raises `Unsupported`."""
    check_unused({"mask": mask})
    norms.check_options(kind, layer, np.ndim(given))
    scale = layer.scale[...] if layer.scale else None
    if kind == "rms":
        (x, scale), bias = layer.promote_dtype((given, scale), dtype=layer.dtype), None
    else:
        bias = layer.bias[...] if layer.bias else None
        x, scale, bias = layer.promote_dtype((given, scale, bias), dtype=layer.dtype)
    norms.check_arrays(x=x, scale=scale, bias=bias)
    if kind == "group" and layer.num_groups * layer.group_size != x.shape[-1]:
        raise Unsupported(f"its groups do not add up to {x.shape[-1]} channels")
    # The kernel widens half precision as it reads, which saves a float32 copy of the input.
    is_cast = layer.promote_dtype is promote_dtype and isinstance(given, jax.Array)
    source = given if is_cast and wide(given.dtype) == x.dtype else x
    dtype = norms.result_dtype(layer, x, scale, bias)
    num_groups = layer.num_groups if kind == "group" else None
    return norms.normalised(kind, layer, source, scale, bias, dtype, num_groups)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`, computed by `rms_norm`."""

    def __call__(self, x: Any, mask: jax.Array | None = None) -> jax.Array:
        try:
            return _normalised("rms", self, x, mask)
        except Unsupported as reason:
            warn(self, (), reason)
        return super().__call__(x, mask=mask)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`, computed by `layer_norm`."""

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        try:
            return _normalised("layer", self, x, mask)
        except Unsupported as reason:
            warn(self, (), reason)
        return super().__call__(x, mask=mask)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, computed by `group_norm`."""

    def __call__(self, x: Any, *, mask: jax.Array | None = None) -> jax.Array:
        try:
            return _normalised("group", self, x, mask)
        except Unsupported as reason:
            warn(self, (), reason)
        return super().__call__(x, mask=mask)


class Embed(nnx.Embed):
    """`flax.nnx.Embed`, computed by `embedding_lookup`. `attend` is Flax's.

    As in Flax, a negative id counts from the end of the table, and an id outside the table gives a
    row of NaN and adds nothing to the gradient.
    """

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        try:
            embeddings.check_options(self)
            stored = self.embedding[...]
            [promoted] = self.promote_dtype((stored,), dtype=self.dtype, inexact=False)
            is_cast = self.promote_dtype is promote_dtype
            return embeddings.embedded(inputs, stored, promoted, is_cast, out_sharding)
        except Unsupported as reason:
            warn(self, (), reason)
        return super().__call__(inputs, out_sharding=out_sharding)


# Flax's class, ours, and the check of a layer's options.
_LAYERS: tuple[tuple[type, type, Callable[[Any], None]], ...] = (
    (nnx.RMSNorm, RMSNorm, partial(norms.check_options, "rms")),
    (nnx.LayerNorm, LayerNorm, partial(norms.check_options, "layer")),
    (nnx.GroupNorm, GroupNorm, partial(norms.check_options, "group")),
    (nnx.Embed, Embed, embeddings.check_options),
)


def _replacement(layer: nnx.Module) -> type | None:
    """Returns our class for one of Flax's layers, and None for any other module.

    Raises `Unsupported` for a layer that must stay as it is.
    """
    for theirs, ours, check_options in _LAYERS:
        if type(layer) is theirs:
            check_options(layer)
            return ours
        if isinstance(layer, theirs) and not isinstance(layer, ours):
            name = theirs.__name__
            raise Unsupported(
                f"it is a subclass of nnx.{name}. Derive it from jaxgpuops.nnx.{name}"
            )
    return None


def convert(model: nnx.Module) -> list[tuple[Any, ...]]:
    """Swaps a model's `RMSNorm`, `LayerNorm`, `GroupNorm` and `Embed` layers for ours, in place.

    Only each layer's class changes. It stays the same object with the same variables, so shared
    layers, tied weights and sharding annotations stay as they are. A layer with an option that we
    lack, or of a subclass of yours, is left alone, and a warning gives its path and the reason.

    Call it before `nnx.split`, since a graph definition records the classes.

    Returns:
      The paths of the layers that it swapped, as `nnx.iter_modules` gives them.

    Example:
      >>> from flax import nnx
      >>> from jaxgpuops import nnx as jnx
      >>> rngs = nnx.Rngs(0)
      >>> jnx.convert(nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)))
      [('layers', 1)]
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"convert: model is a {type(model).__name__}. Pass an nnx.Module. For a Linen module, "
            "call its apply inside `with jaxgpuops.linen.intercept():`."
        )
    swaps = {}
    for path, layer in nnx.iter_modules(model, graph=True):
        try:
            if ours := _replacement(layer):
                swaps[path] = layer, ours
        except Unsupported as reason:
            warn(layer, path, reason)
    for layer, ours in swaps.values():  # last, so that a warning made an error changes nothing
        layer.__class__ = ours
    return list(swaps)
