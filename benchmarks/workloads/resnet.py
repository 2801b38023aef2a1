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
from benchmarks.workloads.scales import TINY, Scale
from benchmarks.workloads.spec import DTYPES, WHOLE_STEPS, Floats, Function, Workload, widen

STAGES, CHANNELS, EXPANSION, CLASSES = (3, 4, 6, 3), 64, 4, 1000
EPSILON = 1e-5


class Parts(NamedTuple):
    """The convolutions, batch norms and ReLUs are XLA's in all contenders, since it fuses them."""

    max_pool: Function
    avg_pool: Function
    loss: Function


class Layer(NamedTuple):
    kernel: Any
    scale: Any
    bias: Any


def _layer(side: int, inputs: int, outputs: int) -> Layer:
    kernel = Floats((side, side, inputs, outputs), jnp.float32, (2 / side**2 / inputs) ** 0.5)
    return Layer(
        kernel, Floats((outputs,), jnp.float32, None), Floats((outputs,), jnp.float32, 0.1)
    )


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
        "kernel": Floats((features, CLASSES), jnp.float32, features**-0.5),
        "bias": Floats((CLASSES,), jnp.float32, 0.1),
    }


@partial(jax.jit, static_argnames="stride")
def _convolve_and_normalise(x: jax.Array, layer: Layer, stride: int = 1) -> jax.Array:
    y = steps.convolve(x, layer.kernel.astype(x.dtype), (stride, stride))
    normed = jax.nn.standardize(widen(y), (0, 1, 2), epsilon=EPSILON)
    return (normed * layer.scale + layer.bias).astype(x.dtype)


def _block(x: jax.Array, layers: list[Layer], stride: int) -> jax.Array:
    narrowing, spatial, widening, *shortcut = layers
    y = jax.nn.relu(_convolve_and_normalise(x, narrowing))
    y = jax.nn.relu(_convolve_and_normalise(y, spatial, stride))
    if shortcut:
        x = _convolve_and_normalise(x, shortcut[0], stride)
    return jax.nn.relu(x + _convolve_and_normalise(y, widening))


def _loss(parts: Parts, structure: Any, images: Any, labels: Any, *leaves: Any) -> jax.Array:
    weights = structure.unflatten(leaves)
    # A ReLU gives the same after the pool as before it, for a quarter of the work.
    x = jax.nn.relu(parts.max_pool(_convolve_and_normalise(images, weights["stem"], 2)))
    for stage, blocks in enumerate(weights["stages"]):
        for block, layers in enumerate(blocks):
            x = _block(x, layers, stride=2 if stage and not block else 1)
    logits = parts.avg_pool(x) @ weights["kernel"].astype(x.dtype) + weights["bias"]
    return parts.loss(logits, labels)


def _step(stages: tuple[int, ...], channels: int, batch: int, side: int, dtype: str) -> Workload:
    leaves, structure = jax.tree.flatten(_weights(stages, channels))
    ours = Parts(
        partial(jgo.max_pool, **steps.STEM_POOL),
        lambda x: jgo.adaptive_avg_pool(x, (1, 1))[:, 0, 0],
        partial(jgo.cross_entropy, reduction="mean"),
    )
    usual = Parts(
        partial(nn.max_pool, **steps.STEM_POOL),
        partial(jnp.mean, axis=(1, 2)),
        losses.MEAN_CROSS_ENTROPIES["optax"],
    )
    # The stem's own row shows that Flax's pool cannot win.
    by_hand = usual._replace(max_pool=partial(windows.by_gathering, "max", steps.STEM_WINDOWS))
    images = Floats((batch, side, side, 3), DTYPES[dtype], has_gradient=False)
    return Workload(
        f"ResNet-50, {dtype}, {batch} images of {side} x {side}",
        WHOLE_STEPS,
        partial(_loss, ours, structure),
        {"custom_vjp pool": partial(_loss, by_hand, structure)},
        (images, losses.labels(batch, CLASSES), *leaves),
        rereads=None,
        reference=partial(_loss, usual, structure),
    )


def workloads(scale: Scale) -> list[Workload]:
    """Rounding flips ReLUs and winners, so the check is on one block in float32."""
    if scale is TINY:
        return [_step((1, 2), 4, 4, 32, "f32")]
    whole = _step(STAGES, CHANNELS, scale.batch(256), 224, scale.half)
    return [dataclasses.replace(whole, checked_as=_step((1,), CHANNELS, 4, 224, "f32"))]
