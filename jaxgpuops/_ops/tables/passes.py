"""Defines the op that applies one optimiser step to the rows of a buffer that a batch uses.

A buffer is one array that holds several tables. A use is one id of the batch: a row of the buffer
(`targets`), a row of `gradients` (`bags`) and a weight. A lookup needs no op here: it is
`embedding_bag`, over all the buffer's features.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.embeddings.passes import TABLE
from jaxgpuops._engines.segments import rounding
from jaxgpuops._ops.tables import cpu, reference
from jaxgpuops._ops.tables.reference import Update
from jaxgpuops.extend import LazyModule, declare_settings, define_op

declare_settings("update", "unroll", "chunk")

_PLANS = LazyModule("jaxgpuops._ops.tables.plans")


def _update(
    update: Callable[[Update], dict[str, jax.Array]],
    *,
    buffer: dict[str, jax.Array],
    targets: jax.Array,
    seed: jax.Array,
    first_row: jax.Array,
    mesh_axes: MeshAxes,
    **fields: Any,
) -> dict[str, jax.Array]:
    """Updates this device's rows. It keeps every device's uses, so no sum depends on the mesh."""
    if TABLE in mesh_axes:
        first_row += lax.axis_index(mesh_axes[TABLE]) * buffer["rows"].shape[0]
    seed = rounding.from_row(seed, first_row)
    return update(Update(buffer, first_row, targets - first_row, seed=seed, **fields))


def _signature(buffer: dict[str, jax.Array], **_: Any) -> str:
    # Moments of only some tables stay beside their rows only if a device holds whole stripes.
    rows = TABLE if len({array.shape[0] for array in buffer.values()}) == 1 else "_"
    held = {name: f"{rows} {axes.whole(array.ndim - 1)}" for name, array in sorted(buffer.items())}
    uses = dict(targets="_", bags="_", weights="_", gradients="_ _")
    inputs = {f"buffer.{name}": term for name, term in held.items()}
    return axes.signature(
        inputs | uses | dict(rates="_ _", seed="", first_row="", max_norm=""), held
    )


UPDATE = define_op(
    "update_rows",
    functools.partial(_update, reference.update),
    axes=_signature,
    forward=functools.partial(_update, _PLANS.update),
    cpu=functools.partial(_update, cpu.update),
)
