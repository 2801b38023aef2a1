"""Every op behaves as the same op in jnp does: in each mode of differentiation, under JAX's strict
modes, with weak types, and exported."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.test_util import check_grads

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import (
    assert_close,
    directions,
    floats_of,
    of_floats,
    with_curvature,
    with_gradients,
    with_tangents,
)
from jaxgpuops._core import opaque
from jaxgpuops._core.masks import of_masked
from tests.cases import CASES, TRANSFORMED, over
from tests.support import (
    IMPLEMENTATIONS,
    in_turns,
    needs_triton,
    on_both_backends,
    right_answer,
    some,
)

DIFFERENTIABLE = [c for c in TRANSFORMED if floats_of(c.arguments()) and "argmax" not in c.name]
LINEAR = [case for case in CASES if case.linear_in]


def higher_derivatives(function):
    return lambda *args: (with_tangents(function)(*args), with_curvature(function)(*args))


@over(DIFFERENTIABLE)
@pytest.mark.no_device
def test_forward_mode_and_second_derivatives_are_those_of_jnp(case):
    args = case.arguments()
    expected = right_answer(case.oracle, *args, transform=higher_derivatives)
    assert_close(jax.jit(higher_derivatives(case.function))(*args), expected, slack=100)


# Quantised rows are decoded in float32, which is too coarse for finite differences.
@pytest.mark.slow
@over(some([case for case in DIFFERENTIABLE if "8-bit" not in case.name], 4, 1))
@pytest.mark.no_device
def test_derivatives_against_finite_differences(case):
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        args = case.arguments(np.float64)
        untied = [a + rng.uniform(0, 0.04, a.shape) for a in floats_of(args)]

        def finite(*floats):
            results = floats_of(of_floats(case.function, args)(*floats))
            return [jnp.where(jnp.isfinite(result), result, 0) for result in results]

        check_grads(jax.jit(finite), untied, order=2, eps=1e-6)


def as_linear(function, args, positions):
    mask = [i in positions for i in range(len(args))]
    return of_masked(function, args, mask), [args[i] for i in positions]


@over(some(LINEAR, 2))
@on_both_backends
def test_a_linear_op_transposes(case, implementation):
    args = case.arguments()
    for positions in case.linear_in:
        (ours, at), (oracle, _) = (
            as_linear(f, args, positions) for f in (case.function, case.oracle)
        )
        [cotangent] = directions([oracle(*at)])
        with jgo.use_implementation(implementation):
            actual = jax.jit(jax.linear_transpose(ours, *at))(cotangent)
        assert_close(actual, jax.vjp(oracle, *at)[1](cotangent))


def test_an_op_that_is_not_linear_does_not_transpose():
    x = np.ones(3, np.float32)
    for function in (jgo.softmax, jgo.relu, lambda x: jgo.primitives.multiply(x, x)):
        with pytest.raises((NotImplementedError, AssertionError, RuntimeError, TypeError)):
            jax.linear_transpose(function, x)(x)


def interpreted_program(function, args):
    """It has the launches and the scatters of a GPU's program, and takes less time to make."""
    with jgo.use_implementation("interpret"):
        return jax.jit(lambda *arrays: function(*arrays)).lower(*args).as_text()


@needs_triton
@over([case for case in LINEAR if case.name != "reshape" and case.is_multilinear()])
def test_a_linear_op_stays_on_kernels_at_every_order(case, monkeypatch):
    references = []
    monkeypatch.setattr(opaque, "bind", lambda code, *_: references.append(code))
    third = with_gradients(with_curvature(case.function))
    assert "callback" in interpreted_program(third, case.arguments())
    assert not references


def atomic_scatters(program):
    """The floating-point scatters that combine updates, where several may have one target."""
    scatters = re.findall(r'"stablehlo\.scatter".*?\}\) : .*?\n', program, re.DOTALL)
    combining = r"stablehlo\.(add|subtract|multiply|maximum|minimum) .*tensor<b?f\d+>"
    return [s for s in scatters if re.search(combining, s) and "unique_indices = true" not in s]


@needs_triton
@over(some([c for c in CASES if floats_of(c.arguments()) and "argmax" not in c.name], 2))
def test_no_derivative_has_an_atomic_scatter(case):
    def every(*args):
        return with_gradients(case.function)(*args), higher_derivatives(case.function)(*args)

    assert not atomic_scatters(interpreted_program(every, case.arguments()))


def test_stock_jax_has_such_scatters():
    gradient = jax.jit(jax.grad(lambda table: table[np.int32([0, 0])].sum()))
    assert atomic_scatters(gradient.lower(np.ones(3, np.float32)).as_text())


@contextlib.contextmanager
def strict():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.mark.parametrize("case, implementation", in_turns(CASES, [None, "xla"]))
@pytest.mark.no_device
def test_strict_promotion_is_quiet(case, implementation):
    with strict(), jgo.use_implementation(implementation):
        for dtype in some([np.float32, jnp.bfloat16], 2):
            args = case.arguments(dtype)
            transforms = [with_gradients, *[with_tangents] * bool(floats_of(args))]
            for transform in transforms:
                jax.jit(transform(case.function)).lower(*args)


@over(some(TRANSFORMED, 2))
@pytest.mark.no_device
def test_debug_nans_is_quiet(case):
    with jax.debug_nans(), jax.disable_jit():
        with_gradients(case.function)(*case.arguments())


def test_debug_nans_flags_a_bad_label():
    with jax.debug_nans(), jax.disable_jit(), pytest.raises(FloatingPointError):
        jgo.cross_entropy(np.zeros((1, 2), np.float32), np.int32([2]))


@over([case for case in CASES if case.keeps_weak_types])
@pytest.mark.no_device
def test_weak_types_are_kept_as_in_jnp(case):
    args = case.arguments()
    floats = [jnp.full(a.shape, 1.0) for a in floats_of(args)]
    for weak in (floats, [floats[0].astype(np.float32), *floats[1:]]):
        ours, stock = (
            jax.eval_shape(of_floats(function, args), *weak)
            for function in (case.function, case.oracle)
        )
        assert (ours.dtype, ours.weak_type) == (stock.dtype, stock.weak_type)


@on_both_backends
def test_a_weak_result_does_not_widen_half_precision(implementation):
    half = jnp.ones(3, jnp.bfloat16)
    with jgo.use_implementation(implementation):
        assert jgo.primitives.multiply(jgo.primitives.sqrt(2.0), half).dtype == jnp.bfloat16
        assert (jgo.sigmoid(2.0) * half).dtype == jnp.bfloat16


def with_symbolic_batch(case, args):
    [batch] = jax.export.symbolic_shape("batch")
    return [
        jax.ShapeDtypeStruct((batch, *a.shape[1:]) if i in case.batched else a.shape, a.dtype)
        for i, a in enumerate(args)
    ]


EXPORTED = [c for c in TRANSFORMED if c.batched and c.name not in ("broadcast_to", "reshape")]


@pytest.mark.parametrize("case, implementation", in_turns(EXPORTED, [None, "xla"]))
@pytest.mark.no_device
def test_export_with_a_symbolic_batch(case, implementation):
    def value_and_gradients(*args):
        def total(*floats):
            results = floats_of(of_floats(case.function, args)(*floats))
            return sum(jnp.sum(jnp.sin(jnp.where(jnp.isinf(r), 0, r))) for r in results) + 0.0

        return case.function(*args), jax.grad(total, range(len(floats_of(args))))(*floats_of(args))

    args, function = case.arguments(), jax.jit(value_and_gradients)
    with jgo.use_implementation(implementation), jax.default_device(jax.devices("cpu")[0]):
        exported = jax.export.export(function, platforms=["cpu"])(*with_symbolic_batch(case, args))
        shorter = [a[:-1] if i in case.batched else a for i, a in enumerate(args)]
        assert_close(exported.call(*shorter), function(*shorter), slack=10)


def test_export_for_cuda():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), np.float32)
    export = lambda function: jax.export.export(jax.jit(function), platforms=["cuda"])(x)  # noqa: E731
    with pytest.warns(UserWarning, match="implementation='xla'"):
        assert "triton" not in export(jgo.softmax).mlir_module()
    with pytest.raises(RuntimeError, match=r"softmax: .*implementation='xla'"):
        export(lambda x: jgo.softmax(x, implementation="triton"))


@over(CASES)
def test_index_checks_are_quiet(case):
    checked = checkify.checkify(with_gradients(case.function), checkify.index_checks)
    error = jax.jit(lambda *args: checked(*args)[0])(*case.arguments())
    assert error.get() is None


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("rows", [8, 1000], ids=["short table", "long table"])
def test_index_checks_are_quiet_in_a_sparse_step(rows, implementation):
    def step(table, ids):
        chosen = jgo.sparse.select(table, ids)
        return jgo.sparse.sgd(table, chosen, jnp.ones_like(chosen.values), 1.0)

    with jgo.use_implementation(implementation):
        checked = jax.jit(checkify.checkify(step, checkify.index_checks))
        error, table = checked(jnp.zeros((rows, 2)), np.int32([3, 3, 7, 0]))
    assert error.get() is None
    assert_close(table[:, 0], -1.0 * np.isin(np.arange(rows), [0, 3, 7]))


@pytest.mark.parametrize("case, implementation", in_turns(TRANSFORMED, IMPLEMENTATIONS))
def test_x64_that_is_enabled_inside_jit(case, implementation):
    """The block has ended by the time that the program is lowered."""

    def in_a_block(*args):
        with jax.enable_x64():
            wide = [a.astype(np.float64) if a.dtype == np.float32 else a for a in args]
            found = with_gradients(case.function)(*wide)
            return [leaf.astype(np.float32) for leaf in floats_of(found)]

    args = case.arguments()
    with jgo.use_implementation(implementation):
        if implementation == "xla" and "argmax[" in str(jax.make_jaxpr(in_a_block)(*args)):
            implementation = None  # "xla" is plain jnp, whose argmax fails in such a block
    with jgo.use_implementation(implementation):
        actual = jax.jit(in_a_block)(*args)
    assert_close(actual, floats_of(right_answer(case.oracle, *args)), slack=case.slack)


def test_a_pass_is_traced_with_the_options_of_its_call():
    seen = []

    def reference(*, x):
        seen.append((jax.default_matmul_precision.value, jax.default_prng_impl.value))
        return jnp.sin(x)

    op = jgo.extend.define_op("test_options", reference, axes="x: ... -> y: ...")

    def function(x):
        with jax.default_matmul_precision("bfloat16"), jax.default_prng_impl("rbg"):
            return op(x=x)

    assert_close(jax.hessian(jax.jit(function))(1.0), -np.sin(1.0))
    assert set(seen) == {("bfloat16", "rbg")}
