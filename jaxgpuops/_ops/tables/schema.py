"""Holds a collection's checked description, and checks that a state fits it."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

import jax

from jaxgpuops._core.arguments import is_integer
from jaxgpuops._engines.embeddings.quantized import QuantizedRows
from jaxgpuops._engines.update_rules import SGD, Rule
from jaxgpuops._ops.tables import layout
from jaxgpuops._ops.tables.layout import Buffer
from jaxgpuops._ops.tables.moments import Moments
from jaxgpuops._ops.tables.optimizers import Optimizer, check_optimizer
from jaxgpuops._ops.tables.specs import Feature, Table

type State = dict[str, Any]

_MOST_STRIPES = 2**15  # so that the product of two stripes' numbers fits int32


def _checked_specs(what: str, given: Any, type_: type) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given:
        raise ValueError(f"Collection: {what}={given!r}. Pass a dict of at least one, by name.")
    for name, spec in given.items():
        if not isinstance(name, str) or not isinstance(spec, type_):
            raise TypeError(
                f"Collection: {what} maps {name!r} to {spec!r}. "
                f"Map each name, a string, to a jaxgpuops.tables.{type_.__name__}."
            )
    return dict(given)


def _comparable(value: Any) -> Any:
    """Returns specs as lists that keep a dict's order, and in which a function is its identity."""
    if isinstance(value, dict):
        return [(name, _comparable(item)) for name, item in value.items()]
    if isinstance(value, Schema | Table | Feature | Optimizer):
        return [_comparable(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return id(value) if callable(value) else value


@dataclasses.dataclass(frozen=True, eq=False)
class Schema:
    """A `Collection`'s arguments, checked, and the buffers and moments that follow from them.

    It compares by value, so that equal collections share the programs that `jax.jit` compiles. One
    with an `init` equals only itself, since what that function reads may have changed meanwhile.
    """

    tables: dict[str, Table]
    features: dict[str, Feature]
    optimizer: Optimizer | None
    stripes: int

    def __eq__(self, other: object) -> bool:
        if self is other or any(table.init for table in self.tables.values()):
            return self is other
        return isinstance(other, Schema) and _comparable(self) == _comparable(other)

    def __hash__(self) -> int:
        return hash((*self.tables, *self.features))

    @classmethod
    def of(cls, tables: Any, features: Any, optimizer: Any, stripes: Any) -> "Schema":
        """Checks what a user gave to `Collection`."""
        tables = _checked_specs("tables", tables, Table)
        features = _checked_specs("features", features, Feature)
        tables = {name: table._checked(name) for name, table in tables.items()}
        features = {name: own._checked(name, list(tables)) for name, own in features.items()}
        check_optimizer("Collection", optimizer)
        if not is_integer(stripes, 1, _MOST_STRIPES):
            raise ValueError(
                f"Collection: stripes={stripes!r}. Pass an integer from 1 to {_MOST_STRIPES}."
            )
        return cls(tables, features, optimizer, int(stripes))

    @functools.cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return layout.buffers_for(self.tables, self.stripes)

    def buffer_of(self, table: str) -> Buffer:
        return next(buffer for buffer in self.buffers if table in buffer.starts)

    def optimizer_of(self, table: str) -> Optimizer | None:
        return self.tables[table].optimizer or self.optimizer

    def rule_of(self, table: str) -> Rule:
        """Returns a table's kind of optimiser. Having none is like SGD, which keeps no moments."""
        optimizer = self.optimizer_of(table)
        return SGD if optimizer is None else optimizer.rule

    def moments_of(self, buffer: Buffer) -> Moments:
        return Moments(buffer, tuple(map(self.rule_of, buffer.starts)))


def checked_state(op: str, state: Any) -> Mapping[str, Any]:
    """Returns `state`, or raises TypeError if it is nothing like a collection's."""
    if not isinstance(state, Mapping) or not {"step", "buffers"} <= state.keys():
        raise TypeError(f"{op}: state is not a collection's. Pass what init or from_arrays gave.")
    return state


def arrays_of(op: str, state: Any, buffer: Buffer, is_trainable: bool = False) -> dict[str, Any]:
    """Returns a buffer's part of a state, once its rows are seen to be laid out as the buffer's."""
    state, tables = checked_state(op, state), list(buffer.starts)
    if buffer.key not in state["buffers"]:
        versions = {int(v) for key in state["buffers"] for v in re.findall(r"^v(\d+)_", key)}
        if max(versions, default=0) > layout.VERSION:
            raise ValueError(
                f"{op}: state has format {max(versions)}, and this release reads up to "
                f"{layout.VERSION}. Upgrade jaxgpuops."
            )
        raise ValueError(
            f"{op}: state has no buffer {buffer.key!r} for tables {tables}, only "
            f"{list(state['buffers'])}. It was made for other names, rows, widths, dtypes or "
            "stripes. Convert it with new.migrate(state, old), where old is the Collection that "
            "made it."
        )
    arrays = dict(state["buffers"][buffer.key])
    rows = arrays["rows"]
    is_quantized = isinstance(rows, QuantizedRows)
    if is_quantized and is_trainable:
        raise TypeError(f"{op}: tables {tables} are quantised. Pass the state that was trained.")
    dtype = buffer.dtype
    if getattr(rows, "shape", None) != buffer.shape or not (is_quantized or rows.dtype == dtype):
        raise ValueError(
            f"{op}: state holds {jax.tree.map(jax.typeof, rows)} for tables {tables}. Pass "
            f"{dtype}{list(buffer.shape)}, as init made it."
        )
    return arrays


def trained_arrays(op: str, state: Any, moments: Moments) -> dict[str, jax.Array]:
    """Returns a buffer's "rows" and its moments by role, once those are seen to be the expected."""
    arrays = arrays_of(op, state, moments.buffer, is_trainable=True)
    found = {key: array.shape for key, array in arrays.items() if key != "rows"}
    expected = {key: moments.shape(role) for role, key in moments.keys.items()}
    if found != expected:
        kinds = " with ".join(map(repr, dict.fromkeys(moments.rules)))
        raise ValueError(
            f"{op}: state has the moments {found} for tables {list(moments.buffer.starts)}, but "
            f"{kinds} keeps {expected}. To change an optimiser, call new.migrate(state, old), "
            "where old is the Collection that made the state."
        )
    return {"rows": arrays["rows"]} | {role: arrays[key] for role, key in moments.keys.items()}
