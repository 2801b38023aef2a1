"""A collection's update on a CPU, which never holds a gradient row for every id of the batch.

A use is one id of the batch. This sorts the uses by row, and takes them in chunks that fit the
cache. If the uses far outnumber the rows, it sums all the rows' gradients at once, with no sort.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._engines.segments import CPU, readers, reductions
from jaxgpuops._engines.segments.indexing import scatter, take, total
from jaxgpuops._engines.segments.jobs import DROPPED, Reduce
from jaxgpuops._engines.segments.orders import kept
from jaxgpuops._ops.tables import reference
from jaxgpuops._ops.tables.reference import Update, stepped
from jaxgpuops.extend import setting

_MOST_USES = 512  # the most uses that are added one by one
_MANY_USES = 2  # from this many uses of the average row on, every row is summed
_CHUNK = 2**16  # the elements of the rows that a CPU works on at a time, which stay in its cache


def _compensated(partial: jax.Array, lost: jax.Array, term: jax.Array) -> tuple[Any, Any]:
    """A step of Kahan's summation: the new sum, and what its rounding has lost."""
    term += lost
    result = partial + term
    return result, jnp.where(jnp.isfinite(result), term - (result - partial), 0)


def _in_chunks(job: Update, size: int) -> dict[str, jax.Array]:
    """Steps through `size` sorted uses at a time. A row's unfinished sum goes to the next chunk."""
    held, width = job.buffer["rows"].shape
    targets = kept(job.targets, held)
    ends = targets != jnp.append(targets[1:], DROPPED - 1)

    def chunked(array: jax.Array, padding: Any) -> jax.Array:
        return jnp.pad(array, (0, -array.size % size), constant_values=padding).reshape(-1, size)

    def take_chunk(carry: Any, chunk: Any) -> tuple[Any, None]:
        (buffer, begun, lost), (ids, goes_on, slots, bags, weights) = carry, chunk
        terms = reference.terms_of(job, bags, weights)
        if size > _MOST_USES:
            sums = total(terms, slots, size)
        else:
            sums = scatter("add", 0, terms, slots, size)
        first, lost = _compensated(begun, lost, sums[0])
        sums = sums.at[0].set(first)
        handed = (
            jnp.where(goes_on, take(sums, slots[-1]), 0),
            jnp.where(goes_on & (slots[-1] == 0), lost, 0),
        )
        return (stepped(job, buffer, ids, sums), *handed), None

    # A chunk's runs have one slot each. `ids` has the rows of those that end in it.
    targets, ends = chunked(targets, DROPPED), chunked(ends, True)
    slots = jnp.where(targets >= 0, jnp.cumsum(ends, 1, jnp.int32) - ends, DROPPED)
    listed = jax.vmap(lambda rows, places: scatter("set", DROPPED, rows, places, size))
    ids = listed(targets, jnp.where(ends, slots, DROPPED))
    goes_on = (slots[:, -1] >= 0) & ~ends[:, -1]
    weights = None if job.weights is None else chunked(job.weights, 0)
    chunks = ids, goes_on, slots, chunked(job.bags, DROPPED), weights
    zeros = jnp.zeros(width, job.rates.dtype)
    return lax.scan(take_chunk, (job.buffer, zeros, zeros), chunks)[0][0]


def _on_every_row(job: Update) -> dict[str, jax.Array]:
    """Sums the gradient of every row, which needs no sort, and steps the rows that are used.

    Every device adds up all the rows, so that no sum depends on the mesh.
    """
    held = len(job.buffer["rows"])
    sums = Reduce(
        reductions.SUM,
        readers.ROWS,
        job.gradients,
        kept(job.first_row + job.targets, job.all_rows),
        job.all_rows,
        job.rates.dtype,
        gather_indices=job.bags,
        weights=job.weights,
        wants_count=True,
    )
    whole = CPU.reduce(sums)
    gradient, uses = (
        lax.dynamic_slice_in_dim(array, job.first_row, held) for array in (whole.value, whole.count)
    )
    ids = jnp.where(uses[:, 0] > 0, lax.iota(jnp.int32, held), DROPPED)
    return stepped(job, job.buffer, ids, gradient)


def update(job: Update) -> dict[str, jax.Array]:
    """Returns the buffer's rows and moments after the step."""
    uses, width = job.targets.size, job.gradients.shape[1]
    if uses >= _MANY_USES * job.all_rows:
        return _on_every_row(job)
    size = setting("update.chunk", min(max(_CHUNK // width, 16), _MOST_USES))
    return _in_chunks(job.sorted(), min(size, uses))
