"""The context that a launch plan reads while it is traced: its settings, and its target.

A setting is a named integer such as `"rows.tile"`. A plan reads it with `setting` and gives a
default, which a user can override with `tuning`. The target is the backend and the GPU's
architecture.
"""

import contextlib
import contextvars
import difflib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxgpuops._core.table import Target

type Overrides = tuple[tuple[str, int], ...]

_declared: set[str] = set()
_target = jax.make_user_context(default_value=None)
_tuning = jax.make_user_context(default_value=())
# What `jgo.tune` or a `Tuning` has set, to choose how each pass runs. `sharding.py` calls it.
tuner = jax.make_user_context(default_value=None)
_asked: contextvars.ContextVar[dict[str, int] | None] = contextvars.ContextVar("", default=None)


def declare_settings(kernel: str, *names: str) -> None:
    """Declares a kernel's launch settings, so that `tuning` accepts them."""
    _declared.update(f"{kernel}.{name}" for name in names)


def declared() -> frozenset[str]:
    """Returns the full names of all the declared settings."""
    return frozenset(_declared)


def tuning(overrides: Mapping[str, int]) -> contextlib.AbstractContextManager[Any]:
    """Overrides launch settings in a block: `"rows.tile"` for one kernel, `"tile"` for all."""
    known = _declared | {name.rpartition(".")[2] for name in _declared}
    for name, value in overrides.items():
        if name not in known:
            nearest = difflib.get_close_matches(str(name), known, 5, cutoff=0)
            raise ValueError(
                f"tuning: there is no setting {name!r}. The nearest are {nearest}. If it is your "
                "own, declare it with jaxgpuops.extend.declare_settings."
            )
        if not isinstance(value, numbers.Integral) or int(value) < 0:
            raise ValueError(f"tuning: {name}={value!r} is not valid. Pass an integer from 0 up.")
    return _tuning(tuple(sorted(overrides.items())))


def current_tuning() -> Overrides:
    """Returns the overrides that are in force, as sorted (name, value) pairs."""
    return _tuning.value


def setting(name: str, default: int) -> int:
    """Returns a launch setting such as `"rows.tile"`: `default`, unless `tuning` overrides it."""
    overrides = dict(_tuning.value)
    value = overrides.get(name, overrides.get(name.rpartition(".")[2], default))
    if (asked := _asked.get()) is not None:
        asked[name] = value
    return value


@contextlib.contextmanager
def listening() -> Iterator[dict[str, int]]:
    """Collects the settings that the plans ask for in a block, with their values."""
    asked: dict[str, int] = {}
    token = _asked.set(asked)
    try:
        yield asked
    finally:
        _asked.reset(token)


def current_target() -> Target:
    """Returns the target of the pass that is being traced, or None outside a pass."""
    return _target.value


@contextlib.contextmanager
def lowering_to(target: Target, overrides: Overrides) -> Iterator[None]:
    """Sets the target and the overrides of settings, for a block in which a pass is traced."""
    with _target(target), _tuning(overrides):
        yield
