"""Cross-entropy fused with the linear layer before it, a chunk of rows at a time."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops import _rows
from jaxgpuops._core import arguments, jax_private
from jaxgpuops._core.arguments import public, wide
from jaxgpuops._core.call import MeshAxes
from jaxgpuops._core.launch import setting
from jaxgpuops._core.numerics import times
from jaxgpuops._core.op import Saved, define_over
from jaxgpuops._core.tiling import cdiv
from jaxgpuops._rows import CLASSES, reference
from jaxgpuops._rows.reference import Job, LossOptions, Sweep
from jaxgpuops.losses import examples
from jaxgpuops.losses.pointwise import Reduction

# Arguments: x, kernel, bias, labels, shares, factors, class_weights.
# Outputs: the loss, then the gradient of its sum for each argument.
_FACTORS = 5


def _chunks(rows: int, classes: int, on_gpu: bool) -> tuple[int, int]:
    """The number of chunks, and the rows in each. Fewer rows would starve the matrix products."""
    most = setting("linear.rows", max(4096, (2**27 if on_gpu else 2**20) // classes))
    count = cdiv(max(rows, 1), most)
    return count, rows if count == 1 else min(cdiv(rows, count * 16) * 16, most)


def _resized(array: jax.Array, axis: int, size: int) -> jax.Array:
    """Cut short, or padded with zeros."""
    edges = [(0, (size - n) * (i == axis), 0) for i, n in enumerate(array.shape)]
    return lax.pad(array, jnp.zeros((), array.dtype), edges)


def _headroom(factors: jax.Array) -> jax.Array:
    """A power of two that lifts the logits' gradient out of float16's subnormal range."""
    largest = jnp.max(jnp.abs(factors), initial=0, where=jnp.isfinite(factors))
    return jnp.ldexp(jnp.float32(1), 10 - jnp.frexp(lax.stop_gradient(largest))[1].clip(-100))


def _gradients(
    sweep: Sweep,
    args: Sequence[Any],
    wanted: Sequence[bool],
    options: LossOptions,
    precision: Any,
    class_axis: int,
    mesh_axes: MeshAxes,
    **_: Any,
) -> list[Any]:
    """The gradient of the summed loss for each wanted argument, and always for the factors."""
    x, kernel, bias, labels, shares, factors, class_weights = args
    over = mesh_axes.get(CLASSES, ())
    rows, hidden, classes = labels.size, x.shape[-1], kernel.shape[class_axis]
    count, size = _chunks(rows, classes, sweep is not reference.sweep)
    labels, where = examples.local_labels(labels, classes, over), None
    if sweep is not reference.sweep and classes % 8 and rows >= setting("linear.pad_from", 1024):
        # Matrix products with unaligned rows are several times slower, so add masked classes.
        padded = cdiv(classes, 128) * 128
        kernel = _resized(kernel, class_axis, padded)
        bias, class_weights = (
            a if a is None else _resized(a, 0, padded) for a in (bias, class_weights)
        )
        labels, where = jnp.where(labels < classes, labels, -1), jnp.arange(padded)[None] < classes
    dot = partial(jnp.einsum, precision=precision, preferred_element_type=wide(x.dtype))
    stored = "hc" if class_axis else "ch"
    is_float16 = x.dtype == jnp.float16
    lift = _headroom(factors) if is_float16 else 1.0

    def chunked(array: jax.Array, *tail: int) -> jax.Array:
        return _resized(array.reshape(rows, *tail), 0, count * size).reshape(count, size, *tail)

    @partial(jax.checkpoint, prevent_cse=False)  # for callers that differentiate this code itself
    def step(sums: dict[int, jax.Array], chunk: Sequence[jax.Array]) -> tuple[Any, Any]:
        x, labels, shares, factors = chunk
        logits = jnp.einsum(f"rh,{stored}->rc", x, kernel, precision=precision)
        job = Job(
            "cross_entropy",
            logits if bias is None else logits + bias,
            -1,
            over,
            where=where,
            class_weights=class_weights,
            labels=labels,
            shares=shares,
            factors=factors * lift,
            options=options,
            overwrites=not wanted[4] and not wanted[6],
        )
        stats, dlogits = sweep(job, emits=any(wanted[:3]))
        dshares, dclass_weights = examples.weight_gradients(job, stats)
        found: dict[int, Any] = {4: dshares, 5: examples.unweighted(job, stats), 6: dclass_weights}
        if dlogits is not None:
            found[2], dlogits = dlogits.sum(0, dtype=wide(x.dtype)), dlogits.astype(x.dtype)
            found[0] = dot(f"rc,{stored}->rh", dlogits, kernel)
            found[0] = found[0] if is_float16 else found[0].astype(x.dtype)
            found[1] = dot(f"rh,rc->{stored}", x, dlogits)
        per_row = {i: found[i] for i in (0, 4, _FACTORS) if wanted[i] or i == _FACTORS}
        return {i: total + found[i] for i, total in sums.items()}, per_row

    per_class = {1: kernel, 2: bias, 6: class_weights}
    sums = {i: jnp.zeros(a.shape, wide(x.dtype)) for i, a in per_class.items() if wanted[i]}
    sums, per_row = lax.scan(
        step, sums, [chunked(x, hidden), *map(chunked, (labels, shares, factors))]
    )
    sums = {i: _resized(total, class_axis * (i == 1), classes) for i, total in sums.items()}
    for i, parts in per_row.items():
        sums[i] = parts.reshape(count * size, *parts.shape[2:])[:rows].reshape(args[i].shape)
    if over and 0 in sums:
        sums[0] = lax.psum(sums[0], over)
    if is_float16:
        sums = {i: value if i == _FACTORS else value / lift for i, value in sums.items()}
    return [sums.get(i) for i in range(len(args))]


def _forward(
    sweep: Sweep,
    *args: Any,
    reduces: bool,
    wanted: Sequence[bool],
    mesh_axes: MeshAxes,
    **static: Any,
) -> tuple[Any, ...]:
    gradients = _gradients(sweep, args, wanted[1:], mesh_axes=mesh_axes, **static)
    loss = args[_FACTORS] * gradients[_FACTORS]
    return loss.sum() if reduces else loss, *gradients


def _backward(
    sweep: Sweep,
    cotangent: jax.Array,
    _outputs: Any,
    *args: Any,
    reduces: bool,
    wanted: Sequence[bool],
    mesh_axes: MeshAxes,
    **static: Any,
) -> list[Any]:
    scaled = [*args[:_FACTORS], times(args[_FACTORS], cotangent), args[-1]]
    gradients = _gradients(sweep, scaled, wanted, mesh_axes=mesh_axes, **static)
    gradients[_FACTORS] *= cotangent
    return [None if g is None else g.astype(arg.dtype) for g, arg in zip(gradients, args)]


def _saves(*args: Any, reduces: bool, frozen: bool, **_: Any) -> Saved:
    ready = {i: i + 1 for i in (0, 1, 2, _FACTORS) if i != 1 or not frozen}
    return Saved(range(len(args)), gradients=ready if reduces else None)


def _signature(*_: Any, reduces: bool, class_axis: int, **__: Any) -> str:
    kernel = f"_ {CLASSES}" if class_axis else f"{CLASSES} _"
    terms = f"... _, {kernel}, {CLASSES}, ..., ..., ..., {CLASSES}"
    return f"{terms} -> {'' if reduces else '...'}, {terms}"


_linear_cross_entropy = define_over(
    "linear_cross_entropy",
    _forward,
    _backward,
    reference.sweep,
    _rows.kernel_sweep,
    axes=_signature,
    saves=_saves,
)


@public(
    "op",
    "reduction",
    "ignore_index",
    "label_smoothing",
    "z_loss",
    "softcap",
    "class_axis",
    "frozen",
)
def _checked(
    op: str,
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None,
    weights: ArrayLike | None,
    class_weights: ArrayLike | None,
    reduction: Reduction,
    ignore_index: int | None,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    class_axis: int,
    frozen: bool,
    implementation: str | None,
) -> jax.Array:
    x, kernel, labels = (
        jnp.asarray(x),
        jnp.asarray(kernel),
        arguments.as_ids(op, "labels", labels),
    )
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1]:
        raise ValueError(
            f"{op}: x has shape {x.shape} and kernel {kernel.shape}. Pass [*batch, hidden] and "
            "[hidden, classes]; for an embedding table, pass table.T."
        )
    arguments.same_shape(op, "labels", labels, x.shape[:-1], "one label for each row of x")
    dtype = arguments.promoted(op, x, kernel)
    if bias is not None:
        bias = jnp.asarray(bias)
        arguments.same_shape(op, "bias", bias, kernel.shape[1:], "one value for each class")
        # A float32 bias does not drag half-precision products up to float32.
        summed = arguments.promoted(op, x, kernel, bias)
        bias, dtype = bias.astype(summed), dtype if wide(dtype) == wide(summed) else summed
    options = examples.options(op, kernel.shape[1], label_smoothing, z_loss, softcap)
    return _linear_cross_entropy(
        x.astype(dtype),
        (kernel if class_axis else kernel.T).astype(dtype),
        bias,
        *examples.weigh(
            op,
            labels.shape,
            wide(dtype),
            labels,
            options,
            reduction,
            ignore_index,
            weights,
            class_weights,
        ),
        options=options,
        reduces=reduction != "none",
        precision=jax.config.jax_default_matmul_precision,
        class_axis=class_axis,
        frozen=frozen,
        implementation=implementation,
    )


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
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`cross_entropy(x @ kernel + bias, labels)`, without ever holding all the logits.

    The loss and its gradients take three matrix products, or two if `kernel` is frozen.
    `reduction="none"` takes one more. The other options are those of `cross_entropy`.

    Args:
      x: `[*batch, hidden]`.
      kernel: `[hidden, classes]`. A tied embedding table's `.T` costs no copy under jit.
      labels: Integers, `[*batch]`.
      reduction: `"none"`, `"sum"` or `"mean"`.
      bias: `[classes]`.

    Example:
      >>> x, kernel, labels = jnp.zeros((3, 8)), jnp.ones((8, 4)), jnp.array([0, 1, 2])
      >>> print(f"{jgo.linear_cross_entropy(x, kernel, labels, reduction='mean'):.4f}")
      1.3863
    """
    arrays = (x, kernel, labels, bias, weights, class_weights)
    options = (reduction, ignore_index, label_smoothing, z_loss, softcap)
    # The loop over chunks would copy a transposed kernel, so it gets the table itself.
    class_axis = 0 if jax_private.is_transpose(kernel) else 1
    # Under jit an unused gradient is dead code. In an eager call, only tracers can have one.
    frozen = not isinstance(kernel, jax.core.Tracer)
    return _checked("linear_cross_entropy", *arrays, *options, class_axis, frozen, implementation)
