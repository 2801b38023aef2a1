"""What `define_op` records of an op: its backends, its axes, and how it is differentiated."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from jaxgpuops._core import table
from jaxgpuops._core.axes import argument_of


class Saved(NamedTuple):
    """What an op's backward pass needs, by name.

    Attributes:
      args: The arguments that the backward pass reads. The others arrive as zeros.
      outputs: The outputs that it reads. The others arrive as None.
      gradients: For an op whose first result is a scalar, or has one value for each row of the
        argument and depends on no other row. It maps the argument to the output that already
        holds its gradient, which is then only multiplied by the cotangent.
    """

    args: Collection[str] = ()
    outputs: Collection[str] = ()
    gradients: Mapping[str, str] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """The arguments of `define_op`, which describes them. `Op` adds the way to call the op."""

    backends: table.Backends
    axes: str | Callable[..., str]
    results: tuple[str, ...]
    saves: Saved | Callable[..., Saved] | None
    linear_in: tuple[tuple[str, ...], ...]
    vmap: Callable[..., Any] | None
    backward_in_ops: Callable[..., Any] | None

    @property
    def name(self) -> str:
        return self.backends.op

    def is_linear_in(self, keys: Iterable[str]) -> bool:
        """Whether each leaf in `keys` belongs to an argument that `linear_in` lists."""
        linear = {name for group in self.linear_in for name in group}
        return linear.issuperset(map(argument_of, keys))
