"""Launches the kernels that compute the gradient of `segment_prod`.

They find, for each row, the product of its segment's other rows. One level works within blocks of
rows. The next level does the same on two rows for each block, until one block is left.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.segments.jobs import ProductGradient
from jaxgpuops._engines.segments.sorting import sort
from jaxgpuops._kernels.segments import products
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv
from jaxgpuops.extend import launch, setting

_TILE = 128  # one cell for each thread of four warps


@dataclasses.dataclass(frozen=True)
class ProductPlan:
    """The constants of one level's kernels."""

    rows: int
    width: int
    block: int  # the rows that a thread holds
    tile: int
    huge: bool


def _of_other_rows(rows: dict[str, Any], cotangent: jax.Array | None, dtype: Any) -> jax.Array:
    """Runs one level, and those after it. `rows` has the kernels' `x`, `ids` and `order`."""
    x, block = rows["x"], max(setting("product.block", 16), 4)  # each level must leave fewer rows
    (count, width), blocks = x.shape, cdiv(len(x), block)
    huge = tiling.is_huge(x.size + block * width, 0 if cotangent is None else cotangent.size)
    plan, grid = ProductPlan(count, width, block, _TILE, huge), cdiv(blocks * width, _TILE)
    beyond = None
    if blocks > 1:
        ends = jax.ShapeDtypeStruct((2 * blocks, width), wide(x.dtype))
        end_ids = jax.ShapeDtypeStruct((2 * blocks,), jnp.int32)
        found = launch(products.product_ends, grid, **rows, ends=ends, end_ids=end_ids, S=plan)
        fewer = dict(x=found["ends"], ids=found["end_ids"], order=None)
        beyond = _of_other_rows(fewer, None, ends.dtype)
    arrays = dict(beyond=beyond, cotangent=cotangent, out=tiling.like(x, dtype))
    return launch(products.product_others, grid, **rows, **arrays, S=plan)["out"]


def gradient(job: ProductGradient) -> jax.Array:
    """Returns each row's gradient: its segment's cotangent times the product of the other rows."""
    ids, order, _ = (job.ids, None, None) if job.is_sorted else job.sorting or sort(job.ids)
    return _of_other_rows(dict(x=job.x, ids=ids, order=order), job.cotangent, job.dtype)
