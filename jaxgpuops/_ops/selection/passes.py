"""The ops of `segment_top_k`, `farthest_points` and `sample`, written once over their backends."""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.arguments import invalid_value, widen
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._core.numerics import chain
from jaxgpuops._engines import selection
from jaxgpuops._engines.rows.shards import CLASSES, Columns, Uneven
from jaxgpuops._engines.segments import faults, shards
from jaxgpuops._engines.segments.jobs import Faults
from jaxgpuops._engines.segments.locating import Segments, on_one_device
from jaxgpuops._engines.selection import cuts
from jaxgpuops._engines.selection.cuts import Cut
from jaxgpuops._engines.selection.points import along
from jaxgpuops._engines.selection.top_k import (
    as_rows,
    best_of,
    merged,
    own_indices,
    without_padding,
)
from jaxgpuops._ops.selection import filtering, reference
from jaxgpuops._ops.selection.draws import Draw, Filters, Slopes
from jaxgpuops.extend import LazyModule, Saved, declare_settings, define_op, define_op_over

type Arrays = dict[str, Any]

declare_settings("segment_top_k", "whole")
declare_settings("farthest", "held", "warps", "tile", "unroll")
declare_settings("sample", "short", "rows_tile", "tile")

MOST_CANDIDATES = 2048  # up to this static `top_k`, `sample` selects first and filters those alone


class Backend(NamedTuple):
    """The functions that a pass calls, all in jnp or all in Triton."""

    engine: selection.Backend
    segment_top_k: Callable[..., Any]
    farthest_points: Callable[..., Any]
    draw: Callable[..., Any]
    log_prob_gradient: Callable[..., Any]


_PLANS = LazyModule("jaxgpuops._ops.selection.plans")
_SAMPLE = LazyModule("jaxgpuops._ops.selection.sample_plans")
_JNP = Backend(selection.JNP, *(getattr(reference, name) for name in Backend._fields[1:]))
_KERNELS = Backend(
    selection.KERNELS,
    _PLANS.segment_top_k,
    _PLANS.farthest_points,
    _SAMPLE.draw,
    _SAMPLE.log_prob_gradient,
)


# The best rows of each segment.


def _segment_top_k(
    backend: Backend, data: jax.Array, segments: Segments, *, k: int, mesh_axes: MeshAxes
) -> Arrays:
    over, first, _ = Columns.of(data.shape[0], mesh_axes, {})
    own = backend.segment_top_k(data, on_one_device(segments, over), k)
    values, rows = merged(backend.engine, own, first, over, k, has_gaps=True)
    if segments.bad is not None:
        values, rows = (
            jnp.where(segments.bad[:, None], jnp.array(invalid_value(a.dtype), a.dtype), a)
            for a in (values, rows)
        )
        blamed = [(data[:, None], faults.last_row(over, entries=True))]
        values = backend.engine.segments.tied(
            values, Faults(segments.ids, bad=segments.bad), blamed
        )
    return {"values": values, "rows": rows}


def _segment_top_k_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    data: jax.Array,
    segments: Segments,
    *,
    k: int,
    mesh_axes: MeshAxes,
) -> Arrays:
    length, slots = data.shape[0], (1, math.prod(cotangent.shape))
    over, first, _ = Columns.of(length, mesh_axes, {})
    rows = own_indices(outputs["rows"], first, length)
    gradient = backend.engine.place(cotangent.reshape(slots), rows.reshape(slots), length).T
    if segments.bad is not None:
        evidence = cotangent, Faults(segments.ids, bad=segments.bad)
        gradient = backend.engine.segments.marked(gradient, *evidence, faults.last_row(over, True))
    return {"data": gradient[:, 0]}


SEGMENT_TOP_K = define_op_over(
    "segment_top_k",
    _segment_top_k,
    _segment_top_k_backward,
    _JNP,
    _KERNELS,
    axes=f"data: {CLASSES}, segments: {CLASSES}, segments.bad: _ -> values: _ _, rows: _ _",
    saves=Saved(["segments"], ["rows"]),
)


# Farthest points.


def _farthest_points(
    choose: Callable[..., jax.Array], points: jax.Array, start: jax.Array, mask: Any, count: int
) -> jax.Array:
    *batch, length, width = points.shape
    if length == 0:
        return jnp.full((*batch, count), -1, jnp.int32)
    points, start = widen(points).reshape(math.prod(batch), length, width), start.ravel()
    is_valid = jnp.isfinite(points).all(2) & (True if mask is None else as_rows(mask))
    position = lax.iota(jnp.int32, length)
    # A start that is not valid gives way to the first point that is.
    rank = jnp.where(position == start[:, None], -1, position)
    first = jnp.where(is_valid, rank, cuts.NOWHERE).min(1)
    is_started = (first != cuts.NOWHERE) & (start >= 0) & (start < length)
    first = jnp.where(is_started, jnp.where(first < 0, start, first), -1)
    gaps = jnp.where(is_valid & is_started[:, None], jnp.inf, -1).astype(points.dtype)
    columns = jnp.where(is_valid[..., None], points, 0).swapaxes(1, 2)
    return choose(columns, gaps, first, count).reshape(*batch, count)


FARTHEST_POINTS = define_op(
    "farthest_points",
    lambda **named: _farthest_points(_JNP.farthest_points, **named),
    forward=lambda **named: _farthest_points(_KERNELS.farthest_points, **named),
    axes="points: ... _ _, start: ..., mask: ... _ -> indices: ... _",
)


# Sampling.


def _by_row(logits: jax.Array, *arrays: Any) -> list[Any]:
    return [a if a is None else jnp.broadcast_to(a, logits.shape[:-1]).ravel() for a in arrays]


def _cut_of_classes(cut: Cut | None, values: jax.Array, classes: jax.Array) -> Cut:
    """Returns the cut of whole rows that keeps what `cut` keeps of their best-first candidates."""
    count = (cut or Cut.nowhere(values)).keeps(values).sum(1, jnp.int32)
    worst = jnp.maximum(count - 1, 0)
    return Cut(cuts.key_of(along(values, worst)), along(classes, worst))


def _sample(
    backend: Backend,
    logits: jax.Array,
    seeds: jax.Array,
    scale: jax.Array,
    top_k: jax.Array | None,
    top_p: jax.Array | None,
    min_p: jax.Array | None,
    *,
    candidates: int | None,
    mesh_axes: MeshAxes,
    uneven: Uneven,
) -> Arrays:
    """`scale` is 1 / temperature, or NaN where a setting is bad. `candidates` is a static top_k."""
    columns = Columns.of(logits.shape[-1], mesh_axes, uneven)
    x, seeds = without_padding(as_rows(logits), columns), as_rows(seeds)
    scale, *others = _by_row(logits, scale, min_p, top_k, top_p)
    filters = Filters.of(scale, *others)
    if candidates is None:
        row_max, cut, parts = backend.draw(x, None, seeds, filters, columns)
        parts = Draw(*(filtering.side_by_side(array, columns) for array in parts))
        cut = Cut.nowhere(x) if cut is None else cut.moved(columns.first)
    else:
        own = best_of(backend.engine, x, candidates)
        values, classes = merged(backend.engine, own, columns.first, columns.split_over, candidates)
        row_max, cut, parts = backend.draw(values, classes, seeds, filters, Columns((), 0, None))
        cut = _cut_of_classes(cut, values, classes)
    is_best = parts.score == parts.score.max(1, keepdims=True)
    token = jnp.where(is_best, parts.token, cuts.NOWHERE).min(1)
    logit = jnp.where(parts.token == token[:, None], parts.logit, 0).sum(1)
    is_drawn = jnp.isfinite(row_max) & ~jnp.isnan(scale)
    # The maximum's own mass of 1 is left out of the sum, which keeps a small remainder exact.
    others = parts.below.sum(1) + (parts.at_max.sum(1) - 1).astype(scale.dtype)
    log_total = jnp.log1p(jnp.where(is_drawn, others, 0))
    undrawn = jnp.where((row_max == -jnp.inf) & ~jnp.isnan(scale), row_max, jnp.nan)
    log_prob = jnp.where(is_drawn, jnp.where(scale < jnp.inf, logit - log_total, 0), undrawn)
    found = (log_prob, jnp.where(is_drawn, token, -1), log_total, row_max, *cut)
    return {name: array.reshape(logits.shape[:-1]) for name, array in zip(_DRAWN, found)}


def _sample_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    logits: jax.Array,
    scale: jax.Array,
    min_p: jax.Array | None,
    *,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    uneven: Uneven,
    **_: Any,
) -> Arrays:
    """The filters are steps, so the gradient is that of a log-softmax over the kept classes."""
    columns = Columns.of(logits.shape[-1], mesh_axes, uneven)
    log_prob, token, log_total, row_max, *cut = _by_row(logits, *map(outputs.get, _DRAWN))
    filters = Filters.of(*_by_row(logits, scale, min_p))
    is_drawn = (token >= 0) & (filters.is_random > 0)
    slope = jnp.where(is_drawn, filters.scale, jnp.where(jnp.isnan(log_prob), jnp.nan, 0))
    factor = chain(cotangent.ravel(), slope)
    at_token = factor * -jnp.expm1(jnp.where(is_drawn, log_prob, 0))
    slopes = Slopes(jnp.where(token < 0, -1, token - columns.first), at_token, factor, log_total)
    gradient, moment = backend.log_prob_gradient(
        without_padding(as_rows(logits), columns),
        jnp.where(is_drawn, row_max, jnp.inf),  # which keeps no class
        filters,
        Cut(*cut).moved(-columns.first),
        slopes,
        "scale" in wanted,
    )
    gradients = {"logits": gradient.reshape(logits.shape)}
    if "scale" in wanted:
        moment = shards.summed(moment, columns.split_over) / filters.scale / filters.scale
        gradients["scale"] = moment.reshape(scale.shape) if scale.ndim else moment.sum()
    return gradients


_DRAWN = ("log_prob", "token", "log_total", "row_max", "cut_key", "cut_last")


def _signature(scale: jax.Array, **_: Any) -> str:
    """One scale for all rows is a shared parameter, whose gradient is a sum."""
    arguments = {"logits": f"... {CLASSES}", "seeds": "... _", "scale": "..." * bool(scale.ndim)}
    filters = dict.fromkeys(("top_k", "top_p", "min_p"), "...")
    return axes.signature(arguments | filters, dict.fromkeys(_DRAWN, "..."))


SAMPLE = define_op_over(
    "sample",
    _sample,
    _sample_backward,
    _JNP,
    _KERNELS,
    _JNP._replace(engine=selection.CPU),
    axes=_signature,
    saves=Saved(["logits", "scale", "min_p"], _DRAWN),
)
