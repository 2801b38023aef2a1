"""Workloads with random shapes, dtypes and options, for every public op."""

import dataclasses
import random
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.random_cases import dense, indexed, lattices, losses, pools, scans, selection
from benchmarks.random_cases.dice import Dice
from benchmarks.workloads import DETERMINISTIC, Workload

type Generator = Callable[[Dice, str], Workload]

# Each function, and the ops that it makes cases of. An op with many paths is named several times.
_GENERATORS: dict[Generator, tuple[str, ...]] = (
    pools.GENERATORS
    | losses.GENERATORS
    | dense.GENERATORS
    | indexed.GENERATORS
    | lattices.GENERATORS
    | scans.GENERATORS
    | selection.GENERATORS
)


class RandomCase(NamedTuple):
    seed: int
    number: int
    op: str
    generator: Generator

    def workload(self, times: float = 1, has_halves: bool = True) -> Workload:
        """At `times` the usual size, without the variants that are not in the race."""
        dice = Dice.seeded(f"{self.seed}.{self.number}", times, has_halves)
        drawn = self.generator(dice, self.op)
        left_out = {DETERMINISTIC, *drawn.slow, *drawn.optional}
        return dataclasses.replace(
            drawn,
            name=f"{self.seed}.{self.number} {drawn.name}",
            group=self.op,
            plain={name: f for name, f in drawn.plain.items() if name not in left_out},
            reference=drawn.right_answer,
        )


def cases_of(seed: int) -> list[RandomCase]:
    """Every op. The families take turns, so that a run which is cut short has some of each."""
    rng = random.Random(seed)
    placed = [
        (turn, rng.random(), op, generator)
        for generator, ops in _GENERATORS.items()
        for turn, op in enumerate(rng.sample(ops, len(ops)))
    ]
    return [
        RandomCase(seed, i, op, generator) for i, (*_, op, generator) in enumerate(sorted(placed))
    ]
