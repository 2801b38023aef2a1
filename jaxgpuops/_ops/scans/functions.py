"""The public scans, and the checks of their arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public, wide
from jaxgpuops._engines.segments.locating import Location, Segments, locate
from jaxgpuops._engines.segments.sorting import SORT
from jaxgpuops._ops.scans import passes
from jaxgpuops._ops.scans.steps import from_parts, to_parts

_SELECTIVE_AXES = {
    "dt": ("batch", "length", "channels"),
    "B": ("batch", "length", "state"),
    "C": ("batch", "length", "state"),
    "D": ("channels",),
    "initial": ("batch", "channels", "state"),
    "resets": ("batch", "length"),
}


def _as_resets(op: str, resets: ArrayLike) -> jax.Array:
    array = jnp.asarray(resets)
    if array.dtype != jnp.bool_:
        raise TypeError(
            f"{op}: resets has dtype {array.dtype}. Pass booleans that are True at each step that "
            "starts anew, such as `positions == 0`."
        )
    return array


@public("axis", "reverse")
def linear_recurrence(
    a: ArrayLike,
    b: ArrayLike,
    *,
    axis: int = 0,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """`h[t] = a[t] * h[t-1] + b[t]` along an axis, with the state carried in float32 or wider.

    This is the scan under RG-LRU, minGRU, S5, moving averages and discounted returns.

    Args:
      a: The gates, which broadcast to `b`. They may be 0, negative or complex.
      b: The inputs.
      axis: The time axis of `b`.
      initial: The state before the first step, which broadcasts to `b` less its time axis. By
        default it is 0.
      resets: Booleans that broadcast to `b`. Where one holds, `h[t] = b[t]`, whatever came before:
        unlike a gate of 0, it stops NaN and infinities, in the gradients too.
      reverse: Runs from the last step to the first, so that `h[t]` comes from `h[t+1]`.

    Returns:
      `h`, of `b`'s shape. Its dtype is that of `a * initial + b`.

    Example:
      >>> rewards = jnp.array([1.0, 0, 4, 2])
      >>> is_last = jnp.array([False, False, True, False])  # of an episode
      >>> print(jgo.linear_recurrence(0.5, rewards, resets=is_last, reverse=True))
      [2. 2. 4. 2.]
    """
    op, given = "linear_recurrence", [x for x in (a, b, initial) if x is not None]
    dtype = jnp.result_type(*given)
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    dtype = dtype if is_complex else arguments.promoted(op, *given)
    shape = jnp.shape(b)
    axis = arguments.as_axis(op, axis, len(shape))

    def with_parts(x: jax.Array) -> jax.Array:
        """Gives `x` the rank of `b`, and then the op's axis of parts."""
        x = jnp.expand_dims(x, range(len(shape) - x.ndim))
        return to_parts(jnp.expand_dims(x, axis), axis)

    def as_numbers(name: str, value: ArrayLike) -> jax.Array:
        """The kernel widens half precision itself, and a gate such as 0.999 is not rounded."""
        x = jnp.asarray(value)
        arguments.broadcastable(op, name, x, shape)
        is_ready = x.dtype in arguments.FLOATS and wide(x.dtype) == wide(dtype)
        return with_parts(x if is_ready else x.astype(wide(dtype)))

    gates, values = as_numbers("a", a), as_numbers("b", b)
    if initial is not None:
        state, state_shape = jnp.asarray(initial), (*shape[:axis], *shape[axis + 1 :])
        arguments.broadcastable(op, "initial", state, state_shape)
        state = jnp.broadcast_to(state.astype(wide(dtype)), state_shape)
        initial = with_parts(jnp.expand_dims(state, axis))
    if resets is not None:
        resets = _as_resets(op, resets)
        arguments.broadcastable(op, "resets", resets, shape)
        resets = with_parts(resets)
    h = passes.RECURRENCE(
        a=gates,
        b=values,
        resets=resets,
        initial=initial,
        axis=axis - len(shape),
        reverse=bool(reverse),
        dtype=values.dtype if is_complex else dtype,
        has_constant_gates=gates.shape[axis + 1] == 1,
        implementation=implementation,
    )
    h = from_parts(h, axis).squeeze(axis)
    return h if is_complex else arguments.weak_like(h, *given)


@public("op", "exclusive", "reverse")
def _cumsum(
    op: str,
    data: ArrayLike,
    location: Location,
    exclusive: bool,
    reverse: bool,
    implementation: str | None,
) -> jax.Array:
    data = arguments.as_real(op, data, integers=True)
    if data.ndim == 0:
        raise ValueError(f"{op}: data has shape (). Give it a first axis of rows.")
    segments = locate(op, location, data.shape[0], implementation)
    ids, order = segments.ids, None
    if segments.permutation is not None:
        ids, order = segments.sorted_ids, segments.permutation
    elif not segments.is_sorted:
        ids, order = SORT(ids=ids, outputs=2, implementation=implementation)
    options: dict[str, Any] = dict(exclusive=bool(exclusive), reverse=bool(reverse))
    return passes.CUMSUM(data=data, ids=ids, order=order, implementation=implementation, **options)


def segment_cumsum(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    exclusive: bool = False,
    reverse: bool = False,
    implementation: str | None = None,
) -> jax.Array:
    """The running sum within each segment, in `data`'s shape. Dropped rows are 0.

    A segment's rows are added in the order in which `data` has them, in float32 or wider. Nothing
    is subtracted, so a small segment after a huge one keeps its accuracy. Integers stay integers.
    See `segment_sum` for the ways to say where the segments are.

    Args:
      exclusive: Leaves each row out of its own sum.
      reverse: Sums from each segment's last row to its first.

    Example:
      >>> lengths = jnp.array([3, 2])  # each token's position in its document:
      >>> print(jgo.segment_cumsum(jnp.ones(5, int), lengths=lengths, exclusive=True))
      [0 1 2 0 1]
    """
    op = "segment_cumsum"
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets).frozen(op)
    return _cumsum(op, data, location, exclusive, reverse, implementation)


@public()
def selective_scan(
    u: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Mamba's selective scan, which never holds `[batch, length, channels, state]`.

    `h[t] = exp(dt[t] * A) * h[t-1] + dt[t] * u[t] * B[t]`, and
    `y[t] = sum(h[t] * C[t], -1) + D * u[t]`.

    Args:
      u: The inputs, `[batch, length, channels]`.
      dt: The step sizes, of the same shape. Apply the softplus first.
      A: The rates, `[channels, state]`, which are negative in Mamba: `-exp(A_log)`.
      B: `[batch, length, state]`.
      C: `[batch, length, state]`.
      D: The weights of the skip connection, `[channels]`.
      initial: The state before the first step, `[batch, channels, state]`. By default it is 0.
      resets: Booleans of `[batch, length]`, true at each document's first step. Nothing crosses
        one, not even NaN.

    Returns:
      `(y, final)`. `y` has the shape and dtype of `u`. `final` is the last state, in float32 or
      wider; pass it as `initial` to go on with the sequence. Both have gradients.

    Example:
      >>> u = dt = jnp.ones((1, 3, 1))
      >>> y, final = jgo.selective_scan(u, dt, jnp.log(jnp.array([[0.5]])), B=u, C=2 * u)
      >>> print(y.ravel(), final.ravel())
      [2.  3.  3.5] [1.75]
    """
    op = "selective_scan"
    given = dict(u=u, dt=dt, A=A, B=B, C=C, D=D, initial=initial)
    arrays: dict[str, Any] = {
        k: arguments.as_real(op, x) for k, x in given.items() if x is not None
    }
    if arrays["u"].ndim != 3:
        raise ValueError(f"{op}: u has shape {arrays['u'].shape}. Pass [batch, length, channels].")
    batch, length, channels = arrays["u"].shape
    if arrays["A"].ndim != 2 or arrays["A"].shape[0] != channels:
        raise ValueError(
            f"{op}: A has shape {arrays['A'].shape}, and u has {arrays['u'].shape}. Pass A as "
            "[channels, state], and u as [batch, length, channels]."
        )
    dtype = wide(arguments.promoted(op, *arrays.values()))
    if resets is not None:
        arrays["resets"] = _as_resets(op, resets)
    sizes = dict(batch=batch, length=length, channels=channels, state=arrays["A"].shape[1])
    for name, term in _SELECTIVE_AXES.items():
        if name in arrays:
            shape, why = tuple(sizes[axis] for axis in term), f"[{', '.join(term)}], as in u and A"
            arguments.same_shape(op, name, arrays[name], shape, why)
    arrays |= {
        k: lax.convert_element_type(arrays[k], dtype) for k in ("A", "D", "initial") if k in arrays
    }
    # A rate of -inf stays a gate of 0, and no longer makes NaN of a product with 0.
    arrays["A"] = jnp.maximum(arrays["A"], jnp.finfo(dtype).min / 2)
    found = passes.SELECTIVE_SCAN(
        **dict.fromkeys(_SELECTIVE_AXES) | arrays, implementation=implementation
    )
    return found["y"], found["final"]
