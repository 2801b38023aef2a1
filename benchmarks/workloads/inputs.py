"""Descriptions of a workload's inputs. The harness makes the arrays when it runs the workload."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks import data

type Shape = tuple[int, ...]

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}


@dataclasses.dataclass(frozen=True)
class Floats:
    """Normal with a given scale, or uniform in (0.05, 0.95) if the scale is None."""

    shape: Shape
    dtype: Any  # may be given as a name in `DTYPES`
    scale: float | None = 1.0
    has_gradient: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", DTYPES.get(self.dtype, self.dtype))


@dataclasses.dataclass(frozen=True)
class Ids:
    """An array that `make` returns: ids, or anything else that is not plain noise."""

    shape: Shape
    make: Callable[[], np.ndarray]
    dtype: Any = np.int32
    has_gradient: bool = False


def matrix(dtype: str, *shape: int) -> Floats:
    """Returns weights `[..., inputs, outputs]` whose product keeps the variance of its input."""
    return Floats(shape, dtype, shape[-2] ** -0.5)


def positive(*shape: int) -> Floats:
    """Returns float32 values between 0 and 1, as for a norm's scale or an optimiser's squares."""
    return Floats(shape, "f32", None)


def table_ids(shape: Shape, rows: int, skew: str = "zipf") -> Ids:
    return Ids(shape, lambda: data.table_ids(math.prod(shape), rows, skew).reshape(shape))


def class_labels(shape: Shape, classes: int, is_half_ignored: bool = False) -> Ids:
    if is_half_ignored:
        return Ids(shape, lambda: data.half_ignored(math.prod(shape), classes).reshape(shape))
    return table_ids(shape, classes, "uniform")


def segment_ids(rows: int, count: int, skew: str = "power law", is_sorted: bool = True) -> Ids:
    def make() -> np.ndarray:
        ids = data.sorted_ids(rows, count, skew)
        return ids if is_sorted else np.random.default_rng(0).permutation(ids)

    return Ids((rows,), make)
