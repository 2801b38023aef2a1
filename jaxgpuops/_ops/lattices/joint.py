"""A transducer's joint network, `activation(encoded + predicted) @ kernel + bias`, in chunks.

A cell is one frame and one state of one example, and has a row of logits. The heads' loop takes the
cells that count a chunk at a time, so only one chunk's logits and hidden rows exist at once. The
forward pass keeps two scores of each cell, and the backward pass computes the logits again.
"""

import dataclasses
from collections.abc import Set
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import nominal_size, wide
from jaxgpuops._core.call import Vmapped
from jaxgpuops._engines.chunks import loops, plans
from jaxgpuops._engines.chunks.loops import Arrays, Found
from jaxgpuops._engines.pointwise.activations import Activation
from jaxgpuops._engines.rows import Backend
from jaxgpuops._engines.rows.jobs import Job
from jaxgpuops._ops.lattices import formulas
from jaxgpuops._ops.lattices.reference import JointInput
from jaxgpuops._ops.lattices.transcripts import Transcripts

_INPUTS = frozenset(("encoded", "predicted"))
_MOST_CELLS = 2**30 - 2**24  # the loop numbers them in int32, and counts up to twice as far


@dataclasses.dataclass(frozen=True)
class Joint:
    """The static description of a joint network.

    Its methods take a `layer`: `encoded` and `predicted` with one batch axis, `kernel` and `bias`.
    """

    backend: Backend
    lattices: Any  # the module `reference` or `plans`
    activation: Activation
    blank: int
    precision: Any
    vmapped: Vmapped

    def arc_scores(self, layer: Arrays, transcripts: Transcripts) -> tuple[jax.Array, jax.Array]:
        """Returns the log-probabilities of each cell's blank and label; 0 in the padding."""
        plan = self._plan(layer, shares_kernel="kernel" not in self.vmapped.arguments)
        cells, dtype = _cells(layer, transcripts), wide(layer["encoded"].dtype)
        padded = _padded(layer, plan)

        def step(rows: Arrays) -> Found:
            _, job = self._logits(padded, rows)
            stats, _ = self.backend.sweep(job, emits=False)
            scores = formulas.arc_scores(job, stats, rows["labels"])
            return dict(zip(("blank", "label"), scores)), {}

        zeros = dict.fromkeys(("blank", "label"), jnp.zeros_like(cells["cells"], dtype))
        loop = loops.over_rows_that_count if self._skips(plan) else loops.over_every_row
        found, _ = loop(step, plan, cells, (zeros, {}))
        return found["blank"].reshape(_shape(layer)), found["label"].reshape(_shape(layer))

    def gradients(
        self,
        layer: Arrays,
        transcripts: Transcripts,
        weights: tuple[jax.Array, jax.Array],
        matters: jax.Array,
        wanted: Set[str],
    ) -> Arrays:
        """Returns the wanted gradients of minus the sum of `arc_scores` times their `weights`.

        Every backend but the reference may leave out the cells for which `matters` is false.
        """
        plan = self._plan(layer, "kernel" not in {*self.vmapped.arguments, *wanted})
        cells = _cells(layer, transcripts)
        cells |= dict(of_blank=weights[0].ravel(), of_label=weights[1].ravel())
        padded, loop = _padded(layer, plan), loops.over_every_row
        if self._skips(plan):
            cells["counts"], loop = matters.ravel(), loops.over_rows_that_count
        places = jnp.where(cells["counts"], jnp.cumsum(cells["counts"], dtype=jnp.int32) - 1, -1)
        zeros = {n: jnp.zeros_like(padded[n], wide(padded[n].dtype)) for n in sorted(wanted)}
        step, add = partial(self._terms, padded, wanted), partial(self._add, padded, places)
        _, found = loop(step, plan, cells, ({}, zeros), add)
        return {name: total[..., : layer[name].shape[-1]] for name, total in found.items()}

    def _plan(self, layer: Arrays, shares_kernel: bool) -> plans.Plan:
        (width, classes), itemsize = layer["kernel"].shape, layer["kernel"].dtype.itemsize
        examples, frames, states = _shape(layer)
        if nominal_size((examples, frames, states)) > _MOST_CELLS:
            raise ValueError(
                f"linear_transducer_loss: {examples} examples of {frames} frames and {states - 1} "
                f"labels have more than {_MOST_CELLS:,} cells. Pass fewer examples in each call."
            )
        sizes = examples * frames * states, width, classes, itemsize, self.vmapped.examples
        # A chunk also holds its hidden rows, and their cotangent.
        return plans.plan(self.backend.on_gpu, *sizes, shares_kernel, 2 * width * itemsize)

    def _skips(self, plan: plans.Plan) -> bool:
        """Returns whether to skip cells, in a loop of unknown length that JAX cannot reverse."""
        return self.backend.on_gpu or (plan.skips and not self.backend.is_differentiated)

    def _dot(self, subscripts: str, a: jax.Array, b: jax.Array, dtype: Any = None) -> jax.Array:
        return jnp.einsum(subscripts, a, b, precision=self.precision, preferred_element_type=dtype)

    def _input(self, layer: Arrays, rows: Arrays) -> JointInput:
        arrays = layer["encoded"], layer["predicted"], rows["cells"], rows["counts"]
        return JointInput(*arrays, self.activation)

    def _logits(self, layer: Arrays, rows: Arrays) -> tuple[jax.Array, Job]:
        """Returns a chunk's hidden rows, and the job for its logits."""
        hidden = self.lattices.joint_hidden(self._input(layer, rows))
        logits = self._dot("rh,hc->rc", hidden, layer["kernel"])
        return hidden, formulas.job_of(logits, self.blank, layer.get("bias"), overwrites=True)

    def _terms(self, layer: Arrays, wanted: Set[str], rows: Arrays) -> Found:
        """Returns a chunk's terms of the gradients. Those of the inputs are left to `_add`."""
        hidden, job = self._logits(layer, rows)
        weights = rows["of_blank"], rows["of_label"]
        dlogits = formulas.gradient(self.backend.sweep, job, rows["labels"], weights)
        terms, summed = {"cells": rows["cells"], "counts": rows["counts"]}, wide(dlogits.dtype)
        if "bias" in wanted:
            terms["bias"] = dlogits.sum(0, dtype=summed)
        if "kernel" in wanted:
            terms["kernel"] = self._dot("rh,rc->hc", hidden, dlogits, summed)
        if wanted & _INPUTS:
            terms["hidden"] = self._dot("rc,hc->rh", dlogits, layer["kernel"])
        return {}, terms

    def _add(self, layer: Arrays, places: jax.Array, sums: Arrays, terms: Arrays) -> Arrays:
        found = {name: total + terms[name] for name, total in sums.items() if name not in _INPUTS}
        if of_inputs := {name: total for name, total in sums.items() if name in _INPUTS}:
            add = self.lattices.add_joint_gradients
            found |= add(of_inputs, self._input(layer, terms), terms["hidden"], places)
        return found


def _shape(layer: Arrays) -> tuple[int, int, int]:
    """Returns the numbers of examples, frames and states."""
    return *layer["encoded"].shape[:2], layer["predicted"].shape[1]


def _cells(layer: Arrays, transcripts: Transcripts) -> Arrays:
    """Returns each cell's number, its label, and whether it is real."""
    shape = _shape(layer)
    labels = jnp.broadcast_to(transcripts.labels[:, None], shape).ravel()
    numbers = jnp.zeros_like(labels) + lax.iota(jnp.int32, labels.size)
    return dict(cells=numbers, labels=labels, counts=transcripts.has_cell(shape[1]).ravel())


def _padded(layer: Arrays, plan: plans.Plan) -> Arrays:
    """Returns the layer with the plan's number of classes. A bias of -inf bans the new ones."""
    kernel, bias = layer["kernel"], layer["bias"]
    arrays = {name: layer[name] for name in sorted(_INPUTS)}
    arrays["kernel"], new = loops.resized(kernel, 1, plan.classes), plan.classes - kernel.shape[1]
    if bias is None and not new:
        return arrays
    bias = jnp.zeros(kernel.shape[1:], kernel.dtype) if bias is None else bias
    bias = jnp.pad(bias.astype(wide(kernel.dtype)), (0, new), constant_values=-jnp.inf)
    return arrays | {"bias": bias}
