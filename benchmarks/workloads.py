"""What the benchmark runs: each op beside the stock spellings of the same thing."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from benchmarks import data
from jaxgpuops import primitives
from jaxgpuops._core.arguments import widen

DTYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
DETERMINISTIC = "deterministic"  # the name of a stock spelling that XLA compiles in that mode


@dataclasses.dataclass(frozen=True)
class Floats:
    """Normal with a given scale, or uniform in (0.05, 0.95) if the scale is None."""

    shape: tuple[int, ...]
    dtype: Any
    scale: float | None = 1.0
    has_gradient: bool = True


@dataclasses.dataclass(frozen=True)
class Ids:
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]
    dtype: Any = np.int32
    has_gradient: bool = False


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    group: str
    ours: Callable[..., Any]
    stock: dict[str, Callable[..., Any]]  # the first is also the float64 reference
    inputs: tuple[Floats | Ids, ...]
    # The least bytes that the backward pass must read besides the cotangent, as a multiple of
    # the float inputs' bytes and of the result's. None where there is no simple bound.
    rereads: tuple[float, float] | None = (1, 0)
    reference: Callable[..., Any] | None = None
    updates: bool = False  # forward only, and the result replaces the donated first input
    peer: dict[str, Any] | None = None  # what `peers.py` needs to run the same thing


def pooling(
    group: str, kind: str, shape: tuple, k: int, s: int, dtype: str, first: bool = False
) -> Workload:
    rank, pad = len(shape) - 2, (k - 1) // 2
    options = dict(window_shape=(k,) * rank, strides=(s,) * rank, padding=((pad, pad),) * rank)
    stock = partial(getattr(nn, f"{kind}_pool"), **options)
    spellings = {"flax": stock}
    if first:  # Flax pools the axes before the last one, so give it a last axis of 1
        shape = (shape[0], shape[-1], *shape[1:-1])

        def by_plane(x: jax.Array) -> jax.Array:
            y = stock(x.reshape(-1, *x.shape[2:], 1))
            return y.reshape(*x.shape[:2], *y.shape[1:-1])

        spellings = {"flax": by_plane}
    layout = "channels_first" if first else "channels_last"
    return Workload(
        f"{kind}_pool {k}/{s} {dtype}{list(shape)}{' NCHW' * first}",
        group,
        partial(getattr(jgo, f"{kind}_pool"), **options, layout=layout),
        spellings,
        (Floats(shape, DTYPES[dtype]),),
        rereads=(0, 2 / np.dtype(DTYPES[dtype]).itemsize if kind == "max" else 0),
        peer=dict(op="pool", kind=kind, shape=shape, k=k, s=s, pad=pad, first=first, dtype=dtype),
    )


def adaptive(group: str, shape: tuple, out: int, first: bool = False) -> Workload:
    size = shape[2]
    o, i = np.arange(out)[:, None], np.arange(size)
    inside = (i >= o * size // out) & (i < -(-(o + 1) * size // out))
    weights = inside / inside.sum(1, keepdims=True)

    def stock(x: jax.Array) -> jax.Array:
        if out == 1:
            return x.mean((2, 3) if first else (1, 2), keepdims=True)
        return jnp.einsum("nhwc,ih,jw->nijc", x, *[weights.astype(x.dtype)] * 2)

    layout = "channels_first" if first else "channels_last"
    return Workload(
        f"adaptive_avg_pool to {out} bf16{list(shape)}{' NCHW' * first}",
        group,
        partial(jgo.adaptive_avg_pool, output_shape=(out, out), layout=layout),
        {"jnp": stock},
        (Floats(shape, jnp.bfloat16),),
        rereads=(0, 0),
    )


def unpooling(group: str, batch: int) -> Workload:
    def corners() -> np.ndarray:
        cell = np.random.default_rng(0).integers(0, 4, (batch, 56, 56, 64), np.int32)
        row, column = 2 * np.indices((56, 56, 1), np.int32)[:2]
        return (row + cell // 2) * 112 + column + cell % 2

    def stock(y: jax.Array, indices: jax.Array) -> jax.Array:
        flat = jnp.zeros((batch, 112 * 112, 64), y.dtype)
        pairs = (a.reshape(batch, -1, 64) for a in (indices, y))
        n, _, c = jnp.indices((batch, 1, 64), sparse=True)
        return flat.at[n, next(pairs), c].add(next(pairs)).reshape(batch, 112, 112, 64)

    shape = (batch, 56, 56, 64)
    ours = partial(jgo.max_unpool, output_shape=(112, 112))
    inputs = (Floats(shape, jnp.bfloat16), Ids(shape, corners))
    return Workload(
        f"max_unpool bf16{list(shape)}", group, ours, {"scatter": stock}, inputs, (0, 0)
    )


def _labels(rows: int, classes: int) -> Ids:
    return Ids((rows,), partial(data.table_ids, rows, classes, "uniform"))


def _upcast_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(widen(logits), labels).mean()


def _lean_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Picks the label by a mask, so that XLA fuses the gradient without a scatter."""
    picked = jnp.where(jnp.arange(logits.shape[-1]) == labels[:, None], widen(logits), 0).sum(-1)
    return (jax.nn.logsumexp(widen(logits), -1) - picked).mean()


def _half_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return widen(optax.softmax_cross_entropy_with_integer_labels(logits, labels)).mean()


_LOSSES = {"optax upcast": _upcast_loss, "optax": _half_loss, "masked": _lean_loss}


def cross_entropy(group: str, rows: int, classes: int, dtype: str) -> Workload:
    return Workload(
        f"cross_entropy {dtype}[{rows}, {classes}]",
        group,
        partial(jgo.cross_entropy, reduction="mean"),
        _LOSSES,
        (Floats((rows, classes), DTYPES[dtype]), _labels(rows, classes)),
        rereads=(0, 0),
        peer=dict(op="cross_entropy", rows=rows, classes=classes, dtype=dtype),
    )


def linear_cross_entropy(group: str, rows: int, hidden: int, classes: int, dtype: str) -> Workload:
    def in_parts(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
        part = jax.checkpoint(lambda pair: _upcast_loss(pair[0] @ kernel, pair[1]))
        return jax.lax.map(part, (x.reshape(32, -1, hidden), labels.reshape(32, -1))).mean()

    return Workload(
        f"linear_cross_entropy {dtype} {rows} x {hidden} x {classes}",
        group,
        partial(jgo.linear_cross_entropy, reduction="mean"),
        {name: lambda x, w, y, loss=loss: loss(x @ w, y) for name, loss in _LOSSES.items()},
        (
            Floats((rows, hidden), DTYPES[dtype]),
            Floats((hidden, classes), DTYPES[dtype], hidden**-0.5),
            _labels(rows, classes),
        ),
        rereads=None,
        reference=in_parts,
        peer=dict(
            op="linear_cross_entropy", rows=rows, hidden=hidden, classes=classes, dtype=dtype
        ),
    )


def simple(
    group: str,
    name: str,
    ours: Any,
    stock: Any,
    dtype: str,
    *shapes: Any,
    scale: float | None = 1.0,
    **options: Any,
) -> Workload:
    inputs = tuple(
        s if isinstance(s, Floats | Ids) else Floats(s, DTYPES[dtype], scale) for s in shapes
    )
    return Workload(
        f"{name} {dtype}{list(inputs[0].shape)}", group, ours, {"jax": stock}, inputs, **options
    )


def rows_op(group: str, name: str, shape: tuple, dtype: str, axis: int = -1) -> Workload:
    ours, stock = (partial(getattr(module, name), axis=axis) for module in (jgo, jax.nn))
    label = name if axis == -1 else f"{name} axis {axis}"
    return simple(group, label, ours, stock, dtype, shape)


def _stock_segments(
    name: str, count: int, is_sorted: bool, x: jax.Array, ids: jax.Array
) -> jax.Array:
    total = partial(
        jax.ops.segment_sum, segment_ids=ids, num_segments=count, indices_are_sorted=is_sorted
    )
    if name == "sum":
        return total(x)
    if name == "mean":
        return total(x) / jnp.maximum(total(jnp.ones(len(x))), 1)[:, None].astype(x.dtype)
    peak = jax.ops.segment_max(x, ids, count, is_sorted)
    if name == "max":
        return peak
    peak = jax.lax.stop_gradient(peak)
    powers = jnp.exp(x - peak[ids])
    return powers / total(powers)[ids] if name == "softmax" else peak + jnp.log(total(powers))


def segments(
    group: str,
    name: str,
    shape: tuple,
    count: int,
    dtype: str,
    skew: str = "power law",
    given: str = "sorted",
) -> Workload:
    rows, op = shape[0], getattr(jgo, f"segment_{name}")
    is_sorted = given != "unsorted"
    ids = Ids((rows,), partial(data.sorted_ids, rows, count, skew))
    ours = partial(op, num_segments=count, indices_are_sorted=is_sorted)
    stock = partial(_stock_segments, name, count, is_sorted)
    if given == "unsorted":
        ids = Ids(
            (rows,),
            lambda: np.random.default_rng(0).permutation(data.sorted_ids(rows, count, skew)),
        )
    elif given == "lengths":
        ids = Ids((count,), partial(data.lengths, rows, count, skew))
        ours = lambda x, lengths: op(x, lengths=lengths)  # noqa: E731
        stock = lambda x, lengths, by_ids=stock: by_ids(x, _repeated(lengths, rows))  # noqa: E731
    return Workload(
        f"segment_{name} {dtype}{list(shape)} into {count}, {skew}, {given}",
        group,
        ours,
        {"jax.ops": stock} | ({DETERMINISTIC: stock} if name == "sum" else {}),
        (Floats(shape, DTYPES[dtype]), ids),
        rereads=(0, 0) if name in ("sum", "mean") else (1, 0),
    )


def _repeated(lengths: jax.Array, rows: int) -> jax.Array:
    return jnp.repeat(jnp.arange(len(lengths)), lengths, total_repeat_length=rows)


def bags(
    group: str, table: int, width: int, count: int, dtype: str, skew: str = "zipf"
) -> Workload:
    rows = 32 * count

    def stock(
        table: jax.Array, indices: jax.Array, lengths: jax.Array, weights: jax.Array
    ) -> jax.Array:
        picked = table[indices] * weights[:, None]
        return jax.ops.segment_sum(picked, _repeated(lengths, rows), count, indices_are_sorted=True)

    return Workload(
        f"embedding_bag {dtype}[{table}, {width}], {count} bags, {skew}",
        group,
        lambda t, i, n, w: jgo.embedding_bag(t, i, lengths=n, weights=w),
        {"jax.ops": stock},
        (
            Floats((table, width), DTYPES[dtype]),
            Ids((rows,), partial(data.table_ids, rows, table, skew)),
            Ids((count,), partial(data.lengths, rows, count, "uniform")),
            Floats((rows,), DTYPES[dtype], None, has_gradient=False),
        ),
        rereads=None,
        peer=dict(op="bag", table=table, width=width, count=count, dtype=dtype, skew=skew),
    )


def lookup(group: str, table: int, width: int, count: int, dtype: str) -> Workload:
    return Workload(
        f"embedding_lookup {dtype}[{table}, {width}], {count} ids",
        group,
        jgo.embedding_lookup,
        dict.fromkeys(("jnp", DETERMINISTIC), lambda table, indices: table[indices]),
        (
            Floats((table, width), DTYPES[dtype]),
            Ids((count,), partial(data.table_ids, count, table)),
        ),
        rereads=None,
        peer=dict(op="lookup", table=table, width=width, count=count, dtype=dtype),
    )


def _families(n: Callable[[int], int], half: str) -> list[Workload]:
    """The workloads that the launch settings are fitted to."""
    image, square = (n(256), 112, 112, 64), (n(2**14), 2**14)
    found = [
        pooling("pooling", kind, image, k, 2, half, first)
        for kind in ("max", "avg")
        for k in (3, 2)
        for first in (False, True)
    ]
    found += [
        pooling("pooling", kind, (n(64), 16, 56, 56, 64), 2, 2, half) for kind in ("max", "avg")
    ]
    found += [
        adaptive("pooling", (n(2048), 7, 7, 2048), 1),
        adaptive("pooling", (n(2048), 2048, 7, 7), 1, first=True),
        adaptive("pooling", (n(256), 56, 56, 256), 5),
        unpooling("pooling", n(64)),
    ]

    found += [
        cross_entropy("losses", n(8192), classes, half) for classes in (128_256, 50_257, 32_000)
    ]
    found += [linear_cross_entropy("losses", n(32768), 2560 if n(64) == 64 else 256, 128_256, half)]
    target = Floats(square, DTYPES[half], None, has_gradient=False)
    for name, stock in {
        "squared_error": optax.squared_error,
        "l2_loss": optax.l2_loss,
        "sigmoid_binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
        "binary_cross_entropy": lambda p, t: -t * jnp.log(p) - (1 - t) * jnp.log1p(-p),
        "multiclass_cross_entropy": lambda p, t: -(t * jnp.log(p)).sum(-1),
    }.items():
        ours = partial(getattr(jgo, name), reduction="mean")
        mean = lambda p, t, stock=stock: stock(widen(p), widen(t)).mean()  # noqa: E731
        found += [
            simple("losses", name, ours, mean, half, square, target, scale=None, rereads=(0, 0))
        ]

    for length in (256, 4096, 16384, 32768, 65536, 262_144):
        found += [rows_op("softmax", "softmax", (n(2**28 // length), length), half)]
    found += [
        rows_op("softmax", name, (n(8192), 32768), half) for name in ("log_softmax", "logsumexp")
    ]

    for name in ("tanh", "sigmoid", "relu", "silu", "softplus", "elu", "gelu", "leaky_relu"):
        found += [
            simple("activations", name, getattr(jgo, name), getattr(jax.nn, name), half, square)
        ]
    exact = [partial(module.gelu, approximate=False) for module in (jgo, jax.nn)]
    biased = (lambda x, b: jgo.gelu(x, bias=b)), (lambda x, b: jax.nn.gelu(x + b))
    found += [
        simple("activations", "exact gelu", *exact, half, square),
        simple("activations", "gelu with bias", *biased, half, square, square[1:]),
        simple(
            "activations", "gated", jgo.gated, lambda g, u: jax.nn.silu(g) * u, half, square, square
        ),
    ]

    wide_rows, count = (n(2**22), 128), n(200_000)
    found += [
        segments("segments", "sum", wide_rows, count, dtype)
        for dtype in dict.fromkeys(("f32", half))
    ]
    found += [
        segments("segments", name, wide_rows, count, half) for name in ("mean", "max", "logsumexp")
    ]
    found += [segments("segments", "softmax", (n(2**22), 8), count, half)]
    found += [
        segments("segments", "sum", wide_rows, count, half, given=g)
        for g in ("lengths", "unsorted")
    ]
    found += [
        bags("segments", n(2**20), 128, n(65536), dtype) for dtype in dict.fromkeys(("f32", half))
    ]
    found += [lookup("segments", n(128_256), 4096, n(32768), half)]

    for name in ("abs", "cos", "exp", "negative", "rsqrt", "sign", "sin", "sqrt", "square"):
        stock = getattr(jax.lax if name == "rsqrt" else jnp, name)
        options = dict(rereads={"negative": (0, 0), "sign": None}.get(name, (1, 0)), scale=None)
        found += [
            simple("primitives", name, getattr(primitives, name), stock, half, square, **options)
        ]
    for name in ("add", "subtract", "multiply", "divide"):
        second = square[1:] if name in ("add", "subtract") else square
        pair = getattr(primitives, name), getattr(jnp, name)
        rereads = (0, 0) if name in ("add", "subtract") else (1, 0)
        found += [
            simple("primitives", name, *pair, half, square, second, scale=None, rereads=rereads)
        ]
    for name, shape, options in [
        *[("sum", square, dict(axis=axis)) for axis in (0, 1, None)],
        ("transpose", square, {}),
        ("broadcast_to", square[1:], dict(shape=square)),
        ("reshape", square, dict(shape=-1)),
    ]:
        pair = [partial(getattr(module, name), **options) for module in (primitives, jnp)]
        label = f"sum over {options['axis']}" if name == "sum" else name
        found += [simple("primitives", label, *pair, half, shape, rereads=(0, 0))]
    size, key = math.prod(square), Ids((2,), lambda: np.array([0, 7], np.uint32), np.uint32)
    normals = [
        partial(module.normal, shape=square, dtype=jnp.float32)
        for module in (primitives, jax.random)
    ]
    found += [
        simple(
            "primitives",
            "full",
            partial(primitives.full, square),
            partial(jnp.full, square),
            half,
            (),
            rereads=(0, 0),
        ),
        Workload(
            f"arange [{size}]",
            "primitives",
            partial(primitives.arange, size),
            {"jax": partial(jnp.arange, size)},
            (),
        ),
        Workload(
            f"normal f32{list(square)}", "primitives", normals[0], {"jax": normals[1]}, (key,)
        ),
    ]
    for side in (4096, 8192) if n(64) == 64 else (512,):
        found += [
            simple(
                "primitives",
                "matmul",
                primitives.matmul,
                jnp.matmul,
                half,
                (side, side),
                (side, side),
                rereads=None,
            )
        ]
    return found


def _untuned(n: Callable[[int], int], half: str) -> list[Workload]:
    g, f16 = "other shapes", "f16" if half == "bf16" else half
    per_example = partial(jgo.cross_entropy, reduction="mean")
    return [
        pooling(g, "max", (2, 8, 8, 8), 2, 2, "f32"),
        pooling(g, "max", (n(256), 224, 224, 3), 3, 2, "f32"),
        pooling(g, "max", (n(256), 55, 55, 17), 3, 2, f16),
        pooling(g, "max", (n(128), 57, 57, 100), 3, 2, half, first=True),
        pooling(g, "max", (n(64), 20, 20, 512), 9, 1, half),
        pooling(g, "avg", (n(256), 35, 35, 100), 3, 1, "f32"),
        pooling(g, "avg", (n(64), 16000, 64), 4, 4, half, first=True),
        rows_op(g, "softmax", (32, 32), "f32"),
        rows_op(g, "softmax", (n(2**22), 10), "f32"),
        rows_op(g, "softmax", (n(2**18), 197), f16),
        rows_op(g, "softmax", (n(4096), 50_257), half),
        rows_op(g, "softmax", (4, n(10_000_000)), "f32"),
        rows_op(g, "softmax", (n(64), 21, 65536), "f32", axis=1),
        cross_entropy(g, 128, 10, "f32"),
        cross_entropy(g, n(65536), 1000, f16),
        cross_entropy(g, n(1024), 250_002, "f32"),
        linear_cross_entropy(g, n(8192), 768, 50_257, half),
        simple(g, "gelu", jgo.gelu, jax.nn.gelu, "f32", (1000,)),
        simple(g, "silu", jgo.silu, jax.nn.silu, f16, (n(100_000_000) + 1,)),
        simple(
            g,
            "relu with bias",
            lambda x, b: jgo.relu(x, bias=b),
            lambda x, b: jax.nn.relu(x + b),
            "f32",
            (n(2**22), 17),
            (17,),
        ),
        simple(
            g,
            "vmap of softmax",
            jax.vmap(jgo.softmax),
            jax.vmap(jax.nn.softmax),
            half,
            (n(2**16), 4, 512),
        ),
        simple(
            g,
            "vmap of cross_entropy",
            jax.vmap(per_example),
            jax.vmap(_lean_loss),
            half,
            (n(64), 64, 32000),
            Ids((n(64), 64), lambda: data.table_ids(n(64) * 64, 32000).reshape(-1, 64)),
            rereads=None,
        ),
        segments(g, "sum", (1000, 16), 50, "f32"),
        segments(g, "sum", (n(2**24), 1), n(500_000), "f32"),
        segments(g, "sum", (n(2**22), 3), n(200_000), "f32", given="unsorted"),
        segments(g, "sum", (n(2**20), 100), n(50_000), f16),
        segments(g, "sum", (n(2**22), 128), n(200_000), half, "uniform"),
        segments(g, "sum", (n(2**22), 128), n(200_000), half, "one giant"),
        segments(g, "sum", (n(2**22), 128), n(1_200_000), half, "mostly empty"),
        segments(g, "max", (n(2**16), 2048), n(1024), "f32"),
        bags(g, n(2**20), 128, n(65536), half, "uniform"),
        bags(g, n(2**20), 128, n(65536), half, "one hot id"),
        lookup(g, 1000, 64, 512, "f32"),
        simple(
            g,
            "sum over 0",
            partial(primitives.sum, axis=0),
            partial(jnp.sum, axis=0),
            "f32",
            (n(2**24), 3),
            rereads=(0, 0),
        ),
        simple(
            g,
            "transpose",
            *[partial(m.transpose, axes=(0, 3, 1, 2)) for m in (primitives, jnp)],
            "f32",
            (n(256), 224, 224, 3),
            rereads=(0, 0),
        ),
        simple(
            g,
            "matmul",
            primitives.matmul,
            jnp.matmul,
            "f32",
            (n(64), 1000, 200),
            (200, 300),
            rereads=None,
        ),
    ]


def workloads(small: bool) -> list[Workload]:
    """Every workload: at full size, or with batches 64 times smaller and in float32, for a CPU."""
    from benchmarks.steps import steps

    def n(size: int) -> int:
        return max(size // 64, 1) if small else size

    half = "f32" if small else "bf16"
    return [*_families(n, half), *_untuned(n, half), *steps(n, DTYPES[half])]
