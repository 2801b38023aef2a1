"""The public sequence losses: CTC, its forced alignment, and the transducer (RNN-T)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.chunks.operands import dtype_and_bias
from jaxgpuops._engines.loss_reduction import REDUCTIONS, Reduction
from jaxgpuops._engines.pointwise.activations import activation_named
from jaxgpuops._ops.lattices import passes, transcripts

_STATES = "a row before each label, and one after the last"


def _logits_and_transcripts(
    op: str, logits: ArrayLike, layout: tuple[str, ...], blank: int, *given: Any
) -> dict[str, Any]:
    """Returns an op's arguments, for logits that have the axes `layout` after the batch's."""
    logits = arguments.as_real(op, logits)
    if logits.ndim < len(layout):
        raise ValueError(
            f"{op}: logits has shape {logits.shape}. Pass [*batch, {', '.join(layout)}]."
        )
    classes, shape = logits.shape[-1], logits.shape[: 1 - len(layout)]
    blank = transcripts.blank_index(op, blank, classes)
    checked = transcripts.checked(op, "logits", shape, *given, classes=classes, blank=blank)
    return dict(logits=logits, transcripts=checked, blank=blank)


def _reduced(op: str, losses: jax.Array, reduction: Reduction) -> jax.Array:
    arguments.one_of(op, "reduction", reduction, REDUCTIONS)
    if reduction == "none":
        return losses
    is_mean = reduction == "mean" and 0 not in losses.shape
    return losses.mean() if is_mean else losses.sum()


@public("blank", "reduction", "zero_infinity")
def ctc_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    reduction: Reduction = "none",
    zero_infinity: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """Minus the log-probability of each example's labels under CTC, in at least float32.

    The probability is summed over every path of one class a frame that gives the labels once its
    repeats are merged and its blanks removed. An example with no such path has loss inf and
    gradient 0. A label that is the blank or is out of range, or a length out of range, makes its
    example NaN. Padding may hold anything.

    Args:
      logits: `[*batch, frames, classes]`. They need not be normalised, and -inf bans a class.
      labels: Integers, `[*batch, labels]`.
      logit_lengths: The number of frames in each example, `[*batch]`. By default, all.
      label_lengths: The number of its labels. By default, all.
      blank: The blank's class. -1 is the last.
      reduction: `"none"`, `"sum"`, or `"mean"` over the examples. Unlike PyTorch's mean, it does
        not divide by the numbers of labels.
      zero_infinity: Whether an example with no path has loss 0.

    Example:
      >>> logits = jnp.zeros((1, 2, 2))  # of four paths, "a-", "-a" and "aa" spell "a"
      >>> print(jnp.exp(-jgo.ctc_loss(logits, jnp.array([[1]]))).round(4))
      [0.75]
    """
    op, given = "ctc_loss", (labels, logit_lengths, label_lengths)
    inputs = _logits_and_transcripts(op, logits, ("frames", "classes"), blank, *given)
    losses = passes.ctc_loss(**inputs, implementation=implementation)
    if zero_infinity:
        losses = jnp.where(losses == jnp.inf, 0, losses)
    return _reduced(op, losses, reduction)


@public("blank")
def ctc_align(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The likeliest of the paths that `ctc_loss` sums over, whose arguments it takes.

    Of paths that tie, it takes the one that is furthest along at the last frame where they differ.

    Returns:
      `(tokens, log_prob)`. `tokens` is int32 `[*batch, frames]`: each frame's class, or -1 past
      the example's length. `log_prob` is the path's, and has a gradient. An example with no path
      has -inf, a bad one has NaN, and both have -1 for every token.

    Example:
      >>> logits = jnp.log(jnp.array([[[0.1, 0.8, 0.1], [0.6, 0.3, 0.1], [0.5, 0.1, 0.4]]]))
      >>> tokens, log_prob = jgo.ctc_align(logits, jnp.array([[1, 2]]))
      >>> print(tokens, jnp.exp(log_prob).round(4))
      [[1 0 2]] [0.192]
    """
    op, given = "ctc_align", (labels, logit_lengths, label_lengths)
    inputs = _logits_and_transcripts(op, logits, ("frames", "classes"), blank, *given)
    log_prob, tokens = passes.ctc_align(**inputs, outputs=2, implementation=implementation)
    return tokens, log_prob


@public("blank", "reduction")
def transducer_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    reduction: Reduction = "none",
    implementation: str | None = None,
) -> jax.Array:
    """Minus the log-probability of each example's labels under a transducer, in at least float32.

    A path emits any number of labels at each frame, and then a blank, which takes it to the next
    frame. The other arguments, and examples that are bad or have no path, are as in `ctc_loss`.
    `linear_transducer_loss` gives the same loss without holding the logits.

    Args:
      logits: `[*batch, frames, labels + 1, classes]`, for each frame and each number of labels
        already emitted. They need not be normalised.
      labels: Integers, `[*batch, labels]`.

    Example:
      >>> logits = jnp.zeros((1, 2, 2, 2))  # "a--" and "-a-" each have probability 1/8
      >>> print(jnp.exp(-jgo.transducer_loss(logits, jnp.array([[1]]))).round(4))
      [0.25]
    """
    op, given = "transducer_loss", (labels, logit_lengths, label_lengths)
    inputs = _logits_and_transcripts(op, logits, ("frames", "labels + 1", "classes"), blank, *given)
    shape, states = inputs["logits"].shape, inputs["transcripts"].labels.shape[-1]
    arguments.same_shape(op, "logits", inputs["logits"], (*shape[:-2], states, shape[-1]), _STATES)
    return _reduced(op, passes.transducer_loss(**inputs, implementation=implementation), reduction)


def _layer(
    op: str, encoded: ArrayLike, predicted: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None
) -> dict[str, Any]:
    """Returns a joint network's arrays by name, all but the bias in the dtype of their product."""
    encoded, predicted, kernel = map(jnp.asarray, (encoded, predicted, kernel))
    if encoded.ndim < 2 or kernel.ndim != 2 or encoded.shape[-1] != kernel.shape[0]:
        raise ValueError(
            f"{op}: encoded has shape {encoded.shape} and kernel {kernel.shape}. Pass "
            "[*batch, frames, hidden] and [hidden, classes]."
        )
    dtype, bias = dtype_and_bias(op, kernel, bias, encoded, predicted)
    arrays = dict(encoded=encoded, predicted=predicted, kernel=kernel)
    return {name: array.astype(dtype) for name, array in arrays.items()} | {"bias": bias}


@public("activation", "blank", "reduction")
def linear_transducer_loss(
    encoded: ArrayLike,
    predicted: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    activation: str = "tanh",
    logit_lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    reduction: Reduction = "none",
    implementation: str | None = None,
) -> jax.Array:
    """`transducer_loss` of `activation(encoded[:, :, None] + predicted[:, None]) @ kernel + bias`.

    It holds neither those logits nor their input whole. The loss takes one matrix product, and its
    gradients three more. Padding takes none, and the gradients leave out the cells that are too
    unlikely to change them. The other arguments are those of `transducer_loss`.

    Args:
      encoded: The encoder's output, `[*batch, frames, hidden]`.
      predicted: The prediction network's, `[*batch, labels + 1, hidden]`.
      kernel: `[hidden, classes]`. Beside bfloat16 inputs, pass a float32 kernel as
        `kernel.astype(encoded.dtype)`, or else the products are in float32.
      labels: Integers, `[*batch, labels]`.
      bias: `[classes]`.
      activation: The name of any activation here, or `"exact_gelu"`.

    Example:
      >>> encoded, predicted, kernel = jnp.ones((1, 2, 8)), jnp.ones((1, 2, 8)), jnp.ones((8, 2))
      >>> loss = jgo.linear_transducer_loss(encoded, predicted, kernel, jnp.array([[1]]))
      >>> print(jnp.exp(-loss).round(4))
      [0.25]
    """
    op, given = "linear_transducer_loss", (labels, logit_lengths, label_lengths)
    layer = _layer(op, encoded, predicted, kernel, bias)
    (width, classes), shape = layer["kernel"].shape, layer["encoded"].shape[:-1]
    blank = transcripts.blank_index(op, blank, classes)
    checked = transcripts.checked(op, "encoded", shape, *given, classes=classes, blank=blank)
    arguments.same_shape(
        op, "predicted", layer["predicted"], (*checked.labels.shape, width), _STATES
    )
    losses = passes.linear_transducer_loss(
        **layer,
        transcripts=checked,
        activation=activation_named(op, activation),
        blank=blank,
        precision=jax.config.jax_default_matmul_precision,
        implementation=implementation,
    )
    return _reduced(op, losses, reduction)
