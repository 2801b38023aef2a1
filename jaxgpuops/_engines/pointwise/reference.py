"""Runs a pointwise op's forward and backward passes in jnp, with gradients from `jax.vjp`.

`passes.py` has the same two passes for the kernel.
"""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.pointwise import saturation, summing
from jaxgpuops._engines.pointwise.formula import Arrays, Use, full_shape


def _result(use: Use, operands: Arrays) -> jax.Array:
    arrays, shape = [operands[name] for name in use.names], full_shape(operands)
    if use.formula.saturates:
        arrays = [saturation.of_gradient(array) for array in arrays]
    arrays = [summing.broadcast(array.astype(wide(use.dtype)), shape) for array in arrays]
    values = use.form.function(use.formula.function, *arrays)
    return use.divided(summing.total(values, use.summed)).astype(use.dtype)


def _vjp(
    use: Use, operands: Arrays, wanted: Collection[str]
) -> tuple[jax.Array, Callable[..., Any]]:
    moving = {name: operands[name] for name in wanted}
    return jax.vjp(lambda moved: _result(use, {**operands, **moved}), moving)


def forward(use: Use, operands: Arrays, wanted: Collection[str]) -> tuple[jax.Array, Arrays]:
    """Returns the result, and the wanted operands' gradients for a cotangent of 1."""
    if not wanted:
        return _result(use, operands), {}
    result, pullback = _vjp(use, operands, wanted)
    # With the sum first, a CPU can store its terms where a gradient will go.
    result, one = jax.lax.optimization_barrier((result, jnp.ones_like(result)))
    [gradients] = pullback(one)
    return result, gradients


def backward(
    use: Use,
    operands: Arrays,
    wanted: Collection[str],
    cotangent: jax.Array,
    result: jax.Array | None,
) -> Arrays:
    """Returns the wanted operands' gradients. `result` is given if `use.from_result`."""
    inputs = dict(operands)
    if result is not None:
        inputs = {name: jnp.zeros_like(operand) for name, operand in operands.items()}
        inputs[use.names[0]] = result
    _, pullback = _vjp(use, inputs, wanted)
    [gradients] = pullback(cotangent)
    return {name: gradients[name].astype(operands[name].dtype) for name in wanted}
