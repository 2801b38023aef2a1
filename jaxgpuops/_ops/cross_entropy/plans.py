"""Launches the kernel that takes a whole pass of a cross-entropy with few logits or classes.

That kernel checks the labels, weighs the examples, and computes the loss and the logits' gradient,
in one launch. `in_one_launch` returns None for any other job, which the row engine then takes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.cross_entropy.example_weights import Given
from jaxgpuops._engines.rows import plans as rows
from jaxgpuops._engines.rows.jobs import GATHERED, Job
from jaxgpuops._kernels.cross_entropy import example_weights as kernels
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2
from jaxgpuops.extend import launch, setting

# Up to this many logits, launches take longer than the work does.
_MOST_LOGITS = 2**22
# Up to this many bytes in a row, the examples' factors and statistics would add a tenth or more.
_NARROW_BYTES = 256
_MOST_ROWS_OF_A_MEAN = 4096  # whose weights every program adds up
_TILE_CELLS, _CELLS_PER_THREAD = 4096, 8
# One program takes up to this many cells sooner than a second launch adds up several programs'.
_LONE_CELLS = 2**15


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightsPlan:
    """The kernel's constants for labels, example weights and the reduction, beside a `RowPlan`."""

    ignore_index: int | None  # None too if the labels' dtype cannot hold it
    weights: tuple[int, ...]  # their strides, in the form of `tiling.terms`
    reduces: bool
    rows_block: int | None  # for a mean whose divisor the kernel adds up
    steps: int  # the tiles that a program takes


def _is_readable(array: jax.Array | None) -> bool:
    """Triton has no pointers to integers of a few bits, nor to every 8-bit float."""
    if array is None or array.dtype == jnp.bfloat16:
        return True
    return issubclass(array.dtype.type, np.bool_ | np.number)


def _ignore_index(given: Given) -> int | None:
    if given.labels is None or given.ignore_index is None:
        return None
    limits = jnp.iinfo(given.labels.dtype)
    return int(given.ignore_index) if limits.min <= given.ignore_index <= limits.max else None


def _examples(job: Job) -> tuple[int, ...]:
    axis = job.x.ndim + job.axis
    return job.x.shape[:axis] + job.x.shape[axis + 1 :]


def _is_small(job: Job) -> bool:
    return job.x.size <= setting("weighed_rows.small", _MOST_LOGITS)


def _row_plan(job: Job) -> rows.RowPlan | None:
    if _is_small(job):
        cells = setting("weighed_rows.tile", _TILE_CELLS)
        return rows.in_tiles(job, cells, _CELLS_PER_THREAD)
    row_bytes = job.x.shape[job.axis] * job.x.dtype.itemsize
    is_narrow = row_bytes <= setting("weighed_rows.narrow", _NARROW_BYTES)
    return rows.resident(job) if is_narrow else None


def _steps(plan: rows.RowPlan, reduces: bool) -> int:
    cells = plan.tasks * plan.tile_rows * plan.block
    is_lone = reduces and cells <= setting("weighed_rows.lone", _LONE_CELLS)
    return plan.tasks if is_lone else cdiv(plan.tasks, 2 * tiling.MULTIPROCESSORS)


def _plans(job: Job, given: Given) -> tuple[rows.RowPlan, WeightsPlan] | None:
    if job.split_over or not all(map(_is_readable, (given.labels, given.weights))):
        return None
    if (plan := _row_plan(job)) is None:
        return None
    examples, reduces = _examples(job), given.reduction != "none"
    # The kernel sees only this device's weights.
    can_add_up = _is_small(job) and examples == given.examples and plan.rows <= _MOST_ROWS_OF_A_MEAN
    strides = tiling.strides(() if given.weights is None else given.weights.shape, len(examples))
    return plan, WeightsPlan(
        ignore_index=_ignore_index(given),
        weights=tiling.terms(examples, strides),
        reduces=reduces,
        rows_block=ceil_pow2(plan.rows) if given.reduction == "mean" and can_add_up else None,
        steps=_steps(plan, reduces) if _is_small(job) else 1,
    )


def in_one_launch(
    job: Job, inputs: dict[str, Any], *, emits: bool, cotangent: jax.Array | None = None
) -> dict[str, jax.Array] | None:
    """Returns the `loss`, the logits' `gradient` and a small job's statistics, by name.

    It returns None if the kernel does not take the job.

    Of the op's `inputs` it reads `given`, in place of the job's labels and factors, so XLA drops
    the code that makes those. With a cotangent, it gives the gradient alone.
    """
    given, divisor = inputs["given"], inputs["divisor"]
    if (plans := _plans(job, given)) is None:
        return None
    plan, weights_plan = plans
    programs, dtype = cdiv(plan.tasks, weights_plan.steps), wide(job.x.dtype)
    of_rows = jax.ShapeDtypeStruct(_examples(job), dtype)
    losses = jax.ShapeDtypeStruct((programs,), dtype) if weights_plan.reduces else of_rows
    outputs: dict[str, Any] = dict.fromkeys(GATHERED, of_rows if _is_small(job) else None)
    outputs["loss"] = losses
    formula = job.formula.device_code.load()
    found = launch(
        kernels.weighed_rows,
        programs,
        warps=plan.warps,
        x=job.x,
        targets=job.paired,
        labels=given.labels,
        weights=given.weights,
        class_weights=job.column_weights,
        divisor=None if weights_plan.rows_block else divisor,
        cotangent=cotangent,
        **(outputs if cotangent is None else dict.fromkeys(outputs)),
        gradient=tiling.like(job.x) if emits else None,
        R=plan,
        S=weights_plan,
        DTYPE=getattr(tl, dtype.name),
        GATHER=formula.gather,
        EMIT=formula.emit,
        REBASE=formula.rebase,
        ADD_LABEL=formula.add_label,
    )
    if weights_plan.reduces and "loss" in found:
        found["loss"] = found["loss"].sum()
    return found
