"""Parts of real training steps, in which the ops stand beside code that XLA can fuse."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import activations, heads, recommenders, windows
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.segments import IN_BOUNDS
from benchmarks.workloads.spec import (
    DTYPES,
    Floats,
    Function,
    Ids,
    Variants,
    Workload,
    widen,
)
from jaxgpuops.tables import Collection, Feature, Table

GROUP = "training steps"
LEARNING_RATE = 1e-6
STEM_POOL: dict[str, Any] = dict(window_shape=(3, 3), strides=(2, 2), padding="SAME")
STEM_WINDOWS = windows.Windows((1, 2), size=3, stride=2, low=0, high=1)  # the same, on even sides

convolve = partial(
    jax.lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
)


def _weights(scale: Scale, *shape: int) -> Floats:
    return Floats(shape, DTYPES[scale.half], 0.03)


def _stem(scale: Scale) -> Workload:
    def loss(pool: Function, images: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
        x = jax.nn.relu(pool(convolve(images, first, (2, 2))))  # the same as a ReLU before the pool
        return jnp.square(widen(convolve(x, second, (1, 1)))).mean()

    pools = {
        "flax": partial(nn.max_pool, **STEM_POOL),
        "custom_vjp": partial(windows.by_gathering, "max", STEM_WINDOWS),
    }
    shape, channels = scale.images(256, 224, 224, 3), scale.side(64)
    return Workload(
        f"CNN stem, {shape[0]} images of {shape[1]} x {shape[2]}, ReLU last",
        GROUP,
        partial(loss, partial(jgo.max_pool, **STEM_POOL)),
        {name: partial(loss, pool) for name, pool in pools.items()},
        (
            Floats(shape, DTYPES[scale.half], has_gradient=False),
            _weights(scale, 7, 7, 3, channels),
            _weights(scale, 3, 3, channels, channels),
        ),
        rereads=None,
    )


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
            Floats((tokens, hidden), DTYPES[scale.half]),
            _weights(scale, hidden, hidden),
            _weights(scale, hidden, hidden),
            _weights(scale, classes, hidden),
            Ids((tokens,), partial(data.table_ids, tokens, classes)),
        ),
        rereads=None,
        optional=tuple(heads.TOKAMAX),
    )


def _score(bags: jax.Array) -> jax.Array:
    return jnp.square(bags - 1).sum()


def _fused_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    """With one stripe, a collection's buffer is the table as it is."""
    tables, features = {"t": Table(*table.shape, table.dtype)}, {"f": Feature("t")}
    collection = Collection(tables, features, jgo.tables.sgd(LEARNING_RATE), stripes=1)
    state, batch = recommenders.as_state(collection, rows=table), {"f": indices}
    gradient = jax.grad(_score)(collection.lookup(state, batch)["f"])
    [arrays] = collection.update(state, batch, {"f": gradient})["buffers"].values()
    return arrays["rows"]


def _sparse_step(table: jax.Array, indices: jax.Array, size: int | None = None) -> jax.Array:
    rows = jgo.sparse.select(table, indices, size=size)
    gradient = jax.grad(lambda values: _score(jgo.embedding_bag(values, rows.indices)))(rows.values)
    return jgo.sparse.sgd(table, rows, gradient, LEARNING_RATE)


def _bounded_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    """A quarter to a third of Zipf's ids are distinct."""
    return _sparse_step(table, indices, size=indices.size * 3 // 8)


def _dense_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table - LEARNING_RATE * jax.grad(lambda table: _score(table[indices].sum(1)))(table)


def _scatter_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    gradient = jax.grad(lambda rows: _score(rows.sum(1)))(table[indices])
    return table.at[indices].add(-LEARNING_RATE * gradient)


def _sorted_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    changes = -LEARNING_RATE * jax.grad(_score)(table[indices].sum(1))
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
        (
            Floats((table, 128), jnp.float32, 0.03),
            Ids((bags, 32), lambda: data.table_ids(32 * bags, table).reshape(bags, 32)),
        ),
        rereads=None,
        updates=1,
    )


def _mlp(scale: Scale, name: str) -> Workload:
    def with_activation(biased: Function) -> Function:
        def loss(x: jax.Array, first: jax.Array, bias: jax.Array, second: jax.Array) -> jax.Array:
            return jnp.square(widen(biased(x @ first, bias) @ second)).mean()

        return loss

    tokens, width, hidden = scale.batch(16384), scale.side(1024), scale.width(4096)
    variants: Variants = activations.variants(name, biased=True)
    return Workload(
        f"a lone {name} in an MLP, {tokens} x {width} x {hidden}",
        GROUP,
        with_activation(lambda x, bias: getattr(jgo, name)(x + bias)),
        {label: with_activation(biased) for label, biased in variants.items()},
        (
            Floats((tokens, width), DTYPES[scale.half]),
            _weights(scale, width, hidden),
            _weights(scale, hidden),
            _weights(scale, hidden, width),
        ),
        rereads=None,
    )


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
