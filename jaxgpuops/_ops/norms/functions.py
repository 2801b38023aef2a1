"""The public norms, and the checks of their arguments."""

import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.pointwise.activations import activation_named
from jaxgpuops._ops.norms import passes
from jaxgpuops._ops.norms.norm import Norm
from jaxgpuops.extend import Op

_HALF = (jnp.bfloat16, jnp.float16)


def _number(op: str, name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or value < least:
        bound = f" that is at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{op}: {name}={value!r} is not valid. Pass a finite number{bound}.")
    return float(value)


def _parameters(op: str, size: int, each: str, **given: ArrayLike | None) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(given)
    for name, value in given.items():
        if value is not None:
            array = arguments.as_bias(op, value) if name == "bias" else value
            found[name] = arguments.as_real(op, array)
            arguments.same_shape(op, name, found[name], (size,), f"one value for each {each}")
    return found


def _over_rows(
    op: Op,
    given: ArrayLike,
    *,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    residual: ArrayLike | None,
    is_centred: bool,
    epsilon: float,
    scale_offset: float,
    implementation: str | None,
) -> Any:
    x = arguments.as_real(op.name, given)
    if x.ndim == 0:
        raise ValueError(f"{op.name}: x has shape (). Give it a last axis to normalise.")
    norm = Norm(
        is_centred=is_centred,
        epsilon=_number(op.name, "epsilon", epsilon, least=0),
        scale_offset=_number(op.name, "scale_offset", scale_offset),
    )
    named = _parameters(op.name, x.shape[-1], "entry of x's last axis", scale=scale, bias=bias)
    named |= {"norm": norm, "implementation": implementation}
    if residual is None:
        [y] = op(x=x, residual=None, outputs=("y",), **named)
        return arguments.weak_like(y, given)

    other = jnp.asarray(residual)
    arguments.same_shape(op.name, "residual", other, x.shape, "that of x")
    dtype = arguments.promoted(op.name, given, other)

    def as_term(array: jax.Array) -> jax.Array:
        """Casts to the sum's dtype, except half precision to float32, which the kernel does."""
        return array if dtype == jnp.float32 and array.dtype in _HALF else array.astype(dtype)

    found = op(x=as_term(x), residual=as_term(other), **named)
    y = arguments.weak_like(found["y"].astype(x.dtype), given)
    return y, arguments.weak_like(found["total"].astype(dtype), given, other)


@public("epsilon", "scale_offset")
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    residual: ArrayLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`x / sqrt(mean(x**2) + epsilon) * (scale + scale_offset)`, over the last axis.

    The result has `x`'s dtype, whatever `scale`'s is.

    Args:
      x: `[*batch, features]`.
      scale: `[features]`. Without it the factor is 1, whatever `scale_offset` is.
      epsilon: Added to the mean square.
      scale_offset: Added to `scale` in float32 or wider. Gemma's is 1.
      residual: An array of `x`'s shape. Then `x + residual` is normalised, and the function
        returns `(result, x + residual)`. Both have gradients.

    Example:
      >>> y, total = jgo.rms_norm(jnp.array([1.0, 5.0]), epsilon=0, residual=jnp.array([0.0, 2.0]))
      >>> print(f"{y[0]:.1f} {y[1]:.1f}", total)
      0.2 1.4 [1. 7.]
    """
    return _over_rows(
        passes.rms_norm,
        x,
        scale=scale,
        bias=None,
        residual=residual,
        is_centred=False,
        epsilon=epsilon,
        scale_offset=scale_offset,
        implementation=implementation,
    )


@public("epsilon", "scale_offset")
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    residual: ArrayLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`(x - mean) / sqrt(variance + epsilon) * (scale + scale_offset) + bias`, over the last axis.

    The variance is taken about the mean, so it survives a large one. `bias` is `[features]`, and
    the other arguments are those of `rms_norm`.

    Example:
      >>> print(jgo.layer_norm(jnp.array([9999.0, 10001.0]), bias=jnp.ones(2), epsilon=0))
      [0. 2.]
    """
    return _over_rows(
        passes.layer_norm,
        x,
        scale=scale,
        bias=bias,
        residual=residual,
        is_centred=True,
        epsilon=epsilon,
        scale_offset=scale_offset,
        implementation=implementation,
    )


@public("num_groups", "epsilon", "activation", "layout")
def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    activation: str | None = None,
    layout: Literal["channels_last", "channels_first"] = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """`activation((x - mean) / sqrt(variance + epsilon) * scale + bias)`.

    Each example has a mean and a variance for each group of adjacent channels, taken over all
    positions. The result has `x`'s dtype.

    Args:
      x: `[batch, *spatial, channels]`, or `[batch, channels, *spatial]`.
      num_groups: It must divide the channels. As many groups as channels give instance norm.
      scale: `[channels]`.
      bias: `[channels]`.
      epsilon: Added to the variance.
      activation: None, or a name that `gated` takes, such as `"silu"`.
      layout: `"channels_last"` or `"channels_first"`.

    Example:
      >>> print(jgo.group_norm(jnp.array([[1.0, 3.0, 9.0, 5.0]]), 2, epsilon=0, activation="relu"))
      [[0. 1. 1. 0.]]
    """
    name = "group_norm"
    image = arguments.as_real(name, x)
    arguments.one_of(name, "layout", layout, ("channels_last", "channels_first"))
    if image.ndim < 2:
        raise ValueError(f"{name}: x has shape {image.shape}. Give it a batch and a channel axis.")
    axis = image.ndim - 1 if layout == "channels_last" else 1
    channels = image.shape[axis]
    if not isinstance(num_groups, numbers.Integral) or num_groups < 1 or channels % num_groups:
        raise ValueError(
            f"{name}: num_groups={num_groups!r} does not divide the {channels} channels (shape "
            f"{image.shape}, layout={layout!r}). Pass a divisor of {channels}, or check the layout."
        )
    sizes = (int(num_groups), channels // int(num_groups))
    grouped = meshes.unflattened(image, axis, sizes)
    features = (axis - grouped.ndim, axis + 1 - grouped.ndim)
    norm = Norm(
        is_centred=True,
        epsilon=_number(name, "epsilon", epsilon, least=0),
        activation=None if activation is None else activation_named(name, activation),
        features=features,
        positions=tuple(i for i in range(1 - grouped.ndim, 0) if i not in features),
    )
    parameters = {
        key: None if value is None else meshes.unflattened(value, 0, sizes)
        for key, value in _parameters(name, channels, "channel", scale=scale, bias=bias).items()
    }
    named = parameters | {"norm": norm, "implementation": implementation}
    [y] = passes.group_norm(x=grouped, residual=None, outputs=("y",), **named)
    return arguments.weak_like(meshes.reshaped_like(y, image), x)
