"""The ops of softmax, log-softmax and logsumexp: their passes, and what they save for backward.

Each pass hands the row engine one job, with a formula from `formulas.py`. `axis` counts from the
end. A pass is written once, and gets the engine's `backend` as an argument. If devices share a row,
`mesh_axes` and `uneven` describe that split, and `on_this_device` puts it into the job.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines import rows
from jaxgpuops._engines.rows import Backend
from jaxgpuops._engines.rows.jobs import Job, RowFormula, Stats
from jaxgpuops._engines.rows.shards import Uneven, on_this_device
from jaxgpuops._ops.softmax import formulas
from jaxgpuops._triton.layouts import classes_follow_convolutions
from jaxgpuops.extend import Saved

type Arrays = dict[str, Any]

_MOST_FLOAT16_COLUMNS = 2**14  # in a longer row, the mean probability is subnormal in float16


@classes_follow_convolutions
def _normalise(
    formula: RowFormula,
    backend: Backend,
    x: jax.Array,
    where: jax.Array | None,
    *,
    axis: int,
    mesh_axes: MeshAxes,
    uneven: Uneven,
) -> Arrays:
    _, y = backend.sweep(on_this_device(Job(x, formula, axis, where=where), mesh_axes, uneven))
    return {"y": y}


@classes_follow_convolutions
def _normalise_backward(
    job_of: Callable[..., Job],
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    mesh_axes: MeshAxes,
    uneven: Uneven,
    **arguments: Any,
) -> Arrays:
    """`job_of` makes the gradient's job from the result `y`, or from `x` if `y` was not saved."""
    job = job_of(outputs["y"], **arguments).but(paired=cotangent)
    _, dx = backend.sweep(on_this_device(job, mesh_axes, uneven))
    return {"x": dx}


def _softmax_gradient(y: jax.Array | None, x: jax.Array, where: Any, axis: int) -> Job:
    if y is None:
        return Job(x, formulas.RECOMPUTED_GRADIENT, axis, where=where)
    saved = formulas.SavedSoftmax(was_masked=where is not None, is_rounded=y.dtype.itemsize < 4)
    return Job(y, formulas.SOFTMAX_GRADIENT, axis, options=saved)


def _softmax_saves(x: jax.ShapeDtypeStruct, *, axis: int, **_: Any) -> Saved:
    """Saves the result, or the input if the result's mean is subnormal and has too few digits."""
    length = x.shape[axis]
    is_long = jax.export.is_symbolic_dim(length) or length > _MOST_FLOAT16_COLUMNS
    return (
        Saved(args=["x", "where"]) if x.dtype == jnp.float16 and is_long else Saved(outputs=["y"])
    )


def _log_softmax_gradient(y: jax.Array | None, x: jax.Array, where: Any, axis: int) -> Job:
    if y is None:
        return Job(x, formulas.LOG_SOFTMAX_GRADIENT, axis, where=where)
    return Job(y, formulas.GRADIENT_FROM_LOGS, axis, where=where)


def _log_softmax_saves(x: jax.ShapeDtypeStruct, **_: Any) -> Saved:
    """Saves the result, or in half precision the input: `exp(y)` would be several percent off."""
    is_rounded = x.dtype.itemsize < 4
    return Saved(args=["x", "where"]) if is_rounded else Saved(args=["where"], outputs=["y"])


@classes_follow_convolutions
def _logsumexp_forward(
    backend: Backend, x: jax.Array, *, axis: int, mesh_axes: MeshAxes, uneven: Uneven
) -> Arrays:
    job = on_this_device(Job(x, formulas.LOGSUMEXP, axis), mesh_axes, uneven)
    stats, _ = backend.sweep(job, emits=False)
    y = formulas.logsumexp(job, stats).astype(x.dtype) if stats.summary is None else stats.summary
    return {"y": y, "row_max": stats.row_max, "sumexp_minus_one": stats.sumexp_minus_one}


@classes_follow_convolutions
def _logsumexp_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    x: jax.Array,
    *,
    axis: int,
    mesh_axes: MeshAxes,
    uneven: Uneven,
) -> Arrays:
    job = Job(x, formulas.LOGSUMEXP, axis, row_factors=cotangent)
    stats = Stats.of(row_max=outputs["row_max"], sumexp_minus_one=outputs["sumexp_minus_one"])
    _, dx = backend.sweep(on_this_device(job, mesh_axes, uneven), stats)
    return {"x": dx}


def _rows_to_rows(*, axis: int, **_: Any) -> str:
    full, _row = rows.terms(axis)
    return axes.signature({"x": full, "where": full}, {"y": full})


def _rows_to_stats(*, axis: int, **_: Any) -> str:
    full, row = rows.terms(axis)
    return axes.signature({"x": full}, {"y": row, "row_max": row, "sumexp_minus_one": row})


softmax = rows.define_op(
    "softmax",
    partial(_normalise, formulas.SOFTMAX),
    partial(_normalise_backward, _softmax_gradient),
    axes=_rows_to_rows,
    saves=_softmax_saves,
)
log_softmax = rows.define_op(
    "log_softmax",
    partial(_normalise, formulas.LOG_SOFTMAX),
    partial(_normalise_backward, _log_softmax_gradient),
    axes=_rows_to_rows,
    saves=_log_softmax_saves,
)
logsumexp = rows.define_op(
    "logsumexp",
    _logsumexp_forward,
    _logsumexp_backward,
    axes=_rows_to_stats,
    saves=Saved(args=["x"], outputs=["row_max", "sumexp_minus_one"]),
)
