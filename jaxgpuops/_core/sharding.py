"""Runs a pass shard by shard, split along the axes that its signature allows.

`Split` works out from the operands' shardings which mesh axes split each label, and which outputs
must be summed over devices. `split_pass` applies that with `shard_map` under an explicit mesh, and
with `custom_partitioning` under an automatic one.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec

from jaxgpuops._core import axes, fingerprint, jax_private, meshes
from jaxgpuops._core.arguments import nominal_bytes
from jaxgpuops._core.call import Call, MeshAxes, Share
from jaxgpuops._core.table import INTERPRET, Target

type Function = Callable[..., list[jax.Array]]
# Makes the pass on whole arrays from `run(share, *shards)`, which is the pass on one device.
type Splitter = Callable[[Function], Function]


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axes that each label of a call is split over."""

    mesh: Any
    inputs: list[axes.Labels]
    outputs: list[axes.Labels]
    over: dict[str, tuple[str, ...]]
    uneven: dict[str, int]  # the length of each label that its devices do not divide
    sums: list[tuple[str, ...]]  # for each output, the mesh axes that it is summed over
    scatters: list[dict[int, tuple[str, ...]]]  # per output axis, those to reduce-scatter over

    @classmethod
    def of(cls, call: Call, mesh: Any, inputs: Sequence[Any], pads: bool = False) -> "Split":
        """Chooses the split from the inputs' shardings. In a conflict the earlier operand wins.

        In a signature with `~` axes, the operand with the larger share wins, and the other keeps
        the mesh axes that are still free. `pads` says whether the op's functions accept padding on
        a collective label that its devices do not divide.
        """
        input_labels, output_labels = _labels(call, inputs)
        over: dict[str, tuple[str, ...]] = {}
        uneven: dict[str, int] = {}
        stored: dict[str | None, tuple[tuple[str, ...], int]] = {}
        operands = list(zip(input_labels, inputs))
        if gathers := any(axes.is_gathered(token) for term in call.input_terms for token in term):
            operands.sort(key=lambda operand: -_share(mesh, *operand))
        for labels, array in operands:
            for label, size, entry in zip(labels, array.shape, array.sharding.spec):
                names = _names(entry)
                taken = {name for used in over.values() for name in used}
                if gathers and label and names:
                    stored.setdefault(label, (names, size))
                    names = tuple(
                        n for n in names if n not in taken and not axes.is_gathered(label)
                    )
                if label and names and label not in over and taken.isdisjoint(names):
                    over[label] = names
                    if size % _devices(mesh, names) != 0:
                        uneven[label] = size
        # To cut their padding off, devices take different branches, which cannot hold collectives.
        can_cut = len(uneven) == 1 and not any(map(axes.is_collective, over))
        for label in list(uneven):
            if not (pads if axes.is_collective(label) else can_cut):
                del over[label], uneven[label]
        sums = [_summed_over(over, *output) for output in zip(call.output_terms, output_labels)]
        scatters = [_scattered(mesh, over, stored, *output) for output in zip(output_labels, sums)]
        return cls(mesh, input_labels, output_labels, over, uneven, sums, scatters)

    @property
    def input_specs(self) -> list[PartitionSpec]:
        """The sharding that each operand must have when the pass runs."""
        return [self._spec(labels, {}) for labels in self.inputs]

    @property
    def output_specs(self) -> list[PartitionSpec]:
        """The sharding of each output, after its sums and reduce-scatters."""
        return list(map(self._spec, self.outputs, self.scatters))

    def _spec(self, labels: axes.Labels, scatter: dict[int, tuple[str, ...]]) -> PartitionSpec:
        entries = [self.over.get(n or "", ()) + scatter.get(i, ()) for i, n in enumerate(labels)]
        return PartitionSpec(*[entry or None for entry in entries])

    def shardings(self, specs: Sequence[PartitionSpec]) -> list[NamedSharding]:
        """Returns each spec as a `NamedSharding` on this mesh."""
        return [NamedSharding(self.mesh, spec) for spec in specs]

    def run(self, on_a_device: Function, *shards: jax.Array) -> list[jax.Array]:
        """Runs the pass on one device's shards, and sums the partial outputs over the devices."""
        own = {label: names for label, names in self.over.items() if axes.is_collective(label)}
        share = Share(own, {label: size for label, size in self.uneven.items() if label in own})
        function: Function = functools.partial(on_a_device, share)
        for label in self.uneven.keys() - own.keys():
            function = functools.partial(self._without_padding, function, label)
        outputs = []
        for output, summed, scatter in zip(function(*shards), self.sums, self.scatters):
            for axis, names in scatter.items():
                output = lax.psum_scatter(output, names, scatter_dimension=axis, tiled=True)
                summed = tuple(name for name in summed if name not in names)
            outputs.append(lax.psum(output, summed) if summed else output)
        return outputs

    def _without_padding(self, function: Function, label: str, *shards: jax.Array) -> Any:
        """Runs `function` without the padding along `label`, and pads its outputs again.

        A device's real entries are a full part, the remainder, or none.
        """
        length, names = self.uneven[label], self.over[label]
        part = -(-length // _devices(self.mesh, names))

        def resized(arrays: Sequence[jax.Array], every: list[axes.Labels], size: int) -> Any:
            def edges(array: jax.Array, labels: axes.Labels) -> list[tuple[int, int, int]]:
                return [(0, (size - n) * (own == label), 0) for n, own in zip(array.shape, labels)]

            return [lax.pad(a, jnp.zeros((), a.dtype), edges(a, n)) for a, n in zip(arrays, every)]

        def on_the_first(size: int) -> list[jax.Array]:
            return resized(function(*resized(shards, self.inputs, size)), self.outputs, part)

        branches = [functools.partial(on_the_first, size) for size in (part, length % part, 0)]
        return lax.switch(lax.axis_index(names) - length // part + 1, branches)


def _names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in an entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _devices(mesh: Any, names: Sequence[str]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def _share(mesh: Any, labels: axes.Labels, array: Any) -> int:
    """The bytes of an operand on one device, once the axes that are needed whole are gathered."""
    entries = zip(labels, array.sharding.spec)
    kept = [n for k, entry in entries if k and not axes.is_gathered(k) for n in _names(entry)]
    return nominal_bytes(array.shape, array.dtype) // _devices(mesh, kept)


def _summed_over(over: MeshAxes, term: axes.Term, labels: axes.Labels) -> tuple[str, ...]:
    """Returns the mesh axes to sum an output over: those of the split labels that it lacks.

    The op itself sums over a collective label, unless the output's term has a `~` axis.
    """
    is_partial = any(map(axes.is_gathered, term))
    lacking = [k for k in over if k not in labels and (is_partial or not axes.is_collective(k))]
    return tuple(name for label in lacking for name in over[label])


def _scattered(
    mesh: Any, over: MeshAxes, stored: Any, labels: axes.Labels, summed: Sequence[str]
) -> dict[int, tuple[str, ...]]:
    """For each axis of a sum, the mesh axes that split it in the arguments but not in the pass."""
    found: dict[int, tuple[str, ...]] = {}
    for axis, label in enumerate(labels):
        names, size = stored.get(label, ((), 0))
        used = {name for earlier in found.values() for name in earlier}
        names = tuple(name for name in names if name in summed and name not in used)
        if names and size % _devices(mesh, over.get(label or "", ()) + names) == 0:
            found[axis] = names
    return found


def _labels(call: Call, inputs: Sequence[Any]) -> tuple[list[axes.Labels], list[axes.Labels]]:
    outputs = call.output_types(inputs)
    return (
        [axes.labels(term, a.shape) for term, a in zip(call.input_terms, inputs)],
        [axes.labels(term, a.shape) for term, a in zip(call.output_terms, outputs)],
    )


def _explicit(call: Call, run: Function, mesh: Any, types: Sequence[Any]) -> Function:
    """Returns the pass as a `shard_map`, for an explicit mesh, where the types give the split."""
    split = Split.of(call, mesh, types)

    def function(*arrays: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(
                functools.partial(split.run, run),
                in_specs=tuple(split.input_specs),
                out_specs=split.output_specs,
                axis_names=frozenset(mesh.explicit_axes),
                check_vma=False,
            )(*jax.reshard(list(arrays), split.input_specs))

    return function


def _automatic(call: Call, target: Target, run: Function, context: Any, mesh: Any) -> Function:
    """Returns the pass as a `custom_partitioning`, since only XLA knows an automatic split."""
    left, types = jax_private.unpartitioned_axes(context, mesh), context.avals_in

    @functools.cache  # XLA asks for each layer, and JAX traces the same `local` only once
    def partition(*inputs: Any) -> tuple[Any, ...]:
        placed = [
            a.update(sharding=NamedSharding(left, jax_private.spec_on(left, a))) for a in inputs
        ]
        split = Split.of(call, left, placed, pads=call.declares(target, "uneven"))

        def local(*shards: jax.Array) -> list[jax.Array]:
            with call.config.restored(), meshes.outside_any_mesh():
                return jax.jit(functools.partial(split.run, run))(*shards)

        return (
            mesh,
            local,
            split.shardings(split.output_specs),
            tuple(split.shardings(split.input_specs)),
        )

    def mappings(side: str, arrays: Sequence[axes.Labels]) -> tuple[ArrayMapping, ...]:
        return tuple(
            ArrayMapping(
                *[(k or f"{side}{i}_{j}").replace("~", "stored_") for j, k in enumerate(labels)]
            )
            for i, labels in enumerate(arrays)
        )

    inputs, outputs = _labels(call, types)
    rule = SdyShardingRule(mappings("input", inputs), mappings("output", outputs))

    def function(*arrays: jax.Array) -> list[jax.Array]:
        whole = jax.make_jaxpr(functools.partial(call.run, target, Share()))(*arrays)
        # custom_partitioning takes constants only inside a jit.
        placeholder = custom_partitioning(lambda *given: jax.jit(jaxpr_as_fun(whole))(*given))
        placeholder.def_partition(
            lambda _mesh, given, _: partition(*given), sharding_rule=rule, decode_shardings=False
        )
        with set_xla_metadata(jaxgpuops=fingerprint.of_pass(call, target, whole)):
            return placeholder(*arrays)

    return function


def split_pass(call: Call, target: Target, context: Any) -> Function:
    """Returns the pass as a function of whole arrays, split over the lowering's devices.

    A tuner, if the call has one, decides what runs on each device.
    """
    split = functools.partial(_split, call, target, context)
    if call.config.tuner is None:
        return split(functools.partial(call.run, target))
    device = jax_private.lowering_device(context)
    return call.config.tuner(call, target, device, context.avals_in, split)


def _split(call: Call, target: Target, context: Any, run: Function) -> Function:
    typed = meshes.mesh_of(context.avals_in)
    is_all_explicit = typed.explicit_axes and all(typed.shape[n] == 1 for n in typed.auto_axes)
    mesh = jax_private.mesh_to_partition(context)
    # XLA's partitioner cannot hold the interpreter's host callback.
    if (
        mesh is not None
        and context.avals_in
        and not is_all_explicit
        and target.backend != INTERPRET
    ):
        return meshes.left_to_xla(_automatic(call, target, run, context, mesh), context.avals_out)
    if typed.explicit_axes:
        return _explicit(call, run, typed, context.avals_in)
    return functools.partial(run, Share())
