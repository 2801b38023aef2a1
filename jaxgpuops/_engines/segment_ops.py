"""The forward and backward passes of the segment ops, from `segment_sum` to `segment_softmax`.

Each op takes `data` `[rows, ...]`, checked `segments`, and `weights` or None. Its passes are
written once, as jobs of the segment engine, and run on each of its backends.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core import axes
from jaxgpuops._core.arguments import is_float, wide, widen
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._core.numerics import chain, product, shift
from jaxgpuops._engines.embeddings import passes as embeddings
from jaxgpuops._engines.segments import (
    CPU,
    JNP,
    KERNELS,
    faults,
    products,
    readers,
    reductions,
    shards,
    slopes,
    spreads,
    tangents,
    variances,
)
from jaxgpuops._engines.segments.jobs import (
    Backend,
    Blame,
    Dots,
    Faults,
    Over,
    ProductGradient,
    Reduce,
    Reduction,
    Spread,
    State,
    flat,
    flat_weights,
    heads_of,
)
from jaxgpuops._engines.segments.locating import (
    Segments,
    job_fields,
    on_one_device,
)
from jaxgpuops.extend import Op, Saved, define_op_over

type Arrays = Mapping[str, Any]

_ROWS = "N"


class _LocalRows:
    """One device's rows of the data, with methods that run the engine's jobs on them."""

    def __init__(self, backend: Backend, data: jax.Array, segments: Segments, mesh_axes: MeshAxes):
        self.backend, self.over = backend, mesh_axes.get(_ROWS, ())
        self.segments = on_one_device(segments, self.over)
        self.x, self.dtype = backend.for_several_uses(flat(data)), data.dtype
        self.features = data.shape[1:]

    def reduce(self, reduction: Reduction, dtype: Any, **job: Any) -> State:
        job = {"reader": readers.ROWS, "values": self.x, **job_fields(self.segments), **job}
        return shards.reduce(self.backend, Reduce(reduction, dtype=dtype, **job), self.over)

    def spread(self, formula: Any, **job: Any) -> jax.Array:
        job = {"ids": self.segments.ids, "width": self.x.shape[1], "dtype": self.dtype, **job}
        return self.backend.spread(Spread(formula, **job))

    def blame(self, argument: str) -> Blame:
        """Returns the rows that bad ids make NaN. A bad segment may have none, hence the last."""
        return (
            faults.last_row(self.over, entries=True) if argument == "data" else faults.BAD_ENTRIES
        )

    def shaped(self, **arrays: jax.Array | None) -> Arrays:
        """Reshapes each [rows, width] array to the data's feature axes, and leaves out None."""
        return {
            k: a.reshape(a.shape[0], *self.features) for k, a in arrays.items() if a is not None
        }


def _signature(outputs: Arrays, data: jax.Array, weights: Any, label: str = "f", **_: Any) -> str:
    features = axes.numbered(label, data.ndim - 1)
    inputs = {"data": f"{_ROWS} {features}", "segments": _ROWS, "segments.bad": "_"}
    terms = {name: term.format(features) for name, term in outputs.items()}
    heads = "" if weights is None else axes.numbered(label, weights.ndim - 1)
    return axes.signature(inputs | {"weights": f"{_ROWS} {heads}"}, terms)


def _define(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    by_row: bool = False,
    **options: Any,
) -> Op:
    """Defines an op whose passes get a `_LocalRows` in place of the backend, data and segments.

    The result has a row for each segment, or `by_row` for each row of the data.
    """

    def faults_of(local: _LocalRows) -> Faults:
        ids, bad = local.segments.ids, local.segments.bad
        return Faults(gather_indices=ids) if by_row else Faults(ids, bad=bad)

    def checked_forward(
        backend: Backend, *, weights: Any, wanted: Collection[str], mesh_axes: MeshAxes, **rows: Any
    ) -> Arrays:
        local = _LocalRows(backend, **rows, mesh_axes=mesh_axes)
        outputs = forward(local, weights=weights, wanted=wanted)
        if local.segments.bad is None:
            return outputs
        arguments = {"data": local.x, "weights": weights if weights is None else flat(weights)}
        blamed = [(array, local.blame(name)) for name, array in arguments.items()]
        result = local.backend.tied(flat(outputs["result"]), faults_of(local), blamed)
        return {**outputs, **local.shaped(result=result)}

    def checked_backward(
        backend: Backend,
        cotangent: jax.Array,
        outputs: Arrays,
        *,
        wanted: Collection[str],
        mesh_axes: MeshAxes,
        weights: Any,
        **rows: Any,
    ) -> Arrays:
        local = _LocalRows(backend, **rows, mesh_axes=mesh_axes)
        gradients = backward(local, cotangent, outputs, weights=weights, wanted=wanted)
        if local.segments.bad is None:
            return gradients
        evidence = flat(cotangent), faults_of(local)
        return {
            name: local.backend.marked(flat(g), *evidence, local.blame(name)).reshape(g.shape)
            for name, g in gradients.items()
        }

    return define_op_over(name, checked_forward, checked_backward, JNP, KERNELS, CPU, **options)


# Sums and means.


def _sum(
    reduction: Reduction, local: _LocalRows, *, weights: Any, wanted: Collection[str]
) -> Arrays:
    dtype = local.dtype if weights is None else jnp.result_type(local.dtype, weights)
    state = local.reduce(
        reduction, dtype, weights=flat_weights(weights), wants_count="sizes" in wanted
    )
    return {**local.shaped(result=state.value), "sizes": state.count}


def _sum_backward(
    local: _LocalRows,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    weights: Any,
    wanted: Collection[str],
) -> Arrays:
    arrays = dict(source=flat(cotangent), weights=flat_weights(weights))
    gradients: dict[str, jax.Array] = {}
    if "data" in wanted:
        rows = local.spread(spreads.COPY, divisors=outputs.get("sizes"), **arrays)
        gradients |= local.shaped(data=rows)
    if "weights" in wanted:
        ids, heads = local.segments.ids, heads_of(weights)
        job = Dots(ids, slopes.WHOLE, x=local.x, dtype=weights.dtype, heads=heads, **arrays)
        gradients["weights"] = local.backend.dots(job).reshape(weights.shape)
    return gradients


def _sum_saves(*, wanted: Collection[str], **_: Any) -> Saved:
    return Saved(["segments", "weights", *["data"] * ("weights" in wanted)])


def _as_bags(
    combiner: str,
    mapped: Collection[str],
    *,
    data: jax.Array,
    segments: Segments,
    weights: jax.Array | None,
    implementation: str | None,
) -> jax.Array | None:
    """The vmap rule of sums and means. It runs examples that share `data` as bags of one table."""
    if "data" in mapped or not is_float(data.dtype):
        return None
    shape = segments.ids.shape if weights is None or "segments" in mapped else weights.shape[:2]
    if "segments" not in mapped:
        segments = jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, shape[:1]), segments)
    if weights is not None and "weights" not in mapped:
        weights = jax.lax.broadcast(weights, shape[:1])
    return embeddings.BAGS[combiner](
        segments=segments,
        table=data,
        indices=jax.lax.broadcasted_iota(jnp.int32, shape, 1),
        weights=weights,
        combiner=combiner,
        implementation=implementation,
    )


SUM = _define(
    "segment_sum",
    functools.partial(_sum, reductions.SUM),
    _sum_backward,
    axes=functools.partial(_signature, {"result": "_ {}"}),
    saves=_sum_saves,
    linear_in=["data", "weights"],
    vmap=functools.partial(_as_bags, "sum"),
)
MEAN = _define(
    "segment_mean",
    functools.partial(_sum, reductions.MEAN),
    _sum_backward,
    # With a capital label, split features do not make the core sum `sizes` over the devices.
    axes=functools.partial(_signature, {"result": "_ {}", "sizes": "_ _"}, label="F"),
    saves=Saved(["segments"], ["sizes"]),
    linear_in=["data"],
    vmap=functools.partial(_as_bags, "mean"),
)


# The reductions that are not linear.


def _define_with_state(
    name: str, reduction: Reduction, forward: Callable[..., Any], maxima: str
) -> Op:
    """Defines an op whose backward pass is `reduction.gradient`, on the saved maxima and divisors.

    `maxima` names the output that holds each segment's extreme.
    """

    def backward(local: _LocalRows, cotangent: jax.Array, outputs: Arrays, **_: Any) -> Arrays:
        state = dict(maxima=flat(outputs[maxima]), divisors=flat(outputs["divisors"]))
        found = local.spread(reduction.gradient, source=flat(cotangent), x=local.x, **state)
        return local.shaped(data=found)

    return _define(
        name,
        functools.partial(forward, reduction),
        backward,
        axes=functools.partial(_signature, dict.fromkeys(["result", maxima, "divisors"], "_ {}")),
        saves=Saved(["data", "segments"], [maxima, "divisors"]),
    )


def _extreme(
    reduction: Reduction, local: _LocalRows, *, wanted: Collection[str], **_: Any
) -> Arrays:
    state = local.reduce(reduction, local.dtype, wants_aux="divisors" in wanted)
    return local.shaped(result=state.value, divisors=state.aux)


def _log_of_total(reduction: Reduction, local: _LocalRows, *, averages: bool, **_: Any) -> Arrays:
    maxima, totals, sizes = local.reduce(reduction, wide(local.dtype), wants_count=averages)
    total = totals / jnp.maximum(sizes, 1).astype(totals.dtype) if averages else totals
    result = jnp.where(jnp.isnan(maxima), maxima, shift(maxima) + jnp.log(total))
    result = tangents.logsumexp(result, local.x, local.segments.ids, maxima, totals)
    return local.shaped(result=result.astype(local.dtype), maxima=maxima, divisors=totals)


MAX = _define_with_state("segment_max", reductions.MAX, _extreme, "result")
MIN = _define_with_state("segment_min", reductions.MIN, _extreme, "result")
LOGSUMEXP, LOGMEANEXP = (
    _define_with_state(
        name, reductions.LOGSUMEXP, functools.partial(_log_of_total, averages=averages), "maxima"
    )
    for name, averages in [("segment_logsumexp", False), ("segment_logmeanexp", True)]
)


def _product_of(state: State) -> jax.Array:
    """Returns the product, from that of the rows that are not 0 and the number that are 0."""
    return jnp.where((state.aux > 0) & ~jnp.isnan(state.value), 0, state.value)


def _product(local: _LocalRows, **_: Any) -> Arrays:
    result = _product_of(local.reduce(reductions.PRODUCT, wide(local.dtype)))
    result = products.with_tangent(result, local.x, local.segments.ids, local.segments.is_sorted)
    return local.shaped(result=result.astype(local.dtype))


def _product_backward(
    local: _LocalRows, cotangent: jax.Array, _outputs: Arrays, **_: Any
) -> Arrays:
    cotangent, where = flat(cotangent), job_fields(dataclasses.replace(local.segments, bad=None))
    if local.over:
        own = Reduce(reductions.PRODUCT, readers.ROWS, local.x, dtype=wide(local.dtype), **where)
        elsewhere = products.of_other_devices(_product_of(local.backend.reduce(own)), local.over)
        cotangent = chain(widen(cotangent), elsewhere)
    order = where["ids"], where["is_sorted"], where["sorting"]
    job = ProductGradient(local.x, cotangent, local.dtype, *order)
    return local.shaped(data=local.backend.product_gradient(job))


PROD = _define(
    "segment_prod",
    _product,
    _product_backward,
    axes=functools.partial(_signature, {"result": "_ {}"}),
    saves=Saved(["data", "segments"]),
)


def _variance(local: _LocalRows, **_: Any) -> Arrays:
    """Returns the variance in float32 or wider, so that its root is taken before it is rounded."""
    moments = variances.moments(functools.partial(local.reduce, dtype=wide(local.dtype)))
    shaped = local.shaped(result=moments.variance, centres=moments.centres, shifts=moments.shifts)
    return {**shaped, "sizes": moments.sizes}


def _variance_backward(
    local: _LocalRows, cotangent: jax.Array, outputs: Arrays, **_: Any
) -> Arrays:
    source = 2 * flat(cotangent) / jnp.maximum(outputs["sizes"], 1)
    mean = dict(maxima=flat(outputs["centres"]), shifts=flat(outputs["shifts"]))
    return local.shaped(data=local.spread(spreads.BY_DEVIATION, source=source, x=local.x, **mean))


_MOMENTS = dict.fromkeys(["result", "centres", "shifts"], "_ {}") | {"sizes": "_ _"}
VAR = _define(
    "segment_var",
    _variance,
    _variance_backward,
    axes=functools.partial(_signature, _MOMENTS, label="F"),
    saves=Saved(["data", "segments"], ["centres", "shifts", "sizes"]),
)


def _argmax(local: _LocalRows, **_: Any) -> Arrays:
    return local.shaped(result=local.reduce(reductions.ARGMAX, local.dtype).aux)


ARGMAX = _define(
    "segment_argmax",
    _argmax,
    lambda *_, **__: {},
    axes=functools.partial(_signature, {"result": "_ {}"}),
)


def softmax(
    backend: Backend, segments: Segments, x: jax.Array, over: Over, divisors: Any = None
) -> jax.Array:
    """Returns the softmax within each segment of one device's `[rows, width]`.

    `divisors`, if given, maps each segment's sum of exponentials to what its rows are divided by.
    """
    job = Reduce(reductions.LOGSUMEXP, readers.ROWS, x, dtype=wide(x.dtype), **job_fields(segments))
    if backend.softmax and not over:
        return backend.softmax(job, divisors)
    maxima, totals, _sizes = shards.reduce(backend, job, over)
    arrays = dict(x=x, maxima=maxima, divisors=divisors(totals) if divisors else totals)
    shares = Spread(spreads.SHARES, segments.ids, x.shape[1], x.dtype, **arrays, marks_invalid=True)
    return tangents.softmax(backend.spread(shares), x, segments.ids, maxima)


def _softmax(local: _LocalRows, **_: Any) -> Arrays:
    result = softmax(local.backend, local.segments, local.x, local.over)
    return local.shaped(result=result.astype(local.dtype))


def softmax_gradient(
    backend: Backend,
    segments: Segments,
    result: jax.Array,
    cotangent: jax.Array,
    over: Over,
    spreader: Backend,
) -> jax.Array:
    """Returns `y * (dy - sum(y * dy))` within each segment, for one device's `[rows, width]`.

    y is `result`, and dy is `cotangent`. `backend` runs the sum and `spreader` the last step, which
    XLA can fuse if `spreader` is jnp.
    """
    job = Reduce(
        reductions.SUM,
        readers.MOMENTS,
        result,
        dtype=wide(result.dtype),
        operands={"per_value": cotangent},
        wants_aux=result.dtype != wide(result.dtype),
        **job_fields(dataclasses.replace(segments, bad=None)),
    )
    moment, mass, _sizes = shards.reduce(backend, job, over)
    # Dividing by the mass undoes the rounding of a half-precision result near 1.
    mean = moment / jnp.where(mass > 0, mass, 1) if job.wants_aux else moment
    arrays = dict(source=mean, x=result, weights=cotangent)
    width, dtype = result.shape[1], result.dtype
    return spreader.spread(Spread(spreads.CENTRED, segments.ids, width, dtype, **arrays))


def _softmax_backward(local: _LocalRows, cotangent: jax.Array, outputs: Arrays, **_: Any) -> Arrays:
    arrays = flat(outputs["result"]), flat(cotangent)
    found = softmax_gradient(local.backend, local.segments, *arrays, local.over, local.backend)
    return local.shaped(data=found)


def _softmax_backward_in_ops(
    cotangent: jax.Array, outputs: Arrays, *, segments: Segments, implementation: Any, **_: Any
) -> Arrays:
    """`softmax_gradient` as sums and their transpose, which use the order that `segments` has."""
    is_kept = jnp.expand_dims(segments.ids >= 0, range(1, cotangent.ndim))
    result, slopes = jnp.where(is_kept, widen(outputs["result"]), 0), widen(cotangent)

    def total(rows: jax.Array) -> jax.Array:
        unchecked = dataclasses.replace(segments, bad=None)
        return SUM(data=rows, segments=unchecked, weights=None, implementation=implementation)

    moment, to_the_rows = jax.vjp(total, product(result, slopes))
    mass = total(result)
    [mean] = to_the_rows(chain(moment, 1 / jnp.where(mass > 0, mass, 1)))
    return {"data": product(result, slopes - mean).astype(cotangent.dtype)}


SOFTMAX = _define(
    "segment_softmax",
    _softmax,
    _softmax_backward,
    by_row=True,
    axes=functools.partial(_signature, {"result": _ROWS + " {}"}),
    saves=Saved(["segments"], ["result"]),
    backward_in_ops=_softmax_backward_in_ops,
)
