"""The stopwatch that every contender is timed with. It needs neither JAX nor PyTorch."""

import statistics
import time
from collections.abc import Callable

L2_BYTES = 50 * 2**20


def copies_for(input_bytes: int) -> int:
    """How many sets of inputs to rotate through, so that they do not stay in L2."""
    return min(-(-2 * L2_BYTES // max(input_bytes, 1)), 8)


def measure(run: Callable[[int], None], repeats: int = 7) -> dict[str, float]:
    """Times `run(calls)`, which queues that many calls and waits for the last.

    Returns the median seconds per call, the interquartile range as a share of it, and the least.
    """

    def per_call(calls: int) -> float:
        start = time.perf_counter()
        run(calls)
        return (time.perf_counter() - start) / calls

    per_call(1)
    estimate = per_call(1)
    calls = min(max(int(0.02 / estimate), 1), 200)
    times = [
        per_call(calls) for _ in range(repeats if estimate < 0.05 else 3 if estimate < 0.2 else 2)
    ]
    low, median, high = statistics.quantiles(times, method="inclusive")
    return {"seconds": median, "spread": (high - low) / median, "least": min(times)}
