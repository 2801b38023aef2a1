"""What a norm computes, and over which axes.

A set is the values that are normalised together. For RMS norm and layer norm that is a row. For
group norm it is a group's channels at all positions, in an array whose channel axis is reshaped
to [groups, channels of a group].

The parameters are `scale`, `bias` and group norm's `shift`, which is added before the
normalisation. Each has the axes `features`, and
before them either nothing or batch axes that broadcast against those of the input.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.pointwise.activations import Activation

type Axes = tuple[int, ...]  # counted from the end, since vmap adds axes at the front
type Shape = tuple[int, ...]

PARAMETERS = ("scale", "bias", "shift")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm:
    """A norm's static options and axes. `is_centred` says whether the mean is subtracted."""

    is_centred: bool
    epsilon: float
    scale_offset: float = 0.0
    activation: Activation | None = None
    dtype: np.dtype | None = None  # of the result, if that is not the input's
    features: Axes = (-1,)  # the parameters' own axes. A set runs along the last of them.
    positions: Axes = ()  # the other axes that a set runs along

    @property
    def has_groups(self) -> bool:
        """Whether this is group norm, whose parameters are [groups, channels of a group]."""
        return len(self.features) == 2

    @property
    def within(self) -> Axes:
        """The axes that a set runs along."""
        return (*self.positions, self.features[-1])

    def label(self, axis: int) -> str:
        """An axis's name in the op's signature. Capitals let devices share a set."""
        if axis in self.positions:
            return f"P{-axis}"
        return "F" if axis in self.within else "groups"

    def arithmetic(self, stored: np.dtype) -> np.dtype:
        """Returns the dtype to compute in, for an input of dtype `stored`."""
        return wide(stored if self.dtype is None else jnp.promote_types(stored, self.dtype))

    def batch_of(self, parameter: Shape, rank: int) -> Shape:
        """Returns the batch axes in a parameter's shape, led by 1s to make `rank` axes."""
        own = parameter[: -len(self.features)]
        return (1,) * (rank - len(own)) + own

    def inverse_deviation(self, variance: jax.Array) -> jax.Array:
        """Returns `1 / sqrt(variance + epsilon)`, or NaN, not 0, if the variance has overflowed.

        `1 * v + 0 * v` is NaN for an infinite v. As a sum over the last axis, which must have size
        1, it uses the variance once, and only then does a CPU keep a whole norm in one fusion.
        """
        factors = jnp.array([1, 0], variance.dtype, ndmin=variance.ndim)
        return lax.rsqrt((variance * factors).sum(-1, keepdims=True) + self.epsilon)

    def sets_shape(self, shape: Shape) -> Shape:
        """Returns the shape of an array with one value for each set of an input of `shape`."""
        return tuple(n for axis, n in enumerate(shape, -len(shape)) if axis not in self.within)


class Sets(NamedTuple):
    """How the sets of an array lie on this device."""

    size: Any  # the values in a set, on all devices. Under `jax.export` it may be symbolic.
    split_over: tuple[str, ...]  # the mesh axes that share each set
    positions_split_over: tuple[str, ...]

    @classmethod
    def of(cls, norm: Norm, x: jax.Array, mesh_axes: MeshAxes) -> "Sets":
        """Returns the size and the split of the sets, where `x` is this device's share."""

        def over(axes: Axes) -> tuple[str, ...]:
            return tuple(name for axis in axes for name in mesh_axes.get(norm.label(axis), ()))

        size = math.prod(x.shape[axis] for axis in norm.within) * lax.axis_size(over(norm.within))
        return cls(jax.core.max_dim(size, 1), over(norm.within), over(norm.positions))

    def mean(self, local_sum: jax.Array) -> jax.Array:
        """Each set's mean, from the sum of this device's part of it."""
        total = lax.psum(local_sum, self.split_over) if self.split_over else local_sum
        return total / jnp.asarray(self.size).astype(total.dtype)

    def centre(self, values: jax.Array, local_sum: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Each set's mean, which is exact if its values are equal. `local_sum` keeps their rank.

        Equal values have a deviation of only `sqrt(epsilon)`, which would magnify the rounding of
        their sum. So a first estimate is corrected by the mean distance from it.
        """
        estimate = self.mean(local_sum(values))
        # This changes no value. It keeps XLA from fusing the division into only one of the uses.
        estimate = jnp.maximum(estimate, estimate - 1)
        return estimate + self.mean(local_sum(values - estimate))
