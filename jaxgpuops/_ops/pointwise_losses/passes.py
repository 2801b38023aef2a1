"""The pointwise losses' ops: for each, its formula in jnp and in Triton.

`p` is a prediction or a probability, `x` a logit, and `t` the target. `if_yes` and `if_no` are the
logarithms for a target of 1 and of 0. Where a probability is 0, a gradient divides by `floor`.
"""

import jax
import jax.numpy as jnp

from jaxgpuops._engines.fast_value import with_fast_value
from jaxgpuops._engines.pointwise import Formula, Pointwise, scalars
from jaxgpuops.extend import LazyModule

_kernels = LazyModule("jaxgpuops._kernels.pointwise_losses.formulas")


def _binary(p: jax.Array, t: jax.Array, floor: jax.Array) -> jax.Array:
    if_yes, if_no = scalars.log(p, floor), scalars.log_complement(p, floor)
    return with_fast_value(-(t * if_yes + (1 - t) * if_no), (t - 1) * if_no - t * if_yes)


def _multiclass(p: jax.Array, t: jax.Array, floor: jax.Array) -> jax.Array:
    return -(t * scalars.log(p, floor))


def _sigmoid_binary(x: jax.Array, t: jax.Array, pos_weight: jax.Array) -> jax.Array:
    if_yes, if_no = scalars.surprises(x)
    yes, no = pos_weight * t, 1 - t
    if_yes = jnp.where((yes == 0) & (x == -jnp.inf), 0, if_yes)
    if_no = jnp.where((no == 0) & (x == jnp.inf), 0, if_no)
    # One `where` around it all, so that a CPU stores the terms and none of their parts.
    weight, size = jnp.where(x < 0, yes, no), jnp.abs(x)
    quick = weight * size + (yes + no) * scalars.softplus_minus_relu(x)
    is_cancelled = (weight == 0) & (size == jnp.inf)
    return with_fast_value(yes * if_yes + no * if_no, jnp.where(is_cancelled, 0, quick))


squared_error = Pointwise(
    "squared_error",
    Formula(
        lambda p, t: jnp.square(p - t), _kernels.squared_error, _kernels.squared_error_gradient
    ),
)
l2_loss = Pointwise(
    "l2_loss",
    Formula(lambda p, t: 0.5 * jnp.square(p - t), _kernels.l2_loss, _kernels.l2_loss_gradient),
)
binary_cross_entropy = Pointwise(
    "binary_cross_entropy",
    Formula(
        _binary,
        _kernels.binary_cross_entropy,
        _kernels.binary_cross_entropy_gradient,
        saturates=True,
    ),
)
multiclass_cross_entropy = Pointwise(
    "multiclass_cross_entropy",
    Formula(
        _multiclass,
        _kernels.multiclass_cross_entropy,
        _kernels.multiclass_cross_entropy_gradient,
        saturates=True,
    ),
)
sigmoid_binary_cross_entropy = Pointwise(
    "sigmoid_binary_cross_entropy",
    Formula(
        _sigmoid_binary,
        _kernels.sigmoid_binary_cross_entropy,
        _kernels.sigmoid_binary_cross_entropy_gradient,
    ),
)
