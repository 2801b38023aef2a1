"""Turns the state of one collection into that of another, and keeps what training has learnt.

Each new buffer starts as `init` would make it. The rows and moments of the tables that stay are
then copied in.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._ops.tables import states
from jaxgpuops._ops.tables.copying import Holder, copied
from jaxgpuops._ops.tables.placement import Placement
from jaxgpuops._ops.tables.schema import Schema, State, checked_state, trained_arrays

_OP = "Collection.migrate"


def _sources(new: Schema, old: Schema, renamed: Any) -> dict[str, str]:
    """Returns the old name of each table that stays, by its new name, if no row would be lost."""
    if not isinstance(renamed, Mapping):
        raise TypeError(f"{_OP}: renamed is a {type(renamed).__name__}. Pass {{old: new name}}.")
    if unknown := [name for name in renamed if name not in old.tables]:
        raise ValueError(
            f"{_OP}: renamed has {unknown}, but the old collection's tables are "
            f"{list(old.tables)}. Map old names to new ones."
        )
    sources: dict[str, str] = {}
    for source, before in old.tables.items():
        if (name := renamed.get(source, source)) is None:
            continue
        if name not in new.tables:
            raise ValueError(
                f"{_OP}: the new collection has no table {name!r}, so the rows of {source!r} would "
                f"be dropped. Pass renamed={{{source!r}: name}} with one of {list(new.tables)}, or "
                "with None to remove the table."
            )
        if name in sources:
            raise ValueError(
                f"{_OP}: both {sources[name]!r} and {source!r} would become {name!r}. Rename one "
                "of them to something else, or to None to remove it."
            )
        after = new.tables[name]
        if after.rows < before.rows or after.width != before.width:
            raise ValueError(
                f"{_OP}: table {source!r} is [{before.rows}, {before.width}], and would become "
                f"[{after.rows}, {after.width}]. Keep its width and at least its rows, or pass "
                f"renamed={{{source!r}: None}} to drop them all and start the table again."
            )
        sources[name] = source
    return sources


def _grown(new: Schema, old: Schema, sources: Mapping[str, str]) -> list[str]:
    """Returns the tables that have new rows."""
    kept = {name: old.tables[source].rows for name, source in sources.items()}
    return [name for name, table in new.tables.items() if table.rows > kept.get(name, 0)]


@jax.jit(static_argnums=(0, 1, 2))
def _migrated(
    new: Schema, old: Schema, pairs: tuple[tuple[str, str], ...], state: State, key: Any
) -> State:
    sources, buffers = dict(pairs), {}
    grown = _grown(new, old, sources)
    before = {b: trained_arrays(_OP, state, old.moments_of(b)) for b in old.buffers}
    for stripes in (old.stripes, new.stripes):  # the devices must divide both
        place = Placement.of(_OP, stripes, before[old.buffers[0]]["rows"])
    for buffer in new.buffers:
        moments = new.moments_of(buffer)
        has_same_tables = buffer in before and all(sources.get(k) == k for k in buffer.starts)
        if has_same_tables and moments == old.moments_of(buffer):
            buffers[buffer.key] = jax.tree.map(jnp.copy, state["buffers"][buffer.key])
            continue
        arrays = states.first_moments(new, place, buffer)
        if any(name in grown for name in buffer.starts):
            arrays["rows"] = states.drawn_rows(_OP, new, place, buffer, key, grown)
        else:
            arrays["rows"] = states.blank_rows(place, buffer)
        for name in filter(sources.__contains__, buffer.starts):
            source, rule = sources[name], new.rule_of(name)
            home = old.buffer_of(source)
            layouts = {"rows": home, **old.moments_of(home).layouts}
            for role in ("rows", *(rule.roles if rule == old.rule_of(source) else ())):
                stored, layout = moments.keys.get(role, role), moments.layouts.get(role, buffer)
                arrays[stored] = copied(
                    place,
                    old.tables[source].rows,
                    Holder.stored(place, before[home][role], layouts[role], source),
                    Holder.stored(place, arrays[stored], layout, name),
                )
        buffers[buffer.key] = arrays
    return {"step": jnp.copy(state["step"]), "buffers": buffers}


def migrate(new: Schema, old: Schema, state: State, renamed: Any, key: jax.Array | None) -> State:
    """Returns a state of `new`, given one of `old`."""
    sources = _sources(new, old, {} if renamed is None else renamed)
    if key is None and (grown := _grown(new, old, sources)):
        raise ValueError(
            f"{_OP}: tables {grown} have new rows, and key=None. Pass a key to draw them from."
        )
    return _migrated(new, old, tuple(sources.items()), dict(checked_state(_OP, state)), key)
