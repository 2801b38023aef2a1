"""The public heads: losses fused with the linear layer before them. None holds all the logits.

Each takes hidden states `x` and the layer's weight matrix `kernel`. `calls.py` checks the arguments
and calls an op of `passes.py`, which computes `x @ kernel` a chunk of rows at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._engines.loss_reduction import Reduction
from jaxgpuops._ops.heads import calls, operands
from jaxgpuops._ops.heads.tokens import TokenLoss, TokenStats


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction,
    bias: ArrayLike | None = None,
    num_classes: int | None = None,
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

    The loss, its gradients and the statistics take three matrix products, or four with
    `reduction="none"`. If `kernel` and `bias` are frozen, either takes two. Rows with an ignored
    label or a weight of 0 take none. The other options are those of `cross_entropy`;
    `label_smoothing` and `z_loss` may be traced.

    Args:
      x: `[*batch, hidden]`.
      kernel: `[hidden, classes]`. A tied embedding table's `.T` costs no copy under jit. Beside
        bfloat16 `x`, pass a float32 kernel as `kernel.astype(x.dtype)`, or else the products are
        in float32.
      labels: Integers, `[*batch]`.
      reduction: `"none"`, `"sum"` or `"mean"`.
      bias: `[classes]`.
      num_classes: The size of the vocabulary, if `kernel` and `bias` are padded beyond it. The
        classes from there on count for nothing, whatever they hold, and their gradient is 0.
        `class_weights` may have that padding or not.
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
    return calls.cross_entropy(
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
        num_classes=num_classes,
        ignore_index=ignore_index,
        label_smoothing=known_smoothing,
        z_loss=known_z_loss,
        softcap=softcap,
        return_stats=return_stats,
        logits_dtype=logits_dtype,
        tables=operands.tables(kernel=kernel),
        implementation=implementation,
    )


def linear_log_probs(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    implementation: str | None = None,
) -> TokenStats:
    """The statistics of `softcap(x @ kernel + bias) / temperature`, whose logits are in float32.

    They take one matrix product, and their gradients three more. With a frozen kernel the gradients
    take two more, or only one if `log_prob` alone has a gradient, and each row one label. Use it to
    score tokens, and for a loss of whole sequences such as DPO; a loss of single tokens is faster
    in `linear_token_loss`. The other arguments are those of `linear_cross_entropy`.

    Args:
      labels: Integers, `[*batch]`. Or `[*batch, k]`, such as a teacher's stored top k, and then
        `log_prob` has that shape too. A row may repeat a label. An ignored label has a `log_prob`
        of 0, and a row is ignored if all its labels are.
      temperature: A number above 0. It may be traced.

    Example:
      >>> stats = jgo.linear_log_probs(jnp.eye(2), jnp.zeros((2, 4)), jnp.array([3, -100]))
      >>> print(jnp.exp(stats.log_prob), jnp.exp(stats.entropy).round())
      [0.25 1.  ] [4. 1.]
      >>> x, kernel = jnp.ones((1, 1)), jnp.log(jnp.array([[1.0, 2.0, 5.0, 100.0]]))
      >>> stats = jgo.linear_log_probs(x, kernel, jnp.array([[2, 1]]), num_classes=3)
      >>> print(jnp.exp(stats.log_prob).round(3))
      [[0.625 0.25 ]]
    """
    op = "linear_log_probs"
    operands.check_temperature(op, temperature)
    return calls.of_tokens(
        op=op,
        x=x,
        kernel=kernel,
        bias=bias,
        labels=labels,
        temperature=temperature,
        num_classes=num_classes,
        ignore_index=ignore_index,
        softcap=softcap,
        tables=operands.tables(kernel=kernel),
        implementation=implementation,
    )


def linear_token_loss(
    loss: Callable[..., Any],
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *extras: ArrayLike,
    reduction: Reduction,
    bias: ArrayLike | None = None,
    num_classes: int | None = None,
    ignore_index: int | None = -100,
    weights: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    softcap: float | None = None,
    has_aux: bool = False,
    implementation: str | None = None,
) -> tuple[Any, ...]:
    """`loss(stats, *extras)` over the tokens, and the `stats` of `linear_log_probs`.

    The loss runs while each chunk's logits are at hand, so GRPO, an entropy bonus or a focal loss
    takes three matrix products with its gradients, or four with `reduction="none"`. With a frozen
    kernel, either takes two. The other arguments are those of `linear_log_probs`.

    Args:
      loss: A jnp function of one token: it gets scalars, and returns one. It may close over arrays
        that all tokens share. Those and the extras have gradients. It is traced in every call,
        so it may be any callable, such as a module with parameters.
      labels: Integers, `[*batch]` or `[*batch, k]`. With k of them, such as a teacher's stored
        top k, `loss` gets `stats.log_prob` and each extra as a vector of k.
      *extras: Arrays that broadcast to the labels' shape, such as advantages, old
        log-probabilities or PRNG keys.
      reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight of the rows that
        are not ignored.
      weights: A factor for each token's loss, which broadcasts to `[*batch]`. A row of weight 0
        counts as ignored.
      has_aux: Whether `loss` returns a pair: the loss, and any pytree of arrays. The call then
        returns `(loss, stats, aux)`, where each array of `aux` has the axes `*batch` first, is not
        weighted, and is 0 in an ignored row. Its gradients cost what those of `stats` do.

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
    label_shape = operands.label_shape(x, labels)
    option, own = TokenLoss.of(op, loss, (x, kernel, bias), extras, label_shape, has_aux)
    for i, extra in enumerate(extras):
        operands.check_extra(op, f"extras[{i}]", extra, labels)
    value, stats, aux = calls.of_tokens(
        op=op,
        x=x,
        kernel=kernel,
        bias=bias,
        labels=labels,
        temperature=temperature,
        num_classes=num_classes,
        ignore_index=ignore_index,
        softcap=softcap,
        tables=operands.tables(kernel=kernel),
        implementation=implementation,
        reduction=reduction,
        weights=weights,
        loss=option,
        own=own,
    )
    return (value, stats, aux) if has_aux else (value, stats)


def linear_kl_divergence(
    x: ArrayLike,
    kernel: ArrayLike,
    teacher_x: ArrayLike,
    teacher_kernel: ArrayLike,
    *,
    reduction: Reduction,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    num_classes: int | None = None,
    weights: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    beta: float = 0.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """How far `softmax(softcap(x @ kernel + bias) / temperature)` lies from a teacher's.

    At `beta=0` it is KL(teacher ‖ student), and at 1 KL(student ‖ teacher). Between them it is
    `beta * KL(teacher ‖ m) + (1 - beta) * KL(student ‖ m)`, where
    `m = beta * teacher + (1 - beta) * student`. There is no factor of `temperature**2`. The logits
    are in float32. With its gradients it takes four matrix products, of which a row of weight 0
    takes none. To distil from a teacher's stored top k, call `linear_token_loss`.

    Args:
      x: `[*batch, hidden]`.
      kernel: `[hidden, classes]`.
      teacher_x: `[*batch, teacher_hidden]`. The teacher is a constant.
      teacher_kernel: `[teacher_hidden, classes]`.
      reduction: `"none"`, `"sum"`, or `"mean"`, which divides by the total weight.
      bias: `[classes]`.
      teacher_bias: One value for each class of `teacher_kernel`.
      num_classes: The size of the vocabulary. The classes from there on count for nothing, and
        the two kernels may have different numbers of them.
      weights: One factor for each row, such as a mask.
      temperature: A number above 0, for both models. It may be traced.
      softcap: Caps the student's logits as `softcap * tanh(logits / softcap)`, as Gemma does.
      teacher_softcap: The same for the teacher's. Neither cap applies to the other model.

    Example:
      >>> x, teacher = jnp.ones((1, 1)), jnp.log(jnp.array([[1.0, 3.0]]))
      >>> print(f"{jgo.linear_kl_divergence(x, 0 * teacher, x, teacher, reduction='sum'):.4f}")
      0.1308
    """
    op = "linear_kl_divergence"
    operands.check_temperature(op, temperature)
    return calls.kl_divergence(
        op=op,
        student=(x, kernel, bias),
        teacher=(teacher_x, teacher_kernel, teacher_bias),
        weights=weights,
        temperature=temperature,
        reduction=reduction,
        num_classes=num_classes,
        beta=beta,
        softcap=softcap,
        teacher_softcap=teacher_softcap,
        tables=operands.tables(kernel=kernel, teacher_kernel=teacher_kernel),
        implementation=implementation,
    )
