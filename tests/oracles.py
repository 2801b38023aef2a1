"""The right answers, spelled from their definitions, for ops that stock JAX lacks."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax


def windows(size, window, stride=1, padding=(0, 0), dilation=1, ceil_mode=False):
    """The positions in each window, padding included, by the formulas in PyTorch's docs."""
    before, after = padding
    rounded = math.ceil if ceil_mode else math.floor
    count = rounded((size + before + after - dilation * (window - 1) - 1) / stride) + 1
    floor = (size + before + after - dilation * (window - 1) - 1) // stride + 1
    if count > floor and (count - 1) * stride >= size + before:
        count -= 1
    cells = [[o * stride - before + k * dilation for k in range(window)] for o in range(count)]
    return [[i for i in window if i < size + after] for window in cells]


def adaptive_windows(size, out):
    return [range(o * size // out, math.ceil((o + 1) * size / out)) for o in range(out)]


def pool(kind, x, per_axis, channels_first=False, count_padding=True):
    """Pools over explicit lists of positions. A max pool also returns its indices."""
    rank = len(per_axis)
    x = jnp.moveaxis(x, -rank - 1, -1) if channels_first else x
    sizes = x.shape[-rank - 1 : -1]
    cells = [list(itertools.product(*window)) for window in itertools.product(*per_axis)]
    table = np.full((len(cells), max(map(len, cells))), -1)
    for row, window in zip(table, cells):
        inside = [c for c in window if all(0 <= i < n for i, n in zip(c, sizes))]
        row[: len(inside)] = [np.ravel_multi_index(c, sizes) for c in inside]
    values = x.reshape(*x.shape[: -rank - 1], -1, x.shape[-1])[..., table, :]
    has_data = (table >= 0)[..., None]
    if kind == "avg":
        counts = np.array([*map(len, cells)])[:, None] if count_padding else has_data.sum(1)
        results = [jnp.where(has_data, values, 0).sum(-2) / counts]
    else:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        values = jnp.where(has_data, values, -jnp.inf if is_float else jnp.iinfo(x.dtype).min)
        best = jnp.argmax(values, -2, keepdims=True)
        places = jnp.broadcast_to(table[..., None], values.shape)
        results = [jnp.take_along_axis(a, best, -2).squeeze(-2) for a in (values, places)]
    shape = (*x.shape[: -rank - 1], *map(len, per_axis), x.shape[-1])
    results = [result.reshape(shape) for result in results]
    results = [jnp.moveaxis(r, -1, -rank - 1) for r in results] if channels_first else results
    return results[0] if kind == "avg" else tuple(results)


def unpool(y, indices, size):
    """For [batch, positions, channels]; later values overwrite earlier ones."""
    source = np.full((len(y), size, y.shape[-1]), -1)
    for (n, position, c), index in np.ndenumerate(indices):
        source[n, index, c] = position
    return jnp.where(source >= 0, jnp.take_along_axis(y, np.maximum(source, 0), 1), 0)


def cross_entropy(
    logits,
    labels,
    weights=None,
    class_weights=None,
    reduction="none",
    label_smoothing=0.0,
    z_loss=0.0,
    softcap=None,
):
    classes = logits.shape[-1]
    logits = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
    weights = jnp.ones(logits.shape[:-1]) if weights is None else weights
    class_weights = jnp.ones(classes) if class_weights is None else class_weights
    targets, counted = labels, weights
    if labels.shape != logits.shape:
        targets, weights = jax.nn.one_hot(labels, classes), weights * (labels != -100)
        counted = weights * (targets @ class_weights)
    targets = optax.smooth_labels(targets, label_smoothing) * class_weights
    loss = optax.softmax_cross_entropy(logits, targets)
    loss = weights * (loss + z_loss * jax.nn.logsumexp(logits, -1) ** 2)
    return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / counted.sum()}[reduction]


def segments(name, data, ids, count):
    """One dense reduction for each segment, over the rows that a mask picks."""
    member = (ids == np.arange(count)[:, None]).reshape(count, len(ids), *[1] * (data.ndim - 1))
    sizes = member.sum(1)
    rows = jnp.broadcast_to(data, (count, *data.shape))
    if name in ("sum", "mean"):
        total = jnp.where(member, rows, 0).sum(1, dtype=data.dtype)
        return total / np.maximum(sizes, 1) if name == "mean" else total
    if name == "min":
        return -segments("max", -data, ids, count)
    masked = jnp.where(member, rows, -jnp.inf)
    if name == "max":
        return masked.max(1)
    if name == "argmax":
        leads = member & ((masked == masked.max(1, keepdims=True)) | jnp.isnan(masked))
        return jnp.where(sizes > 0, leads.argmax(1), -1)
    masked = jnp.where(sizes[:, None] > 0, masked, 0)
    if name == "softmax":
        return jnp.where(member, jax.nn.softmax(masked, 1), 0).sum(0)
    total = jax.nn.logsumexp(masked, 1) - (name == "logmeanexp") * np.log(np.maximum(sizes, 1))
    return jnp.where(sizes > 0, total, -jnp.inf)


def ids_from_lengths(lengths, rows):
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return np.concatenate([ids, np.full(rows - len(ids), -1)])


def bag(combiner, table, indices, ids, count, weights=None, ignore_index=None):
    ids = np.where(indices == ignore_index, -1, ids)
    rows = table[np.where(ids >= 0, indices, 0)]
    result = segments(combiner, rows if weights is None else rows * weights[:, None], ids, count)
    return jnp.where(np.isin(np.arange(count), ids)[:, None], result, 0)
