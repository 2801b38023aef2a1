"""Launches the kernel that takes a whole pass of a small cross-entropy."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import triton.language as tl

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.rows import plans as rows
from jaxgpuops._engines.rows.jobs import GATHERED, Job
from jaxgpuops._kernels.cross_entropy import small as kernels
from jaxgpuops._ops.cross_entropy.weighing import Given
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2
from jaxgpuops.extend import launch, setting

# Up to this many logits, launches take longer than the work does.
_MOST_LOGITS = 2**22
_MOST_ROWS_OF_A_MEAN = 4096  # whose weights every program adds up
_TILE_CELLS, _CELLS_PER_THREAD = 4096, 8
# One program takes up to this many cells sooner than a second launch adds up several programs'.
_LONE_CELLS = 2**15


@dataclasses.dataclass(frozen=True, kw_only=True)
class SmallPlan:
    """The kernel's constants, beside those of the rows."""

    ignore_index: int | None  # None too if the labels' dtype cannot hold it
    weights: tuple[int, ...]  # their strides, in the form of `tiling.terms`
    reduces: bool
    is_mean: bool
    rows_block: int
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


def _plans(job: Job, given: Given) -> tuple[rows.RowPlan, SmallPlan] | None:
    examples, is_mean = _examples(job), given.reduction == "mean"
    count, reduces = math.prod(examples), given.reduction != "none"
    if job.x.size > setting("small_cross_entropy.most", _MOST_LOGITS) or job.split_over:
        return None
    # A mean needs the weights of the examples on all devices.
    if is_mean and (examples != given.examples or count > _MOST_ROWS_OF_A_MEAN):
        return None
    if not all(map(_is_readable, (given.labels, given.weights))):
        return None
    plan = rows.in_tiles(job, setting("small_cross_entropy.tile", _TILE_CELLS), _CELLS_PER_THREAD)
    if plan is None:
        return None
    cells = plan.tasks * plan.tile_rows * plan.block
    is_lone = reduces and cells <= setting("small_cross_entropy.lone", _LONE_CELLS)
    strides = tiling.strides(() if given.weights is None else given.weights.shape, len(examples))
    return plan, SmallPlan(
        ignore_index=_ignore_index(given),
        weights=tiling.terms(examples, strides),
        reduces=reduces,
        is_mean=is_mean,
        rows_block=ceil_pow2(count),
        steps=plan.tasks if is_lone else cdiv(plan.tasks, 2 * tiling.MULTIPROCESSORS),
    )


def in_one_launch(
    job: Job, given: Given, *, emits: bool, cotangent: jax.Array | None = None
) -> dict[str, jax.Array] | None:
    """The statistics, the `loss` and the logits' `gradient`; or None if the job is not small.

    It reads `given` in place of the job's labels and factors, so XLA drops the code that makes
    those. With a cotangent, it gives the gradient alone.
    """
    if (plans := _plans(job, given)) is None:
        return None
    plan, small = plans
    programs, dtype = cdiv(plan.tasks, small.steps), wide(job.x.dtype)
    of_rows = jax.ShapeDtypeStruct(_examples(job), dtype)
    losses = jax.ShapeDtypeStruct((programs,), dtype) if small.reduces else of_rows
    outputs: dict[str, Any] = dict.fromkeys(GATHERED, of_rows) | {"loss": losses}
    formula = job.formula.device_code.load()
    found = launch(
        kernels.small_cross_entropy,
        programs,
        warps=plan.warps,
        x=job.x,
        targets=job.paired,
        labels=given.labels,
        weights=given.weights,
        class_weights=job.column_weights,
        cotangent=cotangent,
        **(outputs if cotangent is None else dict.fromkeys(outputs)),
        gradient=tiling.like(job.x) if emits else None,
        R=plan,
        S=small,
        DTYPE=getattr(tl, dtype.name),
        GATHER=formula.gather,
        EMIT=formula.emit,
        REBASE=formula.rebase,
        ADD_LABEL=formula.add_label,
    )
    if small.reduces and "loss" in found:
        found["loss"] = found["loss"].sum()
    return found
