"""Defines `Collection`, which looks up many embedding tables and trains them.

Tables of one width and dtype share one array, a buffer (`layout.py`). For each buffer, a batch is
packed (`batches.py`) and listed as uses of rows (`uses.py`). One op then pools or updates them on
each device (`placement.py`).
"""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import is_integer, public, wide
from jaxgpuops._engines.embeddings import codings
from jaxgpuops._engines.embeddings.passes import BAGS, are_short
from jaxgpuops._engines.embeddings.quantized import QuantizedRows
from jaxgpuops._engines.segments import rounding, shards
from jaxgpuops._engines.selection import checks
from jaxgpuops._ops.tables import batches, layout, passes, placement, retrieval
from jaxgpuops._ops.tables.batches import Group, Packed, Results
from jaxgpuops._ops.tables.layout import Buffer
from jaxgpuops._ops.tables.optimizers import Optimizer
from jaxgpuops._ops.tables.placement import Placement
from jaxgpuops._ops.tables.specs import Bags, Feature, Table
from jaxgpuops._ops.tables.uses import uses_of

type State = dict[str, Any]

_MOST_STRIPES = 2**15  # so that the product of two stripes' numbers fits int32


def _checked_specs(what: str, given: Any, type_: type) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given:
        raise ValueError(f"Collection: {what}={given!r}. Pass a dict of at least one, by name.")
    for name, spec in given.items():
        if not isinstance(name, str) or not isinstance(spec, type_):
            raise TypeError(
                f"Collection: {what} maps {name!r} to {spec!r}. "
                f"Map each name, a string, to a jaxgpuops.tables.{type_.__name__}."
            )
    return dict(given)


@dataclasses.dataclass(frozen=True, eq=False)
class Collection:
    """Embedding tables, the features that look them up, and the optimiser that trains them.

    Tables of one width and dtype share a buffer. All its features are pooled in one launch, and
    one sort and one pass over the used rows update it. The collection itself holds no arrays.

    A `batch` maps every feature to ids `[batch, bag]`, to one id each `[batch]`, or to `Bags`.
    A bag with an id outside its own table is NaN, and the update leaves that id out.

    Attributes:
      tables: Each `Table`, by name.
      features: Each `Feature`, by name.
      optimizer: Such as `rowwise_adagrad(0.01)`. Serving needs none.
      stripes: The parts that a buffer's rows are dealt out to. The number of devices must divide
        it, and a stored state keeps it for good.

    Example:
      >>> collection = jgo.tables.Collection(
      ...     tables={"item": jgo.tables.Table(rows=1000, width=2)},
      ...     features={"clicked": jgo.tables.Feature("item", "mean", ignore_index=-1)},
      ...     optimizer=jgo.tables.sgd(0.5),
      ... )
      >>> state = collection.from_arrays({"item": jnp.ones((1000, 2))})
      >>> batch = {"clicked": jnp.array([[7, 500], [7, -1]])}
      >>> pooled = collection.lookup(state, batch)
      >>> gradients = jax.grad(lambda pooled: pooled["clicked"].sum())(pooled)
      >>> state = collection.update(state, batch, gradients)
      >>> print(collection.to_arrays(state)["item"][jnp.array([7, 8, 500]), 0])
      [0.25 1.   0.75]
    """

    tables: Mapping[str, Table]
    features: Mapping[str, Feature]
    optimizer: Optimizer | None = None
    stripes: int = 768

    def __post_init__(self) -> None:
        tables = _checked_specs("tables", self.tables, Table)
        features = _checked_specs("features", self.features, Feature)
        object.__setattr__(self, "tables", {k: t.checked(k) for k, t in tables.items()})
        checked = {name: feature.checked(name, list(tables)) for name, feature in features.items()}
        object.__setattr__(self, "features", checked)
        if not isinstance(self.optimizer, Optimizer | None):
            raise TypeError(
                f"Collection: optimizer is a {type(self.optimizer).__name__}. Pass one from "
                "jaxgpuops.tables, such as rowwise_adagrad(0.01); those of optax are not fused."
            )
        if not is_integer(self.stripes, 1, _MOST_STRIPES):
            raise ValueError(
                f"Collection: stripes={self.stripes!r}. Pass an integer from 1 to {_MOST_STRIPES}."
            )

    def init(self, key: jax.Array) -> State:
        """A new state, whose rows are normal with a variance of 1 / width.

        Under a mesh they are split over all its devices, and the values do not depend on it.
        """
        return _drawn(self, key)

    def from_arrays(self, arrays: Mapping[str, ArrayLike]) -> State:
        """A new state from each table's `[rows, width]`, which is cast to the table's dtype.

        Under a mesh, a device gets only its own rows of NumPy arrays.
        """
        op = "Collection.from_arrays"
        batches.check_names(op, "arrays", arrays, "table", list(self.tables))
        given: dict[str, Any] = {
            name: a if isinstance(a, jax.Array) else np.asarray(a) for name, a in arrays.items()
        }
        for name, table in self.tables.items():
            where, shape = f"{op}: table {name!r}", (table.rows, table.width)
            arguments.promoted(where, given[name])
            arguments.same_shape(where, "the array", given[name], shape, "its rows and width")
        rows = {
            buffer.key: _stored(op, buffer, {name: given[name] for name in buffer.starts})
            for buffer in self._buffers
        }
        state = _blank(self)
        buffers = {key: {"rows": rows[key], **state["buffers"][key]} for key in rows}
        return state | {"buffers": buffers}

    def to_arrays(self, state: State) -> dict[str, jax.Array]:
        """A copy of each table, as `[rows, width]`. Quantised rows come back in float32."""
        return self._in_order(_unstored(self, state), self.tables)

    def abstract_state(self) -> State:
        """The state's shapes, dtypes and shardings on the current mesh, to restore one into."""
        types = jax.eval_shape(lambda: self.init(jax.random.key(0)))
        mesh, spec = jax.sharding.get_mesh(), Placement.of("Collection", self.stripes).spec

        def placed(type_: Any) -> jax.ShapeDtypeStruct:
            sharding: Any = jax.sharding.make_single_device_sharding(jax.local_devices()[0])
            if not mesh.empty:
                sharding = jax.NamedSharding(mesh, spec if type_.ndim else jax.P())
            return jax.ShapeDtypeStruct(type_.shape, type_.dtype, sharding=sharding)

        return jax.tree.map(placed, types)

    def lookup(
        self, state: State, batch: Mapping[str, Any], *, implementation: str | None = None
    ) -> dict[str, jax.Array]:
        """Each feature's `[batch, width]`, in its table's dtype, or float32 if that is quantised.

        A sequence gives the shape of its ids, and then `width`.
        """
        bags = batches.checked("Collection.lookup", batch, list(self.features))
        pooled = _lookup(self, state, bags, implementation=implementation)
        return self._in_order(pooled, self.features)

    def update(
        self,
        state: State,
        batch: Mapping[str, Any],
        gradients: Mapping[str, ArrayLike],
        *,
        implementation: str | None = None,
    ) -> State:
        """The state after a step of the optimiser, given the gradients of what `lookup` returned.

        Only rows that the batch uses change, and half-precision ones are rounded stochastically.
        It works in place if `jax.jit` is told to donate the state; otherwise JAX copies the tables.
        """
        op = "Collection.update"
        bags = batches.checked(op, batch, list(self.features))
        batches.check_names(op, "gradients", gradients, "feature", list(self.features))
        # A schedule runs here, since the jitted update would keep what it gave when it was traced.
        schedule = self.optimizer and self.optimizer.learning_rate
        rate = schedule(_checked_state(op, state)["step"]) if callable(schedule) else None
        return _update(self, state, bags, dict(gradients), rate, implementation=implementation)

    def nearest(
        self,
        state: State,
        table: str,
        queries: ArrayLike,
        k: int,
        *,
        metric: Literal["l2", "dot"] = "dot",
        implementation: str | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The scores and ids, each `[..., queries, k]`, of a table's k best rows for each query.

        It is `jaxgpuops.nearest` on the rows where they lie, split over devices or quantised.
        `table` is a table's name, and `queries` is `[..., queries, width]`.
        """
        return _nearest(self, state, table, queries, k, metric, implementation=implementation)

    def quantize(self, state: State, bits: int = 8) -> State:
        """A state for `lookup` alone, with `QuantizedRows` of 8 or 4 bits and no moments."""
        op = "Collection.quantize"
        arguments.one_of(op, "bits", bits, (8, 4))
        buffers = {}
        for buffer in self._buffers:
            rows = _arrays_of(op, state, buffer, is_trainable=True)["rows"]
            if buffer.width * bits % 8:
                raise ValueError(
                    f"{op}: tables {list(buffer.starts)} have the odd width {buffer.width}, and "
                    "two codes of 4 bits share a byte. Pass bits=8."
                )
            buffers[buffer.key] = {"rows": QuantizedRows.quantize(rows, bits)}
        return {"step": jnp.copy(state["step"]), "buffers": buffers}

    @functools.cached_property
    def _buffers(self) -> tuple[Buffer, ...]:
        return layout.buffers_for(self.tables, self.stripes)

    def _moment_shapes(self, buffer: Buffer) -> dict[str, tuple[int, ...]]:
        return {} if self.optimizer is None else self.optimizer.rule.shapes(*buffer.shape)

    def _groups(self, op: str, batch: Mapping[str, Bags]) -> list[Group]:
        groups = [Group.of(op, buffer, self.features, batch) for buffer in self._buffers]
        return [group for group in groups if group.members]

    @staticmethod
    def _in_order(found: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `found` in the declared order of `names`, since `jax.jit` sorts a dict."""
        return {name: found[name] for name in names}


def _checked_state(op: str, state: Any) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or not {"step", "buffers"} <= state.keys():
        raise TypeError(f"{op}: state is not a collection's. Pass what init or from_arrays gave.")
    return state


def _arrays_of(op: str, state: Any, buffer: Buffer, is_trainable: bool = False) -> dict[str, Any]:
    """A buffer's part of a state, once that is seen to be laid out as the buffer is."""
    state, tables = _checked_state(op, state), list(buffer.starts)
    if buffer.key not in state["buffers"]:
        versions = {int(v) for key in state["buffers"] for v in re.findall(r"^v(\d+)_", key)}
        if max(versions, default=0) > layout.VERSION:
            raise ValueError(
                f"{op}: state has format {max(versions)}, and this release reads up to "
                f"{layout.VERSION}. Upgrade jaxgpuops."
            )
        raise ValueError(
            f"{op}: state has no buffer {buffer.key!r} for tables {tables}, only "
            f"{list(state['buffers'])}. It was made for other names, rows, widths, dtypes or "
            "stripes. Use the Collection that made it; its to_arrays gives what from_arrays takes."
        )
    arrays = dict(state["buffers"][buffer.key])
    rows = arrays["rows"]
    is_quantized = isinstance(rows, QuantizedRows)
    if is_quantized and is_trainable:
        raise TypeError(f"{op}: tables {tables} are quantised. Pass the state that was trained.")
    dtype = buffer.dtype
    if getattr(rows, "shape", None) != buffer.shape or not (is_quantized or rows.dtype == dtype):
        raise ValueError(
            f"{op}: state holds {jax.tree.map(jax.typeof, rows)} for tables {tables}. Pass "
            f"{dtype}{list(buffer.shape)}, as init made it."
        )
    return arrays


@jax.jit(static_argnums=0)
def _blank(collection: Collection) -> State:
    """A new state without its rows."""
    place = Placement.of("Collection", collection.stripes)

    def zeros(buffer: Buffer, shape: tuple[int, ...]) -> jax.Array:
        return place.computed(lambda: jnp.zeros(shape, wide(buffer.dtype)), size=shape[0])

    buffers = {
        buffer.key: {k: zeros(buffer, s) for k, s in collection._moment_shapes(buffer).items()}
        for buffer in collection._buffers
    }
    return {"step": jnp.zeros((), jnp.int32), "buffers": buffers}


@jax.jit(static_argnums=0)
def _drawn(collection: Collection, key: jax.Array) -> State:
    place, state = Placement.of("Collection.init", collection.stripes), _blank(collection)

    def draw(buffer: Buffer, key: jax.Array) -> jax.Array:
        normal = jax.random.normal(key, buffer.shape, wide(buffer.dtype)) * buffer.width**-0.5
        stored = lax.broadcasted_iota(jnp.int32, buffer.shape, 0)
        is_used = buffer.unstored_row(stored) < buffer.used_rows
        return jnp.where(is_used, normal, 0).astype(buffer.dtype)

    for number, buffer in enumerate(collection._buffers):
        state["buffers"][buffer.key]["rows"] = place.computed(
            functools.partial(draw, buffer), jax.random.fold_in(key, number), size=buffer.shape[0]
        )
    return state


def _stored(op: str, buffer: Buffer, arrays: dict[str, Any]) -> jax.Array:
    place = Placement.of(op, buffer.stripes)
    if any(isinstance(array, jax.Array) for array in arrays.values()):
        return _dealt(buffer, arrays)
    joined = buffer.joined(arrays, np)
    if not place.axes:
        return jnp.asarray(buffer.dealt(joined))
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # under jit, where the devices are not known
        return _dealt(buffer, arrays)

    def share(index: Any) -> np.ndarray:
        return buffer.dealt(joined, index[0])

    return jax.make_array_from_callback(buffer.shape, jax.NamedSharding(mesh, place.spec), share)


@jax.jit(static_argnums=0)
def _dealt(buffer: Buffer, arrays: dict[str, Any]) -> jax.Array:
    place = Placement.of("Collection.from_arrays", buffer.stripes)
    return place.computed(
        lambda given: buffer.dealt(buffer.joined(given, jnp)), arrays, size=buffer.shape[0]
    )


@jax.jit(static_argnums=0)
def _unstored(collection: Collection, state: State) -> dict[str, jax.Array]:
    op, tables = "Collection.to_arrays", {}

    def table(buffer: Buffer, name: str, rows: Any) -> jax.Array:
        found = jax.tree.map(lambda stored: buffer.table(stored, name), rows)
        return found.dequantize() if isinstance(found, QuantizedRows) else found

    for buffer in collection._buffers:
        rows = _arrays_of(op, state, buffer)["rows"]
        place = Placement.of(op, buffer.stripes, *jax.tree.leaves(rows))
        for name, size in buffer.tables:
            tables[name] = place.computed(functools.partial(table, buffer, name), rows, size=size)
    return tables


def _pooled(group: Group, place: Placement, implementation: Any, rows: Any, packed: Packed) -> Any:
    """Runs on one device: pools the rows that it holds, and exchanges the sums."""
    table, coding, decoded = codings.stored("Collection.lookup", rows)
    dtype, uses = decoded or table.dtype, uses_of(group, packed, implementation)
    lengths = {member.longest_bag for member in group.members}
    is_short = all(are_short(length, implementation) for length in lengths)
    sums = BAGS["sum"](
        table=table,
        indices=shards.local_rows(uses.rows, len(table), place.axes),
        segments=uses.segments(group),
        weights=uses.weights,
        combiner="sum",
        coding=coding,
        is_covered=not group.ragged and all(member.columns for member in group.members),
        is_short=is_short,
        length=min(lengths) if is_short and len(lengths) == 1 and not group.ragged else None,
        dtype=wide(dtype) if place.devices > 1 else dtype,
        implementation=implementation,
    )
    return Results(*[place.summed(part).astype(dtype) for part in group.results_from(sums)])


@public("collection")
def _lookup(
    collection: Collection, state: State, batch: dict[str, Bags], *, implementation: str | None
) -> dict[str, jax.Array]:
    op, pooled = "Collection.lookup", dict[str, jax.Array]()
    for group in collection._groups(op, batch):
        rows = _arrays_of(op, state, group.buffer)["rows"]
        place = Placement.of(op, collection.stripes, *jax.tree.leaves(rows))
        loose = group.bags - group.batch * group.slots
        results = place.on_each_device(
            functools.partial(_pooled, group, place, implementation),
            rows,
            group.pack(batch),
            out=Results(place.spec_for(group.batch), place.spec_for(loose)),
        )
        given = jax.tree.leaves(batch)
        pooled |= group.by_feature(Results(*[placement.split_as(a, given) for a in results]))
    return pooled


@public("collection", "table", "k", "metric")
def _nearest(
    collection: Collection,
    state: State,
    table: str,
    queries: ArrayLike,
    k: int,
    metric: str,
    *,
    implementation: str | None,
) -> tuple[jax.Array, jax.Array]:
    op = "Collection.nearest"
    arguments.one_of(op, "table", table, list(collection.tables))
    [buffer] = [buffer for buffer in collection._buffers if table in buffer.starts]
    k, queries = checks.as_k(op, "k", k), arguments.as_real(op, queries)
    checks.check_queries(op, queries, buffer.width, metric)
    rows, flat = _arrays_of(op, state, buffer)["rows"], jax.lax.collapse(queries, 0, -1)
    place = Placement.of(op, collection.stripes, *jax.tree.leaves(rows))
    options: dict[str, Any] = dict(k=k, metric=metric, implementation=implementation)
    search = functools.partial(retrieval.on_a_device, buffer, table, place, **options)
    found = place.on_each_device(search, rows, flat, out=place.spec_for(len(flat)))
    scores, ids = (placement.split_as(a, [flat]).reshape(*queries.shape[:-1], k) for a in found)
    return scores, ids


def _stepped(
    group: Group,
    place: Placement,
    rule: Any,
    implementation: Any,
    arrays: dict[str, jax.Array],
    given: tuple[Packed, Results],
    rates: jax.Array,
    seed: jax.Array,
) -> dict[str, jax.Array]:
    """Runs on one device, and updates the rows that it holds."""
    packed, gradients = given
    flat = [part.reshape(-1, group.buffer.width) for part in gradients if part is not None]
    uses = uses_of(group, packed, implementation)
    updated = passes.UPDATE(
        buffer=arrays,
        targets=uses.rows,
        bags=uses.bags,
        weights=uses.weights,
        gradients=jnp.concatenate(flat),
        rates=rates,
        seed=seed,
        first_row=place.first_row(len(arrays["rows"])),
        all_rows=group.buffer.shape[0],
        rule=rule,
        outputs=tuple(arrays),
        implementation=implementation,
    )
    return dict(zip(arrays, updated))


@public("collection")
def _update(
    collection: Collection,
    state: State,
    batch: dict[str, Bags],
    gradients: dict[str, Any],
    scheduled_rate: Any,
    *,
    implementation: str | None,
) -> State:
    op, optimizer, buffers = "Collection.update", collection.optimizer, {}
    if optimizer is None:
        raise ValueError(f"{op}: optimizer=None. Give the Collection one, such as sgd(0.1).")
    for group in collection._groups(op, batch):
        buffer = group.buffer
        arrays = _arrays_of(op, state, buffer, is_trainable=True)
        moments = {name: array.shape for name, array in arrays.items() if name != "rows"}
        if moments != collection._moment_shapes(buffer):
            raise ValueError(
                f"{op}: state has the moments {moments} for tables {list(buffer.starts)}, but "
                f"{optimizer.rule} keeps {collection._moment_shapes(buffer)}. To change the "
                "optimiser, start from from_arrays(to_arrays(state))."
            )
        place = Placement.of(op, collection.stripes, arrays["rows"])
        rates = optimizer._rates(state["step"], scheduled_rate, wide(arrays["rows"].dtype))
        seed = rounding.seed_from(np.uint32(int(buffer.digest, 16)), state["step"])
        buffers[buffer.key] = place.on_each_device(
            functools.partial(_stepped, group, place, optimizer.rule, implementation),
            arrays,
            (group.pack(batch), group.pack_gradients(op, gradients)),
            rates,
            seed,
            out=place.spec,
        )
    return {**state, "step": state["step"] + 1, "buffers": {**state["buffers"], **buffers}}
