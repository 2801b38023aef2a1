"""Language-model heads, beside the same things in jnp and optax on all the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from tests import oracles
from tests.cases.table import case, fixed, normal, uniform, with_all_tests


def capped(logits, softcap):
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def token_stats(logits, labels, temperature=1.0, softcap=None):
    logits = capped(logits, softcap) / temperature
    log_probs, counts = jax.nn.log_softmax(logits), labels != -100
    if labels.ndim == logits.ndim:  # several labels in each row
        picked = jnp.where(counts, jnp.take_along_axis(log_probs, labels.clip(0), -1), 0)
        counts = counts.any(-1)
    else:
        picked = (log_probs * jax.nn.one_hot(labels, logits.shape[-1])).sum(-1)
        picked = jnp.where(counts, picked, 0)
    values = jax.nn.logsumexp(logits, -1), -(jnp.exp(log_probs) * log_probs).sum(-1)
    prediction = jnp.where(counts, logits.argmax(-1), -1)
    return jgo.TokenStats(picked, *[jnp.where(counts, value, 0) for value in values], prediction)


def token_loss(loss, logits, labels, *extras, reduction, weights=1, **options):
    stats = token_stats(logits, labels, **options)
    counts = (labels != -100).any(tuple(range(logits.ndim - 1, labels.ndim)))
    losses = jnp.where(counts, weights * loss(stats, *extras), 0)
    return reduced(losses, weights * counts, reduction), stats


def reduced(losses, weights, reduction):
    total = losses.sum() / jnp.where(weights.sum() == 0, 1, weights.sum())
    return {"none": losses, "sum": losses.sum(), "mean": total}[reduction]


def kl_divergence(student, teacher, weights, *, reduction, temperature=1.0, beta=0.0):
    student, teacher = (
        jax.nn.log_softmax(z / temperature) for z in (student, jax.lax.stop_gradient(teacher))
    )
    kl = optax.losses.kl_divergence_with_log_targets  # of its second argument from its first
    if beta in (0, 1):
        losses = kl(teacher, student) if beta else kl(student, teacher)
    else:
        mixture = jnp.log(beta * jnp.exp(teacher) + (1 - beta) * jnp.exp(student))
        losses = beta * kl(mixture, teacher) + (1 - beta) * kl(mixture, student)
    return reduced(weights * losses, weights, reduction)


def policy_loss(stats, advantage):
    advantage = advantage.astype(stats.log_prob.dtype)
    return -advantage * jnp.exp(stats.log_prob / 4) - 0.1 * stats.entropy + 0.01 * stats.logsumexp


def top_k_loss(stats, shares):
    shares = shares.astype(stats.log_prob.dtype)
    return (shares * jnp.exp(stats.log_prob / 4)).sum(-1) - 0.1 * stats.entropy


labels = fixed(np.int32([[3, -100, 0], [132, 7, 131], [64, 1, -100], [2, 130, 5]]))
layer = normal(4, 3, 16), normal(16, 133, scale=0.25)
teacher_kernel = np.random.default_rng(0).integers(-8, 9, (5, 133)) / 8
case(
    "linear_log_probs",
    jgo.linear_log_probs,
    lambda x, w, y: token_stats(x @ w, y),
    *layer,
    labels,
    batched=(0, 2),
    rounds_inside=True,
)
case(
    "linear_log_probs every option",
    lambda x, w, y, b, t: jgo.linear_log_probs(x, w, y, bias=b, temperature=t, softcap=3.0),
    lambda x, w, y, b, t: token_stats(x @ w + b, y, t, 3.0),
    *layer,
    labels,
    normal(133),
    uniform(low=0.5),
    rounds_inside=True,
    slack=10,
)
case(
    "linear_token_loss",
    lambda *args: jgo.linear_token_loss(policy_loss, *args, reduction="mean")[0],
    lambda x, w, y, a: token_loss(policy_loss, x @ w, y, a, reduction="mean")[0],
    *layer,
    labels,
    normal(4, 3),
    batched=(0, 2, 3),
    rounds_inside=True,
    slack=4,
)
case(
    "linear_cross_entropy with statistics",
    lambda x, w, y, s, z: jgo.linear_cross_entropy(
        x,
        w,
        y,
        reduction="sum",
        label_smoothing=jnp.asarray(s),
        z_loss=jnp.asarray(z),
        return_stats=True,
        logits_dtype=jnp.float64 if x.dtype == np.float64 else jnp.float32,
    ),
    lambda x, w, y, s, z: (
        oracles.cross_entropy(x @ w, y, reduction="sum", label_smoothing=s, z_loss=z),
        token_stats(x @ w, y),
    ),
    *layer,
    labels,
    uniform(),
    uniform(high=0.1),
    rounds_inside=True,
    slack=10,
)


def _teacher(x):
    """A teacher of another width, which finite differences do not move."""
    places = np.arange(5) + np.arange(3)[:, None]
    rows = jnp.broadcast_to(places % 3 - 1, (*x.shape[:-1], 5))
    return rows.astype(x.dtype), jnp.asarray(teacher_kernel, x.dtype)


for beta, reduction in [(0.0, "mean"), (0.25, "none"), (1.0, "sum")]:
    options = dict(beta=beta, reduction=reduction)
    case(
        f"linear_kl_divergence {beta}",
        lambda x, w, weights, t, o=options: jgo.linear_kl_divergence(
            x, w, *_teacher(x), weights=weights, temperature=t, **o
        ),
        lambda x, w, weights, t, o=options: kl_divergence(
            x @ w, jnp.matmul(*_teacher(x)), weights, temperature=t, **o
        ),
        *layer,
        uniform(4, 3),
        uniform(low=0.7, high=2),
        batched=(0, 2) if beta == 0 else None,
        rounds_inside=True,
        slack=10,
    )


# The kernels above have 133 classes, of which these rows take the last two for padding.
REAL = 131
real_labels = fixed(np.int32([[3, -100, 0], [130, 7, 129], [64, 1, -100], [2, 130, 5]]))
SMOOTHED = dict(reduction="mean", label_smoothing=0.1, softcap=3.0)
case(
    "linear_cross_entropy padded",
    lambda x, w, y, b: jgo.linear_cross_entropy(x, w, y, bias=b, num_classes=REAL, **SMOOTHED),
    lambda x, w, y, b: oracles.cross_entropy((x @ w + b)[..., :REAL], y, **SMOOTHED),
    *layer,
    real_labels,
    normal(133),
    batched=with_all_tests(0, 2),
    rounds_inside=True,
    slack=10,
)


def _top_k(rng, _):
    """Five labels for each row, with repeats, an ignored label and an ignored row."""
    top = rng.integers(0, REAL, (4, 3, 5), np.int32)
    top[0, 0], top[0, 1], top[1, 0, 2] = [130, 7, 130, 0, 130], -100, -100
    return top


case(
    "linear_log_probs of a top k, padded",
    lambda x, w, y, t: jgo.linear_log_probs(x, w, y, num_classes=REAL, temperature=t, softcap=3.0),
    lambda x, w, y, t: token_stats((x @ w)[..., :REAL], y, t, 3.0),
    *layer,
    _top_k,
    uniform(low=0.5),
    batched=(0, 2),
    rounds_inside=True,
    slack=10,
)
case(
    "linear_token_loss of a top k",
    lambda *args: jgo.linear_token_loss(top_k_loss, *args, reduction="mean")[0],
    lambda x, w, y, shares: token_loss(top_k_loss, x @ w, y, shares, reduction="mean")[0],
    *layer,
    _top_k,
    uniform(4, 3, 5),
    batched=with_all_tests(0, 2, 3),
    rounds_inside=True,
    slack=10,
)
frozen_kernel = np.random.default_rng(1).integers(-8, 9, (16, 133)) / 16
case(
    "linear_log_probs with a frozen kernel",
    lambda x, y: jgo.linear_log_probs(x, jnp.asarray(frozen_kernel, x.dtype), y).log_prob,
    lambda x, y: token_stats(x @ frozen_kernel, y).log_prob,
    layer[0],
    labels,
    batched=(0, 1),
    rounds_inside=True,
    slack=4,
)


def _ratio(stats):
    return jnp.exp(stats.log_prob / 4)


def _with_aux(x, kernel, labels, advantages, weights):
    def loss(stats, advantage):
        return policy_loss(stats, advantage), {"ratio": _ratio(stats)}

    options = dict(reduction="mean", weights=weights, num_classes=REAL, has_aux=True)
    value, _, aux = jgo.linear_token_loss(loss, x, kernel, labels, advantages, **options)
    return value, aux["ratio"]


def _with_aux_on_all_logits(x, kernel, labels, advantages, weights):
    options = dict(reduction="mean", weights=weights)
    value, stats = token_loss(policy_loss, (x @ kernel)[..., :REAL], labels, advantages, **options)
    return value, jnp.where(labels != -100, _ratio(stats), 0)


case(
    "linear_token_loss every option",
    _with_aux,
    _with_aux_on_all_logits,
    *layer,
    real_labels,
    normal(4, 1),
    uniform(4, 3),
    batched=(0, 2, 3, 4),
    rounds_inside=True,
    slack=10,
)
teacher_bias = np.random.default_rng(2).integers(-8, 9, 132) / 8


def _distilled(x, kernel, bias, temperature):
    rows, wider = _teacher(x)
    return jgo.linear_kl_divergence(
        *(x, kernel, rows, wider[:, :132]),
        reduction="mean",
        bias=bias,
        teacher_bias=jnp.asarray(teacher_bias, x.dtype),
        num_classes=REAL,
        temperature=temperature,
        beta=0.25,
        softcap=3.0,
        teacher_softcap=2.0,
    )


def _distilled_on_all_logits(x, kernel, bias, temperature):
    student = capped(x @ kernel + bias, 3.0)[..., :REAL]
    teacher = capped(jnp.matmul(*_teacher(x))[..., :REAL] + teacher_bias[:REAL], 2.0)
    options = dict(reduction="mean", temperature=temperature, beta=0.25)
    return kl_divergence(student, teacher, jnp.ones(x.shape[:-1]), **options)


case(
    "linear_kl_divergence every option",
    _distilled,
    _distilled_on_all_logits,
    *layer,
    normal(133),
    uniform(low=0.7, high=2),
    batched=with_all_tests(0),
    rounds_inside=True,
    slack=10,
)
