"""The row formulas of the language-model heads, in Triton.

`TOKENS` reduces a row of logits to what its label's log-probability, its logsumexp and its entropy
need, and emits their gradient. `DIVERGENCE` does so for the divergence between a student's row and
a teacher's. `jaxgpuops._ops.heads.formulas` tells what their statistics and each row's numbers are.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..common import exp, shift, times
from ..cross_entropy.formulas import cap, cap_at, through_cap
from ..rows.formulas import (
    DeviceFormula,
    PerRow,
    Piece,
    Stats,
    defined_sumexp_minus_one,
    exponential_stats,
    residual,
    row_sum,
)

_LEAST_MIXTURE = tl.constexpr(1e-37)


@triton.jit
def _scaled(x: tl.tensor, piece: Piece) -> tl.tensor:
    """Returns `x / temperature`, and -inf in the cells that do not count.

    The mask also has the product rounded before a maximum is subtracted from it.
    """
    return tl.where(piece.counts, x * piece.numbers[0], -float("inf"))


@triton.jit
def _gather_tokens(piece: Piece, R: tl.constexpr) -> Stats:
    logits = _scaled(cap(piece.x, R), piece)
    stats = exponential_stats(logits, R)
    shifted = logits - shift(stats.row_max)
    return Stats(
        stats.row_max,
        stats.sumexp_minus_one,
        -row_sum(times(exp(shifted), shifted)),
        stats.total_weight,
    )


@triton.jit
def _rebase_tokens(part: Stats, row_max: tl.tensor) -> tl.tensor:
    gaps = part.weighted_sum + (1 + part.sumexp_minus_one) * (shift(row_max) - shift(part.row_max))
    return times(exp(part.row_max - shift(row_max)), gaps)


@triton.jit
def _add_label(stats: Stats, x: tl.tensor, scale: tl.tensor, R: tl.constexpr) -> Stats:
    return Stats(stats.row_max, stats.sumexp_minus_one, stats.weighted_sum, times(scale, cap(x, R)))


@triton.jit
def _holds_max(piece: Piece, stats: Stats, R: tl.constexpr) -> tl.tensor:
    return _scaled(cap(piece.x, R), piece) == stats.row_max


@triton.jit
def _token_gradient(piece: Piece, stats: Stats, per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    scale, of_log_prob, of_logsumexp, of_entropy = piece.numbers
    capped, sumexp_minus_one = cap(piece.x, R), defined_sumexp_minus_one(stats)
    shifted, inverse = _scaled(capped, piece) - shift(stats.row_max), 1 / (1 + sumexp_minus_one)
    term, is_label = exp(shifted), (piece.column == per_row.label).to(shifted.dtype)
    spread = times(term, of_logsumexp - of_entropy * (shifted + stats.weighted_sum * inverse))
    gradient = spread * (inverse * scale)
    gradient -= residual(term, is_label, 1, sumexp_minus_one, of_log_prob * inverse * scale)
    gradient = through_cap(gradient, capped, R)
    is_idle = (of_log_prob == 0) & (of_logsumexp == 0) & (of_entropy == 0)
    return tl.where(piece.counts & ~is_idle, gradient, 0.0)


@triton.jit
def _divergence_terms(piece: Piece, R: tl.constexpr) -> tl.tuple:
    """Returns the student's probabilities, the terms of the divergence, and the student's pulls.

    A class's pull is its probability times the divergence's derivative by that probability.
    """
    _, student_max, student_log_total, teacher_max, teacher_log_total = piece.numbers
    log_student = (_scaled(cap(piece.x, R), piece) - student_max) - student_log_total
    teacher_logits = _scaled(cap_at(piece.paired, R.options.teacher_softcap), piece)
    log_teacher = (teacher_logits - teacher_max) - teacher_log_total
    student, teacher = exp(log_student), exp(log_teacher)
    if R.options.beta == 0:
        terms, pulls = times(teacher, log_teacher - log_student), -teacher
    elif R.options.beta == 1:
        terms = times(student, log_student - log_teacher)
        pulls = terms
    else:
        mixture = R.options.beta * teacher + (1 - R.options.beta) * student
        log_mixture = libdevice.log(tl.where(mixture < _LEAST_MIXTURE, _LEAST_MIXTURE, mixture))
        pulls = (1 - R.options.beta) * times(student, log_student - log_mixture)
        terms = pulls + R.options.beta * times(teacher, log_teacher - log_mixture)
    return student, terms, pulls


@triton.jit
def _gather_divergence(piece: Piece, R: tl.constexpr) -> Stats:
    _, terms, pulls = _divergence_terms(piece, R)
    divergence = row_sum(terms)
    unused = tl.zeros_like(divergence)
    return Stats(unused, unused, divergence, row_sum(pulls))


@triton.jit
def _divergence_gradient(piece: Piece, stats: Stats, per_row: PerRow, R: tl.constexpr) -> tl.tensor:
    student, _, pulls = _divergence_terms(piece, R)
    gradient = (pulls - student * stats.total_weight) * (per_row.factor * piece.numbers[0])
    gradient = through_cap(gradient, cap(piece.x, R), R)
    return tl.where(piece.counts & (per_row.factor != 0), gradient, 0.0)


TOKENS = DeviceFormula(_gather_tokens, _token_gradient, _rebase_tokens, _add_label, _holds_max)
DIVERGENCE = DeviceFormula(_gather_divergence, _divergence_gradient)
