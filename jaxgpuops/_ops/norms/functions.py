"""The public norms, and the checks of their arguments."""

import contextlib
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.pointwise.activations import activation_named
from jaxgpuops._ops.norms import passes
from jaxgpuops._ops.norms.norm import Norm, Shape
from jaxgpuops.extend import Op

_HALF = (jnp.bfloat16, jnp.float16)


def _number(op: str, name: str, value: Any, least: float = -math.inf) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or value < least:
        bound = f" that is at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{op}: {name}={value!r} is not valid. Pass a finite number{bound}.")
    return float(value)


def _result_dtype(op: str, dtype: DTypeLike | None) -> np.dtype | None:
    """Returns the dtype that was asked for. As in jnp, float64 means float32 unless x64 is on."""
    if dtype is None:
        return None
    with contextlib.suppress(TypeError):
        if jnp.dtype(dtype) in arguments.FLOATS:
            return jax.dtypes.canonicalize_dtype(dtype)
    raise TypeError(
        f"{op}: dtype={dtype!r} is not supported. Pass float32, bfloat16, float16 or float64, or "
        "None for x's dtype."
    )


def _parameter(
    op: str, name: str, value: ArrayLike | None, widest: Shape, remedy: str
) -> jax.Array | None:
    """Returns a parameter that is shared, or that has the shape `widest` but for batch axes of 1.

    No other rank is taken: [batch, features] would line up with the tokens of a sequence.
    """
    if value is None:
        return None
    array = arguments.as_real(op, arguments.as_bias(op, value) if name == "bias" else value)
    has_batch = array.ndim == len(widest) and all(n in (1, m) for n, m in zip(array.shape, widest))
    if array.shape[-1:] != widest[-1:] or not (array.ndim == 1 or has_batch):
        raise ValueError(f"{op}: {name} has shape {array.shape}. Pass shape {widest[-1:]}{remedy}")
    return array


def _row_remedy(shape: Shape) -> str:
    """Returns the rest of the error for a parameter that does not fit an `x` of this shape."""
    if len(shape) == 1:
        return ": one value for each entry of x."
    each = (shape[0], *[1] * (len(shape) - 2), shape[-1])
    how = f" From [batch, features], add the axes with [:, {'None, ' * (len(shape) - 2)}:]."
    return (
        f", with one value for each entry of x's last axis, or {each} for each example's own."
        + how * (len(shape) > 2)
    )


def _broadcasting(op: str, residual: jax.Array, shape: Shape) -> jax.Array:
    """Returns a residual with the rank and the last axis of `shape`, to which it must broadcast."""
    arguments.broadcastable(op, "residual", residual, shape)
    residual = jnp.expand_dims(residual, range(len(shape) - residual.ndim))
    if residual.shape[-1] == shape[-1]:
        return residual
    return jnp.broadcast_to(residual, (*residual.shape[:-1], shape[-1]))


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
    dtype: DTypeLike | None,
    implementation: str | None,
) -> Any:
    x = arguments.as_real(op.name, given)
    if x.ndim == 0:
        raise ValueError(f"{op.name}: x has shape (). Give it a last axis to normalise.")
    norm = Norm(
        is_centred=is_centred,
        epsilon=_number(op.name, "epsilon", epsilon, least=0),
        scale_offset=_number(op.name, "scale_offset", scale_offset),
        dtype=_result_dtype(op.name, dtype),
    )
    named: dict[str, Any] = {"shift": None, "norm": norm, "implementation": implementation}
    for name, value in {"scale": scale, "bias": bias}.items():
        named[name] = _parameter(op.name, name, value, x.shape, _row_remedy(x.shape))

    def as_result(y: jax.Array) -> jax.Array:
        return arguments.weak_like(y.astype(x.dtype), given) if dtype is None else y

    if residual is None:
        [y] = op(x=x, residual=None, outputs=("y",), **named)
        return as_result(y)

    other = jnp.asarray(residual)
    summed = arguments.promoted(op.name, given, other)

    def as_term(array: jax.Array) -> jax.Array:
        """Casts to the sum's dtype, except half precision to float32, which the kernel does."""
        return array if summed == jnp.float32 and array.dtype in _HALF else array.astype(summed)

    found = op(x=as_term(x), residual=_broadcasting(op.name, as_term(other), x.shape), **named)
    return as_result(found["y"]), arguments.weak_like(found["total"].astype(summed), given, other)


@public("epsilon", "scale_offset", "dtype")
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    residual: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`x / sqrt(mean(x**2) + epsilon) * (scale + scale_offset) + bias`, over the last axis.

    Args:
      x: `[*batch, features]`.
      scale: `[features]`, or an array of `x`'s rank whose batch axes broadcast against `x`'s.
        `[batch, 1, features]` gives each sequence its own. Without it the factor is 1, whatever
        `scale_offset` is.
      bias: It takes the shapes that `scale` does.
      epsilon: Added to the mean square.
      scale_offset: Added to `scale` in float32 or wider. It is 1 in Gemma and in adaLN.
      residual: An array that broadcasts to `x`'s shape. Then `x + residual` is normalised, and the
        function returns `(result, x + residual)`. Both have gradients.
      dtype: The result's dtype. By default it is `x`'s, whatever the parameters' are.

    Example:
      >>> y, total = jgo.rms_norm(jnp.array([1.0, 5.0]), epsilon=0, residual=jnp.array([0.0, 2.0]))
      >>> print(f"{y[0]:.1f} {y[1]:.1f}", total)
      0.2 1.4 [1. 7.]
    """
    return _over_rows(
        passes.rms_norm,
        x,
        scale=scale,
        bias=bias,
        residual=residual,
        is_centred=False,
        epsilon=epsilon,
        scale_offset=scale_offset,
        dtype=dtype,
        implementation=implementation,
    )


@public("epsilon", "scale_offset", "dtype")
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    residual: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`(x - mean) / sqrt(variance + epsilon) * (scale + scale_offset) + bias`, over the last axis.

    The variance is taken about the mean, so it survives a large one. The arguments are those of
    `rms_norm`.

    Example:
      >>> print(jgo.layer_norm(jnp.array([9999.0, 10001.0]), bias=jnp.ones(2), epsilon=0))
      [0. 2.]
      >>> x = jnp.array([[[1.0, 3.0]], [[1.0, 3.0]]])  # [batch, tokens, features]
      >>> scale = jnp.array([[0.0, 0.0], [1.0, 2.0]])  # each example's, as in adaLN
      >>> print(jgo.layer_norm(x, scale[:, None], scale_offset=1, epsilon=0).tolist())
      [[[-1.0, 1.0]], [[-2.0, 3.0]]]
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
        dtype=dtype,
        implementation=implementation,
    )


@public("num_groups", "epsilon", "activation", "layout", "dtype")
def group_norm(
    x: ArrayLike,
    num_groups: int,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    shift: ArrayLike | None = None,
    epsilon: float = 1e-6,
    activation: str | None = None,
    layout: Literal["channels_last", "channels_first"] = "channels_last",
    dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`activation((x + shift - mean) / sqrt(variance + epsilon) * scale + bias)`.

    Each example has a mean and a variance for each group of adjacent channels, taken over all
    positions.

    The first axis is always the batch. An image without one, as under `jax.vmap`, is taken for a
    batch of rows, each normalised on its own, and no error says so. Write
    `group_norm(image[None], ...)[0]` there.

    Args:
      x: `[batch, *spatial, channels]`, or `[batch, channels, *spatial]`.
      num_groups: It must divide the channels. As many groups as channels give instance norm.
      scale: `[channels]`, or `[batch, channels]` for each example's own, as in FiLM.
      bias: It takes the shapes that `scale` does.
      shift: It takes those shapes too. It is added to `x` first, in float32 or wider, as a U-Net
        adds its time embedding.
      epsilon: Added to the variance.
      activation: None, or a name that `gated` takes, such as `"silu"`.
      layout: `"channels_last"` or `"channels_first"`.
      dtype: The result's dtype. By default it is `x`'s, whatever the parameters' are.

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
            " The first axis is the batch, so one image needs image[None]."
        )
    sizes = (int(num_groups), channels // int(num_groups))
    grouped = meshes.unflattened(image, axis, sizes)
    features = (axis - grouped.ndim, axis + 1 - grouped.ndim)
    norm = Norm(
        is_centred=True,
        epsilon=_number(name, "epsilon", epsilon, least=0),
        activation=None if activation is None else activation_named(name, activation),
        dtype=_result_dtype(name, dtype),
        features=features,
        positions=tuple(i for i in range(1 - grouped.ndim, 0) if i not in features),
    )
    each = (image.shape[0], channels)
    remedy = (
        f", with one value for each channel, or {each} for each example's own. x has shape "
        f"{image.shape}, and its first axis is the batch."
    )
    named: dict[str, Any] = {"norm": norm, "implementation": implementation}
    for key, value in {"scale": scale, "bias": bias, "shift": shift}.items():
        array = _parameter(name, key, value, each, remedy)
        named[key] = None if array is None else meshes.unflattened(array, array.ndim - 1, sizes)
    [y] = passes.group_norm(x=grouped, residual=None, outputs=("y",), **named)
    y = meshes.reshaped_like(y, image)
    return arguments.weak_like(y, x) if dtype is None else y
