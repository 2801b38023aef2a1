"""The (backend, op) table, and the `implementation` setting that selects from it."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax

from jaxgpuops._core.convolutions import Images

type Direction = Literal["forward", "backward"]
# A function, or "module:name" for one whose module should not be imported until it is needed.
type Source = Callable[..., Any] | str

REFERENCE = "xla"
CPU = "cpu"  # jnp code that is arranged for a CPU's speed, where an op has any
TRITON = "triton"
INTERPRET = "interpret"
_OURS = "jaxgpuops."


class Target(NamedTuple):
    """What a pass is lowered for: the backend, the GPU, and the layouts of convolutions."""

    backend: str = REFERENCE
    architecture: int = 90  # of the GPU; without one, the plans are an H100's
    channels_last: tuple[Images, ...] = ()  # of the convolutions that have been lowered so far


@dataclasses.dataclass(frozen=True)
class Entry:
    """An op's two passes on one backend. With no backward pass, the reference's is used."""

    forward: Source
    backward: Source | None = None

    def load(self, direction: Direction) -> Callable[..., Any] | None:
        """Returns the function of one pass, imported if it was given by name, or None."""
        source = getattr(self, direction)
        return pkgutil.resolve_name(source) if isinstance(source, str) else source


@dataclasses.dataclass(frozen=True, eq=False)
class Backends:
    """One op's row of the table. The op holds it, so a later op of the same name cannot harm it."""

    op: str
    entries: dict[str, Entry]

    def lookup(self, implementation: str) -> Entry:
        """Returns an implementation's entry, or raises ValueError.

        `"interpret"` gets Triton's entry, and `"cpu"` the reference's if it has none of its own.
        """
        backend = TRITON if implementation == INTERPRET else implementation
        if backend in self.entries:
            return self.entries[backend]
        if backend == CPU:
            return self.entries[REFERENCE]
        choices = [None, *self.entries, *[INTERPRET] * (TRITON in self.entries)]
        raise ValueError(
            f"{self.op}: implementation={implementation!r} needs backend {backend!r}, which is "
            f"not registered for op {self.op!r}. Pass one of {choices}, or call "
            "jaxgpuops.extend.register."
        )

    def select(self, implementation: str | None) -> str | None:
        """Returns the implementation asked for, or the default. None leaves it to lowering."""
        if implementation is None:
            implementation = default_implementation.value
            if implementation not in (TRITON, INTERPRET, CPU, *self.entries):
                return None
        self.lookup(implementation)
        return implementation


_rows: dict[str, Backends] = {}
_built_in: set[Backends] = set()
default_implementation = jax.make_user_context(default_value=None)


def enter(row: Backends) -> None:
    """Lists an op under its name. It takes the name from any earlier op."""
    if _rows.get(row.op) in _built_in:
        _rows[_OURS + row.op] = _rows[row.op]
    _rows[row.op] = row


def mark_built_in() -> None:
    """Marks the ops so far as ours. One whose name a user takes stays as `jaxgpuops.name`."""
    _built_in.update(_rows.values())


def built_in() -> list[str]:
    """Returns the sorted names of the built-in ops."""
    return sorted(row.op for row in _built_in)


def register(backend: str, op: str, forward: Source, backward: Source | None = None) -> None:
    """Adds a backend to an op. `implementation=backend` then selects it.

    Args:
      backend: A new name, or `"triton"` for an op that has no kernels yet. Registering one of
        your own again replaces it. The backend `"cpu"` is the op's default on a CPU.
      op: An op's name, as `table` lists it.
      forward: Takes what the op's reference takes. Outputs that it leaves out come from the
        reference.
      backward: As in `define_op`. If omitted, the reference's gradient is used.
    """
    if op not in _rows:
        raise ValueError(
            f"there is no op {op!r}, on backend {backend!r} or any other. "
            "Define it with jaxgpuops.extend.define_op; jaxgpuops.extend.table() lists the ops."
        )
    if backend == INTERPRET:
        raise ValueError(
            f"cannot register backend {INTERPRET!r} for op {op!r}: that name runs the "
            f"{TRITON!r} entry in the interpreter. Register {TRITON!r}, or choose another name."
        )
    row = _rows[op]
    if backend == REFERENCE or (backend == TRITON and row in _built_in):
        raise ValueError(
            f"backend {backend!r} is already registered for op {op!r}. "
            "Choose another backend name or op name."
        )
    if backend in row.entries:
        jax.clear_caches()  # cached programs still hold the backend that is replaced
    row.entries[backend] = Entry(forward, backward)


def table() -> dict[tuple[str, str], Entry]:
    """A copy of the dispatch table, from (backend, op) to its `forward` and `backward`.

    A built-in op whose name you have given to one of yours is listed as `"jaxgpuops.name"`.
    """
    return {(name, op): e for op, row in _rows.items() for name, e in row.entries.items()}


def use_implementation(name: str | None) -> contextlib.AbstractContextManager[Any]:
    """Sets the default `implementation` of every op for a `with` block.

    A jitted function is traced again when the setting changes. A backend added with
    `extend.register` applies to the ops that have it; the others keep their usual choice.

    Example:
      >>> with jgo.use_implementation("xla"):  # plain jnp code, which XLA can fuse
      ...     print(jgo.relu(jnp.array([-1.0, 2.0])) + 1)
      [1. 3.]
    """
    choices = [None, INTERPRET, *sorted({backend for backend, _ in table()})]
    if name not in choices:
        raise ValueError(f"use_implementation: name={name!r} is unknown. Pass one of {choices}.")
    return default_implementation(name)
