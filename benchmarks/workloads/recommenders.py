"""The parts of a step on a collection of tables, and bags of quantised rows."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks.workloads.baselines import IN_BOUNDS, count_distinct, widen
from benchmarks.workloads.inputs import Ids, table_ids
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Variants, Workload
from jaxgpuops._ops.tables import layout
from jaxgpuops.tables import Collection, Feature, Optimizer, Table

GROUP = "recommenders"
# MLPerf's DLRM on Criteo: each table's rows, and the ids in its bags.
DLRM_ROWS = (
    *(40_000_000, 39_060, 17_295, 7424, 20_265, 3, 7122, 1543, 63, 40_000_000, 3_067_956, 405_282),
    *(10, 2209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973),
    *(108, 36),
)
DLRM_BAGS = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)
LEARNING_RATE, EPS = 0.01, 1e-8


def dlrm(rows: tuple[int, ...], dtype: object, optimizer: Optimizer | None = None) -> Collection:
    tables = {f"{i:02}": Table(count, 128, dtype) for i, count in enumerate(rows)}
    features = {name: Feature(name) for name in tables}
    return Collection(tables, features, optimizer or jgo.tables.rowwise_adagrad(LEARNING_RATE, EPS))


def through_a_model(pooled: list[jax.Array]) -> jax.Array:
    """Returns a gradient `[batch, features, width]`, as from a model that XLA cannot fuse with."""
    return jax.lax.optimization_barrier(jnp.stack(pooled, 1))


def as_state(collection: Collection, **arrays: jax.Array) -> dict:
    """The state of a collection that has one buffer."""
    [buffer] = layout.buffers_for(collection.tables, collection.stripes)
    return {"step": jnp.int32(0), "buffers": {buffer.key: arrays}}


def step(collection: Collection, state: dict, batch: dict, model: Function | None = None) -> dict:
    """Returns the next state. `model` takes the list of pooled rows, and gives their gradients."""
    pooled = list(collection.lookup(state, batch).values())
    gradients = model(pooled) if model else jnp.unstack(through_a_model(pooled), axis=1)
    return collection.update(state, batch, dict(zip(collection.features, gradients)))


# Each of these returns the distinct rows, padded with `size` to the length `bound`, and the sum of
# each one's gradients.


def _by_unique(
    bound: int, size: int, rows: jax.Array, bags: jax.Array, gradient: jax.Array
) -> tuple:
    distinct, slots = jnp.unique(rows, return_inverse=True, size=bound, fill_value=size)
    return distinct, jax.ops.segment_sum(widen(gradient[bags]), slots, bound, mode=IN_BOUNDS)


def _by_sorting(
    bound: int, size: int, rows: jax.Array, bags: jax.Array, gradient: jax.Array
) -> tuple:
    rows, bags = jax.lax.sort_key_val(rows, bags)
    slots = jnp.cumsum(jnp.diff(rows, prepend=rows[:1]) != 0)
    distinct = jnp.full_like(rows, size, shape=bound).at[slots].set(rows, indices_are_sorted=True)
    sums = jax.ops.segment_sum(widen(gradient[bags]), slots, bound, True, mode=IN_BOUNDS)
    return distinct, sums


def sums_by_row(make_rows: Callable[[], np.ndarray]) -> Variants:
    """Returns the ways to sum a table's gradient by row, as `f(size, rows, bags, gradient)`.

    The plain ones leave room for every id to be distinct. The bounded ones are told how many of
    `make_rows()` are, which is the tightest bound that a user could give. `jgo.tables` needs none.
    """

    def plain(add_up: Function) -> Function:
        return lambda size, rows, *rest: add_up(len(rows), size, rows, *rest)

    def bounded(add_up: Function) -> Function:
        return lambda *args: add_up(count_distinct(make_rows()), *args)

    return {
        "jnp.unique": plain(_by_unique),
        "sorted": plain(_by_sorting),
        "jnp.unique, bounded": bounded(_by_unique),
        "sorted, bounded": bounded(_by_sorting),
    }


def quantized_bags(bits: int, rows: int, width: int, bags: int, bag: int) -> Workload:
    numbers = np.dtype(np.float32 if bits == 8 else np.float16)
    codes = width * bits // 8
    stored = rows, codes + 2 * numbers.itemsize  # bytes: the codes, a scale and a bias

    def make_table() -> np.ndarray:
        rng = np.random.default_rng(0)
        ends = rng.uniform(-1, 1, (rows, 2)).astype(numbers).view(np.uint8)
        return np.concatenate([rng.integers(0, 256, (rows, codes), np.uint8), ends], 1)

    def decoded(taken: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        ends = taken[..., codes:].reshape(*taken.shape[:-1], 2, numbers.itemsize)
        scale, bias = jnp.split(widen(jax.lax.bitcast_convert_type(ends, numbers)), 2, -1)
        steps = taken[..., :codes]
        if bits == 4:
            steps = jnp.stack([steps & 15, steps >> 4], -1).reshape(*taken.shape[:-1], -1)
        return steps, scale, bias

    def by_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
        steps, scale, bias = decoded(table[ids])
        return (steps * scale + bias).sum(1)

    def bias_apart(table: jax.Array, ids: jax.Array) -> jax.Array:
        steps, scale, bias = decoded(table[ids.ravel()])
        return (steps * scale).reshape(*ids.shape, -1).sum(1) + bias.reshape(bags, -1, 1).sum(1)

    return Workload(
        f"embedding_bag, {bits}-bit [{rows}, {width}], {bags} bags of {bag}",
        GROUP,
        lambda table, ids: jgo.embedding_bag(jgo.QuantizedRows.from_bytes(table, bits), ids),
        {"gather, decode": by_rows, "bias apart": bias_apart},
        (Ids(stored, make_table, np.uint8), table_ids((bags, bag), rows)),
    )


def workloads(scale: Scale) -> list[Workload]:
    sizes = scale.batch(2**22), 128, scale.batch(65536), 32
    return [quantized_bags(bits, *sizes) for bits in (8, 4)]
