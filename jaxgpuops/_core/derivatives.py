"""The jvp and transpose rules of an op's passes, which give derivatives of every order and mode.

The op's `custom_vjp` (in `reverse.py`) defines its derivative, and forward mode is the transpose of
that. A transposed backward pass is the primitive `_tangent`. Reverse mode transposes `_tangent`
back, and so ends at the backward kernel. Forward mode evaluates `_tangent`: by the forward pass if
the op is linear, and otherwise by the reference. The derivatives of a backward pass likewise stay
on the kernels where the op is linear, and otherwise come from the reference, as opaque code. An
op's `backward_in_ops` takes the place of the reference in both.

An operand is "moving" if it is being differentiated. In a transpose rule, `unknown` holds the types
of the operands that get a cotangent, `known` the other operands, and `given` the outputs'
cotangents. A "group" is one entry of the op's `linear_in`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from jaxgpuops._core import jax_private, meshes, opaque, primitive
from jaxgpuops._core.arguments import is_float, nominal_bytes
from jaxgpuops._core.axes import argument_of
from jaxgpuops._core.call import Call, Slot
from jaxgpuops._core.masks import keep, of_masked
from jaxgpuops._core.opaque import is_moving
from jaxgpuops._core.reverse import Arrays, Reverse, differentiable

type Operands = dict[Slot, Any]


def _total(parts: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Adds up dicts key by key. A part may lack some of the keys."""
    total: dict[Any, Any] = {}
    for part in parts:
        for key, value in part.items():
            total[key] = total[key] + value if key in total else value
    return total


def _or_zeros(tangents: Arrays, outputs: Arrays) -> list[Any]:
    """Lists each output's tangent, with a symbolic zero for an output that has none."""
    return [
        meshes.placed_like(tangents[key], jax.typeof(output))
        if key in tangents
        else ad.Zero(jax.typeof(output).to_tangent_aval())
        for key, output in outputs.items()
    ]


def _by_the_reference(call: Call, operands: Operands, tangents: Operands) -> Arrays:
    """Returns the tangents of a pass's outputs, by differentiating the reference as opaque code."""
    if not call.wanted or not tangents:
        return {}
    primals = list(operands.values())
    along = [tangents.get(slot, ad.Zero(jax.typeof(a))) for slot, a in operands.items()]
    found = opaque.pushed_forward(primitive.as_reference(call, primals), primals, along)
    return {key: tangent for key, tangent in zip(call.wanted, found) if is_moving(tangent)}


def _with_group(call: Call, operands: Operands, group: Collection[str], new: Operands) -> Operands:
    """Returns the operands with a group's leaves taken from `new`. Floats that it lacks are 0."""

    def replaced(slot: Slot, array: jax.Array) -> jax.Array:
        if slot.role != "argument" or argument_of(slot.key) not in group:
            return array
        if slot in new or not is_float(array.dtype):
            return new.get(slot, array)
        return ad.zeros_like_aval(jax.typeof(array))

    return {slot: replaced(slot, array) for slot, array in operands.items()}


def _groups(call: Call, slots: Collection[Slot]) -> list[tuple[str, ...]]:
    """The groups of linear arguments that have a leaf among `slots`."""
    names = {argument_of(slot.key) for slot in slots if slot.role == "argument"}
    return [group for group in call.op.linear_in if names.intersection(group)]


# The forward pass.


def _would_be_repeated(call: Call, operands: Operands, slot: Slot) -> bool:
    """Whether a mapped pass would hold a large shared argument's gradient once for each example."""
    if all(slot in level for level in call.mapped):
        return False
    types = call.output_types(list(operands.values()))
    examples = types[0].shape[: len(call.mapped)]
    own = operands[slot].shape[sum(slot in level for level in call.mapped) :]
    held = sum(nominal_bytes(a.shape, a.dtype) for a in (*operands.values(), *types))
    return nominal_bytes((*examples, *own), operands[slot].dtype) > held


def _forward_jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Arrays, Arrays]:
    """Returns a forward pass's outputs and their tangents, by transposing the `custom_vjp`."""
    leaves = {slot.key: array for slot, array in operands.items()}
    repeated = {s: t for s, t in tangents.items() if _would_be_repeated(call, operands, s)}
    along = {slot.key: tangent for slot, tangent in tangents.items() if slot not in repeated}
    types = dict(zip(call.wanted, call.output_types(list(leaves.values()))))
    results = tuple(key for key in call.results if key in types and is_float(types[key].dtype))
    parts = [_by_the_reference(call.but(wanted=results), operands, repeated)]
    if not call.op.is_linear_in(slot.key for slot in tangents):
        others = tuple(name for name in call.wanted if name not in call.results)
        parts.append(_by_the_reference(call.but(wanted=others), operands, tangents))
    if not results or not along:
        return primitive.bind(call, *leaves.values()), _total(parts)

    reverse = Reverse.of(call, leaves, tuple(along), results)
    fixed = {key: leaf for key, leaf in leaves.items() if key not in along}

    def function(moving: Arrays) -> tuple[Arrays, Arrays]:
        outputs = differentiable(reverse, moving, fixed)
        return {name: outputs[name] for name in results}, outputs

    values, pullback, outputs = jax.vjp(function, {k: leaves[k] for k in along}, has_aux=True)
    [pushed] = jax.linear_transpose(pullback, values)((along,))
    return {name: outputs[name] for name in call.wanted}, _total([pushed, *parts])


def _forward_transpose(call: Call, known: Operands, unknown: Operands, given: Arrays) -> Operands:
    """Transposes a linear forward pass, for `jax.linear_transpose` and for higher derivatives."""

    def function(run: Any, moving: Operands) -> Arrays:
        operands = known | moving
        return dict(zip(given, run(*[operands[slot] for slot in call.operands])))

    call = call.but(wanted=tuple(given))
    zeros = {slot: ad.zeros_like_aval(type_) for slot, type_ in unknown.items()}
    if not call.op.is_linear_in(slot.key for slot in unknown) or len(_groups(call, unknown)) > 1:
        # JAX raises its own error here if the reference is not linear.
        plain = meshes.left_to_xla(call.reference, list(map(jax.typeof, given.values())))
        jax.eval_shape(jax.linear_transpose(functools.partial(function, plain), zeros), given)
    on_kernels = functools.partial(function, lambda *a: primitive.bind(call, *a).values())
    return jax.vjp(on_kernels, zeros)[1](given)[0]


# The backward pass.


def _with_cotangents(call: Call, operands: Operands, cotangents: Operands) -> Arrays:
    """Runs the backward pass with other cotangents, which may be for fewer results."""
    operands = {s: a for s, a in operands.items() if s.role != "cotangent"} | cotangents
    return primitive.bind(call.but(operands=tuple(operands)), *operands.values())


def _by_other_ops(call: Call, operands: Operands, tangents: Operands) -> Arrays:
    """Returns the tangents of a backward pass's gradients, by differentiating `backward_in_ops`."""
    if not call.wanted or not tangents:
        return {}
    primals, moving = list(operands.values()), [slot in tangents for slot in operands]
    along = [
        meshes.placed_like(tangents[s], jax.typeof(operands[s])) for s in keep(operands, moving)
    ]
    found = jax.jvp(of_masked(call.in_ops, primals, moving), keep(primals, moving), along)[1]
    types = primitive.output_types(*map(jax.typeof, primals), call=call)
    return dict(zip(call.wanted, map(meshes.placed_like, found, types)))


def _backward_jvp(call: Call, operands: Operands, tangents: Operands) -> tuple[Arrays, Arrays]:
    """Returns a backward pass's gradients and their tangents."""
    along = {slot: tangent for slot, tangent in tangents.items() if slot.role == "cotangent"}
    rest = {slot: tangent for slot, tangent in tangents.items() if slot not in along}
    parts = [_with_cotangents(call, operands, along)] if along else []
    if call.op.is_linear_in([*call.wanted, *[s.key for s in rest if s.role == "argument"]]):
        for group in _groups(call, rest):
            others = tuple(key for key in call.wanted if argument_of(key) not in group)
            changed = _with_group(call, operands, group, rest)
            parts.append(primitive.bind(call.but(wanted=others), *changed.values()))
    elif call.op.backward_in_ops:
        parts.append(_by_other_ops(call, operands, rest))
    else:
        parts.append(_by_the_reference(call, operands, rest))
    return primitive.bind(call, *operands.values()), _total(parts)


def _linear_results(
    call: Call, operands: Operands, directions: Arrays, zeros: Collection[Slot] = ()
) -> Arrays:
    """Transposes a linear op's backward pass, by running forward with `directions` as arguments.

    The forward pass goes through vmap again, so that the op's own ways of batching apply.
    """
    slots = {Slot("argument", key): direction for key, direction in directions.items()}
    names = tuple(slot.key for slot in call.operands if slot.role == "cotangent")
    arguments = {slot: array for slot, array in operands.items() if slot.role == "argument"}
    parts = []
    for group in _groups(call, slots):
        replaced = {slot for slot in slots if argument_of(slot.key) in group}
        forward = call.forward(names)
        forward = forward.but(mapped=tuple(level | replaced for level in forward.mapped))
        still_zero = frozenset(slot.key for slot in zeros if slot not in replaced)
        one = functools.partial(primitive.bind, forward.but(mapped=(), zeros=still_zero))
        changed = _with_group(call, arguments, group, slots)
        parts.append(forward.under_its_vmaps(one)(*changed.values()))
    return _total(parts)


def _for_the_cotangents(call: Call, known: Operands, unknown: Operands, given: Arrays) -> Operands:
    """Transposes any backward pass in its cotangents. `_tangent` holds only the saved arrays."""
    arrays = {slot: array for slot, array in known.items() if slot.role != "cotangent"}
    types = {slot: jax.typeof(array) for slot, array in arrays.items()} | unknown
    saved = {s: a for s, a in arrays.items() if s.role == "output" or s.key not in call.stand_ins}
    transposed = _Transposed(call.but(operands=tuple(types)), tuple(types.values()), tuple(saved))
    operands = meshes.vary_together([*saved.values(), *given.values()])
    return dict(zip(unknown, _tangent.bind(*operands, of=transposed)))


def _for_arguments(call: Call, known: Operands, unknown: Operands, given: Arrays) -> Operands:
    """The transpose of a linear op's backward pass, in one group of its arguments."""

    def results(moving: Operands) -> Arrays:
        operands = known | moving
        in_order = {slot: operands[slot] for slot in call.operands}
        return _linear_results(call, in_order, given, zeros=unknown)

    zeros = {slot: ad.zeros_like_aval(type_) for slot, type_ in unknown.items()}
    values, pullback = jax.vjp(results, zeros)
    cotangents = {
        key: meshes.placed_like(known[Slot("cotangent", key)], jax.typeof(value))
        for key, value in values.items()
    }
    return pullback(cotangents)[0]


def _backward_transpose(call: Call, known: Operands, unknown: Operands, given: Arrays) -> Operands:
    are_cotangents = all(slot.role == "cotangent" for slot in unknown)
    rule = _for_the_cotangents if are_cotangents else _for_arguments
    return rule(call.but(wanted=tuple(given)), known, unknown, given)


# The transpose of a backward pass: from the arguments' tangents to the results'.


@dataclasses.dataclass(frozen=True)
class _Transposed:
    """The static parameter of `_tangent`, which is the transpose of the pass `backward`.

    The primitive's operands are the saved arrays, and then one tangent for each gradient of
    `backward`. Its outputs are the tangents of the op's results.
    """

    backward: Call
    types: tuple[Any, ...]  # of the backward pass's operands
    saved: tuple[Slot, ...]

    def __repr__(self) -> str:
        return f"{self.backward.op.name}.tangent"

    @property
    def cotangents(self) -> dict[Slot, Any]:
        return {s: t for s, t in zip(self.backward.operands, self.types) if s.role == "cotangent"}

    def operands(self, arrays: Sequence[Any]) -> Operands:
        """Returns the backward pass's operands except the cotangents. Unsaved ones are zeros."""
        saved = dict(zip(self.saved, arrays))
        return {
            slot: saved[slot] if slot in saved else ad.zeros_like_aval(type_)
            for slot, type_ in zip(self.backward.operands, self.types)
            if slot.role != "cotangent"
        }

    def evaluate(self, *arrays: jax.Array) -> list[jax.Array]:
        """Computes the results' tangents by the forward pass, other ops or the reference."""
        call, types = self.backward, self.cotangents
        operands, tangents = self.operands(arrays), arrays[len(self.saved) :]
        if call.op.is_linear_in(call.wanted):
            found = _linear_results(call, operands, dict(zip(call.wanted, tangents)))
            return [meshes.placed_like(found[slot.key], type_) for slot, type_ in types.items()]

        def pushed(backward: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
            known = dict(zip(operands, arrays))

            def gradients(*cotangents: jax.Array) -> list[jax.Array]:
                every = known | dict(zip(types, cotangents))
                return backward(*[every[slot] for slot in call.operands])

            if call.op.backward_in_ops:  # not opaque, so the arrays keep their shardings
                zeros = [ad.zeros_like_aval(type_) for type_ in types.values()]
            else:
                zeros = [jnp.zeros(type_.shape, type_.dtype) for type_ in types.values()]
            # Linearise at cotangents of 1: at 0 a backward pass may cancel a non-finite slope.
            found, pullback = jax.vjp(gradients, *[zero + 1 for zero in zeros])
            along = map(meshes.placed_like, arrays[len(operands) :], map(jax.typeof, found))
            return list(pullback(list(along)))

        if call.op.backward_in_ops:
            return pushed(call.in_ops, *operands.values(), *tangents)
        in_jnp = functools.partial(pushed, call.reference)
        code = opaque.Code(repr(self), in_jnp, tuple(types.values()), call.implementation)
        return opaque.bind(code, *operands.values(), *tangents)


_tangent = jax_private.primitive("jaxgpuops_tangent")
_tangent.def_abstract_eval(lambda *_, of: list(of.cotangents.values()))


def _tangent_transpose(cotangents: Sequence[Any], *arrays: Any, of: _Transposed) -> list[Any]:
    given = {slot: g for slot, g in zip(of.cotangents, cotangents) if is_moving(g)}
    tangents = dict(zip(of.backward.wanted, arrays[len(of.saved) :]))
    unknown = {key: t.aval for key, t in tangents.items() if ad.is_undefined_primal(t)}
    call = of.backward.but(wanted=tuple(unknown) if given else ())
    with call.config.restored():
        found = _with_cotangents(call, of.operands(arrays), given)
    placed = {key: meshes.placed_like(gradient, unknown[key]) for key, gradient in found.items()}
    return [None] * len(of.saved) + [placed.get(key) for key in tangents]


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, of: _Transposed) -> Any:
    moving = list(map(is_moving, tangents))
    function = of_masked(of.evaluate, primals, moving)
    return jax.jvp(function, keep(primals, moving), keep(tangents, moving))


def _tangent_vmap(arrays: Sequence[Any], dims: Sequence[Any], *, of: _Transposed) -> Any:
    return jax.vmap(of.evaluate, tuple(dims))(*arrays), [0] * len(of.cotangents)


def _tangent_lowering(context: Any, *values: Any, of: _Transposed) -> Any:
    with of.backward.config.restored():
        return mlir.lower_fun(of.evaluate)(context, *values)


# The rules of a pass, in JAX's terms.


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    moving = {slot: t for slot, t in zip(call.operands, tangents) if is_moving(t)}
    rule = _forward_jvp if call.direction == "forward" else _backward_jvp
    with call.config.restored():
        outputs, slopes = rule(call, dict(zip(call.operands, primals)), moving)
    return list(outputs.values()), _or_zeros(slopes, outputs)


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    operands = dict(zip(call.operands, arrays))
    unknown = {slot: a.aval for slot, a in operands.items() if ad.is_undefined_primal(a)}
    known = {slot: array for slot, array in operands.items() if slot not in unknown}
    given = {key: g for key, g in zip(call.wanted, cotangents) if is_moving(g)}
    rule = _forward_transpose if call.direction == "forward" else _backward_transpose
    with call.config.restored():
        found = rule(call, known, unknown, given) if given else {}
    return [found.get(slot) for slot in call.operands]


ad.primitive_jvps[primitive.op_pass] = _jvp
ad.primitive_transposes[primitive.op_pass] = _transpose
ad.primitive_jvps[_tangent] = _tangent_jvp
ad.primitive_transposes[_tangent] = _tangent_transpose
batching.primitive_batchers[_tangent] = _tangent_vmap
mlir.register_lowering(_tangent, _tangent_lowering)
