"""Launches a Triton kernel, on the GPU or in the interpreter, with or without vmap.

`launch` binds a JAX primitive. Its vmap rule puts the examples on grid axes 1 and 2. Its lowering
calls jax-triton, or for `implementation="interpret"` runs the interpreter in a host callback.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import linecache
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from jaxgpuops._core import jax_private, settings
from jaxgpuops._core.table import INTERPRET, Target
from jaxgpuops._triton import ptx

_MAX_GRID_Y = 65_535

# The interpreter patches triton.language while it runs, so nothing may compile meanwhile.
triton_lock = threading.RLock()
_recorded_architecture = jax.make_user_context(default_value=None)
_recording: contextvars.ContextVar[list["Record"] | None] = contextvars.ContextVar("", default=None)


def architecture() -> int:
    """Returns the architecture of the GPU that the current pass is lowered for: 90 for sm_90."""
    return _recorded_architecture.value or settings.current_target().architecture


@dataclasses.dataclass(frozen=True)
class InPlace:
    """Marks a `launch` argument that the kernel updates. `launch` returns its new value.

    The array itself does not change: XLA copies it first if anything else still needs it.
    """

    array: jax.Array


@dataclasses.dataclass(frozen=True)
class Record:
    """One launch as Triton gets it: the kernel, its grid, its arrays' types and its constants."""

    kernel: Any
    grid: tuple[int, int, int]
    warps: int
    stages: int
    arrays: dict[str, Any]
    outputs: tuple[str, ...]  # the arrays that it writes
    constants: dict[str, Any]


@contextlib.contextmanager
def recording(architecture: int) -> Iterator[list[Record]]:
    """Collects the launches that are lowered in a block, as planned for an architecture."""
    records: list[Record] = []
    token = _recording.set(records)
    try:
        with _recorded_architecture(architecture):
            yield records
    finally:
        _recording.reset(token)


@dataclasses.dataclass(frozen=True)
class _Launch:
    """The static parameter of the launch primitive: all of a launch but its input arrays."""

    kernel: Any
    grid: int
    warps: int
    stages: int
    target: Target
    inputs: tuple[str, ...]
    outputs: tuple[tuple[str, jax.ShapeDtypeStruct], ...]  # also among the inputs if in place
    constants: tuple[tuple[str, Any], ...]
    # Each enclosing vmap, innermost first: its size, and the arrays that have its axis.
    mapped: tuple[tuple[int, frozenset[str]], ...] = ()

    def __repr__(self) -> str:
        return f"{self.kernel.__name__}[{self.grid}]"

    def described(self) -> str:
        """Returns all that decides the device code, as text. `cache_key` hashes the source."""
        constants = {name: getattr(value, "cache_key", value) for name, value in self.constants}
        return repr((self.kernel.cache_key, self.warps, self.stages, constants))


def launch(kernel: Any, grid: int, *, warps: Any = 4, stages: Any = 1, **arguments: Any) -> Any:
    """Runs `grid` programs of a `triton.jit` kernel, from an op's `forward` or `backward`.

    Args:
      kernel: The kernel. It may use `tl.program_id(0)` only: vmap takes the other two axes.
      grid: The number of programs.
      warps: Warps per program.
      stages: The depth to which Triton pipelines loops.
      **arguments: The kernel's arguments, by name. An array is an input, a
        `jax.ShapeDtypeStruct` an output and `InPlace(array)` both; the kernel sees pointers to
        their row-major data. Anything else, None included, is passed as it is.

    Returns:
      A dict of the outputs, by name.
    """
    required = {p.name for p in kernel.params if not p.has_default}
    if not required <= arguments.keys() <= set(kernel.arg_names):
        raise TypeError(
            f"launch: kernel {kernel.__name__} takes {kernel.arg_names}, but got "
            f"{list(arguments)}. Pass each of its arguments by name."
        )
    inputs, outputs, constants = {}, {}, {}
    for name in filter(arguments.__contains__, kernel.arg_names):
        value = arguments[name]
        if isinstance(value, InPlace):
            inputs[name] = value.array
            outputs[name] = jax.ShapeDtypeStruct(value.array.shape, value.array.dtype)
        elif isinstance(value, jax.ShapeDtypeStruct):
            outputs[name] = jax.ShapeDtypeStruct(value.shape, value.dtype)
        elif isinstance(value, jax.Array):
            inputs[name] = value
        else:
            constants[name] = _interned(value)
    spec = _Launch(
        kernel,
        grid,
        warps,
        stages,
        settings.current_target(),
        tuple(inputs),
        tuple(outputs.items()),
        tuple(constants.items()),
    )
    return dict(zip(outputs, _launch.bind(*inputs.values(), spec=spec)))


def _interned(constant: Any) -> Any:
    """Returns one object for all equal plans that hold NaN, and any other constant as it is.

    From Python 3.13 on, such a dataclass equals no copy of itself. jax-triton would then miss its
    cache, and compile the kernel again for every program, and under a mesh for every layer.
    """
    fields = dataclasses.fields(constant) if dataclasses.is_dataclass(type(constant)) else ()
    values = {field.name: getattr(constant, field.name) for field in fields if field.init}
    has_nan = any(isinstance(value, float) and math.isnan(value) for value in values.values())
    return _plan(constant.__class__, **values) if has_nan else constant


@functools.lru_cache(maxsize=1024, typed=True)  # its keys are tuples, in which a NaN equals itself
def _plan(kind: Any, /, **values: Any) -> Any:
    return kind(**values)


_launch = jax_private.primitive("jaxgpuops_launch")


@_launch.def_impl
def _refuse(*_arrays: Any, spec: _Launch) -> Any:
    raise RuntimeError(
        f"launch: {spec} was launched outside an op. Pass the function that launches it to "
        "jaxgpuops.extend.define_op as `forward` or `backward`, and call the op."
    )


@_launch.def_abstract_eval
def _output_types(*_types: Any, spec: _Launch) -> list[Any]:
    lead = tuple(size for size, _ in reversed(spec.mapped))
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [jax.core.ShapedArray(lead + t.shape, t.dtype, sharding=whole) for _, t in spec.outputs]


def _vmap(arrays: Sequence[Any], dims: Sequence[int | None], *, spec: _Launch) -> tuple[Any, Any]:
    size = next(a.shape[dim] for a, dim in zip(arrays, dims) if dim is not None)
    names = {name for name, _ in spec.outputs}
    moved = []
    for name, array, dim in zip(spec.inputs, arrays, dims):
        if dim is not None:
            names.add(name)
            array = jnp.moveaxis(array, dim, 0)
        elif name in names:
            array = jax.lax.broadcast(array, (size,))
        moved.append(array)
    spec = dataclasses.replace(spec, mapped=(*spec.mapped, (size, frozenset(names))))
    return _launch.bind(*moved, spec=spec), [0] * len(spec.outputs)


def _adapted(spec: _Launch, sizes: Mapping[str, int]) -> tuple[Any, tuple[int, int, int]]:
    """Returns the kernel and the 3-D grid to give the runtime. `sizes` counts each array's cells.

    The runtime passes the inputs' pointers and then the outputs' by position, whatever the
    parameters are called, so a kernel that declares them in another order is wrapped. So is a
    kernel under vmap, where grid axes 1 and 2 select the example.
    """
    names = tuple(spec.kernel.arg_names)
    handed = list(dict.fromkeys([*spec.inputs, *dict(spec.outputs)]))
    in_turn = iter(handed)
    declared = tuple(next(in_turn) if name in handed else name for name in names)
    if not spec.mapped:
        kernel = spec.kernel if declared == names else _wrapped(spec.kernel, declared, names, 1, 1)
        return kernel, (spec.grid, 1, 1)
    total = math.prod(size for size, _ in spec.mapped)
    passed = []
    for name in names:
        stride = sizes.get(name, 0) // math.prod(n for n, mapped in spec.mapped if name in mapped)
        pointer, inner = name, 1
        for size, mapped in spec.mapped:
            if name in mapped:
                pointer += f" + example_ // {inner} % {size} * {stride}"
                stride *= size
            inner *= size
        passed.append(pointer)
    layers = -(-total // _MAX_GRID_Y)
    height = -(-total // layers)
    kernel = _wrapped(spec.kernel, declared, tuple(passed), total, height)
    return kernel, (spec.grid, height, layers)


@functools.cache
def _wrapped(
    kernel: Any, declared: tuple[str, ...], passed: tuple[str, ...], total: int, height: int
) -> Any:
    """Generates a kernel with parameters `declared`, which calls `kernel` with `passed`.

    Under vmap it does so for each of `total` examples, `height` of them along grid axis 1. It is
    built as source text, because Triton compiles nothing else.
    """
    import triton

    constexprs = {p.name for p in kernel.params if p.is_constexpr}
    parameters = [name + ": tl.constexpr" * (name in constexprs) for name in declared]
    call = f"kernel_({', '.join(passed)})"
    body = [call]
    if list(passed) != kernel.arg_names:
        example = f"example_ = tl.program_id(2).to(tl.int64) * {height} + tl.program_id(1)"
        body = [example, f"if example_ < {total}:", f"    {call}"]
    source = "\n    ".join([f"def {kernel.__name__}({', '.join(parameters)}):", *body]) + "\n"
    # The name ends up in the program, so it must be the same in every process.
    file = f"<call of {kernel.__name__}, {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {"tl": triton.language, "kernel_": kernel, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[kernel.__name__])


def _interpreted(
    kernel: Any,
    grid: tuple[int, int, int],
    inputs: Mapping[str, jax.Array],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    constants: Mapping[str, Any],
) -> list[jax.Array]:
    """Runs a kernel in the interpreter, through a host callback.

    The callback's thread may not have x64 on, so 64-bit arrays travel as pairs of uint32.
    """
    from jaxgpuops._triton import interpreter

    types = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in inputs.items()}

    def as_words(array: jax.Array) -> jax.Array:
        return (
            jax.lax.bitcast_convert_type(array, jnp.uint32) if array.dtype.itemsize == 8 else array
        )

    def callback(*sent: Any) -> list[np.ndarray]:
        arrays = {
            name: np.ravel(np.asarray(array)).view(type_.dtype).reshape(type_.shape)
            for (name, type_), array in zip(types.items(), sent)
        }
        with triton_lock:
            results = interpreter.run(kernel, grid, arrays, outputs, constants)
        return [r.ravel().view(t.dtype).reshape(t.shape) for r, t in zip(results, returned)]

    returned = [jax.eval_shape(as_words, type_) for type_ in outputs.values()]
    received = jax.pure_callback(callback, returned, *map(as_words, inputs.values()))
    return [
        jax.lax.bitcast_convert_type(array, type_.dtype) if type_.dtype.itemsize == 8 else array
        for array, type_ in zip(received, outputs.values())
    ]


def _run(*arrays: jax.Array, spec: _Launch) -> list[jax.Array]:
    inputs = dict(zip(spec.inputs, arrays))
    outputs = {
        name: jax.ShapeDtypeStruct(t.shape, t.dtype)
        for (name, _), t in zip(spec.outputs, _output_types(spec=spec))
    }
    if any(t.size == 0 for t in outputs.values()):  # a vmap over no examples
        return [jnp.zeros(t.shape, t.dtype) for t in outputs.values()]
    kernel, grid = _adapted(spec, {name: a.size for name, a in (inputs | outputs).items()})
    constants = {p.name: p.default for p in spec.kernel.params if p.has_default}
    constants = {k: v for k, v in constants.items() if k not in inputs | outputs}
    constants |= dict(spec.constants)
    if (records := _recording.get()) is not None:
        types = {name: jax.typeof(a) for name, a in inputs.items()} | outputs
        record = Record(kernel, grid, spec.warps, spec.stages, types, tuple(outputs), constants)
        records.append(record)
    if spec.target.backend == INTERPRET:
        return _interpreted(kernel, grid, inputs, outputs, constants)

    import jax_triton

    # XLA would fuse a neighbouring slice or slice update into the call, wherever it starts. The
    # kernel would then get a pointer that is not aligned, and an update in place would be lost.
    inputs = jax.lax.optimization_barrier(inputs)
    refs = {name: jax.new_ref(inputs[name]) for name in outputs if name in inputs}
    fresh = {name: type_ for name, type_ in outputs.items() if name not in refs}
    results = jax_triton.triton_call(
        kernel=kernel,
        name=kernel.__name__,
        grid=grid,
        out_type=list(fresh.values()),
        num_warps=spec.warps,
        num_stages=spec.stages,
        compute_capability=spec.target.architecture,
        backend_options=ptx.options(spec.target.architecture),
        **(inputs | refs | constants),
    )
    values = dict(zip(fresh, results)) | {name: jax.freeze(ref) for name, ref in refs.items()}
    values = jax.lax.optimization_barrier(values)
    return [values[name] for name in outputs]


def _lower(context: Any, *values: Any, spec: _Launch) -> Any:
    with triton_lock, ptx.mended():
        return mlir.lower_fun(functools.partial(_run, spec=spec))(context, *values)


batching.primitive_batchers[_launch] = _vmap
mlir.register_lowering(_launch, _lower)
