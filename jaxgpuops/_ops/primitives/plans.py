"""Launches the kernels of `transpose`, `arange` and `normal`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._engines.pointwise import plans as pointwise
from jaxgpuops._kernels.primitives import creation
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv
from jaxgpuops.extend import launch, setting


def transpose(x: jax.Array, *, order: tuple[int, ...]) -> jax.Array:
    """Permutes the last axes of `x` with the pointwise kernel. `order` counts from the end."""
    batch_axes = range(x.ndim - len(order))
    return pointwise.transpose(x, [*batch_axes, *[x.ndim + axis for axis in order]])


def transpose_backward(
    cotangent: jax.Array, _outputs: Any, *, order: tuple[int, ...], **_arrays: Any
) -> dict[str, jax.Array]:
    """Returns the gradient of `x`: the cotangent under the inverse permutation."""
    inverse = tuple(int(axis) - len(order) for axis in np.argsort(order))
    return {"x": transpose(cotangent, order=inverse)}


def _create(kernel: Any, shape: tuple[int, ...], dtype: Any, **arguments: Any) -> jax.Array:
    out, tile = jax.ShapeDtypeStruct(shape, dtype), setting("creation.tile", 1024)
    sizes = dict(SIZE=out.size, TILE=tile, HUGE=tiling.is_huge(out.size))
    return launch(kernel, cdiv(out.size, tile), out=out, **sizes, **arguments)["out"]


def arange(start: jax.Array, step: jax.Array, *, size: int, dtype: Any) -> jax.Array:
    """Returns `start + i * step` for each `i` below `size`."""
    return _create(creation.arange, (size,), dtype, start=start, step=step)


def normal(
    key: jax.Array, *, shape: tuple[int, ...], dtype: Any, generator: Any, partitionable: bool
) -> jax.Array:
    """Returns standard normal numbers from a key's raw data, as `jax.random.normal` does.

    The kernel makes the random bits itself for partitionable Threefry. JAX makes any others.
    """
    info = jnp.finfo(dtype)
    width = 8 if info.nmant < 8 else info.bits  # the random bits that JAX draws for a number
    bits = None
    if str(generator) != "threefry2x32" or not partitionable:  # another generator supplies the bits
        with jax.threefry_partitionable(partitionable):
            typed = jax.random.wrap_key_data(key, impl=generator)
            bits = jax.random.bits(typed, shape, jnp.dtype(f"uint{width}"))
    low = np.nextafter(np.array(-1, dtype), np.array(0, dtype))
    return _create(
        creation.normal,
        shape,
        dtype,
        key=key,
        bits=bits,
        BITS=width,
        MANTISSA=info.nmant,
        LOW=float(low),
        SPAN=float(np.array(1, dtype) - low),
        ROOT_TWO=float(np.array(math.sqrt(2), dtype)),
    )
