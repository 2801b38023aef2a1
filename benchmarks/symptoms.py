"""What a case's figures say is wrong with it, each as a factor that is 1 where all is well.

The factors only order the cases. Those from a compiled program are no estimates of time.
"""

from typing import NamedTuple

from benchmarks.report import ratios
from benchmarks.store import Row

MULTIPROCESSORS = 132
LARGE_BYTES = 2**25  # a program that moves less is bound by its launches
BYTES_PER_LAUNCH = 2**24  # what a launch should move at least, beyond one for each pass
WIDEST_ACCESS, COMPILE_SECONDS, SPILLED_BYTES = 16, 8, 64
# An H100 can start 132 x 128 at 1.75 GHz, while it moves 3 TB/s.
INSTRUCTIONS_PER_BYTE = 10
SHARE_OF_COPY, SHARE_ON_A_CPU = 0.7, 0.9
NOTABLE = 1.1


class Symptom(NamedTuple):
    factor: float
    text: str


def _of_kernel(kernel: Row) -> list[Symptom]:
    name, programs, spilled = kernel["name"], kernel["programs"], kernel["spilled_bytes"]
    width, work = kernel["widest_access"], kernel["instructions_per_byte"] or 0
    return [
        Symptom(MULTIPROCESSORS / programs, f"{name} runs {programs} programs"),
        Symptom(1 + min(spilled / SPILLED_BYTES, 7), f"{name} spills {spilled} bytes"),
        Symptom((WIDEST_ACCESS / width) ** 0.5, f"{name} moves {width} bytes at a time"),
        Symptom(work / INSTRUCTIONS_PER_BYTE, f"{name} takes {work:.0f} instructions a byte"),
    ]


def _of_program(row: Row) -> list[Symptom]:
    launches, moved, seconds = row["launches"], row["bytes"], row["compile_seconds"]
    found = [
        Symptom(launches / (2 + moved / BYTES_PER_LAUNCH), f"{launches} launches"),
        Symptom(seconds / COMPILE_SECONDS, f"{seconds:.0f} s to compile"),
    ]
    if moved > LARGE_BYTES:
        found += [symptom for kernel in row["kernels"] for symptom in _of_kernel(kernel)]
        if least := row["least_bytes"]:
            found.append(Symptom(moved / least, f"{moved / least:.1f} times the least bytes"))
    return found


def _of_times(row: Row) -> list[Symptom]:
    if not ratios.each(ratios.over_best, [row]):
        return [Symptom(NOTABLE, "no baseline ran")]
    speed, memory = ratios.over_best(row), ratios.leaner_than_best(row)
    time = f"{speed:.2f}x the best in {ratios.seconds(row) * 1e6:,.0f} µs"
    if row["device"] == "cpu":
        return [
            Symptom(SHARE_ON_A_CPU / speed, f"CPU {time}"),
            Symptom(SHARE_ON_A_CPU / memory, f"CPU {1 / memory:.1f} times the best's memory"),
        ]
    found = [Symptom(1 / speed, time)]
    if share := ratios.of_copy_if_long(row):
        found.append(Symptom(SHARE_OF_COPY / share, f"{share:.0%} of copy"))
    return found


def symptoms(row: Row) -> list[Symptom]:
    """Returns the symptoms whose factor is at least `NOTABLE`, worst first."""
    if "failure" in row:
        return [Symptom(float("inf"), " ".join(row["failure"].split()))]
    found = _of_times(row) if "times" in row else _of_program(row)
    return sorted({symptom for symptom in found if symptom.factor >= NOTABLE}, reverse=True)


def ranked(rows: list[Row]) -> list[tuple[float, str, str]]:
    """The worst factor, the name and the symptoms of each case that has any, worst first."""
    found = [(symptoms(row), row["name"]) for row in rows]
    return [
        (listed[0].factor, name, "; ".join(symptom.text for symptom in listed))
        for listed, name in sorted(found, reverse=True)
        if listed
    ]
