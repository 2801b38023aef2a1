"""Works out which classes `sample` keeps under `top_k` and `top_p`, for jnp and the kernels alike.

Either filter keeps a row's best classes down to some logit, so both come to one threshold for each
row: a `Cut`. The backend supplies the search for it.
"""

from collections.abc import Callable

import jax
from jax import lax

from jaxgpuops._engines.rows.shards import Columns
from jaxgpuops._engines.segments import shards
from jaxgpuops._engines.selection import cuts
from jaxgpuops._engines.selection.cuts import Cut, Weights
from jaxgpuops._ops.selection.draws import Filters

# find(weights, amount) -> the cut that keeps `amount`: a count, or a share of the whole mass.
type Find = Callable[[Weights, jax.Array], Cut]


def side_by_side(parts: jax.Array, columns: Columns) -> jax.Array:
    """Joins every device's `[rows, parts]` along the second axis."""
    over = columns.split_over
    return lax.all_gather(parts, over, axis=1, tiled=True) if over else parts


def row_maximum(parts: jax.Array, columns: Columns) -> jax.Array:
    """Returns the maximum of `[rows, parts]` over all devices. Unlike `pmax`, it keeps NaN."""
    return cuts.greatest(side_by_side(parts, columns))


def searched(
    weigh: cuts.Weigh,
    ways: int,
    x: jax.Array,
    weights: Weights,
    amount: jax.Array,
    columns: Columns,
) -> Cut:
    """Returns the cut that keeps `amount`, by a search through all the bits of the keys."""
    if weights.scale is not None:
        total = weigh(Cut.nowhere(x).key[:, None], None)[:, 0]
        amount = amount * shards.summed(total, columns.split_over)
    return cuts.search(weigh, x, amount, ways, columns.split_over, columns.first)


def cut_of(find: Find, x: jax.Array, row_max: jax.Array, filters: Filters) -> Cut | None:
    """Applies `top_k`, and then `top_p` to what is left. Returns None if there is neither."""
    cut = None if filters.top_k is None else find(Weights(), filters.top_k)
    if filters.top_p is None:
        return cut
    nucleus = find(Weights(cut, row_max, filters.scale), filters.top_p)
    floor = cut or Cut.nowhere(x)
    return nucleus.where((filters.top_p < 1) & nucleus.is_above(floor), floor)
