"""A bad argument is refused while tracing, with the op, the argument, its value and a remedy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops import primitives

pytestmark = pytest.mark.every_case_in_ci

image, rows, ids = np.ones((2, 6, 6, 3), np.float32), np.ones((4, 5), np.float32), np.arange(4)
graph, segments = jgo.graph.Graph.from_edges(ids, ids, 4), jgo.Segments.from_ids(ids, 4)
collection = jgo.tables.Collection({"t": jgo.tables.Table(4, 2)}, {"f": jgo.tables.Feature("t")})

CALLS = {
    "Graph.from_edges: senders has shape .3,.": lambda: graph.from_edges(ids[:3], ids, 4),
    "Graph.from_edges: receivers has dtype float32": lambda: graph.from_edges(ids, rows[:, 0], 4),
    "Graph.from_edges: num_senders=-1. Pass": lambda: graph.from_edges(ids, ids, 4, num_senders=-1),
    "Segments.from_lengths: rows=2.5. Pass": lambda: segments.from_lengths(ids, 2.5),
    "segment_sum: segment_ids is a Segments .* 3 rows": lambda: jgo.segment_sum(rows[:3], segments),
    "segment_std: num_segments=5, .* Leave": lambda: jgo.segment_std(rows, segments, 5),
    "gather: end='source' .*senders": lambda: jgo.graph.gather(graph, rows, "source"),
    "aggregate: graph is a tuple. Pass": lambda: jgo.graph.aggregate((ids, ids), rows),
    "aggregate: x has shape .5, 4.. Pass .4": lambda: jgo.graph.aggregate(graph, rows.T),
    "aggregate: reduce='add' .*sum": lambda: jgo.graph.aggregate(graph, rows, reduce="add"),
    "aggregate: weights has shape .4, 2.. Pass shape .4,. or .4, 5.": lambda: jgo.graph.aggregate(
        graph, rows, weights=rows[:, :2]
    ),
    "edge_dot: keys has shape .4, 2.": lambda: jgo.graph.edge_dot(graph, rows, rows[:, :2]),
    "edge_softmax: scores has shape .5, 4.": lambda: jgo.graph.edge_softmax(graph, rows.T),
    "attention: bias has shape .4, 5.. Pass": lambda: jgo.graph.attention(
        graph, rows, rows, rows, bias=rows
    ),
    "additive_attention: values has shape .4, 5.. Pass": lambda: jgo.graph.additive_attention(
        graph, rows, rows, rows
    ),
    "max_pool: window_shape=2 .* Pass one size per axis": lambda: jgo.max_pool(image, 2),
    "max_pool: window_shape=.7, 2. .* Use a smaller": lambda: jgo.max_pool(image, (7, 2)),
    "max_pool: window_shape=.3, 3. spans 7": lambda: jgo.max_pool(image, (3, 3), dilation=3),
    "max_pool: window_shape=.0, 2. .* positive": lambda: jgo.max_pool(image, [0, 2]),
    "max_pool: window_shape=.1, 1, 1, 1. .* 1 to 3": lambda: jgo.max_pool(image, (1, 1, 1, 1)),
    "max_pool: .* shape .4, 5.. Add a channel axis": lambda: jgo.max_pool(rows, (2, 2)),
    "max_pool: strides=0 .* positive": lambda: jgo.max_pool(image, (2, 2), 0),
    "max_pool: strides=.1, 1, 1. .* 2 of them": lambda: jgo.max_pool(image, (2, 2), (1, 1, 1)),
    "max_pool: layout='NCHW' .*channels_first": lambda: jgo.max_pool(image, (2, 2), layout="NCHW"),
    "avg_pool: padding='FULL' .*SAME": lambda: jgo.avg_pool(image, (2, 2), padding="FULL"),
    "avg_pool: padding=-1 .* >= 0": lambda: jgo.avg_pool(image, (2, 2), padding=-1),
    "avg_pool: beta=1 .* Pass blend": lambda: jgo.avg_pool(image, (2, 2), beta=1),
    "avg_pool: blend has shape .* Pass shape": lambda: jgo.avg_pool(
        image, (2, 2), beta=1, blend=image
    ),
    "avg_pool: alpha=.* traced.* Python value": lambda: jax.jit(
        lambda a: jgo.avg_pool(image, (2, 2), alpha=a)
    )(2.0),
    "adaptive_avg_pool: output_shape=.0, 1.": lambda: jgo.adaptive_avg_pool(image, (0, 1)),
    "max_unpool: indices has dtype float32. Cast": lambda: jgo.max_unpool(rows, rows, (9,)),
    "relu: bias has shape .4,.. Pass shape .5,.": lambda: jgo.relu(rows, bias=rows[:, 0]),
    "tanh: dtype complex64 .* Cast": lambda: jgo.tanh(rows.astype(np.complex64)),
    "gated: activation='mish' .*silu": lambda: jgo.gated(rows, rows, "mish"),
    "gated: up has shape": lambda: jgo.gated(rows, rows[0]),
    "gated: gate has shape .4, 5.* Pass up": lambda: jgo.gated(rows),
    "avg_pool: divisor=0 .* other than 0": lambda: jgo.avg_pool(image, (2, 2), divisor=0),
    "l2_loss: weights has shape .4,.. Pass one": lambda: jgo.l2_loss(rows, rows, weights=ids),
    "rms_norm: scale has shape .4,.. Pass shape .5,.": lambda: jgo.rms_norm(rows, rows[:, 0]),
    "rms_norm: residual has shape .2, 5.. Pass": lambda: jgo.rms_norm(rows, residual=rows[:2]),
    "rms_norm: x has shape ... Give it": lambda: jgo.rms_norm(1.0),
    "layer_norm: bias has shape .2, 5.. Pass shape": lambda: jgo.layer_norm(rows, bias=rows[:2]),
    "layer_norm: epsilon=-1 .* at least 0": lambda: jgo.layer_norm(rows, epsilon=-1),
    "group_norm: num_groups=2 .* divisor of 3, or check": lambda: jgo.group_norm(image, 2),
    "group_norm: scale has shape .5,.. Pass shape .3,.": lambda: jgo.group_norm(image, 3, rows[0]),
    "group_norm: x has shape .5,.. Give it a batch": lambda: jgo.group_norm(rows[0], 1),
    "group_norm: activation='mish' .*silu": lambda: jgo.group_norm(image, 1, activation="mish"),
    "softmax: axis=2 .* from -2 to 1": lambda: jgo.softmax(rows, 2),
    "softmax: where has dtype float32. Pass a boolean": lambda: jgo.softmax(rows, where=rows),
    "softmax: where has shape .4,.": lambda: jgo.softmax(rows, where=ids > 0),
    "softmax: implementation='cuda' .*'triton'": lambda: jgo.softmax(rows, implementation="cuda"),
    "use_implementation: name='fast' .*'xla'": lambda: jgo.use_implementation("fast"),
    "cross_entropy: labels is float32.4.. Pass integer": lambda: jgo.cross_entropy(
        rows, rows[:, 0]
    ),
    "cross_entropy: labels is int32.4, 1.": lambda: jgo.cross_entropy(rows, ids[:, None]),
    "cross_entropy: reduction='avg' .*'mean'": lambda: jgo.cross_entropy(
        rows, ids, reduction="avg"
    ),
    "cross_entropy: weights has shape": lambda: jgo.cross_entropy(rows, ids, weights=rows[0]),
    "cross_entropy: class_weights has shape": lambda: jgo.cross_entropy(
        rows, ids, class_weights=ids
    ),
    "cross_entropy: label_smoothing=2 .* 0 to 1": lambda: jgo.cross_entropy(
        rows, ids, label_smoothing=2
    ),
    "cross_entropy: softcap=0 ": lambda: jgo.cross_entropy(rows, ids, softcap=0),
    "linear_cross_entropy: x has shape .*table.T": lambda: jgo.linear_cross_entropy(
        rows, rows, ids, reduction="sum"
    ),
    "linear_cross_entropy: labels has shape .4, 4.* linear_kl_divergence": lambda: (
        jgo.linear_cross_entropy(rows, rows.T, rows @ rows.T, reduction="sum")
    ),
    "linear_cross_entropy: logits_dtype='float16' .* cast x": lambda: jgo.linear_cross_entropy(
        rows, rows.T, ids, reduction="sum", logits_dtype="float16"
    ),
    "linear_cross_entropy: z_loss has shape .4,.": lambda: jgo.linear_cross_entropy(
        rows, rows.T, ids, reduction="sum", z_loss=jnp.ones(4)
    ),
    "linear_log_probs: temperature=0 .* > 0": lambda: jgo.linear_log_probs(
        rows, rows.T, ids, temperature=0
    ),
    "linear_token_loss: loss is a ndarray. Pass a function": lambda: jgo.linear_token_loss(
        rows, rows.T, ids, ids, reduction="sum"
    ),
    "linear_token_loss: loss returns .* as extras": lambda: jgo.linear_token_loss(
        lambda stats: stats.log_prob * rows[:, 0], rows, rows.T, ids, reduction="sum"
    ),
    "linear_token_loss: extras.0. has shape .5,.": lambda: jgo.linear_token_loss(
        lambda stats, extra: extra, rows, rows.T, ids, rows[0], reduction="sum"
    ),
    "linear_kl_divergence: beta=2 .* 0 to 1": lambda: jgo.linear_kl_divergence(
        rows, rows.T, rows, rows.T, reduction="sum", beta=2
    ),
    "linear_kl_divergence: teacher_kernel has .* student's classes": lambda: (
        jgo.linear_kl_divergence(rows, rows.T, rows, rows.T[:, 1:], reduction="sum")
    ),
    "embedding_lookup: out_sharding=.* explicit mesh": lambda: jgo.embedding_lookup(
        rows, ids, out_sharding=jax.P("x")
    ),
    "squared_error: targets has shape .4, 1..*not broadcast": lambda: jgo.squared_error(
        rows, rows[:, :1]
    ),
    "sigmoid_binary_cross_entropy: pos_weight has shape": lambda: jgo.sigmoid_binary_cross_entropy(
        rows, rows, pos_weight=ids
    ),
    "segment_sum: got none .* exactly one": lambda: jgo.segment_sum(rows),
    "segment_sum: got .'lengths', 'offsets'.": lambda: jgo.segment_sum(
        rows, lengths=ids, offsets=ids
    ),
    "segment_sum: num_segments=None.* traced.* Pass": lambda: jax.jit(jgo.segment_sum)(rows, ids),
    "segment_sum: num_segments=-1. Pass": lambda: jgo.segment_sum(rows, ids, -1),
    "segment_sum: num_segments=.* traced": lambda: jax.jit(jgo.segment_sum)(rows, ids, 4),
    "segment_max: segment_ids has shape .3,.": lambda: jgo.segment_max(rows, ids[1:], 4),
    "segment_max: num_segments=4, but offsets describes 3": lambda: jgo.segment_max(
        rows, num_segments=4, offsets=ids
    ),
    "segment_mean: lengths has dtype float32": lambda: jgo.segment_mean(rows, lengths=rows[0]),
    "embedding_bag: combiner='min' .*'max'": lambda: jgo.embedding_bag(rows, ids, combiner="min"),
    "embedding_bag: weights .* Pass combiner='sum'": lambda: jgo.embedding_bag(
        rows, ids, combiner="max", weights=ids
    ),
    "embedding_bag: indices has shape .1, 4.": lambda: jgo.embedding_bag(
        rows, ids[None], lengths=ids
    ),
    "sgd: rows is a .* `select`": lambda: jgo.sparse.sgd(rows, ids, rows, 0.1),
    "attention: bias has dtype bool.*jnp.where.mask": lambda: jgo.graph.attention(
        graph, rows, rows, rows, bias=ids > 0
    ),
    "linear_log_probs: bias has dtype bool": lambda: jgo.linear_log_probs(
        rows, rows.T, ids, bias=ids > 0
    ),
    "relu: bias has dtype bool": lambda: jgo.relu(rows, bias=rows[0] > 0),
    "layer_norm: bias has dtype bool": lambda: jgo.layer_norm(rows, bias=rows[0] > 0),
    "layer_norm: there is no argument 'colour'. Pass .*scale": lambda: jgo.layer_norm(
        rows, colour=jnp.bfloat16
    ),
    "rms_norm: there is no argument 'eps.*mean epsilon": lambda: jgo.rms_norm(rows, epsilom=1e-5),
    "gated: up is a str. .* by name: .'activation'": lambda: jgo.gated(rows, "silu"),
    "segment_sum: weights is a str": lambda: jgo.segment_sum(rows, ids, 4, weights="none"),
    "cross_entropy: ignore_index=1.5 .* one integer": lambda: jgo.cross_entropy(
        rows, ids, ignore_index=1.5
    ),
    "linear_cross_entropy: ignore_index=.0, 1. .* jnp.where": lambda: jgo.linear_cross_entropy(
        rows, rows.T, ids, reduction="sum", ignore_index=(0, 1)
    ),
    "embedding_bag: ignore_index=True": lambda: jgo.embedding_bag(rows, ids, ignore_index=True),
    "embedding_lookup: ignore_index=1.0": lambda: jgo.embedding_lookup(rows, ids, ignore_index=1.0),
    "select: ignore_index='pad'": lambda: jgo.sparse.select(rows, ids, ignore_index="pad"),
    "embedding_bag: indices is a tuple of 2 .* by name": lambda: jgo.embedding_bag(
        rows, (ids, ids)
    ),
    "Collection.lookup: feature 'f': got a tuple .* Bags.ids, lengths": lambda: collection.lookup(
        collection.init(jax.random.key(0)), {"f": (ids, ids)}
    ),
    "sgd: learning_rate is a function.* `schedule.step.`": lambda: jgo.sparse.sgd(
        rows, jgo.sparse.select(rows, ids), rows, lambda step: 0.1
    ),
    "add: shapes .* do not broadcast": lambda: primitives.add(rows, rows.T),
    "matmul: a has shape .4, 5. and b .4, 5.": lambda: primitives.matmul(rows, rows),
    "matmul: precision='best' .*'highest'": lambda: primitives.matmul(
        rows, rows.T, precision="best"
    ),
    "sum: axis=.0, -2. names an axis twice": lambda: primitives.sum(rows, (0, -2)),
    "transpose: axes=.0,. leaves some out": lambda: primitives.transpose(rows, (0,)),
    "reshape: shape=.3, -1. .* size 20": lambda: primitives.reshape(rows, (3, -1)),
    "broadcast_to: array has shape": lambda: primitives.broadcast_to(rows, (5,)),
    "arange: step=0": lambda: primitives.arange(0, 4, 0),
    "normal: dtype=int32": lambda: primitives.normal(jax.random.key(0), (2,), jnp.int32),
}


@pytest.mark.parametrize("message", CALLS)
def test_refused(message):
    with pytest.raises((ValueError, TypeError), match=re.compile(message)):
        CALLS[message]()
