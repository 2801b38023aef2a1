"""Activations, with an optional bias added in the same kernel."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments, meshes
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.pointwise.activations import Activation, activation_named
from jaxgpuops._engines.pointwise.formula import BIASED, GATED, PLAIN
from jaxgpuops._ops.activations import passes


def _activate(
    op: str,
    x: ArrayLike,
    *,
    bias: ArrayLike | None,
    implementation: str | None,
    **parameters: ArrayLike,
) -> jax.Array:
    """Checks an activation's arguments, chooses the result's dtype, and calls its op."""
    given = {"x": x, "bias": bias, **parameters}
    operands = {name: jnp.asarray(value) for name, value in given.items() if value is not None}
    if bias is not None:
        why = "one value for each entry of x's last axis"
        added = arguments.as_bias(op, bias)
        arguments.same_shape(op, "bias", added, operands["x"].shape[-1:], why)
    # A parameter that is a Python float, as the defaults are, has no say in the dtype.
    typed = [
        operand
        for name, operand in operands.items()
        if not (name in parameters and operand.weak_type and arguments.is_float(operand.dtype))
    ]
    dtype = arguments.promoted(op, *typed, integers=op == "relu")
    if dtype == jnp.bool_:
        dtype = jnp.dtype(jnp.int32)
    if arguments.is_float(dtype) and not arguments.is_float(operands["x"].dtype):
        operands["x"] = operands["x"].astype(dtype)
    form = PLAIN if bias is None else BIASED
    result = passes.BY_NAME[op](operands, dtype=dtype, form=form, implementation=implementation)
    return arguments.weak_like(result, *typed)


@public()
def tanh(
    x: ArrayLike, *, bias: ArrayLike | None = None, implementation: str | None = None
) -> jax.Array:
    """`tanh(x + bias)`. As in every activation, `bias` lies along the last axis.

    Example:
      >>> print(jgo.tanh(jnp.ones((2, 2)), bias=jnp.array([-1.0, 99.0])))
      [[0. 1.]
       [0. 1.]]
    """
    return _activate("tanh", x, bias=bias, implementation=implementation)


@public()
def sigmoid(
    x: ArrayLike, *, bias: ArrayLike | None = None, implementation: str | None = None
) -> jax.Array:
    """`1 / (1 + exp(-x))`, of `x + bias`."""
    return _activate("sigmoid", x, bias=bias, implementation=implementation)


@public()
def relu(
    x: ArrayLike, *, bias: ArrayLike | None = None, implementation: str | None = None
) -> jax.Array:
    """`max(x, 0)`, of `x + bias`. The slope at 0 is 0, and NaN stays NaN."""
    return _activate("relu", x, bias=bias, implementation=implementation)


@public()
def silu(
    x: ArrayLike, *, bias: ArrayLike | None = None, implementation: str | None = None
) -> jax.Array:
    """`x * sigmoid(x)`, of `x + bias`. `swish` is the same function."""
    return _activate("silu", x, bias=bias, implementation=implementation)


swish = silu


@public()
def softplus(
    x: ArrayLike, *, bias: ArrayLike | None = None, implementation: str | None = None
) -> jax.Array:
    """`log(1 + exp(x))`, of `x + bias`."""
    return _activate("softplus", x, bias=bias, implementation=implementation)


@public()
def elu(
    x: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    bias: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x if x > 0 else alpha * (exp(x) - 1)`, of `x + bias`. `alpha` may be a learned array."""
    return _activate("elu", x, bias=bias, implementation=implementation, alpha=alpha)


@public("approximate")
def gelu(
    x: ArrayLike,
    approximate: bool = True,
    *,
    bias: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x` times the normal distribution function, or its tanh approximation, of `x + bias`."""
    arguments.one_of("gelu", "approximate", approximate, (True, False))
    op = "gelu" if approximate else "exact_gelu"
    return _activate(op, x, bias=bias, implementation=implementation)


@public()
def leaky_relu(
    x: ArrayLike,
    negative_slope: ArrayLike = 0.01,
    *,
    bias: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x if x >= 0 else negative_slope * x`, of `x + bias`. The slope may be a learned array."""
    return _activate(
        "leaky_relu", x, bias=bias, implementation=implementation, negative_slope=negative_slope
    )


def _gated_halves(x: ArrayLike, chosen: Activation, implementation: str | None) -> jax.Array:
    """Computes `gated` for one array whose last axis holds the gate and then `up`."""
    both = arguments.as_real("gated", x)
    if both.ndim == 0 or both.shape[-1] % 2:
        raise ValueError(
            f"gated: gate has shape {both.shape}, and there is no up. Pass up, or an array whose "
            "last axis holds the gate and then up."
        )
    halves = meshes.unflattened(both, both.ndim - 1, (2, both.shape[-1] // 2), split=1)
    result = passes.gated_halves(halves=halves, activation=chosen, implementation=implementation)
    return arguments.weak_like(result, x)


@public("activation")
def gated(
    gate: ArrayLike,
    up: ArrayLike | None = None,
    activation: str = "silu",
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`activation(gate) * up`, as in SwiGLU and GEGLU. Only `gate` and `up` are saved.

    Args:
      gate: An array. Without `up`, its last axis holds the gate and then `up`, as one matrix
        product gives them. Pass that whole: the halves of `jnp.split` would be copied.
      up: An array of the same shape.
      activation: The name of any activation here, or `"exact_gelu"`.

    Example:
      >>> print(jgo.gated(jnp.array([-1.0, 2.0]), jnp.array([5.0, 5.0]), "relu"))
      [ 0. 10.]
      >>> print(jgo.gated(jnp.array([-1.0, 2.0, 5.0, 5.0]), activation="relu"))
      [ 0. 10.]
    """
    chosen = activation_named("gated", activation)
    if up is None:
        return _gated_halves(gate, chosen, implementation)
    gate, up = jnp.asarray(gate), jnp.asarray(up)
    arguments.same_shape("gated", "up", up, gate.shape, "that of gate")
    parameters = {key: jnp.asarray(value) for key, value in chosen.defaults.items()}
    result = passes.gated(
        {"gate": gate, "up": up, **parameters},
        dtype=arguments.promoted("gated", gate, up),
        formula=chosen.formula,
        form=GATED,
        implementation=implementation,
    )
    return arguments.weak_like(result, gate, up)
