"""References to functions whose modules import Triton, which the jnp path must not."""

import dataclasses
import importlib
from typing import Any


@dataclasses.dataclass(frozen=True)
class Lazy:
    """A function or value in a module that is imported only when it is loaded or called."""

    module: str
    name: str

    def load(self) -> Any:
        """Imports the module, and returns the named object."""
        return getattr(importlib.import_module(self.module), self.name)

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.load()(*args, **named)


class LazyModule:
    """Stands for a module without importing it. Each attribute is a `Lazy`."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Lazy:
        if name.startswith("_"):  # asked for by `copy`, `doctest` and `inspect`
            raise AttributeError(name)
        return Lazy(self._module, name)
