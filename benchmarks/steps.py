"""Parts of real training steps, in which the ops stand beside code that XLA can fuse."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import Floats, Ids, Workload
from jaxgpuops._core.arguments import widen

GROUP = "training steps"


def _stem(
    pool: Callable[..., jax.Array], images: jax.Array, first: jax.Array, second: jax.Array
) -> jax.Array:
    convolve = partial(
        jax.lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    x = pool(jax.nn.relu(convolve(images, first, (2, 2))), (3, 3), (2, 2), "SAME")
    return jnp.square(widen(convolve(x, second, (1, 1)))).mean()


def _head(
    fused: bool, x: jax.Array, up: jax.Array, gate: jax.Array, table: jax.Array, labels: jax.Array
) -> jax.Array:
    if fused:
        hidden = jgo.gated(x @ gate, x @ up)
        return jgo.linear_cross_entropy(hidden, table.T, labels, reduction="mean")
    logits = widen((jax.nn.silu(x @ gate) * (x @ up)) @ table.T)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _mlp(
    gelu: Callable[..., jax.Array],
    x: jax.Array,
    first: jax.Array,
    bias: jax.Array,
    second: jax.Array,
) -> jax.Array:
    return jnp.square(widen(gelu(x @ first + bias) @ second)).mean()


def _score(bags: jax.Array) -> jax.Array:
    return jnp.square(bags - 1).sum()


def _sparse_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    rows = jgo.sparse.select(table, indices)
    gradient = jax.grad(lambda values: _score(jgo.embedding_bag(values, rows.indices)))(rows.values)
    return jgo.sparse.sgd(table, rows, gradient, 1e-6)


def _dense_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table - 1e-6 * jax.grad(lambda table: _score(table[indices].sum(1)))(table)


def _scatter_step(table: jax.Array, indices: jax.Array) -> jax.Array:
    gradient = jax.grad(lambda rows: _score(rows.sum(1)))(table[indices])
    return table.at[indices].add(-1e-6 * gradient)


def steps(n: Callable[[int], int], dtype: Any) -> list[Workload]:
    def weights(*shape: int) -> Floats:
        return Floats(shape, dtype, 0.03)

    tokens, bags, table = n(16384), n(65536), n(2**22)
    return [
        Workload(
            f"CNN stem, {n(256)} images of 224 x 224",
            GROUP,
            partial(_stem, jgo.max_pool),
            {"flax": partial(_stem, nn.max_pool)},
            (
                Floats((n(256), 224, 224, 3), dtype, has_gradient=False),
                weights(7, 7, 3, 64),
                weights(3, 3, 64, 64),
            ),
            rereads=None,
        ),
        Workload(
            f"language-model head, {tokens} x 1024 x 65536, tied table",
            GROUP,
            partial(_head, True),
            {"optax": partial(_head, False)},
            (
                Floats((tokens, 1024), dtype),
                weights(1024, 1024),
                weights(1024, 1024),
                weights(65536, 1024),
                Ids((tokens,), partial(data.table_ids, tokens, 65536)),
            ),
            rereads=None,
        ),
        Workload(
            f"recommender, f32[{table}, 128], {bags} bags of 32, SGD",
            GROUP,
            _sparse_step,
            {"scatter": _scatter_step, "dense": _dense_step},
            (
                Floats((table, 128), jnp.float32, 0.03),
                Ids((bags, 32), lambda: data.table_ids(32 * bags, table).reshape(bags, 32)),
            ),
            rereads=None,
            updates=True,
        ),
        Workload(
            f"a lone gelu in an MLP, {tokens} x 1024 x 4096",
            GROUP,
            partial(_mlp, jgo.gelu),
            {"jax": partial(_mlp, jax.nn.gelu)},
            (
                Floats((tokens, 1024), dtype),
                weights(1024, 4096),
                weights(4096),
                weights(4096, 1024),
            ),
            rereads=None,
        ),
    ]
