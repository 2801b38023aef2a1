"""`Choices` applies a tuning: it looks each pass up when the program is lowered."""

import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxgpuops._core.call import Call, Share
from jaxgpuops._core.sharding import Function, Splitter
from jaxgpuops._core.table import Target
from jaxgpuops._tuning.passes import DEFAULT, Choice, Pass


class Entry(NamedTuple):
    """The choice for one pass. The other fields are those of the `Pass` that it was made for."""

    op: str
    arguments: str
    name: str
    digest: str
    choice: Choice


@dataclasses.dataclass(frozen=True)
class Choices:
    """A tuner with fixed entries. Equal ones share JAX's compiled programs."""

    device: str
    entries: tuple[Entry, ...]

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.device, self.entries))

    def __hash__(self) -> int:  # `jax.jit` asks for it at every call
        return self._hash

    def __call__(
        self, call: Call, target: Target, device: Any, types: Sequence[Any], split: Splitter
    ) -> Function:
        kind = getattr(device, "device_kind", "an unknown device")

        def run(share: Share, *shards: jax.Array) -> list[jax.Array]:
            found = Pass.of(call, target, share, shards)
            return found.run(self._choice(found, kind), *shards)

        return split(run)

    def _choice(self, found: Pass, device: str) -> Choice:
        op = found.call.op
        of_the_call = [e for e in self.entries if e[:2] == (op.name, found.arguments)]
        entries = [entry for entry in of_the_call if entry.name == found.name]
        if not entries:
            # An evaluation's forward pass saves nothing, so a training step has no entry for it.
            # It follows a call that got another backend, since the default one may be wrong.
            follows = device == self.device and found.call.implementation is None
            choices = [e.choice for e in of_the_call if e.choice.backend in op.backends.entries]
            return choices[0] if choices and follows else DEFAULT
        if device != self.device:
            return _ignored(f"it was made on {self.device!r}, and the program is for {device!r}")
        where = f"its entry for {op.name}({found.arguments})"
        choice = next((entry.choice for entry in entries if entry.digest == found.digest), None)
        if choice is None:
            return _ignored(f"{where} was made for other kernels or options")
        if choice.backend not in (None, *op.backends.entries):
            return _ignored(f"{where} needs the backend {choice.backend!r}, which is not there")
        return choice


def _ignored(reason: str) -> Choice:
    warnings.warn(f"A tuning is ignored, as {reason}. Run jgo.tune again.", stacklevel=1)
    return DEFAULT
