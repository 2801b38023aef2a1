"""What a workload is, and the pieces that every family builds its baselines from."""

import dataclasses
from collections.abc import Callable, Container
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Shape = tuple[int, ...]
type Function = Callable[..., Any]
type Variants = dict[str, Function]

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
WHOLE_STEPS = "whole steps"  # a group
DETERMINISTIC = "deterministic"  # the name of a baseline that XLA compiles in that mode

# A workload's library call, the code that a user would replace, is the first of these variants that
# it has. The name decides, so that a stored row needs no workload to tell which one it is.
_LIBRARY_CALLS = (
    # Calls of a library, with JAX's own gradient. "dense" is `jax.grad` and SGD on a whole table.
    *("flax and optax", "flax", "optax", "jax", "jax.ops", "jnp", "reduce_window", "dense"),
    # Where no library has the op: the plainest way to write it.
    *("whole", "masked", "max", "argmax", "slices", "scatter", "two scatters", "jnp.unique"),
    *("gather, decode", "in bounds", "widened"),
)


def library_call(variants: Container[str]) -> str | None:
    """Returns the name of the library call among a workload's variants, if it has one."""
    return next((name for name in _LIBRARY_CALLS if name in variants), None)


@dataclasses.dataclass(frozen=True)
class Floats:
    """Normal with a given scale, or uniform in (0.05, 0.95) if the scale is None."""

    shape: Shape
    dtype: Any
    scale: float | None = 1.0
    has_gradient: bool = True


@dataclasses.dataclass(frozen=True)
class Ids:
    shape: Shape
    make: Callable[[], np.ndarray]
    dtype: Any = np.int32
    has_gradient: bool = False


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    group: str
    ours: Function
    plain: Variants  # the first is also the float64 reference
    inputs: tuple[Floats | Ids, ...]
    # The least bytes that the backward pass must read besides the cotangent, as a multiple of
    # the float inputs' bytes and of the result's. None where there is no simple bound.
    rereads: tuple[float, float] | None = (1, 0)
    reference: Function | None = None
    updates: int = 0  # forward only, and the results replace this many donated first inputs
    peer: dict[str, Any] | None = None  # what `peers.py` needs to run the same thing
    slow: tuple[str, ...] = ()  # variants that can take seconds a call on a GPU
    optional: tuple[str, ...] = ()  # variants from a library that need not be installed
    checked_as: "Workload | None" = None  # a smaller one, if this cannot be compared in float64

    @property
    def right_answer(self) -> Function:
        """The variant to run in float64."""
        return self.reference or next(iter(self.plain.values()))


def simple(
    group: str,
    name: str,
    ours: Function,
    plain: Variants,
    dtype: str,
    *shapes: Shape | Floats | Ids,
    scale: float | None = 1.0,
    rereads: tuple[float, float] | None = (1, 0),
) -> Workload:
    """A workload that is named after its first input."""
    inputs = tuple(
        s if isinstance(s, Floats | Ids) else Floats(s, DTYPES[dtype], scale) for s in shapes
    )
    return Workload(f"{name} {dtype}{list(inputs[0].shape)}", group, ours, plain, inputs, rereads)


def also_checkpointed(variants: Variants) -> Variants:
    """Each variant, and the same under `jax.checkpoint`, which saves nothing but the inputs."""
    return variants | {f"{name}, checkpoint": jax.checkpoint(f) for name, f in variants.items()}


def with_backward(forward: Function, backward: Function) -> Function:
    """A `custom_vjp` from its two passes."""
    function: Any = jax.custom_vjp(lambda *arrays: forward(*arrays)[0])
    function.defvjp(forward, backward)
    return function


def count_distinct(ids: np.ndarray) -> int:
    """Returns the tightest bound that a baseline can give `jnp.unique` for these ids."""
    return int(np.count_nonzero(np.bincount(ids.ravel())))


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
