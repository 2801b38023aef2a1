"""The JAX options that were set when an op was called.

An op's passes are traced when the program is lowered or differentiated. By then a block such as
`with jax.enable_x64():` around the call has ended, so the call keeps the options, and sets
them again.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxgpuops._core import settings, table

_OPTIONS: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    table.default_implementation,
    settings.tuner,
)


class Config(NamedTuple):
    """The value of each option that decides what traced code computes."""

    values: tuple[Any, ...]

    @classmethod
    def current(cls) -> "Config":
        """Returns the options as they are set now."""
        return cls(tuple(option.value for option in _OPTIONS))

    @property
    def tuner(self) -> Any:
        """The value of `settings.tuner`."""
        return self.values[-1]

    def untuned(self) -> "Config":
        """Returns the same options without a tuner."""
        return Config((*self.values[:-1], None))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Sets the options to these values in a block."""
        with contextlib.ExitStack() as stack:
            for option, value in zip(_OPTIONS, self.values):
                if option.value != value:
                    stack.enter_context(option(value))
            yield
