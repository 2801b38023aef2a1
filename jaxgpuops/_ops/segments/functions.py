"""The public segment ops, such as `segment_sum`, which combine the rows that share a segment.

They check their arguments, and call the ops of `_engines/segment_ops.py`.
"""

import jax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._engines import segment_ops
from jaxgpuops._engines.segments import variances
from jaxgpuops._engines.segments.locating import Location, Segments, checked_weights, locate
from jaxgpuops.extend import Op

_OPS = {op.name: op for op in vars(segment_ops).values() if isinstance(op, Op)}
_OPS["segment_std"] = segment_ops.VAR
_TAKE_INTEGERS = (segment_ops.SUM, segment_ops.MAX, segment_ops.MIN, segment_ops.ARGMAX)


@public("op")
def _checked(
    op: str,
    data: ArrayLike,
    location: Location,
    weights: ArrayLike | None,
    implementation: str | None,
) -> jax.Array:
    reduction = _OPS[op]
    data = arguments.as_real(op, data, integers=reduction in _TAKE_INTEGERS)
    if data.ndim == 0:
        raise ValueError(f"{op}: data has shape (). Give it a first axis of rows.")
    if weights is not None:
        weights = checked_weights(op, weights, data.shape[:1], data.shape[1:], "row")
        data = arguments.ready_for(op, data, weights)
    segments = locate(op, location, data.shape[0], implementation)
    result = reduction(data=data, segments=segments, weights=weights, implementation=implementation)
    if reduction is segment_ops.VAR:
        return (variances.root(result) if op == "segment_std" else result).astype(data.dtype)
    return result


def _reduce(
    op: str,
    data: ArrayLike,
    location: Location,
    implementation: str | None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    return _checked(op, data, location.frozen(op), weights, implementation)


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The sum of each segment's rows, added in float32 or wider and in a fixed order.

    Exactly one of `segment_ids`, `lengths` and `offsets` says where the segments are. Rows
    outside every segment are dropped and get no gradient. A segment that runs past the data or
    has a negative length gives NaN, in the gradient too.

    Args:
      data: `[rows, ...]`.
      segment_ids: Each row's segment. Ids outside `[0, num_segments)` are dropped. Or a
        `Segments`, which is already checked and sorted.
      num_segments: The number of segments. Under jit it is required with `segment_ids`.
      indices_are_sorted: Skips the sort. If the ids are not in order after all (dropped ones may
        stand at either end), every segment is NaN.
      unique_indices: Accepted as in `jax.ops`. The result does not depend on it.
      lengths: The number of rows in each segment.
      offsets: The first row of each segment, and then the end of the last.
      weights: `[rows]`, or with some of `data`'s leading feature axes too: `[rows, heads]` or
        `[rows, heads, width]`.

    Example:
      >>> print(jgo.segment_sum(jnp.array([2.0, 4, 3, 1, 2, 10]), lengths=jnp.array([2, 3, 1])))
      [ 6.  6. 10.]
    """
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_sum", data, location, implementation, weights)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The mean of each segment's rows, or 0 if it has none. See `segment_sum`."""
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_mean", data, location, implementation)


def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The product of each segment's rows, or 1 if it has none. See `segment_sum`.

    A row's derivative is the product of the others, so it is right where rows are 0 and where the
    whole product over- or underflows. A 0 cancels a factor that is infinite or has overflowed.

    Example:
      >>> product = lambda x: jgo.segment_prod(x, jnp.array([0, 0, 0]), 1)[0]
      >>> print(jax.grad(product)(jnp.array([2.0, 0, 3])))
      [0. 6. 0.]
    """
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_prod", data, location, implementation)


def segment_var(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`mean((rows - mean(rows))**2)` of each segment, or 0 if it has no rows. See `segment_sum`.

    A large mean costs it no accuracy.

    Example:
      >>> print(jgo.segment_var(1e6 + jnp.array([1.0, 5, 7]), lengths=jnp.array([2, 1])))
      [4. 0.]
    """
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_var", data, location, implementation)


def segment_std(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The square root of `segment_var`. Where that is 0, so is the gradient.

    Example:
      >>> print(jgo.segment_std(jnp.array([1.0, 5, 7]), lengths=jnp.array([2, 1])))
      [2. 0.]
    """
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_std", data, location, implementation)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The maximum of each segment's rows, or -inf if it has none. See `segment_sum`.

    Rows that tie share the gradient evenly. A segment that holds NaN is NaN.
    """
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_max", data, location, implementation)


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The minimum of each segment's rows, or inf if it has none. See `segment_max`."""
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_min", data, location, implementation)


def segment_argmax(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """The int32 row of `data` that holds each segment's first maximum, or -1 if it has no rows.

    NaN counts as the greatest value. See `segment_sum`.

    Example:
      >>> print(jgo.segment_argmax(jnp.array([1.0, 7, 7, 2]), jnp.array([0, 0, 0, 2])))
      [ 1 -1  3]
    """
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_argmax", data, location, implementation)


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`log(sum(exp(rows)))` of each segment, or -inf if it has no rows. See `segment_sum`."""
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_logsumexp", data, location, implementation)


def segment_logmeanexp(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`log(mean(exp(rows)))` of each segment, or -inf if it has no rows. See `segment_sum`."""
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_logmeanexp", data, location, implementation)


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """A softmax over the rows of each segment, in `data`'s shape. Dropped rows are 0.

    See `segment_sum`.

    Example:
      >>> print(jgo.segment_softmax(jnp.array([3.0, 3, 8]), offsets=jnp.array([0, 2, 3])))
      [0.5 0.5 1. ]
    """
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _reduce("segment_softmax", data, location, implementation)
