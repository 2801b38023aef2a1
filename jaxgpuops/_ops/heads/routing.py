"""Lets `linear_log_probs` skip one matrix product when only its `log_prob` is differentiated.

With a frozen weight matrix, as under LoRA, there are two ways to get the gradient of `x`:

- Early. The forward pass computes each row's gradient of `log_prob` while it has the logits, and
  the backward pass only scales it. That takes two matrix products, but serves `log_prob` alone.
- Late. The backward pass computes the logits again. That takes three products, and serves the
  entropy and the logsumexp too.

When the op is called, nobody knows yet which results the loss will use. So the op returns the
log-probabilities twice: `LOG_PROB_ALONE` with the early gradient, and `log_prob` with the late one.
`joined` makes one array of the two. In reverse mode its transpose rule sees which results have a
cotangent, and hands that of the log-probabilities to the cheaper copy. The other copy is then dead
code, which JAX removes.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxgpuops._core import jax_private
from jaxgpuops._core.masks import keep

LOG_PROB_ALONE = "log_prob_alone"

_joined = jax_private.primitive("jaxgpuops_log_prob")


def joined(alone: jax.Array, log_prob: jax.Array, *others: jax.Array) -> list[jax.Array]:
    """Returns `log_prob` and the other statistics. `alone` must be a copy of `log_prob`."""
    return _joined.bind(alone, log_prob, *others)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return joined(*primals), joined(*map(ad.instantiate_zeros, tangents))


def _transpose(cotangents: Sequence[Any], *operands: Any) -> list[Any]:
    """Chooses the early gradient unless the entropy or the logsumexp has a cotangent."""
    of_log_prob, *others = cotangents
    is_alone = all(isinstance(cotangent, ad.Zero) for cotangent in others)
    found = [of_log_prob, None, *others] if is_alone else [None, of_log_prob, *others]
    return [g if ad.is_undefined_primal(a) else None for g, a in zip(found, operands)]


def _vmap(arrays: Sequence[Any], dims: Sequence[int | None]) -> tuple[Any, Any]:
    alone, *rest = (a if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in zip(arrays, dims))
    copy = alone if alone.shape == rest[0].shape else rest[0]
    return joined(copy, *rest), [None if dim is None else 0 for dim in dims[1:]]


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Lets the op skip the other statistics, where nothing reads them."""
    equation = rest[-1]  # jax 0.12 passes one more argument before it
    if not any(used):
        return [False] * len(equation.invars), None
    inputs = [True, True, *used[1:]]
    variables = keep(equation.invars, inputs), keep(equation.outvars, inputs[1:])
    return inputs, equation.replace(invars=variables[0], outvars=variables[1])


_joined.def_abstract_eval(lambda _alone, *types: types)
ad.primitive_jvps[_joined] = _jvp
ad.primitive_transposes[_joined] = _transpose
batching.primitive_batchers[_joined] = _vmap
partial_eval.dce_rules[_joined] = _drop_unused
mlir.register_lowering(_joined, lambda _context, _alone, *values: values)
