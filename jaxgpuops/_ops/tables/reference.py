"""A collection's update in jnp: it sums each used row's gradient, and steps that row once.

A use is one id of the batch. It adds its bag's gradient, times its weight, to its row's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines.segments import rounding
from jaxgpuops._engines.segments.indexing import scatter, take, total, updated
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._engines.segments.orders import kept
from jaxgpuops._engines.segments.sorting import permuted, sort, sort_by
from jaxgpuops._engines.update_rules import Rule
from jaxgpuops._kernels.tables.formulas import Rates, descended
from jaxgpuops._ops.tables.moments import Moments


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


def stepped(job: Update, buffer: Any, ids: jax.Array, gradient: jax.Array) -> Any:
    """Returns the buffer after a step on rows that are all different.

    A row is left out if the square of its gradient's norm is not finite.
    """
    ids = jnp.where(jnp.isfinite(jnp.square(gradient).sum(1)), ids, DROPPED)
    if job.max_norm is not None:
        gradient = _clipped(jnp.where(ids[:, None] >= 0, gradient, 0), job.max_norm)
    for rule in dict.fromkeys(job.moments.rules):
        buffer = _by_rule(job, rule, buffer, ids, gradient)
    return buffer


def terms_of(job: Update, bags: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Returns what each of some uses adds to its row's gradient, in float32 or wider."""
    terms = take(job.gradients, bags, job.rates.dtype)
    return terms if weights is None else chain(weights[:, None], terms)


def update(job: Update) -> dict[str, jax.Array]:
    """Returns the buffer's rows and moments after the step."""
    if 0 in (job.targets.size, job.gradients.size):
        return job.buffer
    job = job.sorted()
    targets, uses = kept(job.targets, job.buffer["rows"].shape[0]), job.targets.size
    # The uses of a row are neighbours now. Each such run gets a slot for its sum.
    is_last = targets != jnp.append(targets[1:], DROPPED - 1)
    slots = jnp.where(targets >= 0, jnp.cumsum(is_last, dtype=jnp.int32) - is_last, DROPPED)
    ids = scatter("set", DROPPED, targets, jnp.where(is_last, slots, DROPPED), uses)
    return stepped(job, job.buffer, ids, total(terms_of(job, job.bags, job.weights), slots, uses))
