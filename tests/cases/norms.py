"""Norms, against Flax's modules."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from jaxgpuops._core.arguments import wide
from tests.cases.table import case, normal


def flax(kind, x, scale=None, bias=None, **options):
    given = {name: a for name, a in dict(scale=scale, bias=bias).items() if a is not None}
    options |= {} if kind is nn.RMSNorm else {"use_bias": bias is not None}
    module = kind(use_scale=scale is not None, use_fast_variance=False, **options)
    return module.apply({"params": given}, x)


rms_norm, layer_norm = partial(flax, nn.RMSNorm), partial(flax, nn.LayerNorm)


def group_norm(x, num_groups, scale=None, bias=None, layout="channels_last"):
    axis = -1 if layout == "channels_last" else 1
    y = flax(nn.GroupNorm, jnp.moveaxis(x, axis, -1), scale, bias, num_groups=num_groups)
    return jnp.moveaxis(y, -1, axis)


def modulated(norm):
    """A norm without parameters, followed by a scale and a bias that broadcast."""
    return lambda x, scale=1, bias=0: norm(x) * scale + bias


def film(x, num_groups, scale=1, bias=0, shift=0, layout="channels_last"):
    """Group norm with parameters of [channels] or [batch, channels]."""

    def spread(parameter):
        positions = range(1, x.ndim - 1) if layout == "channels_last" else range(2, x.ndim)
        return jnp.expand_dims(jnp.atleast_2d(parameter), positions)

    return group_norm(x + spread(shift), num_groups, layout=layout) * spread(scale) + spread(bias)


def after_residual(norm):
    return lambda x, residual, *parameters: (norm(x + residual, *parameters), x + residual)


case("rms_norm", jgo.rms_norm, rms_norm, normal(4, 5, 24, scale=2), normal(24), batched=(0,))
case("rms_norm odd rows", jgo.rms_norm, rms_norm, normal(19, 333), normal(333))
case(
    "rms_norm with an offset",
    partial(jgo.rms_norm, epsilon=0.1, scale_offset=1),
    lambda x, scale: rms_norm(x, 1 + scale, epsilon=0.1),
    normal(3, 768),
    normal(768),
)
case(
    "layer_norm with residual",
    lambda x, residual, scale, bias: jgo.layer_norm(x, scale, bias, residual=residual),
    after_residual(layer_norm),
    normal(8, 136),
    normal(8, 136),
    normal(136),
    normal(136),
    batched=(0, 1),
    rounds_inside=True,
)
case("layer_norm without parameters", jgo.layer_norm, layer_norm, normal(7, 5))
case("layer_norm long rows", jgo.layer_norm, layer_norm, normal(2, 17_000), normal(17_000))
case(
    "group_norm silu",
    lambda x, scale, bias: jgo.group_norm(x, 4, scale, bias, activation="silu"),
    lambda x, scale, bias: jax.nn.silu(group_norm(x, 4, scale, bias)),
    normal(4, 3, 4, 24),
    normal(24),
    normal(24),
    batched=(0,),
)
case(
    "group_norm channels first",
    lambda x, scale: jgo.group_norm(x, 2, scale, layout="channels_first"),
    lambda x, scale: group_norm(x, 2, scale, layout="channels_first"),
    normal(2, 6, 5, 9),
    normal(6),
)
case(
    "layer_norm for each example",
    partial(jgo.layer_norm, scale_offset=1),
    lambda x, scale, bias: modulated(layer_norm)(x, 1 + scale, bias),
    normal(4, 7, 24),
    normal(4, 1, 24),
    normal(4, 1, 24),
    batched=(0, 1, 2),
)
case(
    "rms_norm with a bias, odd rows",
    jgo.rms_norm,
    modulated(rms_norm),
    normal(2, 9, 333),
    normal(2, 1, 333),
    normal(333),
)
case(
    "rms_norm with a residual that broadcasts",
    lambda x, residual, scale: jgo.rms_norm(x, scale, residual=residual),
    after_residual(rms_norm),
    normal(4, 5, 24),
    normal(5, 24),
    normal(24),
    batched=(0,),
    rounds_inside=True,
)


def through_a_wider_result(norm):
    """The result of half-precision inputs is float32, and is cast back for the table's checks."""
    return lambda x, *rest: norm(x, *rest, dtype=wide(x.dtype)).astype(x.dtype)


case(
    "layer_norm with a dtype",
    through_a_wider_result(jgo.layer_norm),
    layer_norm,
    normal(6, 40),
    normal(40),
)
case(
    "group_norm for each example",
    lambda x, scale, bias, shift: jgo.group_norm(x, 4, scale, bias, shift=shift, activation="silu"),
    lambda x, *parameters: jax.nn.silu(film(x, 4, *parameters)),
    normal(4, 3, 4, 24),
    normal(4, 24),
    normal(4, 24),
    normal(4, 24),
    batched=(0, 1, 2, 3),
)
case(
    "group_norm with a shift and a dtype, channels first",
    through_a_wider_result(
        lambda x, shift, dtype: jgo.group_norm(
            x, 2, shift=shift, layout="channels_first", dtype=dtype
        )
    ),
    lambda x, shift: film(x, 2, shift=shift, layout="channels_first"),
    normal(2, 6, 5, 9),
    normal(2, 6),
)
