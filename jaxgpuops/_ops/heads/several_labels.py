"""The log-probabilities of several labels in each row, such as a teacher's stored top k.

The row kernel does all the work that spans the classes, as for a row without a label. What is left
concerns only each row's k picked logits, and is jnp code on `[rows, k]`. Every `job` here is one of
`TOKENS`, and `labels` count from the first class that this device holds.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import numerics
from jaxgpuops._core.numerics import chain, times
from jaxgpuops._engines.cross_entropy.formulas import capped
from jaxgpuops._engines.rows import reference
from jaxgpuops._engines.rows.jobs import Job, Stats
from jaxgpuops._ops.heads import formulas


def _picked(array: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, labels, -1, mode="clip")


def _at_labels(job: Job, labels: jax.Array) -> Job:
    """Returns a job whose rows are the labels' logits. It masks those that this device lacks."""
    return job.but(x=_picked(job.x, labels), where=job.has_column(labels))


def _tangent(value: jax.Array, job: Job, stats: Stats, tangents: Job) -> jax.Array:
    """Returns the tangent of the labels' scaled logits, less that of their row's logsumexp."""
    assert job.labels is not None
    picked = _at_labels(job, job.labels)
    own = chain(_picked(tangents.x, job.labels), formulas.by_x(picked, jnp.ones_like(picked.x)))
    own += chain(tangents.number(0), picked.masked(capped(picked, picked.x)))
    whole = job.but(labels=jnp.full_like(job.labels, -1, shape=job.x.shape[:1]))
    return own - job.along(formulas.token_tangent("logsumexp", value, whole, stats, tangents))


def log_probs(job: Job, stats: Stats, labels: jax.Array) -> jax.Array:
    """Returns the log-probability of each of the `labels`, which are `[rows, k]`."""
    picked = _at_labels(job, labels)
    logits = picked.masked(capped(picked, picked.x) * job.number(0))
    if job.split_over:
        logits = lax.psum(logits, job.split_over)
    # The kernel's tanh may round otherwise than XLA's, and must not make a probability exceed 1.
    shifted = jnp.minimum(numerics.shifted(logits, job.along(stats.row_max)), 0)
    value = shifted - job.along(jnp.log1p(stats.defined_sumexp_minus_one))
    return reference.with_tangent(_tangent, value, job.but(labels=labels), stats)


class Picks(NamedTuple):
    """Each row's distinct labels on this device, with their logits and cotangents; all `[rows, k]`.

    The other slots have columns past the row's end, all different, so that a scatter drops them.
    """

    columns: jax.Array
    logits: jax.Array
    cotangents: jax.Array  # of a label that a row repeats, their sum

    @classmethod
    def of(cls, job: Job, labels: jax.Array, cotangents: jax.Array) -> "Picks":
        """Sorts each row's labels, and adds up the cotangents of equal ones in a fixed order."""

        def add_if_equal(left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
            return right[0], jnp.where(left[0] == right[0], left[1] + right[1], right[1])

        runs = lax.sort((labels, cotangents), num_keys=1)
        labels, sums = runs[0], lax.associative_scan(add_if_equal, runs, axis=1)[1]
        slots = lax.broadcasted_iota(jnp.int32, labels.shape, 1)
        ends_a_run = (labels != jnp.roll(labels, -1, 1)) | (slots == labels.shape[1] - 1)
        columns = jnp.where(ends_a_run & job.has_column(labels), labels, job.x.shape[-1] + slots)
        return cls(columns, _picked(job.x, columns), sums)

    def _job(self, job: Job) -> Job:
        return job.but(x=self.logits, where=job.has_column(self.columns))

    def written_into(self, gradient: jax.Array, job: Job, stats: Stats) -> jax.Array:
        """Returns the logits' gradient, from the one that `job` emitted without any label.

        The labels' entries are computed anew. Adding to the emitted ones would leave only their
        rounding error where a student agrees with its teacher.
        """
        assert job.row_numbers is not None
        of_the_others = self._job(job).but(row_numbers=job.row_numbers.at[:, 1].set(0))
        sumexp_minus_one = job.along(stats.defined_sumexp_minus_one)
        terms = jnp.exp(formulas.shifted_logits(of_the_others, stats.row_max))
        # This is `cotangent - total_cotangent * softmax`, accurate where one class dominates.
        excess = self.cotangents - times(job.number(1), terms)
        own = times(excess + times(self.cotangents, sumexp_minus_one), 1 / (1 + sumexp_minus_one))
        scaled = own + formulas.scaled_cotangent(of_the_others, stats)
        values = formulas.gradient_of_x(of_the_others, scaled).astype(gradient.dtype)
        rows = lax.broadcasted_iota(jnp.int32, self.columns.shape, 0)
        return gradient.at[rows, self.columns].set(values, mode="drop", unique_indices=True)

    def scale_gradient(self, job: Job) -> jax.Array:
        """Returns what the labels' own logits add to each row's gradient of the scale."""
        return formulas.summed(self._job(job), times(self.cotangents, capped(job, self.logits)))
