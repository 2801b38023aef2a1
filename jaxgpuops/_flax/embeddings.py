"""Flax's `Embed` on our lookup. `layer` is an NNX or a Linen module, whose options are alike."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import FLOATS, nominal_size
from jaxgpuops._flax.unsupported import Unsupported, check_dtypes
from jaxgpuops._ops.embeddings.functions import embedding_lookup

_OUTSIDE = -1  # stands for every id that is outside the table


def check_options(layer: Any) -> None:
    """Raises `Unsupported` if the layer has an option that we lack."""
    if layer.num_embeddings == 1:  # Flax then broadcasts the row, whatever the ids are
        raise Unsupported("num_embeddings=1 needs no lookup")
    check_dtypes(dtype=layer.param_dtype if layer.dtype is None else layer.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _rows(table: jax.Array, ids: jax.Array, dtype: np.dtype, out_sharding: Any) -> jax.Array:
    """Returns `table.astype(dtype)[ids]`, and casts the table or the rows, whichever is smaller.

    XLA cannot fuse a cast into the kernel. On a mesh, each device may hold just a share of the
    table, and yet exchange all the rows.
    """
    devices = max(meshes.mesh_of([jax.typeof(table)]).size, 1)
    if nominal_size(table.shape[:1]) <= devices * nominal_size(ids.shape):
        table = table.astype(dtype)
    return embedding_lookup(table, ids, out_sharding=out_sharding).astype(dtype)


@_rows.defjvp
def _rows_jvp(dtype: np.dtype, out_sharding: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """As in `jnp.take`, an id outside the table has no derivative, though its row is NaN."""
    table, ids = primals
    tangent = embedding_lookup(
        tangents[0].astype(dtype), ids, ignore_index=_OUTSIDE, out_sharding=out_sharding
    )
    return _rows(table, ids, dtype, out_sharding), tangent


@arguments.public("dtype", "out_sharding")
def _taken(table: jax.Array, ids: jax.Array, dtype: np.dtype, out_sharding: Any) -> jax.Array:
    """`jnp.take(table.astype(dtype), ids, axis=0)`, where a negative id counts from the end."""
    rows = table.shape[0]
    if jnp.issubdtype(ids.dtype, jnp.signedinteger):
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        ids = jnp.where(ids < 0, ids + rows, ids)
    ids = jnp.where(arguments.within(ids, rows), ids.astype(jnp.int32), _OUTSIDE)
    return _rows(table, ids, dtype, out_sharding)


def embedded(
    inputs: Any, stored: Any, promoted: Any, is_cast: bool, out_sharding: Any = None
) -> jax.Array:
    """Returns what Flax's layer gives for the ids `inputs`, or raises `Unsupported`.

    Args:
      inputs: The ids.
      stored: The layer's table.
      promoted: What the layer's `promote_dtype` has made of that table.
      is_cast: Whether that function is Flax's own, which only casts. The rows may then be looked
        up in `stored`, so that a few ids do not cost a copy of the table.
      out_sharding: The option of the call.
    """
    if not jnp.issubdtype(inputs.dtype, jnp.integer):
        raise Unsupported(f"inputs.dtype={inputs.dtype} is not supported")
    check_dtypes(dtype=promoted.dtype)
    if out_sharding is not None and not jax.sharding.get_abstract_mesh().explicit_axes:
        raise Unsupported("out_sharding= is not supported without explicit mesh axes")
    table = stored if is_cast and stored.dtype in FLOATS else promoted
    return _taken(table, inputs, promoted.dtype, out_sharding)
