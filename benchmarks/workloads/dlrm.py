"""MLPerf's DLRM with cross layers, on Criteo's 26 tables: a whole step, and the tables alone."""

import dataclasses
import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import recommenders
from benchmarks.workloads.baselines import widen
from benchmarks.workloads.inputs import DTYPES, Floats, Ids, matrix, positive
from benchmarks.workloads.recommenders import DLRM_BAGS, DLRM_ROWS, EPS, LEARNING_RATE
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import WHOLE_STEPS, Function, Variants, Workload
from jaxgpuops._ops.tables import layout

WIDTH, DENSE_FEATURES, CROSS_LAYERS = 128, 13, 3

type Arrays = list[jax.Array]


class Size(NamedTuple):
    most_rows: int  # of a table
    batch: int
    hidden: int  # the unit of the dense layers' widths
    dtype: str

    @property
    def rows(self) -> tuple[int, ...]:
        return tuple(min(count, self.most_rows) for count in DLRM_ROWS)

    @property
    def buffer(self) -> layout.Buffer:
        collection = recommenders.dlrm(self.rows, DTYPES[self.dtype])
        [buffer] = layout.buffers_for(collection.tables, collection.stripes)
        return buffer

    @property
    def starts(self) -> np.ndarray:
        """For each column of the ids, where its table starts among the rows of all the tables."""
        return np.repeat(np.int32([*self.buffer.starts.values()]), DLRM_BAGS)


def _by_feature(ids: jax.Array) -> Arrays:
    return jnp.split(ids, list(itertools.accumulate(DLRM_BAGS[:-1])), axis=1)


# A step on the tables calls `model` on the pooled rows. That returns their gradient, as
# [batch, features, width], and the new state of the dense part.


def _ours(size: Size, model: Function, table: Any, squares: Any, ids: jax.Array) -> Arrays:
    collection = recommenders.dlrm(size.rows, table.dtype)
    state = recommenders.as_state(collection, rows=table, squares=squares)
    batch = dict(zip(collection.features, _by_feature(ids)))
    gradient, dense = model(list(collection.lookup(state, batch).values()))
    state = collection.update(state, batch, dict(zip(batch, jnp.unstack(gradient, axis=1))))
    [arrays] = state["buffers"].values()
    return [arrays["rows"], arrays["squares"], *dense]


def _plain(
    add_up: Function, size: Size, model: Function, table: Any, squares: Any, ids: jax.Array
) -> Arrays:
    """The baseline also keeps all the tables in one array, which spares it 25 sorts."""
    ids = size.buffer.stored_row(ids + size.starts)
    gradient, dense = model([widen(table[i]).sum(1).astype(table.dtype) for i in _by_feature(ids)])
    features = np.repeat(np.arange(len(DLRM_BAGS), dtype=np.int32), DLRM_BAGS)
    bags = jnp.arange(size.batch, dtype=jnp.int32)[:, None] * len(DLRM_BAGS) + features
    used, sums = add_up(len(table), ids.ravel(), bags.ravel(), gradient.reshape(-1, WIDTH))
    squares = squares.at[used].add(jnp.square(sums).mean(1), indices_are_sorted=True)
    steps = -LEARNING_RATE * sums / (jnp.sqrt(squares[used])[:, None] + EPS)
    promises = dict(indices_are_sorted=True, unique_indices=True)
    return [table.at[used].add(steps.astype(table.dtype), **promises), squares, *dense]


def _inputs(size: Size) -> tuple[Floats, Floats, Ids]:
    def make_ids() -> np.ndarray:
        parts = [data.table_ids(size.batch * bag, rows) for rows, bag in zip(size.rows, DLRM_BAGS)]
        return np.concatenate([part.reshape(size.batch, -1) for part in parts], 1)

    shape = size.buffer.shape
    ids = Ids((size.batch, sum(DLRM_BAGS)), make_ids)
    return Floats(shape, size.dtype, 0.1), positive(shape[0]), ids


def _plain_steps(size: Size) -> Variants:
    """Returns a step on the tables for each way to sum their gradients."""
    ids = _inputs(size)[-1]
    ways = recommenders.sums_by_row(lambda: ids.make() + size.starts)
    return {name: partial(_plain, add_up) for name, add_up in ways.items()}


def _tables_alone(size: Size) -> Workload:
    def model(pooled: Arrays) -> tuple[jax.Array, Arrays]:
        return recommenders.through_a_model(pooled), []

    return Workload(
        f"DLRM's 26 tables, {size.dtype}{list(size.buffer.shape)}, {size.batch} examples, "
        "row-wise Adagrad",
        recommenders.GROUP,
        _ours,
        _plain_steps(size),
        _inputs(size),
        updates=2,
    ).inside(lambda step, *inputs: step(size, model, *inputs))


def _dense_weights(hidden: int) -> dict[str, list[tuple[Floats, ...]]]:
    kernel = partial(matrix, "f32")

    def layers(*widths: int) -> list[tuple[Floats, ...]]:
        pairs = itertools.pairwise(widths)
        return [(kernel(*pair), Floats(pair[1:], "f32", 0.1)) for pair in pairs]

    joined = (len(DLRM_BAGS) + 1) * WIDTH
    return {
        "bottom": layers(DENSE_FEATURES, 2 * hidden, hidden, WIDTH),
        "cross": [(kernel(joined, 2 * hidden), *layers(2 * hidden, joined)[0])] * CROSS_LAYERS,
        "top": layers(joined, 4 * hidden, 4 * hidden, 2 * hidden, hidden, 1),
    }


def _logits(weights: Any, features: jax.Array, pooled: jax.Array) -> jax.Array:
    weights, x = jax.tree.map(lambda array: array.astype(pooled.dtype), weights), features
    for kernel, bias in weights["bottom"]:
        x = jax.nn.relu(x @ kernel + bias)
    x = first = jnp.concatenate([x, pooled.reshape(len(x), -1)], 1)
    for narrowing, widening, bias in weights["cross"]:
        x += first * (x @ narrowing @ widening + bias)
    for kernel, bias in weights["top"][:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    kernel, bias = weights["top"][-1]
    return widen(x @ kernel + bias)[:, 0]


def _whole(size: Size) -> Workload:
    """The dense part is the same jnp code in both contenders, and has optax's Adagrad."""
    leaves, structure = jax.tree.flatten(_dense_weights(size.hidden))
    optimizer = optax.adagrad(LEARNING_RATE)

    def step(of_tables: Function, loss: Function, table: Any, squares: Any, *rest: Any) -> Arrays:
        *dense, ids, features, clicks = rest
        weights, sums = dense[: len(leaves)], dense[len(leaves) :]

        def total(weights: Arrays, pooled: jax.Array) -> jax.Array:
            return loss(_logits(structure.unflatten(weights), features, pooled), clicks)

        def model(pooled: Arrays) -> tuple[jax.Array, Arrays]:
            slopes, gradient = jax.grad(total, (0, 1))(weights, jnp.stack(pooled, 1))
            before = optax.ScaleByRssState(sums), optax.EmptyState()
            changes, (after, _) = optimizer.update(slopes, before)
            return gradient, [*optax.apply_updates(weights, changes), *after.sum_of_squares]

        return of_tables(size, model, table, squares, ids)

    def plain_loss(logits: jax.Array, clicks: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, clicks).sum()

    table, squares, ids = _inputs(size)
    state = table, squares, *leaves, *[positive(*leaf.shape) for leaf in leaves]
    features = Floats((size.batch, DENSE_FEATURES), table.dtype)
    # The row of the tables alone shows that sorting by hand loses to `jnp.unique` on a GPU.
    plain = {name: f for name, f in _plain_steps(size).items() if name.startswith("jnp.unique")}
    return Workload(
        f"DLRM, {size.dtype}, {table.shape[0]} rows, {size.batch} examples",
        WHOLE_STEPS,
        partial(step, _ours, partial(jgo.sigmoid_binary_cross_entropy, reduction="sum")),
        {name: partial(step, of_tables, plain_loss) for name, of_tables in plain.items()},
        (*state, ids, features, positive(size.batch)),
        updates=len(state),
    )


def workloads(scale: Scale) -> list[Workload]:
    """The tables are cut to 2**21 rows each, and further for the check in float64."""
    size = Size(scale.batch(2**21), scale.batch(8192), scale.side(256), scale.half)
    checked = size._replace(most_rows=scale.batch(2**17))
    whole_checked = checked._replace(hidden=size.hidden // 4, dtype="f32")  # rounding flips ReLUs
    return [
        dataclasses.replace(_whole(size), checked_as=_whole(whole_checked)),
        dataclasses.replace(_tables_alone(size), checked_as=_tables_alone(checked)),
    ]
