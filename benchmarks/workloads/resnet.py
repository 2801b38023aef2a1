"""A training step of ResNet-50: the loss and its gradients, in bfloat16 from float32 weights."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads import losses, steps, windows
from benchmarks.workloads.baselines import widen, with_backward
from benchmarks.workloads.inputs import Floats, class_labels, matrix, positive
from benchmarks.workloads.scales import TINY, Scale
from benchmarks.workloads.spec import WHOLE_STEPS, Function, Workload

STAGES, CHANNELS, EXPANSION, CLASSES = (3, 4, 6, 3), 64, 4, 1000
EPSILON = 1e-5
PIXELS = (0, 1, 2)  # the axes that a batch norm reduces


class Parts(NamedTuple):
    """The convolutions and ReLUs are the same in all contenders. We have no batch norm."""

    max_pool: Function
    avg_pool: Function
    loss: Function
    batch_norm: Function  # (x, scale, bias), on the batch's statistics


class Layer(NamedTuple):
    kernel: Any
    scale: Any
    bias: Any


def _layer(side: int, inputs: int, outputs: int) -> Layer:
    kernel = Floats((side, side, inputs, outputs), "f32", (2 / side**2 / inputs) ** 0.5)
    return Layer(kernel, positive(outputs), Floats((outputs,), "f32", 0.1))


def _weights(stages: tuple[int, ...], channels: int) -> dict[str, Any]:
    """Each block has three layers, and the first of a stage a fourth for its shortcut."""

    def blocks(stage: int) -> Iterator[list[Layer]]:
        inner = channels * 2**stage
        outer, given = EXPANSION * inner, EXPANSION * inner // 2 if stage else channels
        for block in range(stages[stage]):
            inputs = outer if block else given
            layers = [_layer(1, inputs, inner), _layer(3, inner, inner), _layer(1, inner, outer)]
            yield layers if block else [*layers, _layer(1, inputs, outer)]

    features = EXPANSION * channels * 2 ** (len(stages) - 1)
    return {
        "stem": _layer(7, 3, channels),
        "stages": [list(blocks(stage)) for stage in range(len(stages))],
        "kernel": matrix("f32", features, CLASSES),
        "bias": Floats((CLASSES,), "f32", 0.1),
    }


def _batch_norm(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    return (jax.nn.standardize(widen(x), PIXELS, epsilon=EPSILON) * scale + bias).astype(x.dtype)


def _batch_norm_by_hand(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    """Saves the input and its statistics. Backward takes both of its sums in one pass."""

    def forward(x: jax.Array, scale: jax.Array, bias: jax.Array) -> tuple[jax.Array, Any]:
        mean, square = widen(x).mean(PIXELS), jnp.square(widen(x)).mean(PIXELS)
        inverse = jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + EPSILON)
        return ((x - mean) * (inverse * scale) + bias).astype(x.dtype), (x, scale, mean, inverse)

    def backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, ...]:
        x, scale, mean, inverse = saved
        normed, dy, count = (x - mean) * inverse, widen(cotangent), x.size // x.shape[-1]
        d_scale, d_bias = (dy * normed).sum(PIXELS), dy.sum(PIXELS)
        dx = (dy - d_bias / count - normed * (d_scale / count)) * (inverse * scale)
        return dx.astype(x.dtype), d_scale, d_bias

    return with_backward(forward, backward)(x, scale, bias)


@partial(jax.jit, static_argnames=("norm", "stride"))
def _convolve_and_normalise(
    norm: Function, x: jax.Array, layer: Layer, stride: int = 1
) -> jax.Array:
    y = steps.convolve(x, layer.kernel.astype(x.dtype), (stride, stride))
    return norm(y, layer.scale, layer.bias)


def _block(apply: Function, x: jax.Array, layers: list[Layer], stride: int) -> jax.Array:
    narrowing, spatial, widening, *shortcut = layers
    y = jax.nn.relu(apply(x, narrowing))
    y = jax.nn.relu(apply(y, spatial, stride))
    if shortcut:
        x = apply(x, shortcut[0], stride)
    return jax.nn.relu(x + apply(y, widening))


def _loss(parts: Parts, structure: Any, images: Any, labels: Any, *leaves: Any) -> jax.Array:
    weights, apply = structure.unflatten(leaves), partial(_convolve_and_normalise, parts.batch_norm)
    # A ReLU gives the same after the pool as before it, for a quarter of the work.
    x = jax.nn.relu(parts.max_pool(apply(images, weights["stem"], 2)))
    for stage, blocks in enumerate(weights["stages"]):
        for block, layers in enumerate(blocks):
            x = _block(apply, x, layers, stride=2 if stage and not block else 1)
    logits = parts.avg_pool(x) @ weights["kernel"].astype(x.dtype) + weights["bias"]
    return parts.loss(logits, labels)


def _step(stages: tuple[int, ...], channels: int, batch: int, side: int, dtype: str) -> Workload:
    leaves, structure = jax.tree.flatten(_weights(stages, channels))
    ours = Parts(
        partial(jgo.max_pool, **steps.STEM_POOL),
        lambda x: jgo.adaptive_avg_pool(x, (1, 1))[:, 0, 0],
        partial(jgo.cross_entropy, reduction="mean"),
        _batch_norm,
    )
    usual = Parts(
        partial(nn.max_pool, **steps.STEM_POOL),
        partial(jnp.mean, axis=(1, 2)),
        losses.MEAN_CROSS_ENTROPIES["optax"],
        _batch_norm,
    )
    by_hand = usual._replace(max_pool=partial(windows.by_gathering, "max", steps.STEM_WINDOWS))
    plain = {
        "flax and optax": usual,
        "custom_vjp pool": by_hand,
        "custom_vjp pool and batch norm": by_hand._replace(batch_norm=_batch_norm_by_hand),
    }
    images = Floats((batch, side, side, 3), dtype, has_gradient=False)
    return Workload(
        f"ResNet-50, {dtype}, {batch} images of {side} x {side}",
        WHOLE_STEPS,
        partial(_loss, ours, structure),
        {name: partial(_loss, parts, structure) for name, parts in plain.items()},
        (images, class_labels((batch,), CLASSES), *leaves),
    )


def workloads(scale: Scale) -> list[Workload]:
    """Rounding flips ReLUs and winners, so the check is on one block in float32."""
    if scale is TINY:
        return [_step((1, 2), 4, 4, 32, "f32")]
    whole = _step(STAGES, CHANNELS, scale.batch(256), 224, scale.half)
    return [dataclasses.replace(whole, checked_as=_step((1,), CHANNELS, 4, 224, "f32"))]
