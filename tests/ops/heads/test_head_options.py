"""The heads' padded classes, several labels in a row, frozen kernels, weights and aux."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close, with_curvature
from tests import oracles
from tests.cases.heads import (
    capped,
    kl_divergence,
    policy_loss,
    token_loss,
    token_stats,
    top_k_loss,
)
from tests.ops.heads.test_heads import BOTH, large, problem, specs_of
from tests.support import (
    BOTH_BACKENDS,
    SMALL_BLOCKS,
    needs_devices,
    on_both_backends,
    on_kernels,
    right_answer,
    run,
    some,
)

NAN, INF = np.nan, np.inf
SMOOTHED = dict(reduction="mean", label_smoothing=0.2, softcap=4.0)
SUMMED, SHARES = dict(reduction="sum", softcap=4.0), np.float32([0.5, 0.3, 0.2])


def _top(labels):
    """Three labels for each row, of which two are equal."""
    return jnp.stack([labels, jnp.where(labels < 0, labels, labels // 2), labels], -1)


def _distilled(x, kernel, bias, labels, real, more=4):
    """The teacher's kernel has `more` classes than the student's."""
    columns = np.arange(kernel.shape[1] + more)
    teacher = np.where(columns < real, np.cos(columns + np.arange(x.shape[1])[:, None]), NAN)
    return jgo.linear_kl_divergence(
        *(x, kernel, -x, jnp.float32(teacher)),
        reduction="mean",
        bias=bias,
        teacher_bias=jnp.float32(teacher[0]),
        num_classes=real,
        weights=labels >= 0,
        softcap=4.0,
        teacher_softcap=2.0,
    )


def _distilled_on_all_logits(x, logits, labels):
    teacher = np.cos(np.arange(logits.shape[1]) + np.arange(x.shape[1])[:, None])
    both = capped(logits, 4.0), capped(teacher[0] - x @ teacher, 2.0)
    return kl_divergence(*both, labels >= 0, reduction="mean")


# Functions of (x, kernel, bias, labels, real classes); and of x, the real logits and the labels.
PADDED = {
    "cross_entropy": (
        lambda x, w, b, y, n: jgo.linear_cross_entropy(x, w, y, bias=b, num_classes=n, **SMOOTHED),
        lambda x, z, y: oracles.cross_entropy(z, y, **SMOOTHED),
    ),
    "top k": (
        lambda x, w, b, y, n: jgo.linear_log_probs(x, w, _top(y), bias=b, num_classes=n),
        lambda x, z, y: token_stats(z, _top(y)),
    ),
    "kl_divergence": (_distilled, _distilled_on_all_logits),
    "loss of a top k": (
        lambda x, w, b, y, n: jgo.linear_token_loss(
            top_k_loss, x, w, _top(y), SHARES, bias=b, num_classes=n, **SUMMED
        ),
        lambda x, z, y: token_loss(top_k_loss, z, _top(y), SHARES, **SUMMED),
    ),
}


def padded(name, rows, hidden, real, classes, seed=0, transform=None):
    """A head, its arguments with NaN and inf in their padding, and the right answer."""
    ours, oracle = PADDED[name]
    x, kernel, labels, _ = problem(rows, hidden, real, seed=seed)
    kernel = np.pad(kernel, ((0, 0), (0, classes - real)))
    bias = kernel[0].copy()
    expected = right_answer(
        lambda x, w, b, y: oracle(x, (x @ w + b)[:, :real], y),
        *(x, kernel, bias, labels),
        **{"transform": transform} if transform else {},
    )
    kernel[:, real:], bias[real:] = NAN, INF
    return lambda *args: ours(*args, real), (x, kernel, bias, labels), expected


@pytest.mark.parametrize("seed", some(range(12), 3))
def test_padding_counts_for_nothing_whatever_it_holds(seed):
    rng = np.random.default_rng(seed)
    rows, hidden, real, more = rng.integers([9, 2, 2, 1], [24, 9, 200, 90]).tolist()
    ours, args, expected = padded(list(PADDED)[seed % 4], rows, hidden, real, real + more, seed)
    implementation = [*BOTH_BACKENDS, "xla"][(seed // 3) % (len(BOTH_BACKENDS) + 1)]
    found = run(ours, *args, implementation=implementation, tuning=SMALL_BLOCKS)
    assert_close(found, expected, slack=20)


@pytest.mark.slow
@pytest.mark.parametrize("name", some(["top k", "kl_divergence"], 2))
def test_second_derivatives_beside_padding(name):
    ours, args, expected = padded(name, 5, 3, 6, 8, transform=with_curvature)
    assert_close(jax.jit(with_curvature(ours))(*args), expected, slack=100)


@needs_devices
@pytest.mark.parametrize(
    "name, layout, axis_type",
    [
        ("top k", "sequence-parallel", AxisType.Explicit),
        ("loss of a top k", "classes over both", AxisType.Auto),
        ("kl_divergence", "classes over both", AxisType.Explicit),
    ],
)
def test_split_classes_of_which_one_device_has_only_padding(name, layout, axis_type):
    ours, args, expected = padded(name, 16, 8, 23, 32)
    x, kernel, labels, _ = specs_of(layout)
    with jax.set_mesh(jax.make_mesh((2, 2), BOTH, (axis_type,) * 2)):
        placed = map(jax.device_put, args, (x, kernel, P(kernel[1]), labels))
        assert_close(run(ours, *placed, tuning={"linear.pad_from": 1}), expected, slack=20)


@pytest.mark.parametrize("size", [9, 12], ids=["real", "padded"])
def test_class_weights_and_traced_smoothing_with_padding(size):
    x, kernel, labels, _ = problem(classes=9)
    kernel, weights = np.pad(kernel, ((0, 0), (0, 3))), np.linspace(1, 2, size, dtype=np.float32)

    def ours(weights, smoothing):
        options = dict(class_weights=weights, label_smoothing=smoothing, num_classes=9)
        return jgo.linear_cross_entropy(x, kernel, labels, reduction="mean", **options)

    def oracle(weights, smoothing):
        logits = (x @ kernel)[:, :9]
        return oracles.cross_entropy(
            logits, labels, None, weights[:9], "mean", label_smoothing=smoothing
        )

    args = weights, np.float32(0.25)
    assert_close(run(ours, *args), right_answer(oracle, *args), slack=20)


@on_both_backends
def test_several_labels_at_the_edges(implementation):
    """The rows: a confident one, a padded label, the same but unused, and NaN that is ignored."""
    x, kernel = np.float32([[1, 0], [0, 0], [0, 0], [NAN, 0]]), np.zeros((2, 6), np.float32)
    kernel[0, 2] = 30
    labels = np.int32([[2, -100], [1, 5], [1, 5], [-100, -100]])

    def summed(x):
        log_prob = jgo.linear_log_probs(x, kernel, labels, num_classes=5).log_prob
        return log_prob.at[2, 1].set(0).sum(), log_prob

    with jgo.use_implementation(implementation):
        dx, log_prob = jax.jit(jax.grad(summed, has_aux=True))(x)
    others, even = 4 * np.exp(-30), -np.log(5)
    same = partial(np.testing.assert_allclose, rtol=1e-5)
    same(log_prob, [[-others, 0], [even, NAN], [even, NAN], [0, 0]])
    same(dx[:, 0], [30 * others, NAN, -30 / 5, 0])


@on_kernels
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_student_that_agrees_with_its_teacher_has_no_gradient(dtype, implementation):
    """Every class is a label, so a rounding of the softmax would be all that is left."""
    x, kernel = (a.astype(dtype) for a in problem(rows=4, classes=12)[:2])
    teacher = jax.nn.softmax(np.float32(x) @ np.float32(kernel))
    labels = np.tile(np.arange(12, dtype=np.int32), (4, 1))

    def loss(x):
        stats = jgo.linear_log_probs(x, kernel, labels, implementation=implementation)
        return -(teacher * stats.log_prob).sum()

    assert np.abs(jax.jit(jax.grad(loss))(x)).max() < 2e-6


def _preference(log_probs):
    return jax.nn.log_sigmoid(log_probs[::2].sum() - log_probs[1::2].sum())


# A value for each row from x, kernel, labels and one float for each row; the same on all the
# logits; and its products, with the gradient of x.
OF_ROWS = {
    "log_probs": (
        lambda x, w, y, a: a * jgo.linear_log_probs(x, w, y).log_prob,
        lambda x, w, y, a: a * token_stats(x @ w, y).log_prob,
        2,
    ),
    "cross_entropy": (
        lambda x, w, y, a: jgo.linear_cross_entropy(x, w, y, weights=a, reduction="none"),
        lambda x, w, y, a: oracles.cross_entropy(x @ w, y, a, reduction="none"),
        2,
    ),
    "token_loss": (
        lambda *args: jgo.linear_token_loss(policy_loss, *args, reduction="none")[0],
        lambda x, w, y, a: token_loss(policy_loss, x @ w, y, a, reduction="none")[0],
        2,
    ),
    "kl_divergence": (
        lambda x, w, y, a: jgo.linear_kl_divergence(x, w, -x, w, weights=a, reduction="none"),
        lambda x, w, y, a: kl_divergence(x @ w, -x @ w, a, reduction="none"),
        3,
    ),
    "log_probs and entropy": (
        lambda x, w, y, a: a * sum(jgo.linear_log_probs(x, w, y)[:3:2]),
        lambda x, w, y, a: a * sum(token_stats(x @ w, y)[:3:2]),
        3,
    ),
    "vmap of a mean": (
        lambda x, w, y, a: jax.vmap(
            partial(jgo.linear_cross_entropy, reduction="mean"), (0, None, 0)
        )(x.reshape(4, -1, x.shape[1]), w, y.reshape(4, -1)),
        None,
        2,
    ),
}


def frozen_gradients(of_rows):
    return jax.value_and_grad(lambda *args: _preference(of_rows(*args) / 8), (0, 3))


@pytest.mark.parametrize("name", OF_ROWS)
def test_the_products_with_a_frozen_kernel(name):
    ours, _, products = OF_ROWS[name]
    with jgo.extend.tuning({"linear.rows": 32, "linear.tail": 0}):
        program = jax.jit(frozen_gradients(ours)).lower(*large(64, 16, 128)).compiler_ir()
    assert str(program).count("dot_general") == products


@needs_devices
@pytest.mark.parametrize(
    "name, layout",
    some(
        [
            ("log_probs", "sequence-parallel"),
            ("cross_entropy", "two-dimensional"),
            ("token_loss", "FSDP"),
            ("kl_divergence", "classes over both"),
            ("log_probs and entropy", "FSDP of the classes"),
        ],
        2,
    ),
)
def test_gradients_with_a_frozen_kernel_on_a_mesh(name, layout):
    (ours, oracle, _), args = OF_ROWS[name], problem(16, 20, 36)

    def gradients(of_rows):
        return jax.grad(lambda *args: jnp.sin(of_rows(*args)).sum(), (0, 3))

    expected = jax.jit(gradients(oracle))(*args)
    with jax.set_mesh(jax.make_mesh((2, 2), BOTH)):
        found = jax.jit(gradients(ours))(*map(jax.device_put, args, specs_of(layout)))
    assert_close(found, expected, slack=20)


def test_a_frozen_kernel_beside_bad_rows():
    """The rows: a good one, a bad label, and a bad label and NaN that the loss does not use."""
    x, kernel, _, _ = problem(rows=4)
    labels, x[3] = np.int32([1, 12, 12, 0]), NAN
    found = jax.grad(lambda x: jgo.linear_log_probs(x, kernel, labels).log_prob[:2].sum())(x)
    right = (np.eye(12)[1] - jax.nn.softmax(x[0] @ kernel)) @ kernel.T
    assert_close(found, np.float32([right, NAN * right, 0 * right, 0 * right]), slack=10)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_token_of_weight_zero_may_have_any_loss(reduction):
    x, kernel, labels, _ = problem(rows=4, ignored=0)
    weights, extra = np.float32([2, 0, 0, 1]), np.float32([1, 3, NAN, 2])

    def total(head, x, weights, extra, shared):
        loss = lambda stats, extra: jnp.sin(shared * extra * stats.log_prob)  # noqa: E731
        return head(loss, x, extra, weights=weights, reduction=reduction)[0].sum()

    ours = partial(total, lambda f, x, e, **o: jgo.linear_token_loss(f, x, kernel, labels, e, **o))
    stock = partial(total, lambda f, x, e, **o: token_loss(f, x @ kernel, labels, e, **o))
    expected = right_answer(stock, x, weights, np.nan_to_num(extra), np.float32(0.5))
    assert_close(run(ours, x, weights, extra, np.float32(0.5)), expected, slack=20)


@needs_devices
@pytest.mark.parametrize("kind", ["Explicit", "Manual"])
def test_aux_of_any_shape_and_dtype_on_a_mesh(kind):
    x, kernel, labels, extra = problem(rows=12)
    counts, specs = labels >= 0, (P("x"), P("x"), P("x"), P())

    def ours(x, labels, extra, shared):
        def loss(stats, extra):
            moments = jax.nn.relu(shared * extra) * stats.entropy ** jnp.arange(1, 3)
            return stats.log_prob, dict(moments=moments, best=stats.prediction + 1, one=True)

        return jgo.linear_token_loss(loss, x, kernel, labels, extra, reduction="sum", has_aux=True)[
            2
        ]

    def oracle(x, labels, extra, shared):
        stats = token_stats(x @ kernel, labels)
        moments = jax.nn.relu(shared * extra)[:, None] * stats.entropy[:, None] ** np.arange(1, 3)
        return dict(moments=moments, best=stats.prediction + 1, one=counts)

    expected = right_answer(oracle, x, labels, extra, np.float32(2))
    args = x, labels, np.where(counts, extra, NAN), np.float32(2)
    function = ours if kind == "Explicit" else jax.shard_map(ours, in_specs=specs, out_specs=P("x"))
    with jax.set_mesh(jax.make_mesh((4,), ("x",))):
        assert_close(run(function, *map(jax.device_put, args, specs)), expected, slack=20)


X, KERNEL, LABELS = (
    np.ones((2, 3, 4), np.float32),
    np.ones((4, 6), np.float32),
    np.int32([[0] * 3] * 2),
)
kl = partial(jgo.linear_kl_divergence, X, KERNEL, X, reduction="sum")


def of_loss(loss, *extras, **options):
    return jgo.linear_token_loss(loss, X, KERNEL, LABELS, *extras, reduction="sum", **options)


BAD = {
    "num_classes=7 .* from 1 to 6": lambda: jgo.linear_log_probs(X, KERNEL, LABELS, num_classes=7),
    "num_classes=0 ": lambda: of_loss(policy_loss, 1.0, num_classes=0),
    "num_classes=6 .* with 5 classes": lambda: kl(KERNEL[:, 1:], num_classes=6),
    "padded differently, pass .* num_classes": lambda: kl(KERNEL[:, 1:]),
    "teacher_bias has shape .5,.. Pass shape .6,.": lambda: kl(KERNEL, teacher_bias=np.ones(5)),
    "teacher_softcap=0 .* > 0": lambda: kl(KERNEL, teacher_softcap=0),
    "class_weights has shape .4,.. Pass shape .5,.": lambda: jgo.linear_cross_entropy(
        X, KERNEL, LABELS, reduction="sum", num_classes=5, class_weights=np.ones(4)
    ),
    "labels has shape .3, 2, 2.* and then k": lambda: jgo.linear_log_probs(
        X, KERNEL, np.zeros((3, 2, 2), np.int32)
    ),
    "as dense targets do": lambda: jgo.linear_log_probs(X, KERNEL, X @ KERNEL),
    "several .* call linear_log_probs": lambda: jgo.linear_cross_entropy(
        X, KERNEL, np.int32(X), reduction="sum"
    ),
    r"extras.0. has shape .2,.* value\[:, None\]": lambda: of_loss(policy_loss, np.ones(2)),
    "weights has shape .2,.. Pass one that fits": lambda: of_loss(
        policy_loss, 1.0, weights=np.ones(2)
    ),
    "or .loss, aux. with has_aux=True": lambda: of_loss(lambda s: (s.log_prob, s.entropy)),
    "With has_aux=True, return a pair": lambda: of_loss(lambda s: s.log_prob, has_aux=True),
}


@pytest.mark.no_device
def test_a_bad_option_is_refused_with_its_remedy():
    for message, call in BAD.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
