"""Checks the heads' arguments, and calls their ops.

`kernel` is the linear layer's weight matrix, [hidden, classes]. A string `op` is the public
function's name, for error messages.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments, jax_private, meshes
from jaxgpuops._core.arguments import is_float, wide
from jaxgpuops._engines.chunks.operands import dtype_and_bias
from jaxgpuops._engines.segments.jobs import DROPPED, INVALID
from jaxgpuops._ops.heads.losses import Arrays
from jaxgpuops.extend import Op


def tables(**kernels: Any) -> tuple[str, ...]:
    """Returns the names of the kernels that are an embedding table's `.T`.

    The loop over chunks would copy such a kernel, so it gets the table itself.
    """
    return tuple(name for name, kernel in kernels.items() if jax_private.is_transpose(kernel))


def layer(
    op: str, x: ArrayLike, kernel: ArrayLike, bias: ArrayLike | None = None, prefix: str = ""
) -> Arrays:
    """A linear layer's arrays by name, with `x` and `kernel` in the dtype of their product."""
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"{op}: {prefix}x has shape {x.shape} and {prefix}kernel {kernel.shape}. Pass "
            "[*batch, hidden] and [hidden, classes]; for an embedding table, pass table.T."
        )
    dtype, bias = dtype_and_bias(op, kernel, bias, x, name=f"{prefix}bias")
    found = {"x": x.astype(dtype), "kernel": kernel.astype(dtype), "bias": bias}
    return {prefix + name: array for name, array in found.items()}


def label_shape(x: ArrayLike, labels: ArrayLike) -> tuple[int, ...]:
    """Returns `(k,)` if `labels` has k integers for each row of `x`, and otherwise `()`."""
    rows, given = jnp.asarray(x).shape[:-1], jnp.asarray(labels)
    return given.shape[-1:] if given.shape[:-1] == rows and not is_float(given.dtype) else ()


def labels(op: str, value: ArrayLike, arrays: Arrays, may_be_several: bool = False) -> jax.Array:
    """Checks that each row of `x` has one integer label, or several if allowed. Returns them."""
    given, shape = jnp.asarray(value), arrays["x"].shape[:-1]
    are_several = bool(label_shape(arrays["x"], given))
    if may_be_several and are_several:
        return arguments.as_ids(op, "labels", given)
    if given.shape == (*shape, arrays["kernel"].shape[1]):
        raise ValueError(
            f"{op}: labels has shape {given.shape}, as dense targets do. Pass class numbers of "
            f"shape {shape}. To follow a teacher without holding its logits, call "
            "linear_kl_divergence; for other dense targets, cross_entropy(x @ kernel, targets)."
        )
    why = "one label for each row of x"
    if may_be_several:
        why += "; or for k integers in each row, that shape and then k"
    elif are_several:
        why += ". For several in each row, call linear_log_probs or linear_token_loss"
    arguments.same_shape(op, "labels", given, shape, why)
    return arguments.as_ids(op, "labels", given)


def several_labels(
    ids: jax.Array, classes: int, ignore_index: int | None
) -> tuple[jax.Array, jax.Array]:
    """Returns labels of `[*batch, k]` as the ops take them, and one that stands for each row.

    A label that is ignored becomes `DROPPED`, and one out of range `INVALID`. A row is invalid if
    any of its labels is, and dropped if all are.
    """
    marked = jnp.where(arguments.within(ids, classes), ids.astype(jnp.int32), INVALID)
    marked = jnp.where(arguments.equals(ids, ignore_index), DROPPED, marked)
    return marked, jnp.where((marked == INVALID).any(-1), INVALID, marked.max(-1, initial=DROPPED))


def check_extra(op: str, name: str, extra: ArrayLike, labels: ArrayLike) -> None:
    """Raises unless one of a token loss's extras broadcasts to the labels' shape."""
    given, shape = jnp.asarray(extra), jnp.asarray(labels).shape
    remedy = " Axes line up from the right, so give a value of each sequence as value[:, None]."
    try:
        arguments.broadcastable(op, name, given, shape)
    except ValueError as error:
        raise ValueError(f"{error}{remedy * (len(shape) > 1)}") from None


def logits_dtype(op: str, asked: DTypeLike | None, x: jax.Array) -> Any:
    """Returns the logits' dtype: `x`'s by default, or float32 if `asked` for half-precision x."""
    if asked is None:
        return x.dtype
    try:
        is_valid = jnp.dtype(asked) in (x.dtype, wide(x.dtype))
    except TypeError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{op}: logits_dtype={asked!r} does not fit products in {x.dtype}. Pass None or "
            f"{wide(x.dtype)}; for narrower products, cast x and kernel."
        )
    return jnp.dtype(asked)


def known_or_traced(value: Any) -> tuple[Any, jax.Array | None]:
    """Returns an option's (static, traced) parts: `(value, None)`, or `(1.0, array)`."""
    value = arguments.read_variables(value)
    return (1.0, value) if isinstance(value, jax.Array) else (value, None)


def scalar(
    op: str, name: str, value: Any, x: jax.Array, is_valid: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Returns an option as a scalar array in the dtype of the losses; NaN unless it `is_valid`."""
    array = jnp.asarray(value)
    arguments.same_shape(op, name, array, (), "one number for all the rows")
    array = array.astype(wide(x.dtype))
    return jnp.where(is_valid(array), array, jnp.nan)


def check_temperature(op: str, temperature: Any) -> None:
    """Raises unless the temperature is a finite number above 0, or an array (see `scale`)."""
    is_array = hasattr(temperature, "shape") and not isinstance(temperature, numbers.Real)
    if not is_array and not (
        isinstance(temperature, numbers.Real) and 0 < float(temperature) < math.inf
    ):
        raise ValueError(f"{op}: temperature={temperature!r} is not valid. Pass a number > 0.")


def scale(op: str, temperature: Any, x: jax.Array) -> jax.Array:
    """Returns `1 / temperature` as a scalar array; NaN unless the temperature is above 0."""
    return 1 / scalar(op, "temperature", temperature, x, lambda value: value > 0)


def call(
    op: Op, arrays: Arrays, names: tuple[str, ...], *, tables: tuple[str, ...], **options: Any
) -> Arrays:
    """Calls a head's op, and returns the results `names` by name, split as the rows of `x` are."""
    options.setdefault("logits_dtype", wide(arrays["x"].dtype))
    values = op(
        **arrays | {name: arrays[name].T for name in tables},
        **options,
        tables=tables,
        precision=jax.config.jax_default_matmul_precision,
        outputs=names,
    )
    rows = jax.typeof(arrays["x"].max(-1, initial=0))  # only for how it is split
    return {n: meshes.placed_like(v, rows) if v.ndim else v for n, v in zip(names, values)}
