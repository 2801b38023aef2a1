"""RMS norm, layer norm and group norm, with float32 parameters as Flax keeps them."""

import importlib
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads.baselines import also_checkpointed, widen, with_backward
from benchmarks.workloads.inputs import Floats, Shape, positive
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Variants, Workload, of_op

GROUP = "norms"
EPSILON = 1e-6


def by_flax(module: Any, x: jax.Array, *parameters: jax.Array, **options: Any) -> jax.Array:
    """Applies one of Flax's norms, with a scale and a bias if those are given."""
    given = dict(zip(("scale", "bias"), parameters))
    return module(dtype=x.dtype, epsilon=EPSILON, **options).apply({"params": given}, x)


def _statistics(x: jax.Array, axes: Any, is_centred: bool) -> tuple[Any, jax.Array]:
    """The mean and the inverse deviation, from one pass."""
    mean = widen(x).mean(axes, keepdims=True) if is_centred else 0
    variance = jnp.square(widen(x)).mean(axes, keepdims=True) - mean**2
    return mean, jax.lax.rsqrt(variance + EPSILON)


def _summed_like(terms: jax.Array, parameter: jax.Array) -> jax.Array:
    """Sums `terms` over the axes along which a parameter is broadcast."""
    shape = (1,) * (terms.ndim - parameter.ndim) + parameter.shape
    axes = [axis for axis, size in enumerate(shape[:-1]) if size == 1]
    return terms.sum(axes).reshape(parameter.shape).astype(parameter.dtype)


def rows_by_hand(is_centred: bool) -> Function:
    """Saves the input and its statistics. The parameters may be [batch, 1, features]."""

    def forward(x: jax.Array, scale: jax.Array, *bias: jax.Array) -> tuple[jax.Array, Any]:
        mean, inverse = _statistics(x, -1, is_centred)
        y = sum(bias, (widen(x) - mean) * inverse * scale)
        return y.astype(x.dtype), (x, scale, mean, inverse)

    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        x, scale, mean, inverse = saved
        normed, dy = (widen(x) - mean) * inverse, widen(cotangent)
        slope = dy * scale
        dx = slope - normed * (slope * normed).mean(-1, keepdims=True)
        if is_centred:
            dx -= slope.mean(-1, keepdims=True)
        of_bias = [_summed_like(dy, scale)] * is_centred
        return (dx * inverse).astype(x.dtype), _summed_like(dy * normed, scale), *of_bias

    return with_backward(forward, backward)


def _tokamax(is_centred: bool, x: jax.Array, scale: jax.Array, bias: Any = None) -> jax.Array:
    layer_norm = importlib.import_module("tokamax").layer_norm
    return layer_norm(x, scale, bias, epsilon=EPSILON, subtract_mean=is_centred)


def variants(name: str) -> Variants:
    """Functions of `(x, scale)` for `"rms_norm"`, and of `(x, scale, bias)` for `"layer_norm"`."""
    is_centred = name == "layer_norm"
    flax = partial(by_flax, nn.LayerNorm if is_centred else nn.RMSNorm)
    return also_checkpointed({"flax": flax}) | {
        "custom_vjp": rows_by_hand(is_centred),
        "tokamax": partial(_tokamax, is_centred),
    }


def after_residual(norm: Function) -> Function:
    def both(x: jax.Array, residual: jax.Array, *parameters: jax.Array) -> Any:
        total = x + residual
        return norm(total, *parameters), total

    return both


def our_residual_norm(x: jax.Array, residual: jax.Array, scale: jax.Array) -> Any:
    return jgo.rms_norm(x, scale, residual=residual)


def of_rows(name: str, shape: Shape, dtype: str) -> Workload:
    inputs = shape, *[positive(shape[-1])] * (1 + (name == "layer_norm"))
    peer = dict(op=name, shape=shape, dtype=dtype)
    return of_op(GROUP, name, getattr(jgo, name), variants(name), dtype, *inputs, peer=peer)


def with_residual(shape: Shape, dtype: str) -> Workload:
    return of_op(
        GROUP,
        "rms_norm with residual",
        our_residual_norm,
        {name: after_residual(norm) for name, norm in variants("rms_norm").items()},
        dtype,
        shape,
        Floats(shape, dtype, has_gradient=False),  # its gradient is that of x
        positive(shape[-1]),
        rereads=(0, 1),
        peer=dict(op="rms_norm_with_residual", shape=shape, dtype=dtype),
    )


def groups_by_hand(groups: int, *, sums_in_stages: bool = False) -> Function:
    """Sums over the positions first, so that all else is done once for each channel.

    It takes `(x, scale, bias)` and perhaps a shift. Each may be [batch, 1, 1, channels].
    With `sums_in_stages`, the backward pass sums over the height and then over the width. Given
    both axes at once, XLA stores the activation's slope in float32 at some shapes.
    """

    def over_groups(of_channels: jax.Array) -> jax.Array:
        grouped = of_channels.reshape(*of_channels.shape[:-1], groups, -1)
        return jnp.repeat(grouped.mean(-1), grouped.shape[-1], -1)

    def over_positions(terms: jax.Array) -> jax.Array:
        return terms.mean((1, 2), keepdims=True)

    def both_over_positions(*pair: jax.Array) -> list[jax.Array]:
        if sums_in_stages:
            pair = jax.lax.optimization_barrier([terms.mean(1, keepdims=True) for terms in pair])
        return list(map(over_positions, pair))

    def forward(x: jax.Array, scale: jax.Array, bias: jax.Array, *shift: jax.Array) -> Any:
        own_mean, own_square = (over_positions(sum(shift, widen(x)) ** n) for n in (1, 2))
        mean, square = over_groups(own_mean), over_groups(own_square)
        inverse = jax.lax.rsqrt(square - mean**2 + EPSILON)
        y = jax.nn.silu((sum(shift, widen(x)) - mean) * inverse * scale + bias)
        return y.astype(x.dtype), (x, scale, bias, shift, own_mean, mean, inverse)

    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        def pulled_back(x: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
            normed = (sum(shift, widen(x)) - mean) * inverse
            return normed, *jax.vjp(jax.nn.silu, normed * scale + bias)[1](widen(cotangent))

        x, scale, bias, shift, own_mean, mean, inverse = saved
        normed, slope = pulled_back(x, cotangent)
        by_scale, by_bias = both_over_positions(slope * normed, slope)
        # Without the barrier XLA would store the slope, in float32, and not compute it again.
        x, cotangent, by_scale = jax.lax.optimization_barrier((x, cotangent, by_scale))
        normed, slope = pulled_back(x, cotangent)
        # Each group's means of `slope * scale`, and of that times `normed`.
        mean_slope, mean_product = over_groups(by_bias * scale), over_groups(by_scale * scale)
        dx = slope * scale - mean_slope - normed * mean_product
        # The mean of dx over the positions takes no pass of its own.
        by_shift = by_bias * scale - mean_slope - (own_mean - mean) * inverse * mean_product
        means = zip((by_scale, by_bias, by_shift * inverse), (scale, bias, *shift))
        sums = [_summed_like(terms, like) * x.shape[1] * x.shape[2] for terms, like in means]
        return (dx * inverse).astype(x.dtype), *sums

    return with_backward(forward, backward)


def num_groups(shape: Shape) -> int:
    return 32 if shape[-1] % 32 == 0 else 2


def _group_norm(shape: Shape, dtype: str) -> Workload:
    groups = num_groups(shape)

    def flax(*arrays: jax.Array) -> jax.Array:
        return jax.nn.silu(by_flax(nn.GroupNorm, *arrays, num_groups=groups))

    return of_op(
        GROUP,
        "group_norm with silu",
        lambda x, scale, bias: jgo.group_norm(x, groups, scale, bias, activation="silu"),
        also_checkpointed({"flax": flax}) | {"custom_vjp": groups_by_hand(groups)},
        dtype,
        shape,
        *[positive(shape[-1])] * 2,
        peer=dict(op="group_norm", shape=shape, groups=groups, dtype=dtype),
    )


def workloads(scale: Scale) -> list[Workload]:
    def rows(width: int) -> Shape:
        return scale.matrix(2**28 // width, width)

    half = scale.half
    return [
        *[of_rows("rms_norm", rows(width), half) for width in (128, 4096, 16384)],
        *[with_residual(rows(width), half) for width in (4096, 5120)],
        *[of_rows("layer_norm", rows(width), half) for width in (768, 4096, 16384)],
        _group_norm(scale.images(64, 64, 64, 512), half),
        _group_norm(scale.images(128, 64, 64, 320), half),
    ]
