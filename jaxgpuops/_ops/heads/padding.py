"""Checks `num_classes`, and gives every array that has an axis of classes the kernel's padding.

A real vocabulary is padded to a round size. The ops take the padded kernel as it is, and mask the
classes from `num_classes` on.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._engines.chunks.loops import resized
from jaxgpuops._ops.heads.losses import Arrays


class Classes(NamedTuple):
    """How many classes there are, without the kernel's padding and with it."""

    real: int
    padded: int

    @classmethod
    def of(cls, op: str, num_classes: Any, arrays: Arrays) -> "Classes":
        """Checks `num_classes` against the kernel, and against the teacher's if there is one."""
        kernel = arrays["kernel"]
        teacher = arrays["teacher_kernel" if "teacher_kernel" in arrays else "kernel"]
        padded, most = kernel.shape[1], min(kernel.shape[1], teacher.shape[1])
        if num_classes is None and teacher.shape[1] != padded:
            raise ValueError(
                f"{op}: teacher_kernel has shape {teacher.shape}. Pass one with the student's "
                f"classes, of which there are {padded}. If the two are only padded differently, "
                "pass the size of the vocabulary as num_classes."
            )
        if num_classes is None:
            return cls(padded, padded)
        if not arguments.is_integer(num_classes, 1, most):
            raise ValueError(
                f"{op}: num_classes={num_classes!r} does not fit a kernel with {most} classes. "
                f"Pass the size of the vocabulary without its padding: an integer from 1 to {most}."
            )
        return cls(int(num_classes), padded)

    @property
    def option(self) -> int | None:
        """The ops' `num_classes`, which is None if there is nothing to mask."""
        return None if self.real == self.padded else self.real

    def without_padding(self, per_class: ArrayLike | None) -> ArrayLike | None:
        """Cuts a vector of the padded classes down to the real ones, and leaves any other as is."""
        if per_class is None or jnp.asarray(per_class).shape != (self.padded,):
            return per_class
        return _with_classes(jnp.asarray(per_class), self.real)

    def with_padding(self, array: jax.Array | None) -> jax.Array | None:
        """Cuts an array's last axis to the kernel's number of classes, or pads it with zeros."""
        return None if array is None else _with_classes(array, self.padded)


def _with_classes(array: jax.Array, classes: int) -> jax.Array:
    """Resizes the last axis. Under an explicit mesh it stays split, if its devices divide it."""
    if array.shape[-1] == classes:
        return array
    type_ = jax.typeof(array)
    *others, split = type_.sharding.spec
    divides = (
        classes % math.prod(type_.sharding.mesh.shape[name] for name in jax.tree.leaves(split)) == 0
    )
    placed = type_.sharding.update(spec=jax.P(*others, split if divides else None))
    result = type_.update(shape=(*array.shape[:-1], classes), sharding=placed)
    return meshes.left_to_xla(lambda a: [resized(a, a.ndim - 1, classes)], [result])(array)[0]
