"""Launches the optimiser step on a buffer of tables as one segment walk.

The walk sums the gradient of each used row, and its store applies the optimiser to that row.
"""

import jax
import jax.numpy as jnp

from jaxgpuops._engines.segments import readers, reductions, walk_plans
from jaxgpuops._engines.segments.jobs import Reduce
from jaxgpuops._kernels.tables import update as kernels
from jaxgpuops._ops.tables.reference import Update
from jaxgpuops.extend import setting


def update(job: Update) -> dict[str, jax.Array]:
    """Returns the buffer's rows and moments after the step, updated in place."""
    job = job.sorted()
    rows, is_rowwise = job.buffer["rows"], job.rule.is_rowwise
    names = {name: name for name in job.buffer} | ({"squares": "row_squares"} if is_rowwise else {})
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
        in_place={names[name]: array for name, array in job.buffer.items()},
        operands=dict(rates=job.rates, seed=job.seed),
        kernel=kernels.update_rows,
        whole_rows=is_rowwise,
        options=kernels.RULES[job.rule.formula],
        warps=1,  # so that a row-wise moment reaches its store without a barrier
        most_unrolled=setting("update.unroll", 4),
    )
    updated = walk_plans.walk(sums, store)
    return {name: updated[names[name]] for name in job.buffer}
