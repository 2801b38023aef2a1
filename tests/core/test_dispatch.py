"""Which backend runs, and why."""

import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import offline
from jaxgpuops.__main__ import main
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops._checks.samples import samples
from jaxgpuops._core import reverse, table, targets, toolchain
from tests.support import needs_compiler, needs_gpu, needs_triton, on_both_backends

x = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
KERNEL = "triton_kernel_call"


@needs_compiler
@pytest.mark.parametrize(
    "implementation, has_kernel", [(None, True), ("triton", True), ("xla", False)]
)
def test_the_choice_follows_the_program_s_platform(implementation, has_kernel):
    program = offline.compile_for_h100s(lambda x: jgo.silu(x, implementation=implementation), [x])
    assert (KERNEL in program.as_text()) == has_kernel


@needs_gpu
def test_one_process_serves_a_gpu_and_a_cpu():
    on_cpu = jax.device_put(x, jax.devices("cpu")[0])
    assert KERNEL in jax.jit(jgo.silu).lower(x).as_text()
    assert KERNEL not in jax.jit(jgo.silu).lower(on_cpu).as_text()
    assert_close(jgo.silu(x), jgo.silu(on_cpu))
    assert_close(jgo.silu(x, implementation="interpret"), jgo.silu(on_cpu))


def test_triton_on_a_cpu_is_an_error():
    with pytest.raises(RuntimeError, match=r"silu: .*'triton'.* NVIDIA GPU.*'interpret'"):
        jgo.silu(jax.device_put(x, jax.devices("cpu")[0]), implementation="triton")


@pytest.mark.parametrize("found, cause", [(None, "not installed"), ("3.6.0", "3.6.0 is installed")])
def test_a_gpu_without_a_fitting_triton(monkeypatch, found, cause):
    monkeypatch.setattr(toolchain, "version", lambda _: found)
    monkeypatch.setattr(toolchain, "compiler_problem", toolchain.compiler_problem.__wrapped__)
    targets.warn_once.cache_clear()

    def for_cuda(implementation):
        function = jax.jit(lambda x: jgo.softmax(jgo.silu(x), implementation=implementation))
        return function.trace(x).lower(lowering_platforms=("cuda",)).as_text()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert KERNEL not in for_cuda(None)
    [warning] = caught
    assert cause in str(warning.message) and "pip install" in str(warning.message)
    with pytest.raises(RuntimeError, match=f"softmax: .*{cause}"):
        for_cuda("triton")


@needs_triton
def test_jit_s_cache_respects_the_default():
    function = jax.jit(lambda x: jgo.silu(x))
    for name in (None, "interpret", "xla", "interpret"):
        with jgo.use_implementation(name):
            assert ("callback" in function.lower(x).as_text()) == (name == "interpret")
    with jgo.use_implementation("interpret"):
        assert (
            "callback"
            not in jax.jit(lambda x: jgo.silu(x, implementation="xla")).lower(x).as_text()
        )


def test_reverse_mode_is_the_custom_vjp(monkeypatch):
    rule = reverse.differentiable.bwd

    def doubled(*args):
        return jax.tree.map(lambda gradient: 2 * gradient, rule(*args))

    monkeypatch.setattr(reverse.differentiable, "bwd", doubled)
    assert_close(jax.grad(lambda x: jgo.tanh(x).sum())(x[:1, :3]), 2 / np.cosh(x[:1, :3]) ** 2)


@on_both_backends
def test_hessian_and_disabled_jit(implementation):
    def loss(x):
        return jgo.cross_entropy(x, jnp.arange(3), reduction="sum", implementation=implementation)

    def stock(x):
        return -jnp.trace(jax.nn.log_softmax(x))

    assert_close(jax.hessian(loss)(x), jax.hessian(stock)(x))
    with jax.disable_jit():
        assert_close(jax.grad(loss)(x), jax.grad(stock)(x))


def test_the_cpu_path_does_not_import_triton():
    code = (
        "import sys, jax, jaxgpuops as jgo; jax.config.update('jax_platforms', 'cpu');"
        "jax.grad(lambda x: jgo.max_pool(jgo.gelu(x), (2,)).sum())(jax.numpy.ones((4, 1)));"
        "assert not {'triton', 'jax_triton'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_the_self_check_covers_every_op_and_passes(capsys):
    assert main() == 0
    report = capsys.readouterr().out
    assert "Backend:" in report and f"jax {jax.__version__}" in report
    built_in = set(table.built_in())
    assert built_in == set(samples())
    assert all(f" {op}: ok" in report for op in built_in)
