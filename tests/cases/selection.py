"""Top-k, neighbours, farthest points and sampling, against sorts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from tests.cases.table import case, fixed, normal, tied
from tests.support import SELECTION

# These rows' transforms are slow to compile, so CI has only those of tests/ops/selection.
BATCHED_IF_ALL = (0,) if SELECTION == "all" else None
LENGTHS = np.int32([3, 0, 20, 7])


def best(x, k):
    at = jnp.argsort(-x, stable=True)[..., :k]
    return jnp.take_along_axis(x, at, -1), at.astype(jnp.int32)


def segment_top_k(x, _lengths):
    ids = np.repeat(np.arange(5), [*LENGTHS, 2])
    values, rows = best(jnp.where(ids == np.arange(4)[:, None], x, -jnp.inf), 4)
    return values, jnp.where(values == -jnp.inf, -1, rows)


def nearest(queries, points):
    scores, at = best(-jnp.square(queries[..., None, :] - points).sum(-1), 2)
    return -scores, at


def farthest_points(points):
    distances = jnp.square(points[:, :, None] - points[:, None]).sum(-1)
    chosen = jnp.zeros((len(points), 1), jnp.int32)
    for _ in range(2):
        gaps = jnp.take_along_axis(distances, chosen[..., None], 1).min(1)
        chosen = jnp.concatenate([chosen, best(gaps, 1)[1]], 1)
    return chosen


def sample(logits, temperature):
    """Each row has the same key, so that its draw does not depend on the batch."""
    draw = partial(jgo.sample, np.uint32([0, 1]), temperature=temperature, min_p=0.05)
    return jax.vmap(draw)(logits)[::-1]


def sample_by_log_softmax(logits, temperature):
    """The token is ours. `test_sample.py` tests how tokens are distributed."""
    _, token = sample(*jax.lax.stop_gradient((logits, temperature)))
    logits = logits / temperature
    is_kept = logits >= logits.max(1, keepdims=True) + np.log(0.05)
    return jnp.take_along_axis(jax.nn.log_softmax(logits, 1, is_kept), token[:, None], 1)[
        :, 0
    ], token


case("top_k", partial(jgo.top_k, k=3), partial(best, k=3), normal(4, 12), batched=(0,))
case(
    "segment_top_k",
    lambda x, lengths: jgo.segment_top_k(x, 4, lengths=lengths),
    segment_top_k,
    tied(32),
    fixed(LENGTHS),
)
case(
    "nearest",
    partial(jgo.nearest, k=2),
    nearest,
    normal(4, 2, 3),
    normal(12, 3),
    batched=BATCHED_IF_ALL,
)
case("farthest_points", partial(jgo.farthest_points, count=3), farthest_points, normal(4, 8, 3))
case(
    "sample",
    sample,
    sample_by_log_softmax,
    normal(4, 12),
    lambda _, dtype: np.array(0.75, dtype),
    batched=BATCHED_IF_ALL,
)
