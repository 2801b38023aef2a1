"""The random choices that a case is made of."""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.workloads.inputs import Shape

USUAL = (2**25, 3 * 2**25)  # elements in a case's largest array: some hundreds of µs on an H100
LITTLE, SHARE_OF_LITTLE = (2**10, 2**20), 0.1


@dataclasses.dataclass
class Dice:
    """A seed makes the same choices at every size, except that `elements` bounds each side."""

    rng: random.Random
    elements: int
    dtype: str

    @classmethod
    def seeded(cls, seed: str, times: float, has_halves: bool) -> "Dice":
        dice = cls(random.Random(seed), 0, "")
        usual = dice.between(*(LITTLE if dice.chance(SHARE_OF_LITTLE) else USUAL))
        dtype = dice.choice(["bf16", "bf16", "f16", "f32", "f32"])
        return cls(dice.rng, max(round(usual * times), LITTLE[0]), dtype if has_halves else "f32")

    @property
    def wide_range_dtype(self) -> str:
        """The case's dtype, but bfloat16 for float16, where values would overflow or vanish."""
        return "bf16" if self.dtype == "f16" else self.dtype

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def choice[T](self, items: Sequence[T]) -> T:
        return items[int(self.rng.random() * len(items))]

    def between(self, low: float, high: float) -> int:
        """Returns an integer whose logarithm is uniform between those of the bounds."""
        return max(round(low * (high / low) ** self.rng.random()), 1)

    def size(self, low: float, high: float) -> int:
        """A power of two, a multiple of 8 or any number, equally often. `high` wins over `low`."""
        size = self.between(min(low, high), high)
        power = 2 ** int(math.log2(size))
        return self.choice([power if power >= low else size, size - size % 8 or size, size])

    def shape(self, *sides: tuple[float, float], elements: float | None = None) -> Shape:
        """Sides within their bounds, after a first axis that takes up the rest of the elements.

        The last side is drawn first.
        """
        room, drawn = elements or self.elements, list[int]()
        for low, high in reversed(sides):
            drawn.insert(0, self.size(low, min(high, max(room, 1))))
            room /= drawn[0]
        return max(round(room), 1), *drawn

    def options(self, probability: float, **values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if self.chance(probability)}


def labelled(name: str, options: Mapping[str, Any]) -> str:
    return " ".join([name, *[key if v is True else f"{key}={v}" for key, v in options.items()]])
