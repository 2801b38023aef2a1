"""Segment products on a CPU, which take one scatter unless a factor is 0, infinite or NaN."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide, widen
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines.branching import in_any_example
from jaxgpuops._engines.segments import products, readers
from jaxgpuops._engines.segments.cpu import chunks
from jaxgpuops._engines.segments.indexing import take, updated
from jaxgpuops._engines.segments.jobs import ProductGradient, Reduce, State


def _scattered(method: str, table: jax.Array, ids: jax.Array, x: jax.Array, term: Any) -> jax.Array:
    """Returns `table.at[ids].method(term(x))`, without storing all the terms."""

    def step(table: jax.Array, chunk: chunks.Arrays, _first: Any) -> jax.Array:
        return updated(method, table, chunk["ids"], term(widen(chunk["x"])).astype(table.dtype))

    return chunks.loop(step, table, dict(ids=ids, x=x), chunks.size(len(x), x.shape[1], 2**14))


def reduce(job: Reduce) -> State:
    """Returns each segment's product of the `values` that are not 0, and its zeros as the aux."""
    ones, ids, x = jnp.ones(job.shape, wide(job.row.dtype)), job.ids, job.values
    plain = _scattered("multiply", ones, ids, x, lambda x: x)

    def with_zeros_apart() -> State:
        nonzeros = _scattered("multiply", ones, ids, x, lambda x: jnp.where(x == 0, 1, x))
        return State(nonzeros, _scattered("add", 0 * ones, ids, x, lambda x: x == 0))

    def with_one_zero() -> State:  # for all of a segment's, or for an underflow
        return State(jnp.where(plain == 0, 1, plain), (plain == 0).astype(plain.dtype))

    # The plain product is only wrong where a 0 has met an infinity, which gives NaN.
    return lax.cond(in_any_example(jnp.isnan(plain)), with_zeros_apart, with_one_zero)


def gradient(job: ProductGradient) -> jax.Array:
    """Returns each row's gradient: its segment's cotangent times the product of the other rows.

    That product is the whole one over the row. The whole one is taken in float64, where it does not
    over- or underflow unless the quotient does so in float32.
    """

    def chained(others: jax.Array) -> jax.Array:
        return chain(readers.gathered(job.cotangent, job.ids), others).astype(job.dtype)

    def by_loops() -> jax.Array:
        return chained(products.others_by_loops(widen(job.x), job.ids, len(job.cotangent)))

    def nan_unless_divisor(x: jax.Array) -> jax.Array:
        return jnp.where((x == 0) | jnp.isinf(x), jnp.nan, x)

    def by_division() -> jax.Array:
        with jax.enable_x64():
            others = (take(whole, job.ids) / job.x.astype(jnp.float64)).astype(jnp.float32)
        return chained(others)

    if wide(job.x.dtype) != jnp.float32:
        return by_loops()
    with jax.enable_x64():
        ones = jnp.ones(job.cotangent.shape, jnp.float64)
        whole = _scattered("multiply", ones, job.ids, job.x, nan_unless_divisor)
        has_nan = in_any_example(jnp.isnan(whole))
    return lax.cond(has_nan, by_loops, by_division)
