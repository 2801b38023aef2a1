"""Random cases of top-k, neighbours, farthest points and sampling."""

from benchmarks.random_cases.dice import Dice
from benchmarks.workloads import selection
from benchmarks.workloads.spec import Workload


def _top_k(dice: Dice, _op: str) -> Workload:
    shape = dice.shape((32, 2**20))
    return selection.top_k(shape, dice.between(1, min(shape[1] / 2, 1000)), dice.dtype)


def _segment_top_k(dice: Dice, _op: str) -> Workload:
    rows, k = dice.elements // 8, dice.between(1, 64)
    count = max(rows // (k * dice.between(2, 200)), 1)
    skew = dice.choice(["power law", "uniform", "one giant"])
    return selection.segment_top_k(rows, count, k, dice.dtype, skew)


def _nearest(dice: Dice, _op: str) -> Workload:
    k = dice.between(1, 32)
    if dice.chance(0.5):
        length = max(dice.size(256, min(8192, dice.elements**0.5)), k)
        return selection.neighbours((max(2 * dice.elements // length**2, 1), length, 3), k)
    length, width = dice.shape((16, min(1024, dice.elements / 32)))
    metric = dice.choice(["l2", "dot"])
    return selection.retrieval(dice.size(1, 128), (length, width), k, metric, dice.dtype)


def _farthest_points(dice: Dice, _op: str) -> Workload:
    clouds, length = dice.shape((256, 16384), elements=max(dice.elements // 512, 64))
    return selection.farthest_points((clouds, length, 3), length // dice.between(4, 32))


def _sample(dice: Dice, _op: str) -> Workload:
    shape = dice.shape((1000, 2**18), elements=dice.elements // dice.between(1, 64) + 64)
    top_k = min(dice.between(5, 200), shape[1] // 2) if dice.chance(0.4) else None
    return selection.sample(shape, dice.dtype, dice.choice([0.8, 0.9, 0.95]), top_k)


GENERATORS = {
    _top_k: ("top_k",) * 2,
    _segment_top_k: ("segment_top_k",),
    _nearest: ("nearest",) * 2,
    _farthest_points: ("farthest_points",),
    _sample: ("sample",),
}
