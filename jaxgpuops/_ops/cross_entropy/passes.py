"""The op of cross-entropy: its two passes, and what the forward pass saves.

It takes `logits`, dense `targets` if there are any, and the fields of an `ExampleWeights`. Beside
the `loss`, the forward pass can give each example's `unweighted` loss, the rows' statistics, and
`logits_gradient`, which a reduced loss saves so that backward only has to scale it. On a GPU, a job
with few logits or classes takes the kernel of `plans.py`; any other takes the row engine.
"""

from collections.abc import Set
from typing import Any

import jax

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._core.numerics import product, times
from jaxgpuops._engines import rows
from jaxgpuops._engines.cross_entropy import example_weights, formulas
from jaxgpuops._engines.cross_entropy.formulas import CROSS_ENTROPY, TARGET_GRADIENT, LossOptions
from jaxgpuops._engines.rows import Backend
from jaxgpuops._engines.rows.jobs import GATHERED, Job, Stats
from jaxgpuops._engines.rows.shards import CLASSES, Uneven, on_this_device
from jaxgpuops._triton.layouts import classes_follow_convolutions
from jaxgpuops.extend import LazyModule, Saved, declare_settings

type Arrays = dict[str, Any]

_plans = LazyModule("jaxgpuops._ops.cross_entropy.plans")

declare_settings("weighed_rows", "small", "narrow", "tile", "lone")


def _job(
    backend: Backend,
    mesh_axes: MeshAxes,
    uneven: Uneven,
    *,
    logits: jax.Array,
    targets: jax.Array | None,
    labels: jax.Array | None,
    shares: jax.Array | None,
    factors: jax.Array,
    class_weights: jax.Array | None,
    axis: int,
    options: LossOptions,
    **_: Any,
) -> Job:
    job = Job(
        logits,
        CROSS_ENTROPY,
        axis,
        paired=targets,
        column_weights=class_weights,
        labels=labels,
        label_weights=shares,
        row_factors=factors,
        options=options,
    )
    return formulas.shielded(backend, on_this_device(job, mesh_axes, uneven))


@classes_follow_convolutions
def _forward(
    backend: Backend,
    *,
    factors: jax.Array,
    reduces: bool,
    wanted: Set[str],
    mesh_axes: MeshAxes,
    uneven: Uneven,
    **inputs: Any,
) -> Arrays:
    job = _job(backend, mesh_axes, uneven, factors=factors, **inputs)
    emits = "logits_gradient" in wanted
    if backend.on_gpu and (found := _plans.in_one_launch(job, inputs, emits=emits)):
        found["logits_gradient"] = found.get("gradient")
        if wanted <= {"loss", "logits_gradient"}:
            return found
        if "row_max" in found:
            stats = Stats(**{name: found[name] for name in GATHERED})
        else:  # XLA drops this launch unless weights or targets get a gradient
            stats, _gradient = backend.sweep(job, emits=False)
        return found | stats._asdict() | dict(unweighted=formulas.unweighted_loss(job, stats))
    stats, gradient = backend.sweep(job.but(has_room="row_max" in wanted), emits=emits)
    unweighted = formulas.unweighted_loss(job, stats)
    losses = example_weights.weighted(factors, unweighted)
    loss = losses.sum() if reduces else losses
    return dict(loss=loss, logits_gradient=gradient, unweighted=unweighted, **stats._asdict())


@classes_follow_convolutions
def _backward(
    backend: Backend,
    cotangent: jax.Array,
    outputs: Arrays,
    *,
    factors: jax.Array,
    wanted: Set[str],
    mesh_axes: MeshAxes,
    uneven: Uneven,
    **inputs: Any,
) -> Arrays:
    stats = Stats(**{name: outputs[name] for name in GATHERED})
    job = _job(backend, mesh_axes, uneven, factors=product(factors, cotangent), **inputs)
    gradients: Arrays = formulas.weight_gradients(job, stats)
    gradients["factors"] = times(cotangent, outputs["unweighted"])
    if "logits" in wanted:
        found = None
        if backend.on_gpu:
            found = _plans.in_one_launch(job, inputs, emits=True, cotangent=cotangent)
        gradients["logits"] = found["gradient"] if found else backend.sweep(job, stats)[1]
    if "targets" in wanted:
        of_targets = job.but(formula=TARGET_GRADIENT, result_dtype=inputs["targets"].dtype)
        _, gradients["targets"] = backend.sweep(of_targets, stats)
    return gradients


def _signature(*, axis: int, reduces: bool, **_: Any) -> str:
    full, row = rows.terms(axis)
    weighed = dict(labels=row, shares=row, factors=row, class_weights=CLASSES, divisor="")
    return axes.signature(
        dict(logits=full, targets=full, **weighed, given=row),
        dict(loss="" if reduces else row, logits_gradient=full, unweighted=row)
        | dict.fromkeys(GATHERED, row),
    )


def _saves(*, one_pass: bool, **_: Any) -> Saved:
    return Saved(
        args=["logits", "targets", "given", *example_weights.ExampleWeights._fields],
        outputs=["unweighted", *GATHERED],
        gradients={"logits": "logits_gradient", "factors": "unweighted"} if one_pass else None,
    )


cross_entropy = rows.define_op("cross_entropy", _forward, _backward, axes=_signature, saves=_saves)
