"""Shapes that the launch settings were not fitted to."""

from functools import partial

import jax

import jaxgpuops as jgo
from benchmarks.workloads import activations, losses, primitives, softmaxes
from benchmarks.workloads.heads import linear_cross_entropy
from benchmarks.workloads.inputs import table_ids
from benchmarks.workloads.losses import cross_entropy
from benchmarks.workloads.pools import pooling
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.segments import segments
from benchmarks.workloads.softmaxes import rows_op
from benchmarks.workloads.spec import Workload, of_op
from benchmarks.workloads.tables import bags, lookup

GROUP = "other shapes"


def _mapped(scale: Scale) -> list[Workload]:
    half, mean_loss = scale.half, partial(jgo.cross_entropy, reduction="mean")
    scores = scale.batch(2**16), 4, scale.width(512)
    logits = scale.batch(64), scale.side(64), scale.width(32000)
    variants, inputs = losses.CROSS_ENTROPY_VARIANTS, (logits, table_ids(logits[:2], logits[2]))
    unmapped = [
        of_op(GROUP, "vmap of softmax", jgo.softmax, softmaxes.variants("softmax"), half, scores),
        of_op(GROUP, "vmap of cross_entropy", mean_loss, variants, half, *inputs, rereads=None),
    ]
    return [each.inside(lambda op, *inputs: jax.vmap(op)(*inputs)) for each in unmapped]


def workloads(scale: Scale) -> list[Workload]:
    batch, matrix, images = scale.batch, scale.matrix, scale.images
    half, f16, odd = scale.half, scale.f16, scale.side(4000) + 1
    return [
        pooling(GROUP, "max", (2, 8, 8, 8), 2, 2, "f32"),
        pooling(GROUP, "max", images(256, 224, 224, 3), 3, 2, "f32"),
        pooling(GROUP, "max", images(256, 55, 55, 17), 3, 2, f16),
        pooling(GROUP, "max", images(128, 57, 57, 100), 3, 2, half, first=True),
        pooling(GROUP, "max", images(64, 20, 20, 512), 9, 1, half),
        pooling(GROUP, "avg", images(256, 35, 35, 100), 3, 1, "f32"),
        pooling(GROUP, "avg", images(64, 16000, 64), 4, 4, half, first=True),
        rows_op(GROUP, "softmax", (32, 32), "f32"),
        rows_op(GROUP, "softmax", matrix(2**22, 10), "f32"),
        rows_op(GROUP, "softmax", matrix(2**18, 197), f16),
        rows_op(GROUP, "softmax", matrix(4096, 50_257), half),
        rows_op(GROUP, "softmax", (4, batch(10_000_000)), "f32"),
        rows_op(GROUP, "softmax", (batch(64), 21, scale.width(65536)), "f32", axis=1),
        rows_op(GROUP, "softmax", matrix(2**20, 77), half),
        rows_op(GROUP, "softmax", (scale.side(8192), batch(8192)), half, axis=0),
        cross_entropy(GROUP, 128, 10, "f32"),
        cross_entropy(GROUP, *matrix(65536, 1000), f16),
        cross_entropy(GROUP, *matrix(1024, 250_002), "f32"),
        losses.per_pixel(GROUP, (batch(4), 150, scale.side(129), scale.side(129)), "f32"),
        losses.per_pixel(GROUP, (batch(32), 150, scale.side(129), scale.side(129)), half),
        losses.pointwise(GROUP, "squared_error", matrix(2**16, 1001), half, weighted=True, scale=1),
        linear_cross_entropy(GROUP, batch(8192), scale.side(768), scale.width(50_257), half),
        activations.activation(GROUP, "gelu", (1000,), "f32"),
        activations.activation(GROUP, "silu", (batch(100_000_000) + 1,), f16),
        activations.with_bias(GROUP, "relu", matrix(2**22, 17), "f32"),
        activations.with_bias(GROUP, "gelu", matrix(2**16, 1001), half),
        *_mapped(scale),
        segments(GROUP, "sum", (1000, 16), 50, "f32"),
        segments(GROUP, "sum", matrix(2**24, 1), batch(500_000), "f32"),
        segments(GROUP, "sum", matrix(2**22, 3), batch(200_000), "f32", given="unsorted"),
        segments(GROUP, "sum", matrix(2**20, 100), batch(50_000), f16),
        segments(GROUP, "sum", matrix(2**22, 128), batch(200_000), half, "uniform"),
        segments(GROUP, "sum", matrix(2**22, 128), batch(200_000), half, "one giant"),
        segments(GROUP, "sum", matrix(2**22, 128), batch(1_200_000), half, "mostly empty"),
        segments(GROUP, "max", matrix(2**16, 2048), batch(1024), "f32"),
        bags(GROUP, *matrix(2**20, 128), batch(65536), half, "uniform"),
        bags(GROUP, *matrix(2**20, 128), batch(65536), half, "one hot id"),
        lookup(GROUP, 1000, 64, 512, "f32"),
        primitives.linear(GROUP, "sum", "f32", matrix(2**24, 3), axis=0),
        primitives.linear(GROUP, "transpose", "f32", images(256, 224, 224, 3), axes=(0, 3, 1, 2)),
        primitives.matmul(GROUP, "f32", (batch(64), scale.side(1000), 200), (200, 300)),
        primitives.matmul(GROUP, half, (batch(4000) + 1, odd), (odd, odd)),
    ]
