"""Random cases of the scans."""

from benchmarks.random_cases.dice import Dice
from benchmarks.workloads import scans
from benchmarks.workloads.spec import Workload

_MOST_ROWS = 2**24  # in a case of the usual size, as NumPy takes a second to make so many ids


def _recurrence(dice: Dice, _op: str) -> Workload:
    shape = dice.shape((16, 2**16), (1, 4096))
    gates = dice.choice([None, None, None, (1, 1, shape[2]), (*shape[:2], 1)])
    # A gate's gradient that sums millions of terms would overflow float16.
    return scans.recurrence(shape, dice.wide_range_dtype if gates else dice.dtype, gates)


def _cumsum(dice: Dice, _op: str) -> Workload:
    rows, width = dice.shape((1, min(1024, dice.elements / 64)))
    rows = min(rows, _MOST_ROWS)
    count = max(rows // dice.between(2, 2000), 1)
    return scans.cumsum((rows, width), count, dice.dtype, is_sorted=dice.chance(0.7))


def _selective(dice: Dice, _op: str) -> Workload:
    """A quarter of the usual elements, since the baselines hold several states for each."""
    shape = dice.shape((16, 4096), (16, 4096), elements=dice.elements / 4)
    return scans.selective(shape, dice.choice([4, 8, 16, 16, 24, 32, 64]), dice.dtype)


GENERATORS = {
    _recurrence: ("linear_recurrence",) * 2,
    _cumsum: ("segment_cumsum",),
    _selective: ("selective_scan",),
}
