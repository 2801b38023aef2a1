"""Measures the CPU time to trace and lower an unrolled Llama's gradient for an H100.

`python -m benchmarks.tracing` prints the rows. It needs Triton and the CUDA plugin, but no GPU.
"""

import importlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxgpuops as jgo
from benchmarks import offline

LAYERS, TOKENS, WIDTH, HEAD_WIDTH, HIDDEN, CLASSES = 48, (4, 2048), 2048, 64, 8192, 128_256


class Parts(NamedTuple):
    lookup: Callable[..., Any]
    norm: Callable[..., Any]
    softmax: Callable[..., Any]
    gated: Callable[..., Any]
    head: Callable[..., Any]


def _flax_norm(x: jax.Array, scale: jax.Array, residual: Any = None) -> Any:
    total = x if residual is None else x + residual
    normed = nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale}}, total)
    return normed if residual is None else (normed, total)


def _optax_head(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    logits = (x @ kernel).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


_our_head = partial(jgo.linear_cross_entropy, reduction="mean")
CONTENDERS = {
    "ours": Parts(jgo.embedding_lookup, jgo.rms_norm, jgo.softmax, jgo.gated, _our_head),
    "plain": Parts(
        partial(jnp.take, axis=0),
        _flax_norm,
        jax.nn.softmax,
        lambda gate, up: jax.nn.silu(gate) * up,
        _optax_head,
    ),
}


def _loss(parts: Parts, weights: Any, tokens: jax.Array) -> jax.Array:
    table, last_scale, layers = weights
    x = parts.lookup(table, tokens)
    for scale, *qkv, out, mlp_scale, gate, up, down in layers:
        y = parts.norm(x, scale)
        q, k, v = ((y @ w).reshape(*TOKENS, -1, HEAD_WIDTH) for w in qkv)
        shares = parts.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * HEAD_WIDTH**-0.5)
        update = jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape) @ out
        y, x = parts.norm(update, mlp_scale, residual=x)
        x += parts.gated(y @ gate, y @ up) @ down
    return parts.head(parts.norm(x, last_scale), table.T, tokens)


def _seconds_to_lower(parts: Parts, layers: int) -> float:
    """Starts from empty caches of JAX's. Kernels that this process has compiled stay compiled."""

    def matrix(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    scale, square = jax.ShapeDtypeStruct((WIDTH,), jnp.float32), matrix(WIDTH, WIDTH)
    layer = scale, *[square] * 4, scale, *[matrix(WIDTH, HIDDEN)] * 2, matrix(HIDDEN, WIDTH)
    weights = matrix(CLASSES, WIDTH), scale, [layer] * layers
    types, tree = jax.tree.flatten((weights, jax.ShapeDtypeStruct(TOKENS, jnp.int32)))
    step = jax.value_and_grad(partial(_loss, parts))
    jax.clear_caches()
    start = time.process_time()
    offline.lower_for_gpu(lambda *leaves: step(*tree.unflatten(leaves)), types)
    return time.process_time() - start


def _measure(contender: str) -> dict[str, float]:
    """Returns the seconds of the import, of the first program, of a later one, and of a layer."""
    offline.absent_gpus()
    start = time.process_time()
    if contender == "ours":
        importlib.import_module("jax_triton")
    imported = time.process_time() - start
    first, later, shallow = (
        _seconds_to_lower(CONTENDERS[contender], layers) for layers in (LAYERS, LAYERS, 1)
    )
    layer = (later - shallow) / (LAYERS - 1)
    return {"import": imported, "first": imported + first, "later": later, "layer": layer}


def _in_a_new_process(contender: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.tracing", contender]
    return json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}))


def rows() -> list[dict[str, Any]]:
    ours, plain = map(_in_a_new_process, CONTENDERS)
    found = [
        (name, scale * ours[key], f" {unit} (plain JAX: {scale * plain[key]:.2g} {unit})")
        for key, name, scale, unit in [
            ("first", f"Lowering {LAYERS} layers for an H100, in a new process", 1, "s"),
            ("later", "The same once the kernels are compiled", 1, "s"),
            ("layer", "Each further layer", 1000, "ms"),
        ]
    ]
    found.append(("Importing Triton, at the first kernel", ours["import"], " s"))
    return [{"name": name, "value": value, "unit": unit} for name, value, unit in found]


if __name__ == "__main__":
    for result in map(_measure, sys.argv[1:]) if sys.argv[1:] else rows():
        print(json.dumps(result))
