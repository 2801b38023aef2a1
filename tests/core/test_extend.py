"""Ops defined outside the package, and proof that the checks catch broken kernels."""

import importlib
import inspect
import linecache
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxgpuops as jgo
from jaxgpuops import extend
from jaxgpuops._checks import compiling, properties
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops._core import table
from tests.cases import CASES
from tests.support import NEEDS_TRITON, assert_right, on_kernels

triton = pytest.importorskip("triton", reason=NEEDS_TRITON)
tl = triton.language
x = np.random.default_rng(0).standard_normal((8, 50), np.float32)


@pytest.mark.slow
def test_the_guide_s_op_passes_the_check():
    module = importlib.import_module("examples.cosine_similarity")
    function, args = partial(module.cosine_similarity, eps=1e-12), [x, np.roll(x, 1)]
    assert "compiles (triton)" in extend.check(function, *args)
    assert_right(function, optax.cosine_similarity, *args, implementation="interpret")


@pytest.mark.slow
def test_an_op_with_a_built_in_s_name_passes_the_check():
    function = partial(importlib.import_module("tests.user_rms_norm").rms_norm, eps=1e-6)
    passed = " ".join(extend.check(function, x, x[0]))
    assert all(
        name in passed for name in ("gradients", "forward_mode", "vmap", "sharded", "compiles")
    )
    oracle = lambda x, scale: x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale  # noqa: E731
    assert_right(function, oracle, x, x[0], implementation="interpret")
    assert_right(jgo.rms_norm, oracle, x, x[0], implementation="interpret")


@triton.jit
def double(x, y, LOADED: tl.constexpr, STORED: tl.constexpr, IN_PLACE: tl.constexpr = False):
    i = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store((x if IN_PLACE else y) + i, tl.load(x + i, mask=i < LOADED) * 2, mask=i < STORED)


def doubling(name, loaded=0, stored=0, dtype=None, backward=None, **extra):
    def forward(x):
        y, sizes = (
            jax.ShapeDtypeStruct(x.shape, dtype or x.dtype),
            dict(LOADED=x.size + loaded, STORED=x.size + stored),
        )
        return extend.launch(double, triton.cdiv(x.size, 64), x=x, y=y, **sizes, **extra)["y"]

    return extend.define_op(
        f"test_{name}", lambda x: 2 * x, axes="x: ... -> y: ...", forward=forward, backward=backward
    )


@triton.jit
def scattered_about(y, N: tl.constexpr, unused, z, a, b):
    i = tl.arange(0, N)
    tl.store(y + i, tl.load(a + i) - tl.load(b + i))
    tl.store(z + i, tl.load(a + i) * 2)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_kernel_may_declare_its_outputs_before_its_inputs(is_mapped):
    """On a GPU, pointers are handed out by position: the inputs', and then the outputs'."""

    def forward(a, b):
        like = jax.ShapeDtypeStruct(a.shape, a.dtype)
        found = extend.launch(scattered_about, 1, y=like, z=like, a=a, b=b, N=8, unused=None)
        return found["y"] + found["z"]

    op = extend.define_op(
        "scattered", lambda a, b: 3 * a - b, axes="a: n, b: n -> y: n", forward=forward
    )
    function, a, b = (jax.vmap(op), x[:, :8], x[:, 8:16]) if is_mapped else (op, x[0, :8], x[1, :8])
    assert_right(function, lambda a, b: 3 * a - b, a, b, implementation="interpret")
    [record] = compiling.launches(function, a, b)
    assert [name for name in record.kernel.arg_names if name in record.arrays] == list("abyz")


def test_without_a_backward_kernel_the_reference_s_gradient_is_used():
    assert extend.check(doubling("forward only"), x)


@pytest.mark.parametrize(
    "fault, message",
    [
        (dict(loaded=1), "load is out of bounds, near `x`"),
        (dict(stored=1), "store is out of bounds, near `y`"),
        (dict(stored=-1), "values .interpret. failed.*nan"),
        (dict(IN_PLACE=True), "changes the input `x`"),
        (dict(backward=lambda g, _, x: g), "gradients .interpret. failed"),
    ],
    ids=["load", "store", "unwritten", "input", "gradient"],
)
def test_the_check_finds(fault, message):
    with pytest.raises(AssertionError, match=f"(?s){message}"):
        extend.check(doubling(message, **fault), x)


def doubled(x):
    y = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return extend.launch(double, triton.cdiv(x.size, 64), x=x, y=y, LOADED=x.size, STORED=x.size)[
        "y"
    ]


def twice_and_four_times(backward):
    return extend.define_op(
        "test_pair",
        lambda x: {"twice": 2 * x, "four_times": 4 * x},
        axes="x: ... -> twice: ..., four_times: ...",
        results=("twice", "four_times"),
        forward=lambda x: {"twice": doubled(x), "four_times": doubled(doubled(x))},
        backward=backward,
    )


def test_every_result_has_its_gradient():
    seen = []

    def backward(cotangents, outputs, x):
        seen.append([name for name, g in cotangents.items() if g is not None])
        parts = {"twice": doubled, "four_times": lambda g: doubled(doubled(g))}
        return sum(parts[name](cotangents[name]) for name in seen[-1])

    op = twice_and_four_times(backward)
    gradient = jax.grad(lambda x: op(x=x, implementation="interpret")["four_times"].sum())(x)
    assert_close(gradient, np.full_like(x, 4))
    assert seen == [["four_times"]]
    assert extend.check(op, x)


def test_the_check_tries_each_result():
    forgetful = twice_and_four_times(lambda cotangents, outputs, x: doubled(cotangents["twice"]))
    with pytest.raises(AssertionError, match=r"gradients .interpret. failed"):
        extend.check(forgetful, x)


@pytest.mark.parametrize("implementation", [None, "interpret"])
def test_an_output_that_backward_takes_no_cotangent_for(implementation):
    op = extend.define_op(
        "test_second",
        lambda x: (2 * x, jnp.sin(x)),
        axes="x: ... -> y: ..., sine: ...",
        forward=doubled,
        backward=lambda g, outputs, x: doubled(g),
    )
    both = partial(op, outputs=2)
    assert_right(both, lambda x: [2 * x, jnp.sin(x)], x, implementation=implementation)


def test_the_check_finds_a_false_claim_of_linearity():
    op = extend.define_op(
        "test_affine",
        lambda x: 2 * x + 1,
        axes="x: ... -> y: ...",
        forward=lambda x: doubled(x) + 1,
        linear_in=["x"],
    )
    with pytest.raises(AssertionError, match=r"forward_mode .* failed"):
        extend.check(op, x)


class Layer(NamedTuple):
    scale: jax.Array
    shift: jax.Array
    order: jax.Array


def test_an_argument_may_be_a_pytree():
    def reference(x, layer):
        return 2 * (x * layer.scale)[..., layer.order] + layer.shift

    def backward(g, outputs, x, layer, wanted):
        assert wanted and wanted <= {"x", "layer"}
        g = doubled(g)
        back = g[..., jnp.argsort(layer.order)]
        scale = (back * x).reshape(-1, x.shape[-1]).sum(0)
        return {"x": back * layer.scale, "layer": Layer(scale, g.sum() / 2, None)}

    op = extend.define_op(
        "test_layer",
        reference,
        axes="x: ... _, layer: _, layer.shift: -> y: ... _",
        forward=lambda x, layer: doubled(x * layer.scale)[..., layer.order] + layer.shift,
        backward=backward,
    )
    order = np.roll(np.arange(50, dtype=np.int32), 3)
    args = (x, x[0], np.float32(0.5))
    ours, oracle = (lambda x, *a, f=f: f(x, layer=Layer(*a, order)) for f in (op, reference))
    assert_right(ours, oracle, *args, implementation="interpret")
    assert extend.check(ours, *args)


def test_a_derived_gradient_has_the_arguments_that_the_kernel_does_not_save():
    op = extend.define_op(
        "test_exp", lambda x: jnp.exp(x), axes="x: ... -> y: ...", saves=extend.Saved(outputs=["y"])
    )
    assert_right(op, jnp.exp, x)


def test_a_user_s_linear_op_transposes():
    assert_close(jax.linear_transpose(doubling("linear"), x)(x), [2 * x])


def test_a_user_s_op_keeps_weak_types():
    assert doubling("weak")(1.0).weak_type and not doubling("weak")(x).weak_type


def test_a_name_may_be_ours_and_may_be_used_twice(monkeypatch):
    monkeypatch.setattr(table, "_rows", dict(table._rows))
    first, second = (
        extend.define_op("softmax", lambda x, k=k: k * x, axes="x: ... -> y: ...") for k in (2, 3)
    )
    extend.register("test_other", "softmax", lambda x: 3 * x)
    assert_close([first(x), second(x, implementation="test_other")], [2 * x, 3 * x])
    assert_right(jgo.softmax, jax.nn.softmax, x[:3], implementation="interpret")
    assert ("triton", "jaxgpuops.softmax") in extend.table()


def test_a_misspelt_setting():
    for name in ("rows.tlie", "row.tile", "tiles"):
        with pytest.raises(ValueError, match=f"no setting '{name}'.*tile'"):
            extend.tuning({name: 64})
    for name in ("softmax.tile", "my_kernel.depth"):
        with pytest.raises(ValueError, match=f"no setting '{name}'.*declare_settings"):
            extend.tuning({name: 64})
    with pytest.raises(ValueError, match=r"rows.tile=1.5 .* Pass an integer"):
        extend.tuning({"rows.tile": 1.5})
    extend.declare_settings("my_kernel", "depth")
    with extend.tuning({"my_kernel.depth": 3}):
        assert extend.setting("my_kernel.depth", 1) == 3


def test_a_kernel_that_disagrees_with_its_reference_s_type():
    with pytest.raises(TypeError, match=r"output y .* is float16\[8, 50\] .* but float32\[8, 50\]"):
        doubling("dtype", dtype=np.float16)(x, implementation="interpret")


def test_a_misspelled_kernel_argument():
    with pytest.raises(TypeError, match=r"kernel double takes .*'INPLACE'"):
        doubling("spelling", INPLACE=True)(x, implementation="interpret")


def test_another_backend_for_an_existing_op():
    extend.register(
        "test_first", "softmax", lambda x, where, *, axis: jnp.zeros_like(x).at[..., 0].set(1)
    )
    assert ("test_first", "softmax") in extend.table()
    assert_close(jgo.softmax(x, implementation="test_first"), np.eye(50)[[0] * 8])
    with jgo.use_implementation("test_first"):
        assert_close((jgo.softmax(x), jgo.tanh(x)), (np.eye(50)[[0] * 8], np.tanh(x)))
    extend.register("test_first", "softmax", lambda x, where, *, axis: 0 * x)
    assert_close(jgo.softmax(x, implementation="test_first"), 0 * x)
    with pytest.raises(ValueError, match="backend 'triton' is already registered for op 'softmax'"):
        extend.register("triton", "softmax", jnp.copy)
    with pytest.raises(
        ValueError, match="backend 'test_first', which is not registered for op 'tanh'"
    ):
        jgo.tanh(x, implementation="test_first")
    with pytest.raises(ValueError, match="no op 'softmin'"):
        extend.register("test_first", "softmin", jnp.copy)


def test_a_backend_may_leave_saved_values_to_the_reference():
    extend.register("test_stock", "logsumexp", lambda x, *, axis: jax.nn.logsumexp(x, axis))
    properties.gradients(jgo.logsumexp, [x], "test_stock")


@pytest.mark.parametrize("axes", ["... _, _ -> ... _", "x: n -> n", "x: n, x: n -> y: n"])
def test_terms_without_names_of_their_own_are_refused(axes):
    with pytest.raises(ValueError, match="give each term the name of its array"):
        extend.define_op("test_unnamed", jnp.add, axes=axes)


def test_arguments_that_do_not_match_the_axes():
    op = extend.define_op("test_axes", lambda a, b: a + b, axes="a: m n, b: n -> y: m n")
    with pytest.raises(ValueError, match=r"test_axes: .*a: \(8, 50\), b: \(8, 50\).* do not match"):
        op(x, x)


@pytest.mark.slow
@on_kernels
def test_a_network_of_primitives_trains_as_in_jnp(implementation):
    def train(m, normal):
        inputs = normal(jax.random.key(0), (16, 4))
        targets = m.sin(m.sum(inputs, 1, keepdims=True))

        def loss(params):
            first, bias, second = params
            hidden = m.add(m.matmul(inputs, first), bias)
            hidden = m.multiply(m.full((), 0.5), m.add(hidden, m.abs(hidden)))
            errors = m.subtract(m.matmul(hidden, m.transpose(second)), targets)
            return m.divide(m.sum(m.square(errors)), 16)

        @jax.jit
        def step(params):
            value, gradients = jax.value_and_grad(loss)(params)
            return value, [m.subtract(p, m.multiply(0.03, g)) for p, g in zip(params, gradients)]

        params = [
            m.multiply(0.3, normal(jax.random.key(i), shape))
            for i, shape in enumerate([(4, 16), (16,), (1, 16)])
        ]
        curve = []
        for _ in range(20):
            value, params = step(params)
            curve.append(value)
        return np.array(curve)

    with jgo.use_implementation(implementation):
        curve = train(jgo.primitives, jgo.primitives.normal)
    assert_close(curve, train(jnp, jax.random.normal), 1e-4)
    assert curve[-1] < 0.7 * curve[0]


@pytest.mark.parametrize(
    "function, right, wrong",
    [
        ("_near", "(column < SIZES[2])", "(column <= SIZES[2])"),
        ("_add_row", "K * W.window + kw", "K * W.window + (W.window - 1 - kw)"),
    ],
    ids=["mask", "gradient"],
)
def test_the_table_s_tests_fail_on_a_broken_pooling_kernel(monkeypatch, function, right, wrong):
    module = importlib.import_module("jaxgpuops._kernels.pooling.strips")
    source = inspect.getsource(getattr(module, function).fn)
    assert right in source
    source, file, scope = source.replace(right, wrong), f"<broken {function}>", dict(vars(module))
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), scope)
    [case] = [case for case in CASES if case.name == "max_pool 3x3"]
    check = partial(
        assert_right, case.function, case.oracle, *case.arguments(), implementation="interpret"
    )
    check()
    monkeypatch.setattr(module, function, scope[function])
    with pytest.raises(Exception, match=r"Mismatched|out of bounds"):
        check()
