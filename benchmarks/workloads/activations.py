"""Activations, alone and with a bias or a gate."""

from functools import partial

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads.baselines import also_checkpointed, widen
from benchmarks.workloads.inputs import Shape
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Variants, Workload, of_op

GROUP = "activations"
NAMES = ("tanh", "sigmoid", "relu", "silu", "softplus", "elu", "gelu", "leaky_relu")


def variants(name: str, biased: bool = False) -> Variants:
    def after_bias(function: Function) -> Function:
        return (lambda x, bias: function(x + bias)) if biased else function

    found = also_checkpointed({"jax": after_bias(getattr(jax.nn, name))})
    if name == "relu":  # which then saves one byte for each element
        found["where"] = after_bias(lambda x: jnp.where(x > 0, x, 0))
    return found


def activation(group: str, name: str, shape: Shape, dtype: str) -> Workload:
    return of_op(group, name, getattr(jgo, name), variants(name), dtype, shape)


def with_bias(group: str, name: str, shape: Shape, dtype: str) -> Workload:
    def ours(x: jax.Array, bias: jax.Array) -> jax.Array:
        return getattr(jgo, name)(x, bias=bias)

    plain = variants(name, biased=True)
    return of_op(group, f"{name} with bias", ours, plain, dtype, shape, shape[1:])


def _gelu_by_erf(x: jax.Array) -> jax.Array:
    """`jax.nn.gelu` takes `erfc`, which costs more and is more accurate far below 0."""
    return (widen(x) * (1 + jax.lax.erf(widen(x) * 0.5**0.5)) / 2).astype(x.dtype)


def gated(*arrays: jax.Array, activation: str = "silu") -> jax.Array:
    """Takes the gate and `up`, or one array that has them as its halves."""
    gate, up = jnp.split(arrays[0], 2, -1) if len(arrays) == 1 else arrays
    return getattr(jax.nn, activation)(gate) * up


def with_gate(label: str, activation: str, dtype: str, *shapes: Shape) -> Workload:
    ours, plain = (partial(function, activation=activation) for function in (jgo.gated, gated))
    label += " halves" * (len(shapes) == 1)
    return of_op(GROUP, label, ours, also_checkpointed({"jax": plain}), dtype, *shapes)


def workloads(scale: Scale) -> list[Workload]:
    square, half = scale.square, scale.half
    exact = also_checkpointed({"jax": partial(jax.nn.gelu, approximate=False), "erf": _gelu_by_erf})
    return [
        *[activation(GROUP, name, square, half) for name in NAMES],
        of_op(GROUP, "exact gelu", partial(jgo.gelu, approximate=False), exact, half, square),
        with_bias(GROUP, "gelu", square, half),
        with_gate("gated", "silu", half, square, square),
        with_gate("gated", "silu", half, square),
    ]
