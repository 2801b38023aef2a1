"""A sample of every kernel, which CI also runs from the wheel on the oldest supported jax."""

from importlib import metadata

import jax
import pytest
from packaging.requirements import Requirement

import jaxgpuops as jgo
from benchmarks import offline
from jaxgpuops._checks.comparing import with_gradients
from jaxgpuops._core import toolchain
from tests.cases import CASES, over
from tests.support import SMALL_BLOCKS, assert_right, needs_compiler

NAMES = [
    "max_pool 3x3",
    "avg_pool large",
    "adaptive_max_pool (3, 9)",
    "max_unpool",
    "gelu with bias",
    "gated halves",
    "layer_norm with residual",
    "rms_norm odd rows",
    "group_norm silu",
    "sigmoid_binary_cross_entropy weighted",
    "softmax odd rows",
    "cross_entropy labels, every option",
    "linear_cross_entropy mean",
    "binary_cross_entropy mean",
    "segment_max unsorted",
    "segment_softmax lengths",
    "embedding_bag weighted, unsorted",
    "sparse sgd",
    "tables update",
    "embedding_bag 8-bit",
    "edge_dot",
    "segment_var of Segments",
    "linear_kl_divergence 0.25",
    "linear_token_loss",
    "transpose None",
    "matmul (4, 10, 40) (40, 24)",
    "normal",
]
BY_NAME = {case.name: case for case in CASES}


@needs_compiler
@over([BY_NAME[name] for name in NAMES])
def test_the_kernels_interpret_and_compile(case):
    args = case.arguments()
    assert_right(case.function, case.oracle, *args, implementation="interpret", slack=case.slack)
    with jgo.extend.tuning(SMALL_BLOCKS), jax.default_matmul_precision("default"):
        program = offline.compile_for_h100s(with_gradients(case.function), args)
    assert "triton_kernel_call" in program.as_text()


@needs_compiler
@pytest.mark.parametrize("architecture", toolchain.PTX_VERSIONS)
def test_every_architecture_lowers(architecture):
    case = BY_NAME["silu"]
    lowered = offline.lower_for_gpu(case.function, case.arguments(), architecture)
    assert "triton_kernel_call" in lowered.as_text()


def test_the_package_allows_only_the_versions_of_jax_that_are_tested():
    """CI installs the newest that the package allows, and the oldest."""
    [required] = [
        r
        for r in map(Requirement, metadata.requires("jaxgpuops"))
        if r.name == "jax" and not r.marker
    ]
    low, high = toolchain._SUPPORTED["jax"]
    assert required.specifier == f">={low},<{high}"
