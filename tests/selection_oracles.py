"""Selection by sorting, in float64 NumPy."""

import jax.numpy as jnp
import numpy as np


def ranked(row):
    """A row's indices, best first: NaN, and then by value, with ties in their own order."""
    if not jnp.issubdtype(row.dtype, jnp.floating):
        return np.argsort(~row, kind="stable")
    row = row.astype(np.float64)
    return np.lexsort((-np.nan_to_num(row, nan=0, posinf=np.inf, neginf=-np.inf), ~np.isnan(row)))


def _filled(data, indices, k):
    """The first k of `indices` and their values, with empty slots after them."""
    is_float = jnp.issubdtype(data.dtype, jnp.floating)
    values = np.full(k, -np.inf if is_float else np.iinfo(data.dtype).min, data.dtype)
    rows, indices = np.full(k, -1, np.int32), indices[:k]
    values[: len(indices)], rows[: len(indices)] = data[indices], indices
    return values, rows


def top_k(x, k):
    """For `[rows, length]`."""
    return tuple(map(np.stack, zip(*[_filled(row, ranked(row), k) for row in x])))


def segment_top_k(data, k, ids, count):
    members = [np.flatnonzero(ids == segment) for segment in range(count)]
    return tuple(map(np.stack, zip(*[_filled(data, m[ranked(data[m])], k) for m in members])))


def nearest(queries, points, k, metric="l2", mask=None):
    """For one cloud."""
    queries, points = np.asarray(queries, np.float64), np.asarray(points, np.float64)
    valid = np.arange(len(points)) if mask is None else np.flatnonzero(mask)
    with np.errstate(all="ignore"):
        scores = [-((q - points) ** 2).sum(1) if metric == "l2" else points @ q for q in queries]
    best, indices = map(np.stack, zip(*[_filled(s, valid[ranked(s[valid])], k) for s in scores]))
    return -best if metric == "l2" else best, indices


def farthest_points(points, count, start=0, mask=None):
    """For one cloud."""
    points = np.asarray(points, np.float64)
    left = [i for i, p in enumerate(points) if np.isfinite(p).all() and (mask is None or mask[i])]
    chosen = []
    while left and len(chosen) < count:
        if chosen:
            gaps = ((points[left, None] - points[chosen]) ** 2).sum(2).min(1)
            chosen.append(left.pop(gaps.argmax()))
        else:
            chosen.append(left.pop(left.index(start) if start in left else 0))
    return np.array(chosen + [-1] * (count - len(chosen)), np.int32)


def log_probs(row, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """The log-probability of each class of one row after the filters, or -inf if it is dropped."""
    row = np.asarray(row, np.float64)
    kept = ranked(row)[: top_k if temperature else 1]
    logits = (row - row.max()) / (temperature or 1)
    if top_p is not None and top_p < 1:
        mass = np.exp(logits[kept]).cumsum()
        kept = kept[: np.searchsorted(mass, top_p * mass[-1]) + 1]
    if min_p is not None:
        kept = kept[np.exp(logits[kept]) >= min_p]
    result = np.full(len(row), -np.inf)
    result[kept] = logits[kept] - np.log1p(np.exp(logits[kept[1:]]).sum())
    return result
