"""The linear recurrence on a CPU: the reference, on as many sequences at a time as fit the cache.

The reference's loop over a short sequence moves the time axis to the front and back again. For
many sequences at once, those two copies take longer than the loop.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
from jax import lax

from jaxgpuops._ops.scans import reference
from jaxgpuops._ops.scans.jobs import Arrays, Recurrence
from jaxgpuops._ops.scans.steps import summed_like

_GROUP_ELEMENTS = 2**14


def _in_groups(scan: Callable[..., Arrays], job: Recurrence, **arrays: Any) -> Arrays:
    """Returns `scan(job, **arrays)`, computed for a group of the first batch axis at a time."""
    has_batch = job.b.ndim + job.axis > 1  # the axis before time holds a complex number's parts
    is_large = job.b.size > 4 * _GROUP_ELEMENTS
    if not (has_batch and is_large and job.length <= reference.MOST_SERIAL_STEPS):
        return scan(job, **arrays)
    count, fields = len(job.b), dict(a=job.a, b=job.b, resets=job.resets, initial=job.initial)
    mapped = jax.tree.map(lambda x: x if len(x) == count else None, (fields, arrays))

    def of_one(own: Any) -> Arrays:
        pick = partial(jax.tree.map, lambda whole, part: whole[0] if part is None else part)
        own_fields, own_arrays = pick((fields, arrays), own)
        return _in_groups(scan, job.but(**own_fields), **own_arrays)

    size = _GROUP_ELEMENTS * count // job.b.size
    found = lax.map(of_one, mapped, batch_size=size if size > 1 else None)
    if "da" in found:
        assert job.a is not None
        found["da"] = summed_like(found["da"], job.a)
    return found


def recurrence(job: Recurrence, wanted: Collection[str]) -> Arrays:
    """As `reference.recurrence`."""
    return _in_groups(partial(reference.recurrence, wanted=wanted), job)


def adjoint(job: Recurrence, h: Any, edge: Any, wanted: Collection[str]) -> Arrays:
    """As `reference.adjoint`."""
    return _in_groups(partial(reference.adjoint, wanted=wanted), job, h=h, edge=edge)
