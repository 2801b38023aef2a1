"""Small moves of a recurrence's arrays in jnp: complex parts, shifts in time, bits and sums."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import meshes


def from_parts(x: jax.Array, axis: int) -> jax.Array:
    """Returns real or complex numbers, given their parts along `axis`, which keeps size 1."""
    return x if x.shape[axis] == 1 else lax.complex(*jnp.split(x, 2, axis))


def to_parts(x: jax.Array, axis: int) -> jax.Array:
    """Undoes `from_parts`."""
    return jnp.concatenate([x.real, x.imag], axis) if jnp.iscomplexobj(x) else x


def _with_length(x: jax.Array, length: int, axis: int) -> Any:
    """The type of `x` with a time axis of `length`, which is no longer split over devices."""
    type_, axis = jax.typeof(x), axis % x.ndim
    spec = [None if i == axis else entry for i, entry in enumerate(type_.sharding.spec)]
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return type_.update(shape=shape, sharding=type_.sharding.update(spec=jax.P(*spec)))


def last_step(x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    """Returns the last step of `x` in a scan's direction, with its time axis."""

    def pick(x: jax.Array) -> list[jax.Array]:
        return [lax.index_in_dim(x, 0 if reverse else -1, axis % x.ndim)]

    return meshes.left_to_xla(pick, [_with_length(x, 1, axis)])(x)[0]


def shifted(x: jax.Array, first: Any, axis: int, reverse: bool) -> jax.Array:
    """Returns for each step the previous step's `x` in a scan's direction, from `first` on."""

    def shift(x: jax.Array, first: jax.Array) -> list[jax.Array]:
        edge = jnp.broadcast_to(first, _with_length(x, 1, axis).shape)
        if reverse:
            return [jnp.concatenate([lax.slice_in_dim(x, 1, None, axis=axis), edge], axis)]
        return [jnp.concatenate([edge, lax.slice_in_dim(x, 0, -1, axis=axis)], axis)]

    if x.shape[axis] == 0:
        return x
    return meshes.left_to_xla(shift, [jax.typeof(x)])(x, jnp.asarray(first, x.dtype))[0]


def packed(flags: jax.Array, size: int, count: int, axis: int) -> jax.Array:
    """Returns `count` integers along the time axis, each with `size` steps' flags as its bits."""
    flags = jnp.moveaxis(flags, axis, -1)
    flags = jnp.pad(flags, [*[(0, 0)] * (flags.ndim - 1), (0, size * count - flags.shape[-1])])
    bits = flags.reshape(*flags.shape[:-1], count, size).astype(jnp.int32)
    return jnp.moveaxis((bits << jnp.arange(size, dtype=jnp.int32)).sum(-1, jnp.int32), -1, axis)


def over_time(x: jax.Array, length: int, axis: int) -> jax.Array:
    """Repeats an array that is constant in time."""
    return jnp.repeat(x, length, axis) if x.shape[axis] == 1 else x


def summed_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Sums a gradient over the axes along which `like` is broadcast."""
    axes = [i for i in range(-like.ndim, 0) if like.shape[i] == 1 and x.shape[i] != 1]
    return x.sum(axes, keepdims=True) if axes else x
