"""Every op under JAX's transformations and meshes."""

import re

import jax
import numpy as np
import pytest
from jax import P

import jaxgpuops as jgo
from benchmarks import offline
from jaxgpuops._checks import compiling, properties
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests.cases import TRANSFORMED, over
from tests.support import (
    BOTH_BACKENDS,
    in_turns,
    needs_compiler,
    needs_devices,
    needs_gpu,
    needs_triton,
    on_both_backends,
    on_kernels,
    run,
    some,
)

SLOW = {("vmap", "segment_sum weighted offsets")}  # it takes minutes in the interpreter
CHECKS = [
    pytest.param(
        case,
        check,
        id=f"{check}-{case.name}",
        marks=[pytest.mark.slow] * ((check, case.name) in SLOW),
    )
    for check, cases in {
        "vmap": some(TRANSFORMED, 2),
        "forward_mode": some(TRANSFORMED, 3, 1),
        "second_derivatives": some(TRANSFORMED, 2),
        "values": some(TRANSFORMED, 4),
        "checkpoint_and_scan": some(TRANSFORMED, 4, 1),
    }.items()
    for case in cases
]


@pytest.mark.parametrize("case, check", CHECKS)
@on_kernels
def test_transform(case, implementation, check):
    getattr(properties, check)(case.function, case.arguments(), implementation)


@needs_triton
@over(some(TRANSFORMED, 3))
def test_nested_vmap_launches_no_more_kernels(case):
    args, both = case.arguments(), with_gradients(case.function)
    stacks = [np.broadcast_to(a, (2, 3, *a.shape)) for a in args]
    alone, mapped = (
        compiling.launches(both, *args),
        compiling.launches(jax.vmap(jax.vmap(both)), *stacks),
    )
    assert len(mapped) <= len(alone) + 1  # a longer sum may take one more stage
    expected = jax.tree.map(
        lambda a: np.broadcast_to(a, (2, 3, *a.shape)), run(case.function, *args)
    )
    with jgo.use_implementation("interpret"):
        assert_close(jax.jit(jax.vmap(jax.vmap(both)))(*stacks), expected, 1e-4)


def batch_specs(case):
    return [P("x") if i in case.batched else P() for i in range(len(case.inputs))]


@needs_devices
@pytest.mark.parametrize("case, implementation", in_turns(TRANSFORMED, BOTH_BACKENDS))
def test_batch_stays_split(case, implementation):
    # The interpreter's host callback cannot be split under an automatic mesh.
    kinds = jax.sharding.AxisType
    axis_types = [kinds.Explicit] + [kinds.Auto] * (implementation is None)
    args = case.arguments()
    for program in properties.sharded(
        case.function, args, implementation, batch_specs(case), axis_types
    ):
        # These split a table's rows over the same devices, and so gather the ids.
        assert "all-gather" not in program or case.name in ("tables lookup", "sparse sgd")


@needs_devices
@over(some(TRANSFORMED, 2))
def test_any_other_split_is_right(case):
    def last_axis(a):
        splittable = [i for i, size in enumerate(a.shape) if size % 4 == 0]
        return P(*[None] * splittable[-1], "x") if splittable else P()

    args = case.arguments()
    properties.sharded(case.function, args, None, [last_axis(a) for a in args])


@needs_devices
@over(some(TRANSFORMED, 3, 1))
def test_xla_under_an_explicit_mesh(case):
    explicit = [jax.sharding.AxisType.Explicit]
    properties.sharded(case.function, case.arguments(), "xla", batch_specs(case), explicit)


@needs_devices
@over(some([case for case in TRANSFORMED if case.batched], 3))
@on_both_backends
def test_inside_shard_map(case, implementation):
    """Each device has its own first argument. The others' gradients are summed, once."""
    first, *rest = case.arguments()
    stack = np.stack([first, np.flip(first), np.roll(first, 1), first])

    def local(stack, *rest):
        return jax.tree.map(lambda y: y[None], case.function(stack[0], *rest))

    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(P("x"), *[P()] * len(rest)), out_specs=P("x")
    )
    expected = run(
        jax.vmap(case.function, (0, *[None] * len(rest))), stack, *rest, implementation="xla"
    )
    assert_close(run(mapped, stack, *rest, implementation=implementation), expected, 1e-4)


@on_both_backends
def test_one_trace_differentiated_for_different_arguments(implementation):
    x, y = np.float32([1, 2, 3]), np.float32([4, 5, 6])
    product = jax.jit(
        lambda x, y: jgo.primitives.multiply(x, y, implementation=implementation).sum()
    )
    for argnums in [(0, 1), (0,), (1,), (0, 1)]:
        slopes = jax.vmap(jax.grad(product, argnums))(x, y)
        assert_close(slopes, [(y, x)[i] for i in argnums])
        assert_close(jax.grad(product, argnums)(x, y), [(y, x)[i] for i in argnums])


def _sparse_step(table):
    rows = jgo.sparse.select(table, np.arange(0, 64, 3))
    return jgo.sparse.sgd(table, rows, rows.values, 0.5)


# Kernels that update an array in place, on slices so well aligned that XLA would fuse them.
over_in_place = pytest.mark.parametrize(
    "function, shape",
    [
        (jgo.softmax, (2, 40_960)),
        (lambda x: jgo.segment_max(x, np.arange(2**15) % 8, 8), (2**15, 8)),
        (lambda x: jgo.max_unpool(x, np.arange(2**14).reshape(-1, 64) % 61, (64,)), (256, 64)),
        (_sparse_step, (64, 64)),
    ],
    ids=["softmax", "segment_max", "max_unpool", "sgd"],
)


@needs_gpu
@over_in_place
def test_in_place_kernels_under_scan(function, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    properties.checkpoint_and_scan(function, [x], "triton")


@needs_compiler
@over_in_place
def test_in_place_kernels_are_not_fused_with_scan_s_slices(function, shape):
    stack = np.ones((3, *shape), np.float32)
    text = offline.compile_for_h100s(lambda xs: jax.lax.map(function, xs), [stack]).as_text()
    assert "output_to_operand_aliasing" in text
    for fusion in re.findall(r"^%dynamic-slice-fusion.*?^}", text, re.MULTILINE | re.DOTALL):
        assert "output_to_operand_aliasing" not in fusion
