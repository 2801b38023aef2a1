"""The public pooling functions, and the checks of their arguments."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._ops.pooling import geometry as geometries
from jaxgpuops._ops.pooling import passes, reference
from jaxgpuops._ops.pooling.geometry import Geometry
from jaxgpuops.extend import Op

type Layout = Literal["channels_last", "channels_first"]
type PerAxis = int | Sequence[int]
type Padding = str | int | Sequence[int | Sequence[int]]

_WINDOW_OPTIONS = ("window_shape", "strides", "padding", "layout", "dilation", "ceil_mode")


def _check_plane_size(name: str, sizes: Sequence[int]) -> None:
    if math.prod(sizes) >= 2**31:
        raise ValueError(
            f"{name}: spatial shape {tuple(sizes)} has too many positions for int32 indices. "
            "Split it into parts of fewer than 2**31."
        )


def _pool(
    name: str,
    op: Op,
    x: jax.Array,
    geometry: Geometry,
    *,
    implementation: str | None,
    return_indices: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    blend: ArrayLike | None = None,
) -> Any:
    """Checks what all pools have in common, calls the op, and turns its places into indices.

    A place is the number of the maximum's cell in its window.
    """
    if beta == 0:
        blend = None
    elif blend is None:
        raise ValueError(f"{name}: beta={beta} has nothing to scale. Pass blend, or beta=0.")
    else:
        blend = jnp.asarray(blend)
        arguments.same_shape(name, "blend", blend, geometry.pooled_shape(x.shape), "the result's")
        x = x.astype(arguments.promoted(name, x, blend))
        blend = blend.astype(x.dtype)
    if op is passes.max_pool and geometry.cells > 2**32 and not jax.enable_x64.value:
        raise ValueError(
            f"{name}: a window of {geometry.cells} cells is too large to number with 32 bits. "
            "Pool one axis at a time, or enable x64."
        )
    if alpha != 1:
        x = arguments.as_real(name, x)
    named: dict[str, Any] = dict(
        x=x, blend=blend, geometry=geometry, alpha=float(alpha), beta=float(beta)
    )
    if not return_indices:
        return op(**named, implementation=implementation)
    _check_plane_size(name, [axis.size for axis in geometry.axes])
    y, place = op(**named, implementation=implementation, outputs=("y", "place"))
    return y, reference.flat_indices(place, geometry)


@public(*_WINDOW_OPTIONS, "return_indices", "alpha", "beta")
def max_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    *,
    layout: Layout = "channels_last",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    blend: ArrayLike | None = None,
    implementation: str | None = None,
) -> Any:
    """The maximum of each window: `alpha * max(window) + beta * blend`.

    The first maximum in row-major order takes the whole gradient, and NaN wins over any number.

    Args:
      x: `[*batch, *spatial, channels]`, or `[*batch, channels, *spatial]`. Floats or integers.
      window_shape: One size for each of 1 to 3 spatial axes.
      strides: One integer, or one per axis. The default is 1, as in Flax.
      padding: `"VALID"`, `"SAME"`, `"SAME_LOWER"`, an integer, or an integer or a
        `(before, after)` pair per axis.
      layout: `"channels_last"` or `"channels_first"`.
      dilation: The distance between a window's cells.
      ceil_mode: Keep a last, partial window, if it starts before the input's end.
      return_indices: Also return each winner's int32 position in the flattened spatial axes.
        A window that holds only padding has index -1.
      alpha: A factor for the pooled values.
      beta: A factor for `blend`, which is not read if this is 0.
      blend: An array of the result's shape.

    Example:
      >>> x = jnp.array([1.0, 5.0, 2.0, 4.0])[:, None]
      >>> y, indices = jgo.max_pool(x, (2,), 2, return_indices=True)
      >>> print(y[:, 0], indices[:, 0])
      [5. 4.] [1 3]
    """
    name = "max_pool"
    x = arguments.as_real(name, x, integers=True)
    geometry = geometries.regular(
        name,
        x.shape,
        window_shape=window_shape,
        strides=strides,
        padding=padding,
        layout=layout,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )
    return _pool(
        name,
        passes.max_pool,
        x,
        geometry,
        implementation=implementation,
        return_indices=return_indices,
        alpha=alpha,
        beta=beta,
        blend=blend,
    )


@public(*_WINDOW_OPTIONS, "count_include_pad", "divisor", "alpha", "beta")
def avg_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    layout: Layout = "channels_last",
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    divisor: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    blend: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The mean of each window: `alpha * mean(window) + beta * blend`.

    The arguments are those of `max_pool`. With `count_include_pad`, padding counts as zeros.
    Cells that `ceil_mode` adds beyond the padding never count. With `divisor`, PyTorch's
    `divisor_override`, each window's sum is divided by that, whatever it holds.

    Example:
      >>> x = jnp.array([2.0, 4.0, 6.0])[:, None]
      >>> print(jgo.avg_pool(x, (2,), 2, "SAME", count_include_pad=False)[:, 0])
      [3. 6.]
      >>> print(jgo.avg_pool(x, (2,), 2, "SAME", divisor=1)[:, 0])
      [6. 6.]
    """
    name = "avg_pool"
    x = arguments.as_real(name, x)
    geometry = geometries.regular(
        name,
        x.shape,
        window_shape=window_shape,
        strides=strides,
        padding=padding,
        layout=layout,
        dilation=dilation,
        ceil_mode=ceil_mode,
        count_padding=count_include_pad,
    )
    if divisor is not None:
        if not isinstance(divisor, numbers.Real) or divisor == 0 or not math.isfinite(divisor):
            raise ValueError(
                f"{name}: divisor={divisor!r} is not valid. Pass a number other than 0."
            )
        geometry, alpha = geometry.counting_all(), alpha * geometry.cells / divisor
    return _pool(
        name,
        passes.avg_pool,
        x,
        geometry,
        implementation=implementation,
        alpha=alpha,
        beta=beta,
        blend=blend,
    )


@public("output_shape", "layout", "return_indices")
def adaptive_max_pool(
    x: ArrayLike,
    output_shape: Sequence[int],
    *,
    layout: Layout = "channels_last",
    return_indices: bool = False,
    implementation: str | None = None,
) -> Any:
    """Max pooling to a given spatial shape.

    Along an axis of n inputs and m outputs, window i is `floor(i * n / m):ceil((i + 1) * n / m)`.

    Example:
      >>> print(jgo.adaptive_max_pool(jnp.arange(5.0)[:, None], (3,))[:, 0])
      [1. 3. 4.]
    """
    name = "adaptive_max_pool"
    x = arguments.as_real(name, x, integers=True)
    geometry = geometries.adaptive(name, x.shape, output_shape, layout)
    return _pool(
        name,
        passes.max_pool,
        x,
        geometry,
        implementation=implementation,
        return_indices=return_indices,
    )


@public("output_shape", "layout")
def adaptive_avg_pool(
    x: ArrayLike,
    output_shape: Sequence[int],
    *,
    layout: Layout = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """Average pooling to a given spatial shape, over the windows of `adaptive_max_pool`.

    Example:
      >>> jgo.adaptive_avg_pool(jnp.ones((8, 7, 7, 64)), (1, 1)).shape
      (8, 1, 1, 64)
    """
    name = "adaptive_avg_pool"
    x = arguments.as_real(name, x)
    geometry = geometries.adaptive(name, x.shape, output_shape, layout)
    return _pool(name, passes.avg_pool, x, geometry, implementation=implementation)


@public("output_shape", "layout")
def max_unpool(
    y: ArrayLike,
    indices: ArrayLike,
    output_shape: Sequence[int],
    *,
    layout: Layout = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """Puts each value at its index in an array of zeros whose spatial shape is `output_shape`.

    Where indices repeat, the last value in row-major order wins and takes the gradient. Index -1
    is dropped. Any other index outside the output makes that image's channel NaN.

    Example:
      >>> y, indices = jnp.array([[5.0], [4.0]]), jnp.array([[1], [3]])
      >>> print(jgo.max_unpool(y, indices, (4,))[:, 0])
      [0. 5. 0. 4.]
    """
    name = "max_unpool"
    y = arguments.as_real(name, y, integers=True)
    indices = arguments.as_ids(name, "indices", indices)
    arguments.same_shape(name, "indices", indices, y.shape, "one index for each value of y")
    geometries.spatial_sizes(name, "output_shape", output_shape, y.shape, layout)
    sizes = tuple(map(int, output_shape))
    _check_plane_size(name, sizes)
    if indices.dtype != jnp.int32:  # narrowing must not turn a bad index into a good one
        is_good = arguments.within(indices, math.prod(sizes)) | arguments.equals(indices, -1)
        indices = jnp.where(is_good, indices.astype(jnp.int32), -2)
    dims = geometries.spatial_dims(len(sizes), layout == "channels_last")
    return passes.max_unpool(
        y=y, indices=indices, dims=dims, sizes=sizes, implementation=implementation
    )
