"""The signature that names an op's arrays, and tells vmap and sharding which axes are independent.

`"x: ... d, scale: d -> y: ... d"` has one term per argument and output, and one token per axis:

  `...`  any number of batch axes, aligned from the right
  `d`    an axis that can be split. An output that lacks it is the sum over the parts.
  `D`    an axis that can be split, where the op runs its own collectives (see `mesh_axes`)
  `_`    an axis that the op needs whole
  `~d`   an axis that the op needs whole, but that may be stored split, as in FSDP. An output with
         one is summed over every split axis that it lacks, `D` too, and is then scattered as
         the arguments are stored.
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
    """Returns the argument's name in a leaf's key: `graph` for the key `graph.senders`."""
    return key.partition(".")[0]


@dataclasses.dataclass(frozen=True)
class Side:
    """One side of a signature's `->`: the named terms of the arguments, or of the outputs."""

    terms: tuple[tuple[str, Term], ...]

    @classmethod
    def parse(cls, text: str) -> "Side":
        """Parses text such as `"x: ... d, w: d"`."""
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
        """The arguments' or outputs' names in order, each once."""
        return tuple(dict.fromkeys(argument_of(key) for key, _ in self.terms))

    def term(self, key: str) -> Term | None:
        """Returns a leaf's own term, or else that of the nearest subtree that holds the leaf."""
        terms = dict(self.terms)
        while key and key not in terms:
            key = key.rpartition(".")[0]
        return terms.get(key)

    def pack(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a dict with an entry for every name, which is None where `values` has none."""
        return {name: values.get(name) for name in self.names}

    def unpack(self, returned: Any) -> dict[str, Any]:
        """Names what an op's function returned: a dict, the first few values, or just one."""
        if isinstance(returned, dict):
            return returned
        return dict(zip(self.names, returned if type(returned) in (tuple, list) else [returned]))


@dataclasses.dataclass(frozen=True)
class Axes:
    """A parsed signature: the terms of an op's arguments and of its outputs."""

    arguments: Side
    outputs: Side

    @classmethod
    def parse(cls, text: str) -> "Axes":
        """Parses text such as `"x: ... d, w: d -> y: ... d"`."""
        if text.count("->") != 1:
            raise ValueError(f"axes={text!r} needs one '->', as in 'x: ... d, w: d -> y: ... d'.")
        return cls(*map(Side.parse, text.split("->")))


def fits(term: Term, rank: int) -> bool:
    """Whether `term` can describe an array of this rank."""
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
    """Whether a label is capitalised, so that the op runs its own collectives over that axis."""
    return label[0].isupper()


def is_gathered(label: str | None) -> bool:
    """Whether a label starts with `~`, so that its axis is gathered before the pass runs."""
    return label is not None and label.startswith("~")


def numbered(prefix: str, count: int) -> str:
    """Returns a term of `count` axes that can each be split: `"s0 s1"` for `("s", 2)`."""
    return " ".join(f"{prefix}{i}" for i in range(count))


def whole(count: int) -> str:
    """Returns a term of `count` axes that cannot be split: `"_ _"` for 2."""
    return " ".join("_" * count)


def signature(arguments: Mapping[str, str], outputs: Mapping[str, str]) -> str:
    """Returns a signature's text, given the term of each argument and output by name."""
    sides = (", ".join(f"{k}: {term}" for k, term in side.items()) for side in (arguments, outputs))
    return " -> ".join(sides)
