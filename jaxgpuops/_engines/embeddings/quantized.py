"""Packs and decodes tables of 8-bit or 4-bit rows, in the byte format of PyTorch and Caffe2."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments

# The dtype of the scale and the bias that end a row.
_TRAILERS: dict[int, np.dtype] = {8: np.dtype(np.float32), 4: np.dtype(np.float16)}


def width_of(row_bytes: int, bits: int) -> int:
    """Returns the number of columns that a packed row of `row_bytes` bytes holds."""
    return (row_bytes - 2 * _TRAILERS[bits].itemsize) * 8 // bits


def decoded(data: jax.Array, bits: int) -> jax.Array:
    """Decodes packed rows to float32, as `codes * scale + bias`. Bytes that are all 0 give 0."""
    trailer, lead = _TRAILERS[bits], data.shape[:-1]
    codes, ends = jnp.split(data, [data.shape[-1] - 2 * trailer.itemsize], axis=-1)
    # A bitcast of several bytes to one number cannot be exported with a symbolic batch.
    parts = jnp.unstack(
        ends.reshape(*lead, 2, trailer.itemsize).astype(f"u{trailer.itemsize}"), axis=-1
    )
    words = functools.reduce(jnp.bitwise_or, [part << 8 * i for i, part in enumerate(parts)])
    numbers = lax.bitcast_convert_type(words, trailer)
    scale, bias = jnp.split(numbers.astype(jnp.float32), 2, axis=-1)
    if bits == 4:
        codes = jnp.stack([codes & 15, codes >> 4], -1).reshape(*lead, 2 * codes.shape[-1])
    return codes.astype(jnp.float32) * scale + bias


def _quotient(a: Any, b: Any) -> jax.Array:
    """Returns `a / b` in float32, correctly rounded.

    XLA's own float32 division is not, on a GPU or by a constant.
    """
    with jax.enable_x64():
        wide = jnp.asarray(a, jnp.float64) / jnp.asarray(b, jnp.float64)
        # Without the barrier, the compiler may narrow the division to float32 again.
        return lax.optimization_barrier(wide).astype(jnp.float32)


def _as_float16(x: jax.Array) -> jax.Array:
    """Rounds to float16, and returns float32. Without the barrier XLA may skip the rounding."""
    return lax.optimization_barrier(x.astype(jnp.float16)).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=1)
def _encoded(table: jax.Array, bits: int) -> jax.Array:
    table = lax.stop_gradient(table)
    least, most = (f(table, 1, keepdims=True).astype(jnp.float32) for f in (jnp.min, jnp.max))
    if bits == 8:
        bias, scale = least, _quotient(most - least, 255)
        inverse = _quotient(255, most - least + np.float32(1e-8))
    else:
        bias = _as_float16(least)
        scale = _as_float16(_quotient(most - bias, 15))
        scale = jnp.where(scale == 0, 1, scale)
        inverse = _quotient(1, scale)
    is_sound = jnp.isfinite(scale) & jnp.isfinite(bias) & ~jnp.isnan(table).any(1, keepdims=True)
    steps = jnp.clip(jnp.rint((table.astype(jnp.float32) - bias) * inverse), 0, 2**bits - 1)
    codes = jnp.where(is_sound, steps, 0).astype(jnp.uint8)
    if bits == 4:
        pairs = codes.reshape(len(codes), codes.shape[1] // 2, 2)
        codes = pairs[..., 0] | (pairs[..., 1] << 4)
    numbers = jnp.where(is_sound, jnp.concatenate([scale, bias], 1), jnp.nan)
    ends = lax.bitcast_convert_type(numbers.astype(_TRAILERS[bits]), jnp.uint8)
    return jnp.concatenate([codes, ends.reshape(len(codes), 2 * ends.shape[-1])], 1)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["data"], meta_fields=["bits"])
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedRows:
    """A table whose rows are `codes * scale + bias`, with a scale and a bias for each row.

    It is a pytree, and stands for the table in `embedding_bag` and `embedding_lookup`, which
    decode only the rows that they read and give float32. The bytes are those of PyTorch's
    `embedding_bag_byte_prepack` and `embedding_bag_4bit_prepack`, and of Caffe2's fused tables.

    Attributes:
      data: uint8 `[rows, n]`. With 8 bits, a row holds its codes, then the scale and the bias in
        float32. With 4 bits, two codes share a byte, the even column in the low half, and the
        scale and the bias are float16.
      bits: 8 or 4.

    Example:
      >>> packed = jgo.QuantizedRows.quantize(jnp.array([[0.0, 1.2, 6.9, 15.0]]), bits=4)
      >>> print(packed.to_bytes(), jgo.embedding_bag(packed, jnp.array([[0, 0]])))
      [[ 16 247   0  60   0   0]] [[ 0.  2. 14. 30.]]
    """

    data: jax.Array
    bits: int

    @classmethod
    def quantize(cls, table: ArrayLike, bits: int = 8) -> "QuantizedRows":
        """Packs `[rows, width]` floats, spreading the codes from each row's least to its greatest.

        A row becomes NaN if it holds NaN or an infinity, or if its scale or bias overflows.
        """
        op = "QuantizedRows.quantize"
        arguments.one_of(op, "bits", bits, _TRAILERS)
        table = arguments.as_real(op, table)
        if table.ndim != 2 or table.shape[1] == 0 or table.shape[1] * bits % 8:
            raise ValueError(
                f"{op}: table has shape {table.shape}. Pass [rows, width], with a width that is "
                f"{'even and ' * (bits == 4)}not 0."
            )
        with jax.disable_jit(False):
            return cls(_encoded(table, int(bits)), int(bits))

    @classmethod
    def from_bytes(cls, data: ArrayLike, bits: int) -> "QuantizedRows":
        """Wraps uint8 `[rows, n]`, as `to_bytes`, PyTorch or Caffe2 wrote it."""
        op = "QuantizedRows.from_bytes"
        arguments.one_of(op, "bits", bits, _TRAILERS)
        if getattr(data, "dtype", None) != np.uint8:
            found = getattr(data, "dtype", type(data).__name__)
            raise TypeError(f"{op}: data is {found}. Pass a uint8 array of shape [rows, n].")
        data = jnp.asarray(data)
        if data.ndim != 2 or width_of(data.shape[1], bits) <= 0:
            raise ValueError(
                f"{op}: data has shape {data.shape}. Pass [rows, n], where a row holds its codes "
                f"and then {2 * _TRAILERS[bits].itemsize} bytes of scale and bias."
            )
        return cls(data, int(bits))

    def to_bytes(self) -> jax.Array:
        """The rows as uint8 `[rows, n]`."""
        return self.data

    def dequantize(self) -> jax.Array:
        """The whole table, in float32."""
        return _dequantized(self.data, self.bits)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the unpacked table, `(rows, width)`."""
        return *self.data.shape[:-1], width_of(self.data.shape[-1], self.bits)


jax.export.register_pytree_node_serialization(
    QuantizedRows,
    serialized_name="jaxgpuops.QuantizedRows",
    serialize_auxdata=bytes,  # of the tuple (bits,)
    deserialize_auxdata=tuple,
)
_dequantized = jax.jit(decoded, static_argnums=1)
