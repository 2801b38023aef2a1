"""Graph ops as dense arithmetic on one-hot matrices of the edges' ends."""

import jax
import jax.numpy as jnp
import numpy as np

from tests import oracles


def _for_rows(weights, rows):
    return jnp.expand_dims(weights, range(weights.ndim, rows.ndim))


def weighted(rows, weights):
    return rows if weights is None else rows * _for_rows(weights, rows)


def segments(name, data, ids, count):
    """As `oracles.segments`, with products and deviations too."""
    member = (ids == np.arange(count)[:, None]).reshape(count, len(ids), *[1] * (data.ndim - 1))
    if name == "prod":
        return jnp.where(member, data, 1).prod(1)
    if name not in ("var", "std"):
        return oracles.segments(name, data, ids, count)
    deviations = jnp.where(member, data - oracles.segments("mean", data, ids, count)[:, None], 0)
    variance = jnp.square(deviations).sum(1) / np.maximum(member.sum(1), 1)
    least, most = jnp.where(member, data, np.inf).min(1), jnp.where(member, data, -np.inf).max(1)
    is_zero = least >= most  # the mean of equal rows may have been rounded
    return variance if name == "var" else ~is_zero * jnp.sqrt(jnp.where(is_zero, 1, variance))


def gather(x, ends, receivers, nodes):
    is_edge = (receivers >= 0) & (receivers < nodes)
    return jnp.where(_for_rows(is_edge, x), x[np.where(is_edge, ends, 0)], 0)


def aggregate(name, x, weights, senders, receivers, nodes):
    messages = weighted(gather(x, senders, receivers, nodes), weights)
    has_edges = np.isin(np.arange(nodes), receivers)
    return jnp.where(_for_rows(has_edges, x), segments(name, messages, receivers, nodes), 0)


def edge_dot(queries, keys, senders, receivers):
    ends = receivers, len(queries)
    return (gather(queries, receivers, *ends) * gather(keys, senders, *ends)).sum(-1)


def _attend(scores, values, bias, senders, receivers, nodes):
    weights = oracles.segments(
        "softmax", scores if bias is None else scores + bias, receivers, nodes
    )
    return aggregate("sum", values, weights, senders, receivers, nodes)


def attention(queries, keys, values, bias, senders, receivers):
    scores = edge_dot(queries, keys, senders, receivers) / np.sqrt(queries.shape[-1])
    return _attend(scores, values, bias, senders, receivers, len(queries))


def additive_attention(of_receivers, of_senders, values, bias, senders, receivers):
    ends = receivers, len(of_receivers)
    scores = gather(of_receivers, receivers, *ends) + gather(of_senders, senders, *ends)
    return _attend(jax.nn.leaky_relu(scores, 0.2), values, bias, senders, *ends)


def gatv2_attention(
    of_receivers, of_senders, vector, senders, receivers, values=None, edges=0, slope=0.2, bias=None
):
    ends = receivers, len(of_receivers)
    totals = gather(of_receivers, receivers, *ends) + gather(of_senders, senders, *ends) + edges
    scores = (vector * jax.nn.leaky_relu(totals, slope)).sum(-1)
    return _attend(scores, of_senders if values is None else values, bias, senders, *ends)


def masked(receivers, mask):
    """The receivers of a graph in which the masked edges are padding."""
    return np.where(mask, receivers, -1)
