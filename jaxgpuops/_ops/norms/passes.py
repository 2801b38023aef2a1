"""The norms' ops, with their passes written once over `reference.py` and `plans.py`.

The results are `y`, and with a residual `total = x + residual`. Beside them, the forward pass gives
each set's `mean` and the `inverse` of its standard deviation. A set is the values that are
normalised together: a row, or a group of an example's channels.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._ops.norms import reference
from jaxgpuops._ops.norms.norm import PARAMETERS, Norm, Sets
from jaxgpuops._ops.norms.reference import Arrays
from jaxgpuops._triton.layouts import Channels, follows_convolutions
from jaxgpuops.extend import LazyModule, Op, Saved, declare_settings, define_op_over

_plans = LazyModule("jaxgpuops._ops.norms.plans")

declare_settings("norm", "held", "resident", "tile")
declare_settings(
    "norm_backward", "held", "resident", "tile", "programs", "stages", "lone", "rereads"
)
declare_settings("group_norm", "held", "tile", "width")
declare_settings("group_norm_backward", "held", "tile", "width")


def _statistics(norm: Norm) -> list[str]:
    return ["mean", "inverse"] if norm.is_centred else ["inverse"]


def _signature(*, norm: Norm, residual: jax.Array | None, **arrays: Any) -> str:
    def term(some: Collection[int]) -> str:
        return " ".join(map(norm.label, sorted(some)))

    def of_parameter(array: jax.Array | None) -> str:
        has_batch = array is not None and array.ndim > len(norm.features)
        return "... " * has_batch + term(norm.features)

    full = f"... {term((*norm.features, *norm.positions))}"
    results = ["y"] if residual is None else ["y", "total"]
    statistics = dict.fromkeys(_statistics(norm), f"... {term(norm.features[:-1])}")
    return axes.signature(
        {"x": full, "residual": full} | {name: of_parameter(arrays[name]) for name in PARAMETERS},
        dict.fromkeys(results, full) | statistics,
    )


def _saves(*, norm: Norm, residual: Any, **_others: Any) -> Saved:
    """Saves `x`, or with a residual the sum in its place, which the caller keeps anyway."""
    parameters = ["scale", "shift"] if norm.activation is None else list(PARAMETERS)
    if residual is None:
        return Saved(args=["x", *parameters], outputs=_statistics(norm))
    return Saved(args=parameters, outputs=["total", *_statistics(norm)])


def _channels(*, norm: Norm, x: jax.Array, mesh_axes: MeshAxes, **_others: Any) -> Channels:
    """Tells `layouts.py` where the channels are, and what the options become once they are last."""
    count = len(norm.features)
    positions = tuple(range(-count - len(norm.positions), -count))
    last = dataclasses.replace(norm, features=tuple(range(-count, 0)), positions=positions)
    labels = dict(zip(map(norm.label, norm.within), map(last.label, last.within)))
    split = {labels[label]: names for label, names in mesh_axes.items()}
    return Channels(x, norm.features, {"norm": last, "mesh_axes": split})


@follows_convolutions(_channels)
def _forward(backend: Any, *, norm: Norm, mesh_axes: MeshAxes, **arrays: Any) -> Arrays:
    parameters = {name: arrays.pop(name) for name in PARAMETERS}
    return backend.forward(norm, Sets.of(norm, arrays["x"], mesh_axes), parameters, **arrays)


@follows_convolutions(_channels)
def _backward(
    backend: Any,
    cotangents: Arrays,
    outputs: Arrays,
    *,
    norm: Norm,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    **arrays: Any,
) -> Arrays:
    inputs = {name: arrays[name] for name in ("x", "residual") if arrays[name] is not None}
    # The gradient of a residual that broadcasts takes a sum, which is not made in vain.
    inputs = {k: a for k, a in inputs.items() if k in wanted or a.shape == arrays["x"].shape}
    parameters = [name for name in PARAMETERS if name in wanted]
    if cotangents["y"] is None:
        passed_on = {
            name: reference.summed_to(cotangents["total"], like.shape).astype(like.dtype)
            for name, like in inputs.items()
        }
        return passed_on | {name: jnp.zeros_like(arrays[name]) for name in parameters}

    sets = Sets.of(norm, arrays["x"], mesh_axes)
    gradients = backend.backward(
        norm,
        sets,
        {name: arrays[name] for name in PARAMETERS},
        parameters,
        x=outputs.get("total", arrays["x"]),
        mean=outputs.get("mean"),
        inverse=outputs["inverse"],
        dy=cotangents["y"],
        d_total=cotangents["total"],
        inputs=inputs,
    )
    for name in parameters:
        if sets.positions_split_over:
            gradients[name] = lax.psum(gradients[name], sets.positions_split_over)
        gradients[name] = gradients[name].astype(arrays[name].dtype)
    return gradients


def _define(name: str) -> Op:
    return define_op_over(
        name,
        _forward,
        _backward,
        reference,
        _plans,
        axes=_signature,
        saves=_saves,
        results=("y", "total"),
    )


rms_norm = _define("rms_norm")
layer_norm = _define("layer_norm")
group_norm = _define("group_norm")
