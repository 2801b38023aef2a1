"""How streamed programs meet. `arrivals` counts, for each row, the chunks that are gathered."""

import triton
import triton.language as tl


@triton.jit
def draw(counter: tl.tensor) -> tl.tensor:
    """The next task. Every lower one belongs to a program that has started."""
    return tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def arrive(arrivals: tl.tensor, task: tl.tensor, R: tl.constexpr) -> None:
    """Makes what all this program's threads have stored visible to those that wait."""
    tl.debug_barrier()
    tl.atomic_add(arrivals + task // R.chunks, 1, sem="release")


@triton.jit
def arrives_last(arrivals: tl.tensor, task: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Arrives. If it is the last of its row to do so, it sees what all the others have stored."""
    tl.debug_barrier()
    return tl.atomic_add(arrivals + task // R.chunks, 1, sem="acq_rel") == R.chunks - 1


@triton.jit
def wait(arrivals: tl.tensor, task: tl.tensor, R: tl.constexpr, MORE: tl.constexpr = 0) -> None:
    """Returns once every chunk of the task's row has arrived, and so many more arrivals."""
    while tl.atomic_add(arrivals + task // R.chunks, 0, sem="acquire") < R.chunks + MORE:
        pass
