"""A collection of tables, id by id in float64 NumPy, and a batch with every kind of feature."""

import collections

import numpy as np

from jaxgpuops.tables import Bags, Feature, Table

TABLES = {"item": Table(37, 8), "user": Table(5, 8), "word": Table(11, 3), "idle": Table(2, 5)}
FEATURES = {
    "seen": Feature("item", "mean", ignore_index=-1),
    "history": Feature("item", None, ignore_index=3),
    "bought": Feature("item", "sqrtn"),
    "who": Feature("user"),
    "friends": Feature("user", "sum", ignore_index=0),
    "session": Feature("item", None),
    "title": Feature("word"),
}


def tables_and_batch(seed=0, size=4):
    rng = np.random.default_rng(seed)
    arrays = {k: rng.standard_normal((t.rows, t.width), np.float32) for k, t in TABLES.items()}

    def ragged(rows, capacity):
        lengths = rng.multinomial(capacity - 2, rng.dirichlet(np.full(size, 0.5)))
        return rng.integers(0, rows, capacity), lengths

    bought, lengths = ragged(37, 14)
    friends, counts = ragged(5, 21)
    batch = {
        "seen": np.where(rng.random((size, 5)) < 0.4, -1, rng.integers(0, 37, (size, 5))),
        "history": rng.integers(0, 6, (size, 3)),
        "bought": Bags(bought, lengths, weights=rng.uniform(0.5, 2, 14).astype(np.float32)),
        "who": rng.integers(0, 5, size),
        "friends": Bags(friends, offsets=1 + np.append(0, counts.cumsum())),
        "session": Bags(*ragged(37, 8)),
        "title": Bags(rng.integers(0, 11, (size, 2)), weights=rng.random((size, 2), np.float32)),
    }
    return arrays, batch


def uses(feature, given):
    """The shape of the result's leading axes, and each (place in it, row, factor)."""
    bags = given if isinstance(given, Bags) else Bags(given)
    ids = np.asarray(bags.indices)
    weights = np.ones(ids.shape) if bags.weights is None else np.asarray(bags.weights, np.float64)
    if bags.lengths is None and bags.offsets is None:
        shape = ids.shape[:-1] if feature.combiner and ids.ndim > 1 else ids.shape
        members = [(at[: len(shape)], at) for at in np.ndindex(ids.shape)]
    else:
        edges = np.append(0, np.cumsum(bags.lengths)) if bags.offsets is None else bags.offsets
        shape = (len(edges) - 1,) if feature.combiner else ids.shape
        spans = enumerate(map(range, edges[:-1], edges[1:]))
        members = [(b if feature.combiner else i, i) for b, span in spans for i in span]
    members = [(place, at) for place, at in members if ids[at] != feature.ignore_index]

    weights_by_place = collections.defaultdict(list)
    for place, at in members:
        weights_by_place[place].append(weights[at])

    def divisor(place):
        own = np.array(weights_by_place[place])
        return {"mean": own.sum(), "sqrtn": np.linalg.norm(own)}.get(feature.combiner, 1)

    return shape, [(place, ids[at], weights[at] / divisor(place)) for place, at in members]


def lookup(features, arrays, batch):
    pooled = {}
    for name, feature in features.items():
        table = np.asarray(arrays[feature.table], np.float64)
        shape, terms = uses(feature, batch[name])
        pooled[name] = np.zeros((*shape, table.shape[1]))
        for place, row, factor in terms:
            pooled[name][place] += factor * table[row] if 0 <= row < len(table) else np.nan
    return pooled


def row_gradients(features, arrays, batch, gradients):
    """Each table's gradient, and which of its rows are used."""
    sums = {name: np.zeros(array.shape) for name, array in arrays.items()}
    is_used = {name: np.zeros((len(array), 1), bool) for name, array in arrays.items()}
    for name, feature in features.items():
        gradient = np.asarray(gradients[name], np.float64)
        for place, row, factor in uses(feature, batch[name])[1]:
            if 0 <= row < len(sums[feature.table]):
                sums[feature.table][row] += factor * gradient[place]
                is_used[feature.table][row] = True
    return sums, is_used


def train(features, arrays, steps, name, rate, decay=0.0, max_norm=np.inf, accumulator=0.0):
    """The tables after each (batch, gradients) of `steps`."""
    eps, b1, b2 = 1e-8, 0.9, 0.999
    arrays = {key: np.asarray(array, np.float64) for key, array in arrays.items()}
    means, squares = dict.fromkeys(arrays, 0.0), dict.fromkeys(arrays, accumulator)
    for t, step in enumerate(steps, 1):
        sums, is_used = row_gradients(features, arrays, *step)
        for key, g in sums.items():
            is_used[key] &= np.isfinite(g).all(1, keepdims=True)
            g = np.where(is_used[key], g, 0)
            g = g / np.maximum(np.linalg.norm(g, axis=1, keepdims=True) / max_norm, 1)
            square = (g**2).mean(1, keepdims=True) if "rowwise" in name else g**2
            m, s, direction = means[key], squares[key], g
            if "adagrad" in name:
                s = s + square
                direction = g / (np.sqrt(s) + eps)
            if "adam" in name:
                m, s = b1 * m + (1 - b1) * g, b2 * s + (1 - b2) * square
                direction = m / (1 - b1**t) / (np.sqrt(s / (1 - b2**t)) + eps)
            w = arrays[key] - rate * (direction + decay * arrays[key])
            for kept, new in ((arrays, w), (means, m), (squares, s)):
                kept[key] = np.where(is_used[key], new, kept[key])
    return arrays
