"""Launches the optimiser step on a buffer of tables, as one call of the segment engine's kernel.

That kernel sums the gradient of each used row. In place of writing the sum, it calls a "store" from
`triton_kernels/tables/update.py`, which applies the optimiser to the row.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._engines.segments import readers, reductions, walk_plans
from jaxgpuops._engines.segments.jobs import Reduce
from jaxgpuops._engines.update_rules import ROLES
from jaxgpuops._kernels.tables import update as kernels
from jaxgpuops._ops.tables.reference import Update
from jaxgpuops.extend import setting


@dataclasses.dataclass(frozen=True)
class _Rule:
    """One kind of optimiser, as the kernel takes it."""

    formula: Any
    has_means: bool
    has_squares: bool
    has_row_squares: bool


@dataclasses.dataclass(frozen=True)
class _Moment:
    """Where a moment lies, as `Moments` describes it. The tuples have an entry for each table."""

    extra_depth: int
    shifts: tuple[int, ...]
    is_kept: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Tables:
    """What the kernel knows of a buffer's tables, as `S.store_options`."""

    stripes: int
    depth: int
    inverse_stride: int
    rules: tuple[_Rule, ...]  # the different ones
    has_own_rates: bool  # whether the rates differ between the tables
    # These have an entry for each table.
    first_rows: tuple[int, ...]
    rule_numbers: tuple[int, ...]
    rate_rows: tuple[int, ...]
    # The moments, with None for one that no table keeps.
    means: _Moment | None = None
    squares: _Moment | None = None
    row_squares: _Moment | None = None


def _tables(job: Update) -> _Tables:
    moments, buffer = job.moments, job.moments.buffer
    rules = list(dict.fromkeys(moments.rules))

    def moment(role: str) -> _Moment:
        is_kept = tuple(int(role in rule.roles) for rule in moments.rules)
        return _Moment(moments.extra_depth(role), moments.shifts(role), is_kept)

    return _Tables(
        stripes=buffer.stripes,
        depth=buffer.depth,
        inverse_stride=buffer.inverse_stride,
        rules=tuple(
            _Rule(kernels.RULES[rule.formula], *[role in rule.roles for role in ROLES])
            for rule in rules
        ),
        has_own_rates=len(job.rates) > 1,
        first_rows=buffer.first_rows,
        rule_numbers=tuple(map(rules.index, moments.rules)),
        rate_rows=job.rate_rows,
        **{role: moment(role) for role in moments.layouts},
    )


def update(job: Update) -> dict[str, jax.Array]:
    """Returns the buffer's rows and moments after the step, updated in place."""
    job = job.sorted()
    rows = job.buffer["rows"]
    matrices = [array for array in (*job.buffer.values(), job.gradients) if array.ndim == 2]
    sums = Reduce(
        reductions.SUM,
        readers.ROWS,
        job.gradients,
        job.targets,
        count=len(rows),
        dtype=job.rates.dtype,
        is_sorted=True,
        gather_indices=job.bags,
        weights=job.weights,
        decoded=jax.ShapeDtypeStruct(rows.shape[1:], job.rates.dtype),
        # A thread holds the same columns of every array, so the widest dtype decides how many.
        loads_like=max((array.dtype for array in matrices), key=lambda d: jnp.dtype(d).itemsize),
    )
    store = walk_plans.Store(
        kernels.descend,
        in_place=job.buffer,
        operands=dict(rates=job.rates, seed=job.seed, max_norm=job.max_norm),
        kernel=kernels.update_rows,
        whole_rows=True,  # a row's norm decides whether it is stepped
        options=_tables(job),
        warps=1,  # so that the norm reaches its store without a barrier
        most_unrolled=setting("update.unroll", 4),
    )
    return walk_plans.walk(sums, store)
