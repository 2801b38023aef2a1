"""A step on one table with each optimiser: pool the bags, and update the rows that they use."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads import recommenders
from benchmarks.workloads.baselines import widen
from benchmarks.workloads.inputs import Floats, Shape, table_ids
from benchmarks.workloads.recommenders import EPS, GROUP, LEARNING_RATE
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Workload
from jaxgpuops.tables import Collection, Feature, Table

B1, B2 = 0.9, 0.999

type Arrays = dict[str, jax.Array]


class _Optimizer(NamedTuple):
    moments: tuple[str, ...] = ()
    is_rowwise: bool = False


OPTIMIZERS = {
    "tables.sgd": _Optimizer(),
    "tables.adagrad": _Optimizer(("squares",)),
    "tables.rowwise_adagrad": _Optimizer(("squares",), is_rowwise=True),
    "tables.adam": _Optimizer(("means", "squares")),
    "tables.rowwise_adam": _Optimizer(("means", "squares"), is_rowwise=True),
    "sparse.sgd": _Optimizer(),
    "sparse.adagrad": _Optimizer(("squares",), is_rowwise=True),
}


def _gradient(pooled: jax.Array) -> jax.Array:
    return recommenders.through_a_model([pooled])[:, 0]


def with_a_collection(optimizer: Any, arrays: Arrays, ids: Any, model: Any = None) -> Arrays:
    """Returns a table's arrays after one step. With one stripe, a buffer is the table as it is."""
    table = Table(*arrays["rows"].shape, arrays["rows"].dtype)
    collection = Collection({"t": table}, {"f": Feature("t")}, optimizer, stripes=1)
    before = recommenders.as_state(collection, **arrays)
    [after] = recommenders.step(collection, before, {"f": ids}, model)["buffers"].values()
    return after


def _with_selected_rows(name: str, state: Arrays, ids: jax.Array) -> Arrays:
    rows = jgo.sparse.select(state["rows"], ids)
    pooled, pullback = jax.vjp(lambda values: jgo.embedding_bag(values, rows.indices), rows.values)
    step = getattr(jgo.sparse, name)
    after = step(*state.values(), rows, *pullback(_gradient(pooled)), LEARNING_RATE)
    return dict(zip(state, jax.tree.leaves(after)))


def _pooled_gradient(table: jax.Array, ids: jax.Array) -> jax.Array:
    return _gradient(widen(table[ids]).sum(1).astype(table.dtype))


def _by_scatter(state: Arrays, ids: jax.Array) -> Arrays:
    steps = -LEARNING_RATE * _pooled_gradient(state["rows"], ids)
    return {"rows": state["rows"].at[ids].add(steps[:, None])}


def _by_distinct_rows(add_up: Function, state: Arrays, ids: jax.Array) -> Arrays:
    table, bags = state["rows"], jnp.arange(ids.size, dtype=jnp.int32) // ids.shape[1]
    used, direction = add_up(len(table), ids.ravel(), bags, _pooled_gradient(table, ids))
    promises = dict(indices_are_sorted=True, unique_indices=True)
    moved = {}
    if "squares" in state:
        square = jnp.square(direction)
        square = square.mean(1) if state["squares"].ndim == 1 else square
        if "means" in state:  # Adam's first step
            moved["means"] = B1 * state["means"][used] + (1 - B1) * direction
            moved["squares"] = B2 * state["squares"][used] + (1 - B2) * square
            direction, square = moved["means"] / (1 - B1), moved["squares"] / (1 - B2)
        else:
            moved["squares"] = square = state["squares"][used] + square
        direction /= jnp.sqrt(square).reshape(len(used), -1) + EPS
    after = {name: state[name].at[used].set(rows, **promises) for name, rows in moved.items()}
    steps = (-LEARNING_RATE * direction).astype(table.dtype)
    return after | {"rows": table.at[used].add(steps, **promises)}


def table_step(name: str, shape: Shape, bags: Shape, dtype: str, skew: str = "zipf") -> Workload:
    """`name` is one of `OPTIMIZERS`, and `bags` the shape of the ids."""
    module, optimizer = name.split(".")
    moments, is_rowwise = OPTIMIZERS[name]
    specs = {
        "rows": Floats(shape, dtype, 0.1),
        "means": Floats(shape, "f32", 0.1),
        "squares": Floats(shape[:1] if is_rowwise else shape, "f32", None),
    }
    names = ("rows", *moments)

    def by_position(step: Function, *arrays: jax.Array) -> list[jax.Array]:
        after = step(dict(zip(names, arrays)), arrays[-1])
        return [after[name] for name in names]

    ids = table_ids(bags, shape[0], skew)
    ways = recommenders.sums_by_row(ids.make)
    plain = {label: partial(_by_distinct_rows, add_up) for label, add_up in ways.items()}
    if not moments:
        plain = {label: plain[label] for label in ("sorted", "sorted, bounded")}
        plain["scatter"] = _by_scatter
    ours = partial(_with_selected_rows, optimizer)
    if module == "tables":
        ours = partial(with_a_collection, getattr(jgo.tables, optimizer)(LEARNING_RATE))
    return Workload(
        f"{name} {dtype}{list(shape)}, {bags[0]} bags of {bags[1]}, {skew}",
        GROUP,
        ours,
        plain,
        (*[specs[name] for name in names], ids),
        updates=len(names),
        slow=() if dtype == "f32" else ("scatter",),
    ).inside(by_position)


def workloads(scale: Scale) -> list[Workload]:
    """SGD is among the training steps, and the collection's row-wise Adagrad in DLRM's rows."""
    shape, bags = scale.matrix(2**21, 128), (scale.batch(32768), 32)
    names = ("tables.adagrad", "tables.adam", "tables.rowwise_adam", "sparse.adagrad")
    return [table_step(name, shape, bags, scale.half) for name in names]
