"""The activations' ops: one pointwise op for each formula, and the two forms of `gated`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core import arguments
from jaxgpuops._engines.pointwise.activations import ACTIVATIONS, Activation
from jaxgpuops._engines.pointwise.op import Pointwise
from jaxgpuops.extend import LazyModule, Saved, define_op

_plans = LazyModule("jaxgpuops._ops.activations.plans")


BY_NAME = {name: Pointwise(name, each.formula) for name, each in ACTIVATIONS.items()}
gated = Pointwise("gated")


# `gated_halves` is `gated` on one array `[..., 2, columns]`, which holds the gate and then `up`.


def _gated_halves(halves: jax.Array, *, activation: Activation) -> jax.Array:
    return _gate(activation, halves[..., 0, :], halves[..., 1, :])


def _gate(activation: Activation, gate: jax.Array, up: jax.Array) -> jax.Array:
    return (activation(arguments.widen(gate)) * arguments.widen(up)).astype(gate.dtype)


def _gated_halves_backward(
    cotangent: jax.Array, _outputs: Any, halves: jax.Array, *, activation: Activation
) -> dict[str, jax.Array]:
    """Stacks the two gradients, where JAX would pad each and add them."""
    _, pullback = jax.vjp(partial(_gate, activation), halves[..., 0, :], halves[..., 1, :])
    return {"halves": jnp.stack(pullback(cotangent), -2)}


gated_halves = define_op(
    "gated_halves",
    _gated_halves,
    axes="halves: ... _ columns -> y: ... columns",
    forward=_plans.gated_halves,
    backward=_plans.gated_halves_backward,
    reference_backward=_gated_halves_backward,
    saves=Saved(args=["halves"]),
)
