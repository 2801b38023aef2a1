"""Selects values from a list by a boolean mask, and puts them back."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any


def keep[T](values: Iterable[T], mask: Iterable[bool]) -> list[T]:
    """Returns the values whose entry in `mask` is true."""
    return [value for value, kept in zip(values, mask, strict=True) if kept]


def restore(values: Iterable[Any], mask: Iterable[bool]) -> list[Any]:
    """Undoes `keep`, with None in the gaps."""
    rest = iter(values)
    return [next(rest) if kept else None for kept in mask]


def of_masked(
    function: Callable[..., Any], args: Sequence[Any], mask: Sequence[bool]
) -> Callable[..., Any]:
    """Returns `function` of only the arguments where `mask` is true. The rest come from `args`."""

    def partial(*chosen: Any) -> Any:
        given = restore(chosen, mask)
        return function(*[new if masked else old for old, new, masked in zip(args, given, mask)])

    return partial
