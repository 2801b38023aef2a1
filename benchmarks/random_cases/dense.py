"""Random cases of the softmax family, norms, activations and primitives."""

import dataclasses
import math
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxgpuops as jgo
from benchmarks.random_cases.dice import Dice, labelled
from benchmarks.workloads import activations, norms, primitives, softmaxes
from benchmarks.workloads.baselines import also_checkpointed, widen
from benchmarks.workloads.inputs import Ids, Shape, positive
from benchmarks.workloads.spec import Workload, of_op


def _any_shape(dice: Dice) -> Shape:
    return dice.shape(*dice.choice([[(2, 2**16)], [(2, 2**16)], [(2, 512)] * 2, [(3, 128)] * 3]))


def _softmax(dice: Dice, op: str) -> Workload:
    shape = dice.shape((2, 2**22))
    if dice.chance(0.25):
        return softmaxes.rows_op("", op, dice.shape((2, 2**14), (2, 2**14)), dice.dtype, axis=1)
    if op != "softmax" or not dice.chance(0.3):
        return softmaxes.rows_op("", op, shape, dice.dtype)
    shape = dice.shape((16, 512), (16, 4096))
    return of_op(
        "",
        "softmax, causal",
        lambda x, mask: jgo.softmax(x, where=mask),
        also_checkpointed({"jax": lambda x, mask: jax.nn.softmax(x, where=mask)}),
        dice.dtype,
        shape,
        Ids(shape[1:], partial(np.tri, *shape[1:], dtype=bool), bool),
    )


def _row_norm(dice: Dice, op: str) -> Workload:
    shape = dice.shape((8, 2**17))
    if op == "rms_norm" and dice.chance(0.4):
        return norms.with_residual(shape, dice.dtype)
    return norms.of_rows(op, shape, dice.dtype)


def _group_norm(dice: Dice, op: str) -> Workload:
    groups, members = dice.choice([1, 8, 32, 32]), dice.size(1, 64)
    channels, first = groups * members, dice.chance(0.3)
    batch, positions = dice.shape((16, 2**18), elements=max(dice.elements / channels, 16))
    options = {"layout": "channels_first"} if first else {}
    options |= dice.options(0.5, activation="silu")

    def plain(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
        split = (batch, groups, -1) if first else (batch, -1, groups, members)
        grouped, axes = widen(x).reshape(split), 2 if first else (1, 3)
        y = jax.nn.standardize(grouped, axes, epsilon=norms.EPSILON).reshape(x.shape)
        y = y * scale[:, None] + bias[:, None] if first else y * scale + bias
        return (jax.nn.silu(y) if "activation" in options else y).astype(x.dtype)

    return of_op(
        "",
        labelled(op, {"num_groups": groups} | options),
        lambda x, scale, bias: jgo.group_norm(x, groups, scale, bias, **options),
        also_checkpointed({"jnp": plain}),
        dice.dtype,
        (batch, channels, positions) if first else (batch, positions, channels),
        *[positive(channels)] * 2,
    )


def _activation(dice: Dice, op: str) -> Workload:
    if dice.chance(0.5):
        return activations.with_bias("", op, dice.shape((2, 2**16)), dice.dtype)
    return activations.activation("", op, _any_shape(dice), dice.dtype)


def _gated(dice: Dice, op: str) -> Workload:
    rows, width = dice.shape((8, 2**15), elements=dice.elements / 2)
    name, is_whole = dice.choice(["silu", "gelu", "relu"]), dice.chance(0.6)
    shapes = [(rows, 2 * width)] if is_whole else [(rows, width)] * 2
    return activations.with_gate(f"{op} {name}", name, dice.dtype, *shapes)


def _name(op: str) -> str:
    return op.removeprefix("primitives.")


def _unary(dice: Dice, op: str) -> Workload:
    return primitives.arithmetic(_name(op), dice.dtype, _any_shape(dice))


def _with_ones(dice: Dice, shape: Shape) -> Shape:
    return tuple(1 if dice.chance(0.5) else side for side in shape)


def _binary(dice: Dice, op: str) -> Workload:
    shape = _any_shape(dice)
    other, dtype = _with_ones(dice, shape), dice.wide_range_dtype
    made = primitives.arithmetic(_name(op), dtype, shape, other)  # its sums overflow float16
    return dataclasses.replace(made, name=f"{made.name} and {list(other)}")


def _rearranging(dice: Dice, op: str) -> Workload:
    shape, name = _any_shape(dice), _name(op)
    axes = list(range(len(shape)))
    options: dict[str, Any] = {"shape": -1}
    if name == "sum":
        options = {"axis": tuple(sorted(dice.rng.sample(axes, dice.between(1, len(axes)))))}
    elif name == "transpose":
        order = dice.rng.sample(axes, len(axes))
        options = {"axes": tuple(order[::-1] if order == axes else order)}
    elif name == "broadcast_to":
        options, shape = {"shape": shape}, _with_ones(dice, shape)
    made = primitives.linear("", name, dice.dtype, shape, **options)
    return dataclasses.replace(made, name=f"{labelled(name, options)} {dice.dtype}{list(shape)}")


def _creation(dice: Dice, op: str) -> Workload:
    shape, name = _any_shape(dice), _name(op)
    [made] = [w for w in primitives.creation(shape, dice.dtype) if w.name.startswith(name)]
    return dataclasses.replace(made, name=made.name.replace("[]", str(list(shape))))


def _matmul(dice: Dice, _op: str) -> Workload:
    longest = math.isqrt(dice.elements)
    inner, columns = dice.size(16, longest), dice.size(16, longest)
    left, right = (dice.elements // max(inner, columns), inner), (inner, columns)
    if dice.chance(0.3):
        batch, rows = dice.shape((16, 2048), elements=left[0])
        batch = min(batch, dice.elements // (inner * columns))
        left, right = (batch, rows, inner), (batch, *right)
    made = primitives.matmul("", dice.dtype, left, right)
    return dataclasses.replace(made, name=f"{made.name} @ {list(right)}")


def _primitives(*names: str) -> tuple[str, ...]:
    return tuple(f"primitives.{name}" for name in names)


GENERATORS = {
    _softmax: ("softmax", "softmax", "softmax", "log_softmax", "logsumexp"),
    _row_norm: ("rms_norm", "layer_norm") * 2,
    _group_norm: ("group_norm",) * 2,
    _activation: activations.NAMES,
    _gated: ("gated",),
    _unary: _primitives(*primitives.UNARY),
    _binary: _primitives("add", "subtract", "multiply", "divide"),
    _rearranging: _primitives("sum", "sum", "transpose", "transpose", "broadcast_to", "reshape"),
    _creation: _primitives("full", "arange", "normal"),
    _matmul: _primitives("matmul", "matmul"),
}
