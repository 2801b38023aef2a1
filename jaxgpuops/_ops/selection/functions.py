"""The public `top_k`, `segment_top_k`, `nearest`, `farthest_points` and `sample`."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public
from jaxgpuops._engines.embeddings.quantized import QuantizedRows
from jaxgpuops._engines.segments.locating import Location, Segments, check_rows, locate
from jaxgpuops._engines.selection import checks
from jaxgpuops._engines.selection.nearest import NEAREST
from jaxgpuops._engines.selection.top_k import TOP_K
from jaxgpuops._ops.selection import passes

type Pair = tuple[jax.Array, jax.Array]

# For each setting of `sample`: whether a value is in range, and that range in words.
_RANGES: dict[str, tuple[Any, str]] = {
    "temperature": (lambda t: (t >= 0) & (t < math.inf), "a finite number from 0 up"),
    "top_k": (lambda k: k >= 1, "an integer from 1 up, or None"),
    "top_p": (lambda p: (p > 0) & (p <= 1), "a number above 0 and up to 1, or None"),
    "min_p": (lambda p: (p >= 0) & (p <= 1), "a number from 0 to 1, or None"),
}


@public("k", "axis")
def top_k(x: ArrayLike, k: int, *, axis: int = -1, implementation: str | None = None) -> Pair:
    """The k greatest entries along an axis and their int32 indices, as `lax.top_k` gives them.

    The greatest comes first, and ties go to the lower index. NaN counts as the greatest value. If
    the axis is shorter than k, the last slots hold -inf, or the least integer, and the index -1.

    Returns:
      `(values, indices)`, with the shape of `x` but for k along `axis`.

    Example:
      >>> print(*jgo.top_k(jnp.array([1.0, 7, 3, 7]), 3))
      [7. 7. 3.] [1 3 2]
    """
    x = arguments.as_real("top_k", x, integers=True)
    k, axis = checks.as_k("top_k", "k", k), arguments.as_axis("top_k", axis, x.ndim)
    check_rows("top_k", "the axis", x.shape[axis])
    found = TOP_K(x=jnp.moveaxis(x, axis, -1), k=k, outputs=2, implementation=implementation)
    return jnp.moveaxis(found[0], -1, axis), jnp.moveaxis(found[1], -1, axis)


@public("op", "k")
def _segment_top_k(
    op: str, data: ArrayLike, k: int, location: Location, implementation: str | None
) -> Pair:
    data, k = arguments.as_real(op, data, integers=True), checks.as_k(op, "k", k)
    if data.ndim != 1:
        raise ValueError(
            f"{op}: data has shape {data.shape}. Pass one score for each row, as [rows], and "
            "gather other columns with the rows that come back."
        )
    segments = locate(op, location, data.shape[0], implementation)
    values, rows = passes.SEGMENT_TOP_K(
        data=data, segments=segments, k=k, outputs=2, implementation=implementation
    )
    return values, rows


def segment_top_k(
    data: ArrayLike,
    k: int,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    lengths: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    implementation: str | None = None,
) -> Pair:
    """The k greatest entries of `data` `[rows]` in each segment, ordered as in `top_k`.

    The segments are given as in `segment_sum`. One with fewer than k rows ends in slots that hold
    -inf, or the least integer, and the row -1.

    Returns:
      `(values, rows)`, each `[segments, k]`. `rows` are int32 indices into `data`.

    Example:
      >>> values, rows = jgo.segment_top_k(jnp.array([1.0, 7, 3, 5]), 2, lengths=jnp.array([3, 1]))
      >>> print(values.tolist(), rows.tolist())
      [[7.0, 3.0], [5.0, -inf]] [[1, 2], [3, -1]]
    """
    op = "segment_top_k"
    location = Location(segment_ids, num_segments, indices_are_sorted, lengths, offsets)
    return _segment_top_k(op, data, k, location.frozen(op), implementation)


def _as_mask(op: str, mask: ArrayLike | None, points: jax.Array) -> jax.Array | None:
    if mask is None:
        return None
    mask = jnp.asarray(mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"{op}: mask has dtype {mask.dtype}. Pass True for each valid point.")
    if mask.shape[-1:] != points.shape[-2:-1]:
        raise ValueError(
            f"{op}: mask has shape {mask.shape}. Pass [..., {points.shape[-2]}], with one entry "
            "for each point."
        )
    return mask


def _batch(op: str, **shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape that the arguments' batch axes broadcast to."""
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except (ValueError, TypeError):
        found = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"{op}: the batch axes of {found} do not broadcast. Give them the same leading axes."
        ) from None


def _spread(array: Any, batch: tuple[int, ...], rank: int) -> Any:
    """Broadcasts all but the last `rank` axes to `batch`."""
    if array is None:
        return None
    return jnp.broadcast_to(array, (*batch, *array.shape[array.ndim - rank :]))


def _check_points(op: str, name: str, shape: tuple[int, ...]) -> None:
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(f"{op}: {name} has shape {shape}. Pass [..., {name}, width], width >= 1.")
    check_rows(op, name, shape[-2])


@public("k", "metric")
def nearest(
    queries: ArrayLike,
    points: ArrayLike | QuantizedRows,
    k: int,
    *,
    metric: Literal["l2", "dot"] = "l2",
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> Pair:
    """Each query's k nearest points, found exactly and without the matrix of all scores.

    The nearest comes first, and ties go to the lower index. A score of NaN counts as the nearest.
    With fewer than k valid points, the last slots hold the worst score and the index -1.

    Args:
      queries: `[..., queries, width]`.
      points: `[..., points, width]`, or `QuantizedRows`. The batch axes broadcast.
      k: The number of neighbours.
      metric: `"l2"` for squared distances, least first. `"dot"` for inner products, greatest first.
      mask: `[..., points]`, True for each valid point. The others may hold anything.

    Returns:
      `(scores, indices)`, each `[..., queries, k]`. The scores are float32 or wider, and have
      gradients for the queries and the points. The indices are int32.

    Example:
      >>> points = jnp.array([[0.0, 0], [3, 4], [1, 0]])
      >>> print(*jgo.nearest(jnp.array([[1.0, 1]]), points, 2))
      [[1. 2.]] [[2 0]]
    """
    op = "nearest"
    k, queries = checks.as_k(op, "k", k), arguments.as_real(op, queries)
    if isinstance(points, QuantizedRows):
        stored, bits, shape = points.data, points.bits, points.shape
    else:
        stored = arguments.as_real(op, points)
        bits, shape = None, stored.shape
        arguments.promoted(op, queries, stored)
    _check_points(op, "points", shape)
    checks.check_queries(op, queries, shape[-1], metric)
    mask = _as_mask(op, mask, stored)
    if stored.ndim > 2 or (mask is not None and mask.ndim > 1):
        masks = {} if mask is None else {"mask": mask.shape[:-1]}
        batch = _batch(op, queries=queries.shape[:-2], points=shape[:-2], **masks)
        queries, stored = _spread(queries, batch, 2), _spread(stored, batch, 2)
        mask = _spread(mask, batch, 1)
    arrays = dict(queries=queries, points=stored, rows=None, mask=mask)
    scores, indices = NEAREST(
        **arrays, k=k, metric=metric, bits=bits, outputs=2, implementation=implementation
    )
    return scores, indices


@public("op", "count")
def _farthest_points(
    op: str, points: ArrayLike, count: int, start: Any, mask: Any, implementation: str | None
) -> jax.Array:
    points, count = arguments.as_real(op, points), checks.as_k(op, "count", count)
    _check_points(op, "points", points.shape)
    start, mask = arguments.as_ids(op, "start", start), _as_mask(op, mask, points)
    start = jnp.where(arguments.within(start, points.shape[-2]), start.astype(jnp.int32), -1)
    masks = {} if mask is None else {"mask": mask.shape[:-1]}
    batch = _batch(op, points=points.shape[:-2], start=start.shape, **masks)
    return passes.FARTHEST_POINTS(
        points=_spread(lax.stop_gradient(points), batch, 2),
        start=_spread(start, batch, 0),
        mask=_spread(mask, batch, 1),
        count=count,
        implementation=implementation,
    )


def _on_the_host(value: Any) -> np.ndarray | None:
    """Returns a Python or NumPy value as an array, to be checked before anything runs."""
    is_known = isinstance(value, int | float | np.ndarray | np.generic)
    return np.asarray(value) if is_known else None


def farthest_points(
    points: ArrayLike,
    count: int,
    *,
    start: ArrayLike = 0,
    mask: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Chooses `count` points that cover a cloud: each is the farthest from those before it.

    Ties go to the lower index, and no point is chosen twice. With fewer than `count` valid points,
    the last indices are -1.

    Args:
      points: `[..., points, width]`. A point that is not finite counts as not valid.
      count: The number of points to choose.
      start: The first point: an integer, or one for each cloud. If that point is not valid, the
        first valid one is taken. A traced one that is out of range makes its cloud's indices -1.
      mask: `[..., points]`, True for each valid point.

    Returns:
      int32 indices, `[..., count]`.

    Example:
      >>> print(jgo.farthest_points(jnp.array([[0.0], [1], [4], [10]]), 3))
      [0 3 2]
    """
    op, known = "farthest_points", _on_the_host(start)
    shape: tuple[Any, ...] = getattr(points, "shape", ())
    if known is not None and len(shape) > 1 and isinstance(shape[-2], int):
        last = max(shape[-2] - 1, 0)
        if ((known < 0) | (known > last)).any():
            raise ValueError(f"{op}: start={start!r}. Pass an index from 0 to {last}.")
    return _farthest_points(op, points, count, start, mask, implementation)


def _seeds(op: str, key: Any, batch: tuple[int, ...]) -> jax.Array:
    """Returns two uint32 for each row, from one key or from one key for each row."""
    key = jnp.asarray(key)
    if key.dtype == jnp.uint32 and key.ndim > 0:
        key = jax.random.wrap_key_data(key)
    if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or key.shape not in ((), batch):
        raise TypeError(
            f"{op}: key is {key.dtype}{list(key.shape)}. Pass one key from jax.random.key first, "
            f"or one for each of the {list(batch)} rows of logits."
        )
    if key.shape == ():
        return jax.random.bits(key, (*batch, 2), jnp.uint32)
    seeds = jax.vmap(lambda own: jax.random.bits(own, (2,), jnp.uint32))(key.ravel())
    return seeds.reshape(*batch, 2)


@public("op", "known_k")
def _sample(
    op: str, key: Any, logits: ArrayLike, settings: Any, known_k: Any, implementation: str | None
) -> Pair:
    logits = arguments.as_real(op, logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"{op}: logits has shape {logits.shape}. Pass [..., classes].")
    (*leading, classes), dtype = logits.shape, arguments.wide(logits.dtype)
    batch, is_valid = tuple(leading), jnp.array(True)
    given: dict[str, Any] = dict.fromkeys(_RANGES)
    check_rows(op, "the axis of classes", classes)
    if known_k is not None and known_k >= classes:
        known_k = None
    elif known_k is not None and known_k > passes.MOST_CANDIDATES:
        settings, known_k = settings | {"top_k": known_k}, None
    for name, value in settings.items():
        if name == "top_k":
            value = arguments.as_ids(op, name, value)
            is_small = arguments.within(value, classes) | (value < 0)
            value = jnp.where(is_small, jnp.maximum(value, 0).astype(jnp.int32), classes)
        else:
            value = arguments.as_real(op, value).astype(dtype)
        arguments.broadcastable(op, name, value, batch)
        is_in_range = _RANGES[name][0](value)
        given[name] = jnp.where(is_in_range, value, 1)
        is_valid &= is_in_range
    temperature = given.pop("temperature")
    scale = jnp.where(temperature > 0, 1 / jnp.where(temperature > 0, temperature, 1), jnp.inf)
    scale = jnp.where(is_valid, scale, jnp.nan)
    filters = {name: _spread(value, batch, 0) for name, value in given.items()}
    log_prob, token = passes.SAMPLE(
        logits=logits,
        seeds=_seeds(op, key, batch),
        scale=_spread(scale, batch, 0) if scale.ndim else scale,
        **lax.stop_gradient(filters),
        candidates=known_k,
        outputs=2,
        implementation=implementation,
    )
    return token, log_prob


def sample(
    key: jax.Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: str | None = None,
) -> Pair:
    """Draws a class from each row of logits, after a temperature and up to three filters.

    The filters apply in the order below, each to what is left, and ties go to the lower index. Each
    setting may be traced, and may have one value for each row. One that is out of range raises
    ValueError; if it is a JAX array, it gives its row the token -1 and NaN. So does NaN or +inf in
    a row. A row that is all -inf gives the token -1 and -inf.

    Args:
      key: A key from `jax.random.key`. Or one for each row, so that a row's draw does not depend
        on its place in the batch.
      logits: `[..., classes]`. They need not be normalised.
      temperature: Divides the logits. At 0 the first maximum is taken, with a `log_prob` of 0.
      top_k: Keeps this many of the best classes. A Python integer is the fastest.
      top_p: Keeps the fewest best classes whose probability reaches it.
      min_p: Keeps the classes whose probability is at least this share of the greatest.

    Returns:
      `(token, log_prob)`, each `[...]`: the int32 class, and in float32 or wider its
      log-probability under the filtered distribution. That has gradients for the logits and the
      temperature, with the kept classes held fixed.

    Example:
      >>> logits = jnp.log(jnp.array([0.1, 0.6, 0.3]))
      >>> print(*jgo.sample(jax.random.key(0), logits, top_p=0.5))
      1 0.0
    """
    op, known_k = "sample", None
    settings = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    if isinstance(top_k, int | float | np.generic):
        known_k, settings["top_k"] = checks.as_k(op, "top_k", top_k), None
    for name, value in settings.items():
        is_in_range, words = _RANGES[name]
        known = _on_the_host(value)
        is_missing = value is None and name == "temperature"
        if is_missing or isinstance(value, str) or not (known is None or is_in_range(known).all()):
            raise ValueError(f"{op}: {name}={value!r} is out of range. Pass {words}.")
    given = {name: value for name, value in settings.items() if value is not None}
    return _sample(op, key, logits, given, known_k, implementation)
