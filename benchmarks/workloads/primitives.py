"""Arithmetic, changes of shape, array creation and matrix products."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.baselines import also_checkpointed
from benchmarks.workloads.inputs import Ids, Shape
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import Variants, Workload, of_op
from jaxgpuops import primitives

GROUP = "primitives"
UNARY = ("abs", "cos", "exp", "negative", "rsqrt", "sign", "sin", "sqrt", "square")
_LINEAR = ("negative", "add", "subtract")


def arithmetic(name: str, dtype: str, *shapes: Shape) -> Workload:
    plain = {"jax": getattr(jax.lax if name == "rsqrt" else jnp, name)}
    rereads: tuple[float, float] | None = None if name == "sign" else (0, 0)
    if name not in (*_LINEAR, "sign"):
        plain, rereads = also_checkpointed(plain), (1, 0)
    ours = getattr(primitives, name)
    return of_op(GROUP, name, ours, plain, dtype, *shapes, scale=None, rereads=rereads)


def linear(group: str, name: str, dtype: str, given: Shape, **options: Any) -> Workload:
    """A function of one array that jnp has under the same name."""
    ours, plain = (partial(getattr(module, name), **options) for module in (primitives, jnp))
    label = f"sum over {options['axis']}" if name == "sum" else name
    return of_op(group, label, ours, {"jax": plain}, dtype, given, rereads=(0, 0))


def _padded_matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    """Pads the matrices' sides to multiples of 8, which cuBLAS's fast kernels need."""

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, -side % 8) for side in x.shape[-2:]])

    return (padded(left) @ padded(right))[..., : left.shape[-2], : right.shape[-1]]


def matmul(group: str, dtype: str, left: Shape, right: Shape) -> Workload:
    plain: Variants = {"jax": jnp.matmul}
    if dtype != "f32" and any(side % 8 for side in right[-2:]):
        plain["padded"] = _padded_matmul
    return of_op(group, "matmul", primitives.matmul, plain, dtype, left, right, rereads=None)


def creation(shape: Shape, dtype: str) -> list[Workload]:
    size, key = math.prod(shape), Ids((2,), lambda: np.array([0, 7], np.uint32), np.uint32)
    full, plain_full = partial(primitives.full, shape), partial(jnp.full, shape)
    normal, plain_normal = (
        partial(module.normal, shape=shape, dtype=jnp.float32)
        for module in (primitives, jax.random)
    )
    arange, plain_arange = partial(primitives.arange, size), partial(jnp.arange, size)
    return [
        of_op(GROUP, "full", full, {"jax": plain_full}, dtype, (), rereads=(0, 0)),
        Workload(f"arange [{size}]", GROUP, arange, {"jax": plain_arange}, (), rereads=(1, 0)),
        Workload(
            f"normal f32{list(shape)}", GROUP, normal, {"jax": plain_normal}, (key,), rereads=(1, 0)
        ),
    ]


def workloads(scale: Scale) -> list[Workload]:
    square, half = scale.square, scale.half
    sides = (4096, 8192) if scale is FULL else (scale.width(512),)
    return [
        *[arithmetic(name, half, square) for name in UNARY],
        *[arithmetic(name, half, square, square[1:]) for name in ("add", "subtract")],
        *[arithmetic(name, half, square, square) for name in ("multiply", "divide")],
        *[linear(GROUP, "sum", half, square, axis=axis) for axis in (0, 1, None)],
        linear(GROUP, "transpose", half, square),
        linear(GROUP, "broadcast_to", half, square[1:], shape=square),
        linear(GROUP, "reshape", half, square, shape=-1),
        *creation(square, half),
        *[matmul(GROUP, half, (side, side), (side, side)) for side in sides],
    ]
