"""`jgo.tune` on kernels, and the programs that its choices give for an H100 that is not there."""

import jax
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import offline
from jaxgpuops import extend
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops._checks.samples import samples
from jaxgpuops._core import settings
from jaxgpuops._tuning import search
from jaxgpuops._tuning.passes import DEFAULT, PLAIN_REFERENCE, Choice, Pass
from jaxgpuops._tuning.step import Recorded
from tests.ops.test_every_op_like_jax import atomic_scatters
from tests.support import NEEDS_TRITON, needs_compiler, needs_gpu, on_kernels
from tests.tuning.toy_ops import x

triton = pytest.importorskip("triton", reason=NEEDS_TRITON)
tl = triton.language


@triton.jit
def double(x, y, SIZE: tl.constexpr, TILE: tl.constexpr, MOST: tl.constexpr):
    tl.static_assert(TILE <= MOST)
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(y + i, 2 * tl.load(x + i, mask=i < SIZE), mask=i < SIZE)


def doubling(most):
    """An op whose kernel does not compile for a tile above `most`. The default tile is 2."""

    def forward(x):
        tile, y = extend.setting("toy.tile", 2), jax.ShapeDtypeStruct(x.shape, x.dtype)
        sizes = dict(SIZE=x.size, TILE=tile, MOST=most)
        return extend.launch(double, triton.cdiv(x.size, tile), x=x, y=y, **sizes)["y"]

    return extend.define_op("double", lambda x: 2 * x, axes="x: ... -> y: ...", forward=forward)


@on_kernels
def test_it_survives_a_setting_that_does_not_compile(implementation):
    op, x = doubling(most=2), np.arange(4, dtype=np.float32)
    with jgo.use_implementation(implementation), jgo.tune(op, x, progress=False) as tuning:
        np.testing.assert_array_equal(op(x), 2 * x)
    (call,) = tuning.calls
    assert call.cost and call.passes[0].settings.get("toy.tile", 2) <= 2 and not call.notes


@on_kernels
def test_a_default_that_does_not_compile_gets_the_reference(implementation):
    op = doubling(most=1)
    with jgo.use_implementation(implementation):
        with pytest.warns(UserWarning, match="fails with"):
            tuning = jgo.tune(op, x, progress=False)
        with tuning:
            np.testing.assert_array_equal(op(x), 2 * x)


@needs_gpu
@pytest.mark.parametrize("op", ["max_pool", "rms_norm", "segment_sum", "update_rows"])
def test_a_tuned_step_on_a_gpu_is_right(op):
    function, args = samples()[op]
    step = jax.jit(with_gradients(function))
    with jgo.tune(step, *args, seconds=15, progress=False) as tuning:
        assert_close(step(*args), with_gradients(function)(*args), 1e-4)
    assert all(call.cost for call in tuning.calls)


def calls_on_an_h100(function, args):
    """The op calls that `tune` would record there, and the kind of the device."""
    recorded = []

    def tuner(call, target, device, _types, split):
        def run(share, *shards):
            found = Pass.of(call, target, share, shards)
            recorded.append(Recorded(found, type("Once", (), {"count": 1}), device))
            return found.run(PLAIN_REFERENCE, *shards)

        return split(run)

    with settings.tuner(tuner):
        offline.lower_for_gpu(function, args)
    return search._op_calls(recorded), recorded[0].device.device_kind


def lowered_with(choice, function, args):
    calls, device = calls_on_an_h100(function, args)
    for call in calls:
        call.row.backend, call.row.atomics, _ = choice
        for tuned in call.row.passes:
            tuned.settings = dict(choice.settings)
    with jgo.Tuning(device, [call.row for call in calls]):
        return offline.lower_for_gpu(function, args).as_text()


@needs_compiler
@pytest.mark.parametrize("op", samples())
def test_deterministic_jnp_code_has_no_atomic_scatter(op):
    function, args = samples()[op]
    assert not atomic_scatters(lowered_with(Choice("xla"), with_gradients(function), args))


@needs_compiler
def test_atomics_are_a_choice_only_without_deterministic():
    function, args = (
        lambda x, ids: jgo.segment_sum(x, ids, 3),
        [x, np.arange(8, dtype=np.int32) % 3],
    )
    (call,), device = calls_on_an_h100(function, args)
    for deterministic, expected in [(True, []), (False, [PLAIN_REFERENCE])]:
        found = search.candidates(call, device, deterministic)
        assert found == [Choice("xla"), *expected]
    text = lowered_with(PLAIN_REFERENCE, function, args)
    assert atomic_scatters(text) and "triton" not in text


@needs_compiler
def test_a_choice_changes_the_gpu_s_program_and_the_default_does_not():
    def program(choice):
        return lowered_with(choice, jgo.softmax, [x])

    assert program(DEFAULT) == offline.lower_for_gpu(jgo.softmax, [x]).as_text()
    assert program(DEFAULT) != program(Choice(settings=(("rows.tile", 16),)))
    assert "triton" in program(DEFAULT) and "triton" not in program(Choice("xla"))
