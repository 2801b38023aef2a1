"""`Call` describes one pass of one op, and traces that pass as a function of flat arrays.

A `Call` is the static parameter of the op's JAX primitive. Its methods rebuild the named arguments
from the primitive's operands, call the backend's function or the reference, and return the wanted
values as a list.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._core import axes, meshes, opaque, settings
from jaxgpuops._core.arguments import nominal_size
from jaxgpuops._core.axes import argument_of
from jaxgpuops._core.config import Config
from jaxgpuops._core.definition import Definition
from jaxgpuops._core.table import REFERENCE, Direction, Target

type MeshAxes = Mapping[str, tuple[str, ...]]


class Slot(NamedTuple):
    """An array that a pass reads. A key is a name, or a leaf's path such as `graph.senders`."""

    role: Literal["argument", "output", "cotangent"]
    key: str


class Vmapped(NamedTuple):
    """What a pass is told about the vmaps around it, so that it can bound their total memory."""

    examples: int = 1
    arguments: frozenset[str] = frozenset()  # those that differ between the examples


@dataclasses.dataclass(frozen=True)
class Share:
    """What a pass is told about the part of the arrays that its device has."""

    mesh_axes: MeshAxes = dataclasses.field(default_factory=dict)
    # For a label that is not split evenly, its whole length. The parts are padded at their ends.
    uneven: Mapping[str, int] = dataclasses.field(default_factory=dict)
    vmapped: Vmapped = dataclasses.field(default_factory=Vmapped)


def leaves_by_key(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Flattens named pytrees into one dict, with keys such as `x` and `graph.senders`."""
    pairs = jax.tree.leaves_with_path(dict(arguments))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in pairs}


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about one pass: the op, its options, and the arrays read and computed."""

    op: Definition
    direction: Direction
    implementation: str | None
    options: tuple[tuple[str, Any], ...]
    tuning: settings.Overrides
    config: Config
    signature: axes.Axes
    structure: Any  # of the arguments, as a dict of pytrees
    operands: tuple[Slot, ...]
    wanted: tuple[str, ...]  # the outputs to compute; in a backward pass, the leaves' gradients
    # Arguments that were not saved for the backward pass. Zeros that nothing reads stand in, to
    # carry their shapes through vmap and sharding.
    stand_ins: frozenset[str] = frozenset()
    # Arguments that are 0, because a linear op is differentiated only to transpose it.
    zeros: frozenset[str] = frozenset()
    # The vmaps that did not fold into the batch axes, innermost first, as the operands each maps.
    mapped: tuple[frozenset[Slot], ...] = ()

    def __repr__(self) -> str:
        return f"{self.op.name}.{self.direction}"

    def but(self, **changes: Any) -> "Call":
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def results(self) -> tuple[str, ...]:
        """The outputs whose cotangents the backward pass takes."""
        return self.op.results or self.signature.outputs.names[:1]

    @property
    def returns(self) -> axes.Side:
        """The terms of what the pass returns: the outputs', or for gradients the arguments'."""
        return self.signature.outputs if self.direction == "forward" else self.signature.arguments

    @property
    def input_terms(self) -> list[axes.Term]:
        """Each operand's term, with a leading axis for each vmap that maps the operand."""

        def term(slot: Slot) -> axes.Term:
            side = self.signature.arguments if slot.role == "argument" else self.signature.outputs
            return self._mapped_term(slot) + (side.term(slot.key) or ())

        return [term(slot) for slot in self.operands]

    @property
    def output_terms(self) -> list[axes.Term]:
        """Each wanted value's term, with a leading axis for each vmap in `mapped`."""
        return [self._mapped_term(None) + (self.returns.term(key) or ()) for key in self.wanted]

    def _mapped_term(self, slot: Slot | None) -> axes.Term:
        levels = reversed(list(enumerate(self.mapped)))
        return tuple(f"vmap{depth}" for depth, level in levels if slot is None or slot in level)

    def by_key(self, role: str, arrays: Iterable[Any]) -> dict[str, Any]:
        """Returns those of the operands `arrays` that have this role, by key."""
        return {slot.key: a for slot, a in zip(self.operands, arrays) if slot.role == role}

    def arguments(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        """Rebuilds the arguments' pytrees from their leaves, as the caller gave them."""
        keys = leaves_by_key(self.structure.unflatten(range(self.structure.num_leaves)))
        return self.structure.unflatten([leaves[key] for key in keys])

    def apply(
        self,
        function: Callable[..., Any],
        leaves: Mapping[str, Any],
        *leading: Any,
        **offered: Any,
    ) -> Any:
        """Calls one of the op's functions with the arguments in `leaves`, and the options.

        The function also gets `leading` by position, and the keywords in `offered` that it
        declares.
        """
        declared = inspect.signature(function).parameters
        named = dict(self.options) | {k: v for k, v in offered.items() if k in declared}
        return function(*leading, **named | self.signature.arguments.pack(self.arguments(leaves)))

    def declares(self, target: Target, parameter: str) -> bool:
        """Whether the functions that this pass may run all take a parameter."""
        entries = map(self.op.backends.lookup, (target.backend, REFERENCE))
        functions = [entry.load(self.direction) or entry.load("forward") for entry in entries]
        return all(parameter in inspect.signature(f).parameters for f in functions if f)

    def functions(self, target: Target) -> list[Callable[..., Any]]:
        """Returns the forward and backward functions of the target's backend and the reference."""
        entries = map(self.op.backends.lookup, (target.backend, REFERENCE))
        found = [entry.load(way) for entry in entries for way in ("forward", "backward")]
        return [function for function in found if function is not None]

    def under_its_vmaps(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function of one example's operands in each vmap of `mapped`."""
        for level in self.mapped:
            function = jax.vmap(function, [0 if slot in level else None for slot in self.operands])
        return function

    def _vmapped(self, arrays: Sequence[Any]) -> Vmapped:
        shapes = {slot: list(array.shape) for slot, array in zip(self.operands, arrays)}
        levels = [level.intersection(self.operands) for level in reversed(self.mapped)]
        sizes = [[shapes[slot].pop(0) for slot in level] for level in levels]
        slots = [slot for level in levels for slot in level if slot.role == "argument"]
        names = frozenset(argument_of(slot.key) for slot in slots)
        return Vmapped(nominal_size([own[0] for own in sizes if own]), names)

    def output_types(self, arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """The outputs' shapes and dtypes, which the reference defines."""
        return _output_types(self, tuple((a.shape, a.dtype) for a in arrays))

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        """Traces this pass as plain jnp code, on whole arrays."""
        with self._traced_for(Target()):
            one = functools.partial(self._in_jnp, Share(vmapped=self._vmapped(arrays)))
            return self.under_its_vmaps(one)(*arrays)

    def in_ops(self, *arrays: jax.Array) -> list[jax.Array]:
        """Traces this backward pass as the op's `backward_in_ops`, on whole arrays."""
        assert self.op.backward_in_ops is not None
        function = functools.partial(self.op.backward_in_ops, implementation=self.implementation)

        def one_example(*operands: jax.Array) -> list[jax.Array]:
            found = self._invoke(function, Share(), operands)
            return [found[key] for key in self.wanted]

        with self._traced_for(Target()):
            return self.under_its_vmaps(one_example)(*arrays)

    def run(self, target: Target, share: Share, *arrays: jax.Array) -> list[jax.Array]:
        """Traces this pass on one device's share of the arrays."""
        share = dataclasses.replace(share, vmapped=self._vmapped(arrays))
        one = functools.partial(self.but(mapped=())._on_backend, target.backend, share)
        with self._traced_for(target):
            return self.under_its_vmaps(one)(*arrays)

    @contextlib.contextmanager
    def _traced_for(self, target: Target) -> Iterator[None]:
        """Restores the call's settings. JAX's strict modes are for the caller's code alone."""
        with (
            self.config.restored(),
            settings.lowering_to(target, self.tuning),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            yield

    def _on_backend(self, backend: str, share: Share, *arrays: jax.Array) -> list[jax.Array]:
        """Runs the backend's pass. The reference computes what it omits, and any empty pass."""
        expected = dict(zip(self.wanted, self.output_types(arrays)))
        function = self.op.backends.lookup(backend).load(self.direction)
        is_empty = any(0 in a.shape for group in (arrays, expected.values()) for a in group)
        found = {}
        if backend != REFERENCE and function is not None and not is_empty:
            found = self._invoke(function, share, arrays)
        for key, got in found.items():
            if (got.shape, got.dtype) != (expected[key].shape, expected[key].dtype):
                raise TypeError(
                    f"{self.op.name}: output {key} of the {self.direction} pass is {got.dtype}"
                    f"{list(got.shape)} under implementation={backend!r}, but {expected[key].dtype}"
                    f"{list(expected[key].shape)} in the reference. Make their shape and dtype "
                    "agree."
                )
        if missing := tuple(key for key in self.wanted if key not in found):
            # Under an automatic mesh each layer lowers this code, and the jit keeps one trace.
            rest = jax.jit(functools.partial(self.but(wanted=missing)._in_jnp, share), inline=True)
            types = [jax.core.ShapedArray(expected[k].shape, expected[k].dtype) for k in missing]
            code = opaque.Code(repr(self), rest, tuple(types), self.implementation)
            found |= dict(zip(missing, opaque.bind(code, *arrays)))
        return [found[key] for key in self.wanted]

    @jax.numpy_rank_promotion("allow")  # opaque code is traced later, outside `_traced_for`
    @jax.numpy_dtype_promotion("standard")
    def _in_jnp(self, share: Share, *arrays: jax.Array) -> list[jax.Array]:
        function = self.op.backends.lookup(REFERENCE).load(self.direction)
        if function is None:
            return self._derived_gradients(share, arrays)
        found = self._invoke(function, share, arrays)
        if missing := [key for key in self.wanted if key not in found]:
            raise TypeError(
                f"{self.op.name}: the reference's {self.direction} pass left out {missing}. "
                f"Return a value for each of the terms {list(self.returns.names)} in `axes`."
            )
        return [found[key] for key in self.wanted]

    def _invoke(
        self, function: Callable[..., Any], share: Share, arrays: Sequence[jax.Array]
    ) -> dict[str, jax.Array]:
        """Calls a pass's function, and returns the wanted values that it gave, by key."""
        leading = []
        if self.direction == "backward":
            given = self.by_key("cotangent", arrays)
            cotangents = {name: given.get(name) for name in self.results}
            leading.append(cotangents if len(cotangents) > 1 else given[self.results[0]])
            leading.append(self.signature.outputs.pack(self.by_key("output", arrays)))
        returned = self.apply(
            function,
            self.by_key("argument", arrays),
            *leading,
            wanted=frozenset(map(argument_of, self.wanted)),
            mesh_axes=share.mesh_axes,
            uneven=share.uneven,
            vmapped=share.vmapped,
            zeros=self.zeros,
        )
        found = leaves_by_key(self.returns.unpack(returned))
        return {key: jnp.asarray(found[key]) for key in self.wanted if key in found}

    def forward(self, wanted: tuple[str, ...]) -> "Call":
        """Returns the `Call` of the same op's forward pass, for the outputs `wanted`."""
        operands = tuple(slot for slot in self.operands if slot.role == "argument")
        return self.but(
            direction="forward",
            operands=operands,
            wanted=wanted,
            stand_ins=frozenset(),
            zeros=frozenset(),
            mapped=tuple(level.intersection(operands) for level in self.mapped),
        )

    def _derived_gradients(self, share: Share, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """Returns the wanted gradients, by `jax.vjp` of the reference's forward pass."""
        leaves, cotangents = self.by_key("argument", arrays), self.by_key("cotangent", arrays)
        forward = self.forward(tuple(cotangents))

        def results(*moving: jax.Array) -> list[jax.Array]:
            return forward._in_jnp(share, *(leaves | dict(zip(self.wanted, moving))).values())

        _, pullback = jax.vjp(results, *[leaves[key] for key in self.wanted])
        return list(pullback(list(cotangents.values())))


@functools.lru_cache(maxsize=1024)
def _output_types(call: Call, types: tuple[Any, ...]) -> list[jax.ShapeDtypeStruct]:
    def of_arguments(*arrays: jax.Array) -> list[jax.Array]:  # a gradient has its argument's type
        leaves = call.by_key("argument", arrays)
        return [leaves[key] for key in call.wanted]

    function = call.reference if call.direction == "forward" else call.under_its_vmaps(of_arguments)
    with call.config.restored(), meshes.outside_any_mesh():
        return jax.eval_shape(function, *[jax.ShapeDtypeStruct(*type_) for type_ in types])
