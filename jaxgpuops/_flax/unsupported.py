"""How a Flax layer, or one call of it, is left to Flax's own code, and how the user is told."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax
import jax
import jax.numpy as jnp

from jaxgpuops._core.arguments import FLOATS

# A warning points at the first line outside these packages, which is the user's.
_FOLDERS = (Path(__file__).parent.parent, flax.__path__[0], jax.__path__[0])
_LIBRARIES = tuple(os.path.join(folder, "") for folder in _FOLDERS)


class Unsupported(Exception):
    """A layer or a call needs something that our ops lack. The message says what."""

    @classmethod
    def option(cls, name: str, value: Any) -> "Unsupported":
        """Returns the exception for an option whose value we lack."""
        return cls(f"{name}={value!r} is not supported")


def check_dtypes(**dtypes: Any) -> None:
    """Raises `Unsupported` unless each dtype is None or one that the kernels compute in."""
    for name, dtype in dtypes.items():
        if dtype is not None and jnp.dtype(dtype) not in FLOATS:
            raise Unsupported(f"{name}={jnp.dtype(dtype)} is not supported")


def check_unused(options: Mapping[str, Any]) -> None:
    """Raises `Unsupported` if a call sets one of these options, such as `mask`."""
    for name, value in options.items():
        if value is not None:
            raise Unsupported(f"a call with {name}= is not supported")


def warn(layer: Any, path: tuple[Any, ...], reason: Unsupported) -> None:
    """Tells the user that a layer runs Flax's code. `path` is empty where it is not known."""
    place = f" at {'/'.join(map(str, path))}" if path else ""
    warnings.warn(
        f"jaxgpuops leaves the {type(layer).__name__}{place} to Flax: {reason}.",
        skip_file_prefixes=_LIBRARIES,
    )
