"""The public `softmax`, `log_softmax` and `logsumexp`, which check arguments and call the ops.

The ops take one axis, so several axes are merged into one first.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._ops.softmax import passes
from jaxgpuops.extend import Op

type AxisOrAxes = int | tuple[int, ...] | None


def _as_one_axis(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Moves several axes to the end and merges them."""
    x = jnp.moveaxis(x, axes, range(-len(axes), 0))
    kept = x.ndim - len(axes)
    return x.reshape(*x.shape[:kept], math.prod(x.shape[kept:]))


def _normalised(
    op: Op, x: ArrayLike, axis: AxisOrAxes, where: ArrayLike | None, implementation: str | None
) -> jax.Array:
    x = arguments.as_real(op.name, x)
    axes = arguments.as_axes(op.name, axis, x.ndim)
    if where is not None:
        where = jnp.asarray(where)
        if where.dtype != jnp.bool_:
            raise TypeError(f"{op.name}: where has dtype {where.dtype}. Pass a boolean mask.")
        arguments.broadcastable(op.name, "where", where, x.shape)
        where = jax.lax.broadcast_to_rank(where, x.ndim)
    if len(axes) == 1:
        return op(x=x, where=where, axis=axes[0] - x.ndim, implementation=implementation)
    if where is not None:
        where = _as_one_axis(jnp.broadcast_to(where, x.shape), axes)
    y = op(x=_as_one_axis(x, axes), where=where, axis=-1, implementation=implementation)
    y = y.reshape(*y.shape[:-1], *[x.shape[i] for i in axes])
    return jnp.moveaxis(y, range(-len(axes), 0), axes)


@public("axis")
def softmax(
    x: ArrayLike,
    axis: AxisOrAxes = -1,
    where: ArrayLike | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`exp(x) / sum(exp(x), axis)`, for rows of any length.

    Args:
      x: An array.
      axis: An axis, a tuple of axes, or None for all.
      where: A boolean mask that broadcasts to `x`. Where it is false the result is 0.

    Example:
      >>> print(jgo.softmax(jnp.array([3.0, 9.0, 3.0]), where=jnp.array([True, False, True])))
      [0.5 0.  0.5]
    """
    return _normalised(passes.softmax, x, axis, where, implementation)


@public("axis")
def log_softmax(
    x: ArrayLike,
    axis: AxisOrAxes = -1,
    where: ArrayLike | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`x - logsumexp(x, axis)`, with the arguments of `softmax`. Masked entries are -inf."""
    return _normalised(passes.log_softmax, x, axis, where, implementation)


@public("axis")
def logsumexp(
    x: ArrayLike, axis: AxisOrAxes = -1, *, implementation: str | None = None
) -> jax.Array:
    """`log(sum(exp(x), axis))`. Unlike in `jax.nn.logsumexp`, the default is the last axis.

    Example:
      >>> print(jgo.logsumexp(jnp.array([[1000.0, -jnp.inf]])))
      [1000.]
    """
    real = arguments.as_real("logsumexp", x)
    axes = arguments.as_axes("logsumexp", axis, real.ndim)
    if len(axes) == 1:
        return passes.logsumexp(x=real, axis=axes[0] - real.ndim, implementation=implementation)
    return passes.logsumexp(x=_as_one_axis(real, axes), axis=-1, implementation=implementation)
