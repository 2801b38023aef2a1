"""The jitted half of each public head: it checks the arguments, weighs the rows, and calls an op.

`functions.py` has the other half, which must see the caller's own objects: whether the kernel is a
table's `.T`, and the loss to trace. A string `op` is the public function's name, for errors.
"""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public, wide
from jaxgpuops._engines.cross_entropy import example_weights
from jaxgpuops._engines.loss_reduction import Reduction
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._ops.heads import operands, padding, passes, routing
from jaxgpuops._ops.heads.formulas import HeadOptions
from jaxgpuops._ops.heads.losses import Arrays
from jaxgpuops._ops.heads.routing import LOG_PROB_ALONE
from jaxgpuops._ops.heads.tokens import TokenLoss, TokenStats

type Layer = tuple[ArrayLike, ArrayLike, ArrayLike | None]  # x, kernel and bias

_STATIC = ("op", "num_classes", "softcap", "tables")
_STATS = TokenStats._fields


def _weigh(op: str, x: jax.Array, *others: Any, **named: Any) -> example_weights.ExampleWeights:
    """Calls `example_weights.weigh` with one example for each row of `x`."""
    return example_weights.weigh(op, x.shape[:-1], wide(x.dtype), *others, **named)


@public(
    *_STATIC,
    "reduction",
    "ignore_index",
    "label_smoothing",
    "z_loss",
    "return_stats",
    "logits_dtype",
)
def cross_entropy(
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
    num_classes: int | None,
    ignore_index: int | None,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    return_stats: bool,
    logits_dtype: DTypeLike | None,
    tables: tuple[str, ...],
    implementation: str | None,
) -> Any:
    """Serves `linear_cross_entropy`."""
    arrays = operands.layer(op, x, kernel, bias)
    ids, hidden = operands.labels(op, labels, arrays), arrays["x"]
    classes = padding.Classes.of(op, num_classes, arrays)
    options = example_weights.options(op, classes.real, label_smoothing, z_loss, softcap)
    if traced_smoothing is not None:
        traced_smoothing = operands.scalar(
            op, "label_smoothing", traced_smoothing, hidden, lambda v: (v >= 0) & (v <= 1)
        )
    if traced_z_loss is not None:
        traced_z_loss = operands.scalar(op, "z_loss", traced_z_loss, hidden, lambda v: v >= 0)
    weighed = _weigh(
        op,
        hidden,
        options,
        reduction,
        weights,
        labels=ids,
        ignore_index=ignore_index,
        class_weights=classes.without_padding(class_weights),
        implementation=implementation,
        traced_smoothing=traced_smoothing,
    )
    weighed = weighed._replace(class_weights=classes.with_padding(weighed.class_weights))
    found = operands.call(
        passes.cross_entropy,
        arrays | weighed.arrays | {"z_loss": traced_z_loss},
        ("loss", *_STATS * return_stats),
        options=options,
        num_classes=classes.option,
        reduces=reduction != "none",
        logits_dtype=operands.logits_dtype(op, logits_dtype, hidden),
        tables=tables,
        implementation=implementation,
    )
    loss = found.pop("loss")
    return (loss, TokenStats(**found)) if return_stats else loss


@public(*_STATIC, "ignore_index", "reduction", "loss")
def of_tokens(
    *,
    op: str,
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    labels: ArrayLike,
    temperature: ArrayLike,
    num_classes: int | None,
    ignore_index: int | None,
    softcap: float | None,
    tables: tuple[str, ...],
    implementation: str | None,
    reduction: Reduction = "none",
    weights: ArrayLike | None = None,
    loss: TokenLoss | None = None,
    own: Arrays | None = None,
) -> Any:
    """Serves `linear_log_probs`, and with a `loss` and its `own` arrays `linear_token_loss`.

    Returns the statistics, or for a loss `(loss, statistics, aux)`.
    """
    arrays = operands.layer(op, x, kernel, bias)
    ids, hidden = operands.labels(op, labels, arrays, may_be_several=True), arrays["x"]
    classes = padding.Classes.of(op, num_classes, arrays)
    of_rows, several = ids, ids.ndim == hidden.ndim
    if several:
        ids, of_rows = operands.several_labels(ids, classes.real, ignore_index)
        ignore_index = DROPPED
    checked = example_weights.options(op, classes.real, 0, 0, softcap)
    weighed = _weigh(
        op, hidden, checked, reduction, weights, labels=of_rows, ignore_index=ignore_index
    )
    scale = operands.scale(op, temperature, hidden)
    arrays |= dict(labels=ids if several else weighed.labels, factors=weighed.factors, scale=scale)
    options: Arrays = dict(
        options=HeadOptions(checked.softcap),
        num_classes=classes.option,
        several=several,
        reduces=reduction != "none",
        tables=tables,
        implementation=implementation,
    )
    if loss is None:
        return _log_probs(arrays, options)
    own = own or {}
    own |= {name: jnp.broadcast_to(own[name], ids.shape) for name in loss.extras}
    found = operands.call(passes.token_loss, arrays | own, ("loss", *_STATS), loss=loss, **options)
    value = found.pop("loss")
    return value, TokenStats(**found), loss.aux_of(found | own, weighed.factors != 0)


def _log_probs(arrays: Arrays, options: Arrays) -> TokenStats:
    """Calls the op of `linear_log_probs`. `routing.py` says why it may return `log_prob` twice."""
    if options["several"]:
        return TokenStats(**operands.call(passes.log_probs, arrays, _STATS, **options))
    found = operands.call(passes.log_probs, arrays, (LOG_PROB_ALONE, *_STATS), **options)
    *differentiable, prediction = found.values()
    return TokenStats._make([*routing.joined(*differentiable), prediction])


@public(*_STATIC, "reduction", "beta", "teacher_softcap")
def kl_divergence(
    *,
    op: str,
    student: Layer,
    teacher: Layer,
    weights: ArrayLike | None,
    temperature: ArrayLike,
    reduction: Reduction,
    num_classes: int | None,
    beta: float,
    softcap: float | None,
    teacher_softcap: float | None,
    tables: tuple[str, ...],
    implementation: str | None,
) -> jax.Array:
    """Serves `linear_kl_divergence`."""
    if not isinstance(beta, numbers.Real) or not 0 <= beta <= 1:
        raise ValueError(f"{op}: beta={beta!r} is not valid. Pass a number from 0 to 1.")
    arrays = operands.layer(op, *student)
    arrays |= lax.stop_gradient(operands.layer(op, *teacher, prefix="teacher_"))
    x, teacher_x = arrays["x"], arrays["teacher_x"]
    shape = (*x.shape[:-1], teacher_x.shape[-1])
    arguments.same_shape(op, "teacher_x", teacher_x, shape, "one row for each row of x")
    classes = padding.Classes.of(op, num_classes, arrays)
    arrays["teacher_kernel"] = classes.with_padding(arrays["teacher_kernel"])
    if (teacher_bias := arrays["teacher_bias"]) is not None:
        arrays["teacher_bias"] = classes.with_padding(teacher_bias.astype(wide(x.dtype)))
    checked = example_weights.options(op, classes.real, 0, 0, softcap)
    teacher_softcap = example_weights.checked_softcap(op, "teacher_softcap", teacher_softcap)
    weighed = _weigh(op, x, checked, reduction, weights)
    return operands.call(
        passes.kl_divergence,
        arrays | dict(factors=weighed.factors, scale=operands.scale(op, temperature, x)),
        ("loss",),
        options=HeadOptions(checked.softcap, float(beta), teacher_softcap),
        num_classes=classes.option,
        reduces=reduction != "none",
        tables=tables,
        implementation=implementation,
    )["loss"]
