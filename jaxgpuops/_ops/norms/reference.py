"""The norms in jnp. `plans.py` has the same two passes for the kernels.

A set is the values that are normalised together: a row, or a group of an example's channels.
Forward, `normed = (x - mean) * inverse`, with `inverse = 1 / sqrt(variance + epsilon)`. Backward,
with `slope` the cotangent of `normed`, `dx = (slope - drift - normed * stretch) * inverse`, where
the drift is the set's mean of `slope` and the stretch its mean of `slope * normed`. RMS norm has no
mean and no drift. `parameters` has `scale`, `bias` and `shift` by name, each of which may be None.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import widen
from jaxgpuops._engines.pointwise import summing
from jaxgpuops._ops.norms.norm import Norm, Sets, Shape

type Arrays = dict[str, Any]


def _along(norm: Norm, parameter: jax.Array, like: jax.Array) -> jax.Array:
    """Returns a parameter with the rank and dtype of `like`, so that it broadcasts against that."""
    leading = range(-like.ndim, -parameter.ndim - len(norm.positions))
    return jnp.expand_dims(parameter.astype(like.dtype), (*leading, *norm.positions))


def summed_to(terms: jax.Array, shape: Shape) -> jax.Array:
    """Sums `terms`, in float32 or wider, along the axes on which `shape` has 1. The ranks agree."""
    axes = tuple(axis for axis in range(-len(shape), 0) if shape[axis] != terms.shape[axis])
    return jnp.expand_dims(summing.total(widen(terms), axes), axes)


def _shifted(norm: Norm, x: jax.Array, shift: jax.Array | None) -> jax.Array:
    """Returns the values to normalise, in the dtype of the arithmetic."""
    x = x.astype(norm.arithmetic(x.dtype))
    return x if shift is None else x + _along(norm, shift, x)


def _scaled(norm: Norm, array: jax.Array, scale: jax.Array | None) -> jax.Array:
    return array if scale is None else array * (_along(norm, scale, array) + norm.scale_offset)


def _affine(norm: Norm, normed: jax.Array, parameters: Arrays) -> jax.Array:
    scaled, bias = _scaled(norm, normed, parameters["scale"]), parameters["bias"]
    return scaled if bias is None else scaled + _along(norm, bias, scaled)


def _over_positions(norm: Norm, terms: jax.Array) -> jax.Array:
    return jnp.expand_dims(summing.total(terms, norm.positions), norm.positions)


def _set_mean(norm: Norm, sets: Sets, of_each_feature: jax.Array) -> jax.Array:
    return sets.mean(of_each_feature.sum(norm.within, keepdims=True))


def _set_sum(norm: Norm, terms: jax.Array) -> jax.Array:
    return _over_positions(norm, terms).sum(norm.within, keepdims=True)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _normalised(norm: Norm, sets: Sets, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the normalised values, and each set's mean and inverse deviation."""
    mean = sets.centre(x, partial(_set_sum, norm)) if norm.is_centred else jnp.zeros((), x.dtype)
    # A CPU would store a difference that the variance and the result shared.
    inverse = norm.inverse_deviation(sets.mean(_set_sum(norm, jnp.square(x + -mean))))
    return (x - mean) * inverse, mean, inverse


@_normalised.defjvp
def _normalised_tangents(norm: Norm, sets: Sets, primals: Any, tangents: Any) -> Any:
    """JAX's own rule would cube the inverse deviation, which underflows for inputs above 1e13."""
    normed, mean, inverse = found = _normalised(norm, sets, *primals)
    [dx] = tangents
    d_mean = sets.mean(_set_sum(norm, dx)) if norm.is_centred else jnp.zeros_like(mean)
    slope = (dx - d_mean) * inverse
    stretch = sets.mean(_set_sum(norm, slope * normed))
    return found, (slope - normed * stretch, d_mean, -inverse * stretch)


def forward(
    norm: Norm, sets: Sets, parameters: Arrays, x: jax.Array, residual: jax.Array | None
) -> Arrays:
    """Returns `y`, `total = x + residual`, and each set's `inverse` and any `mean`."""
    if residual is not None and residual.shape != x.shape:  # its gradient is a sum in float32
        residual = summing.broadcast(widen(residual), x.shape).astype(residual.dtype)
    total = x if residual is None else x + residual
    normed, mean, inverse = _normalised(norm, sets, _shifted(norm, total, parameters["shift"]))
    found = {"total": total} | ({"mean": mean.squeeze(norm.within)} if norm.is_centred else {})
    y = _affine(norm, normed, parameters)
    if norm.activation is not None:
        y = norm.activation(y)
    y = y.astype(x.dtype if norm.dtype is None else norm.dtype)
    return found | {"y": y, "inverse": inverse.squeeze(norm.within)}


def backward(
    norm: Norm,
    sets: Sets,
    parameters: Arrays,
    wanted: Collection[str],
    *,
    x: jax.Array,
    mean: jax.Array | None,
    inverse: jax.Array,
    dy: jax.Array,
    d_total: jax.Array | None,
    inputs: Arrays,
) -> Arrays:
    """Returns the gradients of `inputs` and of the wanted parameters, by name.

    `x` is what was normalised, less any `shift`. `inputs` are the arguments that it is the sum of.

    The parameters' gradients are over this device's part of the arrays.
    """
    inverse, cotangent = jnp.expand_dims(inverse, norm.within), dy.astype(inverse.dtype)
    values, scale = _shifted(norm, x, parameters["shift"]), parameters["scale"]
    normed = (values if mean is None else values - jnp.expand_dims(mean, norm.within)) * inverse
    if norm.activation is not None:
        [cotangent] = jax.vjp(norm.activation, _affine(norm, normed, parameters))[1](cotangent)
    terms = {
        "scale": _over_positions(norm, cotangent * normed),
        "bias": _over_positions(norm, cotangent),
    }
    slope = _scaled(norm, cotangent, scale)
    if norm.positions:  # the sums over the positions serve again
        drifts, stretches = (_scaled(norm, terms[name], scale) for name in ("bias", "scale"))
    else:  # so that a CPU stores no more than the two factors
        drifts, stretches = slope, slope * normed
    dx = slope - normed * _set_mean(norm, sets, stretches)
    dx = (dx - _set_mean(norm, sets, drifts) if norm.is_centred else dx) * inverse
    if d_total is not None:
        dx += d_total
    if "shift" in wanted:
        terms["shift"] = _over_positions(norm, dx)
    gradients = {
        name: summed_to(dx, like.shape).astype(like.dtype) for name, like in inputs.items()
    }
    for name in wanted:
        total = summed_to(terms[name], _along(norm, parameters[name], dx).shape)
        gradients[name] = total.reshape(parameters[name].shape)
    return gradients
