"""Takes the broadcasting out of a matrix product, so that both operands have one batch shape.

A stack is an array seen as a batch of matrices, [*batch, rows, columns].

A batch axis that only the left operand has joins its rows, and one that only the right has joins
its columns. The other operand is then read once, and its gradient is contracted over that axis.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

type Axes = tuple[int, ...]  # counted from the end


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack:
    """How an array becomes [*batch, rows, columns]. Its axes that are not listed have size 1."""

    shape: tuple[int, ...]
    batch: Axes
    rows: Axes
    columns: Axes

    @property
    def _order(self) -> list[int]:
        listed = [*self.batch, *self.rows, *self.columns]
        others = [axis for axis in range(-len(self.shape), 0) if axis not in listed]
        return [len(self.shape) + axis for axis in (*others, *listed)]

    def pack(self, array: jax.Array) -> jax.Array:
        """Transposes and reshapes an array of `shape` to [*batch, rows, columns]."""
        groups = [*[(axis,) for axis in self.batch], self.rows, self.columns]
        sizes = [math.prod(self.shape[axis] for axis in group) for group in groups]
        return array.transpose(self._order).reshape(sizes)

    def unpack(self, packed: jax.Array) -> jax.Array:
        """Undoes `pack`."""
        ordered = packed.reshape([self.shape[axis] for axis in self._order])
        return ordered.transpose(np.argsort(self._order).tolist())


class Stacks(NamedTuple):
    """The stacks of a product's two operands and of its result."""

    a: Stack
    b: Stack
    product: Stack

    @classmethod
    def of(cls, a: tuple[int, ...], b: tuple[int, ...]) -> "Stacks":
        """Works out the stacks for operands of shapes `a` and `b`."""
        in_a, in_b = ({i for i in range(-len(of), -2) if of[i] != 1} for of in (a, b))
        batch = tuple(sorted(in_a & in_b))
        rows, columns = (*sorted(in_a - in_b), -2), (*sorted(in_b - in_a), -1)
        product = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
        return cls(
            a=Stack(shape=a, batch=batch, rows=rows, columns=(-1,)),
            b=Stack(shape=b, batch=batch, rows=(-2,), columns=columns),
            product=Stack(shape=product, batch=batch, rows=rows, columns=columns),
        )
