"""Random cases of segment ops, graph ops and tables."""

from functools import partial

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.random_cases.dice import Dice
from benchmarks.workloads import messages, recommenders, segments, tables, updates
from benchmarks.workloads.baselines import widen
from benchmarks.workloads.graphs import Size
from benchmarks.workloads.inputs import Floats, table_ids
from benchmarks.workloads.segment_baselines import widened_name
from benchmarks.workloads.spec import Workload

_MOST_IDS = 2**24  # in a case of the usual size, as NumPy takes a second to make so many


def _rows(dice: Dice, low: int = 1, high: int = 2048) -> tuple[int, int]:
    """A number of ids, and the width of the row that each has."""
    rows, width = dice.shape((low, min(high, dice.elements / 64)))
    return min(rows, max(dice.elements // 4, _MOST_IDS)), width


def _segments(dice: Dice, op: str) -> Workload:
    name, shape = op.removeprefix("segment_"), _rows(dice)
    count = max(shape[0] // dice.between(2, 2000), 1)
    skew = dice.choice(["power law", "power law", "uniform", "one giant", "mostly empty"])
    if name == "prod":  # a product of many rows would underflow
        count, skew = max(shape[0] // dice.between(2, 8), 1), "power law"
    forms = ["sorted", "unsorted", "lengths", "offsets"]
    given = dice.choice(["sorted", "sorted", "unsorted"] if name in segments.STATISTICS else forms)
    return segments.segments("", name, shape, count, dice.dtype, skew, given)


def _graph(dice: Dice, op: str) -> Workload:
    name, heads = op.removeprefix("graph."), dice.choice([1, 1, 2, 3, 4, 8])
    edges, width = _rows(dice, 4 * heads, 512)
    size = Size(max(edges // dice.between(3, 200), 16), edges, max(width // heads, 1))
    skew = dice.choice(["power law", "uniform"])
    if name != "aggregate":
        return messages.message_op(name, size, heads, dice.dtype, skew)
    reduce, is_weighted = dice.choice(["sum", "sum", "mean", "max", "std"]), dice.chance(0.5)
    return messages.message_op(name, size, heads, dice.dtype, skew, reduce, is_weighted)


def _table(dice: Dice, widest: int = 512) -> tuple[tuple[int, int], tuple[int, int], str]:
    """The shapes of a table and of the ids of its bags, and how the ids are spread."""
    uses, width = _rows(dice, 4, widest)
    rows, bag = dice.size(16, max(dice.elements / width / 2, 16)), dice.size(1, min(uses, 200))
    return (rows, width), (uses // bag, bag), dice.choice(["zipf", "zipf", "uniform", "one hot id"])


def _lookup(dice: Dice, _op: str) -> Workload:
    shape, (bags, bag), _ = _table(dice, widest=8192)
    return tables.lookup("", *shape, bags * bag, dice.dtype)


def _ragged_bags(dice: Dice, _op: str) -> Workload:
    shape, (bags, bag), skew = _table(dice)
    count, given = max(bags * bag // tables.MEAN_BAG, 1), dice.choice(["lengths", "offsets"])
    return tables.bags("", *shape, count, dice.dtype, skew, given)


def _equal_bags(dice: Dice, op: str) -> Workload:
    shape, bags, skew = _table(dice)
    combiner = dice.choice(["sum", "mean", "max"])

    def plain(table: jax.Array, ids: jax.Array) -> jax.Array:
        return getattr(jnp, combiner)(widen(table)[ids], 1).astype(table.dtype)

    return Workload(
        f"{op} {combiner} {dice.dtype}{list(shape)}, {bags[0]} bags of {bags[1]}, {skew}",
        "",
        partial(jgo.embedding_bag, combiner=combiner),
        {widened_name(dice.dtype): plain},
        (Floats(shape, dice.dtype), table_ids(bags, shape[0], skew)),
    )


def _quantized_bags(dice: Dice, _op: str) -> Workload:
    (rows, width), bags, _ = _table(dice)
    return recommenders.quantized_bags(dice.choice([8, 4]), rows, width + width % 2, *bags)


def _update(dice: Dice, op: str) -> Workload:
    """A table with few rows gets steps so large that float16 overflows."""
    shape, bags, skew = _table(dice)
    return updates.table_step(op, shape, bags, dice.wide_range_dtype, skew)


_REDUCTIONS = ("sum", "sum", "mean", "max", "logsumexp", "softmax", *segments.STATISTICS)
GENERATORS = {
    _segments: tuple(f"segment_{name}" for name in _REDUCTIONS),
    _graph: tuple(f"graph.{name}" for name in ("aggregate", *messages.NAMES, messages.GATV2)),
    _lookup: ("embedding_lookup",) * 2,
    _ragged_bags: ("embedding_bag",),
    _equal_bags: ("embedding_bag",) * 2,
    _quantized_bags: ("embedding_bag",),
    _update: tuple(updates.OPTIMIZERS),
}
