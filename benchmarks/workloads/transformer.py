"""A fine-tuning step of Llama 3.2 1B: the loss on the answers, and every weight's gradient."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import activations, fine_tuning, norms
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import (
    DTYPES,
    WHOLE_STEPS,
    Floats,
    Function,
    Ids,
    Workload,
    widen,
)

QUERIES_PER_KEY, ROTATION_BASE = 4, 500_000


class Size(NamedTuple):
    layers: int
    batch: int
    length: int
    width: int
    hidden: int
    classes: int
    head_width: int


LLAMA = Size(16, 4, 2048, 2048, 8192, 128_256, 64)


class Parts(NamedTuple):
    lookup: Function
    norm: Function  # (x, scale)
    add_and_norm: Function  # (x, residual, scale) -> (normed, x + residual)
    gated: Function  # of one array with the gate and `up`
    head: Function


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
    """The same for every contender."""
    heads = size.width // size.head_width
    split = qkv.reshape(*qkv.shape[:-1], -1, size.head_width)
    queries, keys, values = jnp.split(split, [heads, heads + heads // QUERIES_PER_KEY], -2)
    on_cudnn = qkv.dtype == jnp.bfloat16 and jax.default_backend() == "gpu"
    attended = jax.nn.dot_product_attention(
        _rotated(queries),
        _rotated(keys),
        values,
        is_causal=True,
        implementation="cudnn" if on_cudnn else "xla",
    )
    return attended.reshape(*qkv.shape[:-1], -1)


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
    """What is usual, and what is fastest in the rows of each op."""

    def with_norm(name: str) -> tuple[Function, Function]:
        norm = norms.variants("rms_norm")[name]
        return norm, norms.after_residual(norm)

    lookup, split = partial(jnp.take, axis=0), activations.split_and_gate
    heads = fine_tuning.IGNORING
    on_all_rows = {
        "flax and optax": Parts(lookup, *with_norm("flax"), split, heads["optax"]),
        "custom_vjp": Parts(
            lookup, *with_norm("custom_vjp"), jax.checkpoint(split), heads["online custom_vjp"]
        ),
    }
    return on_all_rows | {
        f"{name}, live rows": parts._replace(head=fine_tuning.on_live_rows(parts.head, labels))
        for name, parts in on_all_rows.items()
    }


def _step(size: Size, dtype: str) -> Workload:
    def matrix(rows: int, columns: int) -> Floats:
        return Floats((rows, columns), DTYPES[dtype], rows**-0.5)

    def make_tokens() -> np.ndarray:
        return data.table_ids(size.batch * size.length, size.classes).reshape(shape)

    def make_labels() -> np.ndarray:
        """Prompts take from 30% to 70% of their sequences."""
        is_prompt = np.arange(size.length) < np.linspace([0.3], [0.7], size.batch) * size.length
        return np.where(is_prompt, np.int32(-100), np.roll(make_tokens(), -1, 1))

    shape, width = (size.batch, size.length), size.width
    gain, labels = Floats((width,), jnp.float32, None), Ids(shape, make_labels)
    layer = Layer(
        qkv=matrix(width, width + 2 * width // QUERIES_PER_KEY),
        out=matrix(width, width),
        mlp_scale=gain,
        gate_and_up=matrix(width, 2 * size.hidden),
        down=matrix(size.hidden, width),
        next_scale=gain,
    )
    table = Floats((size.classes, width), DTYPES[dtype], width**-0.5)
    ours = Parts(
        lookup=jgo.embedding_lookup,
        norm=jgo.rms_norm,
        add_and_norm=lambda x, residual, scale: jgo.rms_norm(x, scale, residual=residual),
        gated=jgo.gated,
        head=partial(jgo.linear_cross_entropy, reduction="mean"),
    )
    return Workload(
        f"fine-tuning, {dtype}, {size.layers} layers of {width}, {size.classes} classes, "
        f"{size.batch} x {size.length} tokens, half ignored",
        WHOLE_STEPS,
        partial(_loss, ours, size),
        {name: partial(_loss, parts, size) for name, parts in _plain(labels).items()},
        (Ids(shape, make_tokens), labels, table, gain, *layer * size.layers),
        rereads=None,
    )


def workloads(scale: Scale) -> list[Workload]:
    if scale is not FULL:
        width, hidden = 4 * scale.side(64), scale.side(1024)
        small = Size(2, 2, scale.batch(8192), width, hidden, scale.width(8192), width // 4)
        return [_step(small, scale.half)]
    one_layer = _step(LLAMA._replace(layers=1, batch=2, length=512), "f32")
    return [dataclasses.replace(_step(LLAMA, scale.half), checked_as=one_layer)]
