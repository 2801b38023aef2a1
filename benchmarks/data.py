"""Seeded ids for the benchmark. NumPy only, so that the PyTorch peers get the same ones."""

import functools

import numpy as np


@functools.cache
def lengths(rows: int, segments: int, skew: str = "power law") -> np.ndarray:
    """Segment lengths that add up to `rows`."""
    rng = np.random.default_rng(0)
    shares = {
        "power law": lambda: rng.pareto(1.5, segments) + 0.1,
        "uniform": lambda: np.ones(segments),
        "one giant": lambda: np.arange(segments) == segments // 2,
        "mostly empty": lambda: np.arange(segments) % 6 == 0,
    }[skew]()
    return rng.multinomial(rows, shares / shares.sum()).astype(np.int32)


def offsets(rows: int, segments: int, skew: str = "power law") -> np.ndarray:
    return np.cumsum([0, *lengths(rows, segments, skew)], dtype=np.int32)


def sorted_ids(rows: int, segments: int, skew: str = "power law") -> np.ndarray:
    return np.repeat(np.arange(segments, dtype=np.int32), lengths(rows, segments, skew))


@functools.cache
def table_ids(count: int, table: int, skew: str = "zipf") -> np.ndarray:
    """Rows of a table: uniform; Zipf with exponent 1; or uniform with one id in every 64."""
    rng = np.random.default_rng(1)
    if skew == "zipf":
        ranks = np.exp(rng.uniform(0, np.log(table), count)).astype(np.int64) - 1
        return (ranks * 2_654_435_761 % table).astype(np.int32)
    ids = rng.integers(0, table, count, np.int32)
    if skew == "one hot id":
        ids[::64] = 7
    return ids


def half_ignored(rows: int, classes: int) -> np.ndarray:
    """Labels of which each is -100 with probability one half, as prompts are in fine-tuning."""
    is_prompt = np.random.default_rng(1).random(rows) < 0.5
    return np.where(is_prompt, np.int32(-100), table_ids(rows, classes, "uniform"))


def transcripts(
    examples: int, frames: int, labels: int, classes: int, real: float = 1.0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns labels that are not the blank 0, and each example's numbers of frames and labels.

    The first example is full. Both lengths shrink together, so that about the share `real` of a
    transducer's cells is not padding.
    """
    rng = np.random.default_rng(2)
    least = (np.sqrt(12 * real - 3) - 1) / 2  # the mean square from `least` to 1 is then `real`
    shares = np.linspace(1, least, examples)
    counts = [np.ceil(shares * most).astype(np.int32) for most in (frames, labels)]
    return rng.integers(1, classes, (examples, labels), np.int32), counts[0], counts[1]
