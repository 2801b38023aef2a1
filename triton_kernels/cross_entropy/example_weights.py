"""One kernel for a whole pass of a cross-entropy on short rows.

It checks the labels, works out the example weights as `example_weights.weigh` does in jnp, computes
each row's loss and gradient with the row kernel's functions, and sums the losses. In a small mean,
each program adds up all the weights for itself.

`R` is a `RowPlan` of whole rows, and `S` a `cross_entropy.plans.WeightsPlan`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..common import is_finite, program, store, strided
from ..rows.formulas import DeviceFormula, PerRow, Stats
from ..rows.kernel import Inputs, Task, emit, gather, locate, publish, read_pieces
from .formulas import unweighted_loss


class _Weighed(NamedTuple):
    """The checked label and the weights of each row of a tile."""

    label: tl.tensor  # -1 for a label that is ignored or out of range
    class_weight: tl.tensor
    weight: tl.tensor  # 0 if the example is ignored
    is_bad: tl.tensor


@triton.jit
def _weigh(
    inputs: Inputs, row: tl.tensor, R: tl.constexpr, S: tl.constexpr, DTYPE: tl.constexpr
) -> _Weighed:
    counts, label = row < R.rows, tl.full(row.shape, -1, tl.int32)
    class_weight, is_bad = tl.full(row.shape, 1, DTYPE), tl.zeros(row.shape, tl.int1)
    if inputs.labels is not None:
        given = tl.load(inputs.labels + row, mask=counts, other=0)
        if S.ignore_index is not None:
            counts &= given != tl.full((1, 1), S.ignore_index, given.dtype)
        number = given.to(tl.int64)
        is_class = counts & (number >= 0) & (number < R.length)
        label, is_bad = tl.where(is_class, number, -1).to(tl.int32), counts & ~is_class
        if inputs.column_weights is not None:
            indices = inputs.column_weights + tl.maximum(label, 0)
            class_weight = tl.load(indices, mask=row < R.rows, other=0)
    weight = tl.full(row.shape, 1, DTYPE)
    if inputs.row_factors is not None:
        offsets = strided(row, S.weights) + tl.zeros_like(row)
        weight = tl.load(inputs.row_factors + offsets, mask=row < R.rows, other=0).to(DTYPE)
    return _Weighed(label, class_weight, tl.where(counts, weight, 0), is_bad)


@triton.jit
def _divisor(inputs: Inputs, R: tl.constexpr, S: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The weight of the examples that count, or inf if there are none."""
    every = _weigh(inputs, tl.arange(0, S.rows_block)[:, None], R, S, DTYPE)
    counted = every.weight * every.class_weight
    any_counts = tl.max((counted != 0).to(tl.int32), 0, keep_dims=True)
    return tl.where(any_counts == 0, float("inf"), tl.sum(counted, 0, keep_dims=True))


@triton.jit
def _normalised(weight: tl.tensor, total: tl.tensor) -> tl.tensor:
    divided = weight / tl.where(total == 0, float("nan"), total)
    return tl.where((total == 0) & (weight == 0), 0, divided)


@triton.jit
def _times_cotangent(
    factor: tl.tensor, cotangent: tl.tensor, task: Task, R: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    if S.reduces:
        given = tl.load(cotangent + tl.zeros((1, 1), tl.int32))
    else:
        given = tl.load(cotangent + task.row, mask=task.row < R.rows, other=0)
    return tl.where((factor == 0) | (given == 0), 0, factor * given)


@triton.jit
def _walk(
    formula: DeviceFormula,
    inputs: Inputs,
    divisor: tl.tensor,
    cotangent: tl.tensor,
    loss: tl.tensor,
    parts: Stats,
    gradient: tl.tensor,
    R: tl.constexpr,
    S: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Computes the losses and gradients of this program's `S.steps` tiles of rows."""
    if divisor is not None:
        total = tl.load(divisor + tl.zeros((1, 1), tl.int32))
    elif S.rows_block is not None:
        total = _divisor(inputs, R, S, DTYPE)
    sums = tl.full((R.tile_rows, 1), 0, DTYPE)
    for step in range(S.steps):
        # A tile past the last would lie in a plane that is not there.
        if program(R.huge) * S.steps + step < R.tasks:
            task = locate(program(R.huge) * S.steps + step, R)
            pieces, live = read_pieces(inputs, task, R, ""), task.row < R.rows
            weighed = _weigh(inputs, task.row, R, S, DTYPE)
            factor = weighed.weight
            if divisor is not None or S.rows_block is not None:
                factor = _normalised(factor, total)
            factor = tl.where(weighed.is_bad, float("nan"), factor)
            if cotangent is not None:
                factor = _times_cotangent(factor, cotangent, task, R, S)
            share = weighed.class_weight * (1 - R.options.smoothing)
            per_row = PerRow(weighed.label, share, factor, live)
            stats = gather(formula, inputs, task, pieces, per_row, R)
            publish(parts, stats, task, R)
            if gradient is not None:
                emit(formula, gradient, task, pieces, stats, per_row, R)
            if loss is not None:
                each = unweighted_loss(stats, R)
                each = factor * tl.where((factor == 0) & ~is_finite(each), 0, each)
                if S.reduces:
                    sums += tl.where(live, each, 0)
                else:
                    store(loss + task.row, each, live)
    if loss is not None and S.reduces:
        tl.store(loss + tl.program_id(0), tl.sum(sums))


@triton.jit
def weighed_rows(
    x: tl.tensor,
    targets: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    class_weights: tl.tensor,
    divisor: tl.tensor,
    cotangent: tl.tensor,
    loss: tl.tensor,
    row_max: tl.tensor,
    sumexp_minus_one: tl.tensor,
    weighted_sum: tl.tensor,
    total_weight: tl.tensor,
    gradient: tl.tensor,
    R: tl.constexpr,
    S: tl.constexpr,
    DTYPE: tl.constexpr,
    GATHER: tl.constexpr,
    EMIT: tl.constexpr,
    REBASE: tl.constexpr,
    ADD_LABEL: tl.constexpr,
) -> None:
    """Writes whichever of the loss, the rows' statistics and the logits' gradient are not None.

    `labels` and `weights` are as the caller gave them. A reduced loss has a part per program.
    """
    inputs = Inputs(x, targets, None, class_weights, labels, None, weights, None)
    parts = Stats(row_max, sumexp_minus_one, weighted_sum, total_weight)
    _walk(
        DeviceFormula(GATHER, EMIT, REBASE, ADD_LABEL),
        inputs,
        divisor,
        cotangent,
        loss,
        parts,
        gradient,
        R,
        S,
        DTYPE,
    )
