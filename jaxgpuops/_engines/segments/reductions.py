"""The segment reductions: sum, mean, maximum, minimum, argmax, logsumexp and product.

Each is one `Reduction` record, with its jnp code, its merge across devices and its Triton code. A
reduction gives each segment a value, and a second array, the aux, that its result or its gradient
needs. The comment above each record says what the two hold.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import invalid_value, is_float, lowest
from jaxgpuops._core.numerics import below, shift
from jaxgpuops._engines.segments import cancelling, spreads
from jaxgpuops._engines.segments.indexing import scatter, take, total
from jaxgpuops._engines.segments.jobs import Finish, Over, Reduce, Reduction, Rows, State
from jaxgpuops.extend import LazyModule

type Pair = tuple[jax.Array, Any]  # a value and its aux

_KERNELS = LazyModule("jaxgpuops._kernels.segments.reductions")
_NOWHERE = 2**31 - 1  # a position after every row


def _sum(rows: Rows, count: int) -> Pair:
    second = None if rows.aux is None else total(rows.aux, rows.ids, count)
    return total(rows.values, rows.ids, count), second


def _merge_sums(job: Reduce, state: State, over: Over) -> Pair:
    second = lax.psum(state.aux, over) if job.keeps_aux else None
    return lax.psum(state.value, over), second


def _averaged(state: State) -> State:
    return state._replace(value=state.value / jnp.maximum(state.count, 1).astype(state.value.dtype))


# The value is the sum of the rows, and the aux the sum of the reader's aux.
SUM = Reduction(lambda _: 0, _sum, _merge_sums, _KERNELS.SUM, spreads.COPY, is_a_sum=True)
MEAN = SUM._replace(finish=Finish(_averaged, _KERNELS.averaged))


def _highest(dtype: Any) -> Any:
    return math.inf if is_float(dtype) else int(jnp.iinfo(dtype).max)


def _ties(is_tied: jax.Array, ids: jax.Array, count: int, dtype: Any) -> jax.Array:
    return total(is_tied.astype(jnp.int32), ids, count).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _best(method: str, identity: Any, count: int, values: jax.Array, ids: jax.Array) -> jax.Array:
    """A maximum or minimum whose derivative is shared evenly by the rows that tie for it."""
    return scatter(method, identity, values, ids, count)


@_best.defjvp
def _best_jvp(method: str, identity: Any, count: int, primals: Any, moves: Any) -> Any:
    values, ids = primals
    best = _best(method, identity, count, values, ids)
    is_tied = values == take(best, ids)
    slopes = total(jnp.where(is_tied, moves[0], 0), ids, count)
    return best, slopes / jnp.maximum(_ties(is_tied, ids, count, values.dtype), 1)


def _best_of_devices(collective: Callable[..., Any], values: jax.Array, over: Over) -> jax.Array:
    has_nan = lax.pmax(jnp.isnan(values).astype(jnp.int32), over) > 0  # a collective may drop NaN
    invalid = jnp.full_like(values, invalid_value(values.dtype))
    return jnp.where(has_nan, invalid, collective(values, over))


def _extreme(method: str, identity: Any, collective: Any, device_code: Any) -> Reduction:
    def reference(rows: Rows, count: int) -> Pair:
        values, ids = rows.values, rows.ids
        best = _best(method, identity(values.dtype), count, values, ids)
        return best, _ties(values == take(best, ids), ids, count, values.dtype)

    def merge(job: Reduce, state: State, over: Over) -> Pair:
        best = _best_of_devices(collective, state.value, over)
        if not job.keeps_aux:
            return best, None
        return best, lax.psum(jnp.where(state.value == best, state.aux, 0), over)

    return Reduction(identity, reference, merge, device_code, spreads.TO_THE_MAXIMA)


def _zero_if_empty(state: State) -> State:
    return state._replace(value=jnp.where(state.count == 0, 0, state.value))


# The value is the extreme, and the aux the number of rows that tie for it.
MAX = _extreme("max", lowest, lax.pmax, _KERNELS.MAX)
MIN = _extreme("min", _highest, lax.pmin, _KERNELS.MIN)
MAX_OR_ZERO = MAX._replace(finish=Finish(_zero_if_empty, _KERNELS.zero_if_empty))
MIN_OR_ZERO = MIN._replace(finish=MAX_OR_ZERO.finish)


def segment_maxima(rows: Rows, count: int) -> jax.Array:
    """Returns each segment's maximum, as a constant for derivatives."""
    values = lax.stop_gradient(rows.values)
    return scatter("max", lowest(values.dtype), values, rows.ids, count)


def _argmax(rows: Rows, count: int) -> Pair:
    values, best = rows.values, segment_maxima(rows, count)
    position = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    leads = (values == take(best, rows.ids)) | (values != values)
    first = scatter("min", _NOWHERE, jnp.where(leads, position, _NOWHERE), rows.ids, count)
    return best, jnp.where(first == _NOWHERE, -1, first)


def _merge_argmaxes(job: Reduce, state: State, over: Over) -> Pair:
    own_maxima, own_first = state.value, state.aux
    maxima = _best_of_devices(lax.pmax, own_maxima, over)
    leads = ((own_maxima == maxima) | (own_maxima != own_maxima)) & (own_first >= 0)
    position = lax.axis_index(over) * job.ids.shape[0] + own_first
    otherwise = jnp.where(own_first < -1, own_first, _NOWHERE)  # a bad segment stays so
    first = lax.pmin(jnp.where(leads, position, otherwise), over)
    return maxima, jnp.where(first == _NOWHERE, -1, first)


# The value is the maximum, and the aux the first row that holds it.
ARGMAX = Reduction(
    lowest,
    _argmax,
    _merge_argmaxes,
    _KERNELS.ARGMAX,
    gradient=None,
    needs_aux=True,
    has_positions=True,
)


def exponentials(rows: Rows, best: jax.Array) -> jax.Array:
    """Returns `exp(row - best[id])` for each row, where `best` holds the segments' maxima."""
    return cancelling.exp(below(rows.values, take(shift(best), rows.ids)))


def _logsumexp(rows: Rows, count: int) -> Pair:
    best = segment_maxima(rows, count)
    return best, total(exponentials(rows, best), rows.ids, count)


def _merge_logsumexps(_job: Reduce, state: State, over: Over) -> Pair:
    maxima = _best_of_devices(lax.pmax, state.value, over)
    return maxima, lax.psum(state.aux * jnp.exp(state.value - shift(maxima)), over)


# The value is the maximum, and the aux `sum(exp(rows - shift(maximum)))`.
LOGSUMEXP = Reduction(
    lowest,
    _logsumexp,
    _merge_logsumexps,
    _KERNELS.LOGSUMEXP,
    spreads.BY_SHARES,
    needs_aux=True,
)


def _product(rows: Rows, count: int) -> Pair:
    values = lax.stop_gradient(rows.values)
    nonzeros = scatter("multiply", 1, jnp.where(values == 0, 1, values), rows.ids, count)
    return nonzeros, _ties(values == 0, rows.ids, count, values.dtype)


def _merge_products(_job: Reduce, state: State, over: Over) -> Pair:
    return lax.all_gather(state.value, over).prod(0), lax.psum(state.aux, over)


# The value is the product of the rows that are not 0, and the aux the number of rows that are 0.
PRODUCT = Reduction(
    lambda _: 1,
    _product,
    _merge_products,
    _KERNELS.PRODUCT,
    gradient=None,
    needs_aux=True,
)
