"""The vmap rule of an op's pass. It takes the first of these three ways that applies:

1. The mapped axis folds into the op's batch axes.
2. The op's own `vmap` rule computes all the examples in one call.
3. The pass itself is mapped, and its kernels get the examples on their grid.

The rule runs before the op is differentiated, so in the first two ways a parameter that the
examples share gets one gradient, not one per example. `derivatives.py` handles the third way.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from jaxgpuops._core import axes, primitive, settings
from jaxgpuops._core.arguments import is_float, nominal_bytes
from jaxgpuops._core.axes import argument_of
from jaxgpuops._core.call import Call
from jaxgpuops._core.masks import keep

_SMALL_EXAMPLE_BYTES = 4096


def _has_batch(term: axes.Term) -> bool:
    return term[:1] == (axes.BATCH,)


def _folds(call: Call, arrays: Sequence[Any], is_mapped: Sequence[bool]) -> bool:
    """Whether folding is possible, and worth a copy of each shared operand that has batch axes."""
    terms = call.input_terms
    ranks = {a.ndim - m - len(t) for a, m, t in zip(arrays, is_mapped, terms) if _has_batch(t)}
    if len(ranks) != 1 or not all(map(_has_batch, [*keep(terms, is_mapped), *call.output_terms])):
        return False
    example = copied = parameters = 0
    for slot, array, mapped, term in zip(call.operands, arrays, is_mapped, terms):
        size = nominal_bytes(array.shape[mapped:], array.dtype)
        if slot.role == "argument" and slot.key in call.stand_ins:
            continue
        if mapped:
            example += size
        elif _has_batch(term):
            copied += size
        elif is_float(array.dtype):
            parameters += size
    # A small example would leave most of a program on the grid idle.
    return copied <= max(example // 2, min(4 * example, _SMALL_EXAMPLE_BYTES), parameters)


def _by_its_own_rule(
    call: Call, arrays: Sequence[Any], is_mapped: Sequence[bool]
) -> dict[str, jax.Array] | None:
    """Returns the outputs of the op's own `vmap` rule, or None if no such rule applies."""
    if call.op.vmap is None or call.direction == "backward" or call.mapped:
        return None
    is_told = "wanted" in inspect.signature(call.op.vmap).parameters
    if not is_told and not set(call.wanted) <= set(call.results):
        return None
    names = frozenset(argument_of(slot.key) for slot in keep(call.operands, is_mapped))
    size = keep(arrays, is_mapped)[0].shape[0]
    leaves = {  # an argument is mapped with all its leaves, or with none
        slot.key: jax.lax.broadcast(a, (size,)) if argument_of(slot.key) in names and not m else a
        for slot, a, m in zip(call.operands, arrays, is_mapped)
    }
    with call.config.restored(), settings.tuning(dict(call.tuning)):
        wanted = frozenset(call.wanted)
        returned = call.apply(
            call.op.vmap, leaves, names, wanted=wanted, implementation=call.implementation
        )
    return None if returned is None else call.signature.outputs.unpack(returned)


def _vmap(arrays: Sequence[Any], dims: Sequence[int | None], *, call: Call) -> tuple[Any, Any]:
    is_mapped = [dim is not None for dim in dims]
    arrays = [a if dim is None else jnp.moveaxis(a, dim, 0) for a, dim in zip(arrays, dims)]
    if _folds(call, arrays, is_mapped):
        size = keep(arrays, is_mapped)[0].shape[0]
        folded = [
            jax.lax.broadcast(array, (size,)) if _has_batch(term) and not mapped else array
            for array, term, mapped in zip(arrays, call.input_terms, is_mapped)
        ]
        found = primitive.bind(call, *folded)
    elif (own := _by_its_own_rule(call, arrays, is_mapped)) is not None:
        found = own
    else:
        level = frozenset(keep(call.operands, is_mapped))
        found = primitive.bind(call.but(mapped=(*call.mapped, level)), *arrays)
    return [found[key] for key in call.wanted], [0] * len(call.wanted)


batching.primitive_batchers[primitive.op_pass] = _vmap
