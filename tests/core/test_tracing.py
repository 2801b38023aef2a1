"""A model's layers share the work of tracing an op and of compiling its kernels."""

import collections

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline
from jaxgpuops import extend
from tests.support import needs_compiler, needs_devices

pytestmark = pytest.mark.no_device


def counted_op(counts):
    """A new op, which counts how often each of its functions is traced."""

    def counted(name, function):
        def wrapper(*args, **named):
            counts[name] += 1
            return function(*args, **named)

        return wrapper

    return extend.define_op(
        "test_counted",
        counted("reference", lambda x, w: x * x * w),
        axes="x: ... d, w: d -> y: ... d",
        cpu=counted("cpu", lambda x, w: x * w * x),
        saves=counted("saves", lambda x, w: extend.Saved(("x", "w"))),
    )


def gradient(layer):
    def loss(x, weights):
        for w in weights:
            x = layer(x, w)
        return x.sum()

    return jax.grad(loss, (0, 1))


def traces(model, layers, axis_type=None):
    """Counts the traces while `model(op)` is lowered, and on a 2-D mesh also compiled."""
    counts = collections.Counter()
    mesh = axis_type and jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)
    x, w = (
        jax.ShapeDtypeStruct(shape, np.float32, sharding=mesh and jax.NamedSharding(mesh, spec))
        for shape, spec in [((4, 8), jax.P("a", "b")), ((8,), jax.P("b"))]
    )
    lowered = jax.jit(model(counted_op(counts))).lower(x, [w] * layers)
    if axis_type == AxisType.Auto:  # only then is the pass traced for one device's share
        lowered.compile()
    assert counts.keys() == {"reference", "cpu", "saves"}
    return counts


MODELS = {
    "gradient": gradient,
    "checkpoints": lambda op: gradient(lambda *a: jax.checkpoint(lambda x, w: op(x, w))(*a)),
    "vmap": lambda op: gradient(jax.vmap(op, (0, None))),
    "second derivative": lambda op: lambda *args: jax.jvp(gradient(op), args, args),
}


@pytest.mark.parametrize("name", MODELS)
def test_more_layers_trace_an_op_no_more_often(name):
    assert traces(MODELS[name], 5) == traces(MODELS[name], 3)


@needs_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_more_layers_on_a_mesh_trace_an_op_no_more_often(axis_type):
    assert traces(gradient, 5, axis_type) == traces(gradient, 3, axis_type)


@needs_compiler
def test_a_second_program_compiles_no_kernel_again(monkeypatch):
    """The lookup's plan holds NaN, which is not equal to itself."""
    from triton.compiler import ASTSource

    compiled, make_ir = [], ASTSource.make_ir

    def listed(source, *args):
        compiled.append(source.name)
        return make_ir(source, *args)

    monkeypatch.setattr(ASTSource, "make_ir", listed)
    args = np.zeros((37, 24), np.float32), np.zeros(53, np.int32)  # shapes of no other test
    for _ in range(2):
        offline.lower_for_gpu(jgo.embedding_lookup, args)
        assert compiled == ["segment_spread"]
