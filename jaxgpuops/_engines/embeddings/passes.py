"""The forward and backward passes of `embedding_lookup` and `embedding_bag`.

A lookup, `table[indices]`, is a spread. A bag is a segment reduction that gathers the table's rows
as it reads them, so the gathered rows never exist in memory. The table's gradient is a segment sum
of cotangents, with the indices as the ids.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes, meshes
from jaxgpuops._core.arguments import nominal_size, widen
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.embeddings.codings import Coding
from jaxgpuops._engines.segments import (
    CPU,
    JNP,
    KERNELS,
    faults,
    readers,
    reductions,
    shards,
    slopes,
    spreads,
)
from jaxgpuops._engines.segments.jobs import (
    DROPPED,
    SHORT,
    Backend,
    Dots,
    Faults,
    Over,
    Reduce,
    Spread,
    flat,
    flat_weights,
    heads_of,
)
from jaxgpuops._engines.segments.locating import (
    Segments,
    flatten_examples,
    job_fields,
    on_one_device,
)
from jaxgpuops.extend import Op, Saved, define_op_over

TABLE, _ENTRIES = "V", "N"
COMBINERS = {"sum": reductions.SUM, "mean": reductions.MEAN, "max": reductions.MAX_OR_ZERO}


def table_terms(table: jax.Array, label: str = "f") -> tuple[str, str]:
    """Returns the `axes` terms of a table, and of one of its rows."""
    features = axes.numbered(label, table.ndim - 1)
    return f"{TABLE} {features}", features


def local_indices(table: jax.Array, indices: jax.Array, mesh_axes: MeshAxes) -> jax.Array:
    """Returns the flat indices, renumbered within this device's rows. The others are dropped."""
    return shards.local_rows(indices.ravel(), table.shape[0], mesh_axes.get(TABLE, ()))


def looked_up(backend: Backend, table: jax.Array, ids: jax.Array, over: Over = ()) -> jax.Array:
    """Returns `table[ids]` for a `[rows, width]` table: 0 if an id is DROPPED, and NaN if INVALID.

    The table's rows may be split over the mesh axes `over`, with `ids` renumbered for this device.
    """
    job = Spread(spreads.COPY, ids, table.shape[1], table.dtype, source=table, marks_invalid=True)
    rows = shards.summed(backend.spread(job), over)
    return backend.tied(rows, Faults(gather_indices=ids), [(table, faults.last_row())])


def _lookup(
    backend: Backend, *, table: jax.Array, indices: jax.Array, mesh_axes: MeshAxes
) -> jax.Array:
    ids = local_indices(table, indices, mesh_axes)
    rows = looked_up(backend, flat(table), ids, mesh_axes.get(TABLE, ()))
    return rows.reshape(*indices.shape, *table.shape[1:])


def _lookup_backward(
    backend: Backend,
    cotangent: jax.Array,
    _outputs: Any,
    *,
    table: jax.Array,
    indices: jax.Array,
    mesh_axes: MeshAxes,
) -> dict[str, jax.Array]:
    rows, gather_indices = flat(cotangent, indices.ndim), local_indices(table, indices, mesh_axes)
    job = Reduce(reductions.SUM, readers.ROWS, rows, gather_indices, table.shape[0], table.dtype)
    blame = faults.last_row(mesh_axes.get(TABLE, ()))
    gradient = backend.marked(
        backend.reduce(job).value, rows, Faults(gather_indices=gather_indices), blame
    )
    return {"table": gradient.reshape(table.shape)}


def is_smaller_than_its_lookup(table: jax.Array, indices: jax.Array) -> bool:
    """Whether the table is less to move between devices than the rows that are looked up."""
    return nominal_size(table.shape[:1]) <= nominal_size(indices.shape)


def _lookup_signature(table: jax.Array, indices: jax.Array) -> str:
    """If both arrays are split over one mesh axis, the one that comes first stays where it is."""
    rows, features = table_terms(table)
    terms = [f"table: {rows}", "indices: ..."]
    # On explicit axes the result's type must not depend on the sizes. `out_sharding` is for those.
    is_explicit = meshes.mesh_of([jax.typeof(table), jax.typeof(indices)]).explicit_axes
    if is_smaller_than_its_lookup(table, indices) and not is_explicit:
        terms.reverse()
    return f"{', '.join(terms)} -> result: ... {features}"


LOOKUP = define_op_over(
    "embedding_lookup",
    _lookup,
    _lookup_backward,
    JNP,
    KERNELS,
    CPU,
    axes=_lookup_signature,
    saves=Saved(["table", "indices"]),  # the table only for its sharding
    linear_in=["table"],
)


def _bags(indices: jax.Array, segments: Segments | None, over: Over) -> tuple[Segments, Any]:
    """Returns all the examples' bags as the segments of one flat array, and the bags' shape."""
    batch = indices.shape[:-1]
    if segments is not None:
        return flatten_examples(on_one_device(segments, over)), (*batch, segments.count)
    ids = lax.iota(jnp.int32, indices.size) // jax.core.max_dim(indices.shape[-1], 1)
    return Segments(ids, None, math.prod(batch), is_sorted=True), batch


def _bag(
    backend: Backend,
    *,
    table: jax.Array,
    indices: jax.Array,
    segments: Segments | None,
    weights: jax.Array | None,
    combiner: str,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    coding: Coding | None = None,
    dtype: Any = None,
    is_covered: bool = False,
    is_short: bool = False,
    length: int | None = None,
) -> dict[str, jax.Array]:
    segments, shape = _bags(indices, segments, mesh_axes.get(_ENTRIES, ()))
    reading = coding.for_a_job(flat(table), weights) if coding else dict(reader=readers.ROWS)
    job = Reduce(
        COMBINERS[combiner],
        values=flat(table),
        dtype=dtype or (table.dtype if weights is None else jnp.result_type(table, weights)),
        gather_indices=local_indices(table, indices, mesh_axes),
        weights=flat_weights(weights, indices.ndim),
        skips=True,
        is_covered=is_covered,
        is_short=is_short,
        length=None if mesh_axes.get(_ENTRIES) else length,
        wants_aux="ties" in wanted,
        wants_count="sizes" in wanted,
        **job_fields(segments),
        **reading,
    )
    state = shards.reduce(backend, job, mesh_axes.get(TABLE, ()) + mesh_axes.get(_ENTRIES, ()))
    features = job.row.shape if coding and coding.needs_whole_rows else table.shape[1:]
    factors = weights if weights is None else flat(weights, indices.ndim)
    blamed = [(job.values, faults.last_row()), (factors, faults.BAD_ENTRIES)]
    result = backend.tied(
        state.value, Faults(segments.ids, job.gather_indices, segments.bad), blamed
    )
    outputs = {"result": result.reshape(*shape, *features)}
    if job.wants_aux:
        outputs["ties"] = state.aux.reshape(outputs["result"].shape)
    if job.wants_count:
        outputs["sizes"] = state.count.reshape(shape)
    return outputs


def _bag_backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Mapping[str, Any],
    *,
    table: jax.Array,
    indices: jax.Array,
    segments: Segments | None,
    weights: jax.Array | None,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    coding: Coding | None = None,
    **_: Any,
) -> dict[str, jax.Array]:
    segments, shape = _bags(indices, segments, mesh_axes.get(_ENTRIES, ()))
    saved = {name: flat(a, len(shape)) for name, a in outputs.items() if a is not None}
    cotangent = flat(cotangent, len(shape))
    gather_indices = local_indices(table, indices, mesh_axes)
    factors = flat_weights(weights, indices.ndim)
    gradients, evidence = {}, (cotangent, Faults(segments.ids, gather_indices, segments.bad))
    if "table" in wanted:
        divisors = saved.get("sizes", saved.get("ties"))
        maxima = (
            {"per_segment": flat(table), "per_value": saved["result"]} if "ties" in saved else {}
        )
        job = Reduce(
            reductions.SUM,
            slopes.AT_THE_MAXIMA.reader if maxima else readers.ROWS,
            cotangent if divisors is None else widen(cotangent) / jnp.maximum(divisors, 1),
            jnp.where(segments.ids >= 0, gather_indices, DROPPED),
            table.shape[0],
            table.dtype,
            gather_indices=segments.ids,
            weights=factors,
            operands=maxima,
            of_cotangents=True,
        )
        blame = faults.last_row(mesh_axes.get(TABLE, ()))
        own = backend.marked(backend.reduce(job).value, *evidence, blame)
        total = shards.summed(own, mesh_axes.get(_ENTRIES, ()))
        gradients["table"] = total.reshape(table.shape)
    if weights is not None and "weights" in wanted:
        arrays: dict[str, Any] = dict(
            source=cotangent, x=flat(table), weights=factors, gather_indices=gather_indices
        )
        if coding:  # XLA fuses the decoding into the products
            backend = JNP
            arrays |= dict(x=coding.gathered(flat(table), gather_indices), gather_indices=None)
        dots = Dots(
            segments.ids, slopes.WHOLE, dtype=weights.dtype, heads=heads_of(factors), **arrays
        )
        own = backend.marked(backend.dots(dots), *evidence, faults.BAD_ENTRIES)
        total = shards.summed(own, mesh_axes.get(TABLE, ()))
        gradients["weights"] = total.reshape(weights.shape)
    return gradients


def _bag_signature(
    table: jax.Array,
    indices: jax.Array,
    segments: Segments | None,
    weights: Any,
    combiner: str,
    coding: Coding | None = None,
    **_: Any,
) -> str:
    # With a capital label, split features do not make the core sum `sizes` over the devices.
    rows, features = table_terms(table, "F" if combiner == "mean" else "f")
    if coding and coding.needs_whole_rows:
        rows, features = f"{TABLE} _", "_"
    entries, bags = ("... _", "...") if segments is None else (f"... {_ENTRIES}", "... _")
    inputs = {"table": rows, "indices": entries, "segments": entries, "segments.bad": "... _"}
    result = f"{bags} {features}"
    divisors = {"sum": {}, "mean": {"sizes": bags}, "max": {"ties": result}}[combiner]
    heads = "" if weights is None else axes.numbered("f", weights.ndim - indices.ndim)
    return axes.signature(inputs | {"weights": f"{entries} {heads}"}, {"result": result} | divisors)


def _bag_saves(combiner: str, **_: Any) -> Saved:
    outputs = {"sum": [], "mean": ["sizes"], "max": ["result", "ties"]}[combiner]
    return Saved(["table", "indices", "segments", "weights"], outputs)


def _define_bag(name: str, **options: Any) -> Op:
    options |= dict(axes=_bag_signature, saves=_bag_saves)
    return define_op_over(name, _bag, _bag_backward, JNP, KERNELS, CPU, **options)


_LINEAR_BAG = _define_bag("embedding_bag", linear_in=["table", "weights"])
BAGS = {"sum": _LINEAR_BAG, "mean": _LINEAR_BAG, "max": _define_bag("embedding_max_bag")}


def are_short(longest: Any) -> bool:
    """Returns whether bags of up to `longest` rows are accurate when added one by one."""
    return not jax.export.is_symbolic_dim(longest) and longest <= SHORT
