"""Activations, alone and with a bias or a gate."""

from functools import partial

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import (
    Function,
    Shape,
    Variants,
    Workload,
    also_checkpointed,
    simple,
    widen,
)

GROUP = "activations"


def variants(name: str, biased: bool = False) -> Variants:
    def after_bias(function: Function) -> Function:
        return (lambda x, bias: function(x + bias)) if biased else function

    found = also_checkpointed({"jax": after_bias(getattr(jax.nn, name))})
    if name == "relu":  # which then saves one byte for each element
        found["where"] = after_bias(lambda x: jnp.where(x > 0, x, 0))
    return found


def activation(group: str, name: str, shape: Shape, dtype: str) -> Workload:
    return simple(group, name, getattr(jgo, name), variants(name), dtype, shape)


def with_bias(group: str, name: str, shape: Shape, dtype: str) -> Workload:
    def ours(x: jax.Array, bias: jax.Array) -> jax.Array:
        return getattr(jgo, name)(x, bias=bias)

    plain = variants(name, biased=True)
    return simple(group, f"{name} with bias", ours, plain, dtype, shape, shape[1:])


def _gelu_by_erf(x: jax.Array) -> jax.Array:
    """`jax.nn.gelu` takes `erfc`, which costs more and is more accurate far below 0."""
    return (widen(x) * (1 + jax.lax.erf(widen(x) * 0.5**0.5)) / 2).astype(x.dtype)


def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def split_and_gate(x: jax.Array) -> jax.Array:
    return gated(*jnp.split(x, 2, -1))


def workloads(scale: Scale) -> list[Workload]:
    square, half = scale.square, scale.half
    names = ("tanh", "sigmoid", "relu", "silu", "softplus", "elu", "gelu", "leaky_relu")
    exact = also_checkpointed({"jax": partial(jax.nn.gelu, approximate=False), "erf": _gelu_by_erf})
    split = also_checkpointed({"jax": split_and_gate})
    return [
        *[activation(GROUP, name, square, half) for name in names],
        simple(GROUP, "exact gelu", partial(jgo.gelu, approximate=False), exact, half, square),
        with_bias(GROUP, "gelu", square, half),
        simple(GROUP, "gated", jgo.gated, also_checkpointed({"jax": gated}), half, square, square),
        simple(GROUP, "gated halves", jgo.gated, split, half, square),
    ]
