"""Workloads with random shapes, dtypes and options, for every public op."""

import dataclasses
import random
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.draws import dense, indexed, lattices, losses, pools, scans, selection
from benchmarks.draws.dice import Dice
from benchmarks.workloads import DETERMINISTIC, Workload

type Drawer = Callable[[Dice, str], Workload]

# Each function, and the ops that it draws. An op with many paths is named several times.
_DRAWERS: dict[Drawer, tuple[str, ...]] = (
    pools.DRAWERS
    | losses.DRAWERS
    | dense.DRAWERS
    | indexed.DRAWERS
    | lattices.DRAWERS
    | scans.DRAWERS
    | selection.DRAWERS
)


class Draw(NamedTuple):
    seed: int
    number: int
    op: str
    drawer: Drawer

    def workload(self, times: float = 1, has_halves: bool = True) -> Workload:
        """At `times` the usual size, without the spellings that are not in the race."""
        dice = Dice.seeded(f"{self.seed}.{self.number}", times, has_halves)
        drawn = self.drawer(dice, self.op)
        left_out = {DETERMINISTIC, *drawn.slow, *drawn.optional}
        return dataclasses.replace(
            drawn,
            name=f"{self.seed}.{self.number} {drawn.name}",
            group=self.op,
            stock={name: f for name, f in drawn.stock.items() if name not in left_out},
            reference=drawn.right_answer,
        )


def draws(seed: int) -> list[Draw]:
    """Every op. The families take turns, so that a run which is cut short has some of each."""
    rng = random.Random(seed)
    placed = [
        (turn, rng.random(), op, drawer)
        for drawer, ops in _DRAWERS.items()
        for turn, op in enumerate(rng.sample(ops, len(ops)))
    ]
    return [Draw(seed, i, op, drawer) for i, (*_, op, drawer) in enumerate(sorted(placed))]
