"""The norms' passes on the kernels, in one launch or in two. `reference.py` has them in jnp.

A set is the values that are normalised together. Where one launch cannot see a whole set, a first
("gather") writes each chunk's statistics, jnp merges them, and a second ("emit") writes the result.
A chunk is one program's part of a set. `row_plans.py` and `group_plans.py` choose the tiles. The
backward pass needs two averages over each set, the drift and stretch that `reference.py` defines.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._engines.pointwise import plans as pointwise
from jaxgpuops._ops.norms.examples import Examples
from jaxgpuops._ops.norms.group_plans import GroupNormPlan
from jaxgpuops._ops.norms.norm import Norm, Sets
from jaxgpuops._ops.norms.reference import Arrays
from jaxgpuops._ops.norms.row_plans import RowNormPlan
from jaxgpuops._triton.tiling import like

# The kernels' names for the partial sums of each parameter's gradient.
_PARTIAL_SUMS = {"scale": "d_scales", "bias": "d_biases", "shift": "d_shifts"}


def _plan(
    norm: Norm, sets: Sets, read: Arrays, parameters: Arrays, *, is_backward: bool
) -> RowNormPlan | GroupNormPlan:
    """Plans a pass that reads the large arrays `read`, and uses `parameters`. Any may be None."""
    kind = GroupNormPlan if norm.has_groups else RowNormPlan
    shapes = {name: array.shape for name, array in parameters.items() if array is not None}
    return kind.of(
        norm,
        {name: array for name, array in read.items() if array is not None},
        Examples.of(norm, read["x"].shape, shapes),
        is_backward=is_backward,
        is_split=bool(sets.split_over),
    )


def _of_chunks(plan: Any, of_sets: Any, *names: str) -> Arrays:
    """Returns the outputs for each chunk's statistics, or none if a program holds whole sets."""
    parts = jax.ShapeDtypeStruct((*of_sets.shape, plan.set_parts), of_sets.dtype)
    return {} if plan.mode == "resident" else dict.fromkeys(names, parts)


def forward(
    norm: Norm, sets: Sets, parameters: Arrays, x: jax.Array, residual: jax.Array | None
) -> Arrays:
    """Returns `y`, each set's `mean` and `inverse` deviation, and with a residual the `total`."""
    plan = _plan(norm, sets, {"x": x, "residual": residual}, parameters, is_backward=False)
    of_sets = jax.ShapeDtypeStruct(norm.sets_shape(x.shape), plan.dtype)
    gathering = {
        "x": x,
        "shift": parameters["shift"],
        **_of_chunks(plan, of_sets, "counts", "means", "squares"),
    }
    if residual is not None:
        gathering |= {"residual": residual, "total": like(x, jnp.result_type(x, residual))}
    emitting: Arrays = parameters | {"y": like(x, norm.dtype)}
    if plan.mode != "gather":
        mean = of_sets if norm.is_centred else None
        return plan.launch(**gathering | emitting, mean=mean, inverse=of_sets)

    found = plan.launch(**gathering)
    counts, means, squares = found["counts"], found["means"], found["squares"]
    statistics = {}
    if norm.is_centred:
        centre = sets.centre(means, lambda terms: (counts * terms).sum(-1, keepdims=True))
        squares += counts * jnp.square(means - centre)
        statistics["mean"] = centre.squeeze(-1)
    variance = sets.mean(squares.sum(-1, keepdims=True))
    statistics["inverse"] = norm.inverse_deviation(variance).squeeze(-1)
    second = dataclasses.replace(plan, mode="emit")
    return found | statistics | second.launch(x=found.get("total", x), **emitting, **statistics)


def _parameter_sums(
    plan: RowNormPlan | GroupNormPlan, sets: Sets, parameters: Arrays
) -> tuple[Arrays, Arrays]:
    """Returns what the kernel writes for each parameter's gradient, and what that is summed to.

    The kernel writes the gradient itself where each of its rows comes from one program.
    """
    written, totals = {}, {}
    for name, parameter in parameters.items():
        length = math.prod(parameter.shape[-len(plan.norm.features) :])
        batch = plan.norm.batch_of(parameter.shape, len(plan.examples.shape))
        # Sums that other devices add to are not rounded yet.
        dtype = plan.dtype if sets.positions_split_over else parameter.dtype
        totals[name] = jax.ShapeDtypeStruct((*batch, 1, length), dtype)
        parts = jax.ShapeDtypeStruct((*plan.examples.shape, plan.partial_sums, length), plan.dtype)
        written[name] = parts if parts.size > parameter.size else totals[name]
    return written, totals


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
    """Returns the gradients of `inputs` and the wanted parameters, as `reference.backward` does."""
    # The bias is read only to find the activation's input again.
    read = parameters if norm.activation is not None else parameters | {"bias": None}
    moving = {name: parameters[name] for name in wanted}
    large = {"x": x, "dy": dy, "d_total": d_total}
    plan = _plan(norm, sets, large, read | moving, is_backward=True)
    saved = read | {"x": x, "mean": mean, "inverse": inverse, "dy": dy}

    # The input and the residual have the same gradient, which is one array if their dtypes agree.
    # A residual that broadcasts takes the sum of such an array, in the dtype of `x + residual`.
    dtypes = {name: a.dtype if a.shape == x.shape else x.dtype for name, a in inputs.items()}
    by_dtype = dict(zip(dict.fromkeys(dtypes.values()), ("dx", "d_residual")))
    emitting = {"d_total": d_total} | {slot: like(x, dtype) for dtype, slot in by_dtype.items()}
    gathering = _of_chunks(plan, inverse, "drifts", "stretches")
    written, totals = _parameter_sums(plan, sets, moving)
    for name, sums in written.items():
        is_early = plan.sums_while_gathering and name != "shift"  # whose gradient is a sum of dx
        (gathering if is_early else emitting)[_PARTIAL_SUMS[name]] = sums
    if plan.mode != "gather":
        found = plan.launch(**saved, **gathering, **emitting)
    else:
        found = plan.launch(**saved, **gathering)
        means = {
            "drift": sets.mean(found["drifts"].sum(-1)) if norm.is_centred else None,
            "stretch": sets.mean(found["stretches"].sum(-1)),
        }
        found |= dataclasses.replace(plan, mode="emit").launch(**saved, **means, **emitting)

    gradients = {name: found[_PARTIAL_SUMS[name]] for name in wanted}
    for shape in dict.fromkeys(total.shape for total in totals.values()):  # a launch for each
        if names := [name for name in wanted if totals[name].shape == shape != written[name].shape]:
            sums = pointwise.totals([gradients[n] for n in names], [totals[n] for n in names])
            gradients |= dict(zip(names, sums))
    gradients = {name: total.reshape(parameters[name].shape) for name, total in gradients.items()}
    for name, array in inputs.items():
        dx = found[by_dtype[dtypes[name]]]
        gradients[name] = dx if array.shape == x.shape else pointwise.total(dx, like(array))
    return gradients
