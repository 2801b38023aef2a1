"""The signature that tells vmap and sharding which axes of an op are independent.

`"... d, d -> ... d"` has one term per argument and output, and one token per axis:

  `...`  any number of batch axes, aligned from the right
  `d`    an axis that can be split. An output that lacks it is the sum over the parts.
  `D`    an axis that can be split, where the op runs its own collectives (see `mesh_axes`)
  `_`    an axis that the op needs whole
"""

import dataclasses
from collections.abc import Sequence

type Term = tuple[str, ...]
# One label per axis of an array; None where the axis cannot be split.
type Labels = tuple[str | None, ...]

BATCH = "..."


@dataclasses.dataclass(frozen=True)
class Axes:
    inputs: tuple[Term, ...]
    outputs: tuple[Term, ...]

    @classmethod
    def parse(cls, text: str) -> "Axes":
        if text.count("->") != 1:
            raise ValueError(f"axes={text!r} needs one '->', as in '... d, d -> ... d'.")
        inputs, outputs = (
            tuple(tuple(term.split()) for term in side.split(",")) for side in text.split("->")
        )
        return cls(inputs, outputs)

    def transposed(self) -> "Axes":
        """The backward pass's: (cotangent, outputs, arguments) to the arguments' gradients."""
        return Axes((self.outputs[0], *self.outputs, *self.inputs), self.inputs)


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
    return tuple(None if t == "_" or n <= 1 else t for t, n in zip(tokens, shape, strict=True))


def is_collective(label: str) -> bool:
    return label[0].isupper()


def spell(prefix: str, count: int) -> str:
    """A term of `count` separate axes that can all be split."""
    return " ".join(f"{prefix}{i}" for i in range(count))


def whole(count: int) -> str:
    """A term of `count` axes that cannot be split."""
    return " ".join("_" * count)
