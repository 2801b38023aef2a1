"""The scans' ops. The recurrence's passes are written once, over `reference.py` and `plans.py`.

A sequence may be split over devices. Each device then finds the map `h -> product * h + final` of
its own steps, the devices exchange those, and each scans again from the state that enters it.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._engines.segments.jobs import Over
from jaxgpuops._ops.scans import cpu, reference, selective_reference
from jaxgpuops._ops.scans.jobs import Arrays, Recurrence, Rows
from jaxgpuops._ops.scans.steps import last_step, shifted
from jaxgpuops.extend import LazyModule, Saved, declare_settings, define_op, define_op_over

_plans = LazyModule("jaxgpuops._ops.scans.plans")

for _name in ("recurrence", "recurrence_backward"):
    declare_settings(
        _name, "tile", "width", "steps", "warps", "stages", "programs", "walked", "radix", "vector"
    )
declare_settings("selective_scan", "chunk")
for _name in ("selective_scan", "selective_scan_backward"):
    declare_settings(_name, "channels", "warps", "spans")

_TIME = "T"


# A sequence that is split over devices.


def _is_first(over: Over, reverse: bool) -> jax.Array:
    """Whether this device has the first steps in a scan's direction."""
    return lax.axis_index(over) == (lax.axis_size(over) - 1 if reverse else 0)


def _step_before(x: jax.Array, first: Any, axis: int, reverse: bool, over: Over) -> Any:
    """Returns the step of `x` before this device's own, or `first` if there is none."""
    if not over:
        return first
    pairs = [(i + 1, i) if reverse else (i, i + 1) for i in range(lax.axis_size(over) - 1)]
    passed = lax.ppermute(last_step(x, axis, reverse), over, pairs)
    return passed if first is None else jnp.where(_is_first(over, reverse), first, passed)


def _on_this_device(scan: Callable[..., Arrays], job: Recurrence, over: Over) -> Recurrence:
    """Returns the job with the state that enters this device's steps as its `initial`."""
    if not over:
        return job
    own = scan(job.but(initial=None), wanted=("product", "final"))
    axis = job.b.ndim + job.axis
    products, finals = (
        lax.all_gather(own[name], over, axis=axis, tiled=True) for name in ("product", "final")
    )
    first = jnp.zeros_like(own["final"]) if job.initial is None else job.initial
    entering = reference.entering(job.but(initial=first), products, finals)
    return job.but(initial=lax.dynamic_index_in_dim(entering, lax.axis_index(over), axis))


# linear_recurrence


def _recurrence_signature(*, axis: int, **_others: Any) -> str:
    term = f"... _ {_TIME} {axes.numbered('c', -axis - 1)}"
    return axes.signature(dict.fromkeys(("b", "a", "resets", "initial"), term), {"h": term})


def _recurrence(
    backend: Any, *, mesh_axes: MeshAxes, has_constant_gates: bool, **fields: Any
) -> jax.Array:
    job = _on_this_device(backend.recurrence, Recurrence(**fields), mesh_axes.get(_TIME, ()))
    return backend.recurrence(job, wanted=("out",))["out"]


def _gradients(
    adjoint: Callable[..., Arrays],
    cotangent: jax.Array,
    h: jax.Array | None,
    forward: Recurrence,
    wanted: Collection[str],
    over: Over = (),
    has_constant_gates: bool = False,
) -> Arrays:
    job = forward.but(b=cotangent, initial=None, reverse=not forward.reverse, dtype=forward.b.dtype)
    job = _on_this_device(functools.partial(adjoint, h=None, edge=None), job, over)
    edge = None
    if h is not None:
        edge = _step_before(h, forward.initial, job.axis, forward.reverse, over)
    names = {"b": "out", "a": "da", "initial": "final"}
    found = adjoint(job, h=h, edge=edge, wanted=[names[name] for name in sorted(wanted)])
    gradients = {name: found[names[name]] for name in wanted}
    if over and "a" in wanted and has_constant_gates:
        gradients["a"] = lax.psum(gradients["a"], over)
    if over and "initial" in wanted:
        own = jnp.where(_is_first(over, forward.reverse), gradients["initial"], 0)
        gradients["initial"] = lax.psum(own, over)
    return {name: g.astype(getattr(forward, name).dtype) for name, g in gradients.items()}


def _recurrence_backward(
    backend: Any,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    wanted: Collection[str],
    mesh_axes: MeshAxes,
    has_constant_gates: bool,
    **fields: Any,
) -> Arrays:
    forward, over = Recurrence(**fields), mesh_axes.get(_TIME, ())
    return _gradients(
        backend.adjoint, cotangent, outputs["h"], forward, wanted, over, has_constant_gates
    )


def _recurrence_backward_in_ops(
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    wanted: Collection[str],
    implementation: str | None,
    has_constant_gates: bool,
    **fields: Any,
) -> Arrays:
    """The gradients by the op itself, so that every order of derivative stays on its kernel."""

    def scan(job: Recurrence) -> jax.Array:
        options = {name: getattr(job, name) for name in fields}
        return RECURRENCE(
            **options, has_constant_gates=has_constant_gates, implementation=implementation
        )

    adjoint = functools.partial(reference.adjoint_by, scan)
    return _gradients(adjoint, cotangent, outputs["h"], Recurrence(**fields), wanted)


def _recurrence_saves(*, wanted: Collection[str], **_others: Any) -> Saved:
    """Only the gates' gradient needs the states."""
    return Saved(["a", "resets", "initial"], ["h"]) if "a" in wanted else Saved(["a", "resets"])


RECURRENCE = define_op_over(
    "linear_recurrence",
    _recurrence,
    _recurrence_backward,
    reference,
    _plans,
    cpu,
    axes=_recurrence_signature,
    saves=_recurrence_saves,
    linear_in=["b, initial"],
    backward_in_ops=_recurrence_backward_in_ops,
)


# segment_cumsum


def _cumsum_signature(*, data: jax.Array, ids: jax.Array, order: Any, **_others: Any) -> str:
    rows = _TIME if order is None else "_"  # a sorted order reaches across devices
    term = f"{rows} {axes.numbered('f', data.ndim - 1)}"
    return axes.signature({"data": term, "ids": rows, "order": rows}, {"sums": term})


def _cumsum(
    backend: Any,
    *,
    data: jax.Array,
    ids: jax.Array,
    order: jax.Array | None,
    exclusive: bool,
    reverse: bool,
    mesh_axes: MeshAxes,
    is_gradient: bool = False,
) -> jax.Array:
    """A recurrence without gates, which is reset wherever the id changes."""
    over = mesh_axes.get(_TIME, ())
    before = shifted(ids, _step_before(ids, 0, 0, reverse, over), 0, reverse)
    resets = jnp.expand_dims(ids != before, (0, *range(2, data.ndim + 1)))
    rows = Rows(ids, order, exclusive, is_gradient)
    job = Recurrence(None, data[None], resets, None, -data.ndim, reverse, data.dtype, rows)
    job = _on_this_device(backend.recurrence, job, over)
    return backend.recurrence(job, wanted=("out",))["out"][0]


def _cumsum_backward(
    backend: Any,
    cotangent: jax.Array,
    _outputs: Arrays,
    *,
    data: jax.Array,
    reverse: bool,
    mesh_axes: MeshAxes,
    **others: Any,
) -> Arrays:
    options = dict(reverse=not reverse, mesh_axes=mesh_axes, is_gradient=True, **others)
    return {"data": _cumsum(backend, data=cotangent, **options)}


CUMSUM = define_op_over(
    "segment_cumsum",
    _cumsum,
    _cumsum_backward,
    reference,
    _plans,
    axes=_cumsum_signature,
    saves=Saved(["ids", "order"]),
    linear_in=["data"],
)


# selective_scan

SELECTIVE_SCAN = define_op(
    "selective_scan",
    selective_reference.forward,
    axes=(
        "u: ... _ d, dt: ... _ d, A: d _, B: ... _ _, C: ... _ _, D: d, initial: ... d _, "
        "resets: ... _ -> y: ... _ d, final: ... d _, saved: ... _ d _"
    ),
    forward="jaxgpuops._ops.scans.selective_plans:forward",
    backward="jaxgpuops._ops.scans.selective_plans:backward",
    reference_backward=selective_reference.backward,
    saves=Saved(["u", "dt", "A", "B", "C", "D", "resets"], ["saved"]),
    results=("y", "final"),
)
