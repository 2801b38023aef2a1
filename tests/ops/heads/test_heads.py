"""Language-model heads: the rows that they skip, their edge values, their cost and their splits."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline, static
from examples import fine_tune
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_curvature, with_gradients
from jaxgpuops._engines.chunks import loops
from tests import oracles
from tests.cases.heads import kl_divergence, policy_loss, token_loss, token_stats
from tests.support import (
    ROOT,
    SMALL_BLOCKS,
    assert_right,
    needs_compiler,
    needs_devices,
    on_both_backends,
    on_every_implementation,
    right_answer,
    run,
    some,
)

NAN, INF = np.nan, np.inf
mean_loss = partial(jgo.linear_cross_entropy, reduction="mean")


def _teacher(x, kernel):
    return jax.lax.stop_gradient((x[..., 1:], 2 * kernel[1:]))


# Functions of x, kernel, labels and one float for each row; and the same on all the logits.
HEADS = {
    "cross_entropy": (
        lambda x, w, y, a: mean_loss(x, w, y, weights=a**2),
        lambda x, w, y, a: oracles.cross_entropy(x @ w, y, a**2, reduction="mean"),
    ),
    "log_probs": (
        lambda x, w, y, a: jgo.linear_log_probs(x, w, y, temperature=1 + a[0] ** 2),
        lambda x, w, y, a: token_stats(x @ w, y, 1 + a[0] ** 2),
    ),
    "token_loss": (
        partial(jgo.linear_token_loss, policy_loss, reduction="sum", softcap=5.0),
        lambda x, w, *rest: token_loss(policy_loss, x @ w, *rest, reduction="sum", softcap=5.0),
    ),
    "kl_divergence": (
        lambda x, w, y, a: jgo.linear_kl_divergence(
            x, w, *_teacher(x, w), reduction="sum", weights=a * (y >= 0), beta=0.5
        ),
        lambda x, w, y, a: kl_divergence(
            x @ w, jnp.matmul(*_teacher(x, w)), a * (y >= 0), reduction="sum", beta=0.5
        ),
    ),
}
over_heads = pytest.mark.parametrize("name", HEADS)


def problem(rows=20, hidden=8, classes=12, ignored=0.4, seed=0):
    rng = np.random.default_rng(seed)
    x, kernel = (rng.standard_normal(s, np.float32) for s in [(rows, hidden), (hidden, classes)])
    labels = np.where(rng.random(rows) < ignored, -100, rng.integers(0, classes, rows))
    labels[0] = classes - 1
    return x, kernel / 2, np.int32(labels), rng.standard_normal(rows, np.float32)


@on_both_backends
@pytest.mark.parametrize("seed", some(range(8), 2))
def test_random_sizes_and_shares_of_ignored_rows(implementation, seed):
    rng = np.random.default_rng(seed)
    args = problem(*rng.integers([2, 2, 2], [40, 9, 300]), ignored=rng.random(), seed=seed)
    ours, oracle = list(HEADS.values())[seed % 4]
    assert_right(ours, oracle, *args, implementation=implementation, tuning=SMALL_BLOCKS, slack=20)


@pytest.fixture
def computed_rows(monkeypatch):
    """The rows of each chunk that runs."""
    seen, loop = [], loops.over_rows_that_count

    def counting(step, *rest):
        def counted(chunk):
            jax.debug.callback(lambda counts: seen.append(len(counts)), chunk["counts"])
            return step(chunk)

        return loop(counted, *rest)

    monkeypatch.setattr(loops, "over_rows_that_count", counting)
    jax.clear_caches()
    yield seen
    jax.clear_caches()


@over_heads
def test_ignored_rows_take_no_product(name, computed_rows):
    x, kernel, labels, extra = problem(rows=64, ignored=0)
    function = jax.jit(lambda x, y: jax.tree.leaves(HEADS[name][0](x, kernel, y, extra))[0])
    for kept, chunks in [(64, [16] * 4), (35, [16, 16, 2, 2]), (29, [16, 16]), (0, [])]:
        computed_rows.clear()
        with jgo.extend.tuning({"linear.rows": 16, "linear.tail": 2}):
            function(x, np.where(np.arange(64) * 27 % 64 < kept, labels, -100)).block_until_ready()
        jax.effects_barrier()
        assert computed_rows == chunks


@pytest.mark.parametrize("rows, kept", [(16, [16, 12, 7, 6]), (32, [32, 25, 8])])
def test_a_half_chunk_stands_in_for_several_small_ones(rows, kept, computed_rows):
    chunks = {32: [16, 16], 25: [8, 16, 2], 16: [16], 12: [16], 8: [8], 7: [8], 6: [2, 2, 2]}
    (ours, oracle), (x, kernel, labels, extra) = HEADS["cross_entropy"], problem(rows, ignored=0)
    function = jax.jit(with_gradients(ours))
    for count in kept:
        args = x, kernel, np.where(np.arange(rows) * 5 % rows < count, labels, -100), extra
        computed_rows.clear()
        with jgo.extend.tuning({"linear.rows": 16, "linear.tail": 2, "linear.half": 1}):
            found = jax.block_until_ready(function(*args))
        jax.effects_barrier()
        assert computed_rows == chunks[count]
        assert_close(found, right_answer(oracle, *args))


def test_a_weight_of_zero_is_skipped_unless_it_needs_its_gradient(computed_rows):
    x, kernel, labels, _ = problem(rows=16, ignored=0)
    weights = np.float32(np.arange(16) % 2)

    def total(x, weights):
        return jgo.linear_cross_entropy(x, kernel, labels, weights=weights, reduction="sum")

    for argnum, rows in [(0, 8), (1, 16)]:
        computed_rows.clear()
        with jgo.extend.tuning({"linear.rows": 8}):
            gradient = jax.jit(jax.grad(total, argnum))(x, weights).block_until_ready()
        jax.effects_barrier()
        assert sum(computed_rows) == rows
    assert_close(gradient, optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels))


@pytest.mark.slow
@over_heads
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_second_derivatives_over_chunks_beside_ignored_nan(name, implementation):
    (ours, oracle), (x, *rest) = HEADS[name], problem(rows=11, hidden=3, classes=5)
    expected = right_answer(oracle, x, *rest, transform=with_curvature)
    x[rest[1] < 0] = NAN
    with jgo.use_implementation(implementation), jgo.extend.tuning(SMALL_BLOCKS):
        assert_close(jax.jit(with_curvature(ours))(x, *rest), expected, slack=100)


@on_every_implementation
@pytest.mark.parametrize("tuning", [{}, SMALL_BLOCKS], ids=["whole", "cut"])
def test_statistics_at_the_edges(implementation, tuning):
    """The rows: a tie, a confident one, a bad label, NaN, and one that is ignored."""
    kernel, bias = np.zeros((2, 301), np.float32), np.zeros(301, np.float32)
    kernel[0, [300, 70, 200]], kernel[1, 150], bias[:40] = 1, 30, -INF
    x, labels = np.float32([[1, 0], [0, 1], [1, 0], [NAN, 0], [NAN, 0]]), [70, 150, 301, 50, -100]

    def summed(x):
        stats = jgo.linear_log_probs(x, kernel, np.int32(labels), bias=bias)
        return stats.log_prob.sum(), stats

    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning):
        dx, stats = jax.jit(jax.grad(summed, has_aux=True))(x)
    total, others = 3 * np.e + 258, 260 * np.exp(-30)
    same = partial(np.testing.assert_allclose, rtol=1e-5)
    same(stats.prediction, [70, 150, 70, -1, -1])
    same(stats.log_prob, [1 - np.log(total), -others, NAN, NAN, 0])
    tied = np.log(total) - 3 * np.e / total
    same(stats.entropy, [tied, 31 * others, tied, NAN, 0])
    same(np.isnan(dx).any(1), [False, False, True, True, False])


@on_both_backends
def test_half_precision_inputs_keep_their_logits_in_float32(implementation):
    x, kernel, labels, _ = problem(ignored=0)
    x, kernel = (8 * x).astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    exact = token_stats(np.float32(x) @ np.float32(kernel), labels).log_prob
    each = partial(jgo.linear_cross_entropy, x, kernel, labels, reduction="none")
    with jgo.use_implementation(implementation):
        assert_close(jgo.linear_log_probs(x, kernel, labels).log_prob, exact)
        assert_close(each(logits_dtype=jnp.float32), -exact)
        assert np.abs(each() + exact).max() > 0.01


@on_every_implementation
def test_a_loss_that_closes_over_arrays_and_is_nan_on_ignored_rows(implementation):
    x, kernel, labels, extra = problem()

    def total(head, x, extra, coefficients):
        def loss(stats, extra):
            is_hit = stats.prediction == 3
            return jnp.log(extra) * coefficients[0] * stats.log_prob + coefficients[1] * is_hit

        return head(loss, x, extra)[0]

    ours = partial(total, lambda f, x, e: jgo.linear_token_loss(f, x, kernel, labels, e, **mean))
    stock = partial(total, lambda f, x, e: token_loss(f, x @ kernel, labels, e, **mean))
    mean, coefficients = dict(reduction="mean"), np.float32([0.5, 2])
    spoilt = np.where(labels < 0, -1, np.abs(extra))
    actual = run(ours, x, spoilt, coefficients, implementation=implementation, tuning=SMALL_BLOCKS)
    assert_close(actual, right_answer(stock, x, np.abs(extra), coefficients), slack=10)


def test_a_traced_option_that_is_bad_gives_nan():
    args = problem(ignored=0)[:3]
    assert np.isnan(mean_loss(*args, label_smoothing=jnp.float32(2)))
    assert np.isnan(jgo.linear_log_probs(*args, temperature=jnp.float32(-1)).entropy).all()


def test_the_teacher_is_a_constant():
    x, kernel, _, _ = problem()
    loss = partial(jgo.linear_kl_divergence, reduction="mean")
    slopes = jax.grad(loss, range(4))(x, kernel, x[::-1], kernel)
    assert [bool(slope.any()) for slope in slopes] == [True, True, False, False]


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def large(rows=32768, hidden=2560, classes=128_256):
    layer = shaped(jnp.bfloat16, rows, hidden), shaped(jnp.bfloat16, hidden, classes)
    return *layer, shaped(np.int32, rows), shaped(np.float32, rows)


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def _scored(x, kernel, labels, _):
    stats = jgo.linear_log_probs(x, kernel, labels)
    return jax.nn.log_sigmoid((stats.log_prob + stats.entropy).sum()), stats


def _distilled(x, kernel, labels, _):
    return jgo.linear_kl_divergence(x, kernel, x, kernel, reduction="mean", weights=labels >= 0), 0


# A loss and what is logged beside it; its products when it is trained; and its most bytes.
TRAINED = {
    "cross_entropy": (lambda x, w, y, _: mean_loss(x, w, y, return_stats=True), 3, 2.6e9),
    "token_loss": (partial(jgo.linear_token_loss, policy_loss, reduction="mean"), 3, 2.6e9),
    "log_probs": (_scored, 4, 2.6e9),
    "kl_divergence": (_distilled, 4, 3.6e9),
}


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", TRAINED)
def test_memory_on_an_h100(name):
    (loss, _, most), args = TRAINED[name], large()
    if name == "kl_divergence":
        loss, args = lambda *a: (jgo.linear_kl_divergence(*a, reduction="mean"), 0), args[:2] * 2
    program = offline.compile_for_h100s(jax.value_and_grad(loss, (0, 1), has_aux=True), args)
    assert temporaries(program) <= most


@pytest.mark.parametrize("hidden", [16, 96])
@pytest.mark.parametrize("name", TRAINED)
def test_the_products_of_a_chunk(name, hidden):
    def products(function):
        with jgo.extend.tuning({"linear.rows": 32, "linear.tail": 0}):
            program = jax.jit(function).lower(*large(64, hidden, 128)).compiler_ir()
        return str(program).count("dot_general")

    loss, trained, _ = TRAINED[name]
    assert products(jax.value_and_grad(loss, (0, 1), has_aux=True)) == trained
    assert products(jax.value_and_grad(loss, has_aux=True)) == trained - 1
    assert products(loss) == 1 + (name == "kl_divergence")
    remade = jax.value_and_grad(jax.checkpoint(loss), (0, 1), has_aux=True)
    assert products(remade) <= trained + products(loss)


@needs_compiler
def test_few_rows_and_millions_of_classes():
    args = large(4096, 128, 2**21)[:3]
    assert temporaries(offline.compile_for_h100s(jax.grad(mean_loss, (0, 1)), args)) <= 2.6e9


def _of_a_sequence(x, kernel, labels, advantage):
    loss = lambda stats: -advantage * stats.log_prob  # noqa: E731
    return jgo.linear_token_loss(loss, x, kernel, labels, reduction="mean")[0]


# Losses of one sequence, which has one number of its own.
OF_SEQUENCES = {
    "cross_entropy": (
        lambda x, w, y, a: a * mean_loss(x, w, y),
        lambda x, w, y, a: a * oracles.cross_entropy(x @ w, y, reduction="mean"),
    ),
    "advantage": (
        _of_a_sequence,
        lambda x, w, y, a: a * oracles.cross_entropy(x @ w, y, reduction="mean"),
    ),
    "temperature": (
        lambda x, w, y, a: jgo.linear_log_probs(x, w, y, temperature=a).log_prob.sum(),
        lambda x, w, y, a: token_stats(x @ w, y, a).log_prob.sum(),
    ),
}
SEQUENCES = (0, None, 0, 0)


def vmap_of_grad(loss, argnums):
    return jax.vmap(jax.grad(loss, argnums), SEQUENCES)


def grad_of_vmap(loss, argnums):
    return jax.grad(lambda *args: jax.vmap(loss, SEQUENCES)(*args).sum(), argnums)


@on_both_backends
@pytest.mark.parametrize("name", OF_SEQUENCES)
@pytest.mark.parametrize(
    "order, argnums", [(vmap_of_grad, 0), (vmap_of_grad, (0, 1, 3)), (grad_of_vmap, (0, 1, 3))]
)
def test_gradients_for_each_sequence(name, order, argnums, implementation):
    x, kernel, labels, _ = problem(rows=18, ignored=0.2)
    args = x.reshape(3, 6, -1), kernel, labels.reshape(3, 6), np.float32([0.5, 1, 2])
    ours, oracle = OF_SEQUENCES[name]
    with jgo.use_implementation(implementation), jgo.extend.tuning(SMALL_BLOCKS):
        actual = jax.jit(order(ours, argnums))(*args)
    assert_close(actual, jax.jit(order(oracle, argnums))(*args), slack=10)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", OF_SEQUENCES)
def test_memory_for_each_sequence(name):
    x, kernel, _, _ = large(16 * 2048, 2048, 128_000)
    args = shaped(x.dtype, 16, 2048, 2048), kernel, shaped(np.int32, 16, 2048), shaped("f", 16)
    loss = OF_SEQUENCES[name][0]
    assert temporaries(offline.compile_for_h100s(vmap_of_grad(loss, 0), args)) <= 1.25e9
    assert temporaries(offline.compile_for_h100s(grad_of_vmap(loss, (0, 1)), args)) <= 2.6e9


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("rows", [256, 2048])
def test_the_gradient_of_a_scan_over_microbatches_holds_no_more_than_optax(rows):
    def memory(loss):
        def total(x, kernel, labels):
            return jax.lax.map(lambda batch: loss(batch[0], kernel, batch[1]), (x, labels)).sum()

        x, kernel, _, _ = large(rows, 2048)
        args = shaped(x.dtype, 32, *x.shape), kernel, shaped(np.int32, 32, rows)
        return temporaries(offline.compile_for_h100s(jax.grad(total, (0, 1)), args))

    plain = memory(lambda x, w, y: optax.softmax_cross_entropy_with_integer_labels(x @ w, y).mean())
    # Beside as many bytes as the logits have, each microbatch keeps the gradient of its x.
    more = 32 * rows * 2048 * 2 + 2048 * 128_256 * 4 * (rows >= 2048)
    assert memory(mean_loss) <= 1.01 * plain + more


@pytest.mark.slow
@over_heads
@on_both_backends
def test_fewer_rows_than_columns(name, implementation):
    """The logits' gradient is saved, and the kernel's is made from it."""
    (ours, oracle), args = HEADS[name], problem(rows=11, hidden=12, classes=13)
    assert_right(ours, oracle, *args, implementation=implementation, tuning=SMALL_BLOCKS, slack=20)
    if implementation is None:
        expected = right_answer(oracle, *args, transform=with_curvature)
        assert_close(jax.jit(with_curvature(ours))(*args), expected, slack=100)


@needs_compiler
def test_a_float32_table_that_is_cast_is_copied_once():
    x, _, labels, _ = large()
    loss = jax.grad(lambda x, table, y: mean_loss(x, table.T.astype(x.dtype), y), (0, 1))
    args = [x, shaped(np.float32, 128_256, 2560), labels]
    program = offline.compile_for_h100s(loss, args)
    others = [size for name, size in static.kernels(program) if not re.search("gemm|triton", name)]
    assert sum(size > 128_256 * 2560 * 2 for size in others) <= 2  # the cast, and the sum's zeros
    assert {str(r.arrays["x"].dtype) for r in compiling.launches(loss, *args)} == {"bfloat16"}


BOTH = ("f", "t")
LAYOUTS = {  # of x and of the kernel
    "two-dimensional": (P("f", "t"), P("f", "t")),
    "classes over both": (P("f"), P(None, BOTH)),
    "FSDP": (P(BOTH), P(BOTH)),
    "FSDP of the classes": (P(BOTH), P(None, BOTH)),
    "sequence-parallel": (P(BOTH), P(None, "t")),
}


def specs_of(layout):
    x, kernel = LAYOUTS[layout]
    return x, kernel, P(x[0]), P(x[0])


@needs_devices
@pytest.mark.parametrize(
    "layout, name, axis_type",
    [
        pytest.param(layout, name, kind, id=f"{layout}-{name}-{kind.name}")
        for i, layout in enumerate(LAYOUTS)
        for j, name in some(list(enumerate(HEADS)), 2, i)
        for kind in [(AxisType.Auto, AxisType.Explicit)[(i + j) % 2]]
    ],
)
def test_layouts_give_the_right_answer(layout, name, axis_type):
    def ours(x, kernel, labels, extra):
        if name == "log_probs":
            return jgo.linear_log_probs(x, kernel, labels)
        if name == "kl_divergence":
            return jgo.linear_kl_divergence(x, kernel, -x, kernel, reduction="mean", weights=extra)
        return HEADS[name][0](x, kernel, labels, extra)

    # The rows outweigh the kernel in one of them, and the kernel the rows in the others.
    rows, hidden = (64, 8) if "FSDP" in layout else (16, 8 if "over both" in layout else 20)
    args = problem(rows, hidden, classes=36)
    args = (*args[:3], np.abs(args[3]))
    mesh = jax.make_mesh((2, 2), BOTH, (axis_type,) * 2)
    expected = run(ours, *args, implementation="xla")
    with jax.set_mesh(mesh):
        placed = map(jax.device_put, args, specs_of(layout))
        assert_close(run(ours, *placed, tuning=SMALL_BLOCKS), expected, slack=20)


def on_eight_h100s(function, args, specs, axis_type):
    mesh = jax.sharding.Mesh(np.array(offline.absent_gpus()).reshape(4, 2), BOTH, (axis_type,) * 2)
    placed = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, spec))
        for a, spec in zip(args, specs)
    ]
    gradients = jax.jit(
        jax.grad(function, (0, 1)), out_shardings=tuple(a.sharding for a in placed[:2])
    )
    with jax.set_mesh(mesh), jgo.extend.tuning({"linear.rows": 2**20, "linear.tail": 0}):
        return gradients.lower(*placed).compile()


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("layout", some(list(LAYOUTS), 2))
def test_layouts_exchange_and_compute_no_more_than_stock(layout):
    def stock(x, kernel, labels):
        return -token_stats((x @ kernel).astype(np.float32), labels).log_prob.mean()

    args, specs = large(hidden=4096)[:3], specs_of(layout)
    theirs = on_eight_h100s(stock, args, specs, AxisType.Auto)
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        ours = on_eight_h100s(mean_loss, args, specs, axis_type)
        sizes = [sum(size for _, size in static.collectives(p)) for p in (ours, theirs)]
        assert sizes[0] <= 1.01 * sizes[1]
        logits = re.findall(
            r'bf16\[(\d+),(\d+)\].* custom-call\(.*target="triton_kernel', ours.as_text()
        )
        assert {int(rows) * int(classes) for rows, classes in logits} == {32768 * 128_256 // 8}


@needs_devices
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_token_loss_inside_shard_map(implementation):
    def total(x, kernel, labels, extra, weight):
        def loss(stats, extra):
            return 2 * weight * policy_loss(stats, extra)

        return jgo.linear_token_loss(loss, x, kernel, labels, extra, reduction="sum")[0]

    split = jax.shard_map(
        lambda *args: jax.lax.psum(total(*args), "x"),
        mesh=jax.make_mesh((4,), ("x",), (AxisType.Auto,)),
        in_specs=(P("x"), P(), P("x"), P("x"), P()),
        out_specs=P(),
    )
    args = (*problem(rows=40), np.float32(0.5))
    actual = run(split, *args, implementation=implementation, tuning=SMALL_BLOCKS)
    assert_close(actual, run(total, *args), slack=10)


@needs_devices
@pytest.mark.parametrize("rows", [8, 64], ids=["small table", "large table"])
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=str)
def test_a_lookup_in_a_split_table_keeps_the_batch_split(rows, spec):
    table, ids = problem(rows)[0], np.arange(24, dtype=np.int32).reshape(8, 3) % 7
    expected = run(lambda table: table[ids], table)
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        placed = jax.device_put(table, spec), jax.device_put(ids, P("x"))
        lookup = partial(jgo.embedding_lookup, out_sharding=P("x"))
        found, [gradient] = actual = jax.jit(with_gradients(lookup))(*placed)
    assert_close(actual, expected)
    assert found.sharding.shard_shape(found.shape) == (2, 3, 8)
    assert gradient.sharding.is_equivalent_to(placed[0].sharding, 2)


@pytest.mark.parametrize("page", ["heads.md", "sharding.md"])
def test_the_recipes_run(page):
    text = (ROOT / "docs" / page).read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), scope)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(scope["gradients"]))


@pytest.mark.slow
def test_the_fine_tuning_example():
    config = dict(
        hidden_size=16,
        num_attention_heads=2,
        num_hidden_layers=2,
        rope_theta=1e4,
        rms_norm_eps=1e-5,
    )
    shapes = dict.fromkeys(fine_tune.llama.LAYER, (16, 16))
    shapes |= dict(k=(8, 16), v=(8, 16), attention_norm=(16,), mlp_norm=(16,))
    normal = np.random.default_rng(0).standard_normal
    tensors = {
        f"model.layers.{i}.{theirs}.weight": normal(shapes[ours]) / 4
        for i in range(2)
        for ours, theirs in fine_tune.llama.LAYER.items()
    }
    tensors |= {
        "model.embed_tokens.weight": normal((128, 16)) / 4,
        "model.norm.weight": np.ones(16),
    }
    ours, theirs, policy, distilled, from_top_k = fine_tune.main(
        config, tensors, lambda text: list(text.encode()), steps=12, rate=0.02
    )
    assert_close(ours, theirs, 1e-3)
    assert ours[-1, 0] < 0.6 * ours[0, 0] and ours[-1, 1] > ours[0, 1]
    assert policy[1] < policy[0] and distilled[1] < distilled[0]
    # Merging classes can only lower a divergence.
    assert 0 < from_top_k[1] < from_top_k[0] <= distilled[0]


def test_the_example_s_stored_top_k_gives_the_divergence_of_those_classes_and_the_rest():
    def model(params, tokens):
        return params["table"][tokens]

    student, teacher = ({"table": problem(40, seed=seed)[0] / 2} for seed in (0, 1))
    tokens, labels = np.int32([[3, 9, 27]]), np.int32([[-100, 1, 2]])

    def ours(student):
        stored = fine_tune.stored_top_k(model, teacher, tokens, labels)
        return fine_tune.top_k_loss(model, student, tokens, *stored)[0]

    def on_all_logits(student):
        p, q = (jax.nn.softmax(model(a, tokens[0, 1:]) @ a["table"].T) for a in (teacher, student))
        top = jax.lax.top_k(p, fine_tune.TOP_K)[1]
        p, q = (jnp.take_along_axis(a, top, 1) for a in (p, q))
        p, q = (jnp.append(a, 1 - a.sum(1, keepdims=True), 1) for a in (p, q))
        return optax.kl_divergence(jnp.log(q), p).mean()

    assert_close(*[jax.jit(jax.value_and_grad(f))(student) for f in (ours, on_all_logits)], 1e-4)
