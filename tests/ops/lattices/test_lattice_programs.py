"""The sequence losses in whole programs: what they compile to, the manual, and the example."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import P

import jaxgpuops as jgo
from benchmarks import hlo, offline, programs, static
from benchmarks.workloads import lattices
from examples import digit_strings
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close
from tests.ops.lattices.test_lattices import joint, joint_by_numpy, linear_loss
from tests.support import ROOT, SELECTION, needs_compiler, needs_devices, needs_triton, some


def compiled(workload):
    both = programs.both_passes(workload, workload.ours)
    return offline.compile_for_h100s(both, programs.types(workload))


@needs_compiler
@pytest.mark.parametrize("size", some([lattices.CHARACTERS, lattices.WORD_PIECES], 2), ids=str)
def test_ctc_takes_at_most_16_launches_and_no_loop(size):
    program = compiled(lattices.ctc_loss(size, "bf16"))
    assert len(static.kernels(program)) <= 16
    assert "while" not in {i.opcode for i in hlo.everywhere(hlo.entry(program))}


@pytest.mark.slow
@needs_compiler
def test_the_fused_transducer_takes_at_most_1_5_gb():
    program = compiled(lattices.linear_transducer_loss(lattices.TRANSDUCER, 640, "bf16"))
    assert program.memory_analysis().temp_size_in_bytes <= 1.5e9


@needs_triton
def test_an_hour_s_alignment_holds_two_bits_for_each_frame_and_label():
    frames, labels = 180_000, 50_000
    types = jax.ShapeDtypeStruct((frames, 32), "float32"), jax.ShapeDtypeStruct((labels,), "int32")
    arrays = [a for r in compiling.launches(jgo.ctc_align, *types) for a in r.arrays.values()]
    assert frames * labels / 4 <= max(map(programs.nbytes, arrays)) <= 1.01 * frames * labels / 4


@needs_devices
def test_the_joint_under_vmap_on_a_mesh_with_a_split_kernel():
    layer, labels = joint(0, 4, 3, 3, 8, 6), np.int32([[1, 2], [3, 3], [5, 1], [2, 4]])
    frames, counts = np.int32([3, 2, 3, 1]), np.int32([2, 2, 0, 1])
    losses, *gradients = joint_by_numpy(layer, labels, frames, counts, np.ones(4))

    def total(encoded, predicted, kernel, bias):
        def one(encoded, predicted, labels, frames, count):
            lengths = dict(logit_lengths=frames, label_lengths=count)
            return linear_loss(encoded, predicted, kernel, bias, labels, **lengths)

        return jax.vmap(one)(encoded, predicted, labels, frames, counts).sum()

    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    specs = P("data"), P("data"), P("data", "model"), P("model")
    placed = jax.device_put(layer, list(map(partial(jax.NamedSharding, mesh), specs)))
    found = jax.jit(jax.value_and_grad(total, range(4)))(*placed)
    assert_close(found, (losses.sum(), gradients), slack=10)


@pytest.mark.slow
@pytest.mark.no_device
def test_the_manual_s_code_runs():
    text, scope = (ROOT / "docs/sequence-losses.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), scope)
    for gradient in (scope["gradient"], *scope["gradients"]):
        assert np.isfinite(gradient).all() and gradient.any()


@pytest.mark.slow
def test_the_example_learns_to_read():
    steps, most = (digit_strings.STEPS, 0.04) if SELECTION == "all" else (200, 0.2)
    assert max(digit_strings.main(steps).values()) <= most
