"""Helpers for code whose arrays' types name a mesh: explicit axes, or `shard_map`'s manual ones."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxgpuops._core import jax_private


def mesh_of(types: Sequence[Any]) -> Any:
    """Returns the first mesh that one of `types` names, or else the current abstract mesh."""
    meshes = [t.sharding.mesh for t in types if not t.sharding.mesh.empty]
    return meshes[0] if meshes else jax.sharding.get_abstract_mesh()


def outside_any_mesh() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which no mesh is set."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def with_leading_axis(type_: Any, size: int, split: Any, like: Any) -> Any:
    """Returns `type_` with a new first axis of `size`, split over the mesh axes `split`.

    The mesh is that of `type_`, or else that of the type `like`.
    """
    placed = NamedSharding(mesh_of([type_, like]), PartitionSpec(split, *type_.sharding.spec))
    return type_.update(shape=(size, *type_.shape), sharding=placed)


def left_to_xla(function: Callable[..., Any], types: Sequence[Any]) -> Callable[..., Any]:
    """Wraps `function` so that XLA chooses the shardings inside it, even under an explicit mesh.

    `types` are the types of its outputs, which keep their shardings.
    """
    mesh = mesh_of(types)
    if not mesh.explicit_axes:
        return function

    def automatic(*arrays: jax.Array) -> list[jax.Array]:
        specs = [type_.sharding.spec for type_ in types]
        with jax.sharding.use_abstract_mesh(mesh):
            inside = jax.sharding.auto_axes(
                lambda *a: list(function(*a)), axes=mesh.explicit_axes, out_sharding=specs
            )
            return inside(*arrays)

    return automatic


def lower_untyped(function: Callable[..., Any], context: Any, values: Sequence[Any]) -> Any:
    """Lowers `function` without shard_map's varying-axis types, which only tracing needed."""
    types = [t.update(manual_axis_type=jax.sharding.ManualAxisType()) for t in context.avals_in]
    # A block that enabled x64 around the call has ended by now.
    is_wide = any(t.dtype in (np.float64, np.int64, np.uint64) for t in types)
    with jax_private.ignoring_what_varies(), jax.enable_x64(is_wide or jax.enable_x64.value):
        return mlir.lower_fun(function)(context.replace(avals_in=types), *values)


def lowering_of(function: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Returns the lowering rule of a primitive whose one output is `function`, in jnp."""

    def rule(context: Any, *values: Any, **params: Any) -> Any:
        return lower_untyped(lambda *arrays: [function(*arrays, **params)], context, values)

    return rule


def vary_together(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, marks each array as varying wherever any of them does.

    JAX then sums the gradient of a replicated argument over those mesh axes, once.
    """
    varying = [jax.typeof(a).manual_axis_type.varying for a in arrays]
    union = frozenset().union(*varying)
    return [
        lax.pcast(a, tuple(sorted(union - own)), to="varying") if union - own else a
        for a, own in zip(arrays, varying)
    ]


def placed_like(array: jax.Array, type_: Any) -> jax.Array:
    """Reshards `array` to the sharding of `type_` under an explicit mesh; else returns it as is."""
    return jax.reshard(array, type_.sharding) if type_.sharding.mesh.explicit_axes else array


def replicated(array: jax.Array) -> jax.Array:
    """Replicates `array` under an explicit mesh, for jnp code that refuses a split operand."""
    mesh = jax.typeof(array).sharding.mesh
    return jax.reshard(array, NamedSharding(mesh, PartitionSpec())) if mesh.explicit_axes else array


def unflattened(array: jax.Array, axis: int, sizes: tuple[int, int], split: int = 0) -> jax.Array:
    """Reshapes `axis` into two axes of `sizes`.

    Under an explicit mesh, the axis's sharding goes to the new axis `split` (0 or 1) if the devices
    divide its size, or else to the other if they divide that.
    """
    shape = (*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
    sharding = jax.typeof(array).sharding
    if (entry := sharding.spec[axis]) is None:
        return array.reshape(shape)
    names = (entry,) if isinstance(entry, str) else entry
    devices = math.prod(sharding.mesh.shape[name] for name in names)
    chosen = next((i for i in (split, 1 - split) if sizes[i] % devices == 0), None)
    both = [entry if i == chosen else None for i in range(2)]
    spec = PartitionSpec(*sharding.spec[:axis], *both, *sharding.spec[axis + 1 :])
    return array.reshape(shape, out_sharding=sharding.update(spec=spec))


def reshaped_like(array: jax.Array, other: jax.Array) -> jax.Array:
    """Reshapes `array` to the shape of `other`, and under an explicit mesh to its sharding."""
    sharding = jax.typeof(other).sharding
    return array.reshape(
        other.shape, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )
