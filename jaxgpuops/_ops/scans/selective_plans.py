"""Plans and launches the selective scan's kernels. `selective_reference.py` has both passes in jnp.

Where the batch and the channels would leave much of the GPU idle, the sequence is cut into spans.
A first launch finds each span's decay and the state that it reaches from 0. The linear recurrence
joins those into the state that enters each span, and a second launch starts from that.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpuops._kernels.scans import selective as kernels
from jaxgpuops._ops.scans import plans
from jaxgpuops._ops.scans.jobs import Arrays, Recurrence, chunk_steps
from jaxgpuops._ops.scans.steps import packed, shifted
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import launch, setting

MOST_STATES = 256  # a program's threads must cover one channel's states
_SCHEDULERS = 4 * tiling.MULTIPROCESSORS  # each issues the instructions of one warp at a time


@dataclasses.dataclass(frozen=True)
class SelectivePlan:
    """The constants of the kernels. `triton_kernels/scans/selective.py` has the words."""

    batch: int
    length: int
    channels: int
    states: int
    # A thread's share, and a program's.
    thread_channels: int
    thread_states: int
    state_lanes: int
    threads: int
    block_channels: int
    block_states: int
    blocks: int
    # The cut of the sequence. A group is the steps whose sums over states finish together.
    group: int
    chunk: int
    chunks: int
    span_chunks: int
    spans: int
    is_double: bool
    huge: bool

    @classmethod
    def of(cls, name: str, u: jax.Array, A: jax.Array) -> "SelectivePlan":
        """Plans a pass, with the settings under `name`."""
        batch, length, (channels, states) = math.prod(u.shape[:-2]), u.shape[-2], A.shape
        thread_states = tiling.vector(A.dtype, states)
        state_lanes = ceil_pow2(states // thread_states)
        thread_channels = math.gcd(floor_pow2(setting(f"{name}.channels", 2)), channels)
        warps = floor_pow2(setting(f"{name}.warps", 4 if state_lanes <= 4 else 8))
        needed = ceil_pow2(channels // thread_channels) * state_lanes
        threads = max(min(32 * warps, needed), state_lanes, 32)
        block_channels = threads // state_lanes * thread_channels
        blocks, chunk = cdiv(channels, block_channels), chunk_steps(length)
        chunks = cdiv(length, chunk)
        # Spans cost a second pass, so they pay only if there is much less than a warp a scheduler.
        busy = batch * blocks * threads // 32
        spans = min(4 * _SCHEDULERS // busy, chunks // 4) if 2 * busy < _SCHEDULERS else 1
        span_chunks = cdiv(chunks, max(setting(f"{name}.spans", spans if spans > 2 else 1), 1))
        largest = batch * max(u.size // batch, chunks * A.size, blocks * length * states)
        return cls(
            batch=batch,
            length=length,
            channels=channels,
            states=states,
            thread_channels=thread_channels,
            thread_states=thread_states,
            state_lanes=state_lanes,
            threads=threads,
            block_channels=block_channels,
            block_states=state_lanes * thread_states,
            blocks=blocks,
            group=min(state_lanes, chunk),
            chunk=chunk,
            chunks=chunks,
            span_chunks=span_chunks,
            spans=cdiv(chunks, span_chunks),
            is_double=A.dtype.itemsize == 8,
            huge=tiling.is_huge(largest + chunk * channels),
        )

    @property
    def dtype(self) -> Any:
        """The dtype of the states."""
        return jnp.float64 if self.is_double else jnp.float32

    def output(self, *shape: int) -> jax.ShapeDtypeStruct:
        """Returns an output of `[batch, *shape]` in the states' dtype."""
        return jax.ShapeDtypeStruct((self.batch, *shape), self.dtype)

    @property
    def of_spans(self) -> jax.ShapeDtypeStruct:
        """An output with a state for each span."""
        return self.output(self.spans, self.channels, self.states)

    def prepared(self, inputs: Arrays) -> Arrays:
        """Returns the inputs as the kernels take them, with one bit for each reset."""
        # Cast once here, and not by every thread that reads them.
        changed = {name: inputs[name].astype(self.dtype) for name in ("B", "C")}
        if inputs["resets"] is not None:
            changed["resets"] = packed(inputs["resets"], self.chunk, self.chunks, axis=-1)
        return inputs | changed

    def launch(self, kernel: Any, **arrays: Any) -> Arrays:
        """Launches a kernel. Its other arrays are None."""
        grid = self.batch * self.spans * self.blocks
        checksums = jax.ShapeDtypeStruct((grid, self.threads), jnp.float32)
        given = dict.fromkeys(kernel.arg_names) | arrays | dict(checksums=checksums, S=self)
        return launch(kernel, grid, warps=self.threads // 32, **given)

    def entering(self, kernel: Any, first: Any, reverse: bool, **arrays: Any) -> jax.Array | None:
        """Returns the state that enters each span, from the `first` and `kernel`'s summaries."""
        if self.spans == 1:
            return first
        found = self.launch(kernel, **arrays, leaving=self.of_spans, decays=self.of_spans)
        shape = (self.batch, 1, self.spans, self.channels * self.states)
        if first is not None:
            first = first.reshape(self.batch, 1, 1, -1)
        if (resets := arrays["resets"]) is not None:
            edges = [(0, 0), (0, -self.chunks % self.span_chunks)]
            resets = jnp.pad(resets.reshape(self.batch, self.chunks), edges)
            resets = resets.reshape(*shape[:3], -1).any(-1, keepdims=True)
        decays, sums = found["decays"].reshape(shape), found["leaving"].reshape(shape)
        job = Recurrence(decays, sums, resets, first, axis=-2, reverse=reverse, dtype=self.dtype)
        leaving = plans.recurrence(job, ["out"])["out"]
        return shifted(leaving, 0 if first is None else first, -2, reverse)


def forward(*, wanted: Collection[str], initial: Any, **inputs: Any) -> Arrays:
    """Returns the wanted ones of `y`, `final` and `saved`."""
    u, A = inputs["u"], inputs["A"]
    if A.shape[1] > MOST_STATES:
        return {}
    plan, batch = SelectivePlan.of("selective_scan", u, A), u.shape[:-2]
    inputs = plan.prepared(inputs)
    driving = inputs | dict(C=None, D=None)
    saved = jax.ShapeDtypeStruct((*batch, plan.chunks, *A.shape), A.dtype)
    found = plan.launch(
        kernels.selective_scan,
        **inputs,
        entering=plan.entering(kernels.selective_scan, initial, reverse=False, **driving),
        y=tiling.like(u) if "y" in wanted else None,
        saved=saved if "saved" in wanted else None,
        leaving=plan.of_spans if "final" in wanted else None,
    )
    if "final" in wanted:
        found["final"] = found["leaving"][:, -1].reshape(*batch, *A.shape)
    return found


def backward(
    cotangents: Arrays, outputs: Arrays, *, wanted: Collection[str], initial: Any, **inputs: Any
) -> Arrays:
    """Returns the gradient of every float argument."""
    u, dt, A, D = (inputs[name] for name in ("u", "dt", "A", "D"))
    if A.shape[1] > MOST_STATES:
        return {}
    plan = SelectivePlan.of("selective_scan_backward", u, A)
    dy = jnp.zeros_like(u) if cotangents["y"] is None else cotangents["y"]
    prepared = plan.prepared(inputs)
    driving = {name: prepared[name] for name in ("dt", "A", "C", "resets")} | {"dy": dy}
    of_blocks = plan.output(plan.blocks, plan.length, plan.states)
    found = plan.launch(
        kernels.selective_scan_backward,
        **prepared,
        saved=outputs["saved"],
        dy=dy,
        entering=plan.entering(
            kernels.selective_scan_adjoint, cotangents["final"], reverse=True, **driving
        ),
        du=tiling.like(u),
        ddt=tiling.like(dt),
        dA=plan.of_spans,
        dB=of_blocks,
        dC=of_blocks,
        dD=None if D is None else plan.output(plan.spans, plan.channels),
        leaving=plan.of_spans if "initial" in wanted else None,
    )
    gradients = {"u": found["du"], "dt": found["ddt"], "A": found["dA"].sum((0, 1))}
    for name in ("B", "C"):
        gradients[name] = (
            found[f"d{name}"].sum(1).reshape(inputs[name].shape).astype(inputs[name].dtype)
        )
    if D is not None:
        gradients["D"] = found["dD"].sum((0, 1))
    if "initial" in wanted:
        gradients["initial"] = found["leaving"][:, 0].reshape(initial.shape)
    return gradients
