"""Launches the kernels of `max_unpool`, which puts each value at its index among zeros.

The output is cut into one box for each value: the window that the value probably came from. One
launch writes every box. A stray is an index outside its own box, and two more launches deal with
those, unless each tile holds whole images and can do so itself. A worker is one row of a tile; it
has one box, for one vector of channels.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import invalid_value
from jaxgpuops._kernels.pooling import unpool as kernels
from jaxgpuops._ops.pooling.geometry import likely_strides, planes, with_spatial
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2, like
from jaxgpuops.extend import InPlace, launch, setting

type Sizes = tuple[int, ...]  # depth, height and width

_MOST_CELLS = 32  # of a box, which the kernels unroll
_MOST_IN_ONE_TILE = 8192  # values of an image
_MOST_IN_ONE_LAUNCH = 2**20  # values of all images: with more, launches are not what takes time
_IDLE_PROGRAMS = 16 * tiling.MULTIPROCESSORS  # about as many as start and leave at once


def _spatial(array: Any, dims: range) -> Sizes:
    return (1,) * (3 - len(dims)) + tuple(array.shape[dim] for dim in dims)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unpool:
    """The plan for unpooling [batch, *small, channels] into [batch, *large, channels]."""

    batch: int
    small: Sizes
    large: Sizes
    channels: int
    box: Sizes  # the likely strides of the pool that is undone
    boxes: Sizes  # enough for every value and every output cell
    vector: int  # of channels
    columns: int  # of a box, in one store
    workers: int
    workers_used: int
    has_whole_images: bool  # in each tile
    huge: bool
    invalid: Any  # the value in a plane that has a bad index

    @classmethod
    def of(cls, *, values: Any, unpooled: Any, dims: range) -> "Unpool":
        """Works out the plan from the arrays' shapes and the values' dtype."""
        flat, small, large = (
            planes(values.shape, dims),
            _spatial(values, dims),
            _spatial(unpooled, dims),
        )
        box = likely_strides(small, large)
        box = box if math.prod(box) <= _MOST_CELLS else (1, 1, 1)
        boxes = tuple(max(n, cdiv(size, side)) for n, size, side in zip(small, large, box))
        vector = min(tiling.vector(values.dtype, flat.channels), 8)
        image = math.prod(boxes) * flat.channels
        tile = max(setting("unpool.tile", 512 if vector < 8 else 1024), vector)
        is_small = flat.batch * image <= setting("unpool.small", _MOST_IN_ONE_LAUNCH)
        has_whole_images = is_small and image <= _MOST_IN_ONE_TILE
        if has_whole_images:
            tile = max(tile, ceil_pow2(image))
        return cls(
            batch=flat.batch,
            small=small,
            large=large,
            channels=flat.channels,
            box=box,
            boxes=boxes,
            vector=vector,
            columns=tiling.vector(values.dtype, box[-1]) if flat.channels == 1 else 1,
            workers=tile // vector,
            workers_used=(tile - tile % image if has_whole_images else tile) // vector,
            has_whole_images=has_whole_images,
            huge=tiling.is_huge(flat.batch * image * math.prod(box)),
            invalid=invalid_value(values.dtype),
        )

    @property
    def small_plane(self) -> int:
        return math.prod(self.small)

    @property
    def large_plane(self) -> int:
        return math.prod(self.large)

    @property
    def cells(self) -> int:
        return math.prod(self.box)

    @property
    def tiles(self) -> int:
        workers = self.batch * math.prod(self.boxes) * self.channels // self.vector
        return cdiv(workers, self.workers_used)

    @property
    def tiles_each(self) -> int:
        """The number of tiles that one program of `unpool_claim` or `unpool_settle` takes."""
        return floor_pow2(2 * self.tiles // _IDLE_PROGRAMS)

    def launch(self, kernel: Any, programs: int, /, **arrays: Any) -> dict[str, jax.Array]:
        warps = max(tiling.warps_for(self.workers * self.vector, 8), 4)
        return launch(kernel, programs, warps=warps, U=self, **arrays)


def max_unpool(
    y: jax.Array, indices: jax.Array, *, dims: range, sizes: tuple[int, ...]
) -> tuple[jax.Array, jax.Array]:
    """Returns the result, and each value's destination, which is 0 if it is not in the result."""
    out = jax.ShapeDtypeStruct(with_spatial(y.shape, dims, sizes), y.dtype)
    plan = Unpool.of(values=y, unpooled=out, dims=dims)

    def flags(*shape: int) -> jax.ShapeDtypeStruct | None:
        return None if plan.has_whole_images else jax.ShapeDtypeStruct(shape, jnp.int8)

    spread = plan.launch(
        kernels.unpool_spread,
        plan.tiles,
        y=y,
        indices=indices,
        out=out,
        destinations=like(y, jnp.uint8),
        owners=like(out, jnp.int32),
        invalid=jax.ShapeDtypeStruct((plan.batch, plan.channels), jnp.int8),
        has_strays=flags(plan.tiles),
        any_invalid=flags(1),
    )
    if plan.has_whole_images:
        return spread["out"], spread["destinations"]
    programs = cdiv(plan.tiles, plan.tiles_each)
    strays = dict(indices=indices, has_strays=spread["has_strays"])
    unclaimed = {name: InPlace(spread[name]) for name in ("owners", "invalid", "any_invalid")}
    claims = plan.launch(kernels.unpool_claim, programs, **strays, **unclaimed)
    results = {name: InPlace(spread[name]) for name in ("out", "destinations")}
    settled = plan.launch(kernels.unpool_settle, programs, y=y, **strays, **claims, **results)
    return settled["out"], settled["destinations"]


def max_unpool_backward(
    cotangent: jax.Array, indices: jax.Array, destinations: jax.Array, *, dims: range
) -> jax.Array:
    """Returns the gradient of `y`: the cotangent at each value's index, or 0 if it was dropped."""
    dy = like(indices, cotangent.dtype)
    plan = Unpool.of(values=dy, unpooled=cotangent, dims=dims)
    arrays = dict(cotangent=cotangent, indices=indices, destinations=destinations, dy=dy)
    return plan.launch(kernels.unpool_backward, plan.tiles, **arrays)["dy"]
