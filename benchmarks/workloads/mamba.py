"""A training step of Mamba 130M: the language-model loss, and every weight's gradient."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import fine_tuning, norms, scans
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import DTYPES, WHOLE_STEPS, Floats, Function, Ids, Workload, widen

STATE, TAPS, EXPANSION = 16, 4, 2


class Size(NamedTuple):
    layers: int
    batch: int
    length: int
    width: int
    classes: int


MAMBA = Size(24, 8, 2048, 768, 50_280)


class Parts(NamedTuple):
    lookup: Function
    add_and_norm: Function  # (x, residual, scale) -> (normed, x + residual)
    scan: Function  # (u, dt, A, B, C, D) -> y
    head: Function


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


def _plain() -> dict[str, Parts]:
    """What is usual, and what is fastest in the rows of each op."""
    lookup, heads = partial(jnp.take, axis=0), fine_tuning.IGNORING
    flax, by_hand = (
        norms.after_residual(norms.variants("rms_norm")[name]) for name in ("flax", "custom_vjp")
    )
    usual, fastest = (scans.SELECTIVE_SCANS[name] for name in ("jax", "chunks in parallel"))
    return {
        "jax": Parts(lookup, flax, usual, heads["optax"]),
        "chunks in parallel": Parts(lookup, by_hand, fastest, heads["online custom_vjp"]),
    }


def _step(size: Size, dtype: str) -> Workload:
    def matrices(rows: int, columns: int) -> Floats:
        return Floats((size.layers, rows, columns), DTYPES[dtype], rows**-0.5)

    def in_float32(*shape: int, scale: float | None = None) -> Floats:
        return Floats((size.layers, *shape), jnp.float32, scale)

    def make_tokens() -> np.ndarray:
        return data.table_ids(size.batch * size.length, size.classes).reshape(shape)

    shape, width = (size.batch, size.length), size.width
    inner, rank = EXPANSION * width, -(-width // 16)
    layers = Layer(
        scale=in_float32(width),
        to_input=matrices(width, inner),
        to_gate=matrices(width, inner),
        taps=in_float32(TAPS, inner, scale=TAPS**-0.5),
        to_low_rank=matrices(inner, rank),
        to_B=matrices(inner, STATE),
        to_C=matrices(inner, STATE),
        to_dt=matrices(rank, inner),
        dt_bias=in_float32(inner, scale=1),
        A_log=in_float32(inner, STATE, scale=1),
        D=in_float32(inner),
        out=matrices(inner, width),
    )
    ours = Parts(
        lookup=jgo.embedding_lookup,
        add_and_norm=lambda x, residual, scale: jgo.rms_norm(x, scale, residual=residual),
        scan=scans.our_selective_scan,
        head=partial(jgo.linear_cross_entropy, reduction="mean"),
    )
    return Workload(
        f"Mamba, {dtype}, {size.layers} layers of {width}, {size.classes} classes, "
        f"{size.batch} x {size.length} tokens",
        WHOLE_STEPS,
        partial(_loss, ours),
        {name: partial(_loss, parts) for name, parts in _plain().items()},
        (
            Ids(shape, make_tokens),
            Ids(shape, lambda: np.roll(make_tokens(), -1, 1)),
            Floats((size.classes, width), DTYPES[dtype], width**-0.5),
            Floats((width,), jnp.float32, None),
            *layers,
        ),
        rereads=None,
    )


def workloads(scale: Scale) -> list[Workload]:
    if scale is not FULL:
        return [
            _step(Size(2, 2, scale.batch(4096), 2 * scale.side(64), scale.width(8192)), scale.half)
        ]
    two_layers = _step(MAMBA._replace(layers=2, batch=2, length=256), "f32")
    return [dataclasses.replace(_step(MAMBA, scale.half), checked_as=two_layers)]
