"""Runs Flax Linen's norms and embedding on our ops, with no change to the model."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from flax.linen.dtypes import promote_dtype

from jaxgpuops._flax import embeddings, intercept_depth, norms
from jaxgpuops._flax.unsupported import Unsupported, check_unused, warn

__all__ = ["intercept"]


def _num_groups(layer: Any, channels: int) -> int:
    """Returns a group norm's number of groups. If they do not fit, Flax gets to raise its error."""
    given = [count for count in (layer.num_groups, layer.group_size) if count is not None]
    if len(given) != 1 or given[0] <= 0 or channels % given[0]:
        raise Unsupported(f"its groups do not add up to {channels} channels")
    return layer.num_groups or channels // layer.group_size


def _normalised(kind: norms.Kind, layer: Any, /, x: Any, **options: Any) -> jax.Array:
    """Returns the result of a norm layer, or raises `Unsupported`."""
    check_unused(options)
    norms.check_options(kind, layer, x.ndim)
    num_groups = _num_groups(layer, x.shape[-1]) if kind == "group" else None
    initializers = {"scale": layer.scale_init} if layer.use_scale else {}
    if kind != "rms" and layer.use_bias:
        initializers["bias"] = layer.bias_init
    # A parameter can be declared only once, so nothing may be left to Flax after that.
    stored = {name: nn.unbox(layer.get_variable("params", name)) for name in initializers}
    norms.check_arrays(x=x, **stored)
    declared = {
        name: layer.param(name, initializer, [x.shape[-1]], layer.param_dtype)
        for name, initializer in initializers.items()
    }
    scale, bias = declared.get("scale"), declared.get("bias")
    dtype = norms.result_dtype(layer, x, scale, bias)
    return norms.normalised(kind, layer, x, scale, bias, dtype, num_groups)


def _embedded(layer: Any, /, inputs: Any, **options: Any) -> jax.Array:
    """Returns the result of an `Embed`, or raises `Unsupported`."""
    check_unused(options)
    embeddings.check_options(layer)
    [promoted] = layer.promote_dtype(layer.embedding, dtype=layer.dtype, inexact=False)
    is_cast = layer.promote_dtype is promote_dtype
    return embeddings.embedded(inputs, layer.embedding, promoted, is_cast)


# The keys are Flax's functions and not its classes. So a subclass's own `__call__` always runs,
# and gets our op if it calls `super().__call__`.
_REPLACEMENTS: dict[Any, Callable[..., jax.Array]] = {
    inspect.unwrap(nn.RMSNorm.__call__): partial(_normalised, "rms"),
    inspect.unwrap(nn.LayerNorm.__call__): partial(_normalised, "layer"),
    inspect.unwrap(nn.GroupNorm.__call__): partial(_normalised, "group"),
    inspect.unwrap(nn.Embed.__call__): _embedded,
}


def _interceptor(depth: int, proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Linen calls this around every method of every module. `proceed` continues as usual."""
    replacement = _REPLACEMENTS.get(context.orig_method.func)
    if replacement is not None and depth == intercept_depth.value:  # else an inner block acts
        try:
            if proceed is not context.orig_method:  # replacing the call would skip that interceptor
                raise Unsupported("another interceptor must see the call. Enter intercept() last")
            return replacement(context.module, *args, **kwargs)
        except Unsupported as reason:
            warn(context.module, context.module.path, reason)
    return proceed(*args, **kwargs)


@contextlib.contextmanager
def intercept() -> Iterator[None]:
    """Runs Linen's `RMSNorm`, `LayerNorm`, `GroupNorm` and `Embed` on our ops in a `with` block.

    The parameters and results are Flax's, in `init` as in `apply`. The block may be inside a jitted
    function or around its call: a function is traced once for calls inside a block, and once for
    calls outside. A layer with an option that we lack runs Flax's code, and a warning gives its
    path and the option.

    Example:
      >>> import flax.linen as nn
      >>> variables = {"params": {"scale": jnp.ones(2)}}
      >>> with jgo.linen.intercept():
      ...     print(nn.RMSNorm(epsilon=0).apply(variables, jnp.full(2, 4.0)))
      [1. 1.]
    """
    depth = intercept_depth.value + 1
    with intercept_depth(depth), nn.intercept_methods(partial(_interceptor, depth)):
        yield
