"""The row formula of the sequence losses, in Triton: a softmax less a blank's and a label's shares.

`jaxgpuops._ops.lattices.formulas` tells what a job's arrays hold. `R.options` is an `ArcOptions`.
"""

import triton
import triton.language as tl

from ..common import exp, shift
from ..rows.formulas import (
    DeviceFormula,
    PerRow,
    Piece,
    Stats,
    defined_sumexp_minus_one,
    exponential_stats,
    residual,
)


@triton.jit
def _logits(piece: Piece, R: tl.constexpr) -> tl.tensor:
    return piece.x + piece.column_weight if R.options.has_bias else piece.x


@triton.jit
def _gather(piece: Piece, R: tl.constexpr) -> Stats:
    return exponential_stats(_logits(piece, R), R)


@triton.jit
def _ignore_label(stats: Stats, x: tl.tensor, share: tl.tensor, R: tl.constexpr) -> Stats:
    return stats


@triton.jit
def _gradient(piece: Piece, stats: Stats, per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    of_blank, of_label = per_row.factor, per_row.label_weight
    sumexp_minus_one = defined_sumexp_minus_one(stats)
    term = exp(_logits(piece, R) - shift(stats.row_max))
    target = tl.where(piece.column == per_row.label, of_label, 0)
    target = tl.where(piece.column == R.options.blank, of_blank, target)
    scale = 1 / (1 + sumexp_minus_one)
    gradient = residual(term, target, of_blank + of_label, sumexp_minus_one, scale)
    return tl.where((of_blank == 0) & (of_label == 0), 0, gradient)


ARCS = DeviceFormula(_gather, _gradient, add_label=_ignore_label)
