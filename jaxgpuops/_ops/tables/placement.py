"""Runs a collection of tables on a mesh.

The tables' rows are split over the devices, and each device gathers all the ids and gradients.
Only long sequences go straight to the devices that need them (`routing.py`).
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

from jaxgpuops._core import meshes


def _is_explicit(array: Any) -> bool:
    return bool(jax.typeof(array).sharding.mesh.explicit_axes)


def joined(arrays: Sequence[jax.Array], axis: int) -> jax.Array | None:
    """Concatenates, also where an explicit mesh splits the arrays in different ways."""
    if not arrays:
        return None
    if placed := [jax.typeof(array).sharding for array in arrays if _is_explicit(array)]:
        leading = next((s.spec[0] for s in placed if s.spec[0]), None)
        common = placed[0].update(spec=P(leading if axis % arrays[0].ndim else None))
        arrays = [jax.reshard(array, common) for array in arrays]
    return jnp.concatenate(arrays, axis)


def parted(array: jax.Array, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    """Splits `array` along `axis` into parts of the given sizes."""
    if len(sizes) > 1 and axis == 0:
        array = meshes.replicated(array)
    ends = itertools.accumulate(sizes)
    return [lax.slice_in_dim(array, end - size, end, axis=axis) for size, end in zip(sizes, ends)]


def split_as(array: jax.Array, others: Sequence[Any]) -> jax.Array:
    """Shards the first axis as one of `others` of the same length is sharded, or else not at all.

    It changes nothing unless the mesh is explicit.
    """
    if not _is_explicit(array):
        return array
    fitting = [other for other in others if other.shape[0] == array.shape[0]]
    specs = [jax.typeof(other).sharding.spec[0] for other in fitting]
    spec = P(next(filter(None, specs), None))
    return jax.reshard(array, jax.typeof(array).sharding.update(spec=spec))


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh, and the mesh axes that a buffer's rows are split over."""

    mesh: Any
    axes: tuple[str, ...]  # those that the rows are split over

    @classmethod
    def of(cls, op: str, stripes: int, rows: jax.Array | None = None) -> "Placement":
        """Returns the placement of a buffer's `rows`. New rows are split over the whole mesh."""
        mesh = meshes.mesh_of([] if rows is None else [jax.typeof(rows)])
        typed = mesh.explicit_axes if rows is None else jax.typeof(rows).sharding.spec[0]
        # One axis of an array cannot be split over both kinds of mesh axis.
        found = cls(mesh, tuple(jax.tree.leaves(typed if mesh.explicit_axes else mesh.auto_axes)))
        if stripes % found.devices:
            raise ValueError(
                f"{op}: {found.devices} devices cannot share {stripes} stripes of rows. Use a "
                f"mesh whose size divides {stripes}, or make the Collection with other stripes."
            )
        return found

    @property
    def devices(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.axes)

    @property
    def spec(self) -> P:
        return P(self.axes or None)

    def spec_for(self, size: int) -> P:
        """Returns the spec for a first axis of `size`: split only if the devices divide it."""
        return self.spec if self.devices > 1 and size and size % self.devices == 0 else P()

    def spec_for_table(self, rows: int, width: int) -> P:
        """Returns the spec for a table in its own order.

        JAX splits an axis only evenly. So it is the rows if the devices divide them, else the
        columns if they divide those, and else nothing.
        """
        if self.spec_for(rows) == P() and self.spec_for(width) != P():
            return P(None, self.axes)
        return self.spec_for(rows)

    def first_row(self, held: int) -> Any:
        """Returns the number of this device's first row, if each device holds `held` rows."""
        return lax.axis_index(self.axes) * held if self.axes else jnp.int32(0)

    def summed(self, parts: jax.Array) -> jax.Array:
        """Sums `parts` over the devices, and returns this one's share, as `spec_for` splits it."""
        if self.spec_for(parts.shape[0]) != P():
            if parts.size == 0:  # which a collective refuses
                return parts[: parts.shape[0] // self.devices]
            return lax.psum_scatter(parts, self.axes, tiled=True)
        return lax.psum(parts, self.axes) if self.axes else parts

    def on_each_device(
        self, function: Callable[..., Any], split: Any, gathered: Any, *shared: Any, out: Any
    ) -> Any:
        """Calls a function with a device's rows of `split`, and the others whole.

        `gathered` holds arrays of the batch, and `out` the specs of the results.
        """
        specs = jax.tree.map(lambda array: self.spec_for(array.shape[0]), gathered)

        def whole(part: jax.Array, spec: P) -> jax.Array:
            # XLA merges these for a lookup and an update, as it does not merge its own gathers.
            return part if spec == P() else lax.all_gather(part, self.axes, tiled=True)

        def local(split: Any, parts: Any, shared: Any) -> Any:
            return function(split, jax.tree.map(whole, parts, specs), *shared)

        return self.mapped(local, (split, gathered, shared), (self.spec, specs, P()), out)

    def mapped(self, function: Callable[..., Any], args: Any, specs: Any, out: Any) -> Any:
        """Calls a function on each device, with its part of `args`, which `specs` split."""
        free = frozenset((*self.mesh.auto_axes, *self.mesh.explicit_axes))
        if not free:
            return function(*args)
        if self.mesh.manual_axes:  # JAX cannot lower what a shard_map in another saves
            function = jax.checkpoint(function)
        with jax.sharding.use_abstract_mesh(self.mesh):
            if self.mesh.explicit_axes:
                args = jax.reshard(args, specs)
            return jax.shard_map(function, in_specs=specs, out_specs=out, axis_names=free)(*args)

    def computed(self, function: Callable[..., jax.Array], *args: Any, spec: P) -> jax.Array:
        """Returns `function(*args)`, split as `spec` says. XLA partitions the function."""
        if not self.axes:
            return function(*args)
        with jax.sharding.use_abstract_mesh(self.mesh):
            if not (explicit := self.mesh.explicit_axes):
                return lax.with_sharding_constraint(function(*args), spec)
            return jax.sharding.auto_axes(function, axes=explicit, out_sharding=spec)(*args)
