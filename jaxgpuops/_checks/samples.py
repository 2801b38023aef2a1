"""One small call of each op, for `python -m jaxgpuops`."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from jaxgpuops import _ops


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    """Returns a dict from each op's name to a function that calls the op, and its arguments."""
    found: dict[str, tuple[Callable[..., Any], list[Any]]] = {}
    for family in pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}."):
        found |= importlib.import_module(f"{family.name}.samples").samples()
    return dict(sorted(found.items()))
