"""Values and gradients of every op, against an answer that the op had no part in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, tolerance, with_gradients
from tests.cases import CASES, over
from tests.support import (
    IMPLEMENTATIONS,
    SMALL_BLOCKS,
    assert_right,
    needs_triton,
    on_every_implementation,
    on_kernels,
    right_answer,
    run,
    some,
    x64_if,
)

LOSSES = ("entropy", "error", "loss")


# An op's main row runs in every dtype. Its variants take turns with those other than float32.
NARROW_AND_WIDE = ["bfloat16", "float16", "float64"]
TYPED = [
    pytest.param(case, dtype, id=f"{dtype}-{case.name}")
    for i, case in enumerate(CASES)
    for dtype in ["float32", *some(NARROW_AND_WIDE, 3 if case.batched is None else 1, i)]
]


@pytest.mark.parametrize("case, dtype", TYPED)
def test_value_and_gradients(case, dtype):
    args = case.arguments(jnp.dtype(dtype))
    floats = [a for a in args if a.dtype == dtype]
    expected = right_answer(case.oracle, *args)
    is_loss = any(word in case.name for word in LOSSES)
    for implementation in IMPLEMENTATIONS:
        with x64_if(dtype):
            value, gradients = actual = run(case.function, *args, implementation=implementation)
            assert_close(
                actual, expected, case.slack * tolerance(args, actual), f"{implementation}"
            )
        if floats and "argmax" not in case.name:
            wanted = np.float32 if is_loss and dtype != "float64" else dtype
            assert jax.tree.leaves(value)[0].dtype == wanted
            assert [g.dtype for g in gradients] == [a.dtype for a in floats]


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


@over(CASES)
@on_kernels
def test_non_finite_inputs_give_one_answer(case, implementation):
    args = case.arguments()
    if not args or args[0].dtype != np.float32 or args[0].size < 30:
        pytest.skip("has no room for them")
    args[0].flat[[0, args[0].size // 2, -1]] = -np.inf, np.nan, np.inf
    expected, _ = run(case.function, *args, implementation="xla")
    assert_close(run(case.function, *args, implementation=implementation)[0], expected, 1e-4)


@needs_triton
@over([case for case in CASES if case.name != "reshape"])
def test_both_passes_launch_kernels(case):
    args = case.arguments()
    forward = compiling.launches(case.function, *args)
    assert forward
    is_differentiable = (
        args and "argmax" not in case.name and case.name not in ("normal", "sparse sgd")
    )
    if is_differentiable:
        assert compiling.launches(lambda *a: with_gradients(case.function)(*a)[1], *args)


def test_every_op_has_a_row():
    traced = " ".join(str(jax.make_jaxpr(c.function)(*c.arguments())) for c in CASES)
    public = {name for name in (*jgo.__all__, *jgo.primitives.__all__)}
    ops = {op for _, op in jgo.extend.table()} & (
        public | {"exact_gelu", "segment_ids", "add_rows"}
    )
    assert {op for op in ops if f"call={op}.forward" not in traced} == {"reshape"}
