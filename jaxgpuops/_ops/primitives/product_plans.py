"""Tiles and launches the matrix product `[..., m, k] @ [..., k, n]`, and its two gradients.

All three use one kernel, which reads an operand transposed through its strides. If the result has
too few tiles to fill the GPU, the contraction is split over programs, and their parts are summed.
Where float32 may be multiplied as TF32, it is rounded to the nearest TF32 first.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl
from jax import lax

from jaxgpuops._core.arguments import is_float, wide
from jaxgpuops._engines.pointwise import plans as pointwise
from jaxgpuops._kernels.primitives import matmul as kernels
from jaxgpuops._ops.primitives.stacks import Stacks
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2
from jaxgpuops.extend import architecture, launch, setting

# Other GPUs lack the registers or the shared memory for the widest tile.
_ROOMY_ARCHITECTURES = (90, 100, 103)
_LEAST_DOT_SIDE = 16  # the shortest side that `tl.dot` takes
_SMALL_SIDE, _LARGE_SIDE, _WIDEST_SIDE = 64, 128, 256
_DEPTH_BYTES = 128
_TILES_THAT_FILL = 120  # nearly one for each multiprocessor
# With fewer tiles than this the contraction is split, into parts of at least so many steps.
_FEW_TILES = 64
_LEAST_STEPS = 8
_AMPLE_STEPS = 32  # with this many steps in a part, summing parts costs less than smaller tiles
_PASS_COST = 64  # the cost of reading the other operand again, in rows of padding
_DEEP = 16  # a product whose k is this many times its m and n has settings of its own
_ALLOW_TF32 = (
    None,
    lax.Precision.DEFAULT,
    lax.Precision.HIGH,
    lax.DotAlgorithmPreset.TF32_TF32_F32,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Factor:
    """How the kernel reads an operand, as [outer, inner] matrices. The inner axis is contracted."""

    size: int  # of the outer axis; `depth` is that of the inner one, and both include any padding
    depth: int
    tile: int
    outer_stride: int
    inner_stride: int
    batch: tuple[int, ...]
    rounds: bool  # whether the kernel rounds it to TF32

    @property
    def blocks(self) -> int:
        return cdiv(self.size, self.tile)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Product:
    """The plan of the matmul kernel.

    The contraction is cut into `splits` parts, and a program takes `steps` steps of `tile_k`
    through one part. Neighbouring programs go down `band` tiles before they go across, to share L2.
    """

    a: Factor
    b: Factor
    m: int
    n: int
    tile_k: int
    steps: int
    splits: int
    band: int
    precision: str
    huge: bool

    @property
    def shuffles(self) -> bool:
        """Whether the kernel transposes `b` on its way back to shared memory."""
        return self.b.rounds and self.b.inner_stride != 1


class _Operand(NamedTuple):
    """An array of matrices, and which of its last two axes is contracted."""

    array: jax.Array
    contracted: int  # -1 or -2
    needs_rounding: bool = False

    @property
    def outer(self) -> int:
        return self.array.shape[-2 if self.contracted == -1 else -1]

    @property
    def inner(self) -> int:
        return self.array.shape[self.contracted]

    def factor(self, batch: Sequence[int], tile: int) -> Factor:
        batch_strides = tiling.strides(self.array.shape, len(batch) + 2)[:-2]
        inner_is_last = self.contracted == -1
        return Factor(
            size=self.outer,
            depth=self.inner,
            tile=tile,
            outer_stride=self.inner if inner_is_last else 1,
            inner_stride=1 if inner_is_last else self.outer,
            batch=tiling.terms(batch, batch_strides),
            rounds=self.needs_rounding,
        )


def _for_tf32(operand: _Operand, *, round_first: bool) -> _Operand:
    """Rounds an operand in a pass of its own, or else leaves that to the product's kernel."""
    if not round_first:
        return operand._replace(needs_rounding=True)
    order = list(range(operand.array.ndim))
    order.append(order.pop(operand.contracted))  # where tensor cores read it fastest
    return _Operand(pointwise.transpose(operand.array, order, kernels.nearest_tf32), contracted=-1)


def _aligned(operand: _Operand, *, other: int) -> _Operand:
    """Pads an operand's rows to whole vectors, if they are read often enough to repay the copy.

    `other` is the other operand's outer size, which decides how often that is.
    """
    array = operand.array
    missing = -array.shape[-1] % tiling.vector(array.dtype)
    if not missing or other < setting("matmul.pad_from", _LARGE_SIDE + 1):
        return operand
    return operand._replace(array=jnp.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, missing)]))


class _Tile(NamedTuple):
    """A tile's sides, and the number of Triton's pipeline stages."""

    m: int
    n: int
    k: int
    stages: int = 3


def _side(size: int, most: int) -> int:
    """Returns the tile side, up to `most`, that costs least along an axis of this size.

    Each tile pays for its padding, and for one more pass over the other operand.
    """
    sides = [side for side in (_WIDEST_SIDE, _LARGE_SIDE, _SMALL_SIDE) if side <= most]
    return min(sides, key=lambda side: cdiv(size, side) * (side + _PASS_COST))


def _tensor_core_tile(*, m: int, n: int, k: int, matrices: int, dtype: np.dtype) -> _Tile:
    """Returns the cheapest tile, halved until there are enough programs to fill the GPU."""
    has_room = architecture() in _ROOMY_ARCHITECTURES and dtype.itemsize == 2
    rows, columns = _side(m, _LARGE_SIDE), _side(n, _WIDEST_SIDE if has_room else _LARGE_SIDE)
    depth = _DEPTH_BYTES // dtype.itemsize
    while max(rows, columns) > _SMALL_SIDE:
        tiles = matrices * cdiv(m, rows) * cdiv(n, columns)
        long_parts = max(k // (depth * _AMPLE_STEPS), 1) if tiles < _FEW_TILES else 1
        if tiles * long_parts >= _TILES_THAT_FILL:
            break
        rows, columns = (rows, columns // 2) if columns > rows else (rows // 2, columns)
    return _Tile(m=rows, n=columns, k=depth)


def _tile(name: str, *, m: int, n: int, k: int, matrices: int, dtype: Any, exact: bool) -> _Tile:
    if not is_float(dtype):
        best = _Tile(m=32, n=32, k=16, stages=1)
    elif exact:
        best = _Tile(m=64, n=64, k=16)
    else:
        best = _tensor_core_tile(m=m, n=n, k=k, matrices=matrices, dtype=dtype)

    def fitted(side: int, size: int) -> int:
        return max(min(side, ceil_pow2(size)), _LEAST_DOT_SIDE)

    return _Tile(
        m=fitted(setting(f"{name}.m", best.m), m),
        n=fitted(setting(f"{name}.n", best.n), n),
        k=fitted(setting(f"{name}.k", best.k), k),
        stages=setting(f"{name}.stages", best.stages),
    )


def _steps(name: str, *, tiles: int, depth: int) -> int:
    """How many of the `depth` steps along the contraction one program takes."""
    if tiles >= _FEW_TILES:
        return depth
    filling = setting(f"{name}.programs", 2) * tiling.MULTIPROCESSORS // tiles
    splits = max(min(filling, depth // _LEAST_STEPS), 1)
    return cdiv(depth, splits)


def _launch(a: _Operand, b: _Operand, *, exact: bool) -> jax.Array:
    batch = a.array.shape[:-2]
    m, n, k, dtype = a.outer, b.outer, a.inner, a.array.dtype
    matrices = math.prod(batch)
    a, b = _aligned(a, other=n), _aligned(b, other=m)
    name = "deep_matmul" if k >= _DEEP * max(m, n, _SMALL_SIDE) else "matmul"
    tile = _tile(name, m=m, n=n, k=k, matrices=matrices, dtype=dtype, exact=exact)
    tiles, depth = matrices * cdiv(m, tile.m) * cdiv(n, tile.n), cdiv(k, tile.k)
    steps = _steps(name, tiles=tiles, depth=depth)
    splits = cdiv(depth, steps)
    parts = (*batch, splits, m, n)
    plan = Product(
        a=a.factor(batch, tile.m),
        b=b.factor(batch, tile.n),
        m=m,
        n=n,
        tile_k=tile.k,
        steps=steps,
        splits=splits,
        band=setting(f"{name}.band", 8),
        precision="ieee" if exact else "tf32",
        huge=tiling.is_huge(a.array.size, b.array.size, math.prod(parts)),
    )
    is_deep_tf32 = name == "deep_matmul" and a.array.dtype == jnp.float32 and not exact
    crowded = _LARGE_SIDE**2 * (2 if is_deep_tf32 else 1)  # the tile that needs eight warps
    out = launch(
        kernels.matmul,
        tiles * splits,
        warps=setting(f"{name}.warps", 8 if tile.m * tile.n >= crowded else 4),
        stages=tile.stages,
        a=a.array,
        b=b.array,
        out=jax.ShapeDtypeStruct(parts, dtype if splits == 1 else wide(dtype)),
        M=plan,
        DTYPE=getattr(tl, wide(dtype).name),
    )["out"]
    if splits > 1:
        out = pointwise.total(out, jax.ShapeDtypeStruct((*batch, 1, m, n), dtype))
    return out.reshape(*batch, m, n)


def _allows_tf32(precision: Any) -> bool:
    """Whether `precision` allows TF32. An algorithm that has no kernel gets the exact product."""
    each = precision if isinstance(precision, tuple) else [precision]
    return all(one in _ALLOW_TF32 for one in each)


def _product(a: _Operand, b: _Operand, precision: Any) -> jax.Array:
    """The product of two operands with the same dtype and batch axes."""
    dtype = a.array.dtype
    if dtype != jnp.float32 or not _allows_tf32(precision):
        return _launch(a, b, exact=dtype in (jnp.float32, jnp.float64))
    # Rounding in the kernel is repeated for every tile of the other operand. It costs little for
    # `a`, which tensor cores take from registers, but `b` has to go back to shared memory.
    left = _for_tf32(a, round_first=b.outer >= setting("matmul.round_a_first_from", 4096))
    right = _for_tf32(b, round_first=a.outer >= setting("matmul.round_b_first_from", 1024))
    return _launch(left, right, exact=False)


def forward(a: jax.Array, b: jax.Array, *, precision: Any) -> jax.Array:
    """Returns `a @ b`, with batch axes that broadcast."""
    of = Stacks.of(a.shape, b.shape)
    left, right = _Operand(of.a.pack(a), contracted=-1), _Operand(of.b.pack(b), contracted=-2)
    return of.product.unpack(_product(left, right, precision))


def backward(
    dy: jax.Array, _outputs: Any, a: Any, b: Any, *, precision: Any, wanted: Collection[str]
) -> dict[str, jax.Array]:
    """Returns `dy @ b.mT` and `a.mT @ dy`, each summed over the axes that its operand lacks."""
    of, gradients = Stacks.of(a.shape, b.shape), {}
    if "a" in wanted:
        operands = _Operand(of.product.pack(dy), -1), _Operand(of.b.pack(b), -1)
        gradients["a"] = of.a.unpack(_product(*operands, precision))
    if "b" in wanted:
        operands = _Operand(of.a.pack(a), -2), _Operand(of.product.pack(dy), -2)
        gradients["b"] = of.b.unpack(_product(*operands, precision))
    return gradients
