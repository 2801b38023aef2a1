"""Says how a bag reads a table of integers or of quantised rows.

A bag decodes to floats only the rows that it reads.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import arguments
from jaxgpuops._core.lazy import Lazy
from jaxgpuops._engines.embeddings.quantized import QuantizedRows, decoded
from jaxgpuops._engines.segments import readers
from jaxgpuops._engines.segments.indexing import take
from jaxgpuops._engines.segments.jobs import Reader, Reduce, Rows
from jaxgpuops.extend import LazyModule

_KERNELS = LazyModule("jaxgpuops._kernels.embeddings.codings")


@dataclasses.dataclass(frozen=True)
class Coding:
    """A way to decode a table's stored rows to floats, in jnp and in Triton."""

    name: str
    decode: Callable[[jax.Array], jax.Array] = dataclasses.field(repr=False)  # row by row
    device_code: Lazy = dataclasses.field(repr=False)
    needs_whole_rows: bool = False

    def gathered(self, table: jax.Array, gather_indices: jax.Array) -> jax.Array:
        """Returns `table[gather_indices]`, decoded."""
        return self.decode(take(table, gather_indices))

    def _rows(self, job: Reduce) -> Rows:
        assert job.gather_indices is not None
        return readers.weighted(
            job, self.gathered(job.values, job.gather_indices).astype(job.row.dtype)
        )

    def for_a_job(self, table: jax.Array, weights: jax.Array | None) -> dict[str, Any]:
        """Returns the fields that make a `Reduce` decode the rows of a `[rows, n]` table."""
        row = jax.eval_shape(self.decode, jax.ShapeDtypeStruct(table.shape[1:], table.dtype))
        dtype = row.dtype if weights is None else jnp.promote_types(row.dtype, weights.dtype)
        reader, type_ = Reader(self._rows, self.device_code), row.update(dtype=dtype)
        return dict(reader=reader, decoded=type_, loads_like=jnp.float16)


def _as_floats(rows: jax.Array) -> jax.Array:
    return arguments.as_real("embedding_bag", rows)


INTEGERS = Coding("integers", _as_floats, _KERNELS.integers)
QUANTIZED = {
    bits: Coding(f"{bits} bits", functools.partial(decoded, bits=bits), code, True)
    for bits, code in ((8, _KERNELS.eight_bits), (4, _KERNELS.four_bits))
}


def stored(op: str, table: Any, weights: Any = None) -> tuple[jax.Array, Coding | None, Any]:
    """Returns a table's stored array, its `Coding`, and the dtype of a bag of its rows.

    The last two are None for a table that needs no decoding.
    """

    def weighted(dtype: Any) -> Any:
        with jax.numpy_dtype_promotion("standard"):  # the caller did not choose `dtype`
            return (
                dtype if weights is None else arguments.promoted(op, np.zeros((), dtype), weights)
            )

    if isinstance(table, QuantizedRows):
        return table.data, QUANTIZED[table.bits], weighted(np.dtype(np.float32))
    table = jnp.asarray(table)
    if not jnp.issubdtype(table.dtype, jnp.integer) or jnp.iinfo(table.dtype).bits < 8:
        table = arguments.as_real(op, table)
        return table if weights is None else arguments.ready_for(op, table, weights), None, None
    return table, INTEGERS, weighted(arguments.promoted(op, table))
