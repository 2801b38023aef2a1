"""Training steps that touch only the rows of a table that a batch uses.

`select` copies those rows out, so that the gradient is taken of them and not of the whole table.
`sgd` and `adagrad` then apply that gradient to the table.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import is_integer, public, wide, widen
from jaxgpuops._engines.embeddings.indices import checked_indices
from jaxgpuops._engines.embeddings.passes import LOOKUP
from jaxgpuops._engines.segments import rounding
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID, MOST_ROWS
from jaxgpuops._engines.update_rules import ROWWISE_ADAGRAD
from jaxgpuops._ops.sparse import distinct
from jaxgpuops._ops.sparse.passes import ADD_ROWS, TAKE_ROWS


class Rows(NamedTuple):
    """The rows of a table that a batch uses. `select` makes it.

    Attributes:
      ids: Each row's number in the table, once and in order. The slots that are left over
        hold `len(table)`, which `table.at[ids]` drops.
      values: The rows, to stand in for the table, and split over devices as its rows are.
      indices: The batch's indices into `values`. An ignored index becomes -1, so pass
        `ignore_index=-1` to `embedding_bag`. An index outside the table stays outside.
    """

    ids: jax.Array
    values: jax.Array
    indices: jax.Array


jax.export.register_namedtuple_serialization(Rows, serialized_name="jaxgpuops.sparse.Rows")


def _typed_parts(array: jax.Array) -> int:
    """The parts that an explicit mesh splits the first axis into."""
    sharding = jax.typeof(array).sharding
    return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[0]))


def _blocks(table: jax.Array) -> int:
    """A number of equal blocks of rows, such that every device holds whole ones."""
    mesh = meshes.mesh_of([jax.typeof(table)])
    devices = _typed_parts(table) * math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return 1 if jax.export.is_symbolic_dim(table.shape[0]) else math.gcd(devices, len(table))


def _in_blocks(array: jax.Array, blocks: int, padding: Any = 0) -> jax.Array:
    if missing := -len(array) % blocks:
        edges = [(0, missing)] + [(0, 0)] * (array.ndim - 1)
        array = jnp.pad(meshes.replicated(array), edges, constant_values=padding)
    if blocks % _typed_parts(array):
        array = meshes.replicated(array)
    return array.reshape(blocks, len(array) // blocks, *array.shape[1:])


def _take_rows(table: jax.Array, ids: jax.Array, implementation: str | None) -> jax.Array:
    if (blocks := _blocks(table)) == 1 or ids.size == 0:
        return LOOKUP(table=table, indices=ids, implementation=implementation)
    table, ids = _in_blocks(table, blocks), _in_blocks(ids, blocks)
    return lax.collapse(TAKE_ROWS(table=table, ids=ids, implementation=implementation), 0, 2)


def _add_rows(
    table: jax.Array,
    ids: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    key: jax.Array | None,
    implementation: str | None,
) -> jax.Array:
    is_random = key is not None and rounding.is_half(table.dtype)
    seed = jax.random.bits(key, (), jnp.uint32) if is_random else None  # type: ignore[arg-type]
    if (blocks := _blocks(table)) > 1 and ids.size:
        table, values = _in_blocks(table, blocks), _in_blocks(values, blocks)
        ids, scales = _in_blocks(ids, blocks, DROPPED), _in_blocks(scales, blocks)
    result = ADD_ROWS(
        table=table, ids=ids, values=values, scales=scales, seed=seed, implementation=implementation
    )
    return lax.collapse(result, 0, ids.ndim)


@public("ignore_index", "size")
def select(
    table: ArrayLike,
    indices: ArrayLike,
    *,
    ignore_index: int | None = None,
    size: int | None = None,
    implementation: str | None = None,
) -> Rows:
    """The rows of `table` that `indices` names, and the indices renumbered to match.

    Args:
      size: The most distinct rows that a batch may use; by default, one for each index. A step's
        time and memory grow with it, so a bound pays where indices repeat. If a batch uses more,
        the indices of its last rows become bad ones, which give NaN.

    Example:
      >>> table, indices = jnp.ones((1000, 2)), jnp.array([[7, 500], [7, 7]])
      >>> rows = jgo.sparse.select(table, indices)
      >>> gradient = jax.grad(lambda v: jgo.embedding_bag(v, rows.indices).sum())(rows.values)
      >>> print(jgo.sparse.sgd(table, rows, gradient, 0.25)[indices[0], 0])
      [0.25 0.75]
    """
    table = arguments.as_real("select", table)
    gather_indices = meshes.replicated(checked_indices("select", table, indices, ignore_index))
    if size is not None and not is_integer(size, 0, MOST_ROWS):
        raise ValueError(f"select: size={size!r} is not valid. Pass None, or an integer from 0 up.")
    is_symbolic = any(map(jax.export.is_symbolic_dim, (gather_indices.size, table.shape[0])))
    if size is None:
        size = gather_indices.size if is_symbolic else min(gather_indices.size, len(table))
    ids, ranks = distinct.numbered(gather_indices.ravel(), table.shape[0], size)
    ids = jnp.pad(ids, (0, 0 if is_symbolic else -size % _blocks(table)), constant_values=DROPPED)
    return Rows(
        jnp.where(ids == DROPPED, table.shape[0], ids),
        _take_rows(table, ids, implementation),
        jnp.where(ranks < size, ranks, INVALID).reshape(gather_indices.shape),
    )


def _checked(
    op: str, table: ArrayLike, rows: Rows, gradient: ArrayLike
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Returns the table, the gradient, the ids and a factor for each id.

    An id outside the table becomes DROPPED. The factor is NaN for a repeated id, and otherwise 1.
    """
    if not isinstance(rows, Rows):
        raise TypeError(f"{op}: rows is a {type(rows).__name__}. Pass what `select` returned.")
    table, gradient = arguments.as_real(op, table), arguments.as_real(op, gradient)
    ids = meshes.replicated(jnp.maximum(checked_indices(op, table, rows.ids), DROPPED))
    if ids.ndim != 1:
        raise ValueError(f"{op}: rows.ids has shape {ids.shape}. Pass one id for each row.")
    shape = (ids.size, *table.shape[1:])
    arguments.same_shape(op, "gradient", gradient, shape, "that of rows.values")
    would_race = distinct.is_repeated(ids, table.shape[0])
    return table, gradient, ids, jnp.where(would_race, jnp.nan, 1).astype(wide(table.dtype))


@public()
def sgd(
    table: ArrayLike,
    rows: Rows,
    gradient: ArrayLike,
    learning_rate: ArrayLike,
    *,
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The table after `table[rows.ids] -= learning_rate * gradient`.

    An id outside the table is dropped. A row that `rows.ids` names twice becomes NaN.

    With `key`, which must be a new one at each step, a half-precision table is rounded
    stochastically. Without it, a step under half the spacing of the table's values is lost.
    """
    table, gradient, ids, units = _checked("sgd", table, rows, gradient)
    scales = units * jnp.full(ids.shape, -jnp.asarray(learning_rate), units.dtype)
    return _add_rows(table, ids, gradient, scales, key, implementation)


@public()
def adagrad(
    table: ArrayLike,
    accumulator: ArrayLike,
    rows: Rows,
    gradient: ArrayLike,
    learning_rate: ArrayLike,
    *,
    eps: ArrayLike = 1e-8,
    key: jax.Array | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The table and the accumulator after a step of row-wise Adagrad.

    For each selected row, `accumulator += mean(gradient**2)` and then
    `table -= learning_rate * gradient / (sqrt(accumulator) + eps)`.
    The accumulator starts as `jnp.zeros(len(table))`. Bad ids and `key` are treated as in `sgd`.
    """
    table, gradient, ids, units = _checked("adagrad", table, rows, gradient)
    accumulator = arguments.as_real("adagrad", accumulator)
    why = "one value for each row of the table"
    arguments.same_shape("adagrad", "accumulator", accumulator, table.shape[:1], why)
    squares = meshes.replicated(ROWWISE_ADAGRAD.squared(widen(gradient))).ravel()
    accumulator = ADD_ROWS(
        table=accumulator, ids=ids, values=squares, scales=units, implementation=implementation
    )
    totals = widen(LOOKUP(table=accumulator, indices=ids, implementation=implementation))
    factors = ROWWISE_ADAGRAD.factor(totals, eps)
    scales = (-jnp.asarray(learning_rate) * factors).astype(wide(table.dtype))
    return _add_rows(table, ids, gradient, scales, key, implementation), accumulator
