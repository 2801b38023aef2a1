"""Defines `Collection`, which looks up many embedding tables and trains them.

Tables of one width and dtype share one array, a buffer (`layout.py`). For each buffer, a batch is
packed (`batches.py`) and listed as uses of rows (`uses.py`). One op then pools them (`lookups.py`)
or updates them (`updates.py`) on each device (`placement.py`). The other methods make, convert and
describe states (`states.py`, `migration.py`, `descriptions.py`).
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments
from jaxgpuops._ops.tables import (
    batches,
    descriptions,
    lookups,
    migration,
    retrieval,
    states,
    updates,
)
from jaxgpuops._ops.tables.optimizers import Optimizer
from jaxgpuops._ops.tables.schema import Schema, State
from jaxgpuops._ops.tables.specs import Feature, Table


@dataclasses.dataclass(frozen=True, eq=False)
class Collection:
    """Embedding tables, the features that look them up, and the optimiser that trains them.

    Tables of one width and dtype share a buffer. All its features are pooled in one launch, and
    one sort and one pass over the used rows update it. The collection itself holds no arrays.

    A `batch` maps every feature to ids `[batch, bag]`, to one id each `[batch]`, or to `Bags`.
    Features may differ in their number of examples. A bag with an id outside its own table is NaN,
    and the update leaves that id out.

    Attributes:
      tables: Each `Table`, by name.
      features: Each `Feature`, by name.
      optimizer: Such as `rowwise_adagrad(0.01)`. A table's own overrides it. Serving needs none.
      stripes: The parts that a buffer's rows are dealt out to. The number of devices must divide
        it, and only `migrate` can change it for a stored state.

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
    _schema: Schema = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        schema = Schema.of(self.tables, self.features, self.optimizer, self.stripes)
        object.__setattr__(self, "_schema", schema)
        object.__setattr__(self, "tables", schema.tables)
        object.__setattr__(self, "features", schema.features)

    def init(self, key: jax.Array) -> State:
        """A new state, whose rows come from each table's `init`.

        Under a mesh they are split over all its devices, and the values do not depend on it.
        """
        return states.drawn(self._schema, key)

    def from_arrays(self, arrays: Mapping[str, ArrayLike]) -> State:
        """A new state from each table's `[rows, width]`, which is cast to the table's dtype.

        Its moments and its count of steps start again; `migrate` keeps them. Under a mesh, a
        device gets only its own rows of NumPy arrays.
        """
        return states.from_arrays(self._schema, arrays)

    def to_arrays(self, state: State, names: Iterable[str] | None = None) -> dict[str, jax.Array]:
        """A copy of each table, or of those in `names`, as `[rows, width]`.

        Quantised rows come back in float32. Under a mesh a table is split by rows if the devices
        divide them, else by columns if they divide those, and else not at all.
        """
        chosen = (
            [names] if isinstance(names, str) else list(self.tables if names is None else names)
        )
        for name in chosen:
            arguments.one_of("Collection.to_arrays", "names", name, list(self.tables))
        found = states.to_arrays(self._schema, tuple(chosen), state)
        return {name: found[name] for name in chosen}  # in order, since `jax.jit` sorts a dict

    def abstract_state(self, bits: int | None = None) -> State:
        """The state's shapes, dtypes and shardings on the current mesh, to restore one into.

        With `bits`, they are those of `quantize(state, bits)`.
        """
        return states.abstract(self._schema, bits)

    def lookup(
        self,
        state: State,
        batch: Mapping[str, Any],
        *,
        dtype: DTypeLike | None = None,
        implementation: str | None = None,
    ) -> dict[str, jax.Array]:
        """Each feature's `[batch, width]`. A sequence gives the shape of its ids, and then `width`.

        Args:
          dtype: That of the results, and so of their gradients. By default it is the table's. But
            it is float32 for quantised rows, and for float16, in which gradients would underflow.
        """
        bags = batches.checked("Collection.lookup", batch, list(self.features))
        checked = lookups.checked_dtype(dtype)
        pooled = lookups.lookup(self._schema, state, bags, checked, implementation=implementation)
        return {name: pooled[name] for name in self.features}

    def update(
        self,
        state: State,
        batch: Mapping[str, Any],
        gradients: Mapping[str, ArrayLike],
        *,
        skip: ArrayLike = False,
        max_norm: ArrayLike | None = None,
        implementation: str | None = None,
    ) -> State:
        """The state after a step of the optimisers, given the gradients of what `lookup` returned.

        Only rows that the batch uses change, and half-precision ones are rounded stochastically.
        A row and its moments stay as they are if its summed gradient is not finite, or is so large
        that the sum of its squares overflows. It works in place if `jax.jit` is told to donate the
        state; otherwise JAX copies the tables.

        Args:
          gradients: One for each feature. That of a frozen table's feature may be left out.
          skip: A boolean, which may be traced. If true, nothing changes, not even the step count.
          max_norm: A row's summed gradient is scaled down to this L2 norm if it is longer. If it
            is traced and not above 0, the step is skipped.
        """
        return updates.update(self._schema, state, batch, gradients, skip, max_norm, implementation)

    def migrate(
        self,
        state: State,
        old_collection: "Collection",
        *,
        renamed: Mapping[str, str | None] | None = None,
        key: jax.Array | None = None,
    ) -> State:
        """A state of this collection, from a `state` of `old_collection`, which is left as it is.

        It keeps the step count, and the rows and moments of every table that stays. A table's
        moments start again only if its kind of optimiser changes. Tables may be added, grown and
        renamed, and their dtypes and the stripes may change. It refuses to drop rows unasked.

        Args:
          renamed: Maps a table's old name to its new one, or to None to remove it.
          key: Draws the new rows, which get the values that `init(key)` would give them.

        Example:
          >>> from jaxgpuops.tables import Collection, Feature, Table
          >>> old = Collection({"item": Table(2, 1)}, {"seen": Feature("item")})
          >>> grown = Table(3, 1, init=jax.nn.initializers.zeros)
          >>> new = Collection({"film": grown}, {"seen": Feature("film")})
          >>> state = old.from_arrays({"item": jnp.array([[4.0], [5.0]])})
          >>> state = new.migrate(state, old, renamed={"item": "film"}, key=jax.random.key(0))
          >>> print(new.to_arrays(state)["film"][:, 0])
          [4. 5. 0.]
        """
        if not isinstance(old_collection, Collection):
            raise TypeError(
                f"Collection.migrate: old_collection is a {type(old_collection).__name__}. Pass "
                "the Collection that made the state; Collection.from_json reads a stored one."
            )
        return migration.migrate(self._schema, old_collection._schema, state, renamed, key)

    def to_json(self) -> str:
        """A description of the tables, features and optimisers, to store beside a checkpoint."""
        return descriptions.to_json(self._schema)

    @classmethod
    def from_json(
        cls, text: str, optimizer: Optimizer | Mapping[str, Optimizer] | None = None
    ) -> "Collection":
        """The collection that `to_json` described, which can restore, serve and migrate its state.

        JSON holds no functions, so a schedule must be given again to train on, and a table's
        `init` to draw rows.

        Args:
          optimizer: Replaces the collection's; or a dict by table name replaces the tables' own.
            One of another kind than was described is refused, as it would misread the moments.
        """
        schema = descriptions.from_json(text, optimizer)
        return cls(schema.tables, schema.features, schema.optimizer, schema.stripes)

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
        return retrieval.nearest(
            self._schema, state, table, queries, k, metric, implementation=implementation
        )

    def quantize(self, state: State, bits: int = 8) -> State:
        """A state for `lookup` alone, with `QuantizedRows` of 8 or 4 bits and no moments."""
        return states.quantized("Collection.quantize", self._schema, state, bits)
