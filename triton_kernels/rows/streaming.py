"""Lets the programs that share a long row wait for each other's statistics, within one launch.

A task is one chunk of a row. A program stores its chunk's statistics and then arrives: it adds 1 to
its row's counter in `arrivals`. A program that needs the whole row's statistics waits until that
counter reaches `R.chunks`, where `R` is the launch's plan. The row engine's mode "streamed" and
group norm use this.
"""

import triton
import triton.language as tl


@triton.jit
def draw(counter: tl.tensor) -> tl.tensor:
    """Takes the next task's number. Every lower one belongs to a program that has started."""
    return tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def arrive(arrivals: tl.tensor, task: tl.tensor, R: tl.constexpr) -> None:
    """Counts the task as done, and makes all its threads' stores visible to programs that wait."""
    tl.debug_barrier()
    tl.atomic_add(arrivals + task // R.chunks, 1, sem="release")


@triton.jit
def arrives_last(arrivals: tl.tensor, task: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Arrives, and returns whether it was the last of its row, which sees the others' stores."""
    tl.debug_barrier()
    return tl.atomic_add(arrivals + task // R.chunks, 1, sem="acq_rel") == R.chunks - 1


@triton.jit
def wait(arrivals: tl.tensor, task: tl.tensor, R: tl.constexpr, MORE: tl.constexpr = 0) -> None:
    """Returns once every chunk of the task's row has arrived, and `MORE` further arrivals."""
    while tl.atomic_add(arrivals + task // R.chunks, 0, sem="acquire") < R.chunks + MORE:
        pass
