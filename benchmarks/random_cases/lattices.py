"""Random cases of sequence losses."""

from benchmarks.random_cases.dice import Dice
from benchmarks.workloads import Workload, lattices
from benchmarks.workloads.lattices import Size


def _most_frames(dice: Dice, most: int) -> float:
    """A small case is short too, so that the baselines' float32 sums stay accurate."""
    return min(max(dice.elements / 2000, 4), most)


def _ctc(dice: Dice, op: str) -> Workload:
    """A frame counts as at least 256 elements, since its labels' variables take that much room."""
    classes = dice.size(8, min(dice.elements / 16, 8000))
    rows = max(dice.elements / max(classes, 256), 16)
    examples, frames = dice.shape((50, _most_frames(dice, 1500)), elements=rows)
    labels = dice.between(max(frames / 16, 1), frames / 3)
    size = Size(examples, frames, labels, classes, dice.choice([1.0, 0.6]))
    return getattr(lattices, op)(size, dice.dtype)


def _transducer(dice: Dice, op: str) -> Workload:
    classes, hidden = (dice.size(16, min(dice.elements / 32, most)) for most in (4096, 1024))
    is_fused = op.startswith("linear")
    cells = 2 * dice.elements / max(classes, hidden * is_fused, 64)
    sides = (20, _most_frames(dice, 600)), (4, min(cells**0.5, _most_frames(dice, 120)))
    examples, frames, states = dice.shape(*sides, elements=cells)
    size = Size(examples, frames, states - 1, classes, dice.choice([1.0, 0.5]))
    if is_fused:
        activation = dice.choice(list(lattices.ACTIVATIONS))
        return lattices.linear_transducer_loss(size, hidden, dice.dtype, activation)
    return lattices.transducer_loss(size, dice.dtype)


GENERATORS = {
    _ctc: ("ctc_loss", "ctc_loss", "ctc_align"),
    _transducer: ("transducer_loss", "linear_transducer_loss"),
}
