"""A fine-tuning step of Llama 3.2 1B: the loss on the answers, and every weight's gradient."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import fine_tuning
from benchmarks.workloads.baselines import attention, widen
from benchmarks.workloads.inputs import Ids, matrix, positive
from benchmarks.workloads.language_models import FASTEST, OURS, USUAL, Parts, Size
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import WHOLE_STEPS, Workload

QUERIES_PER_KEY, HEAD_WIDTH, ROTATION_BASE = 4, 64, 500_000
LLAMA, HIDDEN = Size(16, 4, 2048, 2048, 128_256), 8192


class Layer(NamedTuple):
    qkv: Any
    out: Any
    mlp_scale: Any
    gate_and_up: Any
    down: Any
    next_scale: Any  # of the norm before the next layer, or before the head


def _rotated(x: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    rates = np.float32(ROTATION_BASE ** -(np.arange(half) / half))
    angles = jnp.arange(x.shape[1], dtype=jnp.float32)[:, None, None] * rates
    cos, sin, (real, imaginary) = jnp.cos(angles), jnp.sin(angles), jnp.split(widen(x), 2, -1)
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    return jnp.concatenate(turned, -1).astype(x.dtype)


def _attention(size: Size, qkv: jax.Array) -> jax.Array:
    heads = max(size.width // HEAD_WIDTH, QUERIES_PER_KEY)
    split = qkv.reshape(*qkv.shape[:-1], -1, size.width // heads)
    queries, keys, values = jnp.split(split, [heads, heads + heads // QUERIES_PER_KEY], -2)
    return attention(_rotated(queries), _rotated(keys), values, is_causal=True)


def _loss(parts: Parts, size: Size, tokens: Any, labels: Any, table: Any, *weights: Any) -> Any:
    @jax.jit  # so that it is traced and lowered once
    def apply(layer: Layer, x: jax.Array, stream: jax.Array) -> tuple[jax.Array, jax.Array]:
        update = _attention(size, x @ layer.qkv) @ layer.out
        x, stream = parts.add_and_norm(update, stream, layer.mlp_scale)
        update = parts.gated(x @ layer.gate_and_up) @ layer.down
        return parts.add_and_norm(update, stream, layer.next_scale)

    first_scale, *flat = weights
    stream = parts.lookup(table, tokens)
    x = parts.norm(stream, first_scale)
    for start in range(0, len(flat), len(Layer._fields)):
        x, stream = apply(Layer(*flat[start : start + len(Layer._fields)]), x, stream)
    return parts.head(x.reshape(-1, size.width), table.T, labels.ravel())


def _plain(labels: Ids) -> dict[str, Parts]:
    on_all_rows = {"flax and optax": USUAL, "custom_vjp": FASTEST}
    return on_all_rows | {
        f"{name}, live rows": parts._replace(head=fine_tuning.on_live_rows(parts.head, labels))
        for name, parts in on_all_rows.items()
    }


def _step(size: Size, hidden: int, dtype: str) -> Workload:
    def make_labels() -> np.ndarray:
        """Prompts take from 30% to 70% of their sequences."""
        is_prompt = np.arange(size.length) < np.linspace([0.3], [0.7], size.batch) * size.length
        return np.where(is_prompt, np.int32(-100), following.make())

    (tokens, following, table), width = size.inputs(dtype), size.width
    gain, labels = positive(width), Ids(tokens.shape, make_labels)
    layer = Layer(
        qkv=matrix(dtype, width, width + 2 * width // QUERIES_PER_KEY),
        out=matrix(dtype, width, width),
        mlp_scale=gain,
        gate_and_up=matrix(dtype, width, 2 * hidden),
        down=matrix(dtype, hidden, width),
        next_scale=gain,
    )
    return Workload(
        f"fine-tuning, {dtype}, {size}, half ignored",
        WHOLE_STEPS,
        partial(_loss, OURS, size),
        {name: partial(_loss, parts, size) for name, parts in _plain(labels).items()},
        (tokens, labels, table, gain, *layer * size.layers),
    )


def workloads(scale: Scale) -> list[Workload]:
    if scale is not FULL:
        small = Size(2, 2, scale.batch(8192), 4 * scale.side(64), scale.width(8192))
        return [_step(small, scale.side(1024), scale.half)]
    one_layer = _step(LLAMA._replace(layers=1, batch=2, length=512), HIDDEN, "f32")
    return [dataclasses.replace(_step(LLAMA, HIDDEN, scale.half), checked_as=one_layer)]
