"""jnp code that stays one primitive under every transform, and lowers without atomic scatters.

Derivatives that an op has no kernel for come from its reference. Left to itself, JAX would
transpose the reference's gathers into scatters, which a GPU adds up in no fixed order. Opaque code
and all its derivatives are lowered with segment ops in the place of XLA's scatters. XLA then sees
plain jnp code, which it fuses and splits as any other.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxgpuops._core import jax_private, meshes, targets
from jaxgpuops._core.config import Config
from jaxgpuops._core.lazy import Lazy
from jaxgpuops._core.masks import keep, of_masked, restore
from jaxgpuops._core.table import INTERPRET, REFERENCE, TRITON

# Maps each scatter primitive to a deterministic replacement, which takes the same arguments and
# `implementation`. It returns None where XLA's own scatter is deterministic. The replacements call
# ops, which are built on this module, so they are imported lazily.
_SCATTER_RULES = Lazy("jaxgpuops._ops.segments.scatters", "RULES")


@dataclasses.dataclass(frozen=True, eq=False)
class Code:
    """A jnp function of flat arrays with its outputs' types: the opaque primitive's parameter."""

    name: str
    function: Callable[..., Sequence[jax.Array]]
    types: tuple[Any, ...]  # of the outputs
    implementation: str | None
    config: Config = dataclasses.field(default_factory=Config.current)

    def __repr__(self) -> str:
        return self.name

    def derived(self, how: str, function: Callable[..., Any], types: Sequence[Any]) -> "Code":
        """Returns the `Code` for a transform of this one, named as in `jvp(name)` by `how`."""
        name = f"{how}({self.name})"
        return dataclasses.replace(self, name=name, function=function, types=tuple(types))


_opaque = jax_private.primitive("jaxgpuops_opaque")
_opaque.def_abstract_eval(lambda *_, code: code.types)


def bind(code: Code, *arrays: jax.Array) -> list[jax.Array]:
    """Applies `code.function` to the arrays, as one primitive."""
    return _opaque.bind(*arrays, code=code)


def is_moving(tangent: Any) -> bool:
    """Whether a tangent or cotangent may be nonzero: it is no symbolic zero, and not `float0`."""
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


def pushed_forward(code: Code, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """Returns the tangents of the outputs of `code`, computed by opaque code too."""
    moving = list(map(is_moving, tangents))
    types = [type_.to_tangent_aval() for type_ in code.types]
    is_float = [type_.dtype != jax.dtypes.float0 for type_ in types]
    if not any(moving) or not any(is_float):
        return list(map(ad.Zero, types))

    def slopes(*arrays: jax.Array) -> list[jax.Array]:
        at, along = arrays[: len(moving)], arrays[len(moving) :]
        function = of_masked(code.function, at, moving)
        return keep(jax.jvp(function, keep(at, moving), list(along))[1], is_float)

    derived = code.derived("jvp", slopes, keep(types, is_float))
    found = restore(bind(derived, *primals, *keep(tangents, moving)), is_float)
    return [ad.Zero(type_) if slope is None else slope for slope, type_ in zip(found, types)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, code: Code) -> tuple[Any, Any]:
    return bind(code, *primals), pushed_forward(code, primals, tangents)


def _transpose(cotangents: Sequence[Any], *operands: Any, code: Code) -> list[Any]:
    is_linear = list(map(ad.is_undefined_primal, operands))
    is_known, is_given = [not linear for linear in is_linear], list(map(is_moving, cotangents))
    types = [operand.aval for operand in keep(operands, is_linear)]
    if not any(is_given):
        return [None] * len(operands)

    def pulled_back(*arrays: jax.Array) -> list[jax.Array]:
        known, given = arrays[: sum(is_known)], arrays[sum(is_known) :]
        linear = of_masked(code.function, restore(known, is_known), is_linear)
        zeros = [jax.numpy.zeros(type_.shape, type_.dtype) for type_ in types]
        _, pullback = jax.vjp(lambda *moving: keep(linear(*moving), is_given), *zeros)
        return list(pullback(list(given)))

    derived = code.derived("transpose", pulled_back, types)
    return restore(bind(derived, *keep(operands, is_known), *keep(cotangents, is_given)), is_linear)


def _vmap(arrays: Sequence[Any], dims: Sequence[int | None], *, code: Code) -> tuple[Any, Any]:
    mapped, dim = next((jax.typeof(a), dim) for a, dim in zip(arrays, dims) if dim is not None)
    size, split = mapped.shape[dim], mapped.sharding.spec[dim]
    types = [meshes.with_leading_axis(type_, size, split, mapped) for type_ in code.types]
    derived = code.derived("vmap", jax.vmap(code.function, tuple(dims)), types)
    return bind(derived, *arrays), [0] * len(types)


def _without_atomics(value: Any, kernels: str | None) -> Any:
    """Returns a jaxpr, or any parameter of an equation, with its scatters on the `kernels`.

    A jaxpr that has none stays the same object, so that JAX lowers it only once.
    """
    if isinstance(value, Code):
        return dataclasses.replace(value, implementation=kernels)
    if type(value) is tuple:  # the branches of a `cond`
        new = tuple(_without_atomics(item, kernels) for item in value)
        return value if all(map(operator.is_, new, value)) else new
    if isinstance(value, Jaxpr):
        equations = [_replaced(equation, kernels) for equation in value.eqns]
        is_same = all(map(operator.is_, equations, value.eqns))
        return value if is_same else value.replace(eqns=equations)
    return value


def _replaced(equation: JaxprEqn, kernels: str | None) -> JaxprEqn:
    """Turns a scatter into opaque code that runs its replacement. It looks inside any other."""
    primitive, params = equation.primitive, equation.params
    if (rule := _SCATTER_RULES.load().get(primitive)) is None:
        new = {name: _without_atomics(value, kernels) for name, value in params.items()}
        is_same = all(new[name] is value for name, value in params.items())
        return equation if is_same else equation.replace(params=new)

    def replacement(*arrays: jax.Array) -> list[jax.Array]:
        result = rule(*arrays, **params, implementation=kernels)
        return jax.tree.leaves(primitive.bind(*arrays, **params) if result is None else result)

    code = Code(primitive.name, replacement, (equation.outvars[0].aval,), REFERENCE)
    return equation.replace(primitive=_opaque, params={"code": code})


def _lower(context: Any, *values: Any, code: Code, for_cuda: bool) -> Any:
    kernels = None
    if code.implementation == INTERPRET:
        kernels = INTERPRET
    elif for_cuda and code.implementation != REFERENCE:
        is_asked_for = code.implementation == TRITON
        kernels = None if targets.kernel_problem(context, is_asked_for) else TRITON

    def on_kernels(*arrays: jax.Array) -> Sequence[jax.Array]:
        jaxpr = jax.make_jaxpr(lambda *given: code.function(*given))(*arrays)
        return jaxpr_as_fun(_without_atomics(jaxpr, kernels))(*arrays)

    function = meshes.left_to_xla(on_kernels if kernels else code.function, code.types)
    with code.config.restored():
        return meshes.lower_untyped(function, context, values)


ad.primitive_jvps[_opaque] = _jvp
ad.primitive_transposes[_opaque] = _transpose
batching.primitive_batchers[_opaque] = _vmap
mlir.register_lowering(_opaque, functools.partial(_lower, for_cuda=False))
mlir.register_lowering(_opaque, functools.partial(_lower, for_cuda=True), platform="cuda")
