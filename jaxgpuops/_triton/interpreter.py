"""Runs a kernel in Triton's interpreter, on NumPy arrays, by patching Triton's private parts.

Outputs start as NaN, or as bytes of 0xA5 if they are not floats, so a cell that no program writes
shows. Guard zones lie between the arrays, and any access outside an array, or any store to an
input, is an error.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from jaxgpuops._triton.ptx import replaced

_GUARD = 1 << 16  # bytes
_TYPES = {
    np.dtype(jnp.bool_ if name == "int1" else getattr(jnp, name)): getattr(tl, name)
    for name in (
        *("int1", "bfloat16", "float16", "float32", "float64"),
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    )
}
_NUMPY_TYPES = {triton_type.name: dtype for dtype, triton_type in _TYPES.items()}


def _erfinv(y: float) -> float:
    import statistics

    return statistics.NormalDist().inv_cdf((y + 1) / 2) / math.sqrt(2)


# Triton's interpreter has no libdevice.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("cos", "exp", "expm1", "log", "log1p", "sin", "tanh")},
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "fast_logf": np.log,
    "fast_dividef": np.divide,
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
    "erfinv": np.vectorize(_erfinv),
}


def _flushed(x: np.ndarray) -> np.ndarray:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, 0 * x, x)


def _as_tf32(x: np.ndarray) -> np.ndarray:
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


# The interpreter has no inline assembly either. These instructions map one float32 to another.
_INSTRUCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ex2.approx.ftz.f32 $0, $1;": lambda x: _flushed(np.exp2(x)),
    "rcp.approx.ftz.f32 $0, $1;": lambda x: _flushed(1 / _flushed(x)),
}


class _Memory:
    """One buffer that holds all the arrays. A pointer is an offset into it."""

    def __init__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        types = {**inputs, **outputs}
        sizes = np.array([t.size * t.dtype.itemsize for t in types.values()])
        spans = (sizes + 2 * _GUARD - 1) // _GUARD * _GUARD
        self.names = list(types)
        self.starts = _GUARD + np.cumsum(spans) - spans
        self.ends = self.starts + sizes
        self.writable = np.array([name in outputs for name in types])
        self.bytes = np.zeros(_GUARD + spans.sum(), np.uint8)
        self.arrays = {}
        for name, type_, start, end in zip(types, types.values(), self.starts, self.ends):
            self.arrays[name] = self.bytes[start:end].view(type_.dtype).reshape(type_.shape)
            if name in inputs:
                self.arrays[name][...] = inputs[name]
            elif jnp.issubdtype(type_.dtype, jnp.floating):
                self.arrays[name][...] = np.nan
            else:
                self.bytes[start:end] = 0xA5

    def pointer(self, name: str) -> Any:
        type_ = tl.pointer_type(_TYPES[self.arrays[name].dtype])
        address = np.array([self.starts[self.names.index(name)]], np.uint64)
        return tl.tensor(TensorHandle(address, type_), type_)

    def _locate(self, pointers: Any, mask: Any, storing: bool) -> tuple[Any, Any, Any]:
        mask = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[mask].astype(np.int64)
        if addresses.size:
            owner = max(np.searchsorted(self.starts, addresses[0] + _GUARD // 2) - 1, 0)
            action = f"a {'store' if storing else 'load'}"
            if addresses.min() < self.starts[owner] or addresses.max() >= self.ends[owner]:
                raise IndexError(f"{action} is out of bounds, near `{self.names[owner]}`")
            if storing and not self.writable[owner]:
                raise IndexError(f"{action} changes the input `{self.names[owner]}`")
        dtype = _numpy_type(pointers.get_element_ty())
        return self.bytes.view(dtype), addresses // dtype.itemsize, mask

    def load(self, pointers: Any, mask: Any, other: Any, *_options: Any, **_named: Any) -> Any:
        cells, index, mask = self._locate(pointers, mask, storing=False)
        values = np.zeros(mask.shape, cells.dtype)
        if other is not None:
            values[...] = other.data
        elif jnp.issubdtype(cells.dtype, jnp.floating) and mask.size > 1:
            # Undefined on a GPU. For one element, Triton's interpreter takes `other=0` for None.
            values[...] = np.nan
        values[mask] = cells[index]
        return TensorHandle(values, pointers.get_element_ty())

    def store(self, pointers: Any, values: Any, mask: Any, *_options: Any) -> None:
        cells, index, mask = self._locate(pointers, mask, storing=True)
        cells[index] = np.broadcast_to(values.data, mask.shape)[mask]

    def atomic(self, kind: Any, pointers: Any, values: Any, mask: Any, *options: Any) -> Any:
        self._locate(pointers, mask, storing=True)
        real = TensorHandle(pointers.data + np.uint64(self.bytes.ctypes.data), pointers.dtype)
        return interpreter.InterpreterBuilder.create_atomic_rmw(
            interpreter.interpreter_builder, kind, real, values, mask, *options
        )


def _numpy_type(type_: Any) -> np.dtype:
    """Returns a Triton type's NumPy dtype. Unlike in Triton, bfloat16 is a float, so it rounds."""
    return np.dtype(np.uint64) if type_.scalar.is_ptr() else _NUMPY_TYPES[type_.scalar.name]


def _cast(value: Any, type_: Any, *_rounding: Any) -> Any:
    return TensorHandle(value.data.astype(_numpy_type(type_)), type_.scalar)


def _splat(type_: Any, scalar: Any) -> Any:
    """Broadcasts a scalar. Triton's own would give a comparison's result its operands' type."""
    return TensorHandle(np.full(type_.shape, scalar.data, _numpy_type(type_)), type_.scalar)


def _dot(a: Any, b: Any, accumulator: Any, precision: Any, *_options: Any) -> Any:
    """Returns `a @ b + accumulator`. As on tensor cores, TF32 reads a float32's upper 19 bits."""
    left, right, dtype = a.data, b.data, accumulator.data.dtype
    if precision.name == "TF32" and left.dtype == np.float32:
        left, right = _as_tf32(left), _as_tf32(right)
    product = left.astype(dtype) @ right.astype(dtype)
    return TensorHandle(product + accumulator.data, accumulator.dtype.scalar)


def _inline_assembly(asm: str, constraints: str, args: Any, **_options: Any) -> Any:
    if asm not in _INSTRUCTIONS:
        raise NotImplementedError(f"the interpreter knows {list(_INSTRUCTIONS)}, but not {asm!r}")
    [x] = args
    data = _INSTRUCTIONS[asm](x.handle.data).astype(np.float32)
    return tl.tensor(TensorHandle(data, x.dtype), x.type)


def _libdevice(function: Callable[..., Any], x: Any, *rest: Any) -> Any:
    data = function(*[value.handle.data.astype(np.float64) for value in (x, *rest)])
    return tl.tensor(TensorHandle(data.astype(x.handle.data.dtype), x.dtype), x.type)


def _with_constant(constant: Any, operator: Callable[..., Any], other: Any) -> Any:
    """Makes `constant * tensor` and the like return tensors, as they do when compiled."""
    result = operator(constant, other)
    return result.value if isinstance(other, tl.tensor) else result


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _call(kernel: Any, *args: Any, **named: Any) -> Any:
    return _rewritten(kernel.fn)(*args, **named)


@contextlib.contextmanager
def _patched(memory: _Memory) -> Iterator[None]:
    """Makes Triton's functions run on NumPy arrays in `memory`, for the length of a block."""
    builder = interpreter.interpreter_builder
    with contextlib.ExitStack() as stack:
        # _patch_lang patches the modules that a function can see: `tl` here, `tl.core` in tl.sum.
        stack.callback(interpreter._patch_lang(_call).restore)
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        methods = {
            name: functools.partialmethod(lambda x, kernel, *a, **k: kernel(x, *a, **k), member)
            for name, member in vars(tl.tensor).items()
            if isinstance(member, triton.JITFunction)
        }
        operators = {
            name: functools.partialmethod(_with_constant, getattr(tl.constexpr, name))
            for name in ("__add__", "__sub__", "__mul__", "__truediv__", "__floordiv__")
        }
        for target, replacements in (
            (triton.JITFunction, {"__call__": _call}),
            (tl, {"inline_asm_elementwise": _inline_assembly}),
            (tl.tensor, methods),
            (tl.constexpr, operators),
            (interpreter, {"_get_np_dtype": _numpy_type}),
            (libdevice, {k: functools.partial(_libdevice, f) for k, f in _LIBDEVICE.items()}),
            (
                builder,
                {
                    "options": dataclasses.replace(builder.options, sanitize_overflow=False),
                    "create_masked_load": memory.load,
                    "create_masked_store": memory.store,
                    "create_atomic_rmw": memory.atomic,
                    "cast_impl": _cast,
                    "create_fp_to_fp": _cast,
                    "create_splat": _splat,
                    "create_dot": _dot,
                },
            ),
        ):
            stack.enter_context(replaced(target, **replacements))
        stack.enter_context(np.errstate(all="ignore"))
        yield


def run(
    kernel: Any,
    grid: tuple[int, int, int],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> list[np.ndarray]:
    """Runs the programs one after another, and returns the outputs."""
    memory = _Memory({name: np.asarray(value) for name, value in inputs.items()}, outputs)
    builder = interpreter.interpreter_builder
    with _patched(memory):
        arguments = {name: memory.pointer(name) for name in memory.names}
        for parameter in kernel.params:
            if parameter.name in constants:
                value = constants[parameter.name]
                if not parameter.is_constexpr and value is not None:
                    value = interpreter.interpreter_semantic.to_tensor(value)
                arguments[parameter.name] = value
        builder.set_grid_dim(*grid)
        for z, y, x in itertools.product(*map(range, reversed(grid))):
            builder.set_grid_idx(x, y, z)
            kernel(**arguments)
    return [memory.arrays[name].copy() for name in outputs]


def pointer_name(dtype: np.dtype) -> str:
    """Returns the name of a pointer to `dtype` in a kernel's signature, such as `*fp32`."""
    return "*" + triton._utils.canonicalize_dtype(dtype.name)
