"""A training step of Mamba 130M: the language-model loss, and every weight's gradient."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.workloads.baselines import widen
from benchmarks.workloads.inputs import Floats, matrix, positive
from benchmarks.workloads.language_models import FASTEST, OURS, USUAL, Parts, Size
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import WHOLE_STEPS, Function, Workload

STATE, TAPS, EXPANSION = 16, 4, 2
MAMBA = Size(24, 8, 2048, 768, 50_280)


class Layer(NamedTuple):
    scale: Any
    to_input: Any
    to_gate: Any
    taps: Any
    to_low_rank: Any
    to_B: Any
    to_C: Any
    to_dt: Any
    dt_bias: Any
    A_log: Any
    D: Any
    out: Any


@jax.checkpoint
def _convolved(x: jax.Array, taps: jax.Array) -> jax.Array:
    """The causal convolution of each channel and its SiLU, which XLA fuses."""
    padded = jnp.pad(x, [(0, 0), (TAPS - 1, 0), (0, 0)])
    total = sum(widen(padded[:, i : i + x.shape[1]]) * taps[i] for i in range(TAPS))
    return jax.nn.silu(total).astype(x.dtype)


@jax.checkpoint
def _step_sizes(x: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.softplus(widen(x) + bias - 4).astype(x.dtype)  # about 0.02, as Mamba's start


def _mixer(scan: Function, layer: Layer, x: jax.Array) -> jax.Array:
    """All but the scan is the same for every contender."""
    u = _convolved(x @ layer.to_input, layer.taps)
    selected = u @ jnp.concatenate([layer.to_B, layer.to_C, layer.to_low_rank], 1)
    B, C, low_rank = jnp.split(selected, [STATE, 2 * STATE], -1)
    dt = _step_sizes(low_rank @ layer.to_dt, layer.dt_bias)
    y = scan(u, dt, -jnp.exp(layer.A_log), B, C, layer.D)
    return jax.checkpoint(lambda y, gate: y * jax.nn.silu(gate))(y, x @ layer.to_gate) @ layer.out


def _loss(parts: Parts, tokens: Any, labels: Any, table: Any, scale: Any, *layers: Any) -> Any:
    def apply(carry: Any, layer: Layer) -> tuple[Any, None]:
        x, stream = parts.add_and_norm(*carry, layer.scale)
        return (_mixer(parts.scan, layer, x), stream), None

    x = parts.lookup(table, tokens)
    carry, _ = jax.lax.scan(apply, (x, jnp.zeros_like(x)), Layer(*layers))
    x, _ = parts.add_and_norm(*carry, scale)
    return parts.head(x.reshape(-1, x.shape[-1]), table.T, labels.ravel())


def _step(size: Size, dtype: str) -> Workload:
    count, width, matrices = size.layers, size.width, partial(matrix, dtype, size.layers)
    inner, rank = EXPANSION * width, -(-width // 16)
    layers = Layer(
        scale=positive(count, width),
        to_input=matrices(width, inner),
        to_gate=matrices(width, inner),
        taps=matrix("f32", count, TAPS, inner),
        to_low_rank=matrices(inner, rank),
        to_B=matrices(inner, STATE),
        to_C=matrices(inner, STATE),
        to_dt=matrices(rank, inner),
        dt_bias=Floats((count, inner), "f32"),
        A_log=Floats((count, inner, STATE), "f32"),
        D=positive(count, inner),
        out=matrices(inner, width),
    )
    inputs = *size.inputs(dtype), positive(width), *layers
    plain = {"jax": partial(_loss, USUAL), "chunks in parallel": partial(_loss, FASTEST)}
    return Workload(f"Mamba, {dtype}, {size}", WHOLE_STEPS, partial(_loss, OURS), plain, inputs)


def workloads(scale: Scale) -> list[Workload]:
    if scale is not FULL:
        small = Size(2, 2, scale.batch(4096), 2 * scale.side(64), scale.width(8192))
        return [_step(small, scale.half)]
    two_layers = _step(MAMBA._replace(layers=2, batch=2, length=256), "f32")
    return [dataclasses.replace(_step(MAMBA, scale.half), checked_as=two_layers)]
