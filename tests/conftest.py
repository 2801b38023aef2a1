import gc
import os
import shutil

import pytest

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not shutil.which("nvidia-smi"):  # lets the CUDA plugin load without a driver, to compile
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # The programs are so small that compiling takes nearly all the time. `users_flags` undoes this.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
else:  # no test needs the fastest matrix product, and XLA takes seconds to find it
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_traceback_in_locations_limit", 0)  # a tenth of the time of lowering
jax.config.update("jax_default_matmul_precision", "highest")

from tests import selections, support  # noqa: E402

# Their tests check arguments, read compiled programs or start processes of their own.
FILES_THAT_NEED_NO_DEVICE = {
    "test_bad_arguments",
    "test_bad_tables",
    "test_benchmarks",
    "test_campaign",
    "test_compiled_for_gpus",
    "test_docs",
    "test_every_op_compiles",
    "test_no_cliffs",
    "test_report",
    "test_processes",
    "test_toolchain_versions",
}


def pytest_addoption(parser):
    parser.addoption(
        "--without-triton", action="store_true", help="allow the kernels' tests to be skipped"
    )


@pytest.fixture(autouse=True)
def users_flags(request):
    """The ops' default path is compiled as a user's is, since fused roundings can cause faults."""
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    is_of_ops = support.ROOT / "tests/ops" in request.path.parents
    if is_of_ops and parameters.get("implementation") in (None, "cpu"):
        with support.compiling_quickly(False):
            yield
    else:
        yield


def _is_sampling(config):
    is_whole_suite = not config.option.file_or_dir and not config.option.keyword
    return is_whole_suite and support.SELECTION != "all"


def needs_the_device(item):
    """Whether a GPU adds anything to a test. By default it does, as the ops run their kernels."""
    reasons = [marker.kwargs.get("reason", "") for marker in item.iter_markers("skipif")]
    without_gpu = (support.NO_GPU_HERE, support.NEEDS_COMPILER)
    if item.get_closest_marker("no_device") or any(r.startswith(without_gpu) for r in reasons):
        return False
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if support.NEEDS_GPU in reasons or parameters.get("implementation") in support.KERNELS.values:
        return True
    # A test that needs only Triton interprets the kernels, or inspects them.
    return support.NEEDS_TRITON not in reasons and item.path.stem not in FILES_THAT_NEED_NO_DEVICE


@pytest.hookimpl(tryfirst=True)  # before `-m device` selects
def pytest_collection_modifyitems(config, items):
    for item in filter(needs_the_device, items):
        item.add_marker("device")
    if _is_sampling(config):
        items[:] = selections.select(items, support.SELECTION)
    # Tracing makes many objects, and the collector would go over all of JAX's again and again.
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_terminal_summary(terminalreporter, config):
    if _is_sampling(config):
        terminalreporter.line(f"This was the {support.SELECTION} selection. TESTS=all runs it all.")


def _fail_unexpected_skip(report, config):
    """A skip is a failure, unless this machine is known to lack what the test needs."""
    expected = [support.NO_GPU_HERE if support.HAS_GPU else support.NEEDS_GPU]
    expected += [support.NEEDS_TRITON] * config.option.without_triton
    if report.skipped and not any(reason in str(report.longrepr) for reason in expected):
        report.outcome, report.longrepr = "failed", f"Unexpected skip: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_unexpected_skip((yield), collector.config)
