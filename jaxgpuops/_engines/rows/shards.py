"""Adapts a job to the columns that one device holds, where a mesh splits the rows' own axis.

Labels are then counted from the device's first column, and the padding of an uneven split is
masked.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.rows.jobs import Job

type Uneven = Mapping[str, int]  # the whole length of each axis that is not split evenly

CLASSES = "C"  # the label of the rows' own axis in an op's signature


class Columns(NamedTuple):
    """This device's columns."""

    split_over: tuple[str, ...]  # the mesh axes that share each row
    first: jax.Array | int
    is_real: jax.Array | None  # for each column, if some are padding, whose content is arbitrary

    @classmethod
    def of(cls, count: int, mesh_axes: MeshAxes, uneven: Uneven) -> "Columns":
        """Returns the columns of this device, which holds `count` of them, padding included."""
        over = mesh_axes.get(CLASSES, ())
        first = lax.axis_index(over) * count if over else 0
        is_real = first + jnp.arange(count) < uneven[CLASSES] if CLASSES in uneven else None
        return cls(over, first, is_real)

    def of_job(self, job: Job) -> Job:
        """The job with its labels counted from the first column, and the padding masked."""
        if self.split_over:
            job = job.but(split_over=self.split_over, first_column=self.first)
        if self.split_over and job.labels is not None:
            job = job.but(labels=job.labels - self.first)
        if self.is_real is None:
            return job
        is_real = job.across(self.is_real)
        return job.but(where=is_real if job.where is None else job.where & is_real)


def on_this_device(job: Job, mesh_axes: MeshAxes, uneven: Uneven) -> Job:
    """Adapts a job that was written as if its rows were whole to this device's columns."""
    return Columns.of(job.x.shape[job.axis], mesh_axes, uneven).of_job(job)
