"""The ops of the sequence losses, with each pass written once for the row engine's backends.

A forward pass turns logits into the scores of a lattice's arcs, and sums over its paths. If a
gradient is wanted it also saves each arc's occupancy: the probability that a path takes it. The
backward pass needs no lattice: the gradient is the softmax less the occupancy of each class.

JAX differentiates the reference's forward pass itself, under "xla" and for higher derivatives. So
where `backend.is_differentiated`, that pass also attaches this gradient to its result.
"""

import math
from collections.abc import Callable, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.arguments import widen
from jaxgpuops._core.call import Vmapped
from jaxgpuops._core.numerics import chain, product
from jaxgpuops._engines import rows
from jaxgpuops._engines.rows import Backend
from jaxgpuops._engines.rows.jobs import Stats
from jaxgpuops._ops.lattices import formulas, reference
from jaxgpuops._ops.lattices.joint import Joint
from jaxgpuops._ops.lattices.transcripts import Transcripts
from jaxgpuops.extend import LazyModule, Op, declare_settings

type Arrays = dict[str, Any]

_plans = LazyModule("jaxgpuops._ops.lattices.plans")
declare_settings("lattice", "states", "unroll", "warps", "tile")
declare_settings("joint", "tile", "block")
declare_settings("joint_gradient", "tile", "warps", "programs")

_EXAMPLE, _ROWS, _TABLE = axes.BATCH, f"{axes.BATCH} _", f"{axes.BATCH} _ _"
_TRANSCRIPTS = {"transcripts": _EXAMPLE, "transcripts.labels": _ROWS}
_ARCS = ("blank_occupancy", "label_occupancy")
_STATS = ("row_max", "sumexp_minus_one")  # of the rows of logits
_SHARED = ("kernel", "bias")  # the arrays that have no batch axes


def _lattices(backend: Backend) -> Any:
    """Returns the module that walks the lattices: `plans` on a GPU, and else `reference`."""
    return _plans if backend.on_gpu else reference


def _with_one_batch_axis(function: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Lets a pass that is written for one batch axis take any number of them."""

    def of_any_batch(
        backend: Backend, *leading: Any, wanted: Set[str], vmapped: Vmapped, **inputs: Any
    ) -> Arrays:
        batch = inputs["transcripts"].is_valid.shape

        def flat(value: Any) -> Any:
            is_array = isinstance(value, jax.Array)
            return (
                value.reshape(math.prod(batch), *value.shape[len(batch) :]) if is_array else value
            )

        inputs = {k: v if k in _SHARED else jax.tree.map(flat, v) for k, v in inputs.items()}
        leading = jax.tree.map(flat, leading)
        found = function(backend, *leading, wanted=wanted, vmapped=vmapped, **inputs)
        return {
            name: found[name].reshape(*batch, *found[name].shape[1:])
            if name not in _SHARED
            else found[name]
            for name in wanted
        }

    return of_any_batch


def _without_padding(backend: Backend, logits: jax.Array, is_real: jax.Array) -> jax.Array:
    """Zeroes the padding where its NaN could reach a derivative. The passes themselves mask it."""
    return jnp.where(is_real[..., None], logits, 0) if backend.is_differentiated else logits


@jax.custom_jvp
def _with_gradient(value: jax.Array, x: jax.Array, gradient: jax.Array) -> jax.Array:
    """Returns each example's `value`, and tells JAX that its derivative by `x` is `gradient`."""
    return value


@_with_gradient.defjvp
def _with_gradient_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, x, gradient = primals
    terms = chain(widen(tangents[1]), gradient)
    return _with_gradient(*primals), terms.sum(tuple(range(1, x.ndim)))


def _factors(cotangent: Any, loss: jax.Array) -> jax.Array:
    """Returns what multiplies each example's gradient: 0 if it has no path, and NaN if it is bad.

    A cotangent of 0 gives 0 in any case.
    """
    own = jnp.where(jnp.isnan(loss), jnp.nan, jnp.where(loss == jnp.inf, 0, 1)).astype(loss.dtype)
    return own if cotangent is None else product(cotangent, own)


# CTC.


def _frames(
    backend: Backend, logits: jax.Array, transcripts: Transcripts, blank: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the logits, each frame's maximum, and each example's sum of logsumexp less that."""
    has_frame = transcripts.has_frame(logits.shape[1])
    logits = _without_padding(backend, logits, has_frame)
    stats, _ = backend.sweep(formulas.job_of(logits, blank), emits=False)
    log_totals = formulas.log_totals(stats)
    log_totals = jnp.where(log_totals == -jnp.inf, jnp.nan, log_totals)  # no class is allowed
    normaliser = jnp.where(has_frame, log_totals, 0).sum(1)
    return logits, stats.row_max, jnp.where(transcripts.is_valid, normaliser, jnp.nan)


def _ctc_gradient(
    backend: Backend,
    logits: jax.Array,
    transcripts: Transcripts,
    blank: int,
    factors: jax.Array,
    occupancy: jax.Array,
) -> jax.Array:
    of_frames = jnp.where(transcripts.has_frame(logits.shape[1]), factors[:, None], 0)
    dtype = logits.dtype if backend.on_gpu else of_frames.dtype  # the jnp code adds to it
    job = formulas.job_of(logits, blank, row_factors=of_frames, result_dtype=dtype)
    stats, gradient = backend.sweep(job)
    arrays = gradient, logits, stats, of_frames, occupancy
    return _lattices(backend).ctc_label_gradients(*arrays, transcripts, blank)


def _ctc_forward(
    backend: Backend,
    *,
    logits: jax.Array,
    transcripts: Transcripts,
    blank: int,
    wanted: Set[str],
    **_: Any,
) -> Arrays:
    logits, row_max, normaliser = _frames(backend, logits, transcripts, blank)
    for_grad = "occupancy" in wanted or backend.is_differentiated
    total, occupancy = _lattices(backend).ctc_sums(logits, row_max, transcripts, blank, for_grad)
    loss = normaliser - total
    if backend.is_differentiated:
        factors = _factors(None, loss)
        gradient = _ctc_gradient(backend, widen(logits), transcripts, blank, factors, occupancy)
        loss = _with_gradient(lax.stop_gradient(loss), logits, gradient)
    return dict(loss=loss, occupancy=occupancy)


def _ctc_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    logits: jax.Array,
    transcripts: Transcripts,
    blank: int,
    **_: Any,
) -> Arrays:
    logits = _without_padding(backend, logits, transcripts.has_frame(logits.shape[1]))
    factors, occupancy = _factors(cotangent, outputs["loss"]), outputs["occupancy"]
    return dict(logits=_ctc_gradient(backend, logits, transcripts, blank, factors, occupancy))


# CTC's alignment. Its log-probability is minus the cross-entropy of the path's tokens.


def _path_gradient(
    backend: Backend, logits: jax.Array, blank: int, tokens: jax.Array, weights: jax.Array
) -> jax.Array:
    is_blank = tokens == blank
    of_blank, of_label = jnp.where(is_blank, -weights, 0), jnp.where(is_blank, 0, -weights)
    job = formulas.job_of(logits, blank)
    return formulas.gradient(backend.sweep, job, tokens, (of_blank, of_label))


def _align_forward(
    backend: Backend, *, logits: jax.Array, transcripts: Transcripts, blank: int, **_: Any
) -> Arrays:
    logits, row_max, normaliser = _frames(backend, logits, transcripts, blank)
    fixed = lax.stop_gradient(logits)
    best, tokens = _lattices(backend).ctc_best_path(fixed, row_max, transcripts, blank)
    log_prob = best - lax.stop_gradient(normaliser)
    has_frame = transcripts.has_frame(logits.shape[1])
    tokens = jnp.where(has_frame & (log_prob > -jnp.inf)[:, None], tokens, -1)
    if backend.is_differentiated:
        weights = jnp.where(has_frame, _factors(None, -log_prob)[:, None], 0)
        gradient = _path_gradient(backend, widen(logits), blank, tokens, weights)
        log_prob = _with_gradient(log_prob, logits, gradient)
    return dict(log_prob=log_prob, tokens=tokens)


def _align_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    logits: jax.Array,
    transcripts: Transcripts,
    blank: int,
    **_: Any,
) -> Arrays:
    has_frame = transcripts.has_frame(logits.shape[1])
    weights = jnp.where(has_frame, _factors(cotangent, -outputs["log_prob"])[:, None], 0)
    logits = _without_padding(backend, logits, has_frame)
    return dict(logits=_path_gradient(backend, logits, blank, outputs["tokens"], weights))


# The transducer.


def _of_scores(
    backend: Backend, scores: tuple[jax.Array, ...], transcripts: Transcripts, wanted: Set[str]
) -> Arrays:
    """Returns the transducer's outputs, from the scores of each cell's blank and label."""
    for_grad = not wanted.isdisjoint(_ARCS) or backend.is_differentiated
    total, *occupancy = _lattices(backend).transducer_sums(*scores, transcripts, for_grad)
    loss = jnp.where(transcripts.is_valid, 0 - total, jnp.nan)
    return dict(loss=loss, **dict(zip(_ARCS, occupancy)))


def _arc_weights(cotangent: Any, outputs: Arrays, transcripts: Transcripts) -> tuple[Any, Any]:
    """Returns minus the cotangents of the scores of each cell's blank and label."""
    factors = _factors(cotangent, outputs["loss"])[:, None, None]
    has_cell = transcripts.has_cell(outputs[_ARCS[0]].shape[1])
    of_blank, of_label = (jnp.where(has_cell, factors * outputs[name], 0) for name in _ARCS)
    return of_blank, of_label


def _cell_logits(
    backend: Backend, logits: jax.Array, transcripts: Transcripts, blank: int
) -> tuple[Any, jax.Array]:
    """Returns the job for the logits of all the cells, and each cell's label."""
    logits = _without_padding(backend, logits, transcripts.has_cell(logits.shape[1]))
    labels = jnp.broadcast_to(transcripts.labels[:, None], logits.shape[:-1])
    return formulas.job_of(logits, blank), labels


def _transducer_forward(
    backend: Backend,
    *,
    logits: jax.Array,
    transcripts: Transcripts,
    blank: int,
    wanted: Set[str],
    **_: Any,
) -> Arrays:
    job, labels = _cell_logits(backend, logits, transcripts, blank)
    stats, _rows = backend.sweep(job, emits=False)
    found = _of_scores(backend, formulas.arc_scores(job, stats, labels), transcripts, wanted)
    if backend.is_differentiated:
        weights = _arc_weights(None, found, transcripts)
        gradient = formulas.gradient(backend.sweep, job.widened(), labels, weights, stats)
        found["loss"] = _with_gradient(lax.stop_gradient(found["loss"]), job.x, gradient)
    return found | {name: getattr(stats, name) for name in _STATS}


def _transducer_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    logits: jax.Array,
    transcripts: Transcripts,
    blank: int,
    **_: Any,
) -> Arrays:
    job, labels = _cell_logits(backend, logits, transcripts, blank)
    weights = _arc_weights(cotangent, outputs, transcripts)
    stats = Stats.of(**{name: outputs[name] for name in _STATS})
    return dict(logits=formulas.gradient(backend.sweep, job, labels, weights, stats))


def _joint(backend: Backend, inputs: Arrays) -> Joint:
    options = (inputs[name] for name in ("activation", "blank", "precision", "vmapped"))
    return Joint(backend, _lattices(backend), *options)


def _without_nan(inputs: Arrays) -> Arrays:
    """Zeroes NaN in the joint's inputs, for jnp code that may multiply a row by a cotangent of 0.

    The example's own loss is NaN, which makes its gradient NaN if it has a cotangent.
    """
    names = ("encoded", "predicted")
    return inputs | {name: jnp.where(jnp.isnan(inputs[name]), 0, inputs[name]) for name in names}


def _linear_forward(
    backend: Backend, *, transcripts: Transcripts, wanted: Set[str], **inputs: Any
) -> Arrays:
    if backend.is_differentiated:
        of_frames, of_states = (jnp.isnan(inputs[n]).any(2) for n in ("encoded", "predicted"))
        has_nan = of_frames[:, :, None] | of_states[:, None]
        has_nan = (has_nan & transcripts.has_cell(has_nan.shape[1])).any((1, 2))
        transcripts = transcripts._replace(is_valid=transcripts.is_valid & ~has_nan)
        inputs = _without_nan(inputs)
    scores = _joint(backend, inputs).arc_scores(inputs, transcripts)
    found = _of_scores(backend, scores, transcripts, wanted)
    if backend.is_differentiated:
        gradient = -jnp.stack(_arc_weights(None, found, transcripts), 1)
        found["loss"] = _with_gradient(
            lax.stop_gradient(found["loss"]), jnp.stack(scores, 1), gradient
        )
    return found


def _linear_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    transcripts: Transcripts,
    wanted: Set[str],
    **inputs: Any,
) -> Arrays:
    weights = _arc_weights(cotangent, outputs, transcripts)
    # The cells of each frame, and those of each label, have an occupancy of at least 1 between
    # them. It would take 2**23 cells below this bound to move that by one rounding of the dtype.
    negligible = float(jnp.finfo(inputs["kernel"].dtype).eps) * 2**-23
    is_reached = sum(outputs[name] for name in _ARCS) > negligible
    weight = weights[0] + weights[1]
    matters = (is_reached & (weight != 0)) | jnp.isnan(weight)
    layer = inputs if backend.on_gpu else _without_nan(inputs)
    found = _joint(backend, inputs).gradients(layer, transcripts, weights, matters, wanted)
    return {name: found[name].astype(inputs[name].dtype) for name in wanted}


def _define(
    name: str, forward: Any, backward: Any, arguments: dict[str, str], outputs: dict[str, str]
) -> Op:
    passes = _with_one_batch_axis(forward), _with_one_batch_axis(backward)
    return rows.define_op(name, *passes, axes=axes.signature(arguments | _TRANSCRIPTS, outputs))


_OF_TRANSDUCER = dict(loss=_EXAMPLE) | dict.fromkeys(_ARCS, _TABLE)
_LAYER = dict(
    encoded="... _ ~encoded", predicted="... _ ~predicted", kernel="~in ~out", bias="~bias"
)

ctc_loss = _define(
    "ctc_loss",
    _ctc_forward,
    _ctc_backward,
    dict(logits=_TABLE),
    dict(loss=_EXAMPLE, occupancy=_TABLE),
)
ctc_align = _define(
    "ctc_align",
    _align_forward,
    _align_backward,
    dict(logits=_TABLE),
    dict(log_prob=_EXAMPLE, tokens=_ROWS),
)
transducer_loss = _define(
    "transducer_loss",
    _transducer_forward,
    _transducer_backward,
    dict(logits=f"{_TABLE} _"),
    _OF_TRANSDUCER | dict.fromkeys(_STATS, _TABLE),
)
linear_transducer_loss = _define(
    "linear_transducer_loss", _linear_forward, _linear_backward, _LAYER, _OF_TRANSDUCER
)
