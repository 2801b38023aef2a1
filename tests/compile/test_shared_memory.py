"""Kernels fit the GPUs that have the least shared memory, and one that does not is refused.

Every compile in the other tests also checks its kernel against its own architecture's limit.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import offline, programs
from benchmarks.random_cases import cases_of
from benchmarks.workloads import workloads
from jaxgpuops import primitives
from jaxgpuops._checks import compiling, properties
from jaxgpuops._checks.comparing import with_gradients
from jaxgpuops._core import toolchain
from tests.support import needs_compiler, needs_triton, some, x64_if

SMALLEST = (86, 89, 120)
bf16, f16, f32, f64 = (
    lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    for dtype in (jnp.bfloat16, np.float16, np.float32, np.float64)
)


def test_every_architecture_has_a_limit():
    assert toolchain.SHARED_MEMORY_BYTES.keys() == toolchain.PTX_VERSIONS.keys()


def rms_norm(x, residual, scale):
    return jgo.rms_norm(x, scale, residual=residual)


def layer_norm(x, residual, scale):
    return jgo.layer_norm(x, scale, scale, residual=residual)


# The kernels that load tiles ahead, where they take the most.
NEAR_THE_LIMIT = {
    "float32 residual": (
        lambda *args: rms_norm(*args)[0],
        [bf16(4096, 8192), f32(4096, 8192), f32(8192)],
    ),
    "float32 stream": (rms_norm, [bf16(4096, 8192), f32(4096, 8192), f32(8192)]),
    "few rows": (layer_norm, [f32(8, 2048), f16(8, 2048), bf16(2048)]),
    "odd rows": (layer_norm, [f32(600, 4099), f16(600, 4099), f32(4099)]),
    "float64 residual": (rms_norm, [f32(600, 4096), f64(600, 4096), f32(4096)]),
    "matmul": (primitives.matmul, [f32(4096, 4096), bf16(4096, 4096)]),
}


@needs_triton
@pytest.mark.parametrize(
    "name, architecture",
    [(name, arch) for i, name in enumerate(NEAR_THE_LIMIT) for arch in some(SMALLEST, 3, i)],
)
def test_mixed_dtypes(name, architecture):
    function, args = NEAR_THE_LIMIT[name]

    def both_passes(*arrays):
        results, pullback = jax.vjp(function, *arrays)
        return results, pullback(results)

    with x64_if(args[1].dtype), jax.default_matmul_precision("default"):
        compiling.check_shared_memory(both_passes, *args, architecture=architecture)


def check_workload(workload, architecture):
    both, types = programs.both_passes(workload, workload.ours), programs.types(workload)
    compiling.check_shared_memory(both, *types, architecture=architecture)


@needs_compiler
@pytest.mark.parametrize("case", some(cases_of(0), 12), ids=lambda case: f"{case.number} {case.op}")
def test_random_cases_at_full_size(case):
    check_workload(case.workload(), SMALLEST[case.number % 3])


ONE_OP = [workload for workload in workloads(small=False) if "steps" not in workload.group]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("workload", some(ONE_OP, 30), ids=lambda workload: workload.name)
def test_workloads_at_full_size(workload):
    check_workload(workload, SMALLEST[len(workload.name) % 3])


TOO_MANY_STAGES, WIDE_ROWS = {"norm_backward.stages": 4}, [f32(8, 6144)]
REFUSAL = r"norm_rows_backward needs [\d,]+ bytes of shared memory, and an sm_89 GPU has 101,376"


@needs_compiler
def test_a_kernel_that_does_not_fit_is_refused_before_its_launch():
    lower = partial(offline.lower_for_gpu, with_gradients(jgo.rms_norm), WIDE_ROWS)
    with jgo.extend.tuning(TOO_MANY_STAGES):
        lower(90)
        with pytest.raises(ValueError, match=REFUSAL):
            lower(89)


@needs_triton
def test_the_check_of_a_user_s_op_finds_it():
    with jgo.extend.tuning(TOO_MANY_STAGES), pytest.raises(ValueError, match=REFUSAL):
        properties.compiles(jgo.rms_norm, WIDE_ROWS, None)
