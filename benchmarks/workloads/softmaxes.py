"""Softmax, log-softmax and logsumexp."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks.workloads.baselines import also_checkpointed, widen, with_backward
from benchmarks.workloads.inputs import Shape
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Variants, Workload, of_op

GROUP = "softmax"

type Pair = tuple[jax.Array, jax.Array]
type Normaliser = Callable[[jax.Array, int], jax.Array]  # logsumexp, with the axis kept


def in_two_passes(x: jax.Array, axis: int) -> jax.Array:
    return jax.nn.logsumexp(widen(x), axis, keepdims=True)


def in_one_pass(x: jax.Array, axis: int) -> jax.Array:
    """The online softmax, as one reduction over pairs of a maximum and a sum."""

    def merge(left: Pair, right: Pair) -> Pair:
        (left_max, left_sum), (right_max, right_sum) = left, right
        decay = jnp.exp(-jnp.abs(left_max - right_max))
        total = jnp.where(
            left_max > right_max, left_sum + decay * right_sum, decay * left_sum + right_sum
        )
        return jnp.maximum(left_max, right_max), total

    x = widen(x)
    empty = (np.finfo(x.dtype).min, np.zeros((), x.dtype))
    row_max, total = jax.lax.reduce((x, jnp.ones_like(x)), empty, merge, (axis % x.ndim,))
    return jnp.expand_dims(row_max + jnp.log(total), axis)


# The normaliser of each baseline that has its gradient written by hand.
NORMALISERS = {"custom_vjp": in_two_passes, "online custom_vjp": in_one_pass}


def _softmax(axis: int, normaliser: Normaliser) -> Function:
    def forward(x: jax.Array) -> Pair:
        if normaliser is in_two_passes:  # the form that XLA knows how to fuse into one kernel
            y = jax.nn.softmax(widen(x), axis).astype(x.dtype)
        else:
            y = jnp.exp(x - normaliser(x, axis)).astype(x.dtype)
        return y, y

    def backward(y: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
        products = widen(y) * cotangent
        return ((products - y * products.sum(axis, keepdims=True)).astype(y.dtype),)

    return with_backward(forward, backward)


def _log_softmax(axis: int, normaliser: Normaliser) -> Function:
    def forward(x: jax.Array) -> Pair:
        y = (x - normaliser(x, axis)).astype(x.dtype)
        return y, y

    def backward(y: jax.Array, cotangent: jax.Array) -> tuple[jax.Array]:
        total = widen(cotangent).sum(axis, keepdims=True)
        return ((cotangent - jnp.exp(widen(y)) * total).astype(y.dtype),)

    return with_backward(forward, backward)


def _logsumexp(axis: int, normaliser: Normaliser) -> Function:
    def forward(x: jax.Array) -> tuple[jax.Array, Pair]:
        total = normaliser(x, axis)
        return total.squeeze(axis).astype(x.dtype), (x, total)

    def backward(saved: Pair, cotangent: jax.Array) -> tuple[jax.Array]:
        x, total = saved
        return ((jnp.exp(x - total) * jnp.expand_dims(cotangent, axis)).astype(x.dtype),)

    return with_backward(forward, backward)


def variants(name: str, axis: int = -1) -> Variants:
    by_hand = {"softmax": _softmax, "log_softmax": _log_softmax, "logsumexp": _logsumexp}[name]
    library = also_checkpointed({"jax": partial(getattr(jax.nn, name), axis=axis)})
    return library | {label: by_hand(axis, f) for label, f in NORMALISERS.items()}


def rows_op(group: str, name: str, shape: Shape, dtype: str, axis: int = -1) -> Workload:
    label = name if axis == -1 else f"{name} axis {axis}"
    ours = partial(getattr(jgo, name), axis=axis)
    return of_op(group, label, ours, variants(name, axis), dtype, shape)


def workloads(scale: Scale) -> list[Workload]:
    return [
        *[
            rows_op(GROUP, "softmax", scale.matrix(2**28 // length, length), scale.half)
            for length in (256, 4096, 16384, 32768, 65536, 262_144)
        ],
        *[
            rows_op(GROUP, name, scale.matrix(8192, 32768), scale.half)
            for name in ("log_softmax", "logsumexp")
        ],
    ]
