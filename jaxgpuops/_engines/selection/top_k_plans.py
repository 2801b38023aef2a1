"""The launches of top-k. `triton_kernels/selection/top_k.py` has the kernels and the idea."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import lowest
from jaxgpuops._engines.selection import cut_plans, cuts
from jaxgpuops._engines.selection.points import along, members_of
from jaxgpuops._kernels.selection import top_k as kernels
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2, is_huge, warps_for
from jaxgpuops.extend import InPlace, launch, setting

_MOST_BLOCK = 1024
_MOST_TILE = 2**14  # `choose` packs two counts into 32 bits


class Blocks(NamedTuple):
    """The plan of `block_maxima`."""

    rows: int
    length: int
    block: int
    blocks: int  # in a row
    tile_blocks: int
    worst: Any
    is_huge: bool


class Select(NamedTuple):
    """The plan of `select`: a program takes k each from `tile_rows` rows of `tile` candidates."""

    rows: int
    length: int
    k: int
    slots: int  # k, rounded up to a power of two
    block: int
    tile_rows: int
    tile: int
    worst: Any
    is_huge: bool

    @classmethod
    def of(cls, rows: int, length: int, dtype: Any, k: int, block: int, held: int) -> "Select":
        """Returns the plan for rows of `length` that have `held` candidates each."""
        tile = ceil_pow2(held)
        tile_rows = min(max(setting("select.tile", 512) // tile, 1), ceil_pow2(rows))
        sizes = rows, length, k, ceil_pow2(k), block, tile_rows, tile
        return cls(*sizes, lowest(dtype), is_huge((rows + tile_rows) * max(length, tile)))

    @property
    def programs(self) -> int:
        return cdiv(self.rows, self.tile_rows)

    @property
    def warps(self) -> int:
        return warps_for(self.tile_rows * self.tile, setting("select.held", 16))


class Order(NamedTuple):
    """The plan of `order` and `gather_keys`. A `length` of 0 makes all rows share the entries."""

    rows: int
    length: int
    k: int
    tile_rows: int
    tile: int
    worst: Any
    is_huge: bool


def most_held(dtype: Any) -> int:
    """Returns the most candidates that one program selects among."""
    return min(setting("select.most", 2**15 // cuts.key_dtype(dtype).itemsize), _MOST_TILE)


def takes_turns(k: int) -> bool:
    """Whether k is so small that taking the maximum k times beats a search and an ordering."""
    return k <= setting("select.turns", 16)


def results(rows: int, k: int, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the types of a launch's `values` and `positions`."""
    values = jax.ShapeDtypeStruct((rows, k), dtype)
    return {"values": values, "positions": values.update(dtype=jnp.dtype(jnp.int32))}


def block_maxima(x: jax.Array, block: int) -> jax.Array:
    """Returns the maximum of each `block` neighbours in the rows of `x`."""
    rows, length = x.shape
    blocks, tile = cdiv(length, block), setting("maxima.tile", 2**14 // x.dtype.itemsize)
    tile_blocks = min(max(tile // block, 1), ceil_pow2(rows * blocks))
    huge = is_huge(rows * blocks * block)
    return launch(
        kernels.block_maxima,
        cdiv(rows * blocks, tile_blocks),
        warps=setting("maxima.warps", 4),
        x=x,
        maxima=jax.ShapeDtypeStruct((rows, blocks), x.dtype),
        S=Blocks(rows, length, block, blocks, tile_blocks, lowest(x.dtype), huge),
    )["maxima"]


def _block(x: jax.Array, k: int) -> int:
    """Returns the size of the blocks whose maxima narrow the rows down, or 1 to take them whole."""
    (rows, length), most = x.shape, most_held(x.dtype)
    is_cheap = length <= max(16 * k, 256) or rows * length <= setting("select.direct", 2**20)
    if length <= most and is_cheap:
        return 1
    balanced = setting("select.block", ceil_pow2(math.isqrt(length // k)))
    if 4 * k > most:  # the candidates will not fit, and gathering them must pay
        return min(balanced, _MOST_BLOCK) if length >= 64 * k else 1
    return max(min(balanced, floor_pow2(most // k), _MOST_BLOCK), 2)


def _select(x: jax.Array, k: int, with_values: bool) -> dict[str, jax.Array]:
    """Returns the `positions` of the k best in ascending order; or best first, with `values`."""
    (rows, length), block = x.shape, _block(x, k)
    blocks = choose(block_maxima(x, block), k) if block > 1 else None
    held = length if blocks is None else k * block
    if held > most_held(x.dtype):
        return {"positions": _choose_many(x, k, blocks, block)}
    plan = Select.of(rows, length, x.dtype, k, block, held)
    outputs = results(rows, k, x.dtype) | ({} if with_values else {"values": None})
    return launch(
        kernels.select, plan.programs, warps=plan.warps, x=x, blocks=blocks, S=plan, **outputs
    )


def _choose_many(x: jax.Array, k: int, blocks: jax.Array | None, block: int) -> jax.Array:
    if blocks is None:
        return cut_plans.choose(x, k)
    members = members_of(blocks, block)
    found = along(x, jnp.minimum(members, x.shape[1] - 1))
    found = jnp.where(members < x.shape[1], found, jnp.array(lowest(x.dtype), x.dtype))
    return along(members, cut_plans.choose(found, k))


def choose(x: jax.Array, k: int) -> jax.Array:
    """Returns the positions of each row's k best entries, in ascending order."""
    return _select(x, k, with_values=False)["positions"]


def in_order(x: jax.Array, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the values and positions of `chosen`, best first. Rows may share one row of `x`.

    `chosen` ascends, and ends in -1 where a slot is empty.
    """
    (rows, k), length = chosen.shape, x.shape[1] * (len(x) > 1)
    if k > setting("select.ranked", 2**13):  # counting takes k * k steps
        values = along(jnp.broadcast_to(x, (rows, x.shape[1])), jnp.maximum(chosen, 0))
        values = jnp.where(chosen < 0, jnp.array(lowest(x.dtype), x.dtype), values)
        slots = lax.broadcasted_iota(jnp.int32, chosen.shape, 1)
        _, at = lax.sort((~cuts.key_of(values), slots), num_keys=1, is_stable=True)
        return along(values, at), along(chosen, at)
    tile = min(ceil_pow2(k), setting("order_chosen.tile", 64))
    tile_rows = min(max(2**12 // tile**2, 1), ceil_pow2(rows)) if k <= tile else 1
    huge = is_huge((rows + tile_rows) * max(length, k))
    plan, keys = Order(rows, length, k, tile_rows, tile, lowest(x.dtype), huge), None
    if k > tile:
        keys = jax.ShapeDtypeStruct(chosen.shape, cuts.key_dtype(x.dtype))
        arrays = dict(x=x, chosen=chosen, keys=keys, S=plan._replace(tile=256))
        keys = launch(kernels.gather_keys, cdiv(rows * k, 256), **arrays)["keys"]
    found = launch(
        kernels.order,
        cdiv(rows, tile_rows) * cdiv(k, tile),
        warps=setting("order_chosen.warps", 4),
        **dict(x=x, chosen=chosen, keys=keys, S=plan) | results(rows, k, x.dtype),
    )
    return found["values"], found["positions"]


def top_k(x: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """See `reference.top_k`."""
    found = _select(x, k, with_values=takes_turns(k))
    if "values" in found:
        return found["values"], found["positions"]
    return in_order(x, found["positions"])


def place(values: jax.Array, positions: jax.Array, length: int) -> jax.Array:
    """See `reference.place`."""
    (rows, k), tile = values.shape, 256
    return launch(
        kernels.place,
        cdiv(rows * k, tile),
        values=values,
        positions=positions,
        result=InPlace(jnp.zeros((rows, length), values.dtype)),
        **dict(COUNT=rows * k, K=k, LENGTH=length, TILE=tile),
    )["result"]
