"""The public functions of `jaxgpuops.primitives`, and the checks of their arguments.

They mirror JAX's arithmetic, `sum`, changes of shape, array creation and `matmul`.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import arguments, table
from jaxgpuops._core.arguments import public, weak_like, wide
from jaxgpuops._engines.pointwise.op import Pointwise
from jaxgpuops._ops.primitives import passes
from jaxgpuops._triton.tiling import cdiv

type Shape = int | Sequence[int]

# Arithmetic

_KEEP_INTEGERS = ("abs", "add", "multiply", "negative", "sign", "square", "subtract")


def _apply(op: Pointwise, *, implementation: str | None, **values: ArrayLike) -> jax.Array:
    """Promotes the operands as jnp does, and calls an arithmetic op."""
    dtype = arguments.promoted(op.name, *values.values(), integers=op.name in _KEEP_INTEGERS)
    operands = {name: jnp.asarray(value) for name, value in values.items()}
    if dtype == jnp.bool_:  # jnp's own rules say which ops take booleans, and what they return
        assert op.formula is not None
        result = jax.eval_shape(op.formula.function, *operands.values())
        return op(operands, dtype=jnp.uint8, implementation=implementation).astype(result.dtype)
    for name, operand in operands.items():
        # As in jnp, a Python scalar or an integer is rounded to the result's dtype first.
        if operand.weak_type or not arguments.is_float(operand.dtype):
            operands[name] = operand.astype(dtype)
    return weak_like(op(operands, dtype=dtype, implementation=implementation), *values.values())


@public()
def abs(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`|x|`. The slope at 0 is 1, as in jnp."""
    return _apply(passes.abs, x=x, implementation=implementation)


@public()
def add(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x + y`. A broadcast operand is read in place, and its gradient is summed.

    Example:
      >>> print(jax.grad(lambda y: jgo.primitives.add(jnp.ones((3, 2)), y).sum())(jnp.ones(2)))
      [3. 3.]
    """
    return _apply(passes.add, x=x, y=y, implementation=implementation)


@public()
def cos(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`cos(x)`."""
    return _apply(passes.cos, x=x, implementation=implementation)


@public()
def divide(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x / y`, which is a float for integers too."""
    return _apply(passes.divide, x=x, y=y, implementation=implementation)


@public()
def exp(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`exp(x)`."""
    return _apply(passes.exp, x=x, implementation=implementation)


@public()
def multiply(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x * y`."""
    return _apply(passes.multiply, x=x, y=y, implementation=implementation)


@public()
def negative(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`-x`."""
    return _apply(passes.negative, x=x, implementation=implementation)


@public()
def rsqrt(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`1 / sqrt(x)`."""
    return _apply(passes.rsqrt, x=x, implementation=implementation)


@public()
def sign(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """-1, 0 or 1 by the sign of `x`; NaN for NaN."""
    return _apply(passes.sign, x=x, implementation=implementation)


@public()
def sin(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`sin(x)`."""
    return _apply(passes.sin, x=x, implementation=implementation)


@public()
def sqrt(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`sqrt(x)`."""
    return _apply(passes.sqrt, x=x, implementation=implementation)


@public()
def square(x: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x * x`."""
    return _apply(passes.square, x=x, implementation=implementation)


@public()
def subtract(x: ArrayLike, y: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """`x - y`."""
    return _apply(passes.subtract, x=x, y=y, implementation=implementation)


# Shapes


def _as_shape(op: str, shape: Any, least: int = 0) -> tuple[int, ...]:
    def as_size(size: Any) -> Any:
        if jax.export.is_symbolic_dim(size):
            return size
        if hasattr(size, "__index__") and size >= least:
            return operator.index(size)
        raise ValueError(
            f"{op}: shape={shape!r} is not valid. Pass integers that are not negative."
        )

    return tuple(map(as_size, shape if isinstance(shape, tuple) else (shape,)))


def _repeated(
    op: Pointwise, x: jax.Array, shape: Shape, *, name: str, implementation: str | None
) -> jax.Array:
    """Broadcasts `x` to `shape` with `op`. Error messages call `x` by `name`."""
    shape = _as_shape(op.name, shape)
    arguments.broadcastable(op.name, name, x, shape)
    dtype = arguments.promoted(op.name, x, integers=True)
    if x.shape == shape:  # nothing is repeated, so nothing needs a copy
        return x
    stored = jnp.uint8 if dtype == jnp.bool_ else dtype
    operands = {"x": x, "template": jnp.zeros(shape, jnp.int8)}
    return weak_like(op(operands, dtype=stored, implementation=implementation).astype(dtype), x)


@public("shape")
def broadcast_to(array: ArrayLike, shape: Shape, *, implementation: str | None = None) -> jax.Array:
    """`array`, repeated to fill `shape`."""
    x = jnp.asarray(array)
    return _repeated(passes.broadcast_to, x, shape, name="array", implementation=implementation)


@public("shape", "dtype")
def full(
    shape: Shape,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """An array of `shape` that holds `fill_value`, which may be traced and has a gradient."""
    x = jnp.asarray(fill_value, dtype)
    return _repeated(passes.full, x, shape, name="fill_value", implementation=implementation)


@public("axis", "dtype", "keepdims")
def sum(
    a: ArrayLike,
    axis: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """The sum over any axes, added in float32 or wider and in a fixed order.

    Example:
      >>> print(jgo.primitives.sum(jnp.ones((1024, 2), jnp.bfloat16), axis=0))
      [1024 1024]
    """
    a = jnp.asarray(a)
    axes = arguments.as_axes("sum", axis, a.ndim)
    result = jax.eval_shape(lambda: jnp.sum(jnp.zeros((), a.dtype), dtype=dtype))
    for checked in (a, result):
        arguments.promoted("sum", checked, integers=True)
    total = passes.sum({"x": a}, dtype=result.dtype, summed=axes, implementation=implementation)
    return jnp.expand_dims(total, axes) if keepdims else total


@public("axes")
def transpose(
    a: ArrayLike, axes: Sequence[int] | None = None, *, implementation: str | None = None
) -> jax.Array:
    """`a` with its axes in the order `axes`; by default, reversed."""
    a = jnp.asarray(a)
    arguments.promoted("transpose", a, integers=True)
    axes = tuple(reversed(range(a.ndim))) if axes is None else tuple(axes)
    if len(arguments.as_axes("transpose", axes, a.ndim)) != a.ndim:
        raise ValueError(f"transpose: axes={axes} leaves some out. Name each of the {a.ndim} axes.")
    order = tuple(int(axis) % a.ndim - a.ndim for axis in axes)
    return passes.transpose(x=a, order=order, implementation=implementation)


@public("shape")
def reshape(a: ArrayLike, shape: Shape, *, implementation: str | None = None) -> jax.Array:
    """`a` in row-major order under a new shape, in which one size may be -1."""
    a, sizes = jnp.asarray(a), _as_shape("reshape", shape, least=-1)
    known = -math.prod(sizes)
    if sizes.count(-1) == 1 and known > 0:
        sizes = tuple(a.size // known if size == -1 else size for size in sizes)
    if -1 in sizes or math.prod(sizes) != a.size:
        raise ValueError(
            f"reshape: shape={shape} does not fit {a.shape}. Pass one of size {a.size}."
        )
    backends = passes.reshape.backends
    entry = backends.lookup(backends.select(implementation) or table.REFERENCE)
    function = entry.load("forward")
    assert function is not None
    return function(a, sizes)


# Creation


def _count(start: Any, stop: Any, step: Any) -> int:
    """Returns the length of `arange`. Integers, which may be symbolic, are divided exactly."""
    bounds = (start, stop, step)
    if all(isinstance(bound, int) or jax.export.is_symbolic_dim(bound) for bound in bounds):
        return jax.core.max_dim(cdiv(stop - start, step), 0)
    return max(math.ceil((stop - start) / step), 0)


def _as_scalar(number: Any, dtype: np.dtype) -> ArrayLike:
    array = jnp.asarray(number) if jax.export.is_symbolic_dim(number) else np.array(number)
    return array.astype(dtype)


@public("start", "stop", "step", "dtype")
def arange(
    start: float,
    stop: float | None = None,
    step: float | None = None,
    dtype: DTypeLike | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """Evenly spaced values from `start` up to, but not including, `stop`.

    Example:
      >>> print(jgo.primitives.arange(1, 8, 3))
      [1 4 7]
    """
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    if step == 0:
        raise ValueError("arange: step=0 never reaches stop. Pass a step that is not 0.")
    deciding: list[Any] = [start, stop, step] if dtype is None else [dtype]
    dtype = arguments.promoted("arange", *deciding, integers=True)
    first, stride = _as_scalar(start, wide(dtype)), _as_scalar(step, wide(dtype))
    size = _count(start, stop, step)
    return passes.arange(
        start=first, step=stride, size=size, dtype=dtype, implementation=implementation
    )


@public("shape", "dtype")
def normal(
    key: ArrayLike,
    shape: Shape = (),
    dtype: DTypeLike | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """The numbers of `jax.random.normal(key, shape, dtype)`, up to the rounding of `erfinv`."""
    key = jnp.asarray(key)
    dtype = jnp.result_type(float if dtype is None else dtype)
    if dtype not in arguments.FLOATS:
        raise TypeError(f"normal: dtype={dtype} is not supported. Pass a float dtype.")
    data = jax.random.key_data(key)
    if data.ndim != 1:
        raise ValueError(f"normal: key has shape {key.shape}. Pass one key, or use jax.vmap.")
    return passes.normal(
        key=data,
        shape=_as_shape("normal", shape),
        dtype=dtype,
        generator=jax.random.key_impl(key),
        partitionable=jax.config.jax_threefry_partitionable,
        implementation=implementation,
    )


# The matrix product


def _parsed(precision: Any) -> Any:
    """Turns any strings in a `precision` argument into JAX's enums."""
    if isinstance(precision, tuple):
        return tuple(map(_parsed, precision))
    if not isinstance(precision, str):
        return precision
    try:
        return lax.DotAlgorithmPreset.__members__.get(precision) or lax.Precision(precision)
    except ValueError:
        raise ValueError(
            f"matmul: precision={precision!r} is unknown. Pass 'default', 'high', 'highest' or "
            "another value that jnp.matmul takes."
        ) from None


def _fit(a: jax.Array, b: jax.Array) -> bool:
    """Whether the shapes of `a` and `b` allow `a @ b`."""
    if a.ndim == 0 or b.ndim == 0:
        return False
    contracted = b.shape[0 if b.ndim == 1 else -2]
    batches = zip(reversed(a.shape[:-2]), reversed(b.shape[:-2]))
    return a.shape[-1] == contracted and all(m == n or 1 in (m, n) for m, n in batches)


@public("precision")
def matmul(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, implementation: str | None = None
) -> jax.Array:
    """`a @ b`, with jnp's rules for batch axes and vectors.

    On a GPU float32 is rounded to TF32, as in jnp, unless `precision` or
    `jax.default_matmul_precision` asks for `"highest"`.

    Example:
      >>> print(jgo.primitives.matmul(jnp.ones((2, 3)), jnp.arange(3.0), precision="highest"))
      [3. 3.]
    """
    dtype = arguments.promoted("matmul", a, b, integers=True)
    stored = jnp.int32 if dtype == jnp.bool_ else dtype
    a, b = jnp.asarray(a), jnp.asarray(b)
    if not _fit(a, b):
        raise ValueError(
            f"matmul: a has shape {a.shape} and b {b.shape}. Pass [..., m, k] or [k], and "
            "[..., k, n] or [k], with batch axes that broadcast."
        )
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    product = passes.matmul(
        a=(a[None] if a.ndim == 1 else a).astype(stored),
        b=(b[:, None] if b.ndim == 1 else b).astype(stored),
        precision=_parsed(precision),
        implementation=implementation,
    )
    added_axes = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    return weak_like(product.squeeze(added_axes).astype(dtype), a, b)
