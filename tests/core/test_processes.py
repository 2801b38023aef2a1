"""What must hold from one process to the next: the compilation cache, `./run`, the suite itself."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests import selections, support
from tests.support import ROOT, needs_compiler, needs_devices


def python(*args, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)


CACHED = """
import sys, jax, jax.numpy as jnp, numpy as np, jaxgpuops as jgo
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
hits = []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("cache_hits")))
option = float(sys.argv[2])
mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.zeros((2, 4), np.float32), jax.NamedSharding(mesh, jax.P("x")))
table = np.full(100, option, np.float32)
lookup = jgo.extend.define_op("lookup", lambda x: x + jnp.sum(table), axes="x: ... -> y: ...")
for function in (
    lambda x: jgo.cross_entropy(x, np.arange(2), z_loss=option, reduction="mean"),
    lambda x: (jgo.sigmoid if option else jgo.tanh)(x).mean(),
    lambda x: lookup(x).mean(),
):
    hits.clear()
    print(jax.jit(function)(x), int(any(hits)))
"""


@pytest.mark.slow
@needs_devices
def test_the_cache_key_holds_the_op_its_options_and_its_code(tmp_path):
    def values_and_hits(option, seed):
        run = python("-c", CACHED, tmp_path, option, PYTHONHASHSEED=seed)
        assert run.returncode == 0, run.stderr
        return np.loadtxt(run.stdout.splitlines())

    loss = np.log(4)
    np.testing.assert_allclose(values_and_hits(0, "1"), [[loss, 0], [0, 0], [0, 0]], 1e-6)
    changed = np.array([[loss + 0.5 * loss**2, 0], [0.5, 0], [50, 0]])
    np.testing.assert_allclose(values_and_hits(0.5, "2"), changed, 1e-6)
    np.testing.assert_allclose(values_and_hits(0.5, "3"), changed + np.array([0, 1]), 1e-6)


MAPPED = """
import hashlib, jax, numpy as np, jaxgpuops as jgo
from benchmarks import offline
sums = jax.vmap(lambda x, ids: jgo.segment_sum(x, ids, 3))
lowered = offline.lower_for_gpu(sums, [np.ones((2, 8, 4), "f"), np.ones((2, 8), "i")])
assert "triton_kernel_call" in lowered.as_text()
print(hashlib.sha256(lowered.as_text().encode()).hexdigest())
"""


@needs_compiler
def test_a_vmap_gives_the_same_program_in_every_process():
    first, second = (python("-c", MAPPED, PYTHONHASHSEED=seed) for seed in "12")
    assert first.returncode == 0, first.stderr
    assert first.stdout == second.stdout


@pytest.mark.parametrize(
    "gpus, cuda",
    [
        ("580.65.06, 7.0", 12),
        ("580.65.06, 9.0", 13),
        ("570.124.06, 9.0", 12),
        ("595.1, 12.0", 13),
        ("580.65.06, 9.0\n580.65.06, 6.1", 12),
    ],
)
def test_run_installs_a_cuda_that_supports_the_gpu(gpus, cuda, tmp_path):
    shutil.copy(ROOT / "run", tmp_path)
    tools = tmp_path / ".venv/bin"
    tools.mkdir(parents=True)
    scripts = {"nvidia-smi": f"echo '{gpus}'", "pip": 'echo "$@"', "python": "", "python3": ""}
    for name, script in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (tools / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"}
    printed = subprocess.check_output([tmp_path / "run", "example"], env=environment, text=True)
    assert f"-c constraints.txt -e .[examples,cuda{cuda}]" in printed


def test_a_run_that_skips_the_kernels_fails(tmp_path):
    (tmp_path / "no_triton.py").write_text(
        "import importlib.metadata as metadata\n"
        "real = metadata.version\n"
        "metadata.version = lambda name: real('absent' if name == 'triton' else name)\n"
    )
    command = [
        "-m",
        "pytest",
        "-q",
        "-p",
        "no_triton",
        "tests/core/test_dispatch.py",
        "-k",
        "jit_s_cache",
    ]
    paths = f"{tmp_path}:{ROOT}"
    assert "Unexpected skip" in python(*command, PYTHONPATH=paths).stdout
    assert python(*command, "--without-triton", PYTHONPATH=paths).returncode == 0


def test_the_selections_are_fixed(monkeypatch):
    assert np.flatnonzero(selections.one_in(5, ["alone", *["many"] * 12])).tolist() == [0, 4, 7, 11]
    for selection, expected in [("ci", [1, 4, 7]), ("all", list(range(10)))]:
        monkeypatch.setattr(support, "SELECTION", selection)
        assert list(support.some(range(10), 3, start=1)) == expected
