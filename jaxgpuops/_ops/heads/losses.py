"""One function for each head, which turns a chunk's logits into its losses and their gradients.

A chunk is some of the rows, and `chunks.py` does the matrix products around these functions.
Each returns, by name, the rows' `"unweighted"` losses, statistics such as their entropy, and the
gradient of each wanted array, `"logits"` among them. A gradient that it leaves out is 0.
If it returns a `"loss_scale"`, the logits' gradient has been multiplied by that.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import wide
from jaxgpuops._core.numerics import times
from jaxgpuops._engines.cross_entropy import formulas as cross_entropy_formulas
from jaxgpuops._engines.rows import Backend
from jaxgpuops._engines.rows.jobs import Job, RowFormula, Stats
from jaxgpuops._engines.rows.shards import Columns
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._ops.heads import formulas, several_labels
from jaxgpuops._ops.heads.formulas import DIFFERENTIABLE_STATS
from jaxgpuops._ops.heads.tokens import TokenStats, over_trailing_axes

type Arrays = dict[str, Any]


def cotangent_of(name: str) -> str:
    """Returns the key in `Chunk.arrays` of a statistic's cotangent."""
    return f"{name}_cotangent"


def loss_scale(cotangents: Sequence[jax.Array], exponent: int) -> jax.Array:
    """The power of two that brings the largest finite cotangent to about `2**exponent`.

    It keeps a gradient that is rounded to float16 from underflowing or overflowing.
    """
    sizes = jnp.abs(lax.stop_gradient(jnp.stack(cotangents)))
    largest = jnp.max(sizes, initial=0, where=jnp.isfinite(sizes))
    return jnp.ldexp(jnp.float32(1), exponent - jnp.frexp(largest)[1].clip(-100))


def row_sizes(cotangents: Sequence[jax.Array], rank: int) -> list[jax.Array]:
    """Returns each cotangent's magnitude in each row, summed over a row's several labels.

    The first `rank` axes number the rows.
    """
    return [jnp.abs(cotangent).sum(range(rank, cotangent.ndim)) for cotangent in cotangents]


class Chunk(NamedTuple):
    """What a head's function gets for one chunk of rows."""

    backend: Backend
    columns: Columns
    # The op's arguments, cut to the chunk's rows; `logits`; `counts`, which is false for a row
    # that only fills the chunk; and the cotangents of the losses (`factors`) and the statistics,
    # where they have any.
    arrays: Arrays
    wanted: Set[str]
    options: Mapping[str, Any]  # the op's

    def job(self, formula: RowFormula, x: jax.Array, *numbers: Any, **fields: Any) -> Job:
        """A job that emits in the products' dtype. `numbers` are scalars, or one for each row."""
        if numbers:
            each = [jnp.broadcast_to(n, x.shape[:1]).astype(wide(x.dtype)) for n in numbers]
            fields["row_numbers"] = jnp.stack(each, -1)
        dtype = self.arrays["x"].dtype
        job = Job(x, formula, -1, options=self.options["options"], result_dtype=dtype, **fields)
        return self.columns.of_job(job)

    def emitted(self, job: Job, stats: Stats | None, *readers: str) -> tuple[Stats, Any]:
        """Returns the job's statistics, and the logits' gradient if that is wanted.

        The gradient overwrites the logits if it has their dtype, unless one of `readers` is wanted,
        whose gradients read the logits.
        """
        overwrites = job.x.dtype == job.result_dtype and self.wanted.isdisjoint(readers)
        return self.backend.sweep(job.but(overwrites=overwrites), stats, "logits" in self.wanted)


def _token_job(chunk: Chunk, formula: RowFormula, *cotangents: Any) -> Job:
    """A job of `TOKENS`. Where a row has several labels, the job has none that selects a class."""
    logits, scale = chunk.arrays["logits"], chunk.arrays.get("scale", 1)
    scales = jnp.broadcast_to(scale, logits.shape[:1]).astype(wide(logits.dtype))
    labels = chunk.arrays["labels"]
    if labels.ndim > 1:
        labels = jnp.full_like(labels, -1, shape=logits.shape[:1])
    return chunk.job(formula, logits, scale, *cotangents, labels=labels, label_weights=scales)


def _statistics(chunk: Chunk, predicts: bool) -> tuple[Stats, Arrays]:
    job = _token_job(chunk, formulas.PREDICTED_TOKENS if predicts else formulas.TOKENS)
    stats, _ = chunk.backend.sweep(job, emits=False)
    found = formulas.token_stats(job, stats)
    if (labels := chunk.arrays["labels"]).ndim > 1:
        found["log_prob"] = several_labels.log_probs(job, stats, labels - chunk.columns.first)
    return stats, found


def _through_statistics(chunk: Chunk, stats: Stats | None, own: Arrays) -> Arrays:
    """The gradients from the statistics' cotangents: the caller's, plus a loss's `own`."""
    names = DIFFERENTIABLE_STATS
    if not own and not any(cotangent_of(name) in chunk.arrays for name in names):
        return {}
    cotangents = [own.get(name, 0) + chunk.arrays.get(cotangent_of(name), 0) for name in names]
    found = {}
    if own and chunk.arrays["x"].dtype == jnp.float16:  # only now is the size of the slopes known
        found["loss_scale"] = loss_scale(row_sizes(cotangents, 1), 4)
        cotangents = [cotangent * found["loss_scale"] for cotangent in cotangents]
    if jnp.ndim(cotangents[0]) > 1:
        found |= _through_several_labels(chunk, stats, *cotangents)
    else:
        job = _token_job(chunk, formulas.TOKENS, *cotangents)
        stats, found["logits"] = chunk.emitted(job, stats, "scale")
        if "scale" in chunk.wanted:
            found["scale"] = formulas.token_scale_gradient(job, stats)
    if "scale" in found:
        found["scale"] = found["scale"].sum() / found.get("loss_scale", 1)
    return found


def _through_several_labels(
    chunk: Chunk, stats: Stats | None, of_labels: jax.Array, *others: Any
) -> Arrays:
    """The gradients of the logits and of each row's scale, where `log_prob` is `[rows, k]`."""
    job = _token_job(chunk, formulas.TOKENS, of_labels.sum(-1), *others)
    picks = several_labels.Picks.of(job, chunk.arrays["labels"] - chunk.columns.first, of_labels)
    # The logits must be read before they are overwritten, or XLA would copy them.
    logits, picks = lax.optimization_barrier((job.x, picks))
    stats, gradient = chunk.emitted(job.but(x=logits), stats, "scale")
    found = {}
    if gradient is not None:
        found["logits"] = picks.written_into(gradient, job, stats)
    if "scale" in chunk.wanted:
        found["scale"] = formulas.token_scale_gradient(job, stats) + picks.scale_gradient(job)
    return found


def log_probs(chunk: Chunk) -> Arrays:
    """Returns the tokens' statistics if any is wanted, and the gradients from their cotangents."""
    if chunk.wanted.isdisjoint(TokenStats._fields):
        return _through_statistics(chunk, None, {})
    stats, found = _statistics(chunk, predicts="prediction" in chunk.wanted)
    return found | _through_statistics(chunk, stats, {})


def cross_entropy(chunk: Chunk) -> Arrays:
    """Returns the chunk's cross-entropies and gradients, and the statistics if any is wanted."""
    arrays, found = chunk.arrays, log_probs(chunk)
    if "factors" not in arrays:
        return found
    logits = arrays["logits"]
    if found:  # the logits must be read before they are overwritten, or XLA would copy them
        logits, found = lax.optimization_barrier((logits, found))
    job = chunk.job(
        cross_entropy_formulas.CROSS_ENTROPY,
        logits,
        *[arrays["z_loss"]] if "z_loss" in arrays else [],
        column_weights=arrays.get("class_weights"),
        labels=arrays["labels"],
        label_weights=arrays["shares"],
        row_factors=arrays["factors"],
    )
    job = cross_entropy_formulas.shielded(chunk.backend, job)
    stats, gradient = chunk.emitted(job, None, "shares", "class_weights")
    if not chunk.wanted.isdisjoint({"shares", "class_weights"}):
        found |= cross_entropy_formulas.weight_gradients(job, stats)
    if "z_loss" in chunk.wanted:
        found["z_loss"] = times(arrays["factors"], jnp.square(stats.logsumexp)).sum()
    if found.get("logits") is not None:
        gradient += found["logits"]
    unweighted = cross_entropy_formulas.unweighted_loss(job, stats)
    return found | {"unweighted": unweighted, "logits": gradient}


def token_loss(chunk: Chunk) -> Arrays:
    """Returns the user's loss of each token, the statistics, and the gradients through both."""
    arrays, loss = chunk.arrays, chunk.options["loss"]
    if "factors" not in arrays:
        return log_probs(chunk)
    stats, found = _statistics(chunk, predicts=True)
    factors = arrays["factors"]
    given = found | {name: arrays[name] for name in (*loss.extras, *loss.constants)}

    def of_rows(counts: jax.Array, values: Arrays) -> jax.Array:
        if arrays["labels"].ndim > 1:  # a row that counts may have labels that are ignored
            values = values | {
                "log_prob": jnp.where(arrays["labels"] == DROPPED, 0, values["log_prob"])
            }
        return loss.of_chunk(values, counts)

    # A row of weight 0 stays for that weight's gradient, unless its loss is not finite.
    is_finite = jnp.isfinite(of_rows(arrays["counts"], lax.stop_gradient(given)))
    counts = arrays["counts"] & (is_finite | (factors != 0))

    def losses(moving: Arrays) -> jax.Array:
        return of_rows(counts, given | moving)

    own = [name for name in (*loss.extras, *loss.constants) if name in chunk.wanted]
    if not own and chunk.wanted.isdisjoint({"logits", "scale"}):
        return found | {"unweighted": losses({})}
    unweighted, pullback = jax.vjp(losses, {n: given[n] for n in (*DIFFERENTIABLE_STATS, *own)})
    [slopes] = pullback(factors)
    for name in slopes.keys() - set(loss.constants):
        is_void = over_trailing_axes(factors == 0, slopes[name]) & jnp.isnan(slopes[name])
        slopes[name] = jnp.where(is_void, 0, slopes[name])
    found |= {"unweighted": unweighted} | {name: slopes[name] for name in own}
    return found | _through_statistics(chunk, stats, slopes)


def kl_divergence(chunk: Chunk) -> Arrays:
    """Returns each row's divergence from the teacher, and the student's and scale's gradients."""
    student, teacher = chunk.arrays["logits"], chunk.arrays["teacher_logits"]
    scale, factors = chunk.arrays["scale"], chunk.arrays["factors"]
    numbers = [scale]
    of_student, of_teacher = (chunk.job(formulas.TOKENS, z, scale) for z in (student, teacher))
    for side in (of_student, formulas.for_teacher(of_teacher)):
        stats, _ = chunk.backend.sweep(side, emits=False)
        numbers += formulas.normalisers(stats)
    job = chunk.job(formulas.DIVERGENCE, student, *numbers, paired=teacher, row_factors=factors)
    stats, gradient = chunk.emitted(job, None, "scale")
    found = {"unweighted": formulas.divergence(job, stats), "logits": gradient}
    if "scale" in chunk.wanted:
        found["scale"] = times(factors, formulas.divergence_by_scale(job)).sum()
    return found
