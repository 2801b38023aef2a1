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
        """Returns the case at `times` its usual size, without slow or optional baselines."""
        dice = Dice.seeded(f"{self.seed}.{self.number}", times, has_halves)
        made = self.generator(dice, self.op)
        left_out = {DETERMINISTIC, *made.slow, *made.optional}
        return dataclasses.replace(
            made,
            name=f"{self.seed}.{self.number} {made.name}",
            group=self.op,
            plain={name: f for name, f in made.plain.items() if name not in left_out},
            reference=made.right_answer,
        )


def cases_of(seed: int) -> list[RandomCase]:
    """Returns cases of every op. The families take turns, so a run cut short has some of each."""
    rng = random.Random(seed)
    placed = [
        (turn, rng.random(), op, generator)
        for generator, ops in _GENERATORS.items()
        for turn, op in enumerate(rng.sample(ops, len(ops)))
    ]
    return [
        RandomCase(seed, i, op, generator) for i, (*_, op, generator) in enumerate(sorted(placed))
    ]
