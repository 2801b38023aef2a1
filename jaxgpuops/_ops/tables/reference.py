"""Applies one optimiser step, in jnp, to the rows of a buffer of tables that a batch uses.

A use is one id of the batch. A row's gradient is the sum of `weights * gradients[bags]` over its
uses. The uses are sorted and taken in chunks. If the average row has `_MANY_USES` or more, all the
rows' gradients are summed at once instead.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines.segments import JNP, readers, reductions, rounding
from jaxgpuops._engines.segments.indexing import scatter, take, total, updated
from jaxgpuops._engines.segments.jobs import DROPPED, Reduce
from jaxgpuops._engines.segments.orders import kept
from jaxgpuops._engines.segments.sorting import permuted, sort, sort_by
from jaxgpuops._engines.update_rules import Rule
from jaxgpuops._kernels.tables.formulas import Rates, descended
from jaxgpuops._ops.tables.moments import Moments
from jaxgpuops.extend import setting

_MOST_USES = 512  # the most uses that are added one by one
_MANY_USES = 2  # from this many uses of the average row on, every row is summed
_CHUNK = 2**16  # the elements of the rows that a CPU works on at a time, which stay in its cache


class Update(NamedTuple):
    """The job of one optimiser step on one device's part of a buffer."""

    buffer: dict[str, jax.Array]  # "rows", and the moments by role
    first_row: jax.Array  # of `buffer`, among `all_rows`
    targets: jax.Array  # the row of each use. One outside the buffer is dropped.
    bags: jax.Array  # each use's row of `gradients`
    weights: jax.Array | None
    gradients: jax.Array
    rates: jax.Array  # a row of `Rates` for each different optimiser
    seed: jax.Array
    max_norm: jax.Array | None
    moments: Moments
    rate_rows: tuple[int, ...]  # each table's row of `rates`

    @property
    def all_rows(self) -> int:
        """The number of the buffer's rows, with those of the other devices."""
        return self.moments.buffer.height

    def by_table(self, rows: jax.Array, values: Sequence[Any], dtype: Any = jnp.int32) -> jax.Array:
        """Gives each of this device's `rows` the value of its table."""
        return self.moments.buffer.by_table(self.first_row + rows, values, dtype)

    def sorted(self) -> "Update":
        """Returns the job with its uses sorted by row."""
        if self.weights is None:  # the sort carries the bags, which saves a gather
            targets, bags = sort_by(self.targets, self.bags)
            return self._replace(targets=targets, bags=bags)
        targets, order, _ = sort(self.targets)
        bags, weights = permuted(self.bags, order), permuted(self.weights, order)
        return self._replace(targets=targets, bags=bags, weights=weights)


def _clipped(gradient: jax.Array, max_norm: jax.Array) -> jax.Array:
    """Scales down each row whose norm is above `max_norm`."""
    squares = jnp.square(gradient).sum(1, keepdims=True)
    is_long = squares > jnp.square(max_norm)
    limit, squares = jnp.where(is_long, max_norm, 1), jnp.where(is_long, squares, 1)
    return gradient * (limit / jnp.sqrt(squares))


def _by_rule(job: Update, rule: Rule, buffer: Any, ids: jax.Array, gradient: jax.Array) -> Any:
    """Returns the buffer after a step of one kind of optimiser, on those `ids` that have it."""
    moments, count = job.moments, ids.shape[0]
    ids = jnp.where(job.by_table(ids, [own == rule for own in moments.rules], bool), ids, DROPPED)
    places = {"rows": ids}
    for role in rule.roles:
        moved = ids // moments.buffer.depth * moments.extra_depth(role)
        moved += job.by_table(ids, moments.shifts(role))
        places[role] = jnp.where(ids >= 0, ids + moved, DROPPED)
    rates = Rates(*job.rates[0])
    if len(job.rates) > 1:
        own = take(job.rates, job.by_table(ids, job.rate_rows))
        rates = Rates(*own.T[..., None])
    before = {k: widen(take(buffer[k], at)).reshape(count, -1) for k, at in places.items()}
    gradient = jnp.where(ids[:, None] >= 0, gradient, 1)  # a root of 0 has no derivative
    direction, factor, after = rule.apply(gradient, before, rates)
    rows = descended(before["rows"], direction, factor, rates)
    after["rows"] = rounding.rounded(rows, buffer["rows"].dtype, job.seed, ids)
    return buffer | {
        k: updated("set", buffer[k], at, after[k].reshape(count, *buffer[k].shape[1:]))
        for k, at in places.items()
    }


def _stepped(job: Update, buffer: Any, ids: jax.Array, gradient: jax.Array) -> Any:
    """Returns the buffer after a step on rows that are all different.

    A row is left out if the square of its gradient's norm is not finite.
    """
    ids = jnp.where(jnp.isfinite(jnp.square(gradient).sum(1)), ids, DROPPED)
    if job.max_norm is not None:
        gradient = _clipped(jnp.where(ids[:, None] >= 0, gradient, 0), job.max_norm)
    for rule in dict.fromkeys(job.moments.rules):
        buffer = _by_rule(job, rule, buffer, ids, gradient)
    return buffer


def _compensated(partial: jax.Array, lost: jax.Array, term: jax.Array) -> tuple[Any, Any]:
    """A step of Kahan's summation: the new sum, and what its rounding has lost."""
    term += lost
    result = partial + term
    return result, lax.stop_gradient(jnp.where(jnp.isfinite(result), term - (result - partial), 0))


def _in_chunks(job: Update, size: Any) -> dict[str, jax.Array]:
    """Steps through `size` sorted uses at a time. A row's unfinished sum goes to the next chunk."""
    held, width = job.buffer["rows"].shape
    targets = kept(job.targets, held)
    ends = targets != jnp.append(targets[1:], DROPPED - 1)

    def chunked(array: jax.Array, padding: Any) -> jax.Array:
        return jnp.pad(array, (0, -array.size % size), constant_values=padding).reshape(-1, size)

    def take_chunk(carry: Any, chunk: Any) -> tuple[Any, None]:
        (buffer, begun, lost), (ids, goes_on, slots, bags, weights) = carry, chunk
        terms = take(job.gradients, bags).astype(begun.dtype)
        if weights is not None:
            terms = chain(weights[:, None], terms)
        if jax.export.is_symbolic_dim(size) or size > _MOST_USES:
            sums = total(terms, slots, size)
        else:
            sums = scatter("add", 0, terms, slots, size)
        first, lost = _compensated(begun, lost, sums[0])
        sums = sums.at[0].set(first)
        handed = (
            jnp.where(goes_on, take(sums, slots[-1]), 0),
            jnp.where(goes_on & (slots[-1] == 0), lost, 0),
        )
        return (_stepped(job, buffer, ids, sums), *handed), None

    # A chunk's runs have one slot each. `ids` has the rows of those that end in it.
    targets, ends = chunked(targets, DROPPED), chunked(ends, True)
    slots = jnp.where(targets >= 0, jnp.cumsum(ends, 1, jnp.int32) - ends, DROPPED)
    listed = jax.vmap(lambda rows, places: scatter("set", DROPPED, rows, places, size))
    ids = listed(targets, jnp.where(ends, slots, DROPPED))
    goes_on = (slots[:, -1] >= 0) & ~ends[:, -1]
    weights = None if job.weights is None else chunked(job.weights, 0)
    chunks = ids, goes_on, slots, chunked(job.bags, DROPPED), weights
    zeros = jnp.zeros(width, job.rates.dtype)
    return lax.scan(take_chunk, (job.buffer, zeros, zeros), chunks)[0][0]


def _on_every_row(job: Update) -> dict[str, jax.Array]:
    """Sums the gradient of every row, which needs no sort, and steps the rows that are used.

    Every device adds up all the rows, so that no sum depends on the mesh.
    """
    held = len(job.buffer["rows"])
    sums = Reduce(
        reductions.SUM,
        readers.ROWS,
        job.gradients,
        kept(job.first_row + job.targets, job.all_rows),
        job.all_rows,
        job.rates.dtype,
        gather_indices=job.bags,
        weights=job.weights,
        wants_count=True,
    )
    whole = JNP.reduce(sums)
    gradient, uses = (
        lax.dynamic_slice_in_dim(array, job.first_row, held) for array in (whole.value, whole.count)
    )
    ids = jnp.where(uses[:, 0] > 0, lax.iota(jnp.int32, held), DROPPED)
    return _stepped(job, job.buffer, ids, gradient)


def update(job: Update) -> dict[str, jax.Array]:
    """Returns the buffer's rows and moments after the step."""
    uses, width = job.targets.size, job.gradients.shape[1]
    if not jax.export.is_symbolic_dim(uses) and (uses == 0 or job.gradients.size == 0):
        return job.buffer
    if not jax.export.is_symbolic_dim(uses) and uses >= _MANY_USES * job.all_rows:
        return _on_every_row(job)
    job = job.sorted()
    size = setting("update.chunk", min(max(_CHUNK // width, 16), _MOST_USES))
    if jax.export.is_symbolic_dim(uses) or uses <= size:
        return _in_chunks(job, uses)
    return lax.platform_dependent(
        cpu=functools.partial(_in_chunks, job, size),
        default=functools.partial(_in_chunks, job, uses),
    )
