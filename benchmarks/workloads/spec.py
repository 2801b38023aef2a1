"""What a workload is: one of our ops or a model, the baselines for it, and its inputs."""

import dataclasses
from collections.abc import Callable, Container
from functools import partial
from typing import Any

from benchmarks.workloads.inputs import Floats, Ids, Shape

type Function = Callable[..., Any]
type Variants = dict[str, Function]  # ways to compute the same thing, by name

WHOLE_STEPS = "whole steps"  # the group of the models' training steps
DETERMINISTIC = "deterministic"  # the name of a baseline that XLA compiles in that mode

# The baselines from libraries that need not be installed.
_OPTIONAL = ("tokamax", "tokamax chunked", "jax-linear-attention")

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
class Workload:
    name: str
    group: str
    ours: Function
    plain: Variants  # the baselines
    inputs: tuple[Floats | Ids, ...]
    # The least bytes that the backward pass must read besides the cotangent, as a multiple of
    # the float inputs' bytes and of the result's. None where there is no simple bound.
    rereads: tuple[float, float] | None = None
    reference: Function | None = None  # to run in float64, if not the first baseline
    updates: int = 0  # forward only, and the results replace this many donated first inputs
    peer: dict[str, Any] | None = None  # what `peers.py` needs to run the same thing
    slow: tuple[str, ...] = ()  # variants that can take seconds a call on a GPU
    checked_as: "Workload | None" = None  # a smaller one, if this cannot be compared in float64

    @property
    def right_answer(self) -> Function:
        """The variant to run in float64."""
        return self.reference or next(iter(self.plain.values()))

    @property
    def optional(self) -> tuple[str, ...]:
        """The variants from a library that need not be installed."""
        return tuple(name for name in self.plain if name in _OPTIONAL)

    def inside(self, outer: Function) -> "Workload":
        """Returns the workload whose contenders are `outer(contender, *inputs)`.

        `outer` is the code that is the same for ours and for each baseline, such as a model.
        """
        plain: Variants = {name: partial(outer, f) for name, f in self.plain.items()}
        reference = self.reference and partial(outer, self.reference)
        ours = partial(outer, self.ours)
        return dataclasses.replace(self, ours=ours, plain=plain, reference=reference)


def of_op(
    group: str,
    name: str,
    ours: Function,
    plain: Variants,
    dtype: str,
    *shapes: Shape | Floats | Ids,
    scale: float | None = 1.0,
    rereads: tuple[float, float] | None = (1, 0),
    **fields: Any,
) -> Workload:
    """Returns a workload whose name ends in its first input's dtype and shape.

    An input that is given as a bare shape is `Floats(shape, dtype, scale)`.
    """
    inputs = tuple(s if isinstance(s, Floats | Ids) else Floats(s, dtype, scale) for s in shapes)
    name = f"{name} {dtype}{list(inputs[0].shape)}"
    return Workload(name, group, ours, plain, inputs, rereads, **fields)
