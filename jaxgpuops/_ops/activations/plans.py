"""Launches the pointwise kernel on a gate and an `up` that lie in the halves of one array.

The array is `halves`, of shape [..., 2, columns]. The kernel reads both halves in place, and the
backward pass writes both gradients into one array of that shape.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton.language as tl

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.pointwise import tiles as tilings
from jaxgpuops._engines.pointwise.activations import Activation
from jaxgpuops._engines.pointwise.tiles import Access
from jaxgpuops._kernels.activations import halves as kernels
from jaxgpuops._triton import tiling
from jaxgpuops.extend import launch


def _launch(
    kernel: Any,
    activation: Activation,
    *,
    reads: Sequence[str],
    writes: Sequence[str],
    halves: jax.Array,
    **arrays: Any,
) -> dict[str, jax.Array]:
    """Launches one of the two kernels.

    `reads` and `writes` say how each operand and result is stored: as a `"half"` of the rows of an
    array like `halves`, or as a `"whole"` array of its own.
    """
    columns, dtype = halves.shape[-1], wide(halves.dtype)
    sizes = [halves.size // (2 * columns), columns]
    accesses = {"half": Access.of(sizes, [2 * columns, 1]), "whole": Access.of(sizes, [columns, 1])}
    parameters = [jnp.asarray(value, dtype) for value in activation.defaults.values()]
    tiles = dataclasses.replace(
        tilings.cut(tilings.MAP, sizes, halves.dtype.itemsize, sums_rows=False),
        inputs=(*[accesses[kind] for kind in reads], *[Access.of(sizes, [0, 0])] * len(parameters)),
        outputs=tuple(accesses[kind] for kind in writes),
        huge=tiling.is_huge(halves.size),
    )
    return launch(
        kernel,
        tiles.grid,
        warps=tilings.warps(tilings.MAP, tiles),
        halves=halves,
        parameter=next(iter(parameters), None),
        **arrays,
        T=tiles,
        DTYPE=getattr(tl, dtype.name),
        VALUE=activation.formula.value.load(),
        GRADIENT=activation.formula.gradient.load(),
    )


def gated_halves(halves: jax.Array, *, activation: Activation) -> dict[str, jax.Array]:
    """Returns `y = activation(gate) * up`, of shape [..., columns]."""
    y = jax.ShapeDtypeStruct((*halves.shape[:-2], halves.shape[-1]), halves.dtype)
    return _launch(
        kernels.gated_halves,
        activation,
        reads=["half", "half"],
        writes=["whole"],
        halves=halves,
        y=y,
    )


def gated_halves_backward(
    cotangent: jax.Array, _outputs: Any, halves: jax.Array, *, activation: Activation
) -> dict[str, jax.Array]:
    """Returns the gradient of `halves`, from one launch."""
    found = _launch(
        kernels.gated_halves_backward,
        activation,
        reads=["whole", "half", "half"],
        writes=["half", "half"],
        halves=halves,
        dy=cotangent,
        d_halves=tiling.like(halves),
    )
    return {"halves": found["d_halves"]}
