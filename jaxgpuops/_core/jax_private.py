"""Every use of JAX's private parts, kept in one file because a JAX release may change them.

`context` is always the context that JAX passes to a primitive's lowering rule.
"""

import contextlib
import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import config, dispatch
from jax._src.sharding_impls import parse_flatten_op_sharding
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, Mesh, PartitionSpec


def primitive(name: str) -> Primitive:
    """Makes a primitive with several results, whose lowering knows the devices.

    An eager call of it is jitted.
    """
    made = Primitive(name)
    made.multiple_results = True
    made.def_impl(functools.partial(_eagerly, made))
    dispatch.prim_requires_devices_during_lowering.add(made)
    return made


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bound(made: Primitive, params: tuple[tuple[str, Any], ...], *arrays: jax.Array) -> Any:
    return made.bind(*arrays, **dict(params))


def _eagerly(made: Primitive, *arrays: jax.Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _bound(made, tuple(params.items()), *arrays)


def weak(array: jax.Array) -> jax.Array:
    """The array with a weak type, as a Python number has."""
    return lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=True, sharding=None
    )


def ignoring_what_varies() -> contextlib.AbstractContextManager[Any]:
    """Returns a context that acts as `shard_map`'s `check_vma=False`: varying axes go unchecked."""
    return config._check_vma(False)


def is_for_export(context: Any) -> bool:
    """Whether the program is being lowered by `jax.export`."""
    return context.module_context.lowering_parameters.for_export


def module_so_far(context: Any) -> Any:
    """The MLIR module that a lowering is adding to."""
    return context.module_context.module


def has_symbolic_sizes(context: Any) -> bool:
    """Whether an operand or result of the primitive being lowered has a symbolic size."""
    types = (*context.avals_in, *context.avals_out)
    return any(jax.export.is_symbolic_dim(size) for type_ in types for size in type_.shape)


def mesh_to_partition(context: Any) -> Mesh | None:
    """The mesh of a lowering, if XLA's partitioner still has several devices to split it over."""
    axis_context = context.module_context.axis_context
    if (abstract := getattr(axis_context, "abstract_mesh", None)) is not None:
        devices, sizes = np.array(axis_context.device_assignment), abstract.axis_sizes
        mesh = Mesh(devices.reshape(sizes), abstract.axis_names)
    elif isinstance(getattr(axis_context, "mesh", None), Mesh):
        mesh = Mesh(axis_context.mesh.devices, axis_context.mesh.axis_names)
    else:
        return None
    return mesh if unpartitioned_axes(context, mesh).size > 1 else None


def unpartitioned_axes(context: Any, mesh: Mesh) -> AbstractMesh:
    """Returns a mesh of the axes of `mesh` that no enclosing shard_map has made manual."""
    manual = getattr(context.module_context.axis_context, "manual_axes", ())
    left = {name: size for name, size in mesh.shape.items() if name not in manual}
    return AbstractMesh(tuple(left.values()), tuple(left))


def spec_on(mesh: AbstractMesh, type_: Any) -> PartitionSpec:
    """Returns the `PartitionSpec` nearest to the sharding that XLA's partitioner gave an operand.

    A reshape can spread one mesh axis over two neighbouring array axes, which no `PartitionSpec`
    can express. The second axis then gets the whole mesh axis. Failing that, the operand counts as
    replicated.
    """
    given = type_.sharding._to_xla_hlo_sharding(type_.ndim)
    tiles, candidates = list(given.to_proto().tile_assignment_dimensions), [given]
    for axis in range(type_.ndim - 1 if tiles else 0):
        joined = given.to_proto()
        pair = [1, tiles[axis] * tiles[axis + 1]]
        joined.tile_assignment_dimensions = [*tiles[:axis], *pair, *tiles[axis + 2 :]]
        candidates.append(type(given).from_proto(joined))
    for candidate in candidates:
        with contextlib.suppress(AssertionError, ValueError):
            return parse_flatten_op_sharding(candidate, mesh)[0]
    return PartitionSpec()


def lowering_device(context: Any) -> Any:
    """A device that the program is being lowered for, or None if that is not known."""
    module = context.module_context
    if assigned := getattr(module.axis_context, "device_assignment", None):
        return assigned[0]
    mesh = getattr(module.axis_context, "mesh", None)
    if isinstance(mesh, Mesh):
        return mesh.devices.flat[0]
    # A shard_map over an abstract mesh knows at most the kind of its devices.
    kind = getattr(getattr(mesh, "abstract_device", None), "device_kind", None)
    devices = module.backend.devices() if module.backend else []
    return next((device for device in devices if kind in (None, device.device_kind)), None)


def is_transpose(value: Any) -> bool:
    """Whether a traced value was made by `.T`, and perhaps a cast. For choosing a layout only."""
    while hasattr(value, "primal"):  # under differentiation
        value = value.primal
    equation = getattr(value, "parent", None)
    if equation is not None and equation.primitive is lax.convert_element_type_p:
        return is_transpose(equation.in_tracers[0])
    return equation is not None and equation.primitive is lax.transpose_p
