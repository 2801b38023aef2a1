"""`Pass` is one pass of an op on one device's arrays, and `Choice` is a way to run it.

A tuning finds its entry for a pass by the op, the `arguments` and the `name`. The `digest` tells
whether that entry was made for the same kernels and options.
"""

import dataclasses
import functools
import hashlib
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxgpuops._core import meshes, settings
from jaxgpuops._core.call import Call, Share
from jaxgpuops._core.table import REFERENCE, Target
from jaxgpuops._triton import launch


class Choice(NamedTuple):
    """How a pass runs. `Choice()` is how it runs without a tuning.

    Attributes:
      backend: A backend to run in the place of the default one.
      atomics: Whether the reference keeps XLA's scatters, which a GPU adds up in no fixed order.
      settings: Launch settings, as sorted (name, value) pairs.
    """

    backend: str | None = None
    atomics: bool = False
    settings: settings.Overrides = ()


DEFAULT = Choice()
PLAIN_REFERENCE = Choice(REFERENCE, atomics=True)  # it launches no kernel of ours


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """One pass of an op, with its default backend and the types of one device's operands."""

    call: Call
    target: Target
    share: Share
    types: tuple[jax.ShapeDtypeStruct, ...]
    mesh: dict[str, int]  # the size of each mesh axis over which the pass runs collectives

    @classmethod
    def of(cls, call: Call, target: Target, share: Share, arrays: Sequence[jax.Array]) -> "Pass":
        """Describes the pass that is being traced. Ops that it calls itself are not tuned."""
        types = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
        mesh = {name: lax.axis_size(name) for names in share.mesh_axes.values() for name in names}
        return cls(call.but(config=call.config.untuned()), target, share, types, mesh)

    @property
    def arguments(self) -> str:
        """The types of the op's arguments, as in `x: bf16[8,128], scale: f32[128]`."""
        types = self.call.by_key("argument", self.types)
        return ", ".join(f"{key}: {_short(type_)}" for key, type_ in types.items())

    @property
    def name(self) -> str:
        """The direction, what else the pass reads, and what it returns: `backward(y, dy) -> x`."""
        others = [slot for slot in self.call.operands if slot.role != "argument"]
        read = ", ".join("d" * (slot.role == "cotangent") + slot.key for slot in others)
        return f"{self.call.direction}({read}) -> {', '.join(self.call.wanted)}"

    @property
    def options(self) -> str:
        """The op's static options, with the user's implementation and settings, as text."""
        return _described((self.call.options, self.call.implementation, self.call.tuning))

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the op's options and default kernels, or of its source if it launches none."""
        call = self.call
        code = _launches(self._by_default[0]) or list(map(_source, call.functions(self.target)))
        text = _described((self.options, call.mapped, self.mesh, self.target.backend, code))
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @functools.cached_property
    def defaults(self) -> dict[str, int]:
        """The launch settings that the pass reads, but those that the user has overridden."""
        asked, fixed = self._by_default[1], dict(self.call.tuning).keys()
        return {k: v for k, v in asked.items() if fixed.isdisjoint((k, k.rpartition(".")[2]))}

    @functools.cached_property
    def reference_ops(self) -> set[str]:
        """The StableHLO ops in the plain reference, such as `"scatter"`."""
        with self.call.config.restored(), jax.set_mesh(None):
            plain = jax.jit(self.call.but(implementation=REFERENCE).reference)
            return set(re.findall(r"stablehlo\.(\w+)", plain.lower(*self.types).as_text()))

    def run(self, choice: Choice, *arrays: jax.Array) -> list[jax.Array]:
        """Traces the pass in the chosen way, in the program that it belongs to."""
        call = self.call.but(tuning=self._overrides(choice))
        call = call.but(implementation=REFERENCE) if choice.atomics else call
        target = self.target._replace(backend=choice.backend or self.target.backend)
        return call.run(target, self.share, *arrays)

    def _jaxpr(self, choice: Choice) -> Any:
        with self.call.config.restored(), meshes.outside_any_mesh():
            function = functools.partial(self.run, choice)
            return jax.make_jaxpr(function, axis_env=list(self.mesh.items()))(*self.types)

    @functools.cached_property
    def _by_default(self) -> tuple[Any, dict[str, int]]:
        """The jaxpr of the default choice, and the settings that its plans have asked for."""
        with settings.listening() as asked:
            return self._jaxpr(DEFAULT), asked

    def code(self, choice: Choice) -> str:
        """Returns a text that is the same for two choices only if they give the same program."""
        jaxpr = self._jaxpr(choice)
        return _described((str(jaxpr), _launches(jaxpr)))

    def saves_the_same(self, choice: Choice) -> bool:
        """Whether settings keep the types of what the forward pass hands to the backward pass."""
        read = tuple(self.call.by_key("output", self.types))
        forward = self.call.forward(self.call.wanted if self.call.direction == "forward" else read)
        arguments = list(self.call.by_key("argument", self.types).values())
        changed = forward.but(tuning=self._overrides(choice))
        return changed.output_types(arguments) == forward.output_types(arguments)

    def _overrides(self, choice: Choice) -> settings.Overrides:
        return tuple(sorted(choice.settings + self.call.tuning))

    @functools.cached_property
    def updated_in_place(self) -> dict[int, int]:
        """Maps each operand that a kernel overwrites, such as a table, to its updated output."""
        jaxpr = self._by_default[0]
        operand_of = {id(variable): i for i, variable in enumerate(jaxpr.jaxpr.invars)}
        for equation in jaxpr.eqns:
            pairs = []
            if equation.primitive is lax.reshape_p:
                pairs = [(equation.invars[0], equation.outvars[0])]
            elif _is_launch(equation):
                spec = equation.params["spec"]
                written = dict(zip(dict(spec.outputs), equation.outvars))
                pairs = [(v, written.get(name)) for name, v in zip(spec.inputs, equation.invars)]
            operand_of |= {id(b): operand_of[id(a)] for a, b in pairs if id(a) in operand_of}
        outputs = enumerate(jaxpr.jaxpr.outvars)
        found = {operand_of[id(out)]: i for i, out in outputs if id(out) in operand_of}
        return {i: j for i, j in found.items() if jaxpr.out_avals[j].shape == self.types[i].shape}


def _short(type_: jax.ShapeDtypeStruct) -> str:
    dtype = re.sub(r"loat|nt|omplex", "", type_.dtype.name)
    return f"{dtype}[{','.join(map(str, type_.shape))}]"


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _is_launch(equation: Any) -> bool:
    return equation.primitive.name == "jaxgpuops_launch"


def _launches(jaxpr: Any) -> list[Any]:
    """Returns the launches without their targets, which list all the program's convolutions."""
    specs = [equation.params["spec"] for equation in _equations(jaxpr) if _is_launch(equation)]
    return [dataclasses.replace(spec, target=None) for spec in specs]


def _source(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):  # made by `exec`, or not a plain function
        return _described(function)


def _described(value: Any) -> str:
    """Returns a text for a static value that is the same in every process."""
    if hasattr(value, "cache_key"):  # a Triton function: this hashes its source and its callees'
        with launch.triton_lock:
            return value.cache_key
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_described, value)))}}}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_described, value))})"
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
