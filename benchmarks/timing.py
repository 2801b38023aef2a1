"""The stopwatch that every contender is timed with. It needs neither JAX nor PyTorch."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping

L2_BYTES = 50 * 2**20
HOPELESS = 5  # times the best rival's time
BEHIND = 1.5
WARM_UP_SECONDS = 0.02  # what loading a program and allocating for it may add to its first call
ROUND_SECONDS = 0.1
LONG_CALL_SECONDS = 2  # a longer call is timed once

type Run = Callable[[int], None]  # queues that many calls, and waits for the last


def copies_for(input_bytes: int) -> int:
    """How many sets of inputs to rotate through, so that they do not stay in L2."""
    return min(-(-2 * L2_BYTES // max(input_bytes, 1)), 8)


def _summary(times: list[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(times, method="inclusive")
    spread = (high - low) / median
    return {"seconds": median, "spread": spread, "least": min(times), "runs": len(times)}


def _per_call(run: Run, calls: int) -> float:
    start = time.perf_counter()
    run(calls)
    return (time.perf_counter() - start) / calls


def in_turns(runs: Mapping[str, Run], rounds: int) -> dict[str, dict[str, float]]:
    """For a CPU, whose speed changes from moment to moment: the contenders take turns.

    Other work only ever adds time, so the least counts. Those far behind drop out, except the
    first, and slow ones get fewer rounds.
    """
    for run in runs.values():
        run(1)
    times = {name: [_per_call(run, 1)] for name, run in runs.items()}
    end = time.perf_counter() + rounds * ROUND_SECONDS
    for turn in range(1, rounds):
        least = [min(found) for found in times.values()]
        for i, ((name, run), seconds) in enumerate(zip(runs.items(), least)):
            if turn < 2 or i == 0 or seconds < BEHIND * min(least[1:]):
                calls = min(max(int(0.002 / seconds), 1), 200)
                times[name].append(_per_call(run, calls))
        if turn >= 2 and time.perf_counter() > end:
            break
    return {name: _summary(found) | {"seconds": min(found)} for name, found in times.items()}


def measure(
    run: Run, repeats: int = 7, rival: float = math.inf, may_be_slow: bool = False
) -> dict[str, float]:
    """Times one contender on a GPU.

    Less time goes into a contender that is well behind `rival`, the best seconds so far. One that
    is hopeless is timed once: after a warm-up call or, if it `may_be_slow`, on that call.

    Returns the median seconds per call, the interquartile range as a share of it, the least, and
    the number of runs that they come from.
    """
    per_call = functools.partial(_per_call, run)
    estimate = per_call(1)
    if not (may_be_slow and estimate > HOPELESS * rival + WARM_UP_SECONDS):
        estimate = per_call(1)
    # A lone call of microseconds is mostly the wait for it, and a thread that stalls can be more.
    if estimate > min(HOPELESS * rival + 0.002, LONG_CALL_SECONDS):
        return {"seconds": estimate, "spread": 0.0, "least": estimate, "runs": 1}
    calls = min(max(int(0.02 / estimate), 1), 200)
    repeats = repeats if estimate < 0.05 else 3 if estimate < 0.2 else 2
    times = [per_call(calls), per_call(calls)]
    if min(times) < BEHIND * rival:
        times += [per_call(calls) for _ in range(repeats - 2)]
    return _summary(times)
