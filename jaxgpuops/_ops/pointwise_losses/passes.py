"""The pointwise losses' ops: for each, its formula in jnp and in Triton.

`p` is a prediction or a probability, `x` a logit, and `t` the target. `if_yes` and `if_no` are the
logarithms for a target of 1 and of 0. Where a probability is 0, a gradient divides by `floor`.
"""

import jax
import jax.numpy as jnp

from jaxgpuops._engines.pointwise import scalars
from jaxgpuops._engines.pointwise.formula import Formula
from jaxgpuops._engines.pointwise.op import Pointwise
from jaxgpuops.extend import LazyModule

_kernels = LazyModule("jaxgpuops._kernels.pointwise_losses.formulas")


def _binary(p: jax.Array, t: jax.Array, floor: jax.Array) -> jax.Array:
    return -(t * scalars.log(p, floor) + (1 - t) * scalars.log_complement(p, floor))


def _multiclass(p: jax.Array, t: jax.Array, floor: jax.Array) -> jax.Array:
    return -(t * scalars.log(p, floor))


def _sigmoid_binary(x: jax.Array, t: jax.Array, pos_weight: jax.Array) -> jax.Array:
    yes, no = pos_weight * t, 1 - t
    if_yes = jnp.where((yes == 0) & (x == -jnp.inf), 0, scalars.softplus(-x))
    if_no = jnp.where((no == 0) & (x == jnp.inf), 0, scalars.softplus(x))
    return yes * if_yes + no * if_no


# The same values for a CPU. These forms share no part with the gradients, which XLA would store.


def _binary_on_cpu(p: jax.Array, t: jax.Array, floor: jax.Array) -> jax.Array:
    return (t - 1) * scalars.log_complement(p, floor) - t * scalars.log(p, floor)


def _sigmoid_binary_on_cpu(x: jax.Array, t: jax.Array, pos_weight: jax.Array) -> jax.Array:
    yes, no = pos_weight * t, 1 - t
    weight, size = jnp.where(x < 0, yes, no), jnp.abs(x)
    loss = weight * size + (yes + no) * jnp.log1p(jnp.exp(jnp.minimum(x, -x)))  # -|x|, not shared
    return jnp.where((weight == 0) & (size == jnp.inf), 0, loss)


squared_error = Pointwise(
    "squared_error", Formula(lambda p, t: jnp.square(p - t), _kernels.squared_error)
)
l2_loss = Pointwise("l2_loss", Formula(lambda p, t: 0.5 * jnp.square(p - t), _kernels.l2_loss))
binary_cross_entropy = Pointwise(
    "binary_cross_entropy",
    Formula(_binary, _kernels.binary_cross_entropy, cpu=_binary_on_cpu, saturates=True),
)
multiclass_cross_entropy = Pointwise(
    "multiclass_cross_entropy",
    Formula(_multiclass, _kernels.multiclass_cross_entropy, saturates=True),
)
sigmoid_binary_cross_entropy = Pointwise(
    "sigmoid_binary_cross_entropy",
    Formula(_sigmoid_binary, _kernels.sigmoid_binary_cross_entropy, cpu=_sigmoid_binary_on_cpu),
)
