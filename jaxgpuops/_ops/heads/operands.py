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
from jaxgpuops._core.arguments import wide
from jaxgpuops._engines.chunks.operands import dtype_and_bias
from jaxgpuops._ops.heads.losses import Arrays
from jaxgpuops._ops.heads.tokens import TokenStats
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
    dtype, bias = dtype_and_bias(op, kernel, bias, x)
    found = {f"{prefix}x": x.astype(dtype), f"{prefix}kernel": kernel.astype(dtype)}
    return found if prefix else found | {"bias": bias}


def labels(op: str, value: ArrayLike, arrays: Arrays) -> jax.Array:
    """Checks that there is one integer label for each row of `x`, and returns the labels."""
    given, shape = jnp.asarray(value), arrays["x"].shape[:-1]
    if given.shape == (*shape, arrays["kernel"].shape[1]):
        raise ValueError(
            f"{op}: labels has shape {given.shape}, as dense targets do. Pass class numbers of "
            f"shape {shape}. To follow a teacher without holding its logits, call "
            "linear_kl_divergence; for other dense targets, cross_entropy(x @ kernel, targets)."
        )
    arguments.same_shape(op, "labels", given, shape, "one label for each row of x")
    return arguments.as_ids(op, "labels", given)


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
    op: Op, arrays: Arrays, *, tables: tuple[str, ...], reports: bool, **options: Any
) -> tuple[Any, Any]:
    """Calls a head's op, and returns `(loss, TokenStats)`.

    The loss is None if the op has none, and the statistics are None unless it `reports` them.
    """
    names = op.results if reports else ("loss",)
    values = op(
        **arrays | {name: arrays[name].T for name in tables},
        **options,
        tables=tables,
        reports=reports,
        precision=jax.config.jax_default_matmul_precision,
        outputs=names,
    )
    rows = jax.typeof(arrays["x"].max(-1, initial=0))  # only for how it is split
    found = {n: meshes.placed_like(v, rows) if v.ndim else v for n, v in zip(names, values)}
    loss = found.pop("loss", None)
    return loss, TokenStats(**found) if reports else None
