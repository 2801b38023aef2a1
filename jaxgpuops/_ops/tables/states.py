"""Makes a collection's state from a key or from arrays, and reads the tables out of one."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.embeddings.quantized import QuantizedRows, decoded
from jaxgpuops._ops.tables import batches
from jaxgpuops._ops.tables.copying import Holder, copied
from jaxgpuops._ops.tables.layout import Buffer
from jaxgpuops._ops.tables.placement import Placement
from jaxgpuops._ops.tables.schema import Schema, State, arrays_of


def _zeros(place: Placement, shape: tuple[int, ...], dtype: Any, spec: jax.P) -> jax.Array:
    return place.computed(lambda: jnp.zeros(shape, dtype), spec=spec)


def blank_rows(place: Placement, buffer: Buffer) -> jax.Array:
    """Returns a buffer of zeros."""
    return _zeros(place, buffer.shape, buffer.dtype, place.spec)


def first_moments(schema: Schema, place: Placement, buffer: Buffer) -> dict[str, jax.Array]:
    """Returns a buffer's moments as they are before any update, by their names in the state."""
    moments = schema.moments_of(buffer)

    def filled(role: str) -> jax.Array:
        layout = moments.layouts[role]
        optimizers = map(schema.optimizer_of, layout.starts)
        values = [optimizer.initial_accumulator for optimizer in optimizers if optimizer]
        stored = lax.broadcasted_iota(jnp.int32, moments.shape(role), 0)
        return layout.by_table(stored, values, wide(buffer.dtype))

    return {
        key: place.computed(functools.partial(filled, role), spec=place.spec)
        for role, key in moments.keys.items()
    }


def _with_table(
    place: Placement, buffer: Buffer, rows: jax.Array, name: str, table: jax.Array
) -> jax.Array:
    """Returns a buffer's `rows`, with one table replaced by `[rows, width]`."""
    target = Holder.stored(place, rows, buffer, name)
    return copied(place, len(table), Holder.plain(place, table), target)


def drawn_rows(
    op: str, schema: Schema, place: Placement, buffer: Buffer, key: jax.Array, names: Any
) -> jax.Array:
    """Returns a buffer's random rows. Only the tables in `names` get their own initialisers."""

    def normal(key: jax.Array) -> jax.Array:
        values = jax.random.normal(key, buffer.shape, wide(buffer.dtype)) * buffer.width**-0.5
        stored = lax.broadcasted_iota(jnp.int32, buffer.shape, 0)
        is_used = buffer.unstored_row(stored) < buffer.used_rows
        return jnp.where(is_used, values, 0).astype(buffer.dtype)

    def initialised(name: str, init: Any, shape: tuple[int, int], key: jax.Array) -> jax.Array:
        table, where = jnp.asarray(init(key, shape, buffer.dtype)), f"{op}: table {name!r}"
        arguments.same_shape(where, "what init returned", table, shape, "its rows and width")
        return table

    own_key = jax.random.fold_in(key, schema.buffers.index(buffer))
    rows = place.computed(normal, own_key, spec=place.spec)
    for name, count in buffer.tables:
        if (init := schema.tables[name].init) is not None and name in names:
            shape, number = (count, buffer.width), sorted(schema.tables).index(name)
            table = place.computed(
                functools.partial(initialised, name, init, shape),
                jax.random.fold_in(key, len(schema.buffers) + number),
                spec=place.spec_for_table(*shape),
            )
            rows = _with_table(place, buffer, rows, name, table)
    return rows


@jax.jit(static_argnums=0)
def _without_rows(schema: Schema) -> State:
    place = Placement.of("Collection", schema.stripes)
    buffers = {buffer.key: first_moments(schema, place, buffer) for buffer in schema.buffers}
    return {"step": jnp.zeros((), jnp.int32), "buffers": buffers}


@jax.jit(static_argnums=0)
def drawn(schema: Schema, key: jax.Array) -> State:
    """Returns a new state with random rows."""
    op = "Collection.init"
    place, state = Placement.of(op, schema.stripes), _without_rows(schema)
    for buffer in schema.buffers:
        rows = drawn_rows(op, schema, place, buffer, key, schema.tables)
        state["buffers"][buffer.key]["rows"] = rows
    return state


@jax.jit(static_argnums=0)
def _dealt(buffer: Buffer, arrays: dict[str, Any]) -> jax.Array:
    place = Placement.of("Collection.from_arrays", buffer.stripes)
    if place.devices == 1:
        return place.computed(
            lambda given: buffer.dealt(buffer.joined(given, jnp)), arrays, spec=place.spec
        )
    rows = blank_rows(place, buffer)
    for name, table in arrays.items():
        rows = _with_table(place, buffer, rows, name, table)
    return rows


def _stored(op: str, buffer: Buffer, arrays: dict[str, Any]) -> jax.Array:
    """Returns a buffer's rows. Of a NumPy array, a device gets only its own part."""
    place = Placement.of(op, buffer.stripes)
    on_host = {name: a for name, a in arrays.items() if isinstance(a, np.ndarray)}
    if not place.axes:
        if len(on_host) < len(arrays):
            return _dealt(buffer, arrays)
        return jnp.asarray(buffer.dealt(buffer.joined(arrays, np)))
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # under jit, where the devices are not known
        return _dealt(buffer, arrays)

    def sent(shape: tuple[int, ...], spec: jax.P, part_at: Any) -> jax.Array:
        return jax.make_array_from_callback(shape, jax.NamedSharding(mesh, spec), part_at)

    if len(on_host) < len(arrays):
        for name, table in on_host.items():
            spec = place.spec_for_table(*table.shape)
            arrays[name] = sent(table.shape, spec, np.asarray(table, buffer.dtype).__getitem__)
        return _dealt(buffer, arrays)
    joined = buffer.joined(arrays, np)
    return sent(buffer.shape, place.spec, lambda index: buffer.dealt(joined, index[0]))


def from_arrays(schema: Schema, arrays: Mapping[str, Any]) -> State:
    """Returns a new state with the given tables."""
    op = "Collection.from_arrays"
    batches.check_names(op, "arrays", arrays, "table", list(schema.tables))
    arrays = arguments.read_variables(dict(arrays))
    given: dict[str, Any] = {
        name: a if isinstance(a, jax.Array) else np.asarray(a) for name, a in arrays.items()
    }
    for name, table in schema.tables.items():
        where, shape = f"{op}: table {name!r}", (table.rows, table.width)
        arguments.promoted(where, given[name])
        arguments.same_shape(where, "the array", given[name], shape, "its rows and width")
    rows = {
        buffer.key: _stored(op, buffer, {name: given[name] for name in buffer.starts})
        for buffer in schema.buffers
    }
    state = _without_rows(schema)
    return state | {"buffers": {key: {"rows": rows[key], **state["buffers"][key]} for key in rows}}


def _read_out(place: Placement, buffer: Buffer, name: str, rows: Any) -> jax.Array:
    """Returns one table in its own order, from a buffer's rows, which may be quantised."""
    shape = dict(buffer.tables)[name], buffer.width
    spec, stored, dtype = place.spec_for_table(*shape), rows, buffer.dtype
    decode: Any = jnp.asarray
    if isinstance(rows, QuantizedRows):
        stored, dtype = rows.data, np.dtype(np.float32)
        decode = functools.partial(decoded, bits=rows.bits)
    if place.devices == 1:
        return place.computed(lambda a: decode(buffer.table(a, name)), stored, spec=spec)
    target = Holder.plain(place, _zeros(place, shape, dtype, spec))
    return copied(place, shape[0], Holder.stored(place, stored, buffer, name), target, decode)


@jax.jit(static_argnums=(0, 1))
def to_arrays(schema: Schema, names: tuple[str, ...], state: State) -> dict[str, jax.Array]:
    """Returns the named tables, each as `[rows, width]`."""
    op, tables = "Collection.to_arrays", {}
    for name in names:
        buffer = schema.buffer_of(name)
        rows = arrays_of(op, state, buffer)["rows"]
        place = Placement.of(op, buffer.stripes, *jax.tree.leaves(rows))
        tables[name] = _read_out(place, buffer, name, rows)
    return tables


def quantized(op: str, schema: Schema, state: State, bits: int) -> State:
    """Returns a state with `QuantizedRows`, and no moments."""
    arguments.one_of(op, "bits", bits, (8, 4))
    buffers = {}
    for buffer in schema.buffers:
        rows = arrays_of(op, state, buffer, is_trainable=True)["rows"]
        if buffer.width * bits % 8:
            raise ValueError(
                f"{op}: tables {list(buffer.starts)} have the odd width {buffer.width}, and "
                "two codes of 4 bits share a byte. Pass bits=8."
            )
        buffers[buffer.key] = {"rows": QuantizedRows.quantize(rows, bits)}
    return {"step": jnp.copy(state["step"]), "buffers": buffers}


def abstract(schema: Schema, bits: int | None) -> State:
    """Returns the types of a state's arrays, with their shardings on the current mesh."""
    op = "Collection.abstract_state"
    place, mesh = Placement.of(op, schema.stripes), jax.sharding.get_mesh()

    def blank() -> State:
        state = _without_rows(schema)
        for buffer in schema.buffers:
            state["buffers"][buffer.key]["rows"] = blank_rows(place, buffer)
        return state if bits is None else quantized(op, schema, state, bits)

    def placed(type_: Any) -> jax.ShapeDtypeStruct:
        sharding: Any = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
        if not mesh.empty:
            sharding = jax.NamedSharding(mesh, place.spec if type_.ndim else jax.P())
        return jax.ShapeDtypeStruct(type_.shape, type_.dtype, sharding=sharding)

    return jax.tree.map(placed, jax.eval_shape(blank))
