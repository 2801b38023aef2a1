"""Writes NaN into a gradient if the loss uses a result that bad ids have made NaN.

`S` is a `plans.FaultPlan`, and `jaxgpuops._engines.segments.faults` has the same in jnp. With sound
ids a program only reads its share of `gather_indices` and `bad`. All the rest is for bad input,
and is slow.
"""

import triton
import triton.language as tl


@triton.jit
def _indices(step: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0).to(tl.int64) * S.steps + step) * S.tile + tl.arange(0, S.tile)


@triton.jit
def _is_invalid(ids: tl.tensor, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(ids + index, mask=index < S.entries, other=0) < -1


@triton.jit
def _is_bad(bad: tl.tensor, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return tl.load(bad + index, mask=index < S.results, other=0) != 0


@triton.jit
def _is_used(cotangent: tl.tensor, row: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Whether each masked row of the cotangent holds anything but 0."""
    is_used = tl.zeros((S.tile,), tl.int1)
    for column in range(S.result_width):
        value = tl.load(cotangent + row * S.result_width + column, mask=mask, other=0)
        is_used |= ~(value.to(tl.float64) == 0)
    return is_used


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _has_faults(gather_indices: tl.tensor, bad: tl.tensor, S: tl.constexpr) -> tl.tensor:
    found = tl.zeros((S.tile,), tl.int1)
    for step in range(S.steps):
        if gather_indices is not None:
            found |= _is_invalid(gather_indices, _indices(step, S), S)
        if bad is not None:
            found |= _is_bad(bad, _indices(step, S), S)
    return _any(found)


@triton.jit
def _faults_are_used(
    ids: tl.tensor, gather_indices: tl.tensor, bad: tl.tensor, cotangent: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    found = tl.zeros((S.tile,), tl.int1)
    for step in range(S.steps):
        index = _indices(step, S)
        if gather_indices is not None:
            is_invalid, row = _is_invalid(gather_indices, index, S), index
            if ids is not None:
                row = tl.load(ids + index, mask=is_invalid, other=-1).to(tl.int64)
            found |= _is_used(cotangent, row, is_invalid & (row >= 0), S)
        if bad is not None:
            found |= _is_used(cotangent, index, _is_bad(bad, index, S), S)
    return _any(found)


@triton.jit
def _is_blamed(
    ids: tl.tensor, gather_indices: tl.tensor, entry: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    if gather_indices is None:
        return _is_invalid(ids, entry, S)
    elif ids is None:
        return _is_invalid(gather_indices, entry, S)
    else:
        segment = tl.load(ids + entry, mask=entry < S.entries, other=-1)
        return (segment < -1) | (_is_invalid(gather_indices, entry, S) & (segment >= 0))


@triton.jit
def mark_faults(
    ids: tl.tensor,
    gather_indices: tl.tensor,
    bad: tl.tensor,
    cotangent: tl.tensor,
    owns_last_row: tl.tensor,
    gradient: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes NaN into the blamed rows of `gradient`. Several programs may store to one cell."""
    if _has_faults(gather_indices, bad, S):  # noqa: SIM102 (Triton would evaluate both sides of an `and`)
        if _faults_are_used(ids, gather_indices, bad, cotangent, S):
            nan = tl.full((S.tile,), float("nan"), tl.float32).to(gradient.dtype.element_ty)
            index = tl.arange(0, S.tile).to(tl.int64)
            if S.blames_entries:
                for start in range(0, S.rows, S.tile):
                    is_blamed = _is_blamed(ids, gather_indices, start + index, S)
                    for column in range(S.width):
                        tl.store(gradient + (start + index) * S.width + column, nan, mask=is_blamed)
            if S.blames_last_row:
                for start in range(0, S.width, S.tile):
                    mask = start + index < S.width
                    if owns_last_row is not None:
                        mask &= tl.load(owns_last_row) != 0
                    tl.store(gradient + (S.rows - 1) * S.width + start + index, nan, mask=mask)
