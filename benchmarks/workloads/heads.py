"""A language model's head: a product with the vocabulary's kernel, and its cross-entropy."""

import importlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads import losses
from benchmarks.workloads.baselines import widen, with_backward
from benchmarks.workloads.inputs import Floats, class_labels, matrix
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import Function, Variants, Workload

CHUNK_ROWS = 4096
CLASS_MULTIPLE = 128
TOKAMAX = {"tokamax": "xla", "tokamax chunked": "chunked_xla"}  # and its name for each

type Pair = tuple[jax.Array, jax.Array]


def on_all_logits(loss: Function, x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    return loss(x @ kernel, labels)


def _chunks(x: jax.Array, labels: Any, rows: int) -> Pair:
    """`labels` may be any tree of arrays with a value for each row."""
    count = max(len(x) // rows, 2)
    return jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:]), (x, labels))


def mapped(
    loss: Function, x: jax.Array, kernel: jax.Array, labels: jax.Array, rows: int = CHUNK_ROWS
) -> jax.Array:
    """Holds one chunk's logits at a time, and makes them again in backward: four products."""
    of_chunk = jax.checkpoint(lambda chunk: loss(chunk[0] @ kernel, chunk[1]), prevent_cse=False)
    return jax.lax.map(of_chunk, _chunks(x, labels, rows)).mean()


def scanned(loss: Function, x: jax.Array, kernel: jax.Array, labels: jax.Array) -> jax.Array:
    """Takes each chunk's gradients while it has the logits: three products."""

    def forward(x: jax.Array, kernel: jax.Array, labels: jax.Array) -> tuple[jax.Array, Pair]:
        def step(d_kernel: jax.Array, chunk: Pair) -> tuple[jax.Array, Any]:
            rows, targets = chunk
            value, slopes = jax.value_and_grad(loss)(rows @ kernel, targets)
            d_kernel += jnp.matmul(rows.T, slopes, preferred_element_type=d_kernel.dtype)
            return d_kernel, (value, slopes @ kernel.T)

        chunks = _chunks(x, labels, CHUNK_ROWS)
        d_kernel, (values, d_x) = jax.lax.scan(step, widen(jnp.zeros_like(kernel)), chunks)
        d_x, d_kernel = d_x.reshape(x.shape) / len(values), d_kernel / len(values)
        return values.mean(), (d_x, d_kernel.astype(kernel.dtype))

    def backward(gradients: Pair, cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
        return *[(cotangent * gradient).astype(gradient.dtype) for gradient in gradients], None

    return with_backward(forward, backward)(x, kernel, labels)


def _padded(
    head: Function, loss: Function, x: jax.Array, kernel: jax.Array, labels: jax.Array
) -> jax.Array:
    """Pads the classes, without which the products run several times slower on a GPU."""
    classes = kernel.shape[1]

    def of_real_classes(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return loss(jnp.where(jnp.arange(logits.shape[1]) < classes, logits, -jnp.inf), labels)

    padded = jnp.pad(kernel, ((0, 0), (0, -classes % CLASS_MULTIPLE)))
    return head(of_real_classes, x, padded, labels)


def tokamax(
    implementation: str, x: jax.Array, kernel: jax.Array, labels: jax.Array, reduction: str = "mean"
) -> jax.Array:
    # Its default gives float32 gradients for any input, which the layer before cannot take.
    dtype = x.dtype
    narrowed = with_backward(lambda a: (a, None), lambda _, slopes: (slopes.astype(dtype),))
    return importlib.import_module("tokamax").linear_softmax_cross_entropy_loss(
        narrowed(x), labels, narrowed(kernel), reduction=reduction, implementation=implementation
    )


def variants(classes: int) -> Variants:
    """Functions of `(x, kernel, labels)`."""
    by_name = losses.MEAN_CROSS_ENTROPIES
    whole = {name: (on_all_logits, loss) for name, loss in by_name.items()}
    chunked = {
        "map of checkpoints": (mapped, by_name["custom_vjp"]),
        "scan custom_vjp": (scanned, by_name["custom_vjp"]),
        "online scan custom_vjp": (scanned, by_name["online custom_vjp"]),
    }
    heads: dict[str, tuple[Function, Function]] = {**whole, **chunked}
    found: Variants = {name: partial(head, loss) for name, (head, loss) in heads.items()}
    if classes % CLASS_MULTIPLE:  # then only the usual variants also run without padding
        found = {name: found[name] for name in ("optax upcast", "optax", "masked")}
        found |= {f"{name}, padded": partial(_padded, *parts) for name, parts in heads.items()}
    found["masked, checkpoint"] = jax.checkpoint(found["masked"])
    return found | {name: partial(tokamax, chosen) for name, chosen in TOKAMAX.items()}


def linear_cross_entropy(group: str, rows: int, hidden: int, classes: int, dtype: str) -> Workload:
    x = Floats((rows, hidden), dtype)
    return Workload(
        f"linear_cross_entropy {dtype} {rows} x {hidden} x {classes}",
        group,
        partial(jgo.linear_cross_entropy, reduction="mean"),
        variants(classes),
        (x, matrix(dtype, hidden, classes), class_labels((rows,), classes)),
        reference=partial(mapped, losses.MEAN_CROSS_ENTROPIES["optax upcast"], rows=1024),
        peer=dict(
            op="linear_cross_entropy", rows=rows, hidden=hidden, classes=classes, dtype=dtype
        ),
    )


def size_at(scale: Scale) -> tuple[int, int, int]:
    """Returns the rows, the width of one, and the classes of the benchmark's heads."""
    return scale.batch(32768), 2560 if scale is FULL else scale.side(256), scale.width(128_256)


def workloads(scale: Scale) -> list[Workload]:
    return [linear_cross_entropy(losses.GROUP, *size_at(scale), scale.half)]
