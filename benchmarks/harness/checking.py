"""The programs that compare a workload's results with float64, and with those of another run."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import programs
from benchmarks.store import Row
from benchmarks.workloads import Floats, Workload, graphs, steps
from benchmarks.workloads.spec import WHOLE_STEPS

SHORTEST_ROW, LONGEST_ROW = 16, 1024


class Tolerance(NamedTuple):
    """The most relative error of a whole result, and of any one of its rows."""

    whole: float
    row: float

    def verdict(self, errors: np.ndarray) -> Row:
        """Returns a row's fields, given the two errors of each result."""
        whole, row = errors.T
        found: Row = {"error": float(whole.max()), "row_error": float(row.max())}
        for what, error, limit in (
            ("result", whole, self.whole),
            ("a row of result", row, self.row),
        ):
            if not error.max() <= limit:
                miss = f"{error.max():.2g} of its size, and {limit:g} is allowed"
                found["failure"] = f"{what} {error.argmax()} is off by {miss}"
        return found


TOLERANCES = {
    "float32": Tolerance(1e-4, 1e-3),
    "float16": Tolerance(5e-3, 2e-2),
    "bfloat16": Tolerance(1.5e-2, 8e-2),
}
TF32 = TOLERANCES["float16"]  # a GPU's float32 products round their operands to as many bits
# Where one rounding flips a ReLU, an example's gradient changes by a tenth or more, in any dtype.
NETWORK = Tolerance(3e-2, 0.5)


def tolerance(workload: Workload, lowered_errors: Any) -> Tolerance:
    """Returns that of the narrowest float among a workload's inputs and results."""
    has_product = re.search(r"stablehlo\.(dot_general|convolution)", lowered_errors.as_text())
    if has_product and workload.group in (WHOLE_STEPS, steps.GROUP, graphs.GROUP):
        return NETWORK
    arrays = [*programs.types(workload), *programs.result_types(workload)]
    found = [TOLERANCES.get(a.dtype.name, TOLERANCES["float32"]) for a in arrays]
    return max([*found, TF32] if has_product else found)


def _norms_of_rows(x: jax.Array) -> jax.Array:
    """Returns the norms along the last axis. In a vector, each element is a row.

    A long row counts as several, so that one wrong tile shows. Short rows are joined, since the
    rounding error of a few elements has too long a tail for a useful tolerance.
    """
    length = x.shape[-1] if x.ndim > 1 else 1
    if length < SHORTEST_ROW:
        x, length = x.ravel(), length * -(-SHORTEST_ROW // length)
    x, length = x.reshape(-1, x.shape[-1]), min(length, LONGEST_ROW)
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % length))).reshape(-1, length)
    return jnp.linalg.norm(x, axis=1)


def _errors(got: jax.Array, want: jax.Array, before: jax.Array | None) -> jax.Array:
    """Returns the relative error of a whole result, and that of its worst row.

    A row that is smaller than the mean of the nonzero rows is measured against that mean.

    Args:
      got: Our result.
      want: The right answer, in float64.
      before: For an update in place, the old value. Errors are then relative to the change.
    """
    want = jax.lax.optimization_barrier(want.astype(got.dtype))  # the best that the dtype holds
    if not jnp.issubdtype(got.dtype, jnp.floating):
        return jnp.full(2, (got != want).any(), jnp.float32)
    limits = jnp.finfo(got.dtype)
    got, want = got.astype(jnp.float64), want.astype(jnp.float64)
    size = jnp.where(jnp.isfinite(want), want, 0)
    # Subnormal numbers have few bits in float16, and may be flushed to zero in the other dtypes.
    rounding = max(4 * float(limits.smallest_subnormal), float(jnp.finfo(jnp.float32).tiny))
    if before is not None:  # the new value's last bit can be as large as the change
        size, rounding = size - before, rounding + float(limits.eps) * jnp.abs(size)
    miss = jnp.where(got == want, 0, jnp.maximum(jnp.abs(got - want) - rounding, 0))
    misses, sizes = map(_norms_of_rows, (jnp.where(jnp.isnan(miss), jnp.inf, miss), size))
    typical = jnp.maximum(sizes.sum() / jnp.maximum(jnp.count_nonzero(sizes), 1), 1e-300)
    whole = jnp.linalg.norm(misses) / jnp.maximum(jnp.linalg.norm(sizes), typical)
    return jnp.stack([whole, (misses / jnp.maximum(sizes, typical)).max()]).astype(jnp.float32)


def lower_errors(workload: Workload) -> Any:
    """Returns the program that takes our results and their inputs, and gives each one's errors."""
    reference = programs.both_passes(workload, workload.right_answer)
    is_float = [isinstance(spec, Floats) for spec in programs.specs(workload)]

    def errors(results: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> jax.Array:
        wide = [a.astype(jnp.float64) if f else a for a, f in zip(arrays, is_float)]
        before = wide[: workload.updates] + [None] * (len(results) - workload.updates)
        each = zip(results, reference(*wide), before, strict=True)
        return jnp.stack([_errors(*arrays) for arrays in each])

    results, inputs = programs.output_types(workload), programs.types(workload)
    with jax.enable_x64():
        return jax.jit(errors, keep_unused=True).lower(results, inputs)


def lower_same_bits(workload: Workload) -> Any:
    """Returns the program that takes the results of two runs, and says which are bitwise equal."""

    def bits(x: jax.Array) -> jax.Array:
        return x.view(f"uint{8 * x.dtype.itemsize}")

    def same_bits(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack([(bits(a) == bits(b)).all() for a, b in zip(first, second)])

    results = programs.output_types(workload)
    return jax.jit(same_bits).lower(results, results)
