"""Names a workload in JSON, so that a worker can build it.

A recipe is a function's name and its arguments. The function takes one more, `shrink`, by which it
divides the batch.
"""

import dataclasses
import pkgutil
import re
from collections.abc import Sequence
from typing import Any

from benchmarks.random_cases import cases_of
from benchmarks.random_cases.dice import Dice
from benchmarks.workloads import Workload, at_scale, scales

type Recipe = Sequence[Any]

ROW, RANDOM_CASE = f"{__name__}:_row", f"{__name__}:_random_case"


def build(recipe: Recipe, shrink: int = 1) -> Workload:
    function, *arguments = recipe
    return pkgutil.resolve_name(function)(*arguments, shrink)


def _without_sizes(workload: Workload) -> tuple[str, str]:
    return workload.group, re.sub(r"\d+", "", workload.name)


def _row(scale_name: str, index: int, shrink: int) -> Workload:
    scale = getattr(scales, scale_name)
    workloads = at_scale(scale)
    if shrink == 1:
        return workloads[index]
    # Scales differ in their number of rows, so the smaller twin is found by its name.
    smaller = dataclasses.replace(scale, batch=lambda size: max(scale.batch(size) // shrink, 1))
    kind = _without_sizes(workloads[index])
    twins = [w for w in at_scale(smaller) if _without_sizes(w) == kind]
    earlier = sum(_without_sizes(w) == kind for w in workloads[:index])
    return twins[min(earlier, len(twins) - 1)]


def _random_case(
    seed: int, number: int, times: float, has_halves: bool, elements: int, shrink: int
) -> Workload:
    case = cases_of(seed)[number]

    def resized(dice: Dice, op: str) -> Workload:
        return case.generator(dataclasses.replace(dice, elements=elements // shrink), op)

    chosen = case._replace(generator=resized) if elements else case
    return chosen.workload(times / shrink, has_halves)


def rows(scale_name: str) -> list[tuple[Recipe, Workload]]:
    """Returns the benchmark's rows at one of the scales in `workloads/scales.py`."""
    workloads = at_scale(getattr(scales, scale_name))
    return [([ROW, scale_name, i], w) for i, w in enumerate(workloads)]


def random_cases(
    seed: int, times: float, has_halves: bool, elements: int = 0
) -> list[tuple[Recipe, Workload]]:
    """Returns a seed's random cases, at `times` their usual size or else with these `elements`."""
    made = [[RANDOM_CASE, seed, d.number, times, has_halves, elements] for d in cases_of(seed)]
    return [(recipe, build(recipe)) for recipe in made]
