"""The public heads: losses fused with the linear layer before them. None holds all the logits.

Each takes hidden states `x` and the layer's weight matrix `kernel`, checks its arguments, and calls
an op of `passes.py`, which computes `x @ kernel` a chunk of rows at a time.
"""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public, wide
from jaxgpuops._engines.cross_entropy import example_weights
from jaxgpuops._engines.loss_reduction import Reduction
from jaxgpuops._ops.heads import operands, passes
from jaxgpuops._ops.heads.formulas import HeadOptions
from jaxgpuops._ops.heads.losses import Arrays
from jaxgpuops._ops.heads.tokens import TokenLoss, TokenStats

_STATIC = ("op", "reduction", "ignore_index", "softcap", "tables")


@public(*_STATIC, "label_smoothing", "z_loss", "return_stats", "logits_dtype")
def _cross_entropy(
    *,
    op: str,
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    labels: ArrayLike,
    weights: ArrayLike | None,
    class_weights: ArrayLike | None,
    traced_smoothing: jax.Array | None,
    traced_z_loss: jax.Array | None,
    reduction: Reduction,
    ignore_index: int | None,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    return_stats: bool,
    logits_dtype: DTypeLike | None,
    tables: tuple[str, ...],
    implementation: str | None,
) -> Any:
    arrays = operands.layer(op, x, kernel, bias)
    ids, hidden = operands.labels(op, labels, arrays), arrays["x"]
    options = example_weights.options(
        op, arrays["kernel"].shape[1], label_smoothing, z_loss, softcap
    )
    if traced_smoothing is not None:
        traced_smoothing = operands.scalar(
            op, "label_smoothing", traced_smoothing, hidden, lambda v: (v >= 0) & (v <= 1)
        )
    if traced_z_loss is not None:
        traced_z_loss = operands.scalar(op, "z_loss", traced_z_loss, hidden, lambda v: v >= 0)
    weighed = example_weights.weigh(
        op,
        ids.shape,
        wide(hidden.dtype),
        labels=ids,
        loss=options,
        reduction=reduction,
        ignore_index=ignore_index,
        weights=weights,
        class_weights=class_weights,
        implementation=implementation,
        traced_smoothing=traced_smoothing,
    )
    loss, stats = operands.call(
        passes.cross_entropy,
        arrays | weighed.arrays | {"z_loss": traced_z_loss},
        options=options,
        reduces=reduction != "none",
        reports=return_stats,
        logits_dtype=operands.logits_dtype(op, logits_dtype, hidden),
        tables=tables,
        implementation=implementation,
    )
    return (loss, stats) if return_stats else loss


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    class_weights: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: float | None = None,
    return_stats: bool = False,
    logits_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> Any:
    """`cross_entropy(x @ kernel + bias, labels)`, without ever holding all the logits.

    The loss, its gradients and the statistics take three matrix products, or two if `kernel` is
    frozen. `reduction="none"` takes one more. Rows with an ignored label or a weight of 0 take
    none. The other options are those of `cross_entropy`; `label_smoothing` and `z_loss` may be
    traced.

    Args:
      x: `[*batch, hidden]`.
      kernel: `[hidden, classes]`. A tied embedding table's `.T` costs no copy under jit. Beside
        bfloat16 `x`, pass a float32 kernel as `kernel.astype(x.dtype)`, or else the products are
        in float32.
      labels: Integers, `[*batch]`.
      reduction: `"none"`, `"sum"` or `"mean"`.
      bias: `[classes]`.
      return_stats: Whether to return `(loss, TokenStats)`. A row of weight 0 counts as ignored
        there. A gradient through the statistics takes three more products.
      logits_dtype: `jnp.float32` keeps the logits of half-precision inputs from being rounded.

    Example:
      >>> x, kernel, labels = jnp.eye(3), jnp.eye(3, 4), jnp.array([0, 2, -100])
      >>> loss, stats = jgo.linear_cross_entropy(
      ...     x, kernel, labels, reduction="mean", return_stats=True
      ... )
      >>> print(f"{loss:.4f}", stats.prediction)
      1.2437 [ 0  1 -1]
    """
    known_smoothing, traced_smoothing = operands.known_or_traced(label_smoothing)
    known_z_loss, traced_z_loss = operands.known_or_traced(z_loss)
    return _cross_entropy(
        op="linear_cross_entropy",
        x=x,
        kernel=kernel,
        bias=bias,
        labels=labels,
        weights=weights,
        class_weights=class_weights,
        traced_smoothing=traced_smoothing,
        traced_z_loss=traced_z_loss,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=known_smoothing,
        z_loss=known_z_loss,
        softcap=softcap,
        return_stats=return_stats,
        logits_dtype=logits_dtype,
        tables=operands.tables(kernel=kernel),
        implementation=implementation,
    )


@public(*_STATIC, "loss")
def _of_tokens(
    *,
    op: str,
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    labels: ArrayLike,
    temperature: ArrayLike,
    ignore_index: int | None,
    softcap: float | None,
    tables: tuple[str, ...],
    implementation: str | None,
    reduction: Reduction = "none",
    loss: TokenLoss | None = None,
    own: Arrays | None = None,
) -> tuple[Any, TokenStats]:
    """Serves `linear_log_probs`, and with a `loss` and its `own` arrays `linear_token_loss`."""
    arrays = operands.layer(op, x, kernel, bias)
    ids, hidden = operands.labels(op, labels, arrays), arrays["x"]
    checked = example_weights.options(op, arrays["kernel"].shape[1], 0, 0, softcap)
    weighed = example_weights.weigh(
        op,
        ids.shape,
        wide(hidden.dtype),
        labels=ids,
        loss=checked,
        reduction=reduction,
        ignore_index=ignore_index,
        weights=None,
        class_weights=None,
        implementation=implementation,
    )
    scale = operands.scale(op, temperature, hidden)
    arrays |= dict(labels=weighed.labels, factors=weighed.factors, scale=scale) | (own or {})
    return operands.call(
        passes.token_loss if loss else passes.log_probs,
        arrays,
        loss=loss,
        options=HeadOptions(softcap=checked.softcap),
        reduces=reduction != "none",
        reports=True,
        logits_dtype=wide(hidden.dtype),
        tables=tables,
        implementation=implementation,
    )


def linear_log_probs(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    implementation: str | None = None,
) -> TokenStats:
    """The statistics of `softcap(x @ kernel + bias) / temperature`, whose logits are in float32.

    They take one matrix product, and their gradients three more. Use it to score tokens, and for a
    loss of whole sequences such as DPO; a loss of single tokens is faster in `linear_token_loss`.
    The other arguments are those of `linear_cross_entropy`.

    Args:
      temperature: A number above 0. It may be traced.

    Example:
      >>> stats = jgo.linear_log_probs(jnp.eye(2), jnp.zeros((2, 4)), jnp.array([3, -100]))
      >>> print(jnp.exp(stats.log_prob), jnp.exp(stats.entropy).round())
      [0.25 1.  ] [4. 1.]
    """
    op = "linear_log_probs"
    operands.check_temperature(op, temperature)
    _, stats = _of_tokens(
        op=op,
        x=x,
        kernel=kernel,
        bias=bias,
        labels=labels,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        tables=operands.tables(kernel=kernel),
        implementation=implementation,
    )
    return stats


def linear_token_loss(
    loss: Callable[..., jax.Array],
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *extras: ArrayLike,
    reduction: Reduction,
    bias: ArrayLike | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, TokenStats]:
    """`loss(stats, *extras)` over the tokens, and the `stats` of `linear_log_probs`.

    The loss runs while each chunk's logits are at hand, so GRPO, an entropy bonus or a focal loss
    takes three matrix products with its gradients. `reduction="none"` takes one more. The other
    arguments are those of `linear_log_probs`.

    Args:
      loss: A jnp function of one token: it gets scalars, and returns one. It may close over arrays
        that all tokens share. Those and the extras have gradients. It is traced in every call,
        so it may be any callable, such as a module with parameters.
      *extras: Arrays of the labels' shape, such as advantages, old log-probabilities or PRNG keys.
      reduction: `"none"`, `"sum"`, or `"mean"` over the rows that are not ignored.

    Example:
      >>> def reinforce(stats, advantage):
      ...     return -advantage * stats.log_prob - 0.01 * stats.entropy
      >>> x, kernel, labels = jnp.eye(2), jnp.zeros((2, 4)), jnp.array([3, -100])
      >>> total, _ = jgo.linear_token_loss(
      ...     reinforce, x, kernel, labels, jnp.array([2.0, 5.0]), reduction="mean"
      ... )
      >>> print(f"{total:.4f}")
      2.7587
    """
    op = "linear_token_loss"
    operands.check_temperature(op, temperature)
    option, own = TokenLoss.of(op, loss, (x, kernel, bias), extras)
    for i, extra in enumerate(map(jnp.asarray, extras)):
        why = "one value for each label"
        arguments.same_shape(op, f"extras[{i}]", extra, jnp.asarray(labels).shape, why)
    return _of_tokens(
        op=op,
        x=x,
        kernel=kernel,
        bias=bias,
        labels=labels,
        temperature=temperature,
        ignore_index=ignore_index,
        softcap=softcap,
        tables=operands.tables(kernel=kernel),
        implementation=implementation,
        reduction=reduction,
        loss=option,
        own=own,
    )


@public("op", "reduction", "beta", "tables")
def _kl_divergence(
    *,
    op: str,
    student: tuple[ArrayLike, ArrayLike],
    teacher: tuple[ArrayLike, ArrayLike],
    weights: ArrayLike | None,
    temperature: ArrayLike,
    reduction: Reduction,
    beta: float,
    tables: tuple[str, ...],
    implementation: str | None,
) -> jax.Array:
    if not isinstance(beta, numbers.Real) or not 0 <= beta <= 1:
        raise ValueError(f"{op}: beta={beta!r} is not valid. Pass a number from 0 to 1.")
    arrays = operands.layer(op, *student)
    del arrays["bias"]
    arrays |= lax.stop_gradient(operands.layer(op, *teacher, prefix="teacher_"))
    x, classes = arrays["x"], arrays["kernel"].shape[1]
    hidden = arrays["teacher_x"].shape[-1]
    for name, shape, why in (
        ("teacher_x", (*x.shape[:-1], hidden), "one row for each row of x"),
        ("teacher_kernel", (hidden, classes), "the student's classes"),
    ):
        arguments.same_shape(op, name, arrays[name], shape, why)
    weighed = example_weights.weigh(
        op,
        x.shape[:-1],
        wide(x.dtype),
        labels=None,
        loss=example_weights.options(op, classes, 0, 0, None),
        reduction=reduction,
        ignore_index=None,
        weights=weights,
        class_weights=None,
        implementation=implementation,
    )
    loss, _ = operands.call(
        passes.kl_divergence,
        arrays | dict(factors=weighed.factors, scale=operands.scale(op, temperature, x)),
        options=HeadOptions(beta=float(beta)),
        reduces=reduction != "none",
        reports=False,
        logits_dtype=wide(x.dtype),
        tables=tables,
        implementation=implementation,
    )
    return loss


def linear_kl_divergence(
    x: ArrayLike,
    kernel: ArrayLike,
    teacher_x: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    reduction: Reduction,
    weights: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    beta: float = 0.0,
    implementation: str | None = None,
) -> jax.Array:
    """How far `softmax(x @ kernel / temperature)` lies from a teacher's, for distillation.

    At `beta=0` it is KL(teacher ‖ student), and at 1 KL(student ‖ teacher). Between them it is
    `beta * KL(teacher ‖ m) + (1 - beta) * KL(student ‖ m)`, where
    `m = beta * teacher + (1 - beta) * student`. There is no factor of `temperature**2`. The logits
    are in float32. With its gradients it takes four matrix products, of which a
    row of weight 0 takes none.

    Args:
      x: `[*batch, hidden]`.
      kernel: `[hidden, classes]`.
      teacher_x: `[*batch, teacher_hidden]`. The teacher is a constant.
      teacher_kernel: `[teacher_hidden, classes]`.
      reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight.
      weights: One factor for each row, such as a mask.
      temperature: A number above 0, for both models. It may be traced.

    Example:
      >>> x, teacher = jnp.ones((1, 1)), jnp.log(jnp.array([[1.0, 3.0]]))
      >>> print(f"{jgo.linear_kl_divergence(x, 0 * teacher, x, teacher, reduction='sum'):.4f}")
      0.1308
    """
    op = "linear_kl_divergence"
    operands.check_temperature(op, temperature)
    return _kl_divergence(
        op=op,
        student=(x, kernel),
        teacher=(teacher_x, teacher_kernel),
        weights=weights,
        temperature=temperature,
        reduction=reduction,
        beta=beta,
        tables=operands.tables(kernel=kernel, teacher_kernel=teacher_kernel),
        implementation=implementation,
    )
