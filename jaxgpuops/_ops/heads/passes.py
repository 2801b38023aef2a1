"""The ops of the four language-model heads, which share one forward and one backward pass.

All take `x`, the weight matrix `kernel`, and `factors`: each row's weight in the loss, which is 0
for a row that is ignored. `chunks.py` does the work, a chunk of rows at a time.

A summed loss finds its gradients in the forward pass, while it has each chunk's logits. So does a
loss or log-probability for each row if the kernel is frozen, since the gradient of a row of `x`
then only needs multiplying by that row's cotangent. Any other result computes the logits again in
the backward pass. With fewer rows than `x` has columns, the gradient of the logits is smaller than
the kernel's, so that is saved, and the last product waits for backward.
"""

import dataclasses
import math
from collections.abc import Callable, Set
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import axes
from jaxgpuops._core.call import MeshAxes, Vmapped
from jaxgpuops._core.numerics import chain, times, zero_with_derivative
from jaxgpuops._engines import rows
from jaxgpuops._engines.cross_entropy import example_weights
from jaxgpuops._engines.rows import Backend
from jaxgpuops._engines.rows.shards import CLASSES, Uneven
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID
from jaxgpuops._ops.heads import losses
from jaxgpuops._ops.heads.chunks import Work, held_dtype
from jaxgpuops._ops.heads.formulas import DIFFERENTIABLE_STATS
from jaxgpuops._ops.heads.losses import Arrays, Chunk, cotangent_of
from jaxgpuops._ops.heads.routing import LOG_PROB_ALONE
from jaxgpuops._ops.heads.tokens import TokenLoss, TokenStats
from jaxgpuops.extend import Op, Saved

_ROW, _SCALAR = axes.BATCH, ""
_STATS = TokenStats._fields


@dataclasses.dataclass(frozen=True)
class _Head:
    """What differs between the heads: the function of a chunk's logits, arguments and results."""

    name: str
    of_logits: Callable[[Chunk], Arrays]
    own_terms: Callable[..., dict[str, str]]  # from the op's arguments and options
    results: tuple[str, ...]
    # In float16, cotangents are scaled so that the largest is about 2**lift. The logits' gradient
    # is that times the loss's derivative, and must neither underflow nor pass 2**16.
    lift: int = 4

    def terms(self, *, tables: tuple[str, ...], **inputs: Any) -> dict[str, str]:
        """Returns the arguments' `axes` terms. The kernels in `tables` are [classes, hidden]."""
        terms = {"x": "... ~x", "kernel": f"~kernel {CLASSES}", "factors": _ROW}
        terms |= self.own_terms(**inputs)
        return terms | {name: " ".join(reversed(terms[name].split())) for name in tables}

    def per_row(self, **inputs: Any) -> set[str]:
        """Returns the names of the arguments of which each row has its own part."""
        return {name for name, term in self.terms(**inputs).items() if term.startswith(_ROW)}


def _gradient_of(name: str) -> str:
    """The output of the forward pass that holds an argument's gradient."""
    return f"{name}_gradient"


def _as_pass(function: Callable[..., Arrays], head: _Head) -> Callable[..., Arrays]:
    """Makes a pass of `function(head, work, inputs, *leading)`, by describing its `Work`."""

    def run(
        backend: Backend,
        *leading: Any,
        wanted: Set[str],
        mesh_axes: MeshAxes,
        uneven: Uneven,
        vmapped: Vmapped,
        **inputs: Any,
    ) -> Arrays:
        terms = head.terms(**inputs)
        options = {name: value for name, value in inputs.items() if name not in terms}
        work = Work(backend, head.of_logits, terms, wanted, options, mesh_axes, uneven, vmapped)
        return function(head, work, inputs, *leading)

    return run


def _run(head: _Head, work: Work, inputs: Arrays, cotangents: Arrays, wanted: Set[str]) -> Arrays:
    """The wanted values and gradients, from the cotangents of each row's loss and statistics."""
    arrays = {n: inputs[n] for n in work.terms.keys() - {"factors"} if inputs[n] is not None}
    sizes = losses.row_sizes(list(cotangents.values()), inputs["factors"].ndim)
    arrays["is_needed"] = jnp.stack([size != 0 for size in sizes]).any(0)
    moving, lift = wanted & {"logits", *arrays}, None
    if moving and arrays["x"].dtype == jnp.float16:
        lift = losses.loss_scale(sizes, head.lift)
    arrays |= {name: c if lift is None else c * lift for name, c in cotangents.items()}
    weighs = "factors" in wanted
    wanted = wanted - {"factors"} | ({"unweighted"} if weighs else set())
    found = dataclasses.replace(work, wanted=wanted).run(dict(sorted(arrays.items())), weighs)
    return found if lift is None else found | {name: found[name] / lift for name in moving}


def _kernel_gradient(work: Work, inputs: Arrays, dlogits: jax.Array) -> jax.Array:
    """The kernel's gradient from that of the logits, which the forward pass has saved."""
    arrays = {name: inputs[name] for name in work.terms if inputs[name] is not None}
    arrays["is_needed"] = inputs["factors"] != 0
    if inputs["x"].dtype != jnp.float16:
        return work.kernel_gradient(arrays, dlogits)
    lift = losses.loss_scale([dlogits], 14)
    return work.kernel_gradient(arrays, (dlogits * lift).astype(jnp.float16)) / lift


def _invalid(inputs: Arrays) -> jax.Array:
    """Returns NaN for each label that is out of range, and 1 for any other."""
    factors, labels = inputs["factors"], inputs["labels"]
    is_invalid = labels == INVALID if inputs.get("several") else jnp.isnan(factors) & (labels < 0)
    return jnp.where(is_invalid, jnp.nan, 1).astype(factors.dtype)


def _is_ignored(inputs: Arrays, statistic: str) -> jax.Array:
    """Returns which entries of a statistic belong to a row, or to a label, that is ignored."""
    if statistic == "log_prob" and inputs.get("several"):
        return (inputs["labels"] == DROPPED) | (inputs["factors"][..., None] == 0)
    return inputs["factors"] == 0


def _of_statistics(inputs: Arrays, given: Arrays) -> Arrays:
    """Returns the statistics' cotangents as the chunks take them, from those of the results."""
    cotangents: Arrays = {}
    for result in (LOG_PROB_ALONE, *DIFFERENTIABLE_STATS):
        if (slope := given.get(result)) is not None:
            name = "log_prob" if result == LOG_PROB_ALONE else result
            slope = times(slope, _invalid(inputs)) if name == "log_prob" else slope
            slope, key = jnp.where(_is_ignored(inputs, name), 0, slope), cotangent_of(name)
            cotangents[key] = cotangents[key] + slope if key in cotangents else slope
    return cotangents


def _forward(head: _Head, work: Work, inputs: Arrays) -> Arrays:
    factors, wanted = inputs["factors"], work.wanted
    moving = {name for name in ("logits", *work.terms) if _gradient_of(name) in wanted}
    reported = {*wanted & set(_STATS), *["log_prob"] * (LOG_PROB_ALONE in wanted)}
    values = {*reported, *["unweighted"] * ("loss" in wanted)}
    cotangents = {"factors": factors}
    if moving:  # they are the gradients of the first result's sum
        cotangents |= _of_statistics(inputs, {head.results[0]: jnp.ones_like(factors)})
    found = _run(head, work, inputs, cotangents, moving | values)
    found["factors"] = found.get("unweighted")
    like = inputs | {"logits": inputs["x"]}
    outputs = {_gradient_of(name): found[name].astype(held_dtype(like[name])) for name in moving}
    if "loss" in wanted:
        each = example_weights.weighted(factors, found["unweighted"])
        outputs["loss"] = each.sum() if inputs["reduces"] else each
    if "log_prob" in reported:
        invalid, log_prob = _invalid(inputs), found["log_prob"]
        nonzero = jnp.where(jnp.isnan(invalid), 1 + zero_with_derivative(log_prob), log_prob)
        found["log_prob"] = chain(nonzero, invalid)
    for name in reported:
        nothing = -1 if name == "prediction" else 0
        outputs[name] = jnp.where(_is_ignored(inputs, name), nothing, found[name])
    if LOG_PROB_ALONE in wanted:
        outputs[LOG_PROB_ALONE] = outputs["log_prob"]
    return outputs


def _backward(head: _Head, work: Work, inputs: Arrays, cotangent: Any, outputs: Arrays) -> Arrays:
    given = cotangent if isinstance(cotangent, dict) else {"loss": cotangent}
    factors, of_loss, wanted = inputs["factors"], given.get("loss"), work.wanted
    dlogits = None if of_loss is None else outputs.get(_gradient_of("logits"))
    is_saved = dlogits is not None  # then only the kernel's gradient is wanted
    cotangents = {} if of_loss is None or is_saved else {"factors": times(factors, of_loss)}
    cotangents |= _of_statistics(inputs, given)
    moving = wanted - {"factors"} if of_loss is None else wanted
    found = _run(head, work, inputs, cotangents, moving) if cotangents else {}
    if dlogits is not None:
        of_the_loss = _kernel_gradient(work, inputs, dlogits)
        found["kernel"] = found.get("kernel", 0) + chain(given["loss"], of_the_loss)
    if "factors" in wanted:
        is_zero = of_loss is None
        found["factors"] = (
            jnp.zeros_like(factors) if is_zero else times(given["loss"], found["unweighted"])
        )
    return {name: found[name].astype(inputs[name].dtype) for name in wanted}


def _signature(head: _Head, *, reduces: bool, **inputs: Any) -> str:
    """The outputs are the results, and the gradients of the first result's sum."""
    terms, results = head.terms(**inputs), dict.fromkeys(head.results, _ROW)
    if "log_prob" in results:
        results["log_prob"] = terms["labels"]
    gradients = {_gradient_of(name): term for name, term in terms.items()}
    gradients[_gradient_of("logits")] = f"{_ROW} {CLASSES}"
    return axes.signature(terms, results | ({"loss": _SCALAR} if reduces else {}) | gradients)


def _saves(head: _Head, *, reduces: bool, wanted: Set[str], **inputs: Any) -> Saved:
    """Saves the arguments, and the gradients that the forward pass can find."""
    names, shape = list(head.terms(**inputs)), inputs["x"].shape
    if not reduces and not wanted <= head.per_row(**inputs):
        return Saved(names)
    gradients = {name: _gradient_of(name) for name in names}
    is_static = not any(map(jax.export.is_symbolic_dim, shape))
    if "kernel" in wanted and is_static and 0 < math.prod(shape[:-1]) < shape[-1]:
        del gradients["kernel"]
        return Saved(names, [_gradient_of("logits")], gradients)
    return Saved(names, gradients=gradients)


def _define(head: _Head) -> Op:
    def of_examples(
        mapped: Set[str], *, wanted: Set[str], implementation: Any, **inputs: Any
    ) -> Arrays | None:
        """The vmap rule: examples that share a kernel become the rows of one call.

        Each example sums its own losses. It returns None where the rule does not apply.
        """
        if "x" not in mapped:
            return None
        shape, own = inputs["x"].shape[:-1], []
        if loss := inputs.get("loss"):  # a number of each example becomes one of each of its tokens
            own = [name for name in loss.constants if name in mapped and inputs[name].ndim == 1]
            inputs |= {name: lax.broadcast_in_dim(inputs[name], shape, [0]) for name in own}
            inputs["loss"] = loss.with_extras(own)
        per_row = head.per_row(**inputs)
        if not mapped <= per_row:
            return None
        if not wanted <= {*head.results, *map(_gradient_of, ("logits", *per_row))}:
            return None
        for name in per_row - mapped:
            if inputs[name] is not None:
                inputs[name] = lax.broadcast(inputs[name], shape[:1])
        names = tuple(sorted(wanted))
        values = op(**inputs | {"reduces": False}, outputs=names, implementation=implementation)
        found = dict(zip(names, values))
        for name in found.keys() & {*["loss"] * inputs["reduces"], *map(_gradient_of, own)}:
            found[name] = found[name].sum(tuple(range(1, len(shape))))
        return found

    op = rows.define_op(
        head.name,
        _as_pass(_forward, head),
        _as_pass(_backward, head),
        axes=partial(_signature, head),
        saves=partial(_saves, head),
        results=head.results,
        vmap=of_examples,
    )
    return op


def _of_cross_entropy(**_: Any) -> dict[str, str]:
    return dict(bias=CLASSES, labels=_ROW, shares=_ROW, class_weights=CLASSES, z_loss=_SCALAR)


def _of_log_probs(*, several: bool = False, **_: Any) -> dict[str, str]:
    """With `several`, the labels are `[*batch, k]`, and may be `DROPPED` or `INVALID`."""
    return dict(bias=CLASSES, labels=f"{_ROW} _" if several else _ROW, scale=_SCALAR)


def _of_token_loss(*, loss: TokenLoss, **inputs: Any) -> dict[str, str]:
    constants = {name: axes.whole(len(inputs[name].shape)) for name in loss.constants}
    terms = _of_log_probs(**inputs)
    extras = {name: terms["labels"] if name in loss.of_labels else _ROW for name in loss.extras}
    return terms | extras | constants


def _of_kl_divergence(**_: Any) -> dict[str, str]:
    teacher = dict(teacher_x="... _", teacher_kernel=f"_ {CLASSES}", teacher_bias=CLASSES)
    return dict(bias=CLASSES, **teacher, scale=_SCALAR)


cross_entropy = _define(
    _Head("linear_cross_entropy", losses.cross_entropy, _of_cross_entropy, ("loss", *_STATS), 10)
)
log_probs = _define(
    _Head("linear_log_probs", losses.log_probs, _of_log_probs, (LOG_PROB_ALONE, *_STATS))
)
token_loss = _define(
    _Head("linear_token_loss", losses.token_loss, _of_token_loss, ("loss", *_STATS))
)
kl_divergence = _define(
    _Head("linear_kl_divergence", losses.kl_divergence, _of_kl_divergence, ("loss",))
)
