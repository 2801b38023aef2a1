"""Parts of real training steps, in which the ops stand beside code that XLA can fuse."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads import activations, heads, updates, windows
from benchmarks.workloads.baselines import IN_BOUNDS, mean_square
from benchmarks.workloads.inputs import Floats, table_ids
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Workload

GROUP = "training steps"
LEARNING_RATE = 1e-6
STEM_POOL: dict[str, Any] = dict(window_shape=(3, 3), strides=(2, 2), padding="SAME")
STEM_WINDOWS = dict.fromkeys((1, 2), windows.Window(3, 2, high=1))  # the same, on even sides

convolve = partial(
    jax.lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def _weights(scale: Scale, *shape: int) -> Floats:
    return Floats(shape, scale.half, 0.03)


def _stem(scale: Scale) -> Workload:
    def loss(pool: Function, images: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
        x = jax.nn.relu(pool(convolve(images, first, (2, 2))))  # the same as a ReLU before the pool
        return mean_square(convolve(x, second, (1, 1)))

    pools = {
        "flax": partial(nn.max_pool, **STEM_POOL),
        "custom_vjp": partial(windows.by_gathering, "max", STEM_WINDOWS),
    }
    shape, channels = scale.images(256, 224, 224, 3), scale.side(64)
    return Workload(
        f"CNN stem, {shape[0]} images of {shape[1]} x {shape[2]}, ReLU last",
        GROUP,
        partial(jgo.max_pool, **STEM_POOL),
        pools,
        (
            Floats(shape, scale.half, has_gradient=False),
            _weights(scale, 7, 7, 3, channels),
            _weights(scale, 3, 3, channels, channels),
        ),
    ).inside(loss)


def _language_model(scale: Scale) -> Workload:
    def with_parts(gated: Function, head: Function) -> Function:
        return lambda x, up, gate, table, labels: head(gated(x @ gate, x @ up), table.T, labels)

    tokens, hidden, classes = scale.batch(16384), scale.side(1024), scale.width(65536)
    variants = heads.variants(classes)
    plain = {name: with_parts(activations.gated, head) for name, head in variants.items()}
    plain["online custom_vjp, gate checkpoint"] = with_parts(
        jax.checkpoint(activations.gated), variants["online custom_vjp"]
    )
    return Workload(
        f"language-model head, {tokens} x {hidden} x {classes}, tied table",
        GROUP,
        with_parts(jgo.gated, partial(jgo.linear_cross_entropy, reduction="mean")),
        plain,
        (
            Floats((tokens, hidden), scale.half),
            _weights(scale, hidden, hidden),
            _weights(scale, hidden, hidden),
            _weights(scale, classes, hidden),
            table_ids((tokens,), classes),
        ),
    )


def _loss(bags: jax.Array) -> jax.Array:
    return jnp.square(bags - 1).sum()


def _fused_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    optimizer, slopes = jgo.tables.sgd(LEARNING_RATE), jax.grad(lambda pooled: _loss(*pooled))
    return updates.with_a_collection(optimizer, {"rows": table}, indices, slopes)["rows"]


def _sparse_step(table: jax.Array, indices: jax.Array, size: int | None = None) -> jax.Array:
    rows = jgo.sparse.select(table, indices, size=size)
    gradient = jax.grad(lambda values: _loss(jgo.embedding_bag(values, rows.indices)))(rows.values)
    return jgo.sparse.sgd(table, rows, gradient, LEARNING_RATE)


def _bounded_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    """A quarter to a third of Zipf's ids are distinct."""
    return _sparse_step(table, indices, size=indices.size * 3 // 8)


def _dense_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table - LEARNING_RATE * jax.grad(lambda table: _loss(table[indices].sum(1)))(table)


def _scatter_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    gradient = jax.grad(lambda rows: _loss(rows.sum(1)))(table[indices])
    return table.at[indices].add(-LEARNING_RATE * gradient)


def _sorted_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    changes = -LEARNING_RATE * jax.grad(_loss)(table[indices].sum(1))
    bags = jnp.arange(indices.size) // indices.shape[1]
    rows, bags = jax.lax.sort_key_val(indices.ravel(), bags)
    return table.at[rows].add(changes[bags], indices_are_sorted=True, mode=IN_BOUNDS)


def _recommender(scale: Scale, ours: Function, suffix: str = "") -> Workload:
    bags, table = scale.batch(65536), scale.batch(2**22)
    return Workload(
        f"recommender, f32[{table}, 128], {bags} bags of 32, SGD{suffix}",
        GROUP,
        ours,
        {"scatter": _scatter_step, "sorted scatter": _sorted_step, "dense": _dense_step},
        (Floats((table, 128), "f32", 0.03), table_ids((bags, 32), table)),
        updates=1,
    )


def _mlp(scale: Scale, name: str) -> Workload:
    def loss(biased: Function, x: Any, first: Any, bias: Any, second: Any) -> jax.Array:
        return mean_square(biased(x @ first, bias) @ second)

    tokens, width, hidden = scale.batch(16384), scale.side(1024), scale.width(4096)
    return Workload(
        f"a lone {name} in an MLP, {tokens} x {width} x {hidden}",
        GROUP,
        lambda x, bias: getattr(jgo, name)(x + bias),
        activations.variants(name, biased=True),
        (
            Floats((tokens, width), scale.half),
            _weights(scale, width, hidden),
            _weights(scale, hidden),
            _weights(scale, hidden, width),
        ),
    ).inside(loss)


def workloads(scale: Scale) -> list[Workload]:
    return [
        _stem(scale),
        _language_model(scale),
        _recommender(scale, _fused_step),
        _recommender(scale, _sparse_step, ", with jgo.sparse"),
        _recommender(scale, _bounded_step, ", with jgo.sparse and a size"),
        _mlp(scale, "gelu"),
        _mlp(scale, "relu"),
    ]
