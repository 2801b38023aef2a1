"""A training step of a Conformer (Gulati et al., 2020) with CTC: the loss, and every gradient.

The encoder is the same plain JAX for every contender, so only the loss differs. It starts from
frames that are already subsampled, and has layer norms where the paper has batch norm.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxgpuops as jgo
from benchmarks.workloads import lattices
from benchmarks.workloads.baselines import attention, widen
from benchmarks.workloads.inputs import Floats, matrix, positive
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import WHOLE_STEPS, Function, Workload

HEAD_WIDTH, TAPS = 64, 31


class Layer(NamedTuple):
    """A block's weights. Each array has the blocks along its first axis."""

    scales: Any  # of its six norms
    first_up: Any
    first_down: Any
    qkv: Any
    out: Any
    gate_and_up: Any
    taps: Any
    mixed: Any
    last_up: Any
    last_down: Any


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return (jax.nn.standardize(widen(x)) * scale).astype(x.dtype)


def _attention(qkv: jax.Array, frames: jax.Array) -> jax.Array:
    heads = max(qkv.shape[-1] // (3 * HEAD_WIDTH), 1)
    parts = [part.reshape(*part.shape[:2], heads, -1) for part in jnp.split(qkv, 3, -1)]
    return attention(*parts, key_value_seq_lengths=frames)


def _block(frames: jax.Array, x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
    scales = iter(layer.scales)
    x += 0.5 * jax.nn.silu(_norm(x, next(scales)) @ layer.first_up) @ layer.first_down
    x += _attention(_norm(x, next(scales)) @ layer.qkv, frames) @ layer.out
    gated = jax.nn.glu(_norm(x, next(scales)) @ layer.gate_and_up)
    gated = jnp.where((jnp.arange(x.shape[1]) < frames[:, None])[..., None], gated, 0)
    options: Any = dict(dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=x.shape[-1])
    convolved = lax.conv_general_dilated(gated, layer.taps, (1,), "SAME", **options)
    x += jax.nn.silu(_norm(convolved, next(scales))) @ layer.mixed
    x += 0.5 * jax.nn.silu(_norm(x, next(scales)) @ layer.last_up) @ layer.last_down
    return _norm(x, next(scales)), None


def _loss(
    ctc: Function, x: Any, labels: Any, frames: Any, counts: Any, head: Any, *weights: Any
) -> jax.Array:
    # Left to itself, the scan would store every elementwise result, many of them in float32.
    policy = jax.checkpoint_policies.dots_saveable
    block = jax.checkpoint(partial(_block, frames), prevent_cse=False, policy=policy)
    encoded, _ = lax.scan(block, x, Layer(*weights))
    return ctc(encoded @ head, labels, frames, counts).mean()


def _step(size: lattices.Size, layers: int, width: int, dtype: str) -> Workload:
    matrices = partial(matrix, dtype, layers)
    up, down = matrices(width, 4 * width), matrices(4 * width, width)
    weights = Layer(
        scales=positive(layers, 6, width),
        first_up=up,
        first_down=down,
        qkv=matrices(width, 3 * width),
        out=matrices(width, width),
        gate_and_up=matrices(width, 2 * width),
        taps=Floats((layers, TAPS, 1, width), dtype, TAPS**-0.5),
        mixed=matrices(width, width),
        last_up=up,
        last_down=down,
    )
    x = Floats((size.examples, size.frames, width), dtype, has_gradient=False)
    return Workload(
        f"Conformer with CTC, {dtype}, {layers} layers of {width}, {size}",
        WHOLE_STEPS,
        partial(lattices.with_lengths, jgo.ctc_loss),
        {name: lattices.CTC_LOSSES[name] for name in ("optax", "scan custom_vjp")},
        (x, *size.transcripts(), matrix(dtype, width, size.classes), *weights),
    ).inside(_loss)


def workloads(scale: Scale) -> list[Workload]:
    size = lattices.CHARACTERS.at(scale)
    if scale is not FULL:
        return [_step(size, 2, scale.side(128), scale.half)]
    one_layer = _step(size._replace(examples=2), 1, 128, "f32")
    return [dataclasses.replace(_step(size, 17, 512, scale.half), checked_as=one_layer)]
