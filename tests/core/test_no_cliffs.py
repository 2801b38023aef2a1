"""No transform or mesh takes much more memory or communication than it does in jnp."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline, programs, static
from jaxgpuops import primitives
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import (
    assert_close,
    floats_of,
    of_floats,
    with_curvature,
    with_gradients,
)
from tests.cases import TRANSFORMED, over
from tests.support import (
    in_turns,
    needs_compiler,
    needs_devices,
    needs_triton,
    on_both_backends,
    run,
    some,
)

f32, bf16, i32 = (
    lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    for dtype in (np.float32, jnp.bfloat16, np.int32)
)
optax_loss = optax.softmax_cross_entropy_with_integer_labels


def graded(function):
    """The gradients of a scalar made from the results, with no cotangent of the results' size."""

    def gradients(*args):
        def total(*floats):
            results = floats_of(of_floats(function, args)(*floats))
            return sum(jnp.square(result.astype(np.float32)).sum() for result in results)

        return jax.value_and_grad(total, range(len(floats_of(args))))(*floats_of(args))

    return gradients


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def exchanged(program):
    return sum(size for _, size in static.collectives(program))


def compiled(function, args, implementation):
    with jgo.use_implementation(implementation):
        return jax.jit(function).lower(*args).compile()


BATCHED = [c for c in TRANSFORMED if c.batched and floats_of(c.arguments()) and "arg" not in c.name]


def over_many_examples(case, count=256):
    """The arguments that have a batch are mapped, and the others are shared."""
    axes = [0 if i in case.batched else None for i in range(len(case.inputs))]
    args = [
        jax.ShapeDtypeStruct((count,) * (axis == 0) + a.shape, a.dtype)
        for a, axis in zip(case.arguments(), axes)
    ]
    return graded(jax.vmap(case.function, axes)), args


@needs_devices
@over(some(BATCHED, 2))
def test_memory_under_vmap(case):
    function, args = over_many_examples(case)
    ours, stock = (compiled(function, args, implementation) for implementation in (None, "xla"))
    assert temporaries(ours) <= 2 * (temporaries(stock) + programs.nbytes(args))


@needs_triton
@over(some(BATCHED, 2, 1))
def test_launches_under_vmap(case):
    function, args = over_many_examples(case, 8)
    alone = compiling.launches(graded(case.function), *case.arguments())
    # A longer sum takes more stages, and a mean loss cannot know its cotangent in advance.
    assert len(alone) - 2 <= len(compiling.launches(function, *args)) <= len(alone) + 3


AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {"automatic": (AUTO, AUTO), "mixed": (EXPLICIT, AUTO), "manual": (AUTO, AUTO)}


@needs_devices
@pytest.mark.parametrize("case, kind", in_turns(BATCHED, list(MESHES)))
def test_a_two_dimensional_mesh(case, kind):
    """The batch is split over one mesh axis, and the first argument's last axis over the other."""
    mesh, args = jax.make_mesh((2, 2), ("data", "model"), MESHES[kind]), case.arguments()
    width = args[0].shape[-1]

    def spec(i, array):
        first = "data" if i in case.batched else None
        is_split = array.shape[-1:] == (width,) and width % 2 == 0 and array.ndim > bool(first)
        entries = [first, *[None] * array.ndim][: array.ndim]
        return P(*entries[:-1], "model") if is_split else P(*entries)

    function, specs = case.function, [spec(i, a) for i, a in enumerate(args)]
    expected = run(function, *args, implementation="xla")
    if kind == "manual":  # each device of the first axis has an example of its own
        args, specs = (
            [np.stack([args[0]] * 2), *args[1:]],
            [P(*s[:0], *[None if n == "data" else n for n in s]) for s in specs],
        )
        specs[0] = P("data", *specs[0])
        function = jax.shard_map(
            lambda first, *rest: jax.tree.map(lambda y: y[None], case.function(first[0], *rest)),
            mesh=mesh,
            in_specs=(P("data"), *[P()] * (len(args) - 1)),
            out_specs=P("data"),
            axis_names={"data"},
        )
        mapped = jax.vmap(case.function, (0, *[None] * (len(args) - 1)))
        expected = run(mapped, *args, implementation="xla")
    placed = [jax.device_put(a, jax.NamedSharding(mesh, s)) for a, s in zip(args, specs)]
    with jax.set_mesh(mesh):
        ours, stock = (compiled(with_gradients(function), placed, name) for name in (None, "xla"))
        assert_close(ours(*placed), expected, slack=10 * case.slack)
    # At these sizes, a few numbers for each row or segment weigh as much as an argument.
    assert exchanged(ours) <= 2 * exchanged(stock) + programs.nbytes(args) // 2


def _bag(table, indices, lengths):
    return jgo.embedding_bag(table, indices, lengths=lengths)


head = partial(jgo.linear_cross_entropy, reduction="mean")
TABLE, KERNEL = f32(2**20, 64), bf16(1024, 32768)
# A function of one example; its arguments with a first axis of examples, or shared; and the
# same work as one call.
SHARED = {
    "lookup": (jgo.embedding_lookup, [TABLE, i32(256, 32)], (None, 0), jgo.embedding_lookup),
    "bag": (jgo.embedding_bag, [TABLE, i32(256, 8, 32)], (None, 0), jgo.embedding_bag),
    "ragged bag": (
        _bag,
        [TABLE, i32(256, 512), i32(256, 16)],
        (None, 0, 0),
        lambda table, indices, lengths: _bag(table, indices.ravel(), lengths.ravel()),
    ),
    "segments of shared rows": (
        lambda x, ids: jgo.segment_sum(x, ids, 16),
        [f32(4096, 256), i32(256, 4096)],
        (None, 0),
        lambda x, ids: jgo.embedding_bag(x, ids.reshape(256 * 16, -1)),
    ),
    "mean head": (
        head,
        [bf16(64, 256, 1024), KERNEL, i32(64, 256)],
        (0, None, 0),
        partial(jgo.linear_cross_entropy, reduction="none"),
    ),
    "matmul, shared right": (
        primitives.matmul,
        [bf16(256, 16, 4096), bf16(4096, 4096)],
        (0, None),
        primitives.matmul,
    ),
    "matmul, shared left": (
        primitives.matmul,
        [bf16(4096, 4096), bf16(256, 4096)],
        (None, 0),
        lambda w, x: primitives.matmul(x, w),
    ),
    "pointwise": (
        primitives.multiply,
        [f32(256, 64, 1024), f32(64, 1024)],
        (0, None),
        primitives.multiply,
    ),
}


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", SHARED)
def test_a_shared_parameter_costs_what_the_batched_call_does(name):
    function, args, axes, batched = SHARED[name]
    mapped, whole = (
        offline.compile_for_h100s(graded(f), args) for f in (jax.vmap(function, axes), batched)
    )
    assert temporaries(mapped) <= 1.25 * temporaries(whole) + 2**25
    ours = [p.as_text().count('"triton_kernel_call_ffi"') for p in (mapped, whole)]
    assert ours[1] - 2 <= ours[0] <= ours[1] + 2


@needs_compiler
@pytest.mark.parametrize(
    "shapes", [[(256, 16, 4096), (1, 4096, 4096)], [(4096, 4096), (256, 4096, 16)]]
)
def test_a_broadcast_operand_of_matmul_gets_one_gradient(shapes):
    args = [bf16(*shape) for shape in shapes]
    assert temporaries(offline.compile_for_h100s(graded(primitives.matmul), args)) <= 2e8


def test_a_user_s_op_with_a_shared_parameter():
    def reference(x, weight):
        return jnp.square(x @ weight).sum()

    op = jgo.extend.define_op("test_total", reference, axes="x: _, weight: _ _ -> total:")
    args = [f32(256, 512), f32(512, 512)]
    ours, stock = (compiled(graded(jax.vmap(f, (0, None))), args, None) for f in (op, reference))
    assert temporaries(ours) <= 2 * temporaries(stock) + 2**21


class LanguageModel(eqx.Module):
    """As Equinox models are written: for one example."""

    table: jax.Array
    up: jax.Array
    bias: jax.Array
    down: jax.Array

    def __call__(self, tokens, labels):
        x = jgo.embedding_lookup(self.table, tokens)
        hidden = jgo.gelu(primitives.matmul(x, self.up), bias=self.bias)
        return jgo.linear_cross_entropy(
            x + hidden @ self.down, self.table.T, labels, reduction="mean"
        )


@pytest.mark.slow
@needs_compiler
def test_an_equinox_model_under_vmap_has_the_memory_of_the_batched_one():
    def step(is_mapped, table, up, bias, down, tokens):
        def loss(model):
            return (jax.vmap(model) if is_mapped else model)(tokens[:, :-1], tokens[:, 1:]).mean()

        return eqx.filter_value_and_grad(loss)(LanguageModel(table, up, bias, down))

    args = [bf16(65536, 1024), bf16(1024, 4096), bf16(4096), bf16(4096, 1024), i32(32, 513)]
    mapped, batched = (offline.compile_for_h100s(partial(step, m), args) for m in (True, False))
    assert temporaries(mapped) <= 1.1 * temporaries(batched)


def force_loss(lookup, pass_messages, positions, features, senders, receivers):
    def energy(positions):
        distances = jnp.square(lookup(positions, senders) - lookup(positions, receivers)).sum(-1)
        hidden = features
        for _ in range(2):
            hidden = jnp.tanh(pass_messages(hidden, jnp.exp(-distances), senders, receivers))
        return hidden.sum()

    return jnp.square(jax.grad(energy)(positions)).sum()


def _in_two_steps(lookup, total, hidden, weights, senders, receivers):
    return total(lookup(hidden, senders) * weights[:, None], receivers, len(hidden))


def _as_bags(hidden, weights, senders, receivers):
    bags = dict(segment_ids=receivers, num_segments=len(hidden))
    return jgo.embedding_bag(hidden, senders, weights=weights, **bags)


our_forces, stock_forces = (
    partial(force_loss, lookup, partial(_in_two_steps, lookup, total))
    for lookup, total in [
        (jgo.embedding_lookup, jgo.segment_sum),
        (lambda table, ids: table[ids], jax.ops.segment_sum),
    ]
)
forces_by_bags = partial(force_loss, jgo.embedding_lookup, _as_bags)


@on_both_backends
def test_a_loss_on_forces(implementation):
    rng = np.random.default_rng(0)
    args = [*rng.standard_normal((2, 9, 3), np.float32), *rng.integers(0, 9, (2, 30), np.int32)]
    for loss in (our_forces, forces_by_bags):
        actual = run(loss, *args, implementation=implementation)
        assert_close(actual, run(stock_forces, *args), slack=100)


@pytest.mark.slow
@needs_compiler
def test_a_loss_on_forces_compiles_to_no_scatter():
    args = [f32(20_000, 3), f32(20_000, 128), i32(10**6), i32(10**6)]
    ours, bags, stock = (
        offline.compile_for_h100s(graded(loss), args)
        for loss in (our_forces, forces_by_bags, stock_forces)
    )
    assert " scatter(" in stock.as_text() and " scatter(" not in ours.as_text() + bags.as_text()
    # XLA fuses stock's gather into its scatter. Only a bag does that for us: a lookup is stored.
    assert temporaries(bags) <= 2 * temporaries(stock) < 4 * 128 * 10**6  # one array of messages


@on_both_backends
def test_gmres_and_a_jacobian(implementation):
    ids, b = np.int32([0, 2, 2, 1, 3, 0]), np.float32([1, 2, 3, 4])

    def operator(lookup, total, x):
        return 3 * x + total(lookup(x, ids), ids[::-1], 4)

    ours = partial(operator, jgo.embedding_lookup, jgo.segment_sum)
    matrix = jax.jacfwd(partial(operator, jnp.take, jax.ops.segment_sum))(b)
    with jgo.use_implementation(implementation):
        assert_close(jax.jacfwd(ours)(b), matrix)
        solution, pullback = jax.vjp(lambda b: jax.scipy.sparse.linalg.gmres(ours, b)[0], b)
        assert_close(solution, np.linalg.solve(matrix, b), 1e-3)
        assert_close(pullback(b)[0], np.linalg.solve(matrix.T, b), 1e-3)


rng = np.random.default_rng(0)
X, W, Y = (*rng.standard_normal((2, 8, 8), np.float32), rng.integers(0, 8, 8, np.int32))


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_the_head_s_hessian(reduction, implementation):
    ours = partial(jgo.linear_cross_entropy, reduction=reduction, implementation=implementation)
    actual, expected = (
        jax.jit(jax.hessian(lambda x, w, loss=loss: loss(x, w, Y).sum(), (0, 1)))(X, W)
        for loss in (ours, lambda x, w, y: optax_loss(x @ w, y))
    )
    assert_close(actual, expected, slack=10)


@needs_devices
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=["all", "some"])
def test_second_derivatives_inside_shard_map(manual, implementation):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AUTO, AUTO))

    def model(matmul, loss):
        def local(x, w, y):
            return loss(matmul(x, w), w, y)[None]

        specs = dict(in_specs=(P("data"), P(), P("data")), out_specs=P("data"))
        return jax.jit(with_curvature(jax.shard_map(local, mesh=mesh, axis_names=manual, **specs)))

    w = jax.device_put(W / 3, jax.NamedSharding(mesh, P(None, "model")))
    with jgo.use_implementation(implementation):
        actual = model(primitives.matmul, head)(X, w, Y)
    expected = model(jnp.matmul, lambda x, w, y: optax_loss(x @ w, y).mean())(X, w, Y)
    assert_close(actual, expected, slack=100)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_gradient_of_a_loss_that_is_mapped_over_its_labels(implementation):
    actual, expected = (
        jax.grad(lambda x, loss=loss: jax.vmap(loss, (None, 0))(x, np.stack([Y, Y[::-1]])).sum())(X)
        for loss in (partial(jgo.cross_entropy, implementation=implementation), optax_loss)
    )
    assert_close(actual, expected)


def with_classes_split(loss, mesh):
    def function(x, kernel, labels):
        split = jax.NamedSharding(mesh, P(None, "x"))
        return loss(jax.lax.with_sharding_constraint(x @ kernel, split), labels)

    return function


UNEVEN = {
    "cross_entropy": (jgo.cross_entropy, optax_loss),
    "smoothed": (
        partial(jgo.cross_entropy, label_smoothing=0.1, reduction="mean"),
        lambda z, y: optax.softmax_cross_entropy(
            z, optax.smooth_labels(jax.nn.one_hot(y, z.shape[-1]), 0.1)
        ).mean(),
    ),
    "softmax": (lambda z, _: jgo.softmax(z), lambda z, _: jax.nn.softmax(z)),
    "log_softmax": (lambda z, _: jgo.log_softmax(z), lambda z, _: jax.nn.log_softmax(z)),
    "logsumexp": (lambda z, _: jgo.logsumexp(z), lambda z, _: jax.nn.logsumexp(z, -1)),
}


@needs_devices
@pytest.mark.parametrize("classes", [5, 131])
@pytest.mark.parametrize("name", UNEVEN)
def test_classes_that_the_devices_do_not_divide(name, classes):
    mesh = jax.make_mesh((4,), ("x",), (AUTO,))
    args = [X, rng.standard_normal((8, classes), np.float32), np.int32([0, classes - 1] * 4)]
    ours, stock = (compiled(graded(with_classes_split(f, mesh)), args, None) for f in UNEVEN[name])
    assert_close(ours(*args), stock(*args), slack=10)
    assert exchanged(ours) <= exchanged(stock) + 256


@needs_compiler
def test_an_odd_vocabulary_on_eight_h100s():
    mesh = jax.sharding.Mesh(np.array(offline.absent_gpus()), ("x",), (AUTO,))
    args = [bf16(16384, 768), bf16(768, 50_257), i32(16384)]
    ours, stock = (
        offline.compile_for_h100s(graded(with_classes_split(loss, mesh)), args, [P()] * 3)
        for loss in UNEVEN["cross_entropy"]
    )
    assert "triton_kernel_call" in ours.as_text()
    assert exchanged(ours) <= 1.05 * exchanged(stock)
    assert temporaries(ours) <= 1.25 * temporaries(stock)


@needs_devices
@pytest.mark.parametrize("rows", [5, 7, 10])
def test_a_batch_that_the_devices_do_not_divide(rows):
    split = jax.NamedSharding(jax.make_mesh((4,), ("x",), (AUTO,)), P("x"))

    def loss(function, w):
        x = jax.lax.with_sharding_constraint(jnp.resize(X, (rows, 8)), split)
        return function(x @ w, jnp.sin(x)).mean()

    ours = partial(jgo.sigmoid_binary_cross_entropy, reduction="mean")
    program = compiled(jax.value_and_grad(partial(loss, ours)), [W], None)
    expected = jax.jit(jax.value_and_grad(partial(loss, optax.sigmoid_binary_cross_entropy)))(W)
    assert_close(program(W), expected)
    assert "all-gather" not in program.as_text()


@needs_devices
@pytest.mark.parametrize("kind", ["explicit beside automatic", "manual beside automatic"])
def test_the_head_on_a_mixed_mesh(kind):
    types = (EXPLICIT, AUTO) if kind.startswith("explicit") else (AUTO, AUTO)
    mesh = jax.make_mesh((2, 2), ("data", "model"), types)
    args = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, spec))
        for a, spec in [
            (f32(16384, 64), P("data")),
            (f32(64, 4096), P(None, "model")),
            (i32(16384), P("data")),
        ]
    ]

    def stock(x, kernel, labels):
        logits = x @ kernel
        picked = jnp.where(jnp.arange(4096) == labels[:, None], logits, 0).sum(-1)
        return (jax.nn.logsumexp(logits, -1) - picked).mean()

    def program(loss):
        specs = dict(in_specs=(P("data"), P(), P("data")), out_specs=P("data"))
        local = jax.shard_map(lambda *a: loss(*a)[None], axis_names={"data"}, **specs)
        return compiled(graded(local if kind.startswith("manual") else loss), args, None)

    with jax.set_mesh(mesh):
        assert exchanged(program(head)) <= 1.1 * exchanged(program(stock))


@needs_devices
@pytest.mark.parametrize("weights_spec", [P(), P("model"), P(("model", "data"))], ids=str)
def test_weights_that_are_split_otherwise_than_the_labels(weights_spec):
    def losses(x, w, y, weights):
        return (
            jgo.cross_entropy(x, y, weights=weights, class_weights=weights, reduction="mean"),
            jgo.linear_cross_entropy(x, w, y, weights=weights, reduction="mean"),
            jgo.segment_sum(x, y, 8, weights=weights),
            jgo.embedding_bag(w, y, weights=weights),
        )

    args = [X, W, Y, np.abs(X[0])]
    expected = run(losses, *args)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        placed = map(jax.device_put, args, [P("data"), P(), P("data"), weights_spec])
        assert_close(run(losses, *placed), expected, slack=10)
