"""Runs a pointwise op's forward and backward passes on the Triton kernel.

Each turns a `Use` and the named operands into the inputs and results of `plans.apply`.
`reference.py` has the same two passes in jnp.
"""

import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from jaxgpuops._core.lazy import Lazy
from jaxgpuops._engines.pointwise import plans
from jaxgpuops._engines.pointwise.formula import Arrays, Use, full_shape
from jaxgpuops._engines.pointwise.plans import Code, Input, InverseTotalOf, Result

# Up to these sizes, adding up the weights for every tile takes less time than a launch.
_MOST_SELF_AVERAGED, _MOST_SELF_AVERAGED_WEIGHTS = 2**15, 2**12


def _code(use: Use, form: Lazy) -> Code:
    formula = use.formula
    return Code(form=form.load(), value=formula.value.load(), gradient=formula.gradient.load())


def _gradient_results(
    use: Use, operands: Arrays, names: Sequence[str], wanted: Collection[str]
) -> list[Result | None]:
    def like(operand: jax.Array) -> Result:
        return Result(operand.shape, operand.dtype, saturates=use.formula.saturates)

    return [like(operands[name]) if name in wanted else None for name in names]


def _inputs(use: Use, operands: Arrays) -> dict[str, Input]:
    """Returns the operands as the kernel's inputs.

    In a small weighted mean the kernel works out `share`, which is 1 over the total weight, by
    itself. XLA then drops the code for that operand.
    """
    inputs: dict[str, Input] = dict(operands)
    if use.averaged is None or operands["share"].ndim > 0:
        return inputs
    weights, size = operands["weights"], math.prod(full_shape(operands))
    is_small = size <= _MOST_SELF_AVERAGED and weights.size <= _MOST_SELF_AVERAGED_WEIGHTS
    if is_small and weights.shape == use.averaged.shape:  # this device holds all the weights
        inputs["share"] = InverseTotalOf(weights, use.averaged.repeats)
    return inputs


def _by_name(names: Sequence[str], arrays: Sequence[jax.Array | None]) -> Arrays:
    return {name: array for name, array in zip(names, arrays) if array is not None}


def forward(use: Use, operands: Arrays, wanted: Collection[str]) -> tuple[jax.Array, Arrays]:
    """Returns the result, and the wanted operands' gradients for a cotangent of 1."""
    shape = full_shape(operands)
    kept = tuple(1 if axis in use.summed else n for axis, n in enumerate(shape, -len(shape)))
    given = _inputs(use, operands)
    inputs = [None if name in use.formula.unread else given[name] for name in use.names]
    results: list[Result | None] = [Result(kept, use.dtype, factor=1 / use.divisor)]
    form = use.form.forward
    if wanted:
        assert use.form.both is not None
        form = use.form.both
        inputs.insert(0, jnp.asarray(1 / use.divisor, use.dtype))  # each term's cotangent
        results += _gradient_results(use, operands, use.one_pass, wanted)
    total, *gradients = plans.apply(
        _code(use, form), shape=shape, dtype=use.dtype, inputs=inputs, results=results
    )
    assert total is not None
    return total.squeeze(use.summed), _by_name(use.one_pass, gradients)


def backward(
    use: Use,
    operands: Arrays,
    wanted: Collection[str],
    cotangent: jax.Array,
    result: jax.Array | None,
) -> Arrays:
    """Returns the wanted operands' gradients. `result` is given if `use.from_result`."""
    given = _inputs(use, operands)
    read = {name: given[name] for name in use.needs(wanted)}
    if result is not None:
        read[use.names[0]] = result
    gradients = plans.apply(
        _code(use, use.form.backward),
        shape=full_shape(operands),
        dtype=use.dtype,
        inputs=[jnp.expand_dims(cotangent, use.summed), *map(read.get, use.names)],
        first_factor=1 / use.divisor,
        results=_gradient_results(use, operands, use.names, wanted),
    )
    return _by_name(use.names, gradients)
