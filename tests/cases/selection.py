"""Top-k, neighbours, farthest points and sampling, against sorts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from tests.cases.table import case, fixed, normal, tied, with_all_tests

LENGTHS = np.int32([3, 0, 20, 7])


def best(x, k):
    at = jnp.argsort(-x, stable=True)[..., :k]
    return jnp.take_along_axis(x, at, -1), at.astype(jnp.int32)


def segment_top_k(x, _lengths):
    ids = np.repeat(np.arange(5), [*LENGTHS, 2])
    values, rows = best(jnp.where(ids == np.arange(4)[:, None], x, -jnp.inf), 4)
    return values, jnp.where(values == -jnp.inf, -1, rows)


def grouped(queries, points):
    return jgo.nearest(queries, points, 2), jgo.farthest_points(points, 3)


def grouped_by_sorting(queries, points):
    scores, at = best(-jnp.square(queries[..., None, :] - points).sum(-1), 2)
    distances, chosen = jnp.square(points[:, None] - points).sum(-1), jnp.zeros(1, jnp.int32)
    for _ in range(2):
        chosen = jnp.append(chosen, best(distances[chosen].min(0), 1)[1])
    return (-scores, at), chosen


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
    "nearest and farthest_points",
    grouped,
    grouped_by_sorting,
    normal(4, 2, 3),
    normal(12, 3),
    batched=with_all_tests(0),
)
case(
    "sample",
    sample,
    sample_by_log_softmax,
    normal(4, 12),
    lambda _, dtype: np.array(0.75, dtype),
    batched=with_all_tests(0),
)
