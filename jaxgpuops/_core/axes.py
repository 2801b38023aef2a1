"""The signature that names an op's arrays, and tells vmap and sharding which axes are independent.

`"x: ... d, scale: d -> y: ... d"` has one term per argument and output, and one token per axis:

  `...`  any number of batch axes, aligned from the right
  `d`    an axis that can be split. An output that lacks it is the sum over the parts.
  `D`    an axis that can be split, where the op runs its own collectives (see `mesh_axes`)
  `_`    an axis that the op needs whole
  `~d`   the same, but it may be stored split, as in FSDP. An output with one is the sum over all
         the parts that it lacks, those of `D` too, and is scattered as the arguments are stored.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

type Term = tuple[str, ...]
# One label per axis of an array; None where the axis cannot be split.
type Labels = tuple[str | None, ...]

BATCH = "..."


def argument_of(key: str) -> str:
    """The argument that holds a leaf: `graph` for the key `graph.senders`."""
    return key.partition(".")[0]


@dataclasses.dataclass(frozen=True)
class Side:
    """The arguments' terms, or the outputs'."""

    terms: tuple[tuple[str, Term], ...]

    @classmethod
    def parse(cls, text: str) -> "Side":
        parts = [entry.rpartition(":") for entry in text.split(",")] if text.strip() else []
        names = [name.strip() for name, _, _ in parts]
        if not all(names) or len(set(names)) < len(names):
            raise ValueError(
                f"axes {text.strip()!r}: give each term the name of its array, and each name once, "
                "as in 'x: ... d, w: d -> y: ... d'."
            )
        return cls(tuple((name, tuple(part[2].split())) for name, part in zip(names, parts)))

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(argument_of(key) for key, _ in self.terms))

    def term(self, key: str) -> Term | None:
        """A leaf's term: its own, or else that of the nearest subtree that holds it."""
        terms = dict(self.terms)
        while key and key not in terms:
            key = key.rpartition(".")[0]
        return terms.get(key)

    def pack(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A value for every term, as an op's functions get them. One that is absent is None."""
        return {name: values.get(name) for name in self.names}

    def unpack(self, returned: Any) -> dict[str, Any]:
        """From what an op's function returns: a dict, the leading values, or the first alone."""
        if isinstance(returned, dict):
            return returned
        return dict(zip(self.names, returned if type(returned) in (tuple, list) else [returned]))


@dataclasses.dataclass(frozen=True)
class Axes:
    arguments: Side
    outputs: Side

    @classmethod
    def parse(cls, text: str) -> "Axes":
        if text.count("->") != 1:
            raise ValueError(f"axes={text!r} needs one '->', as in 'x: ... d, w: d -> y: ... d'.")
        return cls(*map(Side.parse, text.split("->")))


def fits(term: Term, rank: int) -> bool:
    return rank >= len(term) - 1 if BATCH in term else rank == len(term)


def labels(term: Term, shape: Sequence[int]) -> Labels:
    """Names each axis of an array. An axis of size 1 is broadcast, and so is never split."""
    tokens: list[str] = []
    for token in term:
        if token == BATCH:
            tokens += [f"batch{i}" for i in reversed(range(len(shape) - len(term) + 1))]
        else:
            tokens.append(token)
    return tuple(None if t == "_" or n in (0, 1) else t for t, n in zip(tokens, shape, strict=True))


def is_collective(label: str) -> bool:
    return label[0].isupper()


def is_gathered(label: str | None) -> bool:
    return label is not None and label.startswith("~")


def spell(prefix: str, count: int) -> str:
    """A term of `count` separate axes that can all be split."""
    return " ".join(f"{prefix}{i}" for i in range(count))


def whole(count: int) -> str:
    """A term of `count` axes that cannot be split."""
    return " ".join("_" * count)


def signature(arguments: Mapping[str, str], outputs: Mapping[str, str]) -> str:
    """The text for terms that are given by name."""
    sides = (", ".join(f"{k}: {term}" for k, term in side.items()) for side in (arguments, outputs))
    return " -> ".join(sides)
