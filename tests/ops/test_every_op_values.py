"""Values and gradients of every op, against an answer that the op had no part in."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops._core import settings, table
from jaxgpuops._ops.segments import scatters
from tests.cases import CASES, over
from tests.support import (
    HAS_GPU,
    IMPLEMENTATIONS,
    SMALL_BLOCKS,
    assert_right,
    compiling_quickly,
    needs_devices,
    needs_triton,
    on_every_implementation,
    on_kernels,
    right_answer,
    run,
    some,
    x64_if,
)

LOSSES = ("entropy", "error", "loss", "linear_", "ctc_")


# Every case runs in float32, and the other dtypes take turns.
NARROW_AND_WIDE = ["bfloat16", "float16", "float64"]
TYPED = [
    pytest.param(case, dtype, id=f"{dtype}-{case.name}")
    for i, case in enumerate(CASES)
    for dtype in ["float32", *some(NARROW_AND_WIDE, 3, i)]
]


def _what_ran(case, dtype):
    from benchmarks import digests

    with x64_if(dtype), jgo.use_implementation("triton"):
        lowered = jax.jit(with_gradients(case.function)).lower(*case.arguments(jnp.dtype(dtype)))
    return {
        "name": digests.name_of_test(case.name, dtype),
        "device": jax.devices()[0].device_kind,
        "device_code": digests.of_lowered(lowered),
    }


def assert_right_on(implementations, case, dtype):
    args = case.arguments(jnp.dtype(dtype))
    floats = [a for a in args if a.dtype == dtype]
    expected = right_answer(case.oracle, *args)
    is_loss = any(word in case.name for word in LOSSES)
    for implementation in implementations:
        with x64_if(dtype):
            value, gradients = actual = run(case.function, *args, implementation=implementation)
            assert_close(actual, expected, what=f"{implementation}", **case.tolerances(args))
        if floats and "argmax" not in case.name:
            is_wide = is_loss or "8-bit" in case.name or case.name.startswith(("nearest", "sample"))
            wanted = np.float32 if is_wide and dtype != "float64" else dtype
            assert jax.tree.leaves(value)[0].dtype == wanted
            assert [g.dtype for g in gradients] == [a.dtype for a in floats]


@pytest.mark.parametrize("case, dtype", TYPED)
def test_value_and_gradients(case, dtype, record_property):
    """Of the kernels and the reference."""
    if HAS_GPU:
        record_property("ran_on_gpu", _what_ran(case, dtype))
    with compiling_quickly(True):
        assert_right_on(filter(None, IMPLEMENTATIONS), case, dtype)


@needs_devices
@pytest.mark.every_case_in_ci
@pytest.mark.parametrize("case, dtype", TYPED)
def test_value_and_gradients_on_a_cpu(case, dtype):
    assert_right_on([None], case, dtype)


@over([case for case in CASES if "long rows" not in case.name])
@on_kernels
def test_across_block_edges(case, implementation):
    options = dict(implementation=implementation, tuning=SMALL_BLOCKS, slack=case.slack)
    assert_right(case.function, case.oracle, *case.arguments(), **options)


@over([case for case in CASES if case.takes_integers])
@on_every_implementation
def test_integers(case, implementation):
    args = case.arguments(np.int32)
    value, _ = run(case.function, *args, implementation=implementation)
    assert jax.tree.leaves(value)[0].dtype == np.int32
    assert_close(value, case.oracle(*args))


@over([c for c in CASES if any(a.dtype == np.float32 and a.size >= 30 for a in c.arguments()[:1])])
@on_kernels
def test_non_finite_inputs_give_one_answer(case, implementation):
    args = case.arguments()
    args[0].flat[[0, args[0].size // 2, -1]] = -np.inf, np.nan, np.inf
    expected, _ = run(case.function, *args, implementation="xla")
    assert_close(run(case.function, *args, implementation=implementation)[0], expected, 1e-4)


@pytest.mark.parametrize("name", ["cross_entropy mean", "linear_cross_entropy mean"])
def test_the_tolerance_is_that_of_the_result(name):
    [case] = [case for case in CASES if case.name == name]
    args = case.arguments(jnp.bfloat16)
    with pytest.raises(AssertionError, match="Mismatched"):
        one_percent_off = lambda *args: 1.01 * case.function(*args)  # noqa: E731
        assert_right(one_percent_off, case.oracle, *args, **case.tolerances(args))


# Without these rules, a reference's scatter does not pass for a kernel of the op's.
@mock.patch.dict(scatters.RULES, clear=True)
def _gradient_comes_from_a_kernel(case, args):
    first, *rest = args

    def forward(first):
        return jax.vjp(lambda x: jax.tree.leaves(case.function(x, *rest))[0], first)

    with jgo.use_implementation("interpret"):
        value, pullback = jax.eval_shape(forward, first)
    if compiling.launches(lambda pullback, cotangent: pullback(cotangent), pullback, value):
        return True
    # A reduced loss may write its gradient in the forward pass, and so may any result of a head
    # whose kernel is frozen. That takes one more array.
    written = [
        sum(len(record.outputs) for record in compiling.launches(function, first))
        for function in (forward, lambda x: forward(x)[0])
    ]
    is_reduced = any(word in case.name for word in LOSSES) and not value.ndim
    is_head = case.name.startswith(("linear_cross", "linear_log", "linear_token", "linear_kl"))
    return (is_reduced or is_head) and written[0] > written[1]


@needs_triton
@over([case for case in CASES if case.name != "reshape"])
def test_both_passes_launch_kernels(case):
    args = case.arguments(np.float16)  # in which most losses leave the gradient to backward
    assert compiling.launches(case.function, *args)
    left_to_xla = ("normal", "sparse sgd", "embedding_bag 8-bit", "tables update")
    if args and "argmax" not in case.name and case.name not in left_to_xla:
        assert _gradient_comes_from_a_kernel(case, args)


@needs_triton
@pytest.mark.parametrize(
    "name",
    ["max_pool 3x3", "softmax", "cross_entropy mean", "segment_max unsorted", "l2_loss mean"],
)
def test_a_missing_backward_kernel_is_noticed(name, monkeypatch):
    [case] = [case for case in CASES if case.name == name]
    for row in table._rows.values():
        if entry := row.entries.get("triton"):
            monkeypatch.setitem(row.entries, "triton", dataclasses.replace(entry, backward=None))
    assert not _gradient_comes_from_a_kernel(case, case.arguments(np.float16))


def test_every_op_has_a_row():
    traced = " ".join(str(jax.make_jaxpr(c.function)(*c.arguments())) for c in CASES)
    untraced = {op for op in table.built_in() if f"call={op}.forward" not in traced}
    # Only a mesh reaches the second, and only the ragged bags of test_tables.py the third.
    assert untraced == {"reshape", "take_rows", "segment_ids"}


@pytest.mark.slow
@needs_triton
def test_the_plans_ask_for_the_settings_that_are_declared():
    with settings.listening() as asked, jgo.extend.tuning({"linear.pad_from": 1}):
        for case in CASES:
            compiling.launches(with_gradients(case.function), *case.arguments())
    assert asked.keys() <= settings.declared()
