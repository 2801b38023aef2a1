"""The norms' passes on the kernels, in one launch or in two. `reference.py` has them in jnp.

A set is the values that are normalised together. Where one launch cannot see a whole set, a first
("gather") writes each chunk's statistics, jnp merges them, and a second ("emit") writes the result.
`row_plans.py` and `group_plans.py` choose the tiles. `triton_kernels/norms/formulas.py` defines the
two means of the backward pass, drift and stretch.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.pointwise import plans as pointwise
from jaxgpuops._ops.norms.group_plans import GroupNormPlan
from jaxgpuops._ops.norms.norm import Norm, Sets
from jaxgpuops._ops.norms.reference import Arrays
from jaxgpuops._ops.norms.row_plans import RowNormPlan
from jaxgpuops._triton.tiling import like

_PARTIAL_SUMS = {"scale": "d_scales", "bias": "d_biases"}  # the kernels' names for them


def _plan(norm: Norm, sets: Sets, *read: Any, is_backward: bool) -> RowNormPlan | GroupNormPlan:
    """Plans a pass. `read` are the arrays of the input's shape that it reads, or None."""
    kind = GroupNormPlan if norm.has_groups else RowNormPlan
    arrays = [array for array in read if array is not None]
    return kind.of(norm, arrays, is_backward=is_backward, is_split=bool(sets.split_over))


def _of_chunks(plan: Any, of_sets: Any, *names: str) -> Arrays:
    """Returns the outputs for each chunk's statistics, or none if a program holds whole sets."""
    parts = jax.ShapeDtypeStruct((*of_sets.shape, plan.set_parts), of_sets.dtype)
    return {} if plan.mode == "resident" else dict.fromkeys(names, parts)


def forward(
    norm: Norm,
    sets: Sets,
    *,
    x: jax.Array,
    residual: jax.Array | None,
    scale: jax.Array | None,
    bias: jax.Array | None,
) -> Arrays:
    """Returns `y`, each set's `mean` and `inverse` deviation, and with a residual the `total`."""
    plan = _plan(norm, sets, x, residual, is_backward=False)
    of_sets = jax.ShapeDtypeStruct(norm.sets_shape(x.shape), wide(x.dtype))
    gathering = {"x": x, **_of_chunks(plan, of_sets, "counts", "means", "squares")}
    if residual is not None:
        gathering |= {"residual": residual, "total": like(x, jnp.result_type(x, residual))}
    emitting: Arrays = {"scale": scale, "bias": bias, "y": like(x)}
    if plan.mode != "gather":
        mean = of_sets if norm.is_centred else None
        return plan.launch(**gathering, **emitting, mean=mean, inverse=of_sets)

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


def backward(
    norm: Norm,
    sets: Sets,
    wanted: Collection[str],
    *,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    mean: jax.Array | None,
    inverse: jax.Array,
    dy: jax.Array,
    d_total: jax.Array | None,
    inputs: Arrays,
) -> Arrays:
    """Returns the gradients of `inputs` and the wanted parameters, as `reference.backward` does."""
    plan = _plan(norm, sets, x, dy, d_total, is_backward=True)
    saved: Arrays = {"x": x, "scale": scale, "mean": mean, "inverse": inverse, "dy": dy}
    if norm.activation is not None:
        saved["bias"] = bias
    features = tuple(x.shape[axis] for axis in norm.features)
    partial = jax.ShapeDtypeStruct((plan.partial_sums, math.prod(features)), inverse.dtype)
    slots = {name: slot for name, slot in _PARTIAL_SUMS.items() if name in wanted}
    # Sums that other devices add to are not rounded yet.
    parameters: Arrays = {"scale": scale, "bias": bias}
    dtypes = [inverse.dtype if sets.positions_split_over else parameters[n].dtype for n in slots]
    totals = [jax.ShapeDtypeStruct(partial.shape[1:], dtype) for dtype in dtypes]
    has_parts = plan.partial_sums > 1
    summing = {slot: partial if has_parts else total for slot, total in zip(slots.values(), totals)}
    # The input and the residual have the same gradient, which is one array if their dtypes agree.
    by_dtype = dict(zip(dict.fromkeys(a.dtype for a in inputs.values()), ("dx", "d_residual")))
    emitting = {"d_total": d_total} | {slot: like(x, dtype) for dtype, slot in by_dtype.items()}
    gathering = _of_chunks(plan, inverse, "drifts", "stretches")
    if plan.mode != "gather":
        found = plan.launch(**saved, **gathering, **summing, **emitting)
    else:
        (gathering if plan.sums_while_gathering else emitting).update(summing)
        found = plan.launch(**saved, **gathering)
        means = {
            "drift": sets.mean(found["drifts"].sum(-1)) if norm.is_centred else None,
            "stretch": sets.mean(found["stretches"].sum(-1)),
        }
        found |= dataclasses.replace(plan, mode="emit").launch(**saved, **means, **emitting)

    gradients = {name: found[by_dtype[array.dtype]] for name, array in inputs.items()}
    sums = [found[slot] for slot in slots.values()]
    if sums and has_parts:
        sums = pointwise.totals(sums, totals)
    return gradients | {name: total.reshape(features) for name, total in zip(slots, sums)}
