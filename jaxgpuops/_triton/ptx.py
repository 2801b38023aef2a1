"""Compiles a Triton kernel to PTX, and works around faults of the toolchain on the way.

Under `mended`, packed 16-bit instructions are unpacked, a product is rounded before a warp's
threads add it up, and a kernel that needs too much shared memory is refused. "Lane" here has CUDA's
meaning: a thread of a warp.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from jaxgpuops._core.toolchain import PTX_VERSIONS, SHARED_MEMORY_BYTES

# LLVM packs pairs of small integers, such as positions in a pooling window, into these
# instructions. If only the upper result is used and an operand is constant, ptxas 12.9 and 13.0
# take the constant's lower half, so the kernel is silently wrong. 13.4 assembles it correctly.
_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+([^,\s]+),\s*([^,\s]+),\s*([^;\s]+);")
_ONE_BY_ONE = (
    r"{ .reg .b32 word; .reg .b16 a<2>, b<2>; "
    r"mov.b32 word, \4; mov.b32 {a0, a1}, word; mov.b32 word, \5; mov.b32 {b0, b1}, word; "
    r"\1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)
# These match a read from another lane, the steps that join two such words into 64 bits, and a*b+c.
_SHUFFLED = re.compile(r"\bshfl\.sync\.bfly\.b32\s+(%\w+)")
_JOINED = re.compile(r"\b(?:mov\.b64|cvt\.u64\.u32|shl\.b64|or\.b64)\s+(%\w+),([^;]+);")
_MULTIPLY_ADD = re.compile(r"\bfma\.rn\.(f32|f64|f32x2)\s+(%\w+),\s*([^,]+,[^,]+),\s*(%\w+);")


def options(architecture: int) -> dict[str, Any]:
    """Returns the options that we give Triton's CUDA backend for an architecture."""
    return {
        "ptx_version": PTX_VERSIONS[architecture],
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,  # else libdevice takes subnormal inputs for 0, unlike XLA
    }


@contextlib.contextmanager
def replaced(target: Any, **replacements: Any) -> Iterator[None]:
    """Replaces attributes of a class, a module or an object for the length of a block."""
    originals = {name: getattr(target, name) for name in replacements}
    try:
        for name, replacement in replacements.items():
            setattr(target, name, replacement)
        yield
    finally:
        for name, original in originals.items():
            setattr(target, name, original)


def _with_equal_sums(ptx: str) -> str:
    """Rounds a product before it is added to another lane's, so that all lanes get one sum.

    LLVM fuses a product into the first step of a reduction across lanes. Each lane then adds its
    own exact product to its neighbour's rounded one, and the lanes' sums differ by a rounding.
    Triton takes them for equal, and has them all stored to one address of shared memory.
    """
    shuffled = set(_SHUFFLED.findall(ptx))
    for joined, words in _JOINED.findall(ptx):
        if shuffled.intersection(re.findall(r"%\w+", words)):
            shuffled.add(joined)

    def unfused(match: re.Match[str]) -> str:
        kind, result, factors, term = match.groups()
        if term not in shuffled:
            return match[0]
        return (
            f"{{ .reg .b{32 if kind == 'f32' else 64} product; mul.rn.{kind} product, {factors}; "
            f"add.rn.{kind} {result}, product, {term}; }}"
        )

    return _MULTIPLY_ADD.sub(unfused, ptx)


def _check_shared_memory(kernel: str, needed: int, architecture: int) -> None:
    if needed > (limit := SHARED_MEMORY_BYTES[architecture]):
        raise ValueError(
            f"kernel {kernel} needs {needed:,} bytes of shared memory, and an sm_{architecture} "
            f"GPU has {limit:,}. Give it smaller blocks or fewer stages, in its launch or with "
            "jaxgpuops.extend.tuning; or pass implementation='xla' to its op."
        )


def mended() -> contextlib.AbstractContextManager[None]:
    """In this block, Triton's PTX has the rewrites above, and a kernel must fit shared memory.

    Triton's hook for its stages would not do, because jax-triton calls `make_ptx` itself.
    """
    from triton.backends.nvidia.compiler import CUDABackend

    make_ptx = CUDABackend.make_ptx

    def make_safe_ptx(backend: Any, code: str, metadata: dict[str, Any], *args: Any) -> str:
        ptx = make_ptx(backend, code, metadata, *args)
        _check_shared_memory(metadata["name"], metadata["shared"], backend.target.arch)
        return _with_equal_sums(_PACKED.sub(_ONE_BY_ONE, ptx))

    return replaced(CUDABackend, make_ptx=make_safe_ptx)


def compile_source(source: Any, architecture: int, warps: int, stages: int) -> tuple[str, int]:
    """Returns an `ASTSource`'s PTX and bytes of shared memory, compiled as jax-triton does.

    `triton.compile` would answer from a cache on disk, whose key knows nothing of `mended`.
    """
    import triton
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", architecture, 32)
    backend = triton.compiler.make_backend(target)
    chosen = backend.parse_options(dict(options(architecture), num_warps=warps, num_stages=stages))
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(chosen)
    code = source.make_ir(target, chosen, generators, backend.get_module_map(), context)
    metadata: dict[str, Any] = {}
    with mended():
        for stage in (backend.make_ttir, backend.make_ttgir, backend.make_llir, backend.make_ptx):
            code = stage(code, metadata, chosen, architecture)
    return code, metadata["shared"]
