"""`Step` compiles and runs a user's step, and records the passes of the ops in it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxgpuops._core import meshes, settings
from jaxgpuops._core.call import Call, Share
from jaxgpuops._core.masks import keep, of_masked
from jaxgpuops._core.sharding import Function, Splitter
from jaxgpuops._core.table import Target
from jaxgpuops._core.traced import is_key
from jaxgpuops._tuning.passes import Choice, Pass


class Step:
    """A function with its arguments, which running it neither changes nor donates."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any]) -> None:
        self._function, self._args = function, list(args)
        self._leaves = jax.tree.leaves(self._args)
        self._is_array = list(map(_is_array, self._leaves))
        arrays = keep(self._leaves, self._is_array)
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            raise TypeError("tune: it needs real arrays, so call it outside jit, grad and vmap.")
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self._leaves):
            raise TypeError("tune: it runs the step, so pass real arrays and not only their types.")
        self._arrays = [jax.device_put(_value(array)) for array in arrays]

    def _results(self, *leaves: Any) -> list[jax.Array]:
        """Returns the step's results, and the arrays that it has changed in its arguments.

        Without those, XLA would drop the whole backward pass of a step that only mutates a model.
        """
        is_ref = [isinstance(leaf, jax.Ref) for leaf in self._leaves]
        own = [jax.new_ref(leaf) if ref else leaf for leaf, ref in zip(leaves, is_ref)]
        args = _rebuilt(self._args, iter(own), {})
        found = jax.tree.leaves((self._function(*args), args))
        given = set(map(id, leaves))
        return [_value(leaf) for leaf in found if _is_array(leaf) and id(leaf) not in given]

    def compiled(self, tuner: Callable[..., Function]) -> Callable[[], Any]:
        """Compiles the step under a tuner, and returns a function that runs it."""
        function = jax.jit(of_masked(self._results, self._leaves, self._is_array))
        with settings.tuner(tuner):
            return functools.partial(function.lower(*self._arrays).compile(), *self._arrays)

    def record(self, choice: Choice) -> list["Recorded"]:
        """Runs the step once with every pass run as `choice` says, and returns the passes."""
        recorder = _Recorder(choice)
        jax.block_until_ready(self.compiled(recorder)())
        jax.effects_barrier()
        found = [recorded for recorded in recorder.recorded if recorded.watched.count]
        recorder.recorded.clear()  # JAX's caches keep the recorder
        return found


def _rebuilt(tree: Any, leaves: Iterator[Any], made: dict[int, tuple[Any, Any]]) -> Any:
    """Returns a copy of `tree` with the next `leaves`.

    Unlike in `jax.tree.unflatten`, an object that occurs twice stays one, as a tied layer must.
    """
    children, structure = jax.tree.flatten(tree, is_leaf=lambda node: node is not tree)
    if children and children[0] is tree:
        copy = next(leaves)
    else:
        copy = jax.tree.unflatten(structure, [_rebuilt(child, leaves, made) for child in children])
    return made.setdefault(id(tree), (tree, copy))[1]  # it holds `tree`, so its id is not reused


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | np.ndarray)


def _value(array: Any) -> Any:
    return array[...] if isinstance(array, jax.Ref) else array


class _Watched:
    """Gets a pass's operands from the running program, keeps the first, and counts the calls."""

    def __init__(self, devices: int) -> None:
        self.operands: list[np.ndarray] = []
        self._devices = devices  # inside a `shard_map`, each device reports the same call
        self._reports: list[None] = []  # appending is safe from several threads

    def __call__(self, *operands: jax.Array) -> None:
        self.operands = self.operands or list(map(np.array, operands))
        self._reports.append(None)

    @property
    def count(self) -> int:
        return -(-len(self._reports) // self._devices)


@dataclasses.dataclass(frozen=True)
class Recorded:
    """A pass that a step ran, how often it did, and the operands of its first call."""

    pass_: Pass
    watched: _Watched
    device: Any

    def operands(self) -> list[Any]:
        """Returns the first device's share of the operands."""

        def share(whole: Any, type_: jax.ShapeDtypeStruct) -> Any:
            part = whole[tuple(map(slice, type_.shape))]
            if is_key(type_):
                return jax.random.wrap_key_data(part, dtype=type_.dtype)
            return np.asarray(part, type_.dtype)

        return list(map(share, self.watched.operands, self.pass_.types))


@dataclasses.dataclass(eq=False, repr=False)
class _Recorder:
    """A tuner that sends each pass's operands to the host, and runs all passes in one way."""

    choice: Choice
    recorded: list[Recorded] = dataclasses.field(default_factory=list)

    def __call__(
        self, call: Call, target: Target, device: Any, types: Sequence[Any], split: Splitter
    ) -> Function:
        mesh = meshes.mesh_of(types)
        watched = _Watched(math.prod(mesh.shape[name] for name in mesh.manual_axes))

        def run(share: Share, *shards: jax.Array) -> list[jax.Array]:
            found = Pass.of(call, target, share, shards)
            if all(shard.size for shard in shards):
                self.recorded.append(Recorded(found, watched, device))
            return found.run(self.choice, *shards)

        def function(*arrays: jax.Array) -> list[jax.Array]:
            data = [jax.random.key_data(array) if is_key(array) else array for array in arrays]
            jax.debug.callback(watched, *data)  # XLA's partitioner cannot hold one, in `run`
            return split(run)(*arrays)

        return function
