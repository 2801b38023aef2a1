"""Flax's norm layers on our ops. `layer` is an NNX or a Linen module, whose options are alike."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.dtypes import canonicalize_dtype

from jaxgpuops._flax.unsupported import Unsupported, check_dtypes
from jaxgpuops._ops.norms.functions import group_norm, layer_norm, rms_norm

type Kind = Literal["rms", "layer", "group"]

_RANKS = range(1, 9)  # those that an input may have, before it is known


def _listed(axes: Any) -> list[int]:
    return list(axes) if isinstance(axes, Iterable) else [axes]


def _batch_rank(axes: Any, rank: int) -> int | None:
    """Returns the number of axes in front of `axes`, or None unless `axes` are the last ones."""
    if axes is None:  # a group norm's default, which is all but the first
        return min(rank - 1, 1)
    found = sorted({axis + rank if axis < 0 else axis for axis in _listed(axes)})
    return found[0] if found and found[0] >= 0 and found == [*range(found[0], rank)] else None


def check_options(kind: Kind, layer: Any, rank: int | None = None) -> None:
    """Raises `Unsupported` if the layer has an option that we lack, for an input of this rank.

    Without a rank, the last axis of a row norm must be given as -1, since 1 may well be the
    channels of an image.
    """
    if layer.axis_name is not None:
        raise Unsupported.option("axis_name", layer.axis_name)
    if not isinstance(layer.epsilon, numbers.Real) or not 0 <= float(layer.epsilon) < math.inf:
        raise Unsupported.option("epsilon", layer.epsilon)
    if not getattr(layer, "force_float32_reductions", True):  # Linen's only
        raise Unsupported.option("force_float32_reductions", False)
    check_dtypes(dtype=layer.dtype, param_dtype=layer.param_dtype)
    if rank == 0:
        raise Unsupported("an input without axes is not supported")
    if kind == "group":
        ranks = _RANKS if rank is None else [rank]
        if all(_batch_rank(layer.reduction_axes, one) is None for one in ranks):
            raise Unsupported.option("reduction_axes", layer.reduction_axes)
    last = {-1} if rank is None else {-1, rank - 1}
    for name in ("feature_axis",) if kind == "group" else ("reduction_axes", "feature_axes"):
        axes = getattr(layer, name, -1)  # Linen's group norm has no `feature_axis`
        if not _listed(axes) or not set(_listed(axes)) <= last:
            raise Unsupported.option(name, axes)


def check_arrays(**arrays: Any) -> None:
    """Raises `Unsupported` for an array of complex numbers, or of another dtype that we lack."""
    for name, array in arrays.items():
        if array is not None and not jnp.issubdtype(array.dtype, jnp.integer):
            check_dtypes(**{f"{name}.dtype": array.dtype})


def _split_like(x: jax.Array, parameter: jax.Array | None) -> jax.Array:
    """Splits x's channels as an explicit mesh splits the parameter, as `x * parameter` would."""
    if parameter is None:
        return x
    placed, own = jax.typeof(parameter).sharding, jax.typeof(x).sharding.spec
    used, wanted = (set(jax.tree.leaves(tuple(spec))) for spec in (own, placed.spec))
    if not wanted or wanted & used or own[-1] is not None:
        return x
    return jax.reshard(x, placed.update(spec=jax.P(*own[:-1], *placed.spec)))


def _over_groups(x: jax.Array, batch_rank: int, **named: Any) -> jax.Array:
    """Applies `group_norm`, which takes one batch axis, to an `x` with any number of them."""
    if batch_rank == 0:
        return group_norm(x[None], **named)[0]
    if batch_rank == 1:
        return group_norm(x, **named)
    return jax.vmap(lambda part: _over_groups(part, batch_rank - 1, **named))(x)


def result_dtype(layer: Any, *arrays: Any) -> np.dtype:
    """Returns the dtype that Flax gives a norm's result, from its input and its parameters."""
    return jax.dtypes.canonicalize_dtype(canonicalize_dtype(*arrays, dtype=layer.dtype))


def normalised(
    kind: Kind, layer: Any, x: Any, scale: Any, bias: Any, dtype: np.dtype, num_groups: int | None
) -> jax.Array:
    """Returns what Flax's layer makes of these arrays, which must have passed the checks above."""
    x = jnp.asarray(x)
    if dtype == jnp.float64:  # the op computes in float64 only if x has that dtype
        x = x.astype(dtype)
    scale, bias = (None if a is None else a.reshape(x.shape[-1:]) for a in (scale, bias))
    named = {"scale": scale, "bias": bias, "epsilon": layer.epsilon, "dtype": dtype}
    if kind != "group":
        return (rms_norm if kind == "rms" else layer_norm)(x, **named)
    batch_rank = _batch_rank(layer.reduction_axes, x.ndim)
    assert batch_rank is not None
    x = _split_like(_split_like(x, scale), bias)
    return _over_groups(x, batch_rank, num_groups=num_groups, **named)
