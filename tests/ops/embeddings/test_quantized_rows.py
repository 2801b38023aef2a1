"""Quantised and integer tables: PyTorch's bytes, and bags that decode only what they read."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import offline
from jaxgpuops import QuantizedRows
from jaxgpuops._checks.comparing import assert_close
from tests import oracles
from tests.support import SMALL_BLOCKS, assert_right, needs_compiler, on_every_implementation

# Rows, and what PyTorch 2.13's embedding_bag_byte_prepack and embedding_bag_4bit_prepack give.
PYTORCH = [
    (
        [0, 0.5, 1.5, 2.5, 3.5, 15, 7, 8],
        [0, 8, 26, 42, 60, 255, 119, 136, 241, 240, 112, 61, 0, 0, 0, 0],
        [0, 34, 244, 135, 0, 60, 0, 0],
    ),
    (
        [-1.7, 0.3, 2.9, -0.01, 1e-3, 0.77, 2.2, -0.6],
        [0, 111, 255, 94, 94, 137, 216, 61, 251, 198, 147, 60, 154, 153, 217, 191],
        [112, 111, 134, 77, 232, 52, 205, 190],
    ),
    ([3.3] * 8, [0] * 12 + [51, 51, 83, 64], [255, 255, 255, 255, 106, 131, 154, 66]),
    (
        [1000.1, 1000.2, 1000.3, 1000.4, 1000.5, 1000.6, 1000.7, 1000.9],
        [0, 32, 64, 96, 128, 159, 191, 255, 158, 157, 77, 59, 102, 6, 122, 68],
        [50, 117, 168, 252, 174, 43, 208, 99],
    ),
    (
        [1e-9, 2e-9, 3e-9, 0, -1e-9, 5e-9, 4e-9, 7e-9],
        [28, 42, 57, 14, 0, 85, 71, 113, 89, 250, 9, 46, 95, 112, 137, 176],
        [0, 0, 0, 0, 0, 60, 0, 128],
    ),
    ([0] * 8, [0] * 16, [0, 0, 0, 0, 0, 60, 0, 0]),
]
over_bits = pytest.mark.parametrize("bits", [8, 4])


def packed_by_numpy(x, bits):
    least, most = x.min(1, keepdims=True), x.max(1, keepdims=True)
    if bits == 8:
        scale, bias = (most - least) / 255, least
        codes = np.rint((x - least) * (255 / (most - least + 1e-8))).astype(np.uint8)
    else:
        bias = least.astype(np.float16)
        scale = ((most - bias) / 15).astype(np.float16)
        scale[scale == 0] = 1
        codes = np.rint((x - bias) * (1 / np.float32(scale))).clip(0, 15).astype(np.uint8)
    values = codes * np.float64(scale) + bias
    codes = codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
    return np.hstack([codes, scale.view(np.uint8), bias.view(np.uint8)]), values


@over_bits
def test_the_bytes_are_pytorch_s(bits):
    rows, eight, four = zip(*PYTORCH)
    packed = QuantizedRows.quantize(np.float32(rows), bits)
    np.testing.assert_array_equal(packed.to_bytes(), eight if bits == 8 else four)


@over_bits
def test_random_rows_of_any_scale(bits):
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((4000, 10)) * 10.0 ** rng.integers(-9, 4, (4000, 1)))
    x[:1000] = rng.integers(-20, 21, (1000, 10)) / 2  # ties
    data, values = packed_by_numpy(x, bits)
    np.testing.assert_array_equal(jax.jit(partial(QuantizedRows.quantize, bits=bits))(x).data, data)
    assert_close(QuantizedRows.from_bytes(data, bits).dequantize(), values)


@on_every_implementation
@over_bits
def test_a_row_that_does_not_fit_is_nan(bits, implementation):
    rows = np.float32([[1, 2], [np.nan, 1], [1, np.inf], [-3e38, 3e38], [0, 1e6], [-7e4, -7e4]])
    packed, is_bad = QuantizedRows.quantize(rows, bits), [False] + [True] * 3 + [bits == 4] * 2
    np.testing.assert_array_equal(np.isnan(packed.dequantize()).T, [is_bad] * 2)
    with jgo.use_implementation(implementation):
        ids = np.arange(7)
        for found in (jgo.embedding_lookup(packed, ids), jgo.embedding_bag(packed, ids[:, None])):
            np.testing.assert_array_equal(np.isnan(found).T, [[*is_bad, True]] * 2)
        assert not jgo.embedding_lookup(packed, ids[1:2], ignore_index=1).any()


@on_every_implementation
@pytest.mark.parametrize(
    "bits, width, combiner",
    [(8, 64, "mean"), (8, 5, "max"), (4, 600, "sum"), (4, 6, "max"), (None, 16, "max")],
)
def test_bags(bits, width, combiner, implementation):
    rng = np.random.default_rng(0)
    table = values = rng.integers(-128, 0, (9, width), np.int8)
    if bits:
        data, values = packed_by_numpy(np.float32(table / 7), bits)
        table = QuantizedRows.from_bytes(data, bits)
    ids, lengths = rng.integers(0, 9, 22), np.array([3, 0, 12, 1, 6])
    with jgo.use_implementation(implementation), jgo.extend.tuning({"walk.length": 4}):
        found = jgo.embedding_bag(table, ids, lengths=lengths, combiner=combiner, ignore_index=4)
    bags = np.repeat(np.arange(5), lengths)
    assert found.dtype == np.float32
    assert_close(found, oracles.bag(combiner, np.float32(values), ids, bags, 5, ignore_index=4))


@on_every_implementation
def test_the_gradient_of_an_integer_table_s_weights(implementation):
    rng = np.random.default_rng(0)
    table, ids = rng.integers(-128, 128, (9, 8), np.int8), rng.integers(0, 9, (4, 3))
    assert_right(
        lambda weights: jgo.embedding_bag(table, ids, weights=weights),
        lambda weights: (table[ids] * weights[..., None]).sum(1),
        rng.random((4, 3), np.float32),
        implementation=implementation,
        tuning=SMALL_BLOCKS,
    )


def test_many_short_bags_which_a_cpu_takes_in_chunks():
    rng = np.random.default_rng(0)
    data, values = packed_by_numpy(rng.standard_normal((50, 96), np.float32), 8)
    ids, weights = rng.integers(-1, 50, (451, 7)), rng.random((451, 7), np.float32)
    found = jgo.embedding_bag(QuantizedRows(data, 8), ids, weights=weights, ignore_index=-1)
    assert_close(found, (values[ids] * (weights * (ids >= 0))[..., None]).sum(1))


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=needs_compiler)])
@pytest.mark.parametrize("bits", [8, 4, None])
def test_no_temporary_has_the_table_s_size(bits, gpu):
    def bags(table, ids):
        return jgo.embedding_bag(QuantizedRows.from_bytes(table, bits) if bits else table, ids)

    table = (40_000_000, {8: 136, 4: 68, None: 128}[bits]), jnp.uint8 if bits else jnp.int8
    args = [jax.ShapeDtypeStruct(*table), jax.ShapeDtypeStruct((1024, 32), np.int32)]
    program = offline.compile_for_h100s(bags, args) if gpu else jax.jit(bags).lower(*args).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**7
