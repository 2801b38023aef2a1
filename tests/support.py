"""What this machine can run, and helpers that the tests share."""

import contextlib
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops._core import toolchain

ROOT = Path(__file__).parent.parent  # of the checkout
HAS_GPU = toolchain.has_nvidia_gpu()
HAS_TRITON = not toolchain.interpreter_problem()
# The reasons for a skip. `conftest.py` fails a test that is skipped for one it does not expect.
NEEDS_GPU, NEEDS_TRITON, NO_GPU_HERE = "needs an NVIDIA GPU", "needs Triton", "runs without a GPU"
NEEDS_COMPILER = f"{NEEDS_TRITON}, jax-triton and the CUDA plugin"
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason=NEEDS_GPU)
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason=NEEDS_TRITON)
needs_compiler = pytest.mark.skipif(
    HAS_GPU or bool(toolchain.compiler_problem()),
    reason=NO_GPU_HERE if HAS_GPU else NEEDS_COMPILER,
)
needs_devices = pytest.mark.skipif(HAS_GPU, reason=f"{NO_GPU_HERE}, on four CPU devices")

# How much runs: "quick", "ci" or "all". Each is a fixed selection, and holds the one before it.
SELECTION = "all" if HAS_GPU else os.environ.get("TESTS", "quick")
if SELECTION not in ("quick", "ci", "all"):
    raise pytest.UsageError(f"TESTS={SELECTION} is unknown. Set it to quick, ci or all.")


def some(items, step, start=0):
    """For a costly cross product: every `step`th item, or with TESTS=all every one."""
    return items if SELECTION == "all" else items[start % step :: step]


def in_turns(cases, others):
    """Pairs each case with one of the others, as `some` picks them."""
    return [
        pytest.param(case, other, id=f"{other}-{case.name}")
        for i, case in enumerate(cases)
        for other in some(others, len(others), i)
    ]


# The kernels: on the GPU where there is one, and else in the interpreter.
KERNELS = pytest.param("triton") if HAS_GPU else pytest.param("interpret", marks=needs_triton)
IMPLEMENTATIONS = ["triton", "xla"] if HAS_GPU else [None, "xla", *["interpret"] * HAS_TRITON]
BOTH_BACKENDS = ["triton"] if HAS_GPU else ["interpret", None]
on_kernels = pytest.mark.parametrize("implementation", [KERNELS])
on_both_backends = pytest.mark.parametrize("implementation", [KERNELS, *[None] * (not HAS_GPU)])
on_every_implementation = pytest.mark.parametrize(
    "implementation", [KERNELS, "xla", *[None] * (not HAS_GPU)]
)

# Blocks so small that small inputs cross their edges and reach the paths for large ones.
SMALL_BLOCKS = {
    "tile": 64,
    "rows.resident": 128,
    "norm.resident": 128,
    "norm_backward.resident": 128,
    "chunks.lag": 2,
    "walk.length": 4,
    "pieces.length": 4,
    "pieces.warps": 1,
    "small_reduce.work": 0,
    "weighed_rows.small": 0,
    "weighed_rows.narrow": 0,
    "segment_ids.few_rows": 0,
    "fill_empty.search_from": 0,
    "linear.rows": 8,
    "linear.tail": 2,
    "linear.pad_from": 1,
    "matmul.m": 16,
    "matmul.n": 16,
    "matmul.k": 16,
}


@contextlib.contextmanager
def compiling_quickly(is_quick):
    """Turns most of XLA's optimisations off for a block, or back on. A GPU always has them."""
    name = "jax_disable_most_optimizations"
    before = jax.config.read(name)
    jax.config.update(name, is_quick and not HAS_GPU)
    try:
        yield
    finally:
        jax.config.update(name, before)


def run(function, *args, implementation=None, tuning=None):
    """A function's value and gradients."""
    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning or {}):
        return jax.jit(with_gradients(function))(*args)


def right_answer(oracle, *args, transform=with_gradients):
    """An oracle's value and gradients in float64 on the CPU. It sees integer arguments as NumPy."""
    is_float = [jax.numpy.issubdtype(a.dtype, np.floating) for a in args]

    def of_floats(*floats):
        rest = iter(floats)
        return oracle(*[next(rest) if f else np.asarray(a) for a, f in zip(args, is_float)])

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), compiling_quickly(True):
        floats = [np.asarray(a, np.float64) for a, f in zip(args, is_float) if f]
        return jax.device_get(jax.jit(transform(of_floats))(*floats))


def assert_right(function, oracle, *args, implementation=None, tuning=None, **tolerances):
    actual = run(function, *args, implementation=implementation, tuning=tuning)
    assert_close(actual, right_answer(oracle, *args), **tolerances)
    return actual


def x64_if(dtype):
    return jax.enable_x64() if np.dtype(dtype).itemsize == 8 else contextlib.nullcontext()
