"""Writes a collection as JSON and reads it back. Users store this beside their checkpoints.

JSON cannot hold a function. A schedule or an initialiser is recorded only as being there, and
comes back as a function that raises an error, so that nothing trains with other settings unseen.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jax.numpy as jnp

from jaxgpuops._engines.update_rules import RULES
from jaxgpuops._ops.tables import batches, layout
from jaxgpuops._ops.tables.optimizers import NUMBERS, Optimizer, check_optimizer
from jaxgpuops._ops.tables.schema import Schema
from jaxgpuops._ops.tables.specs import Feature, Table

_OP = "Collection.from_json"
_FUNCTION = "function"  # what is written for one


def _lost_schedule(_step: Any) -> NoReturn:
    raise ValueError(
        "Collection.update: the learning rate was a schedule, which JSON cannot hold. Pass the "
        "optimiser to from_json again, or a dict of them by name for tables that have their own."
    )


def _lost_initialiser(*_: Any) -> NoReturn:
    raise ValueError(
        "Collection: a table had its own init, which JSON cannot hold. To draw new rows, give it "
        "again with dataclasses.replace(table, init=...), or None for the default."
    )


def _written_optimizer(optimizer: Optimizer | None) -> dict[str, Any] | None:
    if optimizer is None:
        return None
    numbers = {name: getattr(optimizer, name) for name in NUMBERS}
    written = {name: _FUNCTION if callable(value) else value for name, value in numbers.items()}
    return {"kind": repr(optimizer.rule), **written}


def _read_optimizer(written: Any) -> Optimizer | None:
    if written is None:
        return None
    numbers = {name: written[name] for name in NUMBERS}
    if numbers["learning_rate"] == _FUNCTION:
        numbers["learning_rate"] = _lost_schedule
    return Optimizer(RULES[written["kind"]], **numbers)


def _written_table(table: Table) -> dict[str, Any]:
    return {
        "rows": table.rows,
        "width": table.width,
        "dtype": jnp.dtype(table.dtype).name,
        "optimizer": _written_optimizer(table.optimizer),
        "trainable": table.trainable,
        "init": None if table.init is None else _FUNCTION,
    }


def _read_table(written: Any) -> Table:
    optimizer = _read_optimizer(written["optimizer"])
    init = None if written["init"] is None else _lost_initialiser
    return Table(**written | {"optimizer": optimizer, "init": init})


def to_json(schema: Schema) -> str:
    """Returns the description of a collection."""
    description = {
        "format": layout.VERSION,
        "stripes": schema.stripes,
        "optimizer": _written_optimizer(schema.optimizer),
        "tables": {name: _written_table(table) for name, table in schema.tables.items()},
        "features": {name: dataclasses.asdict(own) for name, own in schema.features.items()},
    }
    return json.dumps(description, indent=2, default=int)  # an ignore_index may be NumPy's


def _read(text: Any) -> Schema:
    try:
        written = json.loads(text)
        is_newer = written["format"] > layout.VERSION
        if not is_newer:
            tables = {name: _read_table(own) for name, own in written["tables"].items()}
            features = {name: Feature(**own) for name, own in written["features"].items()}
            rest = _read_optimizer(written["optimizer"]), written["stripes"]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"{_OP}: the text is no description of a collection ({error!r}). Pass the string that "
            "to_json returned."
        ) from error
    if is_newer:
        raise ValueError(
            f"{_OP}: the description has format {written['format']}, and this release reads up to "
            f"{layout.VERSION}. Upgrade jaxgpuops."
        )
    return Schema.of(tables, features, *rest)


def from_json(text: str, optimizer: Any) -> Schema:
    """Returns the described collection, with any `optimizer` that is of the described kind."""
    stored = _read(text)
    if isinstance(optimizer, Mapping):
        names = list(stored.tables)
        batches.check_names(_OP, "optimizer", optimizer, "table", names, optional=names)
        own = {k: dataclasses.replace(stored.tables[k], optimizer=v) for k, v in optimizer.items()}
        schema = Schema.of(stored.tables | own, stored.features, stored.optimizer, stored.stripes)
    else:
        check_optimizer(_OP, optimizer)
        schema = dataclasses.replace(stored, optimizer=optimizer or stored.optimizer)
    for name in stored.tables:
        if (kind := schema.rule_of(name)) != stored.rule_of(name):
            raise ValueError(
                f"{_OP}: the state of table {name!r} is {stored.rule_of(name)}'s, and cannot be "
                f"read as {kind}'s. Restore it with old = from_json(text), and then call "
                "new.migrate(state, old)."
            )
    return schema
